//! Ownership of one verbs object.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use super::Context;

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// A live verbs object. Dropping the handle destroys the object, unless the object was adopted.
pub(super) struct Handle<T> {
    object: NonNull<T>,
    destroy: Option<Destroy<T>>,
    creator: u32,
}

// SAFETY: verbs calls may come from any thread. A thread domain leaves only posts unlocked, and the
// owning queue serialises those.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Owns the object that `create` returns. On failure `create` returns null, and may set `errno`.
    ///
    /// # Safety
    /// The object must stay valid until `destroy` is called on it.
    pub(super) unsafe fn create(
        destroy: Destroy<T>,
        create: impl FnOnce() -> *mut T,
    ) -> io::Result<Self> {
        let object = non_null(create)?;
        Ok(Self { object, destroy: Some(destroy), creator: std::process::id() })
    }

    /// # Safety
    /// `object` must outlive the handle.
    pub(super) unsafe fn adopt(object: NonNull<T>) -> Self {
        Self { object, destroy: None, creator: std::process::id() }
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub(super) fn is_adopted(&self) -> bool {
        self.destroy.is_none()
    }

    /// Returns whether this process is a forked child of the creator. The two share a descriptor,
    /// so a command from the child would act on the parent's object.
    pub(super) fn is_inherited(&self) -> bool {
        self.creator != std::process::id()
    }

    /// Destroys an object of `context` now, and returns whether the device no longer has it.
    ///
    /// # Safety
    /// The object must not be used afterwards.
    pub(super) unsafe fn destroy_in(&mut self, context: &Context) -> bool {
        // SAFETY: passed on to the caller.
        let result = unsafe { self.destroy() };
        result.is_some_and(|result| result.err().is_none_or(|error| context.is_removed(&error)))
    }

    /// Returns `None` for an object that is not ours to destroy.
    ///
    /// # Safety
    /// The object must not be used afterwards.
    unsafe fn destroy(&mut self) -> Option<io::Result<()>> {
        let destroy = self.destroy.take().filter(|_| !self.is_inherited())?;
        // SAFETY: the object is live, and `take` makes this its only destruction.
        Some(check(unsafe { destroy(self.as_ptr()) }))
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        unsafe { self.destroy() };
    }
}

/// Converts a result that is 0, an errno of either sign, or -1 with `errno` set.
pub(super) fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(last_error()),
        errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
    }
}

/// Makes a call that returns null on failure. Some providers then leave `errno` as it was.
pub(super) fn non_null<T>(call: impl FnOnce() -> *mut T) -> io::Result<NonNull<T>> {
    // SAFETY: the pointer is this thread's `errno`.
    unsafe { *libc::__errno_location() = 0 };
    NonNull::new(call()).ok_or_else(last_error)
}

pub(super) fn unsupported() -> io::Error {
    io::Error::from_raw_os_error(libc::EOPNOTSUPP)
}

fn last_error() -> io::Error {
    match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(0) => io::Error::from_raw_os_error(libc::EINVAL),
        error => error,
    }
}
