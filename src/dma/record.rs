//! Doorbell records.

use std::ptr::NonNull;

use mlx5_hwdefs::Be32;
use volatile_register::WO;

use crate::mmio;

/// One word of a doorbell record.
#[derive(Clone, Copy)]
pub(crate) struct DoorbellRecord(NonNull<WO<Be32>>);

// SAFETY: a word has one writer, its queue, which moves as a whole.
unsafe impl Send for DoorbellRecord {}

impl DoorbellRecord {
    /// # Safety
    /// Word `word` of `record` must be ours to write while the result is used.
    pub(crate) unsafe fn new(record: *mut u32, word: usize) -> Option<Self> {
        // SAFETY: the caller vouches that the word is part of the record.
        NonNull::new(record).map(|record| Self(unsafe { record.add(word) }.cast()))
    }

    /// Hands the device what was stored before this.
    #[inline(always)]
    pub(crate) fn publish(self, value: Be32) {
        mmio::to_device_barrier();
        self.store(value);
    }

    /// Hands the device back what was loaded before this.
    #[inline(always)]
    pub(crate) fn release(self, value: Be32) {
        mmio::from_device_barrier();
        self.store(value);
    }

    #[inline(always)]
    fn store(self, value: Be32) {
        // SAFETY: the word is live host memory, and `WO` is a volatile cell of the same layout.
        unsafe { self.0.as_ref().write(value) }
    }
}
