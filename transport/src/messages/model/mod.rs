//! Runs the protocols on a script of arbitrary bytes, and checks the outcome against MPI's rules.
//!
//! Node 0 is the receiver that is checked. All nodes send to it, itself included. When the last
//! node is *faulty*, its packets are damaged or made up, and it may die: the others must not notice.

mod fabric;
mod rules;
#[cfg(test)]
mod tests;

use self::fabric::{Fabric, LIMITS, NODES, Packet, endpoint};
use self::rules::{Message, Receive};
use super::data::{Data, Payload};
use super::engine::Limits;
use super::error::MessageError;
use super::pattern::Pattern;
use super::request::{Request, Sent};

const FAULTY: usize = NODES - 1;
const MASKS: [u64; 5] = [u64::MAX, u64::MAX, 0, 1, 6];
/// On each side of every boundary between protocols.
const LENGTHS: [usize; 12] = [0, 1, 2, 3, 16, 92, 96, 97, 188, 300, 301, 700];

struct Script<'a>(std::slice::Iter<'a, u8>);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    fn below(&mut self, end: usize) -> usize {
        usize::from(self.byte()) % end
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// The same bytes, contiguous or in pieces of which some are empty.
    fn payload(&mut self, bytes: &[u8]) -> Payload {
        match self.pick(&[0, 0, 5, 100]) {
            0 => Data::Bytes(bytes.to_vec()),
            n => Data::Pieces(bytes.chunks(n).flat_map(|it| [it.to_vec(), Vec::new()]).collect()),
        }
        .into()
    }

    fn packet(&mut self) -> Packet {
        let (id, header) = (self.below(9) as u8, u64::from_be_bytes([(); 8].map(|()| self.byte())));
        Packet { id, header, payload: (0..self.below(128)).map(|_| self.byte()).collect() }
    }

    fn receive(&mut self, any_source: bool) -> Receive {
        let source = Some(self.below(NODES + usize::from(any_source))).filter(|&it| it < NODES);
        let (tag, mask) = (self.below(8) as u64, self.pick(&MASKS));
        Receive { source, tag, mask, room: self.pick(&[700, 700, 700, 0, 95, 200]), got: None }
    }
}

fn pattern(receive: &Receive) -> Pattern {
    let pattern = Pattern::masked(receive.tag, receive.mask);
    receive.source.map_or(pattern, |source| pattern.source(endpoint(source)))
}

struct World {
    fabric: Fabric,
    faulty: bool,
    sends: Vec<(Message, Option<Request>)>,
    receives: Vec<(Receive, Request)>,
    /// Node 0's requests on the faulty node.
    on_faulty: Vec<Request>,
    count: usize,
}

/// Runs a script, and panics if a rule is broken.
pub fn run(script: &[u8], faulty: bool) {
    let (sends, receives, on_faulty) = Default::default();
    let fabric = Fabric::with_limits(Limits { may_grow: !faulty, ..LIMITS });
    let mut world = World { fabric, faulty, sends, receives, on_faulty, count: 0 };
    let mut script = Script(script.iter());
    while script.0.len() > 0 {
        world.act(&mut script);
    }
    world.finish();
}

/// Cuts any bytes into packets, and passes them to a node with requests of each kind under way.
pub fn take_packets(bytes: &[u8]) {
    let mut fabric = Fabric::new();
    let (engine, port, peer) = (&mut fabric.engines[0], &mut fabric.ports[0], endpoint(FAULTY));
    for (tag, len) in (0..).zip([700, 300, 300, 300]) {
        _ = engine.send_borrowed(port, peer, tag, &[&vec![0; len]]);
        _ = engine.recv(port, Pattern::tag(tag).source(peer), Payload::Bytes(vec![0; len / 2]));
    }
    let mut script = Script(bytes.iter());
    while script.0.len() > 0 {
        let Packet { id, header, payload } = script.packet();
        engine.on_packet(peer, id, header, &payload);
        port.queues[FAULTY].clear();
        engine.on_writable(port, peer);
        assert!(engine.held <= LIMITS.unexpected.into());
    }
    fabric.cut(0, FAULTY);
    let requests = &mut fabric.engines[0].requests;
    while requests.next_completed().is_some() {}
    assert!(requests.iter().next().is_none(), "a request outlives its peer");
}

impl World {
    fn act(&mut self, script: &mut Script<'_>) {
        match script.below(if self.faulty { 24 } else { 20 }) {
            0..6 => self.send(script),
            6..9 => {
                let receive = script.receive(!self.faulty);
                self.receive(pattern(&receive), receive, script);
            }
            9 | 10 => self.probe(script),
            11 => self.cancel(script),
            12 => _ = self.fabric.progress(script.below(NODES)),
            13 => _ = self.fabric.deliver(script.below(NODES), 0),
            14 => _ = self.fabric.deliver(0, script.below(NODES)),
            15..19 => (0..=script.below(4)).for_each(|_| _ = self.fabric.step()),
            19 => self.fabric.settle(),
            20 | 21 => self.send_to_faulty(script),
            _ => self.misbehave(script),
        }
    }

    fn is_correct(&self, node: Option<usize>) -> bool {
        !self.faulty || node != Some(FAULTY)
    }

    fn send(&mut self, script: &mut Script<'_>) {
        let (source, tag, to) =
            (script.pick(&[1, 1, FAULTY, 0]), script.below(8) as u64, endpoint(0));
        self.count += 1;
        let bytes = rules::bytes(self.count, script.pick(&LENGTHS));
        let (engine, port) = (&mut self.fabric.engines[source], &mut self.fabric.ports[source]);
        let sent = match script.below(3) {
            0 if engine.try_send(port, to, tag, &bytes) => Ok(None),
            0 | 1 => {
                let (head, tail) = bytes.split_at(bytes.len() / 3);
                engine.send_borrowed(port, to, tag, &[head, &[], tail])
            }
            _ => match engine.send_owned(port, to, tag, script.payload(&bytes)) {
                Sent::Done(sent) => sent.result().map(|_| None),
                Sent::Pending(request) => Ok(Some(request)),
            },
        };
        if self.is_correct(Some(source)) {
            self.sends.push((Message { source, tag, bytes }, sent.unwrap()));
        }
    }

    fn receive(&mut self, pattern: Pattern, receive: Receive, script: &mut Script<'_>) {
        let room = script.payload(&vec![0xaa; receive.room]);
        let request = self.fabric.engines[0].recv(&mut self.fabric.ports[0], pattern, room);
        if self.is_correct(receive.source) {
            self.receives.push((receive, request));
        } else {
            self.on_faulty.push(request);
        }
    }

    /// A receive for what a probe found must take just what the probe's own pattern would have.
    fn probe(&mut self, script: &mut Script<'_>) {
        let receive = script.receive(!self.faulty);
        for _ in 0..script.below(24) {
            if let Some(found) = self.fabric.engines[0].probe(pattern(&receive)) {
                if script.below(4) > 0 {
                    let exact = Pattern::tag(found.tag).source(found.peer);
                    self.receive(exact, Receive { room: found.len.min(700), ..receive }, script);
                }
                return;
            }
            self.fabric.step();
        }
    }

    fn cancel(&mut self, script: &mut Script<'_>) {
        let (node, request, is_send) = match script.below(2) {
            0 if !self.receives.is_empty() => {
                (0, self.receives[script.below(self.receives.len())].1, false)
            }
            1 if !self.sends.is_empty() => match &self.sends[script.below(self.sends.len())] {
                (message, Some(request)) => (message.source, *request, true),
                _ => return,
            },
            _ => return,
        };
        let engine = &mut self.fabric.engines[node];
        if engine.cancel(request) {
            let outcome = engine.requests.test(request).unwrap().unwrap().result();
            assert!(matches!(outcome, Err(MessageError::Cancelled)));
            if is_send {
                self.sends.retain(|it| (it.0.source, it.1) != (node, Some(request)));
            } else {
                self.receives.retain(|it| it.1 != request);
            }
        }
    }

    /// Gives the faulty node sends to pull, and credit to return.
    fn send_to_faulty(&mut self, script: &mut Script<'_>) {
        let Fabric { engines, ports, .. } = &mut self.fabric;
        let bytes = vec![0; script.pick(&LENGTHS)];
        let sent = engines[0].send_borrowed(&mut ports[0], endpoint(FAULTY), 0, &[&bytes]);
        self.on_faulty.extend(sent.ok().flatten());
        if script.below(2) == 0 {
            _ = engines[FAULTY].recv(&mut ports[FAULTY], Pattern::any(), Payload::Bytes(bytes));
        }
    }

    fn misbehave(&mut self, script: &mut Script<'_>) {
        let queue = &mut self.fabric.ports[FAULTY].queues[0];
        match (script.below(8), queue.front_mut()) {
            (0, _) if script.below(8) == 0 => self.fabric.cut(0, FAULTY),
            (1, Some(packet)) => packet.id = script.below(9) as u8,
            (2, Some(packet)) => packet.header ^= 1 << script.below(64),
            (3, Some(packet)) => packet.payload.resize(script.below(128), script.byte()),
            (4, Some(Packet { payload, .. })) if !payload.is_empty() => {
                let at = script.below(payload.len());
                payload[at] = script.byte();
            }
            (5, Some(&mut Packet { id, header, ref payload })) => {
                let payload = payload.clone();
                queue.push_back(Packet { id, header, payload });
            }
            (6, Some(_)) => _ = queue.pop_front(),
            (7, _) => queue.push_back(script.packet()),
            _ => {}
        }
    }

    fn finish(mut self) {
        self.fabric.settle();
        if self.faulty {
            self.fabric.cut(0, FAULTY);
        }
        let left = self.check();

        // Whatever is left can be found by a probe and then received, however deep it lies.
        for message in left.iter().rev() {
            let (source, tag) = (Some(message.source), message.tag);
            let receive = Receive { source, tag, mask: u64::MAX, room: 700, got: None };
            let found = (0..2).find_map(|_| {
                self.fabric.engines[0].probe(pattern(&receive));
                self.fabric.settle();
                self.fabric.engines[0].probe(pattern(&receive))
            });
            assert!(found.is_some(), "a probe misses a message");
            self.receive(pattern(&receive), receive, &mut Script([].iter()));
        }
        self.fabric.settle();
        assert!(self.check().is_empty());

        for (node, request) in self.sends.iter().filter_map(|it| Some((it.0.source, it.1?))) {
            let sent = self.fabric.engines[node].requests.test(request).unwrap();
            sent.expect("a send that was received has not ended").result().unwrap();
        }
        let engine = &mut self.fabric.engines[0];
        for &request in &self.on_faulty {
            assert!(
                engine.requests.test(request).unwrap().is_some(),
                "a request outlives its peer"
            );
        }
        assert_eq!(engine.sending, 0);
        assert!(engine.held <= u64::from(self.faulty) * u64::from(LIMITS.unexpected));
    }

    /// Collects the receives that have ended, and returns the messages that are left.
    fn check(&mut self) -> Vec<Message> {
        for (receive, request) in self.receives.iter_mut().filter(|it| it.0.got.is_none()) {
            let Some(done) = self.fabric.engines[0].requests.test(*request).unwrap() else {
                continue;
            };
            let envelope = match done.result() {
                Ok(envelope) if envelope.len <= receive.room => envelope,
                Err(MessageError::Truncated { envelope, room })
                    if room == receive.room && room < envelope.len =>
                {
                    envelope
                }
                other => panic!("{receive:?} ended with {other:?}"),
            };
            let mut bytes = match done.into_data() {
                Data::Bytes(bytes) => bytes,
                Data::Pieces(pieces) => pieces.concat(),
                Data::Region(..) => unreachable!("no region was posted"),
            };
            assert_eq!(bytes.len(), receive.room);
            assert!(bytes.drain(envelope.len.min(receive.room)..).all(|byte| byte == 0xaa));
            let message = Message { source: envelope.peer.index(), tag: envelope.tag, bytes };
            receive.got = Some((message, envelope.len));
        }
        let receives: Vec<_> = self.receives.iter().map(|it| it.0.clone()).collect();
        rules::check(self.sends.iter().map(|it| it.0.clone()).collect(), &receives)
    }
}
