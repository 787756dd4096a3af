//! Taking work completions from the provider, and retiring their requests.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use mlx5_hwdefs::{
    Be16, Be32, ChecksumVerdict, Cqe, CqeFormat, CqeOpcode, ErrCqe, OpOwn, QUEUE_NUMBER_MASK,
    Syndrome,
};

use super::{MAX_LIST, WrId};
use crate::error::GENERAL;
use crate::queue::retire::{Step, Success};
use crate::queue::table::{CqeKind, QpEntry, QpTable};
use crate::queue::{Direction, Poller};
use crate::sys::Cq;
use crate::sys::mlx5dv::SYNDROMES;
use crate::sys::verbs::*;
use crate::util::{cold, lock};

/// A provider's CQ. The poller takes from it, and so does a thread that stops a QP, since a reset
/// would discard that QP's work completions.
pub(crate) struct VerbsCq {
    cq: Arc<Cq>,
    /// A spin lock around each call to the provider. It costs half of what a mutex does, and only a
    /// thread that stops a QP ever contends for it.
    is_busy: AtomicBool,
    /// The number of work completions that the provider has returned, and of its calls that failed.
    taken: AtomicU64,
    errors: AtomicU64,
    /// The work completions that another thread has taken for the poller, each with its timestamp.
    collected: Mutex<VecDeque<(ibv_wc, u64)>>,
    /// Whether a poll is one call of `ibv_poll_cq`: nothing has been collected, and there are no
    /// timestamps.
    is_plain: AtomicBool,
}

impl VerbsCq {
    pub(crate) fn new(cq: Arc<Cq>) -> Self {
        let collected = VecDeque::with_capacity(cq.entries() as usize).into();
        let ((is_busy, taken, errors), is_plain) = (Default::default(), cq.stamps.is_none().into());
        Self { cq, is_busy, taken, errors, collected, is_plain }
    }

    pub(crate) fn errors(&self) -> u64 {
        self.errors.load(Relaxed)
    }

    #[inline(always)]
    fn mark_busy(&self) {
        while self.is_busy.swap(true, Acquire) {
            cold();
            std::thread::yield_now();
        }
    }

    /// Polls the provider, and returns the number of work completions. The CQ must be marked busy.
    fn take(&self, wcs: &mut [ibv_wc], stamps: &mut [u64]) -> usize {
        self.count(match self.cq.stamps {
            None => self.cq.poll(wcs),
            Some(_) => self.cq.poll_timestamped(wcs, stamps).map(<[_]>::len),
        })
    }

    #[inline(always)]
    fn count(&self, polled: Option<usize>) -> usize {
        let add =
            |counter: &AtomicU64, count| counter.store(counter.load(Relaxed) + count, Relaxed);
        match polled {
            Some(0) => {}
            Some(count) => add(&self.taken, count as u64),
            None => {
                cold();
                add(&self.errors, 1);
            }
        }
        polled.unwrap_or(0)
    }

    /// Takes every work completion that the provider has, and returns the number that it has
    /// returned so far.
    pub(crate) fn collect(&self) -> u64 {
        // In a forked child, polling would take the parent's completions.
        if self.cq.is_inherited() {
            return self.taken.load(Relaxed);
        }
        self.mark_busy();
        let (mut wcs, mut stamps) = ([ibv_wc::default(); MAX_LIST], [0; MAX_LIST]);
        let mut collected = lock(&self.collected);
        // The loop is bounded, in case other queues never stop completing.
        for _ in 0..=self.cq.entries() as usize / MAX_LIST {
            let count = self.take(&mut wcs, &mut stamps);
            collected.extend(wcs.into_iter().zip(stamps).take(count));
            if count < MAX_LIST {
                break;
            }
        }
        self.is_plain.store(collected.is_empty() && self.cq.stamps.is_none(), Relaxed);
        let taken = self.taken.load(Relaxed);
        drop(collected);
        self.is_busy.store(false, Release);
        taken
    }

    /// As [`VerbsCq::take`], but the collected work completions come first.
    #[cold]
    #[inline(never)]
    fn take_collected(&self, wcs: &mut [ibv_wc], stamps: &mut [u64]) -> usize {
        let mut collected = lock(&self.collected);
        if collected.is_empty() {
            return self.take(wcs, stamps);
        }
        let count = collected.len().min(wcs.len());
        for (to, from) in wcs.iter_mut().zip(stamps).zip(collected.drain(..count)) {
            (*to.0, *to.1) = from;
        }
        self.is_plain.store(collected.is_empty() && self.cq.stamps.is_none(), Relaxed);
        count
    }
}

/// The work completions that the poller took last. Each is indexed by how many are `left` from it
/// to the end.
#[repr(C)]
pub(crate) struct WcBatch {
    wcs: [ibv_wc; MAX_LIST],
    cq: Arc<VerbsCq>,
    len: usize,
    /// The number of work completions that was asked for.
    wanted: usize,
    stamps: [u64; MAX_LIST],
}

impl WcBatch {
    pub(crate) fn new(cq: Arc<VerbsCq>) -> Box<Self> {
        Box::new(Self {
            cq,
            len: 0,
            wanted: 0,
            wcs: [ibv_wc::default(); MAX_LIST],
            stamps: [0; MAX_LIST],
        })
    }

    /// Replaces the batch with up to `wanted` work completions, and returns their number.
    #[inline(always)]
    pub(crate) fn fill(&mut self, wanted: usize) -> usize {
        let (cq, wcs) = (&*self.cq, &mut self.wcs[..wanted.min(MAX_LIST)]);
        cq.mark_busy();
        let count = match cq.is_plain.load(Relaxed) {
            true => cq.count(cq.cq.poll(wcs)),
            false => cq.take_collected(wcs, &mut self.stamps),
        };
        cq.is_busy.store(false, Release);
        if count != 0 {
            (self.len, self.wanted) = (count, wcs.len());
        }
        count
    }

    #[inline(always)]
    pub(crate) fn was_short(&self) -> bool {
        self.len < self.wanted
    }

    /// Keeps a short batch from ending the poll.
    pub(crate) fn expect_more(&mut self) {
        self.wanted = 0;
    }

    /// Returns a work completion with its timestamp.
    pub(crate) fn get(&self, left: usize) -> (&ibv_wc, u64) {
        (&self.wcs[self.len - left], self.stamps[self.len - left])
    }

    /// # Safety
    /// `left` must be from 1 to the number that was taken.
    #[inline(always)]
    pub(crate) unsafe fn wc(&self, left: usize) -> &ibv_wc {
        // SAFETY: passed on to the caller.
        unsafe { self.wcs.get_unchecked(self.len - left) }
    }
}

/// Decodes a success of a QP that is in its own bucket of the table.
#[inline(always)]
pub(in crate::queue) fn decode<'t>(table: &'t QpTable, wc: &ibv_wc) -> Option<Success<'t>> {
    let entry = table.bucket_of(wc.qp_num);
    if entry.number() != wc.qp_num {
        return None;
    }
    let kind = match wc.status {
        IBV_WC_SUCCESS if wc.opcode == IBV_WC_RECV && !entry.lacks_credits => CqeKind::Received,
        IBV_WC_SUCCESS => CqeKind::any(WrId(wc.wr_id).direction()),
        _ => return None,
    };
    Some(found(entry, kind, wc))
}

impl Poller {
    pub(in crate::queue) fn retire_wc(&self, wc: &ibv_wc) -> Step {
        let id = WrId(wc.wr_id);
        // libmlx5 reports the CQE's number for a frame, and other providers the QP's.
        let named = self.table.frames().filter(|entry| entry.qpn == wc.qp_num);
        let frames = named.or_else(|| self.frames(wc.status != IBV_WC_SUCCESS));
        let frames = frames.filter(|_| id.direction() == Direction::Recv);
        match self.table.find(wc.qp_num, id.direction()).or(frames) {
            Some(entry) if wc.status == IBV_WC_SUCCESS => {
                self.succeeded(found(entry, CqeKind::any(id.direction()), wc), &receive_cqe(wc))
            }
            Some(entry) => self.failed(
                entry,
                id.direction(),
                id.counter(),
                (syndrome(wc.status), wc.vendor_err as u8),
            ),
            None => Step::Unresolved,
        }
    }
}

#[inline(always)]
fn found<'t>(entry: &'t QpEntry, kind: CqeKind, wc: &ibv_wc) -> Success<'t> {
    Success { entry, kind, offset: WrId(wc.wr_id).offset(), bytes: wc.byte_len }
}

/// What a [`Completion`](crate::Completion) keeps of a receive. The compiler drops what no caller
/// reads.
#[inline(always)]
pub(crate) fn receive_cqe(wc: &ibv_wc) -> Cqe {
    // Soft-RoCE marks an invalidation with the kernel's flag, which to verbs is that of a frame's
    // checksums. It also claims a GRH, which no frame has.
    const MISNAMED: u32 = IBV_WC_GRH | IBV_WC_IP_CSUM_OK;
    let flags = if wc.wc_flags == MISNAMED { IBV_WC_GRH | IBV_WC_WITH_INV } else { wc.wc_flags };
    let has = |flag| flags & flag != 0;
    let (opcode, immediate) = match wc.opcode {
        IBV_WC_RECV_RDMA_WITH_IMM => (CqeOpcode::RESP_WRITE_IMM, Be32::from_raw(wc.imm_data)),
        _ if has(IBV_WC_WITH_IMM) => (CqeOpcode::RESP_SEND_IMM, Be32::from_raw(wc.imm_data)),
        // An immediate is in network order, and an invalidated key is not.
        _ if has(IBV_WC_WITH_INV) => (CqeOpcode::RESP_SEND_INVAL, Be32::new(wc.imm_data)),
        _ => (CqeOpcode::RESP_SEND, Be32::new(0)),
    };
    let both = ChecksumVerdict::L3_OK | ChecksumVerdict::L4_OK;
    let source = u32::from(has(IBV_WC_GRH)) << 28
        | u32::from(wc.sl & 0xf) << 24
        | wc.src_qp & QUEUE_NUMBER_MASK;
    Cqe {
        imm_inval_pkey: immediate,
        flags_rqpn: Be32::new(source),
        slid: Be16::new(wc.slid),
        ml_path: wc.dlid_path_bits,
        op_own: OpOwn::new(opcode, CqeFormat::Plain, false, false),
        hds_ip_ext: if has(IBV_WC_IP_CSUM_OK) { both.bits() } else { 0 },
        ..Cqe::default()
    }
}

/// What a tracer is shown of a work completion.
#[cold]
pub(crate) fn as_cqe(wc: &ibv_wc) -> Cqe {
    let (id, op_own) =
        (WrId(wc.wr_id), |opcode| OpOwn::new(opcode, CqeFormat::Plain, false, false));
    let cqe = Cqe {
        byte_cnt: Be32::new(wc.byte_len),
        sop_drop_qpn: Be32::new(u32::from(id.opcode().0) << 24 | wc.qp_num & QUEUE_NUMBER_MASK),
        wqe_counter: Be16::new(id.counter()),
        op_own: op_own(CqeOpcode::REQ),
        ..Cqe::default()
    };
    match id.direction() {
        direction if wc.status != IBV_WC_SUCCESS => Cqe::from(ErrCqe {
            syndrome: syndrome(wc.status),
            vendor_syndrome: wc.vendor_err as u8,
            op_own: op_own(if direction == Direction::Send {
                CqeOpcode::REQ_ERR
            } else {
                CqeOpcode::RESP_ERR
            }),
            ..ErrCqe::from_bytes(cqe.to_bytes())
        }),
        Direction::Send => cqe,
        Direction::Recv => {
            let Cqe { byte_cnt, sop_drop_qpn, wqe_counter, .. } = cqe;
            Cqe { byte_cnt, sop_drop_qpn, wqe_counter, ..receive_cqe(wc) }
        }
    }
}

#[cold]
fn syndrome(status: u32) -> Syndrome {
    SYNDROMES.iter().find(|pair| pair.0 == status).map_or(GENERAL, |pair| pair.1)
}
