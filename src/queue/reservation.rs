//! A queue's reservation in its CQ, which bounds the queue's outstanding requests.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::control::Flush;
use super::slot::{Slots, SlotsView};
use super::{Accounting, CqShared, WorkQueue};
use crate::error::{PostError, Result};
use crate::util::lock;

/// The counters of a send queue, a receive queue or an SRQ. The counters run on across resets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueCounters {
    /// The requests that were accepted.
    pub posted: u64,
    /// The requests that polling has retired, with or without an error.
    pub completed: u64,
    /// The requests that failed for a cause of their own.
    pub failed: u64,
    /// The requests that were flushed.
    pub flushed: u64,
    /// The doorbells, or for receives the updates of the doorbell record.
    pub doorbells: u64,
}

/// Every outstanding request may come to need a CQE, since a failed QP flushes them all. So a queue
/// reserves an entry for each, or takes a credit at each post.
///
/// Dropping the reservation has the poller flush the outstanding requests, so the device must have
/// stopped by then.
pub(crate) struct Reservation {
    pub(crate) queue: Arc<WorkQueue>,
    pub(crate) depth: u64,
    pub(crate) cq: Arc<CqShared>,
    pub(crate) takes_credits: bool,
    /// The CQ entries that were reserved when the queue was created.
    reserved: u64,
    /// The slots that the poster uses. After a reset the poller may still use the earlier slots.
    slots: Mutex<Slots>,
    /// Whether the queue has been detached or abandoned.
    is_closed: AtomicBool,
}

impl Reservation {
    /// Attaches `queue` to its CQ.
    pub(crate) fn open(cq: &Arc<CqShared>, mut queue: WorkQueue, depth: u32) -> Result<Self> {
        // An SRQ's CQEs carry no credit, since one entry is as good as another.
        let takes_credits = cq.space.has_credits() && !queue.is_srq();
        let reserves = !takes_credits && cq.space.accounting != Accounting::Unchecked;
        let (depth, reserved) = (depth.into(), if reserves { depth.into() } else { 0 });
        cq.space.reserve(reserved)?;
        let slots = queue.poller.slots.get_mut().clone().into();
        let queue = cq.attach(depth, || Ok(queue)).inspect_err(|_| cq.space.release(reserved))?;
        let (cq, is_closed) = (cq.clone(), false.into());
        Ok(Self { queue, depth, cq, takes_credits, reserved, slots, is_closed })
    }

    /// Attaches a DC target, which may take messages before `start` has returned its queue.
    pub(crate) fn open_target(
        cq: &Arc<CqShared>,
        start: impl FnOnce() -> Result<WorkQueue>,
    ) -> Result<Self> {
        let (queue, slots) = (cq.attach(0, start)?, Slots::new(0).into());
        let (cq, is_closed) = (cq.clone(), false.into());
        Ok(Self { queue, depth: 0, cq, takes_credits: false, reserved: 0, slots, is_closed })
    }

    /// The poster's slots, which last until [`Reservation::renew`].
    pub(super) fn slots(&self) -> (SlotsView, usize) {
        let slots = lock(&self.slots);
        (slots.view(), slots.len())
    }

    /// As [`Reservation::slots`], for another thread.
    pub(super) fn shared_slots(&self) -> Slots {
        lock(&self.slots).clone()
    }

    /// The first sequence number that the queue itself has no slot for.
    #[inline(always)]
    pub(crate) fn end(&self) -> u64 {
        self.queue.tail() + self.depth
    }

    #[cold]
    pub(crate) fn take_credit(&self) -> Result<(), PostError> {
        self.cq.space.take(1).then_some(()).ok_or(PostError::CqFull)
    }

    /// The number of requests from `seq` on that would be accepted now, if `credits` are held for
    /// them.
    #[inline]
    pub(crate) fn free(&self, seq: u64, credits: u64) -> usize {
        let credits =
            if self.takes_credits { credits + self.cq.space.available() } else { u64::MAX };
        (self.depth - self.outstanding(seq)).min(credits) as usize
    }

    #[inline]
    pub(crate) fn outstanding(&self, seq: u64) -> u64 {
        seq.saturating_sub(self.queue.tail())
    }

    pub(crate) fn counters(&self, posted: u64, doorbells: u64) -> QueueCounters {
        let (failed, flushed) = self.queue.errors();
        QueueCounters { posted, completed: self.queue.tail(), failed, flushed, doorbells }
    }

    /// Has the poller flush the requests that the stopped device left outstanding, after the CQEs
    /// that are in the ring now. Returns the CQ index where those CQEs end.
    pub(crate) fn flush(&self) -> u64 {
        self.cq.flush(Flush::all(&self.queue))
    }

    /// As [`Reservation::flush`], and takes new slots for the requests that follow a reset.
    pub(super) fn renew(&self) -> u64 {
        let mut slots = lock(&self.slots);
        *slots = Slots::new(slots.len());
        self.cq.flush(Flush { renewed: Some(slots.clone()), ..Flush::all(&self.queue) })
    }

    /// Has the poller fail the entries of an SRQ that verbs refused to post.
    pub(crate) fn reject(&self, requests: Range<u64>) {
        self.cq.flush(Flush { requests, rejected: true, ..Flush::all(&self.queue) });
    }

    /// Leaks the outstanding requests and their buffers, because the device could not be stopped.
    pub(crate) fn abandon(&self) {
        self.is_closed.store(true, Relaxed);
        std::mem::forget((self.queue.clone(), lock(&self.slots).clone()));
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Detaches the queue after `stop`, which may free the queue's number. If `stop` returns
    /// `false`, the queue is abandoned instead.
    pub(crate) fn close(&mut self, stop: impl FnOnce() -> bool) {
        let order = self.cq.order();
        if !stop() {
            return self.abandon();
        }
        self.is_closed.store(true, Relaxed);
        self.queue.is_destroyed.store(true, Release);
        // Entries that may hold a CQE stay reserved until the poller has passed them.
        let kept = self.outstanding(self.queue.head()).min(self.reserved);
        self.cq.space.release(self.reserved - kept);
        self.cq.flush_in(&order, Flush { detach: Some(kept), ..Flush::all(&self.queue) });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !*self.is_closed.get_mut() {
            self.close(|| true);
        }
    }
}
