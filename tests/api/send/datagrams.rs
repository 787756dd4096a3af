//! UD: destinations, the 40 bytes of GRH, and the MTU.

use mlx5_direct::{ErrorKind, Mtu, PostError, QpState, Route, Status, Ud};
use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_datagram_tells_its_sender_and_can_be_answered,
    one_slice_goes_to_many_peers,
    the_payload_excludes_the_grh_and_stops_at_the_mtu,
    the_smaller_mtu_of_two_ends_is_the_limit,
    a_datagram_with_the_wrong_qkey_is_dropped,
    a_destination_may_be_dropped_before_the_ring,
    a_compact_destination_keeps_its_handle_only_on_verbs,
    a_reset_makes_a_datagram_qp_ready_again,
);
cases!([direct, verbs]:
    a_receive_without_room_for_the_grh_fails_with_a_length_error,
    a_datagram_with_a_grh_on_infiniband_can_be_answered,
    a_qkey_with_bit_31_stands_for_the_senders_own,
    a_nop_has_an_address_vector on Emulator::new().cautious(true),
    junk_before_an_ipv4_header_is_ignored = a_datagram_tells_its_sender_and_can_be_answered
        on Emulator::new().link_layer(LinkLayer::Roce),
    every_kind_of_roce_gid_can_be_answered on Emulator::new().link_layer(LinkLayer::Roce).devices(2),
);

fn ends(rig: &Rig, route: Route) -> (End<Ud>, End<Ud>) {
    (rig.end(|qp| qp.route(route)), rig.end(|qp| qp.route(route)))
}

fn a_datagram_tells_its_sender_and_can_be_answered(rig: &Rig) {
    let (a, b) = ends(rig, Route::new());
    ask_and_answer((rig, a), (rig, b), rig.device.port(1).unwrap().needs_grh);
}

fn a_datagram_with_a_grh_on_infiniband_can_be_answered(rig: &Rig) {
    let (a, b) = ends(rig, Route::new().gid_index(0));
    ask_and_answer((rig, a), (rig, b), true);
}

fn every_kind_of_roce_gid_can_be_answered(rig: &Rig) {
    let far = rig.second();
    for index in 0..4 {
        let end = |rig: &Rig| rig.end(|qp| qp.route(Route::new().gid_index(index)));
        ask_and_answer((rig, end(rig)), (&far, end(&far)), true);
    }
}

fn ask_and_answer((near, mut a): (&Rig, End<Ud>), (far, mut b): (&Rig, End<Ud>), has_grh: bool) {
    assert_eq!(a.state(), QpState::Ready);
    a.receive(1, near.buffer(64)).unwrap();
    b.receive(2, far.buffer(64)).unwrap();
    let to = a.destination(&b.address()).unwrap();
    assert_eq!(to.address(), b.address());
    a.send_to(&to).immediate(7).inline(b"question").unwrap();
    a.ring();

    let question = b.one();
    assert_eq!((question.result(), question.immediate()), (Ok(8), Some(7)));
    assert_eq!(contents(&question), b"question");
    assert_eq!(question.buffer().unwrap().headroom().len(), 40);
    let (sender, reply) = (question.sender().unwrap(), question.reply_address().unwrap());
    assert_eq!((sender.qpn, sender.has_grh), (a.qpn(), has_grh));
    assert_eq!(reply.gid(), a.address().gid().filter(|_| has_grh));

    let back = b.destination(&reply).unwrap();
    b.send_to(&back).buffer(question.into_buffer().unwrap()).unwrap();
    b.finish();
    let answer = a.one();
    assert_eq!((contents(&answer), answer.immediate()), (b"question".to_vec(), None));
}

fn one_slice_goes_to_many_peers(rig: &Rig) {
    let (mut a, source) = (rig.end::<Ud>(|qp| qp), rig.frozen(&pattern(0, 1000)));
    let mut peers: Vec<End<Ud>> = (1..4).map(|qkey| rig.end(|qp| qp.qkey(qkey))).collect();
    for peer in &mut peers {
        peer.receive(0, rig.buffer(1040)).unwrap();
        let to = rig.pd.destination(Route::new(), &peer.address()).unwrap();
        a.send_to(&to).gather(&[source.slice(..).unwrap()]).unwrap();
    }
    a.finish();
    peers.iter_mut().for_each(|peer| assert_eq!(contents(&peer.one()), source[..]));
}

fn the_payload_excludes_the_grh_and_stops_at_the_mtu(rig: &Rig) {
    let (mut a, mut b) = ends(rig, Route::new().mtu(Mtu::B1024));
    let (to, bytes) = (a.destination(&b.address()).unwrap(), pattern(1, 1025));
    let above = PostError::AboveMtu { len: 1025, mtu: 1024 };
    assert_eq!(a.send_to(&to).buffer(rig.filled(&bytes)).unwrap_err().error(), above);
    let with_header = a.send_to(&to).header(b"x").buffer(rig.filled(&bytes[1..]));
    assert_eq!(with_header.unwrap_err().error(), above);

    b.refill([(0, rig.buffer(1064)), (1, rig.buffer(40))]).unwrap();
    a.send_to(&to).buffer(rig.filled(&bytes[..1024])).unwrap();
    a.send_to(&to).empty().unwrap();
    a.finish();
    let got = b.take(2);
    assert_eq!((got[0].result(), got[1].result()), (Ok(1024), Ok(0)));
    assert_eq!(contents(&got[0]), bytes[..1024]);
}

fn a_receive_without_room_for_the_grh_fails_with_a_length_error(rig: &Rig) {
    let (mut a, mut b) = ends(rig, Route::new().mtu(Mtu::B1024));
    let to = a.destination(&b.address()).unwrap();
    b.receive(5, rig.buffer(1024)).unwrap();
    a.send_to(&to).buffer(rig.filled(&[1; 1024])).unwrap();
    a.finish();
    let short = b.one();
    assert_eq!((short.id(), status(&short)), (5, Some(Status::LocalLength)));
    assert_mentions(short.result().unwrap_err(), &["40 bytes"]);
    assert!(short.into_buffer().unwrap().is_empty());
}

fn the_smaller_mtu_of_two_ends_is_the_limit(rig: &Rig) {
    let mut a = rig.end::<Ud>(|qp| qp.max_inline(300));
    let small = rig.end::<Ud>(|qp| qp.route(Route::new().mtu(Mtu::B256)));
    let to = a.destination(&small.address()).unwrap();
    assert_eq!(a.send_to(&to).inline(&[0; 257]), Err(PostError::AboveMtu { len: 257, mtu: 256 }));
}

fn a_datagram_with_the_wrong_qkey_is_dropped(rig: &Rig) {
    let (mut a, mut b) = (rig.end::<Ud>(|qp| qp), rig.end::<Ud>(|qp| qp.qkey(42)));
    b.receive(0, rig.buffer(64)).unwrap();
    for (address, bytes) in [(b.address().with_qkey(43), b"wrong"), (b.address(), b"right")] {
        let to = a.destination(&address).unwrap();
        a.send_to(&to).inline(bytes).unwrap();
    }
    a.finish();
    assert_eq!(contents(&b.one()), b"right");
}

fn a_destination_may_be_dropped_before_the_ring(rig: &Rig) {
    let (mut a, mut b) = ends(rig, Route::new());
    b.refill((0..).zip(rig.pd.buffers(20, 64).unwrap())).unwrap();
    for n in 0..20 {
        let to = a.destination(&b.address()).unwrap();
        a.send_to(&to).inline(&[n]).unwrap();
    }
    a.finish();
    assert_eq!(b.take(20).iter().flat_map(contents).collect::<Vec<_>>(), Vec::from_iter(0..20));
}

fn a_compact_destination_keeps_its_handle_only_on_verbs(rig: &Rig) {
    let (mut a, mut b) = ends(rig, Route::new());
    b.receive(1, rig.buffer(64)).unwrap();
    let to = a.destination(&b.address()).unwrap().compact();
    assert_eq!(to.as_raw().is_null(), rig.variant == Variant::Direct);
    a.send_to(&to).inline(b"small").unwrap();
    a.finish();
    assert_eq!(contents(&b.take(1)[0]), b"small");
}

fn a_reset_makes_a_datagram_qp_ready_again(rig: &Rig) {
    let (mut a, mut b) = ends(rig, Route::new());
    b.receive(1, rig.buffer(64)).unwrap();
    a.reset().unwrap();
    b.reset().unwrap();
    assert_eq!(outcomes(&b.take(1)), [(1, Some(Status::Flushed))]);
    ask_and_answer((rig, a), (rig, b), rig.variant == Variant::SoftRoce);
}

fn a_qkey_with_bit_31_stands_for_the_senders_own(rig: &Rig) {
    let mut a = rig.end::<Ud>(|qp| qp);
    let controlled = a.destination(&a.address().with_qkey(0x8001_0000));
    assert_error(controlled, ErrorKind::InvalidInput, &["Q_Key 0x80010000", "bit 31"]);
    let to = a.destination(&a.address().with_qkey(1 << 31)).unwrap();
    a.receive(1, rig.buffer(40)).unwrap();
    a.send_to(&to).empty().unwrap();
    a.ring();
    assert_eq!(ids(&a.take(1)), [1]);
    let controlled = rig.pd.ud(rig.cq(256)).qkey(0x8001_0000).build();
    assert_error(controlled, ErrorKind::Os, &["bit 31", "CAP_NET_RAW"]);
}

fn a_nop_has_an_address_vector(rig: &Rig) {
    let mut a = rig.end::<Ud>(|qp| qp);
    rig.nic().pause();
    a.nop().post().unwrap();
    a.signal_tail().unwrap();
    let sizes: Vec<_> = a.outstanding_wqes().iter().map(|wqe| ctrl(wqe).ds()).collect();
    assert_eq!(sizes, [4, 4]);
    rig.nic().resume();
    assert!(a.finish().is_empty());
}
