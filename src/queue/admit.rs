//! The slow path of a post: refusing a request, or copying it from the staging area into the ring.
//!
//! A post compares its sequence number with one limit. Whatever needs the slow path lowers that
//! limit: a full queue, a forced signal, CQ credits, or the fence after a UMR.

#![allow(unsafe_code)]

use mlx5_hwdefs::{CtrlFlags, CtrlSeg, DS_BYTES, EthSeg, InlineSeg, Opcode, Transport};

use super::slot::{Metadata, SlotMemory};
use super::wqe::{DEFERRED, inline_bytes};
use super::{Path, SendQueue};
use crate::error::PostError;
use crate::memory::Refused;

impl SendQueue {
    /// Posts the WQE at `start`, whose message is longer than its `room`, or refuses it.
    ///
    /// # Safety
    /// The WQE must be whole, and lie in the staging area or at the producer counter.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn commit_staged(
        &mut self,
        start: *mut u8,
        len: u64,
        room: i64,
        mut metadata: Metadata,
        memory: SlotMemory,
    ) -> Result<(), Refused> {
        let seq = self.seq();
        if let Err(error) = self.admit(len, room) {
            return Err(Refused::new(error, memory.into_buffer()));
        }
        if let Some(path) = self.unchecked(room).filter(|_| self.is_verbs) {
            self.borrow_ah(path);
        }
        // SAFETY: passed on to the caller.
        let ctrl = unsafe { &mut *start.cast::<CtrlSeg>() };
        if seq + 1 - self.producer.signaled_end >= self.signal_interval {
            ctrl.flags |= CtrlFlags::SIGNALED;
            metadata.flags |= self.forced_flags;
        }
        // A full fence holds the request back until the UMR is done too.
        if self.after_umr == Some(seq) && !ctrl.flags.contains(CtrlFlags::FENCE) {
            ctrl.flags |= CtrlFlags::SMALL_FENCE;
        }
        let (flags, bytes, is_umr) =
            (ctrl.flags, ctrl.ds() * DS_BYTES, ctrl.opcode() == Opcode::UMR);
        // SAFETY: the queue has room for the request, and the staging area is apart from the ring.
        unsafe {
            if start == self.staging() {
                self.ring.write(self.producer.offset, std::slice::from_raw_parts(start, bytes));
            }
            self.advance(self.ring.block(self.producer.offset), bytes, flags, metadata, memory);
        }
        let forced = self.producer.signaled_end + self.signal_interval - 1;
        self.producer.limit = if is_umr { 0 } else { forced.min(self.reservation.end()) };
        if is_umr {
            self.after_umr = Some(seq + 1);
        }
        Ok(())
    }

    /// Saves the real `room` of a request that is about to have [`DEFERRED`] in its place.
    #[inline(always)]
    pub(super) fn defer(&mut self, room: i64) {
        self.deferred_room = room;
        self.fault = None;
        self.unchecked = std::ptr::null();
    }

    #[inline(always)]
    pub(super) fn note_fault(&mut self, room: i64, fault: PostError) {
        if room != DEFERRED {
            self.defer(room);
        }
        if self.fault.is_none() {
            self.fault = Some(fault);
        }
    }

    /// The destination of the request that is being posted, if the fast path has not checked it.
    fn unchecked<'request>(&self, room: i64) -> Option<&'request Path> {
        // SAFETY: deferring a request clears the pointer, so it is the destination that this request
        // borrows. The callers keep the result only while they post the request.
        unsafe { (room == DEFERRED).then_some(self.unchecked)?.as_ref() }
    }

    /// The real `room` of a request, which may have been [deferred](Self::defer).
    fn real(&self, room: i64) -> i64 {
        match self.unchecked(room) {
            Some(_) => self.deferred_room.min(self.limits.message.into()),
            None if room == DEFERRED => self.deferred_room,
            None => room,
        }
    }

    /// The refusal of the next request: `error`, unless an earlier fault is known.
    #[cold]
    #[inline(never)]
    pub(super) fn refusal(&self, room: i64, error: PostError) -> PostError {
        self.release_from(self.seq());
        self.fault.filter(|_| room == DEFERRED).unwrap_or(error)
    }

    /// Decides whether the queue takes the next request. Asking again returns the same answer.
    #[cold]
    pub(super) fn admit(&self, len: u64, room: i64) -> Result<(), PostError> {
        let Self { reservation, state, .. } = self;
        let (seq, chain_start) = (self.seq(), self.chain_start.signaled_end);
        let error = if room == DEFERRED
            && let Some(fault) = self.fault
        {
            fault
        } else if self.unchecked(room).is_some_and(|path| path.pd_and_mtu.domain() != self.domain) {
            PostError::WrongDomain
        } else if len != 0 && len.cast_signed() > self.real(room) {
            self.too_long(len, self.real(room).max(0) as u32)
        } else if let Err(error) = state.check_ready() {
            error
        } else if let tail = self.queue().tail()
            && seq >= tail + reservation.depth
        {
            // Only a CQE that is due can make room for a chain, so without one a retry would spin.
            if tail < chain_start { PostError::Full } else { PostError::ChainTooLong }
        } else if !reservation.takes_credits || self.credit_end.get() > seq {
            return Ok(());
        } else if reservation.take_credit().is_ok() {
            self.credit_end.set(seq + 1);
            return Ok(());
        // With credits every request is signalled, so the difference is the chain's length.
        } else if seq.saturating_sub(chain_start) < reservation.cq.space.capacity {
            PostError::CqFull
        } else {
            PostError::ChainTooLong
        };
        Err(self.refusal(room, error))
    }

    /// Releases the credits and borrows of the requests from `seq` on, since those were not posted
    /// after all.
    pub(super) fn release_from(&self, seq: u64) {
        if self.credit_end.get() > seq {
            self.reservation.cq.space.release(self.credit_end.replace(seq) - seq);
        }
        if self.queue().borrowed_until().is_some_and(|end| end > seq) {
            self.queue().borrow_until(seq);
        }
    }

    /// The error of a message that is longer than its `room`: what the port carries and the target
    /// takes.
    fn too_long(&self, len: u64, room: u32) -> PostError {
        let (max, max_tso) = (self.limits.message, self.limits.offloads.max_tso);
        match self.transport {
            Transport::Ud => PostError::AboveMtu { len, mtu: room },
            _ if len > max.into() => PostError::MessageTooLong { len, max },
            // The `room` of a TSO request is its header plus the largest payload.
            Transport::Ethernet => {
                PostError::MessageTooLong { len: len - u64::from(room - max_tso), max: max_tso }
            }
            _ => PostError::OutOfBounds { len, room: room.into() },
        }
    }

    /// The error of `count` entries that do not fit after a header of `len` bytes, which ends at
    /// `end`.
    #[cold]
    pub(super) fn no_room_after_header(&self, end: usize, len: usize, count: usize) -> PostError {
        if count > self.limits.sges_after_header {
            return PostError::TooManySges { count, max: self.limits.sges_after_header };
        }
        let start = match self.transport {
            Transport::Ethernet => DS_BYTES + EthSeg::HEADER_OFFSET,
            _ => end.saturating_sub(inline_bytes(len)) + size_of::<InlineSeg>(),
        };
        PostError::InlineTooLong {
            len,
            max: (self.limits.ds.saturating_sub(count) * DS_BYTES).saturating_sub(start),
        }
    }
}
