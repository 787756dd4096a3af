//! The CPU time of a whole RPC, of posting and of polling, through this driver and through bare verbs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mlx5_direct::{Backend, Device, Refused, RemoteRegion, Route};

use super::bare::{Bare, BareServer};
use super::peer::{self, Peer, until};
use super::rpc::{self, Client};

/// The messages between two readings of the clock.
pub(super) const ROUND: u64 = 64;
pub(super) const BATCH: usize = 16;
/// The paths take turns until either of these is reached.
const MAX_ROUNDS: u64 = 500;
const MAX_TIME: Duration = Duration::from_secs(1);

fn rounds() -> impl Iterator<Item = u64> {
    let start = Instant::now();
    (1..=MAX_ROUNDS).take_while(move |round| *round <= 3 || start.elapsed() < MAX_TIME)
}

/// Lets the last CQE follow the last message, so that no poll that is timed has to wait.
pub(super) fn settle() -> Result<()> {
    let start = Instant::now();
    until(|| Ok(start.elapsed() > Duration::from_micros(100)))
}

/// A way to post signalled 8-byte inline writes, each of its own id, and to poll for them.
pub(super) trait Path {
    /// Posts the `N` ids from `first` with one doorbell.
    fn post<const N: usize>(&mut self, first: u64) -> Result<()>;
    /// Polls once for up to `BATCH`, adds the ids of the successes to `sum`, and counts them all.
    fn poll(&mut self, sum: &mut u64) -> Result<usize>;
}

struct Driver<'a> {
    peer: &'a mut Peer,
    to: RemoteRegion,
}

impl Path for Driver<'_> {
    #[inline]
    fn post<const N: usize>(&mut self, first: u64) -> Result<()> {
        let (qp, to) = (&mut self.peer.qp, self.to);
        if N == 1 {
            qp.write(to).signaled(first).inline(&first.to_ne_bytes())?;
        } else {
            qp.chain(|chain| {
                for id in first..first + N as u64 {
                    chain.write(to).signaled(id).inline(&id.to_ne_bytes())?;
                }
                Ok::<_, Refused>(())
            })?;
        }
        qp.ring();
        Ok(())
    }

    #[inline]
    fn poll(&mut self, sum: &mut u64) -> Result<usize> {
        Ok(self.peer.cq.poll_at_most(BATCH, |completion| {
            *sum += if completion.result().is_ok() { completion.id() } else { 0 };
        }))
    }
}

/// The least time that a round has taken, for each case.
#[derive(Default)]
struct Best {
    rpc: Option<Duration>,
    post_ring: Option<Duration>,
    post_batch: Option<Duration>,
    poll: Option<Duration>,
}

fn lower(best: &mut Option<Duration>, time: Option<Duration>) {
    *best = best.take().into_iter().chain(time).min();
}

impl Best {
    /// Runs a round of each kind of write. They use the `2 * ROUND` ids from `first`.
    fn improve(&mut self, path: &mut impl Path, target: &Peer, first: u64) -> Result<()> {
        lower(&mut self.post_ring, Some(post::<1>(path, first)?));
        lower(&mut self.poll, poll(path, target, first)?);
        lower(&mut self.post_batch, Some(post::<BATCH>(path, first + ROUND)?));
        lower(&mut self.poll, poll(path, target, first + ROUND)?);
        Ok(())
    }
}

#[inline(never)]
fn post<const N: usize>(path: &mut impl Path, first: u64) -> Result<Duration> {
    let start = Instant::now();
    for id in (first..first + ROUND).step_by(N) {
        path.post::<N>(id)?;
    }
    Ok(start.elapsed())
}

/// Gives the time only if all the round's completions were there from the start.
#[inline(never)]
fn poll(path: &mut impl Path, target: &Peer, first: u64) -> Result<Option<Duration>> {
    until(|| Ok(target.region.load_acquire(0)? == first + ROUND - 1))?;
    settle()?;

    let (mut polled, mut sum) = (0, 0);
    let start = Instant::now();
    for _ in 0..ROUND as usize / BATCH {
        polled += path.poll(&mut sum)?;
    }
    let time = Some(start.elapsed()).filter(|_| polled == ROUND as usize);
    until(|| {
        polled += path.poll(&mut sum)?;
        Ok(polled >= ROUND as usize)
    })?;
    ensure!(
        sum == (first..first + ROUND).sum::<u64>(),
        "a write failed or came back with another id"
    );
    Ok(time)
}

pub(super) fn run([ours, target]: &mut [Peer; 2], route: Route) -> Result<()> {
    let device = ours.pd.device().clone();
    let verbs = Device::options().name(&device.info().name).backend(Backend::Verbs).open()?;
    let [theirs, mut their_target] = peer::pair([&verbs, &verbs], route)?;
    let mut theirs = Bare::new(theirs, their_target.region.remote());
    let mut ours = Driver { peer: ours, to: target.region.remote() };

    if theirs.post::<1>(0).is_err() {
        return say!("\nNo costs: they need inline writes, which this device refuses.");
    }
    until(|| Ok(theirs.poll(&mut 0)? == 1))?;

    let (mut our_best, mut their_best, mut clock) = (Best::default(), Best::default(), None);
    for round in rounds() {
        our_best.improve(&mut ours, target, 2 * ROUND * round)?;
        their_best.improve(&mut theirs, &their_target, 2 * ROUND * round)?;
        lower(&mut clock, Some(Instant::now().elapsed()));
    }
    let (mut ours, mut our_client) = (rpc::Driver::new(ours.peer)?, Client::new(target)?);
    let (mut theirs, mut their_client) =
        (BareServer::new(theirs)?, Client::new(&mut their_target)?);
    for _ in rounds() {
        lower(&mut our_best.rpc, our_client.round(&mut ours)?);
        lower(&mut their_best.rpc, their_client.round(&mut theirs)?);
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
    if device.backend() != Backend::Direct {
        say!("On the verbs path, mlx5-direct makes those same calls after its own work.")?;
    }
    if emulated {
        say!("The emulator's doorbell is plain memory, so what a card's costs is in neither.")?;
    }
    if cfg!(debug_assertions) {
        say!("This is a debug build: for figures that mean something, build with --release.")?;
    }
    Ok(())
}
