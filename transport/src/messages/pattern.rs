//! A message's envelope, and the patterns that match envelopes.

use crate::links::Endpoint;

/// A message's peer, tag and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub(super) peer: Endpoint,
    pub(super) tag: u64,
    pub(super) len: usize,
}

impl Envelope {
    /// Returns the other end: the source of a message received, or the destination of one sent.
    #[inline]
    pub fn peer(&self) -> Endpoint {
        self.peer
    }

    /// Returns the whole tag, whatever the receive's mask.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Returns the message's length in bytes, as it was sent.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the message has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// The messages that a receive or a probe accepts. A new pattern accepts every source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Zero outside the mask.
    pub(super) tag: u64,
    pub(super) mask: u64,
    pub(super) source: Option<Endpoint>,
}

impl Pattern {
    /// Returns a pattern for exactly this tag, which is matched in constant time.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Returns a pattern for any tag that agrees with `tag` in the bits that are set in `mask`.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask, source: None }
    }

    /// Returns a pattern for any tag.
    #[inline]
    pub const fn any() -> Self {
        Self::masked(0, 0)
    }

    /// Accepts only this peer. A receive that names its source fails when that peer does.
    #[inline]
    #[must_use]
    pub const fn source(self, source: Endpoint) -> Self {
        Self { source: Some(source), ..self }
    }

    #[inline]
    pub(super) fn is_exact(&self) -> bool {
        self.mask == u64::MAX
    }

    #[inline]
    pub(super) fn accepts(&self, envelope: &Envelope) -> bool {
        envelope.tag & self.mask == self.tag && self.source.is_none_or(|ep| ep == envelope.peer)
    }
}
