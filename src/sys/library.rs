//! Loading libibverbs and libmlx5. No library is ever unloaded.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use super::mlx5dv::*;
use super::verbs::*;
use crate::error::{Error, ErrorKind, Result};

c_library! {
    /// libibverbs. The `IBVERBS_1.0` versions of the classic calls take older structs.
    struct Verbs from "libibverbs" in "libibverbs1" {
        "IBVERBS_1.1" fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        "IBVERBS_1.1" fn ibv_free_device_list(*mut *mut ibv_device) -> ();
        "IBVERBS_1.1" fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        "IBVERBS_1.1" fn ibv_close_device(*mut ibv_context) -> c_int;
        "IBVERBS_1.1" fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        "IBVERBS_1.1" fn ibv_query_port(*mut ibv_context, u8, *mut CompatPortAttr) -> c_int;
        "IBVERBS_1.11" fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        "IBVERBS_1.1" fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        "IBVERBS_1.1" fn ibv_ack_async_event(*mut ibv_async_event) -> ();
        "IBVERBS_1.1" fn ibv_fork_init() -> c_int;
        "IBVERBS_1.1" fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        "IBVERBS_1.1" fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        "IBVERBS_1.8" fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        "IBVERBS_1.1" fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        "IBVERBS_1.1" fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        "IBVERBS_1.1" fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
        "IBVERBS_1.0" fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        "IBVERBS_1.0" fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        "IBVERBS_1.1" fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        "IBVERBS_1.1" fn ibv_ack_cq_events(*mut ibv_cq, c_uint) -> ();
        "IBVERBS_1.1" fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        "IBVERBS_1.1" fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        "IBVERBS_1.1" fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        "IBVERBS_1.1" fn ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
        "IBVERBS_1.1" fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
        "IBVERBS_1.1" fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        "IBVERBS_1.1" fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        "IBVERBS_1.1" fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        "IBVERBS_1.1" fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        "IBVERBS_1.1" fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        "IBVERBS_1.1" fn ibv_attach_mcast(*mut ibv_qp, *const Gid, u16) -> c_int;
        "IBVERBS_1.1" fn ibv_detach_mcast(*mut ibv_qp, *const Gid, u16) -> c_int;
    } optional {
        "IBVERBS_1.12" fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        "IBVERBS_1.13" fn ibv_is_fork_initialized() -> c_uint;
        "IBVERBS_1.14" fn ibv_query_qp_data_in_order(*mut ibv_qp, c_uint, u32) -> c_int;
    }
}

c_library! {
    /// libmlx5. At `MLX5_1.0`, `mlx5dv_init_obj` returns a CQ's UAR behind one more pointer.
    struct Mlx5 from "libmlx5" in "ibverbs-providers" {
        "MLX5_1.8" fn mlx5dv_is_supported(*mut ibv_device) -> bool;
        "MLX5_1.2" fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
        "MLX5_1.1" fn mlx5dv_create_cq(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut mlx5dv_cq_init_attr) -> *mut ibv_cq_ex;
        "MLX5_1.3" fn mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
        "MLX5_1.0" fn mlx5dv_query_device(*mut ibv_context, *mut mlx5dv_context) -> c_int;
        "MLX5_1.4" fn mlx5dv_get_clock_info(*mut ibv_context, *mut mlx5dv_clock_info) -> c_int;
        "MLX5_1.10" fn mlx5dv_create_mkey(*mut mlx5dv_mkey_init_attr) -> *mut mlx5dv_mkey;
        "MLX5_1.10" fn mlx5dv_destroy_mkey(*mut mlx5dv_mkey) -> c_int;
    } optional {}
}

/// The part of `ibv_port_attr` that the exported `ibv_query_port` fills.
#[derive(Default)]
#[repr(transparent)]
pub struct CompatPortAttr(pub(super) ibv_port_attr);

impl Verbs {
    /// Makes `fork` safe for registered memory on kernels that do not do so themselves.
    pub(crate) fn prepare_for_fork(&self) -> std::io::Result<()> {
        // SAFETY: neither call has a precondition.
        unsafe {
            match self.ibv_is_fork_initialized {
                Some(status) if status() != IBV_FORK_DISABLED => Ok(()),
                _ => super::handle::check((self.ibv_fork_init)()),
            }
        }
    }

    /// Returns whether a registration may keep its pages from forked children. This can ask the
    /// kernel, and its answer is final after the first registration.
    pub(crate) fn may_protect_from_fork(&self) -> bool {
        // SAFETY: the call has no precondition.
        self.ibv_is_fork_initialized.is_none_or(|status| unsafe { status() } == IBV_FORK_ENABLED)
    }
}

pub(super) fn missing(library: &str, why: &str, package: &str) -> Error {
    let message = format!(
        "cannot load {library} ({why}): install rdma-core 32 or later, on Debian and Ubuntu with \
         `apt install {package}`"
    );
    Error::new(ErrorKind::MissingLibrary, message)
}

pub(super) struct Loaded(NonNull<c_void>);

impl Loaded {
    pub(super) fn open(library: &str) -> Result<Self, String> {
        let soname = c_string(format!("{library}.so.1"))?;
        // SAFETY: the name is a C string, and rdma-core's initialisers have no precondition.
        let library = unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_NOW) };
        NonNull::new(library).map(Self).ok_or_else(|| {
            // SAFETY: after a failed `dlopen`, `dlerror` returns a C string to this thread.
            unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned()
        })
    }

    /// # Safety
    /// `F` must be the symbol's function pointer type.
    pub(super) unsafe fn function<F: Copy>(&self, name: &str, version: &str) -> Result<F, String> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let (c_name, c_version) = (c_string(name)?, c_string(version)?);
        // SAFETY: the handle is open and both strings are C strings.
        let symbol = unsafe { libc::dlvsym(self.0.as_ptr(), c_name.as_ptr(), c_version.as_ptr()) };
        if symbol.is_null() {
            return Err(format!("it has no {name}@{version}"));
        }
        // SAFETY: the caller vouches for the type.
        Ok(unsafe { std::mem::transmute_copy(&symbol) })
    }
}

fn c_string(text: impl Into<Vec<u8>>) -> Result<CString, String> {
    CString::new(text).map_err(|error| error.to_string())
}
