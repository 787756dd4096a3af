//! A send queue's note of its last request for each region, indirect key and AH that it has used.
//!
//! The notes are a hash table. A post finds its object's note with one comparison, and stores its
//! sequence number there. Only the poster adds notes, and it alone reads them without the lock.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use mlx5_hwdefs::DS_BYTES;

use super::{SendQueue, WorkQueue};
use crate::error::PostError;
use crate::memory::{BorrowId, Borrows};
use crate::util::lock;

#[derive(Default)]
#[repr(align(32))]
pub(super) struct Note {
    /// The object's id, or 0 in a free place.
    id: AtomicU64,
    /// The sequence number after the last request that names the object.
    end: AtomicU64,
    /// As [`Borrows::key`].
    key: AtomicU32,
    /// Whether the object is gone.
    is_stale: AtomicBool,
}

const _: () = assert!(size_of::<Note>() as u64 == BorrowId::STEP);

impl Note {
    fn is_live(&self) -> bool {
        self.id.load(Relaxed) != 0 && !self.is_stale.load(Relaxed)
    }

    fn set(&self, id: u64, key: u32, end: u64) {
        self.id.store(id, Relaxed);
        self.key.store(key, Relaxed);
        self.end.store(end, Relaxed);
        self.is_stale.store(false, Relaxed);
    }
}

/// Returns the note of `id`, or the free place for it. The table's length is a power of two, and at
/// least half of the table is free.
fn find(table: &[Note], id: u64) -> &Note {
    // Ids are consecutive, so a step of 1 would have to cross long runs of them.
    let step = (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize | 1;
    let mut index = (id / BorrowId::STEP) as usize;
    loop {
        let note = &table[index & (table.len() - 1)];
        if [id, 0].contains(&note.id.load(Relaxed)) {
            return note;
        }
        index = index.wrapping_add(step);
    }
}

/// The poster's handle to its queue's table.
pub(super) struct Notes {
    table: Arc<[Note]>,
    /// The offset of the last note, in bytes.
    mask: usize,
    used: usize,
}

impl Notes {
    /// Gives `queue` a table with the live notes of its last one, and room for as many again.
    pub(super) fn renew(queue: &WorkQueue) -> Self {
        let shared = &mut *lock(&queue.notes);
        let live = shared.iter().filter(|note| note.is_live());
        let used = live.clone().count();
        let len = (4 * used).next_power_of_two().max(16);
        let table: Arc<[Note]> = (0..len).map(|_| Note::default()).collect();
        for note in live {
            let id = note.id.load(Relaxed);
            find(&table, id).set(id, note.key.load(Relaxed), note.end.load(Relaxed));
        }
        *shared = table.clone();
        Self { table, mask: (len - 1) * size_of::<Note>(), used }
    }
}

impl WorkQueue {
    /// As [`Progress::forget`](crate::memory::Progress::forget), on a send queue.
    pub(super) fn forget_note(&self, BorrowId(id): BorrowId) -> bool {
        let table = lock(&self.notes);
        let note = find(&table, id);
        let is_done = note.end.load(Relaxed) <= self.tail();
        note.is_stale.store(is_done, Relaxed);
        is_done
    }
}

impl SendQueue {
    /// Keeps an object until the next request has been retired, or refuses an object of another PD.
    /// `id` is that of `borrows`. If the request is then not posted, call
    /// [`SendQueue::end_unposted_borrows`].
    #[inline(always)]
    pub(super) fn borrow(&mut self, id: BorrowId, borrows: &Borrows) -> Result<(), PostError> {
        let Notes { table, mask, .. } = &self.notes;
        // SAFETY: the mask leaves the offset of a note. Only this thread writes a note's id.
        let (note, is_hit) = unsafe {
            let note = &*table.as_ptr().byte_add(id.0 as usize & mask);
            (note, *note.id.as_ptr() == id.0)
        };
        if is_hit {
            note.end.store(self.seq() + 1, Relaxed);
        } else if !self.borrow_elsewhere(borrows) {
            return Err(PostError::WrongDomain);
        }
        Ok(())
    }

    /// As [`SendQueue::borrow`], for an object that is new or whose first place was taken.
    #[cold]
    #[inline(never)]
    fn borrow_elsewhere(&mut self, borrows: &Borrows) -> bool {
        let (BorrowId(id), end) = (borrows.id, self.seq() + 1);
        let note = find(&self.notes.table, id);
        if note.id.load(Relaxed) == id {
            note.end.store(end, Relaxed);
            return true;
        }
        if borrows.domain != self.domain {
            self.end_unposted_borrows();
            return false;
        }
        if 2 * self.notes.used == self.notes.table.len() {
            self.notes = Notes::renew(self.queue());
        }
        find(&self.notes.table, id).set(id, u32::from_ne_bytes(borrows.key), end);
        self.notes.used += 1;
        borrows.add_sender(self.queue());
        true
    }

    /// Moves each note of a request that was not posted back to the last request that was.
    #[cold]
    pub(super) fn end_unposted_borrows(&self) {
        for note in self.notes.table.iter().filter(|note| note.end.load(Relaxed) > self.seq()) {
            note.end.store(self.last_use(note.key.load(Relaxed).to_ne_bytes()), Relaxed);
        }
    }

    /// Returns the sequence number after the last outstanding request that may name `key`.
    fn last_use(&self, key: [u8; 4]) -> u64 {
        let names_key = |&offset: &usize| {
            let mut segments = (offset..self.after(offset)).step_by(DS_BYTES);
            segments.any(|offset| self.ring.load(offset).as_chunks().0.contains(&key))
        };
        // The WQEs from before a reset may have been overwritten, so each of them counts.
        let last = self.outstanding_offsets().filter(names_key).last();
        last.map_or(self.first, |offset| self.slot(offset).seq() + 1)
    }
}
