//! The operands of masked atomics, which act on chosen bits of a 4-byte or 8-byte word.

use core::fmt;

use crate::wqe::take;
use crate::{Be32, Be64, CtrlSeg, DecodeError, Opcode};

layout! {
    /// The operands of a 4-byte masked compare-and-swap.
    MaskedCs32Seg[16] {
        /// The value to swap in.
        swap @ 0: Be32,
        /// The value to compare with.
        compare @ 4: Be32,
        /// The bits that a match replaces.
        swap_mask @ 8: Be32,
        /// The bits that must match.
        compare_mask @ 12: Be32,
    }
}

impl MaskedCs32Seg {
    /// Builds the segment from its operands, in the order in which they are stored.
    #[inline(always)]
    pub const fn new(swap: u32, compare: u32, swap_mask: u32, compare_mask: u32) -> Self {
        Self {
            swap: Be32::new(swap),
            compare: Be32::new(compare),
            swap_mask: Be32::new(swap_mask),
            compare_mask: Be32::new(compare_mask),
        }
    }
}

layout! {
    /// The operands of an 8-byte masked compare-and-swap. They take two ds, and may wrap between
    /// them.
    MaskedCs64Seg[32] {
        /// The value to swap in.
        swap @ 0: Be64,
        /// The value to compare with.
        compare @ 8: Be64,
        /// The bits that a match replaces.
        swap_mask @ 16: Be64,
        /// The bits that must match.
        compare_mask @ 24: Be64,
    }
}

impl MaskedCs64Seg {
    /// Builds the segment from its operands, in the order in which they are stored.
    #[inline(always)]
    pub const fn new(swap: u64, compare: u64, swap_mask: u64, compare_mask: u64) -> Self {
        Self {
            swap: Be64::new(swap),
            compare: Be64::new(compare),
            swap_mask: Be64::new(swap_mask),
            compare_mask: Be64::new(compare_mask),
        }
    }
}

layout! {
    /// The operands of a 4-byte masked fetch-and-add.
    MaskedFa32Seg[16] {
        /// The value to add.
        add @ 0: Be32,
        /// The top bit of each field: no carry leaves a bit that is set here.
        boundary @ 4: Be32,
        /// Reserved, and always zero.
        reserved @ 8: [u8; 8],
    }
}

impl MaskedFa32Seg {
    /// Builds the segment from its operands. With no `boundary`, the word is one field.
    #[inline(always)]
    pub const fn new(add: u32, boundary: u32) -> Self {
        Self { add: Be32::new(add), boundary: Be32::new(boundary), reserved: [0; 8] }
    }
}

layout! {
    /// The operands of an 8-byte masked fetch-and-add.
    MaskedFa64Seg[16] {
        /// The value to add.
        add @ 0: Be64,
        /// The top bit of each field: no carry leaves a bit that is set here.
        boundary @ 8: Be64,
    }
}

impl MaskedFa64Seg {
    /// Builds the segment from its operands. With no `boundary`, the word is one field.
    #[inline(always)]
    pub const fn new(add: u64, boundary: u64) -> Self {
        Self { add: Be64::new(add), boundary: Be64::new(boundary) }
    }
}

/// A decoded masked atomic, with its operands widened to 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaskedAtomic {
    /// The size of the word: 4 or 8.
    pub bytes: u8,
    /// The operation on the word, with its operands.
    pub operation: MaskedOperation,
}

/// The operation of a masked atomic, with its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of the segments")]
pub enum MaskedOperation {
    /// A masked compare-and-swap, with the fields of [`MaskedCs64Seg`].
    CompareSwap { swap: u64, compare: u64, swap_mask: u64, compare_mask: u64 },
    /// A masked fetch-and-add, with the fields of [`MaskedFa64Seg`].
    FetchAdd { add: u64, boundary: u64 },
}

impl MaskedAtomic {
    /// The opcode modifier for a 4-byte word.
    pub const OPMOD_32: u8 = 0x08;
    /// The opcode modifier for an 8-byte word.
    pub const OPMOD_64: u8 = 0x09;

    pub(crate) fn take(ctrl: &CtrlSeg, rest: &mut &[u8]) -> Result<Self, DecodeError> {
        use MaskedOperation::{CompareSwap, FetchAdd};
        let (bytes, operation) = match (ctrl.opcode(), ctrl.opmod()) {
            (Opcode::ATOMIC_MASKED_CS, Self::OPMOD_32) => {
                let seg = MaskedCs32Seg::from_bytes(take(rest)?);
                let [swap, compare, swap_mask, compare_mask] =
                    [seg.swap, seg.compare, seg.swap_mask, seg.compare_mask]
                        .map(|operand| operand.get().into());
                (4, CompareSwap { swap, compare, swap_mask, compare_mask })
            }
            (Opcode::ATOMIC_MASKED_CS, Self::OPMOD_64) => {
                let seg = MaskedCs64Seg::from_bytes(take(rest)?);
                let [swap, compare, swap_mask, compare_mask] =
                    [seg.swap, seg.compare, seg.swap_mask, seg.compare_mask].map(Be64::get);
                (8, CompareSwap { swap, compare, swap_mask, compare_mask })
            }
            (Opcode::ATOMIC_MASKED_FA, Self::OPMOD_32) => {
                let seg = MaskedFa32Seg::from_bytes(take(rest)?);
                (4, FetchAdd { add: seg.add.get().into(), boundary: seg.boundary.get().into() })
            }
            (Opcode::ATOMIC_MASKED_FA, Self::OPMOD_64) => {
                let seg = MaskedFa64Seg::from_bytes(take(rest)?);
                (8, FetchAdd { add: seg.add.get(), boundary: seg.boundary.get() })
            }
            (opcode, _) => return Err(DecodeError::Opcode(opcode)),
        };
        Ok(Self { bytes, operation })
    }
}

impl fmt::Display for MaskedAtomic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "masked bytes={} ", self.bytes)?;
        match self.operation {
            MaskedOperation::CompareSwap { swap, compare, swap_mask, compare_mask } => write!(
                f,
                "swap={swap:#x} compare={compare:#x} swap_mask={swap_mask:#x} \
                 compare_mask={compare_mask:#x}"
            ),
            MaskedOperation::FetchAdd { add, boundary } => {
                write!(f, "add={add:#x} boundary={boundary:#x}")
            }
        }
    }
}
