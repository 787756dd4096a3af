//! Keeping a CQ from overrunning.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{Error, ErrorKind, Result};

/// Who may fill a CQ's entries. Queues take them when they are made, or one at each post.
pub(crate) struct Account {
    pub(crate) capacity: u64,
    pub(crate) hands_out_credits: bool,
    taken: AtomicU64,
    poller: PollerSide,
}

#[derive(Default)]
#[repr(align(64))]
struct PollerSide {
    consumed: AtomicU64,
    /// The credits that completed requests have returned. Only this side writes it, so that
    /// returning one is a plain store.
    returned: AtomicU64,
}

impl Account {
    pub(crate) fn new(capacity: u32, hands_out_credits: bool) -> Self {
        Self {
            capacity: capacity.into(),
            hands_out_credits,
            taken: AtomicU64::new(0),
            poller: PollerSide::default(),
        }
    }

    fn ceiling(&self) -> u64 {
        self.capacity + if self.hands_out_credits { self.poller.returned.load(Acquire) } else { 0 }
    }

    pub(crate) fn available(&self) -> u64 {
        self.ceiling().saturating_sub(self.taken.load(Relaxed)).min(self.capacity)
    }

    pub(crate) fn take(&self, entries: u64) -> bool {
        let add = |taken: u64| Some(taken + entries).filter(|&taken| taken <= self.ceiling());
        self.taken.fetch_update(Acquire, Acquire, add).is_ok()
    }

    /// Takes as many of `entries` as there are, and gives that number.
    pub(crate) fn take_up_to(&self, entries: u64) -> u64 {
        let mut granted = 0;
        let add = |taken: u64| {
            granted = entries.min(self.ceiling().saturating_sub(taken));
            Some(taken + granted)
        };
        self.taken.fetch_update(Acquire, Acquire, add).map_or(0, |_| granted)
    }

    pub(crate) fn reserve(&self, entries: u64) -> Result<()> {
        if self.take(entries) {
            return Ok(());
        }
        let (available, capacity) = (self.available(), self.capacity);
        Err(Error::new(
            ErrorKind::Limit,
            format!(
                "a queue of depth {entries} needs as many CQ entries, but only {available} of {capacity} are \
                 left: make the CQ as large as its queues' depths together, or build it with credits()"
            ),
        ))
    }

    pub(crate) fn give_back(&self, entries: u64) {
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
