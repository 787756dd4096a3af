//! The public interface: starting an emulator, and controlling it from a program under it.

pub(crate) mod emulator;
mod harness;
pub(crate) mod nic;
