//! Back-pressure: it bounds the receiver's memory, and holds up nothing that could be matched.

use mlx5_transport::messages::Pattern;

use crate::support::*;

cases!(every_link: a_message_behind_a_flood_can_be_probed_and_received);
cases!(between_peers: a_flood_from_one_peer_holds_up_no_other, two_peers_flood_each_other_first);

const LIMIT: u64 = 256 << 10;

fn a_message_behind_a_flood_can_be_probed_and_received(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.endpoint(0, 1);
    (0..2000u32).for_each(|n| net.send(0, to, 1, &n.to_be_bytes()));
    net.send(0, to, 2, b"probed");
    net.send(0, to, 3, b"awaited");

    assert_eq!(net.recv(1, Pattern::tag(3), 8), b"awaited");
    assert_eq!(net.until(|net| net[1].probe(Pattern::masked(2, 2))).len(), 6);
    assert_eq!(net.recv(1, Pattern::tag(2), 8), b"probed");
    assert!((LIMIT - 260..=LIMIT).contains(&net[1].unexpected_bytes()));
    for n in 0..2000u32 {
        assert_eq!(net.recv(1, Pattern::any(), 4), n.to_be_bytes());
        assert!(net[1].unexpected_bytes() <= LIMIT);
    }
    assert_eq!(net[1].unexpected_bytes(), 0);
}

fn a_flood_from_one_peer_holds_up_no_other(rig: &Rig) {
    let mut net = rig.net(3);
    let [loud, quiet] = [1, 2].map(|node| net.endpoint(node, 0));
    (0..100).for_each(|_| net.send(1, loud, 1, &[0; 8000]));
    let held_back = net[1].send(loud, 1, b"last").unwrap().unwrap();
    net.until(|net| (net[0].unexpected_bytes() > LIMIT - 8256).then_some(()));
    for n in 0..40 {
        net.send(2, quiet, 2, &pattern(n as u64, 8000));
        assert!(net.recv(0, Pattern::tag(2), 8000) == pattern(n as u64, 8000));
        assert!(net[0].unexpected_bytes() <= LIMIT);
    }
    assert!(net[1].test(held_back).unwrap().is_none());
}

fn two_peers_flood_each_other_first(rig: &Rig) {
    let mut net = rig.net(2);
    let len = |n: usize| [8000, 8000, 10, 9000][n % 4];
    for node in [0, 1] {
        let to = net.endpoint(node, 1 - node);
        (0..80).for_each(|n| net.send(node, to, n as u64, &pattern(n as u64, len(n))));
    }
    for (n, node) in (0..80).rev().flat_map(|n| [(n, 0), (n, 1)]) {
        assert!(net.recv(node, Pattern::tag(n as u64), 9000) == pattern(n as u64, len(n)));
    }
}
