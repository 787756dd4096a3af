//! Seeded random traffic over 64 QPs, with faults and teardown under load.
//!
//! A model of each direction of each connection says what every completion must be. At the end
//! every request and receive is accounted for, and all buffers and heap memory are back.

mod flow;
mod link;

use mlx5_direct::{Completion, CompletionQueue, Frozen, Pool, Region, SharedReceiveQueue};
use mlx5_emulator::Emulator;
use mlx5_testkit::Rng;
use mlx5_testkit::driver::*;

use flow::{Model, SOURCE_BYTES};
use link::Link;

#[global_allocator]
static ALLOCATOR: mlx5_testkit::heap::Counting = mlx5_testkit::heap::Counting;

const LINKS: usize = 32;
/// The longest message.
const MAX_LEN: usize = 600;

fn lossy() -> Emulator {
    let emulator = Emulator::new().pedantic(true).seed(seed()).reuse_qp_numbers(true);
    emulator.loss(0.001).duplication(0.001).timeout(std::time::Duration::from_secs(900))
}

/// `SOAK_SEED` chooses another seed. The device runs by itself, so no two runs interleave alike.
fn seed() -> u64 {
    std::env::var("SOAK_SEED").map_or(1, |seed| seed.parse().expect("SOAK_SEED is a number"))
}

cases!([direct, verbs, softroce]: a_short_soak_loses_repeats_and_corrupts_nothing on lossy());

fn a_short_soak_loses_repeats_and_corrupts_nothing(rig: &Rig) {
    soak(rig, if rig.variant == Variant::SoftRoce { 4000 } else { 40_000 });
}

mod long {
    use super::*;

    #[test]
    #[ignore = "long: run by make test-full"]
    fn full_soak_direct() {
        Rig::run("direct", lossy(), |rig| soak(rig, 1_000_000));
    }

    #[test]
    #[ignore = "long: run by make test-full"]
    fn full_soak_verbs() {
        Rig::run("verbs", lossy(), |rig| soak(rig, 1_000_000));
    }
}

fn soak(rig: &Rig, requests: u64) {
    // The first print allocates for good.
    println!("seed {}", seed());
    let before = heap::bytes();
    let tally = {
        // A domain keeps a few bytes for each QP until it is dropped.
        let rig = rig.again();
        let tally = World::new(&rig).run(requests);
        rig.assert_nothing_is_left(2);
        tally
    };
    assert_eq!(heap::bytes(), before, "heap memory leaked");
    println!("{tally:?}");
    assert!(tally.failed > 0 && tally.resets > 0 && tally.rebuilds > 0, "too gentle");
    assert!(tally.succeeded > requests / 2 && tally.received > requests / 8, "too harsh");
}

/// What a soak did.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    posted: u64,
    succeeded: u64,
    failed: u64,
    received: u64,
    faults: u64,
    resets: u64,
    rebuilds: u64,
}

fn one_in(rng: &mut Rng, chances: usize) -> bool {
    rng.usize(..chances) == 0
}

/// What all links use.
struct Common<'a> {
    rig: &'a Rig<'a>,
    rng: Rng,
    model: Model,
    pool: Pool,
    source: Region<Frozen>,
    /// One of 64-byte entries, one of 128-byte entries, and one with credits.
    cqs: [CompletionQueue; 3],
    srq: Option<SharedReceiveQueue>,
}

impl Common<'_> {
    fn poll(&mut self) -> usize {
        let Self { cqs, model, pool, .. } = self;
        let mut handle = |completion: Completion| {
            model.complete(&completion);
            completion.into_buffer().into_iter().for_each(|buffer| pool.put(buffer));
        };
        cqs.iter_mut().map(|cq| cq.poll(&mut handle)).sum()
    }
}

struct World<'a> {
    links: Vec<Link>,
    common: Common<'a>,
}

impl<'a> World<'a> {
    fn new(rig: &'a Rig<'a>) -> Self {
        let builder = || rig.device.cq_builder();
        let cqs = [
            builder().build(4096),
            builder().cqe_size(128).build(4096),
            builder().credits().build(400),
        ];
        let (cqs, bytes) = (cqs.map(Result::unwrap), pattern(seed(), SOURCE_BYTES));
        let mut common = Common {
            rig,
            rng: Rng::with_seed(seed()),
            pool: rig.pd.pool(MAX_LEN / 2).build().unwrap(),
            source: rig.frozen(&bytes),
            model: Model::new(bytes),
            srq: Some(rig.pd.srq(&cqs[0]).depth(100).sges(2).build().unwrap()),
            cqs,
        };
        Self { links: (0..LINKS).map(|_| Link::new(&mut common)).collect(), common }
    }

    fn run(mut self, requests: u64) -> Tally {
        // The bursts between faults: a short run needs them closer together.
        let calm = (requests as usize / 600).clamp(20, 250);
        while self.common.model.tally.posted < requests {
            let before = self.common.model.tally.posted;
            eventually(|| {
                (0..LINKS).for_each(|_| self.step(calm));
                (self.common.model.tally.posted > before).then_some(())
            });
        }
        self.finish()
    }

    fn step(&mut self, calm: usize) {
        let common = &mut self.common;
        let link = &mut self.links[common.rng.usize(..LINKS)];
        let before = common.model.tally.posted;
        link.refill(common);
        link.post(common);
        if link.is_doomed() {
            if one_in(&mut common.rng, 3) {
                link.renew(common);
            }
        } else if common.model.tally.posted > before && one_in(&mut common.rng, calm) {
            link.strike(common);
        }
        if one_in(&mut common.rng, 2000) {
            // Requests in flight still borrow the old one.
            common.source = common.rig.frozen(&common.source);
        }
        if common.rng.bool() {
            common.poll();
        }
    }

    /// Lets all that is healthy complete, then drops everything and checks the books.
    fn finish(self) -> Tally {
        let Self { mut links, mut common } = self;
        links.iter_mut().filter(|link| link.is_doomed()).for_each(|link| link.renew(&mut common));
        eventually(|| {
            while common.poll() > 0 {}
            let idle = links.iter_mut().map(|link| link.wind_down(&mut common));
            (idle.filter(|&idle| idle).count() == LINKS).then_some(())
        });
        drop((links, common.srq.take()));
        while common.poll() > 0 {}

        common.model.assert_settled();
        assert_eq!(common.pool.stats().free, common.pool.stats().buffers, "buffers are missing");
        for cq in &mut common.cqs {
            common.rig.assert_idle(cq);
            assert_eq!(cq.available(), cq.capacity());
        }
        common.model.tally
    }
}
