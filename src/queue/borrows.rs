//! A send queue's note of its last request for each region, indirect key and AH that it has used.
//!
//! The notes are a hash table. A post finds its object's note with one comparison, and stores its
//! sequence number there. Only the poster adds notes, and it alone reads them without the lock.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use mlx5_hwdefs::{DS_BYTES, WQEBB_BYTES};

use super::slot::Slots;
use super::{Path, SendQueue, WorkQueue};
use crate::hw::{self, Ring};
use crate::memory::{BorrowId, Borrows};
use crate::util::lock;

/// Where a datagram's WQE has the [key](super::verbs::ah_key) of its AH on verbs: in place of the GID.
const AH_OFFSET: usize = 3 * DS_BYTES;

#[derive(Default)]
#[repr(align(32))]
struct Note {
    /// The object's id, or 0 in a free place.
    id: AtomicU64,
    /// The sequence number after the last request that names the object.
    end: AtomicU64,
    /// As [`Borrows::key`].
    key: AtomicU32,
    /// Whether `end` may be that of a request which was started, and never posted.
    is_unsure: AtomicBool,
    /// Whether the object is gone.
    is_stale: AtomicBool,
}

const _: () = assert!(size_of::<Note>() as u64 == BorrowId::STEP);

impl Note {
    fn is_live(&self) -> bool {
        self.id.load(Relaxed) != 0 && !self.is_stale.load(Relaxed)
    }

    fn set(&self, id: u64, key: u32, end: u64, is_unsure: bool) {
        self.is_unsure.store(is_unsure, Relaxed);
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

/// What the thread that drops an object reads, under the queue's lock.
#[derive(Default)]
pub(super) struct SharedNotes {
    table: Arc<[Note]>,
    /// The poster's ring and slots, while the poster lives, and its process. A forked child may not
    /// have the ring mapped.
    requests: Option<(Ring, Slots, u32)>,
}

/// The poster's handle to its queue's table.
pub(super) struct Notes {
    table: Arc<[Note]>,
    /// The offset of the last note, in bytes.
    mask: usize,
    used: usize,
    queue: Arc<WorkQueue>,
}

impl Notes {
    /// `ring` must outlive the result.
    pub(super) fn new(queue: &Arc<WorkQueue>, ring: Ring, slots: Slots) -> Self {
        let mut notes = Self { table: Arc::default(), mask: 0, used: 0, queue: queue.clone() };
        notes.show(ring, slots);
        notes.renew_table();
        notes
    }

    /// Lets the threads that drop objects look at the queue's requests.
    pub(super) fn show(&self, ring: Ring, slots: Slots) {
        lock(&self.queue.notes).requests = Some((ring, slots, std::process::id()));
    }

    /// Moves the live notes to a table that has room for as many again.
    fn renew_table(&mut self) {
        let shared = &mut lock(&self.queue.notes).table;
        let live = shared.iter().filter(|note| note.is_live());
        self.used = live.clone().count();
        let len = (4 * self.used).next_power_of_two().max(16);
        self.table = (0..len).map(|_| Note::default()).collect();
        self.mask = (len - 1) * size_of::<Note>();
        for Note { id, key, end, is_unsure, .. } in live {
            let (id, is_unsure) = (id.load(Relaxed), is_unsure.load(Relaxed));
            find(&self.table, id).set(id, key.load(Relaxed), end.load(Relaxed), is_unsure);
        }
        *shared = self.table.clone();
    }
}

impl Drop for Notes {
    fn drop(&mut self) {
        lock(&self.queue.notes).requests = None;
    }
}

impl WorkQueue {
    /// As [`Progress::forget`](crate::memory::Progress::forget), on a send queue.
    pub(super) fn forget_note(&self, BorrowId(id): BorrowId) -> bool {
        let SharedNotes { table, requests } = &*lock(&self.notes);
        let (note, tail) = (find(table, id), self.tail());
        if let Some((ring, slots, process)) = requests
            && note.end.load(Relaxed) > tail
            && note.is_unsure.swap(false, Relaxed)
            && *process == std::process::id()
        {
            let outstanding = tail..note.end.load(Relaxed);
            let uses = slots.from(0).filter_map(|(block, slot)| {
                let seq = Some(slot.seq()).filter(|seq| outstanding.contains(seq))?;
                let mut key = [0; 4];
                // SAFETY: the ring lives while it is shown. The poster writes these bytes again only
                // once the request has been retired, and then any answer will do.
                unsafe { hw::read_as_device(ring.at(block * WQEBB_BYTES + AH_OFFSET), &mut key) };
                (u32::from_ne_bytes(key) == note.key.load(Relaxed)).then_some(seq + 1)
            });
            note.end.store(uses.max().unwrap_or(0), Relaxed);
        }
        let is_done = note.end.load(Relaxed) <= tail;
        note.is_stale.store(is_done, Relaxed);
        is_done
    }
}

impl SendQueue {
    /// Notes the next request for the object `id`, if its note is in the first place for it.
    #[inline(always)]
    pub(super) fn note_at_once(&self, id: BorrowId) -> bool {
        let Notes { table, mask, .. } = &self.notes;
        // SAFETY: the mask leaves the offset of a note. Only this thread writes a note's id.
        let (note, is_hit) = unsafe {
            let note = &*table.as_ptr().byte_add(id.0 as usize & mask);
            (note, *note.id.as_ptr() == id.0)
        };
        if is_hit {
            // SAFETY: the reference is valid. Loading the number again frees a register in the post.
            note.end.store(unsafe { std::ptr::read_volatile(&self.producer.seq) } + 1, Relaxed);
        }
        is_hit
    }

    /// Keeps an object until the next request has been retired, or returns `false` for an object of
    /// another PD. `id` is that of `borrows`. If the request is then not posted, call
    /// [`SendQueue::end_unposted_borrows`].
    #[inline(always)]
    pub(super) fn borrow(&mut self, id: BorrowId, borrows: &Borrows) -> bool {
        self.note_at_once(id) || self.note_elsewhere(borrows, false)
    }

    /// Keeps the AH of the next datagram until that has been retired. Later datagrams move the note
    /// when they are started, and may never be posted. So the AH's drop checks it against the ring.
    pub(super) fn borrow_ah(&mut self, path: &Path) {
        if let Some(ah) = &path.ah {
            self.note_elsewhere(&ah.borrows, true);
        }
    }

    /// As [`SendQueue::borrow`], for an object that is new or whose first place was taken.
    #[cold]
    #[inline(never)]
    fn note_elsewhere(&mut self, borrows: &Borrows, is_unsure: bool) -> bool {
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
            self.notes.renew_table();
        }
        find(&self.notes.table, id).set(id, u32::from_ne_bytes(borrows.key), end, is_unsure);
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
