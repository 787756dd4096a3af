//! Tag matching, by MPI's rules: a message goes to the oldest receive that accepts it, and a
//! receive takes the oldest message that it accepts.
//!
//! Exact tags are hashed. Only masks are searched for. While messages come in the order of their
//! receives, there is no need for either.

use super::list::{List, Nodes, Table};
use super::pattern::{Envelope, Pattern};
use super::request::{Requests, Slot};
use crate::links::Endpoint;

/// The unexpected messages that the matcher keeps room for when it holds none.
const KEPT_NODES: usize = 1024;

/// The posted receives, each on one list. The lists run through the requests themselves, which
/// saves a cache miss for each match.
#[derive(Debug, Default)]
pub(super) struct Posted {
    /// All the receives, until a message does not match the oldest. The others are empty meanwhile.
    in_order: List,
    by_tag: Table,
    by_source: Table,
    masked: List,
    /// How many receives are in those three.
    sorted: usize,
}

#[inline(always)]
fn tag_of(receive: &Slot) -> u64 {
    receive.tag
}

#[inline(always)]
fn source_and_tag_of(receive: &Slot) -> (Endpoint, u64) {
    (receive.peer, receive.tag)
}

impl Posted {
    pub(super) fn is_empty(&self) -> bool {
        self.in_order.is_empty() && self.sorted == 0
    }

    /// Adds a receive for `pattern`, which must be newer than all the others.
    #[inline(always)]
    pub(super) fn push(&mut self, requests: &mut Requests, key: u32, pattern: &Pattern) {
        match self.sorted {
            0 => self.in_order.push(&mut requests.slots, key),
            _ => self.sort_in(requests, key, pattern),
        }
    }

    #[inline(never)]
    fn sort_all(&mut self, requests: &mut Requests) {
        let mut next = std::mem::take(&mut self.in_order).first();
        while let Some(key) = next {
            next = List::<0>::after(&requests.slots, key);
            self.sort_in(requests, key, &requests[key].pattern());
        }
    }

    #[inline(always)]
    fn sort_in(&mut self, requests: &mut Requests, key: u32, pattern: &Pattern) {
        let nodes = &mut requests.slots;
        self.sorted += 1;
        match pattern.source {
            _ if !pattern.is_exact() => self.masked.push(nodes, key),
            Some(source) => {
                self.by_source.push((source, pattern.tag), nodes, key, source_and_tag_of)
            }
            None => self.by_tag.push(pattern.tag, nodes, key, tag_of),
        }
    }

    /// Removes the oldest receive that accepts a message, and returns its key.
    #[inline(always)]
    pub(super) fn take(&mut self, requests: &mut Requests, message: &Envelope) -> Option<u32> {
        let &Envelope { peer, tag, .. } = message;
        if let Some(key) = self.in_order.pop_if(&mut requests.slots, |it| it.accepts(peer, tag)) {
            return Some(key);
        } else if !self.in_order.is_empty() {
            self.sort_all(requests);
        }
        // While all receives are for a tag from any source, there are no orders to compare.
        let nodes = &mut requests.slots;
        if self.by_tag.len() == self.sorted {
            let key = self.by_tag.find(tag, nodes, tag_of)?;
            self.by_tag.unlink(tag, nodes, key);
            self.sorted -= 1;
            Some(key)
        } else {
            self.take_among_all(requests, peer, tag)
        }
    }

    #[inline(never)]
    fn take_among_all(&mut self, requests: &mut Requests, peer: Endpoint, tag: u64) -> Option<u32> {
        if self.by_source.len() == self.sorted {
            let key = self.by_source.find((peer, tag), &requests.slots, source_and_tag_of)?;
            self.by_source.unlink((peer, tag), &mut requests.slots, key);
            self.sorted -= 1;
            return Some(key);
        }
        self.find(requests, &Envelope { peer, tag, len: 0 })
            .inspect(|&key| self.remove(requests, key))
    }

    /// The key of the oldest receive that accepts a message.
    #[inline]
    pub(super) fn find(&mut self, requests: &mut Requests, message: &Envelope) -> Option<u32> {
        if !self.in_order.is_empty() {
            self.sort_all(requests);
        }
        let (nodes, order) = (&requests.slots, |key: u32| requests[key].order());
        let by_source = self.by_source.find((message.peer, message.tag), nodes, source_and_tag_of);
        let exact = match (by_source, self.by_tag.find(message.tag, nodes, tag_of)) {
            (Some(a), Some(b)) => Some(if order(a) < order(b) { a } else { b }),
            (a, b) => a.or(b),
        };
        List::<0>::iter_from(nodes, self.masked.first())
            .take_while(|(_, receive)| exact.is_none_or(|key| receive.order() < order(key)))
            .find_map(|(key, receive)| receive.accepts(message.peer, message.tag).then_some(key))
            .or(exact)
    }

    #[inline]
    pub(super) fn remove(&mut self, requests: &mut Requests, key: u32) {
        let (pattern, nodes) = (requests[key].pattern(), &mut requests.slots);
        if self.sorted == 0 {
            return self.in_order.unlink(nodes, key);
        }
        self.sorted -= 1;
        match pattern.source {
            _ if !pattern.is_exact() => self.masked.unlink(nodes, key),
            Some(source) => self.by_source.unlink((source, pattern.tag), nodes, key),
            None => self.by_tag.unlink(pattern.tag, nodes, key),
        }
    }
}

#[derive(Debug)]
struct Message<T>(Envelope, T);

impl<T: Default> Default for Message<T> {
    fn default() -> Self {
        Self(Envelope { peer: Endpoint::NONE, tag: 0, len: 0 }, T::default())
    }
}

/// The messages that no receive has taken. Each is on three lists, one for each kind of pattern.
#[derive(Debug)]
pub(super) struct Unexpected<T> {
    nodes: Nodes<Message<T>, 3>,
    all: List<0>,
    by_tag: Table<1>,
    by_source: Table<2>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        let (nodes, all, by_tag, by_source) = Default::default();
        Self { nodes, all, by_tag, by_source }
    }
}

impl<T: Default> Unexpected<T> {
    fn tag_of(Message(message, _): &Message<T>) -> u64 {
        message.tag
    }

    fn source_and_tag_of(Message(message, _): &Message<T>) -> (Endpoint, u64) {
        (message.peer, message.tag)
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Adds a message as the newest, and returns its key.
    pub(super) fn push(&mut self, message: Envelope, body: T) -> u32 {
        let (key, node) = self.nodes.allocate();
        *node = Message(message, body);
        self.all.push(&mut self.nodes, key);
        self.by_tag.push(message.tag, &mut self.nodes, key, Self::tag_of);
        self.by_source.push(
            (message.peer, message.tag),
            &mut self.nodes,
            key,
            Self::source_and_tag_of,
        );
        key
    }

    pub(super) fn envelope(&self, key: u32) -> Envelope {
        self.nodes[key].0
    }

    pub(super) fn body(&mut self, key: u32) -> &mut T {
        &mut self.nodes[key].1
    }

    /// The key of the oldest message that a pattern accepts.
    pub(super) fn find(&self, pattern: &Pattern) -> Option<u32> {
        match pattern.source {
            _ if !pattern.is_exact() => List::<0>::iter_from(&self.nodes, self.all.first())
                .find_map(|(key, Message(message, _))| pattern.accepts(message).then_some(key)),
            Some(source) => {
                self.by_source.find((source, pattern.tag), &self.nodes, Self::source_and_tag_of)
            }
            None => self.by_tag.find(pattern.tag, &self.nodes, Self::tag_of),
        }
    }

    pub(super) fn remove(&mut self, key: u32) -> (Envelope, T) {
        let message = self.envelope(key);
        self.all.unlink(&mut self.nodes, key);
        self.by_tag.unlink(message.tag, &mut self.nodes, key);
        self.by_source.unlink((message.peer, message.tag), &mut self.nodes, key);
        let body = std::mem::take(&mut self.nodes.free(key).1);
        if self.is_empty() && self.nodes.capacity() > KEPT_NODES {
            *self = Self::default();
        }
        (message, body)
    }
}
