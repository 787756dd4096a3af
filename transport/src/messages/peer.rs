//! The state that this layer keeps for each peer.

use std::collections::VecDeque;

use super::error::{MessageError, Result};
use super::list::List;
use super::request::Requests;
use crate::links::Endpoint;

/// The credit that a message costs beyond its bytes, for the matcher's node and hash entries.
pub(super) const ENVELOPE_COST: u32 = 256;

/// Where the next fragment of an eager message goes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Assembly {
    Receive(u32),
    Unexpected(u32),
}

#[derive(Debug)]
pub(super) struct Peer {
    /// The peer's endpoint until that has ended, and then `NONE`, so that one compare finds a live peer.
    pub(super) live: Endpoint,
    /// The endpoint and why it has ended, if it has.
    pub(super) ended: Option<Box<(Endpoint, MessageError)>>,
    /// The peer is in the queue for a turn.
    is_queued: bool,

    // As a sender.
    pub(super) credit: u32,
    /// Sends that the peer has not accepted yet, in order.
    pub(super) backlog: List,
    pub(super) backlog_len: u32,
    /// The first send in the backlog that this pass has not offered.
    pub(super) cursor: Option<u32>,
    /// The peer asked for a new pass, which starts after at most this many more offers.
    pub(super) rewind_in: Option<u32>,
    /// Offers have been sent. Until they are answered, any of them may have been matched.
    pub(super) offering: bool,
    pub(super) pushes: List,

    // As a receiver.
    /// What the peer may send before it is matched, and what that should become.
    pub(super) allowance: u32,
    pub(super) target: u32,
    /// The cost of the peer's unexpected messages.
    pub(super) held: u32,
    /// Credit that is free again and has not been returned, and how much of it is worth a packet.
    pub(super) owed: u32,
    pub(super) return_at: u32,
    pub(super) assembly: Option<Assembly>,
    pub(super) pulls: List,
    /// Only receives and probes of a lower order have seen all of the peer's current pass.
    pub(super) pass: u64,
    /// Whether that pass has matched a receive, and the cost of the messages that did not.
    pub(super) has_matched_offer: bool,
    pub(super) offered_in_vain: u32,
    /// The passes that have matched a receive from behind the messages that are held.
    pub(super) passes_behind: u8,
    pub(super) owes_answer: bool,
    pub(super) owes_rewind: bool,
}

impl Peer {
    pub(super) fn new(endpoint: Endpoint, credit: u32, limit: u32) -> Self {
        Self {
            live: endpoint,
            ended: None,
            is_queued: false,
            credit,
            backlog: List::default(),
            backlog_len: 0,
            cursor: None,
            rewind_in: None,
            offering: false,
            pushes: List::default(),
            allowance: credit,
            target: limit,
            held: 0,
            owed: 0,
            // The peer's first message raises its allowance.
            return_at: 0,
            assembly: None,
            pulls: List::default(),
            pass: 0,
            has_matched_offer: false,
            offered_in_vain: 0,
            passes_behind: 0,
            owes_answer: false,
            owes_rewind: false,
        }
    }

    /// Whether `endpoint` is live or why it has ended, if this is its record.
    #[inline]
    pub(super) fn state_of(&self, endpoint: Endpoint) -> Option<Result<()>> {
        match self.ended.as_deref() {
            None => (self.live == endpoint).then_some(Ok(())),
            Some((ended, cause)) => (*ended == endpoint).then(|| Err(cause.clone())),
        }
    }

    pub(super) fn enqueue(&mut self, requests: &mut Requests, key: u32) {
        self.backlog.push(&mut requests.slots, key);
        self.backlog_len += 1;
        self.cursor.get_or_insert(key);
    }

    pub(super) fn dequeue(&mut self, requests: &mut Requests, key: u32) {
        if self.cursor == Some(key) {
            self.cursor = List::<0>::after(&requests.slots, key);
        }
        self.backlog.unlink(&mut requests.slots, key);
        self.backlog_len -= 1;
    }
}

/// The peers by endpoint index, and the queue of those with something to send. Progress visits only
/// that queue, so idle peers cost it nothing.
#[derive(Debug, Default)]
pub(super) struct Peers {
    /// An index that no endpoint has had yet holds a record for `Endpoint::NONE`.
    table: Vec<Peer>,
    turns: VecDeque<u32>,
}

impl Peers {
    /// The peer that has, or last had, this endpoint's index.
    #[inline(always)]
    pub(super) fn by_index(&mut self, endpoint: Endpoint) -> Option<&mut Peer> {
        self.table.get_mut(endpoint.index())
    }

    #[inline(always)]
    pub(super) fn live(&mut self, endpoint: Endpoint) -> Option<&mut Peer> {
        self.by_index(endpoint).filter(|peer| peer.live == endpoint)
    }

    /// The record of a peer that the caller knows to have one.
    #[inline]
    pub(super) fn at(&mut self, endpoint: Endpoint) -> &mut Peer {
        self.by_index(endpoint).expect("a peer is added before it is used")
    }

    pub(super) fn insert(&mut self, mut peer: Peer) {
        let index = peer.live.index();
        if index >= self.table.capacity() {
            // Doubling would double what an idle endpoint costs.
            self.table.reserve_exact(index + index / 128 + 1 - self.table.len());
        }
        if index >= self.table.len() {
            self.table.resize_with(index + 1, || Peer::new(Endpoint::NONE, 0, 0));
        }
        peer.is_queued = self.table[index].is_queued;
        self.table[index] = peer;
    }

    /// Queues a peer for a turn, unless it is queued already.
    pub(super) fn wake(&mut self, endpoint: Endpoint) {
        if !std::mem::replace(&mut self.at(endpoint).is_queued, true) {
            self.turns.push_back(endpoint.index() as u32);
        }
    }

    #[inline]
    pub(super) fn waiting(&self) -> usize {
        self.turns.len()
    }

    /// Takes the next peer off the queue, and returns its endpoint unless that has ended.
    pub(super) fn next_turn(&mut self) -> Option<Endpoint> {
        let peer = &mut self.table[self.turns.pop_front()? as usize];
        peer.is_queued = false;
        peer.ended.is_none().then_some(peer.live)
    }
}
