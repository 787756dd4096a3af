//! A CQ cannot overrun: its entries are reserved, or taken as credits.

use std::collections::HashMap;

use mlx5_direct::{
    CompletionQueue, ErrorKind, Event, PostError, QueuePair, Rc, RemoteRegion, Status,
};
use mlx5_testkit::driver::application::ForeignQp;
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_qp_that_the_cq_has_no_room_for_is_refused,
    a_reservation_ends_when_its_last_completion_is_polled,
    a_full_cq_holds_when_its_handler_refills_it,
    posts_are_held_back_when_credits_run_out,
    credits_that_are_not_used_are_not_lost,
    an_srq_reserves_its_depth_on_a_cq_with_credits,
);
cases!([direct, verbs]:
    a_burst_from_more_qps_than_entries_is_held_back,
    a_thousand_deep_qps_share_a_small_cq_and_all_fail_together,
    a_forced_overrun_surfaces_as_an_event,
);

fn credit_cq(rig: &Rig, entries: usize) -> CompletionQueue {
    rig.device.cq_builder().credits().build(entries).unwrap()
}

fn a_qp_that_the_cq_has_no_room_for_is_refused(rig: &Rig) {
    let mut cq = rig.cq(100);
    let qp = |sends, receives| rig.pd.rc(&cq).send_depth(sends).recv_depth(receives).build();
    let _first = qp(60, 30).unwrap();
    let parts = ["depth 11", "only 10 of 100", "a CQ of 101", "credits"];
    assert_error(qp(11, 0), ErrorKind::Limit, &parts);
    assert_error(qp(5, 6), ErrorKind::Limit, &parts);
    assert_error(rig.pd.srq(&cq).depth(11).build(), ErrorKind::Limit, &parts);
    let _last = qp(5, 5).unwrap();
    assert_eq!(cq.available(), 0);
    rig.assert_idle(&mut cq);
}

fn a_reservation_ends_when_its_last_completion_is_polled(rig: &Rig) {
    let mut cq = rig.cq(16);
    let mut qp = looped(rig.pd.rc(&cq).send_depth(8).recv_depth(8));
    (0..3).for_each(|id| qp.receive_empty(id).unwrap());
    drop(qp);
    assert_eq!(cq.available(), 13);
    take(&mut cq, 3);
    rig.assert_idle(&mut cq);
    assert_eq!(cq.available(), 16);
}

/// Slots are freed before the device hears that their CQEs were read.
fn a_full_cq_holds_when_its_handler_refills_it(rig: &Rig) {
    let mut cq = rig.cq(127);
    let mut qp = looped(rig.pd.rc(&cq).send_depth(127).recv_depth(0));
    (0..127).for_each(|id| qp.nop().signaled(id).post().unwrap());
    qp.ring();
    let mut next = 0;
    while next < 400 {
        poll_some(&mut cq, |completion| {
            assert_eq!(ids(&[completion]), [next]);
            qp.nop().signaled(next + 127).post().unwrap();
            qp.ring();
            next += 1;
            if next % 32 == 0 {
                rig.settle();
            }
        });
    }
}

fn posts_are_held_back_when_credits_run_out(rig: &Rig) {
    let (mut cq, target) = (credit_cq(rig, 6), rig.target(8));
    let [mut a, mut b] = [(); 2].map(|()| looped(rig.pd.rc(&cq)));
    a.receive_empty(0).unwrap();
    (0..5).for_each(|_| a.write(target.remote()).inline(b"quiet").unwrap());
    assert_eq!((cq.available(), b.send_free(), b.recv_free()), (0, 0, 0));
    assert_eq!(
        (b.nop().post(), b.receive_empty(0)),
        (Err(PostError::CqFull), Err(PostError::CqFull))
    );
    assert!(PostError::CqFull.is_retryable());

    a.ring();
    eventually(|| (cq.poll(|quiet| panic!("{quiet:?}")) == 0 && cq.available() == 5).then_some(()));
    let chain = b.chain(|chain| Ok((0..7).try_for_each(|_| chain.nop().post())?));
    assert_eq!((chain.unwrap_err().error(), cq.available()), (PostError::CqFull, 5));
    (0..5).for_each(|id| b.nop().signaled(id).post().unwrap());
    b.ring();
    assert_eq!(ids(&take(&mut cq, 5)), [0, 1, 2, 3, 4]);
}

fn credits_that_are_not_used_are_not_lost(rig: &Rig) {
    let mut cq = credit_cq(rig, 8);
    let mut qp = looped(rig.pd.rc(&cq));
    assert_eq!(qp.refill([(0, rig.buffer(8))]).unwrap(), 1);
    assert_eq!(cq.available(), 7, "after a refill that ran out of buffers");
    qp.send().inline_with(8, |_| 9).unwrap_err();
    assert_eq!(cq.available(), 7, "after a request that claimed too much");
    let chain = qp.chain(|chain| Ok((0..9).try_for_each(|_| chain.nop().post())?));
    assert!(chain.is_err());
    assert_eq!(cq.available(), 7, "after a refused chain");

    qp.nop().post().unwrap();
    qp.reset().unwrap();
    take(&mut cq, 2);
    qp.receive_empty(0).unwrap();
    drop(qp);
    take(&mut cq, 1);
    rig.assert_idle(&mut cq);
    assert_eq!(cq.available(), 8);
}

fn an_srq_reserves_its_depth_on_a_cq_with_credits(rig: &Rig) {
    let mut cq = credit_cq(rig, 8);
    let mut srq = rig.pd.srq(&cq).depth(6).build().unwrap();
    let mut qp = looped(rig.pd.rc(&cq).srq(&srq));
    for _ in 0..10 {
        srq.receive_empty(0).unwrap();
        qp.send().signaled(0).empty().unwrap();
        qp.ring();
        assert_eq!((ids(&take(&mut cq, 2)).len(), cq.available()), (2, 2));
    }
    srq.receive_empty(0).unwrap();
    drop((qp, srq));
    take(&mut cq, 1);
    rig.assert_idle(&mut cq);
    assert_eq!(cq.available(), 8);
}

fn senders(rig: &Rig, cq: &CompletionQueue, count: usize, depth: usize) -> Vec<QueuePair<Rc>> {
    let builder = rig.pd.rc(cq).send_depth(depth).recv_depth(0).max_inline(8).blueflame(false);
    (0..count).map(|_| looped(builder.clone())).collect()
}

fn try_write(qp: &mut QueuePair<Rc>, remote: RemoteRegion, id: u64) -> bool {
    let posted = qp.write(remote).signaled(id).inline(&[1; 8]);
    assert!(matches!(posted, Ok(()) | Err(PostError::CqFull)), "{posted:?}");
    posted.is_ok()
}

fn a_burst_from_more_qps_than_entries_is_held_back(rig: &Rig) {
    let (mut cq, target) = (credit_cq(rig, 100), rig.target(8));
    let mut qps = senders(rig, &cq, 256, 1);
    let mut waiting: Vec<_> = qps.iter_mut().collect();
    for expected in [100, 100, 56] {
        let before = waiting.len();
        waiting.retain_mut(|qp| {
            let posted = try_write(qp, target.remote(), 0);
            qp.ring();
            !posted
        });
        rig.settle();
        assert_eq!(
            (before - waiting.len(), ids(&take(&mut cq, expected)).len()),
            (expected, expected)
        );
    }
    assert_eq!(rig.device.next_event(MOMENT).unwrap(), None);
}

fn a_thousand_deep_qps_share_a_small_cq_and_all_fail_together(rig: &Rig) {
    let (mut cq, forged) = (credit_cq(rig, 4096), rig.deregistered());
    let mut qps = senders(rig, &cq, 1000, 256);
    let mut posted: HashMap<u32, u64> = HashMap::new();
    for id in 0..256 {
        for qp in &mut qps {
            *posted.entry(qp.qpn()).or_default() += u64::from(try_write(qp, forged, id));
        }
    }
    assert_eq!(posted.values().sum::<u64>(), 4096);
    qps.iter_mut().for_each(QueuePair::ring);
    rig.settle();
    assert_eq!(rig.nic().stats().error_cqes, 4096);

    let mut completed: HashMap<u32, u64> = HashMap::new();
    for completion in take(&mut cq, 4096) {
        let next = completed.entry(completion.qpn()).or_default();
        let expected = if *next == 0 { Status::RemoteAccess } else { Status::Flushed };
        assert_eq!((completion.id(), status(&completion)), (*next, Some(expected)));
        *next += 1;
    }
    assert_eq!((completed, cq.available()), (posted, 4096));
    assert!(qps.iter().all(|qp| qp.check().is_err()));
    while let Some(event) = rig.device.next_event(std::time::Duration::ZERO).unwrap() {
        assert!(matches!(event, Event::QpAccessViolation(_)), "{event}");
    }
}

/// Only a QP that goes behind the driver's back can do this.
fn a_forced_overrun_surfaces_as_an_event(rig: &Rig) {
    let mut cq = rig.cq(8);
    let mut qp = looped(rig.pd.rc(&cq).send_depth(4).recv_depth(4));
    qp.receive(1, rig.buffer(8)).unwrap();
    let foreign_qp = ForeignQp::new(rig, &cq, 200);
    rig.await_event(Event::CqFailed(cq.id()));
    assert_eq!(cq.poll(|completion| panic!("{completion:?}")), 0);
    assert!(cq.counters().strays > 0);

    drop(qp);
    let flushed = one(&mut cq);
    assert_eq!((status(&flushed), flushed.buffer().is_some()), (Some(Status::Flushed), true));
    foreign_qp.close();
}
