//! Probes for the capabilities that verbs has no query for.
//!
//! An mlx5 device that can only reply big-endian is reported by the kernel as having no atomics,
//! just like one that has none, and masked atomics are not reported at all. A fetch-add on a
//! loopback QP shows which it is.

use std::sync::Arc;
use std::time::Duration;

use super::{QueuePair, Rc, Request, kind};
use crate::device::{AtomicReplies, Device, Feature, MaskedReplies, Port, Route, cache_probe};
use crate::error::{Error, Result, Status};
use crate::memory::{Access, Memory, RemoteRegion};
use crate::sys::verbs::*;
use crate::sys::{Cq, CqKind, Mkey, Qp, QpSpec};

/// How long a probe waits for its request in loopback.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

impl Device {
    /// As [`Device::offers`], and runs the probe of a feature that has one.
    pub(crate) fn probe(&self, feature: Feature) -> Result<()> {
        self.offers(feature)?;
        let refuse = |why| Err(feature.refusal(self, why));
        match feature {
            Feature::IndirectKeys => {
                let key =
                    Mkey::indirect(self.direct_for(feature)?, self.protection_domain()?.raw(), 2);
                key.map(drop).map_err(|error| feature.mkey_error(self, error))
            }
            Feature::MaskedAtomics => match Route::new()
                .resolve(self)
                .map(|_| self.masked_replies())?
            {
                Some(replies) if replies.has_both() => Ok(()),
                Some(_) => refuse(Feature::LACKING),
                None => refuse("their probe in loopback could not be run, or timed out: ask again"),
            },
            Feature::MultiPacketSend if needs_inline_header(self)? => {
                refuse("it needs the L2 header of each frame inside the WQE")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn atomic_replies(&self) -> AtomicReplies {
        if self.attributes().orig_attr.atomic_cap != IBV_ATOMIC_NONE {
            return AtomicReplies::HostOrder;
        }
        let probe = || try_atomic(self, 8, |qp, word| qp.fetch_add(word, 1));
        self.mlx5().and_then(|_| cache_probe(&self.probed().atomics, probe)).unwrap_or_default()
    }

    /// Only for the direct path. Returns `None` if the probe could not be run.
    pub(crate) fn masked_replies(&self) -> Option<MaskedReplies> {
        let probe = || {
            Some(MaskedReplies {
                narrow: try_atomic(self, 4, |qp, word| qp.masked_fetch_add(word, 1u32, 0))?,
                wide: try_atomic(self, 8, |qp, word| qp.masked_fetch_add(word, 1u64, 0))?,
            })
        };
        cache_probe(&self.probed().masked_atomics, probe)
    }
}

/// Has `increment` add one to a word of `bytes`. Returns `None` if that could not be tried.
fn try_atomic(
    device: &Device,
    bytes: usize,
    increment: fn(&mut QueuePair<Rc>, RemoteRegion) -> Request<'_, kind::Atomic>,
) -> Option<AtomicReplies> {
    let unused_bits = 64 - 8 * bytes;
    let pattern = 0x0102_0304_0506_0708u64 >> unused_bits;
    let pd = device.protection_domain().ok()?;
    let mut cq = device.completion_queue(2).ok()?;
    let mut qp = pd.rc(&cq).send_depth(2).recv_depth(0).retries(1).assume_atomics().build().ok()?;
    let Ok(mut target) = pd.shared(Memory::zeroed(8).ok()?, Access::REMOTE_ATOMIC) else {
        return Some(AtomicReplies::None);
    };
    target.write(0, &pattern.to_le_bytes()).ok()?;
    qp.connect(&qp.address()).ok()?;
    increment(&mut qp, target.remote()).into_buffer(pd.buffer(8).ok()?).ok()?;

    let mut reply = None;
    let drained = qp.drain(&mut cq, PROBE_TIMEOUT, |completion| reply = completion.fetched());
    // A request that got no answer says nothing about the device.
    let status = |error: Error| error.failure().map(|failure| failure.status());
    if matches!(drained.map_err(status), Err(None | Some(Status::RetryExceeded))) {
        return None;
    }
    Some(match reply {
        _ if target.load_acquire(0) != Ok(pattern + 1) => AtomicReplies::None,
        Some(reply) if reply == pattern => AtomicReplies::HostOrder,
        Some(reply) if reply.swap_bytes() >> unused_bits == pattern => AtomicReplies::BigEndian,
        _ => AtomicReplies::None,
    })
}

/// Whether the device must find the L2 header of a frame inside its WQE. The kernel tells only
/// libmlx5.
fn needs_inline_header(device: &Device) -> Result<bool> {
    let port = device.best_port(Port::is_ethernet)?;
    if !port.is_ethernet() {
        return Ok(false);
    }
    if let Some(&answer) = device.probed().needs_inline_header.get() {
        return Ok(answer);
    }
    let pd = device.protection_domain()?;
    let probe = || {
        let cq = Arc::new(Cq::new(device.context().clone(), 1, None, CqKind::Plain)?);
        let spec = QpSpec {
            qp_type: IBV_QPT_RAW_PACKET,
            srq: None,
            send_cq: cq.clone(),
            recv_cq: cq,
            // libmlx5 rings this QP itself, so no other QP may share its register.
            thread_domain: device.own_register(true).and_then(|own| pd.on_register(Some(own)).ok()),
            pd: pd.raw().clone(),
        };
        let qp =
            Qp::new(spec, ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..Default::default() })?;
        let attr =
            ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: port.number, ..Default::default() };
        qp.modify(attr, IBV_QP_PORT)?;
        [IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR]
            .into_iter()
            .try_for_each(|state| qp.set_state(state))?;
        qp.needs_inline_header()
    };
    let answer = probe().map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM) => Error::os("try a raw Ethernet QP, which takes CAP_NET_RAW", error),
        _ => Error::os("try a raw Ethernet QP", error),
    })?;
    Ok(*device.probed().needs_inline_header.get_or_init(|| answer))
}
