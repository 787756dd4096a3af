//! Errors of set-up, refused posts and failed completions.

mod failure;
mod operation;
mod post;

use std::fmt::{self, Display};
use std::io;

pub(crate) use failure::GENERAL;
pub use failure::{Failure, Status};
pub use operation::Operation;
pub use post::{PostError, QpState};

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
    /// A setting exceeds what the device, a CQ or a quota allows.
    Limit,
    /// Memory could not be allocated or pinned, usually because of `RLIMIT_MEMLOCK`.
    OutOfMemory,
    /// The QP is not in the state that the call needs.
    WrongState,
    /// The QP has failed; [`Error::failure`] returns the first cause.
    Failed,
    /// A wait timed out.
    TimedOut,
    /// The peer rejected a connection by IP address.
    Rejected,
    /// The kernel or the device refused; [`Error::raw_os_error`] returns the errno.
    Os,
}

/// An error outside the data path. The message names the cause and, where there is one, the fix.
///
/// `?` converts a [`PostError`], a [`Refused`](crate::Refused) or a [`Failure`] into this type.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
// The details are boxed to keep every `Result` small.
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
    /// Returns the kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the errno that caused the error, if any.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }

    /// Returns the failed completion that caused the error, if any.
    pub fn failure(&self) -> Option<Failure> {
        self.0.failure
    }

    /// Returns the private data of a peer's [rejection](ErrorKind::Rejected), padded with zeros.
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

    /// Wraps an OS error. `action` completes the sentence "cannot ...".
    pub(crate) fn os(action: impl Display, error: io::Error) -> Self {
        let errno = error.raw_os_error();
        let kind = match errno {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS) => ErrorKind::Unsupported,
            Some(libc::ENOMEM) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Os,
        };
        let error = Self::new(kind, format!("cannot {action}: {error}"));
        let error = error.with(|details| details.errno = errno);
        errno.and_then(explanation).into_iter().fold(error, Self::note)
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        self.with(|details| details.kind = kind)
    }

    /// Adds the likely cause of a failed call, unless its errno has already shown the cause.
    pub(crate) fn guess(self, note: impl Display) -> Self {
        if self.0.errno.and_then(explanation).is_some() { self } else { self.note(note) }
    }

    pub(crate) fn note(self, note: impl Display) -> Self {
        self.with(|details| details.message = format!("{}; {note}", details.message))
    }
}

/// Explains an errno that means the same whatever the call was.
fn explanation(errno: i32) -> Option<&'static str> {
    Some(match errno {
        libc::EMFILE => {
            "the process is out of file descriptors: close some, or raise RLIMIT_NOFILE with \
             `ulimit -n`"
        }
        libc::ENFILE => "the system is out of file descriptors: close some, or raise fs.file-max",
        libc::EIO | libc::ENOLINK => "the device may have failed or been removed: see dmesg",
        _ => return None,
    })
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

impl From<Failure> for Error {
    #[cold]
    fn from(failure: Failure) -> Self {
        Self::failed(failure, failure.to_string())
    }
}
