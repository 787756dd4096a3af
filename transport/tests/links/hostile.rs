//! Packets that no sound peer sends.

use mlx5_direct::Access;
use mlx5_transport::links::{Atomic, Link, LinkError, Piece, Span};

use crate::support::raw_peer::*;
use crate::support::*;

cases!([rc, ud, ud_verbs]:
    a_forged_access_reaches_nothing,
    a_reply_that_nobody_asked_for_ends_the_endpoint,
    a_peer_cannot_overdraw_its_credits,
);
cases!([ud, ud_verbs]:
    packets_from_before_a_reset_are_dropped_and_counted,
    a_reply_must_fit_its_request,
    corrupted_packets_harm_nobody_else,
);
cases!([rc, rc_verbs]: a_packet_out_of_its_place_ends_the_endpoint, an_overlong_packet_fails_only_its_qp);

cases!([loopback]: a_handshake_cannot_end_the_loopback);

fn rig_up(rig: &Rig) -> (Node, RawPeer) {
    let node = rig.node(rig.builder());
    let raw = RawPeer::new(rig, &node);
    (node, raw)
}

fn operands(rkey: u32, value: u64) -> Vec<u8> {
    [&rkey.to_le_bytes()[..], &value.to_le_bytes(), &[0; 8]].concat()
}

#[track_caller]
fn ends_with(node: &mut Node, cause: LinkError) {
    let endpoint = *node.seen.connected.last().unwrap();
    node.until(|node| node.seen.closed.last().is_some_and(|end| end.0 == endpoint));
    assert_eq!(node.seen.closed.last(), Some(&(endpoint, cause)));
}

fn a_forged_access_reaches_nothing(rig: &Rig) {
    let (mut node, mut raw) = rig_up(rig);
    let (open, remote) = node.expose_all(&[7; 64]);
    let (private, secret) = node.expose(&[7; 64], Access::empty());
    let put = |rkey: u32, len| [&rkey.to_le_bytes()[..], &vec![1; len]].concat();
    let (addr, rkey) = (remote.addr(), remote.rkey());
    for (kind, addr, body) in [
        (PUT, addr + 57, put(rkey, 8)),
        (PUT, addr - 1, put(rkey, 8)),
        (PUT, secret.addr(), put(rkey, 8)),
        (PUT, secret.addr(), put(secret.rkey(), 8)),
        (GET, secret.addr(), operands(secret.rkey(), 8)),
        (GET, addr, operands(rkey, 65)),
        (GET, addr, operands(rkey, u64::MAX - addr)),
        (FETCH_ADD, addr + 4, operands(rkey, 1)),
        (FETCH_ADD, addr + 64, operands(rkey, 1)),
        (FETCH_ADD, secret.addr(), operands(secret.rkey(), 1)),
    ] {
        raw.connect(&mut node);
        raw.data(kind, 0, addr, &body);
        let answer = raw.expect(&mut node, |packet| [REPLY, RESET].contains(&packet[1]));
        assert_eq!(answer[..2], [3, RESET]);
        ends_with(&mut node, LinkError::RemoteAccess);
    }
    assert_eq!([node.bytes(open), node.bytes(private)], [[7; 64]; 2]);

    raw.connect(&mut node);
    raw.data(PUT, 0, addr + 56, &put(rkey, 8));
    node.until(|node| node.bytes(open)[55..] == [7, 1, 1, 1, 1, 1, 1, 1, 1]);
}

fn a_reply_that_nobody_asked_for_ends_the_endpoint(rig: &Rig) {
    let (mut node, mut raw) = rig_up(rig);
    raw.connect(&mut node);
    raw.data(REPLY, 0, 0, &[1; 8]);
    ends_with(&mut node, LinkError::Protocol);
}

fn a_handshake_cannot_end_the_loopback(rig: &Rig) {
    let mut pair = rig.pair();
    let mut raw = RawPeer::new(rig, &pair.a);
    let mut hello = raw.hello(0, false);
    hello[24..32].copy_from_slice(&pair.a.address().id().to_le_bytes());
    hello[70] = 9;
    raw.datagram(&hello);
    raw.sync(&mut pair.a);
    assert_eq!((pair.a.link(pair.ab), pair.a.counters().stale), (Some(Link::Loopback), 2));
}

fn a_reply_must_fit_its_request(rig: &Rig) {
    let (mut node, mut raw) = rig_up(rig);
    let (sink, remote) = node.expose(&[7; 64], Access::empty());
    let endpoint = raw.connect(&mut node);
    node.get(endpoint, &[Piece::new(Span::new(sink, 8, 16), remote)], 1).unwrap();
    raw.data(REPLY, 0, 0, &[1; 17]);
    ends_with(&mut node, LinkError::Protocol);

    let endpoint = raw.connect(&mut node);
    node.atomic(endpoint, remote, Atomic::FetchAdd(1), 2).unwrap();
    raw.data(REPLY, 0, 0, &[1; 7]);
    ends_with(&mut node, LinkError::Protocol);
    assert_eq!(node.seen.done, [1, 2].map(|token| (token, Err(LinkError::Protocol))));
    assert_eq!(node.bytes(sink), [7; 64]);
}

/// The window is 16, and replies have 8 more.
fn a_peer_cannot_overdraw_its_credits(rig: &Rig) {
    let (mut node, mut raw) = rig_up(rig);
    let endpoint = raw.connect(&mut node);
    node.pause(endpoint);
    (0..40).for_each(|number| raw.data(MESSAGE, number, number.into(), &[]));
    if rig.link == Link::Ud {
        raw.sync(&mut node);
        node.abort(endpoint);
    }
    ends_with(
        &mut node,
        if rig.link == Link::Ud { LinkError::Aborted } else { LinkError::Protocol },
    );
    assert_eq!(node.seen.headers(), (0..24).collect::<Vec<_>>());
}

fn a_packet_out_of_its_place_ends_the_endpoint(rig: &Rig) {
    let (mut node, mut raw) = rig_up(rig);
    raw.connect(&mut node);
    // A datagram has no business in an RC endpoint's stream.
    raw.datagram(&packet(raw.to, [MESSAGE, 0], [FIRST; 2], 1, &[]));
    raw.sync(&mut node);
    raw.data(MESSAGE, 0, 2, &[]);
    raw.data(MESSAGE, 2, 3, &[]);
    ends_with(&mut node, LinkError::Protocol);
    assert_eq!(node.seen.headers(), [2]);
}

fn an_overlong_packet_fails_only_its_qp(rig: &Rig) {
    let mut pair = rig.pair();
    let mut raw = RawPeer::new(rig, &pair.a);
    let endpoint = raw.connect(&mut pair.a);
    raw.data(MESSAGE, 0, 0, &[0; 8000]);
    rig.nic().run_until_idle();
    pair.a.send(endpoint, 0, 0, &[]).unwrap();
    pair.until(|a, _| !a.seen.closed.is_empty());
    let ba = pair.ba;
    pair.b().send(ba, 0, 5, &[]).unwrap();
    pair.until(|a, _| !a.seen.messages.is_empty());
    assert_eq!((pair.a.seen.headers(), pair.a.seen.closed[0].0), (vec![5], endpoint));
}

fn packets_from_before_a_reset_are_dropped_and_counted(rig: &Rig) {
    let (mut node, mut raw) = rig_up(rig);
    let (memory, _) = node.expose(&[7; 64], Access::empty());
    let old = raw.connect(&mut node);
    (0..3).for_each(|header| node.send_short(old, 0, header, &[]).unwrap());
    let old_packets = [
        raw.status(ACK, 3),
        packet(raw.to, [MESSAGE, 0], [FIRST, FIRST + 3], 99, &[]),
        raw.hello(0, false),
        raw.hello(raw.to, true),
    ];
    node.abort(old);
    ends_with(&mut node, LinkError::Aborted);

    let new = raw.connect(&mut node);
    assert!(new.index() == old.index() && new != old);
    node.send_zero_copy(new, 0, 0, &[], Span::new(memory, 0, 64), 1).unwrap();
    let stale = node.counters().stale;
    old_packets.iter().for_each(|packet| raw.datagram(packet));
    raw.datagram(&raw.status(ACK, 3));
    raw.sync(&mut node);
    assert_eq!(node.counters().stale - stale, 4 + 1 + 1, "the old, the impossible and the sync");
    assert_eq!((node.seen.done.len(), node.detach(memory).err()), (0, Some(LinkError::Busy)));

    [1, 0, 1, 0, 2].into_iter().for_each(|number| raw.data(MESSAGE, number, number.into(), &[]));
    raw.datagram(&raw.status(ACK, 1));
    raw.sync(&mut node);
    assert_eq!((node.seen.headers(), node.counters().duplicates), (vec![0, 1, 2], 2));
    assert_eq!((&node.seen.done[..], node.seen.closed.len()), (&[(1, Ok(0))][..], 1));
}

/// Sound packets of every kind, each cut short or with a few bytes changed.
fn corrupted_packets_harm_nobody_else(rig: &Rig) {
    let mut pair = rig.pair();
    let mut raw = RawPeer::new(rig, &pair.a);
    let (private, secret) = pair.a.expose(&[7; 4096], Access::empty());
    let (_, open) = pair.a.expose_all(&[0; 4096]);
    for round in 0..150 {
        let endpoint = raw.connect(&mut pair.a);
        pair.a.send(endpoint, 0, 0, &[0; 500]).unwrap();
        for (number, dice) in (0..).zip(pattern(round, 8 * 12).chunks(8)) {
            let target = if dice[0] < 32 { secret } else { open };
            let data = |kind| {
                let body = operands(target.rkey(), dice[2].into());
                packet(raw.to, [kind, 0], [FIRST + number / 2, FIRST], target.addr(), &body)
            };
            let mut bytes = match dice[1] % 12 {
                kind @ 0..=6 => data(kind),
                7 => raw.hello(raw.to, true),
                kind => raw.status(kind + 9, u32::from(dice[2] % 2)),
            };
            match (usize::from(dice[3]) % bytes.len(), dice[4] % 4) {
                (len, 0) => bytes.truncate(len),
                // Not the epoch: the raw peer's next must be higher. Nor its address, for answers.
                (place, 1 | 2) if bytes[1] != HELLO || !(32..78).contains(&place) => {
                    bytes[place] ^= dice[5]
                }
                _ => {}
            }
            raw.datagram(&bytes);
        }
        raw.sync(&mut pair.a);
    }
    assert!(pair.a.counters().malformed > 0 && pair.a.counters().stale > 150);
    assert!(pair.a.bytes(private) == [7; 4096]);
    pair.a.send(pair.ab, 0, 0, b"still here").unwrap();
    pair.a.flush(pair.ab, 1).unwrap();
    assert_eq!(pair.done(1), Ok(0));
}
