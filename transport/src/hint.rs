//! Hints to the optimiser.

/// Marks a path as rare, so that the common one falls through and keeps its registers.
#[cold]
#[inline(always)]
pub(crate) const fn cold() {}
