//! The loop cases, which the benchmark measures and the assembly tests trace, and the stand-in for
//! the NIC that completes their work. docs/reference/performance.md has the method.

#![allow(missing_docs, reason = "the crate is not published")]

pub mod cases;
pub mod direct;
pub mod driver;
pub mod meter;
pub mod nic;
pub mod peer;
pub mod rig;
pub mod rings;

/// The messages between two readings of the clock.
pub const ROUND: usize = 64;
/// The messages to a doorbell or a poll, in the cases that batch.
pub const BATCH: usize = 16;
