//! Masked atomics of 4 and 8 bytes, and swap.

use mlx5_hwdefs::{
    MaskedAtomic, MaskedCs32Seg, MaskedCs64Seg, MaskedFa32Seg, MaskedFa64Seg, Opcode,
};

use super::send::on_reliable;
use super::{Request, kind};
use crate::device::AtomicReplies;
use crate::error::{Operation, PostError};
use crate::hw::Segment;
use crate::memory::RemoteRegion;
use crate::queue::Writer;

mod sealed {
    pub trait Sealed: Copy + Into<u64> {}
    impl Sealed for u32 {}
    impl Sealed for u64 {}
}

/// The operand of a masked atomic: `u32` or `u64`.
pub trait Word: sealed::Sealed {}

impl Word for u32 {}
impl Word for u64 {}

const fn is_wide<W: Word>() -> bool {
    size_of::<W>() == size_of::<u64>()
}

impl<'q> Writer<'q> {
    #[inline(always)]
    fn masked<W: Word>(
        self,
        operation: Operation,
        opcode: Opcode,
        remote: RemoteRegion,
        (operands, more): (Segment, Option<Segment>),
    ) -> Request<'q, kind::Atomic> {
        let both = self.sq.limits.offloads.masked;
        let (replies, opmod) = match is_wide::<W>() {
            true => (both.wide, MaskedAtomic::OPMOD_64),
            false => (both.narrow, MaskedAtomic::OPMOD_32),
        };
        let kind = kind::Atomic { bytes: size_of::<W>() as u8, replies };
        let segments = [remote.segment(), operands, more.unwrap_or_default()];
        // A QP that was not built for masked atomics has no room for their segments.
        let count =
            if replies == AtomicReplies::None { 0 } else { 2 + usize::from(more.is_some()) };
        let mut request = self.atomic(operation, opcode, remote, &segments[..count], kind);
        let none =
            PostError::Unsupported("the QP has no masked atomics: build it with masked_atomics()");
        request.wqe.require(replies != AtomicReplies::None, none);
        request.wqe.set_opmod(opmod);
        request
    }
}

/// The operands are in the order of the segment: swap, compare, and the mask of each.
#[inline(always)]
fn compare_swap<W: Word>(operands: [u64; 4]) -> (Segment, Option<Segment>) {
    if is_wide::<W>() {
        let [swap, compare, swap_mask, compare_mask] = operands;
        let [values, masks]: [Segment; 2] =
            zerocopy::transmute!(MaskedCs64Seg::new(swap, compare, swap_mask, compare_mask));
        return (values, Some(masks));
    }
    let [swap, compare, swap_mask, compare_mask] = operands.map(|operand| operand as u32);
    (MaskedCs32Seg::new(swap, compare, swap_mask, compare_mask).to_bytes(), None)
}

#[inline(always)]
fn fetch_add<W: Word>(add: u64, boundaries: u64) -> (Segment, Option<Segment>) {
    match is_wide::<W>() {
        true => (MaskedFa64Seg::new(add, boundaries).to_bytes(), None),
        false => (MaskedFa32Seg::new(add as u32, boundaries as u32).to_bytes(), None),
    }
}

macro_rules! masked {
    ($this:ty, $q:lifetime) => {
        /// Starts an atomic that stores `new` in the aligned word at the start of `remote`. The QP
        /// must be built with [`masked_atomics`](crate::QpBuilder::masked_atomics), as for the
        /// masked forms.
        #[inline(always)]
        pub fn swap<W: Word>(
            self: $this,
            remote: RemoteRegion,
            new: W,
        ) -> Request<$q, kind::Atomic> {
            let operands = compare_swap::<W>([new.into(), 0, u64::MAX, 0]);
            self.writer().masked::<W>(Operation::Swap, Opcode::ATOMIC_MASKED_CS, remote, operands)
        }

        /// Starts a compare-and-swap that compares only the bits of `expected_mask`, and stores
        /// only those of `new_mask`.
        #[inline(always)]
        pub fn masked_compare_swap<W: Word>(
            self: $this,
            remote: RemoteRegion,
            (expected, expected_mask): (W, W),
            (new, new_mask): (W, W),
        ) -> Request<$q, kind::Atomic> {
            let operands = compare_swap::<W>([new, expected, new_mask, expected_mask].map(W::into));
            self.writer().masked::<W>(
                Operation::CompareSwap,
                Opcode::ATOMIC_MASKED_CS,
                remote,
                operands,
            )
        }

        /// Starts a fetch-and-add on several fields of one word. Each bit that is set in
        /// `boundaries` is the top of a field, and no carry leaves it. 0 makes a plain addition.
        #[inline(always)]
        pub fn masked_fetch_add<W: Word>(
            self: $this,
            remote: RemoteRegion,
            value: W,
            boundaries: W,
        ) -> Request<$q, kind::Atomic> {
            let operands = fetch_add::<W>(value.into(), boundaries.into());
            self.writer().masked::<W>(
                Operation::FetchAdd,
                Opcode::ATOMIC_MASKED_FA,
                remote,
                operands,
            )
        }
    };
}

on_reliable!(masked);
