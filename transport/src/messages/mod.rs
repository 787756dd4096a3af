//! Tagged messages of any length, matched in software by MPI's rules.
//!
//! A [`Messenger`] sits on a [`Worker`](crate::links::Worker). Memory moves into a request or is
//! copied, so no call borrows beyond its return.
//!
//! ```
//! use std::time::Duration;
//! use mlx5_transport::links::Worker;
//! use mlx5_transport::messages::{Messenger, Pattern};
//!
//! # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
//! let pd = mlx5_direct::Device::open_default()?.protection_domain()?;
//! let mut messenger = Messenger::new(Worker::builder().build(&pd)?);
//! let peer = messenger.connect(&messenger.address())?; // here, itself
//!
//! let receive = messenger.recv(Pattern::tag(7).source(peer), vec![0; 64]);
//! if let Some(send) = messenger.send(peer, 7, b"hello")? {
//!     messenger.detach(send);
//! }
//! assert_eq!(messenger.wait(receive, Duration::from_secs(30))?.into_vec()?, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// What the application passes in and gets back.
mod pattern;

mod error;

mod data;

// Packets, and the links that carry them.
mod link_layer;
mod packet;

// State.
mod list;
mod request;

mod matcher;
mod peer;

// The protocols, and the public calls on them.
mod engine;
mod messenger;

mod builder;

#[cfg(any(test, fuzzing))]
pub mod model;

pub use builder::MessengerBuilder;
pub use data::Data;
pub use error::MessageError;
pub use messenger::Messenger;
pub use pattern::{Envelope, Pattern};
pub use request::{Completed, Request, Sent};

/// Compiles the snippets of the manual's page.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/transport/messages.md")]
struct Snippets;
