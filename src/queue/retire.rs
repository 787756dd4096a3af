//! Retiring the request that a CQE or a work completion names.
//!
//! No CQE is trusted. Its counter only selects a slot, and the slot's own sequence number tells
//! whether a request is outstanding there.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mlx5_hwdefs::Syndrome;

use super::resolve::Cause;
use super::slot::{Metadata, SLOT_BYTES, Slot, Slots};
use super::{Completion, SlotFlags, WorkQueue};
use crate::hw;
use crate::memory::Buffer;
use crate::util::cold;

/// The poller's handle to a queue. Its methods touch what only the poller may.
#[derive(Clone)]
pub(super) struct Retirer(Arc<WorkQueue>, PhantomData<std::cell::Cell<()>>);

/// The requests of a queue that has slots, as its poller sees them.
#[derive(Clone, Copy)]
pub(super) struct Outstanding<'q>(&'q WorkQueue);

/// An outstanding request, whose slot the poller owns.
#[derive(Clone, Copy)]
pub(super) struct Named<'q> {
    queue: &'q WorkQueue,
    slot: &'q Slot,
    seq: u64,
    tail: u64,
}

impl Retirer {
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

    /// The queue's own, or those of its SRQ.
    pub(super) fn outstanding(&self) -> Outstanding<'_> {
        Outstanding(self.0.owner_of_slots())
    }

    /// As [`Retirer::outstanding`], or none if a control message must be read first.
    ///
    /// # Safety
    /// The gate must have been set.
    #[inline(always)]
    pub(super) unsafe fn gated(&self) -> Outstanding<'_> {
        // SAFETY: it leads to this queue, to the SRQ that it keeps, or to one that the poller keeps.
        Outstanding(unsafe { &*self.0.poller.gate.load(Acquire) })
    }

    /// Moves on to the slots that the poster has used since a reset.
    ///
    /// # Safety
    /// No [`Named`] of this queue may be alive.
    pub(super) unsafe fn renew(&self, slots: Slots) {
        let poller = &self.queue().poller;
        poller.view.set(slots.view());
        poller.last.set(slots.get(usize::MAX));
        poller.slots.replace(slots);
    }
}

impl<'q> Outstanding<'q> {
    #[inline(always)]
    fn queue(self) -> &'q WorkQueue {
        self.0
    }

    pub(super) fn is_srq(self) -> bool {
        self.0.is_srq()
    }

    /// `offset` is a counter times [`SLOT_BYTES`], plus anything below that.
    #[inline(always)]
    fn named(self, offset: usize) -> Named<'q> {
        let queue = self.queue();
        // SAFETY: the queue keeps its slots until `renew`, which no `Named` outlives. This thread is
        // the only one that writes the tail.
        let (slot, tail) =
            unsafe { (queue.poller.view.get().at(offset), *queue.poller.tail.as_ptr()) };
        Named { queue, slot, seq: slot.seq(), tail }
    }

    /// The outstanding send request whose WQE starts at a counter.
    #[inline(always)]
    pub(super) fn send(self, offset: usize) -> Option<Named<'q>> {
        // The head first: a slot beyond it may still be taken back by a chain.
        let (head, named) = (self.queue().head(), self.named(offset));
        if named.seq >= head || named.seq < named.tail {
            cold();
            return None;
        }
        Some(named)
    }

    /// The outstanding receive at a counter. Only on an SRQ can it be another than the oldest.
    #[inline(always)]
    pub(super) fn receive(self, offset: usize) -> Option<Named<'q>> {
        let named = self.named(offset);
        (named.is_oldest() || self.queue().is_srq() && named.seq != Slot::FREE).then_some(named)
    }

    /// The oldest outstanding request if it is one of `requests`, or on an SRQ any of them.
    pub(super) fn next_among(self, requests: Range<u64>) -> Option<Named<'q>> {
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
        Some(self.named(index.wrapping_mul(SLOT_BYTES)))
    }
}

impl Named<'_> {
    #[inline(always)]
    pub(super) fn is_oldest(self) -> bool {
        self.seq == self.tail
    }

    /// The outstanding requests before this one.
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

    /// The oldest send request before this one that must give a completion, if there is one.
    #[inline(always)]
    pub(super) fn earlier(self) -> Option<Self> {
        let view = self.queue.poller.view.get();
        let (mut offset, mut seq) = (view.offset_of(self.queue.poller.last.get()), self.tail);
        // The requests lie in order after the last that was retired.
        while seq != self.seq {
            // The slots inside a WQE of several blocks hold sequence numbers from earlier laps.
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
    /// The device must have completed it, and [`Named::earlier`] must give `None`. No copy of `self`
    /// may be used afterwards.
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

    /// As [`Named::sent`], but a quiet request gives no completion.
    ///
    /// # Safety
    /// As for [`Named::sent`].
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

    /// Retires this receive, into which the device put `bytes`, of which the first `grh_bytes` are
    /// not contents. Gives its id and its buffer, or `None` if it cannot have taken that many.
    ///
    /// # Safety
    /// The device must have completed it. After `Some`, no copy of `self` may be used.
    #[inline(always)]
    pub(super) unsafe fn received(
        self,
        bytes: u32,
        grh_bytes: u32,
    ) -> Option<(u64, Option<Buffer>)> {
        let Metadata { id, len: capacity, .. } = self.metadata();
        let len = bytes.checked_sub(grh_bytes)?;
        // SAFETY: passed on to the caller. Contents that end inside the capacity that the slot has from a
        // buffer are inside that buffer.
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
        // The oldest entry is at this place in the free list already, since the poster took it there.
        if !self.is_oldest() {
            let place = self.tail as usize & queue.free_list.len().wrapping_sub(1);
            if let Some(place) = queue.free_list.get(place) {
                place.store(self.index() as u16, Relaxed);
            }
        }
        queue.poller.tail.store(self.tail + 1, Release);
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.queue.poller.view.get().offset_of(self.slot) / SLOT_BYTES
    }

    /// Copies data from a CQE to where the device would have put it. Gives whether there is room.
    ///
    /// # Safety
    /// The device must have completed the request, which must be one that it fills.
    #[inline(always)]
    pub(super) unsafe fn scatter(self, data: &[u8]) -> bool {
        let Metadata { len, flags, .. } = self.metadata();
        // SAFETY: passed on to the caller.
        if let Some(buffer) = unsafe { self.slot.buffer() } {
            return buffer.scatter(data);
        }
        if data.len() > len as usize || !self.queue.takes_scatter() {
            return false;
        }
        // SAFETY: the poster vouched that the targets stay writable until the request is retired.
        let copy = |part: &[u8], target: usize| unsafe {
            let target = ptr::with_exposed_provenance_mut(target);
            match flags.contains(SlotFlags::REGION) {
                true => hw::write_as_device(part, target),
                false => hw::copy_short(part, target),
            }
        };
        if !flags.contains(SlotFlags::LIST) {
            // SAFETY: a request that the device fills has a buffer, a list or a target.
            copy(data, unsafe { self.slot.target() });
            return true;
        }
        let request = if self.queue.is_srq() { self.index() as u64 } else { self.seq };
        self.queue.targets(request).iter().fold(data, |data, target| {
            let (part, rest) = data.split_at(data.len().min(target.len.load(Relaxed) as usize));
            if !part.is_empty() {
                copy(part, target.host.load(Relaxed));
            }
            rest
        });
        true
    }

    /// Retires this request as a failure, and any send requests before it as successes.
    ///
    /// # Safety
    /// As for [`Named::sent`], but the device need only be done with the request.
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

/// Turns an atomic's reply of 4 or 8 bytes round.
#[inline(always)]
fn swap(reply: &mut [u8]) {
    if let Some(wide) = reply.first_chunk_mut() {
        *wide = u64::from_be_bytes(*wide).to_ne_bytes();
    } else if let Some(narrow) = reply.first_chunk_mut() {
        *narrow = u32::from_be_bytes(*narrow).to_ne_bytes();
    }
}
