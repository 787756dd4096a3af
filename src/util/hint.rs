//! Hints to the compiler.

/// Marks the path that calls it as rare, so that the common one falls through and keeps its registers.
#[cold]
#[inline(always)]
pub(crate) const fn cold() {}

/// An `Err` on a rare path. Otherwise the common path may be made to prepare its fields.
#[inline(always)]
pub(crate) const fn refuse<T, E>(error: E) -> Result<T, E> {
    cold();
    Err(error)
}
