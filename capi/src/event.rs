//! Asynchronous events.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use mlx5_direct::Event;

use crate::arguments::{required, text, timeout};
use crate::device::mlx5d_device;
use crate::error::counting;

/// An event with no kind of its own. Treat a kind that you do not know as this.
pub const MLX5D_EVENT_OTHER: u32 = 0;
/// The device has failed. Destroy everything made from it, and open it again.
pub const MLX5D_EVENT_DEVICE_FAILED: u32 = 1;
/// The port became active.
pub const MLX5D_EVENT_PORT_ACTIVE: u32 = 2;
/// The port lost its link.
pub const MLX5D_EVENT_PORT_DOWN: u32 = 3;
/// The port's LID, GIDs, P_Keys or subnet manager changed, so addresses may be stale.
pub const MLX5D_EVENT_PORT_CHANGED: u32 = 4;
/// The QP failed outside any completion, as when its peer violates an rkey's access flags.
pub const MLX5D_EVENT_QP_FAILED: u32 = 5;
/// A CQ or an SRQ has failed.
pub const MLX5D_EVENT_QUEUE_FAILED: u32 = 6;

/// Something that happened to a device, a port or a queue.
#[repr(C)]
pub struct mlx5d_event {
    /// An MLX5D_EVENT_*.
    pub kind: u32,
    /// The number of the port or the QP, or else 0.
    pub number: u32,
    /// Zeros.
    pub reserved: [u64; 3],
    /// What happened, in words.
    pub text: [c_char; 96],
}

/// Waits for the next event. Returns 1 if it has filled `event`, and 0 if the time ran out. An
/// event needs no acknowledgement. On an adopted context, this competes with its owner for events.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_next_event(
    device: Option<&mlx5d_device>,
    timeout_ms: c_int,
    event: Option<&mut MaybeUninit<mlx5d_event>>,
) -> c_int {
    counting(|| {
        let (device, out) = (required(device, "device")?, required(event, "event")?);
        let Some(event) = device.0.next_event(timeout(timeout_ms))? else { return Ok(0) };
        let (kind, number) = match event {
            Event::DeviceFailed => (MLX5D_EVENT_DEVICE_FAILED, 0),
            Event::PortActive(port) => (MLX5D_EVENT_PORT_ACTIVE, port.into()),
            Event::PortDown(port) => (MLX5D_EVENT_PORT_DOWN, port.into()),
            Event::PortChanged(port) => (MLX5D_EVENT_PORT_CHANGED, port.into()),
            Event::QpFailed(qpn) | Event::QpInvalidRequest(qpn) | Event::QpAccessViolation(qpn) => {
                (MLX5D_EVENT_QP_FAILED, qpn)
            }
            Event::CqFailed(_) | Event::SrqFailed(_) => (MLX5D_EVENT_QUEUE_FAILED, 0),
            _ => (MLX5D_EVENT_OTHER, 0),
        };
        out.write(mlx5d_event { kind, number, reserved: [0; 3], text: text(&event.to_string()) });
        Ok(1)
    })
}

/// Returns a descriptor that is readable when there is an event. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_event_fd(device: Option<&mlx5d_device>) -> c_int {
    counting(|| Ok(required(device, "device")?.0.event_fd()?.as_raw_fd() as usize))
}
