//! Finding and opening devices.

mod address;
mod backend;
pub(crate) mod encoding;
mod event;
mod feature;
mod port;
mod route;
#[cfg(feature = "serde")]
pub(crate) mod serde;

use std::ffi::c_void;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

pub use address::Address;
pub use backend::Backend;
use backend::Choice;
use event::Events;
pub use event::{Event, QueueId};
use feature::Probed;
pub(crate) use feature::{AtomicReplies, MaskedReplies, remember};
pub use feature::{Feature, TagLimits};
pub use port::{GidEntry, GidKind, LinkLayer, Mtu, Port, PortState};
pub(crate) use route::Egress;
pub use route::Route;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::verbs::ibv_device_attr_ex;
use crate::sys::{Context, DeviceList, Mlx5, Verbs};

/// What a device is, and how much it allows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// The node GUID.
    pub guid: u64,
    /// The firmware's version.
    pub firmware: String,
    /// The vendor's IEEE number.
    pub vendor_id: u32,
    /// The vendor's number for the model.
    pub part_id: u32,
    /// The number of ports.
    pub ports: u8,
    /// The most QPs.
    pub max_qps: u32,
    /// The deepest send or receive queue. Large requests lower it on mlx5.
    pub max_depth: u32,
    /// The longest gather or scatter list.
    pub max_sges: u32,
    /// The longest scatter list of a READ.
    pub max_read_sges: u32,
    /// The most entries in a CQ.
    pub max_cq_entries: u32,
    /// The deepest SRQ; 0 if the device has none.
    pub max_srq_depth: u32,
    /// The longest scatter list in an SRQ.
    pub max_srq_sges: u32,
    /// The most READs and atomics that a QP can have on the wire.
    pub max_read_depth: u8,
    /// The most READs and atomics that a QP can serve at once.
    pub max_responder_depth: u8,
    /// The largest memory region, in bytes.
    pub max_region: u64,
}

/// An open RDMA device. Clones share it, and it closes after everything made from it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    info: DeviceInfo,
    choice: Choice,
    events: Events,
    attributes: ibv_device_attr_ex,
    probed: Probed,
    context: Arc<Context>,
}

impl Device {
    /// The names of the RDMA devices, of any vendor.
    pub fn list() -> Result<Vec<String>> {
        Ok(device_list()?.map(|list| list.names()).unwrap_or_default())
    }

    /// Opens the first device that has an active port, or failing that the first.
    pub fn open_default() -> Result<Self> {
        Self::options().open()
    }

    /// Opens the device of this name.
    #[doc(alias("ibv_open_device"))]
    pub fn open(name: &str) -> Result<Self> {
        Self::options().name(name).open()
    }

    /// Options for opening or adopting a device.
    pub fn options() -> DeviceOptions {
        DeviceOptions::default()
    }

    /// Makes it safe to `fork` while memory is registered. Call it before opening any device.
    ///
    /// Linux 5.12 and later need nothing, and then this does nothing. A child must not use the
    /// handles that it inherits, but it may drop them: that leaves the parent's objects alone.
    pub fn prepare_for_fork() -> Result<()> {
        Verbs::get()?.prepare_for_fork().map_err(|error| {
            Error::os("prepare for fork", error).note("do it before any memory is registered")
        })
    }

    fn new(context: Context, forced: Option<Backend>) -> Result<Self> {
        let name = context.name();
        let (attributes, firmware) =
            context.query().map_err(|error| Error::os(format_args!("query {name}"), error))?;
        let attr = attributes.orig_attr;
        let count = |value: i32| u32::try_from(value).unwrap_or(0);
        let small = |value: i32| u8::try_from(count(value)).unwrap_or(u8::MAX);
        let info = DeviceInfo {
            name,
            guid: u64::from_be(attr.node_guid),
            firmware,
            vendor_id: attr.vendor_id,
            part_id: attr.vendor_part_id,
            ports: attr.phys_port_cnt,
            max_qps: count(attr.max_qp),
            max_depth: count(attr.max_qp_wr),
            max_sges: count(attr.max_sge),
            max_read_sges: count(attr.max_sge_rd),
            max_cq_entries: count(attr.max_cqe),
            max_srq_depth: if attr.max_srq > 0 { count(attr.max_srq_wr) } else { 0 },
            max_srq_sges: count(attr.max_srq_sge),
            max_read_depth: small(attr.max_qp_init_rd_atom),
            max_responder_depth: small(attr.max_qp_rd_atom),
            max_region: attr.max_mr_size,
        };
        let context = Arc::new(context);
        Ok(Self(Arc::new(Inner {
            info,
            choice: backend::choose(&context, forced)?,
            events: Events::new(context.clone()),
            attributes,
            probed: Probed::default(),
            context,
        })))
    }

    /// Its name and limits.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The path that its queues take.
    pub fn backend(&self) -> Backend {
        if self.direct().is_some() { Backend::Direct } else { Backend::Verbs }
    }

    /// Why it takes that path, in words.
    pub fn backend_reason(&self) -> &str {
        &self.0.choice.reason
    }

    /// Queries one port. The first is 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        let DeviceInfo { name, ports, .. } = self.info();
        if !(1..=*ports).contains(&number) {
            let message = format!("{name} has no port {number}: choose one from 1 to {ports}");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        Port::query(self.context(), number, *ports)
    }

    /// Queries every port.
    pub fn ports(&self) -> Result<Vec<Port>> {
        (1..=self.info().ports).map(|number| self.port(number)).collect()
    }

    /// Takes the next asynchronous event, waiting up to `timeout` for one.
    ///
    /// Events are acknowledged as they are read, so none can hold up a drop. On an adopted
    /// context, this makes the `async_fd` non-blocking and competes with its owner for events.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.0.events.next(timeout)
    }

    /// A descriptor that is readable when [`Device::next_event`] has something.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.events.fd()
    }

    /// The `struct ibv_context *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.context().as_ptr().cast()
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    /// libmlx5, on the direct path.
    pub(crate) fn direct(&self) -> Option<&'static Mlx5> {
        self.0.choice.direct
    }

    pub(crate) fn events(&self) -> &Events {
        &self.0.events
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// libmlx5, if it drives this device, on either path.
    pub(crate) fn mlx5(&self) -> Option<&'static Mlx5> {
        Mlx5::get().ok().filter(|mlx5| self.context().is_mlx5(mlx5))
    }

    pub(crate) fn attributes(&self) -> &ibv_device_attr_ex {
        &self.0.attributes
    }

    pub(crate) fn probed(&self) -> &Probed {
        &self.0.probed
    }

    /// Whether a command failed because the device is gone. From a live one, EIO is a firmware error.
    pub(crate) fn is_removed(&self, error: &std::io::Error) -> bool {
        matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODEV))
            && self.context().query_port(1).is_err()
    }

    pub(crate) fn first_active_port(&self) -> Result<Port> {
        let active = self.ports()?.into_iter().find(|port| port.state == PortState::Active);
        active.map_or_else(|| self.port(1)?.require_active(&self.info().name), Ok)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.info().name)
            .field("backend", &self.backend())
            .finish()
    }
}

/// Gives `None` if the kernel has no RDMA support loaded.
fn device_list() -> Result<Option<DeviceList>> {
    match DeviceList::new(Verbs::get()?) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(None),
        list => list.map(Some).map_err(|error| Error::os("list the RDMA devices", error)),
    }
}

/// Options for opening or adopting a [`Device`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    name: Option<String>,
    backend: Option<Backend>,
}

impl DeviceOptions {
    /// Opens the device of this name, not the default one.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.to_owned());
        self
    }

    /// Forces a back end. Otherwise `MLX5_DIRECT_BACKEND` decides, and without that the device.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// Opens the device with a context of its own.
    pub fn open(&self) -> Result<Device> {
        let not_found = |message: String| Err(Error::new(ErrorKind::NotFound, message));
        let Some(list) = device_list()?.filter(|list| !list.names().is_empty()) else {
            let wanted = self
                .name
                .as_ref()
                .map_or(String::new(), |name| format!(" named {name:?}, or any other"));
            return not_found(format!(
                "there is no RDMA device{wanted}: load the card's kernel driver (modprobe mlx5_ib) and \
                 install ibverbs-providers, or run under `mlx5-direct emulate`"
            ));
        };
        let names = list.names();
        let open = |index: usize| {
            let context = list.open(index).map_err(|error| {
                Error::os(format_args!("open {}", names[index]), error).note(
                    "check that /dev/infiniband is there and that this user may write its nodes",
                )
            })?;
            Device::new(context, self.backend)
        };
        match &self.name {
            Some(name) => match names.iter().position(|candidate| candidate == name) {
                Some(index) => open(index),
                None => not_found(format!(
                    "there is no RDMA device named {name:?}: choose {}",
                    names.join(" or ")
                )),
            },
            None => (0..names.len())
                .filter_map(|index| open(index).ok())
                .find(|device| device.first_active_port().is_ok())
                .map_or_else(|| open(0), Ok),
        }
    }

    /// Takes an application's `struct ibv_context *`, and never closes it.
    ///
    /// # Safety
    /// `context` must stay open until the result and everything made from it have been dropped.
    #[allow(unsafe_code)]
    pub unsafe fn adopt(&self, context: NonNull<c_void>) -> Result<Device> {
        // SAFETY: passed on to the caller.
        Device::new(unsafe { Context::adopt(Verbs::get()?, context.cast()) }, self.backend)
    }
}
