//! A worker's table of endpoints.

use std::collections::HashMap;

use mlx5_direct::{Buffer, QueuePair, Rc, SharedRegister};

use super::peer::{Flags, Peer};
use crate::links::error::LinkError;
use crate::links::lane::Lane;
use crate::links::protocol::Connection;
use crate::links::wire::id::Endpoint;

// Boxing the peer would add a load to every send, only to shrink slots that are soon reused.
#[allow(clippy::large_enum_variant)]
enum Slot {
    Live(Peer),
    /// The endpoint has ended, and its `Event::Closed` is still to be delivered.
    Ended {
        endpoint: Endpoint,
        worker: u64,
        cause: LinkError,
    },
    Free,
}

/// A worker's endpoints, by index and by peer.
#[derive(Default)]
pub(crate) struct Peers {
    slots: Vec<Slot>,
    free: Vec<u32>,
    by_worker: HashMap<u64, u32>,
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
        if self.free.pop().is_none() {
            // Doubling the table could double the memory for each endpoint.
            if index == self.slots.capacity() {
                self.slots.reserve_exact(index / 16 + 4);
            }
            self.slots.push(Slot::Free);
        }
        self.by_worker.insert(peer.worker, index as u32);
        self.slots[index] = Slot::Live(peer);
    }

    /// Removes an endpoint's state. Its index stays taken until [`forget`](Self::forget).
    pub(crate) fn end(&mut self, endpoint: Endpoint, cause: LinkError) -> Option<Peer> {
        let worker = self.get(endpoint)?.worker;
        self.by_worker.remove(&worker);
        let ended = Slot::Ended { endpoint, worker, cause };
        match std::mem::replace(&mut self.slots[endpoint.index()], ended) {
            Slot::Live(peer) => Some(peer),
            _ => None,
        }
    }

    pub(crate) fn forget(&mut self, endpoint: Endpoint) {
        self.slots[endpoint.index()] = Slot::Free;
        self.free.push(endpoint.index() as u32);
    }

    #[inline(always)]
    pub(crate) fn at(&mut self, index: usize) -> Option<&mut Peer> {
        match self.slots.get_mut(index)? {
            Slot::Live(peer) => Some(peer),
            _ => None,
        }
    }

    /// The connection and QP of an RC endpoint on which a send may go straight out.
    #[inline(always)]
    pub(crate) fn open_on_rc(
        &mut self,
        endpoint: Endpoint,
    ) -> Option<(&mut Connection<Buffer>, &mut QueuePair<Rc, SharedRegister>)> {
        match self.slots.get_mut(endpoint.index())? {
            Slot::Live(Peer { lane: Lane::Rc(qp), fast_path, connection, .. })
                if *fast_path == endpoint =>
            {
                Some((connection, qp))
            }
            _ => None,
        }
    }

    /// A UD endpoint on which a send may go straight out.
    #[inline(always)]
    pub(crate) fn open_on_ud(&mut self, endpoint: Endpoint) -> Option<&mut Peer> {
        self.at(endpoint.index())
            .filter(|it| matches!(it.lane, Lane::Ud) && it.fast_path == endpoint)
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
        match *self.slots.get(endpoint.index())? {
            Slot::Ended { endpoint: ended, worker, .. } if ended == endpoint => Some(worker),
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
            Some(Slot::Ended { endpoint: ended, cause, .. }) if *ended == endpoint => Err(*cause),
            _ => Err(LinkError::Closed),
        }
    }
}
