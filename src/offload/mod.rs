//! What mlx5 does beyond plain verbs, built on the QPs and CQs of the layers below.

mod capability;
pub mod cross_channel;
mod dc;
mod ethernet;
pub mod tag_matching;
mod umr;

pub use dc::{DcTarget, DcTargetBuilder};
pub use ethernet::{Flow, FlowRule, Frame, Frames};
pub use umr::{Change, IndirectKey, Layout, MemoryKey, Strided, Window};
