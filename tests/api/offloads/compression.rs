//! Compressed CQEs: polling returns what it would without them.

use std::os::fd::AsFd;

use mlx5_direct::{
    CompletionQueue, CqBuilder, Dc, ErrorKind, Ethernet, Flow, QueuePair, Rc, Status, Wait, WakeOn,
};
use mlx5_testkit::driver::*;
use mlx5_testkit::frames::Frame;

cases!([direct]:
    runs_of_every_length_start_at_every_slot,
    a_run_can_be_polled_in_parts_and_refilled_meanwhile on long_runs(),
    runs_lie_between_sends_and_unlike_receives,
    a_stopped_qp_gives_its_runs_and_then_its_flushes,
    a_dropped_qps_runs_never_reach_its_successor on mlx5_emulator::Emulator::new().reuse_qp_numbers(true),
    a_half_polled_run_ends_before_the_receives_that_follow_a_reset,
    sends_have_counters_of_their_own on long_runs().compress_sends(true),
    receives_from_an_srq_come_right,
    qps_that_share_an_srq_get_the_buffers_that_were_filled on long_runs(),
    frames_keep_their_checksum_verdicts on ethernet(),
    a_run_wakes_a_sleeper,
    it_rules_out_timestamps_and_long_entries,
);

/// For a case that counts compressed CQEs. In harsh mode few are written together.
fn long_runs() -> mlx5_emulator::Emulator {
    mlx5_emulator::Emulator::new().harsh(false)
}

/// A sender, and a receiver whose CQ is compressed and no larger than it needs.
fn pair(rig: &Rig, depth: usize, tune: impl Fn(CqBuilder) -> CqBuilder) -> (End<Rc>, End<Rc>) {
    let cq = tune(rig.device.cq_builder().compressed()).build(depth + 2).unwrap();
    let (mut a, mut b) =
        (rig.end(|qp| qp.max_inline(256)), rig.end_on(cq, |qp| qp.send_depth(2).recv_depth(depth)));
    connect(&mut a, &mut b);
    (a, b)
}

/// The last byte of a mini CQE array is the low byte of a length, and lies where `op_own` does.
fn message(id: u64) -> Vec<u8> {
    pattern(id, (id * 37 % 256) as usize)
}

/// Has the device write the receive completions of these messages in one go.
fn burst(rig: &Rig, a: &mut End<Rc>, ids: std::ops::Range<u64>) {
    rig.nic().pause();
    ids.for_each(|id| a.send().inline(&message(id)).unwrap());
    a.ring();
    rig.nic().run_until_idle();
    rig.nic().resume();
    a.finish();
}

fn offer(rig: &Rig, b: &mut QueuePair<Rc>, ids: std::ops::Range<u64>) {
    b.refill(ids.clone().zip(rig.pd.buffers(ids.count(), 256).unwrap())).unwrap();
}

#[track_caller]
fn assert_receives(cq: &mut CompletionQueue, ids: std::ops::Range<u64>) {
    for (got, id) in take(cq, ids.clone().count()).iter().zip(ids) {
        assert_eq!(
            (got.id(), got.result(), contents(got)),
            (id, Ok(message(id).len()), message(id))
        );
    }
}

fn runs_of_every_length_start_at_every_slot(rig: &Rig) {
    for tune in [|cq| cq, CqBuilder::credits] {
        let ((mut a, mut b), mut next) = (pair(rig, 29, tune), 0);
        let before = rig.nic().stats().compressed_cqes;
        // The ring has 32 slots, and each round an odd number of completions.
        for len in [29, 2, 8, 9, 17, 1, 16, 25].into_iter().cycle().take(8 * 32) {
            let ids = next..next + len;
            offer(rig, &mut b, ids.clone());
            burst(rig, &mut a, ids.clone());
            assert_receives(&mut b.cq, ids);
            assert_eq!(b.cq.poll(|stale| panic!("{stale:?}")), 0);
            next += len;
        }
        let compressed = rig.nic().stats().compressed_cqes - before;
        assert!(compressed > next * 9 / 10, "only {compressed} of {next} were compressed");
        rig.assert_idle(&mut b.cq);
    }
}

fn a_run_can_be_polled_in_parts_and_refilled_meanwhile(rig: &Rig) {
    let (mut a, mut b) = pair(rig, 29, |cq| cq);
    offer(rig, &mut b, 0..29);
    burst(rig, &mut a, 0..29);
    // The device fills the slots that are released while the rest of their run waits.
    for first in (0..300).step_by(5) {
        assert_receives(&mut b.cq, first..first + 5);
        offer(rig, &mut b, first + 29..first + 34);
        burst(rig, &mut a, first + 29..first + 34);
    }
    assert_receives(&mut b.cq, 300..329);
    assert!(rig.nic().stats().compressed_cqes > 300);
}

fn runs_lie_between_sends_and_unlike_receives(rig: &Rig) {
    let ((mut a, mut b), target) = (pair(rig, 29, |cq| cq), rig.target(8));
    for _ in 0..5 {
        offer(rig, &mut b, 0..24);
        rig.nic().pause();
        for id in 0..24 {
            let request = a.send();
            if id / 4 % 2 == 1 { request.immediate(id as u32 / 2) } else { request }
                .inline(&message(id))
                .unwrap();
        }
        b.write(target.remote()).signaled(99).inline(b"x").unwrap();
        b.ring();
        a.ring();
        rig.nic().resume();
        a.finish();
        let (sent, got): (Vec<_>, Vec<_>) =
            b.take(25).into_iter().partition(|done| done.id() == 99);
        assert_eq!((ids(&sent), ids(&got)), (vec![99], Vec::from_iter(0..24)));
        for (id, got) in (0..).zip(got) {
            assert_eq!(
                (contents(&got), got.immediate()),
                (message(id), (id / 4 % 2 == 1).then_some(id as u32 / 2))
            );
        }
    }
    assert!(rig.nic().stats().compressed_cqes > 0);
}

fn a_stopped_qp_gives_its_runs_and_then_its_flushes(rig: &Rig) {
    type Stop = fn(QueuePair<Rc>) -> Option<QueuePair<Rc>>;
    let stops: [Stop; 3] =
        [|mut qp| qp.abort().map(|()| qp).ok(), |mut qp| qp.reset().map(|()| qp).ok(), |_| None];
    for (stop, polled) in stops.into_iter().flat_map(|stop| [(stop, 0), (stop, 3)]) {
        let (mut a, mut b) = pair(rig, 29, |cq| cq);
        // So that the last run crosses the ring's end.
        offer(rig, &mut b, 0..25);
        burst(rig, &mut a, 0..25);
        assert_receives(&mut b.cq, 0..25);
        offer(rig, &mut b, 0..22);
        burst(rig, &mut a, 0..3);
        burst(rig, &mut a, 3..20);
        assert_receives(&mut b.cq, 0..polled);

        let End { qp, mut cq } = b;
        let _kept = stop(qp);
        assert_receives(&mut cq, polled..20);
        assert_eq!(outcomes(&take(&mut cq, 2)), [20, 21].map(|id| (id, Some(Status::Flushed))));
        rig.assert_idle(&mut cq);
    }
}

fn a_dropped_qps_runs_never_reach_its_successor(rig: &Rig) {
    let mut cq = rig.device.cq_builder().compressed().build(100).unwrap();
    let mut numbers = Vec::new();
    for first in [0, 20, 40] {
        let mut a = rig.end(|qp| qp.max_inline(256));
        let mut b = rig.pd.rc(&cq).send_depth(1).recv_depth(20).build().unwrap();
        connect(&mut a, &mut b);
        offer(rig, &mut b, first..first + 20);
        burst(rig, &mut a, first..first + 20);
        numbers.extend([a.qpn(), b.qpn()]);
    }
    assert!(numbers[2..].contains(&numbers[1]), "no number was reused: {numbers:?}");
    assert_receives(&mut cq, 0..60);
    rig.assert_idle(&mut cq);
}

/// The counters start again at the reset, so the old run and the new name the same ones.
fn a_half_polled_run_ends_before_the_receives_that_follow_a_reset(rig: &Rig) {
    for polled in [0, 3] {
        let (mut a, mut b) = pair(rig, 29, |cq| cq);
        offer(rig, &mut b, 0..10);
        burst(rig, &mut a, 0..10);
        assert_receives(&mut b.cq, 0..polled);
        a.reset().unwrap();
        b.reset().unwrap();
        connect(&mut a, &mut b);
        assert_receives(&mut b.cq, polled..10);
        offer(rig, &mut b, 10..20);
        rig.assert_idle(&mut b.cq);
        burst(rig, &mut a, 10..20);
        assert_receives(&mut b.cq, 10..20);
    }
}

/// Unsignalled requests, and WQEs of several blocks, leave gaps between the counters of a run.
fn sends_have_counters_of_their_own(rig: &Rig) {
    let cq = rig.device.cq_builder().compressed().build(128).unwrap();
    let mut a = rig.end_on::<Rc>(cq, |qp| qp.send_depth(64).recv_depth(1).max_inline(256));
    let (mut b, target, source) =
        (rig.end::<Rc>(|qp| qp), rig.target(256), rig.frozen(&message(3)));
    connect(&mut a, &mut b);
    rig.nic().pause();
    for first in (0..200).step_by(20) {
        for id in first..first + 20 {
            a.write(target.remote()).inline(&message(id)).unwrap();
            match id % 2 {
                0 => a.write(target.remote()).signaled(id).inline(&message(id)).unwrap(),
                _ => a
                    .read(source.remote())
                    .signaled(id)
                    .into_buffer(rig.buffer(256), message(3).len())
                    .unwrap(),
            }
        }
        a.ring();
        rig.nic().run_until_idle();
        let done = a.take(20);
        assert_eq!(outcomes(&done), Vec::from_iter((first..first + 20).map(|id| (id, None))));
        done.iter().skip(1).step_by(2).for_each(|read| assert_eq!(contents(read), message(3)));
        assert_eq!(a.cq.poll(|stale| panic!("{stale:?}")), 0);
    }
    assert!(rig.nic().stats().compressed_cqes >= 200);
    rig.nic().resume();
}

/// The other QP takes entries in between, and the list wraps in the middle of a burst.
fn qps_that_share_an_srq_get_the_buffers_that_were_filled(rig: &Rig) {
    let mut cq = rig.device.cq_builder().compressed().build(64).unwrap();
    let mut srq = rig.pd.srq(&cq).depth(20).build().unwrap();
    let mut pairs = [(); 2].map(|()| {
        let mut a = rig.end(|qp| qp.max_inline(256));
        let mut b = rig.pd.rc(&cq).send_depth(1).srq(&srq).build().unwrap();
        connect(&mut a, &mut b);
        (a, b)
    });
    for first in (0..190).step_by(19) {
        srq.refill((first..).zip(rig.pd.buffers(19, 256).unwrap())).unwrap();
        for (turn, ids) in [0..5, 5..6, 6..9, 9..19].into_iter().enumerate() {
            burst(rig, &mut pairs[turn % 2].0, first + ids.start..first + ids.end);
        }
        assert_receives(&mut cq, first..first + 19);
    }
    assert!(rig.nic().stats().compressed_cqes > 150);
}

fn receives_from_an_srq_come_right(rig: &Rig) {
    let mut cq = rig.device.cq_builder().compressed().build(20).unwrap();
    let mut srq = rig.pd.srq(&cq).depth(20).build().unwrap();
    let (target, mut a) =
        (rig.pd.dc_target(&srq).build().unwrap(), rig.end::<Dc>(|qp| qp.max_inline(256)));
    let to = a.destination(&target.address()).unwrap();
    for first in (0..190).step_by(19) {
        srq.refill((first..).zip(rig.pd.buffers(19, 256).unwrap())).unwrap();
        (first..first + 19).for_each(|id| a.to(&to).send().inline(&message(id)).unwrap());
        a.finish();
        assert_receives(&mut cq, first..first + 19);
    }
    assert!(rig.nic().stats().compressed_cqes > 0);
}

fn frames_keep_their_checksum_verdicts(rig: &Rig) {
    let (far, mut a) = (rig.second(), rig.end::<Ethernet>(|qp| qp.max_inline(128)));
    let mut b =
        far.end_on::<Ethernet>(far.device.cq_builder().compressed().build(256).unwrap(), |qp| qp);
    let _rule = b.steer(Flow::matching()).unwrap();
    b.refill((0..).zip(far.pd.buffers(40, 128).unwrap())).unwrap();
    for n in 0..40 {
        let request = a.send_frame();
        if n / 10 % 2 == 0 { request.checksums() } else { request }
            .inline(&Frame::UDP.with(&pattern(1, n)))
            .unwrap();
    }
    a.finish();
    for (n, got) in b.take(40).iter().enumerate() {
        assert_eq!(
            (Frame::UDP.payload(&contents(got)), got.checksums() == mlx5_direct::Checksums::all()),
            (&pattern(1, n)[..], n / 10 % 2 == 0)
        );
    }
    assert!(rig.nic().stats().compressed_cqes > 0);
}

fn a_run_wakes_a_sleeper(rig: &Rig) {
    let mut channel = rig.device.completion_channel().unwrap();
    let (mut a, mut b) = pair(rig, 29, |cq| cq.channel(&channel));
    for first in (0..100).step_by(20) {
        offer(rig, &mut b, first..first + 20);
        assert!(b.cq.arm(WakeOn::default()).unwrap());
        burst(rig, &mut a, first..first + 20);
        assert!(is_readable(channel.as_fd(), PATIENCE));
        channel.acknowledge().unwrap();
        assert_receives(&mut b.cq, first..first + 1);
        // What is left of the run keeps a waiter awake.
        assert!(channel.wait(&mut [&mut b.cq], Wait::up_to(PATIENCE)).unwrap());
        assert_receives(&mut b.cq, first + 1..first + 20);
    }
}

fn it_rules_out_timestamps_and_long_entries(rig: &Rig) {
    let compressed = || rig.device.cq_builder().compressed();
    assert_error(
        compressed().timestamps().build(8),
        ErrorKind::InvalidInput,
        &["compressed", "timestamps"],
    );
    assert_error(
        compressed().cqe_size(128).build(8),
        ErrorKind::InvalidInput,
        &["compressed", "128"],
    );
}
