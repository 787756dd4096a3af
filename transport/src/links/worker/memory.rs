//! Attaching memory to a worker.

use mlx5_direct::{Region, Shared};

use super::Worker;
use crate::links::error::LinkError;
use crate::links::memory::{MemoryId, Registered};

/// Memory.
impl Worker {
    /// Attaches a region for requests to use. Peers can reach it on every link, as far as its
    /// [`Access`](mlx5_direct::Access) allows, with the rkey and address that its `remote` returns.
    ///
    /// A region of another protection domain fails with [`LinkError::BadMemory`] wherever it is
    /// used.
    pub fn attach(&mut self, region: impl Into<Registered>) -> MemoryId {
        self.core.memory.insert(region.into(), &self.core.queues.pd)
    }

    /// Returns a region, or [`LinkError::Busy`] while a request uses it. Peers on RC and DC keep
    /// their access until the region is dropped.
    pub fn detach(&mut self, id: MemoryId) -> Result<Registered, LinkError> {
        self.core.memory.remove(id)
    }

    /// An attached region.
    #[inline]
    pub fn memory(&self, id: MemoryId) -> Option<&Registered> {
        self.core.memory.region(id)
    }

    /// An attached region, if it is a shared one, to copy out of.
    #[inline]
    pub fn shared(&self, id: MemoryId) -> Option<&Region<Shared>> {
        match self.memory(id)? {
            Registered::Shared(region) => Some(region),
            _ => None,
        }
    }

    /// An attached region, if it is a shared one, to copy into. To replace the region,
    /// [`detach`](Self::detach) it, because requests and rkeys were checked against this one.
    #[inline]
    pub fn shared_mut(&mut self, id: MemoryId) -> Option<&mut Region<Shared>> {
        self.core.memory.shared_mut(id)
    }
}
