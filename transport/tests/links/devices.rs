//! Devices and machines that are short of something.

use mlx5_direct::Route;
use mlx5_emulator::{Emulator, Gid, LinkLayer};
use mlx5_transport::ErrorKind;
use mlx5_transport::links::{Event, Link, Worker};

use crate::support::*;

fn roce() -> Emulator {
    Emulator::new().link_layer(LinkLayer::Roce).devices(2)
}

cases!(remote:
    on_the_second_port = both_ways_work on Emulator::new().ports(2).down_port(1),
    on_a_port_that_needs_a_grh = both_ways_work on Emulator::new().grh_required(true),
    a_worker_takes_new_peers_after_a_flap on roce(),
    a_worker_keeps_its_port on Emulator::new().ports(2).down_port(1),
    a_peer_of_another_ip_version_is_refused on roce(),
    with_one_routable_gid = both_ways_work
        on Emulator::new().link_layer(LinkLayer::Roce).routable_gids([3]),
    without_write_combining = both_ways_work on Emulator::new().write_combining(false),
    a_receiver_out_of_locked_memory_loses_nothing on Emulator::new().memlock_limit(3 << 20),
);
cases!([rc, dc, ud]: more_messages_than_the_rings_counters_hold);
cases!([ud]:
    a_bond_without_dc_targets_takes_another_link on roce().bond(true),
    a_port_without_roce_is_named on roce().without_roce(0).without_roce(1),
    a_worker_rings_one_register,
    too_little_locked_memory_is_named on Emulator::new().memlock_limit(64 << 10),
    too_little_inline_room_is_named_or_passed_by on Emulator::new().max_wqe_size(256),
);

fn both_ways_work(rig: &Rig) {
    exchange(&mut rig.pair());
}

fn exchange(pair: &mut Pair) {
    let (ab, ba, payload) = (pair.ab, pair.ba, pattern(1, 96));
    pair.a.send_short(ab, 1, 2, &payload).unwrap();
    pair.b().send(ba, 3, 4, &payload).unwrap();
    pair.until(|a, b| !a.seen.messages.is_empty() && !b.seen.messages.is_empty());
    assert_eq!(pair.a.seen.messages, [(ab, 3, 4, payload.clone())]);
    assert_eq!(pair.b().seen.messages, [(ba, 1, 2, payload)]);
}

fn a_worker_takes_new_peers_after_a_flap(rig: &Rig) {
    let node =
        |device, route| Node::new(rig.builder().route(route).build(&rig.pd_on(device)).unwrap());
    let (default, named) = (node(0, Route::new()), node(0, Route::new().gid_index(3)));
    rig.nic().set_gid(0, 1, 3, None);
    rig.nic().set_gid(0, 1, 6, Some(Gid::Ipv4V2));
    exchange(&mut Pair::connect(default, Some(node(1, Route::new()))));
    exchange(&mut Pair::connect(node(1, Route::new()), Some(named)));
}

fn a_worker_keeps_its_port(rig: &Rig) {
    let a = rig.node(rig.builder());
    rig.nic().set_port(0, 1, true);
    exchange(&mut Pair::connect(a, Some(rig.node(rig.builder()))));
}

fn a_peer_of_another_ip_version_is_refused(rig: &Rig) {
    let mut a = rig.node(rig.builder());
    let mut b = rig.node(rig.builder().route(Route::new().gid_index(1)));
    for error in [a.connect(&b.address()).unwrap_err(), b.connect(&a.address()).unwrap_err()] {
        let text = error.to_string();
        assert!(text.contains("IPv4") && text.contains("IPv6"), "{text}");
    }
}

fn a_bond_without_dc_targets_takes_another_link(rig: &Rig) {
    let node = || rig.node(rig.builder().links(&[Link::Dc, Link::Ud]));
    let mut pair = Pair::connect(node(), Some(node()));
    assert_eq!((pair.a.has_link(Link::Dc), pair.a.link(pair.ab)), (false, Some(Link::Ud)));
    exchange(&mut pair);
}

fn a_port_without_roce_is_named(rig: &Rig) {
    let error = Worker::builder().build(&rig.pd_on(0)).unwrap_err();
    assert!(error.to_string().contains("RoCE is off"), "{error}");
}

fn a_worker_rings_one_register(rig: &Rig) {
    let mut a = rig.node(Worker::builder());
    let peers: Vec<_> =
        (0..4).map(|_| rig.builder().links(&[Link::Rc]).build(a.pd()).unwrap()).collect();
    let before = rig.nic().stats().objects.uars;
    peers.iter().for_each(|peer| _ = a.connect(&peer.address()).unwrap());
    assert_eq!(rig.nic().stats().objects.uars, before);
    // The context's own page, and those for five registers and for the probe of DC.
    assert!(before <= 5, "{before} pages");
}

fn too_little_locked_memory_is_named(rig: &Rig) {
    let error = Worker::builder().build(&rig.pd_on(0)).unwrap_err();
    let is_named = error.to_string().contains("RLIMIT_MEMLOCK is 65536 bytes");
    assert!(error.kind() == ErrorKind::OutOfMemory && is_named, "{error:?}");
}

fn a_receiver_out_of_locked_memory_loses_nothing(rig: &Rig) {
    const MESSAGES: u64 = 1000;
    let Pair { mut a, b, ab, .. } = rig.pair_of(rig.builder().max_rc(1).recv_depth(16));
    let (mut b, mut kept, mut headers) = (b.unwrap(), Vec::new(), Vec::new());
    (0..MESSAGES).for_each(|header| a.send(ab, 1, header, &[]).unwrap());
    run(|| {
        let work = b.progress(|_, event| {
            let Event::Message(message) = event else { panic!("{event:?}") };
            headers.push(message.header());
            kept.push(message.keep());
        });
        (b.counters().starved > 0, work + a.step())
    });
    kept.into_iter().for_each(|buffer| b.release(buffer));
    let rest = MESSAGES as usize - headers.len();
    run_all(&mut [&mut a, &mut b], |nodes| nodes[1].seen.messages.len() >= rest);
    assert!(headers.into_iter().chain(b.seen.headers()).eq(0..MESSAGES));
}

fn too_little_inline_room_is_named_or_passed_by(rig: &Rig) {
    let error = rig.builder().links(&[Link::Dc]).build(&rig.pd_on(0)).unwrap_err();
    assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("inline"), "{error:?}");
    let node = || rig.node(rig.builder().links(&[Link::Rc, Link::Ud]));
    let pair = Pair::connect(node(), Some(node()));
    assert_eq!(pair.a.link(pair.ab), Some(Link::Ud));
}

fn more_messages_than_the_rings_counters_hold(rig: &Rig) {
    const MESSAGES: u64 = 70_000;
    let Pair { mut a, b, ab, .. } = rig.pair();
    let (mut b, mut sent, mut arrived) = (b.unwrap(), 0_u64, 0);
    // Of one block and of two or three.
    let payload = |header: u64| &[0x5a; 96][..if header.is_multiple_of(3) { 96 } else { 8 }];
    run(|| {
        while sent < MESSAGES && a.send_short(ab, 1, sent, payload(sent)).is_ok() {
            sent += 1;
        }
        let work = b.progress(|_, event| {
            let Event::Message(message) = event else { panic!("{event:?}") };
            assert_eq!((message.header(), message.payload()), (arrived, payload(arrived)));
            arrived += 1;
        });
        (arrived == MESSAGES, work + a.step())
    });
}
