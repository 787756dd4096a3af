//! How other threads attach queues to a CQ, and stop them, while it is being polled.
//!
//! A stopped queue leaves CQEs behind, and its QP number may be back in use before they are polled.
//! So a control message carries the CQ index where those CQEs end. The poller handles them as
//! usual, at that index flushes what is left, and only then reads the next message, which may
//! attach the number's new owner. No CQE is ever purged, and none can reach the wrong queue.
//!
//! A queue's message must be sent before the device can complete any of its requests. The call that
//! gives a DC target its number also starts the target. So until its message is sent, no other
//! message is, and the poller leaves a CQE that names no known queue where it is.
//!
//! A poll looks for messages only when it opens a batch or finds the ring empty. The poll loop
//! finds a queue's slots through the queue's `fast_path` pointer, so stopping a queue also points
//! that at an empty queue. A batch that is open by then leaves the stopped queue's CQEs to
//! [`resolve`](super::resolve).

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::slot::Slots;
use super::table::QpTable;
use super::verbs::VerbsCq;
use super::{CqSpace, Direction, Role, SharedState, WorkQueue};
use crate::error::{Error, QpState, Result};
use crate::hw::{CqRing, from_device_barrier};
use crate::sys::os::Notifier;
use crate::util::lock;

bitflags::bitflags! {
    /// Reasons for a poll to do more than read the ring.
    #[derive(Clone, Copy)]
    pub(crate) struct SlowPath: u64 {
        const MESSAGES = 1;
        const TRACE = 2;
        const TIMESTAMPS = 4;
        const VERBS = 8;
    }
}

/// Asks the poller to fail requests that the device will not complete.
pub(super) struct Flush {
    pub(super) queue: Arc<WorkQueue>,
    pub(super) requests: Range<u64>,
    /// Whether verbs refused all these requests.
    pub(super) rejected: bool,
    /// After a reset, the slots of the later requests.
    pub(super) renewed: Option<Slots>,
    /// If the queue is gone, the entries that are still reserved for it.
    pub(super) detach: Option<u64>,
}

impl Flush {
    pub(super) fn all(queue: &Arc<WorkQueue>) -> Self {
        let (queue, requests) = (queue.clone(), 0..queue.head());
        Self { queue, requests, rejected: false, renewed: None, detach: None }
    }
}

pub(super) enum Message {
    /// Adds a queue. The message brings a larger table if one is needed, so that the poller never
    /// allocates.
    Attach(Arc<WorkQueue>, Option<Box<QpTable>>),
    /// A flush that is due at this CQ index.
    Flush(u64, Flush),
}

/// Where a CQ's completions come from.
pub(crate) enum Source {
    /// `_memory` keeps the ring alive.
    Ring {
        ring: CqRing,
        is_compressed: bool,
        _memory: Box<dyn Send + Sync>,
    },
    Verbs(Arc<VerbsCq>),
}

/// The part of a CQ that its queues share with its poller.
pub(crate) struct CqShared {
    pub(crate) source: Source,
    pub(crate) space: CqSpace,
    slow_path: AtomicU64,
    state: Mutex<State>,
    /// Keeps the messages in the order in which the device assigns and frees QP numbers.
    order: Mutex<()>,
    /// Whether a queue may be completing requests before its message has been sent.
    is_attaching: AtomicBool,
    /// Whether the CQ has ever taken other receives than frames.
    has_other_receives: AtomicBool,
    notifier: Option<Arc<Notifier>>,
    /// A queue that never has a request. The `fast_path` of a stopped queue points here.
    empty_queue: Arc<WorkQueue>,
}

#[derive(Default)]
struct State {
    messages: VecDeque<Message>,
    attached: usize,
    table_capacity: usize,
    boundary: u64,
    has_ethernet_rq: bool,
    closed: bool,
}

impl CqShared {
    pub(crate) fn new(source: Source, space: CqSpace, notifier: Option<Arc<Notifier>>) -> Self {
        let verbs = if matches!(source, Source::Verbs(_)) { SlowPath::VERBS.bits() } else { 0 };
        let state = State { table_capacity: QpTable::INITIAL_CAPACITY, ..State::default() }.into();
        let empty_queue =
            Arc::new(WorkQueue::new(Role::Rq, 0, 0, Arc::new(SharedState::new(QpState::Failed))));
        empty_queue.set_fast_path(&empty_queue);
        Self {
            source,
            space,
            slow_path: verbs.into(),
            state,
            order: Mutex::default(),
            is_attaching: false.into(),
            has_other_receives: false.into(),
            notifier,
            empty_queue,
        }
    }

    pub(super) fn empty_queue(&self) -> &Arc<WorkQueue> {
        &self.empty_queue
    }

    /// Lets the poll loop retire the queue's requests. Under the lock, this either comes before the
    /// next stop, or that stop's message already keeps the poller on the slow path.
    pub(super) fn enable_fast_path(&self, queue: &WorkQueue) {
        let _state = lock(&self.state);
        queue.set_fast_path(queue.owner_of_slots());
    }

    #[inline(always)]
    pub(crate) fn verbs(&self) -> Option<&VerbsCq> {
        if let Source::Verbs(cq) = &self.source { Some(cq) } else { None }
    }

    /// Whether the device may write compressed runs.
    pub(crate) fn is_compressed(&self) -> bool {
        matches!(self.source, Source::Ring { is_compressed: true, .. })
    }

    /// Whether a CQE that is ready may belong to a queue whose message has yet to be sent. Ask
    /// before reading the messages.
    pub(super) fn is_attaching(&self) -> bool {
        self.is_attaching.load(Ordering::SeqCst)
    }

    pub(super) fn takes_only_frames(&self) -> bool {
        !self.has_other_receives.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub(super) fn slow_path(&self) -> SlowPath {
        SlowPath::from_bits_retain(self.slow_path.load(Ordering::Acquire))
    }

    pub(super) fn set_slow_path(&self, reason: SlowPath, on: bool) {
        match on {
            true => self.slow_path.fetch_or(reason.bits(), Ordering::AcqRel),
            false => self.slow_path.fetch_and(!reason.bits(), Ordering::AcqRel),
        };
    }

    fn send(&self, state: &mut State, message: Message) {
        if !state.closed {
            state.messages.push_back(message);
            self.set_slow_path(SlowPath::MESSAGES, true);
        }
    }

    /// Has `start` make a queue of this depth, and sends the queue to the poller.
    pub(super) fn attach(
        &self,
        depth: u64,
        start: impl FnOnce() -> Result<WorkQueue>,
    ) -> Result<Arc<WorkQueue>> {
        let _order = lock(&self.order);
        self.is_attaching.store(true, Ordering::SeqCst);
        let attached = start().and_then(|queue| self.send_attach(Arc::new(queue), depth));
        self.is_attaching.store(false, Ordering::SeqCst);
        attached
    }

    fn send_attach(&self, queue: Arc<WorkQueue>, depth: u64) -> Result<Arc<WorkQueue>> {
        let mut state = lock(&self.state);
        if matches!(queue.role, Role::EthernetRq) {
            if std::mem::replace(&mut state.has_ethernet_rq, true) {
                return Err(Error::invalid(
                    "the CQ takes the receives of an Ethernet QP already: give this one its own recv_cq",
                ));
            }
        } else if queue.direction() == Direction::Recv && depth != 0 {
            self.has_other_receives.store(true, Ordering::Release);
        }
        // The poller reaches an SRQ through the SRQ's QPs.
        if !queue.is_srq() {
            state.attached += 1;
            let table = (state.attached > state.table_capacity)
                .then(|| QpTable::with_capacity(state.attached, &self.empty_queue));
            state.table_capacity = table.as_ref().map_or(state.table_capacity, QpTable::capacity);
            self.send(&mut state, Message::Attach(queue.clone(), table.map(Box::new)));
        }
        Ok(queue)
    }

    /// Holds back other threads' messages. Take this before a call that frees a queue's number.
    pub(super) fn order(&self) -> MutexGuard<'_, ()> {
        lock(&self.order)
    }

    /// Sends the poller a flush, and returns the CQ index where the requests' CQEs end. The device
    /// must have stopped writing those CQEs.
    pub(super) fn flush(&self, flush: Flush) -> u64 {
        self.flush_in(&self.order(), flush)
    }

    /// As [`CqShared::flush`], for a caller that holds the [order](Self::order).
    pub(super) fn flush_in(&self, _order: &MutexGuard<'_, ()>, flush: Flush) -> u64 {
        let collected = self.collect();
        let has_completions = flush.queue.tail() < flush.requests.end;
        let mut state = lock(&self.state);
        flush.queue.set_fast_path(&self.empty_queue);
        if flush.detach.is_some() && !flush.queue.is_srq() {
            state.attached -= 1;
            state.has_ethernet_rq &= !matches!(flush.queue.role, Role::EthernetRq);
        }
        state.boundary = state.boundary.max(collected).max(self.produced());
        let boundary = state.boundary;
        self.send(&mut state, Message::Flush(boundary, flush));
        drop(state);
        if let Some(notifier) = self.notifier.as_ref().filter(|_| has_completions) {
            notifier.wake();
        }
        boundary
    }

    /// Has the poller fail the receives that verbs never took, if by then they are an RQ's oldest.
    pub(crate) fn flush_rejected(&self, queue: &Arc<WorkQueue>) {
        self.flush(Flush { requests: queue.rejected(), ..Flush::all(queue) });
    }

    /// On verbs, takes every work completion from the provider, so that a reset cannot discard any.
    /// Returns the number that the provider has returned so far.
    pub(crate) fn collect(&self) -> u64 {
        self.verbs().map_or(0, VerbsCq::collect)
    }

    /// Whether the device has written `cqes` CQEs in all, polled or not. The CQ must not be
    /// compressed.
    pub(crate) fn has_produced(&self, cqes: u64) -> bool {
        let consumed = self.space.consumed();
        let ring = match self.source {
            _ if cqes <= consumed => return true,
            Source::Verbs(_) => return cqes <= self.collect(),
            Source::Ring { ring, .. } => ring,
        };
        // An owner bit tells only two passes through the ring apart, and the poller may pass the
        // entry meanwhile.
        let is_near = cqes - consumed <= u64::from(ring.entries());
        let is_there = is_near && ring.is_ready(cqes - 1) || cqes <= self.space.consumed();
        from_device_barrier();
        is_there
    }

    /// An index after every CQE in the ring, and before every one that is written after this call.
    fn produced(&self) -> u64 {
        let Source::Ring { ring, is_compressed, .. } = self.source else { return 0 };
        let start = self.space.consumed();
        let mut index = start;
        while index < start + u64::from(ring.entries()) {
            let written =
                if is_compressed { ring.written_at(index) } else { ring.is_ready(index).into() };
            // The poller may have passed this entry, and the device have written it again.
            match self.space.consumed() {
                consumed if consumed > index => index = consumed,
                _ if written == 0 => break,
                _ => index += u64::from(written),
            }
        }
        index
    }

    pub(super) fn next_message(&self) -> Option<Message> {
        let mut state = lock(&self.state);
        let message = state.messages.pop_front();
        if message.is_none() {
            self.set_slow_path(SlowPath::MESSAGES, false);
        }
        message
    }

    /// Discards the control messages, because the poller is gone.
    pub(super) fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        let unread = std::mem::take(&mut state.messages);
        drop(state);
        drop(unread);
    }
}
