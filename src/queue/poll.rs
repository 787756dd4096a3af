//! The poll loop: one path for the successes of every SQ, RQ and SRQ.
//!
//! A CQE, a mini CQE or a work completion is first [decoded](Found), and the same step then retires
//! for any of them. Whatever is not a success is left to [`resolve`](super::resolve).
//!
//! The loop is inlined into its caller, and calls the handler from one place so that the handler is
//! inlined too. No call lies between finding a slot and retiring it, since the compiler would keep all
//! that lives across such a call on the stack.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::convert::identity;
use std::mem;
use std::sync::Arc;

use mlx5_hwdefs::doorbell::CQ_INDEX_MASK;
use mlx5_hwdefs::{Be32, Cqe, CqeFormat, CqeOpcode, OpOwn};

use super::compression::Run;
use super::control::{Flush, SlowPath};
use super::slot::SLOT_BYTES;
use super::success::{Found, Step};
use super::table::{Entry, Kind, Table, tail};
use super::verbs::Fetched;
use super::{Clock, Completion, CqShared, CqSpace, CqeTrace, Source, Tracer, verbs};
use crate::hw::{self, CqRing, CqeRef, DoorbellRecord};
use crate::util::cold;

pub(crate) struct Poller {
    /// The consumer index. It counts what has been copied out as consumed.
    pub(super) index: u64,
    /// The entry at that index, and the owner bit that it has once it is written.
    next: CqeRef,
    phase: u64,
    /// The loop reads the ring up to this entry, which is `next` if it must not read it at all.
    end: CqeRef,
    /// A power of two that divides the ring, so that no batch crosses the ring's end.
    batch: u64,
    /// On verbs, a ring that stays empty.
    pub(super) ring: CqRing,
    pub(super) table: Table,
    /// The requests that have returned a credit, less the CQEs consumed.
    pub(super) credit_bias: Cell<u64>,
    /// Absent on verbs.
    record: Option<DoorbellRecord>,
    pub(crate) shared: Arc<CqShared>,
    /// The mini CQEs or work completions that have been copied out and not yet consumed.
    pub(super) copies: usize,
    /// The loop takes those while there are more than this: 0, or else it must take none.
    floor: usize,
    pub(super) run: Run,
    /// Present on verbs.
    pub(super) fetched: Option<Box<Fetched>>,
    /// The control message in hand, and the CQ index at which it is due.
    pub(super) flush: Option<(u64, Flush)>,
    /// Where [`Poller::resolve`] leaves its result. If it returned that, every completion would be built
    /// on the stack, and not in registers.
    pub(super) resolved: Option<Completion>,
    pub(crate) unmatched: u64,
    pub(super) clock: Option<Clock>,
    pub(super) tracer: Option<Tracer<CqeTrace>>,
}

// SAFETY: `next` points into the ring, which may be sent.
unsafe impl Send for Poller {}

impl Poller {
    /// `batch` is the most CQEs to read before the device hears of it.
    pub(crate) fn new(
        shared: Arc<CqShared>,
        record: Option<DoorbellRecord>,
        batch: u32,
        clock: Option<Clock>,
    ) -> Self {
        let (ring, fetched) = match &shared.source {
            Source::Ring { ring, .. } => (*ring, None),
            Source::Verbs(cq) => (CqRing::empty(), Some(Fetched::new(cq.clone()))),
        };
        shared.set_slow_path(SlowPath::TIMESTAMPS, clock.is_some());
        let mut poller = Self {
            index: 0,
            next: ring.entry(0),
            phase: 0,
            end: ring.entry(0),
            batch: 1 << batch.clamp(1, ring.entries()).ilog2(),
            ring,
            table: Table::with_room_for(Table::FIRST_ROOM, shared.closed_queue()),
            credit_bias: 0.into(),
            record,
            copies: 0,
            floor: usize::MAX,
            run: if shared.is_compressed() { Run::for_ring(ring) } else { Run::default() },
            shared,
            fetched,
            flush: None,
            resolved: None,
            unmatched: 0,
            clock,
            tracer: None,
        };
        poller.seek();
        poller
    }

    /// The CQEs that have been consumed, mini CQEs and work completions included.
    #[inline(always)]
    pub(crate) fn consumed(&self) -> u64 {
        self.index - self.copies as u64
    }

    pub(crate) fn entry_bytes(&self) -> usize {
        self.ring.entry_bytes()
    }

    pub(crate) fn set_tracer(&mut self, tracer: Option<Tracer<CqeTrace>>) {
        self.shared.set_slow_path(SlowPath::TRACE, tracer.is_some());
        self.hold();
        self.tracer = tracer;
    }

    /// Whether a poll would certainly find nothing.
    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.next != self.end
            && (u64::from(self.next.op_own().0) ^ self.phase) & tail::OWNER != 0
            && self.shared.slow_path().is_empty()
    }

    /// Passes up to `max` completions through `convert` to `handle`, or until that fails, and gives their
    /// number. Each kind of CQE has a call of `convert` of its own, where what that kind fixes folds away.
    #[inline(always)]
    pub(crate) fn poll<V, E>(
        &mut self,
        max: usize,
        mut convert: impl FnMut(Completion) -> V,
        mut handle: impl FnMut(V) -> Result<(), E>,
    ) -> Result<usize, E> {
        /// Releases what was consumed if the handler fails or panics.
        struct Polling<'p>(&'p mut Poller);

        impl Drop for Polling<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.release_early();
            }
        }

        let (polling, max) = (Polling(self), max.min(CqSpace::BATCH as usize));
        let mut wanted = max;
        while wanted != 0 {
            let Some(completion) = polling.0.next(wanted, max, &mut convert) else { break };
            wanted -= 1;
            handle(completion)?;
        }
        mem::forget(polling);
        if wanted != max {
            self.release();
        }
        Ok(max - wanted)
    }

    #[inline(always)]
    pub(crate) fn poll_one(&mut self) -> Option<Completion> {
        let completion = self.next(1, 1, &mut identity)?;
        self.release();
        Some(completion)
    }

    /// Gives the next of the `wanted` completions that are left of a poll for `max`.
    #[inline(always)]
    fn next<V>(
        &mut self,
        wanted: usize,
        max: usize,
        convert: &mut impl FnMut(Completion) -> V,
    ) -> Option<V> {
        loop {
            if self.next != self.end {
                match self.retire_next(convert) {
                    Some(Step::Consumed(completion) | Step::Earlier(completion)) => {
                        return Some(completion);
                    }
                    Some(Step::Hidden) => {}
                    Some(Step::Unresolved) if self.enter_run() => {}
                    None if self.shared.slow_path().is_empty() => return None,
                    _ => break,
                }
            } else if self.copies > self.floor {
                match self.retire_copy(convert) {
                    Step::Consumed(completion) | Step::Earlier(completion) => {
                        return Some(completion);
                    }
                    Step::Hidden => {}
                    Step::Unresolved => break,
                }
            } else if !self.turn(wanted, wanted != max)? {
                break;
            }
        }
        cold();
        self.resolve(wanted);
        Some(convert(self.resolved.take()?))
    }

    /// Has `consume` move past the CQE if the step consumed it, and only then converts the completion,
    /// which may panic.
    #[inline(always)]
    fn finish<V>(
        &mut self,
        step: Step,
        consume: fn(&mut Self),
        convert: &mut impl FnMut(Completion) -> V,
    ) -> Step<V> {
        match step {
            Step::Consumed(completion) => {
                consume(self);
                Step::Consumed(convert(completion))
            }
            Step::Earlier(completion) => Step::Earlier(convert(completion)),
            Step::Hidden => {
                consume(self);
                self.release_early();
                Step::Hidden
            }
            Step::Unresolved => Step::Unresolved,
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        // SAFETY: it is read only if it is before the end of the batch, which ends with the ring.
        self.next = unsafe { self.ring.step(self.next, 1) };
        self.index += 1;
    }

    /// Gives the loop its next batch of CQEs or copies. Gives whether it may take them, or `None` if the
    /// poll is over. `has_some` tells whether the poll has given a completion.
    #[inline(always)]
    fn turn(&mut self, wanted: usize, has_some: bool) -> Option<bool> {
        match &self.fetched {
            None => Some(self.turn_ring()),
            // The provider had no more a moment ago.
            Some(fetched) if has_some && fetched.fell_short() && self.copies == 0 => None,
            Some(_) => self.turn_verbs(wanted),
        }
    }

    #[inline(never)]
    fn turn_verbs(&mut self, wanted: usize) -> Option<bool> {
        self.fetch(wanted);
        // After that: a control message that a completion depends on was sent before it.
        if self.shared.slow_path().bits() != SlowPath::VERBS.bits() {
            return Some(false);
        }
        if self.copies == 0 {
            return None;
        }
        self.floor = 0;
        Some(true)
    }

    #[inline(never)]
    fn turn_ring(&mut self) -> bool {
        if self.index != self.shared.space.consumed() {
            self.release();
        }
        self.seek();
        self.next != self.end || self.aim()
    }

    /// On verbs, takes up to `wanted` work completions from the provider if none is left.
    #[inline(always)]
    pub(super) fn fetch(&mut self, wanted: usize) {
        if self.copies == 0
            && let Some(fetched) = &mut self.fetched
            && let count @ 1.. = fetched.fill(wanted)
        {
            (self.copies, self.index) = (count, self.index + count as u64);
        }
    }

    /// Opens the run that the next entry, which is ready, is the title of. Gives whether it is one.
    #[inline(never)]
    fn enter_run(&mut self) -> bool {
        let is_run = self.open_run();
        // The run's slots may be in use again before the poll ends, and a small ring has no room for both.
        if self.batch < CqSpace::BATCH.into() {
            self.release();
        }
        self.aim();
        is_run
    }

    /// Takes the next compressed run out of the ring, if the next entry, which is ready, opens one.
    /// Gives whether it did.
    #[inline(always)]
    pub(super) fn open_run(&mut self) -> bool {
        // SAFETY: the entry is ready.
        self.copies = unsafe { self.run.open(self.ring, self.index) };
        self.index += self.copies as u64;
        self.hold();
        self.copies != 0
    }

    /// Lets the loop take what is left of the open run, if it can. Gives whether it may.
    #[inline(always)]
    fn aim(&mut self) -> bool {
        let may =
            self.copies != 0 && self.shared.slow_path().is_empty() && self.run.aim(&self.table);
        self.floor = if may { 0 } else { usize::MAX };
        may
    }

    /// Keeps the loop from the ring and the copies until its next [`Poller::turn`].
    #[inline(always)]
    pub(super) fn hold(&mut self) {
        (self.end, self.floor) = (self.next, usize::MAX);
    }

    /// Finds the entry at the consumer index, and the end of its batch.
    #[inline(always)]
    pub(super) fn seek(&mut self) {
        (self.next, self.phase) = (self.ring.entry(self.index), self.ring.phase(self.index).into());
        let is_next = self.copies == 0 && self.shared.slow_path().is_empty();
        let cqes = if is_next { self.batch - (self.index & (self.batch - 1)) } else { 0 };
        // SAFETY: a batch ends with the ring or before it.
        self.end = unsafe { self.ring.step(self.next, cqes as isize) };
    }

    /// Tells the device and the other threads of the entries and the credits that are free again.
    #[inline(always)]
    pub(super) fn release(&self) {
        let Self { index, record, .. } = *self;
        let returned = self.consumed().wrapping_add(self.credit_bias.get());
        // Before the device can reuse an entry, so that `CqShared::produced` can tell when it has.
        self.shared.space.publish(index, returned);
        if let Some(record) = record {
            hw::to_device_barrier();
            record.release(Be32::new(index as u32 & CQ_INDEX_MASK));
        }
    }

    /// As [`Poller::release`], where a poll seldom does.
    #[cold]
    #[inline(never)]
    fn release_early(&self) {
        self.release();
    }

    #[inline(always)]
    pub(super) fn add_credits(&self, credits: u64) {
        self.credit_bias.set(self.credit_bias.get().wrapping_add(credits));
    }

    /// Retires for the next entry of the ring, or gives `None` if it is not written.
    #[inline(always)]
    fn retire_next<V>(&mut self, convert: &mut impl FnMut(Completion) -> V) -> Option<Step<V>> {
        let cqe = self.next;
        let bits = tail::bits(cqe.tail()) ^ self.phase;
        if bits & tail::OWNER != 0 {
            return None;
        }
        hw::from_device_barrier();
        let mut entry = self.table.first_choice(bits);
        // What is left of a match is the counter, and for a receive the opcode.
        let mut diff = bits ^ entry.expected;
        loop {
            // Each kind has a call of its own, so that the compiler joins no paths before the handler.
            // SAFETY: the owner bit and the opcode show that the device has written the entry.
            unsafe {
                if entry.is_sent(diff) {
                    let step = self.retire_plain(cqe, entry, Kind::Sent, diff);
                    return Some(self.finish(step, Self::advance, convert));
                } else if entry.is_received(diff) {
                    let step = self.retire_plain(cqe, entry, Kind::Received, diff);
                    return Some(self.finish(step, Self::advance, convert));
                } else if entry.is_other_receive(diff) {
                    let step = self.retire_plain(cqe, entry, Kind::OtherReceive, diff);
                    return Some(self.finish(step, Self::advance, convert));
                } else if OpOwn(diff as u8).opcode() == CqeOpcode::INVALID {
                    return None;
                } else if diff & tail::FORMAT != tail::FORMAT
                    && let Some(plain) = self.make_plain(cqe)
                {
                    cold();
                    (entry, diff) = plain;
                } else {
                    return Some(Step::Unresolved);
                }
            }
        }
    }

    /// # Safety
    /// The CQE must be ready, and differ by `diff` from what `entry` expects.
    #[inline(always)]
    unsafe fn retire_plain(&self, cqe: CqeRef, entry: &Entry, kind: Kind, diff: u64) -> Step {
        let offset = (diff >> (tail::COUNTER_SHIFT - SLOT_BYTES.ilog2())) as usize;
        // SAFETY: passed on to the caller.
        unsafe {
            let found = Found { entry, kind, offset, bytes: cqe.load().byte_cnt.get() };
            let op_own = kind.op_own(OpOwn(diff as u8));
            self.retire(
                found,
                #[inline(always)]
                || Cqe { op_own, ..cqe.load() },
                Entry::gated_for,
            )
        }
    }

    /// Retires for the next mini CQE or work completion.
    #[inline(always)]
    fn retire_copy<V>(&mut self, convert: &mut impl FnMut(Completion) -> V) -> Step<V> {
        let consume = |this: &mut Self| this.copies -= 1;
        // SAFETY: there is a copy, and it comes from the device. The loop is held if the table changes.
        unsafe {
            let Some(fetched) = &self.fetched else {
                let found = self.run.decode(&self.table, self.copies);
                let step = self.retire(
                    found,
                    #[inline(always)]
                    || self.run.title(),
                    Entry::gated_for,
                );
                return self.finish(step, consume, convert);
            };
            let wc = fetched.wc(self.copies);
            let Some(found) = verbs::decode(&self.table, wc) else { return Step::Unresolved };
            let step = self.retire(
                found,
                #[inline(always)]
                || verbs::receive_cqe(wc),
                Entry::gated_for,
            );
            self.finish(step, consume, convert)
        }
    }

    /// Finds the QP of a CQE that is not at its first choice in the table, and copies out the data that
    /// is inside the CQE. Gives the QP's entry and how a plain CQE would differ from what that expects,
    /// if it is a success.
    ///
    /// # Safety
    /// The CQE must be ready and unreleased.
    #[inline(never)]
    unsafe fn make_plain(&self, cqe: CqeRef) -> Option<(&Entry, u64)> {
        let tail = cqe.tail();
        hw::from_device_barrier();
        let entry = self.table.get(tail.qpn())?;
        let diff = (tail::bits(tail) ^ self.phase ^ entry.expected) & !tail::FORMAT;
        let is_success =
            entry.is_sent(diff) || entry.is_received(diff) || entry.is_other_receive(diff);
        let is_placed = is_success
            && match tail.op_own.format() {
                CqeFormat::Plain => true,
                CqeFormat::Compressed => false,
                // SAFETY: passed on to the caller.
                _ => unsafe { self.scatter(entry, entry.gated(), cqe) },
            };
        is_placed.then_some((entry, diff))
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.shared.close();
    }
}
