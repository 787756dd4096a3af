//! Tagged messages of every protocol under faults.

use std::collections::HashMap;

use mlx5_direct::{Access, Region, Shared};
use mlx5_testkit::Rng;
use mlx5_transport::links::{Endpoint, Event, LinkError, Worker};
use mlx5_transport::messages::{Completed, Data, MessageError, Messenger, Pattern, Request, Sent};

use crate::faults::{Contents, Endpoints, Faults, Model, POISON, soaks};

soaks!(Messages);

/// Above the eager limit, so that a third of all messages take a rendezvous.
const MAX_MESSAGE: usize = 12_000;
const EAGER_LIMIT: usize = 4500;
const REGIONS: usize = 32;
const MAX_RECEIVES: usize = 48;
const MAX_SENDS: usize = 128;

/// A message's tag is its index in the ledger.
struct Message {
    /// The id of the worker that it is for.
    to: u64,
    /// Its place among the messages of its endpoint.
    stream: usize,
    is_confirmed: bool,
    /// The place of its receive among all receives.
    receive: Option<u64>,
}

#[derive(Default)]
struct Ledger {
    contents: Contents,
    messages: Vec<Message>,
    streams: usize,
    failures: Vec<MessageError>,
    receives: u64,
    successes: u64,
    next_token: u64,
}

#[derive(Default)]
struct Outbox {
    stream: usize,
    /// The tags whose sends have succeeded since the last flush began.
    finished: Vec<u64>,
}

struct Node {
    messenger: Messenger,
    /// Poisoned regions, for sends and receives.
    regions: Vec<Region<Shared>>,
    sends: HashMap<Request, (Endpoint, u64)>,
    receives: HashMap<Request, u64>,
    outboxes: HashMap<Endpoint, Outbox>,
    flushes: HashMap<u64, Vec<u64>>,
    endpoints: Endpoints,
}

#[derive(Default)]
struct Messages {
    nodes: Vec<Node>,
    ledger: Ledger,
}

fn read(region: &Region<Shared>, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(0, &mut bytes).unwrap();
    bytes
}

impl Node {
    /// Keeps a few regions for sends, which a receive might hold for long.
    fn take_region(&mut self, spare: usize) -> Option<Region<Shared>> {
        let region = (self.regions.len() > spare).then(|| self.regions.pop())??;
        let is_untouched = read(&region, MAX_MESSAGE) == [POISON; MAX_MESSAGE];
        assert!(is_untouched, "a receive wrote to its memory after it had come back");
        Some(region)
    }

    /// A READ that comes after this brings the receiver poison.
    fn reuse(&mut self, data: Data) {
        if let Data::Region(mut region, _) = data {
            region.write(0, &[POISON; MAX_MESSAGE]).unwrap();
            self.regions.push(region);
        }
    }

    fn post_receive(&mut self, in_region: bool, ledger: &mut Ledger) {
        let region = if in_region { self.take_region(REGIONS / 4) } else { None };
        let room = region.map_or_else(|| Data::Bytes(vec![0; MAX_MESSAGE]), Data::from);
        ledger.receives += 1;
        self.receives.insert(self.messenger.recv(Pattern::any(), room), ledger.receives);
    }

    fn on_sent(&mut self, endpoint: Endpoint, tag: u64, sent: Completed, ledger: &mut Ledger) {
        match sent.result() {
            Ok(_) => self.outboxes.get_mut(&endpoint).unwrap().finished.push(tag),
            Err(error) => ledger.failures.push(error),
        }
        self.reuse(sent.into_data());
    }

    fn on_received(&mut self, receive: u64, done: Completed, ledger: &mut Ledger) {
        let (result, data) = (done.result(), done.into_data());
        match result {
            Ok(envelope) => {
                let found = match &data {
                    Data::Region(region, _) => &read(region, envelope.len())[..],
                    Data::Bytes(bytes) => &bytes[..envelope.len()],
                    _ => unreachable!("no receive has pieces"),
                };
                let is_right = found == ledger.contents.of(envelope.tag(), MAX_MESSAGE);
                assert!(is_right, "{envelope:?} succeeded with other bytes than were sent");
                let message = &mut ledger.messages[envelope.tag() as usize];
                assert_eq!(message.to, self.messenger.address().id());
                assert_eq!(message.receive.replace(receive), None, "{envelope:?} came twice");
                ledger.successes += 1;
            }
            Err(error) => ledger.failures.push(error),
        }
        self.reuse(data);
    }

    fn take_outcomes(&mut self, ledger: &mut Ledger) -> usize {
        let mut outcomes = 0;
        while let Some(done) = self.messenger.next_completed() {
            let request = done.request().unwrap();
            match (self.sends.remove(&request), self.receives.remove(&request)) {
                (Some((endpoint, tag)), _) => self.on_sent(endpoint, tag, done, ledger),
                (_, receive) => self.on_received(receive.expect("it ended twice"), done, ledger),
            }
            outcomes += 1;
        }
        outcomes
    }

    /// Starts a flush or a close, which covers the sends that have succeeded.
    fn cover(
        &mut self,
        endpoint: Endpoint,
        ledger: &mut Ledger,
        start: fn(&mut Worker, Endpoint, u64) -> Result<(), LinkError>,
    ) -> bool {
        ledger.next_token += 1;
        let token = 1 << 63 | ledger.next_token;
        let is_accepted = start(self.messenger.links_mut(), endpoint, token).is_ok();
        if is_accepted {
            let outbox = self.outboxes.get_mut(&endpoint);
            let covered = outbox.map(|outbox| std::mem::take(&mut outbox.finished));
            self.flushes.insert(token, covered.unwrap_or_default());
        }
        is_accepted
    }

    fn send(&mut self, endpoint: Endpoint, rng: &mut Rng, ledger: &mut Ledger) -> Option<()> {
        let to = self.messenger.links().peer(endpoint).filter(|_| self.sends.len() < MAX_SENDS)?;
        let stream = (self.outboxes.entry(endpoint))
            .or_insert_with(|| {
                ledger.streams += 1;
                Outbox { stream: ledger.streams, finished: Vec::new() }
            })
            .stream;
        let tag = ledger.messages.len() as u64;
        ledger.messages.push(Message { to, stream, is_confirmed: false, receive: None });
        let bytes = ledger.contents.of(tag, MAX_MESSAGE);
        let region = if rng.bool() { self.take_region(0) } else { None };
        let request = match region {
            None => self.messenger.send(endpoint, tag, bytes).ok()?,
            Some(mut region) => {
                region.write(0, bytes).unwrap();
                match self.messenger.send_owned(endpoint, tag, Data::Region(region, 0..bytes.len()))
                {
                    Sent::Pending(request) => Some(request),
                    Sent::Done(sent) => {
                        let is_accepted = sent.result().is_ok();
                        self.on_sent(endpoint, tag, sent, ledger);
                        return is_accepted.then_some(());
                    }
                }
            }
        };
        match request {
            Some(request) => _ = self.sends.insert(request, (endpoint, tag)),
            None => self.outboxes.get_mut(&endpoint)?.finished.push(tag),
        }
        Some(())
    }
}

impl Model for Messages {
    fn start(&mut self, node: usize, worker: Worker) {
        let region =
            |_| worker.pd().shared(vec![POISON; MAX_MESSAGE], Access::REMOTE_READ).unwrap();
        let builder = Messenger::builder().eager_limit(EAGER_LIMIT).unexpected_limit(64 << 10);
        let new = Node {
            regions: (0..REGIONS).map(region).collect(),
            messenger: builder.build(worker).unwrap(),
            sends: HashMap::new(),
            receives: HashMap::new(),
            outboxes: HashMap::new(),
            flushes: HashMap::new(),
            endpoints: Endpoints::default(),
        };
        match self.nodes.get_mut(node) {
            Some(old) => *old = new,
            None => self.nodes.push(new),
        }
    }

    fn worker(&mut self, node: usize) -> &mut Worker {
        self.nodes[node].messenger.links_mut()
    }

    fn endpoints(&mut self, node: usize) -> &mut Endpoints {
        &mut self.nodes[node].endpoints
    }

    fn operate(&mut self, node: usize, endpoint: Endpoint, rng: &mut Rng) -> bool {
        let (node, ledger) = (&mut self.nodes[node], &mut self.ledger);
        match rng.usize(..9) {
            0 => node.cover(endpoint, ledger, Worker::flush),
            1..=4 => node.send(endpoint, rng, ledger).is_some(),
            _ if node.receives.len() >= MAX_RECEIVES => false,
            _ => {
                node.post_receive(rng.bool(), ledger);
                true
            }
        }
    }

    fn close(&mut self, node: usize, endpoint: Endpoint) {
        self.nodes[node].cover(endpoint, &mut self.ledger, Worker::close);
    }

    fn progress(&mut self, node: usize, _: &mut Rng) -> usize {
        let (node, ledger) = (&mut self.nodes[node], &mut self.ledger);
        let work = node.messenger.progress_with(|_, event| match event {
            Event::Connected(endpoint) => node.endpoints.add(endpoint),
            Event::Closed { endpoint, cause } => node.endpoints.end(endpoint, cause),
            Event::Done { token, result, .. } => {
                let covered = node.flushes.remove(&token).expect("a flush ended twice");
                for tag in covered {
                    ledger.messages[tag as usize].is_confirmed = result.is_ok();
                }
                ledger.failures.extend(result.err().map(MessageError::from));
            }
            _ => {}
        });
        work + node.take_outcomes(ledger)
    }

    fn successes(&self) -> u64 {
        self.ledger.successes
    }

    fn finish(&mut self, faults: Faults) {
        let ledger = &mut self.ledger;
        for node in &mut self.nodes {
            while node.messenger.probe(Pattern::any()).is_some() {
                node.post_receive(false, ledger);
                assert_eq!(
                    node.take_outcomes(ledger),
                    1,
                    "a receive waits for a peer that is gone"
                );
            }
            assert!(node.sends.is_empty() && node.flushes.is_empty(), "a request never ended");
            assert_eq!(node.messenger.unexpected_bytes(), 0);
            while node.take_region(0).is_some() {}
        }
        let alive: Vec<_> = self.nodes.iter().map(|node| node.messenger.address().id()).collect();
        let mut last_receive = HashMap::new();
        for (tag, message) in ledger.messages.iter().enumerate() {
            let is_owed = message.is_confirmed && alive.contains(&message.to);
            assert!(!is_owed || message.receive.is_some(), "{tag} was confirmed, and never came");
            let Some(receive) = message.receive else { continue };
            let last = last_receive.insert(message.stream, receive);
            assert!(last < Some(receive), "{tag} overtook an earlier message");
        }
        // A close ends the requests that have not finished.
        let is_close = |error: &&_| matches!(error, MessageError::Link(LinkError::Closed));
        let failure = ledger.failures.iter().find(|error| !is_close(error));
        assert!(faults == Faults::All || failure.is_none(), "{failure:?}");
    }
}
