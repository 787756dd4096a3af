//! Messages of several packets: ranges of a send buffer, and receives into ranges of a region.

use mlx5_direct::{PostError, QpState, Rc, Refused, SendBuffer, Status, Ud};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_message_is_sent_in_packets_resent_and_reassembled,
    a_send_buffer_is_in_flight_until_every_qp_is_done_with_it,
    a_range_that_is_refused_or_taken_back_is_not_in_flight,
    stopping_a_qp_ends_the_flight,
    a_failure_ends_the_flight_when_the_last_range_is_polled,
    a_send_buffer_that_is_dropped_in_flight_is_freed_later,
    a_region_that_is_dropped_waits_only_for_its_own_receives,
    a_receive_into_a_region_is_checked,
    opaque_memory_is_refused_where_a_message_may_arrive_inside_its_cqe,
);
cases!([direct, verbs]:
    a_send_buffer_drops_in_every_order_while_in_flight,
    a_region_waits_for_its_receive_on_an_srq,
);
cases!([direct]: a_message_inside_its_cqe_reaches_its_range);

fn message(rig: &Rig, contents: &[u8]) -> SendBuffer {
    rig.pd.send_buffer(rig.filled(contents))
}

fn a_message_is_sent_in_packets_resent_and_reassembled(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    let mut message = message(rig, &[0; 1000]);
    for seed in 0..3 {
        let (bytes, inbox) = (pattern(seed, 1000), rig.target(1000));
        message.get_mut().unwrap().copy_from_slice(&bytes);
        let packets = [0..400, 400..800, 800..1000, 400..800];
        for (id, range) in (0..).zip(packets.clone()) {
            b.receive_into(id, inbox.sink(range.clone()).unwrap()).unwrap();
            a.send().range(&mut message, range).unwrap();
        }
        assert!(message.is_in_flight() && message.get_mut().is_none());
        message = message.into_buffer().unwrap_err();
        assert_eq!(message[..], bytes, "it can be read meanwhile");
        assert!(a.finish().is_empty());
        let arrived = b.take(4);
        assert!(arrived.iter().map(|one| one.result()).eq(packets.map(|range| Ok(range.len()))));
        assert!(arrived.iter().all(|one| one.buffer().is_none()));
        assert_eq!((ids(&arrived), bytes_at(&inbox, 0, 1000)), (vec![0, 1, 2, 3], bytes));
    }

    let (mut ud, inbox) = (rig.end::<Ud>(|qp| qp), rig.target(64));
    let to = ud.destination(&ud.address()).unwrap();
    ud.receive_into(0, inbox.sink(..).unwrap()).unwrap();
    ud.send_to(&to).header(b"hdr").range(&mut message, 990..).unwrap();
    let mut all = ud.finish();
    assert_eq!(all.pop().unwrap_or_else(|| ud.one()).result(), Ok(13));
    assert_eq!(bytes_at(&inbox, 40, 13), [b"hdr", &message[990..]].concat());
    assert_eq!(message.into_buffer().unwrap().len(), 1000);
}

fn a_send_buffer_is_in_flight_until_every_qp_is_done_with_it(rig: &Rig) {
    let (mut message, target) = (message(rig, b"to all"), rig.target(8));
    let mut pairs: Vec<_> = (0..3).map(|_| rig.rc(|qp| qp)).collect();
    for index in [0, 1, 2, 0, 1, 2, 1] {
        pairs[index].0.write(target.remote()).range(&mut message, ..).unwrap();
    }
    for (a, _) in &mut pairs {
        assert!(message.is_in_flight());
        a.finish();
    }
    assert!(message.get_mut().is_some());

    // A later request, of another buffer, does not hold it back.
    let (a, mut other) = (&mut pairs[0].0, self::message(rig, b"other"));
    a.write(target.remote()).signaled(1).range(&mut message, ..).unwrap();
    a.write(target.remote()).range(&mut other, ..).unwrap();
    a.ring();
    rig.settle();
    assert!(message.is_in_flight(), "until it is polled");
    assert_eq!((a.one().id(), message.is_in_flight(), other.is_in_flight()), (1, false, true));
    a.finish();
}

fn a_range_that_is_refused_or_taken_back_is_not_in_flight(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp.send_depth(4));
    let (mut message, target) = (rig.pd.send_buffer(rig.buffer(64)), rig.target(8));
    message.get_mut().unwrap().extend_from_slice(&[7; 16]).unwrap();
    let to = target.remote();
    #[allow(clippy::reversed_empty_ranges)]
    for range in [0..17, 17..17, 9..8, 0..9] {
        let refused = a.write(to).range(&mut message, range);
        assert!(matches!(refused, Err(PostError::OutOfBounds { .. })), "{refused:?}");
    }
    let other = rig.device.protection_domain().unwrap();
    for (pd, owner) in [(&other, &other), (&rig.pd, &other), (&other, &rig.pd)] {
        let mut foreign = pd.send_buffer(owner.buffer(8).unwrap());
        assert_eq!(a.send().range(&mut foreign, ..), Err(PostError::WrongDomain));
        assert!(foreign.into_buffer().is_ok());
    }
    let chain = a.chain(|chain| {
        (0..5).try_for_each(|_| chain.write(to).range(&mut message, ..8)).map_err(Refused::from)
    });
    assert_eq!(chain.unwrap_err().error(), PostError::ChainTooLong);
    assert_eq!((message.is_in_flight(), a.send_outstanding()), (false, 0));

    // A chain that is taken back does not end an earlier flight.
    a.write(to).range(&mut message, ..8).unwrap();
    let chain = a.try_chain(|chain| {
        chain.write(to).range(&mut message, 8..).and(Err::<(), _>(PostError::Full))
    });
    assert!(chain.is_err() && message.is_in_flight());
    a.finish();
    assert_eq!((message.is_in_flight(), bytes_at(&target, 0, 8)), (false, vec![7; 8]));
}

fn stopping_a_qp_ends_the_flight(rig: &Rig) {
    let (mut message, (mut a, _b)) = (message(rig, b"never received"), rig.rc(|qp| qp));
    a.send().id(1).range(&mut message, ..).unwrap();
    a.ring();
    a.reset().unwrap();
    assert_eq!(outcomes(&a.take(1)), [(1, Some(Status::Flushed))]);
    assert!(!message.is_in_flight());

    let (End { mut qp, mut cq }, _b) = rig.rc(|qp| qp);
    qp.send().id(2).range(&mut message, ..).unwrap();
    qp.ring();
    drop(qp);
    assert!(!message.is_in_flight());
    assert_eq!(outcomes(&take(&mut cq, 1)), [(2, Some(Status::Flushed))]);

    // With its CQ gone, nothing could be polled.
    let (End { mut qp, cq }, _b) = rig.rc(|qp| qp);
    qp.send().range(&mut message, ..).unwrap();
    qp.ring();
    drop(cq);
    assert!(message.is_in_flight());
    drop(qp);
    assert!(message.get_mut().is_some());
}

fn a_failure_ends_the_flight_when_the_last_range_is_polled(rig: &Rig) {
    let (mut message, (mut a, mut b)) = (message(rig, b"again"), rig.rc(|qp| qp));
    let forged = rig.deregistered();
    (0..3).for_each(|id| a.write(forged).id(id).range(&mut message, ..).unwrap());
    a.ring();
    for status in [Status::RemoteAccess, Status::Flushed, Status::Flushed] {
        assert!(message.is_in_flight());
        assert_eq!(a.one().result().unwrap_err().status(), status);
    }
    assert_eq!(a.send().range(&mut message, ..), Err(PostError::WrongState(QpState::Failed)));
    message.get_mut().unwrap()[0] = b'A';

    a.reset().unwrap();
    b.reset().unwrap();
    connect(&mut a, &mut b);
    b.receive(0, rig.buffer(8)).unwrap();
    a.send().range(&mut message, ..).unwrap();
    assert!(message.is_in_flight());
    a.finish();
    assert_eq!((contents(&b.one()), message.is_in_flight()), (b"Again".to_vec(), false));
}

fn a_send_buffer_that_is_dropped_in_flight_is_freed_later(rig: &Rig) {
    let ((mut a, mut b), mut pool) = (rig.rc(|qp| qp), rig.pd.pool(8).build().unwrap());
    for mut buffer in [pool.get().unwrap(), rig.buffer(8)] {
        buffer.extend_from_slice(b"kept").unwrap();
        a.send().range(&mut rig.pd.send_buffer(buffer), ..).unwrap();
        b.receive(0, rig.buffer(8)).unwrap();
    }
    assert_eq!((rig.pd.reclaim(), pool.stats().free + 1), (2, pool.stats().buffers));
    a.finish();
    assert!(b.take(2).iter().all(|arrived| contents(arrived) == b"kept"));
    assert_eq!((rig.pd.reclaim(), pool.stats().free), (0, pool.stats().buffers));
}

fn a_send_buffer_drops_in_every_order_while_in_flight(rig: &Rig) {
    in_every_order(|| {
        let (pd, cq) = (rig.device.protection_domain().unwrap(), rig.cq(4));
        let mut qp = looped(pd.rc(&cq).send_depth(2).recv_depth(2));
        let mut message = pd.send_buffer(pd.buffer(8).unwrap());
        message.get_mut().unwrap().set_len(8).unwrap();
        qp.send().range(&mut message, ..).unwrap();
        qp.ring();
        [Box::new(pd), Box::new(cq), Box::new(qp), Box::new(message)]
    });
}

fn a_region_that_is_dropped_waits_only_for_its_own_receives(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    for id in 0..2 {
        b.receive_into(id, rig.target(8).sink(..).unwrap()).unwrap();
    }
    assert_eq!(rig.pd.reclaim(), 2);
    a.send().inline(b"in time").unwrap();
    a.finish();
    assert_eq!((b.one().result(), rig.pd.reclaim()), (Ok(7), 1));
    b.abort().unwrap();
    assert_eq!((status(&b.one()), rig.pd.reclaim()), (Some(Status::Flushed), 0));
}

fn a_region_waits_for_its_receive_on_an_srq(rig: &Rig) {
    let mut cq = rig.cq(16);
    let mut srq = rig.pd.srq(&cq).depth(4).build().unwrap();
    let mut qp = looped(rig.pd.rc(&cq).send_depth(8).srq(&srq));
    for id in 0..2 {
        srq.receive_into(id, rig.target(8).sink(..).unwrap()).unwrap();
    }
    qp.send().inline(b"shared").unwrap();
    qp.ring();
    assert_eq!((one(&mut cq).result(), rig.pd.reclaim()), (Ok(6), 1));
    drop(srq);
    assert_eq!(rig.pd.reclaim(), 1, "its QP can still receive");
    drop(qp);
    while cq.poll(drop) > 0 {}
    assert_eq!(rig.pd.reclaim(), 0);
}

fn a_receive_into_a_region_is_checked(rig: &Rig) {
    let ((mut a, mut b), inbox) = (rig.rc(|qp| qp.recv_depth(1)), rig.target(16));
    let foreign = rig.device.protection_domain().unwrap().shared(vec![0; 8], Default::default());
    assert_eq!(b.receive_into(0, foreign.unwrap().sink(..).unwrap()), Err(PostError::WrongDomain));
    b.receive_into(1, inbox.sink(4..8).unwrap()).unwrap();
    assert_eq!(b.receive_into(2, inbox.sink(8..).unwrap()), Err(PostError::Full));
    a.send().inline(b"large").unwrap();
    a.ring();
    let failed = b.one();
    assert_eq!((failed.id(), failed.result().is_err()), (1, true));
    assert_eq!([bytes_at(&inbox, 0, 4), bytes_at(&inbox, 8, 4)], [[0; 4]; 2]);
}

#[allow(unsafe_code)]
fn opaque_memory_is_refused_where_a_message_may_arrive_inside_its_cqe(rig: &Rig) {
    let inbox = rig.target(8);
    let handle = std::ptr::NonNull::new(inbox.as_raw()).unwrap();
    // SAFETY: the original is dropped last, and is never lent as a slice.
    let opaque = unsafe { rig.pd.adopt_region(handle, inbox.iova()) }.unwrap();
    let (mut a, mut b) = rig.rc(|qp| qp);
    b.receive_into(0, opaque.sink(2..).unwrap()).unwrap();
    a.send().inline(b"opaque").unwrap();
    a.finish();
    assert_eq!((b.one().result(), bytes_at(&inbox, 2, 6)), (Ok(6), b"opaque".to_vec()));

    let mut srq = rig.pd.srq(&a.cq).build().unwrap();
    let (mut qp, sink) = (rig.end::<Rc>(|qp| qp.scatter_to_cqe(true)), || opaque.sink(..).unwrap());
    for posted in [qp.receive_into(0, sink()), srq.receive_into(0, sink())] {
        match rig.variant {
            Variant::Direct => assert_mentions(posted.unwrap_err(), &["scatter-to-CQE", "SRQ"]),
            _ => posted.unwrap(),
        }
    }
}

fn a_message_inside_its_cqe_reaches_its_range(rig: &Rig) {
    let (mut a, mut b) = rig.pair::<Rc>(|qp| qp.scatter_to_cqe(true).recv_sges(2));
    let inbox = rig.target(16);
    b.receive_into(0, inbox.sink(3..9).unwrap()).unwrap();
    b.receive_into(1, rig.target(8).sink(..).unwrap()).unwrap();
    (0..2).for_each(|_| a.send().inline(b"small").unwrap());
    a.finish();
    assert_eq!((ids(&b.take(2)), rig.nic().stats().scattered_cqes), (vec![0, 1], 2));
    assert_eq!(bytes_at(&inbox, 2, 7), b"\0small\0");
}
