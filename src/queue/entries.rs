//! Writing the entries of an RQ or an SRQ.

#![allow(unsafe_code)]

use std::iter;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use mlx5_hwdefs::{Be16, DS_BYTES, DataSeg, SrqNextSeg};

use super::slot::{Metadata, SLOT_BYTES, SlotMemory, SlotsView};
use super::verbs::RecvTranslator;
use super::{Reservation, SlotFlags, WorkQueue, verbs};
use crate::error::Operation;
use crate::hw::{Ring, Segment};
use crate::memory::{Buffer, Sge};

/// The layout of a receive ring's entries.
#[derive(Clone, Copy)]
pub(crate) struct RecvLayout {
    pub(crate) ring: Ring,
    pub(crate) stride: usize,
    /// Whether this is an SRQ, whose entries start with a link to the next.
    pub(crate) linked: bool,
    pub(crate) sges: usize,
}

impl RecvLayout {
    /// The stride that libmlx5 gives an entry.
    pub(crate) fn stride_for(sges: usize, linked: bool) -> usize {
        ((sges + usize::from(linked)) * DS_BYTES).next_power_of_two()
    }

    pub(crate) fn entries(&self) -> usize {
        self.ring.size() / self.stride
    }

    pub(crate) fn holds(&self, entries: usize) -> bool {
        self.stride.is_power_of_two()
            && self.stride >= Self::stride_for(self.sges, self.linked)
            && entries <= self.entries()
    }
}

/// The entries that receives are written to. The struct is `Copy`, so that a refill keeps it in
/// registers.
#[derive(Clone, Copy)]
pub(super) struct Entries {
    /// The scatter list of entry 0.
    first: *mut Segment,
    stride: usize,
    /// The segments that a scatter list has room for, or 0 on verbs, where an entry is a work
    /// request.
    segments: usize,
    /// The number of entries, less one.
    mask: usize,
    /// The sequence number at which the device's counter was 0.
    pub(super) first_seq: u64,
    /// An SRQ's free list, or else null.
    free_list: *const AtomicU16,
    pub(super) slots: SlotsView,
}

/// One part of a scatter list, in the forms of both back ends.
pub(super) trait Scatter {
    fn sge(self) -> Sge;
    fn segment(self) -> DataSeg;
}

impl Scatter for Sge {
    #[inline(always)]
    fn sge(self) -> Sge {
        self
    }

    #[inline(always)]
    fn segment(self) -> DataSeg {
        Sge::segment(self)
    }
}

impl Scatter for &Buffer {
    #[inline(always)]
    fn sge(self) -> Sge {
        self.scatter_sge()
    }

    #[inline(always)]
    fn segment(self) -> DataSeg {
        self.scatter_segment()
    }
}

/// A receive's sequence number, and the entry that it takes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    seq: u64,
    entry: usize,
}

impl Entries {
    /// There must be a slot for each entry that is to be used.
    pub(super) fn new(layout: RecvLayout, is_verbs: bool, reservation: &Reservation) -> Self {
        let ((slots, len), queue) = (reservation.slots(), &reservation.queue);
        let RecvLayout { ring, stride, linked, .. } = layout;
        assert!(layout.holds(len) && linked == queue.is_srq(), "each slot must have an entry");
        assert!(
            reservation.depth + u64::from(linked) <= len as u64,
            "a full queue must fit in its ring"
        );
        let link = usize::from(linked);
        Self {
            first: ring
                .at(if is_verbs { RecvTranslator::LIST_OFFSET } else { link * DS_BYTES })
                .cast(),
            stride,
            segments: if is_verbs { 0 } else { stride / DS_BYTES - link },
            mask: len - 1,
            first_seq: queue.head(),
            free_list: if linked { queue.free_list.as_ptr() } else { std::ptr::null() },
            slots,
        }
    }

    #[inline(always)]
    pub(super) fn is_srq(&self) -> bool {
        !self.free_list.is_null()
    }

    /// The entry that the receive `seq` takes.
    #[inline(always)]
    pub(super) fn of(&self, seq: u64) -> usize {
        match self.free_list.is_null() {
            true => (seq - self.first_seq) as usize & self.mask,
            // SAFETY: the queue keeps the list, which has a place for each entry and holds only
            // entries.
            false => unsafe { &*self.free_list.add(seq as usize & self.mask) }.load(Relaxed).into(),
        }
    }

    #[inline(always)]
    pub(super) fn place(&self, seq: u64) -> Place {
        Place { seq, entry: self.of(seq) }
    }

    /// The place of the next receive. An SRQ always holds one entry back, so that place is known as
    /// soon as this one is free.
    #[inline(always)]
    fn after(&self, Place { seq, entry }: Place) -> Place {
        match self.free_list.is_null() {
            true => Place { seq: seq + 1, entry: (entry + 1) & self.mask },
            false => self.place(seq + 1),
        }
    }

    /// The scatter list of an entry.
    #[inline(always)]
    pub(super) fn list(&self, entry: usize) -> *mut Segment {
        self.first.wrapping_byte_add(entry * self.stride)
    }

    /// # Safety
    /// The caller must be the poster, and the place must be free.
    #[inline(always)]
    pub(super) unsafe fn fill_slot(
        &self,
        Place { seq, entry }: Place,
        metadata: Metadata,
        memory: SlotMemory,
    ) {
        // SAFETY: the entry is inside the ring and free, and so is its slot.
        unsafe { self.slots.at_unmasked(entry * SLOT_BYTES).fill(seq, metadata, memory) };
    }

    /// Writes the entry of a receive, and returns the place of the next.
    ///
    /// # Safety
    /// As for [`Entries::fill_slot`], and the list must fit an entry. The device may write the
    /// list's memory until the receive is polled.
    #[inline(always)]
    pub(super) unsafe fn write(
        &self,
        place: Place,
        mut list: impl Iterator<Item: Scatter>,
    ) -> Place {
        let (to, is_srq) = (self.list(place.entry), self.is_srq());
        // SAFETY: the entry is inside the ring and free.
        unsafe {
            match self.segments {
                1 => to.write(list.next().map_or(DataSeg::TERMINATOR, Scatter::segment).to_bytes()),
                0 => {
                    let next = self.after(place);
                    verbs::write_receive(
                        to,
                        list.map(Scatter::sge),
                        is_srq.then_some(self.list(next.entry)),
                    );
                    return next;
                }
                room => {
                    let mut count = 0;
                    for part in list {
                        to.add(count).write(part.segment().to_bytes());
                        count += 1;
                    }
                    if count < room {
                        to.add(count).write(DataSeg::TERMINATOR.to_bytes());
                    }
                }
            }
            let next = self.after(place);
            if is_srq {
                (*to.sub(1).cast::<SrqNextSeg>()).next_wqe_index = Be16::new(next.entry as u16);
            }
            next
        }
    }

    /// # Safety
    /// As for [`Entries::write`]. The buffer must be of the queue's PD, and not linked.
    #[inline(always)]
    pub(super) unsafe fn write_buffer(&self, place: Place, id: u64, buffer: Buffer) -> Place {
        let metadata = receive(id, buffer.capacity() as u32);
        // SAFETY: passed on to the caller.
        unsafe {
            let next = self.write(place, iter::once(&buffer));
            self.fill_slot(place, metadata, SlotMemory::Buffer(buffer));
            next
        }
    }

    /// # Safety
    /// As for [`Entries::write`]. The poller may write the list at the CPU's addresses that come
    /// with it.
    #[inline(always)]
    pub(super) unsafe fn write_raw(
        &self,
        queue: &WorkQueue,
        place: Place,
        list: impl ExactSizeIterator<Item = (Sge, usize)> + Clone,
        mut metadata: Metadata,
    ) -> Place {
        let request = if self.free_list.is_null() { place.seq } else { place.entry as u64 };
        let memory = queue.set_targets(request, list.clone(), &mut metadata.flags);
        // To the device a length of 0 means 2 GiB.
        let sges = list.map(|(sge, _)| sge).filter(|sge| sge.len != 0);
        // SAFETY: passed on to the caller.
        unsafe {
            self.fill_slot(place, metadata, memory);
            self.write(place, sges)
        }
    }

    /// Calls `write` for each item, and advances `seq` up to `limit`. Breaks when the items end, or
    /// with an item that `write` declines. The loop makes no call, so its values stay in registers.
    #[inline(always)]
    pub(super) fn write_all<I>(
        self,
        queue: &WorkQueue,
        new: (&mut u64, u64),
        items: &mut impl Iterator<Item = I>,
        write: &impl Fn(&Self, &WorkQueue, Place, I) -> Result<Place, I>,
    ) -> ControlFlow<Option<I>> {
        // Each form of entry gets a loop of its own.
        match self.segments {
            0 => Self { segments: 0, ..self }.write_each(queue, new, items, write),
            1 => Self { segments: 1, ..self }.write_each(queue, new, items, write),
            _ => self.write_each(queue, new, items, write),
        }
    }

    #[inline(always)]
    fn write_each<I>(
        self,
        queue: &WorkQueue,
        (seq, limit): (&mut u64, u64),
        items: &mut impl Iterator<Item = I>,
        write: &impl Fn(&Self, &WorkQueue, Place, I) -> Result<Place, I>,
    ) -> ControlFlow<Option<I>> {
        let mut place = self.place(*seq);
        loop {
            let Some(item) = items.next() else { return ControlFlow::Break(None) };
            match write(&self, queue, place, item) {
                Ok(next) => (place, *seq) = (next, next.seq),
                Err(item) => return ControlFlow::Break(Some(item)),
            }
            if place.seq == limit {
                return ControlFlow::Continue(());
            }
        }
    }
}

#[inline(always)]
pub(super) fn receive(id: u64, len: u32) -> Metadata {
    Metadata { id, len, operation: Operation::Receive, flags: SlotFlags::empty(), quiet_from: 0 }
}
