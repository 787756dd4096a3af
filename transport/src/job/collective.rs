//! The calls that all ranks make together, and in the same order.

use std::time::Duration;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::Job;
use super::engine::Engine;
use super::transfers::NO_OPERATION;
use super::wire::{self, Contribution};
use crate::error::{Error, ErrorKind, Result};

/// After a collective has timed out, how long the ranks have to say that they are waiting too.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a rank that leaves waits for its last messages to arrive.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    Join,
    Barrier,
    Allocate,
    Free,
}

impl Call {
    pub(super) fn contribution(self, slot: u32) -> Contribution {
        Contribution { call: self as u8, slot: slot.into(), ..Contribution::default() }
    }

    fn name(code: u8) -> &'static str {
        ["join", "barrier", "allocate", "free"].get(usize::from(code)).unwrap_or(&"an unknown call")
    }
}

impl Job {
    /// Waits until this rank's operations have ended, and every rank has called `barrier`.
    /// Afterwards, all operations that any rank started before the barrier are in place.
    pub fn barrier(&mut self) -> Result<()> {
        self.synchronize(Call::Barrier.contribution(0))
    }

    /// Waits for all ranks as [`barrier`](Self::barrier) does, and disconnects.
    pub fn leave(mut self) -> Result<()> {
        self.barrier()
    }

    /// A dissemination barrier: in each round, a rank waits for one twice as far behind it.
    pub(super) fn synchronize(&mut self, contribution: Contribution) -> Result<()> {
        self.fence_all()?;
        let (rank, size) = (self.rank, self.size);
        self.collective(|job| {
            for distance in (0..size.next_power_of_two().ilog2()).map(|round| 1 << round) {
                job.send_contribution((rank + distance) % size, contribution);
                job.wait_for_contribution((rank + size - distance) % size, contribution)?;
            }
            Ok(())
        })
    }

    /// An all-gather of one record from each rank.
    pub(super) fn exchange(&mut self, contribution: Contribution) -> Result<Vec<Contribution>> {
        let (rank, size) = (self.rank, self.size);
        self.collective(|job| {
            // Each rank starts with itself, so that they do not all send to rank 0 at once.
            (rank..rank + size).for_each(|to| job.send_contribution(to % size, contribution));
            (0..size).map(|from| job.wait_for_contribution(from, contribution)).collect()
        })
    }

    /// Runs a collective. After a failure the ranks no longer agree on their count, so all later
    /// ones fail.
    fn collective<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.with(|Engine { state, .. }| match &state.collective_error {
            Some((last, cause)) if *last <= state.entered => Err(cause.clone()),
            _ => {
                state.entered += 1;
                Ok(())
            }
        })?;
        let outcome = body(self);
        self.with(|Engine { state, .. }| match &outcome {
            Ok(_) => state.completed = state.entered,
            Err(error) => {
                state.fail_collectives_after(0, error);
                state.record_failed_rank(error);
            }
        });
        outcome
    }

    fn send_contribution(&mut self, rank: usize, contribution: Contribution) {
        self.with_links(|state, links| {
            state.send(links, rank, wire::CONTRIBUTION, state.entered, contribution.as_bytes())
        });
    }

    fn wait_for_contribution(&mut self, rank: usize, ours: Contribution) -> Result<Contribution> {
        let arrived = self.run(self.timeout, |Engine { state, .. }| {
            match (
                state.peers[rank].contributions[state.entered as usize % 2],
                &state.collective_error,
            ) {
                ((number, contribution), _) if number == state.entered => Ok(Some(contribution)),
                (_, Some((last, cause))) if *last < state.entered => Err(cause.clone()),
                _ => Ok(None),
            }
        })?;
        match arrived {
            Some(theirs) if (theirs.call, theirs.slot) == (ours.call, ours.slot) => Ok(theirs),
            Some(theirs) => Err(mismatch(rank, theirs, ours)),
            None => Err(self.find_late_ranks(rank, ours)?),
        }
    }

    /// Finds the ranks that have not entered this collective. The awaited rank may itself be
    /// waiting.
    fn find_late_ranks(&mut self, awaited: usize, ours: Contribution) -> Result<Error> {
        let size = self.size;
        self.with_links(|state, links| {
            (0..size).for_each(|rank| state.send(links, rank, wire::QUERY, 0, &[]));
        });
        let mut absent = Vec::new();
        self.run(QUERY_TIMEOUT, |Engine { state, .. }| {
            absent.clear();
            absent.extend((0..size).filter(|&rank| state.peers[rank].entered < state.entered));
            Ok(absent.is_empty().then_some(()))
        })?;
        if absent.is_empty() {
            absent.push(awaited);
        }
        Ok(self.timed_out(absent, &format!("called {}", Call::name(ours.call))))
    }
}

fn mismatch(rank: usize, theirs: Contribution, ours: Contribution) -> Error {
    let (name, our_name) = (Call::name(theirs.call), Call::name(ours.call));
    let what = match theirs.call == ours.call {
        true => format!("called {name} on another segment"),
        false => format!("called {name} where this one called {our_name}"),
    };
    let predicate =
        format!("{what}: all ranks must make the same collective calls, in the same order");
    Error::of_ranks(ErrorKind::InvalidInput, vec![rank], predicate)
}

impl Drop for Job {
    fn drop(&mut self) {
        // A forked child is not the rank, and may not use its queues.
        if self.process != std::process::id() {
            return;
        }
        let (me, size) = (self.rank, self.size);
        let failed_rank = self.with_links(|state, links| {
            let failed_rank = state.failed_rank.filter(|&rank| rank != me);
            let payload = failed_rank.map(|rank| U32::new(rank as u32));
            for rank in 0..size {
                state.send(
                    links,
                    rank,
                    wire::LEAVE,
                    state.completed,
                    payload.as_slice().as_bytes(),
                );
                let _ = links.close(state.peers[rank].endpoint, NO_OPERATION);
            }
            failed_rank
        });
        let _ = self.run(LINGER, |Engine { state, .. }| {
            let has_left = |rank: usize| state.peers[rank].is_gone || Some(rank) == failed_rank;
            Ok((0..size).all(has_left).then_some(()))
        });
    }
}
