//! Time-outs, flaps, and a local device that stops or dies.

use std::time::{Duration, Instant};

use mlx5_emulator::{Emulator, Gid, LinkLayer, Nic};
use mlx5_transport::ErrorKind;
use mlx5_transport::links::{Link, LinkError, Piece, Span, WorkerBuilder};

use crate::support::*;

fn two() -> Emulator {
    Emulator::new().devices(2)
}

cases!([rc, dc, ud]:
    a_quiet_peer_has_the_whole_time_out,
    a_flap_that_is_shorter_than_the_time_out_ends_nothing on two(),
    a_peer_out_of_reach_times_out on two(),
    a_moved_gid_is_found_again on two().link_layer(LinkLayer::Roce),
);
cases!([rc, dc, ud, rc_verbs]:
    a_failed_device_is_reported on two(),
    a_killed_device_is_reported on two(),
    an_unplugged_device_is_reported on two(),
);
cases!([rc, rc_verbs]: endpoints_end_without_sleeping_while_the_nic_is_stopped);

/// Long enough for a loaded machine to connect in.
const TIMEOUT: Duration = Duration::from_millis(500);

/// A is on the first device, and B on the second.
fn apart(rig: &Rig, a: WorkerBuilder) -> Pair {
    let b = Node::new(rig.builder().timeout(10 * PATIENCE).build(&rig.pd_on(1)).unwrap());
    Pair::connect(rig.node(a), Some(b))
}

/// The peer last spoke long before it stops, and that silence must not count against it.
fn a_quiet_peer_has_the_whole_time_out(rig: &Rig) {
    let mut pair =
        Pair::connect(rig.node(rig.builder().timeout(TIMEOUT)), Some(rig.node(rig.builder())));
    pair.settle(rig);
    let is_over = elapsed(TIMEOUT / 5);
    let mut last_served = Instant::now();
    run(|| {
        pair.a.step();
        rig.nic().run_until_idle();
        last_served = Instant::now();
        pair.b().step();
        (is_over(), 0)
    });
    pair.a.until(|a| !a.seen.closed.is_empty());
    assert_eq!(pair.a.seen.closed, [(pair.ab, LinkError::TimedOut)]);
    assert!(last_served.elapsed() >= TIMEOUT, "it had only {:?}", last_served.elapsed());
}

/// The device's clock runs through the flap, which is long beside the device's usual retries.
fn a_flap_that_is_shorter_than_the_time_out_ends_nothing(rig: &Rig) {
    let mut pair = apart(rig, rig.builder().timeout(PATIENCE));
    let (target, remote) = pair.b().expose_all(&[0; 8]);
    pair.settle(rig);
    rig.nic().link_down(1);
    (0..10).for_each(|header| pair.a.send(pair.ab, 0, header, &[]).unwrap());
    pair.a.put_bytes(pair.ab, remote, &[1; 8]).unwrap();
    pair.a.flush(pair.ab, 1).unwrap();
    for _ in 0..10 {
        rig.nic().advance(PATIENCE / 20);
        pair.settle(rig);
    }
    rig.nic().link_up(1);
    rig.nic().advance(PATIENCE / 2);
    assert_eq!((pair.done(1), pair.b().bytes(target)), (Ok(0), vec![1; 8]));
    pair.until(|_, b| b.seen.messages.len() >= 10);
    assert_eq!(pair.b().seen.headers(), (0..10).collect::<Vec<_>>());
    assert!(pair.a.seen.closed.is_empty() && pair.b().seen.closed.is_empty());
}

fn a_peer_out_of_reach_times_out(rig: &Rig) {
    let mut pair = apart(rig, rig.builder().timeout(TIMEOUT).keep_alive(false));
    pair.settle(rig);
    rig.nic().link_down(1);
    let start = Instant::now();
    pair.a.send(pair.ab, 0, 0, &[]).unwrap();
    pair.a.flush(pair.ab, 1).unwrap();
    assert_eq!(pair.done(1), Err(LinkError::TimedOut));
    assert!(start.elapsed() >= TIMEOUT, "it had only {:?}", start.elapsed());
}

fn a_moved_gid_is_found_again(rig: &Rig) {
    let mut pair = apart(rig, rig.builder().timeout(10 * PATIENCE));
    pair.settle(rig);
    rig.nic().set_gid(0, 1, 3, None);
    rig.nic().set_gid(0, 1, 6, Some(Gid::Ipv4V2));
    if rig.link != Link::Ud {
        pair.until(|a, b| !a.seen.closed.is_empty() && !b.seen.closed.is_empty());
        let address = pair.b().address();
        pair.ab = pair.a.connect(&address).unwrap();
    }
    pair.a.send(pair.ab, 0, 7, &[]).unwrap();
    pair.a.flush(pair.ab, 1).unwrap();
    assert_eq!(pair.done(1), Ok(0));
    pair.until(|_, b| b.seen.headers() == [7]);
}

fn a_failed_device_is_reported(rig: &Rig) {
    a_dead_device_is_reported(rig, Nic::fail_device);
}

fn a_killed_device_is_reported(rig: &Rig) {
    a_dead_device_is_reported(rig, Nic::kill_device);
}

fn an_unplugged_device_is_reported(rig: &Rig) {
    a_dead_device_is_reported(rig, Nic::unplug);
}

/// The time-out is beyond the test's patience, so only the device's event can end the requests.
fn a_dead_device_is_reported(rig: &Rig, end: fn(&Nic, usize)) {
    let mut pair = apart(rig, rig.builder().timeout(10 * PATIENCE));
    let ((_, remote), (sink, _)) = (pair.b().expose_all(&[0; 8]), pair.a.expose_all(&[0; 8]));
    pair.settle(rig);
    rig.nic().pause();
    pair.a.get(pair.ab, &[Piece::new(Span::new(sink, 0, 8), remote)], 1).unwrap();
    end(rig.nic(), 0);
    rig.nic().resume();
    pair.a.until(|a| !a.seen.closed.is_empty());
    let seen = &pair.a.seen;
    assert!(matches!(seen.done[..], [(1, Err(LinkError::Device(_)))]), "{seen:?}");
    assert!(matches!(seen.closed[..], [(_, LinkError::Device(_))]), "{seen:?}");
    assert_eq!(pair.a.wait(PATIENCE).unwrap_err().kind(), ErrorKind::Device);
    pair.a.detach(sink).unwrap();
}

/// How often this thread has slept, which the load of the machine does not change.
fn sleeps() -> u64 {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

/// A stopped NIC never flushes a QP, so a call that waited for that would take its whole bound.
fn endpoints_end_without_sleeping_while_the_nic_is_stopped(rig: &Rig) {
    let mut star = Star::new(rig, rig.builder(), rig.small(), 4);
    star.spokes.iter_mut().for_each(|spoke| spoke.node.abort(spoke.to_hub));
    star.step_spokes();
    rig.nic().run_until_idle();
    rig.nic().pause();
    for spoke in &star.spokes {
        star.hub.send(spoke.from_hub, 0, 0, &[0; 1000]).unwrap();
    }
    let (before, start) = (sleeps(), cpu_time());
    (0..4).for_each(|_| _ = star.hub.step());
    // Each verb sleeps until the emulator has answered it.
    let (slept, spun) = (sleeps() - before, cpu_time() - start);
    assert!(slept < 200 && spun < 25, "it slept {slept} times, and spun for {spun} ticks");
    rig.nic().resume();
    star.until(|star| star.hub.seen.closed.len() == 4);
}

/// The CPU time of this thread, in hundredths of a second.
fn cpu_time() -> u64 {
    let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    fields.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}
