//! Error codes, and the message of each thread's last failure.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use mlx5_direct::{Error, ErrorKind, PostError};

/// An argument is null or out of range, or does not fit with another.
pub const MLX5D_ERR_INVALID: c_int = -1;
/// The queue, or a CQ with credits, is full. Ring, poll and try again.
pub const MLX5D_ERR_FULL: c_int = -2;
/// The batch does not fit, and no completion is due that would make room. Split it, or drain.
pub const MLX5D_ERR_BATCH_TOO_LONG: c_int = -3;
/// There is more inline data than the QP's max_inline.
pub const MLX5D_ERR_INLINE_TOO_LONG: c_int = -4;
/// The list has more entries than the queue was made for.
pub const MLX5D_ERR_TOO_MANY_SGES: c_int = -5;
/// The message is longer than the port carries, or a datagram longer than the MTU.
pub const MLX5D_ERR_MESSAGE_TOO_LONG: c_int = -6;
/// The QP is not in the state that the call needs.
pub const MLX5D_ERR_WRONG_STATE: c_int = -7;
/// The QP has failed.
pub const MLX5D_ERR_FAILED: c_int = -8;
/// The device, the back end, the transport or this release lacks the feature.
pub const MLX5D_ERR_UNSUPPORTED: c_int = -9;
/// More was asked for than the device or a CQ allows.
pub const MLX5D_ERR_LIMIT: c_int = -10;
/// Memory could not be pinned, usually because of RLIMIT_MEMLOCK.
pub const MLX5D_ERR_NO_MEMORY: c_int = -11;
/// There is no such device, port or GID.
pub const MLX5D_ERR_NOT_FOUND: c_int = -12;
/// The port is not active.
pub const MLX5D_ERR_PORT_DOWN: c_int = -13;
/// libibverbs or libmlx5 is not installed, or is too old.
pub const MLX5D_ERR_MISSING_LIBRARY: c_int = -14;
/// A wait ran out of time.
pub const MLX5D_ERR_TIMED_OUT: c_int = -15;
/// The kernel or the device refused. The message has the errno.
pub const MLX5D_ERR_OS: c_int = -16;
/// A bug in this library. Do not use the call's handles again.
pub const MLX5D_ERR_INTERNAL: c_int = -17;

/// What a code means, as a static string.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_strerror(code: c_int) -> *const c_char {
    let text = match code {
        0.. => c"success",
        MLX5D_ERR_INVALID => c"invalid argument",
        MLX5D_ERR_FULL => c"the queue is full",
        MLX5D_ERR_BATCH_TOO_LONG => c"the batch is too long",
        MLX5D_ERR_INLINE_TOO_LONG => c"too much inline data",
        MLX5D_ERR_TOO_MANY_SGES => c"too many SGEs",
        MLX5D_ERR_MESSAGE_TOO_LONG => c"the message is too long",
        MLX5D_ERR_WRONG_STATE => c"the QP is in the wrong state",
        MLX5D_ERR_FAILED => c"the QP has failed",
        MLX5D_ERR_UNSUPPORTED => c"not supported",
        MLX5D_ERR_LIMIT => c"above a limit",
        MLX5D_ERR_NO_MEMORY => c"out of memory",
        MLX5D_ERR_NOT_FOUND => c"not found",
        MLX5D_ERR_PORT_DOWN => c"the port is down",
        MLX5D_ERR_MISSING_LIBRARY => c"an RDMA library is missing",
        MLX5D_ERR_TIMED_OUT => c"timed out",
        MLX5D_ERR_OS => c"the kernel or the device refused",
        MLX5D_ERR_INTERNAL => c"internal error",
        _ => c"unknown error",
    };
    text.as_ptr()
}

/// The cause and the fix of this thread's last failure, or "" if it has had none. The string lasts
/// until the thread's next failure, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_last_error() -> *const c_char {
    let text = LAST.try_with(|last| {
        let Last { cause, text } = &mut *last.borrow_mut();
        let message = cause.take().map(|cause| match cause {
            Cause::Post(error, None) => error.to_string(),
            Cause::Post(error, Some(index)) => format!("sends[{index}]: {error}"),
            Cause::Text(text) => text.replace('\0', "\\0"),
        });
        if let Some(message) = message {
            *text = CString::new(message).unwrap_or_default();
        }
        text.as_ptr()
    });
    text.unwrap_or(c"".as_ptr())
}

/// A `PostError` is formatted only on demand, so that a full queue costs no allocation.
enum Cause {
    /// With the request's place in its batch.
    Post(PostError, Option<usize>),
    Text(Cow<'static, str>),
}

#[derive(Default)]
struct Last {
    cause: Option<Cause>,
    text: CString,
}

thread_local!(static LAST: RefCell<Last> = RefCell::default());

/// The code of a failure whose cause is in `LAST`.
pub(crate) struct Code(c_int);

pub(crate) type Result<T = ()> = std::result::Result<T, Code>;

impl Code {
    fn record(code: c_int, cause: Cause) -> Self {
        // A thread that is ending keeps no message.
        let _ = LAST.try_with(|last| last.borrow_mut().cause = Some(cause));
        Self(code)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn new(code: c_int, text: impl Into<Cow<'static, str>>) -> Self {
        Self::record(code, Cause::Text(text.into()))
    }

    pub(crate) fn invalid(text: impl Into<Cow<'static, str>>) -> Self {
        Self::new(MLX5D_ERR_INVALID, text)
    }

    /// Adds the index of the refused request, within its batch, to the last message.
    #[cold]
    #[inline(never)]
    pub(crate) fn at(self, index: usize) -> Self {
        let _ = LAST.try_with(|last| {
            if let Some(Cause::Post(_, at)) = &mut last.borrow_mut().cause {
                *at = Some(index);
            }
        });
        self
    }
}

/// Returns MLX5D_ERR_INVALID, with a formatted message, unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $message:literal) => {
        if !$condition {
            return Err($crate::error::Code::invalid(format!($message)));
        }
    };
}

pub(crate) use ensure;

impl From<Error> for Code {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::MissingLibrary => MLX5D_ERR_MISSING_LIBRARY,
            ErrorKind::NotFound => MLX5D_ERR_NOT_FOUND,
            ErrorKind::PortDown => MLX5D_ERR_PORT_DOWN,
            ErrorKind::Unsupported => MLX5D_ERR_UNSUPPORTED,
            ErrorKind::InvalidInput => MLX5D_ERR_INVALID,
            ErrorKind::Limit => MLX5D_ERR_LIMIT,
            ErrorKind::OutOfMemory => MLX5D_ERR_NO_MEMORY,
            ErrorKind::WrongState => MLX5D_ERR_WRONG_STATE,
            ErrorKind::Failed => MLX5D_ERR_FAILED,
            ErrorKind::TimedOut => MLX5D_ERR_TIMED_OUT,
            _ => MLX5D_ERR_OS,
        };
        Self::new(code, error.to_string())
    }
}

impl From<PostError> for Code {
    #[cold]
    #[inline(never)]
    fn from(error: PostError) -> Self {
        let code = match error {
            PostError::Full | PostError::CqFull => MLX5D_ERR_FULL,
            PostError::ChainTooLong => MLX5D_ERR_BATCH_TOO_LONG,
            PostError::InlineTooLong { .. } => MLX5D_ERR_INLINE_TOO_LONG,
            PostError::TooManySges { .. } => MLX5D_ERR_TOO_MANY_SGES,
            PostError::AboveMtu { .. } | PostError::MessageTooLong { .. } => {
                MLX5D_ERR_MESSAGE_TOO_LONG
            }
            PostError::WrongState(_) => MLX5D_ERR_WRONG_STATE,
            PostError::Unsupported(_) => MLX5D_ERR_UNSUPPORTED,
            _ => MLX5D_ERR_INVALID,
        };
        Self::record(code, Cause::Post(error, None))
    }
}

/// Runs the body of a call that returns a count, and keeps a panic from reaching C.
#[inline(always)]
pub(crate) fn counting(body: impl FnOnce() -> Result<usize>) -> c_int {
    let call = || body().map_or_else(|code| code.0, |count| count as c_int);
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| {
        Code::new(MLX5D_ERR_INTERNAL, "mlx5-direct has a bug: report what it printed on stderr").0
    })
}

/// As [`counting`], for a call that returns 0.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result) -> c_int {
    counting(|| body().map(|()| 0))
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("a bug")), MLX5D_ERR_INTERNAL);
        // SAFETY: the string lasts until the next failure.
        let message = unsafe { CStr::from_ptr(mlx5d_last_error()) };
        assert!(message.to_string_lossy().contains("has a bug"));
    }
}
