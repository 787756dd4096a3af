//! CALC: a send or a write that reduces its operands to one.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use mlx5_hwdefs::{CalcOperand, CalcOpmod};

use crate::error::{PostError, Result};
use crate::hw;
use crate::memory::{Access, Memory, Region, RemoteRegion, Shared};
use crate::qp::{QueuePair, Rc};
use crate::queue::Direction;

/// The operation of a CALC. Every operand has 64 bits.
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
    /// The largest unsigned integer, with its [location](Operand::at). Ties go to the lowest.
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
    /// The size of an operand in memory and in a message, and its required alignment.
    pub const BYTES: usize = size_of::<CalcOperand>();

    /// Returns the same value with a location, such as a rank. The default location is 0.
    #[must_use]
    pub const fn at(self, location: u64) -> Self {
        Self { location, ..self }
    }

    /// Returns the location.
    pub const fn location(self) -> u64 {
        self.location
    }

    /// Returns the value as a signed integer.
    pub const fn to_i64(self) -> i64 {
        self.bits.cast_signed()
    }

    /// Returns the value as an unsigned integer.
    pub const fn to_u64(self) -> u64 {
        self.bits
    }

    /// Returns the value as a float.
    pub const fn to_f64(self) -> f64 {
        f64::from_bits(self.bits)
    }

    /// Returns the bytes that the device reads: the value and then the location, both big-endian.
    pub const fn to_bytes(self) -> [u8; Self::BYTES] {
        CalcOperand::new(self.bits, self.location).to_bytes()
    }

    /// Parses the bytes that a CALC sent, or that [`to_bytes`](Self::to_bytes) wrote.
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

/// A CALC that is being built. [`send`](Self::send) or [`write`](Self::write) posts it.
#[derive(Debug)]
#[must_use = "a CALC is posted only by `send` or `write`"]
pub struct CalcRequest<'q> {
    pub(super) qp: &'q mut QueuePair<Rc>,
    pub(super) host: Option<&'q mut HostCalcs>,
    pub(super) calc: Calc,
    pub(super) region: &'q Region<Shared>,
    pub(super) offsets: &'q [usize],
    pub(super) id: u64,
    pub(super) signaled: bool,
}

impl<'q> CalcRequest<'q> {
    /// Asks for a completion, with `id` as its `wr_id`.
    pub fn signaled(self, id: u64) -> Self {
        Self { id, signaled: true, ..self }
    }

    /// Sets the `wr_id` without asking for a completion. The `wr_id` shows if the request fails.
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Posts the CALC as a SEND, which fills the peer's next receive.
    ///
    /// # Errors
    /// As for [every request](crate::Request#errors), and
    /// [`Unsupported`](crate::PostError::Unsupported) if there is no operand or one is not on a
    /// 16-byte boundary.
    pub fn send(self) -> Result<(), PostError> {
        self.post(None)
    }

    /// Posts the CALC as an RDMA WRITE to the start of `remote`.
    ///
    /// # Errors
    /// As for [every request](crate::Request#errors), and
    /// [`Unsupported`](crate::PostError::Unsupported) if there is no operand or one is not on a
    /// 16-byte boundary.
    pub fn write(self, remote: RemoteRegion) -> Result<(), PostError> {
        self.post(Some(remote))
    }

    fn post(self, remote: Option<RemoteRegion>) -> Result<(), PostError> {
        let Self { qp, host, calc, region, offsets, id, signaled } = self;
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
            } else if operand(offset)?.slice.borrows.domain != qp.pd().id() {
                return Err(PostError::WrongDomain);
            }
        }
        let operands = offsets.iter().flat_map(operand);

        let seq = qp.seq(Direction::Send);
        let request = if let Some(remote) = remote { qp.write(remote) } else { qp.send() };
        let mut request = if signaled { request.signaled(id) } else { request.id(id) };
        let Some(host) = host else {
            request.wqe.set_opmod(calc.opmod().0);
            let list = operands.map(|operand| operand.slice);
            return request.wqe.post_reduced(list, Operand::BYTES as u32);
        };
        let queue = request.wqe.sq.queue().clone();
        request.gather(&[host.results.slice(host.result_range(seq))?])?;
        host.held.push_back(HeldCalc { seq, opmod: calc.opmod(), operands: count });
        // No WQE names the operands, yet their addresses must stay readable until this is retired.
        region.slice(..0)?.borrows.add_until(&queue, seq + 1);
        host.operands.extend(operands.map(|operand| operand.host));
        Ok(())
    }
}

/// The CALCs that one QP holds on the host engine. Each is posted as a plain SEND or WRITE, whose
/// data the CPU computes just before it rings the doorbell.
#[derive(Debug)]
pub(super) struct HostCalcs {
    /// One result for each request that can be outstanding.
    results: Region<Shared>,
    held: VecDeque<HeldCalc>,
    /// The virtual addresses of the held CALCs' operands, in order.
    operands: VecDeque<usize>,
}

#[derive(Debug)]
struct HeldCalc {
    seq: u64,
    opmod: CalcOpmod,
    operands: usize,
}

impl HostCalcs {
    pub(super) fn new(qp: &QueuePair<Rc>) -> Result<Self> {
        let (depth, sges) = (qp.limits().send_depth, qp.limits().send_sges);
        Ok(Self {
            results: qp.pd().shared(Memory::zeroed(depth * Operand::BYTES)?, Access::empty())?,
            held: VecDeque::with_capacity(depth),
            operands: VecDeque::with_capacity(depth * sges),
        })
    }

    fn result_range(&self, seq: u64) -> std::ops::Range<usize> {
        let start = (seq % (self.results.len() / Operand::BYTES) as u64) as usize * Operand::BYTES;
        start..start + Operand::BYTES
    }

    /// Computes the result of each held CALC before the sequence number `end`.
    pub(super) fn reduce_until(&mut self, qp: &QueuePair<Rc>, end: u64) {
        while let Some(&HeldCalc { seq, opmod, operands }) = self.held.front()
            && seq < end
        {
            self.held.pop_front();
            let operands = self.operands.drain(..operands);
            // The QP was stopped, so the request may have been retired and its operands freed.
            if seq < qp.handed_over(Direction::Send) {
                continue;
            }
            let result = opmod.reduce(operands.map(|address| {
                let mut bytes = [0; Operand::BYTES];
                let from = std::ptr::with_exposed_provenance(address);
                // SAFETY: the request has not been handed to the poller, so it keeps its regions.
                unsafe { hw::read_as_device(from, &mut bytes) };
                CalcOperand::from_bytes(bytes)
            }));
            let (offset, bytes) =
                (self.result_range(seq).start, result.unwrap_or_default().to_bytes());
            self.results.write(offset, &bytes).expect("an offset lies inside the results");
        }
    }

    pub(super) fn clear(&mut self) {
        self.held.clear();
        self.operands.clear();
    }
}
