//! A QP's receive queue, taken out of it.

use std::thread;

use mlx5_direct::{Completion, ErrorKind, PostError, QpState, Rc, Status, Ud};
use mlx5_testkit::driver::application::limit_posts;
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    one_thread_sends_while_another_receives,
    only_a_qp_s_own_receive_queue_is_taken_or_restored,
    stopping_the_send_half_flushes_the_receives,
    a_qp_is_reset_only_with_its_receive_queue_restored_or_dropped,
    receives_outlive_the_half_that_posted_them,
);
cases!([direct, verbs]:
    both_halves_drop_in_every_order_with_work_in_flight,
    a_receive_that_races_with_a_stop_is_never_lost,
);
cases!([verbs]:
    a_receive_that_the_provider_refuses_fails_both_halves,
    a_refused_receive_completes_after_the_earlier_ones_without_an_abort,
);

const FAILED: Result<(), PostError> = Err(PostError::WrongState(QpState::Failed));

fn flushed(ids: std::ops::Range<u64>) -> Vec<(u64, Option<Status>)> {
    ids.map(|id| (id, Some(Status::Flushed))).collect()
}

fn one_thread_sends_while_another_receives(rig: &Rig) {
    let (mut sends, mut arrivals) = (rig.cq(16), rig.cq(16));
    let builder = rig.pd.rc(&sends).recv_cq(&arrivals).send_depth(16).recv_depth(16);
    let mut qp = looped(builder.rnr_timer(1));
    let mut receives = qp.take_receive_queue().unwrap();
    assert_eq!(receives.refill((0..).zip(rig.pd.buffers(20, 8).unwrap())).unwrap(), 16);
    let count: u64 = if rig.variant == Variant::SoftRoce { 50 } else { 1000 };
    let receiver = thread::spawn(move || {
        for n in 0..count {
            let arrived = eventually(|| arrivals.poll_one());
            assert_eq!((arrived.id(), contents(&arrived)), (n, n.to_ne_bytes().to_vec()));
            receives.receive(n + 16, arrived.into_buffer().unwrap()).unwrap();
        }
        receives
    });
    for n in 0..count {
        eventually(|| (sends.poll(drop) == 0 && qp.send_free() > 0).then_some(()));
        qp.send().inline(&n.to_ne_bytes()).unwrap();
        qp.ring();
    }
    let receives = receiver.join().unwrap();
    let counters = receives.counters();
    assert_eq!((counters.posted, counters.completed, receives.free()), (count + 16, count, 0));
    qp.restore_receive_queue(receives).unwrap();
    assert_eq!((qp.recv_counters(), qp.recv_outstanding()), (counters, 16));
}

fn only_a_qp_s_own_receive_queue_is_taken_or_restored(rig: &Rig) {
    let cq = rig.cq(1024);
    let srq = rig.pd.srq(&cq).build().unwrap();
    for builder in [rig.pd.rc(&cq).recv_depth(0), rig.pd.rc(&cq).srq(&srq)] {
        assert!(builder.build().unwrap().take_receive_queue().is_none());
    }

    let (mut a, mut b) = rig.rc(|qp| qp);
    let receives = b.take_receive_queue().unwrap();
    assert!(b.take_receive_queue().is_none());
    let refused = b.receive(0, rig.buffer(8)).unwrap_err();
    assert_mentions(refused.error(), &["taken out"]);
    assert!(refused.into_buffer().is_some());
    assert_eq!(b.recv_free(), 0);

    let receives = a.restore_receive_queue(receives).unwrap_err();
    b.assert_reaches(&mut a);
    b.restore_receive_queue(receives).unwrap();
    a.assert_reaches(&mut b);
}

fn stopping_the_send_half_flushes_the_receives(rig: &Rig) {
    for drops in [false, true] {
        let End { mut qp, mut cq } = rig.end::<Ud>(|qp| qp);
        qp.receive(0, rig.buffer(64)).unwrap();
        let mut receives = qp.take_receive_queue().unwrap();
        receives.receive(1, rig.buffer(64)).unwrap();
        let kept = if drops {
            drop(qp);
            None
        } else {
            qp.abort().unwrap();
            Some(qp)
        };
        assert_eq!(receives.receive_empty(2), FAILED);
        let all = take(&mut cq, 2);
        assert_eq!(outcomes(&all), flushed(0..2));
        assert!(all.iter().all(|completion| completion.buffer().is_some()));
        assert_eq!(receives.counters().flushed, 2);
        drop((kept, receives));
        rig.assert_idle(&mut cq);
        assert_eq!(cq.available(), cq.capacity());
    }
}

fn a_qp_is_reset_only_with_its_receive_queue_restored_or_dropped(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    let mut receives = b.take_receive_queue().unwrap();
    assert_error(b.reset(), ErrorKind::WrongState, &["restore"]);
    b.assert_reaches(&mut a);
    receives.receive_empty(0).unwrap();
    b.abort().unwrap();
    b.restore_receive_queue(receives).unwrap();
    a.reset().unwrap();
    b.reset().unwrap();
    assert_eq!(outcomes(&b.take(1)), flushed(0..1));
    connect(&mut a, &mut b);
    a.assert_reaches(&mut b);

    b.take_receive_queue().unwrap().receive_empty(1).unwrap();
    a.reset().unwrap();
    b.reset().unwrap();
    assert_eq!(outcomes(&b.take(1)), flushed(1..2));
    connect(&mut a, &mut b);
    b.assert_reaches(&mut a);
    rig.assert_idle(&mut b.cq);
}

fn receives_outlive_the_half_that_posted_them(rig: &Rig) {
    let (mut a, End { mut qp, mut cq }) = rig.rc(|qp| qp);
    let buffers = (0..).zip(rig.pd.buffers(2, 8).unwrap());
    qp.take_receive_queue().unwrap().refill(buffers).unwrap();
    a.send().inline(b"late").unwrap();
    a.finish();
    assert_eq!(contents(&one(&mut cq)), b"late");
    drop(qp);
    assert_eq!(outcomes(&take(&mut cq, 1)), flushed(1..2));
}

fn both_halves_drop_in_every_order_with_work_in_flight(rig: &Rig) {
    in_every_order(|| {
        let (pd, cq) = (rig.device.protection_domain().unwrap(), rig.cq(8));
        let mut qp = looped(pd.rc(&cq).send_depth(4).recv_depth(4));
        let region = pd.shared(vec![0; 8], Default::default()).unwrap();
        let mut receives = qp.take_receive_queue().unwrap();
        receives.receive(0, pd.buffer(8).unwrap()).unwrap();
        receives.receive_into(1, region.sink(..).unwrap()).unwrap();
        receives.receive(2, pd.buffer(8).unwrap()).unwrap();
        (0..2).for_each(|_| qp.send().inline(b"x").unwrap());
        qp.ring();
        [Box::new((pd, region)), Box::new(cq), Box::new(qp), Box::new(receives)]
    });
}

fn a_receive_that_races_with_a_stop_is_never_lost(rig: &Rig) {
    let mut cq = rig.cq(4096);
    for round in 0..10 {
        let mut qp = looped(rig.pd.rc(&cq).recv_depth(2048));
        let (mut receives, mut all) = (qp.take_receive_queue().unwrap(), Vec::new());
        let (started, start) = std::sync::mpsc::channel();
        let poster = thread::spawn(move || {
            started.send(()).unwrap();
            let posted = (0..).take_while(|&id| receives.receive_empty(id).is_ok()).count();
            (receives, posted)
        });
        start.recv().unwrap();
        qp.abort().unwrap();
        cq.poll_into(&mut all, 64);
        let (receives, posted) = poster.join().unwrap();
        match round % 2 {
            0 => qp.restore_receive_queue(receives).unwrap(),
            _ => drop((receives, qp)),
        }
        all.extend(take(&mut cq, posted - all.len()));
        assert_eq!(outcomes(&all), flushed(0..posted as u64));
        rig.assert_idle(&mut cq);
    }
}

fn a_receive_that_the_provider_refuses_fails_both_halves(rig: &Rig) {
    limit_posts(&rig.device, 1);
    let mut end = rig.end::<Rc>(|qp| qp);
    let mut receives = end.take_receive_queue().unwrap();
    assert_eq!(receives.refill((0..).zip(rig.pd.buffers(3, 8).unwrap())).unwrap(), 3);
    assert_eq!(receives.receive_empty(3), FAILED);
    assert_eq!(end.check().unwrap_err().failure().unwrap().id(), 1);
    assert_mentions(end.check().unwrap_err(), &["verbs refused it", "os error 12"]);
    end.abort().unwrap();
    let all = end.take(3);
    let statuses = [Status::Flushed, Status::General, Status::Flushed].map(Some);
    assert_eq!(outcomes(&all), (0..).zip(statuses).collect::<Vec<_>>());
    assert_eq!(all.into_iter().filter_map(Completion::into_buffer).count(), 3);
}

fn a_refused_receive_completes_after_the_earlier_ones_without_an_abort(rig: &Rig) {
    for (taken, filled) in [(0, 0), (2, 0), (2, 1), (2, 2)] {
        limit_posts(&rig.device, u32::MAX);
        let (mut a, mut b) = rig.rc(|qp| qp);
        let mut receives = b.take_receive_queue().unwrap();
        (0..taken).for_each(|id| receives.receive(id, rig.buffer(8)).unwrap());
        (0..filled).for_each(|_| a.send().inline(b"x").unwrap());
        a.finish();
        limit_posts(&rig.device, 0);
        // So that the poller hears of the refusal before the provider has flushed.
        rig.nic().pause();
        receives.refill((taken..).zip(rig.pd.buffers(2, 8).unwrap())).unwrap();
        let mut all = Vec::new();
        b.cq.poll_into(&mut all, 64);
        rig.nic().resume();

        let mut expected = flushed(0..taken + 2);
        expected[..filled].iter_mut().for_each(|(_, status)| *status = None);
        expected[taken as usize].1 = Some(Status::General);
        all.extend(b.take(expected.len() - all.len()));
        assert_eq!(outcomes(&all), expected);
        assert!(all.iter().all(|completion| completion.buffer().is_some()));
        b.abort().unwrap();
        rig.assert_idle(&mut b.cq);
    }
}
