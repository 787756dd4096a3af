//! What both sides of a connection do alike: waiting for events, and connecting the QP.

use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::{fmt, io};

use crate::error::{Error, ErrorKind, QpState, Result, at_most};
use crate::qp::{QueuePair, Rc};
use crate::sys::rdma_cma::*;
use crate::sys::verbs::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use crate::sys::{CmEvent, CmId, Verbs, os};
use crate::util::Deadline;

// Reasons of a rejection, from `enum ib_cm_rej_reason` in the kernel's include/rdma/ib_cm.h.
const TIMEOUT: c_int = 4;
const INVALID_SERVICE_ID: c_int = 8;
const CONSUMER_DEFINED: c_int = 28;

pub(super) const NEEDS_RDMA_ADDRESS: &str = "use an address that is reached through the network \
    interface of an RDMA port, which on InfiniBand needs IPoIB";

pub(super) fn open() -> Result<CmId> {
    CmId::new(RdmaCm::get()?).map_err(|error| {
        Error::os("open the RDMA connection manager", error).note(
            "it needs an RDMA device and /dev/infiniband/rdma_cm (modprobe rdma_ucm), which the \
             emulator lacks",
        )
    })
}

pub(super) fn check_private_data(data: &[u8], max: usize, message: &str) -> Result<()> {
    at_most("the length of the private data", data.len(), max, message).map(drop)
}

/// Gives `None` if the time runs out first.
pub(super) fn next_event(id: &mut CmId, deadline: Deadline) -> io::Result<Option<CmEvent>> {
    loop {
        match (id.next_event()?, deadline.left()) {
            (None, Some(left)) => os::sleep_on(id.as_fd(), left)?,
            (event, _) => return Ok(event),
        }
    }
}

/// Waits for an event of one of `kinds`, and makes an error of any that ends the attempt.
/// `action` completes "cannot ...".
pub(super) fn expect(
    id: &mut CmId,
    kinds: &[c_uint],
    deadline: Deadline,
    action: &str,
) -> Result<CmEvent> {
    let error = |kind, why: &str| Error::new(kind, format!("cannot {action}: {why}"));
    loop {
        let Some(event) = next_event(id, deadline).map_err(|error| Error::os(action, error))?
        else {
            return Err(error(ErrorKind::TimedOut, "the peer did not answer in time"));
        };
        let errno =
            || Error::os(action, io::Error::from_raw_os_error(event.status.saturating_abs()));
        return Err(match (event.kind, event.status) {
            (kind, _) if kinds.contains(&kind) => return Ok(event),
            (RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID) => {
                error(ErrorKind::NotFound, "nothing listens there: start the server first")
            }
            (RDMA_CM_EVENT_REJECTED, CONSUMER_DEFINED) => {
                error(ErrorKind::Rejected, "the peer rejected it")
                    .with_private_data(event.private_data)
            }
            (RDMA_CM_EVENT_REJECTED, TIMEOUT) => {
                error(ErrorKind::TimedOut, "the peer has given up waiting")
            }
            (RDMA_CM_EVENT_REJECTED, reason) => {
                let why = format!("the peer's connection manager rejected it, for reason {reason}");
                error(ErrorKind::Rejected, &why)
            }
            (RDMA_CM_EVENT_UNREACHABLE, _) => error(
                ErrorKind::TimedOut,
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

/// An id that is bound to a port and has a peer.
pub(super) struct Endpoint {
    pub(super) id: CmId,
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
}

impl Endpoint {
    pub(super) fn new(id: CmId, action: &str) -> Result<Self> {
        let failed = |error| Error::os(action, error);
        let (device, port) = id.device(Verbs::get()?).map_err(failed)?;
        let (local, peer) = (id.local_addr().map_err(failed)?, id.peer_addr().map_err(failed)?);
        Ok(Self { id, device, port, local, peer })
    }

    /// Refuses a QP that cannot be this connection's.
    pub(super) fn check_qp<R>(&self, qp: &QueuePair<Rc, R>) -> Result<()> {
        let Self { device, port, peer, .. } = self;
        let (its_device, (_, its_port)) = (&qp.device().info().name, qp.placement());
        if (its_device, its_port) != (device, *port) {
            return Err(Error::invalid(format!(
                "the QP is on port {its_port} of {its_device}, but {peer} is reached through port \
                 {port} of {device}: build it there"
            )));
        }
        match qp.state() {
            QpState::Unconnected => Ok(()),
            state => Err(Error::new(ErrorKind::WrongState, state.refusal())),
        }
    }

    /// Takes the QP to RTS, once the peer's request or reply is in. Gives its terms.
    pub(super) fn connect_qp<R>(
        &mut self,
        qp: &mut QueuePair<Rc, R>,
        action: &str,
    ) -> Result<rdma_conn_param> {
        let [init, rtr, rts] = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            .map(|state| self.id.qp_attributes(state).map_err(|error| withdrawn(action, error)));
        qp.connect_negotiated([init?, rtr?, rts?])
    }
}

/// For a step that follows the peer's: the kernel says only EINVAL if the peer has left since.
pub(super) fn withdrawn(action: &str, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EINVAL) => Error::new(
            ErrorKind::TimedOut,
            format!("cannot {action}: the peer has given up waiting"),
        ),
        _ => Error::os(action, error),
    }
}

/// Stops a QP that was connected before `error` ended the attempt.
pub(super) fn abandon<R>(qp: &mut QueuePair<Rc, R>, error: Error) -> Error {
    match qp.abort() {
        Ok(()) => error.note("reset the QP before trying again"),
        Err(other) => error.note(other),
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} on port {} of {}", self.local, self.peer, self.port, self.device)
    }
}
