//! DC: one initiator, any number of targets.

use mlx5_direct::{
    Address, Dc, Destination, Error, ErrorKind, Mtu, Operation, PostError, PostSend, QpBuilder,
    QpState, RemoteRegion, Route, Status,
};
use mlx5_emulator::{Emulator, Fault, LinkLayer};
use mlx5_testkit::driver::*;

cases!([direct]:
    every_operation_reaches_a_target,
    every_operation_reaches_a_target_on_roce = every_operation_reaches_a_target
        on Emulator::new().link_layer(LinkLayer::Roce),
    every_operation_survives_loss = every_operation_reaches_a_target on Emulator::new().seed(3).loss(0.2),
    one_initiator_serves_many_targets_across_the_rings_end on Emulator::new().devices(2),
    many_initiators_share_a_target_and_a_destination,
    a_wrong_key_fails_only_that_initiator_which_recovers,
    a_target_that_is_gone_fails_only_that_initiator_which_recovers,
    a_refused_access_fails_the_initiator_and_not_the_target,
    a_send_waits_for_a_receive_or_fails_without_rnr_retries,
    a_lost_acknowledgement_repeats_no_atomic,
    a_read_has_room_for_27_sges,
    the_default_read_depth_fits = every_operation_reaches_a_target on Emulator::new().dc_read_depth(4),
    a_read_depth_above_that_of_dc_is_named on Emulator::new().dc_read_depth(4),
    a_chain_to_several_targets_is_taken_whole_or_not_at_all,
    one_function_posts_to_an_initiator_and_to_its_chain,
    a_destination_may_be_dropped_before_the_ring,
    an_address_carries_its_key_as_text_and_as_bytes,
    targets_on_one_port_share_an_address_handle,
    a_target_of_a_smaller_mtu_is_refused on Emulator::new().devices(2).device_mtu(1, 1024),
    bad_settings_are_refused,
    a_destination_of_another_domain_is_refused,
    a_message_that_was_acknowledged_survives_its_targets_drop,
    everything_drops_in_every_order_with_work_in_flight,
);

const FLUSHED: Option<Status> = Some(Status::Flushed);

/// An initiator that soon gives up on a silent target.
pub(super) fn initiator(rig: &Rig) -> End<Dc> {
    rig.end(impatient)
}

fn impatient(builder: QpBuilder<Dc>) -> QpBuilder<Dc> {
    builder.ack_timeout(8)
}

fn every_operation_reaches_a_target(rig: &Rig) {
    let (mut a, mut server, memory) = (initiator(rig), DcServer::new(rig), rig.target(16384));
    let (to, remote, long) = (server.destination(&a), memory.remote(), pattern(1, 10_000));
    assert_eq!(a.state(), QpState::Ready);
    server.srq.refill([(1, rig.buffer(10_000)), (2, rig.buffer(8)), (3, rig.buffer(8))]).unwrap();

    a.to(&to).send().buffer(rig.filled(&long)).unwrap();
    a.to(&to).send().immediate(7).inline(b"short").unwrap();
    a.to(&to).write(remote.at(64)).header(b"v1").buffer(rig.filled(&long)).unwrap();
    a.to(&to).write(remote).immediate(8).inline(&40u64.to_ne_bytes()).unwrap();
    a.to(&to).fetch_add(remote, 2).into_buffer(rig.buffer(8)).unwrap();
    a.to(&to).compare_swap(remote, 42, 5).into_buffer(rig.buffer(8)).unwrap();
    a.to(&to).read(remote.at(66)).into_buffer(rig.buffer(10_000), 10_000).unwrap();
    a.to(&to).nop().signaled(9).post().unwrap();
    let done = a.finish();

    use Operation::*;
    let operations: Vec<_> = done.iter().map(|completion| completion.operation()).collect();
    assert_eq!(operations, [Send, Write, FetchAdd, CompareSwap, Read, Nop]);
    assert_eq!((done[2].fetched(), done[3].fetched()), (Some(40), Some(42)));
    assert_eq!((contents(&done[4]), memory.load_acquire(0)), (long.clone(), Ok(5)));
    let got = take(&mut server.cq, 3);
    assert_eq!(
        (ids(&got), contents(&got[0]), contents(&got[1])),
        (vec![1, 2, 3], long, b"short".into())
    );
    assert_eq!(got.iter().map(|got| got.immediate()).collect::<Vec<_>>(), [None, Some(7), Some(8)]);
    assert_eq!((got[2].operation(), got[2].result()), (ReceiveWrite, Ok(8)));
    rig.assert_idle(&mut server.cq);
}

fn one_initiator_serves_many_targets_across_the_rings_end(rig: &Rig) {
    let (far, mut a) = (rig.second(), rig.end::<Dc>(|qp| qp.send_depth(5).max_inline(200)));
    let mut servers: Vec<_> =
        (0..12).map(|n| DcServer::new(if n % 2 == 0 { rig } else { &far })).collect();
    let destinations: Vec<_> = servers.iter().map(|server| server.destination(&a)).collect();
    // WQEs of 1 to 5 blocks start at every place in the ring.
    for len in 0..=200 {
        let (n, message) = (len % 12, pattern(len as u64, len));
        servers[n].srq.receive(len as u64, [rig, &far][n % 2].buffer(200)).unwrap();
        a.to(&destinations[n]).send().inline(&message).unwrap();
        a.finish();
        let got = one(&mut servers[n].cq);
        assert_eq!((got.id(), contents(&got)), (len as u64, message));
    }
    servers.iter_mut().for_each(|server| rig.assert_idle(&mut server.cq));
}

fn many_initiators_share_a_target_and_a_destination(rig: &Rig) {
    let (server, counter) = (DcServer::new(rig), rig.target(8));
    let mut all: Vec<_> = (0..8).map(|_| initiator(rig)).collect();
    let to = server.destination(&all[0]);
    for a in &mut all {
        for _ in 0..10 {
            a.to(&to).fetch_add(counter.remote(), 1).into_buffer(rig.buffer(8)).unwrap();
        }
        a.ring();
    }
    let mut tickets: Vec<_> =
        all.iter_mut().flat_map(End::finish).map(|done| done.fetched()).collect();
    tickets.sort();
    assert!(tickets.into_iter().eq((0..80).map(Some)));
}

/// Sends a good request, one to `bad` and another good one, and then recovers.
#[track_caller]
fn assert_fails_alone(rig: &Rig, server: &mut DcServer, bad: Address) -> Error {
    let (mut a, mut bystander) = (initiator(rig), initiator(rig));
    let (good, bad, memory) = (server.destination(&a), a.destination(&bad).unwrap(), rig.target(3));
    for (id, to) in (0..).zip([&good, &bad, &good]) {
        a.to(to).write(memory.remote().at(id)).id(id).buffer(rig.filled(&[1])).unwrap();
    }
    a.ring();
    let done = a.take(3);
    let failure = done[1].result().unwrap_err().status();
    assert_eq!(outcomes(&done), [(0, None), (1, Some(failure)), (2, FLUSHED)]);
    assert_eq!(bytes_at(&memory, 0, 3), [1, 0, 0]);
    assert!(done.iter().all(|completion| completion.buffer().is_some()));
    assert_eq!(a.to(&good).send().empty(), Err(PostError::WrongState(QpState::Failed)));
    let error = a.check().unwrap_err();

    server.assert_receives_from(&mut bystander);
    a.reset().unwrap();
    assert_eq!(a.state(), QpState::Ready);
    a.to(&good).write(memory.remote()).inline(b"new").unwrap();
    server.assert_receives_from(&mut a);
    assert_eq!(bytes_at(&memory, 0, 3), b"new");
    error
}

fn a_wrong_key_fails_only_that_initiator_which_recovers(rig: &Rig) {
    let mut server = DcServer::new(rig);
    let address = server.target.address();
    // Each half of the key counts.
    for bit in [0, 63] {
        let wrong = address.with_dc_key(address.dc_key() ^ 1 << bit);
        assert_mentions(assert_fails_alone(rig, &mut server, wrong), &["write 1", "DC key"]);
    }
}

fn a_target_that_is_gone_fails_only_that_initiator_which_recovers(rig: &Rig) {
    let (mut server, gone) = (DcServer::new(rig), DcServer::new(rig).target.address());
    let error = assert_fails_alone(rig, &mut server, gone);
    assert_eq!(error.failure().unwrap().status(), Status::RetryExceeded);
}

fn a_refused_access_fails_the_initiator_and_not_the_target(rig: &Rig) {
    let (mut a, mut server) = (initiator(rig), DcServer::new(rig));
    let to = server.destination(&a);
    a.to(&to).write(rig.deregistered()).id(1).inline(b"x").unwrap();
    a.ring();
    assert_eq!(outcomes(&a.take(1)), [(1, Some(Status::RemoteAccess))]);
    server.assert_receives_from(&mut initiator(rig));
}

fn a_send_waits_for_a_receive_or_fails_without_rnr_retries(rig: &Rig) {
    let (mut patient, mut hasty) = (initiator(rig), rig.end::<Dc>(|qp| qp.rnr_retries(0)));
    let mut server = DcServer::new(rig);
    for (a, byte) in [(&mut patient, 1), (&mut hasty, 2)] {
        let to = server.destination(a);
        a.to(&to).send().signaled(0).inline(&[byte]).unwrap();
        a.ring();
    }
    assert_eq!(status(&hasty.one()), Some(Status::RnrRetryExceeded));
    server.srq.refill([(0, rig.buffer(8)), (1, rig.buffer(8))]).unwrap();
    assert_eq!((ids(&patient.finish()), contents(&one(&mut server.cq))), (vec![0], vec![1]));
    rig.assert_idle(&mut server.cq);
}

fn a_lost_acknowledgement_repeats_no_atomic(rig: &Rig) {
    let (mut a, server, counter) = (initiator(rig), DcServer::new(rig), rig.target(8));
    let to = server.destination(&a);
    rig.nic().inject(a.qpn(), 0, Fault::LoseAck);
    a.to(&to).fetch_add(counter.remote(), 1).into_buffer(rig.buffer(8)).unwrap();
    assert_eq!((a.finish()[0].fetched(), counter.load_acquire(0)), (Some(0), Ok(1)));
}

fn a_chain_to_several_targets_is_taken_whole_or_not_at_all(rig: &Rig) {
    let (mut a, mut servers) = (initiator(rig), [DcServer::new(rig), DcServer::new(rig)]);
    let [first, second] = [0, 1].map(|n| servers[n].destination(&a));
    servers.iter_mut().for_each(|server| server.srq.receive(0, rig.buffer(8)).unwrap());
    let mut post = |one: &[u8], other: &[u8]| {
        a.chain(|chain| {
            chain.to(&first).send().inline(one)?;
            Ok(chain.to(&second).send().inline(other)?)
        })
    };
    let refused = post(b"never", &[0; 2000]).unwrap_err();
    assert!(matches!(refused.error(), PostError::InlineTooLong { len: 2000, .. }), "{refused}");
    post(b"one", b"other").unwrap();
    a.finish();
    assert_eq!(
        servers.each_mut().map(|server| contents(&one(&mut server.cq))),
        [&b"one"[..], b"other"]
    );
}

fn one_function_posts_to_an_initiator_and_to_its_chain(rig: &Rig) {
    fn post(
        queue: &mut impl PostSend<Dc>,
        to: &Destination<Dc>,
        at: RemoteRegion,
    ) -> Result<(), PostError> {
        queue.to(to).write(at).inline(b"dc")
    }
    let (mut a, server, memory) = (initiator(rig), DcServer::new(rig), rig.target(4));
    let to = server.destination(&a);
    post(&mut a.qp, &to, memory.remote()).unwrap();
    a.try_chain(|chain| post(chain, &to, memory.remote().at(2))).unwrap();
    a.finish();
    assert_eq!(bytes_at(&memory, 0, 4), b"dcdc");
}

fn a_destination_may_be_dropped_before_the_ring(rig: &Rig) {
    let (mut a, server, memory) = (initiator(rig), DcServer::new(rig), rig.target(8));
    let to = server.destination(&a);
    a.to(&to).write(memory.remote()).inline(b"dropped!").unwrap();
    drop(to);
    a.finish();
    assert_eq!(bytes_at(&memory, 0, 8), b"dropped!");
}

fn an_address_carries_its_key_as_text_and_as_bytes(rig: &Rig) {
    let server = DcServer::new(rig);
    for key in [0, 1, u64::MAX, 0x0102_0304_0506_0708] {
        let target = rig.pd.dc_target(&server.srq).key(key).build().unwrap();
        let (address, mut a) = (target.address(), initiator(rig));
        assert_eq!(address.dc_key(), key);
        assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
        let to = a.destination(&address.to_string().parse().unwrap()).unwrap();
        a.to(&to).write(RemoteRegion::new(0, 0, 0)).empty().unwrap();
        a.finish();
    }
    assert_ne!(server.target.address().dc_key(), DcServer::new(rig).target.address().dc_key());
}

fn targets_on_one_port_share_an_address_handle(rig: &Rig) {
    let (mut a, first, mut second) = (initiator(rig), DcServer::new(rig), DcServer::new(rig));
    let base = first.destination(&a);
    let handles = rig.nic().stats().objects.ahs;
    let to = base.with_dc_target(&second.target.address()).unwrap();
    assert_eq!((to.address(), rig.nic().stats().objects.ahs), (second.target.address(), handles));
    second.srq.receive(0, rig.buffer(8)).unwrap();
    a.to(&to).send().inline(b"second").unwrap();
    a.finish();
    assert_eq!(contents(&one(&mut second.cq)), b"second");
    let elsewhere = second.target.address().with_lid(77);
    assert_error(base.with_dc_target(&elsewhere), ErrorKind::InvalidInput, &["not on the port"]);
}

fn a_target_of_a_smaller_mtu_is_refused(rig: &Rig) {
    let far = rig.second();
    let (mut server, long) = (DcServer::new(&far), pattern(1, 3000));
    let (address, parts) = (server.target.address(), ["MTU 1024", "4096 bytes"]);
    assert_error(initiator(rig).destination(&address), ErrorKind::InvalidInput, &parts);
    let port = rig.pd.destination(Route::new(), &address).unwrap();
    assert_error(port.with_dc_target(&address), ErrorKind::InvalidInput, &parts);

    let mut a = rig.end::<Dc>(|qp| qp.route(Route::new().mtu(Mtu::B1024)));
    let to = server.destination(&a);
    server.srq.receive(0, far.buffer(3000)).unwrap();
    a.to(&to).send().buffer(rig.filled(&long)).unwrap();
    a.finish();
    assert_eq!(contents(&one(&mut server.cq)), long);
}

fn bad_settings_are_refused(rig: &Rig) {
    let (server, other) = (DcServer::new(rig), rig.again());
    let invalid = ErrorKind::InvalidInput;
    assert_error(rig.pd.dc(&server.cq).srq(&server.srq).build(), invalid, &["DC", "SRQ"]);
    assert_error(other.pd.dc_target(&server.srq).build(), invalid, &["another protection domain"]);
    let builder = rig.pd.dc_target(&server.srq);
    assert_error(builder.clone().rnr_timer(32).build(), ErrorKind::Limit, &["rnr_timer", "31"]);
    assert_error(builder.route(Route::new().port(9)).build(), ErrorKind::NotFound, &["port 9"]);
    let refused = initiator(rig).receive(0, rig.buffer(8)).unwrap_err();
    assert!(refused.into_buffer().is_some());
}

fn a_destination_of_another_domain_is_refused(rig: &Rig) {
    let (other, server) = (rig.again(), DcServer::new(rig));
    let (mut a, to) = (initiator(rig), server.destination(&initiator(&other)));
    assert_eq!(a.to(&to).send().empty(), Err(PostError::WrongDomain));
}

fn a_message_that_was_acknowledged_survives_its_targets_drop(rig: &Rig) {
    let (mut a, mut server) = (initiator(rig), DcServer::new(rig));
    let to = server.destination(&a);
    server.srq.refill([(1, rig.buffer(8)), (2, rig.buffer(8))]).unwrap();
    a.to(&to).send().inline(b"first").unwrap();
    a.finish();

    server.target = rig.pd.dc_target(&server.srq).build().unwrap();
    let to = server.destination(&a);
    a.to(&to).send().inline(b"second").unwrap();
    a.finish();
    assert!(take(&mut server.cq, 2).iter().map(contents).eq([&b"first"[..], b"second"]));
    assert_eq!(server.srq.free(), server.srq.depth());
    rig.assert_idle(&mut server.cq);
}

fn everything_drops_in_every_order_with_work_in_flight(rig: &Rig) {
    in_every_order(|| {
        let (End { mut qp, cq }, mut server) = (initiator(rig), DcServer::new(rig));
        let to = qp.destination(&server.target.address()).unwrap();
        server.srq.receive(0, rig.buffer(8)).unwrap();
        // The second finds no receive, and stays in flight.
        (0..2).for_each(|_| qp.to(&to).send().buffer(rig.filled(b"x")).unwrap());
        qp.ring();
        let DcServer { target, srq, cq: far_cq } = server;
        [Box::new((qp, to)), Box::new(cq), Box::new(target), Box::new(srq), Box::new(far_cq)]
    });
}

fn a_read_has_room_for_27_sges(rig: &Rig) {
    let (server, target) = (DcServer::new(rig), rig.target(64));
    let mut a = rig.end::<Dc>(|qp| qp.send_sges(30));
    let to = server.destination(&a);
    let refused = a.to(&to).read(target.remote()).into_buffer(rig.list(&[1; 28]), 28).unwrap_err();
    assert_eq!(refused.error(), PostError::TooManySges { count: 28, max: 27 });
    a.to(&to).read(target.remote()).into_buffer(rig.list(&[1; 27]), 27).unwrap();
    assert_eq!(contents(&a.finish()[0]), [0; 27]);
}

fn a_read_depth_above_that_of_dc_is_named(rig: &Rig) {
    let build = |depth| rig.pd.dc(rig.cq(256)).read_depth(depth).build();
    assert_error(build(5), ErrorKind::Limit, &["read_depth is 5", "DC on mlx5_0", "at most 4"]);
    build(3).unwrap().reset().unwrap();
}
