//! Scatter-to-CQE: copying a small message out of its CQE, to where its WQE points.

use std::ops::Range;
use std::ptr;

use mlx5_direct::ffi::hw::{Ring, Segment, copy_short};
use mlx5_direct::ffi::{IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS};
use mlx5_hwdefs::{DS_BYTES, DataSeg, WQEBB_BYTES};

use crate::context::slots;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Block(
    #[expect(dead_code, reason = "it is read through the ring")] [Segment; WQEBB_BYTES / DS_BYTES],
);

/// A copy of a ring that libmlx5 is about to free. Its WQEs still say where data must go.
pub(crate) struct RingCopy {
    original: Ring,
    copy: Ring,
    _blocks: Vec<Block>,
}

impl RingCopy {
    /// Returns `None` if there is no memory for it.
    ///
    /// # Safety
    /// The ring must be live, and no thread may be posting to it.
    pub(crate) unsafe fn new(original: Ring) -> Option<Self> {
        let mut blocks = slots::<Block>(original.size() / WQEBB_BYTES).ok()?.into_vec();
        let start = blocks.as_mut_ptr().cast::<u8>();
        // SAFETY: the blocks are as long as the ring, and live as long as the copy.
        let copy = unsafe {
            start.copy_from_nonoverlapping(original.at(0), original.size());
            Ring::new(start, original.size())?
        };
        Some(Self { original, copy, _blocks: blocks })
    }

    /// The copy of `ring`, or else `ring` itself.
    pub(crate) fn instead_of(copies: &[Self], ring: Ring) -> Ring {
        copies.iter().find(|copy| copy.original.at(0) == ring.at(0)).map_or(ring, |copy| copy.copy)
    }
}

// SAFETY: the copy is only read, and the original is only compared.
unsafe impl Sync for RingCopy {}

/// Fills the data segments at these offsets of `ring`, and returns an `ibv_wc_status`.
///
/// # Safety
/// The segments must be those of an outstanding request. As under libmlx5, the program must have
/// given addresses that the CPU can write.
#[inline(always)]
pub(crate) unsafe fn place(data: &[u8], ring: Ring, segments: Range<usize>, null_lkey: u32) -> u32 {
    // A terminator has no bytes.
    let DataSeg { byte_count, lkey, addr } = DataSeg::from_bytes(ring.load(segments.start));
    // SAFETY: passed on to the caller.
    unsafe {
        if segments.is_empty() || data.len() > byte_count.get() as usize || lkey.get() == null_lkey
        {
            return place_in_parts(data, ring, segments, null_lkey);
        }
        copy_short(data, ptr::with_exposed_provenance_mut(addr.get() as usize));
    }
    IBV_WC_SUCCESS
}

/// As [`place`], for data that the first segment does not take.
#[inline(never)]
unsafe fn place_in_parts(
    mut data: &[u8],
    ring: Ring,
    segments: Range<usize>,
    null_lkey: u32,
) -> u32 {
    let mut offset = segments.start;
    while !data.is_empty() {
        let segment = DataSeg::from_bytes(ring.load(offset));
        if offset >= segments.end || segment.is_terminator() {
            return IBV_WC_LOC_LEN_ERR;
        }
        let (part, rest) = data.split_at(data.len().min(segment.byte_count.get() as usize));
        if segment.lkey.get() != null_lkey {
            // SAFETY: passed on to the caller.
            unsafe {
                copy_short(part, ptr::with_exposed_provenance_mut(segment.addr.get() as usize))
            };
        }
        (data, offset) = (rest, offset + DS_BYTES);
    }
    IBV_WC_SUCCESS
}
