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

/// One thread's queues and endpoints, like a UCX worker. It takes no lock, and can move between
/// threads.
///
/// Dropping a worker flushes nothing. Its peers see [`LinkError::Closed`].
pub struct Worker {
    peers: Peers,
    core: Core,
    process: u32,
}

impl WorkerBuilder {
    /// Creates the worker.
    pub fn build(self, pd: &ProtectionDomain) -> Result<Worker> {
        self.check()?;
        let core = Core::new(pd, self)?;
        Ok(Worker { peers: Peers::default(), core, process: process::id() })
    }
}

impl Worker {
    /// Starts a worker with the default settings.
    pub fn builder() -> WorkerBuilder {
        WorkerBuilder::default()
    }

    /// The address that a peer needs to connect to this worker.
    pub fn address(&self) -> WorkerAddress {
        WorkerAddress(self.core.address)
    }

    /// The protection domain on which to register the worker's memory.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.core.queues.pd
    }

    /// Whether the worker's settings allow `link` and its device has it.
    pub fn has_link(&self, link: Link) -> bool {
        self.core.address.links.has(link)
    }

    /// The worker's counters.
    pub fn counters(&self) -> Counters {
        self.core.counters
    }

    /// The bytes that peers make the worker hold now, as its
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

    /// The most pieces of a put or a get that share one WQE.
    pub fn max_gather(&self) -> usize {
        self.core.queues.max_gather
    }

    /// The link of an endpoint that is open.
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

    /// The [`id`](WorkerAddress::id) of an endpoint's peer, until the endpoint's last event.
    pub fn peer(&self, endpoint: Endpoint) -> Option<u64> {
        self.peers.worker(endpoint)
    }

    /// The longest payload of an active message: at least 232, and maybe more once the endpoint
    /// opens.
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
