//! Queue pairs and their states.

use std::collections::VecDeque;
use std::time::Duration;

use mlx5_hwdefs::{Be32, Cqe, Syndrome, Transport};

use super::Ring;
use super::in_flight::InFlight;
use super::rq::RecvQueue;
use super::sq::SendQueue;
use super::tag_list::Transfer;
use crate::nic::fabric::faults::{Fault, Faults};
use crate::nic::fabric::port::{Path, PortId};
use crate::nic::memory::access::Access;
use crate::nic::memory::dma::Extent;

/// With the values of `ibv_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Reset,
    Init,
    Rtr,
    Rts,
    /// Send queue drained: sending is held back.
    Sqd,
    /// Send queue error, on the unreliable transports: sends are flushed, and receiving goes on.
    Sqe,
    Error,
}

impl State {
    pub(crate) fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }

    /// Whether WQEs are taken from the ring, to be run or flushed.
    pub(crate) fn sends(self) -> bool {
        matches!(self, Self::Rts | Self::Sqe | Self::Error)
    }
}

/// What is fixed when a QP is created.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpSpec {
    pub device: usize,
    pub context: u32,
    pub transport: Transport,
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    /// The access key of a DC target, which has no UAR page, rings or doorbell record.
    pub dc_key: Option<u64>,
    /// The domain of an XRC target, which has none of those either, and no PD or CQ.
    pub xrcd: Option<u32>,
    pub page: Option<u32>,
    pub user_index: u32,
    pub sq: Option<Ring>,
    pub rq: Option<Ring>,
    pub dbrec: Extent,
    pub scatter_receives: bool,
    pub scatter_replies: bool,
    /// Whether a raw packet QP receives such frames from its own context.
    pub loopback_unicast: bool,
    /// On UD, whether the QP receives what it sends to a group.
    pub loopback_multicast: bool,
}

impl QpSpec {
    /// A QP with no queues, and so with no PD or CQ.
    pub(crate) fn bare(device: usize, context: u32, transport: Transport) -> Self {
        Self {
            device,
            context,
            transport,
            pd: 0,
            send_cq: 0,
            recv_cq: 0,
            srq: None,
            dc_key: None,
            xrcd: None,
            page: None,
            user_index: 0,
            sq: None,
            rq: None,
            dbrec: Extent::default(),
            scatter_receives: false,
            scatter_replies: false,
            loopback_unicast: false,
            loopback_multicast: false,
        }
    }
}

/// What `ibv_modify_qp` sets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QpAttrs {
    pub access: Access,
    pub qkey: u32,
    /// Zero until it is set.
    pub port: u8,
    pub path: Path,
    pub mtu: u32,
    pub dest_qpn: u32,
    /// The next PSN to send.
    pub sq_psn: u32,
    /// The next PSN expected.
    pub rq_psn: u32,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

/// What the NIC does when a stalled WQE's time is up.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Resume {
    Resend,
    /// The request was delayed on the wire, so no further fault is drawn for it.
    Arrive,
    /// A part of the message has arrived, and the rest follows with the same fault.
    Continue(Option<Fault>),
    Fail(Syndrome),
}

/// The retry state of the WQE at the head of the send queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempts {
    pub timeouts: u8,
    pub rnr_naks: u8,
    pub stall: Option<(Duration, Resume)>,
    /// Set once a DC target has executed the WQE. For an atomic, it holds the old value.
    pub served: Option<Option<u64>>,
    /// How many parts of the message have arrived. A retry sends only the others.
    pub parts: u64,
    pub parts_left: u64,
}

#[derive(Debug)]
pub(crate) struct Qp {
    pub spec: QpSpec,
    pub attrs: QpAttrs,
    pub faults: Faults,
    pub state: State,
    pub sq: Option<SendQueue>,
    pub rq: Option<RecvQueue>,
    /// The BlueFlame registers in which the QP's doorbells were seen, one bit each.
    pub registers: u8,
    pub attempts: Attempts,
    pub in_flight: InFlight,
    /// The PSN and the result of the last atomic served, for a requester that asks again.
    pub last_atomic: Option<(u32, u64)>,
    /// Whether a packet has arrived since the QP entered RTR.
    pub established: bool,
    /// The rendezvous that the NIC carries out, in place of a send queue.
    pub transfers: VecDeque<Transfer>,
}

impl Qp {
    pub(crate) fn new(qpn: u32, spec: QpSpec, faults: Faults) -> Self {
        let QpSpec { transport, sq, rq, dbrec, .. } = spec;
        Self {
            spec,
            attrs: QpAttrs::default(),
            faults,
            state: State::Reset,
            sq: sq.map(|ring| SendQueue::new(qpn, transport, ring, dbrec)),
            rq: rq.map(|ring| RecvQueue::new(ring, dbrec)),
            registers: 0,
            attempts: Attempts::default(),
            in_flight: InFlight::default(),
            last_atomic: None,
            established: false,
            transfers: VecDeque::new(),
        }
    }

    pub(crate) fn port(&self) -> PortId {
        PortId { device: self.spec.device, number: self.attrs.port.max(1) }
    }

    /// Whether the QP may try its next WQE at `now`.
    pub(crate) fn can_send(&self, now: Duration) -> bool {
        self.state.sends() && self.attempts.stall.is_none_or(|(until, _)| until <= now)
    }

    /// `cqe` with this QP's user index, and with `number` in the field of the QP number.
    pub(crate) fn cqe(&self, number: u32, cqe: Cqe) -> Cqe {
        Cqe { srqn_uidx: Be32::new(self.spec.user_index), sop_drop_qpn: Be32::new(number), ..cqe }
    }
}
