//! What the CPU shares with the device: rings, doorbell records, UAR registers, and the barriers
//! that order accesses to them.
//!
//! Constructing a view is unsafe. Using one is safe, since every offset is reduced to the ring.

#![allow(unsafe_code)]
// These are for the items that `ffi` exports.
#![allow(missing_docs, missing_debug_implementations, unreachable_pub)]

mod barrier;
mod copy;
mod cq_ring;
mod doorbell;
mod lock;
mod ring;
#[cfg(test)]
mod tests;

pub use barrier::{from_device_barrier, to_device_barrier};
pub use copy::copy_short;
pub(crate) use copy::{copy_in, copy_out, read_as_device, write_as_device};
pub use cq_ring::{CqRing, CqeRef};
pub use doorbell::{ArmRegister, DoorbellRecord, Half, Register, Threads};
pub use lock::RegisterLock;
pub use ring::{Ring, Segment};
