//! The CPU cost of posting and polling: the driver beside libmlx5, and beside an unchecked floor.
//!
//! The method is in docs/performance.md, and the driver's side of each case in `ours.rs` and
//! `engine/rust.rs`.

mod baselines;
mod bookkeeping;
mod budgets;
mod callgrind;
mod cases;
mod chart;
mod check;
mod device;
mod driver;
mod engine;
mod figures;
mod library;
mod machine;
mod meter;
mod nic;
mod ours;
mod path;
mod publish;
mod rig;
mod rings;
mod site;
mod suite;
mod table;
// A benchmark is built with `cfg(test)` too, but without its `#[test]` functions.
#[cfg(test)]
#[allow(dead_code, unused_imports)]
mod tests;
mod transport;
mod ucx;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use device::Device;
use suite::Suite;

/// The messages between two readings of the clock.
const ROUND: usize = 64;
const BATCH: usize = 16;
/// How long a running device may take over a round.
const PATIENCE: Duration = Duration::from_secs(60);

const USAGE: &str = "usage: cargo bench --bench cost -- [CASE...] [OPTION...]
  CASE            a case's name, or a part of several
  --json          one object a line, instead of tables
  --instructions  count instructions too, with callgrind
  --seconds N     time each case for this long (default 1)
  --emulated      use the emulator even if there is a card
or one of:
  --check-budgets  fail if a case takes over 5% more instructions than budgets.txt says
  --write-budgets  rewrite budgets.txt
  --publish FILE   redraw the tables and the chart of docs/performance.md from the JSON in FILE";

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Default)]
struct Options {
    filters: Vec<String>,
    json: bool,
    instructions: bool,
    duration: Option<Duration>,
    emulated: bool,
    budgets: Option<Budgets>,
    publish: Option<String>,
}

#[derive(Clone, Copy)]
enum Budgets {
    Check,
    Write,
}

impl Options {
    fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self> {
        let mut options = Self::default();
        while let Some(argument) = arguments.next() {
            match argument.as_str() {
                "--bench" => {}
                "--json" => options.json = true,
                "--instructions" => options.instructions = true,
                "--emulated" => options.emulated = true,
                "--check-budgets" => options.budgets = Some(Budgets::Check),
                "--write-budgets" => options.budgets = Some(Budgets::Write),
                "--publish" => {
                    options.publish = Some(arguments.next().ok_or("--publish needs a file")?);
                }
                "--seconds" => {
                    let seconds = arguments.next().and_then(|seconds| seconds.parse().ok());
                    let duration = seconds.and_then(|s| Duration::try_from_secs_f64(s).ok());
                    options.duration = Some(duration.ok_or("--seconds needs a number, 0 or more")?);
                }
                _ if argument.starts_with('-') => {
                    return Err(format!("unknown option {argument}\n{USAGE}").into());
                }
                _ => options.filters.push(argument),
            }
        }
        if options.budgets.is_some() && !options.filters.is_empty() {
            return Err("the budgets are for all cases: name none".into());
        }
        Ok(options)
    }
}

const ENVIRONMENT: [(&str, &str); 7] = [
    // libmlx5's fastest settings, and CQEs that are all alike.
    ("MLX5_SINGLE_THREADED", "1"),
    ("MLX5_CQE_SIZE", "64"),
    ("MLX5_SCATTER_TO_CQE", "0"),
    // UCX is to leave the rest of the process alone, and not to resend while the device is paused.
    ("UCX_MEM_EVENTS", "n"),
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_LOG_FILE", "stderr"),
    ("UCX_UD_TIMER_TICK", "60s"),
];

fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    if let Some(file) = &options.publish {
        return publish::run(file);
    }
    let device = Device::choose(!options.emulated && options.budgets.is_none())?;
    let suite = || Suite::new(device, &options.filters, options.budgets.is_some());
    match options.budgets {
        _ if callgrind::is_counting() => suite()?.count(),
        Some(Budgets::Check) => budgets::check(&callgrind::run()?, out),
        Some(Budgets::Write) => budgets::write(&callgrind::run()?),
        None => measure(&suite()?, options, out),
    }
}

fn measure(suite: &Suite, options: &Options, out: &mut impl Write) -> Result<()> {
    let mut figures = suite.time(options.duration.unwrap_or(Duration::from_secs(1)))?;
    for count in if options.instructions { callgrind::run()? } else { Vec::new() } {
        let figure = figures.iter_mut().find(|it| it.case == count.case && it.path == count.path);
        let figure = figure.ok_or("callgrind counted a case that was not timed")?;
        figure.instructions = Some((count.instructions * 100.0).round() / 100.0);
    }
    if !options.json {
        return Ok(out.write_all(table::tables(&figures).as_bytes())?);
    }
    for figure in &figures {
        writeln!(out, "{}", serde_json::to_string(figure)?)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    for (name, value) in ENVIRONMENT {
        #[allow(unsafe_code)]
        // SAFETY: there is no other thread.
        unsafe {
            std::env::set_var(name, value)
        };
    }
    let options = Options::parse(std::env::args().skip(1));
    options.and_then(|options| run(&options, &mut io::stdout())).map_or_else(
        |error| {
            eprintln!("cost: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
