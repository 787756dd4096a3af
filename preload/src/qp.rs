//! A QP, whose work queues are ours or left to libmlx5.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use mlx5_direct::ffi::*;
use mlx5_hwdefs::CtrlFlags;

use crate::attach::Attached;
use crate::context::{Context, Direct};
use crate::cq::{Cq, Name, Queues};
use crate::lock::Lock;
use crate::scatter::RingCopy;
use crate::sq::{Doorbell, Producer, Sq};
use crate::table::Entry;

/// The requests between `ibv_wr_start` and `ibv_wr_complete`.
#[derive(Default)]
pub(crate) struct Batch {
    /// The queue's producer once the finished WQEs are posted.
    pub(crate) producer: Cell<Producer>,
    /// The offsets of the latest WQE and of its next segment.
    pub(crate) start: Cell<usize>,
    pub(crate) end: Cell<usize>,
    /// The setters that the latest WQE still lacks.
    pub(crate) setters: Cell<u8>,
    pub(crate) is_inline: Cell<bool>,
    pub(crate) error: Cell<c_int>,
    /// The queue's fence at the start.
    pub(crate) fence: Cell<CtrlFlags>,
}

/// Each lock guards its work queue, and says whether that is left. The send lock guards the batch
/// and `their_wr` too.
#[repr(C, align(64))]
pub(crate) struct Qp {
    pub(crate) send_lock: Lock,
    /// Present if the QP has a send queue, whoever posts to that.
    pub(crate) doorbell: Option<Doorbell>,
    pub(crate) batch: Batch,
    pub(crate) queues: Queues,
    pub(crate) recv_lock: Lock,
    pub(crate) object: *mut ibv_qp,
    pub(crate) name: Name,
    /// The send CQ and the receive CQ, each once, in the order of their addresses.
    pub(crate) cqs: Vec<Arc<Cq>>,
    /// libmlx5's functions, if the QP has the extended interface.
    pub(crate) their_wr: Cell<Option<ibv_qp_ex>>,
    pub(crate) is_shared: bool,
    /// Whether the report has the QP as left.
    pub(crate) is_reported: AtomicBool,
    /// Whether the QP is being reset or destroyed.
    pub(crate) is_stopping: AtomicBool,
    /// Its rings, while it is being destroyed.
    pub(crate) copies: Mutex<Arc<[RingCopy]>>,
    pub(crate) direct: Direct,
    pub(crate) context: Arc<Context>,
}

// SAFETY: the cells are used under the locks.
unsafe impl Sync for Qp {}
// SAFETY: as above.
unsafe impl Send for Qp {}

impl Attached for Qp {
    type Object = ibv_qp;
    const MUTEX: usize = offset_of!(ibv_qp, mutex);
}

impl Qp {
    /// # Safety
    /// The caller must hold the send lock, and the send queue must not be left.
    #[inline(always)]
    pub(crate) unsafe fn sq(&self) -> (&Sq, &Doorbell) {
        // SAFETY: a QP that lacks either has its send queue left.
        unsafe {
            (self.queues.sq.as_ref().unwrap_unchecked(), self.doorbell.as_ref().unwrap_unchecked())
        }
    }

    /// Whether the QP's work queues are libmlx5's. Its SRQ may still be ours.
    pub(crate) fn is_left(&self) -> bool {
        self.send_lock.is_left() && self.recv_lock.is_left()
    }

    /// What the context's table holds for the QP while it runs.
    pub(crate) fn entry(&self) -> Entry {
        let srq = self.queues.srq.as_ref().map(|srq| &srq.lock);
        let locks = [
            (Some(&self.send_lock), Entry::SQ),
            (Some(&self.recv_lock), Entry::RQ),
            (srq, Entry::SRQ),
        ];
        match locks
            .iter()
            .filter(|(lock, _)| lock.is_some_and(|lock| !lock.is_left()))
            .map(|(_, bit)| bit)
            .sum()
        {
            0 => Entry::NONE,
            bits => Entry::new(&self.queues, bits),
        }
    }

    /// Leaves both work queues to libmlx5 if nothing has been posted to them. Returns whether they
    /// are left.
    ///
    /// # Safety
    /// The QP's object must be live.
    pub(crate) unsafe fn try_leave(&self) -> bool {
        let Self { send_lock, recv_lock, queues: Queues { sq, rq, .. }, .. } = self;
        // A lock that is held means that a post is under way.
        if send_lock.try_lock() {
            if recv_lock.try_lock() {
                if sq.as_ref().is_none_or(Sq::is_unused)
                    && rq.as_ref().is_none_or(|rq| rq.is_unused())
                {
                    send_lock.set_left(true);
                    recv_lock.set_left(true);
                    if let Some(theirs) = self.their_wr.get() {
                        // SAFETY: passed on to the caller. No thread is building a request.
                        unsafe { (*self.object.cast::<ibv_qp_ex>()).builders = theirs.builders };
                    }
                }
                recv_lock.unlock();
            }
            send_lock.unlock();
        }
        self.is_left()
    }

    /// Has libmlx5 ring a doorbell. A QP of ours may share the register, and libmlx5's lock of that
    /// is not ours.
    pub(crate) fn ring_theirs<T>(&self, ring: impl FnOnce() -> T) -> T {
        let Some(doorbell) = self.doorbell.as_ref().filter(|doorbell| doorbell.needs_lock) else {
            return ring();
        };
        let half = doorbell.lend();
        let result = ring();
        half.into_iter().for_each(|half| doorbell.lock.unlock(half));
        result
    }

    /// Follows libmlx5 in what a QP that has reached `state` takes. A reset through verbs also
    /// `empties` the queues.
    pub(crate) fn reached(&self, state: u32, empties: bool) {
        let is_ready = state != IBV_QPS_RESET || !self.direct.settings.checks_state;
        if let (Some(sq), IBV_QPS_RESET | IBV_QPS_RTS) = (&self.queues.sq, state) {
            self.send_lock.with(|| {
                if empties {
                    sq.reset();
                }
                sq.set_ready(is_ready);
            });
        }
        if let (Some(rq), IBV_QPS_RESET | IBV_QPS_INIT) = (&self.queues.rq, state) {
            self.recv_lock.with(|| {
                if empties {
                    rq.reset();
                }
                rq.is_ready.set(is_ready);
            });
        }
    }
}
