//! Active messages, puts, gets, atomics, flushes and closes under faults.

use std::collections::{HashMap, HashSet};

use mlx5_direct::{Access, Memory, RemoteRegion};
use mlx5_testkit::Rng;
use mlx5_transport::links::{
    Atomic, Endpoint, Event, LinkError, MAX_SHORT, MemoryId, Piece, Span, Worker,
};

use crate::faults::{Contents, Endpoints, Faults, Model, NODES, POISON, soaks};

soaks!(Links);

/// A request borrows a slot of its worker's memory. A put goes to the same slot in its lane of the
/// peer's, and a get reads the last lane. The word after the lanes is for atomics.
const SLOTS: usize = 32;
const SLOT: usize = 6000;
/// A restarted worker takes the other of two lanes, since its predecessor's puts may still land.
const LANES: usize = NODES + 2;
const READ_AT: usize = (LANES - 1) * SLOTS * SLOT;
const WORD_AT: usize = LANES * SLOTS * SLOT;
const MAX_MESSAGE: usize = 2000;

/// What one endpoint has sent. A message's header has its stream's number and its own.
struct Stream {
    /// The ids of the workers.
    from: u64,
    to: u64,
    sender: Endpoint,
    receiver: Option<Endpoint>,
    sent: u32,
    /// The messages that a successful flush or close has covered.
    confirmed: u32,
    delivered: u32,
}

enum Request {
    Flush { stream: usize, covers: u32 },
    ZeroCopy { slot: usize },
    Put { slot: usize, to: u64 },
    Get { slot: usize },
    Atomic { to: u64 },
}

struct Node {
    worker: Worker,
    book: Book,
}

struct Book {
    id: u64,
    lane: usize,
    local: MemoryId,
    exposed: MemoryId,
    remote: RemoteRegion,
    free_slots: Vec<usize>,
    requests: HashMap<u64, (Endpoint, Request)>,
    endpoints: Endpoints,
    streams_out: HashMap<Endpoint, usize>,
    streams_in: HashMap<Endpoint, usize>,
}

/// What the nodes share.
#[derive(Default)]
struct Ledger {
    contents: Contents,
    streams: Vec<Stream>,
    /// The worker of each successful fetch-add, and the value that it found.
    found: HashSet<(u64, u64)>,
    /// The worker, the offset and the token of each put that has just succeeded.
    landed: Vec<(u64, usize, u64)>,
    failures: Vec<LinkError>,
    successes: u64,
    next_token: u64,
}

#[derive(Default)]
struct Links {
    nodes: Vec<Node>,
    /// The memory of every worker that there has been.
    remotes: HashMap<u64, RemoteRegion>,
    ledger: Ledger,
}

fn read(worker: &Worker, memory: MemoryId, at: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    worker.shared(memory).unwrap().read(at, &mut bytes).unwrap();
    bytes
}

fn write(worker: &mut Worker, memory: MemoryId, at: usize, bytes: &[u8]) {
    worker.shared_mut(memory).unwrap().write(at, bytes).unwrap();
}

impl Book {
    fn stream(
        &mut self,
        worker: &Worker,
        endpoint: Endpoint,
        ledger: &mut Ledger,
    ) -> Option<usize> {
        let (from, to) = (self.id, worker.peer(endpoint)?);
        Some(*self.streams_out.entry(endpoint).or_insert_with(|| {
            let (sender, receiver) = (endpoint, None);
            let stream = Stream { from, to, sender, receiver, sent: 0, confirmed: 0, delivered: 0 };
            ledger.streams.push(stream);
            ledger.streams.len() - 1
        }))
    }

    fn on_event(&mut self, worker: &mut Worker, event: Event<'_>, ledger: &mut Ledger) {
        match event {
            Event::Connected(endpoint) => self.endpoints.add(endpoint),
            Event::Closed { endpoint, cause } => {
                let is_waiting = self.requests.values().any(|request| request.0 == endpoint);
                assert!(!is_waiting, "a request outlived its endpoint");
                self.endpoints.end(endpoint, cause);
            }
            Event::Message(message) => {
                let (endpoint, header) = (message.endpoint(), message.header());
                assert!(self.endpoints.live.contains(&endpoint), "{message:?} has no endpoint");
                let is_right = message.payload() == ledger.contents.of(header, MAX_MESSAGE);
                assert!(is_right, "{message:?} has other bytes than were sent");
                let number = (header >> 32) as usize;
                let stream = &mut ledger.streams[number];
                assert_eq!(*self.streams_in.entry(endpoint).or_insert(number), number);
                assert_eq!(*stream.receiver.get_or_insert(endpoint), endpoint);
                assert_eq!((stream.to, header as u32), (self.id, stream.delivered), "out of order");
                stream.delivered += 1;
                ledger.successes += 1;
            }
            Event::Done { token, result, .. } => self.on_done(worker, token, result, ledger),
            _ => {}
        }
    }

    fn on_done(
        &mut self,
        worker: &mut Worker,
        token: u64,
        result: Result<u64, LinkError>,
        ledger: &mut Ledger,
    ) {
        let (_, request) = self.requests.remove(&token).expect("a request ended twice");
        match (&request, result) {
            (_, Err(cause)) => ledger.failures.push(cause),
            (&Request::Flush { stream, covers }, _) => ledger.streams[stream].confirmed = covers,
            (&Request::Put { slot, to }, _) => {
                ledger.landed.push((to, (self.lane * SLOTS + slot) * SLOT, token));
            }
            (&Request::Get { slot }, _) => {
                let expected = ledger.contents.of(slot as u64, SLOT);
                let found = read(worker, self.local, slot * SLOT, expected.len());
                assert!(found == expected, "a get succeeded with the wrong bytes");
            }
            (&Request::Atomic { to }, Ok(found)) => {
                assert!(ledger.found.insert((to, found)), "two fetch-adds found {found}");
            }
            (Request::ZeroCopy { .. }, _) => {}
        }
        ledger.successes += u64::from(result.is_ok());
        if let Request::ZeroCopy { slot } | Request::Put { slot, .. } | Request::Get { slot } =
            request
        {
            write(worker, self.local, slot * SLOT, &[POISON; SLOT]);
            self.free_slots.push(slot);
        }
    }
}

impl Links {
    /// A put that had read its source after its end would have brought poison.
    fn check_exposed(&self, id: u64, at: usize, len: usize) -> Option<Vec<u8>> {
        let Node { worker, book } = self.nodes.iter().find(|node| node.book.id == id)?;
        let bytes = read(worker, book.exposed, at, len);
        assert!(!bytes.contains(&POISON), "a put read its source after it had come back");
        Some(bytes)
    }

    /// Makes a request that borrows a slot.
    fn lend(&mut self, node: usize, endpoint: Endpoint, stream: usize, kind: usize) -> Option<()> {
        let (&slot, to) =
            (self.nodes[node].book.free_slots.last()?, self.ledger.streams[stream].to);
        let put_at = (self.nodes[node].book.lane * SLOTS + slot) * SLOT;
        self.check_exposed(to, put_at, SLOT);
        let (Node { worker, book }, ledger) = (&mut self.nodes[node], &mut self.ledger);
        let (token, at, remote) = (ledger.next_token, slot * SLOT, self.remotes[&to]);
        let is_untouched = read(worker, book.local, at, SLOT) == [POISON; SLOT];
        assert!(is_untouched, "a get wrote to its memory after it had come back");
        let header = (stream as u64) << 32 | u64::from(ledger.streams[stream].sent);
        let (bytes, request) = match kind {
            0 => (ledger.contents.of(header, MAX_MESSAGE), Request::ZeroCopy { slot }),
            1 => (ledger.contents.of(token, SLOT), Request::Put { slot, to }),
            _ => (ledger.contents.of(slot as u64, SLOT), Request::Get { slot }),
        };
        let span = Span::new(book.local, at, bytes.len());
        let piece = |at: usize| [Piece::new(span, remote.at(at as u64))];
        if !matches!(request, Request::Get { .. }) {
            write(worker, book.local, at, bytes);
        }
        let result = match request {
            Request::ZeroCopy { .. } => {
                worker.send_zero_copy(endpoint, 0, header, &[], span, token)
            }
            Request::Put { .. } => worker.put(endpoint, &piece(put_at), token),
            _ => worker.get(endpoint, &piece(READ_AT + at), token),
        };
        if result.is_err() {
            write(worker, book.local, at, &[POISON; SLOT]);
            return None;
        }
        ledger.streams[stream].sent += u32::from(matches!(request, Request::ZeroCopy { .. }));
        book.free_slots.pop();
        book.requests.insert(token, (endpoint, request));
        Some(())
    }
}

impl Model for Links {
    fn start(&mut self, node: usize, mut worker: Worker) {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let mut exposed = worker.pd().shared(Memory::zeroed(WORD_AT + 8).unwrap(), access).unwrap();
        for slot in 0..SLOTS {
            let bytes = self.ledger.contents.of(slot as u64, SLOT);
            exposed.write(READ_AT + slot * SLOT, bytes).unwrap();
        }
        let local = worker.pd().shared(vec![POISON; SLOTS * SLOT], Access::empty()).unwrap();
        let book = Book {
            id: worker.address().id(),
            lane: match self.nodes.get(node) {
                Some(old) => NODES - old.book.lane,
                None => node,
            },
            remote: exposed.remote(),
            local: worker.attach(local),
            exposed: worker.attach(exposed),
            free_slots: (0..SLOTS).collect(),
            requests: HashMap::new(),
            endpoints: Endpoints::default(),
            streams_out: HashMap::new(),
            streams_in: HashMap::new(),
        };
        self.remotes.insert(book.id, book.remote);
        match self.nodes.get_mut(node) {
            Some(old) => *old = Node { worker, book },
            None => self.nodes.push(Node { worker, book }),
        }
    }

    fn worker(&mut self, node: usize) -> &mut Worker {
        &mut self.nodes[node].worker
    }

    fn endpoints(&mut self, node: usize) -> &mut Endpoints {
        &mut self.nodes[node].book.endpoints
    }

    fn operate(&mut self, node: usize, endpoint: Endpoint, rng: &mut Rng) -> bool {
        let (Node { worker, book }, ledger) = (&mut self.nodes[node], &mut self.ledger);
        let Some(number) = book.stream(worker, endpoint, ledger) else { return false };
        ledger.next_token += 1;
        let (stream, token) = (&mut ledger.streams[number], ledger.next_token);
        let (result, request) = match rng.usize(..12) {
            kind @ 0..=2 => return self.lend(node, endpoint, number, kind).is_some(),
            3 | 4 => {
                let request = Request::Flush { stream: number, covers: stream.sent };
                (worker.flush(endpoint, token), request)
            }
            5 => {
                let word = self.remotes[&stream.to].at(WORD_AT as u64);
                let request = Request::Atomic { to: stream.to };
                (worker.atomic(endpoint, word, Atomic::FetchAdd(1), token), request)
            }
            6 if rng.usize(..4) == 0 => return worker.fence(endpoint).is_ok(),
            _ => {
                let header = (number as u64) << 32 | u64::from(stream.sent);
                let bytes = ledger.contents.of(header, MAX_MESSAGE);
                let result = match rng.bool() {
                    true => worker.send(endpoint, 0, header, bytes),
                    false if bytes.len() <= MAX_SHORT => {
                        worker.send_short(endpoint, 0, header, bytes)
                    }
                    false => worker.send_packed(endpoint, 0, header, |room| {
                        room[..bytes.len()].copy_from_slice(bytes);
                        bytes.len()
                    }),
                };
                stream.sent += u32::from(result.is_ok());
                return result.is_ok();
            }
        };
        result.map(|()| book.requests.insert(token, (endpoint, request))).is_ok()
    }

    fn close(&mut self, node: usize, endpoint: Endpoint) {
        let (Node { worker, book }, ledger) = (&mut self.nodes[node], &mut self.ledger);
        let Some(stream) = book.stream(worker, endpoint, ledger) else { return };
        ledger.next_token += 1;
        if worker.close(endpoint, ledger.next_token).is_ok() {
            let request = Request::Flush { stream, covers: ledger.streams[stream].sent };
            book.requests.insert(ledger.next_token, (endpoint, request));
        }
    }

    fn progress(&mut self, node: usize, rng: &mut Rng) -> usize {
        let Node { worker, book } = &mut self.nodes[node];
        // `serve` leaves messages acknowledged and not yet delivered.
        let work = match rng.usize(..8) {
            0 => worker.serve(),
            _ => worker.progress(|worker, event| book.on_event(worker, event, &mut self.ledger)),
        };
        for (to, at, token) in std::mem::take(&mut self.ledger.landed) {
            let expected = self.ledger.contents.of(token, SLOT);
            let found = self.check_exposed(to, at, expected.len());
            assert!(
                found.is_none_or(|found| found == expected),
                "a put succeeded, and is not there"
            );
        }
        work
    }

    fn successes(&self) -> u64 {
        self.ledger.successes
    }

    fn finish(&mut self, faults: Faults) {
        let book = |id| self.nodes.iter().map(|node| &node.book).find(|book| book.id == id);
        for stream in &self.ledger.streams {
            let Stream { sent, confirmed, delivered, .. } = *stream;
            let Some(receiver) = book(stream.to) else { continue };
            assert!(
                delivered >= confirmed,
                "{confirmed} were confirmed, and {delivered} delivered"
            );
            let Some(sender) = book(stream.from).filter(|_| delivered < sent) else { continue };
            let causes = (
                sender.endpoints.ended[&stream.sender],
                stream.receiver.map(|endpoint| receiver.endpoints.ended[&endpoint]),
            );
            // A receiver that got nothing cannot be told from the others.
            let is_silent = causes == (LinkError::Closed, Some(LinkError::Closed));
            assert!(faults == Faults::All && !is_silent, "{delivered} of {sent}, with {causes:?}");
        }
        assert!(
            faults == Faults::All || self.ledger.failures.is_empty(),
            "{:?}",
            self.ledger.failures
        );
        for Node { worker, book } in &self.nodes {
            assert!(book.requests.is_empty(), "a request never ended");
            self.check_exposed(book.id, 0, WORD_AT);
            assert!(read(worker, book.local, 0, SLOTS * SLOT).iter().all(|&byte| byte == POISON));
            assert_eq!(worker.held_bytes(), 0);
        }
    }
}
