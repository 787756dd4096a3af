//! Addresses, settings, the handshake and the choice of link.

use std::time::Duration;

use mlx5_direct::Backend;
use mlx5_emulator::{Emulator, Feature};
use mlx5_transport::links::{Link, LinkError, Worker, WorkerAddress};
use mlx5_transport::{ErrorKind, Result};

use crate::support::*;

static_assertions::assert_impl_all!(Worker: Send);

cases!([rc, dc, ud, rc_verbs, ud_verbs, rc_softroce, ud_softroce]: both_sides_connect_at_once);
cases!(remote:
    with_loss = both_sides_connect_at_once on Emulator::new().loss(0.1).duplication(0.3).reordering(0.3),
    a_worker_reaches_itself_over_any_link,
    a_full_worker_refuses,
);
cases!([ud, ud_verbs]:
    the_best_link_with_room_is_taken,
    without_dc on Emulator::new().without(Feature::Dc),
);
cases!([ud]:
    dc_is_not_taken_between_unequal_mtus on Emulator::new().devices(2).device_mtu(1, 1024),
    the_address_of_an_earlier_worker_is_refused on Emulator::new().reuse_qp_numbers(true),
    an_address_survives_a_round_trip_and_nothing_else,
    bad_settings_are_named,
);

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, part: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(part), "{error:?}");
}

/// Each round is a new connection between the same workers, among late packets of the last.
fn both_sides_connect_at_once(rig: &Rig) {
    let (mut a, mut b) = (rig.node(rig.builder()), rig.node(rig.builder()));
    let (to_a, to_b) = (a.address(), b.address());
    for round in 0..5 {
        let (ab, ba) = (a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap());
        assert_eq!(
            (a.connect(&to_b).unwrap(), a.link(ab), a.peer(ab)),
            (ab, None, Some(to_b.id()))
        );
        assert_eq!(a.send_short(ab, 0, 0, &[]), Err(LinkError::Busy));
        a.send(ab, 0, round, b"from a").unwrap();
        b.send(ba, 0, round, b"from b").unwrap();
        run_all(&mut [&mut a, &mut b], |nodes| nodes.iter().all(|it| !it.seen.messages.is_empty()));
        assert_eq!((a.link(ab), b.link(ba)), (Some(rig.link), Some(rig.link)));

        a.close(ab, 0).unwrap();
        run_all(&mut [&mut a, &mut b], |nodes| nodes.iter().all(|it| !it.seen.closed.is_empty()));
        for (node, endpoint, from) in [(&mut a, ab, b"from b"), (&mut b, ba, b"from a")] {
            let seen = std::mem::take(&mut node.seen);
            assert_eq!(seen.messages, [(endpoint, 0, round, from.to_vec())]);
            assert_eq!(
                (seen.connected, seen.closed),
                (vec![endpoint], vec![(endpoint, LinkError::Closed)])
            );
        }
    }
}

fn a_worker_reaches_itself_over_any_link(rig: &Rig) {
    let mut pair = Pair::connect(rig.node(rig.builder()), None);
    assert_eq!(pair.a.link(pair.ab), Some(rig.link));
    (0..200).for_each(|header| pair.a.send(pair.ab, 0, header, &[]).unwrap());
    pair.a.close(pair.ab, 1).unwrap();
    assert_eq!((pair.done(1), pair.a.seen.headers()), (Ok(0), (0..200).collect()));
}

fn a_full_worker_refuses(rig: &Rig) {
    let mut pair = rig.pair_of(rig.builder().max_endpoints(1));
    let mut late = rig.node(rig.builder());
    assert_error(pair.a.connect(&late.address()), ErrorKind::Limit, "raise max_endpoints");
    let endpoint = late.connect(&pair.a.address()).unwrap();
    late.flush(endpoint, 1).unwrap();
    run_all(&mut [&mut pair.a, &mut late], |nodes| !nodes[1].seen.closed.is_empty());
    assert_eq!(late.seen.done, [(1, Err(LinkError::Refused))]);
    assert_eq!((pair.a.seen.connected.len(), pair.a.seen.closed.len()), (1, 0));
}

/// Connects from `a`, and returns the link that both ends report.
fn link_between(a: &mut Node, b: &mut Node) -> Link {
    let (endpoint, known) = (a.connect(&b.address()).unwrap(), b.seen.connected.len());
    run_all(&mut [a, b], |nodes| {
        nodes[0].link(endpoint).is_some() && nodes[1].seen.connected.len() > known
    });
    assert_eq!(a.link(endpoint), b.link(b.seen.connected[known]));
    a.link(endpoint).unwrap()
}

fn the_best_link_with_room_is_taken(rig: &Rig) {
    let builder = Worker::builder().max_rc(1).dc_initiators(1).recv_depth(16);
    let [mut hub, mut first, mut second, mut third] = [(); 4].map(|()| rig.node(builder.clone()));
    let mut plain = rig.node(builder.clone().links(&[Link::Ud]));
    let mut picky = rig.node(builder.links(&[Link::Rc]));
    let shared = if rig.backend == Backend::Direct { Link::Dc } else { Link::Ud };

    assert_eq!(link_between(&mut hub, &mut plain), Link::Ud);
    assert_eq!(link_between(&mut hub, &mut first), Link::Rc);
    assert_eq!(link_between(&mut hub, &mut second), shared);
    // The QP that it had made for the hub is free again.
    assert_eq!(link_between(&mut third, &mut hub), shared);
    assert_eq!(link_between(&mut third, &mut second), Link::Rc);
    let address = hub.address();
    let itself = hub.connect(&address).unwrap();
    assert_eq!(hub.link(itself), Some(Link::Loopback));

    assert_error(hub.connect(&picky.address()), ErrorKind::Limit, "raise max_rc");
    assert_error(
        plain.connect(&picky.address()),
        ErrorKind::Unsupported,
        "has [ud], and it has [rc]",
    );
    let endpoint = picky.connect(&address).unwrap();
    run_all(&mut [&mut picky, &mut hub], |nodes| !nodes[0].seen.closed.is_empty());
    assert_eq!(picky.seen.closed, [(endpoint, LinkError::Refused)]);
}

fn without_dc(rig: &Rig) {
    let only_dc = Worker::builder().links(&[Link::Dc]).build(&rig.pd_on(0));
    assert_error(only_dc, ErrorKind::Unsupported, "none of the links [dc]");
    let [mut a, mut b] = [(); 2].map(|()| rig.node(Worker::builder().max_rc(0)));
    assert_eq!((a.has_link(Link::Dc), link_between(&mut a, &mut b)), (false, Link::Ud));
}

fn dc_is_not_taken_between_unequal_mtus(rig: &Rig) {
    let node = |device| Node::new(Worker::builder().max_rc(0).build(&rig.pd_on(device)).unwrap());
    assert_eq!(link_between(&mut node(0), &mut node(1)), Link::Ud);
}

fn the_address_of_an_earlier_worker_is_refused(rig: &Rig) {
    let mut a = rig.node(rig.builder());
    let earlier = rig.node(rig.builder()).address();
    let mut heir = rig.node(rig.builder());
    let endpoint = a.connect(&earlier).unwrap();
    run_all(&mut [&mut a, &mut heir], |nodes| !nodes[0].seen.closed.is_empty());
    assert_eq!(
        (&a.seen.closed[..], heir.seen.connected.len()),
        (&[(endpoint, LinkError::Refused)][..], 0)
    );
}

fn an_address_survives_a_round_trip_and_nothing_else(rig: &Rig) {
    let address = rig.node(rig.builder()).address();
    let (bytes, text) = (address.to_bytes(), address.to_string());
    assert_eq!((WorkerAddress::from_bytes(&bytes).unwrap(), bytes.len()), (address, 44));
    assert_eq!(
        format!(" \"{}\"\n", text.to_uppercase()).parse::<WorkerAddress>().unwrap(),
        address
    );
    for place in 0..bytes.len() {
        let mut corrupted = bytes.clone();
        corrupted[place] ^= 2;
        let part = ["something else", "format version 3"].get(place).unwrap_or(&"damaged");
        assert_error(WorkerAddress::from_bytes(&corrupted), ErrorKind::InvalidInput, part);
        assert_error(WorkerAddress::from_bytes(&bytes[..place]), ErrorKind::InvalidInput, "not 44");
    }
    for (corrupted, part) in [
        ("", "has 0 bytes"),
        ("é", "does not start with"),
        (&text[1..], "does not start with"),
        (&text[..text.len() - 1], "odd number of digits"),
        (&format!("{text}é"), "not a hex digit"),
    ] {
        assert_error(corrupted.parse::<WorkerAddress>(), ErrorKind::InvalidInput, part);
    }
}

fn bad_settings_are_named(rig: &Rig) {
    let (pd, builder) = (rig.pd_on(0), Worker::builder);
    for (builder, part) in [
        (builder().window(0), "window is 0"),
        (builder().window(1025), "from 1 to 1024"),
        (builder().packet_size(255), "packet_size is 255"),
        (builder().headroom(usize::MAX), "headroom"),
        (builder().timeout(Duration::ZERO), "timeout is 0ns"),
        (builder().timeout(Duration::MAX), "timeout"),
        (builder().max_rc(usize::MAX), "max_rc"),
        (builder().dc_initiators(256), "dc_initiators"),
    ] {
        assert_error(builder.build(&pd), ErrorKind::InvalidInput, part);
    }
    assert_error(builder().max_rc(1 << 20).build(&pd), ErrorKind::Limit, "max_rc times send_depth");
    assert_error("tcp".parse::<Link>(), ErrorKind::InvalidInput, "loopback, rc, dc or ud");
}
