//! The protocols, as a state machine over a [`LinkLayer`].
//!
//! An arriving packet only changes state, and records what is owed to its sender. Only the
//! application's calls and [`Engine::progress`] send. So a full link never blocks arrivals, and nothing
//! that a peer sends makes a queue grow.

mod offers;
mod receive;
mod send;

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
use crate::links::{Endpoint, LinkError};

/// The rounds of packets in one peer's turn.
const TURN: usize = 16;

/// The number of requests from which prefetching pays, and how many packets to prefetch for.
const PREFETCH_FROM: usize = 1024;
pub(super) const PREFETCH_BATCH: usize = 32;

/// The unexpected messages of all ended peers together may fill this many peers' limits.
const ORPHAN_LIMITS: u64 = 64;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    /// At least [`MAX_SHORT`](crate::links::MAX_SHORT).
    pub(super) eager: usize,
    pub(super) unexpected: u32,
    /// The credit that a sender starts with. All peers must agree on it.
    pub(super) first_credit: u32,
}

#[derive(Debug, Default)]
pub(super) struct Engine {
    limits: Limits,
    pub(super) requests: Requests,
    peers: Peers,
    posted: Posted,
    unexpected: Unexpected<Body>,
    /// The order of the next receive or probe.
    order: u64,
    /// Peers that are in a pass of offers, and have not been asked for another.
    stalled: HashSet<Endpoint>,
    probes: Probes,
    /// The cost of all unexpected messages, and of those whose peers have ended.
    pub(super) held: u64,
    orphaned: u64,
    /// Sends that have not finished.
    pub(super) sending: usize,
    /// Why a send ended with its endpoint, until a flush has reported that.
    pub(super) send_error: Option<MessageError>,
    /// Peers that broke the protocol, and whose endpoints have yet to be aborted.
    to_abort: Vec<Endpoint>,
}

impl Engine {
    /// Requests are numbered on from `serial`.
    pub(super) fn new(limits: Limits, serial: u32) -> Self {
        Self { limits, requests: Requests::new(serial), ..Self::default() }
    }

    /// Adds a record for an endpoint that the link knows, or returns why the endpoint has ended.
    #[cold]
    fn add_peer(&mut self, endpoint: Endpoint) -> Result<()> {
        match self.peers.by_index(endpoint) {
            Some(peer) if peer.endpoint == endpoint => return peer.state(),
            Some(&mut Peer { endpoint: last, .. }) => self.fail(last, LinkError::Closed.into()),
            None => {}
        }
        self.peers.insert(Peer::new(endpoint, self.limits.first_credit, self.limits.unexpected));
        Ok(())
    }

    /// As [`Self::add_peer`], for an endpoint that the caller named, which may be long gone.
    #[inline]
    fn open(&mut self, link: &impl LinkLayer, endpoint: Endpoint) -> Result<()> {
        match self.peers.by_index(endpoint) {
            Some(peer) if peer.endpoint == endpoint => peer.state(),
            _ if link.knows(endpoint) => self.add_peer(endpoint),
            _ => Err(LinkError::Closed.into()),
        }
    }

    /// Handles the last event of an endpoint.
    pub(super) fn on_closed(&mut self, endpoint: Endpoint, cause: LinkError) {
        if self.add_peer(endpoint).is_ok() {
            self.fail(endpoint, cause.into());
        }
    }

    /// Sends to an endpoint that has become writable.
    pub(super) fn on_writable(&mut self, link: &mut impl LinkLayer, to: Endpoint) {
        if self.peers.live(to).is_some() {
            self.turn(link, to);
        }
    }

    /// Whether there are more requests than the nearer caches hold.
    #[inline]
    pub(super) fn should_prefetch(&self) -> bool {
        self.requests.slots.len() >= PREFETCH_FROM
    }

    /// Loads the receives that the next packets will match, and changes nothing. These cache misses
    /// overlap, whereas each packet would otherwise wait for its own.
    #[inline(never)]
    pub(super) fn prefetch_matches(&self, packets: impl Iterator<Item = (Endpoint, u8, u64)>) {
        let mut keys = [None; PREFETCH_BATCH];
        for (key, (peer, _, tag)) in keys.iter_mut().zip(packets.filter(|it| it.1 == id::WHOLE)) {
            *key = self.posted.find_exact(&self.requests, peer, tag);
        }
        keys.into_iter().flatten().for_each(|key| self.requests.prefetch(key));
    }

    /// Handles one packet.
    #[inline]
    pub(super) fn on_packet(&mut self, from: Endpoint, id: u8, header: u64, payload: &[u8]) {
        if self.peers.live(from).is_none() && self.add_peer(from).is_err() {
            return;
        }
        if let Err(violation) = self.dispatch(from, id, header, payload) {
            self.fail(from, MessageError::Protocol(violation));
            self.to_abort.push(from);
        }
    }

    #[inline]
    fn dispatch(
        &mut self,
        peer: Endpoint,
        id: u8,
        tag: u64,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let (len, bytes) = match id {
            id::WHOLE => (payload.len(), payload),
            id::FIRST => parse_first(payload)?,
            _ => return self.dispatch_other(peer, id, tag, payload),
        };
        self.on_eager(Envelope { peer, tag, len }, bytes)
    }

    fn dispatch_other(
        &mut self,
        peer: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<(), Violation> {
        match id {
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
            ..=id::OFFERS => Err(MALFORMED),
            _ => Err("a packet of a later version: run the same release at both ends"),
        }
    }

    /// The key of a request that a peer named, if the request involves that peer.
    fn named_by(&self, from: Endpoint, id: u64) -> Option<u32> {
        let request = Request::from_wire(id);
        (self.requests.get(request)?.peer() == Some(from)).then_some(request.key)
    }

    /// Gives a turn to each peer that has something to send, and counts the packets.
    #[inline]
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
                self.sending -= 1;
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
        peer.ended = Some(Box::new(error.clone()));
        let held = u64::from(peer.held);
        if self.orphaned + held <= ORPHAN_LIMITS * u64::from(self.limits.unexpected) {
            self.orphaned += held;
        } else {
            self.unexpected.discard(endpoint);
            self.held -= held;
        }
        self.stalled.remove(&endpoint);
        self.probes.forget(|seen| seen.peer == endpoint);

        // The peer's own lists end with its record, so nothing needs to be unlinked from them.
        let is_affected = |slot: &Slot| {
            slot.peer() == Some(endpoint)
                && !matches!(slot.state, State::Reading { .. } | State::Finished(_))
        };
        let slots = self.requests.slots.iter();
        let keys: Vec<_> =
            slots.filter(|(_, it)| is_affected(&it.value)).map(|it| it.0 as u32).collect();
        for key in keys {
            match self.requests[key].state {
                State::Posted { .. } => self.posted.remove(&mut self.requests, key),
                State::Queued { .. }
                | State::Fragmenting
                | State::Announced
                | State::Pushing { .. } => {
                    self.sending -= 1;
                    self.send_error = Some(error.clone());
                }
                _ => {}
            }
            self.requests.finish(key, Some(error.clone()));
        }
    }
}
