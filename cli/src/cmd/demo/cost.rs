//! The CPU time of an RPC, a post and a poll, through this driver and through plain verbs.

use std::time::{Duration, Instant};

use anyhow::Result;
use mlx5_direct::{Backend, Rc, Region, Shared};

use super::driver::{DriverServer, DriverWriter};
use super::verbs::{VerbsQp, VerbsServer, VerbsWriter};
use super::workload::{self, BATCH, Client, ROUND, Writer, until};
use crate::common::endpoint::Endpoint;

/// The driver and the baseline take turns until either limit is reached.
const MAX_ROUNDS: u64 = 500;
const MAX_TIME: Duration = Duration::from_secs(1);

fn rounds() -> impl Iterator<Item = u64> {
    let start = Instant::now();
    (1..=MAX_ROUNDS).take_while(move |round| *round <= 3 || start.elapsed() < MAX_TIME)
}

/// The shortest time that a round has taken, for each case.
#[derive(Default)]
struct Best {
    rpc: Option<Duration>,
    post_ring: Option<Duration>,
    post_batch: Option<Duration>,
    poll: Option<Duration>,
}

fn keep_min(best: &mut Option<Duration>, time: Option<Duration>) {
    *best = best.take().into_iter().chain(time).min();
}

impl Best {
    /// Runs a round of each kind of write. They use the `2 * ROUND` ids from `first`.
    fn time_writes(
        &mut self,
        writer: &mut impl Writer,
        target: &Region<Shared>,
        first: u64,
    ) -> Result<()> {
        keep_min(&mut self.post_ring, Some(workload::post::<1>(writer, first)?));
        keep_min(&mut self.poll, workload::poll(writer, target, first)?);
        keep_min(&mut self.post_batch, Some(workload::post::<BATCH>(writer, first + ROUND)?));
        keep_min(&mut self.poll, workload::poll(writer, target, first + ROUND)?);
        Ok(())
    }
}

pub(super) fn run([endpoint, our_peer]: [Endpoint<Rc>; 2]) -> Result<()> {
    let (backend, verbs) =
        (endpoint.iface.device().backend(), endpoint.iface.reopen(Backend::Verbs)?);
    let [theirs, their_peer] = workload::pair([&verbs, &verbs])?;
    let (our_target, their_target) = (our_peer.iface.region(&[0; 8])?, verbs.region(&[0; 8])?);
    let mut ours = DriverWriter { endpoint, to: our_target.remote() };
    let mut theirs = VerbsWriter::new(VerbsQp::new(theirs)?, their_target.remote());

    if theirs.post::<1>(0).is_err() {
        return say!("\nNo costs: they need inline writes, which this device refuses.");
    }
    until(|| Ok(theirs.poll(&mut 0)? == 1))?;

    let (mut our_best, mut their_best, mut clock) = (Best::default(), Best::default(), None);
    for round in rounds() {
        our_best.time_writes(&mut ours, &our_target, 2 * ROUND * round)?;
        their_best.time_writes(&mut theirs, &their_target, 2 * ROUND * round)?;
        keep_min(&mut clock, Some(Instant::now().elapsed()));
    }
    let (mut ours, mut our_client) = (DriverServer::new(ours.endpoint)?, Client::new(our_peer)?);
    let (mut theirs, mut their_client) = (VerbsServer::new(theirs.qp)?, Client::new(their_peer)?);
    for _ in rounds() {
        keep_min(&mut our_best.rpc, our_client.round(&mut ours)?);
        keep_min(&mut their_best.rpc, their_client.round(&mut theirs)?);
    }

    let emulated = mlx5_emulator::is_emulated();
    let label = if emulated { "Emulated CPU cost" } else { "CPU cost" };
    say!("\n{label} of one message, in the fastest round of {ROUND}:\n")?;
    say!("  {:<24}{:>13}{:>13}{:>8}", "", "mlx5-direct", "libibverbs", "ratio")?;
    let nanos = |time: Duration| {
        time.saturating_sub(clock.unwrap_or_default()).as_nanos() as f64 / ROUND as f64
    };
    for (case, ours, theirs) in [
        ("whole RPC", our_best.rpc, their_best.rpc),
        ("post and ring", our_best.post_ring, their_best.post_ring),
        ("post, 16 to a doorbell", our_best.post_batch, their_best.post_batch),
        ("poll, 16 at a time", our_best.poll, their_best.poll),
    ] {
        match ours.map(nanos).zip(theirs.map(nanos)) {
            Some((ours, theirs)) => {
                say!("  {case:<24}{ours:>10.1} ns{theirs:>10.1} ns{:>7.1}x", theirs / ours)?;
            }
            None => say!("  {case:<24}not measured: the completions were never all ready")?,
        }
    }

    say!(
        "\nAn RPC is a server's poll, response and repost, {BATCH} at a time, of varied lengths."
    )?;
    say!("The other rows are of a signalled 8-byte inline write.")?;
    say!("The libibverbs column is bare calls of verbs. Neither column is wire latency.")?;
    if backend != Backend::Direct {
        say!("On the verbs path, mlx5-direct makes those same calls after its own work.")?;
    }
    if emulated {
        say!("The emulator's doorbell is plain memory, so both columns omit a real one's cost.")?;
    }
    if cfg!(debug_assertions) {
        say!("This is a debug build: for figures that mean something, build with --release.")?;
    }
    Ok(())
}
