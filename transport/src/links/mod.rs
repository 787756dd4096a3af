//! Links: one interface over RC, DC, reliable UD and a loopback.
//!
//! A [`Worker`] owns the queues, and reaches each peer through one [`Endpoint`]. Calls never wait,
//! and [`Worker::progress`] reports their results as [`Event`]s.
//!
//! ```no_run
//! use mlx5_transport::links::{Event, Worker, WorkerAddress};
//!
//! # fn ping(peer: WorkerAddress) -> mlx5_transport::Result<()> {
//! let pd = mlx5_direct::Device::open_default()?.protection_domain()?;
//! let mut worker = Worker::builder().build(&pd)?;
//! let endpoint = worker.connect(&peer)?;
//! worker.send(endpoint, 1, 0, b"ping")?;
//! worker.close(endpoint, 0)?;
//!
//! let mut closed = false;
//! while !closed {
//!     worker.progress(|_, event| closed |= matches!(event, Event::Closed { .. }));
//! }
//! # Ok(())
//! # }
//! ```

// What the application passes in and gets back.
mod error;
mod memory;

// The memory that peers can make a worker hold.
pub(crate) mod budget;

// The formats of addresses and packets.
mod wire;

// One connection's handshake, credits and retransmission, with no I/O.
mod protocol;

mod event;
mod settings;

// The device's queues, and what each kind of link needs of them.
mod lane;

// One endpoint's requests and packets.
mod endpoint;

// The public calls, and the progress loop over all endpoints.
mod worker;

#[cfg(any(test, fuzzing))]
pub mod simulation;

pub use error::LinkError;
pub use event::{Counters, Event, Message};
pub use memory::{MemoryId, Piece, Registered, Span};
pub use settings::WorkerBuilder;
pub use wire::MAX_SHORT;
pub use wire::address::{Link, WorkerAddress};
pub use wire::id::Endpoint;
pub use wire::packet::Atomic;
pub use worker::Worker;
pub use worker::thread::{Progress, ProgressThread};

/// Compiles the snippets of the transport's page.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/transport/links.md")]
struct Snippets;
