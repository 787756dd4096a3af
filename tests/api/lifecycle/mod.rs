//! A queue's life: threads, inspection, failure and teardown.

mod failures;
mod inspection;
mod teardown;
mod threads;
