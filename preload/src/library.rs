//! Finding the libraries that the program has loaded, and their functions.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{MaybeUninit, transmute_copy};

use mlx5_direct::ffi::*;

/// A library that is loaded already.
pub(crate) struct Library(pub(crate) *mut c_void);

impl Library {
    /// # Safety
    /// `name` must be a C string.
    unsafe fn named(name: *const libc::c_char) -> Option<Self> {
        // SAFETY: passed on to the caller. Nothing is loaded.
        let handle = unsafe { libc::dlopen(name, libc::RTLD_NOLOAD | libc::RTLD_LAZY) };
        (!handle.is_null()).then(|| Self(handle))
    }

    pub(crate) fn holding(address: *const c_void) -> Option<Self> {
        let mut info = MaybeUninit::uninit();
        // SAFETY: `dladdr` fills the struct unless it returns 0.
        unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0)
                .then(|| Self::named(info.assume_init().dli_fname))?
        }
    }

    pub(crate) fn libmlx5() -> Option<Self> {
        // SAFETY: the name is a C string.
        unsafe { Self::named(c"libmlx5.so.1".as_ptr()) }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and the program has a reference of its own.
        unsafe { libc::dlclose(self.0) };
    }
}

/// A symbol of `library` or of what it depends on, or else the next after ours.
pub(crate) fn symbol(library: Option<&Library>, name: &CStr) -> *mut c_void {
    // SAFETY: the handle is open, and the name is a C string.
    unsafe { libc::dlsym(library.map_or(libc::RTLD_NEXT, |library| library.0), name.as_ptr()) }
}

type CreateCq = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_cq_init_attr_ex,
    *mut mlx5dv_cq_init_attr,
) -> *mut ibv_cq_ex;
type CreateQp = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_qp_init_attr_ex,
    *mut mlx5dv_qp_init_attr,
) -> *mut ibv_qp;

type ModifyQp =
    unsafe extern "C" fn(*mut ibv_qp, *const c_void, usize, *mut c_void, usize) -> c_int;

/// A provider's own functions of mlx5dv, of those that this library interposes.
#[derive(Clone, Copy)]
pub(crate) struct Mlx5dv {
    pub(crate) init_obj: Option<unsafe extern "C" fn(*mut mlx5dv_obj, u64) -> c_int>,
    pub(crate) create_cq: Option<CreateCq>,
    pub(crate) create_qp: Option<CreateQp>,
    pub(crate) devx_qp_modify: Option<ModifyQp>,
}

impl Mlx5dv {
    pub(crate) fn of(provider: Option<&Library>) -> Self {
        // SAFETY: each symbol is null, or a function of the field's type.
        unsafe {
            Self {
                init_obj: transmute_copy(&symbol(provider, c"mlx5dv_init_obj")),
                create_cq: transmute_copy(&symbol(provider, c"mlx5dv_create_cq")),
                create_qp: transmute_copy(&symbol(provider, c"mlx5dv_create_qp")),
                devx_qp_modify: transmute_copy(&symbol(provider, c"mlx5dv_devx_qp_modify")),
            }
        }
    }
}
