//! DMA to and from programs' memory, and the keys that allow it.

pub(crate) mod access;
pub(crate) mod dma;
pub(crate) mod indirect;
pub(crate) mod keys;
