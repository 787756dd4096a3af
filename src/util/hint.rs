//! Hints to the compiler.

/// Marks the calling path as rare, so that the common path falls through and keeps its registers.
#[cold]
#[inline(always)]
pub(crate) const fn cold() {}

/// Returns an `Err` on a cold path, so that the common path does not prepare the error's fields.
#[inline(always)]
pub(crate) const fn refuse<T, E>(error: E) -> Result<T, E> {
    cold();
    Err(error)
}
