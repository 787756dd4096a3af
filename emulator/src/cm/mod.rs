//! The kernel's RDMA connection manager, as librdmacm sees it through `/dev/infiniband/rdma_cm`.
//!
//! It holds both ends of every connection, so it sends no packet: a message arrives at once if
//! its path works, and is lost if not. It never touches a QP, since librdmacm moves those itself.
//! Like the NIC it makes no system call, and its timers follow the NIC's clock.

// The formats.
mod abi;
mod address;

// Which port an address leads to, and the path between two ports.
mod route;

// IDs, their events and their timers.
mod state;

// Binding, listening and resolving; connecting and disconnecting; multicast groups.
mod bind;
mod connection;
mod multicast;

// What a program may ask about an ID.
mod query;

mod commands;

#[cfg(test)]
mod tests;

pub(crate) use commands::Caller;
pub(crate) use route::Host;
pub(crate) use state::{Cm, Notice};
