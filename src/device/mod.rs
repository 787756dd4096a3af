//! Finding and opening devices.

mod address;
mod backend;
mod egress;
pub(crate) mod encoding;
mod event;
mod feature;
mod port;
mod route;
#[cfg(feature = "serde")]
pub(crate) mod serde;
mod uar;

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;
use std::{cmp, fmt};

pub use address::Address;
pub use backend::Backend;
pub(crate) use egress::Egress;
use event::Events;
pub use event::{Event, QueueId};
use feature::Probed;
pub(crate) use feature::{AtomicReplies, MaskedReplies, cache_probe};
pub use feature::{Feature, TagLimits};
pub use port::{GidEntry, GidKind, LinkLayer, Mtu, Port, PortState};
pub use route::Route;
use uar::Registers;
pub(crate) use uar::allows_blueflame;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::verbs::ibv_device_attr_ex;
use crate::sys::{Context, DeviceList, Mlx5, Verbs, os};
use crate::util::Deadline;

/// A device's identity and limits, from `struct ibv_device_attr`.
#[doc(alias = "ibv_device_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The kernel's name for the device, such as `mlx5_0`.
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
    /// The maximum number of QPs.
    pub max_qps: u32,
    /// The maximum depth of a send or receive queue. On mlx5, large WQEs lower the real limit.
    pub max_depth: u32,
    /// The longest gather or scatter list.
    pub max_sges: u32,
    /// The longest scatter list of a READ.
    pub max_read_sges: u32,
    /// The most entries in a CQ.
    pub max_cq_entries: u32,
    /// The maximum depth of an SRQ, or 0 if the device has no SRQs.
    pub max_srq_depth: u32,
    /// The longest scatter list in an SRQ.
    pub max_srq_sges: u32,
    /// The most READs and atomics that a QP can have outstanding as the requester.
    pub max_read_depth: u8,
    /// The most READs and atomics that a QP can serve at once.
    pub max_responder_depth: u8,
    /// The size of the largest MR, in bytes.
    pub max_region: u64,
}

/// An open RDMA device (`struct ibv_context`). Clones share it, and it outlives all its objects.
///
/// ```
/// use mlx5_direct::{Device, Feature};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// let device = Device::open_default()?; // or Device::open("mlx5_0")
/// println!("{} uses the {} back end", device.info().name, device.backend());
/// for port in device.ports()? {
///     println!("port {} is {}, on {}", port.number, port.state, port.link_layer);
/// }
/// if device.has(Feature::Dc) {
///     println!("it has DC");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "ibv_context")]
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    info: DeviceInfo,
    /// libmlx5, on the direct path.
    direct: Option<&'static Mlx5>,
    backend_reason: String,
    events: Events,
    attributes: ibv_device_attr_ex,
    probed: Probed,
    registers: Registers,
    context: Arc<Context>,
}

impl Device {
    /// How long a wait for completions goes without a look at whether the device has failed.
    pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(250);

    /// Returns the names of the RDMA devices of every vendor, as `ibv_get_device_list` does.
    ///
    /// # Errors
    /// [`MissingLibrary`](crate::ErrorKind::MissingLibrary) if libibverbs cannot be loaded, and
    /// [`Os`](crate::ErrorKind::Os) if it cannot list the devices. A host with no device returns an
    /// empty list.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<String>> {
        Ok(device_list()?.map(|list| list.names()).unwrap_or_default())
    }

    /// Opens the first device with an active port that [has RDMA](Port::has_rdma). Failing that, it
    /// opens the first with any active port, or else the first that can be opened.
    ///
    /// # Errors
    /// As for [`DeviceOptions::open`].
    pub fn open_default() -> Result<Self> {
        Self::options().open()
    }

    /// Opens the device of this name, as `ibv_open_device` does.
    ///
    /// # Errors
    /// As for [`DeviceOptions::open`].
    #[doc(alias("ibv_open_device"))]
    pub fn open(name: &str) -> Result<Self> {
        Self::options().name(name).open()
    }

    /// Returns options for opening or adopting a device.
    pub fn options() -> DeviceOptions {
        DeviceOptions::default()
    }

    /// Makes `fork` safe for registered memory, as `ibv_fork_init` does. Call it before any `open`.
    ///
    /// On Linux 5.12 and later this does nothing. A child must not use the handles that it
    /// inherits. It may drop them, which leaves the parent's objects alone.
    ///
    /// # Errors
    /// [`MissingLibrary`](crate::ErrorKind::MissingLibrary) if libibverbs cannot be loaded, and
    /// [`Os`](crate::ErrorKind::Os) if memory has been registered already.
    #[doc(alias = "ibv_fork_init")]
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
        let (direct, backend_reason) = backend::choose(&context, forced)?;
        let (context, (probed, registers)) = (Arc::new(context), Default::default());
        let events = Events::new(context.clone());
        let inner =
            Inner { info, direct, backend_reason, events, attributes, probed, registers, context };
        Ok(Self(Arc::new(inner)))
    }

    /// Returns the device's name and limits, as `ibv_query_device` does.
    #[doc(alias = "ibv_query_device")]
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Returns the back end that the device's queues use.
    pub fn backend(&self) -> Backend {
        if self.direct().is_some() { Backend::Direct } else { Backend::Verbs }
    }

    /// Returns why that back end was chosen, in words.
    pub fn backend_reason(&self) -> &str {
        &self.0.backend_reason
    }

    /// Queries a port, as `ibv_query_port` does. Ports are numbered from 1.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the device has no such port, and
    /// [`Os`](crate::ErrorKind::Os) if the query fails.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, number: u8) -> Result<Port> {
        let DeviceInfo { name, ports, .. } = self.info();
        if !(1..=*ports).contains(&number) {
            let message = format!("{name} has no port {number}: choose one from 1 to {ports}");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        Port::query(self, number)
    }

    /// Queries every port, as `ibv_query_port` does.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if a query fails.
    pub fn ports(&self) -> Result<Vec<Port>> {
        (1..=self.info().ports).map(|number| self.port(number)).collect()
    }

    /// Waits up to `timeout` for the next asynchronous event, as `ibv_get_async_event` does.
    ///
    /// Events are acknowledged as they are read, so none can block a drop. On an adopted context,
    /// this makes `async_fd` non-blocking and competes with the context's owner for events.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the device's events cannot be read, as after its removal. A
    /// time-out returns `Ok(None)`.
    #[doc(alias("ibv_get_async_event", "ibv_ack_async_event"))]
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.0.events.next(timeout)
    }

    /// Returns a descriptor, in place of `async_fd`, that is readable when [`Device::next_event`]
    /// has an event.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the descriptor cannot be created.
    #[doc(alias = "async_fd")]
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.events.fd()
    }

    /// Returns the `struct ibv_context *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.context().as_ptr().cast()
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    /// libmlx5, on the direct path.
    pub(crate) fn direct(&self) -> Option<&'static Mlx5> {
        self.0.direct
    }

    pub(crate) fn events(&self) -> &Events {
        &self.0.events
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns libmlx5 if it drives this device, whichever back end is in use.
    pub(crate) fn mlx5(&self) -> Option<&'static Mlx5> {
        Mlx5::get().ok().filter(|mlx5| self.context().is_mlx5(mlx5))
    }

    pub(crate) fn attributes(&self) -> &ibv_device_attr_ex {
        &self.0.attributes
    }

    pub(crate) fn probed(&self) -> &Probed {
        &self.0.probed
    }

    /// Counts the [events](Event) of a port's state or addresses that [`Device::check`] and
    /// [`Device::next_event`] have found so far. A library can watch this without taking the events.
    pub fn port_events(&self) -> u64 {
        self.0.events.port_events()
    }

    /// Checks that the device has not reported its failure or removal. A failed device writes no
    /// more CQEs, not even to flush. The device then writes no more CQEs, not even to flush. The
    /// check makes a system call, and leaves the event for [`Device::next_event`]. An adopted
    /// context always passes, since its owner reads its events.
    ///
    /// # Errors
    /// [`Failed`](crate::ErrorKind::Failed) if the device has failed or been removed.
    pub fn check(&self) -> Result<()> {
        if self.context().is_adopted() || !self.0.events.has_failed() {
            return Ok(());
        }
        let message = format!(
            "{} has failed or been removed: drop its objects, and open it again",
            self.info().name
        );
        Err(Error::new(ErrorKind::Failed, message))
    }

    /// As [`Device::check`], for a loop that polls until `deadline`. A short wait makes no system
    /// call.
    pub(crate) fn check_during(&self, deadline: Deadline) -> Result<()> {
        if deadline.elapsed() < Self::CHECK_INTERVAL { Ok(()) } else { self.check() }
    }

    /// Returns whether any port has InfiniBand or RoCE.
    pub(crate) fn has_rdma(&self) -> Result<bool> {
        Ok(self.best_port(Port::has_rdma)?.has_rdma())
    }

    /// Returns the first port that is active and `suitable`. Failing that, it returns one that is
    /// suitable or else active, so that an error can say what that port lacks.
    pub(crate) fn best_port(&self, suitable: fn(&Port) -> bool) -> Result<Port> {
        let rank = |port: &Port| (suitable(port), port.state == PortState::Active);
        let mut best = self.port(1)?;
        for number in 2..=self.info().ports {
            if rank(&best) == (true, true) {
                break;
            }
            best = cmp::max_by_key(self.port(number)?, best, rank);
        }
        Ok(best)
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

fn open_error(name: &str, error: std::io::Error) -> Error {
    let cause = match error.raw_os_error() {
        Some(libc::EAGAIN) => "the device has failed, and may be recovering: see dmesg",
        Some(libc::ENOMEM) => "the host or the device is out of resources",
        _ => "check that /dev/infiniband is there and that this user may write its nodes",
    };
    Error::os(format_args!("open {name}"), error).guess(cause)
}

/// Opens no more of `devices`, which is not empty, than it takes to find the best.
fn default_device(mut devices: impl Iterator<Item = Result<Device>>) -> Result<Device> {
    const BEST: u8 = 3;
    let ranked = |device: Result<Device>| {
        let rank = device.as_ref().map_or(0, |device| {
            let ports = device.ports().unwrap_or_default().into_iter();
            let active = ports.filter(|port| port.state == PortState::Active);
            active.map(|port| if port.has_rdma() { BEST } else { 2 }).max().unwrap_or(1)
        });
        (rank, device)
    };
    let mut best = ranked(devices.next().expect("there is a device"));
    while best.0 < BEST
        && let Some(next) = devices.next()
    {
        best = cmp::max_by_key(ranked(next), best, |(rank, _)| *rank);
    }
    best.1
}

/// Returns `None` if the kernel has no RDMA support loaded.
fn device_list() -> Result<Option<DeviceList>> {
    let failed = |error| Error::os("list the RDMA devices", error);
    // libibverbs passes over the devices and providers whose files it cannot open, and looks for
    // providers only once. It holds up to four files open.
    os::spare_descriptors(4).map_err(failed)?;
    match DeviceList::new(Verbs::get()?) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(None),
        list => list.map(Some).map_err(failed),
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
    /// Sets the name of the device to open. The default is the choice of [`Device::open_default`].
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.to_owned());
        self
    }

    /// Forces a back end. Otherwise `MLX5_DIRECT_BACKEND` decides, or else the kind of device.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// Opens the device with a context of its own, as `ibv_open_device` does.
    ///
    /// # Errors
    /// - [`MissingLibrary`](crate::ErrorKind::MissingLibrary) if libibverbs cannot be loaded.
    /// - [`NotFound`](crate::ErrorKind::NotFound) if there is no such device.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the direct path was forced, and only
    ///   verbs can drive the device.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `MLX5_DIRECT_BACKEND` names no back
    ///   end.
    /// - [`Os`](crate::ErrorKind::Os) if the device cannot be opened or queried.
    pub fn open(&self) -> Result<Device> {
        let not_found = |message: String| Err(Error::new(ErrorKind::NotFound, message));
        let Some(list) = device_list()?.filter(|list| !list.names().is_empty()) else {
            let wanted = self.name.as_ref().map(|name| format!(" named {name:?}, or any other"));
            let wanted = wanted.unwrap_or_default();
            return not_found(format!(
                "there is no RDMA device{wanted}: load the card's kernel driver (modprobe mlx5_ib) and \
                 install ibverbs-providers, or run under `mlx5-direct emulate`"
            ));
        };
        let names = list.names();
        let open = |index: usize| {
            let failed = |error| open_error(&names[index], error);
            Device::new(list.open(index).map_err(failed)?, self.backend)
        };
        let Some(name) = &self.name else {
            return default_device((0..names.len()).map(open));
        };
        let Some(index) = names.iter().position(|candidate| candidate == name) else {
            let names = names.join(" or ");
            return not_found(format!("there is no RDMA device named {name:?}: choose {names}"));
        };
        open(index)
    }

    /// Adopts an application's `struct ibv_context *`, and never closes it.
    ///
    /// # Errors
    /// As for [`open`](Self::open), except that no device is looked up.
    ///
    /// # Safety
    /// `context` must stay open until the result and everything made from it have been dropped.
    #[allow(unsafe_code)]
    pub unsafe fn adopt(&self, context: NonNull<c_void>) -> Result<Device> {
        // SAFETY: passed on to the caller.
        Device::new(unsafe { Context::adopt(Verbs::get()?, context.cast()) }, self.backend)
    }
}
