//! Protection domains, and keeping alive what requests in flight have borrowed.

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

/// Tells protection domains apart, so that a key is never used outside its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DomainId(pub(crate) u64);

impl DomainId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What a protection domain knows of a work queue: how far its requests have been retired.
pub(crate) trait Progress: Send + Sync {
    /// Whether every request before the sequence number `end` has been retired.
    fn has_retired(&self, end: u64) -> bool;

    /// The sequence number after the last request that borrows, unless that has been retired.
    fn borrowed_until(&self) -> Option<u64>;
}

/// The scope of keys: a QP can use only memory and destinations of its own domain.
/// Clones share it, and it is freed after everything made from it.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    id: DomainId,
    deferred: Mutex<DeferredDrops>,
    raw: Arc<Pd>,
    device: Device,
}

impl Device {
    /// Makes a protection domain.
    #[doc(alias("ibv_alloc_pd"))]
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        let raw = Pd::new(self.context().clone())
            .map_err(|error| Error::os("make a protection domain", error))?;
        Ok(ProtectionDomain::new(self, raw))
    }

    /// Takes an application's `struct ibv_pd *`, and never frees it.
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

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The `struct ibv_pd *`.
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
        Deferred {
            value: Some(value),
            was_borrowed: AtomicBool::new(false),
            receives: Receives::default(),
            pd: self.clone(),
        }
    }

    /// Notes a send queue, whose requests may borrow from now on.
    pub(crate) fn add_send_queue(&self, queue: &Arc<impl Progress + 'static>) {
        let send_queues = &mut lock(&self.0.deferred).send_queues;
        if send_queues.len() == send_queues.capacity() {
            send_queues.retain(|queue| queue.strong_count() > 0);
        }
        send_queues.push(Arc::downgrade(queue) as _);
    }

    /// Frees `value` once each of these queues has retired its requests before a sequence number.
    pub(crate) fn free_after(&self, waits: Waits, value: impl Send + 'static) {
        lock(&self.0.deferred).pending.push((waits, Box::new(value)));
        self.reclaim();
    }

    /// Frees the regions, keys, send buffers and destinations that were dropped while requests might still use them,
    /// and gives the number that must wait on. Each registration and each such drop does this too.
    ///
    /// One that was ever in a request waits for all requests on regions that were outstanding in
    /// the domain when it was dropped, and for the receives into it. Until then its keys stay valid,
    /// for peers too.
    pub fn reclaim(&self) -> usize {
        let is_returned = |(deferred, _): &mut PendingDrop| {
            deferred.retain(|(queue, end)| {
                queue.upgrade().is_some_and(|queue| !queue.has_retired(*end))
            });
            deferred.is_empty()
        };
        // Deregistering under the lock is slow, but then 0 means that every key is gone.
        let pending = &mut lock(&self.0.deferred).pending;
        pending.extract_if(.., is_returned).for_each(drop);
        pending.len()
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectionDomain").field("device", self.device()).finish_non_exhaustive()
    }
}

/// Each queue that may still use a value, with the sequence number where that ends.
type Waits = Vec<(Weak<dyn Progress>, u64)>;

/// A dropped value that may still be in use.
type PendingDrop = (Waits, Box<dyn Send>);

/// The receives into one region. They may stay posted for ever, so they must hold back no other.
#[derive(Debug, Default)]
pub(crate) struct Receives(Mutex<Waits>);

impl Receives {
    /// Notes that the receives of `queue` before `end` may write the region.
    pub(crate) fn note(&self, queue: &Arc<impl Progress + 'static>, end: u64) {
        let waits = &mut *lock(&self.0);
        match waits
            .binary_search_by_key(&Arc::as_ptr(queue).addr(), |(known, _)| known.as_ptr().addr())
        {
            Ok(place) => waits[place].1 = end,
            Err(place) => {
                waits.insert(place, (Arc::downgrade(queue) as _, end));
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

/// A value that send requests refer to without owning it.
///
/// Counting references would put an atomic on the data path. Instead a queue notes the sequence
/// number of its last borrowing request, and a dropped value waits until every queue is past that.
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

    /// Must be called before a request refers to the value.
    #[inline]
    pub(crate) fn note_borrow(&self) {
        // Storing each time would bounce the line between the threads that share it.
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
