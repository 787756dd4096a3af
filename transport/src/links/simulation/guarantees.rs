//! The guarantees on each link, between two hosts under seeded faults.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;

use super::host::{Event, Host};
use super::{Bytes, MILLISECOND, TIMERS};
use crate::links::error::LinkError;
use crate::links::protocol::Time;
use crate::links::wire::address::Link;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::kind;

/// What one endpoint has sent.
#[derive(Debug, Default)]
struct Stream {
    confirmed: u64,
    delivered: u64,
    receiver: Option<Endpoint>,
    /// How many messages it sent, and why it ended.
    end: Option<(u64, LinkError)>,
    has_receiver_died: bool,
}

/// What one host's application has seen.
#[derive(Default)]
struct Ledger {
    /// By epoch.
    streams: BTreeMap<u64, Stream>,
    closed: HashMap<Endpoint, LinkError>,
}

#[derive(Debug, Default)]
struct Tally {
    operations: u64,
    flushes: u64,
    reads: u64,
    lost_resets: u64,
    time_outs: u64,
    restarts: u64,
}

struct World {
    rng: Rng,
    hosts: [Host; 2],
    ledgers: [Ledger; 2],
    /// In flight to each host.
    wires: [Vec<Bytes>; 2],
    now: Time,
    /// Nothing crosses until then.
    outage_end: Time,
    tally: Tally,
}

impl World {
    fn new(link: Link, seed: u64) -> Self {
        let hosts = [0, 1].map(|number| Host::new(link, number));
        let (ledgers, wires, tally) = Default::default();
        Self { rng: Rng::with_seed(seed), hosts, ledgers, wires, now: 0, outage_end: 0, tally }
    }

    fn operate(&mut self, at: usize, has_faults: bool) {
        let host = &mut self.hosts[at];
        host.connect();
        let is_accepted = match self.rng.usize(..2000) {
            0..5 => host.flush(true),
            5..25 if has_faults => return host.abort(),
            25 if has_faults => return self.restart(at),
            26 if has_faults && self.now >= self.outage_end => {
                return self.outage_end = self.now + self.rng.u64(..2 * TIMERS.timeout);
            }
            27..400 => host.flush(false),
            400..600 => host.read(),
            _ => host.send(),
        };
        self.tally.operations += u64::from(is_accepted);
    }

    /// A death excuses only what was for endpoints that the application had not seen closed.
    fn restart(&mut self, at: usize) {
        self.hosts[at].restart();
        self.tally.restarts += 1;
        let [ours, theirs] = self.ledgers.get_disjoint_mut([at, 1 - at]).unwrap();
        let epoch = self.hosts[1 - at].epoch;
        for epoch in epoch.saturating_sub(2)..=epoch {
            let stream = theirs.streams.entry(epoch).or_default();
            stream.has_receiver_died |=
                stream.receiver.is_none_or(|it| !ours.closed.contains_key(&it));
        }
    }

    /// Gives one of the NICs, the wires and the workers a turn.
    fn step(&mut self) {
        let (at, is_cut) = (self.rng.usize(..2), self.now < self.outage_end);
        self.now += if is_cut { 100 * MILLISECOND } else { MILLISECOND / 4 };
        let [host, other] = self.hosts.get_disjoint_mut([at, 1 - at]).unwrap();
        let (rng, wire) = (&mut self.rng, &mut self.wires[at]);
        (0..rng.usize(..4)).for_each(|_| host.place());
        match rng.usize(..3) {
            0 if is_cut => wire.clear(),
            0 => (0..rng.usize(..8)).for_each(|_| host.run_wqe(other)),
            1 if !is_cut => {
                for _ in 0..rng.usize(..8).min(wire.len()) {
                    let datagram =
                        wire.remove(if rng.u8(..10) == 0 { rng.usize(..wire.len()) } else { 0 });
                    wire.extend((rng.u8(..20) == 0).then(|| datagram.clone()));
                    let is_reset = datagram[1] == kind::RESET;
                    if rng.u8(..10) >= if is_reset { 5 } else { 1 } {
                        host.receive_datagram(datagram);
                    } else {
                        self.tally.lost_resets += u64::from(is_reset);
                    }
                }
            }
            _ => host.progress(self.now, rng.usize(1..16), rng.u8(..4) == 0),
        }
        self.wires[1 - at].append(&mut host.datagrams);
        self.note_events(at);
    }

    fn note_events(&mut self, at: usize) {
        let [ours, theirs] = self.ledgers.get_disjoint_mut([at, 1 - at]).unwrap();
        for event in self.hosts[at].events.drain(..) {
            match event {
                Event::Message { at, header } => {
                    assert!(!ours.closed.contains_key(&at), "a message came after Closed");
                    let stream = theirs.streams.entry(header >> 32).or_default();
                    assert_eq!(*stream.receiver.get_or_insert(at), at);
                    assert_eq!(header & 0xffff_ffff, stream.delivered, "it is out of order");
                    stream.delivered += 1;
                }
                Event::Flushed { epoch, messages } => {
                    ours.streams.entry(epoch).or_default().confirmed = messages;
                    self.tally.flushes += 1;
                }
                Event::Read { was_lent } => {
                    assert!(was_lent, "a READ succeeded after its source had gone back");
                    self.tally.reads += 1;
                }
                Event::Closed { at, cause } => assert_eq!(ours.closed.insert(at, cause), None),
                Event::Ended { epoch, messages, cause } => {
                    ours.streams.entry(epoch).or_default().end = Some((messages, cause));
                    self.tally.time_outs += u64::from(cause == LinkError::TimedOut);
                }
            }
        }
    }

    /// Closes what is open, and runs until every endpoint has ended.
    fn drain(&mut self) {
        let deadline = self.now.max(self.outage_end) + 3 * TIMERS.timeout;
        while !self.hosts.iter().all(Host::is_idle) {
            self.hosts.iter_mut().for_each(|host| _ = host.flush(true));
            self.step();
            assert!(self.now < deadline, "an endpoint never ends");
        }
    }
}

fn simulate(link: Link, seed: u64, operations: u64, has_faults: bool) -> Tally {
    let mut world = World::new(link, seed);
    while world.tally.operations < operations {
        let at = world.rng.usize(..2);
        world.operate(at, has_faults);
        world.note_events(at);
        world.step();
        assert!(world.now < 1000 * operations * MILLISECOND, "seed {seed}: it has stalled");
    }
    world.drain();
    for at in 0..2 {
        for stream in world.ledgers[at].streams.values().filter(|it| !it.has_receiver_died) {
            assert!(stream.delivered >= stream.confirmed, "{link}, seed {seed}: {stream:?}");
            let Some((sent, cause)) = stream.end else { continue };
            let theirs = stream.receiver.and_then(|it| world.ledgers[1 - at].closed.get(&it));
            let has_error = cause != LinkError::Closed || theirs != Some(&LinkError::Closed);
            let is_whole = stream.delivered == sent;
            assert!(is_whole || has_faults && has_error, "{link}, seed {seed}: {stream:?}");
            // A late hello opens an endpoint that nobody answers.
            let is_clean = has_faults || sent == 0 || cause == LinkError::Closed;
            assert!(is_clean, "{link}, seed {seed}: loss alone gave {stream:?}");
        }
    }
    world.tally
}

const LINKS: [Link; 3] = [Link::Rc, Link::Dc, Link::Ud];

#[test]
fn no_success_is_false_under_aborts_time_outs_restarts_and_lost_resets() {
    for link in LINKS {
        let tally = simulate(link, 1, 15_000, true);
        let faults = [tally.lost_resets, tally.time_outs, tally.restarts];
        assert!(tally.flushes > 1000 && !faults.contains(&0), "{link}: {tally:?}");
        assert!(link == Link::Ud || tally.reads > 500, "{link}: {tally:?}");
    }
}

#[test]
fn lost_control_datagrams_change_no_outcome() {
    for link in LINKS {
        let tally = simulate(link, 1, 10_000, false);
        assert!(tally.lost_resets > 0 && tally.flushes > 1000, "{link}: {tally:?}");
    }
}

#[test]
#[ignore = "long: a million operations on each link, with every fault and with loss alone"]
fn full_the_guarantees_hold_for_many_seeds() {
    for (link, seed) in LINKS.into_iter().flat_map(|link| (2..12).map(move |seed| (link, seed))) {
        simulate(link, seed, 100_000, true);
        simulate(link, seed, 100_000, false);
    }
}
