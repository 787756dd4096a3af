//! Seeded set-up and teardown of every kind of queue on one CQ, while another thread polls it.
//!
//! QP numbers are reused at once. The model holds what was posted and what was sent, and at the end
//! it accounts for every completion. A queue is built with retries, since the entries of a dropped
//! one are free only once the poller has passed them.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use mlx5_direct::{
    Buffer, Completion, CqHandle, Dc, DcTarget, Ethernet, Flow, FlowRule, QueuePair, Rc,
    SharedReceiveQueue,
};
use mlx5_testkit::Rng;
use mlx5_testkit::driver::*;

cases!([direct, verbs]: set_up_and_teardown_race_a_polling_thread on reusing());

fn reusing() -> mlx5_emulator::Emulator {
    ethernet().reuse_qp_numbers(true)
}

fn set_up_and_teardown_race_a_polling_thread(rig: &Rig) {
    race(rig, 1, 150);
}

mod long {
    use super::*;

    #[test]
    #[ignore = "long: run by make test-full"]
    fn full_races() {
        Rig::run("direct", reusing(), |rig| (2..12).for_each(|seed| race(rig, seed, 1000)));
    }
}

/// The shortest frame. Each message has this length, and ends with its number.
const MESSAGE: usize = 60;
const DEPTH: usize = 8;

fn race(rig: &Rig, seed: u64, steps: usize) {
    println!("seed {seed}");
    let (mut cq, is_over, far) = (rig.cq(1024), AtomicBool::new(false), rig.second());
    let mut world = World {
        rig,
        rng: Rng::with_seed(seed),
        cq: cq.handle(),
        model: Model::default(),
        srq: None,
        pairs: Vec::new(),
        targets: Vec::new(),
        frames: None,
        initiator: (rig.variant == Variant::Direct).then(|| rig.end(|qp| qp.ack_timeout(8))),
        wire: far.end(|qp| qp.recv_depth(0)),
    };
    let (mut completions, model) = thread::scope(|scope| {
        let poller = scope.spawn(|| {
            let mut completions = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                if cq.poll_into(&mut completions, usize::MAX) == 0 {
                    thread::yield_now();
                }
            }
            completions
        });
        // The poller must end even if a step panics.
        let stepped = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
            (0..steps).for_each(|_| world.step());
            let World { model, .. } = { world };
            model
        }));
        is_over.store(true, Ordering::Relaxed);
        (poller.join().unwrap(), stepped.unwrap())
    });
    while cq.poll_into(&mut completions, usize::MAX) > 0 {}
    assert_eq!((cq.counters().strays, cq.available()), (0, cq.capacity()));
    model.check(&completions);
}

#[derive(Default)]
struct Model {
    /// For each request's id, the queue that it was posted to and the address of its buffer.
    posted: HashMap<u64, (u64, u64)>,
    /// For each message's number, the queue that must take it and the QP that must report it.
    sent: HashMap<u64, (u64, u32)>,
    acknowledged: Vec<u64>,
    serial: u64,
}

impl Model {
    fn next(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn request(&mut self, rig: &Rig, queue: u64) -> (u64, Buffer) {
        let (id, buffer) = (self.next(), rig.buffer(MESSAGE));
        self.posted.insert(id, (queue, buffer.sge().addr));
        (id, buffer)
    }

    /// Returns the message's number and its bytes.
    fn message(&mut self, queue: u64, qpn: u32) -> (u64, [u8; MESSAGE]) {
        let (number, mut bytes) = (self.next(), [2; MESSAGE]);
        self.sent.insert(number, (queue, qpn));
        *bytes.last_chunk_mut().unwrap() = number.to_ne_bytes();
        (number, bytes)
    }

    fn check(mut self, completions: &[Completion]) {
        let mut received = HashSet::new();
        for completion in completions {
            let posted = self.posted.remove(&completion.id());
            let (queue, address) = posted.unwrap_or_else(|| panic!("twice: {completion:?}"));
            assert_eq!(completion.buffer().unwrap().sge().addr, address, "{completion:?}");
            if completion.result().is_ok() && completion.operation().is_receive() {
                let number = u64::from_ne_bytes(*contents(completion).last_chunk().unwrap());
                assert_eq!(self.sent.remove(&number), Some((queue, completion.qpn())));
                received.insert(number);
            }
        }
        assert_eq!(self.posted, HashMap::new(), "these never completed");
        self.acknowledged.retain(|number| !received.contains(number));
        assert_eq!(self.acknowledged, [0u64; 0], "these were acknowledged, and not received");
        assert!(received.len() * 10 > completions.len(), "too few messages to show much");
    }
}

/// A QP on the polled CQ, and its peer.
struct Pair {
    qp: QueuePair<Rc>,
    /// The queue that takes the QP's messages, which may be an SRQ that is gone.
    queue: u64,
    peer: End<Rc>,
}

struct World<'a> {
    rig: &'a Rig<'a>,
    rng: Rng,
    cq: CqHandle,
    model: Model,
    srq: Option<(SharedReceiveQueue, u64)>,
    pairs: Vec<Pair>,
    targets: Vec<DcTarget>,
    frames: Option<(FlowRule, QueuePair<Ethernet>, u64)>,
    initiator: Option<End<Dc>>,
    wire: End<Ethernet>,
}

impl World<'_> {
    fn step(&mut self) {
        match self.rng.u8(..16) {
            0 => self.srq = None,
            1 => self.frames = None,
            2 => self.targets.clear(),
            3..=5 => self.send_frame(),
            6..=9 => self.restart_target(),
            _ => self.use_pair(),
        }
    }

    /// Returns the SRQ with a receive more.
    fn refilled_srq(&mut self) -> &(SharedReceiveQueue, u64) {
        let Self { rig, cq, model, srq, .. } = self;
        let build = || eventually(|| rig.pd.srq(&*cq).depth(DEPTH).build().ok());
        let entry = srq.get_or_insert_with(|| (build(), model.next()));
        if entry.0.free() > 0 {
            let (id, buffer) = model.request(rig, entry.1);
            entry.0.receive(id, buffer).unwrap();
        }
        entry
    }

    fn use_pair(&mut self) {
        if self.pairs.len() < 6 && self.rng.u8(..3) <= u8::from(self.pairs.is_empty()) * 2 {
            let builder = self.rig.pd.rc(&self.cq).send_depth(DEPTH).recv_depth(DEPTH);
            let (builder, queue) = match self.rng.bool() {
                true => (builder, self.model.next()),
                false => {
                    let (srq, queue) = self.refilled_srq();
                    (builder.srq(srq), *queue)
                }
            };
            let mut qp = eventually(|| builder.clone().build().ok());
            let mut peer = self.rig.end(|qp| qp.rnr_retries(0));
            connect(&mut qp, &mut peer);
            self.pairs.push(Pair { qp, queue, peer });
        }
        self.refilled_srq();
        let Self { rig, rng, model, pairs, .. } = self;
        let index = rng.usize(..pairs.len());
        let Pair { qp, queue, peer } = &mut pairs[index];
        for _ in 0..qp.recv_free().min(2) {
            let (id, buffer) = model.request(rig, *queue);
            qp.receive(id, buffer).unwrap();
        }
        if qp.send_free() > 0 {
            let (id, buffer) = model.request(rig, *queue);
            qp.write(mlx5_direct::RemoteRegion::new(0, 0, 0)).id(id).buffer(buffer).unwrap();
            qp.ring();
        }
        let (number, bytes) = model.message(*queue, qp.qpn());
        peer.send().inline(&bytes).unwrap();
        peer.ring();
        // Some QPs end with the message on its way.
        let is_acknowledged =
            rng.u8(..4) != 0 && peer.qp.drain(&mut peer.cq, PATIENCE, drop).is_ok();
        model.acknowledged.extend(is_acknowledged.then_some(number));
        match rng.u8(..if is_acknowledged { 6 } else { 2 }) {
            0 => drop(pairs.swap_remove(index)),
            1 => {
                qp.reset().and(peer.reset()).unwrap();
                connect(qp, peer);
            }
            _ => {}
        }
    }

    /// The initiator retries while the target is made again, with the same number and key.
    fn restart_target(&mut self) {
        let Some(mut initiator) = self.initiator.take() else { return };
        let pd = &self.rig.pd;
        let (srq, queue) = self.refilled_srq();
        let (builder, queue) = (pd.dc_target(srq).key(*queue), *queue);
        let address = builder.clone().build().unwrap().address();
        let (to, (number, bytes)) =
            (initiator.destination(&address).unwrap(), self.model.message(queue, address.qpn()));
        initiator.to(&to).send().inline(&bytes).unwrap();
        initiator.ring();
        self.targets.push(builder.build().unwrap());
        match initiator.qp.drain(&mut initiator.cq, PATIENCE, drop) {
            Ok(()) => self.model.acknowledged.push(number),
            Err(_) => initiator.reset().unwrap(),
        }
        self.initiator = Some(initiator);
    }

    fn send_frame(&mut self) {
        let Self { rig, cq, model, frames, wire, .. } = self;
        let (_, qp, queue) = frames.get_or_insert_with(|| {
            let builder = rig.pd.ethernet(&*cq).send_depth(1).recv_depth(DEPTH);
            let qp = eventually(|| builder.clone().build().ok());
            (qp.steer(Flow::matching().destination_mac([2; 6])).unwrap(), qp, model.next())
        });
        // One receive stays posted, for a CQE of another queue to take by mistake.
        for _ in 0..qp.recv_free().min(2) {
            let (id, buffer) = model.request(rig, *queue);
            qp.receive(id, buffer).unwrap();
        }
        wire.send_frame().inline(&model.message(*queue, qp.qpn()).1).unwrap();
        wire.finish();
    }
}
