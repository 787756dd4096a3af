//! Queues with no driver in between, to ask a device for what the driver never does.

#![allow(unsafe_code)]

use std::arch::asm;
use std::io;
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use mlx5_direct::Rc;
use mlx5_direct::ffi::*;
use mlx5_hwdefs::doorbell::{Arm, DBREC_CQ_ARM, DBREC_SEND, UAR_CQ_ARM};
use mlx5_hwdefs::{CQE_BYTES, Cqe, OpOwn, WQEBB_BYTES};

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
        let (mut qp, mut cq) = Default::default();
        let mut objects = mlx5dv_obj {
            qp_in: endpoint.qp.as_raw().cast(),
            qp_out: &raw mut qp,
            cq_in: endpoint.cq.as_raw().cast(),
            cq_out: &raw mut cq,
            ..Default::default()
        };
        let init_obj = Mlx5::get()?.mlx5dv_init_obj;
        // SAFETY: the QP and the CQ are live objects of libmlx5, and both outputs are writable.
        let status = unsafe { init_obj(&mut objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) };
        ensure!(status == 0, "mlx5dv_init_obj returned {status}");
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
pub(super) fn with_scattered_replies<V>(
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
