//! The driver's behaviour, through its public API alone.
//!
//! A case is a function of a [`Rig`](mlx5_testkit::driver::Rig), and has up to three variants:
//!
//! | Test | Back end | Device |
//! |---|---|---|
//! | `CASE::direct` | direct | the emulator |
//! | `CASE::verbs` | verbs | the emulator |
//! | `CASE::softroce` | verbs | the kernel's Soft-RoCE, which `make test` runs in a VM |
//!
//! Each variant also fails if it leaks a descriptor. On the emulator, it fails if it leaks a verbs
//! object or breaks a rule of the hardware.

mod cq;
mod device;
mod features;
mod lifecycle;
mod memory;
mod offloads;
mod receive;
mod send;

#[global_allocator]
static ALLOCATOR: mlx5_testkit::heap::Counting = mlx5_testkit::heap::Counting;
