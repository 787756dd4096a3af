//! The active side.

use std::net::SocketAddr;
use std::time::Duration;

use super::MAX_CONNECT_DATA;
use super::connection::Connection;
use super::endpoint::{self, Endpoint, NEEDS_RDMA_ADDRESS};
use crate::device::Route;
use crate::error::{Error, Result};
use crate::qp::{QueuePair, Rc};
use crate::sys::rdma_cma::*;
use crate::util::Deadline;

/// A peer's address, resolved to the device that reaches it.
#[derive(Debug)]
pub struct Connector(Endpoint);

impl Connector {
    /// Finds the device that reaches `peer` in the routing table, as `rdma_resolve_addr` does.
    ///
    /// # Errors
    /// [`MissingLibrary`](crate::ErrorKind::MissingLibrary) if librdmacm cannot be loaded,
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`, and another kind if no RDMA device
    /// reaches the address.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve(peer: SocketAddr, timeout: Duration) -> Result<Self> {
        Self::new(None, peer, timeout)
    }

    /// Finds the device as [`resolve`](Self::resolve) does, from the address `local` of this host,
    /// whose port may be 0.
    ///
    /// # Errors
    /// [`MissingLibrary`](crate::ErrorKind::MissingLibrary) if librdmacm cannot be loaded,
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`, and another kind if no RDMA device
    /// reaches the address.
    pub fn resolve_from(local: SocketAddr, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        Self::new(Some(local), peer, timeout)
    }

    fn new(local: Option<SocketAddr>, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        let (deadline, mut id) = (Deadline::after(timeout), endpoint::open()?);
        let from = local.map_or(String::new(), |local| format!(" from {local}"));
        let action = format!("resolve {peer}{from}");
        id.resolve_addr(local, peer, timeout)
            .map_err(|error| Error::os(&action, error).guess(NEEDS_RDMA_ADDRESS))?;
        endpoint::expect(&mut id, &[RDMA_CM_EVENT_ADDR_RESOLVED], deadline, &action)?;
        Endpoint::new(id, Vec::new(), &action).map(Self)
    }

    /// Returns the name of the device that the QP must be on.
    pub fn device(&self) -> &str {
        &self.0.device
    }

    /// Returns a route from the port that the QP must be on.
    pub fn route(&self) -> Route {
        Route::new().port(self.0.port)
    }

    /// Connects `qp` as `rdma_connect` does, with up to [`MAX_CONNECT_DATA`] bytes of private data.
    ///
    /// # Errors
    /// - [`NotFound`](crate::ErrorKind::NotFound) if nothing listens there.
    /// - [`Rejected`](crate::ErrorKind::Rejected) if the peer rejects the request, with
    ///   [`Error::private_data`].
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if the peer does not reply within `timeout`, or
    ///   within the kernel's limit.
    /// - Another kind if the private data is too long, or the QP is connected already or on another
    ///   device or port.
    ///
    /// Unless the peer had accepted, an error leaves the QP and its receives unchanged.
    #[doc(alias = "rdma_connect")]
    pub fn connect<R>(
        self,
        qp: &mut QueuePair<Rc, R>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection> {
        let (deadline, Self(mut end)) = (Deadline::after(timeout), self);
        endpoint::check_private_data(private_data, MAX_CONNECT_DATA, "a connect request")?;
        end.check_qp(qp)?;
        let action = format!("connect to {}", end.peer);
        let failed = |error| Error::os(&action, error);

        let tos = Some(qp.traffic_class()).filter(|&class| class != 0);
        end.id.resolve_route(tos, timeout).map_err(failed)?;
        endpoint::expect(&mut end.id, &[RDMA_CM_EVENT_ROUTE_RESOLVED], deadline, &action)?;
        end.id.connect(qp.conn_param(), private_data).map_err(failed)?;
        let reply =
            endpoint::expect(&mut end.id, &[RDMA_CM_EVENT_CONNECT_RESPONSE], deadline, &action)?;

        end.connect_qp(qp, &action)?;
        let established = end.id.establish().map_err(|error| endpoint::reply_error(&action, error));
        established.map_err(|error| endpoint::abort_qp(qp, error))?;
        Ok(Connection::new(Endpoint { private_data: reply.private_data, ..end }, qp))
    }
}
