//! A QP's state and first failure, shared with the threads that poll for it.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::Direction;
use crate::error::{Failure, PostError, QpState, Status};
use crate::sys::Qp;
use crate::sys::verbs::IBV_QPS_RTS;
use crate::util::{cold, lock};

pub(crate) struct SharedState {
    state: AtomicU64,
    history: Mutex<History>,
    /// A QP that its application may connect through verbs.
    adopted: Weak<Qp>,
}

#[derive(Default)]
struct History {
    cause: Option<Failure>,
    /// On verbs, the errno with which the provider refused to post.
    rejection: Option<i32>,
    /// For each direction, the CQ index before which CQEs date from before the last reset.
    reset_indexes: [u64; 2],
}

impl SharedState {
    pub(crate) fn new(state: QpState) -> Self {
        Self {
            state: AtomicU64::new(state.code()),
            history: Mutex::default(),
            adopted: Weak::new(),
        }
    }

    /// The state of a QP that has yet to be connected.
    pub(crate) fn of(qp: &Arc<Qp>) -> Self {
        let adopted = if qp.is_adopted() { Arc::downgrade(qp) } else { Weak::new() };
        Self { adopted, ..Self::new(QpState::Unconnected) }
    }

    #[inline(always)]
    pub(crate) fn is(&self, state: QpState) -> bool {
        self.state.load(Ordering::Relaxed) == state.code()
    }

    /// 0 if the QP is ready, and otherwise above every sequence number.
    #[inline(always)]
    pub(super) fn code(&self) -> u64 {
        self.state.load(Ordering::Relaxed)
    }

    /// Unlike [`SharedState::is`], this notices that the application has connected the QP.
    #[inline(never)]
    pub(crate) fn get(&self) -> QpState {
        let is_connected = |qp: Arc<Qp>| qp.state() == IBV_QPS_RTS;
        if self.is(QpState::Unconnected) && self.adopted.upgrade().is_some_and(is_connected) {
            self.connected();
        }
        [QpState::Ready, QpState::Unconnected]
            .into_iter()
            .find(|&state| self.is(state))
            .unwrap_or(QpState::Failed)
    }

    /// Refuses a send request unless the QP is ready.
    #[inline(always)]
    pub(super) fn check_ready(&self) -> Result<(), PostError> {
        if self.is(QpState::Ready) {
            return Ok(());
        }
        cold();
        match self.get() {
            QpState::Ready => Ok(()),
            state => Err(PostError::WrongState(state)),
        }
    }

    /// Moves on from `Unconnected`, unless the QP has failed meanwhile.
    pub(crate) fn connected(&self) {
        let (from, to) = (QpState::Unconnected.code(), QpState::Ready.code());
        let _ = self.state.compare_exchange(from, to, Ordering::Relaxed, Ordering::Relaxed);
    }

    pub(crate) fn cause(&self) -> Option<Failure> {
        lock(&self.history).cause
    }

    /// Why verbs refused to post, if it has.
    pub(crate) fn rejection(&self) -> Option<io::Error> {
        lock(&self.history).rejection.map(io::Error::from_raw_os_error)
    }

    /// Fails the QP, because verbs refused to post a request with `errno`.
    pub(crate) fn reject(&self, failure: Failure, errno: i32) {
        let mut history = lock(&self.history);
        history.rejection = Some(errno.saturating_abs());
        self.fail_locked(&mut history, Some(failure));
    }

    /// Notes the error CQE at `index`.
    pub(crate) fn observe(&self, direction: Direction, index: u64, failure: Failure) {
        let mut history = lock(&self.history);
        if index >= history.reset_indexes[direction as usize] {
            self.fail_locked(&mut history, Some(failure));
        }
    }

    pub(crate) fn fail(&self, failure: Option<Failure>) {
        self.fail_locked(&mut lock(&self.history), failure);
    }

    fn fail_locked(&self, history: &mut History, failure: Option<Failure>) {
        let was_failed =
            self.state.swap(QpState::Failed.code(), Ordering::Relaxed) == QpState::Failed.code();
        // With two CQs, a flush from one can be polled before the cause from the other. After an
        // abort, the flushes are no cause at all.
        let is_cause = |failure: Option<Failure>| {
            failure.is_some_and(|failure| failure.status() != Status::Flushed)
        };
        if !was_failed || is_cause(failure) && !is_cause(history.cause) {
            history.cause = failure;
        }
    }

    /// Restarts the QP as `Unconnected`, and disregards the CQEs before `reset_indexes` from now
    /// on.
    pub(crate) fn restart(&self, reset_indexes: [u64; 2]) {
        let mut history = lock(&self.history);
        *history = History { reset_indexes, ..History::default() };
        self.state.store(QpState::Unconnected.code(), Ordering::Relaxed);
    }
}
