//! What the subcommands share, from the lowest layer to the highest.

// Plumbing.
#[macro_use]
pub(crate) mod output;
pub(crate) mod pattern;
pub(crate) mod wait;

// Devices, queues and memory.
pub(crate) mod endpoint;
pub(crate) mod qp_type;

// Queues for cross-channel chains, and the flags that select a device.
pub(crate) mod cross_channel;
pub(crate) mod flags;

// The TCP connection to a peer.
pub(crate) mod socket;

// The flags, handshake and output of the two pingpong subcommands.
pub(crate) mod pingpong;
