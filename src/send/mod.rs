//! The send queue: building WQEs in the ring, and ringing them.

mod chain;
mod operations;
mod queue;
mod request;
pub(crate) mod wqe;

pub use chain::Chain;
pub(crate) use queue::{Doorbell, SendLimits, SendQueue, SendRing};
pub use request::{Request, kind};
pub(crate) use wqe::Poster;
