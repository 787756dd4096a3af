//! What an idle endpoint takes, and how progress and matching scale from 100 to 10,000. What a
//! flood makes a stalled worker hold.
//!
//! `cargo bench -p mlx5-transport --bench scale [-- tags|ud|dc|flood-ud|flood-dc]`. The method is in
//! docs/reference/performance.md.

mod crowd;
mod flood;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use mlx5_direct::{Device, ProtectionDomain};
use mlx5_emulator::{Emulator, Nic};
use mlx5_testkit::{Rng, heap};
use mlx5_transport::links::{Endpoint, Link, Worker};
use mlx5_transport::messages::{Data, Messenger, Pattern, Request};

use self::crowd::Crowd;
use self::flood::Flood;

#[global_allocator]
static ALLOCATOR: heap::Counting = heap::Counting;

const SIZES: [usize; 2] = [100, 10_000];
const MAX_BYTES: f64 = 512.0;
const MAX_RATIO: f64 = 1.5;
/// The senders, the budget and the bytes of a message.
const FLOODS: [(usize, usize, usize); 4] =
    [(100, 16 << 20, 8), (100, 16 << 20, 4072), (1000, 128 << 20, 8), (1000, 128 << 20, 4072)];

/// The operations that are timed together. Turns are much shorter than a time slice and alternate,
/// so that a noisy spell on the machine hits both sizes alike.
const BATCH: usize = 50;
const BATCHES_IN_TURN: usize = 10;
const TURNS: usize = 1000;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Nanoseconds for one operation at each size, in its fastest turn. `batch` returns its own time.
fn race<T>(rigs: &mut [T; 2], mut batch: impl FnMut(&mut T) -> Duration) -> [f64; 2] {
    let mut fastest = [Duration::MAX; 2];
    for _ in 0..TURNS {
        for (rig, fastest) in rigs.iter_mut().zip(&mut fastest) {
            *fastest = (0..BATCHES_IN_TURN).map(|_| batch(rig)).sum::<Duration>().min(*fastest);
        }
    }
    fastest.map(|time| time.as_nanos() as f64 / (BATCH * BATCHES_IN_TURN) as f64)
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// The bytes in use by Rust's count, and by malloc's, which adds its headers and the C libraries.
#[allow(unsafe_code)]
fn heap_in_use() -> [f64; 2] {
    // SAFETY: it only reads malloc's own counts.
    let malloc = unsafe { libc::mallinfo2() };
    [heap::bytes() as f64, (malloc.uordblks + malloc.hblkhd) as f64]
}

/// A messenger with idle endpoints, each of which has carried a message both ways.
struct Hub {
    messenger: Messenger,
    itself: Endpoint,
    peers: Vec<Endpoint>,
    /// For each endpoint, as [`heap_in_use`] counts.
    bytes: [f64; 2],
}

impl Hub {
    fn new(nic: &Nic, pds: &[ProtectionDomain; 2], link: Link, size: usize) -> Result<Self> {
        // Its keep-alives are on, but none falls due before the run ends.
        let builder = Worker::builder().timeout(Duration::from_secs(7200));
        let mut messenger = Messenger::new(builder.links(&[Link::Loopback, link]).build(&pds[0])?);
        let itself = messenger.connect(&messenger.address())?;
        let (mut crowd, mut peers) =
            (Crowd::new(&pds[1], &messenger, link)?, Vec::with_capacity(size));
        crowd.join(nic, &mut messenger)?;
        let before = heap_in_use();
        for _ in 0..size {
            peers.push(crowd.join(nic, &mut messenger)?);
        }
        let after = heap_in_use();
        let bytes = [0, 1].map(|count| (after[count] - before[count]) / size as f64);
        let hub = Self { messenger, itself, peers, bytes };
        hub.check(link)?;
        Ok(hub)
    }

    fn check(&self, link: Link) -> Result<()> {
        let is_open = |&peer| self.messenger.links().link(peer) == Some(link);
        self.peers.iter().all(is_open).then_some(()).ok_or("an endpoint has closed".into())
    }

    fn idle_progress(&mut self) -> Duration {
        timed(|| (0..BATCH).for_each(|_| _ = black_box(self.messenger.progress())))
    }

    fn busy_progress(&mut self) -> Duration {
        let (messenger, mut room) = (&mut self.messenger, Data::Bytes(vec![0; 16]));
        let start = Instant::now();
        for _ in 0..BATCH {
            let receive = messenger.recv(Pattern::tag(1), room);
            assert_eq!(messenger.send(self.itself, 1, &[0; 16]).unwrap(), None);
            room = wait(messenger, receive);
        }
        start.elapsed()
    }
}

fn wait(messenger: &mut Messenger, request: Request) -> Data {
    loop {
        if let Some(done) = messenger.test(request).unwrap() {
            done.result().unwrap();
            return done.into_data();
        }
        messenger.progress();
    }
}

/// A messenger that talks to itself, with a number of distinct tags always posted or unexpected.
struct Tags {
    messenger: Messenger,
    itself: Endpoint,
    tags: Vec<u64>,
    rng: Rng,
    next: usize,
}

impl Tags {
    /// Only `active` of the tags, spread evenly among the others, are ever matched.
    fn new(pd: &ProtectionDomain, size: usize, active: usize, posted: bool) -> Result<Self> {
        let mut messenger =
            Messenger::builder().unexpected_limit(16 << 20).build(Worker::builder().build(pd)?)?;
        let itself = messenger.connect(&messenger.address())?;
        let tags = (0..size as u64).step_by(size / active).collect();
        let mut rig = Self { messenger, itself, tags, rng: Rng::with_seed(1), next: active };
        for tag in 0..size as u64 {
            if posted {
                _ = rig.messenger.recv(Pattern::tag(tag), vec![0; 16]);
            } else {
                rig.send(&[tag]);
                while rig.messenger.progress() > 0 {}
            }
        }
        Ok(rig)
    }

    /// The next tags, of an order that is shuffled whenever it runs out.
    fn draw(&mut self) -> [u64; BATCH] {
        if self.next == self.tags.len() {
            self.rng.shuffle(&mut self.tags);
            self.next = 0;
        }
        self.next += BATCH;
        std::array::from_fn(|at| self.tags[self.next - BATCH + at])
    }

    fn send(&mut self, tags: &[u64]) {
        for &tag in tags {
            if let Some(send) = self.messenger.send(self.itself, tag, &[0; 16]).unwrap() {
                self.messenger.detach(send);
            }
        }
    }

    /// Times the progress that matches messages with their posted receives.
    fn match_posted(&mut self) -> Duration {
        let tags = self.draw();
        self.send(&tags);
        let time = timed(|| while self.messenger.progress() > 0 {});
        for tag in tags {
            let done = self.messenger.next_completed().unwrap();
            assert_eq!(done.result().unwrap().tag(), tag);
            _ = self.messenger.recv(Pattern::tag(tag), done.into_data());
        }
        time
    }

    /// Times the receives that take unexpected messages.
    fn match_unexpected(&mut self) -> Duration {
        let (tags, mut room) = (self.draw(), Data::Bytes(vec![0; 16]));
        let start = Instant::now();
        for tag in tags {
            let receive = self.messenger.recv(Pattern::tag(tag), room);
            room = self.messenger.test(receive).unwrap().unwrap().into_data();
        }
        let time = start.elapsed();
        self.send(&tags);
        while self.messenger.progress() > 0 {}
        time
    }
}

/// Prints the rows, and remembers whether each met its target.
struct Report(bool);

impl Report {
    fn row(&mut self, case: &str, [few, many]: [f64; 2], last: String, met: bool) {
        println!("{case:<52}{few:>8.1}{many:>9.1}{last:>8}{}", if met { "" } else { "  missed" });
        self.0 &= met;
    }

    fn bytes(&mut self, case: &str, bytes: [f64; 2]) {
        self.row(case, bytes, String::new(), bytes.iter().all(|&it| it <= MAX_BYTES));
    }

    fn times(&mut self, case: &str, times: [f64; 2]) {
        let ratio = times[1] / times[0];
        self.row(case, times, format!("{ratio:.2}"), ratio <= MAX_RATIO);
    }
}

fn both<T>(mut make: impl FnMut(usize) -> Result<T>) -> Result<[T; 2]> {
    Ok([make(SIZES[0])?, make(SIZES[1])?])
}

/// A sender has more messages than a window, and with full packets the senders exceed the budget.
fn floods(nic: &Nic, link: Link, report: &mut Report) -> Result<()> {
    let columns = ["senders", "bytes", "budget", "held", "gain", "heap", "locked", "rested"];
    println!("\n{:<20}{}", "A flood, in KiB", columns.map(|it| format!("{it:>8}")).concat());
    for is_tagged in [false, true] {
        for (senders, budget, bytes) in FLOODS {
            let flood = Flood { link, is_tagged, senders, messages: 80, bytes, budget };
            let outcome = flood.run(nic)?;
            let flood::Outcome { before, peak, after, held } = outcome;
            let (gain, rested) = (peak.above(before), after.above(before));
            let memory = [budget as isize, held as isize, gain, peak.heap, peak.locked, rested];
            let memory = memory.map(|bytes| format!("{:>8}", bytes >> 10)).concat();
            let case = format!("{link}, {}", if is_tagged { "no receives" } else { "paused" });
            let is_kept = flood.is_kept_by(&outcome);
            println!(
                "{case:<20}{senders:>8}{bytes:>8}{memory}{}",
                if is_kept { "" } else { "  missed" }
            );
            report.0 &= is_kept;
        }
    }
    Ok(())
}

fn run() -> Result<bool> {
    // A paused NIC runs only when it is told to, and takes no CPU from what is timed.
    let nic = Emulator::new().devices(2).paused(true).enter()?;
    let pd = |name| Device::open(name)?.protection_domain();
    let pds = [pd("mlx5_0")?, pd("mlx5_1")?];
    let parts: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    if let Some(part) =
        parts.iter().find(|it| !["tags", "ud", "dc", "flood-ud", "flood-dc"].contains(&it.as_str()))
    {
        return Err(format!(
            "there is no part {part:?}: name tags, ud, dc, flood-ud or flood-dc, or none for the first three"
        )
        .into());
    }
    let wants = |part: &str| parts.is_empty() || parts.iter().any(|it| it == part);
    let mut report = Report(true);
    if ["tags", "ud", "dc"].into_iter().any(wants) {
        println!(
            "{:<52}{:>8}{:>9}{:>8}",
            "CPU costs, on the emulator", SIZES[0], SIZES[1], "ratio"
        );
    }

    for (among, posted) in [("posted", true), ("unexpected", false)] {
        if !wants("tags") {
            break;
        }
        let batch = if posted { Tags::match_posted } else { Tags::match_unexpected };
        let mut rigs = both(|size| Tags::new(&pds[0], size, SIZES[0], posted))?;
        report
            .times(&format!("ns to match among {among} tags, 100 in use"), race(&mut rigs, batch));
        rigs = both(|size| Tags::new(&pds[0], size, size, posted))?;
        report
            .times(&format!("ns to match among {among} tags, all in use"), race(&mut rigs, batch));
    }

    for link in [Link::Ud, Link::Dc].into_iter().filter(|link| wants(&link.to_string())) {
        if !Worker::builder().build(&pds[0])?.has_link(link) {
            println!("{link}: not measured, since the device lacks it");
            report.0 = false;
            continue;
        }
        // malloc counts the freed chunks in its thread cache as in use, so fill that first.
        Hub::new(&nic, &pds, link, SIZES[0])?;
        let mut hubs = both(|size| Hub::new(&nic, &pds, link, size))?;
        for (count, by) in ["Rust's allocator", "malloc"].into_iter().enumerate() {
            let bytes = hubs.each_ref().map(|hub| hub.bytes[count]);
            report.bytes(&format!("{link}: bytes of an idle endpoint, by {by}"), bytes);
        }
        report
            .times(&format!("{link}: ns of an idle progress"), race(&mut hubs, Hub::idle_progress));
        let busy = race(&mut hubs, Hub::busy_progress);
        report.times(&format!("{link}: ns of a loopback message and its progress"), busy);
        hubs.iter().try_for_each(|hub| hub.check(link))?;
    }
    for link in [Link::Ud, Link::Dc] {
        if parts.contains(&format!("flood-{link}")) {
            nic.resume();
            floods(&nic, link, &mut report)?;
        }
    }
    Ok(report.0)
}

fn main() -> ExitCode {
    match run() {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {
            eprintln!(
                "scale: the targets are {MAX_BYTES} bytes, a ratio of {MAX_RATIO}, the budget, and {} MiB locked",
                flood::MAX_LOCKED >> 20
            )
        }
        Err(error) => eprintln!("scale: {error}"),
    }
    ExitCode::FAILURE
}
