//! MPI's ordering rules, as a reference for tag matching.

/// A message that was sent to one receiver.
#[derive(Clone, Debug)]
pub struct Message {
    pub source: usize,
    pub tag: u64,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct Receive {
    pub source: Option<usize>,
    pub tag: u64,
    pub mask: u64,
    pub capacity: usize,
    /// The message that it matched, cut to its capacity, and the length that was sent.
    pub matched: Option<(Message, usize)>,
}

impl Receive {
    fn accepts(&self, message: &Message) -> bool {
        self.tag & self.mask == message.tag & self.mask
            && self.source.is_none_or(|source| source == message.source)
    }
}

/// Asserts that each receive in turn took the oldest message that it accepts, and that none is left.
///
/// Timing decides which source a wildcard hears from, so the source is taken from what happened.
pub fn assert_ordered(mut messages: Vec<Message>, receives: &[Receive]) {
    for (n, receive) in receives.iter().enumerate() {
        let Some((got, len)) = &receive.matched else {
            assert!(!messages.iter().any(|it| receive.accepts(it)), "receive {n} was passed over");
            continue;
        };
        let due = messages.iter().position(|it| it.source == got.source && receive.accepts(it));
        let due = messages.remove(due.unwrap_or_else(|| panic!("receive {n} had nothing to take")));
        assert_eq!((got.tag, *len), (due.tag, due.bytes.len()), "receive {n} is out of order");
        assert!(
            got.bytes == due.bytes[..receive.capacity.min(*len)],
            "receive {n} has wrong bytes"
        );
    }
    assert_eq!(messages.len(), 0, "messages were not received");
}
