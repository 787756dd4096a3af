//! RC, UC, DC and UD. A requester runs a WQE, and calls the responder for its reply.

mod atomic;
pub(super) mod datagram;
mod harsh;
pub(super) mod rendezvous;
pub(super) mod requester;
mod responder;
