//! Interprets any bytes as the actions of a network, and of a peer that forges packets.

use super::{Bytes, MILLISECOND, Side};
use crate::links::protocol::State;
use crate::links::protocol::timer::Tick;
use crate::links::wire::address::WorkerAddress;
use crate::links::wire::packet::Packet;

/// The most datagrams that the network holds for one side.
const CAPACITY: usize = 512;
/// The milliseconds in which a network with no more faults must deliver everything.
const RECOVERY: usize = 20_000;

struct World {
    sides: [Side; 2],
    /// In flight to each side.
    wires: [Vec<Bytes>; 2],
    now: u64,
    /// The header of the last message that each side handled.
    last: [Option<u64>; 2],
    is_unforged: bool,
}

/// Runs a script, and panics if the protocol does, or breaks a bound.
///
/// Until the script forges a packet, each connection's messages must also arrive once and in order,
/// and all must arrive once the faults stop.
pub fn run(script: &[u8]) {
    let _ = (Packet::parse(script), WorkerAddress::from_bytes(script));
    let mut bytes = script.iter().copied();
    let sides = [0, 1].map(|index| Side::new(index, bytes.next().map_or(1, |n| u16::from(n) + 1)));
    let wires = Default::default();
    let mut world = World { sides, wires, now: 0, last: [None; 2], is_unforged: true };
    while let Some((action, argument)) = bytes.next().zip(bytes.next()) {
        world.act(usize::from(action & 1), action >> 1, argument, &mut bytes);
        world.collect();
    }
    if world.is_unforged {
        world.recover();
    }
}

impl World {
    fn act(&mut self, at: usize, action: u8, argument: u8, rest: &mut impl Iterator<Item = u8>) {
        let (side, wire) = (&mut self.sides[at], &mut self.wires[at]);
        let chosen = usize::from(argument).checked_rem(wire.len());
        match (action % 32, chosen) {
            (0..=4, _) => {
                (0..=argument % 16).for_each(|_| _ = side.send(side.epoch << 32 | side.sent))
            }
            (5..=9, _) => {
                wire.drain(..wire.len().min(argument.into())).for_each(|it| side.receive(&it))
            }
            (10..=12, Some(chosen)) => side.receive(&wire.remove(chosen)),
            (13..=14, Some(chosen)) => side.receive(&wire[chosen]),
            (15..=16, Some(chosen)) => drop(wire.remove(chosen)),
            (17..=19, _) => self.handle(at),
            (20..=23, _) => self.pass(u64::from(argument).pow(2) * MILLISECOND / 16),
            (24, _) if argument < 32 => side.restart(),
            // A real packet with one byte changed gets further than any bytes would.
            (25, Some(chosen)) if action >= 96 => {
                let (mut forged, place) = (wire[chosen].clone(), rest.next().unwrap_or(0));
                let place = usize::from(place) % forged.len();
                forged[place] = forged[place].wrapping_add(rest.next().unwrap_or(1));
                side.receive(&forged);
                self.is_unforged = false;
            }
            (26, _) if action >= 96 => {
                let mut forged: Bytes = rest.take(argument.into()).collect();
                let local = side.connection.local().bits().to_le_bytes();
                forged.iter_mut().zip(local).skip(2).for_each(|(byte, local)| *byte = local);
                side.receive(&forged);
                self.is_unforged = false;
            }
            _ => side.send_control(),
        }
    }

    fn collect(&mut self) {
        for (side, wire) in self.sides.iter_mut().zip(self.wires.iter_mut().rev()) {
            wire.append(&mut side.output);
            wire.truncate(CAPACITY);
        }
    }

    fn handle(&mut self, at: usize) {
        for header in self.sides[at].handle() {
            let is_next = match self.last[at].replace(header) {
                Some(last) if last >> 32 == header >> 32 => header == last + 1,
                last => header as u32 == 0 && last < Some(header),
            };
            assert!(is_next || !self.is_unforged, "message {header:#x} is out of order");
        }
    }

    fn pass(&mut self, time: u64) {
        self.now += time;
        for side in &mut self.sides {
            if side.tick(self.now) == Tick::Silent {
                side.restart();
            }
        }
    }

    fn recover(&mut self) {
        for _ in 0..RECOVERY / 10 {
            self.pass(10 * MILLISECOND);
            for at in 0..2 {
                self.wires[at].drain(..).for_each(|datagram| self.sides[at].receive(&datagram));
                self.handle(at);
                self.sides[at].send_control();
                self.collect();
            }
            let is_settled = |at: usize| {
                let (side, peer) = (&self.sides[at], &self.sides[1 - at]);
                let newest = side.sent.checked_sub(1).map(|number| side.epoch << 32 | number);
                side.connection.state() == State::Open
                    && side.connection.remote() == peer.connection.local()
                    && side.released == side.sent
                    && (newest.is_none() || self.last[1 - at] == newest)
            };
            if is_settled(0) && is_settled(1) {
                return;
            }
        }
        panic!("the connection did not recover");
    }
}
