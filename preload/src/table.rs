//! A device's QPs by number.
//!
//! A single-threaded CQ is polled without a lock while other threads make QPs, so the table never
//! moves or frees its memory.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// The two levels cover the 24 bits of a QP number.
const LEVEL: usize = 1 << 12;

type Page = [AtomicPtr<()>; LEVEL];

static EMPTY: Page = [const { AtomicPtr::new(ptr::null_mut()) }; LEVEL];

/// A pointer to a QP's queues, whose low bits say which of its CQEs are ours to retire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry(*mut ());

impl Entry {
    pub(crate) const SQ: usize = 1;
    pub(crate) const RQ: usize = 2;
    pub(crate) const SRQ: usize = 4;
    /// The QP is being reset or destroyed, so its CQEs must wait.
    pub(crate) const STOPPING: Self = Self(ptr::without_provenance_mut(8));
    pub(crate) const NONE: Self = Self(ptr::null_mut());
    const BITS: usize = 15;

    pub(crate) fn new<T>(queues: &T, bits: usize) -> Self {
        const { assert!(align_of::<T>() > Self::BITS) };
        Self(ptr::from_ref(queues).cast_mut().map_addr(|address| address | bits).cast())
    }

    #[inline(always)]
    pub(crate) fn has(self, bits: usize) -> bool {
        self.0.addr() & bits != 0
    }

    #[inline(always)]
    pub(crate) fn queues<T>(self) -> *const T {
        self.0.map_addr(|address| address & !Self::BITS).cast()
    }
}

pub(crate) struct QpTable([AtomicPtr<Page>; LEVEL]);

impl QpTable {
    pub(crate) fn new() -> Box<Self> {
        Box::new(Self([const { AtomicPtr::new((&raw const EMPTY).cast_mut()) }; LEVEL]))
    }

    #[inline(always)]
    fn word(&self, qpn: u32) -> &AtomicPtr<()> {
        // SAFETY: no page is ever freed.
        let page = unsafe { &*self.0[qpn as usize / LEVEL % LEVEL].load(Acquire) };
        &page[qpn as usize % LEVEL]
    }

    #[inline(always)]
    pub(crate) fn get(&self, qpn: u32) -> Entry {
        Entry(self.word(qpn).load(Acquire))
    }

    pub(crate) fn set(&self, qpn: u32, entry: Entry) {
        let page = &self.0[qpn as usize / LEVEL % LEVEL];
        _ = page.fetch_update(AcqRel, Acquire, |old| {
            let new = || {
                vec![(); LEVEL]
                    .into_iter()
                    .map(|()| AtomicPtr::<()>::default())
                    .collect::<Box<[_]>>()
            };
            ptr::eq(old, &EMPTY).then(|| Box::into_raw(new()).cast())
        });
        self.word(qpn).store(entry.0, Release);
    }
}
