//! Why a post is refused.

use super::{Error, ErrorKind};

/// Why a request was not posted. The queue is as it was, and stays usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// The queue holds as many requests as its depth.
    #[error("the queue is full: ring, poll for completions and try again")]
    Full,
    /// The CQ hands out [credits](crate::CqBuilder::credits), and all are taken.
    #[error("the CQ has no credit left: ring, poll for completions and try again")]
    CqFull,
    /// The chain does not fit, and no completion is due that would make room.
    #[error(
        "the chain is longer than the send queue has room for: split it, or drain the queue first"
    )]
    ChainTooLong,
    /// There is more inline data than the QP was built for.
    #[error("{len} inline bytes are above the limit of {max}: raise max_inline, or send a buffer")]
    InlineTooLong {
        /// The bytes offered.
        len: usize,
        /// The most that fit.
        max: usize,
    },
    /// The list has more entries than the queue was built for.
    #[error("{count} SGEs are above the limit of {max}: build the queue with more")]
    TooManySges {
        /// The entries offered.
        count: usize,
        /// The most that fit.
        max: usize,
    },
    /// The layout has more pieces than the key, or the QP, was made for.
    #[error("{count} pieces are above the limit of {max}: make the key and the QP with more")]
    TooManyPieces {
        /// The pieces offered.
        count: usize,
        /// The most that fit both.
        max: usize,
    },
    /// A datagram must fit in one packet.
    #[error("a datagram of {len} bytes is above the MTU of {mtu}: split it")]
    AboveMtu {
        /// The bytes offered.
        len: u64,
        /// The MTU in bytes.
        mtu: u32,
    },
    /// The message is longer than the port carries.
    #[error("a message of {len} bytes is above the port's limit of {max}: split it")]
    MessageTooLong {
        /// The bytes offered.
        len: u64,
        /// The longest message.
        max: u32,
    },
    /// The QP is not connected yet, or has failed.
    #[error("{}", .0.refusal())]
    WrongState(QpState),
    /// The access runs past the end of a region or buffer, local or remote.
    #[error("{len} bytes do not fit in the {room} that the region or buffer has left")]
    OutOfBounds {
        /// The bytes asked for.
        len: u64,
        /// The bytes left.
        room: u64,
    },
    /// The address of an atomic access is not a multiple of its size.
    #[error("an atomic access needs an address that is a multiple of its size")]
    Misaligned,
    /// The buffer, region or destination belongs to another protection domain.
    #[error("the memory or destination belongs to another protection domain than the queue")]
    WrongDomain,
    /// The QP was built to share another BlueFlame register.
    #[error("the QP shares another BlueFlame register: ring it on the one that it was built with")]
    WrongRegister,
    /// The request makes no sense as it stands.
    #[error("{0}")]
    Invalid(&'static str),
    /// The [manager](crate::cross_channel::Manager) has no such QP.
    #[error("QP {qpn:#x} is not managed here: use the number that manage gave")]
    NotManaged {
        /// The number that was given.
        qpn: u32,
    },
    /// A step enables more requests than its queue holds back.
    #[error("cannot enable {count} request(s) when {held} are held: post them first")]
    NotHeld {
        /// The requests to enable.
        count: usize,
        /// Those that no earlier step enables.
        held: usize,
    },
    /// The device or the queue cannot do this.
    #[error("{0}")]
    Unsupported(&'static str),
}

impl PostError {
    /// Whether the same request can succeed after polling.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Full | Self::CqFull)
    }
}

impl From<PostError> for Error {
    #[cold]
    fn from(error: PostError) -> Self {
        use PostError::*;
        let kind = match error {
            Full | CqFull | ChainTooLong | InlineTooLong { .. } => ErrorKind::Limit,
            TooManySges { .. } | TooManyPieces { .. } => ErrorKind::Limit,
            AboveMtu { .. } | MessageTooLong { .. } => ErrorKind::Limit,
            OutOfBounds { .. } | Misaligned | WrongDomain | WrongRegister => {
                ErrorKind::InvalidInput
            }
            Invalid(_) | NotManaged { .. } | NotHeld { .. } => ErrorKind::InvalidInput,
            WrongState(_) => ErrorKind::WrongState,
            Unsupported(_) => ErrorKind::Unsupported,
        };
        Self::new(kind, error.to_string())
    }
}

/// What a QP can do, as far as polling has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// It is connected, or needs no connection, and takes all requests.
    Ready,
    /// It takes receives, and waits to be connected.
    Unconnected,
    /// A completion reported an error, or it was aborted. It takes nothing until it is reset.
    Failed,
}

impl QpState {
    /// Above every sequence number, unless it is `Ready`.
    #[inline(always)]
    pub(crate) const fn code(self) -> u64 {
        (self as u64).wrapping_neg()
    }

    pub(crate) fn refusal(self) -> &'static str {
        match self {
            Self::Ready => "the QP is connected already: reset it first",
            Self::Unconnected => "the QP is not connected: call connect first",
            Self::Failed => "the QP has failed: ask it for the cause, then reset or drop it",
        }
    }
}
