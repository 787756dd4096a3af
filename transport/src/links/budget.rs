//! The memory that peers make a worker hold, and the copies of its own waiting sends.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// What a held packet takes beyond its bytes: its entry in a queue, and the allocator's header.
pub(super) const PACKET_OVERHEAD: usize = 96;

/// A count of bytes that only the worker's thread changes.
#[derive(Debug, Default)]
pub(crate) struct Gauge(AtomicUsize);

impl Gauge {
    #[inline]
    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn add(&self, bytes: usize) {
        self.0.store(self.get() + bytes, Relaxed);
    }

    #[inline]
    pub(crate) fn sub(&self, bytes: usize) {
        self.0.store(self.get() - bytes, Relaxed);
    }
}

/// One worker's accounts, which the layers above it share.
#[derive(Debug)]
pub(crate) struct Budget {
    /// The packets and messages that wait for the application.
    pub(crate) held: Gauge,
    /// The copies of sends that wait for their turn.
    pub(crate) copied: Gauge,
    limit: usize,
    max_copied: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize, max_copied: usize) -> Arc<Self> {
        Arc::new(Self { held: Gauge::default(), copied: Gauge::default(), limit, max_copied })
    }

    /// Whether the worker must take no packet from any peer.
    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.held.get() >= self.limit
    }

    /// The part that may be promised to peers as credit, or filled by peers that can be made to
    /// wait one by one. The rest keeps the other peers going.
    pub(crate) fn shareable(&self) -> usize {
        self.limit / 16 * 15
    }

    pub(crate) fn has_room(&self, bytes: usize) -> bool {
        self.held.get() + bytes + PACKET_OVERHEAD <= self.shareable()
    }

    /// Whether a send of `len` bytes may be copied. A lone copy may have any length, or it could
    /// never be sent.
    pub(crate) fn may_copy(&self, len: usize) -> bool {
        self.copied.get() == 0 || self.copied.get().saturating_add(len) <= self.max_copied
    }
}

/// A copy of a packet in unregistered memory, which counts as held while it lives.
pub(super) struct Held {
    bytes: Box<[u8]>,
    budget: Arc<Budget>,
}

impl Held {
    pub(super) fn new(bytes: &[u8], budget: &Arc<Budget>) -> Self {
        budget.held.add(bytes.len() + PACKET_OVERHEAD);
        Self { bytes: bytes.into(), budget: budget.clone() }
    }

    /// As [`Held::new`], for a packet that may be dropped or kept in another way.
    pub(super) fn if_room(bytes: &[u8], budget: &Arc<Budget>) -> Option<Self> {
        budget.has_room(bytes.len()).then(|| Self::new(bytes, budget))
    }
}

impl Deref for Held {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.budget.held.sub(self.bytes.len() + PACKET_OVERHEAD);
    }
}
