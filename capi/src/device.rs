//! Devices and their ports.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use mlx5_direct::{Backend, Device, DeviceOptions, Feature, LinkLayer, PortState, Uc};

use crate::arguments::{create, destroy, out_array, raw, required, text};
use crate::error::{Code, Result, counting, status};
use crate::options::convert;
use crate::revision::{growing, query};
use crate::verbs::ibv_context;

/// Leaves the back end to MLX5_DIRECT_BACKEND in the environment, and without that to the device.
pub const MLX5D_BACKEND_AUTO: u32 = 0;
/// WQEs go straight into an mlx5 device's rings.
pub const MLX5D_BACKEND_DIRECT: u32 = 1;
/// Requests go through libibverbs, on any InfiniBand or RoCE device.
pub const MLX5D_BACKEND_VERBS: u32 = 2;

/// The capability of atomics. A device that replies big-endian has it, but refuses them from C.
pub const MLX5D_CAP_ATOMICS: u32 = 1;
/// The capability of UC QPs.
pub const MLX5D_CAP_UC: u32 = 2;
/// The capability of DC initiators and targets. Only the direct back end has it.
pub const MLX5D_CAP_DC: u32 = 3;
/// The capability of registering a dma-buf.
pub const MLX5D_CAP_DMABUF: u32 = 4;
/// MLX5D_ACCESS_ON_DEMAND, for RC's sends, receives, WRITEs and READs. Since version 4.
pub const MLX5D_CAP_ON_DEMAND_PAGING: u32 = 5;
/// Multicast groups. Since version 4.
pub const MLX5D_CAP_MULTICAST: u32 = 6;

/// An open RDMA device: an `ibv_context`.
pub struct mlx5d_device(pub(crate) Device);

/// The kernel's name for a device.
#[repr(C)]
pub struct mlx5d_device_name {
    /// Such as "mlx5_0".
    pub name: [c_char; 64],
}

/// What a device is, and how much it allows.
#[repr(C)]
pub struct mlx5d_device_info {
    /// Such as "mlx5_0".
    pub name: [c_char; 64],
    /// The firmware's version.
    pub firmware: [c_char; 64],
    /// Why this back end was chosen, in words.
    pub backend_reason: [c_char; 256],
    /// The node GUID, in host order.
    pub guid: u64,
    /// The largest MR, in bytes.
    pub max_region: u64,
    /// MLX5D_BACKEND_DIRECT or MLX5D_BACKEND_VERBS.
    pub backend: u32,
    /// The number of ports.
    pub ports: u32,
    /// The most QPs.
    pub max_qps: u32,
    /// The deepest send or receive queue. Large requests lower it on mlx5.
    pub max_depth: u32,
    /// The longest gather or scatter list.
    pub max_sges: u32,
    /// The most entries in a CQ.
    pub max_cq_entries: u32,
    /// The deepest SRQ; 0 if the device has none.
    pub max_srq_depth: u32,
    /// The most READs and atomics that a QP can have on the wire.
    pub max_read_depth: u32,
}

growing!(info: mlx5d_device_info = 432);

/// A port, as it was when queried.
#[repr(C)]
pub struct mlx5d_port_info {
    /// 1 if the port carries traffic, or else 0.
    pub active: u32,
    /// 1 for RoCE, and 0 for InfiniBand.
    pub ethernet: u32,
    /// The base LID; 0 on RoCE.
    pub lid: u32,
    /// The MTU in use, in bytes.
    pub mtu: u32,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The index of the GID that a QP takes by default; -1 if it has none.
    pub gid_index: i32,
    /// The GID at that index.
    pub gid: [u8; 16],
}

growing!(info: mlx5d_port_info = 40);

/// Writes the names of up to `max` RDMA devices of any vendor, and returns the number that there
/// are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_list(names: *mut mlx5d_device_name, max: usize) -> c_int {
    counting(|| {
        // SAFETY: the caller has room for `max`.
        let (room, names) = (unsafe { out_array(names, max, "names") }?, Device::list()?);
        for (slot, name) in room.iter_mut().zip(&names) {
            slot.write(mlx5d_device_name { name: text(name) });
        }
        Ok(names.len())
    })
}

fn options(backend: u32) -> Result<DeviceOptions> {
    match backend {
        MLX5D_BACKEND_AUTO => Ok(Device::options()),
        MLX5D_BACKEND_DIRECT => Ok(Device::options().backend(Backend::Direct)),
        MLX5D_BACKEND_VERBS => Ok(Device::options().backend(Backend::Verbs)),
        _ => Err(Code::invalid(format!("`backend` is {backend}, not an MLX5D_BACKEND_*"))),
    }
}

/// Opens a device on an MLX5D_BACKEND_*. A null name takes the first that has an active port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_open(
    name: *const c_char,
    backend: u32,
    out: Option<&mut MaybeUninit<*mut mlx5d_device>>,
) -> c_int {
    create(out, || {
        let mut options = options(backend)?;
        if !name.is_null() {
            // SAFETY: the caller passes a C string.
            options = options.name(&unsafe { CStr::from_ptr(name) }.to_string_lossy());
        }
        Ok(mlx5d_device(options.open()?))
    })
}

/// Adopts a context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_adopt(
    ibv_context: Option<NonNull<ibv_context>>,
    backend: u32,
    out: Option<&mut MaybeUninit<*mut mlx5d_device>>,
) -> c_int {
    create(out, || {
        let context = required(ibv_context, "ibv_context")?.cast();
        // SAFETY: the rules of adoption are the driver's.
        Ok(mlx5d_device(unsafe { options(backend)?.adopt(context) }?))
    })
}

/// Destroys the handle. The device closes after everything made from it.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_close(device: Option<Box<mlx5d_device>>) {
    destroy(device);
}

/// Returns the `ibv_context`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_raw(device: Option<&mlx5d_device>) -> *mut ibv_context {
    raw(device, |device| device.0.as_raw())
}

/// Fills `info`, whose `sizeof` is `size`. As in every query, fields that the library is too old to
/// know become 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_query(
    device: Option<&mlx5d_device>,
    info: *mut mlx5d_device_info,
    size: usize,
) -> c_int {
    let get = || {
        let device = &required(device, "device")?.0;
        let info = device.info();
        Ok(mlx5d_device_info {
            name: text(&info.name),
            firmware: text(&info.firmware),
            backend_reason: text(device.backend_reason()),
            guid: info.guid,
            max_region: info.max_region,
            backend: match device.backend() {
                Backend::Direct => MLX5D_BACKEND_DIRECT,
                _ => MLX5D_BACKEND_VERBS,
            },
            ports: info.ports.into(),
            max_qps: info.max_qps,
            max_depth: info.max_depth,
            max_sges: info.max_sges,
            max_cq_entries: info.max_cq_entries,
            max_srq_depth: info.max_srq_depth,
            max_read_depth: info.max_read_depth.into(),
        })
    };
    // SAFETY: the caller has `size` bytes there.
    unsafe { query(info, size, get) }
}

/// Fills `info` for a port. The first is 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_port_query(
    device: Option<&mlx5d_device>,
    port: u32,
    info: *mut mlx5d_port_info,
    size: usize,
) -> c_int {
    let get = || {
        let port = required(device, "device")?.0.port(convert(port, "port")?)?;
        let gid = port.default_gid();
        Ok(mlx5d_port_info {
            active: (port.state == PortState::Active).into(),
            ethernet: (port.link_layer == LinkLayer::Ethernet).into(),
            lid: port.lid.into(),
            mtu: port.active_mtu.bytes(),
            max_message: port.max_message,
            gid_index: gid.map_or(-1, |entry| entry.index.into()),
            gid: gid.map_or([0; 16], |entry| entry.gid.octets()),
        })
    };
    // SAFETY: the caller has `size` bytes there.
    unsafe { query(info, size, get) }
}

/// Returns 1 if the device has an MLX5D_CAP_* on its back end, and 0 if not, or if the library does
/// not know that capability. Finding out may need an active port.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_has(device: Option<&mlx5d_device>, capability: u32) -> c_int {
    counting(|| {
        let device = &required(device, "device")?.0;
        Ok(usize::from(match capability {
            MLX5D_CAP_ATOMICS => device.has_atomics(),
            MLX5D_CAP_UC => device.has_transport::<Uc>()?,
            MLX5D_CAP_DC => device.has(Feature::Dc),
            MLX5D_CAP_DMABUF => device.has_dmabuf()?,
            MLX5D_CAP_ON_DEMAND_PAGING => device.has(Feature::OnDemandPaging),
            MLX5D_CAP_MULTICAST => device.has(Feature::Multicast),
            _ => false,
        }))
    })
}

/// Makes it safe to fork while memory is registered, on Linux before 5.12. Call it before opening
/// any device. A child may destroy the handles that it inherits, but not use them.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_prepare_for_fork() -> c_int {
    status(|| Ok(Device::prepare_for_fork()?))
}
