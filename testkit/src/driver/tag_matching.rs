//! Rigs for hardware tag matching.

use std::ops::{Deref, DerefMut};

use mlx5_direct::tag_matching::{
    Peer, Received, Sent, TagEvent, TagHandle, TagMatcher, TagMatcherBuilder, Unexpected,
};

use super::{Rig, eventually};

pub const EXACT: u64 = u64::MAX;
pub const UNEXPECTED_BUFFERS: usize = 40;
pub const UNEXPECTED_BYTES: usize = 8192;

/// A matcher with its first peer.
pub struct Side {
    pub matcher: TagMatcher,
    pub peer: Peer,
}

impl Deref for Side {
    type Target = TagMatcher;

    fn deref(&self) -> &TagMatcher {
        &self.matcher
    }
}

impl DerefMut for Side {
    fn deref_mut(&mut self) -> &mut TagMatcher {
        &mut self.matcher
    }
}

pub fn matcher(rig: &Rig, tune: impl Fn(TagMatcherBuilder) -> TagMatcherBuilder) -> TagMatcher {
    let mut matcher = tune(rig.pd.tag_matcher().unexpected(UNEXPECTED_BUFFERS)).build().unwrap();
    for buffer in rig.pd.buffers(matcher.unexpected_free(), UNEXPECTED_BYTES).unwrap() {
        matcher.post_unexpected(buffer).unwrap();
    }
    matcher
}

/// Connects two matchers, and returns what each calls the other.
pub fn join(a: &mut TagMatcher, b: &mut TagMatcher) -> (Peer, Peer) {
    let ((to_b, of_a), (to_a, of_b)) = (a.add_peer().unwrap(), b.add_peer().unwrap());
    a.connect(to_b, &of_b.to_string().parse().unwrap()).unwrap();
    b.connect(to_a, &of_a).unwrap();
    (to_b, to_a)
}

pub fn sides_with(
    rig: &Rig,
    tune: impl Fn(TagMatcherBuilder) -> TagMatcherBuilder,
) -> (Side, Side) {
    let (mut a, mut b) = (matcher(rig, &tune), matcher(rig, &tune));
    let (to_b, to_a) = join(&mut a, &mut b);
    (Side { matcher: a, peer: to_b }, Side { matcher: b, peer: to_a })
}

pub fn sides(rig: &Rig) -> (Side, Side) {
    sides_with(rig, |builder| builder)
}

impl Side {
    #[track_caller]
    pub fn next_event(&mut self) -> TagEvent {
        eventually(|| self.poll())
    }

    #[track_caller]
    pub fn received(&mut self) -> Received {
        match self.next_event() {
            TagEvent::Received(received) => received,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn unexpected(&mut self) -> Unexpected {
        match self.next_event() {
            TagEvent::Unexpected(message) => message,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn sent(&mut self) -> Sent {
        match self.next_event() {
            TagEvent::Sent(sent) => sent,
            other => panic!("{other:?}"),
        }
    }

    /// Adds a tag, and waits until the device has it.
    pub fn expect(
        &mut self,
        rig: &Rig,
        (tag, mask): (u64, u64),
        room: usize,
        id: u64,
    ) -> TagHandle {
        let handle = self.add(tag, mask, rig.buffer(room), id).unwrap();
        rig.settle();
        handle
    }

    /// Sends an eager message, and waits until it has arrived.
    #[track_caller]
    pub fn deliver(&mut self, rig: &Rig, tag: u64, data: &[u8]) {
        self.matcher.eager(self.peer, tag).buffer(rig.filled(data)).unwrap();
        self.sent().result().unwrap();
    }

    /// Lets the device and the matcher finish, and checks that no event comes.
    #[track_caller]
    pub fn assert_idle(&mut self, rig: &Rig) {
        for _ in 0..4 {
            rig.settle();
            let event = self.poll();
            assert!(event.is_none(), "{event:?}");
        }
        assert_eq!(self.strays(), 0);
    }
}

/// The id and the data of a whole message, and whether the device did all the work.
#[track_caller]
pub fn whole(received: Received) -> (u64, Vec<u8>, bool) {
    assert_eq!(received.result(), Ok(received.buffer().len()));
    (received.id(), received.buffer().to_vec(), received.is_offloaded())
}
