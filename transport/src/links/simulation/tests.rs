//! The protocol under a seeded network, and in single scenarios.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;
use crate::links::wire::packet::{Counts, Sack};

/// Loses, duplicates and delays a tenth of the datagrams each.
struct Network {
    rng: fastrand::Rng,
    /// What arrives at each step from now, and at which side.
    future: VecDeque<Vec<(usize, Bytes)>>,
}

impl Network {
    fn new(seed: u8) -> Self {
        Self { rng: fastrand::Rng::with_seed(seed.into()), future: VecDeque::new() }
    }

    fn carry(&mut self, to: usize, datagram: Bytes) {
        let [is_lost, is_duplicated, is_delayed] = [(); 3].map(|()| self.rng.u8(..10) == 0);
        if is_lost {
            return;
        }
        if is_duplicated {
            // A copy can be late by many windows.
            let delay = self.rng.usize(..2000);
            self.deliver(delay, to, datagram.clone());
        }
        let delay = if is_delayed { self.rng.usize(1..=8) } else { 0 };
        self.deliver(delay, to, datagram);
    }

    fn deliver(&mut self, delay: usize, to: usize, datagram: Bytes) {
        if self.future.len() <= delay {
            self.future.resize_with(delay + 1, Vec::new);
        }
        self.future[delay].push((to, datagram));
    }
}

/// Has the two sides connect at once and send `counts` messages.
fn simulate(seed: u8, windows: [u16; 2], counts: [u64; 2]) -> [Side; 2] {
    let (mut sides, mut network) =
        ([0, 1].map(|at| Side::new(at, windows[at])), Network::new(seed));
    let (mut handled, mut step) = ([0; 2], 0);
    while (0..2).any(|at| sides[at].released < counts[at] || handled[1 - at] < counts[at]) {
        step += 1;
        for (to, datagram) in network.future.pop_front().unwrap_or_default() {
            sides[to].receive(&datagram);
        }
        for (at, side) in sides.iter_mut().enumerate() {
            // Now and then the handler is away, and the credits run out.
            if step % 1000 >= 30 {
                for header in side.handle() {
                    assert_eq!(header, handled[at], "seed {seed}");
                    handled[at] += 1;
                }
            }
            while side.sent < counts[at] && side.send(side.sent) {}
            assert_ne!(side.tick(step * TIMERS.fast()), Tick::Silent, "seed {seed}");
            side.send_control();
            side.output.drain(..).for_each(|datagram| network.carry(1 - at, datagram));
            assert_eq!(side.epoch, 1, "seed {seed}: the connection was reset");
        }
        assert!(step < 1000 + 100 * (counts[0] + counts[1]), "seed {seed}: it has stalled");
    }
    for (to, datagram) in network.future.into_iter().flatten() {
        sides[to].receive(&datagram);
    }
    assert_eq!(handled, [counts[1], counts[0]]);
    assert!(sides.iter().all(|side| side.arrived.is_empty()));
    sides
}

#[test]
fn messages_arrive_once_and_in_order_across_the_wrap() {
    send_across_the_wrap([18_000, 6_000]);
}

#[test]
#[ignore = "long"]
fn full_a_million_messages_arrive_once_and_in_order_across_the_wrap() {
    send_across_the_wrap([900_000, 100_000]);
}

fn send_across_the_wrap(counts: [u64; 2]) {
    let first = Side::new(0, 1).connection.next_seq();
    for side in &simulate(1, [64, 64], counts) {
        assert_eq!(u64::from(first) + side.sent, (1 << 32) + u64::from(side.connection.next_seq()));
        assert!(side.duplicates > 0 && side.retransmissions > side.sent / 10);
        // Selective acknowledgements avoid retransmitting whole windows.
        assert!(side.retransmissions < side.sent / 2, "{}", side.retransmissions);
    }
}

#[test]
fn every_window_works() {
    for (seed, windows) in (2..).zip([[1, 1], [2, 64], [3, 3], [1024, 200], [1024, 1024]]) {
        simulate(seed, windows, [3000, 1500]);
    }
}

#[test]
#[ignore = "long"]
fn full_many_seeds() {
    (1..=100).for_each(|seed| _ = simulate(seed, [u16::from(seed), 128], [200_000, 200_000]));
}

/// Delivers every packet, with no faults, until neither side sends any more.
fn exchange(a: &mut Side, b: &mut Side) {
    loop {
        a.send_control();
        b.send_control();
        if a.output.is_empty() && b.output.is_empty() {
            return;
        }
        a.output.drain(..).for_each(|datagram| b.receive(&datagram));
        b.output.drain(..).for_each(|datagram| a.receive(&datagram));
    }
}

fn connected() -> (Side, Side) {
    let (mut a, mut b) = (Side::new(0, 8), Side::new(1, 8));
    exchange(&mut a, &mut b);
    assert_eq!([a.connection.state(), b.connection.state()], [State::Open; 2]);
    (a, b)
}

#[test]
fn packets_from_before_a_reset_are_dropped_and_counted() {
    let (mut a, mut b) = connected();
    (0..3).for_each(|header| assert!(a.send(header)));
    let old_data = a.output[0].clone();
    a.output.drain(..).for_each(|datagram| b.receive(&datagram));
    assert_eq!(b.handle(), [0, 1, 2]);
    b.tick(0);
    b.send_control();
    let old_ack = b.output.pop().unwrap();

    a.restart();
    exchange(&mut a, &mut b);
    assert!(a.send(10));
    let (new_data, stale) = (a.output.pop().unwrap(), [a.stale, b.stale]);
    a.receive(&old_ack);
    b.receive(&old_data);
    assert_eq!([a.stale, b.stale], stale.map(|count| count + 1));
    assert_eq!((a.released, b.handle()), (0, vec![]));

    b.receive(&new_data);
    assert!(a.send(11));
    exchange(&mut a, &mut b);
    assert_eq!(b.handle(), [10, 11]);
}

#[test]
fn an_acknowledgement_of_what_was_never_sent_changes_nothing() {
    let (mut a, b) = connected();
    assert!(a.send(0));
    let (next, to, from) = (a.connection.next_seq(), a.connection.local(), b.connection.local());
    let ack = |received: u32, consumed: u32, early: u128| {
        let header =
            Header::new(to, BaseHeader::new(kind::ACK, from.bits()), Counts { next: 0, consumed });
        let sack = Sack { received: received.into(), early: early.into() };
        [header.as_bytes(), sack.as_bytes()].concat()
    };
    let far = next.wrapping_add(1 << 31);
    let forged = [
        (next + 1, next, 0),
        (next, next + 1, 0),
        (next - 1, next, 0),
        (far, far, 0),
        (next - 1, next - 1, 2),
    ];
    for (count, (received, consumed, early)) in (1..).zip(forged) {
        a.receive(&ack(received, consumed, early));
        assert_eq!((a.stale, a.released, a.connection.credits()), (count, 0, 7));
    }
    a.receive(&ack(next, next, 0));
    assert_eq!((a.released, a.connection.credits()), (1, 8));
}

#[test]
fn retransmission_backs_off_and_a_silent_peer_is_reported_on_time() {
    let (mut a, _) = connected();
    assert!(a.send(0));
    let mut resent = Vec::new();
    let end = (0..).find(|&ms| {
        let (before, tick) = (a.retransmissions, a.tick(ms * MILLISECOND));
        a.send_control();
        resent.extend((a.retransmissions > before).then_some(ms));
        tick == Tick::Silent
    });
    assert_eq!(resent[..9], [10, 30, 70, 150, 310, 630, 1270, 1910, 2550]);
    // The last probe goes a whole time-out after the first, and gets its own wait.
    assert_eq!(end, Some(resent.last().unwrap() + 640));
    assert!((30_010..30_650).contains(resent.last().unwrap()));
}

#[test]
fn an_idle_peer_is_probed_and_lives_on_if_it_answers() {
    let (mut a, mut b) = connected();
    for step in 0..1000 {
        assert_ne!(a.tick(step * TIMERS.slow()), Tick::Silent);
        exchange(&mut a, &mut b);
    }
    let silent = (1000..).find(|step| a.tick(step * TIMERS.slow()) == Tick::Silent);
    assert!((1008..=1012).contains(&silent.unwrap()), "{silent:?}");
}

#[test]
fn a_gap_is_filled_without_waiting_for_the_timer() {
    let (mut a, mut b) = connected();
    (0..5).for_each(|header| assert!(a.send(header)));
    a.output.remove(1);
    exchange(&mut a, &mut b);
    assert_eq!((b.handle(), a.retransmissions, b.duplicates), (vec![0, 1, 2, 3, 4], 1, 0));
}

#[test]
fn a_lost_credit_is_asked_for() {
    let (mut a, mut b) = connected();
    while a.send(0) {}
    exchange(&mut a, &mut b);
    b.tick(0);
    exchange(&mut a, &mut b);
    assert_eq!(b.handle().len(), 8);
    b.send_control();
    b.output.clear();
    assert!(!a.send(1));
    for now in [1, 1 + TIMERS.retransmit] {
        assert_eq!(a.tick(now), Tick::Waiting);
    }
    exchange(&mut a, &mut b);
    assert_eq!(a.connection.credits(), 8);
}

proptest! {
    #[test]
    fn any_script_holds(script in prop::collection::vec(any::<u8>(), 0..1500)) {
        run(&script);
    }

    #[test]
    fn any_honest_script_recovers(script in prop::collection::vec(0..192u8, 0..1500)) {
        run(&script);
    }
}
