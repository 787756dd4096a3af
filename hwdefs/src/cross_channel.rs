//! Cross-channel (CORE-Direct): one queue waits for and releases others, and a send reduces its data.

use core::fmt;

use crate::doorbell::CQ_INDEX_MASK;
use crate::{Be32, Be64, Opcode, QUEUE_NUMBER_MASK};

layout! {
    /// The one segment of a WAIT, a SEND_ENABLE or a RECV_ENABLE.
    ///
    /// Cross-channel is **experimental**.
    WaitEnableSeg[16] {
        /// Reserved, and always zero.
        reserved @ 0: [u8; 8],
        /// The index of the CQE to wait for, or the queue's new producer counter.
        index @ 8: Be32,
        /// The number of the CQ or the QP.
        queue @ 12: Be32,
    }
}

impl WaitEnableSeg {
    /// The furthest that a WAIT can lie ahead of its CQ: half the range of a CQ's index.
    pub const HORIZON: u32 = CQ_INDEX_MASK / 2 + 1;

    /// Returns whether a WQE with this opcode has the segment.
    #[inline]
    pub const fn suits(opcode: Opcode) -> bool {
        matches!(opcode, Opcode::WAIT | Opcode::SEND_ENABLE | Opcode::RECV_ENABLE)
    }

    /// Waits until CQ `cqn` has had `cqes` entries since it was made.
    #[inline]
    pub const fn wait(cqn: u32, cqes: u32) -> Self {
        Self::new(cqn, cqes.wrapping_sub(1) & CQ_INDEX_MASK)
    }

    /// Lets a queue of QP `qpn` run up to `producer`, which is what its doorbell record would hold.
    #[inline]
    pub const fn enable(qpn: u32, producer: u16) -> Self {
        Self::new(qpn, producer as u32)
    }

    const fn new(queue: u32, index: u32) -> Self {
        Self { reserved: [0; 8], index: Be32::new(index), queue: Be32::new(queue) }
    }

    /// Returns the number of the CQ or the QP.
    #[inline]
    pub const fn number(&self) -> u32 {
        self.queue.get() & QUEUE_NUMBER_MASK
    }

    /// Returns an ENABLE's producer counter.
    #[inline]
    pub const fn producer(&self) -> u16 {
        self.index.get() as u16
    }

    /// Returns whether a WAIT is over once its CQ has had `cqes` entries. Indexes compare
    /// cyclically.
    #[inline]
    pub const fn is_reached(&self, cqes: u32) -> bool {
        cqes.wrapping_sub(1).wrapping_sub(self.index.get()) & CQ_INDEX_MASK < Self::HORIZON
    }
}

impl fmt::Display for WaitEnableSeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue={:#x} index={}", self.number(), self.index.get())
    }
}

codes! {
    /// The opmod that makes a SEND or a WRITE a CALC. It names the operation and the type together.
    CalcOpmod {
        /// The sum of signed or unsigned integers, which wraps.
        INT_ADD = 0x01, "INT_ADD";
        /// The sum of IEEE 754 doubles.
        FLOAT_ADD = 0x02, "FLOAT_ADD";
        /// The largest unsigned integer, with its location.
        MAX_LOC = 0x03, "MAX_LOC";
        /// The bitwise and of any type.
        AND = 0x04, "AND";
        /// The bitwise or of any type.
        OR = 0x05, "OR";
        /// The bitwise exclusive or of any type.
        XOR = 0x06, "XOR";
    }
}

impl CalcOpmod {
    /// Returns whether a WQE with this opcode can be a CALC.
    #[inline]
    pub const fn suits(opcode: Opcode) -> bool {
        matches!(opcode, Opcode::SEND | Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_IMM)
    }

    /// Returns the message that a CALC sends, or `None` if the opmod is unknown or there is no
    /// operand.
    ///
    /// No source settles the details, so these are choices: operands are taken in order, a sum that
    /// is not a number is the default quiet NaN, the lowest location wins a tie, and any other
    /// operation returns location 0.
    pub fn reduce(self, operands: impl IntoIterator<Item = CalcOperand>) -> Option<CalcOperand> {
        let combine: fn(u64, u64) -> u64 = match self {
            Self::INT_ADD => u64::wrapping_add,
            Self::FLOAT_ADD => add_floats,
            Self::AND => |a, b| a & b,
            Self::OR => |a, b| a | b,
            Self::XOR => |a, b| a ^ b,
            Self::MAX_LOC => {
                let rank = |operand: &CalcOperand| (operand.value.get(), !operand.location.get());
                return operands.into_iter().max_by_key(rank);
            }
            _ => return None,
        };
        let values = operands.into_iter().map(|operand| operand.value.get());
        Some(CalcOperand::new(values.reduce(combine)?, 0))
    }
}

fn add_floats(a: u64, b: u64) -> u64 {
    const QUIET_NAN: u64 = 0x7ff8 << 48;
    let sum = f64::from_bits(a) + f64::from_bits(b);
    if sum.is_nan() { QUIET_NAN } else { sum.to_bits() }
}

layout! {
    /// One operand of a CALC, or its result. Each data segment points to one, on a 16-byte
    /// boundary.
    CalcOperand[16] {
        /// The bits of the integer or the double.
        value @ 0: Be64,
        /// What [`CalcOpmod::MAX_LOC`] carries along with the value.
        location @ 8: Be64,
    }
}

impl CalcOperand {
    /// Builds an operand from its value and its location.
    #[inline]
    pub const fn new(value: u64, location: u64) -> Self {
        Self { value: Be64::new(value), location: Be64::new(location) }
    }
}
