//! A matcher's connections: making, finding and ending them.

use std::collections::BTreeMap;

use mlx5_hwdefs::Rendezvous;

use super::connection::Connection;
use super::matching::Matching;
use super::{TagAddress, TagEvent, TagMatcher};
use crate::error::{Error, ErrorKind, Failure, PostError, Result};

/// Room for a "finished" message, with whatever the request carried after its headers.
const FINISHED_BYTES: usize = 2 * size_of::<Rendezvous>();

const UNKNOWN: &str = "the peer has been disconnected, or belongs to another matcher";

/// Names one connection of a [`TagMatcher`]. A value is never reused for another connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub(super) slot: u32,
    pub(super) serial: u64,
}

pub(super) struct Peers {
    slots: Box<[Option<Connection>]>,
    /// The peers by the number of their matching QP. A closed connection keeps its QP while CQEs
    /// may name that.
    by_qpn: BTreeMap<u32, Peer>,
    /// The connections that have stopped, each with the CQ index where its CQEs end.
    stopped: Vec<(Peer, u64)>,
}

impl Peers {
    pub(super) fn new(most: usize) -> Self {
        let slots = (0..most).map(|_| None).collect();
        Self { slots, by_qpn: BTreeMap::new(), stopped: Vec::new() }
    }

    pub(super) fn at(&mut self, slot: u64) -> Option<&mut Connection> {
        self.slots.get_mut(slot as usize)?.as_mut()
    }

    pub(super) fn get(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.at(peer.slot.into()).filter(|connection| connection.peer == peer)
    }

    pub(super) fn of_qpn(&self, qpn: u32) -> Option<Peer> {
        self.by_qpn.get(&qpn).copied()
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().flatten()
    }

    fn open(&mut self, peer: Peer) -> Result<&mut Connection> {
        self.get(peer)
            .filter(|connection| !connection.closed)
            .ok_or_else(|| Error::invalid(UNKNOWN))
    }

    pub(super) fn sender(&mut self, peer: Peer) -> Result<&mut Connection, PostError> {
        self.get(peer)
            .filter(|connection| !connection.closed)
            .ok_or(PostError::Unsupported(UNKNOWN))
    }

    /// Finishes one stopped connection whose CQEs have all been polled, if there is one.
    pub(super) fn finish(&mut self, polled: u64, out: &mut Matching) -> bool {
        let is_flushed =
            |peer: Peer| self.slots[peer.slot as usize].iter().all(Connection::is_flushed);
        let due = self.stopped.iter().position(|&(peer, end)| end <= polled && is_flushed(peer));
        let Some((peer, _)) = due.map(|due| self.stopped.swap_remove(due)) else { return false };
        if let Some(connection) = self.get(peer) {
            connection.finish(out);
            if connection.closed {
                let qpn = connection.address().matching().qpn();
                self.by_qpn.remove(&qpn);
                self.slots[peer.slot as usize] = None;
            }
        }
        true
    }
}

impl TagMatcher {
    /// Creates the two QPs of a connection, and returns the address that the other end needs.
    ///
    /// # Errors
    /// [`Limit`](crate::ErrorKind::Limit) if the matcher has as many peers as it was built for, and
    /// the errors of [`QpBuilder::build`](crate::QpBuilder::build).
    pub fn add_peer(&mut self) -> Result<(Peer, TagAddress)> {
        let Some(slot) = self.peers.slots.iter().position(Option::is_none) else {
            let message = format!(
                "the matcher has room for {} peers: build it with more, or disconnect one and poll",
                self.peers.slots.len()
            );
            return Err(Error::new(ErrorKind::Limit, message));
        };
        // Whatever can fail comes before the receives, whose flushes would fail the slot's next
        // peer.
        let matching = self.srq.matching_qp()?;
        let mut sending = self.sending.clone().build()?;
        for buffer in self.pd.buffers(sending.limits().recv_depth, FINISHED_BYTES)? {
            let posted = sending.receive(slot as u64, buffer);
            posted.map_err(|refused| Error::invalid(refused.to_string()))?;
        }
        let peer = Peer { slot: slot as u32, serial: self.next_serial() };
        let connection = Connection::new(peer, sending, matching);
        let address = connection.address();
        self.peers.by_qpn.insert(address.matching().qpn(), peer);
        self.peers.slots[slot] = Some(connection);
        Ok((peer, address))
    }

    /// Connects both QPs to those at `address`, which must connect back before messages pass.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the peer is unknown or disconnected, and
    /// the errors of [`QueuePair::connect`](crate::QueuePair::connect).
    pub fn connect(&mut self, peer: Peer, address: &TagAddress) -> Result<()> {
        let connection = self.peers.open(peer)?;
        if !connection.is_unconnected() {
            let message = "the peer has been connected already: disconnect it, and add another";
            return Err(Error::new(ErrorKind::WrongState, message));
        }
        let connected = connection.connect(address);
        if connected.is_err() && !connection.is_unconnected() {
            self.fail(peer, None);
        }
        connected
    }

    /// Stops a connection at once, without waiting for the other end. The connection's outstanding
    /// transfers end at the next polls, which also free its slot. Tags that wait stay in the list.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the peer is unknown or disconnected, and
    /// [`Os`](crate::ErrorKind::Os) if the kernel refuses to stop a QP.
    pub fn disconnect(&mut self, peer: Peer) -> Result<()> {
        let connection = self.peers.open(peer)?;
        let end = connection.stop()?;
        connection.closed = true;
        self.peers.stopped.retain(|&(failed, _)| failed != peer);
        self.peers.stopped.push((peer, end));
        Ok(())
    }

    /// Checks that neither the connection nor the tag list has failed.
    ///
    /// This call asks the kernel too, since a matching QP can fail without a CQE.
    ///
    /// # Errors
    /// [`Failed`](crate::ErrorKind::Failed) with the first cause if either has failed, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the peer is unknown or disconnected.
    pub fn check(&mut self, peer: Peer) -> Result<()> {
        if let Some(failure) = self.matching.failure {
            let message = format!("the command QP has failed: {failure}; close the matcher");
            return Err(Error::failed(failure, message));
        }
        if self.peers.open(peer)?.is_in_error() {
            self.fail(peer, None);
        }
        self.peers.open(peer)?.check()
    }

    /// Returns the number of messages, READs and "finished" messages that have not ended. Before an
    /// orderly end, poll until it is 0, or a peer may wait for ever.
    pub fn sends_outstanding(&self) -> usize {
        self.peers.connections().map(Connection::sends_outstanding).sum()
    }

    /// Stops both QPs of a connection when one has failed.
    #[cold]
    pub(super) fn fail(&mut self, peer: Peer, cause: Option<Failure>) {
        let Some(connection) = self.peers.get(peer).filter(|connection| !connection.closed) else {
            return;
        };
        connection.note_cause(cause);
        if !std::mem::replace(&mut connection.failed, true) {
            self.matching.emit(TagEvent::PeerFailed(peer));
            // If even stopping fails, the transfers stay outstanding until the matcher is closed.
            if let Ok(end) = connection.stop() {
                self.peers.stopped.push((peer, end));
            }
        }
    }
}
