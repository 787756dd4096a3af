//! Devices, contexts and their two event descriptors.

use std::ffi::{c_char, c_uint};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::handle::{Handle, check, non_null};
use super::library::CompatPortAttr;
use super::mlx5dv::*;
use super::verbs::*;
use super::{Mlx5, Verbs, os};

pub(crate) struct DeviceList {
    verbs: &'static Verbs,
    list: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    pub(crate) fn new(verbs: &'static Verbs) -> io::Result<Self> {
        let mut len = 0;
        // SAFETY: `len` is writable.
        let list = non_null(|| unsafe { (verbs.ibv_get_device_list)(&mut len) })?;
        Ok(Self { verbs, list, len: len.try_into().unwrap_or(0) })
    }

    fn devices(&self) -> &[*mut ibv_device] {
        // SAFETY: the list holds `len` pointers until it is freed.
        unsafe { std::slice::from_raw_parts(self.list.as_ptr(), self.len) }
    }

    pub(crate) fn names(&self) -> Vec<String> {
        // SAFETY: the list keeps its devices alive.
        self.devices().iter().map(|&device| text(unsafe { &(*device).name })).collect()
    }

    pub(crate) fn open(&self, index: usize) -> io::Result<Context> {
        let (open, close) = (self.verbs.ibv_open_device, self.verbs.ibv_close_device);
        // SAFETY: the device is alive, and a context keeps it so after the list is freed.
        let handle = unsafe { Handle::create(close, || open(self.devices()[index])) }?;
        Ok(Context { handle, verbs: self.verbs })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list` and is freed once.
        unsafe { (self.verbs.ibv_free_device_list)(self.list.as_ptr()) }
    }
}

fn text(chars: &[c_char]) -> String {
    let bytes = chars.as_bytes().split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(bytes).into_owned()
}

/// An asynchronous event that has been acknowledged.
pub(crate) struct RawEvent {
    pub(crate) kind: c_uint,
    /// The address of the object, or the port number.
    pub(crate) element: usize,
    /// The QP number, if the event concerns a QP.
    pub(crate) qpn: u32,
}

pub(crate) struct Operations {
    pub(crate) post_send: Option<PostSend>,
    pub(crate) post_recv: Option<PostRecv<ibv_qp>>,
    pub(crate) post_srq_recv: Option<PostRecv<ibv_srq>>,
}

pub(crate) struct Context {
    handle: Handle<ibv_context>,
    pub(super) verbs: &'static Verbs,
}

impl Context {
    /// # Safety
    /// `context` must be an open context that outlives the result.
    pub(crate) unsafe fn adopt(verbs: &'static Verbs, context: NonNull<ibv_context>) -> Self {
        // SAFETY: passed on to the caller.
        Self { handle: unsafe { Handle::adopt(context) }, verbs }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_context {
        self.handle.as_ptr()
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.handle.is_adopted()
    }

    pub(crate) fn name(&self) -> String {
        // SAFETY: an open context keeps its device alive.
        text(unsafe { &(*(*self.as_ptr()).device).name })
    }

    pub(crate) fn is_mlx5(&self, mlx5: &Mlx5) -> bool {
        // SAFETY: an open context keeps its device alive.
        unsafe { (mlx5.mlx5dv_is_supported)((*self.as_ptr()).device) }
    }

    /// Returns the device's attributes, with 0 for any that are unknown, and its firmware version.
    pub(crate) fn query(&self) -> io::Result<(ibv_device_attr_ex, String)> {
        let (context, mut attr) = (self.as_ptr(), ibv_device_attr_ex::default());
        let extended = self.extension().and_then(|extension| extension.query_device_ex);
        // SAFETY: the context is open, and `attr` is writable and of that size.
        unsafe {
            let size = size_of_val(&attr);
            if extended.is_none_or(|query| query(context, ptr::null(), &mut attr, size) != 0) {
                attr = ibv_device_attr_ex::default();
                check((self.verbs.ibv_query_device)(context, &mut attr.orig_attr))?;
            }
        }
        Ok((attr, text(&attr.orig_attr.fw_ver)))
    }

    /// `mlx5` must drive this device.
    pub(crate) fn query_mlx5(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_context> {
        let comp_mask = MLX5DV_CONTEXT_MASK_CQE_COMPRESION;
        let mut attr = mlx5dv_context { comp_mask, ..Default::default() };
        // SAFETY: the context is open, and the mask asks only for fields that `attr` has.
        check(unsafe { (mlx5.mlx5dv_query_device)(self.as_ptr(), &mut attr) }).map(|()| attr)
    }

    /// Reads the clock from a shared page, with no system call. `mlx5` must drive this device.
    pub(crate) fn clock_info(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_clock_info> {
        let mut info = mlx5dv_clock_info::default();
        // SAFETY: the context is open and `info` is writable.
        check(unsafe { (mlx5.mlx5dv_get_clock_info)(self.as_ptr(), &mut info) }).map(|()| info)
    }

    /// Returns whether a command failed because the device is gone, and with it every object of
    /// the context. EIO alone does not prove that, since a firmware command can fail so too.
    /// ENOLINK is the answer of an mlx5 device that the kernel has given up as dead.
    pub(crate) fn is_removed(&self, error: &io::Error) -> bool {
        let is_gone = |error: &io::Error| {
            matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODEV | libc::ENOLINK))
        };
        is_gone(error) && self.query_port(1).is_err_and(|error| is_gone(&error))
    }

    pub(crate) fn query_port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let mut attr = CompatPortAttr::default();
        // SAFETY: the context is open and `attr` is writable.
        check(unsafe { (self.verbs.ibv_query_port)(self.as_ptr(), port, &mut attr) })?;
        Ok(attr.0)
    }

    /// Returns the used entries of the GID tables of all the device's `ports`.
    pub(crate) fn query_gids(&self, ports: u8) -> io::Result<Vec<ibv_gid_entry>> {
        // The kernel takes the length of the reply in 16 bits, and gives EINVAL if it is too short.
        let most = usize::from(u16::MAX) / size_of::<ibv_gid_entry>();
        self.query_gids_up_to(32 * usize::from(ports).clamp(1, most / 32))
            .or_else(|_| self.query_gids_up_to(most))
    }

    fn query_gids_up_to(&self, room: usize) -> io::Result<Vec<ibv_gid_entry>> {
        let mut entries = vec![ibv_gid_entry::default(); room];
        let (query, size) = (self.verbs._ibv_query_gid_table, size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and the vector has that many entries of that size.
        let count = unsafe { query(self.as_ptr(), entries.as_mut_ptr(), entries.len(), 0, size) };
        // A failure is a negative errno.
        check(count.min(0) as i32)?;
        entries.truncate(count.unsigned_abs());
        Ok(entries)
    }

    /// Returns the provider's data-path functions, which have no symbols.
    pub(crate) fn operations(&self) -> Operations {
        // SAFETY: the context is open, and these fields do not change.
        unsafe {
            let ibv_context { post_send, post_recv, post_srq_recv, .. } = *self.as_ptr();
            Operations { post_send, post_recv, post_srq_recv }
        }
    }

    pub(super) fn extension(&self) -> Option<&ContextExtension> {
        let context = self.as_ptr();
        // SAFETY: an `abi_compat` of all ones means that a `verbs_context` surrounds the context.
        // The word before the context is that struct's size, which shows whether it has our fields.
        unsafe {
            let extended = (*context).abi_compat.addr() == usize::MAX;
            let needed = size_of::<ContextExtension>() + size_of::<ibv_context>();
            (extended && context.cast::<usize>().sub(1).read() >= needed)
                .then(|| &*context.cast::<ContextExtension>().sub(1))
        }
    }

    pub(crate) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    /// Takes an asynchronous event. The descriptor must have been made non-blocking.
    pub(crate) fn next_event(&self) -> io::Result<Option<RawEvent>> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open and `event` is writable.
        let result = unsafe { (self.verbs.ibv_get_async_event)(self.as_ptr(), &mut event) };
        if !os::ready(check(result))? {
            return Ok(None);
        }
        let (kind, element) = (event.event_type, event.element);
        let about_qp = matches!(
            kind,
            IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED
        );
        let qp = ptr::with_exposed_provenance::<ibv_qp>(element);
        // SAFETY: destroying a QP waits for the acknowledgement, so the QP is alive until then.
        unsafe {
            let qpn = if about_qp { (*qp).qp_num } else { 0 };
            (self.verbs.ibv_ack_async_event)(&mut event);
            Ok(Some(RawEvent { kind, element, qpn }))
        }
    }
}

/// Runs `mlx5dv_init_obj`.
///
/// # Safety
/// The pairs that `mask` selects must be live mlx5 objects and zeroed, writable out-structs.
pub(super) unsafe fn export(mlx5: &Mlx5, mut objects: mlx5dv_obj, mask: u64) -> io::Result<()> {
    // SAFETY: passed on to the caller.
    check(unsafe { (mlx5.mlx5dv_init_obj)(&mut objects, mask) })
}

pub(crate) struct Channel {
    handle: Handle<ibv_comp_channel>,
    pub(crate) context: Arc<Context>,
}

impl Channel {
    pub(crate) fn new(context: Arc<Context>) -> io::Result<Self> {
        let (create, destroy) =
            (context.verbs.ibv_create_comp_channel, context.verbs.ibv_destroy_comp_channel);
        // SAFETY: the context is open, and the channel keeps it so.
        let handle = unsafe { Handle::create(destroy, || create(context.as_ptr())) }?;
        Ok(Self { handle, context })
    }

    /// # Safety
    /// `channel` must be a channel of `context` that outlives the result.
    pub(crate) unsafe fn adopt(context: Arc<Context>, channel: NonNull<ibv_comp_channel>) -> Self {
        // SAFETY: passed on to the caller.
        Self { handle: unsafe { Handle::adopt(channel) }, context }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_comp_channel {
        self.handle.as_ptr()
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }

    /// Takes and acknowledges an event, and returns the address of its CQ. The descriptor must have
    /// been made non-blocking.
    pub(crate) fn next_event(&self) -> io::Result<Option<usize>> {
        let (verbs, mut cq) = (self.context.verbs, ptr::null_mut());
        // SAFETY: the channel is live and both results are writable.
        let result =
            unsafe { (verbs.ibv_get_cq_event)(self.as_ptr(), &mut cq, &mut ptr::null_mut()) };
        if !os::ready(check(result))? {
            return Ok(None);
        }
        // SAFETY: destroying a CQ waits for this acknowledgement, so the CQ is alive.
        unsafe { (verbs.ibv_ack_cq_events)(cq, 1) };
        Ok(Some(cq.addr()))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.handle.is_adopted() || self.handle.is_inherited() {
            return;
        }
        let fd = self.fd().as_raw_fd();
        // A removed device may refuse to destroy a CQ, and libibverbs then keeps its channel open.
        // SAFETY: this is the last use of the channel, and so of a descriptor that is still open.
        unsafe {
            if !self.handle.destroy_in(&self.context) && self.context.query_port(1).is_err() {
                libc::close(fd);
            }
        }
    }
}
