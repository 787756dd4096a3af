//! **Experimental.** Memory that all ranks of a job can reach, under the cluster's own launcher.
//!
//! ```
//! use mlx5_transport::job::{Job, Layout};
//!
//! # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
//! let mut job = Job::join()?;
//! let array = job.allocate(4096)?;
//! job.write(array.at(0), b"hello")?;
//!
//! let next = (job.rank() + 1) % job.size();
//! job.put(next, array.at(0), array.at(64), &Layout::contiguous(5))?;
//! job.barrier()?;
//! job.leave()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Parts that stand alone.
mod bootstrap;
mod copier;
mod layout;
mod scale;

// The protocol.
mod wire;

mod packed;
mod transfers;

mod engine;

// The public calls on a `Job`.
mod collective;

mod segment;

mod one_sided;
mod tagged;

mod builder;

use std::fmt;
use std::time::Duration;

pub use bootstrap::Bootstrap;
pub use builder::JobBuilder;
pub use copier::{Copier, Copying, Writable};
pub use layout::{Layout, Method, Piece, Stride};
use mlx5_direct::ProtectionDomain;
pub use one_sided::Handle;
pub use scale::Scale;
pub use segment::{Place, Segment};
pub use tagged::Transit;

use self::engine::{Engine, State};
use crate::error::{Error, ErrorKind, Result};
use crate::links::{Link, MemoryId, Progress, ProgressThread, Worker};
use crate::wait;

/// Compiles the snippets of the manual's page.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/transport/jobs.md")]
struct Snippets;

/// One rank of a job, connected to all the others and to itself. This layer is **experimental**.
///
/// A rank serves the others while it is inside a call that waits, in [`progress`](Self::progress),
/// or at all times with a [progress thread](JobBuilder::progress_thread). Every wait ends after the
/// job's [time-out](JobBuilder::timeout). Dropping a job tells the others that this rank has left.
///
/// A process that no launcher has started is a job of one rank:
///
/// ```
/// use mlx5_transport::job::Job;
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// let mut job = Job::join()?;
/// let counter = job.allocate(8)?.at(0);
/// job.fetch_add(0, counter, 1)?; // every rank adds to rank 0's word
/// job.barrier()?;
/// assert_eq!(job.fetch_add(0, counter, 0)?, job.size() as u64);
/// job.leave()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// A call that involves other ranks can fail in these ways, and [`Error::ranks`] names the ranks:
///
/// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a rank, a segment, a range or a handle is
///   not this job's, or the ranks make different collective calls.
/// - [`PeerFailed`](crate::ErrorKind::PeerFailed) if a rank that the call needs has died or left.
/// - [`TimedOut`](crate::ErrorKind::TimedOut) if such a rank does not answer within the job's
///   time-out.
/// - [`Device`](crate::ErrorKind::Device) if the device has failed.
pub struct Job {
    runner: Runner,
    /// Distinguishes this job's handles from those of another job in the process.
    id: u32,
    process: u32,
    rank: usize,
    size: usize,
    pd: ProtectionDomain,
    timeout: Duration,
    spin: Duration,
    /// The buffer that [`get_bytes`](Self::get_bytes) reads into.
    staging: Option<MemoryId>,
}

/// The thread that runs the engine.
enum Runner {
    Caller(Box<Engine>),
    Thread(ProgressThread<Engine>),
}

impl Job {
    /// Returns this process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Returns the number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the protection domain that holds the job's segments.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// Returns the link to `rank`, unless there is no such rank any more.
    pub fn link(&mut self, rank: usize) -> Option<Link> {
        self.with_links(|state, links| links.link(state.peers.get(rank)?.endpoint))
    }

    /// Serves the other ranks, and advances this rank's operations. It never waits, and returns 0
    /// if nothing happened.
    pub fn progress(&mut self) -> usize {
        self.with(Engine::progress)
    }

    /// Serves the other ranks for `duration`, asleep on a completion channel while they are quiet.
    ///
    /// # Errors
    /// [`Device`](crate::ErrorKind::Device) if the device has failed.
    pub fn serve_for(&mut self, duration: Duration) -> Result<()> {
        self.run(duration, |_| Ok(None::<()>)).map(drop)
    }

    #[inline]
    fn with<T>(&mut self, action: impl FnOnce(&mut Engine) -> T) -> T {
        match &mut self.runner {
            Runner::Caller(engine) => action(engine),
            Runner::Thread(thread) => action(&mut thread.lock()),
        }
    }

    #[inline]
    fn with_links<T>(&mut self, action: impl FnOnce(&mut State, &mut Worker) -> T) -> T {
        self.with(|engine| action(&mut engine.state, engine.messages.links_mut()))
    }

    /// Makes progress until `outcome` returns a value, or the time is up.
    fn run<T>(
        &mut self,
        timeout: Duration,
        outcome: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let spin = self.spin;
        self.with(|engine| wait::until(engine, spin, timeout, outcome))
    }

    /// Waits for something that only `rank` can hold up. `what` completes "has not ...".
    fn wait_on<T>(
        &mut self,
        rank: usize,
        what: &str,
        mut outcome: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        let timeout = self.timeout;
        let found = self.run(timeout, |engine| match outcome(engine) {
            None => engine.state.peers[rank].check().map(|()| None),
            found => Ok(found),
        })?;
        found.ok_or_else(|| self.timed_out(vec![rank], what))
    }

    /// The error for ranks that a wait timed out on.
    fn timed_out(&self, ranks: Vec<usize>, what: &str) -> Error {
        let verb = if ranks.len() == 1 { "has" } else { "have" };
        let predicate = format!("{verb} not {what} after {:?}", self.timeout);
        Error::of_ranks(ErrorKind::TimedOut, ranks, predicate)
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        if rank >= self.size {
            let message = format!("there is no rank {rank} in a job of {}", self.size);
            return Err(Error::invalid(message));
        }
        Ok(())
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
