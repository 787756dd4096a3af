//! The calls that all ranks make together, and in the same order.

use std::time::Duration;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::Job;
use super::engine::Engine;
use super::transfers::NO_OPERATION;
use super::wire::{self, SyncInfo};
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
    pub(super) fn info(self, slot: u32) -> SyncInfo {
        SyncInfo { call: self as u8, slot: slot.into(), ..SyncInfo::default() }
    }

    fn name(code: u8) -> &'static str {
        ["join", "barrier", "allocate", "free"].get(usize::from(code)).unwrap_or(&"an unknown call")
    }
}

impl Job {
    /// Waits until this rank's operations have ended, and every rank has called `barrier`.
    /// Afterwards, all operations that any rank started before the barrier are in place.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors). Once one collective call has failed, so do all
    /// later ones.
    pub fn barrier(&mut self) -> Result<()> {
        self.synchronize(Call::Barrier.info(0))
    }

    /// Waits for all ranks as [`barrier`](Self::barrier) does, and disconnects.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors). Once one collective call has failed, so do all
    /// later ones.
    pub fn leave(mut self) -> Result<()> {
        self.barrier()
    }

    /// A dissemination barrier: in each round, a rank waits for one twice as far behind it.
    pub(super) fn synchronize(&mut self, info: SyncInfo) -> Result<()> {
        self.fence_all()?;
        let (rank, size) = (self.rank, self.size);
        self.collective(|job| {
            for distance in (0..size.next_power_of_two().ilog2()).map(|round| 1 << round) {
                job.send_info((rank + distance) % size, info);
                job.receive_info((rank + size - distance) % size, info)?;
            }
            Ok(())
        })
    }

    /// An all-gather of one record from each rank.
    pub(super) fn exchange(&mut self, info: SyncInfo) -> Result<Vec<SyncInfo>> {
        let (rank, size) = (self.rank, self.size);
        self.collective(|job| {
            // Each rank starts with itself, so that they do not all send to rank 0 at once.
            (rank..rank + size).for_each(|to| job.send_info(to % size, info));
            (0..size).map(|from| job.receive_info(from, info)).collect()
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

    fn send_info(&mut self, rank: usize, info: SyncInfo) {
        self.with_links(|state, links| {
            state.send(links, rank, wire::SYNC, state.entered, info.as_bytes())
        });
    }

    fn receive_info(&mut self, rank: usize, ours: SyncInfo) -> Result<SyncInfo> {
        let arrived = self.run(self.timeout, |Engine { state, .. }| {
            match (state.peers[rank].infos[state.entered as usize % 2], &state.collective_error) {
                ((number, info), _) if number == state.entered => Ok(Some(info)),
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
    fn find_late_ranks(&mut self, awaited: usize, ours: SyncInfo) -> Result<Error> {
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

fn mismatch(rank: usize, theirs: SyncInfo, ours: SyncInfo) -> Error {
    let (name, our_name) = (Call::name(theirs.call), Call::name(ours.call));
    let what = match theirs.call == ours.call {
        true => format!("called {name} on another segment"),
        false => format!("called {name} where this one called {our_name}"),
    };
    let predicate =
        format!("{what}: all ranks must make the same collective calls, in the same order");
    Error::of_rank(ErrorKind::InvalidInput, rank, predicate)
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
            let named = failed_rank.map(|rank| U32::new(rank as u32));
            let payload = named.as_slice().as_bytes();
            for rank in 0..size {
                state.send(links, rank, wire::LEAVE, state.completed, payload);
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
