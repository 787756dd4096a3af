//! Deferring the drop of an object until the requests that borrow it have been retired.
//!
//! A reference count would put an atomic on the data path. Instead an object records each queue
//! that has ever borrowed it, and a send queue notes its last request for each such object.

#![deny(unsafe_code)]

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::{DomainId, ProtectionDomain};
use crate::util::lock;

/// What a dropped object knows of a work queue.
pub(crate) trait Progress: Send + Sync {
    /// Returns whether every request before the sequence number `end` has been retired.
    fn has_retired(&self, end: u64) -> bool;

    /// Forgets a dropped object, unless an outstanding request names it. Returns whether it did.
    fn forget(&self, id: BorrowId) -> bool;
}

/// Identifies an object that requests borrow. No two objects ever have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BorrowId(pub(crate) u64);

impl BorrowId {
    /// Each id is a nonzero multiple of this, so that a mask turns it into an offset in a table.
    pub(crate) const STEP: u64 = 32;

    /// No object has this id.
    pub(crate) const NONE: Self = Self(!(Self::STEP - 1));

    fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(BorrowId::STEP);
        Self(NEXT.fetch_add(Self::STEP, Ordering::Relaxed))
    }
}

/// The queues that may use one object.
#[derive(Debug)]
pub(crate) struct Borrows {
    pub(crate) id: BorrowId,
    pub(crate) domain: DomainId,
    /// Four bytes that each WQE which names the object contains, such as its lkey.
    pub(crate) key: [u8; 4],
    queues: Mutex<Queues>,
}

#[derive(Debug, Default)]
struct Queues {
    /// The send queues that keep their own note of the object.
    senders: Vec<Weak<dyn Progress>>,
    /// Each other queue, with the sequence number at which its use ends.
    until: Vec<(Weak<dyn Progress>, u64)>,
}

impl Queues {
    /// Removes queues that are done with the object `id`, and returns whether none is left.
    fn are_done(&mut self, id: BorrowId) -> bool {
        let Self { senders, until } = self;
        while senders.pop_if(|queue| queue.upgrade().is_none_or(|it| it.forget(id))).is_some() {}
        let is_done = |(queue, end): &mut (Weak<dyn Progress>, u64)| {
            queue.upgrade().is_none_or(|queue| queue.has_retired(*end))
        };
        while until.pop_if(is_done).is_some() {}
        senders.is_empty() && until.is_empty()
    }
}

impl Borrows {
    pub(crate) fn new(domain: DomainId, key: [u8; 4]) -> Self {
        // The posts to the first few queues allocate nothing.
        let queues = Queues { senders: Vec::with_capacity(4), until: Vec::with_capacity(2) }.into();
        Self { id: BorrowId::unique(), domain, key, queues }
    }

    /// Records a send queue that has just made its note of the object.
    pub(crate) fn add_sender(&self, queue: &Arc<impl Progress + 'static>) {
        let senders = &mut lock(&self.queues).senders;
        // The list is pruned only before it would grow, so that many QPs take linear time.
        if senders.len() == senders.capacity() {
            senders.retain(|queue| queue.strong_count() > 0);
            senders.reserve(senders.len());
        }
        senders.push(Arc::downgrade(queue) as _);
    }

    /// Records that the requests of `queue` before `end` may use the object.
    pub(crate) fn add_until(&self, queue: &Arc<impl Progress + 'static>, end: u64) {
        let until = &mut lock(&self.queues).until;
        let address = Arc::as_ptr(queue).addr();
        match until.binary_search_by_key(&address, |(known, _)| known.as_ptr().addr()) {
            Ok(index) => until[index].1 = end,
            Err(index) => {
                until.insert(index, (Arc::downgrade(queue) as _, end));
                until.retain(|(known, _)| known.strong_count() > 0);
            }
        }
    }
}

/// A dropped object that may still be in use.
struct Pending {
    id: BorrowId,
    queues: Queues,
    _value: Box<dyn Send>,
}

/// The dropped objects of one PD that may still be in use.
#[derive(Default)]
pub(super) struct PendingDrops(Mutex<VecDeque<Pending>>);

impl PendingDrops {
    /// Frees objects in turn until `misses` of them were still in use. Returns how many remain.
    fn free(&self, mut misses: usize) -> usize {
        // Deregistering under the lock is slow, but then a result of 0 means that every MR is gone.
        let pending = &mut *lock(&self.0);
        for _ in 0..pending.len() {
            let Some(mut oldest) = pending.pop_front() else { break };
            if !oldest.queues.are_done(oldest.id) {
                pending.push_back(oldest);
                misses -= 1;
                if misses == 0 {
                    break;
                }
            }
        }
        pending.len()
    }
}

impl ProtectionDomain {
    /// `key` is as in [`Borrows`].
    pub(crate) fn defer_drop<T: Send + 'static>(&self, value: T, key: [u8; 4]) -> Deferred<T> {
        Deferred { value: Some(value), borrows: Borrows::new(self.id(), key), pd: self.clone() }
    }

    /// Frees `value` once each queue has retired its requests before the sequence number beside it.
    pub(crate) fn free_after(
        &self,
        until: Vec<(Weak<dyn Progress>, u64)>,
        value: impl Send + 'static,
    ) {
        self.free_when_done(BorrowId::unique(), Queues { until, ..Queues::default() }, value);
    }

    fn free_when_done(&self, id: BorrowId, mut queues: Queues, value: impl Send + 'static) {
        if queues.are_done(id) {
            drop(value);
        } else {
            lock(&self.pending().0).push_back(Pending { id, queues, _value: Box::new(value) });
        }
        self.reclaim_some();
    }

    /// Frees the dropped regions, mkeys, send buffers and destinations that no request can still
    /// use, and returns how many remain.
    ///
    /// A dropped object waits only for the outstanding requests that name it. Until those have been
    /// retired its lkey and rkey stay valid, for peers too. Each registration and each such drop
    /// also frees what it finds, but looks no further than a few objects that are still in use.
    pub fn reclaim(&self) -> usize {
        self.pending().free(usize::MAX)
    }

    /// As [`Self::reclaim`], in constant time for each object that is freed.
    pub(crate) fn reclaim_some(&self) {
        self.pending().free(8);
    }
}

/// A value that requests borrow without owning it, so that its drop may be deferred.
pub(crate) struct Deferred<T: Send + 'static> {
    value: Option<T>,
    pub(crate) borrows: Borrows,
    pd: ProtectionDomain,
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only `drop` takes the value")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        let queues = std::mem::take(&mut *lock(&self.borrows.queues));
        self.pd.free_when_done(self.borrows.id, queues, self.value.take());
    }
}
