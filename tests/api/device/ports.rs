//! Ports as real machines have them: GIDs that move, RoCE off, a bond, two ports, and a GRH on
//! InfiniBand.

use std::net::Ipv6Addr;

use mlx5_direct::{
    Address, Dc, Device, ErrorKind, Ethernet, Feature, Flow, Rc, Route, Transport, Uc, Ud,
};
use mlx5_emulator::Gid::{self, *};
use mlx5_emulator::{Atomics, Emulator};
use mlx5_testkit::driver::application::query_path;
use mlx5_testkit::driver::tag_matching::{EXACT, sides};
use mlx5_testkit::driver::*;
use mlx5_testkit::frames::Frame;

fn dual_stack() -> Emulator {
    ethernet().gids([(1, LinkLocalV2), (3, Ipv4V2), (5, Ipv6V2)])
}

fn second_port() -> Emulator {
    Emulator::new().ports(2).down_port(1)
}

cases!([direct, verbs]:
    a_qp_follows_its_gid_to_another_index on ethernet(),
    another_gid_at_the_old_index_is_not_taken on ethernet(),
    a_gid_that_is_gone_is_named_and_awaited on ethernet(),
    a_pinned_route_keeps_its_port_and_gid on ethernet().ports(2).down_port(1),
    ends_of_different_ip_versions_are_refused on dual_stack(),
    a_datagram_takes_a_gid_that_suits_its_peer on dual_stack(),
    a_port_without_roce_carries_frames_and_nothing_else on ethernet().without_roce(0).without_roce(1),
    the_default_device_has_rdma on ethernet().without_roce(0),
    the_default_port_has_rdma on ethernet().ports(2),
    frames_take_the_port_that_is_ethernet
        on Setup::answering("first-port-infiniband").on(ethernet().ports(2)),
    a_sparse_gid_table = all_transports_work
        on ethernet().gids([(2, LinkLocalV1), (77, Ipv4V1), (255, Ipv4V2)]),
    only_ipv6 = all_transports_work on ethernet().gids([(1, LinkLocalV2), (6, Ipv6V2)]),
    the_second_port = all_transports_work on second_port(),
    the_second_roce_port = all_transports_work on ethernet().ports(2).down_port(1),
    a_port_that_needs_a_grh = all_transports_work on Emulator::new().grh_required(true),
    the_two_ports_of_a_device_reach_each_other on Emulator::new().ports(2),
);
cases!([direct]:
    dc_goes_on_after_a_flap on ethernet(),
    a_bond_without_targets_has_no_dc on ethernet().bond(true),
    the_probes_run_on_the_second_port on second_port().atomics(Atomics::BigEndian).cross_channel(true),
    the_probes_run_with_a_grh on Emulator::new().grh_required(true).cross_channel(true),
    a_probe_whose_loopback_is_lost_is_no_answer on ethernet().routable_gids([0]),
);

/// Moves the first device's default GID from index 3 to 6.
fn flap(rig: &Rig) {
    set_gid(rig, 3, None);
    set_gid(rig, 6, Some(Ipv4V2));
}

fn set_gid(rig: &Rig, index: u8, gid: Option<Gid>) {
    rig.nic().set_gid(0, 1, index, gid);
}

fn on<T: Transport>(rig: &Rig, route: Route) -> End<T> {
    rig.end(|qp| qp.route(route))
}

/// Sends a datagram, and returns the GID that it came from.
#[track_caller]
fn send_datagram(rig: &Rig, a: &mut End<Ud>, b: &mut End<Ud>) -> Option<Ipv6Addr> {
    let to = a.destination(&b.address()).unwrap();
    b.receive(0, rig.buffer(64)).unwrap();
    a.send_to(&to).inline(b"x").unwrap();
    a.finish();
    b.one().reply_address().unwrap().gid()
}

fn a_qp_follows_its_gid_to_another_index(rig: &Rig) {
    let far = rig.second();
    let ends = [Route::new(), Route::new().gid_index(3)].map(|route| {
        let (mut old, mut peer) = (on::<Rc>(rig, route), far.end(|qp| qp));
        connect(&mut old, &mut peer);
        (old, on::<Rc>(rig, route), on::<Ud>(rig, route))
    });
    flap(rig);
    for (mut old, unconnected, mut datagrams) in ends {
        old.reset().unwrap();
        for mut end in [old, unconnected] {
            let mut peer = far.end(|qp| qp);
            connect(&mut end, &mut peer);
            assert_eq!(query_path(&end).gid_index, 6);
            end.assert_reaches(&mut peer);
            peer.assert_reaches(&mut end);
        }
        let source = send_datagram(&far, &mut datagrams, &mut far.end(|qp| qp));
        assert_eq!(source, datagrams.address().gid());
        datagrams.nop().signaled(1).post().unwrap();
        assert_eq!(ids(&datagrams.finish()), [1]);
    }
}

fn another_gid_at_the_old_index_is_not_taken(rig: &Rig) {
    let far = rig.second();
    let (mut a, mut b) = (on::<Rc>(rig, Route::new().gid_index(3)), far.end(|qp| qp));
    set_gid(rig, 2, None);
    flap(rig);
    set_gid(rig, 3, Some(Ipv4V1));
    connect(&mut a, &mut b);
    assert_eq!(query_path(&a).gid_index, 6);
    a.assert_reaches(&mut b);
}

fn a_gid_that_is_gone_is_named_and_awaited(rig: &Rig) {
    let far = rig.second();
    let (mut a, mut b) = (rig.end::<Rc>(|qp| qp), far.end(|qp| qp));
    set_gid(rig, 3, None);
    a.reset().unwrap();
    let parts = ["no longer has", "192.0.2.1", "interface"];
    assert_error(a.connect(&b.address()), ErrorKind::NotFound, &parts);
    set_gid(rig, 6, Some(Ipv4V2));
    connect(&mut a, &mut b);
    a.assert_reaches(&mut b);
}

fn a_pinned_route_keeps_its_port_and_gid(rig: &Rig) {
    let route = Route::new().pin(&rig.device).unwrap();
    let gid = on::<Rc>(rig, route).address().gid();
    rig.nic().set_port(0, 1, true);
    rig.nic().set_gid(0, 2, 3, None);
    rig.nic().set_gid(0, 2, 6, Some(Ipv4V2));
    assert_ne!(on::<Rc>(rig, Route::new()).address().gid(), gid);
    assert_eq!(on::<Rc>(rig, route).address().gid(), gid);
}

fn dc_goes_on_after_a_flap(rig: &Rig) {
    let (far, old) = (rig.second(), DcServer::new(rig));
    let mut initiator = on::<Dc>(rig, Route::new().gid_index(3));
    assert!(!old.target.is_stale());
    flap(rig);
    assert!(old.target.is_stale());
    initiator.reset().unwrap();
    DcServer::new(&far).assert_receives_from(&mut initiator);
    DcServer::new(rig).assert_receives_from(&mut far.end(|qp| qp));
}

fn ends_of_different_ip_versions_are_refused(rig: &Rig) {
    let (far, index) = (rig.second(), |index| Route::new().gid_index(index));
    for (routes, parts) in [
        ([Route::new(), index(5)], ["IPv4", "global IPv6"]),
        ([index(3), index(1)], ["IPv4", "link-local IPv6"]),
    ] {
        let (mut a, mut b) = (on::<Rc>(rig, routes[0]), on::<Rc>(&far, routes[1]));
        assert_error(a.connect(&b.address()), ErrorKind::InvalidInput, &parts);
        assert_error(b.connect(&a.address()), ErrorKind::InvalidInput, &parts);
        let datagrams = on::<Ud>(&far, routes[1]);
        assert_error(datagrams.destination(&a.address()), ErrorKind::InvalidInput, &parts);
    }
    // A global and a link-local GID may work on one link.
    mlx5_testkit::driver::connect(&mut on::<Rc>(rig, index(5)), &mut on::<Rc>(&far, index(1)));
    let peer = on::<Uc>(&far, index(5)).address();
    let connect = || rig.end::<Uc>(|qp| qp).connect(&peer).unwrap_err();
    assert_mentions(connect(), &["use GID index 5 (2001:db8::1, RoCE v2) here"]);
    set_gid(rig, 5, None);
    assert_mentions(connect(), &["this port has no such GID"]);
}

fn a_datagram_takes_a_gid_that_suits_its_peer(rig: &Rig) {
    let (far, mut a) = (rig.second(), rig.end::<Ud>(|qp| qp));
    for entry in rig.device.port(1).unwrap().gids {
        let mut b = on(&far, Route::new().gid_index(entry.index));
        assert_eq!(send_datagram(&far, &mut a, &mut b), Some(entry.gid));
    }
}

fn a_port_without_roce_carries_frames_and_nothing_else(rig: &Rig) {
    let (far, device) = (rig.second(), &rig.device);
    let (mut a, mut b) = (rig.end::<Ethernet>(|qp| qp), far.end::<Ethernet>(|qp| qp));
    let _rule = b.steer(Flow::matching()).unwrap();
    b.receive(0, far.buffer(64)).unwrap();
    a.reset().unwrap();
    a.send_frame().inline(&Frame::UDP.with(b"x")).unwrap();
    a.finish();
    assert_eq!(Frame::UDP.payload(&contents(&b.one())), b"x");

    let (cq, parts) = (rig.cq(256), ["port 1 of mlx5_", "RoCE is off", "enable_roce"]);
    assert_error(rig.pd.rc(&cq).build(), ErrorKind::NotFound, &parts);
    assert_error(rig.pd.ud(&cq).build(), ErrorKind::NotFound, &parts);
    assert!(!device.port(1).unwrap().has_rdma() && !device.has_atomics());
    let has = [device.has_transport::<Rc>(), device.has_transport::<Ethernet>()];
    assert_eq!(has.map(Result::unwrap), [false, true]);
    use Feature::{CrossChannel, IndirectKeys, MaskedAtomics, Windows};
    for feature in [Feature::Dc, MaskedAtomics, IndirectKeys, Windows, CrossChannel] {
        assert!(!device.has(feature), "{feature}");
    }
}

fn the_default_device_has_rdma(rig: &Rig) {
    let default = || rig.options().open().unwrap().info().name.clone();
    assert_eq!(default(), "mlx5_1");
    rig.nic().link_down(1);
    assert_eq!(default(), "mlx5_0");
    assert_eq!(Device::list().unwrap().len(), 2);
}

fn the_default_port_has_rdma(rig: &Rig) {
    (0..4).for_each(|index| set_gid(rig, index, None));
    let second = rig.device.port(2).unwrap().default_gid().unwrap().gid;
    assert_eq!(rig.end::<Rc>(|qp| qp).address().gid(), Some(second));
    all_transports_work(rig);
}

fn frames_take_the_port_that_is_ethernet(rig: &Rig) {
    rig.device.require(Feature::Ethernet).unwrap();
    let first = || rig.pd.ethernet(rig.cq(256)).route(Route::new().port(1)).build();
    assert_error(first(), ErrorKind::Unsupported, &["port 1 is InfiniBand"]);
    rig.nic().set_port(0, 2, false);
    assert_error(rig.pd.ethernet(rig.cq(256)).build(), ErrorKind::PortDown, &["port 2"]);
}

fn all_transports_work(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp);
    a.assert_reaches(&mut b);
    let (mut a, mut b) = rig.pair::<Uc>(|qp| qp);
    a.assert_reaches(&mut b);

    let (mut a, mut b) = (rig.end::<Ud>(|qp| qp), rig.end::<Ud>(|qp| qp));
    let mut peer: Address = b.address();
    for _ in 0..2 {
        b.receive(0, rig.buffer(64)).unwrap();
        let to = a.destination(&peer).unwrap();
        a.send_to(&to).empty().unwrap();
        a.finish();
        peer = b.one().reply_address().unwrap();
        std::mem::swap(&mut a, &mut b);
    }
    assert!(rig.device.has_atomics() && rig.device.has(Feature::Windows));
    if rig.variant == Variant::Direct {
        DcServer::new(rig).assert_receives_from(&mut rig.end(|qp| qp));
        assert!(rig.device.has(Feature::Dc));
    }
}

fn the_two_ports_of_a_device_reach_each_other(rig: &Rig) {
    let [mut a, mut b] = [1, 2].map(|port| on::<Rc>(rig, Route::new().port(port)));
    assert_ne!(a.address().lid(), b.address().lid());
    connect(&mut a, &mut b);
    a.assert_reaches(&mut b);
    b.assert_reaches(&mut a);
}

fn a_bond_without_targets_has_no_dc(rig: &Rig) {
    assert_error(rig.device.require(Feature::Dc), ErrorKind::Unsupported, &["DC target", "bonded"]);
    assert!(!rig.device.has_transport::<Dc>().unwrap());
}

fn assert_probes_run(rig: &Rig) {
    use Feature::{CrossChannel, IndirectKeys, MaskedAtomics};
    assert!(rig.device.has_atomics());
    for feature in [MaskedAtomics, IndirectKeys, CrossChannel] {
        rig.device.require(feature).unwrap();
    }
}

fn the_probes_run_on_the_second_port(rig: &Rig) {
    assert_probes_run(rig);
    rig.device.require(Feature::TagMatching).unwrap();
    let (mut a, mut b) = sides(rig);
    b.expect(rig, (7, EXACT), 8, 1);
    a.deliver(rig, 7, b"x");
    b.received().result().unwrap();
}

fn the_probes_run_with_a_grh(rig: &Rig) {
    assert_probes_run(rig);
    let parts = ["tag matching", "needs a GRH"];
    assert_error(rig.device.require(Feature::TagMatching), ErrorKind::Unsupported, &parts);
    assert_error(rig.pd.tag_matcher().build(), ErrorKind::Unsupported, &parts);
}

fn a_probe_whose_loopback_is_lost_is_no_answer(rig: &Rig) {
    let masked = rig.device.require(Feature::MaskedAtomics);
    assert_error(masked, ErrorKind::Unsupported, &["ask again"]);
}
