//! The passive side.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::endpoint::{Endpoint, NEEDS_RDMA_ADDRESS};
use super::{Connection, MAX_ACCEPT_DATA, MAX_REJECT_DATA, endpoint};
use crate::device::Route;
use crate::error::{Error, Result};
use crate::qp::{QueuePair, Rc};
use crate::sys::rdma_cma::*;
use crate::sys::{CmEvent, CmId};
use crate::util::Deadline;

/// Takes connect requests at an address. Its descriptor is readable when one may be waiting.
///
/// The requests and connections that it has given outlive it.
pub struct Listener {
    id: CmId,
    local: SocketAddr,
}

impl Listener {
    /// Listens at `local`. The unspecified address means every device, and port 0 any free port.
    /// These ports are apart from TCP's.
    pub fn bind(local: SocketAddr) -> Result<Self> {
        let mut id = endpoint::open()?;
        let local = id.listen(local).and_then(|()| id.local_addr()).map_err(|error| {
            let error = Error::os(format_args!("listen at {local}"), error);
            match error.raw_os_error() {
                Some(libc::EADDRINUSE | libc::EACCES) => error.note("choose another port"),
                Some(libc::EADDRNOTAVAIL | libc::ENODEV) => error.note(NEEDS_RDMA_ADDRESS),
                _ => error,
            }
        })?;
        Ok(Self { id, local })
    }

    /// The address that it listens at, with the port that it got.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Takes the next request, waiting up to `timeout` for one.
    pub fn next_request(&mut self, timeout: Duration) -> Result<Option<Incoming>> {
        const ACTION: &str = "take a connect request";
        let deadline = Deadline::after(timeout);
        loop {
            let event = endpoint::next_event(&mut self.id, deadline);
            match event.map_err(|error| Error::os(ACTION, error))? {
                None => return Ok(None),
                Some(CmEvent { request: Some(id), private_data, .. }) => {
                    return Ok(Some(Incoming { end: Endpoint::new(id, ACTION)?, private_data }));
                }
                Some(CmEvent { kind: RDMA_CM_EVENT_DEVICE_REMOVAL, .. }) => {
                    return Err(endpoint::removed(ACTION));
                }
                Some(_) => {}
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local).finish()
    }
}

/// A peer's request to connect. Dropping it rejects it, and so does an error in answering it.
#[derive(Debug)]
pub struct Incoming {
    end: Endpoint,
    private_data: Vec<u8>,
}

impl Incoming {
    /// The name of the device that the QP must be on.
    pub fn device(&self) -> &str {
        &self.end.device
    }

    /// A route from the port that the QP must be on.
    pub fn route(&self) -> Route {
        Route::new().port(self.end.port)
    }

    /// The address that the peer gave as its own.
    pub fn peer_addr(&self) -> SocketAddr {
        self.end.peer
    }

    /// What the peer sent with its request, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Connects `qp`, shows the peer up to [`MAX_ACCEPT_DATA`] bytes, and waits for it to confirm.
    /// The peer may send at once, so post receives first.
    ///
    /// If the peer does not confirm, the QP is [aborted](QueuePair::abort).
    pub fn accept<R>(
        self,
        qp: &mut QueuePair<Rc, R>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection> {
        let (deadline, mut end) = (Deadline::after(timeout), self.end);
        endpoint::check_private_data(private_data, MAX_ACCEPT_DATA, "an acceptance")?;
        end.check_qp(qp)?;
        let action = format!("accept {}", end.peer);

        let terms = end.connect_qp(qp, &action)?;
        // If its confirmation is lost, a peer that is brief can have come and gone without one.
        let kinds = [RDMA_CM_EVENT_ESTABLISHED, RDMA_CM_EVENT_DISCONNECTED];
        let event = (end.id.accept(terms, private_data))
            .map_err(|error| endpoint::withdrawn(&action, error))
            .and_then(|()| endpoint::expect(&mut end.id, &kinds, deadline, &action))
            .map_err(|error| endpoint::abandon(qp, error))?;
        let mut connection = Connection::new(end, qp, self.private_data);
        connection.observe(&event);
        Ok(connection)
    }

    /// Says no, with up to [`MAX_REJECT_DATA`] bytes.
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        endpoint::check_private_data(private_data, MAX_REJECT_DATA, "a rejection")?;
        let action = format!("reject {}", self.end.peer);
        self.end.id.reject(private_data).map_err(|error| endpoint::withdrawn(&action, error))
    }
}
