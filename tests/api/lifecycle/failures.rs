//! Failure as data, asynchronous events, and coming back from both.

#![allow(unsafe_code)]

use std::time::Duration;

use mlx5_direct::{
    Access, Error, ErrorKind, Event, Memory, Operation, QpState, Rc, Sge, Status, Ud,
};
use mlx5_emulator::{Emulator, Fault};
use mlx5_testkit::driver::application::{State, query_path};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    the_first_cause_is_kept_apart_from_the_flushes_and_every_buffer_comes_back,
    remote_access_is_off_unless_asked_for,
    a_short_receive_fails_both_ends,
    a_send_that_beats_the_receive_fails_without_rnr_retries,
    a_send_that_beats_the_receive_is_delivered_once_with_rnr_retries,
    a_peer_that_is_gone_ends_in_retry_exceeded,
    one_dead_qp_does_not_stop_a_shared_cq,
    an_abort_flushes_what_was_rung_and_what_was_not,
    a_failed_connection_can_be_reset_and_made_again,
    old_requests_that_are_polled_after_a_reset_do_not_fail_the_new_connection,
    waiting_for_an_event_times_out,
);
cases!([direct, verbs]:
    lost_traffic_fails_the_first_unsignalled_write_and_spares_the_other_qp,
    a_bad_local_key_is_a_local_protection_error,
    a_datagram_qp_recovers_from_a_send_error,
    a_flush_that_is_polled_first_does_not_hide_the_cause,
    a_responder_hears_of_an_access_violation,
    port_events_arrive_through_the_descriptor,
    a_qp_that_the_device_fails_raises_an_event_and_flushes,
    a_dead_device_gives_every_buffer_back on Emulator::new().devices(2),
    a_lost_acknowledgement_repeats_nothing,
    a_lossy_link_delivers_each_message_once_in_order
        on Emulator::new().seed(1).loss(0.05).duplication(0.05).reordering(0.05),
);

const FLUSHED: Option<Status> = Some(Status::Flushed);

/// Drains a QP that must fail, and returns the completions and the error.
#[track_caller]
fn drain_failing<T>(end: &mut End<T>) -> (Vec<mlx5_direct::Completion>, Error) {
    let mut all = Vec::new();
    let error = end.qp.drain(&mut end.cq, PATIENCE, |completion| all.push(completion)).unwrap_err();
    assert_eq!((error.kind(), end.state()), (ErrorKind::Failed, QpState::Failed), "{error}");
    (all, error)
}

fn the_first_cause_is_kept_apart_from_the_flushes_and_every_buffer_comes_back(rig: &Rig) {
    let ((mut a, b), target) = (rig.rc(|qp| qp), rig.target(8));
    a.receive(9, rig.buffer(8)).unwrap();
    a.write(target.remote()).id(1).buffer(rig.filled(b"good")).unwrap();
    a.write(rig.deregistered()).id(2).buffer(rig.filled(b"bad")).unwrap();
    a.read(target.remote()).id(3).into_buffer(rig.buffer(8), 8).unwrap();
    a.send().signaled(4).inline(b"never").unwrap();
    a.ring();

    let (receives, sends): (Vec<_>, Vec<_>) =
        a.take(5).into_iter().partition(|completion| completion.operation().is_receive());
    let denied = Some(Status::RemoteAccess);
    assert_eq!(outcomes(&sends), [(1, None), (2, denied), (3, FLUSHED), (4, FLUSHED)]);
    assert_eq!(outcomes(&receives), [(9, FLUSHED)]);
    let back: Vec<_> = sends.iter().chain(&receives).map(|c| c.buffer().map(|b| &b[..])).collect();
    assert_eq!(back, [Some(&b"good"[..]), Some(b"bad"), Some(b""), None, Some(b"")]);

    let (failure, error) = (sends[1].result().unwrap_err(), a.check().unwrap_err());
    assert_eq!((failure.id(), failure.qpn(), failure.operation()), (2, a.qpn(), Operation::Write));
    assert_eq!((failure.syndrome(), error.failure()), (0x13, Some(failure)));
    assert_eq!(failure.vendor_syndrome() == 0, rig.variant == Variant::SoftRoce);
    let (near, far) = (format!("QP {:#x}", a.qpn()), format!("to QP {:#x}", b.qpn()));
    assert_mentions(
        error,
        &["write 2", &near, &far, "syndrome 0x13", "vendor", "remote key is stale"],
    );
    let counters = a.send_counters();
    assert_eq!((counters.completed, counters.failed, counters.flushed), (4, 1, 2));
    rig.assert_idle(&mut a.cq);
}

fn remote_access_is_off_unless_asked_for(rig: &Rig) {
    let flags = [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC];
    for needed in flags {
        for granted in [Access::default(), Access::from_iter(flags) - needed] {
            let (mut a, _b) = rig.rc(|qp| qp);
            let region = rig.pd.shared(Memory::zeroed(8).unwrap(), granted).unwrap();
            let (remote, buffer) = (region.remote(), rig.filled(&[1; 8]));
            match needed {
                Access::REMOTE_WRITE => a.write(remote).buffer(buffer).unwrap(),
                Access::REMOTE_READ => a.read(remote).into_buffer(buffer, 8).unwrap(),
                _ => a.fetch_add(remote, 1).into_buffer(buffer).unwrap(),
            }
            let (done, _) = drain_failing(&mut a);
            assert_eq!((status(&done[0]), done[0].fetched()), (Some(Status::RemoteAccess), None));
            assert_eq!(region.load_acquire(0), Ok(0));
        }
    }
}

fn a_short_receive_fails_both_ends(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    (1..3).for_each(|id| b.receive(id, rig.buffer(8)).unwrap());
    a.send().signaled(1).inline(&[0; 9]).unwrap();
    // Soft-RoCE takes this for a malformed receive.
    let (sender, receiver) = match rig.variant {
        Variant::SoftRoce => (Status::RemoteOperation, Status::LocalQpOperation),
        _ => (Status::RemoteInvalidRequest, Status::LocalLength),
    };
    assert_eq!(outcomes(&drain_failing(&mut a).0), [(1, Some(sender))]);
    assert_eq!(outcomes(&b.take(2)), [(1, Some(receiver)), (2, FLUSHED)]);
    assert_eq!(b.check().unwrap_err().failure().unwrap().status(), receiver);
}

fn a_send_that_beats_the_receive_fails_without_rnr_retries(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp.rnr_retries(0));
    a.send().signaled(1).inline(&[1; 8]).unwrap();
    let (done, error) = drain_failing(&mut a);
    assert_eq!(outcomes(&done), [(1, Some(Status::RnrRetryExceeded))]);
    assert_mentions(error, &["no receive", "rnr_retries"]);
}

fn a_send_that_beats_the_receive_is_delivered_once_with_rnr_retries(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    a.send().signaled(1).inline(&[1; 8]).unwrap();
    let waited = a.qp.drain(&mut a.cq, Duration::from_millis(50), |early| panic!("{early:?}"));
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
    (0..2).for_each(|id| b.receive(id, rig.buffer(8)).unwrap());
    assert_eq!((ids(&a.finish()), contents(&b.one())), (vec![1], vec![1; 8]));
    rig.assert_idle(&mut b.cq);
}

fn a_peer_that_is_gone_ends_in_retry_exceeded(rig: &Rig) {
    let (mut a, b) = rig.rc(|qp| qp.ack_timeout(10).retries(1));
    drop(b);
    a.send().signaled(1).empty().unwrap();
    let (done, error) = drain_failing(&mut a);
    assert_eq!(outcomes(&done), [(1, Some(Status::RetryExceeded))]);
    assert_mentions(error, &["peer is gone"]);
}

fn lost_traffic_fails_the_first_unsignalled_write_and_spares_the_other_qp(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp.ack_timeout(14).retries(7)), rig.target(8));
    let mut other = looped(rig.pd.rc(&a.cq));
    rig.nic().drop_traffic(a.qpn(), true);
    (1..4).for_each(|id| a.write(target.remote()).id(id).inline(b"lost").unwrap());
    a.write(target.remote()).signaled(4).inline(b"lost").unwrap();
    a.ring();
    rig.nic().advance(Duration::from_secs(10));

    let (done, error) = drain_failing(&mut a);
    let expected = [(1, Some(Status::RetryExceeded)), (2, FLUSHED), (3, FLUSHED), (4, FLUSHED)];
    assert_eq!(outcomes(&done), expected);
    let failure = error.failure().unwrap();
    assert_eq!((failure.id(), failure.qpn(), failure.syndrome()), (1, a.qpn(), 0x15));

    other.write(target.remote()).signaled(5).inline(b"kept").unwrap();
    other.ring();
    assert_eq!((ids(&a.take(1)), bytes_at(&target, 0, 4)), (vec![5], b"kept".to_vec()));
}

fn one_dead_qp_does_not_stop_a_shared_cq(rig: &Rig) {
    let (mut cq, target, forged) = (rig.cq(1024), rig.target(8), rig.deregistered());
    let [mut dead, mut live] = [(); 2].map(|()| looped(rig.pd.rc(&cq)));
    for id in 0..20 {
        dead.write(forged).signaled(id).inline(b"x").unwrap();
        live.write(target.remote()).signaled(id).inline(b"x").unwrap();
        if id % 5 == 4 {
            dead.ring();
            live.ring();
        }
    }
    let (good, bad): (Vec<_>, Vec<_>) =
        take(&mut cq, 40).into_iter().partition(|c| c.qpn() == live.qpn());
    assert_eq!(ids(&good), Vec::from_iter(0..20));
    assert!((0..).zip(&bad).all(|(id, c)| c.id() == id && c.result().is_err()));
    assert_eq!((dead.state(), live.state()), (QpState::Failed, QpState::Ready));
}

fn a_bad_local_key_is_a_local_protection_error(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp), rig.target(8));
    let past_the_end = Sge::new(target.iova() + 1, 8, target.lkey());
    // SAFETY: the device refuses the range, and so never touches it.
    unsafe { a.write(target.remote()).signaled(1).gather_raw(&[past_the_end]) }.unwrap();
    assert_eq!(outcomes(&drain_failing(&mut a).0), [(1, Some(Status::LocalProtection))]);
}

/// Such an error stops only the send queue, so the receive comes back with the reset.
fn a_datagram_qp_recovers_from_a_send_error(rig: &Rig) {
    let mut a = rig.end::<Ud>(|qp| qp);
    let to = a.destination(&a.address()).unwrap();
    a.receive(1, rig.buffer(64)).unwrap();
    // SAFETY: the device refuses the key, and so touches nothing.
    unsafe { a.send_to(&to).id(2).gather_raw(&[Sge::new(4096, 8, 0xdead)]) }.unwrap();
    a.send_to(&to).signaled(3).empty().unwrap();
    assert_eq!(
        outcomes(&drain_failing(&mut a).0),
        [(2, Some(Status::LocalProtection)), (3, FLUSHED)]
    );

    a.reset().unwrap();
    a.receive(4, rig.buffer(64)).unwrap();
    a.send_to(&to).empty().unwrap();
    a.ring();
    assert_eq!(outcomes(&a.take(2)), [(1, FLUSHED), (4, None)]);
}

fn a_flush_that_is_polled_first_does_not_hide_the_cause(rig: &Rig) {
    let mut receives = rig.cq(256);
    let (mut a, _b) = rig.rc(|qp| qp.recv_cq(&receives));
    a.receive_empty(1).unwrap();
    a.write(rig.deregistered()).signaled(2).inline(b"x").unwrap();
    a.ring();
    assert_eq!(outcomes(&take(&mut receives, 1)), [(1, FLUSHED)]);
    assert_eq!(a.state(), QpState::Failed);
    assert_eq!(drain_failing(&mut a).1.failure().unwrap().status(), Status::RemoteAccess);
}

fn an_abort_flushes_what_was_rung_and_what_was_not(rig: &Rig) {
    let (mut a, _b) = rig.rc(|qp| qp);
    a.receive(1, rig.buffer(8)).unwrap();
    // The peer has no receive, so this one stays in flight.
    a.send().id(2).buffer(rig.filled(b"rung")).unwrap();
    a.ring();
    a.send().id(3).inline(b"not rung").unwrap();
    a.abort().unwrap();
    a.abort().unwrap();
    a.ring();

    let mut done = outcomes(&a.take(3));
    done.sort_by_key(|&(id, _)| id);
    assert_eq!(done, [(1, FLUSHED), (2, FLUSHED), (3, FLUSHED)]);
    assert_error(a.check(), ErrorKind::Failed, &["was aborted", "reset"]);
    assert_eq!((a.send_outstanding(), a.recv_outstanding()), (0, 0));
    rig.assert_idle(&mut a.cq);
}

fn a_failed_connection_can_be_reset_and_made_again(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(4).recv_depth(4));
    for round in 1..6 {
        (0..round).for_each(|_| a.assert_reaches(&mut b));
        a.write(rig.deregistered()).signaled(1).inline(b"x").unwrap();
        drain_failing(&mut a);
        let old = a.address();
        a.reset().unwrap();
        b.reset().unwrap();
        assert_eq!(
            (a.state(), a.qpn(), a.check().is_ok()),
            (QpState::Unconnected, old.qpn(), true)
        );
        assert_ne!(a.address().psn(), old.psn());
        connect(&mut a, &mut b);
    }
    b.assert_reaches(&mut a);
}

fn old_requests_that_are_polled_after_a_reset_do_not_fail_the_new_connection(rig: &Rig) {
    let ((mut a, mut b), target) = (rig.rc(|qp| qp), rig.target(8));
    a.write(target.remote()).signaled(1).inline(b"x").unwrap();
    a.write(rig.deregistered()).signaled(2).inline(b"x").unwrap();
    a.write(target.remote()).signaled(3).inline(b"x").unwrap();
    a.ring();
    eventually(|| (query_path(&a).state == State::Error as u32).then_some(()));
    rig.settle();
    a.reset().unwrap();
    b.reset().unwrap();
    connect(&mut a, &mut b);

    // These have the WQE counters of the old ones.
    (4..7).for_each(|id| a.write(target.remote()).signaled(id).inline(b"y").unwrap());
    let old = [(1, None), (2, Some(Status::RemoteAccess)), (3, FLUSHED)];
    assert_eq!(outcomes(&a.finish()), [old, [4, 5, 6].map(|id| (id, None))].concat());
    assert_eq!(a.state(), QpState::Ready);
    rig.assert_idle(&mut a.cq);
}

fn waiting_for_an_event_times_out(rig: &Rig) {
    assert_eq!(rig.device.next_event(Duration::ZERO).unwrap(), None);
    assert_eq!(rig.device.next_event(MOMENT).unwrap(), None);
    assert!(!is_readable(rig.device.event_fd().unwrap(), Duration::ZERO));
}

fn a_responder_hears_of_an_access_violation(rig: &Rig) {
    let (mut a, b) = rig.rc(|qp| qp);
    a.write(rig.deregistered()).inline(b"x").unwrap();
    a.ring();
    rig.await_event(Event::QpAccessViolation(b.qpn()));
}

fn port_events_arrive_through_the_descriptor(rig: &Rig) {
    let fd = rig.device.event_fd().unwrap();
    rig.nic().link_down(0);
    rig.nic().link_up(0);
    for event in [Event::PortDown(1), Event::PortActive(1)] {
        assert!(is_readable(fd, PATIENCE));
        assert_eq!(rig.device.next_event(Duration::MAX).unwrap(), Some(event));
    }
    assert!(!is_readable(fd, Duration::ZERO));
}

fn a_qp_that_the_device_fails_raises_an_event_and_flushes(rig: &Rig) {
    let (mut a, b) = rig.rc(|qp| qp);
    a.receive(1, rig.buffer(8)).unwrap();
    rig.nic().fail_qp(a.qpn());
    rig.await_event(Event::QpFailed(a.qpn()));
    assert_eq!((outcomes(&a.take(1)), a.state()), (vec![(1, FLUSHED)], QpState::Failed));

    // An event that nobody has read must not hold up the drop.
    rig.nic().fail_qp(b.qpn());
    drop(b);
}

fn a_dead_device_gives_every_buffer_back(rig: &Rig) {
    let far = rig.second();
    let mut pool = far.pd.pool(8).chunk(4).build().unwrap();
    let (mut a, b) = far.rc(|qp| qp);
    assert_eq!(a.refill_from(&mut pool, 2).unwrap(), 2);
    a.send().buffer(pool.get().unwrap()).unwrap();
    a.ring();
    a.send().buffer(pool.get().unwrap()).unwrap();
    rig.nic().fail_device(1);
    far.await_event(Event::DeviceFailed);

    assert!(a.reset().is_err() && far.pd.rc(&a.cq).build().is_err());
    let End { qp, mut cq } = a;
    drop((qp, b));
    assert!(take(&mut cq, 4).iter().all(|completion| status(completion) == FLUSHED));
    assert_eq!(pool.stats().free, 4);
}

fn a_lost_acknowledgement_repeats_nothing(rig: &Rig) {
    let ((mut a, _b), target) = (rig.rc(|qp| qp.ack_timeout(8)), rig.target(8));
    rig.nic().inject(a.qpn(), 1, Fault::LoseAck);
    (0..3).for_each(|_| a.fetch_add(target.remote(), 1).into_buffer(rig.buffer(8)).unwrap());
    assert_eq!(a.finish().iter().map(|c| c.fetched().unwrap()).collect::<Vec<_>>(), [0, 1, 2]);
    assert_eq!((target.load_acquire(0), rig.nic().stats().dropped), (Ok(3), 1));
}

fn a_lossy_link_delivers_each_message_once_in_order(rig: &Rig) {
    let (mut a, mut b) = rig.pair::<Rc>(|qp| qp.ack_timeout(8));
    b.refill((0..).zip(rig.pd.buffers(128, 8).unwrap())).unwrap();
    (0..120).for_each(|n| a.send().inline(&[n]).unwrap());
    a.finish();
    assert_eq!(b.take(120).iter().flat_map(contents).collect::<Vec<_>>(), Vec::from_iter(0..120));
    assert!(rig.nic().stats().dropped > 0);
    rig.assert_idle(&mut b.cq);
}
