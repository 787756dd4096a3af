//! The CPU cost of one post and one poll: the driver beside libmlx5, and beside an unchecked floor.
//!
//! `cargo bench --bench cost [-- --json]`. The method is in docs/performance.md.

mod baselines;
mod driver;

use std::cell::Cell;
use std::ffi::c_void;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use baselines::Library;
use driver::Driver;
use mlx5_direct::Backend;
use mlx5_emulator::Emulator;

/// The messages in one timed round.
const ROUND: usize = 64;
const BATCH: usize = 16;
const DEPTH: usize = 256;
const RKEY: u32 = 0x1234;
/// A path runs this many rounds in a row, to be warm, and gets this many turns, so that a noisy
/// spell on the machine hits all paths alike.
const ROUNDS_IN_TURN: usize = 40;
const TURNS: usize = 1500;
/// Each path gets this many sets of queues, since where a set lands in memory can cost it a tenth.
const RIGS: usize = 3;

const CASES: [&str; 3] = ["post_ring", "post_batch16", "poll16"];
const PATHS: [&str; 5] = ["direct", "fallback", "post_send", "wr", "floor"];

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Payloads = [Cell<u64>; ROUND];
/// Nanoseconds for each message, by case.
type Costs = [f64; CASES.len()];

trait Contender {
    /// Posts one round of signalled 8-byte inline writes, `batch` to a doorbell.
    fn post(&mut self, batch: usize, first_id: u64, payloads: &Payloads);
    /// Polls the round, and gives the sum of its ids and statuses.
    fn poll(&mut self) -> u64;
    fn raw_qp(&self) -> *mut c_void;
}

struct Entry {
    contender: Box<dyn Contender>,
    posted: u64,
    fastest: [Duration; CASES.len()],
}

fn timed<T>(fastest: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *fastest = start.elapsed().min(*fastest);
    result
}

impl Entry {
    fn round(&mut self, library: &Library, batch: usize, payloads: &Payloads) {
        let ids = self.posted..self.posted + ROUND as u64;
        self.posted = ids.end;
        payloads
            .iter()
            .zip(ids.clone())
            .for_each(|(payload, id)| payload.set(id.wrapping_mul(0x9e37_79b9_7f4a_7c15)));

        let [post_ring, post_batch, poll] = &mut self.fastest;
        timed(if batch == 1 { post_ring } else { post_batch }, || {
            self.contender.post(batch, ids.start, payloads)
        });
        library.complete_round(&*self.contender, ids.start);
        assert_eq!(
            timed(poll, || self.contender.poll()),
            ids.sum(),
            "the wrong completions came back"
        );
    }
}

fn measure() -> Result<[Costs; PATHS.len()]> {
    let library = Library::build()?;
    let payloads: &Payloads = Box::leak(Box::new([const { Cell::new(0) }; ROUND]));
    let mut entries = Vec::new();
    for path in PATHS.into_iter().flat_map(|path| [path; RIGS]) {
        let contender: Box<dyn Contender> = match path {
            "direct" => Box::new(Driver::new(Backend::Direct)?),
            "fallback" => Box::new(Driver::new(Backend::Verbs)?),
            baseline => Box::new(library.baseline(baseline, payloads)?),
        };
        entries.push(Entry { contender, posted: 0, fastest: [Duration::MAX; CASES.len()] });
    }

    let mut clock = Duration::MAX;
    for _ in 0..TURNS {
        for entry in &mut entries {
            for batch in [1, BATCH] {
                for _ in 0..ROUNDS_IN_TURN {
                    timed(&mut clock, || ());
                    entry.round(&library, batch, payloads);
                }
            }
        }
    }
    let per_message =
        |round: Duration| round.saturating_sub(clock).as_nanos() as f64 / ROUND as f64;
    let fastest = |path: usize, case: usize| {
        let rigs = entries[path * RIGS..][..RIGS].iter();
        rigs.map(|entry| per_message(entry.fastest[case])).fold(f64::INFINITY, f64::min)
    };
    Ok(std::array::from_fn(|path| std::array::from_fn(|case| fastest(path, case))))
}

fn print_json(costs: &[Costs; PATHS.len()], out: &mut impl Write) -> io::Result<()> {
    for (index, case) in CASES.iter().enumerate() {
        for (path, costs) in PATHS.iter().zip(costs) {
            writeln!(out, r#"{{"case":"{case}","path":"{path}","ns":{:.3}}}"#, costs[index])?;
        }
    }
    Ok(())
}

fn print_table(costs: &[Costs; PATHS.len()], out: &mut impl Write) -> io::Result<()> {
    let [direct, fallback, post_send, wr, floor] = costs;
    let mut row = |name: &str, cell: &dyn Fn(usize) -> String| {
        writeln!(out, "{name:<28}{:>14}{:>14}{:>14}", cell(0), cell(1), cell(2))
    };
    row("ns for each message", &|case| CASES[case].to_owned())?;
    for (path, costs) in PATHS.iter().zip(costs) {
        row(path, &|case| format!("{:.2}", costs[case]))?;
    }
    row("faster libmlx5 / direct", &|case| {
        format!("{:.2}x", post_send[case].min(wr[case]) / direct[case])
    })?;
    row("direct / floor", &|case| format!("{:.2}x", direct[case] / floor[case]))?;
    row("fallback / post_send", &|case| format!("{:.2}x", fallback[case] / post_send[case]))?;
    writeln!(
        out,
        "\nCPU cost on an emulated device, whose doorbell page is ordinary memory. This is not latency."
    )
}

fn run() -> Result<()> {
    let mut json = false;
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--json" => json = true,
            "--bench" => {}
            _ => return Err(format!("unknown argument {argument:?}: there is only --json").into()),
        }
    }
    for (name, value) in [("MLX5_SINGLE_THREADED", "1"), ("MLX5_CQE_SIZE", "64")] {
        #[allow(unsafe_code)]
        // SAFETY: there is no other thread.
        unsafe {
            std::env::set_var(name, value)
        };
    }
    match Emulator::new().paused(true).strict(false).enter() {
        Ok(nic) => nic.pause(),
        Err(mlx5_emulator::Error::Nested) => {
            eprintln!("cost: using the emulator that is there already, which must run no WQE");
        }
        Err(error) => return Err(error.into()),
    }
    let (costs, out) = (measure()?, &mut io::stdout());
    Ok(if json { print_json(&costs, out) } else { print_table(&costs, out) }?)
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("cost: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
