//! Mkeys whose translation is set by a work request: memory windows and indirect mkeys.

use std::io;
use std::ptr;
use std::sync::Arc;

use super::handle::{Handle, unsupported};
use super::mlx5dv::*;
use super::verbs::*;
use super::{Mlx5, Pd};

enum Object {
    Window(Handle<ibv_mw>),
    Indirect(Handle<mlx5dv_mkey>),
}

pub(crate) struct Mkey {
    object: Object,
    /// The mkey at creation. Each bind changes the low byte of a memory window's rkey.
    pub(crate) initial_mkey: u32,
    pd: Arc<Pd>,
}

impl Mkey {
    /// Allocates a memory window of type 2.
    pub(crate) fn window(pd: &Arc<Pd>) -> io::Result<Self> {
        let context = pd.context.as_ptr();
        // SAFETY: the PD and its context are live, and the result keeps them so.
        unsafe {
            let (alloc, dealloc) =
                (*context).alloc_mw.zip((*context).dealloc_mw).ok_or_else(unsupported)?;
            let handle = Handle::create(dealloc, || alloc(pd.as_ptr(), IBV_MW_TYPE_2))?;
            let initial_mkey = (*handle.as_ptr()).rkey;
            Ok(Self { object: Object::Window(handle), initial_mkey, pd: pd.clone() })
        }
    }

    /// `mlx5` must drive this device.
    pub(crate) fn indirect(mlx5: &Mlx5, pd: &Arc<Pd>, max_entries: u16) -> io::Result<Self> {
        let create_flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT;
        let mut attr = mlx5dv_mkey_init_attr { pd: pd.as_ptr(), create_flags, max_entries };
        // SAFETY: the PD is live, and the result keeps it so.
        unsafe {
            let handle =
                Handle::create(mlx5.mlx5dv_destroy_mkey, || (mlx5.mlx5dv_create_mkey)(&mut attr))?;
            let initial_mkey = (*handle.as_ptr()).lkey;
            Ok(Self { object: Object::Indirect(handle), initial_mkey, pd: pd.clone() })
        }
    }

    /// Returns the memory window, or null for an indirect mkey.
    pub(crate) fn as_window(&self) -> *mut ibv_mw {
        if let Object::Window(handle) = &self.object { handle.as_ptr() } else { ptr::null_mut() }
    }

    /// Destroys the mkey, and returns whether the device has lost its access.
    pub(crate) fn destroy(mut self) -> bool {
        // SAFETY: `self` is consumed.
        unsafe {
            match &mut self.object {
                Object::Window(handle) => handle.destroy_in(&self.pd.context),
                Object::Indirect(handle) => handle.destroy_in(&self.pd.context),
            }
        }
    }
}
