//! Many senders flood a worker that takes nothing from them, and then takes all.
//!
//! Every sender is a real worker in this thread. So the stalled worker's memory is what the heap
//! and the emulator's count of locked memory gain during its own calls.

use std::time::{Duration, Instant};

use mlx5_direct::Device;
use mlx5_emulator::Nic;
use mlx5_testkit::{PATIENCE, heap};
use mlx5_transport::links::{Endpoint, Event, Link, LinkError, Worker};
use mlx5_transport::messages::{Messenger, Pattern};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The default `RLIMIT_MEMLOCK`. A worker that never locks more runs the same under that limit.
pub(crate) const MAX_LOCKED: usize = 8 << 20;
/// The messages of the one peer that is not stalled, while the others are.
const PASSING: u64 = 200;
const AM_ID: u8 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flood {
    pub(crate) link: Link,
    /// If so, the worker posts no receives. If not, it pauses the endpoints.
    pub(crate) is_tagged: bool,
    pub(crate) senders: usize,
    /// The messages of each sender, and the bytes of each message.
    pub(crate) messages: u64,
    pub(crate) bytes: usize,
    pub(crate) budget: usize,
}

/// The stalled worker's memory.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Memory {
    pub(crate) heap: isize,
    pub(crate) locked: isize,
}

#[derive(Debug)]
pub(crate) struct Outcome {
    /// With every sender connected.
    pub(crate) before: Memory,
    pub(crate) peak: Memory,
    /// Once all has arrived, and the worker has rested.
    pub(crate) after: Memory,
    /// The peak of `held_bytes`.
    pub(crate) held: usize,
}

impl Memory {
    pub(crate) fn above(self, base: Self) -> isize {
        self.heap - base.heap + self.locked - base.locked
    }
}

struct Sender {
    messenger: Messenger,
    to: Endpoint,
    sent: u64,
}

struct Run<'a> {
    flood: Flood,
    nic: &'a Nic,
    hub: Messenger,
    /// The last is the one that is not stalled.
    senders: Vec<Sender>,
    inbox: Inbox,
    now: Memory,
    peak: Memory,
    held: usize,
}

/// The hub's application. It allocates nothing during the hub's calls.
struct Inbox {
    payload: Vec<u8>,
    rooms: Vec<Vec<u8>>,
    pattern: Pattern,
    to_post: u64,
    /// For each sender.
    arrived: Vec<Arrived>,
}

#[derive(Clone)]
struct Arrived {
    seen: Vec<bool>,
    count: u64,
}

/// Returns what `call` does, and adds what it takes to `memory`.
fn metered<T>(nic: &Nic, memory: &mut Memory, call: impl FnOnce() -> T) -> T {
    let locked = || nic.stats().objects.locked_bytes as isize;
    let (locked_before, heap_before) = (locked(), heap::bytes());
    let value = call();
    memory.heap += heap::bytes() - heap_before;
    memory.locked += locked() - locked_before;
    value
}

impl Inbox {
    /// A message's header or tag has its sender and its number.
    fn arrive(&mut self, header: u64, found: &[u8]) {
        let (arrived, number) = (&mut self.arrived[(header >> 32) as usize], header as u32);
        assert!(found == self.payload, "message {header:#x} is wrong");
        assert!(!std::mem::replace(&mut arrived.seen[number as usize], true), "it came twice");
        arrived.count += 1;
    }
}

impl Run<'_> {
    fn at_hub<T>(&mut self, call: impl FnOnce(&mut Messenger, &mut Inbox) -> T) -> T {
        let value = metered(self.nic, &mut self.now, || call(&mut self.hub, &mut self.inbox));
        self.peak.heap = self.peak.heap.max(self.now.heap);
        self.peak.locked = self.peak.locked.max(self.now.locked);
        self.held = self.held.max(self.hub.links().held_bytes());
        value
    }

    /// Has a tagged hub post `count` receives from now on.
    fn receive(&mut self, pattern: Pattern, count: u64) {
        (self.inbox.pattern, self.inbox.to_post) =
            (pattern, count * u64::from(self.flood.is_tagged));
    }

    fn serve(&mut self) -> usize {
        self.at_hub(|hub, inbox| {
            while inbox.to_post > 0
                && let Some(room) = inbox.rooms.pop()
            {
                _ = hub.recv(inbox.pattern, room);
                inbox.to_post -= 1;
            }
            let mut work = hub.progress_with(|_, event| match event {
                Event::Message(message) => inbox.arrive(message.header(), message.payload()),
                Event::Closed { cause, .. } => panic!("an endpoint ended: {cause}"),
                _ => {}
            });
            while let Some(done) = hub.next_completed() {
                let (tag, room) = (done.result().unwrap().tag(), done.into_vec().unwrap());
                inbox.arrive(tag, &room);
                inbox.rooms.push(room);
                work += 1;
            }
            work
        })
    }

    /// Has a sender make progress, and send up to `total` messages in all.
    fn feed(&mut self, index: usize, total: u64) -> usize {
        let Sender { messenger, to, sent } = &mut self.senders[index];
        let (work, before) = (messenger.progress(), *sent);
        while *sent < total {
            let header = (index as u64) << 32 | *sent;
            if self.flood.is_tagged {
                let request = messenger.send(*to, header, &self.inbox.payload).unwrap();
                request.into_iter().for_each(|request| messenger.detach(request));
            } else {
                match messenger.links_mut().send(*to, AM_ID, header, &self.inbox.payload) {
                    Err(LinkError::Busy) => break,
                    result => result.unwrap(),
                }
            }
            *sent += 1;
        }
        work + (*sent - before) as usize
    }

    /// Runs all until `done`. `what` is the error if that takes too long.
    fn until(
        &mut self,
        [flooding, passing]: [u64; 2],
        what: &str,
        mut done: impl FnMut(&Self) -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut work = 0;
            for index in 0..self.flood.senders {
                work += self.feed(index, flooding);
                // A real hub has a core of its own, and so more turns than one sender.
                if index % (self.flood.senders / 50).max(4) == 0 {
                    work += self.feed(self.flood.senders, passing) + self.serve();
                }
            }
            if done(self) {
                return Ok(());
            } else if start.elapsed() > PATIENCE {
                return Err(format!(
                    "{what}: {:?} holds {} bytes, in {:?}",
                    self.flood,
                    self.hub.links().held_bytes(),
                    self.now
                )
                .into());
            } else if work == 0 {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }
}

impl Flood {
    /// Fails unless one peer goes on during the stall, and all arrives after it.
    pub(crate) fn run(self, nic: &Nic) -> Result<Outcome> {
        let pd = || Device::open_default()?.protection_domain();
        let builder = Worker::builder().links(&[self.link]).timeout(60 * PATIENCE);
        let (mut now, hub_pd, pd) = (Memory::default(), pd()?, pd()?);
        let hub = builder.clone().memory_budget(self.budget);
        let hub = metered(nic, &mut now, || hub.build(&hub_pd).map(Messenger::new))?;
        // A round of all senders takes longer than the default timer.
        let small = builder.retransmit_after(Duration::from_micros(200) * self.senders as u32);
        let small = small.dc_initiators(1).send_depth(16).recv_depth(8);
        let sender = |_| -> Result<_> {
            let mut messenger = Messenger::new(small.clone().build(&pd)?);
            Ok(Sender { to: messenger.connect(&hub.address())?, messenger, sent: 0 })
        };
        let senders = (0..=self.senders).map(sender).collect::<Result<_>>()?;
        let arrived = Arrived { seen: vec![false; self.messages.max(PASSING) as usize], count: 0 };
        let inbox = Inbox {
            payload: mlx5_testkit::pattern(1, self.bytes),
            rooms: vec![vec![0; self.bytes]; 256],
            pattern: Pattern::any(),
            to_post: 0,
            arrived: vec![arrived; self.senders + 1],
        };
        let mut run = Run { flood: self, nic, hub, senders, inbox, now, peak: now, held: 0 };
        run.until([0, 0], "the senders did not connect", |run| {
            run.senders.iter().all(|it| it.messenger.links().link(it.to).is_some())
        })?;
        let mut endpoints = Vec::new();
        for index in 0..=self.senders {
            let address = run.senders[index].messenger.address();
            endpoints.push(run.at_hub(|hub, _| hub.connect(&address))?);
        }
        let (before, passing) = (run.now, endpoints.remove(self.senders));
        if !self.is_tagged {
            run.at_hub(|hub, _| endpoints.iter().for_each(|&it| hub.links_mut().pause(it)));
        }

        let (mut held, mut still_rounds) = (0, 0);
        run.until([self.messages, 0], "the flood never stalled", |run| {
            still_rounds = if run.held == held { still_rounds + 1 } else { 0 };
            held = run.held;
            held > 0 && still_rounds >= 10
        })?;
        run.receive(Pattern::any().source(passing), PASSING);
        run.until([self.messages, PASSING], "the one peer was held up", |run| {
            run.inbox.arrived[self.senders].count == PASSING
        })?;
        if run.inbox.arrived[..self.senders].iter().any(|it| it.count > 0) {
            return Err("a stalled sender's message was delivered".into());
        }

        run.at_hub(|hub, _| endpoints.iter().for_each(|&it| hub.links_mut().resume(it)));
        run.receive(Pattern::any(), self.senders as u64 * self.messages);
        run.until([self.messages, PASSING], "not all arrived", |run| {
            run.inbox.arrived[..self.senders].iter().all(|it| it.count == self.messages)
        })?;
        // The worker's tables and free lists keep some of their growth.
        let kept = run.peak.above(before) / 8 + ((256 + self.senders as isize) << 10);
        run.until([0, 0], "the memory was not returned", |run| {
            run.now.above(before) <= kept && run.hub.links().held_bytes() == 0
        })?;
        Ok(Outcome { before, peak: run.peak, after: run.now, held: run.held })
    }

    pub(crate) fn is_kept_by(self, outcome: &Outcome) -> bool {
        outcome.peak.locked as usize <= MAX_LOCKED
            && outcome.held <= self.budget
            && outcome.peak.above(outcome.before) as usize <= self.budget
    }
}
