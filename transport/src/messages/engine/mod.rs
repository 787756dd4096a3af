//! The protocols, as a state machine over a [`LinkLayer`].
//!
//! An arriving packet only changes state, and records what is owed to its sender. Only the
//! application's calls and [`Engine::progress`] send. So a full link never blocks arrivals, and nothing
//! that a peer sends makes a queue grow.

mod credit;
mod offers;
mod receive;
mod send;

use std::sync::Arc;

use foldhash::HashSet;
use zerocopy::FromBytes;

use self::offers::Probes;
use self::receive::Body;
use super::error::{MessageError, Result};
use super::link_layer::LinkLayer;
use super::matcher::{Posted, Unexpected};
use super::packet::{
    Announcement, MALFORMED, Offer, Pull, Status, Violation, id, length, parse_first,
};
use super::pattern::Envelope;
use super::peer::{Peer, Peers};
use super::request::{Request, Requests, Slot, State};
use crate::error::Error;
use crate::links::budget::Budget;
use crate::links::{Endpoint, LinkError};

/// The rounds of packets in one peer's turn.
const TURN: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// At least [`MAX_SHORT`](crate::links::MAX_SHORT).
    pub(super) eager: usize,
    pub(super) unexpected: u32,
    /// Whether a peer's allowance may grow past `unexpected`.
    pub(super) may_grow: bool,
    /// The credit that a sender starts with. All peers must agree on it.
    pub(super) first_credit: u32,
}

#[derive(Debug)]
pub(super) struct Engine {
    limits: Limits,
    budget: Arc<Budget>,
    pub(super) requests: Requests,
    peers: Peers,
    posted: Posted,
    unexpected: Unexpected<Body>,
    /// The order of the next receive or probe.
    order: u64,
    /// Peers that are in a pass of offers, and have not been asked for another.
    stalled: HashSet<Endpoint>,
    probes: Probes,
    /// The cost of all unexpected messages.
    pub(super) held: u64,
    /// The allowances of the live peers, and the cost of the messages of those that have ended.
    promised: u64,
    /// Sends that have not finished.
    pub(super) sending: usize,
    /// Why a send ended with its endpoint, until a flush has reported that.
    pub(super) send_error: Option<MessageError>,
    /// Peers that broke the protocol, and whose endpoints have yet to be aborted.
    to_abort: Vec<Endpoint>,
}

impl Engine {
    /// Requests are numbered on from `serial`.
    pub(super) fn new(limits: Limits, budget: Arc<Budget>, serial: u32) -> Self {
        Self {
            limits,
            budget,
            requests: Requests::new(serial),
            peers: Peers::default(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            order: 0,
            stalled: HashSet::default(),
            probes: Probes::default(),
            held: 0,
            promised: 0,
            sending: 0,
            send_error: None,
            to_abort: Vec::new(),
        }
    }

    /// Adds a record for an endpoint that the link knows, or returns why the endpoint has ended.
    #[cold]
    pub(super) fn add_peer(&mut self, endpoint: Endpoint) -> Result<()> {
        if let Some(last) = self.peers.by_index(endpoint) {
            if let Some(state) = last.state_of(endpoint) {
                return state;
            } else if last.live != Endpoint::NONE {
                let last = last.live;
                self.fail(last, LinkError::Closed.into());
            }
        }
        self.peers.insert(Peer::new(endpoint, self.limits.first_credit, self.limits.unexpected));
        self.promised += u64::from(self.limits.first_credit);
        Ok(())
    }

    /// As [`Self::add_peer`], for an endpoint that the caller named, which may be long gone.
    #[inline]
    fn open(&mut self, link: &impl LinkLayer, endpoint: Endpoint) -> Result<()> {
        match self.peers.by_index(endpoint).and_then(|peer| peer.state_of(endpoint)) {
            Some(state) => state,
            _ if link.knows(endpoint) => self.add_peer(endpoint),
            _ => Err(LinkError::Closed.into()),
        }
    }

    /// Handles the last event of an endpoint.
    pub(super) fn on_closed(&mut self, endpoint: Endpoint, error: MessageError) {
        if self.add_peer(endpoint).is_ok() {
            self.fail(endpoint, error);
        }
    }

    /// Fails the receives that still wait, once the device has failed and every endpoint has ended.
    #[cold]
    pub(super) fn fail_posted(&mut self, failure: &Error) -> usize {
        if self.posted.is_empty() {
            return 0;
        }
        self.fail_requests(&failure.clone().into(), |slot| {
            matches!(slot.state, State::Posted { .. })
        })
    }

    /// Sends to an endpoint that has become writable.
    pub(super) fn on_writable(&mut self, link: &mut impl LinkLayer, to: Endpoint) {
        if self.peers.live(to).is_some() {
            self.turn(link, to);
        }
    }

    /// Handles one packet.
    #[inline(always)]
    pub(super) fn on_packet(&mut self, from: Endpoint, id: u8, header: u64, payload: &[u8]) {
        if id != id::WHOLE || !self.on_expected(from, header, payload) {
            self.on_any_packet(from, id, header, payload);
        }
    }

    #[inline(never)]
    fn on_any_packet(&mut self, from: Endpoint, id: u8, header: u64, payload: &[u8]) {
        if self.peers.live(from).is_none() && self.add_peer(from).is_err() {
            return;
        }
        if let Err(violation) = self.dispatch(from, id, header, payload) {
            self.fail(from, MessageError::Protocol(violation));
            self.to_abort.push(from);
        }
    }

    fn dispatch(
        &mut self,
        peer: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<(), Violation> {
        match id {
            id::WHOLE => self.on_eager(Envelope { peer, tag: header, len: payload.len() }, payload),
            id::FIRST => {
                let (len, bytes) = parse_first(payload)?;
                self.on_eager(Envelope { peer, tag: header, len }, bytes)
            }
            id::MORE if header == 0 => self.on_more(peer, payload),
            id::ANNOUNCE => {
                let body = Announcement::read_from_bytes(payload).map_err(|_| MALFORMED)?;
                let envelope = Envelope { peer, tag: header, len: length(body.len) };
                self.on_announce(envelope, body.send.get(), body.region()?)
            }
            id::PULL => {
                let Pull { receive, len } =
                    Pull::read_from_bytes(payload).map_err(|_| MALFORMED)?;
                self.on_pull(peer, header, receive.get(), length(len))
            }
            id::DATA => self.on_data(peer, header, payload),
            id::STATUS if payload.is_empty() => self.on_status(peer, Status::parse(header)?),
            id::OFFERS if header <= 1 => {
                let offers = <[Offer]>::ref_from_bytes(payload).map_err(|_| MALFORMED)?;
                self.on_offers(peer, header == 1, offers)
            }
            _ if id <= id::OFFERS => Err(MALFORMED),
            _ => Err("a packet of a later version: run the same release at both ends"),
        }
    }

    /// The key of a request that a peer named, if the request involves that peer.
    fn named_by(&self, from: Endpoint, id: u64) -> Option<u32> {
        let request = Request::from_wire(id);
        (self.requests.get(request)?.peer == from).then_some(request.key)
    }

    /// Whether [`progress`](Self::progress) has anything to do.
    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.to_abort.len() | self.peers.waiting() != 0
    }

    /// Gives a turn to each peer that has something to send, and counts the packets.
    pub(super) fn progress(&mut self, link: &mut impl LinkLayer) -> usize {
        while let Some(peer) = self.to_abort.pop() {
            link.abort(peer);
        }
        let mut sent = 0;
        for _ in 0..self.peers.waiting() {
            sent += self.peers.next_turn().map_or(0, |to| self.turn(link, to));
        }
        sent
    }

    /// Sends what is due to a live peer, and queues it for another turn if there may be more.
    #[inline(never)]
    fn turn(&mut self, link: &mut impl LinkLayer, to: Endpoint) -> usize {
        let mut sent = 0;
        let mut rounds = || {
            for _ in 0..TURN {
                let before = sent;
                // Replies go first, since the peer waits for them.
                while self.send_pull(link, to)? || self.send_status(link, to)? {
                    sent += 1;
                }
                sent += usize::from(self.send_backlog(link, to)?);
                sent += usize::from(self.send_data(link, to)?);
                if sent == before {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        match rounds() {
            Ok(true) => self.peers.wake(to),
            Err(LinkError::Busy) => link.notify_writable(to),
            // Messages may still arrive from an endpoint that has ended. Its last event fails it.
            Ok(false) | Err(_) => {}
        }
        sent
    }

    /// Stops a request that the peer knows nothing of.
    pub(super) fn cancel(&mut self, request: Request) -> bool {
        let Some(slot) = self.requests.get(request) else { return false };
        match slot.state {
            State::Posted { .. } => self.posted.remove(&mut self.requests, request.key),
            State::Queued { offered: false } => {
                let to = slot.envelope().peer;
                self.peers.at(to).dequeue(&mut self.requests, request.key);
                self.end_send(request.key);
            }
            _ => return false,
        }
        self.requests.finish(request.key, Some(MessageError::Cancelled));
        true
    }

    /// Fails each request that involves a peer. Messages that have arrived can still be received.
    #[cold]
    fn fail(&mut self, endpoint: Endpoint, error: MessageError) {
        let Some(peer) = self.peers.live(endpoint) else { return };
        (peer.live, peer.ended) = (Endpoint::NONE, Some(Box::new((endpoint, error.clone()))));
        self.promised -= u64::from(peer.allowance - peer.held);
        self.stalled.remove(&endpoint);
        self.probes.forget(|seen| seen.peer == endpoint);
        // The peer's own lists end with its record, so nothing needs to be unlinked from them.
        self.fail_requests(&error, |slot| {
            slot.peer == endpoint && !matches!(slot.state, State::Reading { .. } | State::Finished)
        });
    }

    fn fail_requests(
        &mut self,
        error: &MessageError,
        is_affected: impl Fn(&Slot) -> bool,
    ) -> usize {
        let affected = self.requests.iter().filter(|(_, slot)| is_affected(slot));
        let keys: Vec<_> = affected.map(|(key, _)| key).collect();
        for &key in &keys {
            match self.requests[key].state {
                State::Posted { .. } => self.posted.remove(&mut self.requests, key),
                State::Queued { .. }
                | State::Fragmenting
                | State::Announced
                | State::Pushing { .. } => {
                    self.end_send(key);
                    self.send_error = Some(error.clone());
                }
                _ => {}
            }
            self.requests.finish(key, Some(error.clone()));
        }
        keys.len()
    }
}
