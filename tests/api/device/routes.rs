//! GIDs, MTUs and quality of service, and errors that say what was tried.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use mlx5_direct::{Address, ErrorKind, GidKind, Mtu, QpState, Rc, Route, Status, Ud};
use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::driver::application::{Path, query_path};
use mlx5_testkit::driver::*;

fn roce() -> Emulator {
    Emulator::new().link_layer(LinkLayer::Roce)
}

cases!([direct, verbs, softroce]:
    the_default_gid_is_roce_v2_over_ipv4 on roce().routable_gids([3]),
    an_empty_gid_index_fails_at_set_up_and_lists_the_others on roce(),
    every_setting_of_a_path_reaches_the_device on roce(),
    a_setting_that_the_port_lacks_is_named on roce(),
    a_peer_without_a_gid_is_refused_on_roce on roce(),
    a_capped_mtu_is_shared_with_the_peer,
);
cases!([direct, verbs]:
    an_unroutable_gid_fails_with_both_ends_in_the_error on roce().devices(2).routable_gids([3]),
    ports_with_different_mtus_use_the_smaller on Emulator::new().devices(2).device_mtu(1, 1024),
    a_peer_without_a_lid_is_refused_on_infiniband,
    a_datagram_carries_its_service_level,
);
cases!([softroce]: an_ipv6_peer_of_an_ipv4_source_is_refused);

fn the_default_gid_is_roce_v2_over_ipv4(rig: &Rig) {
    let entry = rig.device.port(1).unwrap().default_gid().unwrap();
    let index = if rig.variant == Variant::SoftRoce { 1 } else { 3 };
    let gid = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped();
    assert_eq!((entry.index, entry.kind, entry.gid), (index, GidKind::RoceV2, gid));
    let (mut a, mut b) = rig.rc(|qp| qp);
    assert_eq!((a.address().gid(), query_path(&a).gid_index), (Some(gid), index.into()));
    a.assert_reaches(&mut b);
}

fn an_empty_gid_index_fails_at_set_up_and_lists_the_others(rig: &Rig) {
    let (route, parts) = (Route::new().gid_index(4), ["no GID at index 4", "192.0.2.1, RoCE v2"]);
    assert_error(rig.pd.rc(rig.cq(256)).route(route).build(), ErrorKind::NotFound, &parts);
    assert_error(rig.pd.destination(route, &Address::new(1, 0)), ErrorKind::NotFound, &parts);
}

fn an_unroutable_gid_fails_with_both_ends_in_the_error(rig: &Rig) {
    let far = rig.second();
    let end = |rig: &Rig| rig.end::<Rc>(|qp| qp.route(Route::new().gid_index(0)));
    let (mut a, mut b) = (end(rig), end(&far));
    connect(&mut a, &mut b);
    a.send().empty().unwrap();
    a.ring();
    rig.nic().advance(Duration::from_secs(10));

    let error = a.qp.drain(&mut a.cq, PATIENCE, drop).unwrap_err();
    assert_eq!(error.failure().unwrap().status(), Status::RetryExceeded);
    let [near, far] = [&a, &b].map(|end| end.address().gid().unwrap().to_string());
    assert_ne!(near, far);
    assert_mentions(error, &[&near, &far, "GID index 0", "RoCE v1", "port 1 of mlx5_0", "SL 0"]);
}

fn every_setting_of_a_path_reaches_the_device(rig: &Rig) {
    let route = Route::new().port(1).gid_index(1).mtu(Mtu::B512).service_level(3);
    let route = route.traffic_class(104).hop_limit(9).flow_label(0x12345).pkey_index(0);
    let (mut a, mut b) = rig.rc(|qp| {
        qp.route(route)
            .psn(0xff_ffff)
            .ack_timeout(17)
            .retries(5)
            .rnr_retries(4)
            .rnr_timer(20)
            .read_depth(2)
    });
    let expected = Path {
        state: 3,
        mtu: 512,
        psn: 0xff_ffff,
        service_level: 3,
        is_global: 1,
        gid_index: 1,
        traffic_class: 104,
        hop_limit: 9,
        flow_label: 0x12345,
        ack_timeout: 17,
        retries: 5,
        rnr_retries: 4,
        rnr_timer: 20,
        read_depth: 2,
    };
    let expected = match rig.variant {
        // Soft-RoCE keeps no service level, and the kernel takes the hop limit from the IP route.
        Variant::SoftRoce => Path { service_level: 0, hop_limit: 64, ..expected },
        _ => expected,
    };
    assert_eq!(query_path(&a), expected);
    (0..2).for_each(|_| a.assert_reaches(&mut b));
}

fn a_setting_that_the_port_lacks_is_named(rig: &Rig) {
    for (setting, route) in [
        ("service level is 8", Route::new().service_level(8)),
        ("flow label", Route::new().flow_label(1 << 20)),
        ("path_bits is 1", Route::new().path_bits(1)),
        ("P_Key index", Route::new().pkey_index(u16::MAX)),
    ] {
        assert_error(rig.pd.rc(rig.cq(256)).route(route).build(), ErrorKind::Limit, &[setting]);
    }
}

/// Asserts that `peer` is refused as a connection and as a destination, and that the QP survives.
fn assert_unreachable(rig: &Rig, peer: &Address, why: &str) {
    let route = Route::new().service_level(2);
    let (mut a, mut b) = (rig.end::<Rc>(|qp| qp.route(route)), rig.end(|qp| qp));
    let parts = [why, "QP 0x1234", "port 1 of", &rig.device.info().name, "GID index", "SL 2"];
    assert_mentions(a.connect(peer).unwrap_err(), &parts);
    assert_mentions(rig.pd.destination(route, peer).unwrap_err(), &parts);
    assert_eq!(a.state(), QpState::Unconnected);
    connect(&mut a, &mut b);
    a.assert_reaches(&mut b);
}

fn a_peer_without_a_gid_is_refused_on_roce(rig: &Rig) {
    assert_unreachable(rig, &Address::new(0x1234, 0).with_lid(7), "needs the peer's GID");
}

fn a_peer_without_a_lid_is_refused_on_infiniband(rig: &Rig) {
    assert_unreachable(rig, &Address::new(0x1234, 0), "needs the peer's LID");
}

fn an_ipv6_peer_of_an_ipv4_source_is_refused(rig: &Rig) {
    assert_unreachable(rig, &Address::new(0x1234, 0).with_gid(Ipv6Addr::LOCALHOST), "GID ::1");
}

fn ports_with_different_mtus_use_the_smaller(rig: &Rig) {
    let far = rig.second();
    transfer_at_1024((rig, rig.end(|qp| qp)), (&far, far.end(|qp| qp)));
}

fn a_capped_mtu_is_shared_with_the_peer(rig: &Rig) {
    let capped = rig.end(|qp| qp.route(Route::new().mtu(Mtu::B1024)));
    transfer_at_1024((rig, rig.end(|qp| qp)), (rig, capped));
}

fn transfer_at_1024<'a>(mut a: (&'a Rig<'a>, End<Rc>), mut b: (&'a Rig<'a>, End<Rc>)) {
    assert_eq!((a.1.address().mtu(), b.1.address().mtu()), (Mtu::B4096, Mtu::B1024));
    connect(&mut a.1, &mut b.1);
    let targets = [b.0.target(4096), a.0.target(4096)];
    for ((rig, end), target) in [&mut a, &mut b].into_iter().zip(&targets) {
        assert_eq!(query_path(end).mtu, 1024);
        end.write(target.remote()).buffer(rig.filled(&pattern(1, 4096))).unwrap();
        end.read(target.remote()).into_buffer(rig.buffer(4096), 4096).unwrap();
        assert_eq!(contents(&end.finish()[1]), pattern(1, 4096));
    }
}

fn a_datagram_carries_its_service_level(rig: &Rig) {
    let mut a = rig.end::<Ud>(|qp| qp);
    let to = rig.pd.destination(Route::new().service_level(11), &a.address()).unwrap();
    a.receive(0, rig.buffer(40)).unwrap();
    a.send_to(&to).empty().unwrap();
    a.ring();
    let sender = a.one().sender().unwrap();
    assert_eq!((sender.service_level, sender.lid), (11, a.address().lid()));
}
