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
///
/// The PD registers memory and starts the builders of queues:
///
/// ```
/// use mlx5_direct::{Access, Device, Memory};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// let device = Device::open_default()?;
/// let pd = device.protection_domain()?;
/// let cq = device.completion_queue(256)?;
///
/// let qp = pd.rc(&cq).build()?;
/// let buffers = pd.buffers(16, 4096)?;
/// let region = pd.shared(Memory::zeroed(1 << 16)?, Access::REMOTE_WRITE)?;
/// assert!(pd.owns(&region));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) or [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the kernel
    /// refuses.
    #[doc(alias("ibv_alloc_pd"))]
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        let raw = Pd::new(self.context().clone())
            .map_err(|error| Error::os("make a protection domain", error))?;
        Ok(ProtectionDomain::new(self, raw))
    }

    /// Adopts an application's `struct ibv_pd *`, and never frees it.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the PD belongs to another context.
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
