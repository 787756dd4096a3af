//! The passive side.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::connection::Connection;
use super::endpoint::{self, Endpoint, NEEDS_RDMA_ADDRESS};
use super::{MAX_ACCEPT_DATA, MAX_REJECT_DATA};
use crate::device::Route;
use crate::error::{Error, Result};
use crate::qp::{QueuePair, Rc};
use crate::sys::CmId;
use crate::sys::rdma_cma::*;
use crate::util::Deadline;

/// A listening `rdma_cm_id`, which takes connect requests. The descriptor is readable when a
/// request may be waiting.
///
/// Requests and connections may outlive their listener.
///
/// ```no_run
/// use std::time::Duration;
/// use mlx5_direct::Device;
/// use mlx5_direct::rdmacm::Listener;
///
/// let timeout = Duration::from_secs(60);
/// let mut listener = Listener::bind("192.0.2.7:7471".parse()?)?;
/// let request = listener.next_request(timeout)?.ok_or("no peer came")?;
/// let device = Device::open(request.device())?;
/// let (pd, cq) = (device.protection_domain()?, device.completion_queue(256)?);
/// let mut qp = pd.rc(&cq).route(request.route()).build()?;
/// qp.receive(0, pd.buffer(4096)?)?; // the peer may send at once
/// let connection = request.accept(&mut qp, b"", timeout)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Listener {
    id: CmId,
    local: SocketAddr,
}

impl Listener {
    /// Listens at `local`, as `rdma_bind_addr` and `rdma_listen` do. The unspecified address means
    /// every device, and port 0 means any free port. The port space is separate from TCP's.
    ///
    /// # Errors
    /// [`MissingLibrary`](crate::ErrorKind::MissingLibrary) if librdmacm cannot be loaded, and
    /// [`Os`](crate::ErrorKind::Os) if the port is taken or no RDMA device has the address.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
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

    /// Returns the listening address, with the port that was assigned.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Waits up to `timeout` for the next connect request, as `rdma_get_request` does.
    ///
    /// # Errors
    /// An error if the listener's device has been removed, or its events cannot be read. A time-out
    /// returns `Ok(None)`.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&mut self, timeout: Duration) -> Result<Option<Incoming>> {
        const ACTION: &str = "take a connect request";
        let deadline = Deadline::after(timeout);
        let failed = |error| Error::os(ACTION, error);
        while let Some(event) = self.id.next_event(deadline).map_err(failed)? {
            if let Some(id) = event.request {
                return Ok(Some(Incoming(Endpoint::new(id, event.private_data, ACTION)?)));
            } else if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(endpoint::removed(ACTION));
            }
        }
        Ok(None)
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

/// A peer's connect request (`RDMA_CM_EVENT_CONNECT_REQUEST`). Dropping the request rejects it, and
/// so does an error in the reply.
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
#[derive(Debug)]
pub struct Incoming(Endpoint);

impl Incoming {
    /// Returns the name of the device that the QP must be on.
    pub fn device(&self) -> &str {
        &self.0.device
    }

    /// Returns a route from the port that the QP must be on.
    pub fn route(&self) -> Route {
        Route::new().port(self.0.port)
    }

    /// Returns the address that the peer claims as its own.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer
    }

    /// Returns the private data of the request, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// Connects `qp` as `rdma_accept` does, with up to [`MAX_ACCEPT_DATA`] bytes of private data,
    /// and waits for the peer to confirm. The peer may send at once, so post receives first.
    ///
    /// If the peer does not confirm, the QP is [aborted](QueuePair::abort).
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the peer does not confirm in time. Another kind
    /// if the peer has given up, the private data is too long, or the QP is connected already or on
    /// another device or port.
    #[doc(alias = "rdma_accept")]
    pub fn accept<R>(
        self,
        qp: &mut QueuePair<Rc, R>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection> {
        let (deadline, mut end) = (Deadline::after(timeout), self.0);
        endpoint::check_private_data(private_data, MAX_ACCEPT_DATA, "an acceptance")?;
        end.check_qp(qp)?;
        let action = format!("accept {}", end.peer);

        let param = end.connect_qp(qp, &action)?;
        // If the peer's confirmation is lost, its disconnect may be the first event.
        let kinds = [RDMA_CM_EVENT_ESTABLISHED, RDMA_CM_EVENT_DISCONNECTED];
        let event = (end.id.accept(param, private_data))
            .map_err(|error| endpoint::reply_error(&action, error))
            .and_then(|()| endpoint::expect(&mut end.id, &kinds, deadline, &action))
            .map_err(|error| endpoint::abort_qp(qp, error))?;
        let mut connection = Connection::new(end, qp);
        connection.observe(&event);
        Ok(connection)
    }

    /// Rejects the request as `rdma_reject` does, with up to [`MAX_REJECT_DATA`] bytes of data.
    ///
    /// # Errors
    /// An error if the private data is too long, or the peer has given up.
    #[doc(alias = "rdma_reject")]
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        endpoint::check_private_data(private_data, MAX_REJECT_DATA, "a rejection")?;
        let action = format!("reject {}", self.0.peer);
        self.0.id.reject(private_data).map_err(|error| endpoint::reply_error(&action, error))
    }
}
