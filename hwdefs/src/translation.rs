//! The translation list of a UMR: the memory that an indirect key stands for.

use core::fmt;
use core::marker::PhantomData;

use crate::{Be16, Be32, Be64, DS_BYTES, DecodeError};

layout! {
    /// Key, length and memory address: one range in a plain list (`mlx5_wqe_umr_klm_seg`).
    #[doc(alias = "mlx5_wqe_umr_klm_seg")]
    KlmSeg[16] {
        /// The length, at most [`MAX_LEN`](Self::MAX_LEN).
        byte_count @ 0: Be32,
        /// The local key of the range.
        mkey @ 4: Be32,
        /// The address, as it was registered.
        addr @ 8: Be64,
    }
}

impl KlmSeg {
    /// The longest range: 2 GiB.
    pub const MAX_LEN: u32 = 1 << 31;

    /// Builds the entry for one range.
    #[inline(always)]
    pub const fn new(addr: u64, len: u32, mkey: u32) -> Self {
        Self { byte_count: Be32::new(len), mkey: Be32::new(mkey), addr: Be64::new(addr) }
    }
}

impl fmt::Display for KlmSeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (addr, len, mkey) = (self.addr.get(), self.byte_count.get(), self.mkey.get());
        write!(f, "klm addr={addr:#x} len={len} lkey={mkey:#x}")
    }
}

layout! {
    /// The header of an interleaved list (`mlx5_wqe_umr_repeat_block_seg`). Each cycle takes a
    /// piece from every entry in turn.
    #[doc(alias = "mlx5_wqe_umr_repeat_block_seg")]
    RepeatHeaderSeg[16] {
        /// The bytes in one cycle.
        byte_count @ 0: Be32,
        /// The marker of a header, which is always [`OP`](Self::OP).
        op @ 4: Be32,
        /// The number of cycles.
        repeat_count @ 8: Be32,
        /// Reserved, and always zero.
        reserved @ 12: Be16,
        /// The number of entries that follow.
        num_ent @ 14: Be16,
    }
}

impl RepeatHeaderSeg {
    /// The reserved key that tells this header from a [`KlmSeg`].
    pub const OP: u32 = 0x400;

    /// Returns the header of `entries` entries whose pieces add up to `cycle_bytes`.
    #[inline(always)]
    pub const fn new(cycle_bytes: u32, repeat_count: u32, entries: u16) -> Self {
        Self {
            byte_count: Be32::new(cycle_bytes),
            op: Be32::new(Self::OP),
            repeat_count: Be32::new(repeat_count),
            reserved: Be16::new(0),
            num_ent: Be16::new(entries),
        }
    }
}

impl fmt::Display for RepeatHeaderSeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "repeat count={} cycle={}", self.repeat_count.get(), self.byte_count.get())
    }
}

layout! {
    /// One source of pieces in an interleaved list (`mlx5_wqe_umr_repeat_ent_seg`).
    #[doc(alias = "mlx5_wqe_umr_repeat_ent_seg")]
    RepeatEntrySeg[16] {
        /// The distance from the start of one piece to the start of the next.
        stride @ 0: Be16,
        /// The length of a piece.
        byte_count @ 2: Be16,
        /// The local key of the pieces.
        mkey @ 4: Be32,
        /// The address of the first piece.
        addr @ 8: Be64,
    }
}

impl RepeatEntrySeg {
    /// Builds the entry for pieces of `len` bytes that start `stride` apart.
    #[inline(always)]
    pub const fn new(addr: u64, len: u16, stride: u16, mkey: u32) -> Self {
        Self {
            stride: Be16::new(stride),
            byte_count: Be16::new(len),
            mkey: Be32::new(mkey),
            addr: Be64::new(addr),
        }
    }
}

impl fmt::Display for RepeatEntrySeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (addr, len, mkey) = (self.addr.get(), self.byte_count.get(), self.mkey.get());
        write!(f, "entry addr={addr:#x} len={len} stride={} lkey={mkey:#x}", self.stride.get())
    }
}

/// A decoded translation list, without its padding.
#[derive(Clone, Debug)]
pub enum Translation<'a> {
    /// Ranges, end to end. An invalidation has none.
    List(Entries<'a, KlmSeg>),
    /// Pieces taken from each entry in turn.
    Interleaved(RepeatHeaderSeg, Entries<'a, RepeatEntrySeg>),
}

impl<'a> Translation<'a> {
    pub(crate) fn parse(mut list: &'a [u8]) -> Result<Self, DecodeError> {
        if let Some((first, entries)) = list.split_first_chunk() {
            let header = RepeatHeaderSeg::from_bytes(*first);
            if header.op.get() == RepeatHeaderSeg::OP {
                let len = usize::from(header.num_ent.get()) * DS_BYTES;
                let entries = entries.get(..len).ok_or(DecodeError::TooFewDs)?;
                return Ok(Self::Interleaved(header, Entries(entries, PhantomData)));
            }
        }
        while let Some(unpadded) = list.strip_suffix(&[0; DS_BYTES]) {
            list = unpadded;
        }
        Ok(Self::List(Entries(list, PhantomData)))
    }
}

impl Default for Translation<'_> {
    /// The empty list.
    fn default() -> Self {
        Self::List(Entries(&[], PhantomData))
    }
}

/// The entries of a [`Translation`], in order.
#[derive(Clone, Debug)]
pub struct Entries<'a, T>(&'a [u8], PhantomData<T>);

macro_rules! entries {
    ($($entry:ident),+) => {$(
        impl Iterator for Entries<'_, $entry> {
            type Item = $entry;

            fn next(&mut self) -> Option<$entry> {
                let (entry, rest) = self.0.split_first_chunk()?;
                self.0 = rest;
                Some($entry::from_bytes(*entry))
            }
        }
    )+};
}

entries!(KlmSeg, RepeatEntrySeg);
