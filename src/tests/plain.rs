//! Memory that stands in for a device's rings and registers, and buffers that no device knows.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Weak;

use super::Dice;
use crate::hw::{self, DoorbellRecord, Ring};
use crate::memory::buffer::BufferLayout;
use crate::memory::{Buffer, DomainId, Registration, Sge};

const LINE: usize = 64;

#[repr(C, align(64))]
struct Line(UnsafeCell<[u8; LINE]>);

// SAFETY: the model has one thread. A mailbox only keeps its ring alive.
unsafe impl Sync for Line {}

/// It lies on the heap, so that a sanitizer sees an access past either end.
pub(super) struct Plain(Box<[Line]>);

impl Plain {
    pub(super) fn new(len: usize, fill: u8) -> Self {
        let line = |_| Line([fill; LINE].into());
        Self((0..len.div_ceil(LINE)).map(line).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len() * LINE
    }

    pub(super) fn ptr(&self) -> NonNull<u8> {
        NonNull::from(&*self.0).cast()
    }

    /// Continues at the start when it reaches the end, as a device does.
    pub(super) fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: the bytes are ours, and nothing writes them during this call.
        let all = unsafe { std::slice::from_raw_parts(self.ptr().as_ptr(), self.len()) };
        let (before, after) = all.split_at(offset % all.len());
        match after.get(..len) {
            Some(bytes) => bytes.to_vec(),
            None => [after, &before[..len - after.len()]].concat(),
        }
    }

    pub(super) fn array<const N: usize>(&self, offset: usize) -> [u8; N] {
        self.read(offset, N).try_into().unwrap()
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len());
        // SAFETY: the range is inside, and no reference points there.
        unsafe { self.ptr().as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// A word of a doorbell record.
    pub(super) fn word(&self, word: usize) -> u32 {
        u32::from_be_bytes(self.array(word * size_of::<u32>()))
    }

    /// # Safety
    /// The result must not be used after this is dropped.
    pub(super) unsafe fn ring(&self) -> Ring {
        // SAFETY: passed on to the caller.
        unsafe { Ring::new(self.ptr().as_ptr(), self.len()) }.unwrap()
    }

    /// # Safety
    /// As for [`Plain::ring`].
    pub(super) unsafe fn record(&self, word: usize) -> DoorbellRecord {
        // SAFETY: passed on to the caller.
        unsafe { DoorbellRecord::new(self.ptr().as_ptr().cast(), word) }.unwrap()
    }
}

/// A list of `count` buffers, each with contents and told apart by its key.
pub(super) fn buffers(dice: &mut Dice, count: usize, domain: DomainId) -> Option<Buffer> {
    (0..count).fold(None, |list, _| {
        let (headroom, capacity) = (dice.noise() as usize % 3, dice.pick(&[64, 8, 24, 7, 100]));
        let key = dice.noise() as u32 | 1;
        let memory = Registration::unregistered(vec![0; headroom + capacity].into(), key);
        let cut = BufferLayout { offset: 0, stride: headroom + capacity, headroom, capacity };
        let mut buffer = cut.split(memory, domain, Weak::new()).remove(0);
        let len = dice.noise() as usize % (capacity + 1);
        buffer.extend_from_slice(&dice.bytes(len)).unwrap();
        Buffer::join(list, Some(buffer))
    })
}

pub(super) fn list(buffer: Option<&Buffer>) -> impl Iterator<Item = &Buffer> {
    buffer.into_iter().flat_map(Buffer::list)
}

pub(super) fn keys(buffer: Option<&Buffer>) -> Vec<u32> {
    list(buffer).map(|buffer| buffer.sge().lkey).collect()
}

pub(super) fn contents(buffer: Option<&Buffer>) -> Vec<u8> {
    list(buffer).map(|buffer| &buffer[..]).collect::<Vec<_>>().concat()
}

pub(super) fn total(list: &[Sge]) -> u64 {
    list.iter().map(|sge| u64::from(sge.len)).sum()
}

/// Writes `bytes` as a device would.
///
/// # Safety
/// The entries must be buffers that are posted now.
pub(super) unsafe fn scatter(list: &[Sge], mut bytes: &[u8]) {
    for sge in list {
        let part = bytes.split_off(..bytes.len().min(sge.len as usize)).unwrap();
        // SAFETY: passed on to the caller.
        unsafe { hw::copy_in(part, std::ptr::with_exposed_provenance_mut(sge.addr as usize)) };
    }
    assert!(bytes.is_empty());
}
