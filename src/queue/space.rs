//! Keeping a CQ from overrunning.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::{Error, ErrorKind, Result};

/// When a CQ's entries are set aside for requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Accounting {
    /// A queue reserves its depth when it is made.
    Reserved,
    /// A request takes a credit when it is posted.
    Credits,
    /// Never: the caller keeps count.
    Unchecked,
}

/// The accounts of a CQ's entries.
pub(crate) struct CqSpace {
    pub(crate) capacity: u64,
    pub(crate) accounting: Accounting,
    /// Whether an application created the ring, so that a batch is taken out of the ring's entries.
    pub(crate) adopted: bool,
    taken: AtomicU64,
    poller: PollerSide,
}

#[derive(Default)]
#[repr(align(64))]
struct PollerSide {
    consumed: AtomicU64,
    /// The credits that completed requests have returned. Only the poller writes the count, so
    /// returning a credit is a plain store.
    returned: AtomicU64,
}

impl CqSpace {
    /// The most CQEs that a poll reads before it updates the doorbell record. Their requests' slots
    /// may be in use again by then, so a ring needs as many entries beyond its capacity.
    pub(crate) const BATCH: u32 = 64;

    /// The size of a batch in a ring of `entries` that an application created.
    pub(crate) fn adopted_batch(entries: u32) -> u32 {
        entries.div_ceil(Self::BATCH).min(Self::BATCH)
    }

    pub(crate) fn new(capacity: u32, accounting: Accounting) -> Self {
        Self {
            capacity: capacity.into(),
            accounting,
            adopted: false,
            taken: AtomicU64::new(0),
            poller: PollerSide::default(),
        }
    }

    pub(crate) fn has_credits(&self) -> bool {
        self.accounting == Accounting::Credits
    }

    fn ceiling(&self) -> u64 {
        self.capacity + if self.has_credits() { self.poller.returned.load(Acquire) } else { 0 }
    }

    pub(crate) fn available(&self) -> u64 {
        self.ceiling().saturating_sub(self.taken.load(Relaxed)).min(self.capacity)
    }

    pub(crate) fn take(&self, entries: u64) -> bool {
        let add = |taken: u64| Some(taken + entries).filter(|&taken| taken <= self.ceiling());
        self.taken.fetch_update(Acquire, Acquire, add).is_ok()
    }

    /// The total depth of queues that can still be created.
    pub(crate) fn reservable(&self) -> u64 {
        if self.accounting == Accounting::Reserved { self.available() } else { u64::MAX }
    }

    /// Sets `entries` aside for queues that are being created.
    pub(crate) fn reserve(&self, entries: u64) -> Result<()> {
        if self.take(entries) { Ok(()) } else { Err(self.too_small(entries)) }
    }

    /// The refusal of queues whose depths add up to `entries`.
    pub(crate) fn too_small(&self, entries: u64) -> Error {
        let (available, capacity) = (self.available(), self.capacity);
        let needed = capacity - available + entries;
        let fitting = match self.adopted {
            true => format!(
                "set the depths that were asked of verbs, which rounds them up, or create the CQ with {} entries",
                adoptable_for(needed)
            ),
            false => format!("make a CQ of {needed} entries"),
        };
        let message = format!(
            "queues of depth {entries} need as many CQ entries, but only {available} of {capacity} are \
             left: {fitting}, or build it with credits()"
        );
        Error::new(ErrorKind::Limit, message)
    }

    pub(crate) fn release(&self, entries: u64) {
        self.taken.fetch_sub(entries, Release);
    }

    /// The consumer index, as last published.
    pub(crate) fn consumed(&self) -> u64 {
        self.poller.consumed.load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn publish(&self, consumed: u64, returned: u64) {
        self.poller.consumed.store(consumed, Release);
        self.poller.returned.store(returned, Release);
    }
}

/// The smallest CQ that has a capacity of `entries` once it is adopted.
fn adoptable_for(entries: u64) -> u64 {
    let capacity = |size: u64| size - u64::from(CqSpace::adopted_batch(size as u32));
    (entries..).find(|&size| capacity(size) >= entries).unwrap_or(entries)
}
