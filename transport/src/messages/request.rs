//! Requests, and the pool that they come from.

use std::hint;
use std::ops::{Index, IndexMut};

use super::data::{Data, Payload};
use super::error::{MessageError, Result};
use super::link_layer::Read;
use super::list::{List, Node, Nodes};
use super::pattern::{Envelope, Pattern};
use crate::links::Endpoint;

/// Names a send or a receive until its outcome is taken. It owns nothing: the messenger holds the
/// request's memory, so losing or copying a `Request` is harmless.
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
    /// The request that ended, or `None` for a send that needed none.
    #[inline]
    pub fn request(&self) -> Option<Request> {
        self.request
    }

    /// The message's envelope, or why the request failed.
    #[inline]
    pub fn result(&self) -> Result<Envelope> {
        self.result.clone().map_err(|error| *error)
    }

    /// The memory, whatever the result. Vectors keep their lengths, so they can be posted again.
    #[inline]
    pub fn into_data(self) -> Data {
        self.payload.into_data()
    }

    /// Exactly the message's bytes, if the request succeeded. Only [`Data::Bytes`] is not copied.
    pub fn into_vec(self) -> Result<Vec<u8>> {
        let len = self.result()?.len;
        let mut bytes = match self.payload {
            Payload::Bytes(bytes) => bytes,
            Payload::Frozen(_) | Payload::Pieces(_) | Payload::Shared(_) => {
                let (mut payload, mut bytes) = (self.payload, vec![0; len]);
                payload.read(0, &mut bytes);
                bytes
            }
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
#[derive(Debug)]
pub(super) enum State {
    /// A send in its peer's backlog. Once offered, it may be pulled at any time.
    Queued { offered: bool },
    /// A partly sent eager send, at the head of the backlog.
    Fragmenting,
    /// A send that waits to be pulled.
    Announced,
    /// A pulled send, among its peer's pushes.
    Pushing { receive: u64 },

    /// A receive in the matcher.
    Posted { order: u64 },
    /// A receive that takes its peer's next eager fragments.
    Assembling,
    /// A receive among its peer's pulls, which must still ask for the bytes that it lacks.
    ToPull { send: u64 },
    /// A receive among its peer's pulls, which must still post its READ.
    ToRead { send: u64, addr: u64, rkey: u32 },
    /// A receive that waits for pulled fragments.
    Pulling,
    /// A receive whose region is attached to the worker for a READ.
    Reading { send: u64, read: Box<Read> },

    /// On the list of finished requests.
    Finished(Option<Box<MessageError>>),
}

#[derive(Debug)]
pub(super) enum Subject {
    /// What a receive waits for.
    Wanted(Pattern),
    /// The message of a send, or of a receive that has been matched.
    Known(Envelope),
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) state: State,
    pub(super) payload: Payload,
    pub(super) subject: Subject,
    /// The bytes of the message that have been sent or received.
    pub(super) done: usize,
    /// The bytes that the receive has room for.
    pub(super) wanted: usize,
    serial: u32,
    detached: bool,
}

impl Slot {
    #[inline]
    pub(super) fn pattern(&self) -> &Pattern {
        let Subject::Wanted(pattern) = &self.subject else { unreachable!("the receive is posted") };
        pattern
    }

    /// A posted receive's position among all receives and probes.
    #[inline]
    pub(super) fn order(&self) -> u64 {
        let State::Posted { order } = self.state else { unreachable!("the receive is posted") };
        order
    }

    #[inline]
    pub(super) fn envelope(&self) -> Envelope {
        let Subject::Known(envelope) = self.subject else { unreachable!("the request is matched") };
        envelope
    }

    /// The one peer that the request depends on, if there is one.
    pub(super) fn peer(&self) -> Option<Endpoint> {
        match self.subject {
            Subject::Wanted(pattern) => pattern.source,
            Subject::Known(envelope) => Some(envelope.peer),
        }
    }

    /// Matches a receive with a message.
    #[inline]
    pub(super) fn accept(&mut self, envelope: Envelope) {
        self.subject = Subject::Known(envelope);
        self.wanted = self.payload.len().min(envelope.len);
    }

    /// Takes the message's next bytes, and keeps those that there is room for.
    #[inline]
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
        Self { slots: Nodes::new(), finished: List::default(), serial }
    }

    #[inline]
    pub(super) fn insert(&mut self, state: State, payload: Payload, subject: Subject) -> Request {
        self.serial = self.serial.wrapping_add(1);
        let serial = self.serial;
        let slot = Slot { state, payload, subject, done: 0, wanted: 0, serial, detached: false };
        Request { key: self.slots.insert(Node::new(slot)) as u32, serial }
    }

    pub(super) fn request(&self, key: u32) -> Request {
        Request { key, serial: self[key].serial }
    }

    /// Looks up a request that a caller or a peer named.
    #[inline]
    pub(super) fn get(&self, request: Request) -> Option<&Slot> {
        let slot = &self.slots.get(request.key as usize)?.value;
        (slot.serial == request.serial).then_some(slot)
    }

    /// Loads a receive, and the start of its buffer, into the cache.
    #[inline]
    pub(super) fn prefetch(&self, key: u32) {
        let Slot { payload, serial, .. } = &self[key];
        let first = if let Payload::Bytes(room) = payload { room.first().copied() } else { None };
        hint::black_box((first, *serial, self[key].peer(), List::<0>::after(&self.slots, key)));
    }

    /// Ends a request that is on no list.
    #[inline]
    pub(super) fn finish(&mut self, key: u32, error: Option<MessageError>) {
        if self[key].detached {
            self.slots.remove(key as usize);
        } else {
            self[key].state = State::Finished(error.map(Box::new));
            self.finished.push(&mut self.slots, key);
        }
    }

    /// Ends a receive that has all the bytes that fit.
    #[inline]
    pub(super) fn finish_receive(&mut self, key: u32) {
        let (envelope, room) = (self[key].envelope(), self[key].wanted);
        self.finish(
            key,
            (room < envelope.len).then_some(MessageError::Truncated { envelope, room }),
        );
    }

    #[inline]
    pub(super) fn test(&mut self, request: Request) -> Result<Option<Completed>> {
        let Some(slot) = self.get(request).filter(|slot| !slot.detached) else {
            return Err(MessageError::UnknownRequest);
        };
        Ok(matches!(slot.state, State::Finished(_)).then(|| self.take(request.key)))
    }

    #[inline]
    pub(super) fn next_completed(&mut self) -> Option<Completed> {
        self.finished.first().map(|key| self.take(key))
    }

    pub(super) fn detach(&mut self, request: Request) {
        if let Ok(None) = self.test(request) {
            self[request.key].detached = true;
        }
    }

    #[inline]
    fn take(&mut self, key: u32) -> Completed {
        let request = Some(self.request(key));
        self.finished.unlink(&mut self.slots, key);
        let slot = self.slots.remove(key as usize).value;
        let result = match slot.state {
            State::Finished(Some(error)) => Err(error),
            _ => Ok(slot.envelope()),
        };
        Completed { request, result, payload: slot.payload }
    }
}

impl Index<u32> for Requests {
    type Output = Slot;

    #[inline]
    fn index(&self, key: u32) -> &Slot {
        &self.slots[key as usize].value
    }
}

impl IndexMut<u32> for Requests {
    #[inline]
    fn index_mut(&mut self, key: u32) -> &mut Slot {
        &mut self.slots[key as usize].value
    }
}
