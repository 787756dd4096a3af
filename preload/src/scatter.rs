//! Scatter-to-CQE: copying a small message out of its CQE, to where its WQE points.

use std::ops::Range;
use std::ptr;

use mlx5_direct::ffi::hw::{Ring, copy_short};
use mlx5_direct::ffi::{IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS};
use mlx5_hwdefs::{DS_BYTES, DataSeg};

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
