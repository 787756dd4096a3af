//! The sender's side.

use zerocopy::IntoBytes;

use super::Engine;
use crate::links::{Endpoint, LinkError};
use crate::messages::data::{Cursor, Payload};
use crate::messages::error::{MessageError, Result};
use crate::messages::link_layer::LinkLayer;
use crate::messages::packet::{Announcement, Status, Violation, id};
use crate::messages::pattern::Envelope;
use crate::messages::peer::ENVELOPE_COST;
use crate::messages::request::{Completed, Request, Sent, Slot, State};

/// What a waiting copy of `len` bytes takes, with its request.
fn copy_cost(len: usize) -> usize {
    len.saturating_add(size_of::<Slot>())
}

/// Sends the fragment of an eager message that starts at `done`, and returns where it ends.
fn fragment(
    link: &mut impl LinkLayer,
    Envelope { peer, tag, len }: Envelope,
    done: usize,
    read: impl FnOnce(usize, &mut [u8]),
) -> Result<usize, LinkError> {
    let max = link.max_payload(peer);
    if done == 0 && len > max {
        let total = (len as u32).to_le_bytes();
        link.pack(peer, id::FIRST, tag, max, |out| {
            let (head, bytes) = out.split_at_mut(total.len());
            head.copy_from_slice(&total);
            read(0, bytes);
        })?;
        return Ok(max - total.len());
    }
    let (id, header) = if done == 0 { (id::WHOLE, tag) } else { (id::MORE, 0) };
    let len = max.min(len - done);
    link.pack(peer, id, header, len, |out| read(done, out))?;
    Ok(done + len)
}

impl Engine {
    /// The credit that a message takes.
    #[inline]
    pub(super) fn cost(&self, len: usize) -> u32 {
        ENVELOPE_COST + if len <= self.limits.eager { len as u32 } else { 0 }
    }

    /// Sends an eager message of one packet, if there is credit and no backlog.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        link: &mut impl LinkLayer,
        to: Endpoint,
        tag: u64,
        bytes: &[u8],
    ) -> bool {
        let Some(peer) = self.peers.by_index(to) else { return false };
        if peer.live != to || bytes.len() > self.limits.eager || !peer.backlog.is_empty() {
            return false;
        }
        let Some(credit) = peer.credit.checked_sub(ENVELOPE_COST + bytes.len() as u32) else {
            return false;
        };
        let sent = link.send(to, id::WHOLE, tag, bytes).is_ok();
        if sent {
            peer.credit = credit;
        }
        sent
    }

    /// Sends what can go at once from borrowed pieces, and copies them if any bytes are left.
    #[inline(never)]
    pub(crate) fn send_borrowed(
        &mut self,
        link: &mut impl LinkLayer,
        to: Endpoint,
        tag: u64,
        pieces: &[&[u8]],
    ) -> Result<Option<Request>> {
        let len = pieces.iter().fold(0usize, |len, piece| len.saturating_add(piece.len()));
        let envelope = Envelope { peer: to, tag, len };
        let mut cursor = Cursor::default();
        let read = |offset, out: &mut [u8]| cursor.gather(pieces, offset, out);
        // A message that has begun must be finished, so only a single packet can be tried first.
        let may_copy = self.budget.may_copy(copy_cost(len));
        let started = match may_copy || len <= link.max_payload(to) {
            true => self.start(link, envelope, read)?,
            false => self.open(link, to).map(|()| Some(0))?,
        };
        let Some(done) = started else { return Ok(None) };
        if !may_copy {
            return Err(LinkError::Busy.into());
        }
        let mut copy = Vec::new();
        if done == 0 && copy.try_reserve_exact(len).is_err() {
            let advice = "move it in with `send_owned`";
            return Err(MessageError::Invalid(format!("cannot copy {len} bytes: {advice}")));
        }
        pieces.iter().for_each(|piece| copy.extend_from_slice(piece));
        self.budget.copied.add(copy_cost(len));
        Ok(Some(self.queue(link, envelope, (Payload::Bytes(copy), true), done)))
    }

    pub(crate) fn send_owned(
        &mut self,
        link: &mut impl LinkLayer,
        to: Endpoint,
        tag: u64,
        mut payload: Payload,
    ) -> Sent {
        let envelope = Envelope { peer: to, tag, len: payload.len() };
        let started = (payload.check())
            .and_then(|()| self.start(link, envelope, |offset, out| payload.read(offset, out)));
        let result = match started {
            Ok(Some(done)) => {
                return Sent::Pending(self.queue(link, envelope, (payload, false), done));
            }
            Ok(None) => Ok(envelope),
            Err(error) => Err(Box::new(error)),
        };
        Sent::Done(Completed { request: None, result, payload })
    }

    /// Sends what can go without a request. Returns how many bytes went, or `None` if all did.
    fn start(
        &mut self,
        link: &mut impl LinkLayer,
        envelope: Envelope,
        mut read: impl FnMut(usize, &mut [u8]),
    ) -> Result<Option<usize>> {
        self.open(link, envelope.peer)?;
        let cost = self.cost(envelope.len);
        let peer = self.peers.at(envelope.peer);
        if envelope.len > self.limits.eager || !peer.backlog.is_empty() || peer.credit < cost {
            return Ok(Some(0));
        }
        let mut done = 0;
        loop {
            let end = match fragment(link, envelope, done, &mut read) {
                Ok(end) => end,
                Err(LinkError::Busy) => return Ok(Some(done)),
                Err(error) => return Err(error.into()),
            };
            if done == 0 {
                peer.credit -= cost;
            }
            if end == envelope.len {
                return Ok(None);
            }
            done = end;
        }
    }

    fn queue(
        &mut self,
        link: &mut impl LinkLayer,
        envelope: Envelope,
        (payload, is_copy): (Payload, bool),
        done: usize,
    ) -> Request {
        let request = self.requests.add_send(envelope, done, payload, is_copy);
        self.sending += 1;
        let peer = self.peers.at(envelope.peer);
        let is_first = peer.backlog.is_empty();
        peer.enqueue(&mut self.requests, request.key);
        if is_first {
            self.turn(link, envelope.peer);
        } else {
            self.peers.wake(envelope.peer);
        }
        request
    }

    /// Stops counting a send that is about to finish.
    pub(super) fn end_send(&mut self, key: u32) {
        self.sending -= 1;
        if self.requests[key].is_copy {
            self.budget.copied.sub(copy_cost(self.requests[key].envelope().len));
        }
    }

    fn finish_send(&mut self, key: u32) {
        self.end_send(key);
        self.requests.finish(key, None);
    }

    /// Sends the next packet of the oldest send, or offers if that has no credit.
    pub(super) fn send_backlog(
        &mut self,
        link: &mut impl LinkLayer,
        to: Endpoint,
    ) -> Result<bool, LinkError> {
        let peer = self.peers.at(to);
        let Some(key) = peer.backlog.first().filter(|_| !peer.offering) else { return Ok(false) };
        let (request, envelope) = (self.requests.request(key), self.requests[key].envelope());
        let cost = if self.requests[key].done == 0 { self.cost(envelope.len) } else { 0 };
        let (peer, slot) = (self.peers.at(to), &mut self.requests[key]);
        if peer.credit < cost {
            return self.send_offers(link, to);
        }
        if envelope.len > self.limits.eager {
            let body =
                Announcement::new(envelope.len, request.to_wire(), link.expose(to, &slot.payload));
            link.send(to, id::ANNOUNCE, envelope.tag, body.as_bytes())?;
            slot.state = State::Announced;
            peer.dequeue(&mut self.requests, key);
        } else {
            slot.done = fragment(link, envelope, slot.done, |at, out| slot.payload.read(at, out))?;
            slot.state = State::Fragmenting;
            if slot.done == envelope.len {
                peer.dequeue(&mut self.requests, key);
                self.finish_send(key);
            }
        }
        self.peers.at(to).credit -= cost;
        Ok(true)
    }

    pub(super) fn on_pull(
        &mut self,
        from: Endpoint,
        send: u64,
        receive: u64,
        len: usize,
    ) -> Result<(), Violation> {
        let unknown = "a pull for a message that it was not offered";
        let key = self.named_by(from, send).ok_or(unknown)?;
        let peer = self.peers.at(from);
        match self.requests[key].state {
            State::Announced | State::Queued { .. } if len > self.requests[key].envelope().len => {
                return Err("a pull for more than the message");
            }
            State::Announced => {}
            State::Queued { offered: true } => peer.dequeue(&mut self.requests, key),
            _ => return Err(unknown),
        }
        if len == 0 {
            self.finish_send(key);
        } else {
            let slot = &mut self.requests[key];
            (slot.state, slot.wanted) = (State::Pushing { receive }, len);
            peer.pushes.push(&mut self.requests.slots, key);
        }
        self.peers.wake(from);
        Ok(())
    }

    /// Sends the next fragment of the message that was pulled first.
    pub(super) fn send_data(
        &mut self,
        link: &mut impl LinkLayer,
        to: Endpoint,
    ) -> Result<bool, LinkError> {
        let peer = self.peers.at(to);
        let Some(key) = peer.pushes.first() else { return Ok(false) };
        let slot = &mut self.requests[key];
        let State::Pushing { receive } = slot.state else {
            unreachable!("the send is among the pushes")
        };
        let len = link.max_payload(to).min(slot.wanted - slot.done);
        link.pack(to, id::DATA, receive, len, |out| slot.payload.read(slot.done, out))?;
        slot.done += len;
        if slot.done == slot.wanted {
            peer.pushes.unlink(&mut self.requests.slots, key);
            self.finish_send(key);
        }
        Ok(true)
    }

    pub(super) fn on_status(&mut self, from: Endpoint, status: Status) -> Result<(), Violation> {
        let peer = self.peers.at(from);
        peer.credit = peer.credit.checked_add(status.credit).ok_or("more credit than there is")?;
        if status.answered && !std::mem::take(&mut peer.offering) {
            return Err("an answer to offers that were not made");
        }
        if status.rewind {
            peer.rewind_in.get_or_insert(peer.backlog_len);
        }
        if !peer.backlog.is_empty() {
            self.peers.wake(from);
        }
        Ok(())
    }
}
