//! The NIC: every device of the fabric, as one deterministic state machine.
//!
//! It makes no system call and reads no clock. It sees programs through DMA and its UAR pages, does
//! nothing between calls, and leaves events and rule violations for its owner to collect.

// Object tables, the hardware rules, and counters.
pub(crate) mod rules;
pub(crate) mod stats;
pub(crate) mod table;

// DMA, and the keys that allow it.
pub(crate) mod memory;

// Ports, and what travels between them.
pub(crate) mod fabric;

// The state of each kind of queue.
pub(crate) mod queue;

// `Nic`, which holds all of the above, fetches WQEs on a doorbell and writes CQEs.
pub(crate) mod device;

// Cross-channel, raw Ethernet and tag matching.
mod offload;

// The requester and the responder, which run each WQE or hand it to an offload.
mod transport;

// Which QP runs next, and when timers fire.
mod scheduler;
