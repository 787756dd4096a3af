//! The stand-in for the NIC. It follows a path's doorbell records, and checks its WQEs. If the
//! device is paused it writes the CQEs, and otherwise it waits until the device has written them.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{array, ptr, slice};

use anyhow::{Result, ensure};
use mlx5_hwdefs::{
    Be16, Be32, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, CtrlFlags, DataSeg, MiniCqe, OpOwn, Opcode,
    Payload, RaddrSeg, SrqNextSeg, Transport, Wqe, wqebbs,
};
use zerocopy::{FromZeros, IntoBytes};

use crate::BATCH;
use crate::meter::wait_until;
use crate::peer::Peer;
use crate::rings::{Export, Rings};

pub const GRH_BYTES: usize = 40;
/// In a CQE's `flags_rqpn`.
const HAS_GRH: u32 = 1 << 28;

/// What a path must post for one message.
pub struct Message {
    pub opcode: Opcode,
    /// Of a read or an atomic, only the length counts.
    pub data: Vec<u8>,
    pub sges: usize,
    /// The offset in the peer's region, if the opcode has a remote address.
    pub offset: usize,
    pub is_signaled: bool,
}

/// The first bytes of a message that arrives, and its whole length.
pub type Arrival<'a> = (&'a [u8], usize);

pub struct Nic {
    /// Each QP's send queue, with the counter of its next WQE. They take turns, and share a CQ.
    pub sqs: Vec<(Rings, u16)>,
    next_sq: usize,
    /// The first QP's receive queue or SRQ, with the counter of its next WQE.
    rq: (Rings, u16),
    /// The CQEs that are due on the send CQ and on the receive CQ, if that is another.
    due: [u32; 2],
    /// Those of them that a running device has written.
    written: [u32; 2],
    pub sent: u64,
    pub delivered: u64,
    peer: Peer,
}

impl Nic {
    /// # Safety
    /// As for [`Rings::export`], of each QP. They must be the only QPs of their context, in the
    /// order of their creation, and all memory that they post must be registered at its own address.
    pub unsafe fn new(export: Export, qps: &[*mut c_void], peer: Peer) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let queue = |qp, is_receive| Ok((unsafe { Rings::export(export, qp, is_receive) }?, 0));
        let sqs = qps.iter().map(|&qp| queue(qp, false)).collect::<Result<_>>()?;
        let (rq, due, written) = (queue(qps[0], true)?, [0; 2], [0; 2]);
        let mut nic = Self { sqs, next_sq: 0, rq, due, written, sent: 0, delivered: 0, peer };
        nic.settle()?;
        Ok(nic)
    }

    /// Takes the WQEs that have been rung, which must hold `count` messages. `expected` describes a
    /// message by its number.
    pub fn take(
        &mut self,
        count: usize,
        is_checking: bool,
        expected: impl Fn(u64) -> Message,
    ) -> Result<()> {
        let first = self.sent;
        while let (rings, counter) = self.sqs[self.next_sq]
            && counter != rings.produced()[1]
        {
            let (ctrl, nth) = (rings.ctrl(counter), self.sent);
            let is_wqe = (ctrl.index(), ctrl.qpn()) == (counter, rings.qpn) && ctrl.ds() > 0;
            ensure!(is_wqe, "message {nth} is not in the ring: {ctrl}");
            if is_checking {
                self.check(&Wqe::parse(&rings.wqe(counter), self.peer.transport)?, &expected)?;
            }
            let is_received =
                ctrl.opcode() == Opcode::SEND && self.peer.transport != Transport::Ethernet;
            if is_received && !self.peer.is_paused {
                self.peer.bytes_due += expected(nth).data.len();
            }
            if ctrl.flags.contains(CtrlFlags::SIGNALED) {
                let mut cqe = cqe(CqeOpcode::REQ, &rings, counter);
                cqe.sop_drop_qpn = Be32::new(u32::from(ctrl.opcode().0) << 24 | rings.qpn);
                // libmlx5 finds the QP by its user index, which it assigns in order.
                cqe.srqn_uidx = Be32::new(self.next_sq as u32);
                self.complete(rings, Some(cqe));
            }
            // After its control and Ethernet segments, a multi-packet WQE has a frame to a segment.
            self.sent +=
                if ctrl.opcode() == Opcode::ENHANCED_MPSW { ctrl.ds() as u64 - 2 } else { 1 };
            self.sqs[self.next_sq].1 = counter.wrapping_add(wqebbs(ctrl.ds()) as u16);
            self.next_sq = (self.next_sq + 1) % self.sqs.len();
        }
        let taken = self.sent - first;
        ensure!(taken == count as u64, "the ring has {taken} messages of {count}");
        self.settle()
    }

    fn check(&self, wqe: &Wqe, expected: impl Fn(u64) -> Message) -> Result<()> {
        let (opcode, segments) = (wqe.ctrl.opcode(), wqe.segments().collect::<Vec<_>>());
        let is_multi_packet = opcode == Opcode::ENHANCED_MPSW;
        let messages =
            if is_multi_packet { segments.chunks(1).collect() } else { vec![&*segments] };
        let last = self.sent + messages.len() as u64 - 1;
        for (nth, segments) in (self.sent..).zip(messages) {
            let mut data = wqe.eth.map_or(Vec::new(), |eth| eth.header.to_vec());
            data.extend(segments.iter().flat_map(|segment| match *segment {
                Payload::Inline(bytes) => bytes,
                // SAFETY: the path has posted this memory, and has not yet polled for it.
                Payload::Pointer(sge) => unsafe {
                    slice::from_raw_parts(start(sge), sge.bytes() as _)
                },
            }));
            let sges = segments.iter().filter(|it| matches!(it, Payload::Pointer(_))).count();
            let is_signaled = nth == last && wqe.ctrl.flags.contains(CtrlFlags::SIGNALED);
            let expected = expected(nth);
            let remote = self.peer.region.remote().at(expected.offset as u64);
            let fetches = matches!(opcode, Opcode::RDMA_READ | Opcode::ATOMIC_FA);
            let is_right = (opcode == expected.opcode || is_multi_packet)
                && (data == expected.data || fetches && data.len() == expected.data.len())
                && (sges, is_signaled) == (expected.sges, expected.is_signaled)
                && wqe.raddr.is_none_or(|it| it == RaddrSeg::new(remote.addr(), remote.rkey()))
                && wqe.atomic.is_none_or(|atomic| atomic.swap_add.get() == 1)
                && wqe.av.is_none_or(|av| av.qpn() == self.peer.address().qpn());
            ensure!(is_right, "message {nth} is wrong: {wqe:#}");
        }
        Ok(())
    }

    /// Makes messages arrive. The receive queue must hold `posted` buffers of `capacity` bytes.
    pub fn deliver(
        &mut self,
        arrivals: &[Arrival],
        posted: usize,
        capacity: usize,
        format: CqeFormat,
    ) -> Result<()> {
        let rings = self.rq.0;
        let found = usize::from(rings.produced()[0].wrapping_sub(self.delivered as u16));
        ensure!(found == posted, "{found} receives are posted, of {posted}");
        let grh = if self.peer.transport == Transport::Ud { GRH_BYTES } else { 0 };
        for (nth, &(header, len)) in arrivals.iter().enumerate() {
            let mut cqe = cqe(CqeOpcode::RESP_SEND, &rings, self.rq.1);
            cqe.byte_cnt = Be32::new((grh + len) as u32);
            cqe.flags_rqpn =
                Be32::new(if grh > 0 { HAS_GRH | self.peer.address().qpn() } else { 0 });
            let sge = self.next_receive()?;
            ensure!(sge.bytes() as usize == capacity, "receive {} is wrong: {sge}", self.delivered);
            if self.peer.is_paused {
                // SAFETY: the buffer is posted, so it belongs to the device, and it has room.
                unsafe { start(sge).add(grh).copy_from(header.as_ptr(), header.len()) };
            } else {
                self.peer.send(header, len)?;
            }
            let index = self.complete(rings, (format == CqeFormat::Plain).then_some(cqe));
            if format == CqeFormat::Compressed && self.peer.is_paused && nth % BATCH == 0 {
                write_compressed(&rings, index, cqe, &arrivals[nth..]);
            }
            self.delivered += 1;
        }
        self.settle()
    }

    /// Consumes a receive WQE, and returns its first SGE.
    fn next_receive(&mut self) -> Result<DataSeg> {
        let (rings, counter) = self.rq;
        let is_srq = rings.dbrec != self.sqs[0].0.dbrec;
        self.rq.1 = counter.wrapping_add(1);
        if is_srq {
            ensure!(u32::from(counter) < rings.rq_entries, "the SRQ has no WQE {counter}");
            self.rq.1 =
                SrqNextSeg::from_bytes(rings.receive_segment(counter, 0)).next_wqe_index.get();
        }
        Ok(DataSeg::from_bytes(rings.receive_segment(counter, is_srq.into())))
    }

    /// Takes the next slot of the CQ of `rings`, and returns its index.
    fn complete(&mut self, rings: Rings, cqe: Option<Cqe>) -> u32 {
        let due = &mut self.due[usize::from(rings.cq != self.sqs[0].0.cq)];
        if let Some(cqe) = cqe.filter(|_| self.peer.is_paused) {
            rings.write_cqe(*due, cqe);
        }
        std::mem::replace(due, due.wrapping_add(1))
    }

    /// Waits until a running device has written the CQEs at both ends.
    fn settle(&mut self) -> Result<()> {
        if self.peer.is_paused {
            return Ok(());
        }
        wait_until(|| {
            for (cq, rings) in [self.sqs[0].0, self.rq.0].iter().enumerate() {
                while self.written[cq] != self.due[cq]
                    && let Some(cqe) = rings.cqe(self.written[cq])
                {
                    self.written[cq] = self.written[cq].wrapping_add(cqe.run_len().unwrap_or(1));
                }
            }
            Ok(self.peer.progress()? && self.written == self.due)
        })
    }

    /// Evicts the last `count` CQEs of a separate receive CQ from the caches.
    pub fn evict_cqes(&self, count: usize) {
        self.rq.0.evict_cqes((1..=count as u32).map(|back| self.due[1].wrapping_sub(back)));
    }
}

fn start(sge: DataSeg) -> *mut u8 {
    ptr::with_exposed_provenance_mut(sge.addr.get() as usize)
}

fn cqe(opcode: CqeOpcode, rings: &Rings, counter: u16) -> Cqe {
    Cqe {
        sop_drop_qpn: Be32::new(rings.qpn),
        wqe_counter: Be16::new(counter),
        op_own: OpOwn::new(opcode, CqeFormat::Plain, false, false),
        ..Cqe::new_zeroed()
    }
}

/// Writes the title CQE and the mini CQEs of the first [`BATCH`] arrivals.
fn write_compressed(rings: &Rings, index: u32, mut title: Cqe, arrivals: &[Arrival]) {
    let minis: [_; BATCH] = array::from_fn(|nth| MiniCqe::new(0, arrivals[nth].1 as u32));
    let arrays = minis.as_bytes().as_chunks::<CQE_BYTES>().0;
    for (nth, &array) in (0..).step_by(MiniCqe::PER_ARRAY as usize).zip(arrays) {
        rings.write_slot(index.wrapping_add(MiniCqe::position(nth).0), array);
    }
    title.byte_cnt = Be32::new(BATCH as u32);
    title.op_own = title.op_own.with_format(CqeFormat::Compressed);
    rings.write_cqe(index, title);
}
