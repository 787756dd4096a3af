//! The ring of a send or receive queue.

use std::ptr::{self, NonNull};

use mlx5_hwdefs::{DS_BYTES, WQEBB_BYTES};

/// The bytes of one segment.
pub type Segment = [u8; DS_BYTES];

/// A send or receive ring. The device only reads it, and one thread at a time writes it.
#[derive(Clone, Copy)]
pub struct Ring {
    base: NonNull<u8>,
    /// The ring's size less one WQEBB.
    block_mask: usize,
}

// SAFETY: all copies of a view stay inside one queue, which moves as a whole.
unsafe impl Send for Ring {}

impl Ring {
    /// Returns `None` unless the ring is whole, aligned WQEBBs and a power of two in size.
    ///
    /// # Safety
    /// The range must be initialised, and ours to write while the result is used.
    pub unsafe fn new(base: *mut u8, size: usize) -> Option<Self> {
        let fits = size.is_power_of_two()
            && size >= WQEBB_BYTES
            && base.addr().is_multiple_of(WQEBB_BYTES);
        Some(Self { base: NonNull::new(base).filter(|_| fits)?, block_mask: size - WQEBB_BYTES })
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        self.block_mask + WQEBB_BYTES
    }

    /// The offset in the ring of the WQEBB that holds `offset`.
    #[inline(always)]
    pub fn block_offset(self, offset: usize) -> usize {
        offset & self.block_mask
    }

    /// The address of the byte at `offset`.
    #[inline(always)]
    pub fn at(self, offset: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(offset & (self.block_mask | (WQEBB_BYTES - 1)))
    }

    /// The address of the WQEBB that holds `offset`.
    #[inline(always)]
    pub fn block(self, offset: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(self.block_offset(offset))
    }

    /// Loads the segment that holds `offset`.
    #[inline(always)]
    pub fn load(self, offset: usize) -> Segment {
        // SAFETY: the address is aligned and inside the ring, which only this thread writes.
        unsafe { self.at(offset & !(DS_BYTES - 1)).cast::<Segment>().read() }
    }

    /// The bytes from `offset` to the end of the ring.
    #[inline(always)]
    pub fn until_wrap(self, offset: usize) -> usize {
        self.size() - (self.at(offset).addr() - self.base.addr().get())
    }

    /// Copies bytes in, and continues at the start of the ring when its end is reached.
    #[inline]
    pub fn write(self, offset: usize, bytes: &[u8]) {
        assert!(bytes.len() <= self.size());
        let (before, after) = bytes.split_at(bytes.len().min(self.until_wrap(offset)));
        // SAFETY: both parts are inside the ring, and no reference points there.
        unsafe {
            ptr::copy_nonoverlapping(before.as_ptr(), self.at(offset), before.len());
            if !after.is_empty() {
                ptr::copy_nonoverlapping(after.as_ptr(), self.base.as_ptr(), after.len());
            }
        }
    }

    /// Copies `len` bytes out, in whole segments.
    pub fn to_vec(self, offset: usize, len: usize) -> Vec<u8> {
        (offset..offset + len).step_by(DS_BYTES).flat_map(|offset| self.load(offset)).collect()
    }
}
