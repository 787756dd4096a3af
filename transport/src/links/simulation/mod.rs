//! The protocol with no device: its two sides, their packets as bytes, and a simulated clock. A side
//! alone is reliable UD, and a `host` adds RC, DC and the ending of endpoints.
//!
//! Tests drive it with a seeded network, and the fuzzer with a [script](run).

#[cfg(test)]
mod guarantees;
#[cfg(test)]
mod host;
#[cfg(test)]
mod incast;
mod script;
#[cfg(test)]
mod tests;

use zerocopy::{FromZeros, IntoBytes};

use super::error::LinkError;
use super::protocol::handshake::HelloAction;
use super::protocol::retransmit::RetransmitQueues;
use super::protocol::stream::Order;
use super::protocol::timer::{Tick, Timers};
use super::protocol::{Connection, OwedControl, State, Time};
use super::wire::id::Endpoint;
use super::wire::packet::{BaseHeader, Control, Data, Header, Hello, Packet, kind};

pub use script::run;

const MILLISECOND: Time = 1_000_000;
const TIMERS: Timers =
    Timers { retransmit: 10 * MILLISECOND, timeout: 30_000 * MILLISECOND, keep_alive: true };

type Bytes = Vec<u8>;

/// What a worker does around one connection. Its messages are numbered by their headers.
struct Side {
    connection: Connection<Bytes>,
    copies: RetransmitQueues<Bytes>,
    /// Tells the two sides' endpoints apart.
    index: usize,
    epoch: u64,
    window: u16,
    /// The datagrams for the network to take.
    output: Vec<Bytes>,
    /// How many messages this connection has sent, and how many of their copies it has released.
    sent: u64,
    released: u64,
    /// The headers of the messages that have arrived and hold a credit.
    arrived: Vec<u64>,
    duplicates: u64,
    stale: u64,
    retransmissions: u64,
}

impl Side {
    fn new(index: usize, window: u16) -> Self {
        Self {
            connection: Connection::new(Endpoint::new(index, 1), window),
            copies: RetransmitQueues::new(),
            index,
            epoch: 1,
            window,
            output: Vec::new(),
            sent: 0,
            released: 0,
            arrived: Vec::new(),
            duplicates: 0,
            stale: 0,
            retransmissions: 0,
        }
    }

    /// Abandons the connection without telling the peer, and begins another at the same index.
    fn restart(&mut self) {
        self.connection.clear(&mut self.copies, |_| self.released += 1);
        assert_eq!(self.released, self.sent, "each copy is released once");
        self.epoch += 1;
        self.connection = Connection::new(Endpoint::new(self.index, self.epoch), self.window);
        (self.sent, self.released) = (0, 0);
        self.arrived.clear();
    }

    /// Sends a message, unless there is no credit.
    fn send(&mut self, header: u64) -> bool {
        if self.connection.state() != State::Open || !self.connection.has_credit() {
            return false;
        }
        let base = BaseHeader::message(0, header);
        let (header, _, copy) = self.connection.send_lossy(base, &mut self.copies);
        *copy = header.as_bytes().to_vec();
        self.output.push(copy.clone());
        self.sent += 1;
        assert!(self.sent - self.released <= self.window.into(), "the window holds");
        true
    }

    /// Takes the messages that have arrived, and frees their credits.
    fn handle(&mut self) -> Vec<u64> {
        self.arrived.iter().for_each(|_| self.connection.consume());
        std::mem::take(&mut self.arrived)
    }

    fn tick(&mut self, now: Time) -> Tick {
        self.connection.tick(now, &TIMERS, false, &mut self.copies)
    }

    /// Sends what the connection owes.
    fn send_control(&mut self) {
        self.connection.resend(&mut self.copies, |_, copy| {
            self.output.push(copy.clone());
            self.retransmissions += 1;
            true
        });
        match self.connection.take_control() {
            Some(OwedControl::Hello(header)) => {
                let mut hello = Hello::new_zeroed();
                (hello.address.mtu, hello.address.packet_size) = (4096.into(), 4096.into());
                (hello.epoch, hello.window) = (self.epoch.into(), self.window.into());
                hello.is_ready = (self.connection.state() > State::Connecting).into();
                self.output.push([header.as_bytes(), hello.as_bytes()].concat());
            }
            Some(OwedControl::Ack(header, sack)) => {
                self.output.push([header.as_bytes(), sack.as_bytes()].concat());
            }
            None => {}
        }
        assert!(!self.connection.owes(), "nothing is owed after sending");
    }

    fn receive(&mut self, datagram: &[u8]) {
        let local = self.connection.local();
        let release = |_: &mut Bytes| self.released += 1;
        match Packet::parse(datagram) {
            Some(Packet::Control { to, from, control: Control::Hello { hello, .. } }) => {
                match self.connection.on_hello(to, from, hello) {
                    HelloAction::Accept => self.connection.accept_peer(hello, true),
                    HelloAction::Replaced => self.restart(),
                    HelloAction::Stale => self.stale += 1,
                    HelloAction::Answer => {}
                }
            }
            Some(Packet::Control { to, from, control: Control::Ack(ack) }) => {
                let copies = &mut self.copies;
                let is_taken = to == local && self.connection.on_ack(from, ack, copies, release);
                self.stale += u64::from(!is_taken);
                if to != local && ack.kind != kind::ACK {
                    self.output
                        .push(Header::reset(from, to, LinkError::Reset, None).as_bytes().to_vec());
                }
            }
            Some(Packet::Control { to, from, control: Control::Reset { cause: reason, .. } })
                if to == local =>
            {
                match self.connection.on_reset(from, reason, true) {
                    true => self.restart(),
                    false => self.stale += 1,
                }
            }
            Some(Packet::Data { to, sequence, .. }) if to == local => {
                let (keep, copies) = (|| Some(datagram.to_vec()), &mut self.copies);
                match self.connection.on_data(sequence, keep, copies, release) {
                    Order::Next => self.accept(datagram.to_vec()),
                    Order::Early => {}
                    Order::Duplicate => self.duplicates += 1,
                    Order::Invalid => self.stale += 1,
                }
            }
            _ => self.stale += 1,
        }
    }

    fn accept(&mut self, first: Bytes) {
        let mut next = Some(first);
        while let Some(packet) = next {
            match Packet::parse(&packet) {
                Some(Packet::Data { data: Data::Message { header, .. }, .. }) => {
                    self.arrived.push(header);
                }
                _ => self.connection.consume(),
            }
            next = self.connection.next_early();
        }
        assert!(self.arrived.len() <= usize::from(self.window) + 8, "credits bound what waits");
    }
}
