//! Memory regions, buffers and pools.

pub(crate) mod allocation;
mod on_demand;
mod pool;
mod regions;
mod zero_copy;
