//! Tag matching, by MPI's rules: a message goes to the oldest receive that accepts it, and a
//! receive takes the oldest message that it accepts.
//!
//! Exact tags are hashed. Only masks are searched for.

use super::list::{List, Lists, Node, Nodes};
use super::pattern::{Envelope, Pattern};
use super::request::Requests;
use crate::links::Endpoint;

/// The posted receives, each on one list. The lists run through the requests themselves, which
/// saves a cache miss for each match.
#[derive(Debug, Default)]
pub(super) struct Posted {
    by_tag: Lists<u64>,
    by_source: Lists<(Endpoint, u64)>,
    masked: List,
}

impl Posted {
    /// Adds a receive, which must be newer than all the others.
    #[inline]
    pub(super) fn push(&mut self, requests: &mut Requests, key: u32) {
        let (pattern, nodes) = (*requests[key].pattern(), &mut requests.slots);
        match pattern.source {
            _ if !pattern.is_exact() => self.masked.push(nodes, key),
            Some(source) => self.by_source.push((source, pattern.tag), nodes, key),
            None => self.by_tag.push(pattern.tag, nodes, key),
        }
    }

    /// The key of the oldest receive without a mask that accepts a message.
    #[inline]
    pub(super) fn find_exact(&self, requests: &Requests, peer: Endpoint, tag: u64) -> Option<u32> {
        let order = |key: u32| requests[key].order();
        match (self.by_source.first(&(peer, tag)), self.by_tag.first(&tag)) {
            (Some(a), Some(b)) => Some(if order(a) < order(b) { a } else { b }),
            (a, b) => a.or(b),
        }
    }

    /// The key of the oldest receive that accepts a message.
    #[inline]
    pub(super) fn find(&self, requests: &Requests, message: &Envelope) -> Option<u32> {
        let order = |key: u32| requests[key].order();
        let exact = self.find_exact(requests, message.peer, message.tag);
        List::<0>::iter_from(&requests.slots, self.masked.first())
            .take_while(|(_, receive)| exact.is_none_or(|key| receive.order() < order(key)))
            .find_map(|(key, receive)| receive.pattern().accepts(message).then_some(key))
            .or(exact)
    }

    #[inline]
    pub(super) fn remove(&mut self, requests: &mut Requests, key: u32) {
        let (pattern, nodes) = (*requests[key].pattern(), &mut requests.slots);
        match pattern.source {
            _ if !pattern.is_exact() => self.masked.unlink(nodes, key),
            Some(source) => self.by_source.unlink((source, pattern.tag), nodes, key),
            None => self.by_tag.unlink(pattern.tag, nodes, key),
        }
    }
}

/// The messages that no receive has taken. Each is on three lists, one for each kind of pattern.
#[derive(Debug)]
pub(super) struct Unexpected<T> {
    nodes: Nodes<(Envelope, T), 3>,
    all: List<0>,
    by_tag: Lists<u64, 1>,
    by_source: Lists<(Endpoint, u64), 2>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        let (nodes, all, by_tag, by_source) = Default::default();
        Self { nodes, all, by_tag, by_source }
    }
}

impl<T> Unexpected<T> {
    /// Adds a message as the newest, and returns its key.
    pub(super) fn push(&mut self, message: Envelope, body: T) -> u32 {
        let key = self.nodes.insert(Node::new((message, body))) as u32;
        self.all.push(&mut self.nodes, key);
        self.by_tag.push(message.tag, &mut self.nodes, key);
        self.by_source.push((message.peer, message.tag), &mut self.nodes, key);
        key
    }

    pub(super) fn envelope(&self, key: u32) -> Envelope {
        self.nodes[key as usize].value.0
    }

    pub(super) fn body(&mut self, key: u32) -> &mut T {
        &mut self.nodes[key as usize].value.1
    }

    /// The key of the oldest message that a pattern accepts.
    pub(super) fn find(&self, pattern: &Pattern) -> Option<u32> {
        match pattern.source {
            _ if !pattern.is_exact() => List::<0>::iter_from(&self.nodes, self.all.first())
                .find_map(|(key, (message, _))| pattern.accepts(message).then_some(key)),
            Some(source) => self.by_source.first(&(source, pattern.tag)),
            None => self.by_tag.first(&pattern.tag),
        }
    }

    pub(super) fn remove(&mut self, key: u32) -> (Envelope, T) {
        let message = self.envelope(key);
        self.all.unlink(&mut self.nodes, key);
        self.by_tag.unlink(message.tag, &mut self.nodes, key);
        self.by_source.unlink((message.peer, message.tag), &mut self.nodes, key);
        self.nodes.remove(key as usize).value
    }

    /// Drops every message from one source.
    pub(super) fn discard(&mut self, source: Endpoint) {
        let mut next = self.all.first();
        while let Some(key) = next {
            next = List::<0>::after(&self.nodes, key);
            if self.envelope(key).peer == source {
                self.remove(key);
            }
        }
    }
}
