//! An established connection, and disconnecting.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::qp::{QueuePair, Rc};
use crate::sys::CmEvent;
use crate::sys::rdma_cma::*;
use crate::util::Deadline;

/// The `rdma_cm_id` of a connected QP. Keep it while the QP is in use. Dropping it tells the peer
/// that the connection is over, without waiting and without stopping the QP.
///
/// The descriptor is readable when [`wait_closed`](Self::wait_closed) may have an event to read.
#[doc(alias = "rdma_cm_id")]
#[derive(Debug)]
#[must_use = "dropping it disconnects"]
pub struct Connection {
    end: Endpoint,
    qpn: u32,
    is_closed: bool,
}

impl Connection {
    pub(super) fn new<R>(end: Endpoint, qp: &QueuePair<Rc, R>) -> Self {
        Self { end, qpn: qp.qpn(), is_closed: false }
    }

    /// Returns this end's address, as `rdma_get_local_addr` does.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.end.local
    }

    /// Returns the peer's address, as `rdma_get_peer_addr` does.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.end.peer
    }

    /// Returns the private data of the peer's request or reply, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.end.private_data
    }

    /// Waits up to `timeout` for the connection to end, and returns whether it has. A connection
    /// ends when the peer disconnects or exits, or the device is removed. A dead host is silent.
    ///
    /// The QP is unchanged. [`disconnect`](Self::disconnect) or drop it to get its buffers back.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the connection's events cannot be read.
    pub fn wait_closed(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Deadline::after(timeout);
        let failed = |error| Error::os("watch a connection", error);
        while !self.is_closed {
            let Some(event) = self.end.id.next_event(deadline).map_err(failed)? else { break };
            self.observe(&event);
        }
        Ok(self.is_closed)
    }

    /// [Aborts](QueuePair::abort) `qp` and disconnects, as `rdma_disconnect` does. Then waits until
    /// the peer notices or drops its end. Drain the QP first if its requests must arrive.
    ///
    /// This end is closed even if the time runs out.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `qp` is not the connection's QP,
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the peer does not answer in time, and
    /// [`Os`](crate::ErrorKind::Os) if the kernel refuses.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect<R>(mut self, qp: &mut QueuePair<Rc, R>, timeout: Duration) -> Result<()> {
        let (device, peer, qpn, given) = (&self.end.device, self.end.peer, self.qpn, qp.qpn());
        if (given, &qp.device().info().name) != (qpn, device) {
            return Err(Error::invalid(format!(
                "QP {given:#x} was left running: the connection to {peer} is that of QP {qpn:#x} on {device}"
            )));
        }
        qp.abort()?;
        if !self.wait_closed(Duration::ZERO)? {
            let asked = self.end.id.disconnect();
            asked.map_err(|error| Error::os(format_args!("disconnect from {peer}"), error))?;
        }
        if self.wait_closed(timeout)? {
            return Ok(());
        }
        let message =
            format!("{peer} did not answer the disconnect within {timeout:?}; this end is closed");
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    pub(super) fn observe(&mut self, event: &CmEvent) {
        if matches!(
            event.kind,
            RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_REJECTED | RDMA_CM_EVENT_DEVICE_REMOVAL
        ) {
            self.is_closed = true;
            // This sends the reply that the peer waits for, and fails only if no reply is due.
            let _ = self.end.id.disconnect();
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.end.id.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
