//! A QP's life: initialising, connecting, stopping.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlx5_hwdefs::Transport;

use super::QpLimits;
use super::builder::Settings;
use crate::device::{Address, Egress};
use crate::error::{Error, ErrorKind, QpState, Result};
use crate::queue::verbs::Rejected;
use crate::queue::{Direction, RecvQueue, Reservation, SendQueue, SharedState};
use crate::sys::Qp;
use crate::sys::verbs::*;
use crate::util::lock;

const DEFAULT_READ_DEPTH: u8 = 16;
/// What a reliable requester needs for RTS.
const RETRIES: i32 = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

/// A QP of any transport.
///
/// The reservations are dropped before `raw`, so the poller is told of this QP's end before its number
/// can be given to another.
pub(super) struct Core {
    pub(super) sq: SendQueue,
    pub(super) rq: Option<RecvQueue>,
    pub(super) receives: Arc<Reservation>,
    /// Shared with the receive queue if that has been taken out: whether the QP has been stopped since.
    pub(super) taken: Option<Arc<Mutex<bool>>>,
    pub(super) raw: Arc<Qp>,
    pub(super) limits: QpLimits,
    pub(super) egress: Egress,
    pub(super) address: Address,
    pub(super) peer: Option<Address>,
    /// Whether it has reached RTR since its last reset.
    receiving: bool,
    pub(super) settings: Settings,
}

impl Core {
    pub(super) fn new(
        sq: SendQueue,
        rq: Option<RecvQueue>,
        receives: Arc<Reservation>,
        raw: Arc<Qp>,
        limits: QpLimits,
        egress: Egress,
        settings: Settings,
    ) -> Self {
        let address = egress.address(raw.number(), 0);
        Self {
            sq,
            rq,
            receives,
            taken: None,
            raw,
            limits,
            egress,
            address,
            peer: None,
            receiving: false,
            settings,
        }
    }

    pub(super) fn state(&self) -> &SharedState {
        &self.receives.queue.state
    }

    pub(super) fn set_psn(&mut self, psn: u32) {
        self.address = self.egress.address(self.raw.number(), psn).with_qkey(self.settings.qkey);
    }

    /// Takes the QP from RESET as far as it goes without a peer.
    pub(super) fn initialise(&mut self) -> Result<()> {
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: self.egress.port.number,
            pkey_index: self.egress.pkey_index(),
            qkey: self.settings.qkey,
            // These only cap what a region's key allows, and by default that is nothing.
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        if self.settings.transport == Transport::Rc {
            attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ;
            if self.sq.limits.has_atomics() {
                attr.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
            }
        }
        let mask = match self.settings.transport {
            Transport::Ud => IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
            Transport::Dc => IBV_QP_PKEY_INDEX,
            Transport::Ethernet => 0,
            _ => IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
        };
        self.raw.modify(attr, mask | IBV_QP_PORT).map_err(|error| self.setup_error(error))?;
        self.resume_initialised()
    }

    /// Goes on from INIT.
    pub(super) fn resume_initialised(&mut self) -> Result<()> {
        self.set_psn(
            self.settings.psn.unwrap_or_else(|| RandomState::new().hash_one(self.address) as u32),
        );
        let (attr, to_rtr, to_rts) = match self.settings.transport {
            Transport::Ud => (self.unrouted(), 0, IBV_QP_SQ_PSN),
            Transport::Ethernet => (ibv_qp_attr::default(), 0, 0),
            // The path names only the port and its GID: each request brings its own.
            Transport::Dc => {
                (self.towards(&self.address)?, IBV_QP_AV | IBV_QP_PATH_MTU, IBV_QP_SQ_PSN | RETRIES)
            }
            _ => return Ok(()),
        };
        for (qp_state, mask) in [(IBV_QPS_RTR, to_rtr), (IBV_QPS_RTS, to_rts)] {
            let attr = ibv_qp_attr { qp_state, ..attr };
            self.raw.modify(attr, mask).map_err(|error| self.setup_error(error))?;
        }
        self.resume_connected(self.address.psn());
        Ok(())
    }

    /// The attributes for RTR and RTS that do not depend on a peer.
    pub(super) fn unrouted(&self) -> ibv_qp_attr {
        let (info, reliability) = (self.settings.pd.device().info(), self.settings.reliability);
        ibv_qp_attr {
            sq_psn: self.address.psn(),
            max_dest_rd_atomic: info.max_responder_depth,
            max_rd_atomic: reliability
                .read_depth
                .unwrap_or(DEFAULT_READ_DEPTH.min(info.max_read_depth)),
            min_rnr_timer: reliability.rnr_timer,
            timeout: reliability.ack_timeout,
            retry_cnt: reliability.retries,
            rnr_retry: reliability.rnr_retries,
            ..Default::default()
        }
    }

    fn towards(&self, peer: &Address) -> Result<ibv_qp_attr> {
        Ok(ibv_qp_attr {
            ah_attr: self.egress.towards(peer)?,
            path_mtu: self.egress.mtu.min(peer.mtu()).code(),
            dest_qp_num: peer.qpn(),
            rq_psn: peer.psn(),
            ..self.unrouted()
        })
    }

    /// Goes on from RTS.
    pub(super) fn resume_connected(&mut self, psn: u32) {
        self.set_psn(psn);
        self.receiving = true;
        self.state().connected();
    }

    fn setup_error(&self, error: io::Error) -> Error {
        Error::os(format_args!("set up QP {:#x} on {}", self.address.qpn(), self.egress), error)
    }

    pub(super) fn connect(&mut self, peer: &Address) -> Result<()> {
        let state = self.state().get();
        if state != QpState::Unconnected {
            return Err(Error::new(ErrorKind::WrongState, state.refusal()));
        }
        self.connect_with(peer, self.towards(peer)?, 0)
    }

    /// Takes an unconnected QP to RTS. `to_rtr` names the optional attributes for RTR.
    pub(super) fn connect_with(
        &mut self,
        peer: &Address,
        attr: ibv_qp_attr,
        mut to_rtr: i32,
    ) -> Result<()> {
        to_rtr |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let mut to_rts = IBV_QP_SQ_PSN;
        if self.settings.transport == Transport::Rc {
            to_rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
            to_rts |= RETRIES;
        }
        let ends = self.ends(Some(peer));
        let failed = |error| Error::os(format_args!("connect {ends}"), error);
        self.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, to_rtr).map_err(failed)?;
        (self.peer, self.receiving) = (Some(*peer), true);
        if let Err(error) = self.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr }, to_rts) {
            // There is no way back from RTR but through RESET.
            self.abort()?;
            return Err(failed(error).note("reset the QP before trying again"));
        }
        self.state().connected();
        Ok(())
    }

    fn ends(&self, peer: Option<&Address>) -> String {
        let peer = peer.map_or(String::new(), |peer| format!(" to {}", peer.describe()));
        format!("QP {:#x} ({}){peer}", self.address.qpn(), self.egress)
    }

    pub(super) fn check(&self) -> Result<()> {
        if !self.state().is(QpState::Failed) {
            return Ok(());
        }
        let ends = self.ends(self.peer.as_ref());
        Err(match (self.state().cause(), self.state().rejection()) {
            (Some(failure), Some(errno)) => {
                Error::failed(failure, format!("{failure}; verbs refused it: {errno}; {ends}"))
            }
            (Some(failure), None) => Error::failed(failure, format!("{failure}; {ends}")),
            (None, _) => Error::new(ErrorKind::Failed, format!("{ends} was aborted: reset it")),
        })
    }

    /// Moves the QP to RESET, after which the device touches none of its memory and writes no CQE.
    fn halt(&mut self) -> io::Result<()> {
        let device = self.settings.pd.device();
        self.taken.iter().for_each(|stopped| *lock(stopped) = true);
        // A reset loses the SRQ entry that the QP has taken, and on verbs the completions that have
        // not been collected. The error state keeps both, and lets no more messages in.
        let has_srq = self.settings.srq.is_some();
        let quiesced = self.receiving
            && (has_srq || device.direct().is_none())
            && self.raw.set_state(IBV_QPS_ERR).is_ok();
        if quiesced && has_srq {
            // Not every other provider raises the event.
            let timeout = Duration::from_millis(if device.mlx5().is_some() { 1000 } else { 20 });
            device.events().await_last_wqe(self.address.qpn(), timeout);
        }
        self.sq.reservation.cq.collect();
        self.receives.cq.collect();
        match self.raw.set_state(IBV_QPS_RESET) {
            Err(error) if !device.is_removed(&error) => return Err(error),
            _ => {}
        }
        self.receiving = false;
        self.sq.rewind();
        self.rq.iter_mut().for_each(RecvQueue::rewind);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.halt()
            .map_err(|error| Error::os(format_args!("stop QP {:#x}", self.address.qpn()), error))
    }

    pub(super) fn abort(&mut self) -> Result<()> {
        self.state().fail(None);
        self.stop()?;
        self.sq.reservation.flush();
        self.receives.flush();
        Ok(())
    }

    pub(super) fn reset(&mut self) -> Result<()> {
        if self.taken.as_ref().is_some_and(|stopped| Arc::strong_count(stopped) > 1) {
            let message = "the QP's receive queue has been taken out: restore it before a reset";
            return Err(Error::new(ErrorKind::WrongState, message));
        }
        self.state().fail(None);
        self.stop()?;
        let floors = [
            self.sq.renew(),
            self.rq.as_mut().map_or_else(|| self.receives.flush(), RecvQueue::renew),
        ];
        self.state().restart(floors);
        self.peer = None;
        self.initialise().inspect_err(|_| self.state().fail(None))
    }

    /// Fails the QP, because verbs took only a part of what was rung.
    #[cold]
    #[inline(never)]
    pub(super) fn reject(&mut self, direction: Direction, rejected: Rejected) {
        let failure = match &self.rq {
            Some(rq) if direction == Direction::Recv => rq.note_rejected(rejected.seq),
            _ => self.sq.note_rejected(rejected.seq),
        };
        self.state().reject(failure, rejected.errno);
        // If even stopping fails, the requests stay outstanding until a reset or the drop.
        let _ = self.abort();
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let is_inherited = self.raw.is_inherited();
        if self.taken.is_some() && !is_inherited {
            self.state().fail(None);
        }
        if is_inherited || self.halt().is_err() {
            // The device may still use the buffers and the rings, and its CQEs carry the QP's
            // number, so none of them may be reused.
            std::mem::forget(self.raw.clone());
            self.sq.reservation.abandon();
            self.receives.abandon();
            self.settings.srq.iter().for_each(|srq| srq.reservation.abandon());
        } else if self.taken.is_some() {
            self.receives.flush();
        }
    }
}
