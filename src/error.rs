//! Errors of set-up, and refusals of the data path.

use std::fmt::{self, Display};
use std::io;

use crate::sys::os;
use crate::{Buffer, Failure, QpState};

/// The result of a set-up call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A library of rdma-core is not installed, or is too old.
    MissingLibrary,
    /// There is no such device, port, GID or listener.
    NotFound,
    /// The port is not active.
    PortDown,
    /// The device or the back end lacks the feature.
    Unsupported,
    /// An argument is out of range, or does not fit with another.
    InvalidInput,
    /// More was asked for than the device, a CQ or a quota allows.
    Limit,
    /// Memory could not be had or pinned, usually because of `RLIMIT_MEMLOCK`.
    OutOfMemory,
    /// The QP is not in the state that the call needs.
    WrongState,
    /// The QP has failed; [`Error::failure`] gives the first cause.
    Failed,
    /// A wait ran out of time.
    TimedOut,
    /// The peer said no to a connection by IP address.
    Rejected,
    /// The kernel or the device refused; [`Error::raw_os_error`] gives the errno.
    Os,
}

/// An error outside the data path. Its message names the cause and, where there is one, the cure.
///
/// `?` makes one of a [`PostError`], a [`Refused`] or a [`Failure`] too.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
// Boxed, so that a `Result` that may hold one stays small.
pub struct Error(Box<Details>);

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { kind, message, errno, failure, private_data } = &*self.0;
        f.debug_struct("Error")
            .field("kind", kind)
            .field("message", message)
            .field("errno", errno)
            .field("failure", failure)
            .field("private_data", private_data)
            .finish()
    }
}

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    errno: Option<i32>,
    failure: Option<Failure>,
    private_data: Option<Box<[u8]>>,
}

impl Error {
    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The errno behind it, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }

    /// The failed completion behind it, if there is one.
    pub fn failure(&self) -> Option<Failure> {
        self.0.failure
    }

    /// What a peer sent with its [rejection](ErrorKind::Rejected), padded with zeros.
    pub fn private_data(&self) -> Option<&[u8]> {
        self.0.private_data.as_deref()
    }

    #[cfg(feature = "rdmacm")]
    pub(crate) fn with_private_data(self, data: Vec<u8>) -> Self {
        self.with(|details| details.private_data = Some(data.into()))
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details { kind, message, errno: None, failure: None, private_data: None }))
    }

    fn with(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(&mut self.0);
        self
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn failed(failure: Failure, message: String) -> Self {
        Self::new(ErrorKind::Failed, message).with(|details| details.failure = Some(failure))
    }

    /// `action` completes "cannot ...".
    pub(crate) fn os(action: impl Display, error: io::Error) -> Self {
        let errno = error.raw_os_error();
        let kind = match errno {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS) => ErrorKind::Unsupported,
            Some(libc::ENOMEM) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Os,
        };
        Self::new(kind, format!("cannot {action}: {error}")).with(|details| details.errno = errno)
    }

    /// As [`Error::os`], for a call that pins about `bytes` of memory.
    pub(crate) fn pinning(action: impl Display, bytes: usize, error: io::Error) -> Self {
        let error = Self::os(action, error);
        // A limit of zero gives EPERM.
        if !matches!(error.0.errno, Some(libc::ENOMEM | libc::EPERM)) {
            return error;
        }
        let cause = match os::locked_memory_limit() {
            Some(limit) => format!(
                "RLIMIT_MEMLOCK is {limit} bytes for the whole process: raise it with `ulimit -l`, \
                 or LimitMEMLOCK= in a systemd unit"
            ),
            None => {
                "RLIMIT_MEMLOCK is unlimited, so the host or the device is out of resources".into()
            }
        };
        let error =
            error.note(format_args!("it needs {bytes} bytes of locked memory, and {cause}"));
        error.with(|details| details.kind = ErrorKind::OutOfMemory)
    }

    pub(crate) fn note(self, note: impl Display) -> Self {
        self.with(|details| details.message = format!("{}; {note}", details.message))
    }
}

/// Refuses a setting above what `owner` allows.
pub(crate) fn at_most<T>(setting: &str, value: T, max: T, owner: impl Display) -> Result<T>
where
    T: PartialOrd + Display,
{
    if value > max {
        let message =
            format!("{setting} is {value}, but {owner} allows at most {max}: ask for less");
        return Err(Error::new(ErrorKind::Limit, message));
    }
    Ok(value)
}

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

/// A [`PostError`], with the buffers that the refused call had taken.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    error: PostError,
    buffer: Option<Buffer>,
}

impl Refused {
    #[inline]
    pub(crate) fn new(error: PostError, buffer: Option<Buffer>) -> Self {
        Self { error, buffer }
    }

    /// Why the call was refused.
    pub fn error(&self) -> PostError {
        self.error
    }

    /// Takes the buffer back. Several come [linked](Buffer::link), in the order of posting.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// For the refusal of a call that took no buffer, so that there is none to drop.
    #[inline(always)]
    pub(crate) fn into_error(self) -> PostError {
        debug_assert!(self.buffer.is_none());
        std::mem::ManuallyDrop::new(self).error
    }

    /// Puts `earlier` before the buffers that it holds.
    pub(crate) fn after(self, earlier: Option<Buffer>) -> Self {
        Self { buffer: Buffer::join(earlier, self.buffer), ..self }
    }
}

impl From<PostError> for Refused {
    #[inline]
    fn from(error: PostError) -> Self {
        Self::new(error, None)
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

/// Drops the buffers.
impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}

impl From<Failure> for Error {
    #[cold]
    fn from(failure: Failure) -> Self {
        Self::failed(failure, failure.to_string())
    }
}
