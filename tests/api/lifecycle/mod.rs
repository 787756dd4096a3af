//! A queue's life: threads, inspection, failure and teardown.

mod failures;
mod inspection;
mod races;
mod teardown;
mod threads;
