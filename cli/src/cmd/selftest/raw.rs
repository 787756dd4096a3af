//! Queues with no driver in between, to ask a device for what the driver never does.

#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use mlx5_direct::ffi::*;
use mlx5_direct::{CompletionQueue, QueuePair, Rc};
use mlx5_hwdefs::doorbell::{Arm, DBREC_CQ_ARM, DBREC_SEND, UAR_CQ_ARM};
use mlx5_hwdefs::{CQE_BYTES, Cqe, CqeFormat, CqeOpcode, OpOwn, WQEBB_BYTES};

use super::rig::skip;
use crate::common::endpoint::{Endpoint, Iface};

/// Orders every kind of access, write-combined stores included.
fn barrier() {
    // SAFETY: a barrier changes no state.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb sy", options(nostack, preserves_flags));
    }
}

/// # Safety
/// `objects` must name a live object of libmlx5 of this `kind`, and a writable output for it.
unsafe fn export(mut objects: mlx5dv_obj, kind: u64) -> Result<()> {
    // SAFETY: passed on to the caller.
    let status = unsafe { (Mlx5::get()?.mlx5dv_init_obj)(&mut objects, kind) };
    ensure!(status == 0, "mlx5dv_init_obj returned {status}");
    Ok(())
}

fn export_qp<T>(endpoint: &Endpoint<T>) -> Result<mlx5dv_qp> {
    let (qp_in, mut qp) = (endpoint.qp.as_raw().cast(), mlx5dv_qp::default());
    let objects = mlx5dv_obj { qp_in, qp_out: &raw mut qp, ..Default::default() };
    // SAFETY: only direct checks come here, and the QP is live.
    unsafe { export(objects, MLX5DV_OBJ_QP) }.map(|()| qp)
}

fn export_cq(cq: &CompletionQueue) -> Result<mlx5dv_cq> {
    let (cq_in, mut cq) = (cq.as_raw().cast(), mlx5dv_cq::default());
    let objects = mlx5dv_obj { cq_in, cq_out: &raw mut cq, ..Default::default() };
    // SAFETY: only direct checks come here, and the CQ is live.
    unsafe { export(objects, MLX5DV_OBJ_CQ) }.map(|()| cq)
}

/// Returns the address of a direct QP's doorbell register.
pub(super) fn register_of<T>(endpoint: &Endpoint<T>) -> Result<usize> {
    Ok(export_qp(endpoint)?.bf_reg.addr())
}

/// Returns whether a direct CQ holds a compressed run that has not been polled.
pub(super) fn has_compressed_run(cq: &CompletionQueue) -> Result<bool> {
    let mlx5dv_cq { buf, cqe_cnt, cqe_size, .. } = export_cq(cq)?;
    // SAFETY: the byte is the last of an entry of the ring.
    let op_own = |end: u32| OpOwn(unsafe { buf.add(end as usize - 1).read_volatile() });
    let is_title =
        |byte: OpOwn| byte.format() == CqeFormat::Compressed && byte.opcode() != CqeOpcode::INVALID;
    Ok((1..=cqe_cnt).any(|nth| is_title(op_own(nth * cqe_size))))
}

/// Fails a QP behind the driver's back. The driver may then only drop it.
pub(super) fn move_to_error(qp: &QueuePair<Rc>) -> Result<()> {
    let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
    // SAFETY: the QP is live.
    let status =
        unsafe { (Verbs::get()?.ibv_modify_qp)(qp.as_raw().cast(), &mut attr, IBV_QP_STATE) };
    ensure!(status == 0, "ibv_modify_qp returned {status}");
    Ok(())
}

/// Takes one event of the context, if there is one. The driver would keep this kind to itself.
pub(super) fn take_last_wqe_event(iface: &Iface) -> Result<Option<()>> {
    let (verbs, context) = (Verbs::get()?, iface.device().as_raw().cast::<ibv_context>());
    let mut event = ibv_async_event::default();
    // SAFETY: the context is open, and no other thread reads its events.
    unsafe {
        let mut fd = libc::pollfd { fd: (*context).async_fd, events: libc::POLLIN, revents: 0 };
        if libc::poll(&mut fd, 1, 0) != 1 || (verbs.ibv_get_async_event)(context, &mut event) != 0 {
            return Ok(None);
        }
        (verbs.ibv_ack_async_event)(&mut event);
    }
    Ok((event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED).then_some(()))
}

/// Thread domains that only hold UAR pages.
pub(super) struct ThreadDomains<'i> {
    taken: Vec<NonNull<ibv_td>>,
    free: unsafe extern "C" fn(*mut ibv_td) -> c_int,
    _context: &'i Iface,
}

impl<'i> ThreadDomains<'i> {
    /// Takes every UAR page that the function has left. The device must be an mlx5 one.
    pub(super) fn take_all(iface: &'i Iface) -> Result<Self> {
        const MOST: usize = 1 << 16;
        let context = iface.device().as_raw().cast::<ibv_context>();
        // SAFETY: libmlx5 puts these calls before each context.
        let calls = unsafe { &*context.cast::<ContextExtension>().sub(1) };
        let (take, free) = calls.alloc_td.zip(calls.dealloc_td).ok_or(skip("no thread domains"))?;
        // SAFETY: the context is open.
        let next = || NonNull::new(unsafe { take(context, &mut Default::default()) });
        let taken = std::iter::from_fn(next).take(MOST).collect();
        let all = Self { taken, free, _context: iface };
        ensure!(all.len() < MOST, skip(format!("{MOST} thread domains left pages over")));
        Ok(all)
    }

    pub(super) fn len(&self) -> usize {
        self.taken.len()
    }
}

impl Drop for ThreadDomains<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is open, and nothing else has used the thread domains.
        self.taken.iter().for_each(|domain| _ = unsafe { (self.free)(domain.as_ptr()) });
    }
}

/// A direct QP and its CQ, on which the driver has rung and polled nothing. The endpoint keeps
/// every pointer here valid. The caller must not overrun the send queue.
pub(super) struct RawQp<T> {
    /// The WQE to post next: at first, the one that the driver had written.
    pub(super) wqe: Vec<u8>,
    endpoint: Endpoint<T>,
    qp: mlx5dv_qp,
    cq: mlx5dv_cq,
    producer: u16,
    consumer: u32,
    second_half: bool,
}

impl<T> RawQp<T> {
    pub(super) fn new(endpoint: Endpoint<T>) -> Result<Self> {
        let wqe =
            endpoint.qp.outstanding_wqes().pop().context("nothing was posted")?.bytes().to_vec();
        let (qp, cq) = (export_qp(&endpoint)?, export_cq(&endpoint.cq)?);
        Ok(Self { wqe, endpoint, qp, cq, producer: 0, consumer: 0, second_half: false })
    }

    pub(super) fn endpoint(&self) -> &Endpoint<T> {
        &self.endpoint
    }

    pub(super) fn cq(&self) -> &mlx5dv_cq {
        &self.cq
    }

    pub(super) fn has_blueflame(&self) -> bool {
        self.qp.bf_size != 0
    }

    /// Writes the WQE to the ring, and counts it in the doorbell record.
    pub(super) fn publish(&mut self) {
        self.wqe.resize(self.wqe.len().next_multiple_of(WQEBB_BYTES), 0);
        self.wqe[1..3].copy_from_slice(&self.producer.to_be_bytes());
        for block in self.wqe.as_chunks().0 {
            let slot = u32::from(self.producer) % self.qp.sq_wqe_cnt;
            // SAFETY: the slot is in the ring.
            unsafe {
                self.qp.sq_buf.cast::<[u8; WQEBB_BYTES]>().add(slot as usize).write_volatile(*block)
            };
            self.producer = self.producer.wrapping_add(1);
        }
        barrier();
        // SAFETY: the record has two words.
        unsafe { self.qp.dbrec.add(DBREC_SEND).write_volatile(u32::from(self.producer).to_be()) };
        barrier();
    }

    pub(super) fn ring(&mut self) {
        self.store(&self.wqe[..8]);
        self.switch_halves();
    }

    pub(super) fn post(&mut self) {
        self.publish();
        self.ring();
    }

    /// Stores a doorbell, or a copy of one WQEBB, in the current half of the BlueFlame register.
    pub(super) fn store(&self, bytes: &[u8]) {
        assert!(bytes.len() <= 8.max(self.qp.bf_size as usize));
        let half = usize::from(self.second_half) * self.qp.bf_size as usize / 8;
        for (at, word) in (half..).zip(bytes.as_chunks().0) {
            // SAFETY: the word is in the register, by the assertion.
            unsafe {
                self.qp.bf_reg.cast::<u64>().add(at).write_volatile(u64::from_ne_bytes(*word))
            };
        }
        barrier();
    }

    pub(super) fn switch_halves(&mut self) {
        self.second_half ^= true;
    }

    /// Returns the next CQE. The CQ's consumer index is never updated.
    pub(super) fn poll(&mut self) -> Option<Cqe> {
        let end = (self.consumer % self.cq.cqe_cnt + 1) as usize * self.cq.cqe_size as usize;
        // SAFETY: the entry is in the ring, and ends with the CQE, whose last byte is written last.
        let cqe = unsafe {
            let op_own = OpOwn(self.cq.buf.add(end - 1).read_volatile());
            op_own.is_ready(self.consumer, self.cq.cqe_cnt).then_some(())?;
            barrier();
            self.cq.buf.add(end - CQE_BYTES).cast::<[u8; CQE_BYTES]>().read_volatile()
        };
        self.consumer += 1;
        Some(Cqe::from_bytes(cqe))
    }

    pub(super) fn next(&mut self) -> Result<Cqe> {
        self.endpoint.iface.deadline.until(|| Ok(self.poll()))
    }

    /// Asks for an event once the CQ has more than `index` CQEs.
    pub(super) fn arm(&self, sequence: u8, index: u32) {
        let arm = Arm { sequence, solicited_only: false, index, cqn: self.cq.cqn };
        // SAFETY: the record has two words, and the page has this register.
        unsafe {
            self.cq.dbrec.add(DBREC_CQ_ARM).write_volatile(arm.record().get().to_be());
            barrier();
            self.cq
                .cq_uar
                .add(UAR_CQ_ARM)
                .cast::<u64>()
                .write_volatile(arm.doorbell().get().to_be());
        }
        barrier();
    }
}

/// Runs `body` on an adopted QP that has `sq_sig_all`, with which replies may arrive inside CQEs.
pub(super) fn with_sq_sig_all<V>(
    iface: &Iface,
    body: impl FnOnce(&mut Endpoint<Rc>) -> Result<V>,
) -> Result<V> {
    let (verbs, cq) = (Verbs::get()?, iface.cq()?);
    let mut attr = ibv_qp_init_attr {
        send_cq: cq.as_raw().cast(),
        recv_cq: cq.as_raw().cast(),
        cap: ibv_qp_cap {
            max_send_wr: 4,
            max_recv_wr: 4,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        },
        qp_type: IBV_QPT_RC,
        sq_sig_all: 1,
        ..Default::default()
    };
    // SAFETY: the PD and the CQ are live.
    let raw = unsafe { (verbs.ibv_create_qp)(iface.pd.as_raw().cast(), &mut attr) };
    let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error).context("cannot make a QP")?;
    // SAFETY: the QP is new, of this PD, and destroyed only after the adopted handle is dropped.
    let (result, _cq) = match unsafe { iface.pd.rc(&cq).route(iface.route).adopt(raw.cast()) } {
        Ok(qp) => {
            let mut endpoint = Endpoint { qp, cq, iface: iface.clone() };
            (body(&mut endpoint), endpoint.cq)
        }
        Err(error) => (Err(error.into()), cq),
    };
    // SAFETY: the adopted handle has been dropped, and the CQ is still live.
    unsafe { (verbs.ibv_destroy_qp)(raw.as_ptr()) };
    result
}
