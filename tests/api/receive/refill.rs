//! Refilling receive queues, and sharing one among QPs.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use mlx5_direct::{
    CompletionQueue, ErrorKind, Event, PostError, Rc, Sge, SharedReceiveQueue, Status, Ud,
};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_refill_is_one_batch_and_stops_at_the_depth,
    a_refill_keeps_those_before_a_refused_buffer,
    a_raw_refill_goes_on_after_an_empty_entry_and_keeps_those_before_a_panic,
    a_pool_refills_a_queue_round_and_round,
    qps_take_an_srq_s_entries_round_and_round,
    an_srq_serves_datagrams_and_scatter_lists,
    a_dropped_qp_leaves_the_srq_s_entries_to_the_others,
    an_srq_s_buffers_come_back_after_its_last_qp,
    an_srq_reports_when_it_runs_low,
);
cases!([direct, verbs]:
    every_buffer_survives_being_reposted_in_another_order,
    a_qp_that_fails_on_an_srq_entry_gives_it_back,
);

fn a_refill_is_one_batch_and_stops_at_the_depth(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.recv_depth(100));
    let mut buffers = (0..).zip(rig.pd.buffers(103, 8).unwrap());
    assert_eq!(b.refill(&mut buffers).unwrap(), 100);
    assert_eq!(b.refill(&mut buffers).unwrap(), 0);
    assert_eq!(buffers.map(|(id, _)| id).collect::<Vec<_>>(), [100, 101, 102]);
    assert_eq!((b.recv_counters().doorbells, b.recv_free(), b.recv_outstanding()), (1, 0, 100));

    (0..100).for_each(|n| a.send().inline(&[n]).unwrap());
    a.finish();
    let got = b.take(100);
    assert_eq!(ids(&got), Vec::from_iter(0..100));
    assert_eq!(got.iter().flat_map(contents).collect::<Vec<_>>(), Vec::from_iter(0..100));
}

fn a_refill_keeps_those_before_a_refused_buffer(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    let refused = b.refill([(1, rig.buffer(8)), (2, rig.list(&[1, 2])), (3, rig.buffer(8))]);
    let refused = refused.unwrap_err();
    assert_eq!(refused.error(), PostError::TooManySges { count: 2, max: 1 });
    assert_eq!((refused.into_buffer().unwrap().list().count(), b.recv_outstanding()), (2, 1));
    a.send().empty().unwrap();
    a.finish();
    assert_eq!(ids(&b.take(1)), [1]);
}

#[allow(unsafe_code)]
fn a_raw_refill_goes_on_after_an_empty_entry_and_keeps_those_before_a_panic(rig: &Rig) {
    let ((mut a, mut b), memory) = (rig.rc(|qp| qp.recv_depth(8)), rig.target(64));
    let entry = |id, len| (id, Sge::new(memory.iova() + 8 * id, len, memory.lkey()));
    // SAFETY: the region outlives these receives, and is never lent as a slice.
    unsafe {
        assert_eq!(b.refill_raw([entry(0, 8), entry(1, 0), entry(2, 8)]), Ok(3));
        let entries =
            (3..).map(|id| if id < 5 { entry(id, 8) } else { resume_unwind(Box::new(())) });
        assert!(catch_unwind(AssertUnwindSafe(|| b.refill_raw(entries))).is_err());
        assert_eq!(b.refill_raw((5..).map(|id| entry(id, 8))), Ok(3));
    }
    (0..8).for_each(|n| a.send().inline(&[n][..usize::from(n != 1)]).unwrap());
    a.finish();
    assert_eq!(ids(&b.take(8)), Vec::from_iter(0..8));
    assert_eq!([2, 4, 7].map(|id| memory.load_acquire(8 * id).unwrap()), [2, 4, 7]);
}

fn a_pool_refills_a_queue_round_and_round(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.recv_depth(8));
    let mut pool = rig.pd.pool(16).chunk(6).build().unwrap();
    assert_eq!(b.refill_from(&mut pool, 2).unwrap(), 2);
    assert_eq!(b.refill_from(&mut pool, usize::MAX).unwrap(), 4);
    for round in 0..20 {
        (0..5).for_each(|n| a.send().inline(&[round, n]).unwrap());
        a.finish();
        for (n, completion) in (0..).zip(b.take(5)) {
            assert_eq!(contents(&completion), [round, n]);
            pool.put(completion.into_buffer().unwrap());
        }
        assert_eq!(b.refill_from(&mut pool, usize::MAX).unwrap(), 5);
    }
    assert_eq!(pool.stats().chunks, 1);
}

/// An SRQ that is full of buffers of 8 bytes, with ids from 0.
fn full_srq(rig: &Rig, depth: usize) -> (SharedReceiveQueue, CompletionQueue) {
    let cq = rig.cq(64);
    let mut srq = rig.pd.srq(&cq).depth(depth).build().unwrap();
    assert_eq!(srq.refill((0..).zip(rig.pd.buffers(depth + 1, 8).unwrap())).unwrap(), depth);
    (srq, cq)
}

/// A sender, and its peer on `srq`.
fn link(rig: &Rig, srq: &SharedReceiveQueue) -> (End<Rc>, End<Rc>) {
    let (mut sender, mut receiver) = (rig.end(|qp| qp), rig.end(|qp| qp.srq(srq)));
    connect(&mut sender, &mut receiver);
    (sender, receiver)
}

/// Sends `count` messages one at a time, and posts each buffer again.
#[track_caller]
fn cycle(srq: &mut SharedReceiveQueue, cq: &mut CompletionQueue, sender: &mut End<Rc>, count: u8) {
    for n in 0..count {
        sender.send().inline(&[n]).unwrap();
        sender.finish();
        let completion = one(cq);
        assert_eq!(contents(&completion), [n]);
        srq.receive(completion.id(), completion.into_buffer().unwrap()).unwrap();
    }
}

fn qps_take_an_srq_s_entries_round_and_round(rig: &Rig) {
    for depth in [1, 7, 8] {
        let (mut srq, mut cq) = full_srq(rig, depth);
        assert_eq!(
            (srq.depth(), srq.free(), srq.receive_empty(0)),
            (depth, 0, Err(PostError::Full))
        );
        let mut links = [link(rig, &srq), link(rig, &srq), link(rig, &srq)];
        assert_mentions(links[0].1.receive_empty(0).unwrap_err(), &["SRQ"]);
        for n in 0..40 {
            let (sender, receiver) = &mut links[n % 3];
            sender.send().inline(&[n as u8]).unwrap();
            sender.finish();
            let completion = one(&mut cq);
            assert_eq!((completion.id(), completion.qpn()), (n as u64, receiver.qpn()));
            assert_eq!(contents(&completion), [n as u8]);
            srq.receive((n + depth) as u64, completion.into_buffer().unwrap()).unwrap();
        }
        assert_eq!((srq.counters().completed, srq.counters().posted), (40, 40 + depth as u64));
    }
}

fn an_srq_serves_datagrams_and_scatter_lists(rig: &Rig) {
    let mut cq = rig.cq(256);
    let mut srq = rig.pd.srq(&cq).sges(3).build().unwrap();
    let (mut a, b) = (rig.end::<Ud>(|qp| qp), rig.end::<Ud>(|qp| qp.srq(&srq)));
    let to = a.destination(&b.address()).unwrap();
    srq.receive(1, rig.list(&[40, 4, 60])).unwrap();
    a.send_to(&to).inline(b"datagram").unwrap();
    a.finish();

    let got = one(&mut cq);
    assert_eq!((got.result(), got.sender().unwrap().qpn), (Ok(8), a.qpn()));
    let parts: Vec<_> = got.into_buffer().unwrap().into_list().map(|b| b.to_vec()).collect();
    assert_eq!(parts, [&b""[..], b"data", b"gram"]);
}

fn a_dropped_qp_leaves_the_srq_s_entries_to_the_others(rig: &Rig) {
    let (mut srq, mut cq) = full_srq(rig, 4);
    let (mut survivor, _peer) = link(rig, &srq);
    for _ in 0..6 {
        let (mut sender, receiver) = link(rig, &srq);
        (0..3).for_each(|n| sender.send().inline(&[n]).unwrap());
        sender.finish();
        let qpn = receiver.qpn();
        drop(receiver);
        for (n, completion) in (0..).zip(take(&mut cq, 3)) {
            assert_eq!((completion.qpn(), contents(&completion)), (qpn, vec![n]));
            srq.receive(completion.id(), completion.into_buffer().unwrap()).unwrap();
        }
        cycle(&mut srq, &mut cq, &mut survivor, 5);
    }
    assert_eq!((srq.free(), srq.counters().flushed), (0, 0));
}

fn an_srq_s_buffers_come_back_after_its_last_qp(rig: &Rig) {
    let (srq, mut cq) = full_srq(rig, 5);
    let (mut sender, receiver) = link(rig, &srq);
    drop(srq);
    sender.send().inline(b"late").unwrap();
    sender.finish();
    assert_eq!(contents(&one(&mut cq)), b"late");
    rig.assert_idle(&mut cq);

    drop(receiver);
    let flushed = take(&mut cq, 4);
    assert_eq!(outcomes(&flushed), [1, 2, 3, 4].map(|id| (id, Some(Status::Flushed))));
    assert!(flushed.iter().all(|completion| completion.buffer().is_some()));
    rig.assert_idle(&mut cq);
    assert_eq!(cq.available(), cq.capacity());
}

fn an_srq_reports_when_it_runs_low(rig: &Rig) {
    let (srq, _cq) = full_srq(rig, 8);
    let (mut sender, _receiver) = link(rig, &srq);
    assert_error(srq.set_limit(9), ErrorKind::Limit, &["limit is 9"]);
    srq.set_limit(4).unwrap();
    (0..3).for_each(|_| sender.send().empty().unwrap());
    sender.finish();
    assert_eq!(rig.device.next_event(MOMENT).unwrap(), None);
    (0..3).for_each(|_| sender.send().empty().unwrap());
    sender.finish();
    rig.await_event(Event::SrqLimitReached(srq.id()));
}

fn every_buffer_survives_being_reposted_in_another_order(rig: &Rig) {
    let (mut srq, mut cq) = full_srq(rig, 7);
    let mut links = [link(rig, &srq), link(rig, &srq)];
    for round in 0..30 {
        let count = round % 7 + 1;
        (0..count).for_each(|n| links[n % 2].0.send().inline(&[(n % 2) as u8]).unwrap());
        links.iter_mut().for_each(|(sender, _)| sender.ring());
        for completion in take(&mut cq, count).into_iter().rev() {
            assert_eq!(completion.qpn(), links[usize::from(contents(&completion)[0])].1.qpn());
            srq.receive(completion.id(), completion.into_buffer().unwrap()).unwrap();
        }
        links.iter_mut().for_each(|(sender, _)| drop(sender.finish()));
    }
    drop((srq, links));
    let mut left: Vec<u64> = take(&mut cq, 7).iter().map(|completion| completion.id()).collect();
    left.sort_unstable();
    assert_eq!(left, Vec::from_iter(0..7));
}

fn a_qp_that_fails_on_an_srq_entry_gives_it_back(rig: &Rig) {
    let (mut srq, mut cq) = full_srq(rig, 3);
    let ((mut sender, mut receiver), (mut other, _peer)) = (link(rig, &srq), link(rig, &srq));
    for _ in 0..4 {
        sender.send().inline(&[0; 9]).unwrap();
        sender.ring();
        let failed = one(&mut cq);
        assert_eq!((status(&failed), failed.qpn()), (Some(Status::LocalLength), receiver.qpn()));
        assert_eq!(receiver.check().unwrap_err().failure(), failed.result().err());
        assert_eq!(status(&sender.one()), Some(Status::RemoteInvalidRequest));
        srq.receive(failed.id(), failed.into_buffer().unwrap()).unwrap();
        cycle(&mut srq, &mut cq, &mut other, 4);

        sender.reset().unwrap();
        receiver.reset().unwrap();
        connect(&mut sender, &mut receiver);
        cycle(&mut srq, &mut cq, &mut sender, 1);
    }
}
