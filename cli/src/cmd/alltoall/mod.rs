//! `mlx5-direct alltoall`: checks every pair of ranks in a job.

mod exchange;
mod report;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use mlx5_transport::job::{Bootstrap, Job};
use mlx5_transport::links::{Link, Worker};

use self::exchange::Exchange;
use self::report::{Report, Row};
use crate::common::endpoint::Iface;
use crate::common::flags::{self, DeviceFlags};

const MAX_BYTES: u32 = 1 << 28;
/// Message tags.
const SETTINGS: u64 = 1;
const ROW: u64 = 2;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LinkChoice {
    /// Reliable connected
    Rc,
    /// Dynamically connected, on the direct path of an mlx5 device
    Dc,
    /// Datagrams, made reliable in software
    Ud,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The link between all ranks [default: the best that each pair has]
    #[arg(long, value_enum)]
    link: Option<LinkChoice>,
    /// The size of each tagged message and each strided put
    #[arg(long, value_name = "N", value_parser = bytes, default_value_t = 65536)]
    bytes: u32,
    /// How often each pair exchanges them
    #[arg(long, value_name = "N", value_parser = flags::count, default_value_t = 4)]
    rounds: u32,
    /// Seed the bytes. A rank with another seed than its peer finds them all wrong
    #[arg(long, value_name = "N", value_parser = flags::number::<u64>, default_value_t = 0)]
    seed: u64,
    /// The longest wait for a rank. One that is silent for half of it is taken for dead
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds, default_value = "60")]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    device: DeviceFlags,
}

fn bytes(text: &str) -> Result<u32, String> {
    let bytes = flags::count(text).ok().filter(|&bytes| bytes <= MAX_BYTES);
    bytes.ok_or_else(|| format!("use a whole number from 1 to {MAX_BYTES}"))
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let bootstrap = Bootstrap::from_env()?;
    let rank = bootstrap.rank();
    check(args, bootstrap).with_context(|| format!("on rank {rank}"))
}

fn check(args: &Args, bootstrap: Bootstrap) -> Result<()> {
    let launcher = bootstrap.launcher();
    let mut job = join(args, bootstrap)?;
    agree(args, &mut job)?;
    if job.rank() == 0 && !args.json {
        let (size, device) = (job.size(), job.pd().device());
        say!("{size} rank(s) joined (launcher: {launcher}); rank 0 is on {}", device.info().name)?;
    }

    let row = Exchange::new(args, &mut job)?.run()?;
    let mut wrong = row.wrong.clone();
    if let Some(rows) = gather(&mut job, &row)? {
        let report = Report::new(args, rows);
        report.print(args.json)?;
        wrong = report.errors;
    }
    // No rank exits before the report is printed, since a launcher would then kill the others.
    job.leave()?;
    match wrong.first() {
        Some(first) => bail!("wrong data: {first}"),
        None => Ok(()),
    }
}

fn join(args: &Args, bootstrap: Bootstrap) -> Result<Job> {
    let Iface { pd, route, .. } = args.device.open(args.timeout)?;
    let worker = Worker::builder().route(route).timeout(args.timeout / 2);
    let mut builder =
        Job::builder().bootstrap(bootstrap).pd(&pd).worker(worker).timeout(args.timeout);
    if mlx5_emulator::is_emulated() {
        // The emulator may need the CPU that we would spin on.
        builder = builder.spin(Duration::ZERO);
    }
    let builder = match args.link {
        Some(LinkChoice::Rc) => builder.link(Link::Rc),
        Some(LinkChoice::Dc) => builder.link(Link::Dc),
        Some(LinkChoice::Ud) => builder.link(Link::Ud),
        None => builder,
    };
    Ok(builder.join()?)
}

/// Compares this rank's flags with its neighbour's, so that a mismatch is not taken for bad data.
fn agree(args: &Args, job: &mut Job) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let ours = format!("--bytes {} --rounds {}", args.bytes, args.rounds);
    let previous = (rank + size - 1) % size;
    let sent = job.send((rank + 1) % size, SETTINGS, ours.as_bytes())?;
    let theirs = job.receive(previous, SETTINGS, vec![0; 64])?;
    let theirs = job.finish(theirs)?;
    job.finish(sent)?;
    let theirs = String::from_utf8_lossy(&theirs);
    ensure!(
        theirs == ours,
        "rank {previous} has {theirs:?} and this one {ours:?}: start all alike"
    );
    Ok(())
}

/// Sends `row` to rank 0. On rank 0, returns every rank's row.
fn gather(job: &mut Job, row: &Row) -> Result<Option<Vec<Row>>> {
    let size = job.size();
    let sent = job.send(0, ROW, &serde_json::to_vec(row)?)?;
    let is_first = job.rank() == 0;
    let receive = |rank| {
        let message = job.receive(rank, ROW, vec![0; Row::max_len(size)])?;
        let row = serde_json::from_slice(&job.finish(message)?).ok();
        row.filter(|row: &Row| row.rates.len() == size)
            .with_context(|| format!("wrong data: rank {rank}'s results cannot be read"))
    };
    let rows = is_first.then(|| (0..size).map(receive).collect()).transpose()?;
    job.finish(sent)?;
    Ok(rows)
}
