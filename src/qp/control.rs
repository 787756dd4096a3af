//! A QP's state machine: the calls to `ibv_modify_qp` that initialise, connect and stop it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::Ipv6Addr;
use std::sync::{Arc, OnceLock};

use mlx5_hwdefs::Transport;

use super::builder::Settings;
use super::destination::CONTROLLED_QKEY;
use crate::device::{Address, Egress};
use crate::error::{Error, ErrorKind, QpState, Result, at_most};
use crate::queue::verbs::Rejected;
use crate::queue::{Reservation, SharedState};
use crate::sys::verbs::*;
use crate::sys::{Attachment, Qp};

const DEFAULT_READ_DEPTH: u8 = 16;
/// The attributes that a reliable requester needs for RTS.
const RETRIES: i32 = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

/// A QP of any transport, without its rings.
pub(super) struct Control {
    /// Declared before `raw`, so that the poller learns of the QP's end before its number is
    /// reused.
    pub(super) receives: Arc<Reservation>,
    pub(super) raw: Arc<Qp>,
    /// The multicast groups, by GID and LID.
    pub(super) groups: BTreeMap<(Ipv6Addr, u16), Attachment>,
    pub(super) egress: Egress,
    pub(super) address: Address,
    pub(super) peer: Option<Address>,
    /// Whether the QP needs no peer, but was adopted in INIT, so that its application may move it on.
    pub(super) starts_late: bool,
    /// Why the QP could not be started then.
    start_error: OnceLock<Error>,
    has_atomics: bool,
    pub(super) settings: Settings,
}

impl Control {
    pub(super) fn new(
        raw: Arc<Qp>,
        receives: Arc<Reservation>,
        egress: Egress,
        has_atomics: bool,
        settings: Settings,
    ) -> Self {
        let address = egress.address(raw.number(), 0);
        let (peer, starts_late, start_error) = Default::default();
        Self {
            receives,
            raw,
            groups: BTreeMap::new(),
            egress,
            address,
            peer,
            starts_late,
            start_error,
            has_atomics,
            settings,
        }
    }

    pub(super) fn state(&self) -> &SharedState {
        &self.receives.queue.state
    }

    /// Whether the QP has reached RTR since its last reset.
    pub(super) fn is_receiving(&self) -> bool {
        self.raw.state() >= IBV_QPS_RTR
    }

    /// The address for a peer, which can then reach the QP.
    pub(super) fn public_address(&self) -> Address {
        if self.starts_late {
            self.start_late();
        }
        self.address
    }

    /// Takes the QP to RTS if the application has left it in INIT. If that fails, so does the QP.
    #[cold]
    pub(super) fn start_late(&self) {
        if self.raw.state() == IBV_QPS_INIT
            && let Err(error) = self.start()
        {
            self.start_error.get_or_init(|| error.with_kind(ErrorKind::Failed));
            self.state().fail(None);
        }
    }

    pub(super) fn set_psn(&mut self, psn: u32) {
        self.address = self.egress.address(self.raw.number(), psn).with_qkey(self.settings.qkey);
    }

    /// Takes the QP from RESET as far as it goes without a peer.
    pub(super) fn initialise(&mut self) -> Result<()> {
        (self.starts_late, self.start_error) = Default::default();
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: self.egress.port.number,
            pkey_index: self.egress.pkey_index(),
            qkey: self.settings.qkey,
            // These flags only cap what an rkey allows, and by default an rkey allows nothing.
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        if self.settings.transport == Transport::Rc {
            attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ;
            if self.has_atomics {
                attr.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
            }
        }
        attr.qp_access_flags &= self.settings.remote_access.bits();
        let mask = match self.settings.transport {
            Transport::Ud => IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
            Transport::Dc => IBV_QP_PKEY_INDEX,
            Transport::Ethernet => 0,
            _ => IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
        };
        self.raw.modify(attr, mask | IBV_QP_PORT).map_err(|error| {
            match self.setup_error(error) {
                error
                    if error.raw_os_error() == Some(libc::EPERM)
                        && attr.qkey >= CONTROLLED_QKEY =>
                {
                    error.note("a Q_Key with bit 31 set takes CAP_NET_RAW: clear that bit")
                }
                error => error,
            }
        })?;
        self.resume_initialised()
    }

    /// As [`Control::initialise`], for a QP that is in INIT already.
    pub(super) fn resume_initialised(&mut self) -> Result<()> {
        let random = || RandomState::new().hash_one(self.address) as u32;
        self.set_psn(self.settings.psn.unwrap_or_else(random));
        if self.starts_late {
            self.state().connected();
            return Ok(());
        }
        self.start()
    }

    /// Takes a QP that needs no peer from INIT to RTS.
    fn start(&self) -> Result<()> {
        let (attr, to_rtr, to_rts) = match self.settings.transport {
            Transport::Ud => {
                (ibv_qp_attr { sq_psn: self.address.psn(), ..Default::default() }, 0, IBV_QP_SQ_PSN)
            }
            Transport::Ethernet => (ibv_qp_attr::default(), 0, 0),
            // The path names only the port and its GID, since each request has an address vector.
            Transport::Dc => (
                self.attr_for(&self.address)?,
                IBV_QP_AV | IBV_QP_PATH_MTU,
                IBV_QP_SQ_PSN | RETRIES,
            ),
            _ => return Ok(()),
        };
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr };
        self.raw.modify(attr, to_rtr).map_err(|error| self.setup_error(error))?;
        attr.qp_state = IBV_QPS_RTS;
        // DC has a limit of its own on the read depth, a power of two that only DEVX can query.
        while let Err(error) = self.raw.modify(attr, to_rts) {
            if error.raw_os_error() != Some(libc::EINVAL) || attr.max_rd_atomic <= 1 {
                return Err(self.setup_error(error));
            }
            attr.max_rd_atomic = 1 << (attr.max_rd_atomic - 1).ilog2();
        }
        if let Some(depth) = self.settings.reliability.read_depth {
            let owner = format_args!("DC on {}", self.settings.pd.device().info().name);
            at_most("read_depth", depth, attr.max_rd_atomic, owner)?;
        }
        self.state().connected();
        Ok(())
    }

    fn setup_error(&self, error: io::Error) -> Error {
        Error::os(format_args!("set up QP {:#x} on {}", self.address.qpn(), self.egress), error)
    }

    /// The attributes for RTR and RTS that do not depend on a peer.
    pub(super) fn local_attr(&self) -> ibv_qp_attr {
        let (info, reliability) = (self.settings.pd.device().info(), self.settings.reliability);
        let default_depth = DEFAULT_READ_DEPTH.min(info.max_read_depth);
        ibv_qp_attr {
            sq_psn: self.address.psn(),
            max_dest_rd_atomic: info.max_responder_depth,
            max_rd_atomic: reliability.read_depth.unwrap_or(default_depth),
            min_rnr_timer: reliability.rnr_timer,
            timeout: reliability.ack_timeout,
            retry_cnt: reliability.retries,
            rnr_retry: reliability.rnr_retries,
            ..Default::default()
        }
    }

    /// All the attributes for RTR and RTS.
    pub(super) fn attr_for(&self, peer: &Address) -> Result<ibv_qp_attr> {
        Ok(ibv_qp_attr {
            ah_attr: self.egress.ah_attr(peer)?,
            path_mtu: self.egress.mtu.min(peer.mtu()).code(),
            dest_qp_num: peer.qpn(),
            rq_psn: peer.psn(),
            ..self.local_attr()
        })
    }

    /// Takes an unconnected QP to RTS. `to_rtr` names the optional attributes for RTR.
    pub(super) fn connect(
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
        let ends = self.describe(Some(peer));
        let failed = |error| Error::os(format_args!("connect {ends}"), error);
        self.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, to_rtr).map_err(failed)?;
        self.peer = Some(*peer);
        self.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr }, to_rts).map_err(failed)?;
        self.state().connected();
        Ok(())
    }

    fn describe(&self, peer: Option<&Address>) -> String {
        let peer = peer.map_or(String::new(), |peer| format!(" to {}", peer.describe()));
        format!("QP {:#x} ({}){peer}", self.address.qpn(), self.egress)
    }

    pub(super) fn check(&self) -> Result<()> {
        if !self.state().is(QpState::Failed) {
            return Ok(());
        } else if let Some(error) = self.start_error.get() {
            return Err(error.clone());
        }
        let ends = self.describe(self.peer.as_ref());
        Err(match (self.state().cause(), self.state().rejection()) {
            (Some(failure), Some(errno)) if errno.raw_os_error() == Some(Rejected::RESET) => {
                let why = "was reset through verbs: call reset too, before the next post";
                Error::failed(failure, format!("{ends} {why}"))
            }
            (Some(failure), Some(errno)) => {
                Error::failed(failure, format!("{failure}; verbs refused it: {errno}; {ends}"))
            }
            (Some(failure), None) => Error::failed(failure, format!("{failure}; {ends}")),
            (None, _) => Error::new(ErrorKind::Failed, format!("{ends} was aborted: reset it")),
        })
    }

    /// Moves the QP to RESET, after which the device touches none of its memory and writes no CQE.
    pub(super) fn stop(&mut self) -> Result<()> {
        let (device, qpn) = (self.settings.pd.device(), self.address.qpn());
        // A reset loses the SRQ entry that the QP has taken, and on verbs the completions that have
        // not been collected. The error state keeps both, and lets no more messages in.
        let has_srq = self.settings.srq.is_some();
        let is_in_error = self.is_receiving()
            && (has_srq || device.direct().is_none())
            && self.raw.set_state(IBV_QPS_ERR).is_ok();
        if is_in_error && has_srq {
            device.events().await_last_wqe(qpn);
        }
        self.settings.send_cq.shared.collect();
        self.receives.cq.collect();
        match self.raw.set_state(IBV_QPS_RESET) {
            Err(error) if !device.context().is_removed(&error) => {
                Err(Error::os(format_args!("stop QP {qpn:#x}"), error))
            }
            _ => Ok(()),
        }
    }

    /// Leaks the QP and its receives, because it could not be stopped. The device may still use the
    /// buffers and the rings, and its CQEs carry the QP's number, so none of those may be reused.
    pub(super) fn abandon(&self) {
        std::mem::forget(self.raw.clone());
        self.receives.abandon();
        self.settings.srq.iter().for_each(|srq| srq.reservation.abandon());
    }
}
