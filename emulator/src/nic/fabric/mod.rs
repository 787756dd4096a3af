//! Ports, and what travels between them.

pub(crate) mod course;
pub(crate) mod faults;
pub(crate) mod frame;
pub(crate) mod message;
pub(crate) mod multicast;
pub(crate) mod port;
pub(crate) mod rss;
pub(crate) mod steering;
