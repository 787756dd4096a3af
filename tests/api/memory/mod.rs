//! Memory regions, buffers and pools.

pub(crate) mod allocation;
mod pool;
mod regions;
mod zero_copy;
