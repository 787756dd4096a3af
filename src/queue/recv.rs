//! Writing the entries of an RQ or an SRQ, and publishing them.

#![allow(unsafe_code)]

use std::iter;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use mlx5_hwdefs::{Be16, Be32, DS_BYTES, DataSeg, SrqNextSeg};

use super::slot::{Held, Metadata, SLOT_BYTES, SlotsView};
use super::verbs::{self, RecvTranslator, Rejected};
use super::wqe::extent;
use super::{Reservation, SharedState, SlotFlags, WorkQueue};
use crate::dma::{DoorbellRecord, Ring, Segment};
use crate::domain::DomainId;
use crate::hint::{cold, refuse};
use crate::{
    Buffer, Failure, Operation, Pool, PostError, QpState, QueueCounters, Refused, Sge, Sink,
};

/// The shape of a ring's entries.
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

/// How the device learns of new entries.
pub(crate) enum Publisher {
    Direct(DoorbellRecord),
    Verbs(Box<RecvTranslator>),
}

/// Where receives go. It is `Copy`, so that a refill keeps it in registers.
#[derive(Clone, Copy)]
pub(super) struct Entries {
    /// The scatter list of entry 0.
    first: *mut Segment,
    stride: usize,
    /// The segments that a scatter list has room for, or 0 on verbs, where an entry is a work request.
    segments: usize,
    /// The number of entries, less one.
    mask: usize,
    /// The sequence number at which the device's counter was 0.
    origin: u64,
    /// An SRQ's, or else null.
    free_list: *const AtomicU16,
    slots: SlotsView,
}

/// One part of a scatter list, in the forms of both back ends.
trait Scatter {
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
        self.room()
    }

    #[inline(always)]
    fn segment(self) -> DataSeg {
        self.room_segment()
    }
}

/// A receive's sequence number, and the entry that it takes.
#[derive(Clone, Copy)]
struct Place {
    seq: u64,
    entry: usize,
}

impl Entries {
    /// The entry that the receive `seq` takes.
    #[inline(always)]
    pub(super) fn of(&self, seq: u64) -> usize {
        match self.free_list.is_null() {
            true => (seq - self.origin) as usize & self.mask,
            // SAFETY: the queue keeps the list, which has a place for each entry and holds only entries.
            false => unsafe { &*self.free_list.add(seq as usize & self.mask) }.load(Relaxed).into(),
        }
    }

    #[inline(always)]
    fn place(&self, seq: u64) -> Place {
        Place { seq, entry: self.of(seq) }
    }

    /// An SRQ always holds one entry back, so this is known as soon as `place` is free.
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
    /// This must be the poster, and the queue must have room at the place.
    #[inline(always)]
    unsafe fn fill_slot(&self, Place { seq, entry }: Place, metadata: Metadata, held: Held) {
        // SAFETY: the entry is inside the ring and free, and so is its slot.
        unsafe { self.slots.at_unmasked(entry * SLOT_BYTES).fill(seq, metadata, held) };
    }

    /// Writes the entry of a receive, and gives the place of the next.
    ///
    /// # Safety
    /// As for [`Entries::fill_slot`], and the list must fit an entry. The device may write the list's
    /// memory until the receive is polled.
    #[inline(always)]
    unsafe fn write(&self, place: Place, mut list: impl Iterator<Item: Scatter>) -> Place {
        let (to, is_srq) = (self.list(place.entry), !self.free_list.is_null());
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
    /// As for [`Entries::write`]. The buffer must be of the queue's domain, and not linked.
    #[inline(always)]
    unsafe fn write_buffer(&self, place: Place, id: u64, buffer: Buffer) -> Place {
        let metadata = receive(id, buffer.capacity() as u32);
        // SAFETY: passed on to the caller.
        unsafe {
            let next = self.write(place, iter::once(&buffer));
            self.fill_slot(place, metadata, Held::Buffer(buffer));
            next
        }
    }

    /// # Safety
    /// As for [`Entries::write`]. The poller may write the list at the CPU's addresses that come with it.
    #[inline(always)]
    unsafe fn write_raw(
        &self,
        queue: &WorkQueue,
        place: Place,
        list: impl ExactSizeIterator<Item = (Sge, usize)> + Clone,
        mut metadata: Metadata,
    ) -> Place {
        let request = if self.free_list.is_null() { place.seq } else { place.entry as u64 };
        let held = queue.set_targets(request, list.clone(), &mut metadata.flags);
        // To the device a length of 0 means 2 GiB.
        let sges = list.map(|(sge, _)| sge).filter(|sge| sge.len != 0);
        // SAFETY: passed on to the caller.
        unsafe {
            self.fill_slot(place, metadata, held);
            self.write(place, sges)
        }
    }

    /// Has `write` write a receive for each item from `seq`, which it moves on, up to `limit`. Breaks if the
    /// items end, or with one that is declined. It makes no call, so its values stay in registers.
    #[inline(always)]
    fn write_all<I>(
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
fn receive(id: u64, len: u32) -> Metadata {
    Metadata { id, len, operation: Operation::Receive, flags: SlotFlags::empty(), quiet_from: 0 }
}

pub(crate) struct RecvQueue {
    /// The sequence number of the next receive.
    seq: u64,
    /// The first sequence number that is not known to have room. With credits, those before it hold one.
    limit: u64,
    entries: Entries,
    sges: usize,
    publications: u64,
    domain: DomainId,
    publisher: Publisher,
    /// The reservation has these too, but further away.
    state: Arc<SharedState>,
    queue: Arc<WorkQueue>,
    pub(crate) reservation: Arc<Reservation>,
}

// SAFETY: the entries point to what the reservation keeps, and into a ring that only this queue writes.
unsafe impl Send for RecvQueue {}

impl RecvQueue {
    /// The reservation's queue must have a slot for each entry of an RQ, and at most as many for an SRQ.
    pub(crate) fn new(
        layout: RecvLayout,
        reservation: Arc<Reservation>,
        publisher: Publisher,
        domain: DomainId,
    ) -> Self {
        let ((slots, len), queue) = (reservation.slots(), reservation.queue.clone());
        assert!(
            layout.holds(len) && layout.linked == queue.is_srq(),
            "each slot must have an entry"
        );
        assert!(
            reservation.depth + u64::from(layout.linked) <= len as u64,
            "a full queue must fit in its ring"
        );
        let (seq, link) = (queue.head(), usize::from(layout.linked));
        let (list_offset, segments) = match publisher {
            Publisher::Direct(_) => (link * DS_BYTES, layout.stride / DS_BYTES - link),
            Publisher::Verbs(_) => (RecvTranslator::LIST_OFFSET, 0),
        };
        let entries = Entries {
            first: layout.ring.at(list_offset).cast(),
            stride: layout.stride,
            segments,
            mask: len - 1,
            origin: seq,
            free_list: if layout.linked { queue.free_list.as_ptr() } else { std::ptr::null() },
            slots,
        };
        let (sges, state) = (layout.sges, queue.state.clone());
        Self {
            seq,
            limit: seq,
            entries,
            sges,
            publications: 0,
            domain,
            publisher,
            state,
            queue,
            reservation,
        }
    }

    /// Starts the device's counter near its wrap.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn start_at(&mut self, counter: u16) {
        self.entries.origin = self.seq - u64::from(counter);
    }

    /// The sequence number of the next receive.
    pub(crate) fn seq(&self) -> u64 {
        self.seq
    }

    #[inline(always)]
    pub(crate) fn is_srq(&self) -> bool {
        !self.entries.free_list.is_null()
    }

    #[inline(always)]
    fn next(&self) -> Place {
        self.entries.place(self.seq)
    }

    /// What the doorbell record holds when it covers the receives before `end`.
    #[inline(always)]
    pub(crate) fn counter_at(&self, end: u64) -> u16 {
        end.wrapping_sub(self.entries.origin) as u16
    }

    #[inline(always)]
    pub(crate) fn check_state(&self) -> Result<(), PostError> {
        if self.state.is(QpState::Failed) {
            refuse(PostError::WrongState(QpState::Failed))
        } else {
            Ok(())
        }
    }

    /// Makes sure that there is room for the receive `seq`, which is the next.
    #[inline(always)]
    fn reserve(&mut self, seq: u64) -> Result<(), PostError> {
        if seq == self.limit {
            self.limit = match self.reservation.end() {
                end if seq >= end => return refuse(PostError::Full),
                _ if self.reservation.takes_credits => {
                    self.reservation.take_credit().map(|()| seq + 1)?
                }
                end => end,
            };
        }
        Ok(())
    }

    /// Checks a list, takes room for it, and gives its capacity.
    #[inline(always)]
    fn admit(&mut self, list: impl Iterator<Item = Sge>) -> Result<u32, PostError> {
        let (count, len) = extent(list);
        if count > 1 && count > self.sges {
            return refuse(PostError::TooManySges { count, max: self.sges });
        }
        let capacity = check_capacity(len)?;
        self.reserve(self.seq).map(|()| capacity)
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused> {
        if buffer.is_linked() || buffer.domain() != self.domain {
            return self.push_list(id, buffer);
        }
        if let Err(error) = self.reserve(self.seq) {
            return refuse(Refused::new(error, Some(buffer)));
        }
        // SAFETY: there is room, and the rest was just checked.
        unsafe { self.entries.write_buffer(self.next(), id, buffer) };
        self.seq += 1;
        Ok(())
    }

    #[inline(never)]
    fn push_list(&mut self, id: u64, mut buffer: Buffer) -> Result<(), Refused> {
        let admitted = match buffer.list().all(|buffer| buffer.domain() == self.domain) {
            true => self.admit(buffer.list().map(Buffer::room)),
            false => Err(PostError::WrongDomain),
        };
        if let Err(error) = admitted {
            return Err(Refused::new(error, Some(buffer)));
        }
        // A message of no bytes sets the contents of only the first.
        buffer.set_filled(0, 0);
        // SAFETY: the list was admitted.
        unsafe {
            self.entries.write(self.next(), buffer.list());
            self.entries.fill_slot(self.next(), receive(id, 0), Held::Buffer(buffer));
        }
        self.seq += 1;
        Ok(())
    }

    /// # Safety
    /// The device, and with scatter-to-CQE the poller, may write the entries until they are polled.
    #[inline(always)]
    pub(crate) unsafe fn push_raw(&mut self, id: u64, list: &[Sge]) -> Result<(), PostError> {
        let metadata = receive(id, self.admit(list.iter().copied())?);
        let list = list.iter().map(|&sge| (sge, sge.addr as usize));
        // SAFETY: the list was admitted, and the rest is passed on to the caller.
        unsafe { self.entries.write_raw(&self.queue, self.next(), list, metadata) };
        self.seq += 1;
        Ok(())
    }

    #[inline]
    pub(crate) fn push_sink(&mut self, id: u64, sink: Sink<'_>) -> Result<(), PostError> {
        if sink.slice.domain != self.domain {
            return refuse(PostError::WrongDomain);
        } else if self.queue.takes_scatter() && sink.host == 0 {
            return refuse(Sink::UNREACHABLE);
        }
        let capacity = self.admit(iter::once(sink.slice.sge))?;
        let metadata = Metadata { flags: SlotFlags::REGION, ..receive(id, capacity) };
        // SAFETY: a sink's memory is never lent to Rust code, and is kept until the receive is retired.
        unsafe {
            self.entries.write_raw(
                &self.queue,
                self.next(),
                iter::once((sink.slice.sge, sink.host)),
                metadata,
            )
        };
        self.seq += 1;
        sink.receives.note(&self.queue, self.seq);
        Ok(())
    }

    /// Posts receives while there are both room and items, and gives their number. `write` may decline
    /// an item, which `push` then gets.
    ///
    /// # Safety
    /// `write` must write a receive at the place that it is given and give the next, unless it declines.
    #[inline(always)]
    unsafe fn refill<I, E>(
        &mut self,
        mut items: impl Iterator<Item = I>,
        write: impl Fn(&Entries, &WorkQueue, Place, I) -> Result<Place, I>,
        push: impl Fn(&mut Self, I) -> Result<(), E>,
    ) -> Result<usize, E> {
        /// Keeps the sequence number in a register, and puts it back even if the iterator panics.
        struct Progress<'q>(&'q mut RecvQueue, u64);

        impl Drop for Progress<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.seq = self.1;
                self.0.give_back();
            }
        }

        let (entries, first) = (self.entries, self.seq);
        let mut progress = Progress(self, first);
        let Progress(this, seq) = &mut progress;
        // Room first, so that no item is taken that cannot be posted.
        while this.reserve(*seq).is_ok() {
            let (queue, new) = (&*this.queue, (&mut *seq, this.limit));
            // Each form of entry gets a loop of its own.
            let stopped = match entries.segments {
                0 => Entries { segments: 0, ..entries }.write_all(queue, new, &mut items, &write),
                1 => Entries { segments: 1, ..entries }.write_all(queue, new, &mut items, &write),
                _ => entries.write_all(queue, new, &mut items, &write),
            };
            let ControlFlow::Break(declined) = stopped else { continue };
            let Some(declined) = declined else { break };
            cold();
            this.seq = *seq;
            push(this, declined)?;
            *seq += 1;
        }
        Ok((*seq - first) as usize)
    }

    #[inline(always)]
    pub(crate) fn push_buffers(
        &mut self,
        buffers: impl Iterator<Item = (u64, Buffer)>,
    ) -> Result<usize, Refused> {
        let domain = self.domain;
        // SAFETY: `refill` has found room, and the rest is checked here.
        unsafe {
            self.refill(
                buffers,
                #[inline(always)]
                |entries, _, place, (id, buffer)| {
                    if buffer.is_linked() || buffer.domain() != domain {
                        return Err((id, buffer));
                    }
                    Ok(entries.write_buffer(place, id, buffer))
                },
                |this, (id, buffer)| this.push_list(id, buffer),
            )
        }
    }

    /// Pushes up to `count` of a pool's free buffers, with id 0, and gives their number.
    #[inline(always)]
    pub(crate) fn push_pooled(&mut self, pool: &mut Pool, count: usize) -> Result<usize, Refused> {
        if pool.domain() != self.domain {
            cold();
            return self.push_buffers(pool.take(count.min(1)).map(|buffer| (0, buffer)));
        }
        // SAFETY: `refill` has found room, and a pool's free buffers are of its domain and not linked.
        unsafe {
            self.refill(
                pool.take(count),
                #[inline(always)]
                |entries, _, place, buffer| Ok(entries.write_buffer(place, 0, buffer)),
                |_, _| Ok(()),
            )
        }
    }

    /// # Safety
    /// As for [`RecvQueue::push_raw`].
    #[inline(always)]
    pub(crate) unsafe fn push_sges(
        &mut self,
        sges: impl Iterator<Item = (u64, Sge)>,
    ) -> Result<usize, PostError> {
        // SAFETY: `refill` has found room, and the rest is passed on to the caller.
        unsafe {
            self.refill(
                sges,
                #[inline(always)]
                |entries, queue, place, (id, sge)| {
                    let (list, metadata) =
                        (iter::once((sge, sge.addr as usize)), receive(id, sge.len));
                    // One test finds both the lengths that are too long and 0, which takes no segment.
                    if sge.len.cast_signed() > 0 {
                        return Ok(entries.write_raw(queue, place, list, metadata));
                    }
                    cold();
                    match sge.len {
                        0 => Ok(entries.write_raw(queue, place, list.take(0), metadata)),
                        _ => Err((id, sge)),
                    }
                },
                |_, (_, sge)| check_capacity(sge.len.into()).map(drop),
            )
        }
    }

    /// Gives back a credit that was taken in vain.
    #[inline(always)]
    fn give_back(&mut self) {
        if self.reservation.takes_credits {
            cold();
            self.reservation
                .cq
                .space
                .give_back(std::mem::replace(&mut self.limit, self.seq) - self.seq);
        }
    }

    /// Hands the device every entry pushed since the last call.
    #[inline(always)]
    pub(crate) fn publish(&mut self) -> Result<(), Rejected> {
        self.publish_until(self.seq)
    }

    #[inline(always)]
    pub(crate) fn publish_until(&mut self, end: u64) -> Result<(), Rejected> {
        let (start, counter) = (self.queue.head(), self.counter_at(end));
        if start == end {
            return Ok(());
        }
        self.queue.set_head(end);
        self.publications += 1;
        match &mut self.publisher {
            Publisher::Direct(record) => {
                record.publish(Be32::new(counter.into()));
                Ok(())
            }
            Publisher::Verbs(translator) => translator.post(&self.entries, start..end),
        }
    }

    /// Notes that verbs refused to post the receive `seq`, and gives the failure that it will be.
    pub(crate) fn note_rejected(&self, seq: u64) -> Failure {
        // SAFETY: this is the poster, and each entry has a slot.
        self.queue.reject(seq, unsafe {
            self.entries.slots.at(self.entries.of(seq) * SLOT_BYTES).metadata()
        })
    }

    /// While another thread can stop the QP, `stopped` keeps that from meeting a call to verbs here.
    pub(crate) fn share_stop(&mut self, stopped: Option<Arc<Mutex<bool>>>) {
        if let Publisher::Verbs(translator) = &mut self.publisher {
            translator.stopped = stopped;
        }
    }

    /// Prepares for the QP's reset, which puts the device's counter back to 0.
    pub(crate) fn rewind(&mut self) {
        self.queue.set_head(self.seq);
        self.give_back();
        self.entries.origin = self.seq;
    }

    /// As [`SendQueue::renew`](super::SendQueue::renew).
    pub(crate) fn renew(&mut self) -> u64 {
        let floor = self.reservation.renew();
        self.entries.slots = self.reservation.slots().0;
        floor
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.reservation.outstanding(self.seq) as usize
    }

    pub(crate) fn free(&self) -> usize {
        self.reservation.free(self.seq, self.limit - self.seq)
    }

    pub(crate) fn counters(&self) -> QueueCounters {
        self.reservation.counters(self.seq, self.publications)
    }
}

#[inline(always)]
fn check_capacity(len: u64) -> Result<u32, PostError> {
    let max = i32::MAX as u32;
    if len > max.into() { refuse(PostError::MessageTooLong { len, max }) } else { Ok(len as u32) }
}
