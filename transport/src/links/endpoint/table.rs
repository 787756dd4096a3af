//! A worker's table of endpoints.

use std::collections::{HashMap, VecDeque};

use super::peer::{Flags, Peer};
use crate::links::error::LinkError;
use crate::links::protocol::{Connection, distance};
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::Header;

const KEPT_RESETS: usize = 1024;

/// What is kept of an endpoint that has ended, until its index is used again.
pub(crate) struct Ended {
    endpoint: Endpoint,
    worker: u64,
    cause: LinkError,
    /// The answer to the peer's probes, in case the first reset was lost.
    pub(crate) reset: Header,
    /// The sequence numbers that may still be delivered.
    expected: (u32, u32),
    /// `Event::Closed` has been delivered, and the index is free.
    is_forgotten: bool,
}

impl Ended {
    pub(crate) fn new<P>(
        connection: &Connection<P>,
        worker: u64,
        cause: LinkError,
        reset: Header,
    ) -> Self {
        let (endpoint, expected) = (connection.local(), connection.expected());
        Self { endpoint, worker, cause, reset, expected, is_forgotten: false }
    }

    /// Returns whether the packet `seq` is the next that may be delivered, and moves past it.
    pub(crate) fn take(&mut self, seq: u32) -> bool {
        let (next, end) = &mut self.expected;
        let is_next = seq == *next && seq != *end;
        *next = next.wrapping_add(is_next.into());
        is_next
    }

    /// Whether packets before `seq` are still to come.
    pub(crate) fn awaits(&self, seq: u32) -> bool {
        let (next, end) = self.expected;
        (1..=distance(end, next)).contains(&distance(seq, next))
    }

    /// Stops delivering packets, and returns why the endpoint ended.
    pub(crate) fn close(&mut self) -> LinkError {
        self.expected.1 = self.expected.0;
        self.cause
    }
}

// Boxing the peer would add a load to every send, only to shrink slots that are soon reused.
#[allow(clippy::large_enum_variant)]
enum Slot {
    Live(Peer),
    Ended(Ended),
}

/// A worker's endpoints, by index and by peer.
#[derive(Default)]
pub(crate) struct Peers {
    slots: Vec<Slot>,
    free: Vec<u32>,
    by_worker: HashMap<u64, u32>,
    /// The resets of the last endpoints whose indexes have been used again, oldest first.
    resets: VecDeque<(Endpoint, Header)>,
}

impl Peers {
    /// The number of endpoints that have not ended.
    pub(crate) fn len(&self) -> usize {
        self.by_worker.len()
    }

    /// One more than the highest index so far.
    pub(crate) fn index_end(&self) -> usize {
        self.slots.len()
    }

    /// The index that [`insert`](Self::insert) will fill.
    pub(crate) fn next_index(&self) -> usize {
        self.free.last().map_or(self.slots.len(), |&index| index as usize)
    }

    pub(crate) fn insert(&mut self, peer: Peer) {
        let index = self.next_index();
        self.by_worker.insert(peer.worker, index as u32);
        if self.free.pop().is_some() {
            if let Slot::Ended(last) = std::mem::replace(&mut self.slots[index], Slot::Live(peer)) {
                if self.resets.len() == KEPT_RESETS {
                    self.resets.pop_front();
                }
                self.resets.push_back((last.endpoint, last.reset));
            }
            return;
        }
        // Doubling the table could double the memory for each endpoint.
        if index == self.slots.capacity() {
            self.slots.reserve_exact(index / 128 + 4);
        }
        self.slots.push(Slot::Live(peer));
    }

    /// Removes an endpoint's state. Its index stays taken until [`forget`](Self::forget).
    pub(crate) fn end(
        &mut self,
        endpoint: Endpoint,
        cause: LinkError,
        reset: Header,
    ) -> Option<Peer> {
        let &Peer { worker, ref connection, .. } = self.get(endpoint)?;
        let ended = Slot::Ended(Ended::new(connection, worker, cause, reset));
        self.by_worker.remove(&worker);
        match std::mem::replace(&mut self.slots[endpoint.index()], ended) {
            Slot::Live(peer) => Some(peer),
            _ => None,
        }
    }

    pub(crate) fn ended(&mut self, endpoint: Endpoint) -> Option<&mut Ended> {
        match self.slots.get_mut(endpoint.index())? {
            Slot::Ended(ended) if ended.endpoint == endpoint => Some(ended),
            _ => None,
        }
    }

    /// The reset that an ended endpoint sent, with which to answer its peer's probes.
    pub(crate) fn reset_of(&mut self, endpoint: Endpoint) -> Option<Header> {
        let reset = self.ended(endpoint).map(|ended| ended.reset);
        reset.or_else(|| self.resets.iter().rfind(|kept| kept.0 == endpoint).map(|kept| kept.1))
    }

    pub(crate) fn forget(&mut self, endpoint: Endpoint) {
        if let Some(ended) = self.ended(endpoint) {
            ended.close();
            ended.is_forgotten = true;
            self.free.push(endpoint.index() as u32);
        }
    }

    #[inline(always)]
    pub(crate) fn at(&mut self, index: usize) -> Option<&mut Peer> {
        match self.slots.get_mut(index)? {
            Slot::Live(peer) => Some(peer),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn get(&self, endpoint: Endpoint) -> Option<&Peer> {
        match self.slots.get(endpoint.index())? {
            Slot::Live(peer) if peer.endpoint() == endpoint => Some(peer),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, endpoint: Endpoint) -> Option<&mut Peer> {
        self.at(endpoint.index()).filter(|peer| peer.endpoint() == endpoint)
    }

    pub(crate) fn worker(&self, endpoint: Endpoint) -> Option<u64> {
        match self.slots.get(endpoint.index())? {
            Slot::Ended(it) if it.endpoint == endpoint && !it.is_forgotten => Some(it.worker),
            _ => self.get(endpoint).map(|peer| peer.worker),
        }
    }

    pub(crate) fn of_worker(&mut self, worker: u64) -> Option<&mut Peer> {
        self.at(*self.by_worker.get(&worker)? as usize)
    }

    /// The state of an endpoint that takes requests, or the reason that it takes none.
    #[inline]
    pub(crate) fn usable(&mut self, endpoint: Endpoint) -> Result<&mut Peer, LinkError> {
        match self.slots.get_mut(endpoint.index()) {
            Some(Slot::Live(peer)) if peer.endpoint() == endpoint && !peer.has(Flags::CLOSING) => {
                Ok(peer)
            }
            Some(Slot::Ended(it)) if it.endpoint == endpoint && !it.is_forgotten => Err(it.cause),
            _ => Err(LinkError::Closed),
        }
    }
}
