//! The active side.

use std::net::SocketAddr;
use std::time::Duration;

use super::endpoint::{Endpoint, NEEDS_RDMA_ADDRESS};
use super::{Connection, MAX_CONNECT_DATA, endpoint};
use crate::device::Route;
use crate::error::{Error, Result};
use crate::qp::{QueuePair, Rc};
use crate::sys::rdma_cma::*;
use crate::util::Deadline;

/// A peer's address, resolved to the device that reaches it.
#[derive(Debug)]
pub struct Connector(Endpoint);

impl Connector {
    /// Finds the device that reaches `peer`, by the host's routing table.
    pub fn resolve(peer: SocketAddr, timeout: Duration) -> Result<Self> {
        Self::new(None, peer, timeout)
    }

    /// As [`resolve`](Self::resolve), from one of this host's addresses. Its port may be 0.
    pub fn resolve_from(local: SocketAddr, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        Self::new(Some(local), peer, timeout)
    }

    fn new(local: Option<SocketAddr>, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        let (deadline, mut id) = (Deadline::after(timeout), endpoint::open()?);
        let from = local.map_or(String::new(), |local| format!(" from {local}"));
        let action = format!("resolve {peer}{from}");
        id.resolve_addr(local, peer, timeout)
            .map_err(|error| Error::os(&action, error).note(NEEDS_RDMA_ADDRESS))?;
        endpoint::expect(&mut id, &[RDMA_CM_EVENT_ADDR_RESOLVED], deadline, &action)?;
        Endpoint::new(id, &action).map(Self)
    }

    /// The name of the device that the QP must be on.
    pub fn device(&self) -> &str {
        &self.0.device
    }

    /// A route from the port that the QP must be on.
    pub fn route(&self) -> Route {
        Route::new().port(self.0.port)
    }

    /// Connects `qp`, and shows the listener up to [`MAX_CONNECT_DATA`] bytes.
    ///
    /// | Error | Cause |
    /// |---|---|
    /// | [`NotFound`](crate::ErrorKind::NotFound) | Nothing listens there. |
    /// | [`Rejected`](crate::ErrorKind::Rejected) | The peer said no, with [`Error::private_data`]. |
    /// | [`TimedOut`](crate::ErrorKind::TimedOut) | It did not answer in time, or before the kernel gave up. |
    ///
    /// Unless the peer had accepted, an error leaves the QP as it was, with its receives.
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
        end.id.connect(qp.terms(), private_data).map_err(failed)?;
        let reply =
            endpoint::expect(&mut end.id, &[RDMA_CM_EVENT_CONNECT_RESPONSE], deadline, &action)?;

        end.connect_qp(qp, &action)?;
        match end.id.establish() {
            Ok(()) => Ok(Connection::new(end, qp, reply.private_data)),
            Err(error) => Err(endpoint::abandon(qp, endpoint::withdrawn(&action, error))),
        }
    }
}
