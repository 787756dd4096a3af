//! The receiver's side.

use mlx5_direct::RemoteRegion;
use zerocopy::IntoBytes;

use super::Engine;
use crate::links::{Endpoint, LinkError, Worker};
use crate::messages::data::Payload;
use crate::messages::error::Result;
use crate::messages::link_layer::LinkLayer;
use crate::messages::list::Node;
use crate::messages::packet::{Pull, Status, Violation, id};
use crate::messages::pattern::{Envelope, Pattern};
use crate::messages::peer::{Assembly, ENVELOPE_COST, Peer};
use crate::messages::request::{Request, State, Subject};

/// A message of up to this many bytes is stored in the space that an announcement needs anyway.
const TINY: usize = 32;

/// What is kept of an unexpected message.
#[derive(Debug)]
pub(super) enum Body {
    /// The whole message, at the start of the array. This needs no allocation.
    Tiny([u8; TINY]),
    /// The bytes that have arrived so far.
    Eager(Vec<u8>),
    Announced {
        send: u64,
        region: Option<RemoteRegion>,
    },
}

/// Credit is returned a quarter of the limit at a time. The rest is enough for any eager message.
#[inline]
fn credit_is_due(peer: &Peer, limit: u32) -> bool {
    peer.owed >= limit / 4
}

impl Engine {
    #[inline]
    pub(crate) fn recv(
        &mut self,
        link: &mut impl LinkLayer,
        pattern: Pattern,
        payload: Payload,
    ) -> Request {
        let checked = payload.check();
        let state = State::Posted { order: self.next_order() };
        let request = self.requests.insert(state, payload, Subject::Wanted(pattern));
        if let Err(error) = checked.and_then(|()| self.post(link, pattern, request.key)) {
            self.requests.finish(request.key, Some(error));
        }
        request
    }

    #[inline]
    fn post(&mut self, link: &mut impl LinkLayer, pattern: Pattern, request: u32) -> Result<()> {
        self.probes.forget(|seen| pattern.accepts(seen));
        if let Some(message) = self.unexpected.find(&pattern) {
            return self.take_unexpected(link, message, request);
        }
        if let Some(source) = pattern.source {
            self.open(link, source)?;
        }
        self.posted.push(&mut self.requests, request);
        self.rewind(pattern.source);
        Ok(())
    }

    fn take_unexpected(&mut self, link: &mut impl LinkLayer, message: u32, key: u32) -> Result<()> {
        let (envelope, body) = self.unexpected.remove(message);
        let from = envelope.peer;
        let (len, whole) = match &body {
            Body::Tiny(_) => (envelope.len, true),
            Body::Eager(bytes) => (envelope.len, bytes.len() == envelope.len),
            Body::Announced { .. } => (0, false),
        };
        let cost = ENVELOPE_COST + len as u32;
        self.held -= u64::from(cost);
        if let Some(peer) = self.peers.live(from) {
            peer.held -= cost;
            self.release(from, cost);
        } else {
            self.orphaned -= u64::from(cost);
            if !whole {
                return self.open(link, from).and(Err(LinkError::Closed.into()));
            }
        }
        match body {
            Body::Tiny(bytes) => self.assemble(key, envelope, &bytes[..envelope.len]),
            Body::Eager(bytes) => self.assemble(key, envelope, &bytes),
            Body::Announced { send, region } => {
                self.fetch(key, envelope, send, region);
                self.turn(link, from);
            }
        }
        Ok(())
    }

    /// Checks that a new message is in order and within its peer's credit, and returns its cost.
    #[inline]
    fn charge(&mut self, from: Endpoint, bytes: usize) -> Result<u32, Violation> {
        let peer = self.peers.at(from);
        if peer.assembly.is_some() {
            return Err("a message in the middle of another");
        }
        let cost = bytes.saturating_add(ENVELOPE_COST as usize);
        if cost > (self.limits.unexpected - peer.held - peer.owed) as usize {
            return Err("more than its credit");
        }
        Ok(cost as u32)
    }

    #[inline]
    fn release(&mut self, from: Endpoint, cost: u32) {
        let peer = self.peers.at(from);
        peer.owed += cost;
        if credit_is_due(peer, self.limits.unexpected) {
            self.peers.wake(from);
        }
    }

    fn hold(&mut self, envelope: Envelope, cost: u32, body: Body) -> u32 {
        self.held += u64::from(cost);
        self.peers.at(envelope.peer).held += cost;
        // A peer's first message makes the rest of its limit due as credit.
        self.release(envelope.peer, 0);
        self.unexpected.push(envelope, body)
    }

    #[inline]
    pub(super) fn on_eager(&mut self, envelope: Envelope, bytes: &[u8]) -> Result<(), Violation> {
        let cost = self.charge(envelope.peer, envelope.len)?;
        if let Some(key) = self.posted.find(&self.requests, &envelope) {
            self.release(envelope.peer, cost);
            self.posted.remove(&mut self.requests, key);
            self.assemble(key, envelope, bytes);
        } else if bytes.len() == envelope.len && bytes.len() <= TINY {
            let mut copy = [0; TINY];
            copy[..bytes.len()].copy_from_slice(bytes);
            self.hold(envelope, cost, Body::Tiny(copy));
        } else {
            let mut copy = Vec::with_capacity(envelope.len);
            copy.extend_from_slice(bytes);
            let message = self.hold(envelope, cost, Body::Eager(copy));
            if bytes.len() < envelope.len {
                self.peers.at(envelope.peer).assembly = Some(Assembly::Unexpected(message));
            }
        }
        Ok(())
    }

    /// Matches a receive with an eager message, and copies the message's first bytes.
    #[inline]
    fn assemble(&mut self, key: u32, envelope: Envelope, bytes: &[u8]) {
        let slot = &mut self.requests[key];
        slot.accept(envelope);
        slot.append(bytes);
        if bytes.len() == envelope.len {
            self.requests.finish_receive(key);
        } else {
            slot.state = State::Assembling;
            self.peers.at(envelope.peer).assembly = Some(Assembly::Receive(key));
        }
    }

    pub(super) fn on_more(&mut self, from: Endpoint, bytes: &[u8]) -> Result<(), Violation> {
        let peer = self.peers.at(from);
        let assembly = peer.assembly.ok_or("a fragment of no message")?;
        let missing = match assembly {
            Assembly::Receive(key) => self.requests[key].envelope().len - self.requests[key].done,
            Assembly::Unexpected(key) => self.unexpected.envelope(key).len - self.copy(key).len(),
        };
        let missing =
            missing.checked_sub(bytes.len()).ok_or("a fragment past its message's end")?;
        match assembly {
            Assembly::Receive(key) => self.requests[key].append(bytes),
            Assembly::Unexpected(key) => self.copy(key).extend_from_slice(bytes),
        }
        if missing == 0
            && let Some(Assembly::Receive(key)) = self.peers.at(from).assembly.take()
        {
            self.requests.finish_receive(key);
        }
        Ok(())
    }

    fn copy(&mut self, message: u32) -> &mut Vec<u8> {
        match self.unexpected.body(message) {
            Body::Eager(bytes) => bytes,
            Body::Tiny(_) | Body::Announced { .. } => {
                unreachable!("the message is being assembled")
            }
        }
    }

    pub(super) fn on_announce(
        &mut self,
        envelope: Envelope,
        send: u64,
        region: Option<RemoteRegion>,
    ) -> Result<(), Violation> {
        let cost = self.charge(envelope.peer, 0)?;
        if let Some(key) = self.posted.find(&self.requests, &envelope) {
            self.release(envelope.peer, cost);
            self.posted.remove(&mut self.requests, key);
            self.fetch(key, envelope, send, region);
        } else {
            self.hold(envelope, cost, Body::Announced { send, region });
        }
        Ok(())
    }

    /// Matches a receive with a message that its sender still holds, and queues the pull.
    pub(super) fn fetch(
        &mut self,
        key: u32,
        envelope: Envelope,
        send: u64,
        region: Option<RemoteRegion>,
    ) {
        let slot = &mut self.requests[key];
        slot.accept(envelope);
        slot.state = match region {
            Some(region) => State::ToRead { send, addr: region.addr(), rkey: region.rkey() },
            None => State::ToPull { send },
        };
        self.peers.at(envelope.peer).pulls.push(&mut self.requests.slots, key);
        self.peers.wake(envelope.peer);
    }

    /// Reads or pulls the next matched message.
    pub(super) fn send_pull(
        &mut self,
        link: &mut impl LinkLayer,
        from: Endpoint,
    ) -> Result<bool, LinkError> {
        let peer = self.peers.at(from);
        let Some(key) = peer.pulls.first() else { return Ok(false) };
        let receive = self.requests.request(key).to_wire();
        let slot = &mut self.requests[key];
        let len = slot.wanted - slot.done;
        let (send, region) = match slot.state {
            State::ToPull { send } => (send, None),
            State::ToRead { send, addr, rkey } => {
                (send, Some(RemoteRegion::new(addr, len as u64, rkey)))
            }
            _ => unreachable!("the receive is among the pulls"),
        };
        if let Some(region) = region.filter(|_| len > 0)
            && let Some(read) = link.try_read(from, region, &mut slot.payload, key)
        {
            slot.state = State::Reading { send, read };
        } else {
            let pull = Pull { receive: receive.into(), len: (len as u64).into() };
            link.send(from, id::PULL, send, pull.as_bytes())?;
            slot.state = State::Pulling;
        }
        peer.pulls.unlink(&mut self.requests.slots, key);
        if len == 0 {
            self.requests.finish_receive(key);
        }
        Ok(true)
    }

    /// Handles the end of a READ, if `key` names one. An empty pull then releases the sender.
    pub(crate) fn on_read(&mut self, worker: &mut Worker, key: u32, result: Result<(), LinkError>) {
        let Some(Node { value: slot, .. }) = self.requests.slots.get_mut(key as usize) else {
            return;
        };
        let State::Reading { send, ref read } = slot.state else { return };
        slot.payload = read.finish(worker);
        let from = slot.envelope().peer;
        match (result, self.peers.live(from)) {
            (Ok(()), Some(peer)) => {
                (slot.state, slot.done) = (State::ToPull { send }, slot.wanted);
                peer.pulls.push(&mut self.requests.slots, key);
                self.peers.wake(from);
            }
            (Ok(()), None) => self.requests.finish_receive(key),
            (Err(error), _) => self.requests.finish(key, Some(error.into())),
        }
    }

    pub(super) fn on_data(
        &mut self,
        from: Endpoint,
        id: u64,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let is_pulling = |&key: &u32| matches!(self.requests[key].state, State::Pulling);
        let key = self.named_by(from, id).filter(is_pulling).ok_or("data that was not pulled")?;
        let slot = &mut self.requests[key];
        if bytes.len() > slot.wanted - slot.done {
            return Err("more data than was pulled");
        }
        slot.append(bytes);
        if slot.done == slot.wanted {
            self.requests.finish_receive(key);
        }
        Ok(())
    }

    /// Returns credit, and answers offers. No pull may be waiting, since pulls are part of the
    /// answer.
    pub(super) fn send_status(
        &mut self,
        link: &mut impl LinkLayer,
        to: Endpoint,
    ) -> Result<bool, LinkError> {
        let peer = self.peers.at(to);
        let status =
            Status { credit: peer.owed, answered: peer.owes_answer, rewind: peer.owes_rewind };
        if !(status.answered || status.rewind || credit_is_due(peer, self.limits.unexpected)) {
            return Ok(false);
        }
        link.send(to, id::STATUS, status.header(), &[])?;
        (peer.owed, peer.owes_answer, peer.owes_rewind) = (0, false, false);
        Ok(true)
    }
}
