//! A worker with one peer and a model of its NIC, on any link.
//!
//! The connection, the packets, the status words and the record of an ended endpoint are the
//! worker's own. The order in which they are used follows `worker/end.rs` and `endpoint/issue.rs`.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::{Bytes, Side, TIMERS};
use crate::links::endpoint::table::Ended;
use crate::links::error::LinkError;
use crate::links::protocol::handshake::HelloAction;
use crate::links::protocol::timer::Tick;
use crate::links::protocol::{Connection, State, Time};
use crate::links::wire::address::Link;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{BaseHeader, Control, Data, Header, Hello, Packet, kind, status};

const WINDOW: u16 = 8;

/// What a host tells its application.
#[derive(Debug)]
pub(super) enum Event {
    /// A header has the sender's epoch and the message's number.
    Message {
        at: Endpoint,
        header: u64,
    },
    /// A flush or a close has covered this many messages of the epoch.
    Flushed {
        epoch: u64,
        messages: u64,
    },
    /// A READ has succeeded, and its source had or had not gone back to its owner.
    Read {
        was_lent: bool,
    },
    Closed {
        at: Endpoint,
        cause: LinkError,
    },
    /// An endpoint has ended after this many messages.
    Ended {
        epoch: u64,
        messages: u64,
        cause: LinkError,
    },
}

enum Wqe {
    Send(Bytes),
    Nop,
    /// Of memory that the peer lends for as long as its endpoint lives.
    Read,
    WriteSent(u32),
    ReadStatus(u32),
}

enum Cqe {
    Datagram(Bytes),
    Receive(Bytes),
    /// Of the last WQE of a request. On DC it has the peer's status, and the number that was written.
    Done {
        at: Endpoint,
        was_lent: Option<bool>,
        status: Option<([u8; 8], u32)>,
    },
    RetryExceeded(Endpoint),
}

struct Flush {
    messages: u64,
    next_seq: u32,
    /// On RC and DC, it ends with this count of completions.
    completions: u64,
    is_close: bool,
}

struct Peer {
    side: Side,
    messages: u64,
    send_queue: VecDeque<Wqe>,
    /// What the last READ found, until its request completes.
    was_lent: Option<bool>,
    posted: u64,
    completed: u64,
    flushes: VecDeque<Flush>,
    is_ours: bool,
    is_closing: bool,
    has_peer_closed: bool,
}

struct Past {
    endpoint: Endpoint,
    ended: Ended,
    /// Until `Closed` is reported: what the peer may have been shown, and how long to wait for it.
    draining: Option<(Option<u32>, Time)>,
}

pub(super) struct Host {
    link: Link,
    number: u64,
    pub(super) epoch: u64,
    now: Time,
    peer: Option<Peer>,
    /// By index, as are the status words.
    past: Vec<Option<Past>>,
    status: Vec<[[u8; 8]; 2]>,
    /// Messages that a DC target has acknowledged, and whose CQEs it has not yet written.
    placing: VecDeque<Bytes>,
    cq: VecDeque<Cqe>,
    pub(super) datagrams: Vec<Bytes>,
    pub(super) events: Vec<Event>,
}

impl Peer {
    fn local(&self) -> Endpoint {
        self.side.connection.local()
    }

    fn takes_requests(&self) -> bool {
        self.side.connection.state() == State::Open && !self.is_closing
    }

    /// Posts a request, of which only the last WQE is signalled.
    fn post<const N: usize>(&mut self, wqes: [Wqe; N]) {
        self.send_queue.extend(wqes);
        self.posted += 1;
    }

    fn flush(&mut self, link: Link, is_close: bool) {
        let next_seq = self.side.connection.next_seq();
        match link {
            Link::Rc => self.post([Wqe::Nop]),
            _ if self.side.connection.has_arrived(next_seq) => {}
            Link::Dc => self.post([Wqe::WriteSent(next_seq), Wqe::ReadStatus(next_seq)]),
            _ => self.side.connection.probe(),
        }
        let (messages, completions) = (self.messages, self.posted);
        self.flushes.push_back(Flush { messages, next_seq, completions, is_close });
        self.is_closing |= is_close;
    }
}

/// The application's calls.
impl Host {
    pub(super) fn new(link: Link, number: u64) -> Self {
        let (past, status, placing, cq, datagrams, events) = Default::default();
        let (epoch, now, peer) = (0, 0, None);
        Self { link, number, epoch, now, peer, past, status, placing, cq, datagrams, events }
    }

    /// Dies without a word, and starts again.
    pub(super) fn restart(&mut self) {
        *self = Self { epoch: self.epoch, now: self.now, ..Self::new(self.link, self.number) };
    }

    pub(super) fn is_idle(&self) -> bool {
        self.peer.is_none() && self.past.iter().flatten().all(|past| past.draining.is_none())
    }

    pub(super) fn connect(&mut self) {
        if self.peer.is_none() {
            self.open().is_ours = true;
        }
    }

    pub(super) fn send(&mut self) -> bool {
        let Some(peer) = self.peer.as_mut().filter(|peer| peer.takes_requests()) else {
            return false;
        };
        let header = peer.side.epoch << 32 | peer.messages;
        let has_credit = peer.side.connection.has_credit();
        if self.link == Link::Ud {
            peer.side.send(header);
        } else if has_credit {
            let header = peer.side.connection.send(BaseHeader::message(0, header));
            peer.send_queue.push_back(Wqe::Send(header.as_bytes().to_vec()));
        }
        peer.messages += u64::from(has_credit);
        has_credit
    }

    pub(super) fn flush(&mut self, is_close: bool) -> bool {
        let peer = self.peer.as_mut().filter(|peer| peer.takes_requests());
        peer.map(|peer| peer.flush(self.link, is_close)).is_some()
    }

    /// A rendezvous by READ.
    pub(super) fn read(&mut self) -> bool {
        let Some(peer) = self.peer.as_mut().filter(|peer| peer.takes_requests()) else {
            return false;
        };
        let next_seq = peer.side.connection.next_seq();
        match self.link {
            Link::Rc => peer.post([Wqe::Read, Wqe::Nop]),
            Link::Dc => peer.post([Wqe::Read, Wqe::WriteSent(next_seq), Wqe::ReadStatus(next_seq)]),
            _ => return false,
        }
        true
    }

    pub(super) fn abort(&mut self) {
        self.end(LinkError::Aborted);
    }

    /// Handles up to `batch` completions, and the timers. A paused endpoint holds its messages.
    pub(super) fn progress(&mut self, now: Time, batch: usize, is_paused: bool) {
        self.now = now;
        for _ in 0..batch {
            let Some(cqe) = self.cq.pop_front() else {
                self.finish_draining();
                break;
            };
            self.on_completion(cqe);
            self.retire();
        }
        self.retire();
        if !is_paused {
            self.deliver(Side::handle);
        }
        let Some(Peer { side, flushes, posted, completed, .. }) = &mut self.peer else { return };
        let expecting = !flushes.is_empty() || completed < posted;
        if side.connection.tick(now, &TIMERS, expecting, &mut side.copies) == Tick::Silent {
            return self.end(LinkError::TimedOut);
        }
        side.send_control();
        self.datagrams.append(&mut side.output);
    }
}

/// The worker.
impl Host {
    fn open(&mut self) -> &mut Peer {
        let is_free = |past: &Option<Past>| past.as_ref().is_none_or(|it| it.draining.is_none());
        let index = self.past.iter().position(is_free).unwrap_or_else(|| {
            self.past.push(None);
            self.status.push(Default::default());
            self.past.len() - 1
        });
        self.epoch += 1;
        let (epoch, endpoint) = (self.epoch, Endpoint::new(index, 2 * self.epoch + self.number));
        (self.past[index], self.status[index][0]) = (None, status::open(endpoint));
        let connection = Connection::new(endpoint, WINDOW);
        self.peer.insert(Peer {
            side: Side { connection, epoch, ..Side::new(index, WINDOW) },
            messages: 0,
            send_queue: VecDeque::new(),
            was_lent: None,
            posted: 0,
            completed: 0,
            flushes: VecDeque::new(),
            is_ours: false,
            is_closing: false,
            has_peer_closed: false,
        })
    }

    fn deliver(&mut self, take: fn(&mut Side) -> Vec<u64>) {
        let Some(peer) = &mut self.peer else { return };
        let (at, headers) = (peer.local(), take(&mut peer.side));
        self.events.extend(headers.into_iter().map(|header| Event::Message { at, header }));
    }

    fn end(&mut self, cause: LinkError) {
        self.deliver(|side| std::mem::take(&mut side.arrived));
        let Some(Peer { side, messages, .. }) = self.peer.take() else { return };
        let (connection, endpoint) = (&side.connection, side.connection.local());
        let is_flushed = connection.state() == State::Closing;
        let reset = connection.reset(cause);
        let [open, sent] = &mut self.status[endpoint.index()];
        *open = status::ended(endpoint, cause);
        let confirmed = status::parse_sent(*sent, endpoint).filter(|_| self.link == Link::Dc);
        if reset.to() != Endpoint::NONE {
            self.datagrams.push(reset.as_bytes().to_vec());
        }
        let cause = if is_flushed { LinkError::Closed } else { cause };
        self.events.push(Event::Ended { epoch: side.epoch, messages, cause });
        let (ended, deadline) =
            (Ended::new(connection, 0, cause, reset), self.now + TIMERS.timeout / 2);
        let draining = Some((confirmed, deadline));
        self.past[endpoint.index()] = Some(Past { endpoint, ended, draining });
    }

    /// The CQ has just been found empty.
    fn finish_draining(&mut self) {
        for Past { endpoint, ended, draining } in self.past.iter_mut().flatten() {
            let is_over = |&mut (confirmed, deadline): &mut (Option<u32>, Time)| {
                !confirmed.is_some_and(|seq| ended.awaits(seq)) || self.now >= deadline
            };
            if draining.take_if(is_over).is_some() {
                self.events.push(Event::Closed { at: *endpoint, cause: ended.close() });
            }
        }
    }

    fn past(&mut self, endpoint: Endpoint) -> Option<&mut Ended> {
        let past = self.past.get_mut(endpoint.index())?.as_mut()?;
        (past.endpoint == endpoint).then_some(&mut past.ended)
    }

    fn live(&mut self, endpoint: Endpoint) -> Option<&mut Peer> {
        self.peer.as_mut().filter(|peer| peer.local() == endpoint)
    }

    /// Ends the flushes that are done, and the endpoint once both sides have closed.
    fn retire(&mut self) {
        let Some(peer) = &mut self.peer else { return };
        if peer.has_peer_closed && peer.takes_requests() {
            peer.flush(self.link, true);
        }
        let connection = &mut peer.side.connection;
        while let Some(flush) = peer.flushes.front()
            && peer.completed >= flush.completions
            && (self.link == Link::Rc || connection.has_arrived(flush.next_seq))
        {
            self.events.push(Event::Flushed { epoch: peer.side.epoch, messages: flush.messages });
            if flush.is_close {
                connection.close();
            }
            peer.flushes.pop_front();
        }
        if connection.state() == State::Closing && peer.has_peer_closed {
            self.end(LinkError::Closed);
        }
    }

    fn on_completion(&mut self, cqe: Cqe) {
        match cqe {
            Cqe::Datagram(packet) => self.on_datagram(&packet),
            Cqe::Receive(packet) => {
                let Some(Packet::Data { to, sequence, data: Data::Message { header, .. } }) =
                    Packet::parse(&packet)
                else {
                    unreachable!("only messages go on RC and DC");
                };
                if let Some(Peer { side, .. }) = self.live(to) {
                    let before = side.arrived.len();
                    side.receive(&packet);
                    assert_eq!(
                        side.arrived.len(),
                        before + 1,
                        "a reliable link's packet was dropped"
                    );
                } else if self.past(to).is_some_and(|ended| ended.take(sequence.seq)) {
                    self.events.push(Event::Message { at: to, header });
                }
            }
            Cqe::Done { at, was_lent, status } => {
                let Some(peer) = self.live(at) else { return };
                let Side { connection, copies, .. } = &mut peer.side;
                if let Some((word, sent)) = status {
                    if let Err(cause) = status::check_open(&word, connection.remote()) {
                        return self.end(cause);
                    }
                    connection.on_arrived(sent, copies, |_| {});
                }
                peer.completed += 1;
                self.events.extend(was_lent.map(|was_lent| Event::Read { was_lent }));
            }
            Cqe::RetryExceeded(at) if self.live(at).is_some() => self.end(LinkError::TimedOut),
            Cqe::RetryExceeded(_) => {}
        }
    }

    fn on_datagram(&mut self, packet: &[u8]) {
        let (to, from, control) = match Packet::parse(packet).expect("nothing is forged") {
            Packet::Control { to, from, control } => (to, from, control),
            Packet::Data { to, .. } => {
                return self.live(to).into_iter().for_each(|peer| peer.side.receive(packet));
            }
        };
        match (control, self.live(to)) {
            (Control::Hello { hello, .. }, _) => self.on_hello(to, from, hello),
            (Control::Ack(ack), Some(peer)) => {
                let stale = peer.side.stale;
                peer.side.receive(packet);
                peer.has_peer_closed |= ack.kind == kind::CLOSE && peer.side.stale == stale;
            }
            (Control::Ack(ack), None) if ack.kind != kind::ACK => {
                let first = self.past(to).map(|ended| ended.reset).filter(|it| it.to() == from);
                let reset = first.unwrap_or(Header::reset(from, to, LinkError::Reset, None));
                self.datagrams.push(reset.as_bytes().to_vec());
            }
            (Control::Reset { cause, received }, Some(Peer { side, is_ours, .. })) => {
                if !side.connection.on_reset(from, cause, *is_ours) {
                    return;
                }
                if let Some(received) = received {
                    side.connection.on_arrived(received, &mut side.copies, |_| {});
                    self.retire();
                }
                self.end(cause);
            }
            _ => {}
        }
    }

    fn on_hello(&mut self, to: Endpoint, from: Endpoint, hello: &Hello) {
        let is_lossy = self.link == Link::Ud;
        if let Some(Peer { side, .. }) = &mut self.peer {
            match side.connection.on_hello(to, from, hello) {
                HelloAction::Replaced => self.end(LinkError::Reset),
                HelloAction::Accept => return side.connection.accept_peer(hello, is_lossy),
                HelloAction::Stale | HelloAction::Answer => return,
            }
        }
        if to == Endpoint::NONE {
            self.open().side.connection.on_hello(to, from, hello);
        } else {
            self.datagrams
                .push(Header::reset(from, to, LinkError::Reset, None).as_bytes().to_vec());
        }
    }
}

/// The NIC.
impl Host {
    pub(super) fn receive_datagram(&mut self, datagram: Bytes) {
        self.cq.push_back(Cqe::Datagram(datagram));
    }

    /// Writes the CQE of one message that has been acknowledged.
    pub(super) fn place(&mut self) {
        self.cq.extend(self.placing.pop_front().map(Cqe::Receive));
    }

    /// Runs one WQE, if the other NIC answers.
    pub(super) fn run_wqe(&mut self, other: &mut Self) {
        let Some(peer) = self.peer.as_mut().filter(|peer| !peer.send_queue.is_empty()) else {
            return;
        };
        let (at, remote) = (peer.local(), peer.side.connection.remote());
        let target = other.live(remote).map(|it| &it.side.connection);
        let is_open = target.is_some_and(|it| it.state() > State::Connecting && it.remote() == at);
        if self.link == Link::Rc && !is_open && !matches!(peer.send_queue[0], Wqe::Nop) {
            return;
        }
        if self.link == Link::Dc && other.status.len() <= remote.index() {
            peer.send_queue.clear();
            return self.cq.push_back(Cqe::RetryExceeded(at));
        }
        let status = match peer.send_queue.pop_front().unwrap() {
            Wqe::Send(packet) if self.link == Link::Dc => return other.placing.push_back(packet),
            Wqe::Send(packet) => return other.cq.push_back(Cqe::Receive(packet)),
            Wqe::Read => return peer.was_lent = Some(is_open),
            Wqe::WriteSent(seq) => {
                return other.status[remote.index()][1] = status::sent(seq, remote);
            }
            Wqe::ReadStatus(seq) => Some((other.status[remote.index()][0], seq)),
            Wqe::Nop => None,
        };
        self.cq.push_back(Cqe::Done { at, was_lent: peer.was_lent.take(), status });
    }
}
