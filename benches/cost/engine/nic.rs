//! The other side of an engine's rings. It follows the doorbell records, and sees to the messages
//! that arrive and to the CQEs: by itself if the device is paused, and else through a peer.

#![allow(unsafe_code)]

use mlx5_hwdefs::{Be32, Cqe, CqeOpcode, Opcode, Transport, wqebbs};

use super::super::nic::cqe;
use super::super::rings::Rings;
use super::super::site::until;
use super::super::{PATIENCE, Result};
use super::cases::Case;
use super::{BUFFER_BYTES, DEPTH, Engine, GRH_BYTES, Header, ROUND, cache, check};

const SENDS: usize = 0;
const RECEIVES: usize = 1;
/// In a CQE's `flags_rqpn`.
const HAS_GRH: u32 = 1 << 28;

pub(super) struct Nic {
    /// The QP's rings with its send CQ, and with its receive CQ and SRQ.
    rings: [Rings; 2],
    /// The index of each CQ's next CQE. One CQ for both has only the first.
    produced: [u32; 2],
    /// An engine that signals every send. There is none if the device is paused.
    peer: Option<Box<dyn Engine>>,
    peer_qpn: u32,
    peer_sum: u64,
    next_wqe: u16,
    next_receive: u16,
    pub(super) sent: u64,
    delivered: u64,
    /// What [`Engine::sum`] must be once all CQEs have been polled.
    pub(super) sum: u64,
}

impl Nic {
    pub(super) fn new(rings: [Rings; 2], peer: Option<Box<dyn Engine>>, peer_qpn: u32) -> Self {
        Self {
            rings,
            produced: [0; 2],
            peer,
            peer_qpn,
            peer_sum: 0,
            next_wqe: 0,
            next_receive: 0,
            sent: 0,
            delivered: 0,
            sum: 0,
        }
    }

    /// Takes the `count` sends that the engine has rung.
    pub(super) fn take(&mut self, case: &Case, count: usize, is_checking: bool) -> Result<()> {
        for _ in 0..count {
            let (rings, counter, nth) = (&self.rings[SENDS], self.next_wqe, self.sent);
            let ctrl = rings.ctrl(counter);
            if (ctrl.index(), ctrl.qpn()) != (counter, rings.qpn) || ctrl.ds() == 0 {
                return Err(format!("message {nth} is not in the ring: {ctrl}").into());
            }
            if is_checking {
                check::send(&rings.wqe(counter), case, nth, self.peer_qpn)?;
            }
            self.next_wqe = counter.wrapping_add(wqebbs(ctrl.ds()) as u16);
            self.sent += 1;
            self.peer_sum += u64::from(case.header(nth).len);
            if self.sent.is_multiple_of(case.signal_every as u64) {
                let mut cqe = cqe(CqeOpcode::REQ, rings, counter);
                cqe.sop_drop_qpn = Be32::new(u32::from(Opcode::SEND.0) << 24 | rings.qpn);
                self.complete(SENDS, cqe, self.sent);
            }
        }
        if self.next_wqe != self.rings[SENDS].produced()[1] {
            return Err("the doorbell record does not end at the last send".into());
        }
        self.settle()
    }

    /// Has `count` messages arrive. The engine's receive queue must lack only `unpolled` receives.
    pub(super) fn deliver(&mut self, case: &Case, count: usize, unpolled: usize) -> Result<()> {
        let posted = self.rings[RECEIVES].produced()[0].wrapping_sub(self.delivered as u16);
        if usize::from(posted) + unpolled != DEPTH {
            return Err(format!("{posted} receives are posted, of {}", DEPTH - unpolled).into());
        }
        for _ in 0..count {
            let (rings, counter) = (&self.rings[RECEIVES], self.next_receive);
            let (segment, next, grh) = match case.transport {
                Transport::Ud => (rings.receive(counter), counter.wrapping_add(1), GRH_BYTES),
                _ => rings.srq_entry(counter).map(|(segment, next)| (segment, next, 0))?,
            };
            if segment.bytes() as usize != BUFFER_BYTES {
                return Err(format!("receive {} is wrong: {segment}", self.delivered).into());
            }
            let header = case.header(self.delivered);
            if let Some(peer) = &mut self.peer {
                peer.send(header)?;
            } else {
                let start = segment.addr.get() as usize + grh;
                let start = std::ptr::with_exposed_provenance_mut::<Header>(start);
                // SAFETY: the buffer is posted, so it is the device's. An engine reads only the header.
                unsafe { start.write_unaligned(header) };
            }
            let mut cqe = cqe(CqeOpcode::RESP_SEND, rings, counter);
            cqe.byte_cnt = Be32::new(header.len + grh as u32);
            cqe.flags_rqpn = Be32::new(if grh == 0 { 0 } else { HAS_GRH | self.peer_qpn });
            self.complete(RECEIVES, cqe, header.len.into());
            self.next_receive = next;
            self.delivered += 1;
            self.peer_sum += self.delivered;
        }
        self.settle()
    }

    fn cq_of(&self, queue: usize) -> usize {
        if self.rings[queue].cq == self.rings[SENDS].cq { SENDS } else { RECEIVES }
    }

    fn complete(&mut self, queue: usize, cqe: Cqe, value: u64) {
        let index = &mut self.produced[self.cq_of(queue)];
        if self.peer.is_none() {
            self.rings[queue].write_cqe(*index, cqe);
        }
        *index = index.wrapping_add(1);
        self.sum += value;
    }

    /// Waits until a running device has written the CQEs at both ends.
    fn settle(&mut self) -> Result<()> {
        let Some(peer) = &mut self.peer else { return Ok(()) };
        let mut outcome = peer.flush();
        until("a round", PATIENCE, || {
            if outcome.is_ok() {
                outcome = peer.poll(ROUND).and_then(|()| peer.refill(DEPTH));
            }
            let has_last = |(rings, next): (&Rings, u32)| {
                next == 0 || rings.cqe(next.wrapping_sub(1)).is_some()
            };
            let has_cqes = self.rings.iter().zip(self.produced).all(has_last);
            outcome.is_err() || has_cqes && peer.sum() == self.peer_sum
        })?;
        outcome
    }

    /// Flushes the last `count` receive CQEs from the cache.
    pub(super) fn flush_cqes(&self, count: usize) {
        let (rings, next) = (&self.rings[RECEIVES], self.produced[self.cq_of(RECEIVES)]);
        // SAFETY: the slots are in the ring.
        unsafe { cache::flush((1..=count as u32).map(|back| rings.slot(next.wrapping_sub(back)))) }
    }
}
