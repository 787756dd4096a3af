//! Memory that stands in for a device's rings and registers, and buffers that no device knows.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Weak;

use super::Input;
use crate::hw::{self, DoorbellRecord, Ring};
use crate::memory::buffer::BufferLayout;
use crate::memory::{Buffer, DomainId, Registration, Sge};

const LINE: usize = 64;

#[repr(C, align(64))]
struct Line(UnsafeCell<[u8; LINE]>);

// SAFETY: the tests have one thread. A CQ's control queue only keeps its ring alive.
unsafe impl Sync for Line {}

/// Aligned memory. It is on the heap so that a sanitizer sees an access past either end.
pub(super) struct HeapMemory(Box<[Line]>);

impl HeapMemory {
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

    /// Reads `len` bytes, and wraps at the end as a device does.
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

    /// Reads a word of a doorbell record.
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
    /// As for [`HeapMemory::ring`].
    pub(super) unsafe fn record(&self, word: usize) -> DoorbellRecord {
        // SAFETY: passed on to the caller.
        unsafe { DoorbellRecord::new(self.ptr().as_ptr().cast(), word) }.unwrap()
    }
}

/// Returns a list of `count` buffers with random contents. Each buffer has its own lkey.
pub(super) fn buffers(input: &mut Input, count: usize, domain: DomainId) -> Option<Buffer> {
    (0..count).fold(None, |list, _| {
        let (headroom, capacity) = (input.random() as usize % 3, input.pick(&[64, 8, 24, 7, 100]));
        let lkey = input.random() as u32 | 1;
        let memory = Registration::unregistered(vec![0; headroom + capacity].into(), lkey);
        let layout = BufferLayout { offset: 0, stride: headroom + capacity, headroom, capacity };
        let mut buffer = layout.split(memory, domain, Weak::new()).remove(0);
        let len = input.random() as usize % (capacity + 1);
        buffer.extend_from_slice(&input.bytes(len)).unwrap();
        Buffer::join(list, Some(buffer))
    })
}

pub(super) fn list(buffer: Option<&Buffer>) -> impl Iterator<Item = &Buffer> {
    buffer.into_iter().flat_map(Buffer::list)
}

pub(super) fn lkeys(buffer: Option<&Buffer>) -> Vec<u32> {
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
