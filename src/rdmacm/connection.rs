//! A connection, from its start to its end.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::endpoint;
use super::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::qp::{QueuePair, Rc};
use crate::sys::CmEvent;
use crate::sys::rdma_cma::*;
use crate::util::Deadline;

/// The manager's record of a connected QP. Keep it as long as the QP is in use: dropping it tells
/// the peer that the connection is over, without waiting and without stopping the QP.
///
/// Its descriptor is readable when [`wait_closed`](Self::wait_closed) may have news.
#[derive(Debug)]
#[must_use = "dropping it disconnects"]
pub struct Connection {
    end: Endpoint,
    qpn: u32,
    private_data: Vec<u8>,
    is_closed: bool,
}

impl Connection {
    pub(super) fn new<R>(end: Endpoint, qp: &QueuePair<Rc, R>, private_data: Vec<u8>) -> Self {
        Self { end, qpn: qp.qpn(), private_data, is_closed: false }
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.end.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.end.peer
    }

    /// What the peer sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Waits up to `timeout` for the connection to end, and gives whether it has. It ends when the
    /// peer disconnects or its process exits, or the device is removed. A dead host says nothing.
    ///
    /// The QP is left as it is. [`disconnect`](Self::disconnect) or drop it, to get its buffers back.
    pub fn wait_closed(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Deadline::after(timeout);
        while !self.is_closed {
            let event = endpoint::next_event(&mut self.end.id, deadline);
            match event.map_err(|error| Error::os("watch a connection", error))? {
                Some(event) => self.observe(&event),
                None => break,
            }
        }
        Ok(self.is_closed)
    }

    /// [Aborts](QueuePair::abort) `qp`, tells the peer, and waits for its answer, which comes when
    /// it sees the end or drops its side. Drain the QP first if its requests must arrive.
    ///
    /// This end is closed even if the time runs out.
    pub fn disconnect<R>(mut self, qp: &mut QueuePair<Rc, R>, timeout: Duration) -> Result<()> {
        let Endpoint { device, peer, .. } = &self.end;
        if (qp.qpn(), &qp.device().info().name) != (self.qpn, device) {
            return Err(Error::invalid(format!(
                "QP {:#x} was left running: the connection to {peer} is that of QP {:#x} on {device}",
                qp.qpn(),
                self.qpn
            )));
        }
        let peer = *peer;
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
            // This answers a peer that is waiting. It fails only if no answer is due.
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
