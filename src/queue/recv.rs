//! The state of an RQ or an SRQ: taking receives, and publishing them.

#![allow(unsafe_code)]

use std::iter;
use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex};

use mlx5_hwdefs::Be32;

use super::entries::{Entries, Place, receive};
use super::slot::{Metadata, SLOT_BYTES, SlotMemory};
use super::verbs::{RecvTranslator, Rejected};
use super::wqe::extent;
use super::{QueueCounters, RecvLayout, Reservation, SharedState, SlotFlags, WorkQueue};
use crate::error::{Failure, PostError, QpState};
use crate::hw::DoorbellRecord;
use crate::memory::{Buffer, DomainId, Pool, Refused, Sge, Sink};
use crate::util::{cold, refuse};

/// How the device learns of new entries.
pub(crate) enum RecvBackend {
    Direct(DoorbellRecord),
    /// As `Direct`, for a QP that its application could reset.
    Adopted(DoorbellRecord),
    Verbs(Box<RecvTranslator>),
}

pub(crate) struct RecvQueue {
    /// The sequence number of the next receive.
    seq: u64,
    /// The first sequence number that is not known to have a free slot. With credits, each receive
    /// before it holds a credit.
    limit: u64,
    entries: Entries,
    sges: usize,
    publications: u64,
    domain: DomainId,
    backend: RecvBackend,
    /// Copies of the reservation's pointers, which save the post a load.
    state: Arc<SharedState>,
    queue: Arc<WorkQueue>,
    pub(crate) reservation: Arc<Reservation>,
}

// SAFETY: the entries point to what the reservation keeps, and into a ring that only this queue
// writes.
unsafe impl Send for RecvQueue {}

impl RecvQueue {
    /// The reservation's queue must have a slot for each entry of an RQ, and at most as many for an
    /// SRQ.
    pub(crate) fn new(
        layout: RecvLayout,
        reservation: Arc<Reservation>,
        backend: RecvBackend,
        domain: DomainId,
    ) -> Self {
        let entries = Entries::new(layout, matches!(backend, RecvBackend::Verbs(_)), &reservation);
        let queue = reservation.queue.clone();
        let (seq, sges, state) = (queue.head(), layout.sges, queue.state.clone());
        Self {
            seq,
            limit: seq,
            entries,
            sges,
            publications: 0,
            domain,
            backend,
            state,
            queue,
            reservation,
        }
    }

    /// Starts the device's counter near its wrap.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn start_at(&mut self, counter: u16) {
        self.entries.first_seq = self.seq - u64::from(counter);
    }

    /// The sequence number of the next receive.
    pub(crate) fn seq(&self) -> u64 {
        self.seq
    }

    #[inline(always)]
    pub(crate) fn is_srq(&self) -> bool {
        self.entries.is_srq()
    }

    #[inline(always)]
    fn next(&self) -> Place {
        self.entries.place(self.seq)
    }

    /// What the doorbell record holds when it covers the receives before `end`.
    #[inline(always)]
    pub(crate) fn counter_at(&self, end: u64) -> u16 {
        end.wrapping_sub(self.entries.first_seq) as u16
    }

    #[inline(always)]
    pub(crate) fn check_state(&self) -> Result<(), PostError> {
        if self.state.is(QpState::Failed) {
            refuse(PostError::WrongState(QpState::Failed))
        } else {
            Ok(())
        }
    }

    /// Makes sure that there is a free slot for the receive `seq`, which is the next.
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

    /// Checks a scatter list, reserves a slot for it, and returns its capacity.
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
            true => self.admit(buffer.list().map(Buffer::scatter_sge)),
            false => Err(PostError::WrongDomain),
        };
        if let Err(error) = admitted {
            return Err(Refused::new(error, Some(buffer)));
        }
        // Each buffer is emptied now, since a message of no bytes sets the contents of only the
        // first.
        buffer.set_filled(0, 0);
        // SAFETY: the list was admitted.
        unsafe {
            self.entries.write(self.next(), buffer.list());
            self.entries.fill_slot(self.next(), receive(id, 0), SlotMemory::Buffer(buffer));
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
        if sink.slice.borrows.domain != self.domain {
            return refuse(PostError::WrongDomain);
        } else if self.queue.takes_scatter() && sink.host == 0 {
            return refuse(Sink::UNREACHABLE);
        }
        let capacity = self.admit(iter::once(sink.slice.sge))?;
        let metadata = Metadata { flags: SlotFlags::REGION, ..receive(id, capacity) };
        // SAFETY: a sink's memory is never lent to Rust code, and is kept until the receive is
        // retired.
        unsafe {
            self.entries.write_raw(
                &self.queue,
                self.next(),
                iter::once((sink.slice.sge, sink.host)),
                metadata,
            )
        };
        self.seq += 1;
        sink.slice.borrows.add_until(&self.queue, self.seq);
        Ok(())
    }

    /// Posts receives while there are both free slots and items, and returns their number. `write`
    /// may decline an item, which `push` then gets.
    ///
    /// # Safety
    /// `write` must write a receive at the place that it is given and return the next place, unless
    /// it declines.
    #[inline(always)]
    unsafe fn refill<I, E>(
        &mut self,
        mut items: impl Iterator<Item = I>,
        write: impl Fn(&Entries, &WorkQueue, Place, I) -> Result<Place, I>,
        push: impl Fn(&mut Self, I) -> Result<(), E>,
    ) -> Result<usize, E> {
        /// Keeps the sequence number in a register, and puts it back even if the iterator panics.
        struct Cursor<'q>(&'q mut RecvQueue, u64);

        impl Drop for Cursor<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.seq = self.1;
                self.0.release_credit();
            }
        }

        let (entries, first) = (self.entries, self.seq);
        let mut cursor = Cursor(self, first);
        let Cursor(this, seq) = &mut cursor;
        // The slot is reserved first, so that no item is taken that cannot be posted.
        while this.reserve(*seq).is_ok() {
            let stopped = entries.write_all(&this.queue, (seq, this.limit), &mut items, &write);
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

    /// Pushes up to `count` of a pool's free buffers, with id 0, and returns their number.
    #[inline(always)]
    pub(crate) fn push_pooled(&mut self, pool: &mut Pool, count: usize) -> Result<usize, Refused> {
        if pool.domain() != self.domain {
            cold();
            return self.push_buffers(pool.take(count.min(1)).map(|buffer| (0, buffer)));
        }
        // SAFETY: `refill` has found room, and a pool's free buffers are of its PD and not linked.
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
                    // One test finds both the lengths that are too long and 0, which takes no
                    // segment.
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

    /// Releases a credit that was taken for a receive that was never posted.
    #[inline(always)]
    fn release_credit(&mut self) {
        if self.reservation.takes_credits {
            cold();
            self.reservation
                .cq
                .space
                .release(std::mem::replace(&mut self.limit, self.seq) - self.seq);
        }
    }

    /// Publishes to the device every entry pushed since the last call.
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
        match &mut self.backend {
            RecvBackend::Direct(record) => {
                record.publish(Be32::new(counter.into()));
                Ok(())
            }
            _ => self.publish_out_of_line(start..end),
        }
    }

    #[inline(never)]
    fn publish_out_of_line(&mut self, new: Range<u64>) -> Result<(), Rejected> {
        let [old, counter] = [new.start, new.end].map(|end| self.counter_at(end));
        match &mut self.backend {
            // After a reset the device would fill the ring's old entries again.
            RecvBackend::Adopted(record) if record.load() == 0 && old != 0 => {
                refuse(Rejected { seq: new.start, errno: Rejected::RESET })
            }
            RecvBackend::Direct(record) | RecvBackend::Adopted(record) => {
                record.publish(Be32::new(counter.into()));
                Ok(())
            }
            RecvBackend::Verbs(translator) => translator.post(&self.entries, new),
        }
    }

    /// Notes that verbs refused to post the receive `seq`, and returns the failure that the receive
    /// will complete with.
    pub(crate) fn note_rejected(&self, seq: u64) -> Failure {
        // SAFETY: this is the poster, and each entry has a slot.
        self.queue.reject(seq, unsafe {
            self.entries.slots.at(self.entries.of(seq) * SLOT_BYTES).metadata()
        })
    }

    /// While another thread can stop the QP, `stopped` keeps the stop apart from this queue's calls
    /// to verbs.
    pub(crate) fn share_stop(&mut self, stopped: Option<Arc<Mutex<bool>>>) {
        if let RecvBackend::Verbs(translator) = &mut self.backend {
            translator.stopped = stopped;
        }
    }

    /// Prepares for the QP's reset, which puts the device's counter back to 0.
    pub(crate) fn rewind(&mut self) {
        self.queue.set_head(self.seq);
        self.release_credit();
        self.entries.first_seq = self.seq;
    }

    /// As [`SendQueue::renew`](super::SendQueue::renew).
    pub(crate) fn renew(&mut self) -> u64 {
        let end = self.reservation.renew();
        self.entries.slots = self.reservation.slots().0;
        end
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
