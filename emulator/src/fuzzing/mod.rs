//! Entry points for fuzzers. Each panics only if the emulator is at fault.
//!
//! Random bytes would seldom pass the first check, so the input is read as a list of actions on a
//! working fabric, and of ways to spoil them.

mod fixture;
mod guest;
#[cfg(test)]
mod races;

use std::sync::atomic::Ordering;
use std::time::Duration;

use mlx5_hwdefs::doorbell::{Arm, UAR_BLUEFLAME, UAR_CQ_ARM};
use mlx5_hwdefs::{
    AddressVector, AtomicSeg, Be16, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, InlineSeg, Opcode,
    RaddrSeg, Transport,
};
use zerocopy::IntoBytes;

use self::fixture::{DEPTH, Fixture, Part, QKEY, REGION_BYTES, STRIDE, ioctl, legacy};
use crate::config::Config;
use crate::kernel::abi::{self, Command, DRIVER_NS};
use crate::{Fault, LinkLayer, Stats};

/// The fuzzer's bytes, followed by zeros.
struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn word(&mut self) -> u16 {
        u16::from_le_bytes([self.byte(), self.byte()])
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()].clone()
    }

    /// Overwrites a few of `bytes`, one time in `odds`.
    fn spoil(&mut self, bytes: &mut [u8], odds: u8) {
        if self.byte() % odds == odds - 1 {
            for _ in 0..=self.byte() % 4 {
                let (start, len, value) =
                    (usize::from(self.word()) % bytes.len(), self.pick(&[1, 1, 4, 8]), self.byte());
                bytes[start..].iter_mut().take(len).for_each(|byte| *byte = value);
            }
        }
    }

    fn config(&mut self) -> Config {
        let link_layer = self.pick(&[LinkLayer::InfiniBand, LinkLayer::Roce]);
        let rate = self.pick(&[0.0, 0.0, 0.0, 0.2]);
        let (scatter_to_cqe, memlock_limit) = self.pick(&[(true, None), (false, Some(1 << 18))]);
        Config {
            link_layer,
            loss: rate,
            reordering: rate,
            scatter_to_cqe,
            memlock_limit,
            ..Config::default()
        }
    }
}

/// Drives the uverbs command layer with valid and spoilt commands.
pub fn commands(data: &[u8]) {
    let mut input = Input(data);
    let mut fixture = Fixture::new(input.config());
    let mut templates = fixture.history.clone();
    templates.extend(more_commands(&fixture));
    while !input.0.is_empty() {
        let mut call = input.pick(&templates);
        input.spoil(&mut call, 2);
        let before = fixture.kernel.stats().objects;
        if fixture.call(&call).is_err() {
            assert_eq!(fixture.kernel.stats().objects, before, "a command failed half done");
        }
        fixture.kernel.nic.run_round();
        fixture.kernel.deliver_events();
    }
    fixture.finish();
}

/// Valid commands of the kinds that setting up does not use.
fn more_commands(fixture: &Fixture) -> Vec<Vec<u8>> {
    let Fixture { pd, cq, srq, qps, regions, .. } = fixture;
    let (pd_handle, (mr_handle, _, start)) = (*pd, regions[0]);
    let on = |command, handle, argument| {
        let resize = abi::Mlx5ResizeCq { buf_addr: start, cqe_size: 64, ..Default::default() };
        legacy(command, abi::Handle { response: 0, handle, argument }.as_bytes(), resize.as_bytes())
    };
    let rereg = abi::ReregMr {
        mr_handle,
        flags: 7,
        start,
        length: 64,
        hca_va: start,
        pd_handle,
        ..Default::default()
    };
    let ah = abi::CreateAh { pd_handle, is_global: 1, port_num: 1, ..Default::default() };
    let dmabuf = [0, pd_handle.into(), start, 64, start, 3, 1].map(Part::Value);
    let mut calls = vec![
        legacy(Command::ExQueryDevice, &[], &[]),
        legacy(Command::QueryPort, [0u64, 1].as_bytes(), &[]),
        legacy(Command::ReregMr, rereg.as_bytes(), &[]),
        legacy(Command::CreateAh, ah.as_bytes(), &[]),
        legacy(Command::ModifySrq, [srq.handle, 2, 0, 4].as_bytes(), &[]),
        legacy(Command::DeregMr, mr_handle.as_bytes(), &[]),
        legacy(Command::DeallocPd, pd_handle.as_bytes(), &[]),
        ioctl(7, 4, &(0..).zip(dmabuf).collect::<Vec<_>>()),
        ioctl(DRIVER_NS + 8, DRIVER_NS + 1, &[(DRIVER_NS, Part::Value(1))]),
        on(Command::ResizeCq, cq.handle, 7),
        on(Command::DestroyCq, cq.handle, 0),
        on(Command::QuerySrq, srq.handle, 0),
        on(Command::DestroySrq, srq.handle, 0),
    ];
    for (_, qp) in qps {
        let fail = abi::QpSettings { qp_state: 6, ..Default::default() };
        let fail = abi::ModifyQp {
            qp_handle: qp.handle,
            attr_mask: 1,
            settings: fail,
            ..Default::default()
        };
        calls.push(legacy(Command::ModifyQp, fail.as_bytes(), &[]));
        calls.extend(
            [Command::QueryQp, Command::DestroyQp].map(|command| on(command, qp.handle, 0)),
        );
    }
    calls
}

/// Drives the NIC with valid and spoilt WQEs, receives, doorbells and faults. It must stay within
/// the queues and regions that it was given.
pub fn wqes(data: &[u8]) {
    run_wqes(data);
}

fn run_wqes(data: &[u8]) -> Stats {
    let mut input = Input(data);
    let mut fixture = Fixture::new(input.config());
    fixture.kernel.host().allowed = Some(fixture.given.clone());
    let mut program = Program { fixture, input, sent: [0; 6], posted: [0; 6] };
    while !program.input.0.is_empty() {
        program.act();
        program.fixture.kernel.deliver_events();
    }
    let stats = program.fixture.kernel.stats();
    program.fixture.finish();
    stats
}

struct Program<'a> {
    fixture: Fixture,
    input: Input<'a>,
    /// The producer counts of each QP.
    sent: [u16; 6],
    posted: [u16; 6],
}

impl Program<'_> {
    fn act(&mut self) {
        let (action, which) = (self.input.byte() % 32, usize::from(self.input.byte() % 6));
        let (qpn, nic) = (self.fixture.qps[which].1.number, &mut self.fixture.kernel.nic);
        match action {
            0..10 => self.send(which),
            10..16 => self.receive(which),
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
                nic.qps[qpn].faults.plan(0, fault);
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
                self.fixture.kernel.host().memory.put(addr, &[self.input.byte()]);
            }
            _ => [which, which ^ 1].into_iter().for_each(|which| self.reconnect(which)),
        }
    }

    fn put(&mut self, addr: u64, bytes: &mut [u8]) {
        self.input.spoil(bytes, 64);
        self.fixture.kernel.host().memory.put(addr, bytes);
    }

    fn store(&mut self, offset: usize, bytes: &mut [u8]) {
        self.input.spoil(bytes, 64);
        let words = self.fixture.kernel.host().pages[0][offset / 8..].iter();
        for (word, bytes) in words.zip(bytes.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
    }

    fn reconnect(&mut self, which: usize) {
        let ((transport, qp), (_, peer)) = (self.fixture.qps[which], self.fixture.qps[which ^ 1]);
        self.fixture.connect(transport, qp.handle, peer.number);
        self.fixture.kernel.host().memory.put(qp.dbrec, &[0; 8]);
        self.sent[which] = 0;
        // The count of the SRQ runs on.
        self.posted[which] *= u16::from(which == 1);
    }

    /// A range that lies in a region, or now and then runs out of it.
    fn segment(&mut self, len: u32) -> DataSeg {
        let (_, key, start) = self.fixture.regions[usize::from(self.input.byte() > 240)];
        DataSeg::new(start + u64::from(self.input.word()) % (REGION_BYTES / 8) * 8, len, key)
    }

    fn any_segment(&mut self) -> [u8; DS_BYTES] {
        let len = self.input.pick(&[1, 8, 24, 40, 64, 300, 1500]);
        self.segment(len).to_bytes()
    }

    fn receive(&mut self, which: usize) {
        let (queue, link) =
            if which == 1 { (self.fixture.srq, 16) } else { (self.fixture.qps[which].1, 0) };
        let mut entry =
            [self.any_segment(), self.any_segment(), DataSeg::TERMINATOR.to_bytes()].concat();
        self.put(
            queue.ring + u64::from(u32::from(self.posted[which]) % DEPTH * STRIDE + link),
            &mut entry,
        );
        self.posted[which] = self.posted[which].wrapping_add(1);
        self.put(queue.dbrec, &mut u32::from(self.posted[which]).to_be_bytes());
    }

    /// The segments that follow the control segment.
    fn body(&mut self, which: usize, opcode: Opcode) -> Vec<u8> {
        let mut body = Vec::new();
        if self.fixture.qps[which].0 == Transport::Ud {
            let rgid = self.fixture.gid();
            let av = AddressVector {
                rlid: Be16::new(1),
                rgid,
                rmac: crate::nic::mac_of(rgid.into()),
                ..Default::default()
            };
            body.extend(av.with_destination(self.fixture.qps[which ^ 1].1.number, QKEY).to_bytes());
        }
        if opcode.has_raddr() {
            let target = self.segment(1);
            body.extend(RaddrSeg::new(target.addr.get(), target.lkey.get()).to_bytes());
        }
        if opcode.is_atomic() {
            body.extend([AtomicSeg::new(1, 0).to_bytes(), self.segment(8).to_bytes()].concat());
            return body;
        }
        if let inline @ 1..100 = self.input.byte() {
            body.extend(InlineSeg::new(inline.into()).to_bytes());
            body.resize((body.len() + usize::from(inline)).next_multiple_of(DS_BYTES), inline);
        }
        (0..self.input.byte() % 3).for_each(|_| body.extend(self.any_segment()));
        body
    }

    fn send(&mut self, which: usize) {
        let (transport, qp) = self.fixture.qps[which];
        let opcodes = (0..=Opcode::ATOMIC_FA.0).map(Opcode).filter(|opcode| transport.has(*opcode));
        let opcode = self.input.pick(&opcodes.collect::<Vec<_>>());
        let (body, flags) =
            (self.body(which, opcode), CtrlFlags::from_bits_retain(!self.input.byte()));
        let ctrl = CtrlSeg::new(
            opcode,
            self.sent[which],
            qp.number,
            (1 + body.len() / DS_BYTES) as u8,
            flags,
            7,
        );
        let mut wqe = [&ctrl.to_bytes()[..], &body].concat();
        self.input.spoil(&mut wqe, 8);
        for block in wqe.chunks(64) {
            self.fixture.kernel.host().memory.put(qp.send_block(self.sent[which]), block);
            self.sent[which] = self.sent[which].wrapping_add(1);
        }
        self.put(qp.dbrec + 4, &mut u32::from(self.sent[which]).to_be_bytes());
        let (half, len) =
            (usize::from(self.input.byte() % 4), self.input.pick(&[8, wqe.len().min(256)]));
        self.store(UAR_BLUEFLAME + 256 * half, &mut wqe[..len]);
    }
}

#[cfg(test)]
mod tests {
    fn inputs(count: u64) -> impl Iterator<Item = Vec<u8>> {
        (0..count).map(|seed| {
            let mut bytes = vec![0; 2048];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            bytes
        })
    }

    #[test]
    fn garbage_in_commands_gets_an_errno_and_changes_nothing() {
        inputs(2000).for_each(|input| super::commands(&input));
    }

    #[test]
    fn a_command_whose_reply_has_nowhere_to_go_is_refused() {
        use super::guest::{BASE, SIZE};
        use super::{Config, Fixture, Part, abi, ioctl};
        const ALLOC_PD: u64 = 3;
        let (mut fixture, end) = (Fixture::new(Config::default()), BASE + SIZE as u64);
        let mut alloc_pd = |reply| {
            let parts =
                [(abi::WRITE_CMD, Part::Value(ALLOC_PD)), (abi::CORE_OUT, Part::Output(reply, 4))];
            (fixture.call(&ioctl(0, 0, &parts)), fixture.kernel.stats().objects.pds)
        };
        for reply in [0, end - 3, u64::MAX] {
            assert_eq!(alloc_pd(reply), (Err(rustix::io::Errno::FAULT), 1));
        }
        assert_eq!(alloc_pd(end - 4), (Ok(()), 2));
    }

    #[test]
    fn garbage_in_rings_stays_within_queues_and_regions() {
        let totals = inputs(5000).map(|input| super::run_wqes(&input));
        let (cqes, errors) =
            totals.fold((0, 0), |sum, stats| (sum.0 + stats.cqes, sum.1 + stats.error_cqes));
        assert!(
            errors > 5000 && cqes - errors > 5000,
            "{cqes} CQEs with {errors} errors reach too little"
        );
    }
}
