//! The events that a matcher reports.

use mlx5_hwdefs::{Rendezvous, Tmh, TmhOp};

use super::Peer;
use crate::error::Failure;
use crate::memory::Buffer;

/// An event that [`TagMatcher::poll`](super::TagMatcher::poll) reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum TagEvent {
    /// A tag that was added, or a message that was accepted, has ended.
    Received(Received),
    /// A message matched no tag.
    Unexpected(Unexpected),
    /// A message without a tag arrived, in one of the buffers for unexpected messages.
    Untagged(Peer, Buffer),
    /// A message has been delivered, or has failed.
    Sent(Sent),
    /// The connection has failed, and [`check`](super::TagMatcher::check) tells why. What was
    /// outstanding on the connection still ends with an event.
    PeerFailed(Peer),
    /// [`close`](super::TagMatcher::close) returns a buffer for unexpected messages.
    Unused(Buffer),
}

/// Why a message was not sent or received whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TagError {
    /// The tag was removed before any message matched it.
    #[error("the tag was removed before a message matched it")]
    Removed,
    /// The buffer holds as much of the message as fits.
    #[error("a message of {len} bytes was cut to its buffer's size: add a larger buffer")]
    Truncated {
        /// The whole message's length.
        len: usize,
    },
    /// The connection failed or was closed, or the message was malformed.
    #[error("the transfer was cancelled: its connection failed or was closed, or a header was bad")]
    Cancelled,
    /// A request on the sending QP failed.
    #[error(transparent)]
    Failed(Failure),
}

/// The sender of a message, and the fields of the message's tag-matching header (`struct ibv_tmh`).
#[doc(alias = "ibv_tmh")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The connection that the message came on.
    pub peer: Peer,
    /// The sender's tag, with the bits that a mask ignored.
    pub tag: u64,
    /// The sender's [context](super::Message::context). In a rendezvous the context is the sender's
    /// own name for the transfer.
    pub context: u32,
}

impl Envelope {
    pub(super) fn new(peer: Peer, tmh: Tmh) -> Self {
        Self { peer, tag: tmh.tag.get(), context: tmh.app_ctx.get() }
    }
}

/// The completion of a tag, or of an accepted message.
#[derive(Debug)]
pub struct Received {
    pub(super) id: u64,
    pub(super) envelope: Option<Envelope>,
    pub(super) error: Option<TagError>,
    pub(super) offloaded: bool,
    pub(super) buffer: Buffer,
}

impl Received {
    /// Starts a receive with an empty buffer.
    pub(super) fn new(id: u64, mut buffer: Buffer) -> Self {
        buffer.clear();
        Self { id, envelope: None, error: None, offloaded: false, buffer }
    }

    /// Copies in a message, or as much as fits.
    pub(super) fn fill(mut self, data: &[u8]) -> TagEvent {
        self.buffer.scatter(&data[..data.len().min(self.buffer.capacity())]);
        self.end(data.len())
    }

    /// Ends the receive, whose buffer holds what fits of `len` bytes.
    pub(super) fn end(mut self, len: usize) -> TagEvent {
        self.error = (len > self.buffer.len()).then_some(TagError::Truncated { len });
        TagEvent::Received(self)
    }

    pub(super) fn fail(mut self, error: TagError) -> TagEvent {
        self.buffer.clear();
        TagEvent::Received(Self { error: Some(error), offloaded: false, ..self })
    }

    /// Returns the `wr_id` that the tag was added with, or the message accepted with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the envelope of the message that matched, if one did.
    pub fn envelope(&self) -> Option<Envelope> {
        self.envelope
    }

    /// Returns the message's length in bytes.
    ///
    /// # Errors
    /// A [`TagError`] if the buffer does not hold the whole message.
    pub fn result(&self) -> Result<usize, TagError> {
        self.error.map_or(Ok(self.buffer.len()), Err)
    }

    /// Returns whether the device both matched the message and moved its data.
    pub fn is_offloaded(&self) -> bool {
        self.offloaded
    }

    /// Returns the buffer, whose contents are the data that arrived, without headers.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Takes the buffer.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

/// A message that matched none of the tags added so far.
///
/// The message holds one of the buffers for unexpected messages, which
/// [`accept`](super::TagMatcher::accept) posts again. The sender of a rendezvous waits until then.
#[derive(Debug)]
pub struct Unexpected {
    pub(super) envelope: Envelope,
    pub(super) rendezvous: Option<Rendezvous>,
    pub(super) buffer: Buffer,
}

impl Unexpected {
    /// Takes the headers off a message. Returns the buffer if they are not those of a tagged
    /// message.
    pub(super) fn parse(peer: Peer, mut buffer: Buffer) -> Result<Self, Buffer> {
        let (tmh, rendezvous) = match (Tmh::parse(&buffer), Rendezvous::parse(&buffer)) {
            (_, Some(request)) => (request.tmh, Some(request)),
            (Some(tmh), _) if tmh.opcode == TmhOp::EAGER => (tmh, None),
            _ => return Err(buffer),
        };
        buffer.advance(rendezvous.map_or(size_of::<Tmh>(), |_| size_of::<Rendezvous>()));
        Ok(Self { envelope: Envelope::new(peer, tmh), rendezvous, buffer })
    }

    /// Returns the message's sender and tag.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Returns the length of the message's data, whether that has arrived or is still with the
    /// sender.
    pub fn data_len(&self) -> usize {
        self.rendezvous.map_or(self.buffer.len(), |request| request.rvh.len.get() as usize)
    }

    /// Returns whether the message's data is still with the sender.
    pub fn is_rendezvous(&self) -> bool {
        self.rendezvous.is_some()
    }

    /// Returns what followed the headers: an eager message's data, or whatever a rendezvous's
    /// sender added.
    pub fn payload(&self) -> &[u8] {
        &self.buffer
    }

    /// Discards the message, and takes the buffer with the [payload](Self::payload) in it.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

/// The completion of a message that was sent. For a rendezvous, the peer has read the data.
#[derive(Debug)]
pub struct Sent {
    pub(super) id: u64,
    pub(super) peer: Peer,
    pub(super) result: Result<(), TagError>,
    pub(super) buffer: Option<Buffer>,
}

impl Sent {
    /// Returns the id that the message was sent with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the peer that the message was sent to.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// Returns whether the message arrived.
    ///
    /// # Errors
    /// A [`TagError`] if the connection failed or was closed first.
    pub fn result(&self) -> Result<(), TagError> {
        self.result
    }

    /// Takes the buffer that moved in with the message.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}
