//! The emulator, judged by programs on upstream libibverbs and libmlx5.

mod cross_channel;
mod devx;
mod errors;
mod events;
mod faults;
mod harness;
mod harsh;
mod memory;
mod multicast;
mod offloads;
mod operations;
mod paging;
mod pair;
mod raw;
mod rdma_cm;
mod rules;
mod setups;
mod signals;
mod sysfs;
mod traits;
mod ucx;
mod upstream;
mod xrc;
