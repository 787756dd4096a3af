//! A QP's send and receive queues, and what becomes of their requests when the QP is stopped.

use std::sync::{Arc, Mutex};

use super::QpLimits;
use super::control::Control;
use crate::device::Address;
use crate::error::{Error, ErrorKind, QpState, Result};
use crate::queue::verbs::Rejected;
use crate::queue::{Direction, RecvQueue, SendQueue};
use crate::sys::verbs::ibv_qp_attr;
use crate::util::lock;

/// A [`QueuePair`](super::QueuePair) without its type parameters, so that this code is compiled
/// once.
pub(super) struct Core {
    pub(super) sq: SendQueue,
    pub(super) rq: Option<RecvQueue>,
    /// Shared with the receive queue while that is taken out: whether the QP has been stopped
    /// since.
    pub(super) taken: Option<Arc<Mutex<bool>>>,
    pub(super) limits: QpLimits,
    /// Declared last, so that the queues are dropped before the QP's number can be reused.
    pub(super) control: Control,
}

impl Core {
    pub(super) fn connect(&mut self, peer: &Address) -> Result<()> {
        let state = self.control.state().get();
        if state != QpState::Unconnected {
            return Err(Error::new(ErrorKind::WrongState, state.refusal()));
        } else if self.control.is_receiving() {
            let message = "the QP is in RTR: take it to RTS through verbs, or reset it first";
            return Err(Error::new(ErrorKind::WrongState, message));
        }
        self.connect_with(peer, self.control.attr_for(peer)?, 0)
    }

    /// As [`Control::connect`], and fails a QP that is left in RTR.
    pub(super) fn connect_with(
        &mut self,
        peer: &Address,
        attr: ibv_qp_attr,
        to_rtr: i32,
    ) -> Result<()> {
        match self.control.connect(peer, attr, to_rtr) {
            // The only way back from RTR is through RESET.
            Err(error) if self.control.is_receiving() => {
                self.abort().and(Err(error.note("reset the QP before trying again")))
            }
            result => result,
        }
    }

    fn stop(&mut self) -> Result<()> {
        self.taken.iter().for_each(|stopped| *lock(stopped) = true);
        self.control.stop()?;
        self.sq.rewind();
        self.rq.iter_mut().for_each(RecvQueue::rewind);
        Ok(())
    }

    pub(super) fn abort(&mut self) -> Result<()> {
        self.control.state().fail(None);
        self.stop()?;
        self.sq.reservation.flush();
        self.control.receives.flush();
        Ok(())
    }

    pub(super) fn reset(&mut self) -> Result<()> {
        if self.taken.as_ref().is_some_and(|stopped| Arc::strong_count(stopped) > 1) {
            let message = "the QP's receive queue has been taken out: restore it before a reset";
            return Err(Error::new(ErrorKind::WrongState, message));
        }
        self.control.state().fail(None);
        self.stop()?;
        let control = &mut self.control;
        let sends = self.sq.renew();
        let receives = self.rq.as_mut().map_or_else(|| control.receives.flush(), RecvQueue::renew);
        control.state().restart([sends, receives]);
        control.peer = None;
        control.egress.renew();
        control.initialise().inspect_err(|_| control.state().fail(None))
    }

    /// Fails the QP, because verbs took only a part of what was rung.
    #[cold]
    #[inline(never)]
    pub(super) fn reject(&mut self, direction: Direction, rejected: Rejected) {
        let failure = match &self.rq {
            Some(rq) if direction == Direction::Recv => rq.note_rejected(rejected.seq),
            _ => self.sq.note_rejected(rejected.seq),
        };
        self.control.state().reject(failure, rejected.errno);
        // If even stopping fails, the requests stay outstanding until a reset or the drop.
        let _ = self.abort();
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let is_inherited = self.control.raw.is_inherited();
        if self.taken.is_some() && !is_inherited {
            self.control.state().fail(None);
        }
        if is_inherited || self.stop().is_err() {
            self.sq.reservation.abandon();
            self.control.abandon();
        } else if self.taken.is_some() {
            self.control.receives.flush();
        }
    }
}
