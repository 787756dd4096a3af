//! A software ConnectX (mlx5) card that runs beneath upstream libibverbs and libmlx5.
//!
//! It takes the kernel's place. A seccomp filter hands it a program's uverbs calls, and it acts as
//! the NIC on the program's own rings. It needs no root, kernel module or preloaded library.
//! It is stricter than a card: breaking a hardware [`Rule`] stops the run or prints a warning.
//!
//! ```no_run
//! use mlx5_emulator::{Emulator, LinkLayer};
//!
//! // In a #[test]:
//! Emulator::new().link_layer(LinkLayer::Roce).test(|nic| {
//!     // Any verbs code finds `mlx5_0` here, and so does any program that it starts.
//!     assert!(std::process::Command::new("ibv_devinfo").status().unwrap().success());
//!     assert_eq!(nic.stats().objects.contexts, 0);
//! });
//! ```

#![warn(clippy::missing_errors_doc)]

// The layers, from the lowest up. A module uses only those declared before it.

// The settings.
mod config;

// The NIC: a deterministic state machine that makes no system call.
mod nic;

// The kernel's side of uverbs: commands, handles and events. It owns the NIC.
mod kernel;

// The kernel's RDMA connection manager.
mod cm;

// Starts a program, and hands its system calls to `kernel` and `cm`. All `unsafe` is here.
mod linux;

// `Emulator`, and the `Nic` handle through which a test controls it.
mod api;

#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;

pub use api::emulator::Emulator;
pub use api::nic::{Nic, is_emulated};
pub use config::{Atomics, Feature, Gid, LinkLayer};
pub use linux::control::ENV_VAR;
pub use linux::error::Error;
pub use nic::fabric::faults::Fault;
pub use nic::rules::{Breach, Rule};
pub use nic::stats::{Objects, Stats};
