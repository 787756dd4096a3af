//! Waiting and enabling.

use std::time::Duration;

use mlx5_direct::{ErrorKind, Operation, Rc, Wait};
use mlx5_testkit::driver::*;

use super::Bench;

on_both_engines!(
    sends_are_held_until_enabled,
    receives_are_held_until_enabled,
    a_wait_holds_back_the_steps_after_it,
    a_wait_counts_cqes_whether_polled_or_not,
    every_operation_can_be_held,
    a_message_is_forwarded_to_another_qp,
    a_sleeper_misses_nothing,
    another_thread_polls,
);

fn sends_are_held_until_enabled(rig: &Rig) {
    let mut bench = Bench::new(rig);
    // Of one, two and one blocks, so that a count of requests is not one of blocks.
    let messages = [vec![1; 8], vec![2; 60], vec![3; 1]];
    for (id, message) in (0..).zip(&messages) {
        bench.peer.receive(id, rig.buffer(64)).unwrap();
        bench.qp().send().signaled(id).inline(message).unwrap();
    }
    bench.settle();
    rig.assert_idle(&mut bench.peer.cq);

    bench.manager.chain().enable_sends(bench.qpn, 2).post().unwrap();
    assert_eq!(bench.peer.take(2).iter().map(contents).collect::<Vec<_>>(), messages[..2]);
    assert_eq!((ids(&take(&mut bench.sends, 2)), bench.qp().held_sends()), (vec![0, 1], 1));
    bench.settle();
    rig.assert_idle(&mut bench.peer.cq);

    bench.manager.chain().enable_sends(bench.qpn, 0).enable_sends(bench.qpn, 1).post().unwrap();
    assert_eq!(contents(&bench.peer.one()), messages[2]);
    assert_eq!((ids(&take(&mut bench.sends, 1)), bench.finish().len()), (vec![2], 0));
}

fn receives_are_held_until_enabled(rig: &Rig) {
    let mut bench = Bench::new(rig);
    bench.qp().receive(1, rig.buffer(8)).unwrap();
    bench.qp().receive_empty(2).unwrap();
    bench.peer_sends(b"first");
    bench.peer_sends(b"");
    for id in [1, 2] {
        bench.settle();
        rig.assert_idle(&mut bench.receives);
        bench.manager.chain().enable_receives(bench.qpn, 1).post().unwrap();
        let received = one(&mut bench.receives);
        assert_eq!((received.id(), received.result()), (id, Ok(if id == 1 { 5 } else { 0 })));
        assert_eq!(bench.qp().held_receives() as u64, 2 - id);
    }
}

fn a_wait_holds_back_the_steps_after_it(rig: &Rig) {
    let mut bench = Bench::new(rig);
    let qpn = bench.qpn;
    bench.peer.receive(0, rig.buffer(8)).unwrap();
    (0..2).for_each(|id| bench.qp().receive(id, rig.buffer(8)).unwrap());
    bench.qp().send().inline(b"both").unwrap();
    let chain = bench.manager.chain().enable_receives(qpn, 2).signaled(1);
    chain.wait(&bench.receives, 2).signaled(2).enable_sends(qpn, 1).signaled(3).post().unwrap();

    bench.peer_sends(b"one");
    assert_eq!(contents(&one(&mut bench.receives)), b"one");
    let mut steps = take(&mut bench.steps, 1);
    bench.settle();
    let late = bench.manager.drain(&mut bench.steps, MOMENT, |step| panic!("{step:?}"));
    assert_error(late, ErrorKind::TimedOut, &["2 step(s)", "to have had 2 CQE(s)", "abort"]);
    rig.assert_idle(&mut bench.peer.cq);

    bench.peer_sends(b"two");
    steps.extend(bench.finish());
    assert_eq!(contents(&bench.peer.one()), b"both");
    assert_eq!(ids(&steps), [1, 2, 3]);
    assert_eq!(
        steps.iter().map(|step| (step.operation(), step.result())).collect::<Vec<_>>(),
        [Operation::EnableReceives, Operation::Wait, Operation::EnableSends].map(|op| (op, Ok(0)))
    );
}

fn a_wait_counts_cqes_whether_polled_or_not(rig: &Rig) {
    let mut bench = Bench::new(rig);
    let qpn = bench.qpn;
    // None is signalled, and each counts all the same.
    let target = rig.target(1);
    (0..3).for_each(|_| bench.qp().write(target.remote()).empty().unwrap());
    let chain = bench.manager.chain().wait(&bench.sends, 0).enable_sends(qpn, 3);
    chain.wait(&bench.sends, 3).wait(&bench.steps, 3).post().unwrap();
    bench.finish();
    assert_eq!(bench.sends.counters().cqes, 0);
    rig.assert_idle(&mut bench.sends);
    assert_eq!((bench.sends.counters().cqes, bench.qp().send_outstanding()), (3, 0));

    bench.manager.chain().wait(&bench.sends, 1).wait(&bench.sends, 3).post().unwrap();
    bench.finish();
    bench.manager.chain().wait(&bench.sends, 4).signaled(1).post().unwrap();
    bench.settle();
    rig.assert_idle(&mut bench.steps);
}

fn every_operation_can_be_held(rig: &Rig) {
    let (mut bench, target) = (Bench::new(rig), rig.target(16));
    let (remote, mut qp) = (target.remote(), bench.qp());
    qp.write(remote).inline(&5u64.to_ne_bytes()).unwrap();
    qp.fetch_add(remote, 2).into_buffer(rig.buffer(8)).unwrap();
    qp.compare_swap(remote, 7, 9).fence().into_buffer(rig.buffer(8)).unwrap();
    qp.read(remote).fence().into_buffer(rig.buffer(8), 8).unwrap();
    bench.settle();
    assert_eq!(target.load_acquire(0), Ok(0));
    bench.manager.chain().enable_sends(bench.qpn, 4).post().unwrap();
    let replies: Vec<_> = take(&mut bench.sends, 3).iter().map(contents).collect();
    assert_eq!(replies, [5u64, 7, 9].map(u64::to_ne_bytes));
}

fn a_message_is_forwarded_to_another_qp(rig: &Rig) {
    let (mut bench, relay) = (Bench::new(rig), rig.target(7));
    let (from, (to, mut last)) = (bench.qpn, bench.another());
    last.receive(0, rig.buffer(8)).unwrap();
    bench.qp().receive_into(0, relay.sink(..).unwrap()).unwrap();
    bench.manager.qp(to).unwrap().send().gather(&[relay.slice(..).unwrap()]).unwrap();
    let chain = bench.manager.chain().enable_receives(from, 1);
    chain.wait(&bench.receives, 1).enable_sends(to, 1).post().unwrap();
    bench.peer_sends(b"onwards");
    bench.finish();
    assert_eq!(contents(&last.one()), b"onwards");
    assert_eq!(bytes_at(&relay, 0, 7), b"onwards");
}

fn a_sleeper_misses_nothing(rig: &Rig) {
    const ROUNDS: u64 = 5;
    let (mut bench, mut channel) = (Bench::new(rig), rig.device.completion_channel().unwrap());
    let mut cq = rig.device.cq_builder().channel(&channel).build(64).unwrap();
    let qpn = bench.manager.manage(bench.maker.qp(&bench.sends, &cq)).unwrap();
    let (mut qp, mut peer) = (bench.manager.qp(qpn).unwrap(), rig.end::<Rc>(|qp| qp));
    qp.connect(&peer.address()).unwrap();
    peer.connect(&qp.address()).unwrap();
    for round in 1..=ROUNDS {
        let mut qp = bench.manager.qp(qpn).unwrap();
        qp.receive_empty(round).unwrap();
        qp.send().empty().unwrap();
        let chain = bench.manager.chain().enable_receives(qpn, 1);
        chain.wait(&cq, round).enable_sends(qpn, 1).post().unwrap();
    }
    let player = std::thread::spawn(move || {
        for round in 1..=ROUNDS {
            std::thread::sleep(Duration::from_millis(2));
            peer.receive_empty(round).unwrap();
            peer.send().empty().unwrap();
            peer.ring();
            assert_eq!(peer.one().id(), round);
        }
    });
    while cq.counters().cqes < ROUNDS {
        if bench.manager.poll(&mut cq, drop) == 0 {
            assert!(channel.wait(&mut [&mut cq], Wait::up_to(PATIENCE)).unwrap());
        }
    }
    player.join().unwrap();
}

fn another_thread_polls(rig: &Rig) {
    const ROUNDS: u64 = 200;
    let Bench { manager, qpn, steps, sends, .. } = &mut Bench::new(rig);
    let (handle, target) = (sends.handle(), rig.target(8));
    std::thread::scope(|scope| {
        let poller = scope.spawn(|| ids(&take(sends, ROUNDS as usize)));
        for round in 0..ROUNDS {
            eventually(|| (manager.qp(*qpn).unwrap().send_free() > 0).then_some(()));
            manager.qp(*qpn).unwrap().write(target.remote()).signaled(round).empty().unwrap();
            manager.chain().enable_sends(*qpn, 1).wait(&handle, round + 1).post().unwrap();
            manager.drain(steps, PATIENCE, drop).unwrap();
        }
        assert_eq!(poller.join().unwrap(), Vec::from_iter(0..ROUNDS));
    });
}
