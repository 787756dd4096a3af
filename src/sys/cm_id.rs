//! An `rdma_cm_id`. The ID never owns a QP: the driver moves its own QP through the states.

use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::SockAddr;

use super::handle::{Handle, check, non_null};
use super::rdma_cma::*;
use super::verbs::ibv_qp_attr;
use super::{Context, Verbs, os};
use crate::util::Deadline;

/// A non-blocking event channel.
struct EventChannel {
    raw: NonNull<rdma_event_channel>,
    library: &'static RdmaCm,
}

// SAFETY: the channel is only a descriptor, which any thread may use.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    fn new(library: &'static RdmaCm) -> io::Result<Arc<Self>> {
        // SAFETY: the call has no precondition.
        let raw = non_null(|| unsafe { (library.rdma_create_event_channel)() })?;
        let channel = Self { raw, library };
        os::set_nonblocking(channel.fd()).map(|()| Arc::new(channel))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every ID on the channel held a reference to it, so none is left.
        unsafe { (self.library.rdma_destroy_event_channel)(self.raw.as_ptr()) }
    }
}

/// A CM event. Events are acknowledged as they are read, so that none can block a drop.
pub(crate) struct CmEvent {
    pub(crate) kind: c_uint,
    /// A negative errno, or the reason of a rejection.
    pub(crate) status: c_int,
    pub(crate) private_data: Vec<u8>,
    /// The new ID, if the event is a connect request.
    pub(crate) request: Option<CmId>,
}

/// An `rdma_cm_id` for reliable connections, with an event channel of its own.
pub(crate) struct CmId {
    handle: Handle<rdma_cm_id>,
    channel: Arc<EventChannel>,
}

impl CmId {
    pub(crate) fn new(library: &'static RdmaCm) -> io::Result<Self> {
        let (channel, mut id) = (EventChannel::new(library)?, ptr::null_mut());
        let (raw, context) = (channel.raw.as_ptr(), ptr::null_mut());
        // SAFETY: the channel is live, and the result keeps it so.
        unsafe {
            check((library.rdma_create_id)(raw, &mut id, context, RDMA_PS_TCP))?;
            Ok(Self { handle: Handle::create(library.rdma_destroy_id, || id)?, channel })
        }
    }

    fn parts(&mut self) -> (&'static RdmaCm, *mut rdma_cm_id) {
        (self.channel.library, self.handle.as_ptr())
    }

    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: the ID is live, and the library changes it only in calls that take `&mut self`.
        unsafe { &*self.handle.as_ptr() }
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        socket_addr(self.fields().src)
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        socket_addr(self.fields().dst)
    }

    /// Returns the name of the device that the ID is bound to, and the port.
    pub(crate) fn device(&self, verbs: &'static Verbs) -> io::Result<(String, u8)> {
        let context = NonNull::new(self.fields().verbs);
        let context = context.ok_or_else(|| io::Error::from_raw_os_error(libc::ENODEV))?;
        // SAFETY: the library keeps the context open while an ID is bound to it.
        Ok((unsafe { Context::adopt(verbs, context) }.name(), self.fields().port_num))
    }

    pub(crate) fn listen(&mut self, local: SocketAddr) -> io::Result<()> {
        let ((library, id), local) = (self.parts(), SockAddr::from(local));
        // SAFETY: the ID is live, and the address is only read. Backlog 0 means the maximum.
        unsafe {
            check((library.rdma_bind_addr)(id, local.as_ptr().cast_mut().cast()))?;
            check((library.rdma_listen)(id, 0))
        }
    }

    pub(crate) fn resolve_addr(
        &mut self,
        local: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let (library, id) = self.parts();
        let (local, peer) = (local.map(SockAddr::from), SockAddr::from(peer));
        let raw = |address: &SockAddr| address.as_ptr().cast_mut().cast();
        let (from, to) = (local.as_ref().map_or(ptr::null_mut(), raw), raw(&peer));
        // SAFETY: the ID and the addresses are live, and the addresses are only read.
        check(unsafe { (library.rdma_resolve_addr)(id, from, to, milliseconds(timeout)) })
    }

    /// If `tos` is `None`, the type of service is the system's default.
    pub(crate) fn resolve_route(&mut self, tos: Option<u8>, timeout: Duration) -> io::Result<()> {
        let (library, id) = self.parts();
        // SAFETY: the ID is live, and the option is one byte.
        unsafe {
            if let Some(mut tos) = tos {
                let value = (&raw mut tos).cast();
                check((library.rdma_set_option)(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, value, 1))?;
            }
            check((library.rdma_resolve_route)(id, milliseconds(timeout)))
        }
    }

    /// Returns the attributes that the CM has chosen for a QP that enters `qp_state`.
    pub(crate) fn qp_attributes(&mut self, qp_state: c_uint) -> io::Result<ibv_qp_attr> {
        let (library, id) = self.parts();
        let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
        // SAFETY: the ID is live and both results are writable.
        check(unsafe { (library.rdma_init_qp_attr)(id, &mut attr, &mut 0) }).map(|()| attr)
    }

    pub(crate) fn connect(&mut self, param: rdma_conn_param, data: &[u8]) -> io::Result<()> {
        let ((library, id), mut param) = (self.parts(), with_private_data(param, data)?);
        // SAFETY: the ID and the data are live.
        check(unsafe { (library.rdma_connect)(id, &mut param) })
    }

    pub(crate) fn accept(&mut self, param: rdma_conn_param, data: &[u8]) -> io::Result<()> {
        let ((library, id), mut param) = (self.parts(), with_private_data(param, data)?);
        // SAFETY: the ID and the data are live.
        check(unsafe { (library.rdma_accept)(id, &mut param) })
    }

    pub(crate) fn reject(&mut self, data: &[u8]) -> io::Result<()> {
        let ((library, id), param) = (self.parts(), with_private_data(Default::default(), data)?);
        // SAFETY: the ID and the data are live.
        check(unsafe { (library.rdma_reject)(id, param.private_data, param.private_data_len) })
    }

    pub(crate) fn establish(&mut self) -> io::Result<()> {
        let (library, id) = self.parts();
        // SAFETY: the ID is live.
        check(unsafe { (library.rdma_establish)(id) })
    }

    /// Sends a disconnect request, or the reply if the peer has sent one.
    pub(crate) fn disconnect(&mut self) -> io::Result<()> {
        let (library, id) = self.parts();
        // SAFETY: the ID is live.
        check(unsafe { (library.rdma_disconnect)(id) })
    }

    /// Waits until `deadline` for an event. A connect request that cannot get a channel is rejected.
    pub(crate) fn next_event(&mut self, deadline: Deadline) -> io::Result<Option<CmEvent>> {
        let (library, channel) = (self.channel.library, self.channel.raw.as_ptr());
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and `raw` is writable.
        while !os::ready(check(unsafe { (library.rdma_get_cm_event)(channel, &mut raw) }))? {
            let Some(left) = deadline.left() else { return Ok(None) };
            os::sleep_on(self.as_fd(), left)?;
        }
        // SAFETY: the event and its private data are live until it is acknowledged.
        let (event, private_data) = unsafe {
            let event = raw.read();
            let len = event.conn.private_data_len.into();
            let data = NonNull::new(event.conn.private_data.cast_mut().cast::<u8>());
            let data = data.map(|data| NonNull::slice_from_raw_parts(data, len).as_ref().to_vec());
            (library.rdma_ack_cm_event)(raw);
            (event, data.unwrap_or_default())
        };
        let request = (event.event == RDMA_CM_EVENT_CONNECT_REQUEST).then(|| {
            // SAFETY: a connect request comes with a new ID, which its reader must destroy.
            let handle = unsafe { Handle::create(library.rdma_destroy_id, || event.id) }?;
            Self { handle, channel: self.channel.clone() }.migrate()
        });
        let (kind, status) = (event.event, event.status);
        Ok(Some(CmEvent { kind, status, private_data, request: request.transpose()? }))
    }

    /// Moves the ID from its listener's channel to a channel of its own.
    fn migrate(mut self) -> io::Result<Self> {
        let (library, id) = self.parts();
        let channel = EventChannel::new(library)?;
        // SAFETY: the ID and the channel are live, and the ID keeps the channel so.
        check(unsafe { (library.rdma_migrate_id)(id, channel.raw.as_ptr()) })?;
        self.channel = channel;
        Ok(self)
    }
}

impl AsFd for CmId {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }
}

impl fmt::Debug for CmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.as_ptr().fmt(f)
    }
}

/// Converts a time-out for the kernel, which refuses 0.
fn milliseconds(timeout: Duration) -> c_int {
    c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX).max(1)
}

fn with_private_data(param: rdma_conn_param, data: &[u8]) -> io::Result<rdma_conn_param> {
    let private_data_len = data.len().try_into().map_err(io::Error::other)?;
    Ok(rdma_conn_param { private_data: data.as_ptr().cast(), private_data_len, ..param })
}

fn socket_addr(raw: libc::sockaddr_storage) -> io::Result<SocketAddr> {
    // SAFETY: the storage is a `sockaddr_storage`, and its length is set to that already.
    let ((), address) = unsafe {
        SockAddr::try_init(|storage, _| {
            storage.cast::<libc::sockaddr_storage>().write(raw);
            Ok(())
        })
    }?;
    address.as_socket().ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
}
