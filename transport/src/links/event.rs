//! What a worker reports: events and counters.

use mlx5_direct::Buffer;

use super::budget::Held;
use super::error::LinkError;
use super::wire::id::Endpoint;
use super::wire::packet::HEADER;

/// An event that [`Worker::progress`](super::Worker::progress) reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// An active message has arrived. One endpoint's messages arrive once each, in the order of
    /// sending.
    Message(Message<'a>),
    /// A request has ended. One endpoint's requests end in the order of their calls.
    Done {
        /// The request's endpoint, or `None` for [`flush_all`](super::Worker::flush_all).
        endpoint: Option<Endpoint>,
        /// The token that was passed to the call.
        token: u64,
        /// The value that an atomic found, and otherwise 0; or why the endpoint ended first.
        result: Result<u64, LinkError>,
    },
    /// The endpoint can send again. [`notify_writable`](super::Worker::notify_writable) asks for
    /// this event.
    Writable(Endpoint),
    /// The endpoint is open, whichever side connected. This comes before its first message.
    Connected(Endpoint),
    /// The endpoint is gone. This is its last event, and its index may now be used again.
    Closed {
        /// The endpoint that has ended.
        endpoint: Endpoint,
        /// [`LinkError::Closed`] if either side closed it, and otherwise the failure.
        cause: LinkError,
    },
}

/// An active message, in the buffer that received it.
#[derive(Debug)]
pub struct Message<'a> {
    pub(super) envelope: Envelope,
    /// The whole packet, until the message is kept.
    pub(super) buffer: &'a mut Option<Buffer>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub(super) endpoint: Endpoint,
    pub(super) id: u8,
    pub(super) header: u64,
}

impl Message<'_> {
    /// Returns the endpoint that the message came from.
    #[inline]
    pub fn endpoint(&self) -> Endpoint {
        self.envelope.endpoint
    }

    /// Returns the active message's id, which the sender passed.
    #[inline]
    pub fn id(&self) -> u8 {
        self.envelope.id
    }

    /// Returns the 64-bit header that the sender passed.
    #[inline]
    pub fn header(&self) -> u64 {
        self.envelope.header
    }

    /// Returns the payload, which is aligned to 8 bytes.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.buffer.as_deref().map_or(&[], |packet| &packet[HEADER..])
    }

    /// Takes the buffer, whose contents are the payload, with at least the worker's
    /// [headroom](super::WorkerBuilder::headroom) before them. Return it with
    /// [`release`](super::Worker::release), or more slowly by dropping it.
    #[inline]
    pub fn keep(self) -> Buffer {
        let mut buffer = self.buffer.take().expect("a message has its buffer until it is kept");
        buffer.advance(HEADER);
        buffer
    }
}

/// An [`Event`] that waits for the handler.
pub(super) enum Queued {
    Message(Envelope, Held),
    Done { endpoint: Option<Endpoint>, token: u64, result: Result<u64, LinkError> },
    Writable(Endpoint),
    Connected(Endpoint),
    Closed(Endpoint, LinkError),
}

/// The losses and faults that a [`Worker`](super::Worker) has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The number of datagrams that were retransmitted.
    pub retransmissions: u64,
    /// The number of datagrams that were dropped as duplicates.
    pub duplicates: u64,
    /// The number of packets that were dropped because they belonged to no live connection, lay
    /// outside the window, or acknowledged what was never sent.
    pub stale: u64,
    /// The number of packets that could not be parsed.
    pub malformed: u64,
    /// The number of failures to register more receive buffers, usually because of
    /// `RLIMIT_MEMLOCK`.
    pub starved: u64,
}
