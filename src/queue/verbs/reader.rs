//! Reading a send WQE back into a work request.
//!
//! The ring is registered, and a WQE stays in it until it is retired. So inline data that the
//! device cannot take inline, or that stands beside a pointer, is simply sent from where it lies.

use std::ptr;

use mlx5_hwdefs::{
    AddressVector, AtomicSeg, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, InlineSeg, MAX_DS, Opcode,
    RaddrSeg, Transport, WQEBB_BYTES, wqebbs,
};

use super::WrId;
use crate::dma::{Ring, Segment};
use crate::hint::cold;
use crate::memory::Registration;
use crate::sys::Ah;
use crate::sys::verbs::*;
use crate::{Access, Memory, ProtectionDomain, Result};

/// The smallest MTU. Some providers refuse inline data that does not fit in one packet.
const MAX_INLINE: usize = 256;

/// The stand-in for a vector that libmlx5 would build: the handle's address, where a GID would be.
pub(crate) fn address_vector(ah: &Ah) -> AddressVector {
    AddressVector {
        rgid: (ah.as_ptr().expose_provenance() as u128).to_ne_bytes(),
        ..AddressVector::default()
    }
}

pub(crate) struct Reader {
    pub(crate) ring: Ring,
    /// The ring, and after it room for the wrapped part of one WQE.
    pub(super) memory: Registration,
    /// What the provider takes inline.
    device_inline: usize,
    is_ethernet: bool,
    /// On UD: a handle for the datagrams that stand in for NOPs.
    nowhere: Option<Ah>,
}

/// The verbs flags for each flags byte.
const SEND_FLAGS: [u8; 256] = {
    let (mut table, mut bits) = ([0; 256], 0);
    const fn flag(bits: usize, ours: CtrlFlags, theirs: u32) -> u8 {
        if bits as u8 & ours.bits() != 0 { theirs as u8 } else { 0 }
    }
    while bits < table.len() {
        table[bits] = flag(bits, CtrlFlags::SIGNALED, IBV_SEND_SIGNALED)
            | flag(bits, CtrlFlags::SOLICITED, IBV_SEND_SOLICITED)
            | flag(bits, CtrlFlags::FENCE, IBV_SEND_FENCE);
        bits += 1;
    }
    table
};

impl Reader {
    /// Makes a ring of at least `bytes`, which lives as long as the result.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        bytes: usize,
        device_inline: u32,
        transport: Transport,
        nowhere: Option<Ah>,
    ) -> Result<Self> {
        let size = bytes.next_power_of_two();
        let memory = Memory::zeroed(size + MAX_DS * DS_BYTES)?;
        let memory = Registration::new(pd, memory, Access::empty(), false)?;
        // SAFETY: the reader keeps the memory, and its queue keeps the reader.
        let ring = unsafe { Ring::new(memory.ptr(), size) }.expect("fresh pages are aligned");
        let (device_inline, is_ethernet) =
            (MAX_INLINE.min(device_inline as usize), transport == Transport::Ethernet);
        Ok(Self { ring, memory, device_inline, is_ethernet, nowhere })
    }

    /// Reads the WQE at `wqe`, and gives the bytes of ring that it takes.
    ///
    /// # Safety
    /// The builder must have written the WQE, and the request's list must have room for it.
    #[inline(always)]
    pub(super) unsafe fn read(&self, wqe: usize, request: &mut ibv_send_wr) -> usize {
        // SAFETY: a block of the ring is four initialised segments, which nothing writes now.
        let first = unsafe { &*self.ring.block(wqe).cast::<[Segment; 4]>() };
        let (ctrl, mut sges) = (CtrlSeg::from_bytes(first[0]), request.sg_list);
        (request.wr_id, request.imm_data) =
            (WrId::send((wqe / WQEBB_BYTES) as u16, ctrl.opcode()).0, ctrl.imm.raw());
        request.send_flags = SEND_FLAGS[usize::from(ctrl.flags.bits())].into();
        let (opcode, ds) = match ctrl.opcode() {
            // SAFETY: passed on to the caller.
            _ if self.is_ethernet => unsafe {
                sges = sges.add(1);
                (IBV_WR_SEND, self.frame(wqe, request))
            },
            Opcode::SEND => (IBV_WR_SEND, self.destination(first, request)),
            Opcode::SEND_IMM => (IBV_WR_SEND_WITH_IMM, self.destination(first, request)),
            Opcode::RDMA_WRITE => (IBV_WR_RDMA_WRITE, remote(first, request)),
            Opcode::RDMA_WRITE_IMM => (IBV_WR_RDMA_WRITE_WITH_IMM, remote(first, request)),
            Opcode::RDMA_READ => (IBV_WR_RDMA_READ, remote(first, request)),
            Opcode::ATOMIC_CS => (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(first, request, true)),
            Opcode::ATOMIC_FA => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(first, request, false)),
            Opcode::SEND_INVAL => {
                request.imm_data = ctrl.imm.get();
                (IBV_WR_SEND_WITH_INV, 1)
            }
            // SAFETY: passed on to the caller.
            Opcode::UMR => (unsafe { self.umr(wqe, ctrl, request) }, ctrl.ds()),
            _ => (self.nop(request), 1),
        };
        request.opcode = opcode;
        let (mut offset, end) = (wqe + ds * DS_BYTES, wqe + ctrl.ds() * DS_BYTES);
        while offset < end {
            let data = DataSeg::from_bytes(self.ring.load(offset));
            let (mut entry, bytes) = (sge(data), offset + size_of::<InlineSeg>());
            offset += DS_BYTES;
            if let Some(len) = (InlineSeg { byte_count: data.byte_count }).bytes() {
                let addr = self.contiguous(bytes, len).expose_provenance() as u64;
                entry = ibv_sge { addr, length: len as u32, lkey: self.memory.lkey };
                offset = (bytes + len).next_multiple_of(DS_BYTES);
                if offset == end && len <= self.device_inline {
                    request.send_flags |= IBV_SEND_INLINE;
                }
            }
            // SAFETY: the caller vouches for the room.
            unsafe {
                sges.write(entry);
                sges = sges.add(1);
            }
        }
        // SAFETY: `sges` went up from the list's start.
        request.num_sge = unsafe { sges.offset_from_unsigned(request.sg_list) } as i32;
        wqebbs(ctrl.ds()) * WQEBB_BYTES
    }

    /// Fills in a datagram's destination, and gives the ds at which a SEND's data starts.
    #[inline(always)]
    fn destination(&self, first: &[Segment; 4], request: &mut ibv_send_wr) -> usize {
        if self.nowhere.is_none() {
            return 1;
        }
        let av: AddressVector = zerocopy::transmute!([first[1], first[2], first[3]]);
        let ah = ptr::with_exposed_provenance_mut(u128::from_ne_bytes(av.rgid) as usize);
        request.wr.ud = UdTarget { ah, remote_qpn: av.qpn(), remote_qkey: av.qkey.get() };
        4
    }

    /// Verbs has no NOP. An empty write has its key ignored, and QP 0 takes no datagram. Gives the opcode.
    fn nop(&self, request: &mut ibv_send_wr) -> u32 {
        let Some(nowhere) = &self.nowhere else {
            request.wr.rdma = RdmaTarget { remote_addr: 0, rkey: 0 };
            return IBV_WR_RDMA_WRITE;
        };
        request.wr.ud = UdTarget { ah: nowhere.as_ptr(), remote_qpn: 0, remote_qkey: 0 };
        IBV_WR_SEND
    }

    /// Finds `len` bytes at `offset` in the ring. If they wrap, it repeats the wrapped part after
    /// the ring's end; two live WQEs cannot both do so.
    #[inline(always)]
    pub(super) fn contiguous(&self, offset: usize, len: usize) -> *const u8 {
        if len > self.ring.until_wrap(offset) {
            cold();
            let (base, size) = (self.memory.ptr(), self.ring.size());
            let wrapped = ((offset + len) & (size - 1)).min(MAX_DS * DS_BYTES);
            // SAFETY: the memory has that much room after the ring, and only this thread writes it.
            unsafe { ptr::copy_nonoverlapping(base, base.add(size), wrapped) };
        }
        self.ring.at(offset)
    }
}

/// Fills in the remote address, and gives the ds at which the data starts.
#[inline(always)]
fn remote(first: &[Segment; 4], request: &mut ibv_send_wr) -> usize {
    let remote = RaddrSeg::from_bytes(first[1]);
    request.wr.rdma = RdmaTarget { remote_addr: remote.addr.get(), rkey: remote.rkey.get() };
    2
}

/// As [`remote`], with the operands.
#[inline(always)]
fn atomic(first: &[Segment; 4], request: &mut ibv_send_wr, is_swap: bool) -> usize {
    let (remote, operands) = (RaddrSeg::from_bytes(first[1]), AtomicSeg::from_bytes(first[2]));
    let (swap_add, compare) = (operands.swap_add.get(), operands.compare.get());
    let (compare_add, swap) = if is_swap { (compare, swap_add) } else { (swap_add, 0) };
    request.wr.atomic =
        AtomicTarget { remote_addr: remote.addr.get(), compare_add, swap, rkey: remote.rkey.get() };
    3
}

#[inline(always)]
pub(super) fn sge(data: DataSeg) -> ibv_sge {
    ibv_sge { addr: data.addr.get(), length: data.byte_count.get(), lkey: data.lkey.get() }
}
