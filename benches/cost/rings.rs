//! A QP's rings as the device sees them, whichever path posts to it.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, fence};

use mlx5_hwdefs::{CQE_BYTES, Cqe, CtrlSeg, DS_BYTES, DataSeg, SrqNextSeg, WQEBB_BYTES};

use super::Result;

/// `export_rings` and `export_receive_rings` in c/rings.c.
pub(super) type Export = unsafe extern "C" fn(*mut c_void, *mut Rings) -> c_int;

/// `struct rings` in c/rig.h. It is used only while its QP lives.
#[repr(C)]
pub(super) struct Rings {
    pub(super) sq: *mut [u8; WQEBB_BYTES],
    pub(super) rq: *mut u8,
    pub(super) cq: *mut Cqe,
    pub(super) bf: *mut u8,
    pub(super) dbrec: *mut [u32; 2],
    pub(super) cq_dbrec: *mut u32,
    pub(super) qpn: u32,
    pub(super) sq_blocks: u32,
    pub(super) rq_entries: u32,
    pub(super) rq_stride: u32,
    pub(super) cq_entries: u32,
    pub(super) bf_size: u32,
}

impl Rings {
    /// # Safety
    /// `qp` must be a `struct ibv_qp *` with 64-byte CQEs, and outlive the result.
    pub(super) unsafe fn export(export: Export, qp: *mut c_void) -> Result<Self> {
        let mut rings = MaybeUninit::uninit();
        // SAFETY: the caller vouches for the QP, and the function fills `rings`.
        unsafe {
            match export(qp, rings.as_mut_ptr()) {
                0 => Ok(rings.assume_init()),
                _ => Err("libmlx5 does not export the rings: is the device an mlx5?".into()),
            }
        }
    }

    /// The bytes of both work queues.
    pub(super) fn bytes(&self) -> usize {
        self.sq_blocks as usize * WQEBB_BYTES + (self.rq_entries * self.rq_stride) as usize
    }

    /// The doorbell record: the producer counters of receives and of sends.
    pub(super) fn produced(&self) -> [u16; 2] {
        // SAFETY: the record is live, and only this thread writes it.
        unsafe { self.dbrec.read() }.map(|word| u32::from_be(word) as u16)
    }

    fn block(&self, counter: u16) -> [u8; WQEBB_BYTES] {
        // SAFETY: the block is in the ring, which only this thread writes.
        unsafe { self.sq.add((u32::from(counter) % self.sq_blocks) as usize).read() }
    }

    pub(super) fn ctrl(&self, counter: u16) -> CtrlSeg {
        CtrlSeg::from_bytes(self.block(counter).as_chunks().0[0])
    }

    pub(super) fn wqe(&self, counter: u16) -> Vec<u8> {
        let blocks = (0..).flat_map(|block| self.block(counter.wrapping_add(block)));
        blocks.take(self.ctrl(counter).ds() * DS_BYTES).collect()
    }

    /// The first `N` segments of a receive entry.
    fn entry<const N: usize>(&self, counter: u16) -> [[u8; DS_BYTES]; N] {
        assert!(N * DS_BYTES <= self.rq_stride as usize);
        let offset = u32::from(counter) % self.rq_entries * self.rq_stride;
        // SAFETY: the entry is in the ring, which only this thread writes.
        unsafe { self.rq.add(offset as usize).cast::<[_; N]>().read() }
    }

    /// The first segment of a receive.
    pub(super) fn receive(&self, counter: u16) -> DataSeg {
        DataSeg::from_bytes(self.entry::<1>(counter)[0])
    }

    /// The first data segment of an SRQ's entry, and the index of the entry that follows it.
    pub(super) fn srq_entry(&self, index: u16) -> Result<(DataSeg, u16)> {
        if u32::from(index) >= self.rq_entries {
            return Err(format!("the SRQ links to entry {index}, which it lacks").into());
        }
        let [link, segment] = self.entry(index);
        Ok((DataSeg::from_bytes(segment), SrqNextSeg::from_bytes(link).next_wqe_index.get()))
    }

    pub(super) fn slot(&self, index: u32) -> *mut Cqe {
        self.cq.wrapping_add((index & (self.cq_entries - 1)) as usize)
    }

    /// The CQE at `index`, if the device has written it.
    pub(super) fn cqe(&self, index: u32) -> Option<Cqe> {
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
    pub(super) fn write_slot(&self, index: u32, bytes: [u8; CQE_BYTES]) {
        // SAFETY: the slot is in the ring, and nothing else is using that.
        unsafe { self.slot(index).cast::<[u8; CQE_BYTES]>().write(bytes) }
    }

    pub(super) fn write_cqe(&self, index: u32, mut cqe: Cqe) {
        cqe.op_own = cqe.op_own.with_owner(index & self.cq_entries != 0);
        self.write_slot(index, cqe.to_bytes());
    }
}

/// The bytes that a WQE points to.
///
/// # Safety
/// They must be live, and registered at their own addresses.
pub(super) unsafe fn pointee(segment: DataSeg) -> Vec<u8> {
    let start = std::ptr::with_exposed_provenance(segment.addr.get() as usize);
    // SAFETY: passed on to the caller.
    unsafe { std::slice::from_raw_parts(start, segment.bytes() as usize) }.to_vec()
}
