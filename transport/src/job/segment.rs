//! Segments: memory of which each rank has a part.

use mlx5_direct::{Access, Memory, Region, RemoteRegion, Shared};

use super::collective::Call;
use super::engine::{Allocation, State};
use super::wire::SyncInfo;
use super::{Job, packed};
use crate::error::{Error, ErrorKind, Result};
use crate::links::MemoryId;

/// Registered memory of which each rank has a part. Every rank can reach all the parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    job: u32,
    pub(super) slot: u32,
    serial: u64,
}

impl Segment {
    /// Returns the place `offset` bytes into a rank's part of the segment.
    pub fn at(self, offset: usize) -> Place {
        Place { segment: self, offset }
    }
}

/// An offset in a [`Segment`]. The call that takes it says on which rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub(super) segment: Segment,
    pub(super) offset: usize,
}

impl State {
    fn allocation(&self, segment: Segment) -> Result<&Allocation> {
        let found = self.segments.get(segment.slot as usize).and_then(Option::as_ref);
        found
            .filter(|found| (self.job, found.serial) == (segment.job, segment.serial))
            .ok_or_else(|| Error::invalid("the segment has been freed, or is another job's"))
    }

    /// The segment of `place`, if `rank`'s part of it has `len` bytes there.
    pub(super) fn locate(&self, rank: usize, place: Place, len: usize) -> Result<&Allocation> {
        let allocation = self.allocation(place.segment)?;
        let (offset, room) = (place.offset, allocation.parts[rank].len());
        if offset.checked_add(len).is_none_or(|end| end as u64 > room) {
            return Err(Error::invalid(format_args!(
                "{len} bytes at offset {offset} are outside rank {rank}'s part of the segment, which has {room}"
            )));
        }
        Ok(allocation)
    }
}

impl Job {
    /// Creates a segment, of which this rank's part is `len` zeros. The call is collective, and
    /// each rank has its own `len`, which can be 0. If it fails on one rank, it fails on all.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors), and [`OutOfMemory`](crate::ErrorKind::OutOfMemory)
    /// if any rank cannot allocate or register its part.
    pub fn allocate(&mut self, len: usize) -> Result<Segment> {
        self.create_segment((len > 0).then(|| Memory::zeroed(len)).transpose().map_err(Error::from))
    }

    /// Creates a segment as [`allocate`](Self::allocate) does, with this rank's part given: a
    /// `Vec<u8>`, huge pages, or an application's own array. Atomics need it to start at a multiple
    /// of 8.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors), and [`OutOfMemory`](crate::ErrorKind::OutOfMemory)
    /// if any rank cannot allocate or register its part.
    pub fn register(&mut self, memory: impl Into<Memory>) -> Result<Segment> {
        let mut memory = memory.into();
        let is_empty = memory.as_mut_slice().is_empty();
        self.create_segment(Ok((!is_empty).then_some(memory)))
    }

    /// Waits for all ranks as [`barrier`](Self::barrier) does, and frees the segment. After an
    /// error, the segment lives until the job is dropped.
    ///
    /// # Errors
    /// As for [every call on a job](Job#errors).
    pub fn free(&mut self, segment: Segment) -> Result<()> {
        self.with(|engine| engine.state.allocation(segment).map(drop))?;
        self.synchronize(Call::Free.info(segment.slot))?;
        self.release(segment.slot);
        Ok(())
    }

    /// Returns the number of bytes in `rank`'s part of the segment.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such rank, or the segment
    /// has been freed.
    pub fn len(&mut self, rank: usize, segment: Segment) -> Result<usize> {
        self.check_rank(rank)?;
        self.with(|engine| Ok(engine.state.allocation(segment)?.parts[rank].len() as usize))
    }

    /// Copies bytes out of this rank's part of a segment. Bytes that another rank is writing may be
    /// old or new.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes lie outside the part, or the
    /// segment has been freed.
    pub fn read(&mut self, from: Place, out: &mut [u8]) -> Result<()> {
        self.access(from, out.len(), |region| packed::load(region, from.offset, out))
    }

    /// Copies bytes into this rank's part of a segment.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes lie outside the part, or the
    /// segment has been freed.
    pub fn write(&mut self, to: Place, bytes: &[u8]) -> Result<()> {
        self.access(to, bytes.len(), |region| packed::store(region, to.offset, bytes))
    }

    fn access(
        &mut self,
        place: Place,
        len: usize,
        access: impl FnOnce(&mut Region<Shared>),
    ) -> Result<()> {
        let rank = self.rank;
        self.with_links(|state, links| {
            let memory = state.locate(rank, place, len)?.memory;
            if let Some(region) = memory.and_then(|memory| links.shared_mut(memory)) {
                access(region);
            }
            Ok(())
        })
    }

    pub(super) fn attach(
        &mut self,
        memory: Memory,
        access: Access,
    ) -> Result<(MemoryId, RemoteRegion)> {
        let region = self.pd.shared(memory, access)?;
        let remote = region.remote();
        Ok((self.with_links(|_, links| links.attach(region)), remote))
    }

    fn create_segment(&mut self, memory: Result<Option<Memory>>) -> Result<Segment> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let part =
            memory.and_then(|memory| memory.map(|memory| self.attach(memory, access)).transpose());
        let (memory, remote) = part.clone().unwrap_or_default().unzip();

        // Install the segment before telling any rank of it, since a fast rank will use it at once.
        let (slot, serial) = self.with(|engine| {
            let (segments, serial) = (&mut engine.state.segments, engine.state.entered + 1);
            let slot = segments.iter().position(Option::is_none).unwrap_or(segments.len());
            segments.resize_with(segments.len().max(slot + 1), || None);
            segments[slot] = Some(Allocation { serial, memory, parts: Vec::new() });
            (slot as u32, serial)
        });
        let remote = remote.unwrap_or(RemoteRegion::new(0, 0, 0));
        let infos = self.exchange(SyncInfo {
            failed: part.is_err().into(),
            addr: remote.addr().into(),
            len: remote.len().into(),
            rkey: remote.rkey().into(),
            ..Call::Allocate.info(slot)
        });
        let parts = part.and(infos).and_then(parts).inspect_err(|_| self.release(slot))?;
        self.with(|engine| {
            engine.state.segments[slot as usize] = Some(Allocation { serial, memory, parts })
        });
        Ok(Segment { job: self.id, slot, serial })
    }

    fn release(&mut self, slot: u32) {
        self.with_links(|state, links| {
            let segment = state.segments[slot as usize].take();
            // If a request still uses the memory, the worker keeps it until it is dropped.
            segment.and_then(|segment| segment.memory).map(|memory| links.detach(memory));
        });
    }
}

fn parts(infos: Vec<SyncInfo>) -> Result<Vec<RemoteRegion>> {
    let failed: Vec<_> = (0..infos.len()).filter(|&rank| infos[rank].failed != 0).collect();
    if !failed.is_empty() {
        let predicate = "could not allocate or register memory: the error there says why";
        return Err(Error::of_ranks(ErrorKind::OutOfMemory, failed, predicate));
    }
    let part =
        |info: &SyncInfo| RemoteRegion::new(info.addr.get(), info.len.get(), info.rkey.get());
    Ok(infos.iter().map(part).collect())
}
