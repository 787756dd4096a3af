//! A context's QPs by the user index in their CQEs.
//!
//! A single-threaded CQ is polled without a lock while other threads make QPs, so the table never
//! moves its memory.

use std::alloc::{Layout, alloc_zeroed, handle_alloc_error};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use mlx5_hwdefs::Be32;

use crate::lock::cold;

/// The address of a QP's queues, whose low bits say which of its CQEs are ours to retire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry(usize);

impl Entry {
    pub(crate) const SQ: usize = 1;
    pub(crate) const RQ: usize = 2;
    pub(crate) const SRQ: usize = 4;
    /// A QP with this index is being reset or destroyed, so each CQ says whose its CQEs are.
    pub(crate) const STOPPING: Self = Self(8);
    pub(crate) const NONE: Self = Self(0);
    const BITS: usize = 15;

    pub(crate) fn new<T>(queues: &T, bits: usize) -> Self {
        const { assert!(align_of::<T>() > Self::BITS) };
        Self(ptr::from_ref(queues).expose_provenance() | bits)
    }

    #[inline(always)]
    pub(crate) fn has(self, bits: usize) -> bool {
        self.0 & bits != 0
    }

    #[inline(always)]
    pub(crate) fn queues<T>(self) -> *const T {
        ptr::with_exposed_provenance(self.0 & !Self::BITS)
    }
}

/// The QPs whose indices differ only in their last byte.
type Page = [AtomicUsize; 1 << u8::BITS];

/// It takes the bytes of an index as they lie in a CQE, so a poll shifts and swaps nothing.
pub(crate) struct QpTable([AtomicPtr<Page>; 1 << u16::BITS]);

/// The table of a CQ that has no queue of ours.
pub(crate) static EMPTY: QpTable =
    QpTable([const { AtomicPtr::new(ptr::null_mut()) }; 1 << u16::BITS]);

impl QpTable {
    pub(crate) fn new() -> Box<Self> {
        let layout = Layout::new::<Self>();
        // SAFETY: null pointers are all zeros. Few of the table's pages are ever written.
        unsafe {
            let table =
                NonNull::new(alloc_zeroed(layout)).unwrap_or_else(|| handle_alloc_error(layout));
            Box::from_raw(table.cast().as_ptr())
        }
    }

    #[inline(always)]
    fn place(&self, word: &Be32) -> (&AtomicPtr<Page>, usize) {
        let [_, high @ .., low]: &[u8; 4] = zerocopy::transmute_ref!(word);
        (&self.0[usize::from(u16::from_ne_bytes(*high))], usize::from(*low))
    }

    /// The QP that the low 24 bits of a CQE's word name.
    #[inline(always)]
    pub(crate) fn named_by(&self, word: &Be32) -> Entry {
        let (page, at) = self.place(word);
        // SAFETY: a page lives as long as the table.
        let Some(page) = (unsafe { page.load(Acquire).as_ref() }) else {
            cold();
            return Entry::NONE;
        };
        Entry(page[at].load(Acquire))
    }

    pub(crate) fn set(&self, uidx: u32, entry: Entry) {
        let (page, at) = self.place(&Be32::new(uidx));
        let new = || Box::into_raw(Box::new([const { AtomicUsize::new(0) }; 1 << u8::BITS]));
        _ = page.fetch_update(AcqRel, Acquire, |old| old.is_null().then(new));
        // SAFETY: the page exists now, and lives as long as the table.
        unsafe { (*page.load(Acquire))[at].store(entry.0, Release) };
    }
}

impl Drop for QpTable {
    fn drop(&mut self) {
        for page in self.0.iter_mut().map(|page| *page.get_mut()).filter(|page| !page.is_null()) {
            // SAFETY: `set` made the page from a box.
            drop(unsafe { Box::from_raw(page) });
        }
    }
}
