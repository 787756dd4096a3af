//! Put, get, accumulate and atomics.

use mlx5_direct::{Access, Memory, RemoteRegion};

use super::Job;
use super::engine::Engine;
use super::layout::{Layout, Method};
use super::packed::{self, Blocks, Opcode};
use super::scale::Scale;
use super::segment::Place;
use super::transfers::{MAX_OPERATIONS, Transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::links::{Atomic, Endpoint, LinkError, Piece, Span, Worker};
use crate::wait::Deadline;

/// The most that [`Job::get_bytes`] fetches at a time.
const STAGING: usize = 64 << 10;

/// A put, get or accumulate that has been started. The handle can be dropped, as a fence needs
/// none.
///
/// The operation has ended when its bytes are in place at the destination. Until then its source
/// must not change, and it has no order with other operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    job: u32,
    rank: usize,
    number: u64,
}

impl Job {
    /// Starts to copy the blocks of `layout` from this rank to `rank`.
    ///
    /// Like all calls that start an operation, it waits only while 256 to that rank are unfinished.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn put(&mut self, rank: usize, from: Place, to: Place, layout: &Layout) -> Result<Handle> {
        self.transfer(Opcode::Put, rank, from, to, layout)
    }

    /// Starts to copy the blocks of `layout` from `rank` to this rank.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn get(&mut self, rank: usize, from: Place, to: Place, layout: &Layout) -> Result<Handle> {
        self.transfer(Opcode::Get, rank, to, from, layout)
    }

    /// Starts to add `scale` times each element here to its counterpart on `rank`, whose CPU does
    /// the adding. Each element is updated atomically with regard to other accumulates.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors), and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a block is not a whole number of
    /// elements.
    pub fn accumulate(
        &mut self,
        rank: usize,
        from: Place,
        to: Place,
        layout: &Layout,
        scale: impl Into<Scale>,
    ) -> Result<Handle> {
        let scale = scale.into();
        if !layout.is_made_of(scale.size()) {
            return Err(Error::invalid(format_args!(
                "with a scale of {scale:?}, each block must be a multiple of {} bytes",
                scale.size()
            )));
        }
        self.transfer(Opcode::Accumulate(scale), rank, from, to, layout)
    }

    /// Starts to put bytes that are not in a segment. They are copied, and inlined if they are few.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn put_bytes(&mut self, rank: usize, bytes: &[u8], to: Place) -> Result<Handle> {
        let remote = self.remote(rank, to, bytes.len())?;
        self.post(rank, |links, endpoint, token| {
            if !bytes.is_empty() {
                links.put_bytes(endpoint, remote, bytes)?;
            }
            links.flush(endpoint, token)
        })
    }

    /// Gets bytes into memory that is not in a segment, and waits for them.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn get_bytes(&mut self, rank: usize, from: Place, out: &mut [u8]) -> Result<()> {
        let remote = self.remote(rank, from, out.len())?;
        // The buffer is put back only after a success: a get that timed out may yet write to it.
        let staging = match self.staging.take() {
            Some(staging) => staging,
            None => self.attach(Memory::zeroed(STAGING)?, Access::empty())?.0,
        };
        for (index, chunk) in out.chunks_mut(STAGING).enumerate() {
            let remote = remote.at((index * STAGING) as u64);
            let pieces = [Piece::new(Span::new(staging, 0, chunk.len()), remote)];
            self.post(rank, |links, endpoint, token| links.get(endpoint, &pieces, token))
                .and_then(|handle| self.wait(handle))
                .inspect_err(|_| _ = self.with_links(|_, links| links.detach(staging)))?;
            self.with_links(|_, links| links.shared(staging).map(|it| packed::load(it, 0, chunk)));
        }
        self.staging = Some(staging);
        Ok(())
    }

    /// Adds `value` to an aligned word on `rank`, and returns its old value. The atomics of all
    /// ranks are atomic with respect to each other.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors), and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the word is not aligned to 8 bytes.
    pub fn fetch_add(&mut self, rank: usize, word: Place, value: u64) -> Result<u64> {
        self.atomic(rank, word, Atomic::FetchAdd(value))
    }

    /// Stores `new` in an aligned word on `rank` if it holds `expected`, and returns what it held.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors), and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the word is not aligned to 8 bytes.
    pub fn compare_swap(
        &mut self,
        rank: usize,
        word: Place,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.atomic(rank, word, Atomic::CompareSwap { expected, new })
    }

    /// Stores `new` in an aligned word on `rank`, and returns what it held.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors), and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the word is not aligned to 8 bytes.
    pub fn swap(&mut self, rank: usize, word: Place, new: u64) -> Result<u64> {
        // InfiniBand has no plain swap. Each failed compare shows what to expect next, and a word
        // that already holds `new` needs no store.
        let (deadline, mut expected) = (Deadline::after(self.timeout), 0);
        loop {
            let found = self.compare_swap(rank, word, expected, new)?;
            if found == expected || found == new {
                return Ok(found);
            }
            if deadline.left().is_none() {
                let message =
                    format!("the word kept changing for {:?}, and was not swapped", self.timeout);
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            expected = found;
        }
    }

    /// Makes progress, and says whether the operation has ended. It never waits.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn test(&mut self, handle: Handle) -> Result<bool> {
        self.check_job(handle.job, "handle")?;
        self.progress();
        self.with(|Engine { state, .. }| {
            let peer = &state.peers[handle.rank];
            Ok(peer.transfers.is_done(handle.number) || peer.check().map(|()| false)?)
        })
    }

    /// Waits for the operation to end. After a time-out the operation is still running.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn wait(&mut self, handle: Handle) -> Result<()> {
        self.check_job(handle.job, "handle")?;
        let Handle { rank, number, .. } = handle;
        self.wait_on(rank, "completed an operation", |engine| {
            engine.state.peers[rank].transfers.is_done(number).then_some(())
        })
    }

    /// Waits for all operations to `rank` to end, so that later ones come after them.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn fence(&mut self, rank: usize) -> Result<()> {
        self.check_rank(rank)?;
        self.wait_for_fewer(rank, 1)
    }

    /// Waits for all operations to end. If one rank has failed, it still waits for the others.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn fence_all(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for rank in 0..self.size {
            match self.fence(rank) {
                Err(error) if error.kind() != ErrorKind::PeerFailed => return Err(error),
                fenced => outcome = outcome.and(fenced),
            }
        }
        outcome
    }

    fn wait_for_fewer(&mut self, rank: usize, operations: usize) -> Result<()> {
        self.wait_on(rank, "completed its operations", |engine| {
            (engine.state.peers[rank].transfers.len() < operations).then_some(())
        })
    }

    pub(super) fn check_job(&self, job: u32, what: &str) -> Result<()> {
        if job != self.id {
            return Err(Error::invalid(format!("the {what} is another job's")));
        }
        Ok(())
    }

    fn remote(&mut self, rank: usize, place: Place, len: usize) -> Result<RemoteRegion> {
        self.check_rank(rank)?;
        let offset = place.offset as u64;
        self.with(|engine| Ok(engine.state.locate(rank, place, len)?.parts[rank].at(offset)))
    }

    fn transfer(
        &mut self,
        opcode: Opcode,
        rank: usize,
        local: Place,
        remote: Place,
        layout: &Layout,
    ) -> Result<Handle> {
        self.check_rank(rank)?;
        self.wait_for_fewer(rank, MAX_OPERATIONS)?;
        let (job, me, far) = (self.id, self.rank, opcode.remote());
        self.with_links(|state, links| {
            let memory = state.locate(me, local, layout.extent(far.other()))?.memory;
            let region = state.locate(rank, remote, layout.extent(far))?.parts[rank];
            let peer = &mut state.peers[rank];
            peer.check()?;
            let sges = links.has_rdma(peer.endpoint).then(|| links.max_gather());
            let method = match opcode {
                Opcode::Accumulate(_) => Method::Pack,
                _ => layout.choose(far, sges, peer.has_progress_thread),
            };
            let blocks = Blocks {
                opcode,
                layout: layout.clone(),
                local: local.offset,
                remote: remote.offset,
            };
            let slot = remote.segment.slot;
            // If this rank's part has no memory, the layout is empty.
            let transfer = memory.map(|memory| Transfer { blocks, method, memory, slot, region });
            let number = peer.transfers.push(transfer, 0);
            state.advance(links, rank);
            Ok(Handle { job, rank, number })
        })
    }

    /// Starts an operation that is one request to the link.
    fn post(
        &mut self,
        rank: usize,
        post: impl FnOnce(&mut Worker, Endpoint, u64) -> Result<(), LinkError>,
    ) -> Result<Handle> {
        self.wait_for_fewer(rank, MAX_OPERATIONS)?;
        let posted = self.with_links(|state, links| {
            let peer = &mut state.peers[rank];
            peer.check().map(|()| peer.transfers.post(|token| post(links, peer.endpoint, token)))
        })?;
        let number = posted.map_err(|error| self.link_error(rank, error))?;
        Ok(Handle { job: self.id, rank, number })
    }

    /// The error for a link's refusal. If the endpoint is ending, its last events say why.
    pub(super) fn link_error(&mut self, rank: usize, error: LinkError) -> Error {
        if error.ends_endpoint()
            && let Err(failure) = self.wait_on(rank, "disconnected", |_| None::<()>)
        {
            return failure;
        }
        Error::new(error.kind(), format_args!("the link to rank {rank} refused: {error}"))
    }

    fn atomic(&mut self, rank: usize, word: Place, atomic: Atomic) -> Result<u64> {
        let remote = self.remote(rank, word, size_of::<u64>())?;
        if !remote.addr().is_multiple_of(8) {
            let offset = word.offset;
            return Err(Error::invalid(format_args!(
                "an atomic needs a word that is aligned to 8 bytes, and offset {offset} is not"
            )));
        }
        let handle = self
            .post(rank, |links, endpoint, token| links.atomic(endpoint, remote, atomic, token))?;
        self.wait(handle)?;
        Ok(self.with(|engine| engine.state.peers[rank].transfers.fetched()))
    }
}
