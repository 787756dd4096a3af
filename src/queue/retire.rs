//! Retiring the request that a CQE or a work completion names.
//!
//! No CQE is trusted. Its counter only selects a slot, and the slot's own sequence number tells
//! whether a request is outstanding there.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mlx5_hwdefs::{Cqe, CqeOpcode, Syndrome};

use super::resolve::Cause;
use super::slot::{Metadata, SLOT_BYTES, Slot, Slots};
use super::table::{CqeKind, QpEntry};
use super::{Completion, Poller, SlotFlags, WorkQueue};
use crate::memory::Buffer;
use crate::util::cold;

/// A successful CQE, mini CQE or work completion, and its QP.
#[derive(Clone, Copy)]
pub(super) struct Success<'p> {
    pub(super) entry: &'p QpEntry,
    pub(super) kind: CqeKind,
    /// The WQE counter times [`SLOT_BYTES`]. The bits below and far above the counter may have any
    /// value.
    pub(super) offset: usize,
    /// The byte count, which is valid only for a receive.
    pub(super) bytes: u32,
}

impl Success<'_> {
    /// # Safety
    /// The success must come from the device.
    #[inline(always)]
    unsafe fn received(
        self,
        queue: ShadowRing<'_>,
        is_write: bool,
        cqe: impl Fn() -> Cqe,
    ) -> Option<Completion> {
        let Self { entry, offset, bytes, .. } = self;
        let len = bytes.checked_sub(entry.grh_bytes)?;
        let (placed, grh_bytes) = if is_write { (0, 0) } else { (bytes, entry.grh_bytes) };
        // SAFETY: passed on to the caller.
        let (id, buffer) = unsafe { queue.receive(offset)?.received(placed, grh_bytes) }?;
        Some(Completion::received(id, entry.qpn, len, is_write, (cqe(), entry.carrier), buffer))
    }
}

/// The result of retiring a request for a CQE.
pub(super) enum Step<V = Completion> {
    Consumed(V),
    /// The CQE is consumed. It only freed slots.
    Hidden,
    /// A request before the CQE's own was retired, so the CQE must be read again.
    Earlier(V),
    /// Nothing has changed, and the CQE needs the slow path.
    Unresolved,
}

impl Poller {
    /// Retires the request that a success names, or first an earlier request that must yield a
    /// completion. `cqe` is called late, so that few values are live. `queue` chooses the QP's
    /// queue for a kind.
    ///
    /// # Safety
    /// The success must come from the device.
    #[inline(always)]
    pub(super) unsafe fn retire<'p>(
        &self,
        found: Success<'p>,
        cqe: impl Fn() -> Cqe,
        queue: impl Fn(&'p QpEntry, CqeKind) -> ShadowRing<'p>,
    ) -> Step {
        let Success { entry, kind, offset, .. } = found;
        match kind {
            // SAFETY: passed on to the caller.
            CqeKind::Received => match unsafe { found.received(queue(entry, kind), false, cqe) } {
                Some(completion) => Step::Consumed(completion),
                None => Step::Unresolved,
            },
            CqeKind::OtherReceive => {
                let is_write = cqe().op_own.opcode() == CqeOpcode::RESP_WRITE_IMM;
                // SAFETY: passed on to the caller.
                let received = unsafe { found.received(queue(entry, kind), is_write, cqe) };
                let Some(completion) = received else { return Step::Unresolved };
                self.add_credits(u64::from(entry.lacks_credits).wrapping_neg());
                Step::Consumed(completion)
            }
            CqeKind::Sent => {
                let Some(request) = queue(entry, kind).send(offset) else {
                    return Step::Unresolved;
                };
                if !request.is_oldest() {
                    // The earlier requests succeeded, or the device would have written a CQE for
                    // them.
                    if let Some(earlier) = request.earlier() {
                        self.add_credits(earlier.skipped() + 1);
                        // SAFETY: a send queue runs in order, and nothing before this yields a
                        // completion.
                        return Step::Earlier(unsafe { earlier.sent(entry.number()) });
                    }
                    self.add_credits(request.skipped());
                }
                // SAFETY: as above.
                match unsafe { request.sent_unless_quiet(entry.number()) } {
                    Some(completion) => Step::Consumed(completion),
                    None => Step::Hidden,
                }
            }
        }
    }
}

/// The poller's handle to a queue. Only this type's methods touch the queue's poller side.
#[derive(Clone)]
pub(super) struct PolledQueue(Arc<WorkQueue>, PhantomData<std::cell::Cell<()>>);

/// A queue's slots, as its poller sees them.
#[derive(Clone, Copy)]
pub(super) struct ShadowRing<'q>(&'q WorkQueue);

/// An outstanding request, whose slot the poller owns.
#[derive(Clone, Copy)]
pub(super) struct Outstanding<'q> {
    pub(super) queue: &'q WorkQueue,
    pub(super) slot: &'q Slot,
    pub(super) seq: u64,
    tail: u64,
}

impl PolledQueue {
    /// # Safety
    /// The result and its clones must stay with the poller of the queue's CQ.
    pub(super) unsafe fn new(queue: Arc<WorkQueue>) -> Self {
        Self(queue, PhantomData)
    }

    #[inline(always)]
    pub(super) fn queue(&self) -> &WorkQueue {
        &self.0
    }

    pub(super) fn shared_queue(&self) -> &Arc<WorkQueue> {
        &self.0
    }

    /// The queue's own slots, or those of its SRQ.
    pub(super) fn outstanding(&self) -> ShadowRing<'_> {
        ShadowRing(self.0.owner_of_slots())
    }

    /// As [`PolledQueue::outstanding`], or an empty queue's if a control message must be read
    /// first.
    ///
    /// # Safety
    /// The queue's `fast_path` must have been set.
    #[inline(always)]
    pub(super) unsafe fn fast_path(&self) -> ShadowRing<'_> {
        // SAFETY: the pointer leads to this queue, to the SRQ that this queue keeps, or to the
        // empty queue that the poller keeps.
        ShadowRing(unsafe { &*self.0.poller.fast_path.load(Acquire) })
    }

    /// Moves on to the slots that the poster has used since a reset.
    ///
    /// # Safety
    /// No [`Outstanding`] of this queue may be alive.
    pub(super) unsafe fn renew(&self, slots: Slots) {
        let poller = &self.queue().poller;
        poller.view.set(slots.view());
        poller.last.set(slots.get(usize::MAX));
        poller.slots.replace(slots);
    }
}

impl<'q> ShadowRing<'q> {
    #[inline(always)]
    fn queue(self) -> &'q WorkQueue {
        self.0
    }

    pub(super) fn is_srq(self) -> bool {
        self.0.is_srq()
    }

    /// `offset` is a counter times [`SLOT_BYTES`]. The bits below the counter may have any value.
    #[inline(always)]
    fn request(self, offset: usize) -> Outstanding<'q> {
        let queue = self.queue();
        // SAFETY: the queue keeps its slots until `renew`, which no `Outstanding` outlives. This
        // thread is the only one that writes the tail.
        let (slot, tail) =
            unsafe { (queue.poller.view.get().at(offset), *queue.poller.tail.as_ptr()) };
        Outstanding { queue, slot, seq: slot.seq(), tail }
    }

    /// The outstanding send request whose WQE starts at a counter.
    #[inline(always)]
    pub(super) fn send(self, offset: usize) -> Option<Outstanding<'q>> {
        // The head is loaded first, since a chain may still take back a slot beyond it.
        let (head, request) = (self.queue().head(), self.request(offset));
        if request.seq >= head || request.seq < request.tail {
            cold();
            return None;
        }
        Some(request)
    }

    /// The outstanding receive at a counter. Only on an SRQ can that be a later receive than the
    /// oldest.
    #[inline(always)]
    pub(super) fn receive(self, offset: usize) -> Option<Outstanding<'q>> {
        let request = self.request(offset);
        (request.is_oldest() || self.queue().is_srq() && request.seq != Slot::FREE)
            .then_some(request)
    }

    /// The oldest outstanding request if it is one of `requests`, or on an SRQ any of them.
    pub(super) fn next_among(self, requests: Range<u64>) -> Option<Outstanding<'q>> {
        let (queue, poller) = (self.queue(), &self.queue().poller);
        let tail = queue.tail();
        let wanted = if queue.is_srq() {
            requests
        } else {
            requests.start.max(tail)..requests.end.min(tail + 1)
        };
        let after_last = poller.view.get().offset_of(poller.last.get()) / SLOT_BYTES + 1;
        let slots = Some(poller.slots.borrow()).filter(|_| !wanted.is_empty())?;
        let (index, _) = slots.from(after_last).find(|(_, slot)| wanted.contains(&slot.seq()))?;
        Some(self.request(index.wrapping_mul(SLOT_BYTES)))
    }
}

impl Outstanding<'_> {
    #[inline(always)]
    pub(super) fn is_oldest(self) -> bool {
        self.seq == self.tail
    }

    /// The number of outstanding requests before this one.
    #[inline(always)]
    pub(super) fn skipped(self) -> u64 {
        self.seq - self.tail
    }

    #[inline(always)]
    pub(super) fn metadata(self) -> Metadata {
        // SAFETY: the slot is the poller's.
        unsafe { self.slot.metadata() }
    }

    pub(super) fn is_rejected(self) -> bool {
        self.seq == self.queue.rejected().start
    }

    /// The oldest send request before this one that must yield a completion, if there is one.
    #[inline(always)]
    pub(super) fn earlier(self) -> Option<Self> {
        let view = self.queue.poller.view.get();
        let (mut offset, mut seq) = (view.offset_of(self.queue.poller.last.get()), self.tail);
        // The requests lie in order after the last that was retired.
        while seq != self.seq {
            // The slots inside a WQE of several blocks hold sequence numbers from earlier passes
            // through the ring.
            let other = loop {
                offset += SLOT_BYTES;
                // SAFETY: the queue keeps its slots.
                let slot = unsafe { view.at(offset) };
                if slot.seq() == seq {
                    break Self { slot, seq, ..self };
                }
            };
            if !other.metadata().flags.is_quiet() {
                return Some(other);
            }
            seq += 1;
            if self.seq - seq <= (self.seq as u16).wrapping_sub(self.metadata().quiet_from).into() {
                break;
            }
        }
        None
    }

    /// Retires this send request, and all before it, as successes.
    ///
    /// # Safety
    /// The device must have completed the request, and [`Outstanding::earlier`] must return `None`.
    /// No copy of `self` may be used afterwards.
    #[inline(always)]
    pub(super) unsafe fn sent(self, qpn: u32) -> Completion {
        let Metadata { id, len, operation, flags, .. } = self.metadata();
        // SAFETY: passed on to the caller.
        let mut buffer = unsafe { self.slot.take_buffer() };
        if flags.contains(SlotFlags::SWAP) {
            cold();
            buffer.iter_mut().for_each(|reply| swap(reply));
        }
        self.free_send();
        Completion::new(id, qpn, operation, len, buffer)
    }

    /// As [`Outstanding::sent`], but a quiet request yields no completion.
    ///
    /// # Safety
    /// As for [`Outstanding::sent`].
    #[inline(always)]
    pub(super) unsafe fn sent_unless_quiet(self, qpn: u32) -> Option<Completion> {
        let Metadata { id, len, operation, flags, .. } = self.metadata();
        if flags == SlotFlags::SIGNALED {
            self.free_send();
            Some(Completion::new(id, qpn, operation, len, None))
        } else if flags.is_quiet() {
            cold();
            self.free_send();
            None
        } else {
            // SAFETY: passed on to the caller.
            Some(unsafe { self.sent(qpn) })
        }
    }

    #[inline(always)]
    fn free_send(self) {
        self.queue.poller.last.set(self.slot);
        self.queue.poller.tail.store(self.seq + 1, Release);
    }

    /// Retires this receive. The device wrote `bytes` into it, and the first `grh_bytes` of those
    /// are not contents. Returns the `wr_id` and the buffer, or `None` if the receive cannot hold
    /// that many bytes.
    ///
    /// # Safety
    /// The device must have completed the receive. After `Some`, no copy of `self` may be used.
    #[inline(always)]
    pub(super) unsafe fn received(
        self,
        bytes: u32,
        grh_bytes: u32,
    ) -> Option<(u64, Option<Buffer>)> {
        let Metadata { id, len: capacity, .. } = self.metadata();
        let len = bytes.checked_sub(grh_bytes)?;
        // SAFETY: passed on to the caller. Contents that end inside the capacity that the slot has
        // from a buffer are inside that buffer.
        let buffer = unsafe {
            if bytes <= capacity {
                let mut buffer = self.slot.take_buffer();
                buffer.iter_mut().for_each(|buffer| buffer.set_contents(grh_bytes, len));
                buffer
            } else {
                cold();
                self.slot.buffer()?.set_filled(bytes, grh_bytes).then_some(())?;
                self.slot.take_buffer()
            }
        };
        self.free_receive();
        Some((id, buffer))
    }

    #[inline(always)]
    fn free_receive(self) {
        let queue = self.queue;
        self.slot.clear();
        // The oldest entry is at this place in the free list already, since the poster took it
        // there.
        if !self.is_oldest() {
            let place = self.tail as usize & queue.free_list.len().wrapping_sub(1);
            if let Some(place) = queue.free_list.get(place) {
                place.store(self.index() as u16, Relaxed);
            }
        }
        queue.poller.tail.store(self.tail + 1, Release);
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.queue.poller.view.get().offset_of(self.slot) / SLOT_BYTES
    }

    /// Retires this request as a failure, and any send requests before it as successes.
    ///
    /// # Safety
    /// As for [`Outstanding::sent`], but the device need only be done with the request.
    pub(super) unsafe fn failed(self, qpn: u32, cause: Cause) -> Completion {
        let Metadata { id, operation, .. } = self.metadata();
        // SAFETY: passed on to the caller.
        let buffer = unsafe { self.slot.take_buffer() };
        let mut completion =
            Completion::new(id, qpn, operation, 0, buffer).failed(cause.0, cause.1);
        if let Some(buffer) = completion.buffer.as_mut().filter(|_| operation.fills()) {
            buffer.set_filled(0, 0);
        }
        self.queue.count_error(cause.0 == Syndrome::FLUSHED);
        self.queue.poller.last.set(self.slot);
        match operation.is_receive() {
            true => self.free_receive(),
            false => self.free_send(),
        }
        completion
    }
}

/// Swaps the bytes of an atomic's reply of 4 or 8 bytes.
#[inline(always)]
fn swap(reply: &mut [u8]) {
    if let Some(wide) = reply.first_chunk_mut() {
        *wide = u64::from_be_bytes(*wide).to_ne_bytes();
    } else if let Some(narrow) = reply.first_chunk_mut() {
        *narrow = u32::from_be_bytes(*narrow).to_ne_bytes();
    }
}
