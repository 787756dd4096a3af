//! Requests, and the pool that they come from.

use std::mem;
use std::ops::{Index, IndexMut};

use super::data::{Data, Payload};
use super::error::{MessageError, Result};
use super::link_layer::Read;
use super::list::{List, Nodes};
use super::pattern::{Envelope, Pattern};
use crate::links::Endpoint;

/// The handle of a send or a receive, until its outcome is taken. It owns nothing: the messenger
/// holds the request's memory, so losing or copying a `Request` is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a request keeps its memory until it is tested, waited for or detached"]
pub struct Request {
    pub(super) key: u32,
    /// Distinguishes the request from others that have used the slot.
    serial: u32,
}

impl Request {
    pub(super) fn to_wire(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.key)
    }

    pub(super) fn from_wire(id: u64) -> Self {
        Self { key: id as u32, serial: (id >> 32) as u32 }
    }
}

/// The outcome of a send or a receive, with the memory that moved into it.
#[derive(Debug)]
pub struct Completed {
    pub(super) request: Option<Request>,
    pub(super) result: Result<Envelope, Box<MessageError>>,
    pub(super) payload: Payload,
}

impl Completed {
    /// Returns the request that ended, or `None` for a send that needed none.
    #[inline]
    pub fn request(&self) -> Option<Request> {
        self.request
    }

    /// Returns the envelope of the message that was sent or received.
    ///
    /// # Errors
    /// The reason why the request failed, such as [`MessageError::Truncated`].
    #[inline]
    pub fn result(&self) -> Result<Envelope> {
        self.result.clone().map_err(|error| *error)
    }

    /// Takes the request's memory, whatever the result. Vectors keep their lengths, so they can be
    /// posted again.
    #[inline]
    pub fn into_data(self) -> Data {
        self.payload.into_data()
    }

    /// Takes exactly the message's bytes. Only [`Data::Bytes`] is not copied.
    ///
    /// # Errors
    /// The reason why the request failed, as from [`result`](Self::result).
    #[inline]
    pub fn into_vec(self) -> Result<Vec<u8>> {
        let len = self.result.map_err(|error| *error)?.len;
        let mut bytes = match self.payload {
            Payload::Bytes(bytes) => bytes,
            other => other.into_copy(len),
        };
        bytes.truncate(len);
        Ok(bytes)
    }
}

/// The result of a send that took its memory.
#[derive(Debug)]
#[must_use = "the send may have failed, and a request keeps its memory until it is taken"]
pub enum Sent {
    /// The send succeeded or failed at once, and made no request.
    Done(Completed),
    /// The send is still running.
    Pending(Request),
}

/// The state of a request, which determines the list that it is on.
#[derive(Clone, Copy, Debug)]
pub(super) enum State {
    /// The slot holds no request, no memory and no error.
    Free,

    /// A send in its peer's backlog. Once offered, it may be pulled at any time.
    Queued { offered: bool },
    /// A partly sent eager send, at the head of the backlog.
    Fragmenting,
    /// A send that waits to be pulled.
    Announced,
    /// A pulled send, among its peer's pushes.
    Pushing { receive: u64 },

    /// A receive in the matcher.
    Posted { order: u64, mask: u64 },
    /// A receive that takes its peer's next eager fragments.
    Assembling,
    /// A receive among its peer's pulls, which must still ask for the bytes that it lacks.
    ToPull { send: u64 },
    /// A receive among its peer's pulls, which must still post its READ.
    ToRead { send: u64, addr: u64, rkey: u32 },
    /// A receive that waits for pulled fragments.
    Pulling,
    /// A receive whose region is attached to the worker for a READ.
    Reading { send: u64, read: Read },

    /// On the list of finished requests.
    Finished,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) state: State,
    pub(super) payload: Payload,
    /// The message's envelope. A posted receive has its pattern's source or `NONE`, and its tag.
    pub(super) peer: Endpoint,
    pub(super) tag: u64,
    len: usize,
    /// The bytes of the message that have been sent or received.
    pub(super) done: usize,
    /// The bytes that the receive has room for.
    pub(super) wanted: usize,
    error: Option<Box<MessageError>>,
    serial: u32,
    detached: bool,
    /// The payload is a copy that the worker's limit on copies counts.
    pub(super) is_copy: bool,
}

impl Default for Slot {
    fn default() -> Self {
        let (payload, tag, len, done, wanted, error, serial, detached, is_copy) =
            Default::default();
        let (state, peer) = (State::Free, Endpoint::NONE);
        Self { state, payload, peer, tag, len, done, wanted, error, serial, detached, is_copy }
    }
}

impl Slot {
    #[inline]
    pub(super) fn pattern(&self) -> Pattern {
        let State::Posted { mask, .. } = self.state else { unreachable!("the receive is posted") };
        Pattern { tag: self.tag, mask, source: Some(self.peer).filter(|&it| it != Endpoint::NONE) }
    }

    /// Whether a posted receive accepts a message.
    #[inline(always)]
    pub(super) fn accepts(&self, peer: Endpoint, tag: u64) -> bool {
        matches!(self.state, State::Posted { mask, .. } if tag & mask == self.tag)
            && (self.peer == Endpoint::NONE || self.peer == peer)
    }

    /// A posted receive's position among all receives and probes.
    #[inline]
    pub(super) fn order(&self) -> u64 {
        let State::Posted { order, .. } = self.state else { unreachable!("the receive is posted") };
        order
    }

    #[inline(always)]
    pub(super) fn envelope(&self) -> Envelope {
        Envelope { peer: self.peer, tag: self.tag, len: self.len }
    }

    #[inline(always)]
    fn set_envelope(&mut self, envelope: Envelope) {
        Envelope { peer: self.peer, tag: self.tag, len: self.len } = envelope;
    }

    /// Matches a receive with a message.
    #[inline]
    pub(super) fn accept(&mut self, envelope: Envelope) {
        self.set_envelope(envelope);
        (self.done, self.wanted) = (0, self.payload.len().min(envelope.len));
    }

    /// Takes the message's next bytes, and keeps those that there is room for.
    #[inline(always)]
    pub(super) fn append(&mut self, bytes: &[u8]) {
        if let Some(room) = self.wanted.checked_sub(self.done) {
            self.payload.write(self.done, &bytes[..bytes.len().min(room)]);
        }
        self.done += bytes.len();
    }
}

/// The pool. A slot is reused as soon as its outcome is taken, so a steady load allocates nothing.
#[derive(Debug, Default)]
pub(super) struct Requests {
    pub(super) slots: Nodes<Slot, 1>,
    finished: List,
    serial: u32,
}

impl Requests {
    pub(super) fn new(serial: u32) -> Self {
        Self { slots: Nodes::default(), finished: List::default(), serial }
    }

    #[inline(always)]
    fn insert(&mut self, state: State, payload: Payload) -> (Request, &mut Slot) {
        self.serial = self.serial.wrapping_add(1);
        let (key, slot) = self.slots.allocate();
        (slot.state, slot.serial, slot.detached) = (state, self.serial, false);
        // A free slot's payload is empty, so dropping it would only cost the test for that.
        mem::forget(mem::replace(&mut slot.payload, payload));
        (Request { key, serial: self.serial }, slot)
    }

    #[inline(always)]
    pub(super) fn add_receive(
        &mut self,
        pattern: &Pattern,
        order: u64,
        payload: Payload,
    ) -> Request {
        let (request, slot) = self.insert(State::Posted { order, mask: pattern.mask }, payload);
        (slot.peer, slot.tag) = (pattern.source.unwrap_or(Endpoint::NONE), pattern.tag);
        request
    }

    /// Adds a send of which `done` bytes have gone.
    pub(super) fn add_send(
        &mut self,
        envelope: Envelope,
        done: usize,
        payload: Payload,
        is_copy: bool,
    ) -> Request {
        let state = if done == 0 { State::Queued { offered: false } } else { State::Fragmenting };
        let (request, slot) = self.insert(state, payload);
        slot.set_envelope(envelope);
        (slot.done, slot.is_copy) = (done, is_copy);
        request
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Slot)> {
        self.slots.iter().filter(|(_, slot)| !matches!(slot.state, State::Free))
    }

    #[inline(always)]
    pub(super) fn request(&self, key: u32) -> Request {
        Request { key, serial: self[key].serial }
    }

    /// Looks up a request that a caller or a peer named.
    #[inline(always)]
    pub(super) fn get(&self, request: Request) -> Option<&Slot> {
        let slot = self.slots.get(request.key)?;
        (slot.serial == request.serial && !matches!(slot.state, State::Free)).then_some(slot)
    }

    /// Ends a request that is on no list.
    pub(super) fn finish(&mut self, key: u32, error: Option<MessageError>) {
        if self[key].detached {
            *self.slots.free(key) = Slot::default();
        } else {
            (self[key].state, self[key].error) = (State::Finished, error.map(Box::new));
            self.finished.push(&mut self.slots, key);
        }
    }

    /// Ends a receive that has all the bytes that fit.
    pub(super) fn finish_receive(&mut self, key: u32) {
        let (envelope, room) = (self[key].envelope(), self[key].wanted);
        self.finish(
            key,
            (room < envelope.len).then_some(MessageError::Truncated { envelope, room }),
        );
    }

    /// Ends a matched receive with a whole message.
    #[inline(always)]
    pub(super) fn fill(&mut self, key: u32, peer: Endpoint, tag: u64, bytes: &[u8]) {
        let slot = &mut self[key];
        slot.set_envelope(Envelope { peer, tag, len: bytes.len() });
        match &mut slot.payload {
            Payload::Bytes(room) if room.len() >= bytes.len() && !slot.detached => {
                slot.state = State::Finished;
                room[..bytes.len()].copy_from_slice(bytes);
                self.finished.push(&mut self.slots, key);
            }
            _ => self.fill_any(key, bytes),
        }
    }

    #[inline(never)]
    fn fill_any(&mut self, key: u32, bytes: &[u8]) {
        let slot = &mut self[key];
        slot.accept(slot.envelope());
        slot.append(bytes);
        self.finish_receive(key);
    }

    #[inline(always)]
    pub(super) fn test(&mut self, request: Request) -> Result<Option<Completed>> {
        let Some(slot) = self.get(request).filter(|slot| !slot.detached) else {
            return Err(MessageError::UnknownRequest);
        };
        if !matches!(slot.state, State::Finished) {
            return Ok(None);
        }
        self.finished.unlink(&mut self.slots, request.key);
        Ok(Some(self.take(request.key)))
    }

    #[inline(always)]
    pub(super) fn next_completed(&mut self) -> Option<Completed> {
        let key = self.finished.pop_if(&mut self.slots, |_| true)?;
        Some(self.take(key))
    }

    pub(super) fn detach(&mut self, request: Request) {
        if let Ok(None) = self.test(request) {
            self[request.key].detached = true;
        }
    }

    #[inline(always)]
    fn take(&mut self, key: u32) -> Completed {
        let slot = self.slots.free(key);
        slot.state = State::Free;
        Completed {
            request: Some(Request { key, serial: slot.serial }),
            result: slot.error.take().map_or(Ok(slot.envelope()), Err),
            payload: mem::take(&mut slot.payload),
        }
    }
}

impl Index<u32> for Requests {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, key: u32) -> &Slot {
        &self.slots[key]
    }
}

impl IndexMut<u32> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, key: u32) -> &mut Slot {
        &mut self.slots[key]
    }
}
