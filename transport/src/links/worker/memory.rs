//! Attaching memory to a worker.

use mlx5_direct::{Region, Shared};

use super::Worker;
use crate::links::error::LinkError;
use crate::links::memory::{MemoryId, Registered};

/// These calls attach memory regions for requests and peers to use.
impl Worker {
    /// Attaches a region for requests to use. Peers can reach it on every link, as far as its
    /// [`Access`](mlx5_direct::Access) allows, with the rkey and address that its `remote` returns.
    ///
    /// A region of another protection domain fails with [`LinkError::BadMemory`] wherever it is
    /// used.
    pub fn attach(&mut self, region: impl Into<Registered>) -> MemoryId {
        self.core.memory.insert(region.into(), &self.core.queues.pd)
    }

    /// Detaches a memory region, and returns it. Peers on RC and DC keep their access until the
    /// region is dropped.
    ///
    /// # Errors
    /// [`LinkError::Busy`] while a request uses the region, and [`LinkError::BadMemory`] if it is
    /// not attached.
    pub fn detach(&mut self, id: MemoryId) -> Result<Registered, LinkError> {
        self.core.memory.remove(id)
    }

    /// Returns an attached memory region.
    #[inline]
    pub fn memory(&self, id: MemoryId) -> Option<&Registered> {
        self.core.memory.region(id)
    }

    /// Returns an attached memory region to copy out of, if it is a shared one.
    #[inline]
    pub fn shared(&self, id: MemoryId) -> Option<&Region<Shared>> {
        match self.memory(id)? {
            Registered::Shared(region) => Some(region),
            _ => None,
        }
    }

    /// Returns an attached memory region to copy into, if it is a shared one. To replace the
    /// region, [`detach`](Self::detach) it, because requests and rkeys were checked against this
    /// one.
    #[inline]
    pub fn shared_mut(&mut self, id: MemoryId) -> Option<&mut Region<Shared>> {
        self.core.memory.shared_mut(id)
    }
}
