//! Raw Ethernet: sending whole frames, and steering received ones to a QP.

mod flow;
mod frames;

pub use flow::{Flow, FlowRule};
pub use frames::kind::{Frame, Frames};
