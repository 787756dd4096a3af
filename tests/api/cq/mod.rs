//! Sizing, polling and waiting on completion queues.

mod capacity;
pub(crate) mod completions;
mod polling;
mod sizes;
mod sleeping;
