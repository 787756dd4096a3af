//! The CQ sizes that verbs programs use, and CQs whose caller keeps count.

#![allow(unsafe_code)]

use mlx5_direct::{CompletionQueue, Error, ErrorKind, PostError, QueuePair, Rc, Status};
use mlx5_testkit::driver::application::{BareCq, BareQp};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_cq_of_501_takes_a_qp_of_1_and_500,
    a_refusal_names_the_smallest_cq_that_fits,
    an_adopted_qp_shrinks_to_fit_its_adopted_cq,
    the_refusal_of_an_adopted_qp_names_a_cq_that_fits,
    deep_queues_share_a_small_unchecked_cq,
);
cases!([direct, verbs]: a_full_adopted_cq_holds_when_its_handler_refills_it);

/// Fills both queues, and has every request fail.
fn assert_holds_every_flush(qp: &mut QueuePair<Rc>, cq: &mut CompletionQueue, rig: &Rig) {
    let (limits, forged) = (qp.limits(), rig.deregistered());
    qp.connect(&qp.address()).unwrap();
    (0..limits.recv_depth).for_each(|_| qp.receive_empty(0).unwrap());
    (0..limits.send_depth).for_each(|_| qp.write(forged).inline(b"x").unwrap());
    assert_eq!(
        (qp.receive_empty(0), qp.nop().post()),
        (Err(PostError::Full), Err(PostError::Full))
    );
    qp.ring();
    rig.settle();
    let all = take(cq, limits.send_depth + limits.recv_depth);
    assert!(all.iter().all(|completion| completion.result().is_err()));
    rig.assert_idle(cq);
}

fn a_cq_of_501_takes_a_qp_of_1_and_500(rig: &Rig) {
    let mut cq = rig.cq(501);
    let mut qp = rig.pd.rc(&cq).send_depth(1).recv_depth(500).build().unwrap();
    assert_eq!((qp.limits().send_depth, qp.limits().recv_depth, cq.available()), (1, 500, 0));
    assert_holds_every_flush(&mut qp, &mut cq, rig);
}

#[track_caller]
fn size_named_in(error: Error) -> usize {
    assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
    let text = error.to_string();
    let before = text.rsplit_once(" entries").unwrap().0;
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

fn a_refusal_names_the_smallest_cq_that_fits(rig: &Rig) {
    type Make = fn(&Rig, &CompletionQueue) -> Result<(), Error>;
    let makes: [Make; 3] = [
        |rig, cq| rig.pd.rc(cq).send_depth(30).recv_depth(25).build().map(drop),
        |rig, cq| rig.pd.rc(rig.cq(128)).recv_cq(cq).recv_depth(55).build().map(drop),
        |rig, cq| rig.pd.srq(cq).depth(55).build().map(drop),
    ];
    for make in makes {
        let beside_another = |entries| {
            let cq = rig.cq(entries);
            let _other = rig.pd.rc(&cq).send_depth(4).recv_depth(4).build().unwrap();
            make(rig, &cq)
        };
        assert_eq!(
            [10, 62].map(|entries| size_named_in(beside_another(entries).unwrap_err())),
            [63; 2]
        );
        beside_another(63).unwrap();
    }
}

/// Adopts a CQ and a QP that C made with these sizes.
fn adopted<V>(
    rig: &Rig,
    entries: usize,
    depths: [u32; 2],
    body: impl FnOnce(Result<QueuePair<Rc>, Error>, &mut CompletionQueue) -> V,
) -> V {
    let bare_cq = BareCq::new(rig, entries);
    // SAFETY: the CQ is fresh, and is destroyed last.
    let mut cq = unsafe { rig.device.cq_builder().adopt(bare_cq.0) }.unwrap();
    let bare_qp = BareQp::new(rig, &cq, &cq, depths, 1);
    // SAFETY: the QP is fresh, and `body` drops what drives it.
    body(unsafe { rig.pd.rc(&cq).adopt(bare_qp.qp) }, &mut cq)
}

fn an_adopted_qp_shrinks_to_fit_its_adopted_cq(rig: &Rig) {
    for (entries, usable, [sends, receives]) in
        [(501, 493, [1, 500]), (200, 196, [100, 100]), (254, 250, [127, 127])]
    {
        adopted(rig, entries, [sends, receives], |qp, cq| {
            let mut qp = qp.unwrap();
            let depths = [qp.limits().send_depth, qp.limits().recv_depth];
            assert!(2 * depths[0] > sends as usize && 2 * depths[1] > receives as usize);
            assert!(cq.capacity() >= usable, "{} of {entries} entries", cq.capacity());
            if sends == 1 {
                assert!(depths[1] >= 500, "{depths:?}");
            }
            assert_holds_every_flush(&mut qp, cq, rig);
        });
    }
}

fn the_refusal_of_an_adopted_qp_names_a_cq_that_fits(rig: &Rig) {
    let entries = adopted(rig, 15, [64, 64], |qp, _| size_named_in(qp.unwrap_err()));
    adopted(rig, entries, [64, 64], |qp, cq| assert_holds_every_flush(&mut qp.unwrap(), cq, rig));
}

/// Slots are freed before the device hears that their CQEs were read.
fn a_full_adopted_cq_holds_when_its_handler_refills_it(rig: &Rig) {
    adopted(rig, 127, [128, 0], |qp, cq| {
        let mut qp = qp.unwrap();
        qp.connect(&qp.address()).unwrap();
        assert_eq!(cq.available(), 0);
        let (depth, mut next) = (qp.limits().send_depth as u64, 0);
        (0..depth).for_each(|id| qp.nop().signaled(id).post().unwrap());
        qp.ring();
        while next < 300 {
            poll_some(cq, |completion| {
                assert_eq!(ids(&[completion]), [next]);
                qp.nop().signaled(next + depth).post().unwrap();
                qp.ring();
                rig.settle();
                next += 1;
            });
        }
    });
}

fn deep_queues_share_a_small_unchecked_cq(rig: &Rig) {
    // SAFETY: each QP has at most one CQE of its caller's and two of the driver's unpolled, and none
    // fails. Dropping a QP with no send outstanding may flush its one receive.
    let mut cq = unsafe { rig.device.cq_builder().unchecked() }.build(12).unwrap();
    let (_srq, target) = (rig.pd.srq(&cq).depth(100).build().unwrap(), rig.target(8));
    let mut qps = [(); 4].map(|()| looped(rig.pd.rc(&cq).send_depth(32).recv_depth(32)));
    for round in 0..5 {
        for qp in &mut qps {
            assert_eq!(qp.send_free(), 32);
            (0..31).for_each(|_| qp.write(target.remote()).inline(b"quiet").unwrap());
            qp.write(target.remote()).signaled(round).empty().unwrap();
            assert_eq!(qp.nop().post(), Err(PostError::Full));
            qp.ring();
        }
        assert_eq!(ids(&take(&mut cq, 4)), [round; 4]);
    }
    assert!(cq.counters().cqes <= 5 * 12, "unsignalled requests stay so");

    qps.iter_mut().for_each(|qp| qp.receive_empty(7).unwrap());
    drop(qps);
    assert_eq!(outcomes(&take(&mut cq, 4)), [(7, Some(Status::Flushed)); 4]);
    rig.assert_idle(&mut cq);
    assert_eq!(cq.available(), 12);
}
