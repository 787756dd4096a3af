//! The errors of the data path.

use mlx5_direct::Status;

use crate::error::{Error, ErrorKind};

/// The reason why a call was refused, or why an endpoint ended. A refused call has sent nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// There are no resources now, the endpoint is still connecting, or the copies of waiting sends
    /// are at [their limit](super::WorkerBuilder::max_copied). Only this error is worth a retry.
    #[error("there are no resources for it now: call progress and try again")]
    Busy,
    /// The payload is longer than this kind of send takes.
    #[error("{len} bytes are above the limit of {max} for this kind of send: split them")]
    TooLong {
        /// The length of the payload, in bytes.
        len: usize,
        /// The most bytes that this kind of send takes.
        max: usize,
    },
    /// A range runs past the end of its region, local or remote.
    #[error("the range runs past the end of its region")]
    OutOfBounds,
    /// The address of an atomic is not a multiple of 8.
    #[error("an atomic needs an address that is a multiple of 8")]
    Misaligned,
    /// The memory is not attached, or does not suit the request.
    #[error(
        "the memory is not attached, is of another protection domain, is frozen and cannot be \
         filled, or is opaque and needs an open endpoint on RC or DC"
    )]
    BadMemory,
    /// One side closed the endpoint, or dropped its worker.
    #[error("the endpoint has been closed")]
    Closed,
    /// The peer was silent for the whole [time-out](super::WorkerBuilder::timeout).
    #[error(
        "the peer was silent for the whole time-out: it is gone, out of reach, or computes \
         without a progress thread"
    )]
    TimedOut,
    /// The peer has aborted the connection, or does not know it.
    #[error("the peer has given the connection up: connect again")]
    Reset,
    /// The peer did not accept the connection.
    #[error(
        "the peer refused to connect: it has no link in common with us or no endpoint left, \
         or the address is of an earlier worker"
    )]
    Refused,
    /// This side [aborted](super::Worker::abort) the endpoint.
    #[error("the endpoint was aborted")]
    Aborted,
    /// The peer sent what the protocol forbids.
    #[error("the peer broke the protocol")]
    Protocol,
    /// A put, get or atomic had a wrong rkey, or its MR's range or access flags did not allow it.
    #[error("the rkey is stale, or its memory region lacks the range or the access flag")]
    RemoteAccess,
    /// The worker's RoCE GID moved to another index, which RC and DC cannot follow.
    #[error("the port's GID has moved, as when its network interface restarts: connect again")]
    GidMoved,
    /// The device failed a request, or has failed as a whole.
    #[error("the device failed a request: {}", .0.hint())]
    Device(Status),
}

impl From<Status> for LinkError {
    fn from(status: Status) -> Self {
        match status {
            Status::RemoteAccess => Self::RemoteAccess,
            // The device retries for the whole time-out.
            Status::RetryExceeded => Self::TimedOut,
            status => Self::Device(status),
        }
    }
}

impl From<LinkError> for Error {
    fn from(error: LinkError) -> Self {
        Self::new(error.kind(), error)
    }
}

impl LinkError {
    pub(crate) fn kind(self) -> ErrorKind {
        use LinkError::*;
        match self {
            Busy => ErrorKind::Limit,
            TooLong { .. } | OutOfBounds | Misaligned | BadMemory => ErrorKind::InvalidInput,
            TimedOut => ErrorKind::TimedOut,
            GidMoved => ErrorKind::Device,
            Closed | Reset | Refused | Aborted | Protocol | RemoteAccess | Device(_) => {
                ErrorKind::PeerFailed
            }
        }
    }

    /// Whether the error means that the endpoint has ended, and not that the call was wrong.
    pub(crate) fn ends_endpoint(self) -> bool {
        !matches!(self.kind(), ErrorKind::Limit | ErrorKind::InvalidInput)
    }
}
