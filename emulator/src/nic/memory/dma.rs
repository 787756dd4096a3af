//! The NIC's access to programs' memory.
//!
//! One access to another process costs a system call, so writes are queued in order and sent
//! together, and small reads fetch the rest of their page.

use std::ops::Range;
use std::rc::Rc;

use crate::nic::table::Table;

/// The number of an [`AddressSpace`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Space(pub u32);

impl Space {
    /// What lies behind the null key. It reads as zeros, and drops what is written.
    pub(crate) const NULL: Self = Self(u32::MAX);
}

/// The memory is not mapped, or its process has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unmapped;

/// The memory of a process, or a file that stands for a dma-buf.
pub(crate) trait AddressSpace {
    fn read(&self, addr: u64, into: &mut [u8]) -> Result<(), Unmapped>;

    /// Spreads `bytes` over `ranges` of (address, length), in order. An unmapped range is
    /// skipped: a real card would write to a pinned page that nobody can see any more.
    fn write(&self, ranges: &[(u64, usize)], bytes: &[u8]);

    /// Whether a page fault anywhere in `range` can be served. By default its ends stand for it.
    fn is_mapped(&self, range: Range<u64>, _writable: bool) -> bool {
        [range.start, range.end - 1].iter().all(|addr| self.read(*addr, &mut [0]).is_ok())
    }
}

/// A range of guest memory that lies within an MR or a queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    pub space: Space,
    pub addr: u64,
    pub len: u64,
    /// The end of that MR or ring. A prefetch stops there.
    pub limit: u64,
}

impl Extent {
    /// A whole MR or ring. The caller has checked that it does not wrap.
    pub(crate) fn new(space: Space, addr: u64, len: u64) -> Self {
        Self { space, addr, len, limit: addr + len }
    }

    pub(crate) fn slice(self, offset: u64, len: u64) -> Self {
        debug_assert!(offset + len <= self.len);
        Self { addr: self.addr + offset, len, ..self }
    }

    fn skip(self, bytes: u64) -> Self {
        self.slice(bytes, self.len - bytes)
    }
}

/// Part of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Piece<'a> {
    Bytes(&'a [u8]),
    Memory(Extent),
}

impl Piece<'_> {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Memory(extent) => extent.len,
        }
    }
}

/// Bytes `wanted` of a message.
pub(crate) fn slice_of<'a>(pieces: &[Piece<'a>], wanted: Range<u64>) -> Vec<Piece<'a>> {
    let mut end = 0;
    let cut = |piece: &Piece<'a>| {
        let start = end;
        end += piece.len();
        let (from, to) = (wanted.start.max(start) - start, wanted.end.min(end).checked_sub(start)?);
        (from < to).then(|| match *piece {
            Piece::Bytes(bytes) => Piece::Bytes(&bytes[from as usize..to as usize]),
            Piece::Memory(extent) => Piece::Memory(extent.slice(from, to - from)),
        })
    };
    pieces.iter().filter_map(cut).collect()
}

/// The memory for bytes `wanted` of a message.
pub(crate) fn extents_of(targets: &[Extent], wanted: &Range<u64>) -> Vec<Extent> {
    let pieces = Vec::from_iter(targets.iter().copied().map(Piece::Memory));
    let memory = |piece| if let Piece::Memory(extent) = piece { Some(extent) } else { None };
    slice_of(&pieces, wanted.clone()).into_iter().filter_map(memory).collect()
}

/// The most ranges that one system call takes (`IOV_MAX`).
const MAX_RANGES: usize = 1024;
/// The most bytes copied or queued at a time.
const CHUNK: u64 = 256 << 10;
const PAGE: u64 = 4096;
/// Reads up to this size fetch the rest of their page.
const SMALL_READ: usize = 512;

#[derive(Default)]
pub(crate) struct Dma {
    pub spaces: Table<Rc<dyn AddressSpace>>,
    /// The space of the queued writes.
    space: Space,
    ranges: Vec<(u64, usize)>,
    bytes: Vec<u8>,
    /// The address of the bytes in `prefetched`.
    prefetched_at: Option<(Space, u64)>,
    prefetched: Vec<u8>,
    bounce: Vec<u8>,
}

impl Dma {
    /// Makes the next read see memory as it is then.
    pub(crate) fn discard_prefetch(&mut self) {
        self.prefetched_at = None;
    }

    /// Reads one word of a doorbell record. The data that the word publishes may be newer than the
    /// prefetched bytes, so those are discarded.
    pub(crate) fn read_record(&mut self, record: Extent, word: usize) -> Result<u32, Unmapped> {
        self.prefetched_at = None;
        let mut bytes = [0; 4];
        self.spaces
            .get(record.space.0)
            .ok_or(Unmapped)?
            .read(record.addr + 4 * word as u64, &mut bytes)?;
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        Ok(u32::from_be_bytes(bytes))
    }

    pub(crate) fn is_mapped(
        &self,
        Extent { space, addr, len, .. }: Extent,
        writable: bool,
    ) -> bool {
        let space = self.spaces.get(space.0);
        len == 0 || space.is_some_and(|space| space.is_mapped(addr..addr + len, writable))
    }

    /// Reads the start of `from` as it is now.
    pub(crate) fn read_fresh(&mut self, from: Extent, into: &mut [u8]) -> Result<(), Unmapped> {
        debug_assert!(into.len() as u64 <= from.len);
        if from.space == Space::NULL {
            into.fill(0);
            return Ok(());
        } else if self.space == from.space {
            self.flush();
        }
        self.spaces.get(from.space.0).ok_or(Unmapped)?.read(from.addr, into)
    }

    /// Reads the start of `from` as it was at some time since the last doorbell record was read.
    pub(crate) fn read(&mut self, from: Extent, into: &mut [u8]) -> Result<(), Unmapped> {
        if let Some(bytes) = self.cached(from, into.len()) {
            into.copy_from_slice(bytes);
            return Ok(());
        }
        let ahead = (PAGE - from.addr % PAGE).min(from.limit - from.addr);
        if into.len() > SMALL_READ || into.len() as u64 >= ahead {
            return self.read_fresh(from, into);
        }
        let mut prefetched = std::mem::take(&mut self.prefetched);
        self.prefetched_at = None;
        prefetched.resize(ahead as usize, 0);
        self.read_fresh(Extent { len: ahead, ..from }, &mut prefetched)?;
        into.copy_from_slice(&prefetched[..into.len()]);
        (self.prefetched, self.prefetched_at) = (prefetched, Some((from.space, from.addr)));
        Ok(())
    }

    fn cached(&self, from: Extent, len: usize) -> Option<&[u8]> {
        let (_, start) = self.prefetched_at.filter(|(space, _)| *space == from.space)?;
        let offset = usize::try_from(from.addr.checked_sub(start)?).ok()?;
        self.prefetched.get(offset..)?.get(..len)
    }

    /// Queues a write to the start of `to`.
    pub(crate) fn write(&mut self, to: Extent, bytes: &[u8]) {
        debug_assert!(bytes.len() as u64 <= to.len);
        let full = self.ranges.len() == MAX_RANGES || self.bytes.len() as u64 >= CHUNK;
        if full || self.space != to.space {
            self.flush();
            self.space = to.space;
        }
        self.prefetched_at.take_if(|&mut (space, start)| {
            let ends = (start + self.prefetched.len() as u64, to.addr + bytes.len() as u64);
            space == to.space && to.addr < ends.0 && start < ends.1
        });
        self.ranges.push((to.addr, bytes.len()));
        self.bytes.extend_from_slice(bytes);
    }

    /// Queues a write that must not be seen before the earlier ones.
    pub(crate) fn write_last(&mut self, to: Extent, bytes: &[u8]) {
        // x86-64 keeps the stores of separate copies in order by itself.
        if !cfg!(target_arch = "x86_64") {
            self.flush();
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
        self.write(to, bytes);
    }

    pub(crate) fn flush(&mut self) {
        if !self.ranges.is_empty() {
            if let Some(space) = self.spaces.get(self.space.0) {
                space.write(&self.ranges, &self.bytes);
            }
            self.ranges.clear();
            self.bytes.clear();
        }
    }

    /// Joins `pieces` at the start of `into`, which is long enough.
    pub(crate) fn gather(&mut self, pieces: &[Piece], mut into: &mut [u8]) -> Result<(), Unmapped> {
        for piece in pieces {
            let (part, rest) = into.split_at_mut(piece.len() as usize);
            match piece {
                Piece::Bytes(bytes) => part.copy_from_slice(bytes),
                Piece::Memory(extent) => self.read(*extent, part)?,
            }
            into = rest;
        }
        Ok(())
    }

    /// Joins `pieces` in a new buffer.
    pub(crate) fn collect(&mut self, pieces: &[Piece]) -> Result<Vec<u8>, Unmapped> {
        let mut bytes = vec![0; pieces.iter().map(Piece::len).sum::<u64>() as usize];
        self.gather(pieces, &mut bytes).map(|()| bytes)
    }

    /// Copies `pieces` over `targets`, until either runs out.
    pub(crate) fn copy(&mut self, pieces: &[Piece], targets: &[Extent]) -> Result<(), Unmapped> {
        let mut targets = targets.iter().copied();
        let mut target = targets.next();
        for piece in pieces {
            let mut done = 0;
            while let Some(to) = target.filter(|_| done < piece.len()) {
                let len = to.len.min(piece.len() - done).min(CHUNK);
                match piece {
                    Piece::Bytes(bytes) => self.place(to, &bytes[done as usize..][..len as usize]),
                    Piece::Memory(from) => self.copy_chunk(from.slice(done, len), to)?,
                }
                done += len;
                target = if len < to.len { Some(to.skip(len)) } else { targets.next() };
            }
        }
        Ok(())
    }

    /// As [`copy`](Self::copy), for bytes `wanted` alone.
    pub(crate) fn copy_part(
        &mut self,
        pieces: &[Piece],
        targets: &[Extent],
        wanted: &Range<u64>,
    ) -> Result<(), Unmapped> {
        if *wanted == (0..u64::MAX) {
            return self.copy(pieces, targets);
        }
        self.copy(&slice_of(pieces, wanted.clone()), &extents_of(targets, wanted))
    }

    fn copy_chunk(&mut self, from: Extent, to: Extent) -> Result<(), Unmapped> {
        let (mut bounce, len) = (std::mem::take(&mut self.bounce), from.len as usize);
        bounce.resize(len.max(bounce.len()), 0);
        let read = self.read(from, &mut bounce[..len]);
        if read.is_ok() {
            self.place(to, &bounce[..len]);
        }
        self.bounce = bounce;
        read
    }

    /// Writes payload with its last word last, since programs spin on the end of a message and
    /// the kernel's copy may store in any order. The split is aligned, so it tears no flag.
    fn place(&mut self, to: Extent, bytes: &[u8]) {
        let end = to.addr + bytes.len() as u64;
        let body = (end.saturating_sub(8) & !7).saturating_sub(to.addr);
        let (first, last) = bytes.split_at(body as usize);
        if !first.is_empty() {
            self.write(to, first);
        }
        self.write_last(to.skip(body), last);
    }
}
