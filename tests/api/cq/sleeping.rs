//! Arming, and waits that cannot lose a wake-up.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mlx5_direct::{CompletionChannel, CompletionQueue, ErrorKind, Rc, Status, Wait, WakeOn};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    arming_after_direct_polls_wakes_for_the_next_completion_only,
    a_completion_between_an_empty_poll_and_the_arm_is_never_slept_on,
    a_wait_lasts_its_time_out_spinning_or_not,
    a_solicited_only_sleeper_wakes_for_solicited_messages_and_failures,
    a_sleeper_is_woken_by_a_qp_that_another_thread_drops,
    two_sleeping_threads_lose_no_wake_up,
    a_cq_needs_the_channel_that_it_sleeps_on,
);

fn cq_on(rig: &Rig, channel: &CompletionChannel) -> CompletionQueue {
    rig.device.cq_builder().channel(channel).build(512).unwrap()
}

/// A sender, and a receiver with 100 receives and a channel.
fn ends(rig: &Rig) -> (End<Rc>, End<Rc>, CompletionChannel) {
    let channel = rig.device.completion_channel().unwrap();
    let (mut a, mut b) = (rig.end(|qp| qp), rig.end_on(cq_on(rig, &channel), |qp| qp));
    connect(&mut a, &mut b);
    (0..100).for_each(|id| b.receive_empty(id).unwrap());
    (a, b, channel)
}

fn deliver(sender: &mut End<Rc>, count: usize) {
    (0..count).for_each(|_| sender.send().empty().unwrap());
    sender.finish();
}

fn is_quiet(rig: &Rig, channel: &CompletionChannel) -> bool {
    rig.settle();
    !is_readable(channel.as_fd(), Duration::ZERO)
}

/// Ten rounds take the two-bit sequence number of an arming round twice.
fn arming_after_direct_polls_wakes_for_the_next_completion_only(rig: &Rig) {
    let (mut a, mut b, mut channel) = ends(rig);
    for round in 1..=10 {
        deliver(&mut a, 5);
        b.take(5);
        assert!(b.cq.arm(WakeOn::Any).unwrap() && is_quiet(rig, &channel));
        deliver(&mut a, 1);
        assert!(is_readable(channel.as_fd(), PATIENCE));
        channel.acknowledge().unwrap();
        assert_eq!((b.one().id(), b.cq.counters().events), (round * 6 - 1, round));
    }
}

fn a_completion_between_an_empty_poll_and_the_arm_is_never_slept_on(rig: &Rig) {
    let mut channel = rig.device.completion_channel().unwrap();
    let (mut sends, mut receives) = (cq_on(rig, &channel), cq_on(rig, &channel));
    let mut qp = looped(rig.pd.rc(&sends).recv_cq(&receives));
    for round in 0..6 {
        assert_eq!(sends.poll(drop) + receives.poll(drop), 0);
        let is_receive = round % 2 == 0;
        if is_receive {
            qp.receive_empty(round).unwrap();
            qp.send().empty().unwrap();
        } else {
            qp.nop().signaled(round).post().unwrap();
        }
        qp.ring();
        rig.settle();

        let armed = [&mut sends, &mut receives].map(|cq| cq.arm(WakeOn::Any).unwrap());
        assert_eq!(armed, [is_receive, !is_receive]);
        assert!(channel.wait(&mut [&mut sends, &mut receives], Wait::up_to(PATIENCE)).unwrap());
        assert_eq!(one(if is_receive { &mut receives } else { &mut sends }).id(), round);
        assert!(!channel.wait(&mut [&mut sends, &mut receives], Wait::up_to(MOMENT)).unwrap());
    }
}

fn a_wait_lasts_its_time_out_spinning_or_not(rig: &Rig) {
    let (mut a, mut b, mut channel) = ends(rig);
    for spin in [Duration::ZERO, MOMENT / 2, Duration::MAX] {
        let start = Instant::now();
        assert!(!channel.wait(&mut [&mut b.cq], Wait::up_to(MOMENT).spin(spin)).unwrap());
        assert!(start.elapsed() >= MOMENT);
        a.send().empty().unwrap();
        a.ring();
        assert!(channel.wait(&mut [&mut b.cq], Wait::up_to(Duration::MAX).spin(spin)).unwrap());
        assert!(channel.wait(&mut [&mut b.cq], Wait::up_to(Duration::ZERO)).unwrap());
        assert_eq!(b.cq.poll(drop), 1);
    }
}

fn a_solicited_only_sleeper_wakes_for_solicited_messages_and_failures(rig: &Rig) {
    let (mut a, mut b, mut channel) = ends(rig);
    assert!(b.cq.arm(WakeOn::Solicited).unwrap());
    deliver(&mut a, 2);
    assert!(is_quiet(rig, &channel));
    a.send().solicited().empty().unwrap();
    a.ring();
    assert!(is_readable(channel.as_fd(), PATIENCE));
    channel.acknowledge().unwrap();
    assert_eq!(ids(&b.take(3)), [0, 1, 2]);

    // Soft-RoCE does not count a failure as solicited.
    if rig.variant != Variant::SoftRoce {
        assert!(b.cq.arm(WakeOn::Solicited).unwrap() && is_quiet(rig, &channel));
        a.send().inline(b"too long").unwrap();
        a.ring();
        assert!(is_readable(channel.as_fd(), PATIENCE));
        assert_eq!(status(&b.one()), Some(Status::LocalLength));
    }
}

fn a_sleeper_is_woken_by_a_qp_that_another_thread_drops(rig: &Rig) {
    let (_a, End { qp, mut cq }, mut channel) = ends(rig);
    assert!(cq.arm(WakeOn::Any).unwrap());
    let dropper = std::thread::spawn(move || drop(qp));
    assert!(is_readable(channel.as_fd(), PATIENCE));
    assert!(channel.wait(&mut [&mut cq], Wait::up_to(PATIENCE)).unwrap());
    assert!(take(&mut cq, 100).iter().all(|c| status(c) == Some(Status::Flushed)));
    dropper.join().unwrap();
    channel.acknowledge().unwrap();
    assert!(is_quiet(rig, &channel));
}

fn two_sleeping_threads_lose_no_wake_up(rig: &Rig) {
    const ROUNDS: u32 = 300;
    let side = || {
        let channel = rig.device.completion_channel().unwrap();
        let mut end = rig.end_on::<Rc>(cq_on(rig, &channel), |qp| qp);
        end.receive_empty(0).unwrap();
        (end, channel)
    };
    let (mut a, mut b) = (side(), side());
    connect(&mut a.0, &mut b.0);
    a.0.send().immediate(0).empty().unwrap();
    a.0.ring();

    let answer = |(End { qp, cq }, channel): &mut (End<Rc>, CompletionChannel),
                  mut expected: u32| {
        while expected < ROUNDS {
            let start = Instant::now();
            let wait = Wait::up_to(PATIENCE).spin(Duration::from_micros((expected % 50).into()));
            assert!(channel.wait(&mut [cq], wait).unwrap() && start.elapsed() < PATIENCE);
            cq.poll(|completion| {
                assert_eq!(completion.immediate(), Some(expected));
                qp.receive_empty(0).unwrap();
                qp.send().immediate(expected + 1).empty().unwrap();
                qp.ring();
                expected += 2;
            });
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| answer(&mut b, 0));
        answer(&mut a, 1);
    });
}

fn a_cq_needs_the_channel_that_it_sleeps_on(rig: &Rig) {
    let (mut a, mut b, _channel) = ends(rig);
    let (mut other, kind) = (rig.device.completion_channel().unwrap(), ErrorKind::InvalidInput);
    assert_error(a.cq.arm(WakeOn::Any), kind, &["no channel"]);
    assert_error(other.wait(&mut [&mut b.cq], Wait::up_to(MOMENT)), kind, &["not on this channel"]);
}
