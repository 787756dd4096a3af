//! The ring of a CQ.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use mlx5_hwdefs::{CQE_BYTES, Cqe, CqeFormat, CqeTail, OpOwn};

use super::from_device_barrier;

/// A CQ's ring, indexed by a count that never wraps.
#[derive(Clone, Copy)]
pub struct CqRing {
    /// The first 64-byte CQE, which is the second half of a 128-byte entry.
    first: NonNull<u8>,
    /// The number of entries, less one.
    mask: usize,
    entry_bytes: usize,
}

// SAFETY: an entry's tail is accessed atomically, and its body only by the side that owns it.
unsafe impl Send for CqRing {}
// SAFETY: as above.
unsafe impl Sync for CqRing {}

impl CqRing {
    /// Returns `None` unless the ring has a power of two of aligned 64- or 128-byte entries.
    ///
    /// # Safety
    /// The entries must be initialised and live while the result is used.
    pub unsafe fn new(base: *mut u8, entries: u32, entry_bytes: u32) -> Option<Self> {
        let fits = entries.is_power_of_two()
            && matches!(entry_bytes, 64 | 128)
            && base.addr().is_multiple_of(CQE_BYTES);
        let base = NonNull::new(base).filter(|_| fits)?;
        // SAFETY: the CQE lies inside the first entry.
        let first = unsafe { base.add(entry_bytes as usize - CQE_BYTES) };
        Some(Self { first, mask: entries as usize - 1, entry_bytes: entry_bytes as usize })
    }

    /// A ring that no device knows, and that stays empty.
    pub fn empty() -> Self {
        #[repr(align(64))]
        struct Entry([AtomicU64; 8]);
        static FRESH: Entry =
            Entry([const { AtomicU64::new(u64::from_ne_bytes([OpOwn::FRESH.0; 8])) }; 8]);
        Self { first: NonNull::from(&FRESH.0).cast(), mask: 0, entry_bytes: CQE_BYTES }
    }

    #[inline(always)]
    pub fn entries(self) -> u32 {
        self.mask as u32 + 1
    }

    pub fn entry_bytes(self) -> usize {
        self.entry_bytes
    }

    /// The owner bit that the entry at `index` has once it is written.
    #[inline(always)]
    pub fn phase(self, index: u64) -> bool {
        index as usize & (self.mask + 1) != 0
    }

    /// The number of entries from `index` to the end of the ring.
    #[inline(always)]
    pub fn until_wrap(self, index: u64) -> usize {
        self.mask + 1 - (index as usize & self.mask)
    }

    #[inline(always)]
    pub fn entry(self, index: u64) -> CqeRef {
        // SAFETY: the mask keeps the address inside the ring.
        CqeRef(unsafe { self.first.add((index as usize & self.mask) * self.entry_bytes) })
    }

    /// # Safety
    /// The result must not be used if it lies outside the ring.
    #[inline(always)]
    pub unsafe fn step(self, cqe: CqeRef, entries: isize) -> CqeRef {
        // SAFETY: an address in user space is far from wrapping to 0.
        CqeRef(unsafe {
            NonNull::new_unchecked(
                cqe.0.as_ptr().wrapping_offset(entries * self.entry_bytes as isize),
            )
        })
    }

    /// Whether the entry at `index` has been written.
    #[inline(always)]
    pub fn is_ready(self, index: u64) -> bool {
        self.entry(index).tail().op_own.is_ready(index as u32, self.entries())
    }

    /// # Safety
    /// The entry must have been seen ready, and not yet released.
    #[inline(always)]
    pub unsafe fn load(self, index: u64) -> Cqe {
        from_device_barrier();
        // SAFETY: passed on to the caller.
        unsafe { self.entry(index).load() }
    }

    /// The bytes of an entry that hold data in this format. There are none if the entry is too
    /// small.
    ///
    /// # Safety
    /// As for [`CqeRef::load`], for as long as the result is used.
    #[inline(always)]
    pub unsafe fn scattered<'a>(self, cqe: CqeRef, format: CqeFormat) -> &'a [u8] {
        let (before, len) = match format {
            CqeFormat::Scatter32 => (0, Cqe::SCATTER32_BYTES),
            CqeFormat::Scatter64 if self.entry_bytes > CQE_BYTES => (CQE_BYTES, CQE_BYTES),
            _ => (0, 0),
        };
        // SAFETY: the bytes are inside the entry, which is ours, so nothing writes them.
        unsafe { std::slice::from_raw_parts(cqe.0.sub(before).as_ptr(), len) }
    }

    /// Copies an entry onto another, which keeps its owner bit.
    ///
    /// # Safety
    /// Both entries must be ready, and not yet released.
    pub unsafe fn copy(self, from: CqeRef, to: CqeRef) {
        let (before, owner) = (self.entry_bytes - CQE_BYTES, to.op_own().owner());
        // SAFETY: both entries are ours.
        unsafe {
            to.0.sub(before).copy_from(from.0.sub(before), self.entry_bytes);
            to.0.add(CQE_BYTES - 1).write(from.op_own().with_owner(owner).0);
        }
    }

    /// Whether a compressed run can have this length.
    #[inline(always)]
    pub fn is_run(self, len: u32) -> bool {
        (Cqe::MIN_RUN..self.entries()).contains(&len)
    }

    /// The number of completions that the device wrote at `index`: 0, 1 or the length of a
    /// compressed run. Any thread may ask, but the answer means nothing if the entry has been
    /// released by then.
    pub fn written_at(self, index: u64) -> u32 {
        if !self.is_ready(index) {
            return 0;
        }
        from_device_barrier();
        let cqe = self.entry(index);
        let count =
            cqe.word(std::mem::offset_of!(Cqe, byte_cnt)).load(Ordering::Acquire).to_be() as u32;
        // An error's format bits are undefined.
        let op_own = cqe.tail().op_own;
        let is_title = op_own.format() == CqeFormat::Compressed && !op_own.opcode().is_error();
        if is_title && self.is_run(count) { count } else { 1 }
    }

    /// Makes `count` entries from `index` on look unwritten in either owner phase. In phase 0 their
    /// owner bit alone shows that.
    ///
    /// # Safety
    /// The entries must be the poller's.
    #[inline(always)]
    pub unsafe fn invalidate(self, mut index: u64, mut count: usize) {
        while count != 0 {
            let (mut cqe, batch) = (self.entry(index), count.min(self.until_wrap(index)));
            for _ in 0..batch {
                cqe.word(CqeTail::OFFSET).store(u64::MAX, Ordering::Relaxed);
                // SAFETY: the loop ends with the ring at the latest.
                cqe = unsafe { self.step(cqe, 1) };
            }
            (index, count) = (index + batch as u64, count - batch);
        }
    }
}

/// An entry of a [`CqRing`] that is in use, whoever owns the entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CqeRef(NonNull<u8>);

impl CqeRef {
    /// The word that holds the byte at `offset`.
    #[inline(always)]
    fn word<'a>(self, offset: usize) -> &'a AtomicU64 {
        // SAFETY: the word is aligned and inside the entry, and Rust code writes it only through
        // this.
        unsafe { self.0.cast().add(offset % CQE_BYTES / size_of::<u64>()).as_ref() }
    }

    #[inline(always)]
    pub fn tail(self) -> CqeTail {
        CqeTail::from_bytes(self.word(CqeTail::OFFSET).load(Ordering::Acquire).to_ne_bytes())
    }

    /// A quick check of the owner bit. Call [`CqeRef::tail`] before reading anything else of the
    /// entry.
    #[inline(always)]
    pub fn op_own(self) -> OpOwn {
        // SAFETY: the byte is inside the entry, and only the poller's thread and the device write
        // it.
        OpOwn(unsafe { self.0.add(CQE_BYTES - 1).read_volatile() })
    }

    /// # Safety
    /// As for [`CqeRef::load`], for as long as the result is used.
    #[inline(always)]
    pub unsafe fn get<'a>(self) -> &'a Cqe {
        // SAFETY: the entry is ours, so nothing writes it.
        unsafe { self.0.cast().as_ref() }
    }

    /// # Safety
    /// The entry must have been seen ready before a [barrier](from_device_barrier), and not yet
    /// released.
    #[inline(always)]
    pub unsafe fn load(self) -> Cqe {
        // SAFETY: the entry is ours, so nothing writes it.
        unsafe { self.0.cast::<Cqe>().read() }
    }
}
