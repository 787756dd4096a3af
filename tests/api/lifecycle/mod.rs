//! A queue's life: threads, inspection, failure and teardown.

mod dead_device;
mod failures;
mod inspection;
mod races;
mod teardown;
mod threads;
