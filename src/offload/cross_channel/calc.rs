//! CALC: a send or a write that reduces its operands to one.

#![allow(unsafe_code)]

use std::fmt;

use mlx5_hwdefs::{CalcOperand, CalcOpmod};

use super::managed::Member;
use crate::error::PostError;
use crate::memory::{Region, RemoteRegion, Shared};
use crate::queue::Direction;

/// What a CALC makes of its operands, all of which have 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Calc {
    /// The sum of signed or unsigned integers, which wraps.
    AddIntegers,
    /// The sum of floats, from the first to the last.
    AddFloats,
    /// The bitwise and of any type.
    And,
    /// The bitwise or of any type.
    Or,
    /// The bitwise exclusive or of any type.
    Xor,
    /// The largest unsigned integer, with its [location](Operand::at). The lowest wins a tie.
    MaxLocation,
}

impl Calc {
    fn opmod(self) -> CalcOpmod {
        match self {
            Self::AddIntegers => CalcOpmod::INT_ADD,
            Self::AddFloats => CalcOpmod::FLOAT_ADD,
            Self::And => CalcOpmod::AND,
            Self::Or => CalcOpmod::OR,
            Self::Xor => CalcOpmod::XOR,
            Self::MaxLocation => CalcOpmod::MAX_LOC,
        }
    }
}

/// An operand of a CALC, or its result: the bits of an `i64`, a `u64` or an `f64`, and a location.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    bits: u64,
    location: u64,
}

impl Operand {
    /// Its size in memory and in a message, and its alignment as an operand.
    pub const BYTES: usize = size_of::<CalcOperand>();

    /// The same value with a location, such as a rank. By default that is 0.
    #[must_use]
    pub const fn at(self, location: u64) -> Self {
        Self { location, ..self }
    }

    /// Its location.
    pub const fn location(self) -> u64 {
        self.location
    }

    /// Its bits as a signed integer.
    pub const fn to_i64(self) -> i64 {
        self.bits.cast_signed()
    }

    /// Its bits as an unsigned integer.
    pub const fn to_u64(self) -> u64 {
        self.bits
    }

    /// Its bits as a float.
    pub const fn to_f64(self) -> f64 {
        f64::from_bits(self.bits)
    }

    /// What the device reads: the value and then the location, both big-endian.
    pub const fn to_bytes(self) -> [u8; Self::BYTES] {
        CalcOperand::new(self.bits, self.location).to_bytes()
    }

    /// Reads what a CALC sent, or what [`to_bytes`](Self::to_bytes) wrote.
    pub const fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let CalcOperand { value, location } = CalcOperand::from_bytes(bytes);
        Self { bits: value.get(), location: location.get() }
    }
}

impl From<u64> for Operand {
    fn from(bits: u64) -> Self {
        Self { bits, location: 0 }
    }
}

impl From<i64> for Operand {
    fn from(value: i64) -> Self {
        value.cast_unsigned().into()
    }
}

impl From<f64> for Operand {
    fn from(value: f64) -> Self {
        value.to_bits().into()
    }
}

/// A CALC that is being built. Naming where its result goes posts it.
#[must_use = "a CALC is posted only by `send` or `write`"]
pub struct CalcRequest<'q> {
    member: &'q mut Member,
    calc: Calc,
    region: &'q Region<Shared>,
    offsets: &'q [usize],
    id: u64,
    reported: bool,
}

impl<'q> CalcRequest<'q> {
    pub(super) fn new(
        member: &'q mut Member,
        calc: Calc,
        region: &'q Region<Shared>,
        offsets: &'q [usize],
    ) -> Self {
        Self { member, calc, region, offsets, id: 0, reported: false }
    }

    /// Asks for a completion, with this id.
    pub fn signaled(self, id: u64) -> Self {
        Self { id, reported: true, ..self }
    }

    /// Sets the id without asking for a completion. It shows if the request fails.
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Posts it as a SEND, which fills the peer's next receive.
    pub fn send(self) -> Result<(), PostError> {
        self.post(None)
    }

    /// Posts it as an RDMA WRITE to the start of `remote`.
    pub fn write(self, remote: RemoteRegion) -> Result<(), PostError> {
        self.post(Some(remote))
    }

    fn post(self, remote: Option<RemoteRegion>) -> Result<(), PostError> {
        let Self { member: Member { qp, calcs, .. }, calc, region, offsets, id, reported } = self;
        let (count, max) = (offsets.len(), qp.limits().send_sges);
        if count == 0 {
            return Err(PostError::Unsupported("a CALC needs at least one operand"));
        } else if count > max {
            return Err(PostError::TooManySges { count, max });
        }
        let operand = |&offset: &usize| region.sink(offset..offset.saturating_add(Operand::BYTES));
        for offset in offsets {
            if !region.iova().wrapping_add(*offset as u64).is_multiple_of(Operand::BYTES as u64) {
                return Err(PostError::Unsupported("an operand must lie on a 16-byte boundary"));
            } else if operand(offset)?.slice.domain != qp.pd().id() {
                return Err(PostError::WrongDomain);
            }
        }
        let operands = offsets.iter().flat_map(operand);

        let seq = qp.seq(Direction::Send);
        let request = match remote {
            Some(remote) => qp.write(remote),
            None => qp.send(),
        };
        let mut request = if reported { request.signaled(id) } else { request.id(id) };
        let Some(calcs) = calcs else {
            request.wqe.set_opmod(calc.opmod().0);
            let list = operands.map(|operand| operand.slice.sge);
            // SAFETY: the device only reads them, and they are slices of a region of this domain.
            return unsafe { request.wqe.post_reduced(list, Operand::BYTES as u32) };
        };
        request.gather(&[calcs.result(seq)?])?;
        // SAFETY: a request that gathers keeps every region of its domain that was ever sliced.
        unsafe { calcs.hold(seq, calc.opmod(), operands.map(|operand| operand.host)) };
        Ok(())
    }
}

impl fmt::Debug for CalcRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CalcRequest")
            .field("calc", &self.calc)
            .field("offsets", &self.offsets)
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
