//! Host memory that the device also reads or writes: rings and doorbell records.
//!
//! Constructing a view is unsafe. Using one is safe, since every offset is reduced to the ring.

#![allow(unsafe_code)]

mod copy;
mod cq_ring;
mod record;
mod ring;
#[cfg(test)]
mod tests;

pub(crate) use copy::{copy_in, copy_out, copy_short};
pub(crate) use cq_ring::{CqRing, CqeRef};
pub(crate) use record::DoorbellRecord;
pub(crate) use ring::{Ring, Segment};
