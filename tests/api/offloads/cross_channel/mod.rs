//! Cross-channel chains. Each case runs on the host engine in all three variants, and on the NIC's.

/// Makes the tests `host::CASE::VARIANT` and `nic::CASE::direct`.
macro_rules! on_both_engines {
    ($($case:ident),+ $(,)?) => {
        mod host {
            use super::*;
            mlx5_testkit::cases!([direct, verbs, softroce]: $($case),+);
        }
        mod nic {
            use super::*;
            mlx5_testkit::cases!([direct]: $($case on crate::offloads::cross_channel::granting()),+);
        }
    };
}

mod calc;
mod chains;
mod engines;
mod failures;
mod refusals;
mod volume;

use mlx5_direct::cross_channel::{Engine, Managed, Manager, Operand};
use mlx5_direct::{Completion, CompletionQueue, Feature, QpBuilder, QueuePair, Rc, Region, Shared};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::application::BareQp;
use mlx5_testkit::driver::{End, PATIENCE, Rig, bytes_at};

const DEPTH: usize = 16;
const SGES: usize = 4;

/// A NIC whose QPs have the rights, and a libmlx5 that makes them without scatter-to-CQE.
fn granting() -> Emulator {
    Emulator::new().cross_channel(true).env("MLX5_SCATTER_TO_CQE", "0")
}

/// Makes QPs for the NIC's engine if the device allows, and keeps what C made for that.
struct Maker<'r> {
    rig: &'r Rig<'r>,
    engine: Engine,
    depth: usize,
    made: Vec<BareQp>,
}

impl<'r> Maker<'r> {
    fn new(rig: &'r Rig<'r>) -> Self {
        let granted = rig.device.has(Feature::CrossChannel);
        let engine = if granted { Engine::Nic } else { Engine::Host };
        Self { rig, engine, depth: DEPTH, made: Vec::new() }
    }

    fn qp(&mut self, sends: &CompletionQueue, receives: &CompletionQueue) -> QueuePair<Rc> {
        match self.engine {
            Engine::Nic => self.adopted(sends, receives, |qp| qp.cross_channel_rights(true)),
            _ => self.builder(sends, receives).build().unwrap(),
        }
    }

    fn builder(&self, sends: &CompletionQueue, receives: &CompletionQueue) -> QpBuilder<Rc> {
        let builder = self.rig.pd.rc(sends).recv_cq(receives).scatter_to_cqe(false);
        builder.send_depth(self.depth).recv_depth(self.depth).send_sges(SGES)
    }

    /// It must be dropped before the maker.
    #[allow(unsafe_code)]
    fn adopted(
        &mut self,
        sends: &CompletionQueue,
        receives: &CompletionQueue,
        tune: impl Fn(QpBuilder<Rc>) -> QpBuilder<Rc>,
    ) -> QueuePair<Rc> {
        let bare = BareQp::new(self.rig, sends, receives, [self.depth as u32; 2], SGES as u32);
        // SAFETY: the QP is fresh, and is kept in `made`.
        let qp = unsafe { tune(self.builder(sends, receives)).adopt(bare.qp) }.unwrap();
        self.made.push(bare);
        qp
    }
}

/// A manager with one managed QP, whose peer is an ordinary one.
struct Bench<'r> {
    manager: Manager,
    qpn: u32,
    steps: CompletionQueue,
    sends: CompletionQueue,
    receives: CompletionQueue,
    peer: End<Rc>,
    maker: Maker<'r>,
}

impl<'r> Bench<'r> {
    fn new(rig: &'r Rig<'r>) -> Self {
        Self::with_depth(rig, DEPTH)
    }

    fn with_depth(rig: &'r Rig<'r>, depth: usize) -> Self {
        let mut maker = Maker { depth, ..Maker::new(rig) };
        let [steps, sends, receives] = [4 * depth; 3].map(|entries| rig.cq(entries));
        let mut manager = Manager::new(maker.qp(&steps, &steps)).unwrap();
        assert_eq!(manager.engine(), maker.engine);
        let qpn = manager.manage(maker.qp(&sends, &receives)).unwrap();
        let peer = rig.end_on(rig.cq(2 * depth), |qp| qp.send_depth(depth).recv_depth(depth));
        let mut bench = Self { manager, qpn, steps, sends, receives, peer, maker };
        bench.connect();
        bench
    }

    fn connect(&mut self) {
        let (ours, theirs) = (self.qp().address(), self.peer.address());
        self.qp().connect(&theirs).unwrap();
        self.peer.connect(&ours).unwrap();
    }

    /// Adds a managed QP on the same CQs, and returns its number and its peer.
    fn another(&mut self) -> (u32, End<Rc>) {
        let qpn = self.manager.manage(self.maker.qp(&self.sends, &self.receives)).unwrap();
        let (mut qp, mut peer) = (self.manager.qp(qpn).unwrap(), self.maker.rig.end(|qp| qp));
        qp.connect(&peer.address()).unwrap();
        peer.connect(&qp.address()).unwrap();
        (qpn, peer)
    }

    fn qp(&mut self) -> Managed<'_> {
        self.manager.qp(self.qpn).unwrap()
    }

    /// Returns the steps' completions until all have ended well.
    #[track_caller]
    fn finish(&mut self) -> Vec<Completion> {
        let mut all = Vec::new();
        self.manager.drain(&mut self.steps, PATIENCE, |step| all.push(step)).unwrap();
        all
    }

    /// Lets either engine do all that it can.
    fn settle(&mut self) {
        for _ in 0..2 {
            self.maker.rig.settle();
            self.manager.progress();
        }
        self.maker.rig.settle();
    }

    fn peer_sends(&mut self, bytes: &[u8]) {
        self.peer.send().inline(bytes).unwrap();
        self.peer.ring();
    }
}

fn numbers(rig: &Rig, operands: &[Operand]) -> Region<Shared> {
    let mut region = rig.target(operands.len() * Operand::BYTES);
    let bytes: Vec<u8> = operands.iter().flat_map(|operand| operand.to_bytes()).collect();
    region.write(0, &bytes).unwrap();
    region
}

fn operand(bytes: &[u8]) -> Operand {
    Operand::from_bytes(bytes.try_into().unwrap())
}

fn operand_at(region: &Region<Shared>, offset: usize) -> Operand {
    operand(&bytes_at(region, offset, Operand::BYTES))
}
