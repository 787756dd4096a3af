//! Turning send WQEs into work requests.
//!
//! The ring is registered, and a WQE stays in it until it is retired. So inline data that the
//! device cannot take inline, or that stands beside a pointer, is simply sent from where it lies.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use mlx5_hwdefs::{
    AddressVector, AtomicSeg, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, InlineSeg, MAX_DS, Opcode,
    RaddrSeg, WQEBB_BYTES,
};

use super::{CHAIN, Rejected, WrId, unsupported};
use crate::dma::Ring;
use crate::ledger::{Direction, Ledger};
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

/// What reading a WQE needs.
struct Reader {
    ring: Ring,
    /// The ring, and after it room for the wrapped part of one WQE.
    memory: Registration,
    /// What the provider takes inline.
    device_inline: u32,
    /// On UD: a handle for the datagrams that stand in for NOPs.
    nowhere: Option<Ah>,
}

pub(crate) struct SendTranslator {
    qp: Arc<Qp>,
    post: PostSend,
    /// Linked in order once and for all, each with a list of its own in `sges`.
    requests: Vec<ibv_send_wr>,
    sges: Vec<ibv_sge>,
    reader: Reader,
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
            // SAFETY: both indexes are inside their vectors, which never grow.
            unsafe {
                (*requests.as_mut_ptr().add(index)).sg_list =
                    sges.as_mut_ptr().add(index * sges_each)
            };
        }
        let reader = Reader { ring, memory, device_inline, nowhere };
        Ok((ring, Self { qp: qp.clone(), post, requests, sges, reader }))
    }

    /// Posts the WQEs at the positions `new`.
    #[inline]
    pub(crate) fn post(
        &mut self,
        ledger: &Ledger,
        Range { mut start, end }: Range<u64>,
    ) -> Result<(), Rejected> {
        let (chain, sges_each) =
            (self.requests.as_mut_ptr(), self.sges.len() / self.requests.len());
        while start < end {
            let count = self.requests.len().min((end - start) as usize);
            let mut bad = ptr::null_mut();
            // SAFETY: `count` requests exist, each with room for the longest list. The QP is live,
            // and whoever posted the WQEs vouched for their memory.
            let errno = unsafe {
                for index in 0..count {
                    let request = &mut *chain.add(index);
                    request.next =
                        if index + 1 < count { chain.add(index + 1) } else { ptr::null_mut() };
                    let list = std::slice::from_raw_parts_mut(request.sg_list, sges_each);
                    self.reader.translate(
                        ledger.tag(start + index as u64).counter(),
                        request,
                        list,
                    );
                }
                (self.post)(self.qp.as_ptr(), chain, &mut bad)
            };
            if errno != 0 {
                return Err(Rejected::new(start, &self.requests[..count], bad, errno));
            }
            start += count as u64;
        }
        Ok(())
    }
}

impl Reader {
    /// The builder wrote the WQE, so it is well formed.
    #[inline(always)]
    fn translate(&self, counter: u16, request: &mut ibv_send_wr, list: &mut [ibv_sge]) {
        let wqe = usize::from(counter) * WQEBB_BYTES;
        let segment = |ds: usize| self.ring.load(wqe + ds * DS_BYTES);
        let ctrl = CtrlSeg::from_bytes(segment(0));
        let flag = |ours, theirs| if ctrl.flags.contains(ours) { theirs } else { 0 };
        request.wr_id = WrId::new(Direction::Send, counter, ctrl.opcode().0).0;
        request.imm_data = ctrl.imm.raw();
        request.send_flags = flag(CtrlFlags::SIGNALED, IBV_SEND_SIGNALED)
            | flag(CtrlFlags::SOLICITED, IBV_SEND_SOLICITED)
            | flag(CtrlFlags::FENCE, IBV_SEND_FENCE);

        let (mut ds, mut count) = (self.operation(ctrl.opcode(), segment, request), 0);
        for sge in list {
            if ds >= ctrl.ds() {
                break;
            }
            let data = DataSeg::from_bytes(segment(ds));
            if let Some(len) = (InlineSeg { byte_count: data.byte_count }).bytes() {
                *sge = self.inline(wqe + ds * DS_BYTES + size_of::<InlineSeg>(), len);
                ds += InlineSeg::ds(len);
                if ds == ctrl.ds() && sge.length <= self.device_inline {
                    request.send_flags |= IBV_SEND_INLINE;
                }
            } else {
                *sge = ibv_sge {
                    addr: data.addr.get(),
                    length: data.byte_count.get(),
                    lkey: data.lkey.get(),
                };
                ds += 1;
            }
            count += 1;
        }
        request.num_sge = count;
    }

    /// Fills in the opcode and the target, and gives the ds at which the data starts.
    #[inline(always)]
    fn operation(
        &self,
        opcode: Opcode,
        segment: impl Fn(usize) -> [u8; DS_BYTES],
        request: &mut ibv_send_wr,
    ) -> usize {
        let remote = RaddrSeg::from_bytes(segment(1));
        let (remote_addr, rkey) = (remote.addr.get(), remote.rkey.get());
        match (opcode, &self.nowhere) {
            (Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_IMM | Opcode::RDMA_READ, _) => {
                request.opcode = match opcode {
                    Opcode::RDMA_WRITE => IBV_WR_RDMA_WRITE,
                    Opcode::RDMA_WRITE_IMM => IBV_WR_RDMA_WRITE_WITH_IMM,
                    _ => IBV_WR_RDMA_READ,
                };
                request.wr.rdma = RdmaTarget { remote_addr, rkey };
                2
            }
            (Opcode::SEND | Opcode::SEND_IMM, datagram) => {
                request.opcode =
                    if opcode == Opcode::SEND { IBV_WR_SEND } else { IBV_WR_SEND_WITH_IMM };
                if datagram.is_none() {
                    return 1;
                }
                let av: AddressVector = zerocopy::transmute!([segment(1), segment(2), segment(3)]);
                let ah = ptr::with_exposed_provenance_mut(u128::from_ne_bytes(av.rgid) as usize);
                request.wr.ud = UdTarget { ah, remote_qpn: av.qpn(), remote_qkey: av.qkey.get() };
                4
            }
            (Opcode::ATOMIC_CS | Opcode::ATOMIC_FA, _) => {
                let operands = AtomicSeg::from_bytes(segment(2));
                let (swap_add, compare) = (operands.swap_add.get(), operands.compare.get());
                let (compare_add, swap);
                (request.opcode, compare_add, swap) = match opcode {
                    Opcode::ATOMIC_CS => (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap_add),
                    _ => (IBV_WR_ATOMIC_FETCH_AND_ADD, swap_add, 0),
                };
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

    /// Points at `len` inline bytes at `offset` in the ring.
    #[inline(always)]
    fn inline(&self, offset: usize, len: usize) -> ibv_sge {
        let start = self.ring.at(offset);
        if !self.ring.is_contiguous(offset, len) {
            self.unwrap(offset, len);
        }
        ibv_sge {
            addr: start.expose_provenance() as u64,
            length: len as u32,
            lkey: self.memory.lkey,
        }
    }

    /// Repeats the wrapped part after the ring's end. Two live WQEs cannot both wrap.
    #[cold]
    fn unwrap(&self, offset: usize, len: usize) {
        let (base, size) = (self.memory.ptr(), self.ring.size());
        let wrapped = ((offset + len) % size).min(MAX_DS * DS_BYTES).min(size);
        // SAFETY: the memory has that much room after the ring, and only this thread writes it.
        unsafe { ptr::copy_nonoverlapping(base, base.add(size), wrapped) };
    }
}
