//! The receiver's side.

use mlx5_direct::RemoteRegion;
use zerocopy::IntoBytes;

use super::Engine;
use crate::hint::cold;
use crate::links::{Endpoint, LinkError, Worker};
use crate::messages::data::Payload;
use crate::messages::error::{MessageError, Result};
use crate::messages::link_layer::LinkLayer;
use crate::messages::packet::{Pull, Status, Violation, id};
use crate::messages::pattern::{Envelope, Pattern};
use crate::messages::peer::{Assembly, ENVELOPE_COST};
use crate::messages::request::{Request, State};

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

impl Default for Body {
    fn default() -> Self {
        Self::Eager(Vec::new())
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn recv(
        &mut self,
        link: &mut impl LinkLayer,
        pattern: Pattern,
        payload: Payload,
    ) -> Request {
        let only_waits = matches!(payload, Payload::Bytes(_))
            && self.unexpected.is_empty()
            && self.probes.is_empty()
            && self.stalled.is_empty()
            && pattern.source.is_none_or(|source| self.peers.live(source).is_some());
        if !only_waits {
            cold();
            return self.start_receive(link, Pattern { ..pattern }, payload);
        }
        let order = self.next_order();
        let request = self.requests.add_receive(&pattern, order, payload);
        self.posted.push(&mut self.requests, request.key, &pattern);
        request
    }

    #[cold]
    #[inline(never)]
    fn start_receive(
        &mut self,
        link: &mut impl LinkLayer,
        pattern: Pattern,
        payload: Payload,
    ) -> Request {
        let (checked, order) = (payload.check(), self.next_order());
        let request = self.requests.add_receive(&pattern, order, payload);
        if let Err(error) = checked.and_then(|()| self.post(link, request.key)) {
            self.requests.finish(request.key, Some(error));
        }
        request
    }

    fn post(&mut self, link: &mut impl LinkLayer, key: u32) -> Result<()> {
        let pattern = self.requests[key].pattern();
        self.probes.forget(|seen| pattern.accepts(seen));
        if let Some(message) = self.unexpected.find(&pattern) {
            return self.take_unexpected(link, message, key);
        }
        if let Some(source) = pattern.source {
            self.open(link, source)?;
        }
        self.posted.push(&mut self.requests, key, &pattern);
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
        self.remove_held(from, ENVELOPE_COST + len as u32);
        if !whole && self.peers.live(from).is_none() {
            return self.open(link, from).and(Err(LinkError::Closed.into()));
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

    /// Takes the oldest receive that accepts a message, and frees the message's credit.
    fn take_posted(&mut self, envelope: &Envelope, cost: u32) -> Option<u32> {
        let key = self.posted.take(&mut self.requests, envelope)?;
        if self.peers.at(envelope.peer).release(cost) {
            self.peers.wake(envelope.peer);
        }
        Some(key)
    }

    fn hold(&mut self, envelope: Envelope, cost: u32, body: Body) -> u32 {
        self.add_held(envelope.peer, cost);
        self.unexpected.push(envelope, body)
    }

    /// Receives a whole message if it is valid and its receive is posted. Returns whether it did.
    #[inline(always)]
    pub(super) fn on_expected(&mut self, from: Endpoint, tag: u64, bytes: &[u8]) -> bool {
        let envelope = Envelope { peer: from, tag, len: bytes.len() };
        let Some(peer) = self.peers.live(from) else { return false };
        // A message that is matched holds no memory, so its credit is checked only once some is due.
        let owed = peer.owed as usize + ENVELOPE_COST as usize + bytes.len();
        let is_due = owed >= peer.return_at as usize;
        if is_due && peer.charge(bytes.len()).is_err() || peer.assembly.is_some() {
            return false;
        }
        let Some(key) = self.posted.take(&mut self.requests, &envelope) else { return false };
        peer.owed = owed as u32;
        if peer.owed >= peer.return_at {
            cold();
            self.peers.wake(from);
        }
        self.requests.fill(key, from, tag, bytes);
        true
    }

    pub(super) fn on_eager(&mut self, envelope: Envelope, bytes: &[u8]) -> Result<(), Violation> {
        let cost = self.peers.at(envelope.peer).charge(envelope.len)?;
        if let Some(key) = self.take_posted(&envelope, cost) {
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
        let cost = self.peers.at(envelope.peer).charge(0)?;
        if let Some(key) = self.take_posted(&envelope, cost) {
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
        if self.requests.slots.get(key).is_none() {
            return;
        }
        let slot = &mut self.requests[key];
        let (from, State::Reading { send, read }) = (slot.peer, &mut slot.state) else { return };
        let send = *send;
        let Some(result) = read.on_done(worker, (from, key), result) else { return };
        slot.payload = read.finish(worker);
        match (result, self.peers.live(from)) {
            (Ok(()), Some(peer)) => {
                (slot.state, slot.done) = (State::ToPull { send }, slot.wanted);
                peer.pulls.push(&mut self.requests.slots, key);
                self.peers.wake(from);
            }
            (Ok(()), None) => self.requests.finish_receive(key),
            (Err(error), _) => self.requests.finish(key, Some(MessageError::of(worker, error))),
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
        let credit_is_due = self.update_allowance(to);
        let peer = self.peers.at(to);
        let status =
            Status { credit: peer.owed, answered: peer.owes_answer, rewind: peer.owes_rewind };
        if !(status.answered || status.rewind || credit_is_due) {
            return Ok(false);
        }
        link.send(to, id::STATUS, status.header(), &[])?;
        (peer.owed, peer.owes_answer, peer.owes_rewind) = (0, false, false);
        Ok(true)
    }
}
