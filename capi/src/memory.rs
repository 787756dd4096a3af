//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use mlx5_direct::{Access, Opaque, ProtectionDomain, Region, Sge};

use crate::arguments::{create, destroy, raw, required};
use crate::device::mlx5d_device;
use crate::error::{Result, ensure, status};
use crate::verbs::{ibv_mr, ibv_pd};

/// The device may write the MR. Writable memory gets this unasked. The bits are IBV_ACCESS_*'s.
pub const MLX5D_ACCESS_LOCAL_WRITE: u32 = 1;
/// Peers may write the MR.
pub const MLX5D_ACCESS_REMOTE_WRITE: u32 = 2;
/// Peers may read the MR.
pub const MLX5D_ACCESS_REMOTE_READ: u32 = 4;
/// Peers may run atomics on the MR.
pub const MLX5D_ACCESS_REMOTE_ATOMIC: u32 = 8;
/// On-demand paging: nothing is pinned, and the MR follows whatever is mapped at its addresses.
/// Since version 4.
pub const MLX5D_ACCESS_ON_DEMAND: u32 = 64;
/// The device may reorder its writes to the MR. The flag is dropped if the device refuses it.
pub const MLX5D_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

/// A protection domain (`ibv_pd`): the scope of keys and destinations.
pub struct mlx5d_pd(pub(crate) ProtectionDomain);

/// A memory region: an `ibv_mr`.
pub struct mlx5d_mr(Region<Opaque>);

/// A range of registered memory, laid out as `struct ibv_sge`. The library touches it only for an
/// inline send or with scatter_to_cqe, so it may be a GPU's. One of no bytes is skipped.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mlx5d_sge {
    /// The address, as it was registered. If the library touches the range, it must be its pointer.
    pub addr: u64,
    /// The bytes.
    pub length: u32,
    /// The local key, of an `mlx5d_mr` or of any other MR in the same PD.
    pub lkey: u32,
}

impl mlx5d_sge {
    #[inline(always)]
    pub(crate) fn sge(self) -> Sge {
        Sge::new(self.addr, self.length, self.lkey)
    }

    #[inline(always)]
    pub(crate) fn list(list: &[Self]) -> &[Sge] {
        use std::mem::offset_of;
        const {
            assert!(size_of::<Self>() == size_of::<Sge>());
            assert!(offset_of!(Self, length) == offset_of!(Sge, len));
            assert!(offset_of!(Self, lkey) == offset_of!(Sge, lkey));
        }
        // SAFETY: the two are the same integers in the same places.
        unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), list.len()) }
    }
}

/// Makes a PD.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pd_create(
    device: Option<&mlx5d_device>,
    out: Option<&mut MaybeUninit<*mut mlx5d_pd>>,
) -> c_int {
    create(out, || Ok(mlx5d_pd(required(device, "device")?.0.protection_domain()?)))
}

/// Adopts a PD of the device's context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_pd_adopt(
    ibv_pd: Option<NonNull<ibv_pd>>,
    device: Option<&mlx5d_device>,
    out: Option<&mut MaybeUninit<*mut mlx5d_pd>>,
) -> c_int {
    create(out, || {
        let (pd, device) = (required(ibv_pd, "ibv_pd")?.cast(), required(device, "device")?);
        // SAFETY: the rules of adoption are the driver's.
        Ok(mlx5d_pd(unsafe { device.0.adopt_protection_domain(pd) }?))
    })
}

/// Destroys the handle. The PD is freed after everything made from it.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pd_destroy(pd: Option<Box<mlx5d_pd>>) {
    destroy(pd);
}

/// Returns the `ibv_pd`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pd_raw(pd: Option<&mlx5d_pd>) -> *mut ibv_pd {
    raw(pd, |pd| pd.0.as_raw())
}

fn access_flags(access: u32) -> Result<Access> {
    // Memory windows are not in this interface.
    let flags = Access::from_bits(access & !MLX5D_ACCESS_LOCAL_WRITE);
    let is_known = flags.is_some_and(|flags| !flags.contains(Access::WINDOWS));
    ensure!(is_known, "`access` is {access:#x}, which has bits that are no MLX5D_ACCESS_*");
    // LOCAL_WRITE is passed on, so that asking for it on read-only memory fails, as on verbs.
    Ok(Access::from_bits_retain(access))
}

/// Registers any address range, such as a GPU's, which must stay mapped until it is deregistered.
/// Requests and peers know its first byte as `iova`: usually `addr` itself. A read-only mapping
/// takes no flag but MLX5D_ACCESS_REMOTE_READ and MLX5D_ACCESS_RELAXED_ORDERING.
///
/// With MLX5D_ACCESS_ON_DEMAND, only what outstanding requests name must be mapped. A null `addr`,
/// a `length` of SIZE_MAX and an `iova` of 0 then make an implicit MR, of the whole address space.
///
/// An application's own MR needs no adoption, since requests take bare keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_mr_register(
    pd: Option<&mlx5d_pd>,
    addr: Option<NonNull<c_void>>,
    length: usize,
    iova: u64,
    access: u32,
    out: Option<&mut MaybeUninit<*mut mlx5d_mr>>,
) -> c_int {
    create(out, || {
        let pd = &required(pd, "pd")?.0;
        let addr = match addr {
            None if access & MLX5D_ACCESS_ON_DEMAND != 0 && length == usize::MAX => ptr::null_mut(),
            addr => required(addr, "addr")?.as_ptr(),
        };
        // SAFETY: the caller keeps the range mapped, and Rust has no reference into it.
        Ok(mlx5d_mr(unsafe { pd.register_raw(addr, length, iova, access_flags(access)?) }?))
    })
}

/// Registers `length` bytes of a dma-buf from `offset`, to be known as `iova`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_mr_register_dmabuf(
    pd: Option<&mlx5d_pd>,
    fd: c_int,
    offset: u64,
    length: usize,
    iova: u64,
    access: u32,
    out: Option<&mut MaybeUninit<*mut mlx5d_mr>>,
) -> c_int {
    create(out, || {
        let (pd, access) = (required(pd, "pd")?, access_flags(access)?);
        ensure!(fd >= 0, "`fd` is {fd}, which is no descriptor");
        // SAFETY: the descriptor is open during the call, and Rust has no reference into its memory.
        Ok(mlx5d_mr(unsafe {
            pd.0.register_dmabuf(BorrowedFd::borrow_raw(fd), offset, length, iova, access)
        }?))
    })
}

/// Has the device fault in `length` bytes from `offset` in an on-demand MR, and waits for that, as
/// ibv_advise_mr does. The pages must be writable. Since version 4.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_mr_prefetch(mr: Option<&mlx5d_mr>, offset: usize, length: usize) -> c_int {
    status(|| {
        ensure!(offset.checked_add(length).is_some(), "`offset` plus `length` overflows");
        Ok(required(mr, "mr")?.0.prefetch(offset..offset + length)?)
    })
}

/// Deregisters an MR, whose keys become invalid at once, so the device fails any later use of them.
///
/// As with libmlx5, a poll looks at no key when it copies a small message or reply out of its CQE.
/// That happens with `scatter_to_cqe`, on an SRQ and on an adopted QP. So keep the memory of such a
/// receive, READ or atomic until its completion has been polled, or its CQ has been destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_mr_deregister(mr: Option<Box<mlx5d_mr>>) {
    destroy(mr);
}

/// The local key; 0 if `mr` is null.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_mr_lkey(mr: Option<&mlx5d_mr>) -> u32 {
    mr.map_or(0, |mr| mr.0.lkey())
}

/// The remote key; 0 if `mr` is null.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_mr_rkey(mr: Option<&mlx5d_mr>) -> u32 {
    mr.map_or(0, |mr| mr.0.remote().rkey())
}

/// Returns the `ibv_mr`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_mr_raw(mr: Option<&mlx5d_mr>) -> *mut ibv_mr {
    raw(mr, |mr| mr.0.as_raw())
}
