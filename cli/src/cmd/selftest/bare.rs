//! Queues with no driver in between, to ask a device what the driver never does.
//!
//! The layouts are ABI, from `<infiniband/mlx5dv.h>` and `<infiniband/verbs.h>`.

#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use mlx5_direct::{CompletionQueue, Rc};
use mlx5_hwdefs::doorbell::{Arm, DBREC_CQ_ARM, DBREC_SEND, UAR_CQ_ARM};
use mlx5_hwdefs::{CQE_BYTES, Cqe, OpOwn, WQEBB_BYTES};

use super::rig::{End, Side};

const MLX5DV_OBJ_QP: u64 = 1;
const MLX5DV_OBJ_CQ: u64 = 1 << 1;
const IBV_QPT_RC: u32 = 2;

/// `struct mlx5dv_qp`.
#[derive(Default)]
#[repr(C)]
struct DvQp {
    dbrec: *mut u32,
    sq: *mut [u8; WQEBB_BYTES],
    blocks: u32,
    _stride: u32,
    _rq: [u64; 2],
    register: *mut u64,
    half_bytes: u32,
    _rest: [u64; 8],
}

/// `struct mlx5dv_cq`.
#[derive(Default)]
#[repr(C)]
struct DvCq {
    ring: *mut u8,
    dbrec: *mut u32,
    entries: u32,
    entry_bytes: u32,
    uar: *mut u64,
    cqn: u32,
    _comp_mask: u64,
}

/// `struct ibv_qp_init_attr`.
#[derive(Default)]
#[repr(C)]
struct QpInitAttr {
    context: *mut c_void,
    send_cq: *mut c_void,
    recv_cq: *mut c_void,
    srq: *mut c_void,
    depths: [u32; 2],
    sges: [u32; 2],
    max_inline: u32,
    qp_type: u32,
    sq_sig_all: c_int,
}

/// A function of a library that the driver has loaded.
///
/// # Safety
/// `F` must be a pointer to a function of that one's type.
unsafe fn function<F>(library: &CStr, name: &CStr) -> Result<F> {
    // SAFETY: both are C strings, and no new code is loaded. The handle is never closed.
    let address = unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if handle.is_null() { handle } else { libc::dlsym(handle, name.as_ptr()) }
    };
    ensure!(!address.is_null(), "{library:?} has no {name:?}");
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&address) })
}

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

/// A direct QP and its CQ, taken from a driver that has rung and polled nothing. It keeps them
/// alive, and with them every pointer here. Its user must not overrun the ring.
pub(super) struct Bare<T> {
    /// What is posted next: at first, the one request that the driver had written.
    pub(super) wqe: Vec<u8>,
    end: End<T>,
    qp: DvQp,
    cq: DvCq,
    producer: u16,
    consumer: u32,
    second_half: bool,
}

impl<T> Bare<T> {
    pub(super) fn new(end: End<T>) -> Result<Self> {
        type InitObj = unsafe extern "C" fn(*mut [*mut c_void; 16], u64) -> c_int;
        let wqe = end.qp.outstanding_wqes().pop().context("nothing was posted")?.bytes().to_vec();
        let (mut qp, mut cq, mut objects) = (DvQp::default(), DvCq::default(), [null_mut(); 16]);
        let pairs = [end.qp.as_raw(), (&raw mut qp).cast(), end.cq.as_raw(), (&raw mut cq).cast()];
        objects[..4].copy_from_slice(&pairs);
        // SAFETY: that is its type, and `struct mlx5dv_obj` starts with these four pointers.
        let status = unsafe {
            let init_obj = function::<InitObj>(c"libmlx5.so.1", c"mlx5dv_init_obj")?;
            init_obj(&mut objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ)
        };
        ensure!(status == 0, "mlx5dv_init_obj gave {status}");
        Ok(Self { wqe, end, qp, cq, producer: 0, consumer: 0, second_half: false })
    }

    pub(super) fn side(&self) -> &Side {
        &self.end.side
    }

    pub(super) fn cq(&self) -> &CompletionQueue {
        &self.end.cq
    }

    pub(super) fn cqn(&self) -> u32 {
        self.cq.cqn
    }

    pub(super) fn cq_entries(&self) -> u32 {
        self.cq.entries
    }

    pub(super) fn has_blueflame(&self) -> bool {
        self.qp.half_bytes != 0
    }

    /// Writes the WQE to the ring, and counts it in the doorbell record.
    pub(super) fn publish(&mut self) {
        self.wqe.resize(self.wqe.len().next_multiple_of(WQEBB_BYTES), 0);
        self.wqe[1..3].copy_from_slice(&self.producer.to_be_bytes());
        for block in self.wqe.as_chunks().0 {
            let slot = u32::from(self.producer) % self.qp.blocks;
            // SAFETY: the slot is in the ring.
            unsafe { self.qp.sq.add(slot as usize).write_volatile(*block) };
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

    /// Stores a doorbell, or a copy of one block, in the current half of the register.
    pub(super) fn store(&self, bytes: &[u8]) {
        assert!(bytes.len() <= 8.max(self.qp.half_bytes as usize));
        let half = usize::from(self.second_half) * self.qp.half_bytes as usize / 8;
        for (at, word) in (half..).zip(bytes.as_chunks().0) {
            // SAFETY: the word is in the register, by the assertion.
            unsafe { self.qp.register.add(at).write_volatile(u64::from_ne_bytes(*word)) };
        }
        barrier();
    }

    pub(super) fn switch_halves(&mut self) {
        self.second_half ^= true;
    }

    /// The next CQE. The device is never told that it was read.
    pub(super) fn poll(&mut self) -> Option<Cqe> {
        let end = (self.consumer % self.cq.entries + 1) as usize * self.cq.entry_bytes as usize;
        // SAFETY: the entry is in the ring, and ends with the CQE, whose last byte is written last.
        let cqe = unsafe {
            let op_own = OpOwn(self.cq.ring.add(end - 1).read_volatile());
            op_own.is_ready(self.consumer, self.cq.entries).then_some(())?;
            barrier();
            self.cq.ring.add(end - CQE_BYTES).cast::<[u8; CQE_BYTES]>().read_volatile()
        };
        self.consumer += 1;
        Some(Cqe::from_bytes(cqe))
    }

    pub(super) fn next(&mut self) -> Result<Cqe> {
        self.end.side.clone().until(|| Ok(self.poll()))
    }

    /// Asks for an event once the CQ has more than `index` CQEs.
    pub(super) fn arm(&self, sequence: u8, index: u32) {
        let arm = Arm { sequence, solicited_only: false, index, cqn: self.cq.cqn };
        // SAFETY: the record has two words, and the page has this register.
        unsafe {
            self.cq.dbrec.add(DBREC_CQ_ARM).write_volatile(arm.record().get().to_be());
            barrier();
            self.cq.uar.add(UAR_CQ_ARM / 8).write_volatile(arm.doorbell().get().to_be());
        }
        barrier();
    }
}

/// Runs `body` on an adopted QP that has `sq_sig_all`, with which replies may arrive inside CQEs.
pub(super) fn with_scattered_replies<V>(
    side: &Side,
    body: impl FnOnce(&mut End<Rc>) -> Result<V>,
) -> Result<V> {
    type Create = unsafe extern "C" fn(*mut c_void, *mut QpInitAttr) -> *mut c_void;
    type Destroy = unsafe extern "C" fn(*mut c_void) -> c_int;
    let cq = side.cq()?;
    let mut attr = QpInitAttr {
        send_cq: cq.as_raw(),
        recv_cq: cq.as_raw(),
        depths: [4; 2],
        sges: [1; 2],
        qp_type: IBV_QPT_RC,
        sq_sig_all: 1,
        ..QpInitAttr::default()
    };
    // SAFETY: those are their types, and the PD and the CQ are alive.
    let (raw, destroy) = unsafe {
        let destroy = function::<Destroy>(c"libibverbs.so.1", c"ibv_destroy_qp")?;
        let create = function::<Create>(c"libibverbs.so.1", c"ibv_create_qp")?;
        (create(side.pd.as_raw(), &mut attr), destroy)
    };
    let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error).context("cannot make a QP")?;
    // SAFETY: it is fresh, of this PD, and destroyed only after the adopted handle is dropped.
    let (result, _cq) = match unsafe { side.pd.rc(&cq).route(side.route).adopt(raw) } {
        Ok(qp) => {
            let mut end = End { qp, cq, side: side.clone() };
            let result = body(&mut end);
            drop(end.qp);
            (result, end.cq)
        }
        Err(error) => (Err(error.into()), cq),
    };
    // SAFETY: nothing uses it any more.
    unsafe { destroy(raw.as_ptr()) };
    result
}
