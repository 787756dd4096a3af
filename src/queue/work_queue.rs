//! What the thread that posts to a queue shares with the thread that polls for it.
//!
//! Each request has a sequence number, which never wraps, not even across a reset. The requests
//! from `tail` to `head` are outstanding. Each side moves its own counter with a release store.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::SharedState;
use super::borrows::SharedNotes;
use super::slot::{Metadata, Slot, SlotFlags, SlotMemory, Slots, SlotsView};
use crate::error::{Failure, GENERAL, QpState};
use crate::memory::{BorrowId, Progress, ProtectionDomain, Sge};
use crate::util::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Recv,
}

/// A queue's role in its CQ.
pub(crate) enum Role {
    Sq,
    Rq,
    /// The RQ of a raw Ethernet QP, whose CQEs carry a flow tag in place of the QP's number.
    EthernetRq,
    /// The receive side of a QP that takes its entries from this SRQ, and has no slots itself.
    SrqMember(Arc<WorkQueue>),
    Srq,
}

/// Where the CPU copies one SGE's share of the data that arrives inside a CQE.
#[derive(Default)]
pub(super) struct ScatterTarget {
    pub(super) host: AtomicUsize,
    pub(super) len: AtomicU32,
}

#[derive(Default)]
#[repr(align(64))]
struct PosterSide {
    head: AtomicU64,
    /// The send requests before this may read a [`SendBuffer`](super::SendBuffer).
    borrowed_until: AtomicU64,
}

/// All that retiring needs, except the head, in one cache line.
#[repr(align(64))]
pub(super) struct PollerSide {
    /// The queue whose slots the poll loop retires: this one, its SRQ, or an empty one. See
    /// [`control`](super::control).
    pub(super) fast_path: AtomicPtr<WorkQueue>,
    pub(super) tail: AtomicU64,
    pub(super) view: Cell<SlotsView>,
    /// The slot of the last request that was retired. The search for the oldest starts after it.
    pub(super) last: Cell<*const Slot>,
    /// Keeps `view` alive.
    pub(super) slots: RefCell<Slots>,
}

// SAFETY: the pointers are into `slots`.
unsafe impl Send for PollerSide {}
// SAFETY: only `PolledQueue` touches the cells, and all those of one queue belong to one poller.
unsafe impl Sync for PollerSide {}

pub(crate) struct WorkQueue {
    pub(crate) role: Role,
    /// The QP number; 0 for an SRQ.
    pub(crate) qpn: u32,
    /// The bytes of GRH before each received message.
    pub(crate) grh_bytes: u32,
    pub(crate) state: Arc<SharedState>,
    /// The request that verbs refused to post and those after it, which the device never saw.
    rejected: Mutex<Range<u64>>,
    /// Whether the queue is gone, so that the device reads none of its memory.
    pub(crate) is_destroyed: AtomicBool,
    failed: AtomicU64,
    flushed: AtomicU64,
    /// For an SRQ, the entry that each sequence number takes. The poller appends the entries that
    /// it frees.
    pub(super) free_list: Box<[AtomicU16]>,
    /// An SRQ is never reset, so any thread may look at its slots.
    srq_slots: Option<Slots>,
    targets: Box<[ScatterTarget]>,
    targets_each: usize,
    target_mask: usize,
    /// Keeps dropped regions alive for as long as the poller may copy data into them.
    _pd: Option<ProtectionDomain>,
    /// A send queue's table of [borrows](super::borrows).
    pub(super) notes: Mutex<SharedNotes>,
    poster: PosterSide,
    pub(super) poller: PollerSide,
}

impl WorkQueue {
    /// `entries` is the number of WQEBBs or receive entries in the ring.
    pub(crate) fn new(role: Role, qpn: u32, entries: usize, state: Arc<SharedState>) -> Self {
        let (slots, is_srq) = (Slots::new(entries), matches!(role, Role::Srq));
        // An SRQ's entries start out linked in order, as libmlx5 leaves them.
        let free_list = (0..if is_srq { slots.len() } else { 0 }).map(|entry| entry as u16);
        Self {
            role,
            qpn,
            grh_bytes: 0,
            state,
            rejected: Mutex::new(Slot::FREE..Slot::FREE),
            is_destroyed: false.into(),
            failed: 0.into(),
            flushed: 0.into(),
            free_list: free_list.map(AtomicU16::new).collect(),
            srq_slots: is_srq.then(|| slots.clone()),
            targets: Box::default(),
            targets_each: 0,
            target_mask: 0,
            _pd: None,
            notes: Mutex::default(),
            poster: PosterSide::default(),
            poller: PollerSide {
                fast_path: AtomicPtr::default(),
                tail: 0.into(),
                view: slots.view().into(),
                last: ptr::from_ref(slots.get(usize::MAX)).into(),
                slots: slots.into(),
            },
        }
    }

    /// One entry of an SRQ is always held back.
    pub(crate) fn srq(depth: usize) -> Self {
        Self::new(Role::Srq, 0, depth + 1, Arc::new(SharedState::new(QpState::Ready)))
    }

    /// Prepares for data inside CQEs, for `depth` requests with lists of up to `sges`.
    pub(crate) fn expect_scatter(
        &mut self,
        depth: usize,
        sges: usize,
        pd: Option<ProtectionDomain>,
    ) {
        let requests = depth.next_power_of_two().max(self.free_list.len());
        self.targets = (0..requests * sges).map(|_| ScatterTarget::default()).collect();
        (self.targets_each, self.target_mask, self._pd) = (sges, requests - 1, pd);
    }

    /// Starts a new queue's counters near their wrap.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn start_at(&mut self, seq: u64, counter: u16) {
        (self.poller.tail, self.poster.head) = (seq.into(), seq.into());
        self.poller.last.set(self.poller.slots.get_mut().get(usize::from(counter).wrapping_sub(1)));
    }

    pub(super) fn owner_of_slots(&self) -> &Self {
        if let Role::SrqMember(srq) = &self.role { srq } else { self }
    }

    /// `queue` must live as long as the poller holds `self`.
    pub(super) fn set_fast_path(&self, queue: &Self) {
        self.poller.fast_path.store(ptr::from_ref(queue).cast_mut(), Release);
    }

    pub(crate) fn direction(&self) -> Direction {
        if matches!(self.role, Role::Sq) { Direction::Send } else { Direction::Recv }
    }

    #[inline(always)]
    pub(crate) fn is_srq(&self) -> bool {
        !self.free_list.is_empty()
    }

    /// The sequence number after the last request that the device may know of.
    #[inline(always)]
    pub(crate) fn head(&self) -> u64 {
        self.poster.head.load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn set_head(&self, head: u64) {
        self.poster.head.store(head, Release);
    }

    /// The number of requests that have been retired.
    #[inline(always)]
    pub(crate) fn tail(&self) -> u64 {
        self.poller.tail.load(Acquire)
    }

    /// Whether data may arrive inside this queue's CQEs.
    #[inline(always)]
    pub(crate) fn takes_scatter(&self) -> bool {
        self.targets_each != 0
    }

    /// `request` is an SRQ's entry, or else a sequence number.
    #[inline(always)]
    pub(super) fn targets(&self, request: u64) -> &[ScatterTarget] {
        let first = (request as usize & self.target_mask) * self.targets_each;
        // SAFETY: there are `targets_each` targets for each value that the mask leaves.
        unsafe { self.targets.get_unchecked(first..first + self.targets_each) }
    }

    /// Notes the CPU's address and the length of each SGE of a request that has no buffer. The
    /// address of a lone SGE goes in the slot.
    #[inline(always)]
    pub(super) fn set_targets(
        &self,
        request: u64,
        mut list: impl ExactSizeIterator<Item = (Sge, usize)>,
        flags: &mut SlotFlags,
    ) -> SlotMemory {
        if list.len() <= 1 {
            return SlotMemory::Target(list.next().map_or(0, |(_, host)| host));
        }
        for ((sge, host), target) in list.zip(self.targets(request)) {
            target.host.store(host, Relaxed);
            target.len.store(sge.len, Relaxed);
        }
        *flags |= SlotFlags::LIST;
        SlotMemory::Nothing
    }

    #[inline(always)]
    pub(crate) fn borrow_until(&self, end: u64) {
        self.poster.borrowed_until.store(end, Relaxed);
    }

    /// The sequence number after the last request on a send buffer, if that is outstanding.
    #[inline]
    pub(crate) fn borrowed_until(&self) -> Option<u64> {
        Some(self.poster.borrowed_until.load(Relaxed)).filter(|&end| self.tail() < end)
    }

    /// Notes that verbs refused to post the request `seq`, and returns the failure that the request
    /// will complete with.
    pub(super) fn reject(&self, seq: u64, Metadata { id, operation, .. }: Metadata) -> Failure {
        *lock(&self.rejected) = seq..self.head();
        Failure { id, qpn: self.qpn, operation, syndrome: GENERAL, vendor_syndrome: 0 }
    }

    pub(super) fn rejected(&self) -> Range<u64> {
        lock(&self.rejected).clone()
    }

    pub(super) fn count_error(&self, flushed: bool) {
        let counter = if flushed { &self.flushed } else { &self.failed };
        counter.store(counter.load(Relaxed) + 1, Relaxed);
    }

    /// The number of requests that failed, and the number that were flushed.
    pub(crate) fn errors(&self) -> (u64, u64) {
        (self.failed.load(Relaxed), self.flushed.load(Relaxed))
    }
}

impl Progress for WorkQueue {
    fn has_retired(&self, end: u64) -> bool {
        match &self.srq_slots {
            Some(slots) => slots.from(0).all(|(_, slot)| slot.seq() >= end),
            None => self.tail() >= end,
        }
    }

    fn forget(&self, id: BorrowId) -> bool {
        self.forget_note(id)
    }
}
