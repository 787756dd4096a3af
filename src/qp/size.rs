//! Agreeing on a QP's size with the device.

use std::io;

use mlx5_hwdefs::{DS_BYTES, InlineSeg, MAX_DS, Transport};

use super::builder::Settings;
use crate::device::{DeviceInfo, Feature};
use crate::error::{Error, ErrorKind, Result, at_most};
use crate::queue::{CqSpace, RecvLayout, SendLimits};
use crate::sys::verbs::ibv_qp_cap;
use crate::sys::{Qp, QpSpec};

const DEFAULT_DEPTH: usize = 128;
const DEFAULT_INLINE: usize = 64;
/// Enough for the headers of Ethernet, IPv6 and TCP with its usual options.
const DEFAULT_TSO_INLINE: usize = 128;
/// A 16-bit counter must tell apart all the WQEBBs that are outstanding.
const MAX_WQEBBS: usize = 1 << 15;

/// The depths, SGE counts and inline limit of a QP, as in `struct ibv_qp_cap`.
#[doc(alias("ibv_qp_cap"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpLimits {
    /// The number of send requests that can be outstanding.
    pub send_depth: usize,
    /// The number of receives that can be posted; 0 with an SRQ.
    pub recv_depth: usize,
    /// The longest gather list.
    pub send_sges: usize,
    /// A receive's longest scatter list.
    pub recv_sges: usize,
    /// The most inline bytes in a request.
    pub max_inline: usize,
}

#[derive(Clone, Copy)]
pub(super) struct QpSize {
    pub(super) limits: QpLimits,
    /// The longest list that can follow an inline header.
    pub(super) sges_after_header: usize,
    /// The size of the largest WQE.
    pub(super) ds: usize,
    /// On verbs, the most bytes that the provider takes inline.
    pub(super) device_inline: u32,
}

impl QpSize {
    fn new(settings: &Settings, limits: QpLimits) -> Self {
        let ds = SendLimits::largest_ds(settings.transport, limits.max_inline, limits.send_sges);
        Self {
            limits,
            sges_after_header: limits.send_sges,
            ds: ds.max(settings.offload_ds()),
            device_inline: 0,
        }
    }

    fn max_depth(&self) -> usize {
        MAX_WQEBBS / mlx5_hwdefs::wqebbs(self.ds)
    }

    fn cap(&self, max_send_sge: usize, max_inline_data: usize) -> ibv_qp_cap {
        let QpLimits { send_depth, recv_depth, recv_sges, .. } = self.limits;
        ibv_qp_cap {
            max_send_wr: send_depth as u32,
            max_recv_wr: recv_depth as u32,
            max_send_sge: max_send_sge as u32,
            max_recv_sge: if recv_depth == 0 { 0 } else { recv_sges as u32 },
            max_inline_data: max_inline_data as u32,
        }
    }

    fn ring_bytes(&self) -> usize {
        let QpLimits { send_depth, recv_depth, recv_sges, .. } = self.limits;
        (send_depth * self.ds * DS_BYTES).next_power_of_two()
            + recv_depth * RecvLayout::stride_for(recv_sges, false)
    }

    /// The size of a QP that an application created, and that was granted `cap`.
    pub(super) fn adopted(settings: &Settings, cap: ibv_qp_cap) -> Result<Self> {
        let transport = settings.transport;
        let room = MAX_DS - SendLimits::prefix_ds(transport);
        let max_inline =
            (cap.max_inline_data as usize).min(room * DS_BYTES - size_of::<InlineSeg>());
        let send_sges = (cap.max_send_sge as usize).min(room);
        let ds = SendLimits::largest_ds(transport, max_inline, 0)
            .max(SendLimits::largest_ds(transport, 0, send_sges))
            .max(settings.offload_ds());
        let depth =
            |asked: Option<usize>, granted: u32| asked.unwrap_or(usize::MAX).min(granted as usize);
        let mut limits = QpLimits {
            send_depth: depth(settings.send_depth, cap.max_send_wr)
                .min(MAX_WQEBBS / mlx5_hwdefs::wqebbs(ds)),
            recv_depth: if !settings.has_receive_queue() {
                0
            } else {
                depth(settings.recv_depth, cap.max_recv_wr).min(MAX_WQEBBS)
            },
            send_sges,
            recv_sges: cap.max_recv_sge.max(1) as usize,
            max_inline,
        };
        if limits.send_depth == 0 || send_sges == 0 {
            return Err(Error::invalid(
                "the QP has no send queue: create it with at least one request and one SGE",
            ));
        }
        let QpLimits { send_depth, recv_depth, .. } = &mut limits;
        let sends = (send_depth, settings.send_depth.is_some());
        let receives = (recv_depth, settings.recv_depth.is_some());
        match settings.spaces() {
            [both, other] if std::ptr::eq(both, other) => shrink_to_fit(both, [sends, receives]),
            [send_space, recv_space] => {
                shrink_to_fit(send_space, [sends, (&mut 0, true)]);
                shrink_to_fit(recv_space, [(&mut 0, true), receives]);
            }
        }
        // On verbs a header takes an SGE, and this QP was made without a spare one.
        let sges_after_header = send_sges - usize::from(settings.pd.device().direct().is_none());
        let device_inline = if transport == Transport::Ethernet { 0 } else { cap.max_inline_data };
        Ok(Self { limits, sges_after_header, ds, device_inline })
    }
}

/// Lowers the depths that a provider granted, if that makes them fit a CQ. Each depth comes with
/// whether the caller has set it. Rounding up less than doubles a depth, so no depth loses half.
///
/// What was asked for is not known. Sends give way first, since a full send queue only needs a poll.
fn shrink_to_fit(
    space: &CqSpace,
    [(sends, are_sends_set), (receives, are_receives_set)]: [(&mut usize, bool); 2],
) {
    let least = |depth: usize, is_set| if is_set { depth } else { depth.min(depth / 2 + 1) };
    let (least_sends, room) = (least(*sends, are_sends_set), space.reservable() as usize);
    if (least_sends + least(*receives, are_receives_set)..*sends + *receives).contains(&room) {
        *receives = (*receives).min(room - least_sends);
        *sends = room - *receives;
    }
}

/// Creates a QP of the size that `settings` asks for, or names the setting that is too large.
pub(super) fn negotiate(settings: &Settings, spec: &QpSpec) -> Result<(Qp, QpSize)> {
    let info = settings.pd.device().info();
    let mut limits = requested(settings, info)?;
    let attempt = |limits| create(settings, spec, QpSize::new(settings, limits));
    let error = match attempt(limits) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => error,
        result => return result.map_err(|error| failed(settings, limits, error)),
    };

    // The size of a WQE has a limit that no query shows, so find it by trying.
    let works = |limits| attempt(limits).is_ok();
    let least =
        QpLimits { send_depth: 1, send_sges: 1, max_inline: settings.least_inline(), ..limits };
    if !works(least) {
        return Err(match (failed(settings, limits, error), settings.offload_ds() * DS_BYTES) {
            (error, 0) => error,
            (error, bytes) => error.note(format_args!("its offloads need WQEs of {bytes} bytes")),
        });
    }
    let max = largest(1, limits.send_sges, |send_sges| works(QpLimits { send_sges, ..least }));
    at_most("send_sges", limits.send_sges, max, &info.name)?;

    let max = largest(least.max_inline, limits.max_inline, |max_inline| {
        works(QpLimits { send_depth: 1, max_inline, ..limits })
    });
    let owner = format!("{} with {} SGE(s) on {}", settings.transport, limits.send_sges, info.name);
    limits.max_inline = at_most("max_inline", settings.max_inline.unwrap_or(max), max, owner)?
        .max(least.max_inline);

    let max = largest(1, limits.send_depth, |send_depth| works(QpLimits { send_depth, ..limits }));
    let owner = format!(
        "{} with {} inline bytes and {} SGE(s)",
        info.name, limits.max_inline, limits.send_sges
    );
    at_most("send_depth", limits.send_depth, max, owner)?;
    attempt(limits).map_err(|error| failed(settings, limits, error))
}

fn requested(settings: &Settings, info: &DeviceInfo) -> Result<QpLimits> {
    let (name, max_depth, max_sges) =
        (&info.name, (info.max_depth as usize).min(MAX_WQEBBS), info.max_sges as usize);
    let recv_depth =
        if settings.has_receive_queue() { settings.recv_depth.unwrap_or(DEFAULT_DEPTH) } else { 0 };
    let inline = if settings.offloads.tso { DEFAULT_TSO_INLINE } else { DEFAULT_INLINE };
    if settings.send_depth == Some(0) {
        return Err(Error::invalid("send_depth must be at least 1"));
    }
    Ok(QpLimits {
        send_depth: at_most(
            "send_depth",
            settings.send_depth.unwrap_or(DEFAULT_DEPTH),
            max_depth,
            name,
        )?,
        recv_depth: at_most("recv_depth", recv_depth, max_depth, name)?,
        send_sges: at_most("send_sges", settings.send_sges, max_sges, name)?,
        recv_sges: at_most("recv_sges", settings.recv_sges, max_sges, name)?,
        max_inline: settings
            .max_inline
            .unwrap_or(inline)
            .clamp(settings.least_inline(), InlineSeg::MAX_LEN),
    })
}

/// Returns `EINVAL` if the size is too large.
fn create(settings: &Settings, spec: &QpSpec, mut size: QpSize) -> io::Result<(Qp, QpSize)> {
    let QpLimits { send_depth, send_sges, max_inline, .. } = size.limits;
    if size.ds > MAX_DS || send_depth > size.max_depth() {
        return Err(io::Error::from_raw_os_error(libc::EINVAL));
    }
    let device = settings.pd.device();
    let is_verbs = device.direct().is_none();
    let takes_umrs = is_verbs && settings.offloads.windows;
    let make = |cap| match device.mlx5() {
        Some(mlx5) => Qp::new_mlx5(mlx5, spec.clone(), cap, settings.mlx5_flags(), takes_umrs),
        None => Qp::new(spec.clone(), cap),
    };
    if !is_verbs {
        // libmlx5 sizes the ring by the inline data alone, so ask for as much as fills a WQE.
        let room = (size.ds - SendLimits::prefix_ds(settings.transport)) * DS_BYTES;
        return Ok((make(size.cap(send_sges, room - size_of::<InlineSeg>()))?, size));
    }
    // An inline header takes an SGE. What the provider cannot take inline is sent from the ring.
    let sges = send_sges + usize::from(max_inline != 0);
    if sges > device.info().max_sges as usize {
        return Err(io::Error::from_raw_os_error(libc::EINVAL));
    }
    // A frame has two parts in the ring, which a provider might not take inline together.
    let mut inline = if settings.transport == Transport::Ethernet { 0 } else { max_inline };
    loop {
        match make(size.cap(sges, inline)) {
            Err(error) if inline != 0 && error.raw_os_error() == Some(libc::EINVAL) => inline /= 2,
            result => {
                let qp = result?;
                size.device_inline = qp.max_inline.min(inline as u32);
                return Ok((qp, size));
            }
        }
    }
}

/// The largest value up to `high` that works, given that `low` does.
fn largest(mut low: usize, mut high: usize, works: impl Fn(usize) -> bool) -> usize {
    if works(high) {
        return high;
    }
    while low + 1 < high {
        let middle = low.midpoint(high);
        *(if works(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}

fn failed(settings: &Settings, limits: QpLimits, error: io::Error) -> Error {
    let (transport, name) = (settings.transport, &settings.pd.device().info().name);
    if transport == Transport::Ethernet && error.raw_os_error() == Some(libc::EPERM) {
        let why = "it takes CAP_NET_RAW: run as root, or use `setcap cap_net_raw+ep`";
        return Feature::Ethernet.refusal(settings.pd.device(), why);
    }
    let action = format!(
        "make a {transport} QP of depths {} and {} on {name}",
        limits.send_depth, limits.recv_depth
    );
    match Error::pinning(action, QpSize::new(settings, limits).ring_bytes(), error) {
        error if error.kind() == ErrorKind::Unsupported => {
            error.note("the device may lack this transport")
        }
        error => error,
    }
}
