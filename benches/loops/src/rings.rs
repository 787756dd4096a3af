//! A QP's rings as the device sees them, whichever path posts to it.

#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Result, ensure};
use mlx5_hwdefs::{CQE_BYTES, Cqe, CtrlSeg, DS_BYTES, WQEBB_BYTES};

/// `export_rings` in benches/cost/c/rings.c.
pub type Export = unsafe extern "C" fn(*mut c_void, bool, *mut Rings) -> c_int;

/// `struct rings` in benches/cost/c/rig.h. It is used only while its QP lives.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rings {
    pub sq: *mut [u8; WQEBB_BYTES],
    pub rq: *mut u8,
    pub cq: *mut Cqe,
    pub bf: *mut u8,
    pub dbrec: *mut [u32; 2],
    pub cq_dbrec: *mut u32,
    pub qpn: u32,
    pub sq_blocks: u32,
    pub rq_entries: u32,
    pub rq_stride: u32,
    pub cq_entries: u32,
    pub bf_size: u32,
}

impl Rings {
    /// Finds a QP's rings with its send CQ, or with its receive CQ and SRQ.
    ///
    /// # Safety
    /// `qp` must be a `struct ibv_qp *` with 64-byte CQEs, and outlive the result.
    pub unsafe fn export(export: Export, qp: *mut c_void, is_receive: bool) -> Result<Self> {
        let mut rings = MaybeUninit::uninit();
        // SAFETY: the caller vouches for the QP.
        let error = unsafe { export(qp, is_receive, rings.as_mut_ptr()) };
        ensure!(error == 0, "libmlx5 does not export the rings: is the device an mlx5?");
        // SAFETY: the function has filled `rings`.
        Ok(unsafe { rings.assume_init() })
    }

    /// The doorbell record: the producer counters of receives and of sends.
    pub(crate) fn produced(&self) -> [u16; 2] {
        // SAFETY: the record is live, and only this thread writes it.
        unsafe { self.dbrec.read() }.map(|word| u32::from_be(word) as u16)
    }

    fn wqebb(&self, counter: u16) -> [u8; WQEBB_BYTES] {
        // SAFETY: the WQEBB is in the ring, which only this thread writes.
        unsafe { self.sq.add((u32::from(counter) % self.sq_blocks) as usize).read() }
    }

    pub(crate) fn ctrl(&self, counter: u16) -> CtrlSeg {
        CtrlSeg::from_bytes(self.wqebb(counter).as_chunks().0[0])
    }

    pub(crate) fn wqe(&self, counter: u16) -> Vec<u8> {
        let bytes = (0..).flat_map(|nth| self.wqebb(counter.wrapping_add(nth)));
        bytes.take(self.ctrl(counter).ds() * DS_BYTES).collect()
    }

    /// A 16-byte segment of a receive WQE.
    pub(crate) fn receive_segment(&self, counter: u16, nth: usize) -> [u8; DS_BYTES] {
        assert!((nth + 1) * DS_BYTES <= self.rq_stride as usize);
        let offset = u32::from(counter) % self.rq_entries * self.rq_stride;
        // SAFETY: the segment is in the ring, which only this thread writes.
        unsafe { self.rq.add(offset as usize).cast::<[u8; DS_BYTES]>().add(nth).read() }
    }

    fn slot(&self, index: u32) -> *mut Cqe {
        self.cq.wrapping_add((index & (self.cq_entries - 1)) as usize)
    }

    /// The CQE at `index`, if the device has written it.
    pub(crate) fn cqe(&self, index: u32) -> Option<Cqe> {
        let slot = self.slot(index);
        // SAFETY: the slot is in the ring. The device writes its last byte last.
        unsafe {
            let is_ready =
                (&raw const (*slot).op_own).read_volatile().is_ready(index, self.cq_entries);
            fence(Ordering::SeqCst);
            is_ready.then(|| slot.read_volatile())
        }
    }

    /// Writes a slot of a CQ whose device is paused.
    pub(crate) fn write_slot(&self, index: u32, bytes: [u8; CQE_BYTES]) {
        // SAFETY: the slot is in the ring, which the paused device does not write.
        unsafe { self.slot(index).cast::<[u8; CQE_BYTES]>().write(bytes) }
    }

    pub(crate) fn write_cqe(&self, index: u32, mut cqe: Cqe) {
        cqe.op_own = cqe.op_own.with_owner(index & self.cq_entries != 0);
        self.write_slot(index, cqe.to_bytes());
    }

    /// Evicts CQEs from every cache, as a card's writes do.
    pub(crate) fn evict_cqes(&self, indices: impl Iterator<Item = u32>) {
        // SAFETY: the slots are mapped, and their contents do not change.
        unsafe {
            for cqe in indices.map(|index| self.slot(index)) {
                #[cfg(target_arch = "x86_64")]
                asm!("clflush [{}]", in(reg) cqe, options(nostack));
                #[cfg(target_arch = "aarch64")]
                asm!("dc civac, {}", in(reg) cqe, options(nostack));
            }
            #[cfg(target_arch = "x86_64")]
            asm!("mfence", options(nostack));
            #[cfg(target_arch = "aarch64")]
            asm!("dsb sy", options(nostack));
        }
    }
}
