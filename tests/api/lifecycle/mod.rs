//! A queue's life: threads, inspection, failure and teardown.

pub(crate) mod failures;
mod inspection;
pub(crate) mod teardown;
mod threads;
