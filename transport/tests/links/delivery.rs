//! What a success promises when the other side, or this one, gives up.

use mlx5_direct::{Access, Memory, RemoteRegion};
use mlx5_emulator::Fault;
use mlx5_transport::links::{Event, Link, LinkError, Piece, Span};

use crate::support::*;

cases!(remote:
    what_a_flush_covered_outlives_the_peers_abort,
    a_flush_after_the_peers_abort_fails_though_the_reset_was_lost,
    an_aborted_put_ends_only_once_the_nic_has_let_go,
    an_aborted_get_ends_only_once_the_nic_has_let_go,
    a_region_that_was_replaced_under_a_request_fails_it,
);
cases!([rc, dc, rc_verbs]: a_flush_needs_no_cpu_at_the_peer, a_fence_waits_for_the_puts_before_it);
cases!([dc, ud]: every_peer_hears_of_a_run_of_aborts);
cases!([rc, dc, rc_verbs]: a_flush_fails_behind_a_failure_that_is_polled_but_not_handled);
cases!([ud]: a_lost_reset_keeps_its_cause_after_its_index_is_used_again);

fn what_a_flush_covered_outlives_the_peers_abort(rig: &Rig) {
    let mut pair = rig.pair();
    let (ab, ba) = (pair.ab, pair.ba);
    (0..20).for_each(|header| pair.a.send(ab, 0, header, &[7; 200]).unwrap());
    pair.a.flush(ab, 1).unwrap();
    // On RC and DC the peer's device answers, and its worker has polled nothing.
    let is_polled = rig.link == Link::Ud;
    run(|| {
        let work = pair.a.step() + if is_polled { pair.b().serve() } else { 0 };
        (pair.a.seen.result(1).is_some(), work)
    });
    assert_eq!(pair.a.seen.result(1), Some(Ok(0)));
    pair.b().abort(ba);
    pair.until(|_, b| !b.seen.closed.is_empty());
    assert_eq!(pair.b().seen.headers(), (0..20).collect::<Vec<_>>());
}

fn a_flush_needs_no_cpu_at_the_peer(rig: &Rig) {
    let mut pair = rig.pair();
    pair.settle(rig);
    pair.a.send(pair.ab, 0, 0, &[]).unwrap();
    pair.a.flush(pair.ab, 1).unwrap();
    pair.a.until(|a| a.seen.result(1).is_some());
    assert_eq!(pair.a.seen.done, [(1, Ok(0))]);
}

fn a_flush_after_the_peers_abort_fails_though_the_reset_was_lost(rig: &Rig) {
    let mut pair = rig.pair();
    let (ab, ba) = (pair.ab, pair.ba);
    pair.settle(rig);
    // On RC the reset is sent twice.
    for reset in 0..=u64::from(rig.link == Link::Rc) {
        rig.nic().inject(pair.b().ud_qpn(), reset, Fault::Lose);
    }
    pair.b().abort(ba);
    pair.b().until(|b| !b.seen.closed.is_empty());
    rig.nic().run_until_idle();

    pair.a.send(ab, 0, 0, &[]).unwrap();
    pair.a.flush(ab, 1).unwrap();
    assert_eq!(pair.done(1), Err(LinkError::Reset));
}

fn a_flush_fails_behind_a_failure_that_is_polled_but_not_handled(rig: &Rig) {
    let mut pair = rig.pair();
    let (ab, ba) = (pair.ab, pair.ba);
    pair.settle(rig);
    pair.b().send(ba, 0, 0, &[]).unwrap();
    rig.nic().run_until_idle();
    pair.a.put_short(ab, RemoteRegion::new(4096, 8, 0xbad), &[0; 8]).unwrap();
    rig.nic().run_until_idle();
    let Node { worker, seen } = &mut pair.a;
    worker.progress(|worker, event| match event {
        Event::Message(_) => worker.flush(ab, 1).unwrap(),
        event => seen.note(event),
    });
    assert_eq!(pair.done(1), Err(LinkError::RemoteAccess));
}

fn a_lost_reset_keeps_its_cause_after_its_index_is_used_again(rig: &Rig) {
    let (mut pair, other) = (rig.pair(), rig.node(rig.builder()));
    let (ab, ba) = (pair.ab, pair.ba);
    pair.settle(rig);
    pair.a.put_short(ab, RemoteRegion::new(4096, 8, 0xbad), &[0; 8]).unwrap();
    rig.nic().run_until_idle();
    rig.nic().inject(pair.b().ud_qpn(), 0, Fault::Lose);
    pair.b().until(|b| !b.seen.closed.is_empty());
    assert_eq!(pair.b().connect(&other.address()).unwrap().index(), ba.index());
    pair.a.flush(ab, 1).unwrap();
    assert_eq!(pair.done(1), Err(LinkError::RemoteAccess));
}

/// Aborts request 1 while the NIC is stopped, and runs the NIC only if the request waits for it.
fn abort_unstarted(rig: &Rig, pair: &mut Pair) {
    pair.a.abort(pair.ab);
    run(|| {
        let work = pair.a.step();
        let is_done = pair.a.seen.result(1).is_some();
        (is_done, work + usize::from(!is_done && rig.nic().step()))
    });
    assert_eq!(pair.a.seen.done, [(1, Err(LinkError::Aborted))]);
}

fn an_aborted_put_ends_only_once_the_nic_has_let_go(rig: &Rig) {
    let mut pair = rig.pair();
    let (target, remote) = pair.b().expose_all(&[0; 3000]);
    let (source, _) = pair.a.expose(&[1; 3000], Access::empty());
    pair.settle(rig);
    rig.nic().pause();
    pair.a.put(pair.ab, &[Piece::new(Span::new(source, 0, 3000), remote)], 1).unwrap();
    abort_unstarted(rig, &mut pair);
    pair.a.shared_mut(source).unwrap().write(0, &[2; 3000]).unwrap();
    rig.nic().resume();
    pair.settle(rig);
    assert!(!pair.b().bytes(target).contains(&2), "the peer got what was written later");
    pair.a.detach(source).unwrap();
}

fn an_aborted_get_ends_only_once_the_nic_has_let_go(rig: &Rig) {
    let mut pair = rig.pair();
    let (_, remote) = pair.b().expose_all(&[1; 3000]);
    let (sink, _) = pair.a.expose(&[0; 3000], Access::empty());
    pair.settle(rig);
    rig.nic().pause();
    pair.a.get(pair.ab, &[Piece::new(Span::new(sink, 0, 3000), remote)], 1).unwrap();
    abort_unstarted(rig, &mut pair);
    pair.a.shared_mut(sink).unwrap().write(0, &[2; 3000]).unwrap();
    rig.nic().resume();
    pair.settle(rig);
    assert!(pair.a.bytes(sink) == [2; 3000], "the memory was written after it came back");
}

/// The requests wait for the connection, so none has reached the device.
fn a_region_that_was_replaced_under_a_request_fails_it(rig: &Rig) {
    for kind in ["send", "put", "get"] {
        let (mut a, mut b) = (rig.node(rig.builder()), rig.node(rig.builder()));
        let (target, remote) = b.expose_all(&[3; 200]);
        let (ab, (memory, _)) = (a.connect(&b.address()).unwrap(), a.expose_all(&[1; 200]));
        let span = Span::new(memory, 0, 200);
        match kind {
            "send" => a.send_zero_copy(ab, 0, 0, &[], span, 1).unwrap(),
            "put" => a.put(ab, &[Piece::new(span, remote)], 1).unwrap(),
            _ => a.get(ab, &[Piece::new(span, remote)], 1).unwrap(),
        }
        let other = a.pd().shared(Memory::zeroed(8).unwrap(), Access::empty()).unwrap();
        *a.shared_mut(memory).unwrap() = other;
        run_all(&mut [&mut a, &mut b], |nodes| nodes[0].seen.result(1).is_some());
        assert_eq!(a.seen.done, [(1, Err(LinkError::BadMemory))], "{kind}");
        assert!(b.seen.messages.is_empty() && b.bytes(target) == [3; 200]);
    }
}

/// Under adaptive routing, two puts in flight may land in either order.
fn a_fence_waits_for_the_puts_before_it(rig: &Rig) {
    let mut pair = rig.pair();
    let (target, remote) = pair.b().expose_all(&[0; 8]);
    pair.settle(rig);
    rig.nic().pause();
    pair.a.put_short(pair.ab, remote, &[1; 8]).unwrap();
    pair.a.fence(pair.ab).unwrap();
    pair.a.put_bytes(pair.ab, remote, &[2; 8]).unwrap();
    pair.a.step();
    rig.nic().run_until_idle();
    pair.b().step();
    assert_eq!(pair.b().bytes(target), [1; 8]);
    rig.nic().resume();
    pair.until(|_, b| b.bytes(target) == [2; 8]);
}

/// There are more resets than the datagram QP has room for, and no peer probes.
fn every_peer_hears_of_a_run_of_aborts(rig: &Rig) {
    let builder = rig.small().send_depth(4).keep_alive(false);
    let mut star = Star::new(rig, builder.clone().recv_depth(64), builder, 20);
    rig.nic().pause();
    star.spokes.iter().for_each(|spoke| star.hub.abort(spoke.from_hub));
    rig.nic().resume();
    star.until(|star| star.spokes.iter().all(|spoke| !spoke.node.seen.closed.is_empty()));
    for Spoke { node, to_hub, .. } in &star.spokes {
        assert_eq!(node.seen.closed, [(*to_hub, LinkError::Reset)]);
    }
}
