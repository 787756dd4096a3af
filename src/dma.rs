//! Host memory that the device also reads or writes: rings and doorbell records.
//!
//! Constructing a view is unsafe. Using one is safe, since every offset is reduced to the ring.

#![allow(unsafe_code)]

use std::mem;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use mlx5_hwdefs::{Be32, CQE_BYTES, Cqe, CqeTail, DS_BYTES, InlineSeg, WQEBB_BYTES};
use volatile_register::WO;

use crate::mmio::{self, Vector};

/// The bytes of one segment.
pub(crate) type Segment = [u8; DS_BYTES];

/// The most inline bytes that fit in one segment.
pub(crate) const SHORT_INLINE: usize = DS_BYTES - size_of::<InlineSeg>();

/// How a segment is stored.
#[derive(Clone, Copy)]
pub(crate) enum Width {
    /// For a WQE that BlueFlame may copy. The copy loads vectors, and a load that spans two smaller
    /// stores stalls until both have drained.
    Vector,
    /// For a WQE in a batch. This saves moving the words into a vector register.
    Words,
}

/// A send or receive ring. The device only reads it, and one thread at a time writes it.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    base: NonNull<u8>,
    /// The size less one.
    mask: usize,
}

// SAFETY: all copies of a view stay inside one queue, which moves as a whole.
unsafe impl Send for Ring {}

impl Ring {
    /// Gives `None` unless the ring is whole, aligned WQEBBs and a power of two in size.
    ///
    /// # Safety
    /// The range must be initialised, and ours to write while the result is used.
    pub(crate) unsafe fn new(base: *mut u8, size: usize) -> Option<Self> {
        let fits = size.is_power_of_two()
            && size >= WQEBB_BYTES
            && base.addr().is_multiple_of(WQEBB_BYTES);
        Some(Self { base: NonNull::new(base).filter(|_| fits)?, mask: size - 1 })
    }

    #[inline(always)]
    pub(crate) fn size(self) -> usize {
        self.mask + 1
    }

    /// The address of the byte at `offset`.
    #[inline(always)]
    pub(crate) fn at(self, offset: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(offset & self.mask)
    }

    /// The address of the WQEBB that holds `offset`.
    #[inline(always)]
    pub(crate) fn block(self, offset: usize) -> *mut u8 {
        self.at(offset & !(WQEBB_BYTES - 1))
    }

    /// Stores the segment that holds `offset`.
    #[inline(always)]
    pub(crate) fn store(self, offset: usize, segment: Segment) {
        // SAFETY: the address is aligned and inside the ring.
        unsafe { self.at(offset & !(DS_BYTES - 1)).cast::<Segment>().write(segment) }
    }

    /// The address of segment `ds` of the WQE that starts at `wqe`. Its first block cannot wrap,
    /// which saves the masking where `ds` is a constant.
    #[inline(always)]
    fn segment(self, wqe: usize, ds: usize) -> *mut u8 {
        match ds < WQEBB_BYTES / DS_BYTES {
            true => self.block(wqe).wrapping_add(ds * DS_BYTES),
            false => self.at((wqe & !(DS_BYTES - 1)) + ds * DS_BYTES),
        }
    }

    /// Stores segment `ds` of the WQE at `wqe` as an inline segment of 1 to 12 bytes.
    #[inline(always)]
    pub(crate) fn store_short_inline(self, wqe: usize, ds: usize, bytes: &[u8], width: Width) {
        let bytes = &bytes[..bytes.len().min(SHORT_INLINE)];
        if let Width::Vector = width {
            // SAFETY: the address is aligned and inside the ring.
            return unsafe {
                self.segment(wqe, ds).cast::<Vector>().write_volatile(short_inline(bytes))
            };
        }
        // SAFETY: the segment is inside the ring, and no reference points there.
        let segment = unsafe { &mut *self.segment(wqe, ds).cast::<Segment>() };
        let (header, data) = segment.split_at_mut(size_of::<InlineSeg>());
        header.copy_from_slice(&InlineSeg::new(bytes.len() as u32).to_bytes());
        let data = &mut data[..bytes.len()];
        if !copy_ends::<8>(bytes, data)
            && !copy_ends::<4>(bytes, data)
            && !copy_ends::<2>(bytes, data)
        {
            copy_ends::<1>(bytes, data);
        }
    }

    /// Stores segment `ds` of the WQE at `wqe`.
    #[inline(always)]
    pub(crate) fn store_in(self, wqe: usize, ds: usize, segment: Segment, width: Width) {
        let to = self.segment(wqe, ds);
        let [low, high]: [u64; 2] = zerocopy::transmute!(segment);
        // SAFETY: the address is aligned and inside the ring, and any 16 bytes are a vector.
        unsafe {
            match width {
                Width::Vector => to
                    .cast::<Vector>()
                    .write_volatile(mem::transmute::<[u64; 2], Vector>([low, high])),
                Width::Words => {
                    to.cast::<u64>().write_volatile(low);
                    to.cast::<u64>().add(1).write_volatile(high);
                }
            }
        }
    }

    /// Loads the segment that holds `offset`.
    #[inline(always)]
    pub(crate) fn load(self, offset: usize) -> Segment {
        // SAFETY: the address is aligned and inside the ring, which only this thread writes.
        unsafe { self.at(offset & !(DS_BYTES - 1)).cast::<Segment>().read() }
    }

    /// Whether `len` bytes from `offset` end before the ring does.
    #[inline(always)]
    pub(crate) fn is_contiguous(self, offset: usize, len: usize) -> bool {
        len <= self.size() - (offset & self.mask)
    }

    /// Copies bytes in, and continues at the start of the ring when its end is reached.
    #[inline(always)]
    pub(crate) fn write(self, offset: usize, bytes: &[u8]) {
        if self.is_contiguous(offset, bytes.len()) {
            // SAFETY: the range is inside the ring, and no reference points there.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset), bytes.len()) }
        } else {
            self.write_wrapping(offset, bytes);
        }
    }

    #[cold]
    #[inline(never)]
    fn write_wrapping(self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.size() - (offset & self.mask)));
            // SAFETY: the part ends at or before the end of the ring.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), self.at(offset), part.len()) };
            (offset, bytes) = (0, rest);
        }
    }

    /// Lends `len` bytes at `offset` to `fill`. If they wrap, it gets a copy that is then moved in.
    ///
    /// # Safety
    /// `fill` must have no other way to the ring.
    #[inline(always)]
    pub(crate) unsafe fn fill<R>(
        self,
        offset: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        let (mut detour, len) = (None, len.min(InlineSeg::MAX_LEN));
        let bytes = if self.is_contiguous(offset, len) {
            // SAFETY: the range is initialised and inside the ring, and this is its only reference.
            unsafe { std::slice::from_raw_parts_mut(self.at(offset), len) }
        } else {
            &mut detour.insert([0; InlineSeg::MAX_LEN])[..len]
        };
        let result = fill(bytes);
        if let Some(bytes) = &detour {
            self.write_wrapping(offset, &bytes[..len]);
        }
        result
    }

    /// Copies `len` bytes out, in whole segments.
    pub(crate) fn to_vec(self, offset: usize, len: usize) -> Vec<u8> {
        (offset..offset + len).step_by(DS_BYTES).flat_map(|offset| self.load(offset)).collect()
    }
}

/// A whole inline segment of 1 to 12 bytes, composed in registers from loads that may overlap.
#[inline(always)]
fn short_inline(bytes: &[u8]) -> Vector {
    let len = bytes.len();
    let word = |chunk: &[u8; 4]| u64::from(u32::from_le_bytes(*chunk));
    let data = match (bytes.first_chunk(), bytes.first_chunk(), bytes.last_chunk()) {
        (Some(low), _, Some(last)) => [u64::from_le_bytes(*low), word(last) >> (8 * (12 - len))],
        (_, Some(first), Some(last)) => [word(first) | word(last) << (8 * (len - 4)), 0],
        _ => [bytes.iter().take(3).rev().fold(0, |word, &byte| word << 8 | u64::from(byte)), 0],
    };
    mmio::prepend(InlineSeg::new(len as u32).byte_count.raw(), data)
}

/// Copies the first and the last `N` bytes, if there are that many. Unlike `memcpy`, it is no call.
#[inline(always)]
fn copy_ends<const N: usize>(from: &[u8], to: &mut [u8]) -> bool {
    let (Some(first), Some(last)) = (from.first_chunk::<N>(), from.last_chunk::<N>()) else {
        return false;
    };
    to.first_chunk_mut().into_iter().for_each(|to| *to = *first);
    to.last_chunk_mut().into_iter().for_each(|to| *to = *last);
    true
}

/// One word of a doorbell record.
#[derive(Clone, Copy)]
pub(crate) struct DoorbellRecord(NonNull<WO<Be32>>);

// SAFETY: a word has one writer, its queue, which moves as a whole.
unsafe impl Send for DoorbellRecord {}

impl DoorbellRecord {
    /// # Safety
    /// Word `word` of `record` must be ours to write while the result is used.
    pub(crate) unsafe fn new(record: *mut u32, word: usize) -> Option<Self> {
        // SAFETY: the caller vouches that the word is part of the record.
        NonNull::new(record).map(|record| Self(unsafe { record.add(word) }.cast()))
    }

    /// Hands the device what was stored before this.
    #[inline(always)]
    pub(crate) fn publish(self, value: Be32) {
        mmio::to_device_barrier();
        self.store(value);
    }

    /// Hands the device back what was loaded before this.
    #[inline(always)]
    pub(crate) fn release(self, value: Be32) {
        mmio::from_device_barrier();
        self.store(value);
    }

    #[inline(always)]
    fn store(self, value: Be32) {
        // SAFETY: the word is live host memory, and `WO` is a volatile cell of the same layout.
        unsafe { self.0.as_ref().write(value) }
    }
}

/// A CQ's ring, indexed by a count that never wraps.
#[derive(Clone, Copy)]
pub(crate) struct CqRing {
    /// The first CQE proper, which is the second half of a 128-byte entry.
    first: NonNull<u8>,
    entries: u32,
    entry_bytes: u32,
}

// SAFETY: an entry's tail is accessed atomically, and its body only by the side that owns it.
unsafe impl Send for CqRing {}
// SAFETY: as above.
unsafe impl Sync for CqRing {}

impl CqRing {
    /// Gives `None` unless it is a power of two of aligned 64- or 128-byte entries.
    ///
    /// # Safety
    /// The entries must be initialised and live while the result is used.
    pub(crate) unsafe fn new(base: *mut u8, entries: u32, entry_bytes: u32) -> Option<Self> {
        let fits = entries.is_power_of_two()
            && matches!(entry_bytes, 64 | 128)
            && base.addr().is_multiple_of(CQE_BYTES);
        let base = NonNull::new(base).filter(|_| fits)?;
        // SAFETY: the CQE proper lies inside the first entry.
        let first = unsafe { base.add(entry_bytes as usize - CQE_BYTES) };
        Some(Self { first, entries, entry_bytes })
    }

    #[inline(always)]
    pub(crate) fn entries(self) -> u32 {
        self.entries
    }

    pub(crate) fn entry_bytes(self) -> usize {
        self.entry_bytes as usize
    }

    /// The owner bit that the entry at `index` has once it is written.
    #[inline(always)]
    pub(crate) fn lap(self, index: u64) -> bool {
        index as u32 & self.entries != 0
    }

    #[inline(always)]
    fn at(self, index: u64) -> *mut u8 {
        self.first
            .as_ptr()
            .wrapping_add(((index as u32 & (self.entries - 1)) * self.entry_bytes) as usize)
    }

    /// The entries from `index` on, up to `max` or the end of the lap.
    #[inline(always)]
    pub(crate) fn tails(self, index: u64, max: u64) -> impl Iterator<Item = CqeTail> {
        let count = max.min(u64::from(self.entries - (index as u32 & (self.entries - 1))));
        let mut entry = self.at(index);
        (0..count).map(move |_| {
            // SAFETY: the entry is in the ring, since the count stops at its end.
            let tail = unsafe { load_tail(entry) };
            entry = entry.wrapping_add(self.entry_bytes());
            tail
        })
    }

    /// The end of an entry, whoever owns it.
    #[inline(always)]
    pub(crate) fn tail(self, index: u64) -> CqeTail {
        // SAFETY: the entry is in the ring.
        unsafe { load_tail(self.at(index)) }
    }

    /// Whether the entry at `index` has been written.
    #[inline(always)]
    pub(crate) fn is_ready(self, index: u64) -> bool {
        self.tail(index).op_own.is_ready(index as u32, self.entries)
    }

    /// # Safety
    /// The entry must have been seen ready, and not yet released.
    #[inline(always)]
    pub(crate) unsafe fn load(self, index: u64) -> Cqe {
        mmio::from_device_barrier();
        // SAFETY: the entry is ours, so nothing writes it.
        unsafe { self.at(index).cast::<Cqe>().read() }
    }

    /// The first half of a 128-byte entry.
    ///
    /// # Safety
    /// As for [`CqRing::load`], which must have been called.
    pub(crate) unsafe fn load_first_half(self, index: u64) -> Option<[u8; CQE_BYTES]> {
        let half = self.at(index).wrapping_sub(CQE_BYTES).cast::<[u8; CQE_BYTES]>();
        // SAFETY: the entry is ours and has such a half.
        (self.entry_bytes() > CQE_BYTES).then(|| unsafe { half.read() })
    }

    /// Writes an entry as a device would: owner bit last.
    ///
    /// # Safety
    /// The caller must be the ring's only producer, and the entry must have been released.
    #[inline(always)]
    pub(crate) unsafe fn produce(self, index: u64, cqe: Cqe) {
        let [body @ .., tail]: [u64; 8] = zerocopy::transmute!(cqe);
        // SAFETY: the body is ours until the tail is stored.
        unsafe {
            self.at(index).cast::<[u64; 7]>().write(body);
            self.produce_tail(index, CqeTail::from_bytes(tail.to_ne_bytes()));
        }
    }

    /// As [`CqRing::produce`], for a CQE whose other fields mean nothing.
    ///
    /// # Safety
    /// As for [`CqRing::produce`].
    #[inline(always)]
    pub(crate) unsafe fn produce_tail(self, index: u64, mut tail: CqeTail) {
        tail.op_own = tail.op_own.with_owner(self.lap(index));
        // SAFETY: the entry is in the ring.
        unsafe { tail_word(self.at(index)) }
            .store(u64::from_ne_bytes(tail.to_bytes()), Ordering::Release);
    }
}

/// # Safety
/// `entry` must be a CQE of a live ring, whose tails Rust code writes only through this.
#[inline(always)]
unsafe fn tail_word<'a>(entry: *mut u8) -> &'a AtomicU64 {
    // SAFETY: the word is aligned and inside the entry.
    unsafe { AtomicU64::from_ptr(entry.add(CqeTail::OFFSET).cast()) }
}

/// # Safety
/// As for [`tail_word`].
#[inline(always)]
unsafe fn load_tail(entry: *mut u8) -> CqeTail {
    // SAFETY: passed on to the caller.
    CqeTail::from_bytes(unsafe { tail_word(entry) }.load(Ordering::Acquire).to_ne_bytes())
}

const WORD: usize = size_of::<u64>();

/// Copies out of memory that the device may be writing.
///
/// # Safety
/// `from` must be readable for `out.len()` bytes, and no Rust code may be writing there.
#[inline]
pub(crate) unsafe fn copy_out(from: *const u8, out: &mut [u8]) {
    let mut done = 0;
    while done < out.len() {
        // SAFETY: each access is aligned and inside the range.
        unsafe {
            let from = from.add(done);
            if let Some(word) =
                out[done..].first_chunk_mut().filter(|_| from.addr().is_multiple_of(WORD))
            {
                *word = from.cast::<u64>().read_volatile().to_ne_bytes();
                done += WORD;
            } else {
                out[done] = from.read_volatile();
                done += 1;
            }
        }
    }
}

/// Copies into memory that the device may be reading or writing.
///
/// # Safety
/// `to` must be writable for `bytes.len()` bytes, and no Rust reference may point there.
#[inline]
pub(crate) unsafe fn copy_in(mut bytes: &[u8], mut to: *mut u8) {
    while let Some((&byte, after_byte)) = bytes.split_first() {
        // SAFETY: each access is aligned and inside the range.
        unsafe {
            if let Some((&word, rest)) =
                bytes.split_first_chunk().filter(|_| to.addr().is_multiple_of(WORD))
            {
                to.cast::<u64>().write_volatile(u64::from_ne_bytes(word));
                (bytes, to) = (rest, to.add(WORD));
            } else {
                to.write_volatile(byte);
                (bytes, to) = (after_byte, to.add(1));
            }
        }
    }
}
