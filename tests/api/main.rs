//! The driver's behaviour, through its public API alone.
//!
//! A case is a function of a [`support::Rig`], and becomes one test for each way that it can run:
//!
//! | Test | Back end | Device |
//! |---|---|---|
//! | `CASE::direct` | direct | the emulator |
//! | `CASE::verbs` | verbs | the emulator |
//! | `CASE::softroce` | verbs | the kernel's Soft-RoCE, in a VM that boots once for all |
//!
//! Each also fails if it leaks a descriptor, or on the emulator a verbs object, or if it breaks a
//! rule of the hardware. `-- --skip softroce` leaves the VM out.

#[macro_use]
mod support;

mod cq;
mod device;
mod features;
mod lifecycle;
mod memory;
mod misuse;
mod offloads;
mod receive;
mod send;
mod soak;
