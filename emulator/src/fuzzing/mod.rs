//! Entry points for fuzzers. Each panics only if the emulator is at fault.
//!
//! Random bytes would seldom pass the first check, so the input is read as a list of actions on a
//! working fabric, and of ways to corrupt them.

mod call;
mod fixture;
mod guest;
mod offloads;
mod program;
#[cfg(test)]
mod races;

use zerocopy::IntoBytes;

use self::call::{Part, ioctl, legacy};
use self::fixture::Fixture;
use self::program::Program;
use crate::config::{Config, Feature, Gid, LinkLayer};
use crate::kernel::abi::{self, Command, DRIVER_NS};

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
    fn corrupt(&mut self, bytes: &mut [u8], odds: u8) {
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
        // Each unusual set-up is one bit, so that they combine.
        let (bits, ethernet) = (self.word() & self.word(), link_layer == LinkLayer::Roce);
        let has = |bit: u16| bits & 1 << bit != 0;
        let sparse = vec![(0, Gid::Ipv6V2), (5, Gid::LinkLocalV1), (9, Gid::Ipv4V2)];
        Config {
            ports: 1 + u8::from(has(0)),
            down_ports: Vec::from_iter((has(0) && has(1)).then_some(2)),
            grh_required: has(2),
            bond: has(3),
            without_roce: Vec::from_iter((ethernet && has(4)).then_some(0)),
            gids: (ethernet && has(5)).then_some(sparse),
            uar_pages: has(6).then_some(2),
            destroy_after_unplug: has(7),
            compress_sends: has(8),
            dc_read_depth: if has(9) { 1 } else { 16 },
            cautious: has(10),
            link_layer,
            loss: rate,
            reordering: rate,
            scatter_to_cqe,
            memlock_limit,
            cross_channel: self.byte() % 2 == 1,
            inline_headers: self.byte() % 8 == 7,
            lacking: self.pick(&[Vec::new(), vec![Feature::CqeCompression]]),
            ..Config::default()
        }
    }
}

/// Drives the uverbs command layer with valid and corrupted commands.
pub fn commands(data: &[u8]) {
    let mut input = Input(data);
    let mut fixture = Fixture::new(input.config());
    let mut templates = fixture.history.clone();
    templates.extend(more_commands(&fixture));
    while !input.0.is_empty() {
        if input.byte() < 4 {
            fixture.disturb(&mut input);
        }
        let mut call = input.pick(&templates);
        input.corrupt(&mut call, 2);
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
    let Fixture { pd, cq, srq, qps, regions, indirect, .. } = fixture;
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
    let (value, output) = (Part::Value, |len| Part::Output(start, len));
    let mut calls = vec![
        ioctl(0, 5, &[(0, value(32)), (1, value(0)), (2, output(512)), (3, output(8))]),
        ioctl(0, 6, &[(0, value(1)), (1, value(0)), (2, value(0)), (3, output(32))]),
        legacy(Command::ExQueryDevice, &[], &[]),
        legacy(Command::QueryPort, [0u64, 1].as_bytes(), &[]),
        legacy(Command::ReregMr, rereg.as_bytes(), &[]),
        legacy(Command::CreateAh, ah.as_bytes(), &[]),
        legacy(Command::ModifySrq, [srq.handle, 2, 0, 4].as_bytes(), &[]),
        legacy(Command::DeregMr, mr_handle.as_bytes(), &[]),
        legacy(Command::DeallocPd, pd_handle.as_bytes(), &[]),
        ioctl(7, 4, &(0..).zip(dmabuf).collect::<Vec<_>>()),
        ioctl(DRIVER_NS + 8, DRIVER_NS + 1, &[(DRIVER_NS, Part::Value(1))]),
        legacy(Command::DeallocMw, indirect[0].0.as_bytes(), &[]),
        ioctl(DRIVER_NS + 1, DRIVER_NS + 1, &[(DRIVER_NS, Part::Value(indirect[1].0.into()))]),
        // On Ethernet, the rules follow the last QP.
        legacy(Command::DestroyFlow, [0, qps[qps.len() - 1].queue.handle + 1].as_bytes(), &[]),
        on(Command::ResizeCq, cq.handle, 7),
        on(Command::DestroyCq, cq.handle, 0),
        on(Command::QuerySrq, srq.handle, 0),
        on(Command::DestroySrq, srq.handle, 0),
    ];
    for group in [0, 3] {
        let query = [1, 0, 0, 0, 0, 0, 0, group << 1, 0, 0, 0, 0, 0, 0, 0, 0];
        let parts = [(DRIVER_NS, Part::Input(&query)), (DRIVER_NS + 1, Part::Output(start, 512))];
        calls.push(ioctl(DRIVER_NS, DRIVER_NS, &parts));
    }
    for qp in qps.iter().map(|qp| qp.queue) {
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

/// Drives the NIC with valid and corrupted WQEs, receives, doorbells and faults. It must stay
/// within the queues and regions that it was given.
pub fn wqes(data: &[u8]) {
    run_wqes(data).finish();
}

fn run_wqes(data: &[u8]) -> Fixture {
    let mut input = Input(data);
    let fixture = Fixture::new(input.config());
    fixture.ram().allowed = Some(fixture.given.clone());
    let mut program = Program::new(fixture, input);
    while !program.input.0.is_empty() {
        program.act();
        program.fixture.kernel.deliver_events();
    }
    program.fixture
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
    fn the_inputs_reach_every_way_for_a_device_to_end() {
        use crate::nic::device::Health;
        let health = |input: Vec<u8>| super::run_wqes(&input).kernel.nic.devices[0].health;
        let mut missing = vec![Health::Failed, Health::Dead, Health::Unplugged];
        let reached = inputs(3000).map(health).any(|health| {
            missing.retain(|other| *other != health);
            missing.is_empty()
        });
        assert!(reached, "{missing:?}");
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
        use mlx5_hwdefs::{Cqe, CqeOpcode, Opcode, Transport};
        let (mut totals, mut succeeded) = ([0; 4], std::collections::HashSet::new());
        for input in inputs(3000) {
            let fixture = super::run_wqes(&input);
            let crate::Stats { cqes, error_cqes, compressed_cqes, frames, .. } =
                fixture.kernel.stats();
            let counts = [cqes - error_cqes, error_cqes, compressed_cqes, frames];
            totals = std::array::from_fn(|kind| totals[kind] + counts[kind]);
            let ring_bytes = 128 * super::fixture::CQ_DEPTH as usize;
            let ring = fixture.ram().memory.get(fixture.cq.ring, ring_bytes).unwrap().to_vec();
            for entry in ring.as_chunks::<128>().0 {
                let cqe = Cqe::from_bytes(*entry.last_chunk().unwrap());
                let qp = fixture.qps.iter().find(|qp| qp.queue.number == cqe.qpn());
                succeeded.extend(qp.and_then(|qp| match cqe.op_own.opcode() {
                    CqeOpcode::REQ => Some((qp.transport, cqe.wqe_opcode())),
                    CqeOpcode::NO_PACKET => Some((qp.transport, Opcode::TAG_MATCHING)),
                    _ => None,
                }));
            }
            fixture.finish();
        }
        assert!(totals.iter().all(|total| *total > 1000), "{totals:?} reach too little");
        for transport in
            [Transport::Rc, Transport::Uc, Transport::Ud, Transport::Dc, Transport::Ethernet]
        {
            for opcode in (0..=u8::MAX).map(Opcode).filter(|opcode| transport.has(*opcode)) {
                let reached = succeeded.contains(&(transport, opcode));
                assert!(reached, "no {opcode} succeeded on {transport}");
            }
        }
    }
}
