//! Reading a send WQE back into a work request.
//!
//! The ring is registered, and a WQE stays in it until it is retired. So inline data that the
//! device cannot take inline, or that stands beside a pointer, is simply sent from where it lies.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;
use std::{mem, ptr, slice};

use mlx5_hwdefs::{
    AddressVector, AtomicSeg, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, InlineSeg, MAX_DS, Opcode,
    RaddrSeg, Transport, WQEBB_BYTES,
};

use super::WrId;
use crate::device::Address;
use crate::error::Result;
use crate::hw::{Ring, Segment};
use crate::memory::{Access, Memory, ProtectionDomain, Registration};
use crate::sys::Ah;
use crate::sys::verbs::*;
use crate::util::cold;

/// The smallest MTU. Some providers refuse inline data that does not fit in one packet.
const MAX_INLINE: usize = 256;

/// The stand-in for the address vector that libmlx5 would build. The work request's AH, QP number
/// and Q_Key lie in place of the GID.
pub(crate) fn address_vector(ah: &Ah, peer: &Address) -> AddressVector {
    let target = UdTarget { ah: ah.as_ptr(), remote_qpn: peer.qpn(), remote_qkey: peer.qkey() };
    // SAFETY: the target has no padding. Only the provider follows its pointer.
    let rgid = unsafe { mem::transmute::<UdTarget, Segment>(target) };
    AddressVector { rgid, ..AddressVector::default() }
}

/// Four bytes that the [`address_vector`] of `ah` contains: the low half of the AH's address.
pub(crate) fn ah_key(ah: &Ah) -> [u8; 4] {
    (ah.as_ptr().addr() as u32).to_ne_bytes()
}

pub(crate) struct WqeReader {
    pub(crate) ring: Ring,
    /// The ring, and after it room for the wrapped part of one WQE.
    pub(super) memory: Registration,
    /// The most bytes that the provider takes inline.
    device_inline: usize,
    /// For each opcode of a SEND, WRITE or READ, the verbs opcode and the offset of the data. The
    /// other opcodes have an offset of 0.
    opcodes: [(u8, u8); 256],
    is_ethernet: bool,
    /// On UD, the AH of the datagrams that stand in for NOPs.
    nop_ah: Option<Ah>,
}

/// The verbs flags for each flags byte.
const SEND_FLAGS: [u8; 256] = {
    let (mut table, mut bits) = ([0; 256], 0);
    const fn flag(bits: usize, mlx5: CtrlFlags, verbs: u32) -> u8 {
        if bits as u8 & mlx5.bits() != 0 { verbs as u8 } else { 0 }
    }
    while bits < table.len() {
        table[bits] = flag(bits, CtrlFlags::SIGNALED, IBV_SEND_SIGNALED)
            | flag(bits, CtrlFlags::SOLICITED, IBV_SEND_SOLICITED)
            | flag(bits, CtrlFlags::FENCE, IBV_SEND_FENCE);
        bits += 1;
    }
    table
};

impl WqeReader {
    /// Makes a ring of at least `bytes`, which lives as long as the result.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        bytes: usize,
        device_inline: u32,
        transport: Transport,
        nop_ah: Option<Ah>,
    ) -> Result<Self> {
        let size = bytes.next_power_of_two();
        let memory = Memory::zeroed(size + MAX_DS * DS_BYTES)?;
        let memory = Registration::new(pd, memory, Access::empty(), false)?;
        // SAFETY: the reader keeps the memory, and its queue keeps the reader.
        let ring = unsafe { Ring::new(memory.ptr(), size) }.expect("fresh pages are aligned");
        let (device_inline, is_ethernet) =
            (MAX_INLINE.min(device_inline as usize), transport == Transport::Ethernet);
        let (mut opcodes, send_ds) =
            ([(0, 0); 256], if nop_ah.is_some() { 4 } else { u8::from(!is_ethernet) });
        for (mlx5, verbs, ds) in [
            (Opcode::SEND, IBV_WR_SEND, send_ds),
            (Opcode::SEND_IMM, IBV_WR_SEND_WITH_IMM, send_ds),
            (Opcode::RDMA_WRITE, IBV_WR_RDMA_WRITE, 2),
            (Opcode::RDMA_WRITE_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, 2),
            (Opcode::RDMA_READ, IBV_WR_RDMA_READ, 2),
        ] {
            opcodes[usize::from(mlx5.0)] = (verbs as u8, ds * DS_BYTES as u8);
        }
        Ok(Self { ring, memory, device_inline, opcodes, is_ethernet, nop_ah })
    }

    /// Reads a WQE from `offset` on into each work request of a list, and returns the offset after
    /// the last WQE.
    ///
    /// # Safety
    /// The WQE writer must have written the WQEs, [`WqeReader::copy_wrapped`] must have seen them,
    /// and the requests' lists must have room for them.
    #[inline(always)]
    pub(super) unsafe fn read_requests(&self, offset: usize, first: *mut ibv_send_wr) -> usize {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.nop_ah {
                Some(_) => self.read_all::<true>(offset, first),
                None => self.read_all::<false>(offset, first),
            }
        }
    }

    /// # Safety
    /// As for [`WqeReader::read_requests`].
    #[inline(never)]
    unsafe fn read_all<const IS_UD: bool>(
        &self,
        mut offset: usize,
        mut next: *mut ibv_send_wr,
    ) -> usize {
        // SAFETY: passed on to the caller.
        while let Some(request) = unsafe { next.as_mut() } {
            // SAFETY: as above.
            offset +=
                unsafe { self.read::<IS_UD>(self.ring.block(offset), request) } + WQEBB_BYTES - 1;
            (offset, next) = (offset & !(WQEBB_BYTES - 1), request.next);
        }
        offset
    }

    /// Reads the WQE at `start` in the ring, and returns its bytes.
    ///
    /// # Safety
    /// As for [`WqeReader::read_requests`].
    #[inline(always)]
    unsafe fn read<const IS_UD: bool>(&self, start: *const u8, request: &mut ibv_send_wr) -> usize {
        // SAFETY: a block of the ring is four initialised segments, which nothing writes now.
        let first = unsafe { &*start.cast::<[Segment; 4]>() };
        let ctrl = CtrlSeg::from_bytes(first[0]);
        (request.wr_id, request.imm_data) = (WrId::send(ctrl).0, ctrl.imm.raw());
        request.send_flags = SEND_FLAGS[usize::from(ctrl.flags.bits())].into();
        let (opcode, data_offset) = self.opcodes[usize::from(ctrl.opcode().0)];
        let len = ctrl.ds() * DS_BYTES;
        // SAFETY: the WQE lies in one piece, and the caller vouches for the rest.
        unsafe {
            if data_offset == 0 {
                cold();
                self.read_other(slice::from_raw_parts(start.cast(), len / DS_BYTES), request);
                return len;
            }
            request.opcode = opcode.into();
            if IS_UD {
                request.wr.ud = ptr::from_ref(&first[3]).cast::<UdTarget>().read();
            } else {
                // A SEND has no target, and its provider does not look.
                request.wr.rdma = remote(first[1]);
            }
            let data_offset = if IS_UD { size_of_val(first) } else { data_offset.into() };
            self.read_list(start.add(data_offset)..start.add(len), request.sg_list, request);
        }
        len
    }

    /// Reads the segments in `data` into the request's list from `to` on, and sets the list's
    /// length to their number.
    ///
    /// # Safety
    /// The segments must be the data of a WQE, and the list must have room for them.
    #[inline(always)]
    unsafe fn read_list(
        &self,
        mut data: Range<*const u8>,
        mut to: *mut ibv_sge,
        request: &mut ibv_send_wr,
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            let mut bytes = data.end.offset_from_unsigned(data.start);
            request.num_sge = (bytes / DS_BYTES) as i32;
            if bytes == 0 {
                return;
            }
            // Inline data comes before any pointer, and has its mark in the first byte.
            if data.start.read().cast_signed() < 0 {
                let len = data.start.cast::<InlineSeg>().read().bytes().unwrap_or(0);
                let addr = data.start.add(size_of::<InlineSeg>()).expose_provenance() as u64;
                to.write(ibv_sge { addr, length: len as u32, lkey: self.memory.lkey });
                (to, data.start) = (to.add(1), data.start.add(InlineSeg::ds(len) * DS_BYTES));
                bytes = data.end.offset_from_unsigned(data.start);
                request.num_sge = (bytes / DS_BYTES) as i32 + 1;
                if bytes == 0 {
                    request.send_flags |=
                        if len <= self.device_inline { IBV_SEND_INLINE } else { 0 };
                    return;
                }
            }
            // The list is read backwards, so that the offset also counts the segments that are
            // left.
            loop {
                let segment = data.start.add(bytes).cast::<DataSeg>().sub(1).read();
                to.byte_add(bytes).sub(1).write(sge(segment));
                bytes -= DS_BYTES;
                // The fence keeps the compiler from vectorising the loop for long lists, which are
                // rare.
                compiler_fence(SeqCst);
                if bytes == 0 {
                    break;
                }
            }
        }
    }

    /// Fills in a request that is no SEND, WRITE or READ.
    ///
    /// # Safety
    /// As for [`WqeReader::read`].
    #[inline(never)]
    unsafe fn read_other(&self, wqe: &[Segment], request: &mut ibv_send_wr) {
        let ds;
        let ctrl = CtrlSeg::from_bytes(wqe[0]);
        (request.opcode, ds) = match ctrl.opcode() {
            // SAFETY: passed on to the caller.
            _ if self.is_ethernet => (IBV_WR_SEND, unsafe { self.frame(wqe, request) }),
            Opcode::ATOMIC_CS => (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(wqe, request, true)),
            Opcode::ATOMIC_FA => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(wqe, request, false)),
            Opcode::SEND_INVAL => {
                request.imm_data = ctrl.imm.get();
                (IBV_WR_SEND_WITH_INV, 1)
            }
            // SAFETY: passed on to the caller.
            Opcode::UMR => (unsafe { self.umr(wqe, request) }, wqe.len()),
            _ => (self.nop(request), wqe.len()),
        };
        // A frame's header is its first SGE.
        let (data, headers) = (wqe[ds..].as_flattened().as_ptr_range(), self.is_ethernet);
        // SAFETY: passed on to the caller.
        unsafe { self.read_list(data, request.sg_list.add(headers.into()), request) };
        request.num_sge += i32::from(headers);
    }

    /// Verbs has no NOP. An empty write has its rkey ignored, and QP 0 takes no datagram. Returns
    /// the opcode.
    fn nop(&self, request: &mut ibv_send_wr) -> u32 {
        let Some(nop_ah) = &self.nop_ah else {
            request.wr.rdma = RdmaTarget { remote_addr: 0, rkey: 0 };
            return IBV_WR_RDMA_WRITE;
        };
        request.wr.ud = UdTarget { ah: nop_ah.as_ptr(), remote_qpn: 0, remote_qkey: 0 };
        IBV_WR_SEND
    }

    /// If the new WQEs at these offsets cross the ring's end, repeats the ring's start after the
    /// end, so that each WQE lies in one piece. The WQE that crossed the end on the last pass has
    /// been retired.
    #[inline(always)]
    pub(super) fn copy_wrapped(&self, new: Range<usize>) {
        let (base, size) = (self.memory.ptr(), self.ring.size());
        if let Some(wrapped @ 1..) = new.len().checked_sub(self.ring.until_wrap(new.start)) {
            // SAFETY: the memory has that much room after the ring, and only this thread writes it.
            unsafe {
                ptr::copy_nonoverlapping(base, base.add(size), wrapped.min(MAX_DS * DS_BYTES))
            };
        }
    }
}

#[inline(always)]
fn remote(segment: Segment) -> RdmaTarget {
    let remote = RaddrSeg::from_bytes(segment);
    RdmaTarget { remote_addr: remote.addr.get(), rkey: remote.rkey.get() }
}

/// Fills in the remote address and the operands, and returns the ds at which the data starts.
fn atomic(wqe: &[Segment], request: &mut ibv_send_wr, is_swap: bool) -> usize {
    let (RdmaTarget { remote_addr, rkey }, operands) =
        (remote(wqe[1]), AtomicSeg::from_bytes(wqe[2]));
    let (swap_add, compare) = (operands.swap_add.get(), operands.compare.get());
    let (compare_add, swap) = if is_swap { (compare, swap_add) } else { (swap_add, 0) };
    request.wr.atomic = AtomicTarget { remote_addr, compare_add, swap, rkey };
    3
}

#[inline(always)]
fn sge(data: DataSeg) -> ibv_sge {
    ibv_sge { addr: data.addr.get(), length: data.byte_count.get(), lkey: data.lkey.get() }
}
