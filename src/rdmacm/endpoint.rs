//! What both sides of a connection share: waiting for events, and connecting the QP.

use std::ffi::{c_int, c_uint};
use std::io;
use std::net::SocketAddr;

use crate::error::ErrorKind::{NotFound, Rejected, TimedOut, WrongState};
use crate::error::{Error, QpState, Result, at_most};
use crate::qp::{QueuePair, Rc};
use crate::sys::rdma_cma::*;
use crate::sys::verbs::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use crate::sys::{CmEvent, CmId, Verbs};
use crate::util::Deadline;

// Reasons of a rejection, from `enum ib_cm_rej_reason` in the kernel's include/rdma/ib_cm.h.
const TIMEOUT: c_int = 4;
const INVALID_SERVICE_ID: c_int = 8;
const CONSUMER_DEFINED: c_int = 28;

const PEER_GAVE_UP: &str = "the peer has given up waiting";
pub(super) const NEEDS_RDMA_ADDRESS: &str = "use an address that is reached through the network \
    interface of an RDMA port, which on InfiniBand needs IPoIB";

pub(super) fn open() -> Result<CmId> {
    CmId::new(RdmaCm::get()?).map_err(|error| {
        Error::os("open the RDMA connection manager", error)
            .guess("it needs an RDMA device and /dev/infiniband/rdma_cm (modprobe rdma_ucm)")
    })
}

pub(super) fn check_private_data(data: &[u8], max: usize, message: &str) -> Result<()> {
    at_most("the length of the private data", data.len(), max, message).map(drop)
}

/// Waits for an event of one of `kinds`. An event that ends the attempt becomes an error, in which
/// `action` completes the sentence "cannot ...".
pub(super) fn expect(
    id: &mut CmId,
    kinds: &[c_uint],
    deadline: Deadline,
    action: &str,
) -> Result<CmEvent> {
    let error = |kind, why: &str| Error::new(kind, format!("cannot {action}: {why}"));
    let failed = |error| Error::os(action, error);
    loop {
        let event = id.next_event(deadline).map_err(failed)?;
        let event = event.ok_or_else(|| error(TimedOut, "the peer did not answer in time"))?;
        let errno = || failed(io::Error::from_raw_os_error(event.status.saturating_abs()));
        return Err(match (event.kind, event.status) {
            (kind, _) if kinds.contains(&kind) => return Ok(event),
            (RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID) => {
                error(NotFound, "nothing listens there: start the server first")
            }
            (RDMA_CM_EVENT_REJECTED, CONSUMER_DEFINED) => {
                error(Rejected, "the peer rejected it").with_private_data(event.private_data)
            }
            (RDMA_CM_EVENT_REJECTED, TIMEOUT) => error(TimedOut, PEER_GAVE_UP),
            (RDMA_CM_EVENT_REJECTED, reason) => {
                let why = format!("the peer's connection manager rejected it, for reason {reason}");
                error(Rejected, &why)
            }
            (RDMA_CM_EVENT_UNREACHABLE, _) => error(
                TimedOut,
                "the peer did not answer: check that its host is up and has RDMA at that address",
            ),
            (RDMA_CM_EVENT_ADDR_ERROR, _) => errno().note(NEEDS_RDMA_ADDRESS),
            (RDMA_CM_EVENT_ROUTE_ERROR, _) => errno().note("check the subnet manager"),
            (RDMA_CM_EVENT_CONNECT_ERROR, _) => errno(),
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => removed(action),
            _ => continue,
        });
    }
}

pub(super) fn removed(action: &str) -> Error {
    Error::os(action, io::Error::from_raw_os_error(libc::ENODEV)).note("the device was removed")
}

/// A CM ID that is bound to a port and has a peer.
#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) id: CmId,
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    /// What the peer sent with its request or its reply.
    pub(super) private_data: Vec<u8>,
}

impl Endpoint {
    pub(super) fn new(id: CmId, private_data: Vec<u8>, action: &str) -> Result<Self> {
        let failed = |error| Error::os(action, error);
        let (device, port) = id.device(Verbs::get()?).map_err(failed)?;
        let (local, peer) = (id.local_addr().map_err(failed)?, id.peer_addr().map_err(failed)?);
        Ok(Self { id, device, port, local, peer, private_data })
    }

    /// Refuses a QP that is on another port, or that is not waiting to be connected.
    pub(super) fn check_qp<R>(&self, qp: &QueuePair<Rc, R>) -> Result<()> {
        let Self { device, port, peer, .. } = self;
        let (qp_device, (_, qp_port)) = (&qp.device().info().name, qp.placement());
        if (qp_device, qp_port) != (device, *port) {
            return Err(Error::invalid(format!(
                "the QP is on port {qp_port} of {qp_device}, but {peer} is reached through port \
                 {port} of {device}: build it there"
            )));
        }
        match qp.state() {
            QpState::Unconnected => Ok(()),
            state => Err(Error::new(WrongState, state.refusal())),
        }
    }

    /// Moves the QP to RTS after the peer's request or reply, and returns the QP's parameters.
    pub(super) fn connect_qp<R>(
        &mut self,
        qp: &mut QueuePair<Rc, R>,
        action: &str,
    ) -> Result<rdma_conn_param> {
        let [init, rtr, rts] = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            .map(|state| self.id.qp_attributes(state).map_err(|error| reply_error(action, error)));
        qp.connect_negotiated([init?, rtr?, rts?])
    }
}

/// Explains a failure to reply to the peer. The kernel returns only EINVAL if the peer has left.
pub(super) fn reply_error(action: &str, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EINVAL) => Error::new(TimedOut, format!("cannot {action}: {PEER_GAVE_UP}")),
        _ => Error::os(action, error),
    }
}

/// Stops a QP that was connected before `error` ended the attempt.
pub(super) fn abort_qp<R>(qp: &mut QueuePair<Rc, R>, error: Error) -> Error {
    match qp.abort() {
        Ok(()) => error.note("reset the QP before trying again"),
        Err(other) => error.note(other),
    }
}
