//! Requests and replies, from their start to their end.

use std::collections::VecDeque;

use mlx5_direct::RemoteRegion;

use crate::links::budget::Held;
use crate::links::event::Envelope;
use crate::links::memory::{Piece, Span};
use crate::links::wire::MAX_SHORT;
use crate::links::wire::packet::{Atomic, BaseHeader};

/// A position in a list of pieces. No piece may be empty.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    piece: usize,
    offset: usize,
}

impl Cursor {
    /// Up to `max` bytes of the current piece, unless all are done.
    pub(crate) fn peek(self, pieces: &[Piece], max: usize) -> Option<Piece> {
        let Piece { local, remote } = pieces.get(self.piece)?;
        let local = local.part(self.offset, max);
        Some(Piece { local, remote: remote.at(self.offset as u64).take(local.len as u64) })
    }

    /// Moves past `len` bytes that [`peek`](Self::peek) returned.
    pub(crate) fn advance(&mut self, pieces: &[Piece], len: usize) {
        self.offset += len;
        if self.offset == pieces[self.piece].local.len {
            *self = Self { piece: self.piece + 1, offset: 0 };
        }
    }

    pub(crate) fn is_past(self, pieces: &[Piece]) -> bool {
        self.piece == pieces.len()
    }
}

/// A put or a get.
#[derive(Default)]
pub(crate) struct Transfer {
    pub(crate) is_get: bool,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) sent: Cursor,
    /// How far the replies to an emulated get have filled the pieces.
    pub(crate) filled: Cursor,
}

pub(crate) enum Work {
    Message(BaseHeader, Vec<u8>),
    ZeroCopy {
        base: BaseHeader,
        prefix: [u8; MAX_SHORT],
        prefix_len: usize,
        span: Span,
    },
    PutBytes {
        remote: RemoteRegion,
        bytes: Vec<u8>,
        sent: usize,
    },
    Transfer(Transfer),
    Atomic {
        remote: RemoteRegion,
        atomic: Atomic,
        found: Option<u64>,
    },
    Fence,
    Flush,
    /// Checks that a DC peer's endpoint is still open.
    Confirm,
    Writable,
}

/// What a waiting copy of `len` bytes takes, with its request.
pub(crate) fn copy_cost(len: usize) -> usize {
    len + size_of::<Request>()
}

impl Work {
    /// The local memory that the request uses.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        let (span, pieces) = match self {
            Self::ZeroCopy { span, .. } => (Some(*span), &[][..]),
            Self::Transfer(transfer) => (None, &transfer.pieces[..]),
            _ => (None, &[][..]),
        };
        span.into_iter().chain(pieces.iter().map(|piece| piece.local))
    }

    /// The bytes that were copied for the request to wait.
    pub(crate) fn copied(&self) -> usize {
        match self {
            Self::Message(_, bytes) | Self::PutBytes { bytes, .. } => copy_cost(bytes.len()),
            _ => 0,
        }
    }

    pub(crate) fn awaits_reply(&self) -> bool {
        match self {
            Self::Transfer(it) => it.is_get && !it.filled.is_past(&it.pieces),
            Self::Atomic { found, .. } => found.is_none(),
            _ => false,
        }
    }
}

/// When a request that has been sent is done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DoneWhen {
    /// As soon as the requests before it are done.
    Now,
    /// When all packets before this sequence number have been acknowledged.
    Arrived(u32),
    /// When the endpoint's count of completions reaches this value.
    Completed(u32),
    /// When both of those hold.
    Confirmed {
        count: u32,
        next_seq: u32,
    },
    Replied,
}

/// How the end of a request is reported.
#[derive(Clone, Copy)]
pub(crate) enum Notify {
    Nobody,
    Token(u64),
    /// The request is part of the `flush_all` with this number.
    FlushAll(u64),
    /// The request is the flush of a close, and is reported only when its endpoint ends.
    Close(Option<u64>),
}

pub(crate) struct Request {
    pub(crate) work: Work,
    pub(crate) done_when: DoneWhen,
    pub(crate) notify: Notify,
}

/// A reply that is owed to a peer. The MR is looked up at each step, since it may be detached.
#[derive(Clone, Copy)]
pub(crate) enum Reply {
    /// The part of a get that has not been sent.
    Data(RemoteRegion),
    Atomic(RemoteRegion, Atomic),
    /// An atomic that the device is running.
    Running,
    Found(u64),
}

/// The queues of a busy endpoint.
#[derive(Default)]
pub(crate) struct Backlog {
    /// In the order of their calls. The first `sent` are in flight, and the rest are pending.
    pub(crate) requests: VecDeque<Request>,
    pub(crate) sent: usize,
    /// Unsent replies to the peer's emulated gets and atomics. Each holds a credit.
    pub(crate) replies: VecDeque<Reply>,
    /// The messages that arrived while the endpoint was paused. Each holds a credit.
    pub(crate) held: VecDeque<(Envelope, Held)>,
}

impl Backlog {
    pub(crate) fn has_pending(&self) -> bool {
        self.sent < self.requests.len()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !self.requests.is_empty() || !self.replies.is_empty()
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.is_waiting() && self.held.is_empty()
    }
}

/// Empty containers for reuse, so that an idle endpoint holds none and a busy one allocates none.
#[derive(Default)]
pub(crate) struct FreeLists {
    #[allow(clippy::vec_box)]
    backlogs: Vec<Box<Backlog>>,
    pieces: Vec<Vec<Piece>>,
}

impl FreeLists {
    const MAX_LEN: usize = 256;
    /// A container that has grown past this size is freed.
    const MAX_SIZE: usize = 256;

    /// The endpoint's backlog, which is created if it has none.
    pub(crate) fn backlog<'p>(&mut self, slot: &'p mut Option<Box<Backlog>>) -> &'p mut Backlog {
        slot.get_or_insert_with(|| self.backlogs.pop().unwrap_or_default())
    }

    pub(crate) fn put_backlog(&mut self, backlog: Box<Backlog>) {
        let size =
            backlog.requests.capacity() + backlog.replies.capacity() + backlog.held.capacity();
        if self.backlogs.len() < Self::MAX_LEN && size <= Self::MAX_SIZE {
            self.backlogs.push(backlog);
        }
    }

    pub(crate) fn pieces(&mut self) -> Vec<Piece> {
        self.pieces.pop().unwrap_or_default()
    }

    pub(crate) fn put_pieces(&mut self, mut pieces: Vec<Piece>) {
        if self.pieces.len() < Self::MAX_LEN && pieces.capacity() <= Self::MAX_SIZE {
            pieces.clear();
            self.pieces.push(pieces);
        }
    }
}
