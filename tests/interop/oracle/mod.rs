//! The byte oracle: upstream libmlx5 and our driver take turns on the very same queues.
//!
//! The emulator is paused, so it never looks at them, and each driver keeps its own counters.
//! libmlx5 posts, what it wrote is noted and undone, and then we post: the whole ring, the doorbell
//! record and the whole register must be the same. The test writes each CQE, and both poll it.
//! `docs/internals/testing.md` lists the bytes that may differ, which are marked "Difference" here.

#![allow(unsafe_code)]

mod completions;
mod libmlx5;
mod mirror;
mod offloads;
mod ours;
mod receives;
mod rig;
mod script;
mod sends;

use mlx5_direct::{Rc, Uc, Ud};
use mlx5_emulator::{Emulator, LinkLayer};
use ours::Subject;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rig::Rig;
use script::{Report, Shape, Step, shape, steps};

const CASES: u32 = 40;
const FULL_CASES: u32 = 400;

fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(0x6d6c_7835);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

fn sample<S: Strategy>(runner: &mut TestRunner, strategy: S) -> S::Value {
    strategy.new_tree(runner).unwrap().current()
}

fn paused() -> Emulator {
    Emulator::new().pedantic(true).paused(true).timeout(std::time::Duration::from_secs(900))
}

fn scripts<T: Subject>(emulator: Emulator, cases: u32) {
    emulator.test(|_| {
        let outcome = runner(cases).run(&(shape(), steps(T::OPERATIONS)), |(shape, steps)| {
            let mut rig = Rig::<T>::new(shape);
            steps.iter().for_each(|step| rig.step(step));
            Ok(())
        });
        outcome.unwrap_or_else(|error| panic!("{error}"));
    });
}

/// Repeats a script's sends, or else its receives, until their 16-bit counter has wrapped.
fn wrap<T: Subject>(sends: bool, adjust: impl Fn(Shape) -> Shape) {
    paused().test(|_| {
        let mut runner = runner(1);
        let shape = Shape { depth: 8, sges: 3, inline: 240, ..sample(&mut runner, shape()) };
        let mut script =
            sample(&mut runner, proptest::collection::vec(steps(T::OPERATIONS), 8)).concat();
        script.retain(|step| matches!(step, Step::Send { .. } | Step::Complete(_)) == sends);
        let mut rig = Rig::<T>::new(adjust(shape));
        for step in script.iter().cycle() {
            rig.step(step);
            if rig.blocks.max(rig.receives.posted) > (1 << 16) + 500 {
                break;
            }
        }
    });
}

#[test]
fn rc_scripts_leave_the_same_bytes_and_completions() {
    scripts::<Rc>(paused(), 2 * CASES);
}

#[test]
fn uc_scripts_leave_the_same_bytes_and_completions() {
    scripts::<Uc>(paused(), CASES);
}

#[test]
fn ud_scripts_leave_the_same_bytes_and_completions() {
    scripts::<Ud>(paused(), CASES);
    scripts::<Ud>(paused().link_layer(LinkLayer::Roce), CASES);
}

#[test]
fn doorbells_are_the_same_without_blueflame() {
    scripts::<Rc>(paused().write_combining(false), CASES / 2);
}

#[test]
fn sends_are_the_same_across_the_16_bit_wrap() {
    wrap::<Rc>(true, |shape| Shape { adopted: true, ..shape });
    wrap::<Ud>(true, |shape| Shape { adopted: false, ..shape });
}

#[test]
fn receives_are_the_same_across_the_16_bit_wrap() {
    wrap::<Rc>(false, |shape| Shape { has_srq: false, ..shape });
    wrap::<Rc>(false, |shape| Shape { has_srq: true, ..shape });
}

#[test]
fn every_syndrome_gives_the_same_status() {
    paused().test(|_| {
        let mut runner = runner(1);
        for (cqe_size, has_srq) in [(64, false), (128, true)] {
            let shape = Shape { depth: 256, cqe_size, has_srq, ..sample(&mut runner, shape()) };
            let mut rig = Rig::<Rc>::new(shape);
            for _ in 0..256 {
                rig.send(&[sample(&mut runner, script::send(Rc::OPERATIONS))], false, true);
                rig.receive(&[8], false);
            }
            for syndrome in 0..=255 {
                let (noise, error) = (u64::from(syndrome) << 32, Some((syndrome, !syndrome)));
                let report = Report { noise, error, entry: 77, ..Report::default() };
                rig.complete(report);
                rig.arrive(report);
            }
            assert_eq!(rig.cqes, 512);
        }
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_scripts_leave_the_same_bytes_and_completions() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Roce] {
        scripts::<Rc>(paused().link_layer(link_layer), FULL_CASES);
        scripts::<Uc>(paused().link_layer(link_layer), FULL_CASES / 2);
        scripts::<Ud>(paused().link_layer(link_layer), FULL_CASES / 2);
    }
    wrap::<Uc>(true, |shape| Shape { adopted: true, ..shape });
    wrap::<Ud>(true, |shape| Shape { adopted: true, ..shape });
    wrap::<Rc>(true, |shape| Shape { adopted: false, ..shape });
}
