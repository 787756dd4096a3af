//! The worker, and the public calls on it.

mod connect;
mod memory;
mod send;

mod poll;

mod progress;

pub(super) mod thread;

use std::time::{Duration, Instant};
use std::{fmt, process};

use mlx5_direct::{Buffer, Completion, ProtectionDomain};

use super::endpoint::Core;
use super::endpoint::peer::{Flags, Peer};
use super::endpoint::table::Peers;
use super::error::LinkError;
use super::event::{Counters, Queued};
use super::lane::datagram::Datagram;
use super::lane::queues::Queues;
use super::protocol::State;
use super::settings::WorkerBuilder;
use super::wire::MIN_PACKET;
use super::wire::address::{Link, WorkerAddress};
use super::wire::id::Endpoint;
use super::wire::packet::HEADER;
use crate::error::Result;

/// How long a drop may wait for the device to send its reset packets.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

/// One thread's queues and endpoints, like a UCX worker. It takes no lock, and can move between
/// threads.
///
/// Dropping a worker flushes nothing. Its peers see [`LinkError::Closed`].
pub struct Worker {
    peers: Peers,
    core: Core,
    /// The completions of one poll. It is empty between polls.
    batch: Vec<Completion>,
    process: u32,
}

impl WorkerBuilder {
    /// Creates the worker.
    pub fn build(self, pd: &ProtectionDomain) -> Result<Worker> {
        self.check()?;
        let core = Core::new(pd, self)?;
        Ok(Worker { peers: Peers::default(), core, batch: Vec::new(), process: process::id() })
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
    #[inline]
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

    /// Ends an endpoint and all its requests, and sends its peer a reset.
    #[cold]
    fn end(&mut self, endpoint: Endpoint, cause: LinkError) {
        let Some(peer) = self.peers.get(endpoint) else { return };
        // Once all has arrived, the close has succeeded, however the peer leaves.
        let is_flushed = peer.connection.state() == State::Closing;
        let cause = if is_flushed { LinkError::Closed } else { cause };
        let Some(mut peer) = self.peers.end(endpoint, cause) else { return };
        let core = &mut self.core;
        core.reset(&peer, cause);
        core.queues.free_lane(&mut peer.lane);
        let release = Datagram::release(&mut core.queues.sends);
        peer.connection.clear(&mut core.queues.copies, release);
        core.resume(&mut peer);
        for request in peer.backlog.take().into_iter().flat_map(|backlog| backlog.requests) {
            core.finish(endpoint, request, if is_flushed { Ok(()) } else { Err(cause) });
        }
        match peer.has(Flags::KNOWN) {
            true => core.events.push_back(Queued::Closed(endpoint, cause)),
            false => self.peers.forget(endpoint),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A forked child may drop the driver's handles, but not use them.
        if self.process != process::id() {
            return;
        }
        let (core, start) = (&mut self.core, Instant::now());
        let drain = |Queues { ud, register, cq, .. }: &mut Queues| {
            ud.drain_on(register, cq, DROP_TIMEOUT.saturating_sub(start.elapsed()), drop).is_ok()
        };
        for index in 0..self.peers.index_end() {
            if core.queues.ud.send_free() < 2 && !drain(&mut core.queues) {
                return;
            }
            if let Some(peer) = self.peers.at(index) {
                // The peer's flush may be waiting for this acknowledgement.
                peer.connection.acknowledge();
                core.send_control(peer);
                core.reset(peer, LinkError::Closed);
            }
        }
        drain(&mut core.queues);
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
