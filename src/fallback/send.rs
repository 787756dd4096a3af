//! Turning send WQEs into work requests.
//!
//! The ring is registered, and a WQE stays in it until it is retired. So inline data that the
//! device cannot take inline, or that stands beside a pointer, is simply sent from where it lies.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use mlx5_hwdefs::{
    AddressVector, AtomicSeg, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, InlineSeg, MAX_DS, Opcode,
    RaddrSeg, WQEBB_BYTES, wqebbs,
};

use super::{CHAIN, Rejected, WrId, unsupported};
use crate::dma::{Ring, Segment};
use crate::ledger::Direction;
use crate::memory::Registration;
use crate::send::SendLimits;
use crate::sys::verbs::*;
use crate::sys::{Ah, Qp};
use crate::{Access, Memory, ProtectionDomain, Result};

/// The stand-in for a vector that libmlx5 would build: the handle's address, where a GID would be.
pub(crate) fn address_vector(ah: &Ah) -> AddressVector {
    AddressVector {
        rgid: (ah.as_ptr().expose_provenance() as u128).to_ne_bytes(),
        ..AddressVector::default()
    }
}

/// The smallest MTU. Some providers refuse inline data that does not fit in one packet.
const MAX_INLINE: usize = 256;

/// What reading a WQE needs.
struct Reader {
    ring: Ring,
    /// The ring, and after it room for the wrapped part of one WQE.
    memory: Registration,
    /// What the provider takes inline.
    device_inline: usize,
    /// On UD: a handle for the datagrams that stand in for NOPs.
    nowhere: Option<Ah>,
}

pub(crate) struct SendTranslator {
    raw: *mut ibv_qp,
    post: PostSend,
    /// Linked in order once and for all, each with a list of its own in `sges`.
    requests: Vec<ibv_send_wr>,
    _sges: Vec<ibv_sge>,
    reader: Reader,
    _qp: Arc<Qp>,
}

// SAFETY: the pointers in `requests` are used only inside `post`, and point into the translator.
unsafe impl Send for SendTranslator {}

impl SendTranslator {
    pub(crate) fn new(
        pd: &ProtectionDomain,
        qp: &Arc<Qp>,
        limits: &SendLimits,
        depth: u32,
        device_inline: u32,
        nowhere: Option<Ah>,
    ) -> Result<(Ring, Self)> {
        let post = qp
            .spec
            .pd
            .context
            .operations()
            .post_send
            .ok_or_else(|| unsupported("ibv_post_send"))?;
        let size = limits.ring_bytes(depth).next_power_of_two();
        let memory = Registration::new(
            pd,
            Memory::zeroed(size + MAX_DS * DS_BYTES)?,
            Access::empty(),
            false,
        )?;
        // SAFETY: the translator keeps the memory, and its queue keeps the translator.
        let ring = unsafe { Ring::new(memory.ptr(), size) }.expect("fresh pages are aligned");

        let (chain, sges_each) = (CHAIN.min(depth as usize), limits.sges + 1);
        let (mut requests, mut sges) =
            (vec![ibv_send_wr::default(); chain], vec![ibv_sge::default(); chain * sges_each]);
        for index in 0..chain {
            // SAFETY: the offsets are inside their vectors, which never grow.
            unsafe {
                let request = requests.as_mut_ptr().add(index);
                (*request).next = if index + 1 < chain { request.add(1) } else { ptr::null_mut() };
                (*request).sg_list = sges.as_mut_ptr().add(index * sges_each);
            }
        }
        let reader =
            Reader { ring, memory, device_inline: MAX_INLINE.min(device_inline as usize), nowhere };
        Ok((ring, Self { raw: qp.as_ptr(), post, requests, _sges: sges, reader, _qp: qp.clone() }))
    }

    /// Posts the WQEs at the positions `new`, of which the first has this counter.
    #[inline(always)]
    pub(crate) fn post(&mut self, counter: u16, new: Range<u64>) -> Result<(), Rejected> {
        match new.end - new.start {
            1 => self.post_one(counter, new.start),
            _ => self.post_many(counter, new),
        }
    }

    #[inline(never)]
    fn post_one(&mut self, counter: u16, position: u64) -> Result<(), Rejected> {
        self.post_chain(counter, position, 1).map(drop)
    }

    #[inline(never)]
    fn post_many(&mut self, mut counter: u16, mut new: Range<u64>) -> Result<(), Rejected> {
        while !new.is_empty() {
            let count = self.requests.len().min((new.end - new.start) as usize);
            counter = self.post_chain(counter, new.start, count)?;
            new.start += count as u64;
        }
        Ok(())
    }

    /// Posts `count` WQEs from `position` on, and gives the counter after them.
    #[inline(always)]
    fn post_chain(
        &mut self,
        mut counter: u16,
        position: u64,
        count: usize,
    ) -> Result<u16, Rejected> {
        // The last `count` requests are a chain as they stand.
        let (start, mut bad) = (self.requests.len() - count, ptr::null_mut());
        // SAFETY: there is at least one request and no more than that are asked for. Each has room
        // for the longest list. The QP is live, and the WQEs' posters vouched for their memory.
        let errno = unsafe {
            let chain = self.requests.as_mut_ptr().add(start);
            for index in 0..count {
                counter =
                    counter.wrapping_add(self.reader.translate(counter, &mut *chain.add(index)));
            }
            (self.post)(self.raw, chain, &mut bad)
        };
        if errno == 0 {
            Ok(counter)
        } else {
            Err(Rejected::new(position, &self.requests[start..], bad, errno))
        }
    }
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
    /// Gives the WQE's size in WQEBBs.
    ///
    /// # Safety
    /// The builder must have written the WQE, and the request's list must have room for it.
    #[inline(always)]
    unsafe fn translate(&self, counter: u16, request: &mut ibv_send_wr) -> u16 {
        let wqe = usize::from(counter) * WQEBB_BYTES;
        // SAFETY: a block of the ring is four initialised segments, which nothing writes now.
        let first = unsafe { &*self.ring.block(wqe).cast::<[Segment; 4]>() };
        let ctrl = CtrlSeg::from_bytes(first[0]);
        let (opcode, end) = (ctrl.opcode(), ctrl.ds());
        request.wr_id = WrId::new(Direction::Send, counter, opcode.0).0;
        request.imm_data = ctrl.imm.raw();
        request.send_flags = SEND_FLAGS[usize::from(ctrl.flags.bits())].into();

        // Each arm has its own copy of `data`, in which the start is a constant.
        // SAFETY: passed on to the caller.
        unsafe {
            if opcode == Opcode::RDMA_WRITE {
                self.data(wqe, first, rdma(IBV_WR_RDMA_WRITE, first, request)..end, request)
            } else if opcode == Opcode::SEND && self.nowhere.is_none() {
                request.opcode = IBV_WR_SEND;
                self.data(wqe, first, 1..end, request)
            } else {
                self.list(wqe, self.rarer_operation(opcode, first, request)..end, request)
            }
        }
    }

    /// As [`Reader::list`], with a short cut for one segment in the first block.
    ///
    /// # Safety
    /// As for [`Reader::translate`].
    #[inline(always)]
    unsafe fn data(
        &self,
        wqe: usize,
        first: &[Segment; 4],
        ds: Range<usize>,
        request: &mut ibv_send_wr,
    ) -> u16 {
        let Some(data) = first.get(ds.start).filter(|_| ds.end == ds.start + 1) else {
            // SAFETY: passed on to the caller.
            return unsafe { self.list(wqe, ds, request) };
        };
        let bytes = |_| data[size_of::<InlineSeg>()..].as_ptr();
        let sge = self.sge(*data, true, bytes, &mut request.send_flags);
        // SAFETY: the caller vouches for the room.
        unsafe { request.sg_list.write(sge) };
        request.num_sge = 1;
        // A constant, so that finding the next WQE need not wait for this one's size to load.
        1
    }

    /// Fills the request's list from the segments `ds` of the WQE at `wqe`, and gives its WQEBBs.
    ///
    /// # Safety
    /// As for [`Reader::translate`].
    #[inline(never)]
    unsafe fn list(&self, wqe: usize, ds: Range<usize>, request: &mut ibv_send_wr) -> u16 {
        let (mut next, mut count) = (ds.start, 0);
        while next < ds.end {
            let offset = wqe + next * DS_BYTES;
            let data = self.ring.load(offset);
            next += inline_len(data).map_or(1, InlineSeg::ds);
            let bytes = |len| self.contiguous(offset + size_of::<InlineSeg>(), len);
            let sge = self.sge(data, next == ds.end, bytes, &mut request.send_flags);
            // SAFETY: the caller vouches for the room.
            unsafe { request.sg_list.add(count).write(sge) };
            count += 1;
        }
        request.num_sge = count as i32;
        wqebbs(ds.end) as u16
    }

    /// Turns a data or inline segment into an SGE. `bytes` finds inline data of a given length.
    #[inline(always)]
    fn sge(
        &self,
        data: Segment,
        is_last: bool,
        bytes: impl FnOnce(usize) -> *const u8,
        flags: &mut u32,
    ) -> ibv_sge {
        let Some(len) = inline_len(data) else {
            let data = DataSeg::from_bytes(data);
            return ibv_sge {
                addr: data.addr.get(),
                length: data.byte_count.get(),
                lkey: data.lkey.get(),
            };
        };
        if is_last && len <= self.device_inline {
            *flags |= IBV_SEND_INLINE;
        }
        ibv_sge {
            addr: bytes(len).expose_provenance() as u64,
            length: len as u32,
            lkey: self.memory.lkey,
        }
    }

    /// Fills in the opcode and the target, and gives the ds at which the data starts.
    #[inline(never)]
    fn rarer_operation(
        &self,
        opcode: Opcode,
        first: &[Segment; 4],
        request: &mut ibv_send_wr,
    ) -> usize {
        match (opcode, &self.nowhere) {
            (Opcode::RDMA_WRITE_IMM, _) => rdma(IBV_WR_RDMA_WRITE_WITH_IMM, first, request),
            (Opcode::RDMA_READ, _) => rdma(IBV_WR_RDMA_READ, first, request),
            (Opcode::SEND | Opcode::SEND_IMM, datagram) => {
                request.opcode =
                    if opcode == Opcode::SEND { IBV_WR_SEND } else { IBV_WR_SEND_WITH_IMM };
                if datagram.is_none() {
                    return 1;
                }
                let av: AddressVector = zerocopy::transmute!([first[1], first[2], first[3]]);
                let ah = ptr::with_exposed_provenance_mut(u128::from_ne_bytes(av.rgid) as usize);
                request.wr.ud = UdTarget { ah, remote_qpn: av.qpn(), remote_qkey: av.qkey.get() };
                4
            }
            (Opcode::ATOMIC_CS | Opcode::ATOMIC_FA, _) => {
                let (remote, operands) =
                    (RaddrSeg::from_bytes(first[1]), AtomicSeg::from_bytes(first[2]));
                let (swap_add, compare) = (operands.swap_add.get(), operands.compare.get());
                let (compare_add, swap);
                (request.opcode, compare_add, swap) = match opcode {
                    Opcode::ATOMIC_CS => (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap_add),
                    _ => (IBV_WR_ATOMIC_FETCH_AND_ADD, swap_add, 0),
                };
                let (remote_addr, rkey) = (remote.addr.get(), remote.rkey.get());
                request.wr.atomic = AtomicTarget { remote_addr, compare_add, swap, rkey };
                3
            }
            // Verbs has no NOP. An empty write has its key ignored, and QP 0 takes no datagram.
            (_, None) => {
                request.opcode = IBV_WR_RDMA_WRITE;
                request.wr.rdma = RdmaTarget { remote_addr: 0, rkey: 0 };
                1
            }
            (_, Some(nowhere)) => {
                request.opcode = IBV_WR_SEND;
                request.wr.ud = UdTarget { ah: nowhere.as_ptr(), remote_qpn: 0, remote_qkey: 0 };
                1
            }
        }
    }

    /// Finds `len` bytes at `offset` in the ring. If they wrap, it repeats the wrapped part after
    /// the ring's end; two live WQEs cannot both do so.
    fn contiguous(&self, offset: usize, len: usize) -> *const u8 {
        if !self.ring.is_contiguous(offset, len) {
            let (base, size) = (self.memory.ptr(), self.ring.size());
            let wrapped = ((offset + len) & (size - 1)).min(MAX_DS * DS_BYTES);
            // SAFETY: the memory has that much room after the ring, and only this thread writes it.
            unsafe { ptr::copy_nonoverlapping(base, base.add(size), wrapped) };
        }
        self.ring.at(offset)
    }
}

/// Fills in an opcode and its remote address, and gives the ds at which the data starts.
#[inline(always)]
fn rdma(opcode: u32, first: &[Segment; 4], request: &mut ibv_send_wr) -> usize {
    let remote = RaddrSeg::from_bytes(first[1]);
    request.opcode = opcode;
    request.wr.rdma = RdmaTarget { remote_addr: remote.addr.get(), rkey: remote.rkey.get() };
    2
}

#[inline(always)]
fn inline_len(segment: Segment) -> Option<usize> {
    InlineSeg { byte_count: DataSeg::from_bytes(segment).byte_count }.bytes()
}
