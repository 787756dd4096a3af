//! Why a call or a request failed.

use std::time::Duration;

use super::pattern::Envelope;
use crate::links::{LinkError, Worker};

pub(super) type Result<T, E = MessageError> = std::result::Result<T, E>;

/// The reason why a call was refused, or why a request ended without its message.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MessageError {
    /// The message was longer than the receive, which holds its first bytes. The send still
    /// succeeds.
    #[error(
        "a message of {} bytes was cut to the {room} that its receive had room for: probe for its length first",
        envelope.len()
    )]
    Truncated {
        /// The message as it was sent.
        envelope: Envelope,
        /// The number of bytes that the receive kept.
        room: usize,
    },
    /// The request was cancelled.
    #[error("the request was cancelled")]
    Cancelled,
    /// The peer broke the protocol, and its endpoint was aborted.
    #[error("the peer was cut off, because it sent {0}")]
    Protocol(&'static str),
    /// The endpoint has ended: its peer died, or either side closed it.
    #[error(transparent)]
    Link(#[from] LinkError),
    /// The local device has failed.
    #[error(transparent)]
    Device(#[from] crate::error::Error),
    /// A wait timed out. The request that it waited for carries on.
    #[error("not finished after {0:?}: wait again, or check that the peer makes progress")]
    TimedOut(Duration),
    /// The request's outcome was already taken, or the request was detached, or is another
    /// messenger's.
    #[error("no such request: it was detached, or its outcome has already been taken")]
    UnknownRequest,
    /// An argument or a setting is out of range.
    #[error("{0}")]
    Invalid(String),
}

impl MessageError {
    /// The error for an endpoint of `worker` that has ended.
    pub(super) fn of(worker: &Worker, cause: LinkError) -> Self {
        match (cause, worker.failure()) {
            (LinkError::Device(_), Some(failure)) => Self::Device(failure.clone()),
            _ => Self::Link(cause),
        }
    }
}
