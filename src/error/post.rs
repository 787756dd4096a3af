//! Why a post is refused.

use super::{Error, ErrorKind};

/// The reason why a request was not posted, in place of the errno of `ibv_post_send` or
/// `ibv_post_recv`. The queue is unchanged, and stays usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// The queue already holds as many requests as its depth.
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
        /// The length of the data, in bytes.
        len: usize,
        /// The QP's inline limit, in bytes.
        max: usize,
    },
    /// The list has more entries than the queue was built for.
    #[error("{count} SGEs are above the limit of {max}: build the queue with more")]
    TooManySges {
        /// The number of SGEs in the list.
        count: usize,
        /// The most SGEs that the queue takes.
        max: usize,
    },
    /// The layout has more pieces than the indirect key or the QP was built for.
    #[error("{count} pieces are above the limit of {max}: make the key and the QP with more")]
    TooManyPieces {
        /// The number of pieces in the layout.
        count: usize,
        /// The smaller of the indirect key's limit and the QP's.
        max: usize,
    },
    /// A datagram must fit in one packet.
    #[error("a datagram of {len} bytes is above the MTU of {mtu}: split it")]
    AboveMtu {
        /// The length of the data, in bytes.
        len: u64,
        /// The MTU in bytes.
        mtu: u32,
    },
    /// The message is longer than the port carries.
    #[error("a message of {len} bytes is above the port's limit of {max}: split it")]
    MessageTooLong {
        /// The length of the data, in bytes.
        len: u64,
        /// The port's limit, in bytes.
        max: u32,
    },
    /// The QP is not connected yet, or has failed.
    #[error("{}", .0.refusal())]
    WrongState(QpState),
    /// The access runs past the end of a region or buffer, local or remote.
    #[error("{len} bytes do not fit in the {room} that the region or buffer has left")]
    OutOfBounds {
        /// The length of the access, in bytes.
        len: u64,
        /// The number of bytes from the start of the access to the end of the memory.
        room: u64,
    },
    /// The address of an atomic access is not a multiple of its size.
    #[error("an atomic access needs an address that is a multiple of its size")]
    Misaligned,
    /// The buffer, region or destination (AH) belongs to another PD.
    #[error("the memory or destination belongs to another protection domain than the queue")]
    WrongDomain,
    /// The QP was built to share another BlueFlame register.
    #[error("the QP shares another BlueFlame register: ring it on the one that it was built with")]
    WrongRegister,
    /// The request is invalid, for the reason given.
    #[error("{0}")]
    Invalid(&'static str),
    /// The [manager](crate::cross_channel::Manager) has no such QP.
    #[error("QP {qpn:#x} is not managed here: use the number that manage gave")]
    NotManaged {
        /// The QP number that the caller passed.
        qpn: u32,
    },
    /// A step enables more requests than its queue holds back.
    #[error("cannot enable {count} request(s) when {held} are held: post them first")]
    NotHeld {
        /// The number of requests to enable.
        count: usize,
        /// The number of held requests that no earlier step enables.
        held: usize,
    },
    /// The device or the queue does not support the request.
    #[error("{0}")]
    Unsupported(&'static str),
}

impl PostError {
    /// Returns whether the same request can succeed after polling.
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

/// The state of a QP as far as polling has shown it: a coarser `enum ibv_qp_state`.
#[doc(alias = "ibv_qp_state")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// The QP is connected or needs no connection, and accepts all requests (RTS).
    Ready,
    /// The QP accepts receives, and waits to be connected (INIT).
    Unconnected,
    /// A completion reported an error, or the QP was aborted. Only a reset makes it usable (ERR).
    Failed,
}

impl QpState {
    /// Returns 0 for `Ready`, and for the other states a value above every sequence number.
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
