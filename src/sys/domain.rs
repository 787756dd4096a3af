//! PDs, and the MRs and AHs inside them.

use std::ffi::c_uint;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_hwdefs::AddressVector;

use super::context::export;
use super::handle::{Handle, check, unsupported};
use super::mlx5dv::*;
use super::verbs::*;
use super::{Context, Mlx5};

pub(crate) struct Pd {
    handle: Handle<ibv_pd>,
    pub(crate) context: Arc<Context>,
}

impl Pd {
    pub(crate) fn new(context: Arc<Context>) -> io::Result<Self> {
        let (verbs, raw) = (context.verbs, context.as_ptr());
        // SAFETY: the context is open, and the PD keeps it so.
        let handle = unsafe { Handle::create(verbs.ibv_dealloc_pd, || (verbs.ibv_alloc_pd)(raw)) }?;
        Ok(Self { handle, context })
    }

    /// Returns `None` if the PD belongs to another context.
    ///
    /// # Safety
    /// `pd` must be a PD that outlives the result.
    pub(crate) unsafe fn adopt(context: Arc<Context>, pd: NonNull<ibv_pd>) -> Option<Self> {
        // SAFETY: passed on to the caller.
        let (handle, owner) = unsafe { (Handle::adopt(pd), (*pd.as_ptr()).context) };
        (owner == context.as_ptr()).then(|| Self { handle, context })
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_pd {
        self.handle.as_ptr()
    }
}

pub(crate) struct Mr {
    handle: Handle<ibv_mr>,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pub(crate) len: usize,
    pd: Arc<Pd>,
}

impl Mr {
    /// # Safety
    /// The device may use the range as `access` allows until the result is dropped.
    pub(crate) unsafe fn new(
        pd: &Arc<Pd>,
        addr: *mut u8,
        len: usize,
        iova: u64,
        access: c_uint,
    ) -> io::Result<Self> {
        let register = pd.context.verbs.ibv_reg_mr_iova2;
        // SAFETY: the PD is live, and the caller vouches for the range.
        unsafe { Self::create(pd, || register(pd.as_ptr(), addr.cast(), len, iova, access)) }
    }

    /// # Safety
    /// As for [`Mr::new`].
    pub(crate) unsafe fn dmabuf(
        pd: &Arc<Pd>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        iova: u64,
        access: c_uint,
    ) -> io::Result<Self> {
        let register = pd.context.verbs.ibv_reg_dmabuf_mr.ok_or_else(unsupported)?;
        let (fd, access) = (fd.as_raw_fd(), access.cast_signed());
        // SAFETY: the PD is live, and the kernel takes its own reference to the dma-buf.
        unsafe { Self::create(pd, || register(pd.as_ptr(), offset, len, iova, fd, access)) }
    }

    /// # Safety
    /// `register` must return null or a new MR of `pd`.
    unsafe fn create(pd: &Arc<Pd>, register: impl FnOnce() -> *mut ibv_mr) -> io::Result<Self> {
        // SAFETY: passed on to the caller.
        Ok(Self::wrap(pd, unsafe { Handle::create(pd.context.verbs.ibv_dereg_mr, register) }?))
    }

    /// Probes with a descriptor that is no dma-buf. Only a device that supports dma-bufs checks it.
    pub(crate) fn takes_dmabuf(pd: &Arc<Pd>) -> bool {
        // SAFETY: the descriptor has no memory to give access to.
        let probe = unsafe { Self::dmabuf(pd, pd.context.async_fd(), 0, 4096, 0, 0) };
        !probe.is_err_and(|error| {
            matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT))
        })
    }

    /// Returns `None` if the MR belongs to another PD.
    ///
    /// # Safety
    /// `mr` must be an MR that outlives the result.
    pub(crate) unsafe fn adopt(pd: &Arc<Pd>, mr: NonNull<ibv_mr>) -> Option<Self> {
        // SAFETY: passed on to the caller.
        unsafe { ((*mr.as_ptr()).pd == pd.as_ptr()).then(|| Self::wrap(pd, Handle::adopt(mr))) }
    }

    fn wrap(pd: &Arc<Pd>, handle: Handle<ibv_mr>) -> Self {
        // SAFETY: the MR is live, and these fields do not change.
        let ibv_mr { lkey, rkey, length, .. } = unsafe { *handle.as_ptr() };
        Self { handle, lkey, rkey, len: length, pd: pd.clone() }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_mr {
        self.handle.as_ptr()
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.handle.is_adopted()
    }

    /// Has the device fault in a range of an on-demand MR, and waits for that.
    pub(crate) fn prefetch(&self, addr: u64, length: u32, for_write: bool) -> io::Result<()> {
        let advise = self.pd.context.extension().and_then(|extension| extension.advise_mr);
        let (advise, mut sge) =
            (advise.ok_or_else(unsupported)?, ibv_sge { addr, length, lkey: self.lkey });
        let advice = if for_write {
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE
        } else {
            IBV_ADVISE_MR_ADVICE_PREFETCH
        };
        // SAFETY: the PD is live, and the list has one SGE. A prefetch changes no byte.
        check(unsafe { advise(self.pd.as_ptr(), advice, IBV_ADVISE_MR_FLAG_FLUSH, &mut sge, 1) })
    }

    /// Deregisters the MR, and returns whether the device has lost its access.
    pub(crate) fn deregister(mut self) -> bool {
        // SAFETY: `self` is consumed.
        unsafe { self.handle.destroy_in(&self.pd.context) }
    }
}

pub(crate) struct Ah {
    handle: Handle<ibv_ah>,
    _pd: Arc<Pd>,
}

impl Ah {
    pub(crate) fn new(pd: &Arc<Pd>, mut attr: ibv_ah_attr) -> io::Result<Self> {
        let (create, destroy) = (pd.context.verbs.ibv_create_ah, pd.context.verbs.ibv_destroy_ah);
        // SAFETY: the PD is live, and the AH keeps it so.
        let handle = unsafe { Handle::create(destroy, || create(pd.as_ptr(), &mut attr)) }?;
        Ok(Self { handle, _pd: pd.clone() })
    }

    /// Returns `None` if the AH belongs to another context.
    ///
    /// # Safety
    /// `ah` must be an AH of `pd` that outlives the result.
    pub(crate) unsafe fn adopt(pd: &Arc<Pd>, ah: NonNull<ibv_ah>) -> Option<Self> {
        // SAFETY: passed on to the caller.
        let (handle, owner) = unsafe { (Handle::adopt(ah), (*ah.as_ptr()).context) };
        (owner == pd.context.as_ptr()).then(|| Self { handle, _pd: pd.clone() })
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_ah {
        self.handle.as_ptr()
    }

    /// Returns the address vector that libmlx5 built. `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<AddressVector> {
        let mut out = mlx5dv_ah::default();
        let objects = mlx5dv_obj { ah_in: self.as_ptr(), ah_out: &mut out, ..Default::default() };
        // SAFETY: the AH is live, and on success `av` points at 48 bytes inside it.
        unsafe {
            export(mlx5, objects, MLX5DV_OBJ_AH)?;
            Ok(AddressVector::from_bytes(out.av.cast::<[u8; 48]>().read()))
        }
    }
}
