//! Protection domains.

use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::deferred::PendingDrops;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::Pd;

/// Identifies a PD, so that an lkey or an AH is never used outside its own PD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DomainId(pub(crate) u64);

impl DomainId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A protection domain (PD), as `struct ibv_pd`. A QP can use only the MRs and AHs of its own PD.
/// Clones share the PD, which is freed after all its objects.
#[doc(alias("ibv_pd", "PD"))]
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    id: DomainId,
    pending: PendingDrops,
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
        Self(Arc::new(Inner { id, pending: PendingDrops::default(), raw: Arc::new(raw), device }))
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

    pub(super) fn pending(&self) -> &PendingDrops {
        &self.0.pending
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectionDomain").field("device", self.device()).finish_non_exhaustive()
    }
}
