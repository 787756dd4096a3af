//! Signalling is the caller's choice, and never wedges a queue.

use mlx5_direct::{ErrorKind, PostError, Uc, Ud};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_queue_that_never_asks_for_completions_never_stalls,
    only_signalled_requests_and_buffers_are_reported,
    a_drain_covers_an_unsignalled_tail_on_every_transport,
    signalling_the_tail_lets_a_plain_poll_retire_it,
    a_batch_longer_than_one_verbs_call_completes_in_order,
    a_drain_that_runs_out_of_time_says_so_and_can_go_on,
);
cases!([direct, verbs]: counters_wrap_and_every_completion_comes_once_in_order);

fn a_queue_that_never_asks_for_completions_never_stalls(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp.send_depth(512).recv_depth(0)), rig.target(8));
    for n in 1..=10_000u64 {
        eventually(|| {
            let posted = a.write(target.remote()).inline(&n.to_ne_bytes());
            assert!(matches!(posted, Ok(()) | Err(PostError::Full)), "{posted:?}");
            if posted.is_err() || n % 50 == 0 {
                a.ring();
                assert_eq!(a.cq.poll(drop), 0);
            }
            posted.ok()
        });
    }
    assert!(a.finish().is_empty());
    assert_eq!((target.load_acquire(0), a.send_free()), (Ok(10_000), 512));
    // One CQE for each 256 requests, which is half the depth, and one for the tail.
    assert_eq!(a.cq.counters().cqes, 39 + 1);
}

fn only_signalled_requests_and_buffers_are_reported(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(8));
    for id in 0..9 {
        let request = a.write(target.remote()).id(id);
        match id % 3 {
            0 => request.inline(b"quiet").unwrap(),
            1 => request.buffer(rig.filled(&[id as u8])).unwrap(),
            _ => request.signaled(id).inline(b"loud").unwrap(),
        }
    }
    let done = a.finish();
    assert_eq!((ids(&done), a.cq.counters().cqes), (vec![1, 2, 4, 5, 7, 8], 3));
    assert_eq!(done.iter().filter_map(|c| Some(c.buffer()?[0])).collect::<Vec<_>>(), [1, 4, 7]);
}

fn a_drain_covers_an_unsignalled_tail_on_every_transport(rig: &Rig) {
    let target = rig.target(8);
    let (mut rc, _peer) = rig.rc(|qp| qp);
    rc.write(target.remote()).id(1).buffer(rig.filled(b"rc")).unwrap();
    assert_eq!((ids(&rc.finish()), rc.send_outstanding()), (vec![1], 0));

    let (mut uc, _peer) = rig.pair::<Uc>(|qp| qp);
    uc.write(target.remote()).id(2).buffer(rig.filled(b"uc")).unwrap();
    assert_eq!((ids(&uc.finish()), uc.send_outstanding()), (vec![2], 0));

    let (mut ud, mut peer) = (rig.end::<Ud>(|qp| qp), rig.end::<Ud>(|qp| qp));
    let to = ud.destination(&peer.address()).unwrap();
    for end in [&mut ud, &mut peer] {
        (0..2).for_each(|id| end.receive(id, rig.buffer(64)).unwrap());
    }
    ud.send_to(&to).id(3).buffer(rig.filled(b"ud")).unwrap();
    assert_eq!((ids(&ud.finish()), ud.send_outstanding()), (vec![3], 0));
    assert_eq!(contents(&peer.one()), b"ud");
    rig.assert_idle(&mut peer.cq);
    rig.assert_idle(&mut ud.cq);
}

fn signalling_the_tail_lets_a_plain_poll_retire_it(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(8));
    a.write(target.remote()).id(1).buffer(rig.filled(b"x")).unwrap();
    a.ring();
    rig.assert_idle(&mut a.cq);
    (0..3).for_each(|_| a.signal_tail().unwrap());
    assert_eq!(ids(&a.take(1)), [1]);
    rig.assert_idle(&mut a.cq);
    assert_eq!((a.send_outstanding(), a.send_counters().posted), (0, 2));
}

fn a_batch_longer_than_one_verbs_call_completes_in_order(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp.send_depth(300)), rig.target(300));
    for id in 0..300 {
        a.write(target.remote().at(id)).signaled(id).inline(&[id as u8]).unwrap();
    }
    assert_eq!((ids(&a.finish()), a.send_counters().doorbells), (Vec::from_iter(0..300), 1));
    assert_eq!(bytes_at(&target, 0, 300), (0..300).map(|id| id as u8).collect::<Vec<_>>());
}

fn a_drain_that_runs_out_of_time_says_so_and_can_go_on(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    a.send().signaled(1).empty().unwrap();
    let drained = a.qp.drain(&mut a.cq, MOMENT, |completion| panic!("{completion:?}"));
    assert_error(drained, ErrorKind::TimedOut, &["1 request(s)", "abort"]);
    b.receive_empty(2).unwrap();
    assert_eq!((ids(&a.finish()), ids(&b.take(1))), (vec![1], vec![2]));
}

/// Both 16-bit counters wrap, the send queue's more than once.
fn counters_wrap_and_every_completion_comes_once_in_order(rig: &Rig) {
    const COUNT: u64 = 70_000;
    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(64).recv_depth(256).max_inline(140));
    let (target, bytes) = (rig.target(140), pattern(0, 140));
    let len = |id: u64| if id.is_multiple_of(3) { 140 } else { 8 };
    let (mut posted, mut signalled, mut offered, mut received) = (0, 0, 0, 0);

    while received < COUNT || signalled < COUNT / 16 {
        while offered < COUNT && b.receive_empty(offered).is_ok() {
            offered += 1;
        }
        while posted < offered && a.send_free() > 0 {
            let request = a.write(target.remote()).immediate(posted as u32);
            let request = if posted % 16 == 15 { request.signaled(posted) } else { request };
            request.inline(&bytes[..len(posted)]).unwrap();
            posted += 1;
        }
        a.ring();
        rig.settle();
        let progress = a.cq.poll(|completion| {
            assert_eq!(ids(&[completion]), [signalled * 16 + 15]);
            signalled += 1;
        }) + b.cq.poll(|completion| {
            let expected = (received, Some(received as u32), Ok(len(received)));
            assert_eq!((completion.id(), completion.immediate(), completion.result()), expected);
            received += 1;
        });
        assert!(progress > 0, "stalled after {received}");
        assert_eq!(a.send_outstanding() as u64, posted - signalled * 16);
        assert_eq!(a.send_free() + a.send_outstanding(), 64);
    }
    rig.assert_idle(&mut a.cq);
    rig.assert_idle(&mut b.cq);
}
