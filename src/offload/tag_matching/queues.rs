//! The device's side of a tag matcher: the SRQ, its CQ and the command QP, and their three rings.

#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_hwdefs::doorbell::{CQ_INDEX_MASK, DBREC_CQ_CONSUMER, DBREC_RECV, DBREC_SEND};
use mlx5_hwdefs::{
    Be32, CQE_BYTES, Cqe, CqeFormat, CtrlSeg, DS_BYTES, QUEUE_NUMBER_MASK, Transport, WQEBB_BYTES,
};

use super::list::List;
use super::matching::Matching;
use crate::device::{Address, DeviceInfo, Egress};
use crate::error::{Error, ErrorKind, Result};
use crate::hw::{CqRing, DoorbellRecord, Half, Register, Ring};
use crate::memory::ProtectionDomain;
use crate::queue::{Tracer, WqeTrace};
use crate::sys::verbs::*;
use crate::sys::{Cq, CqKind, Mlx5, Qp, QpSpec, Srq};

/// Only entries of this size can hold a matched message, since its header takes the CQE's own room.
const CQE_SIZE: u16 = 128;

/// A copy of a CQE, with the data that came inside it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) cqe: Cqe,
    pub(super) scattered: [u8; CQE_BYTES],
}

impl Entry {
    /// The message, if it is not in its buffer.
    pub(super) fn data(&self) -> Option<&[u8]> {
        let room = match self.cqe.op_own.format() {
            CqeFormat::Scatter32 => Cqe::SCATTER32_BYTES,
            CqeFormat::Scatter64 => CQE_BYTES,
            _ => return None,
        };
        Some(&self.scattered[..room.min(self.cqe.byte_cnt.get() as usize)])
    }
}

/// An RC QP on the SRQ, which is no [`QueuePair`](crate::QueuePair).
pub(super) struct AttachedQp {
    pub(super) raw: Qp,
    pub(super) address: Address,
}

impl AttachedQp {
    /// With no send queue, the device takes the send side for rendezvous.
    fn new(mlx5: &Mlx5, spec: QpSpec, send_depth: u32, egress: &Egress) -> Result<Self> {
        let cap = ibv_qp_cap {
            max_send_wr: send_depth,
            max_send_sge: send_depth.min(1),
            ..Default::default()
        };
        let failed = |error| Error::os(format_args!("make a tag-matching QP on {egress}"), error);
        let raw = Qp::new_mlx5(mlx5, spec, cap, 0).map_err(failed)?;
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: egress.port.number,
            pkey_index: egress.pkey_index(),
            // The peer's software reads through the matching QP, as far as a region's key allows.
            qp_access_flags: if send_depth == 0 { IBV_ACCESS_REMOTE_READ } else { 0 },
            ..Default::default()
        };
        raw.modify(attr, IBV_QP_ACCESS_FLAGS | IBV_QP_PORT | IBV_QP_PKEY_INDEX).map_err(failed)?;
        let psn = RandomState::new().hash_one(raw.number()) as u32 & QUEUE_NUMBER_MASK;
        Ok(Self { address: egress.address(raw.number(), psn), raw })
    }

    /// Takes it to RTS, with the timers that an RC QP has by default.
    pub(super) fn connect(&self, egress: &Egress, peer: &Address, info: &DeviceInfo) -> Result<()> {
        let attr = ibv_qp_attr {
            ah_attr: egress.towards(peer)?,
            path_mtu: egress.mtu.min(peer.mtu()).code(),
            dest_qp_num: peer.qpn(),
            rq_psn: peer.psn(),
            sq_psn: self.address.psn(),
            max_rd_atomic: info.max_read_depth.min(16),
            max_dest_rd_atomic: info.max_responder_depth,
            min_rnr_timer: 12,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let timers = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let steps = [
            (IBV_QPS_RTR, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (IBV_QPS_RTS, timers | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ];
        let step = |(qp_state, mask)| self.raw.modify(ibv_qp_attr { qp_state, ..attr }, mask);
        steps.into_iter().try_for_each(step).map_err(|error| {
            let (qpn, peer) = (self.address.qpn(), peer.describe());
            Error::os(format_args!("connect QP {qpn:#x} ({egress}) to {peer}"), error)
        })
    }
}

struct Rings {
    cq: CqRing,
    consumer: DoorbellRecord,
    srq: Ring,
    srq_stride: usize,
    srq_record: DoorbellRecord,
    commands: Ring,
    command_record: DoorbellRecord,
    register: Register,
}

pub(super) struct Queues {
    rings: Rings,
    /// The CQEs consumed so far.
    pub(super) polled: u64,
    spares_posted: u16,
    commands_posted: u16,
    pub(super) tracer: Option<Tracer<WqeTrace>>,
    /// libmlx5 makes a command QP too, but keeps its ring to itself.
    command_qp: AttachedQp,
}

impl Queues {
    pub(super) fn new(
        (mlx5, pd, egress): (&'static Mlx5, &ProtectionDomain, &Egress),
        tags: u16,
        depth: u16,
    ) -> Result<Self> {
        let operations = List::max_operations(tags.into());
        // An entry is not used again until all its CQEs are polled, and a match has up to two.
        let entries = usize::from(depth) + operations + 2 * usize::from(tags);
        let context = pd.device().context().clone();
        let kind =
            CqKind::Mlx5 { mlx5, cqe_size: Some(CQE_SIZE), compressed: false, cycles: false };
        let cq = Cq::new(context, entries as u32, None, kind).map_err(|error| {
            let bytes = (entries + 1).next_power_of_two() * usize::from(CQE_SIZE);
            Error::pinning(format_args!("make a CQ of {entries} entries"), bytes, error)
        })?;
        let cq = Arc::new(cq);
        let srq = Srq::tag_matching(pd.raw().clone(), cq.clone(), depth.into(), tags.into());
        let srq = srq.map_err(|error| {
            let bytes = (2 * usize::from(depth) + 1).next_power_of_two() * 2 * DS_BYTES;
            Error::pinning(format_args!("make a tag-matching SRQ on {egress}"), bytes, error)
        })?;
        let spec = QpSpec {
            qp_type: IBV_QPT_RC,
            srq: Some(Arc::new(srq)),
            send_cq: cq.clone(),
            recv_cq: cq,
            thread_domain: None,
            pd: pd.raw().clone(),
        };
        let command_qp = AttachedQp::new(mlx5, spec, operations as u32, egress)?;
        let rings = export(mlx5, &command_qp.raw, entries, depth.into(), operations)
            .map_err(|error| Error::os("export a tag-matching SRQ", error))?
            .ok_or_else(|| {
                Error::new(ErrorKind::Unsupported, "libmlx5 exported queues of unknown layout")
            })?;
        command_qp.connect(egress, &command_qp.address, pd.device().info())?;
        Ok(Self {
            rings,
            polled: 0,
            spares_posted: 0,
            commands_posted: 0,
            tracer: None,
            command_qp,
        })
    }

    /// Makes a QP that takes a peer's messages.
    pub(super) fn matching_qp(&self, mlx5: &Mlx5, egress: &Egress) -> Result<AttachedQp> {
        AttachedQp::new(mlx5, self.command_qp.raw.spec.clone(), 0, egress)
    }

    /// Hands the device the buffers and the list operations that are new.
    pub(super) fn publish(&mut self, Matching { list, spares, .. }: &mut Matching) {
        let (rings, before) = (&self.rings, self.spares_posted);
        while let Some((index, link, buffer)) = spares.next_unposted() {
            let entry = usize::from(index) * rings.srq_stride;
            rings.srq.store(entry, link.to_bytes());
            rings.srq.store(entry + DS_BYTES, buffer.to_bytes());
            self.spares_posted = self.spares_posted.wrapping_add(1);
        }
        if self.spares_posted != before {
            rings.srq_record.publish(Be32::new(self.spares_posted.into()));
        }

        let start = usize::from(self.commands_posted) * WQEBB_BYTES;
        let mut end = start;
        while let Some(wqe) = list.next_unposted() {
            let (block, _) = wqe.encode(self.commands_posted, self.command_qp.address.qpn());
            rings.commands.write(end, block.as_flattened());
            (self.commands_posted, end) = (self.commands_posted.wrapping_add(1), end + WQEBB_BYTES);
        }
        if end == start {
            return;
        }
        rings.command_record.publish(Be32::new(self.commands_posted.into()));
        rings.register.ring(&mut Half::default(), rings.commands, end - WQEBB_BYTES);

        // After the doorbell, since a tracer may panic.
        let Some(tracer) = &mut self.tracer else { return };
        for offset in (start..end).step_by(WQEBB_BYTES) {
            let ds = CtrlSeg::from_bytes(rings.commands.load(offset)).ds();
            let bytes = rings.commands.to_vec(offset, ds * DS_BYTES);
            tracer(&WqeTrace { id: 0, bytes, transport: Transport::Rc });
        }
    }

    /// Takes the next CQE.
    pub(super) fn poll(&mut self) -> Option<Entry> {
        let (ring, index) = (self.rings.cq, self.polled);
        if !ring.is_ready(index) {
            return None;
        }
        // SAFETY: the entry is ready, and is released only below.
        let cqe = unsafe { ring.load(index) };
        let first_half = match cqe.op_own.format() {
            format @ CqeFormat::Scatter64 => {
                // SAFETY: as above.
                unsafe { ring.scattered(ring.entry(index), format) }.try_into().ok()
            }
            _ => None,
        };
        self.polled += 1;
        self.rings.consumer.release(Be32::new(self.polled as u32 & CQ_INDEX_MASK));
        Some(Entry { cqe, scattered: first_half.unwrap_or(cqe.to_bytes()) })
    }

    /// What `polled` will be once all that the device has written so far is consumed.
    pub(super) fn written(&self) -> u64 {
        let (ring, lap) = (self.rings.cq, self.polled + u64::from(self.rings.cq.entries()));
        (self.polled..lap).find(|&index| !ring.is_ready(index)).unwrap_or(lap)
    }
}

/// Holds the buffers that the SRQ can reach, and leaks them unless that has been destroyed.
pub(super) struct Custody {
    srq: Option<Arc<Srq>>,
    pub(super) matching: Matching,
    is_safe: bool,
}

impl Custody {
    pub(super) fn new(queues: &Queues, matching: Matching) -> Self {
        Self { srq: queues.command_qp.raw.spec.srq.clone(), matching, is_safe: false }
    }

    /// Destroys the SRQ, whose QPs must have been dropped, and says whether it is gone.
    pub(super) fn release(&mut self) -> bool {
        self.is_safe |= self.srq.take().and_then(Arc::into_inner).is_some_and(Srq::destroy);
        self.is_safe
    }
}

impl Drop for Custody {
    fn drop(&mut self) {
        if !self.release() {
            std::mem::forget(std::mem::replace(&mut self.matching, Matching::new(0, 0)));
        }
    }
}

/// Gives `None` unless the rings hold that many CQEs, spares and operations.
fn export(
    mlx5: &Mlx5,
    command_qp: &Qp,
    cqes: usize,
    spares: usize,
    operations: usize,
) -> io::Result<Option<Rings>> {
    let Some(srq) = &command_qp.spec.srq else { return Ok(None) };
    let (cq, srq, qp) =
        (command_qp.spec.recv_cq.export(mlx5)?, srq.export(mlx5)?, command_qp.export(mlx5)?);
    let (srq_entries, srq_stride) = (srq.tail as usize + 1, srq.stride as usize);
    let fits = cq.cqe_cnt as usize > cqes
        && (srq.head, srq_stride, qp.sq_stride as usize) == (0, 2 * DS_BYTES, WQEBB_BYTES)
        && srq_entries > spares
        && qp.sq_wqe_cnt as usize >= operations;
    // SAFETY: libmlx5 keeps all this alive with the command QP, which `Queues` holds with the
    // views, and nothing else posts or polls there. The register takes only 8-byte doorbells.
    let views = || unsafe {
        Some(Rings {
            cq: CqRing::new(cq.buf, cq.cqe_cnt, cq.cqe_size)?,
            consumer: DoorbellRecord::new(cq.dbrec, DBREC_CQ_CONSUMER)?,
            srq: Ring::new(srq.buf, srq_entries * srq_stride)?,
            srq_stride,
            srq_record: DoorbellRecord::new(srq.dbrec, DBREC_RECV)?,
            commands: Ring::new(qp.sq_buf, qp.sq_wqe_cnt as usize * WQEBB_BYTES)?,
            command_record: DoorbellRecord::new(qp.dbrec, DBREC_SEND)?,
            register: Register::new(NonNull::new(qp.bf_reg)?, 0),
        })
    };
    Ok(views().filter(|_| fits))
}
