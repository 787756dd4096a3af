//! Protection domains, and deferring the drop of objects that outstanding requests borrow.

use std::ffi::c_void;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::Pd;
use crate::util::lock;

/// Identifies a PD, so that an lkey or an AH is never used outside its own PD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DomainId(pub(crate) u64);

impl DomainId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What a PD knows of a work queue: how far the queue's requests have been retired.
pub(crate) trait Progress: Send + Sync {
    /// Returns whether every request before the sequence number `end` has been retired.
    fn has_retired(&self, end: u64) -> bool;

    /// Returns the sequence number after the last borrowing request, if that is outstanding.
    fn borrowed_until(&self) -> Option<u64>;
}

/// A protection domain (PD), as `struct ibv_pd`. A QP can use only the MRs and AHs of its own PD.
/// Clones share the PD, which is freed after all its objects.
#[doc(alias("ibv_pd", "PD"))]
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    id: DomainId,
    deferred: Mutex<DeferredDrops>,
    raw: Arc<Pd>,
    device: Device,
}

impl Device {
    /// Allocates a PD, as `ibv_alloc_pd` does.
    #[doc(alias("ibv_alloc_pd"))]
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        let raw = Pd::new(self.context().clone())
            .map_err(|error| Error::os("make a protection domain", error))?;
        Ok(ProtectionDomain::new(self, raw))
    }

    /// Adopts an application's `struct ibv_pd *`, and never frees it.
    ///
    /// # Safety
    /// `pd` must stay alive until the result and everything made from it have been dropped.
    #[allow(unsafe_code)]
    pub unsafe fn adopt_protection_domain(&self, pd: NonNull<c_void>) -> Result<ProtectionDomain> {
        // SAFETY: passed on to the caller.
        let raw = unsafe { Pd::adopt(self.context().clone(), pd.cast()) };
        let foreign =
            || Error::invalid("the PD belongs to another context: adopt that context first");
        Ok(ProtectionDomain::new(self, raw.ok_or_else(foreign)?))
    }
}

impl ProtectionDomain {
    fn new(device: &Device, raw: Pd) -> Self {
        let (id, device) = (DomainId::unique(), device.clone());
        Self(Arc::new(Inner { id, deferred: Mutex::default(), raw: Arc::new(raw), device }))
    }

    /// Returns the PD's device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Returns the `struct ibv_pd *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().as_ptr().cast()
    }

    #[inline]
    pub(crate) fn id(&self) -> DomainId {
        self.0.id
    }

    pub(crate) fn raw(&self) -> &Arc<Pd> {
        &self.0.raw
    }

    pub(crate) fn defer_drop<T: Send + 'static>(&self, value: T) -> Deferred<T> {
        let (was_borrowed, receives) = Default::default();
        Deferred { value: Some(value), was_borrowed, receives, pd: self.clone() }
    }

    /// Records a send queue, whose requests may borrow from now on.
    pub(crate) fn add_send_queue(&self, queue: &Arc<impl Progress + 'static>) {
        let send_queues = &mut lock(&self.0.deferred).send_queues;
        if send_queues.len() == send_queues.capacity() {
            send_queues.retain(|queue| queue.strong_count() > 0);
        }
        send_queues.push(Arc::downgrade(queue) as _);
    }

    /// Frees `value` once no queue in `waits` can use it.
    pub(crate) fn free_after(&self, waits: Waits, value: impl Send + 'static) {
        lock(&self.0.deferred).pending.push((waits, Box::new(value)));
        self.reclaim();
    }

    /// Frees the dropped regions, mkeys, send buffers and destinations that no request can still
    /// use, and returns how many remain. Each registration and each such drop does this too.
    ///
    /// A dropped object that a request ever borrowed waits for the receives into it, and for every
    /// request on a region that was outstanding in the PD at the drop. Until then its lkey and rkey
    /// stay valid, for peers too.
    pub fn reclaim(&self) -> usize {
        let is_unused = |(waits, _): &mut PendingDrop| {
            waits.retain(|(queue, end)| {
                queue.upgrade().is_some_and(|queue| !queue.has_retired(*end))
            });
            waits.is_empty()
        };
        // Deregistering under the lock is slow, but then a result of 0 means that every MR is gone.
        let pending = &mut lock(&self.0.deferred).pending;
        pending.extract_if(.., is_unused).for_each(drop);
        pending.len()
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectionDomain").field("device", self.device()).finish_non_exhaustive()
    }
}

/// Each queue that may still use a value, with the sequence number at which that use ends.
type Waits = Vec<(Weak<dyn Progress>, u64)>;

/// A dropped value that may still be in use.
type PendingDrop = (Waits, Box<dyn Send>);

/// The receives into one region. A receive may stay posted for ever, so it defers only that region.
#[derive(Debug, Default)]
pub(crate) struct Receives(Mutex<Waits>);

impl Receives {
    /// Records that the receives of `queue` before `end` may write the region.
    pub(crate) fn note(&self, queue: &Arc<impl Progress + 'static>, end: u64) {
        let waits = &mut *lock(&self.0);
        let address = Arc::as_ptr(queue).addr();
        match waits.binary_search_by_key(&address, |(known, _)| known.as_ptr().addr()) {
            Ok(index) => waits[index].1 = end,
            Err(index) => {
                waits.insert(index, (Arc::downgrade(queue) as _, end));
                waits.retain(|(known, _)| known.strong_count() > 0);
            }
        }
    }
}

#[derive(Default)]
struct DeferredDrops {
    send_queues: Vec<Weak<dyn Progress>>,
    pending: Vec<PendingDrop>,
}

/// A value that requests borrow without owning it, so that its drop may be deferred.
///
/// A reference count would put an atomic on the data path. Instead each queue records the sequence
/// number of its last borrowing request, and a dropped value waits until every queue is past it.
pub(crate) struct Deferred<T: Send + 'static> {
    value: Option<T>,
    was_borrowed: AtomicBool,
    receives: Receives,
    pd: ProtectionDomain,
}

impl<T: Send> Deferred<T> {
    #[inline]
    pub(crate) fn receives(&self) -> &Receives {
        &self.receives
    }

    /// Marks the value as borrowed. Call this before a request refers to the value.
    #[inline]
    pub(crate) fn note_borrow(&self) {
        // A store on every call would bounce the cache line between threads.
        if !self.was_borrowed.load(Ordering::Relaxed) {
            self.was_borrowed.store(true, Ordering::Relaxed);
        }
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only `drop` takes the value")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        if !*self.was_borrowed.get_mut() {
            self.pd.reclaim();
            return;
        }
        let mut waits = std::mem::take(&mut *lock(&self.receives.0));
        let wait =
            |queue: &Weak<dyn Progress>| Some((queue.clone(), queue.upgrade()?.borrowed_until()?));
        waits.extend(lock(&self.pd.0.deferred).send_queues.iter().filter_map(wait));
        self.pd.free_after(waits, self.value.take());
    }
}
