//! Active messages, tagged messages and one-sided arrays on [`mlx5_direct`].
//!
//! Each layer is built on the one below it in this table, and can be used without those above it.
//!
//! | Module | Start from | For |
//! |---|---|---|
//! | [`job`] | [`Job`](job::Job) | (experimental) ranks under mpirun, srun or torchrun, and memory that all can reach |
//! | [`messages`] | [`Messenger`](messages::Messenger) | tagged sends and receives of any length |
//! | [`links`] | [`Worker`](links::Worker) | active messages, puts, gets and atomics over RC, DC and UD |

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

mod error;
mod hint;

pub mod links;
// Blocking waits, for the two layers above.
mod wait;

pub mod messages;

pub mod job;

pub use error::{Error, ErrorKind, Result};
