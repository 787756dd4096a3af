//! Small helpers with no RDMA in them.

mod flags;
mod hint;
mod sync;

pub(crate) use flags::flags;
pub(crate) use hint::{cold, refuse};
pub(crate) use sync::{Deadline, lock};
