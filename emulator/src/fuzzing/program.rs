//! A program that posts what its input says, and now and then corrupts it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use mlx5_hwdefs::doorbell::{Arm, UAR_BLUEFLAME, UAR_CQ_ARM};
use mlx5_hwdefs::{
    AddressVector, AtomicSeg, Be16, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, InlineSeg, Opcode,
    RaddrSeg, Transport, WaitEnableSeg,
};

use super::Input;
use super::fixture::{DC_KEY, DEPTH, Fixture, QKEY, Qp, REGION_BYTES, STRIDE};
use crate::nic::fabric::faults::Fault;

pub(super) struct Program<'a> {
    pub fixture: Fixture,
    pub input: Input<'a>,
    /// The producer counts of each QP's send queue, and of each receive queue by its ring.
    sent: Vec<u16>,
    posted: BTreeMap<u64, u16>,
}

impl<'a> Program<'a> {
    pub(super) fn new(fixture: Fixture, input: Input<'a>) -> Self {
        Self { sent: vec![0; fixture.qps.len()], posted: Default::default(), fixture, input }
    }

    pub(super) fn act(&mut self) {
        let action = self.input.byte() % 32;
        let which = usize::from(self.input.byte()) % self.fixture.qps.len();
        let (qp, nic) = (self.fixture.qps[which], &mut self.fixture.kernel.nic);
        let qpn = qp.queue.number;
        match action {
            0..9 => self.send(which),
            9 => self.burst(which),
            10..16 => self.receive(which),
            31 if self.input.byte() < 32 => self.fixture.disturb(&mut self.input),
            16..21 => nic.run_until_idle(),
            21 => _ = nic.step(),
            22 | 23 => nic.advance(Duration::from_micros(self.input.word().into())),
            24 => {
                let delay =
                    Fault::Delay(self.input.pick(&[Duration::from_millis(1), Duration::MAX]));
                let fault = self.input.pick(&[
                    Fault::Lose,
                    Fault::LoseAck,
                    Fault::Duplicate,
                    Fault::Reorder,
                    delay,
                ]);
                if let Some(qp) = nic.qps.get_mut(qpn) {
                    qp.faults.inject(0, fault);
                }
            }
            25 | 26 => {
                let (consumed, dbrec) = (nic.stats.cqes as u32, self.fixture.cq.dbrec);
                self.put(dbrec, &mut consumed.to_be_bytes());
            }
            27 => {
                let (sequence, cq) = (nic.stats.cq_events as u8, self.fixture.cq);
                let arm = Arm {
                    sequence,
                    solicited_only: which == 0,
                    index: which as u32,
                    cqn: cq.number,
                };
                self.put(cq.dbrec + 4, &mut arm.record().get().to_be_bytes());
                self.store(UAR_CQ_ARM, &mut arm.doorbell().get().to_be_bytes());
            }
            28 => {
                let range = self.input.pick(&self.fixture.given);
                let addr = range.start + u64::from(self.input.word()) % (range.end - range.start);
                self.fixture.ram().memory.put(addr, &[self.input.byte()]);
            }
            _ => [which, qp.peer].into_iter().for_each(|which| self.reconnect(which)),
        }
    }

    fn put(&mut self, addr: u64, bytes: &mut [u8]) {
        self.input.corrupt(bytes, 64);
        self.fixture.ram().memory.put(addr, bytes);
    }

    fn store(&mut self, offset: usize, bytes: &mut [u8]) {
        self.input.corrupt(bytes, 64);
        let words = self.fixture.kernel.host.pages[0][offset / 8..].iter();
        for (word, bytes) in words.zip(bytes.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
    }

    fn reconnect(&mut self, which: usize) {
        let qp = self.fixture.qps[which];
        // A DC target cannot be reset.
        if qp.sends || qp.transport != Transport::Dc {
            self.fixture.connect(which);
            self.fixture.ram().memory.put(qp.queue.dbrec, &[0; 8]);
            self.sent[which] = 0;
            self.posted.remove(&qp.queue.ring);
        }
    }

    /// A range that lies in a region or an indirect key, or now and then runs out of it.
    pub(super) fn segment(&mut self, len: u32) -> DataSeg {
        let choice = self.input.byte();
        if let 200..240 = choice {
            let key = self.input.pick(&self.fixture.indirect).1;
            return DataSeg::new(u64::from(choice % 4) * 8, len, key);
        }
        let (_, key, start) = self.fixture.regions[usize::from(choice > 240)];
        DataSeg::new(start + u64::from(self.input.word()) % (REGION_BYTES / 8) * 8, len, key)
    }

    pub(super) fn any_segment(&mut self) -> [u8; DS_BYTES] {
        let len = self.input.pick(&[1, 8, 24, 40, 64, 300, 1500]);
        self.segment(len).to_bytes()
    }

    fn receive(&mut self, which: usize) {
        let qp = self.fixture.qps[which];
        let (queue, link) = qp.srq.map_or((qp.queue, 0), |srq| (srq, 16));
        let count = self.posted.entry(queue.ring).or_default();
        let index = std::mem::replace(count, count.wrapping_add(1));
        let mut entry =
            [self.any_segment(), self.any_segment(), DataSeg::TERMINATOR.to_bytes()].concat();
        self.put(queue.ring + u64::from(u32::from(index) % DEPTH * STRIDE + link), &mut entry);
        self.put(queue.dbrec, &mut u32::from(index.wrapping_add(1)).to_be_bytes());
    }

    /// The segments that say where a message goes, on a transport whose WQEs do.
    fn destination(&mut self, Qp { transport, peer, .. }: Qp) -> Vec<u8> {
        let rlid = Be16::new(self.fixture.lid(peer));
        let (rgid, peer) = (self.fixture.gid(peer), self.fixture.qps[peer].queue.number);
        let rmac = crate::nic::fabric::port::mac_of(rgid.into());
        let av = AddressVector { rlid, rgid, rmac, ..Default::default() };
        match transport {
            Transport::Ud => av.with_destination(peer, QKEY).to_bytes().into(),
            Transport::Dc => av.with_dc_target(peer, DC_KEY).to_bytes().into(),
            _ => Vec::new(),
        }
    }

    /// The opcode modifier, and the segments that follow the control segment.
    fn body(&mut self, qp: Qp, opcode: Opcode) -> (u8, Vec<u8>) {
        let mut body = match (opcode, qp.transport) {
            (Opcode::UMR, _) => return (0, self.umr()),
            (Opcode::TAG_MATCHING, _) => return (0, self.list_operation()),
            _ if WaitEnableSeg::suits(opcode) => return (0, self.wait_or_enable(opcode)),
            (Opcode::SEND, Transport::Rc) if self.input.byte() > 230 => return self.calc(),
            (_, Transport::Ethernet) => self.eth_segment(opcode),
            _ => self.destination(qp),
        };
        if opcode.has_raddr() {
            let target = self.segment(1);
            body.extend(RaddrSeg::new(target.addr.get(), target.lkey.get()).to_bytes());
        }
        if opcode.is_atomic() {
            body.extend([AtomicSeg::new(1, 0).to_bytes(), self.segment(8).to_bytes()].concat());
            return (0, body);
        } else if opcode.is_masked_atomic() {
            let (opmod, operands) = self.masked_operands(opcode);
            return (opmod, [body, operands].concat());
        }
        let inline = match self.input.byte() {
            len @ 0..100 => vec![len; len.into()],
            100..180 if qp.transport == Transport::Rc => self.tag_headers(),
            _ => Vec::new(),
        };
        if !inline.is_empty() {
            body.extend(InlineSeg::new(inline.len() as u32).to_bytes().into_iter().chain(inline));
            body.resize(body.len().next_multiple_of(DS_BYTES), 0);
        }
        (0..self.input.byte() % 3).for_each(|_| body.extend(self.any_segment()));
        (0, body)
    }

    fn send(&mut self, which: usize) {
        let qp = self.fixture.qps[which];
        let opcodes = (0..=u8::MAX).map(Opcode).filter(|opcode| qp.transport.has(*opcode));
        let opcode = self.input.pick(&opcodes.collect::<Vec<_>>());
        let ((opmod, body), flags) = (self.body(qp, opcode), !self.input.byte());
        self.post(which, (opcode, opmod), CtrlFlags::from_bits_retain(flags), &body);
    }

    /// Sends that are alike, each with its receive, for a CQ to compress.
    fn burst(&mut self, which: usize) {
        let qp = self.fixture.qps[which];
        let (opmod, body) = self.body(qp, Opcode::SEND);
        let flags = self.input.pick(&[CtrlFlags::FENCE, CtrlFlags::FENCE | CtrlFlags::SIGNALED]);
        for _ in 0..self.input.byte() % 12 {
            self.receive(qp.peer);
            self.post(which, (Opcode::SEND, opmod), flags, &body);
        }
    }

    fn post(&mut self, which: usize, (opcode, opmod): (Opcode, u8), flags: CtrlFlags, body: &[u8]) {
        let Qp { queue: qp, sends: true, .. } = self.fixture.qps[which] else { return };
        let (ds, key) =
            ((1 + body.len() / DS_BYTES) as u8, self.input.pick(&self.fixture.indirect).1);
        let ctrl =
            CtrlSeg::new(opcode, self.sent[which], qp.number, ds, flags, key).with_opmod(opmod);
        let mut wqe = [&ctrl.to_bytes()[..], body].concat();
        self.input.corrupt(&mut wqe, 8);
        for block in wqe.chunks(64) {
            self.fixture.ram().memory.put(qp.send_block(self.sent[which]), block);
            self.sent[which] = self.sent[which].wrapping_add(1);
        }
        self.put(qp.dbrec + 4, &mut u32::from(self.sent[which]).to_be_bytes());
        let (half, len) =
            (usize::from(self.input.byte() % 4), self.input.pick(&[8, wqe.len().min(256)]));
        self.store(UAR_BLUEFLAME + 256 * half, &mut wqe[..len]);
    }
}
