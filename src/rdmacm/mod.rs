//! Connecting RC QPs by IP address, through the kernel's connection manager. It needs the `rdmacm`
//! feature, and loads librdmacm at run time.
//!
//! Either end may be any program that uses `rdma_connect` or `rdma_accept`. The address decides the
//! device, so each end learns that first, then makes a QP there, posts receives and connects it.
//!
//! ```no_run
//! use std::time::Duration;
//! use mlx5_direct::Device;
//! use mlx5_direct::rdmacm::Connector;
//!
//! let timeout = Duration::from_secs(5);
//! let connector = Connector::resolve("192.0.2.7:7471".parse()?, timeout)?;
//! let device = Device::open(connector.device())?;
//! let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(256)?);
//! let mut qp = pd.rc(&cq).route(connector.route()).build()?;
//! let connection = connector.connect(&mut qp, b"", timeout)?;
//!
//! qp.send().inline(b"hello")?;
//! qp.drain(&mut cq, timeout, drop)?;
//! connection.disconnect(&mut qp, timeout)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The manager chooses the GID, partition, service level, MTU and PSNs, whatever the QP was built
//! with. The QP's timers stay its own, each read depth is the smaller of the two ends', and the
//! traffic class is that of the QP that connects.
//!
//! Private data arrives padded with zeros to the size of its message, so give it a length of its own.

mod connection;
mod connector;
mod endpoint;
mod listener;

pub use connection::Connection;
pub use connector::Connector;
pub use listener::{Incoming, Listener};

/// The most private data that [`Connector::connect`] carries.
pub const MAX_CONNECT_DATA: usize = 56;
/// The most private data that [`Incoming::accept`] carries.
pub const MAX_ACCEPT_DATA: usize = 196;
/// The most private data that [`Incoming::reject`] carries.
pub const MAX_REJECT_DATA: usize = 148;
