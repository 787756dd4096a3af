//! Scatter-to-CQE: copying a small message out of its CQE, to where its WQE points.

use std::ops::Range;
use std::ptr;

use mlx5_direct::ffi::hw::{Ring, copy_short};
use mlx5_direct::ffi::{IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS};
use mlx5_hwdefs::{DS_BYTES, DataSeg};

/// A message inside a CQE.
#[derive(Clone, Copy)]
pub(crate) struct Scattered<'c> {
    pub(crate) data: &'c [u8],
    pub(crate) null_lkey: u32,
}

impl Scattered<'_> {
    /// Fills the data segments at these offsets of `ring`, and returns an `ibv_wc_status`.
    ///
    /// # Safety
    /// The segments must be those of an outstanding request. As under libmlx5, the program must
    /// have given addresses that the CPU can write.
    #[inline(always)]
    pub(crate) unsafe fn place(mut self, ring: Ring, segments: Range<usize>) -> u32 {
        let mut offset = segments.start;
        while !self.data.is_empty() {
            let segment = DataSeg::from_bytes(ring.load(offset));
            if offset >= segments.end || segment.is_terminator() {
                return IBV_WC_LOC_LEN_ERR;
            }
            let (part, rest) =
                self.data.split_at(self.data.len().min(segment.byte_count.get() as usize));
            if segment.lkey.get() != self.null_lkey {
                // SAFETY: passed on to the caller.
                unsafe {
                    copy_short(part, ptr::with_exposed_provenance_mut(segment.addr.get() as usize))
                };
            }
            (self.data, offset) = (rest, offset + DS_BYTES);
        }
        IBV_WC_SUCCESS
    }
}
