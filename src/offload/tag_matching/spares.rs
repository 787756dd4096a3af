//! The SRQ's own entries, which take the messages that match no tag.

use std::collections::VecDeque;

use mlx5_hwdefs::{DataSeg, SrqNextSeg};

use crate::memory::Buffer;

#[derive(Debug)]
pub(super) struct Spares {
    /// By entry, the buffers that the device may write.
    posted: Box<[Option<Buffer>]>,
    /// Never empty: a posted entry links to the next.
    free: VecDeque<u16>,
    /// Buffers that have no entry yet.
    waiting: VecDeque<Buffer>,
}

impl Spares {
    pub(super) fn new(depth: u16) -> Self {
        let posted = (0..=depth).map(|_| None).collect();
        Self { posted, free: (0..=depth).collect(), waiting: VecDeque::new() }
    }

    pub(super) fn free(&self) -> usize {
        (self.free.len() - 1).saturating_sub(self.waiting.len())
    }

    /// Takes a buffer in, even if it must wait for an entry.
    pub(super) fn push(&mut self, buffer: Buffer) {
        self.waiting.push_back(buffer);
    }

    /// The next entry for the ring: its index and its two segments.
    pub(super) fn next_unposted(&mut self) -> Option<(u16, SrqNextSeg, DataSeg)> {
        let (next, buffer) = (*self.free.get(1)?, self.waiting.pop_front()?);
        let (index, segment) = (self.free.pop_front()?, buffer.room().segment());
        self.posted[usize::from(index)] = Some(buffer);
        Some((index, SrqNextSeg::new(next), segment))
    }

    /// Takes the buffer of an entry that a CQE names, if it has one.
    pub(super) fn take(&mut self, index: u16) -> Option<Buffer> {
        let buffer = self.posted.get_mut(usize::from(index))?.take()?;
        self.free.push_back(index);
        Some(buffer)
    }

    /// Takes every buffer. The SRQ must be gone.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = Buffer> {
        self.posted.iter_mut().filter_map(Option::take).chain(self.waiting.drain(..))
    }
}
