//! The worker, and the public calls on it.

mod end;
mod timers;

mod connect;
mod memory;

mod poll;

mod progress;
mod send;

pub(super) mod thread;

use std::sync::Arc;
use std::{fmt, process};

use mlx5_direct::{Buffer, ProtectionDomain};

use super::budget::Budget;
use super::endpoint::Core;
use super::endpoint::peer::{Flags, Peer};
use super::endpoint::table::Peers;
use super::error::LinkError;
use super::event::Counters;
use super::settings::WorkerBuilder;
use super::wire::MIN_PACKET;
use super::wire::address::{Link, WorkerAddress};
use super::wire::id::Endpoint;
use super::wire::packet::HEADER;
use crate::error::{Error, Result};

/// One thread's queues and endpoints, like UCX's `ucp_worker_h`. It takes no lock, and can move
/// between threads.
///
/// Dropping a worker flushes nothing. Its peers see [`LinkError::Closed`].
///
/// ```
/// use mlx5_transport::links::{Event, Worker};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// let pd = mlx5_direct::Device::open_default()?.protection_domain()?;
/// let (mut client, mut server) = (Worker::builder().build(&pd)?, Worker::builder().build(&pd)?);
///
/// // Only one side needs the other's address, and the endpoint takes requests at once.
/// let endpoint = client.connect(&server.address())?;
/// client.send(endpoint, 1, 0, b"ping")?;
///
/// let mut received = None;
/// while received.is_none() {
///     client.progress(|_, _| {});
///     server.progress(|_, event| {
///         if let Event::Message(message) = event {
///             received = Some(message.payload().to_vec());
///         }
///     });
/// }
/// assert_eq!(received.unwrap(), b"ping");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// A call that sends can be refused with a [`LinkError`], and has then sent nothing:
///
/// - [`Busy`](LinkError::Busy) until [`progress`](Self::progress) has freed resources.
/// - [`TooLong`](LinkError::TooLong) if the payload is above the call's limit.
/// - [`OutOfBounds`](LinkError::OutOfBounds) or [`BadMemory`](LinkError::BadMemory) if a range does
///   not lie in attached memory that suits the request.
/// - [`Closed`](LinkError::Closed), or the cause of its failure, if the endpoint has ended.
#[doc(alias = "ucp_worker_h")]
pub struct Worker {
    peers: Peers,
    core: Core,
    process: u32,
}

impl WorkerBuilder {
    /// Creates the worker and its queues in `pd`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is out of range, and the
    /// driver's error if a queue or a buffer cannot be created.
    pub fn build(self, pd: &ProtectionDomain) -> Result<Worker> {
        self.check()?;
        let core = Core::new(pd, self)?;
        Ok(Worker { peers: Peers::default(), core, process: process::id() })
    }
}

impl Worker {
    /// Starts building a worker, from the default settings.
    pub fn builder() -> WorkerBuilder {
        WorkerBuilder::default()
    }

    /// Returns the address that a peer needs to connect to this worker.
    pub fn address(&self) -> WorkerAddress {
        WorkerAddress(self.core.address)
    }

    /// Returns the protection domain on which to register the worker's memory.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.core.queues.pd
    }

    /// Returns whether the worker's settings allow `link` and its device has it.
    pub fn has_link(&self, link: Link) -> bool {
        self.core.address.links.has(link)
    }

    /// Returns the worker's counters.
    pub fn counters(&self) -> Counters {
        self.core.counters
    }

    /// Returns the bytes that peers make the worker hold now, as its
    /// [budget](WorkerBuilder::memory_budget) counts them.
    pub fn held_bytes(&self) -> usize {
        self.core.budget.held.get()
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.core.budget
    }

    /// Why the device has failed, once the worker has found that it has.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.core.failure.as_ref()
    }

    /// Returns the most pieces of a put or a get that share one WQE.
    pub fn max_gather(&self) -> usize {
        self.core.queues.max_gather
    }

    /// Returns the link that carries an endpoint's traffic, or `None` unless the endpoint is open.
    #[inline]
    pub fn link(&self, endpoint: Endpoint) -> Option<Link> {
        let peer = self.peers.get(endpoint).filter(|peer| peer.has(Flags::CONNECTED));
        peer.map(|peer| peer.lane.link())
    }

    /// Whether an endpoint is open, and its puts and gets need no help from the peer's CPU.
    #[inline]
    pub(crate) fn has_rdma(&self, endpoint: Endpoint) -> bool {
        matches!(self.link(endpoint), Some(Link::Rc | Link::Dc))
    }

    /// Whether a get, followed on DC by [`confirm`](Self::confirm), fails if the peer's endpoint
    /// ended before the get did.
    pub(crate) fn has_safe_reads(&self, endpoint: Endpoint) -> bool {
        self.peers.get(endpoint).is_some_and(Peer::has_safe_reads)
    }

    /// Returns the [`id`](WorkerAddress::id) of an endpoint's peer, until the endpoint's last
    /// event.
    pub fn peer(&self, endpoint: Endpoint) -> Option<u64> {
        self.peers.worker(endpoint)
    }

    /// Returns the longest payload of an active message: at least 232, and maybe more once the
    /// endpoint opens.
    #[inline]
    pub fn max_packed(&self, endpoint: Endpoint) -> usize {
        self.peers.get(endpoint).map_or(MIN_PACKET - HEADER, Peer::max_packed)
    }

    /// Takes back the buffer of a message that was [kept](crate::links::Message::keep).
    #[inline(always)]
    pub fn release(&mut self, buffer: Buffer) {
        self.core.queues.receives.put(buffer);
    }

    /// Runs `action` on an endpoint if it is live, and ends the endpoint if `action` fails.
    #[inline]
    fn with_peer(
        &mut self,
        endpoint: Endpoint,
        action: impl FnOnce(&mut Core, &mut Peer) -> Result<(), LinkError>,
    ) {
        let Some(peer) = self.peers.get_mut(endpoint) else { return };
        if let Err(cause) = action(&mut self.core, peer) {
            self.end(endpoint, cause);
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("id", &format_args!("{:#x}", self.core.address.worker.get()))
            .field("links", &self.core.address.links)
            .field("endpoints", &self.peers.len())
            .field("counters", &self.core.counters)
            .finish_non_exhaustive()
    }
}
