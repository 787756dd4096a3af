//! MPI's ordering rules, as a simple reference.

/// A message that was sent to one receiver, and not cancelled.
#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub(crate) source: usize,
    pub(crate) tag: u64,
    pub(crate) bytes: Vec<u8>,
}

/// A receive that was not cancelled.
#[derive(Clone, Debug)]
pub(crate) struct Receive {
    pub(crate) source: Option<usize>,
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) room: usize,
    /// What it took, with the length that was sent.
    pub(crate) got: Option<(Message, usize)>,
}

impl Receive {
    pub(crate) fn accepts(&self, message: &Message) -> bool {
        (self.tag ^ message.tag) & self.mask == 0
            && self.source.is_none_or(|source| source == message.source)
    }
}

/// Checks a receiver that has come to rest, and returns the messages that no receive took.
///
/// Each receive in turn takes the oldest message left that it accepts. Timing decides only which
/// source a receive hears from, so that much is taken from what happened.
pub(crate) fn check(mut messages: Vec<Message>, receives: &[Receive]) -> Vec<Message> {
    for (n, receive) in receives.iter().enumerate() {
        let Some((got, len)) = &receive.got else {
            assert!(!messages.iter().any(|it| receive.accepts(it)), "receive {n} was passed over");
            continue;
        };
        let due = messages.iter().position(|it| it.source == got.source && receive.accepts(it));
        let due = messages.remove(due.unwrap_or_else(|| panic!("receive {n} had nothing to take")));
        assert_eq!((got.tag, *len), (due.tag, due.bytes.len()), "receive {n} is out of order");
        assert!(got.bytes == due.bytes[..receive.room.min(*len)], "receive {n} has wrong bytes");
    }
    messages
}

/// Bytes that tell message `n` from the others, and each offset from its neighbours.
pub(crate) fn bytes(n: usize, len: usize) -> Vec<u8> {
    let byte = |at: usize| ((at as u32 ^ (n as u32) << 20).wrapping_mul(0x9e37_79b1) >> 24) as u8;
    (0..len).map(byte).collect()
}
