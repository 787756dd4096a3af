//! Completion timestamps, against a device whose clock moves only when it is told to.

use std::time::{Duration, SystemTime};

use mlx5_direct::{Completion, CqBuilder, Rc};
use mlx5_testkit::driver::*;

cases!([direct, verbs]:
    stamps_are_as_far_apart_as_their_completions,
    a_stamp_is_the_time_of_the_completion_and_not_of_the_poll,
    only_a_success_with_a_cqe_of_its_own_has_one,
);

/// The emulator's clock has a period of 6.4 ns, and its rate is kept to about 1 in 10^8.
#[track_caller]
fn assert_apart(earlier: &Completion, later: &Completion, expected: Duration) {
    let (apart, expected) =
        (later.timestamp().unwrap() - earlier.timestamp().unwrap(), expected.as_nanos() as u64);
    assert!(apart.abs_diff(expected) <= 8 + expected / 10_000_000, "{apart} ns, not {expected}");
}

fn pair(rig: &Rig, tune: impl Fn(CqBuilder) -> CqBuilder) -> (End<Rc>, End<Rc>) {
    let cq = || tune(rig.device.cq_builder().timestamps()).build(256).unwrap();
    let [mut a, mut b] = [(); 2].map(|()| rig.end_on(cq(), |qp| qp.scatter_to_cqe(true)));
    connect(&mut a, &mut b);
    (a, b)
}

fn exchange(rig: &Rig, a: &mut End<Rc>, b: &mut End<Rc>) {
    b.receive(0, rig.buffer(8)).unwrap();
    a.send().signaled(0).inline(b"tick").unwrap();
    a.ring();
    rig.nic().run_until_idle();
}

fn stamps_are_as_far_apart_as_their_completions(rig: &Rig) {
    rig.nic().pause();
    for tune in [|cq| cq, |cq: CqBuilder| cq.credits().cqe_size(128)] {
        let (mut a, mut b) = pair(rig, tune);
        exchange(rig, &mut a, &mut b);
        let mut last = [a.one(), b.one()];
        // Together they pass the 41-bit wrap of the device's counter, which takes about 4 hours.
        for nanoseconds in
            [0, 1000, 1_000_000, 1_000_000_000].into_iter().chain([600_000_000_000; 25])
        {
            let step = Duration::from_nanos(nanoseconds);
            rig.nic().advance(step);
            exchange(rig, &mut a, &mut b);
            let next = [a.one(), b.one()];
            assert_eq!(contents(&next[1]), b"tick");
            last.iter().zip(&next).for_each(|(last, next)| assert_apart(last, next, step));
            last = next;
        }
    }
    rig.nic().resume();
}

fn a_stamp_is_the_time_of_the_completion_and_not_of_the_poll(rig: &Rig) {
    let ((mut a, mut b), step) = (pair(rig, |cq| cq), Duration::from_secs(60));
    rig.nic().pause();
    for _ in 0..2 {
        exchange(rig, &mut a, &mut b);
        rig.nic().advance(step);
    }
    let got = b.take(2);
    assert_apart(&got[0], &got[1], step);
    // The emulator's clock starts as the wall clock.
    let stamp = SystemTime::UNIX_EPOCH + Duration::from_nanos(got[0].timestamp().unwrap());
    let age = stamp.elapsed().unwrap_or_else(|early| early.duration());
    assert!(age < Duration::from_secs(3600), "{age:?}");
    rig.nic().resume();
}

fn only_a_success_with_a_cqe_of_its_own_has_one(rig: &Rig) {
    let ((mut a, _b), target) = (pair(rig, |cq| cq), rig.target(8));
    a.write(target.remote()).buffer(rig.filled(b"x")).unwrap();
    a.read(target.remote()).signaled(1).into_buffer(rig.buffer(8), 8).unwrap();
    a.write(rig.deregistered()).signaled(2).inline(b"x").unwrap();
    a.nop().signaled(3).post().unwrap();
    a.ring();
    assert!(
        a.take(4).iter().map(|done| done.timestamp().is_some()).eq([false, true, false, false])
    );

    let (mut plain, _peer) = rig.rc(|qp| qp);
    plain.nop().signaled(0).post().unwrap();
    assert_eq!(plain.finish()[0].timestamp(), None);
}
