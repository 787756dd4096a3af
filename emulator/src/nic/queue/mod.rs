//! The state of each kind of queue, and of the UAR pages through which programs ring them.

pub(crate) mod compression;
pub(crate) mod cq;
pub(crate) mod in_flight;
pub(crate) mod qp;
pub(crate) mod rq;
pub(crate) mod sq;
pub(crate) mod tag_list;
pub(crate) mod uar;

use crate::nic::memory::dma::Extent;

/// A queue's entries in guest memory. `count` is a power of two.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ring {
    pub memory: Extent,
    pub count: u32,
    pub stride: u32,
}

impl Ring {
    pub(crate) fn entry(&self, index: u32) -> Extent {
        let stride = u64::from(self.stride);
        self.memory.slice(u64::from(index & (self.count - 1)) * stride, stride)
    }
}
