//! Loading the libraries. They are never unloaded.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use super::mlx5dv::*;
use super::verbs::*;
use crate::error::{Error, ErrorKind, Result};

c_library! {
    /// libibverbs. The `IBVERBS_1.0` namesakes of the classic calls take older structs.
    struct Verbs {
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
    } optional {
        "IBVERBS_1.12" fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        "IBVERBS_1.13" fn ibv_is_fork_initialized() -> c_uint;
    }
}

c_library! {
    /// libmlx5. `mlx5dv_init_obj` at `MLX5_1.0` gives a CQ's UAR behind one more pointer.
    struct Mlx5 {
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
    pub fn get() -> Result<&'static Self> {
        static VERBS: OnceLock<Result<Verbs, String>> = OnceLock::new();
        let loaded = VERBS.get_or_init(|| Self::bind(&Loaded::open(c"libibverbs.so.1")?));
        loaded.as_ref().map_err(|why| missing("libibverbs", why, "libibverbs1"))
    }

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
}

impl Mlx5 {
    pub fn get() -> Result<&'static Self> {
        static MLX5: OnceLock<Result<Mlx5, String>> = OnceLock::new();
        let loaded = MLX5.get_or_init(|| Self::bind(&Loaded::open(c"libmlx5.so.1")?));
        loaded.as_ref().map_err(|why| missing("libmlx5", why, "ibverbs-providers"))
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
    pub(super) fn open(soname: &CStr) -> Result<Self, String> {
        // SAFETY: the name is a C string, and rdma-core's initialisers have no precondition.
        let library = unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_NOW) };
        NonNull::new(library).map(Self).ok_or_else(|| {
            // SAFETY: after a failed `dlopen`, `dlerror` gives this thread a C string.
            unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned()
        })
    }

    /// # Safety
    /// `F` must be the symbol's function pointer type.
    pub(super) unsafe fn function<F: Copy>(&self, name: &str, version: &str) -> Result<F, String> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let c = |text: &str| CString::new(text).map_err(|error| error.to_string());
        // SAFETY: the handle is open and both strings are C strings.
        let symbol =
            unsafe { libc::dlvsym(self.0.as_ptr(), c(name)?.as_ptr(), c(version)?.as_ptr()) };
        if symbol.is_null() {
            return Err(format!("it has no {name}@{version}"));
        }
        // SAFETY: the caller vouches for the type.
        Ok(unsafe { std::mem::transmute_copy(&symbol) })
    }
}
