//! The offloads to which the requester and the responder hand a WQE or a message.

pub(super) mod cross_channel;
pub(super) mod ethernet;
pub(super) mod tag_matching;
