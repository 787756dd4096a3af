//! Peers that stall, flood or crowd a worker, and what that costs the others.

use mlx5_emulator::Emulator;
use mlx5_transport::links::LinkError;

use crate::support::*;

cases!([dc, ud]: paused_peers_do_not_stop_another on Emulator::new().memlock_limit(8 << 20));
cases!([rc, dc, ud]: copies_for_a_stalled_peer_stop_at_their_limit);
cases!([dc]: peers_with_no_receives_do_not_hold_every_initiator);
cases!([ud]: an_incast_backs_off);

/// A receive buffer for each held message would take all the locked memory.
fn paused_peers_do_not_stop_another(rig: &Rig) {
    const WINDOW: u64 = 512;
    let hub = rig.builder().window(WINDOW as usize).recv_depth(256);
    let mut star = Star::new(rig, hub, rig.small().window(WINDOW as usize).packet_size(256), 6);
    for Spoke { node, to_hub, from_hub } in &mut star.spokes[1..] {
        star.hub.pause(*from_hub);
        (0..WINDOW).for_each(|header| node.send(*to_hub, 0, header, &[0; 8]).unwrap());
        node.flush(*to_hub, 1).unwrap();
    }
    star.until(|star| star.spokes[1..].iter().all(|it| it.node.seen.result(1) == Some(Ok(0))));
    let held = star.hub.held_bytes();
    assert!((5 * 8 * WINDOW..5 * 128 * WINDOW).contains(&(held as u64)), "{held} bytes");

    let Spoke { node, to_hub, .. } = &mut star.spokes[0];
    (0..1000).for_each(|header| node.send(*to_hub, 0, header, &[]).unwrap());
    star.until(|star| star.hub.seen.messages.len() >= 1000);
    assert!(star.hub.seen.headers().into_iter().eq(0..1000));

    star.spokes.iter().for_each(|spoke| star.hub.resume(spoke.from_hub));
    star.until(|star| star.hub.seen.messages.len() as u64 == 1000 + 5 * WINDOW);
    assert_eq!(star.hub.held_bytes(), 0);
}

fn copies_for_a_stalled_peer_stop_at_their_limit(rig: &Rig) {
    let mut pair = rig.pair_of(rig.builder().window(4).max_copied(100_000));
    let (ab, ba, (_, remote)) = (pair.ab, pair.ba, pair.b().expose_all(&[0; 2000]));
    pair.b().pause(ba);
    let accepted = (0..1000).take_while(|&it| pair.a.send(ab, 0, it, &[1; 1000]).is_ok()).count();
    assert!((80..=105).contains(&accepted), "{accepted} were accepted");
    assert_eq!(pair.a.send(ab, 0, 0, &[1; 1000]), Err(LinkError::Busy));
    assert_eq!(pair.a.put_bytes(ab, remote, &[1; 2000]), Err(LinkError::Busy));

    pair.b().resume(ba);
    pair.until(|_, b| b.seen.messages.len() == accepted);
    pair.a.send(ab, 0, accepted as u64, &[1; 1000]).unwrap();
    pair.until(|_, b| b.seen.messages.len() > accepted);
    assert!(pair.b().seen.headers().into_iter().eq(0..=accepted as u64));
}

/// The time-out is beyond the test's patience.
fn peers_with_no_receives_do_not_hold_every_initiator(rig: &Rig) {
    let hub = rig.builder().dc_initiators(8).timeout(10 * PATIENCE);
    let mut star = Star::new(rig, hub, rig.small(), 9);
    for spoke in &star.spokes[..8] {
        (0..40).for_each(|header| star.hub.send(spoke.from_hub, 0, header, &[]).unwrap());
    }
    star.hub.until(|_| rig.nic().stats().rnr_naks >= 8);
    let Spoke { node, from_hub, .. } = &mut star.spokes[8];
    (0..40).for_each(|header| star.hub.send(*from_hub, 0, header, &[]).unwrap());
    run_all(&mut [&mut star.hub, node], |nodes| nodes[1].seen.messages.len() == 40);

    star.until(|star| star.spokes.iter().all(|it| it.node.seen.headers().into_iter().eq(0..40)));
    assert_eq!(star.hub.seen.closed, []);
}

/// The senders' windows together are 32 times the hub's receives. The NIC runs once for each turn
/// of the workers, so a machine's load does not change what is dropped.
fn an_incast_backs_off(rig: &Rig) {
    const EACH: u64 = 500;
    let spoke = rig.small().send_depth(128).recv_depth(64);
    let mut star = Star::new(rig, rig.builder().recv_depth(16), spoke, 8);
    rig.nic().pause();
    for Spoke { node, to_hub, .. } in &mut star.spokes {
        (0..EACH).for_each(|header| node.send(*to_hub, 0, header, &[]).unwrap());
    }
    run(|| {
        rig.nic().run_until_idle();
        let work = star.hub.step() + star.step_spokes();
        (star.hub.seen.messages.len() as u64 == 8 * EACH, work)
    });
    rig.nic().resume();
    let resent: u64 = star.spokes.iter().map(|spoke| spoke.node.counters().retransmissions).sum();
    assert!(resent < 8 * EACH / 2, "{resent} retransmissions for {} messages", 8 * EACH);
}
