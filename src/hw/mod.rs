//! What the CPU shares with the device: rings, doorbell records, UAR registers, and the barriers
//! that order accesses to them.
//!
//! Constructing a view is unsafe. Using one is safe, since every offset is reduced to the ring.

#![allow(unsafe_code)]

mod barrier;
mod copy;
mod cq_ring;
mod doorbell;
mod lock;
mod ring;
#[cfg(test)]
mod tests;

pub(crate) use barrier::{from_device_barrier, to_device_barrier};
pub(crate) use copy::{copy_in, copy_out, copy_short, read_as_device, write_as_device};
pub(crate) use cq_ring::{CqRing, CqeRef};
pub(crate) use doorbell::{ArmRegister, DoorbellRecord, Half, Register, Threads};
pub(crate) use lock::RegisterLock;
pub(crate) use ring::{Ring, Segment};
