//! The poll loop: one path for the successes of every SQ, RQ and SRQ.
//!
//! A CQE, a mini CQE or a work completion is first [decoded](Success), and the same step then
//! retires the request that any of them names. Whatever is not a success is left to
//! [`resolve`](super::resolve).
//!
//! The loop is inlined into its caller, and calls the handler from one place so that the handler is
//! inlined too. No call lies between finding a slot and retiring it, since the compiler would keep
//! all that lives across such a call on the stack.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::convert::identity;
use std::mem;
use std::sync::Arc;

use mlx5_hwdefs::doorbell::CQ_INDEX_MASK;
use mlx5_hwdefs::{Be32, Cqe, CqeOpcode, OpOwn};

use super::compression::Run;
use super::control::{Flush, SlowPath};
use super::retire::{Step, Success};
use super::slot::SLOT_BYTES;
use super::table::{CqeKind, QpEntry, QpTable, tail};
use super::verbs::WcBatch;
use super::{Clock, Completion, CqShared, CqSpace, CqeTrace, Source, Tracer, verbs};
use crate::hw::{self, CqRing, CqeRef, DoorbellRecord};
use crate::util::cold;

pub(crate) struct Poller {
    /// The consumer index. Buffered CQEs count as consumed here.
    pub(super) index: u64,
    /// The entry at the consumer index, and the owner bit that the entry has once it is written.
    next: CqeRef,
    pub(super) phase: u64,
    /// The end of the batch. The loop reads the ring up to this entry, which is `next` while the
    /// loop must not read the ring.
    end: CqeRef,
    /// The size of a batch: a power of two that divides the ring, so that no batch crosses the
    /// ring's end.
    batch: u64,
    /// On verbs, this ring stays empty.
    pub(super) ring: CqRing,
    pub(super) table: QpTable,
    /// The requests that have returned a credit, less the CQEs consumed.
    pub(super) credit_bias: Cell<u64>,
    /// Absent on verbs.
    record: Option<DoorbellRecord>,
    pub(crate) shared: Arc<CqShared>,
    /// The number of mini CQEs or work completions that have been copied out and not yet consumed.
    pub(super) buffered: usize,
    /// The loop takes buffered CQEs while there are more than this: 0, or `usize::MAX` to keep the
    /// loop from them.
    buffered_limit: usize,
    pub(super) run: Run,
    /// Present on verbs.
    pub(super) fetched: Option<Box<WcBatch>>,
    /// The flush that the poller has read, and the CQ index at which it is due.
    pub(super) flush: Option<(u64, Flush)>,
    /// Where [`Poller::resolve`] leaves its result. If `resolve` returned the result, every
    /// completion would be built on the stack, and not in registers.
    pub(super) resolved: Option<Completion>,
    pub(crate) unmatched: u64,
    pub(super) clock: Option<Clock>,
    pub(super) tracer: Option<Tracer<CqeTrace>>,
    /// The index after the last CQE that a tracer has been shown.
    pub(super) traced: u64,
}

// SAFETY: `next` points into the ring, which may be sent.
unsafe impl Send for Poller {}

impl Poller {
    /// `batch` is the most CQEs to read before the doorbell record is updated.
    pub(crate) fn new(
        shared: Arc<CqShared>,
        record: Option<DoorbellRecord>,
        batch: u32,
        clock: Option<Clock>,
    ) -> Self {
        let (ring, fetched) = match &shared.source {
            Source::Ring { ring, .. } => (*ring, None),
            Source::Verbs(cq) => (CqRing::empty(), Some(WcBatch::new(cq.clone()))),
        };
        shared.set_slow_path(SlowPath::TIMESTAMPS, clock.is_some());
        let mut poller = Self {
            index: 0,
            next: ring.entry(0),
            phase: 0,
            end: ring.entry(0),
            batch: 1 << batch.clamp(1, ring.entries()).ilog2(),
            ring,
            table: QpTable::with_capacity(QpTable::INITIAL_CAPACITY, shared.empty_queue()),
            credit_bias: 0.into(),
            record,
            buffered: 0,
            buffered_limit: usize::MAX,
            run: if shared.is_compressed() { Run::for_ring(ring) } else { Run::default() },
            shared,
            fetched,
            flush: None,
            resolved: None,
            unmatched: 0,
            clock,
            tracer: None,
            traced: 0,
        };
        poller.seek();
        poller
    }

    /// The CQEs that have been consumed, mini CQEs and work completions included.
    #[inline(always)]
    pub(crate) fn consumed(&self) -> u64 {
        self.index - self.buffered as u64
    }

    pub(crate) fn entry_bytes(&self) -> usize {
        self.ring.entry_bytes()
    }

    pub(crate) fn set_tracer(&mut self, tracer: Option<Tracer<CqeTrace>>) {
        self.shared.set_slow_path(SlowPath::TRACE, tracer.is_some());
        self.end_batch();
        self.tracer = tracer;
    }

    /// Whether a poll would certainly find nothing.
    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.next != self.end
            && (u64::from(self.next.op_own().0) ^ self.phase) & tail::OWNER != 0
            && self.shared.slow_path().is_empty()
    }

    /// Passes up to `max` completions through `convert` to `handle`, or until `handle` fails, and
    /// returns their number. Each kind of CQE has a call of `convert` of its own, in which the
    /// fields that the kind fixes fold away.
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

    /// Returns the next of the `wanted` completions that are left of a poll for `max`.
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
            } else if self.buffered > self.buffered_limit {
                match self.retire_buffered(convert) {
                    Step::Consumed(completion) | Step::Earlier(completion) => {
                        return Some(completion);
                    }
                    Step::Hidden => {}
                    Step::Unresolved => break,
                }
            } else if !self.next_batch(wanted, wanted != max)? {
                break;
            }
        }
        cold();
        self.resolve(wanted);
        Some(convert(self.resolved.take()?))
    }

    /// Has `consume` move past the CQE if the step consumed it, and only then converts the
    /// completion, which may panic.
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
        // SAFETY: the entry is read only if it is before the end of the batch, which ends with the
        // ring.
        self.next = unsafe { self.ring.step(self.next, 1) };
        self.index += 1;
    }

    /// Opens the next batch of the ring or of buffered CQEs. Returns whether the loop may take it,
    /// or `None` if the poll is over. `has_some` tells whether the poll has yielded a completion.
    #[inline(always)]
    fn next_batch(&mut self, wanted: usize, has_some: bool) -> Option<bool> {
        match &self.fetched {
            None => Some(self.next_ring_batch()),
            // The provider had no more a moment ago.
            Some(fetched) if has_some && fetched.was_short() && self.buffered == 0 => None,
            Some(_) => self.next_verbs_batch(wanted),
        }
    }

    #[inline(never)]
    fn next_verbs_batch(&mut self, wanted: usize) -> Option<bool> {
        self.fetch(wanted);
        // The flags are read after the fetch, since a control message that a completion depends on
        // was sent before that completion.
        if self.shared.slow_path().bits() != SlowPath::VERBS.bits() {
            return Some(false);
        }
        if self.buffered == 0 {
            return None;
        }
        self.buffered_limit = 0;
        Some(true)
    }

    #[inline(never)]
    fn next_ring_batch(&mut self) -> bool {
        if self.index != self.shared.space.consumed() {
            self.release();
        }
        self.seek();
        self.next != self.end || self.resume_run()
    }

    /// On verbs, takes up to `wanted` work completions from the provider if none is left.
    #[inline(always)]
    pub(super) fn fetch(&mut self, wanted: usize) {
        if self.buffered == 0
            && let Some(fetched) = &mut self.fetched
            && let count @ 1.. = fetched.fill(wanted)
        {
            (self.buffered, self.index) = (count, self.index + count as u64);
        }
    }

    /// Opens the compressed run that starts at the next entry, which is ready. Returns whether a
    /// run starts there.
    #[inline(never)]
    fn enter_run(&mut self) -> bool {
        let is_run = self.open_run();
        // The run's slots may be in use again before the poll ends, and a small ring cannot hold
        // both the run and their new CQEs.
        if self.batch < CqSpace::BATCH.into() {
            self.release();
        }
        self.resume_run();
        is_run
    }

    /// Copies the compressed run at the next entry, which is ready, out of the ring. Returns
    /// whether a run starts there.
    #[inline(always)]
    pub(super) fn open_run(&mut self) -> bool {
        // SAFETY: the entry is ready.
        self.buffered = unsafe { self.run.open(self.ring, self.index) };
        self.index += self.buffered as u64;
        self.end_batch();
        self.buffered != 0
    }

    /// Lets the loop take the rest of the open run, unless that needs the slow path. Returns
    /// whether the loop may.
    #[inline(always)]
    fn resume_run(&mut self) -> bool {
        let may = self.buffered != 0
            && self.shared.slow_path().is_empty()
            && self.run.find_qp(&self.table);
        self.buffered_limit = if may { 0 } else { usize::MAX };
        may
    }

    /// Keeps the loop from the ring and the buffered CQEs until the next [`Poller::next_batch`].
    #[inline(always)]
    pub(super) fn end_batch(&mut self) {
        (self.end, self.buffered_limit) = (self.next, usize::MAX);
    }

    /// Finds the entry at the consumer index, and the end of its batch.
    #[inline(always)]
    pub(super) fn seek(&mut self) {
        (self.next, self.phase) = (self.ring.entry(self.index), self.ring.phase(self.index).into());
        let is_next = self.buffered == 0 && self.shared.slow_path().is_empty();
        let cqes = if is_next { self.batch - (self.index & (self.batch - 1)) } else { 0 };
        // SAFETY: a batch ends with the ring or before it.
        self.end = unsafe { self.ring.step(self.next, cqes as isize) };
    }

    /// Tells the device and the other threads of the entries and the credits that are free again.
    #[inline(always)]
    pub(super) fn release(&self) {
        let Self { index, record, .. } = *self;
        let returned = self.consumed().wrapping_add(self.credit_bias.get());
        // The index is published before the device can reuse an entry, so that `CqShared::produced`
        // can tell when the device has.
        self.shared.space.publish(index, returned);
        if let Some(record) = record {
            hw::to_device_barrier();
            record.release(Be32::new(index as u32 & CQ_INDEX_MASK));
        }
    }

    /// As [`Poller::release`], out of line, for the rare paths of a poll.
    #[cold]
    #[inline(never)]
    fn release_early(&self) {
        self.release();
    }

    #[inline(always)]
    pub(super) fn add_credits(&self, credits: u64) {
        self.credit_bias.set(self.credit_bias.get().wrapping_add(credits));
    }

    /// Retires the request that the ring's next entry names, or returns `None` if the entry is not
    /// written.
    #[inline(always)]
    fn retire_next<V>(&mut self, convert: &mut impl FnMut(Completion) -> V) -> Option<Step<V>> {
        let cqe = self.next;
        let bits = tail::bits(cqe.tail()) ^ self.phase;
        if bits & tail::OWNER != 0 {
            return None;
        }
        hw::from_device_barrier();
        let mut entry = self.table.bucket(bits);
        // If the CQE is this QP's, the difference holds only the counter and, for a receive, the
        // opcode.
        let mut diff = bits ^ entry.expected;
        loop {
            // Each kind has a call of its own, so that the compiler joins no paths before the
            // handler.
            // SAFETY: the owner bit and the opcode show that the device has written the entry.
            unsafe {
                if entry.is_sent(diff) {
                    let step = self.retire_plain(cqe, entry, CqeKind::Sent, diff);
                    return Some(self.finish(step, Self::advance, convert));
                } else if entry.is_received(diff) {
                    let step = self.retire_plain(cqe, entry, CqeKind::Received, diff);
                    return Some(self.finish(step, Self::advance, convert));
                } else if entry.is_other_receive(diff) {
                    let step = self.retire_plain(cqe, entry, CqeKind::OtherReceive, diff);
                    return Some(self.finish(step, Self::advance, convert));
                } else if OpOwn(diff as u8).opcode() == CqeOpcode::INVALID {
                    return None;
                } else if diff & tail::FORMAT != tail::FORMAT
                    && let Some(plain) = self.locate_and_scatter(cqe)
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
    unsafe fn retire_plain(&self, cqe: CqeRef, entry: &QpEntry, kind: CqeKind, diff: u64) -> Step {
        let offset = (diff >> (tail::COUNTER_SHIFT - SLOT_BYTES.ilog2())) as usize;
        // SAFETY: passed on to the caller.
        unsafe {
            let found = Success { entry, kind, offset, bytes: cqe.load().byte_cnt.get() };
            let op_own = kind.op_own(OpOwn(diff as u8));
            self.retire(
                found,
                #[inline(always)]
                || Cqe { op_own, ..cqe.load() },
                QpEntry::fast_path_for,
            )
        }
    }

    /// Retires the request that the next mini CQE or work completion names.
    #[inline(always)]
    fn retire_buffered<V>(&mut self, convert: &mut impl FnMut(Completion) -> V) -> Step<V> {
        let consume = |this: &mut Self| this.buffered -= 1;
        // SAFETY: a CQE is buffered, and it comes from the device. A change of the table ends the
        // batch.
        unsafe {
            let Some(fetched) = &self.fetched else {
                let found = self.run.decode(&self.table, self.buffered);
                let step = self.retire(
                    found,
                    #[inline(always)]
                    || self.run.title(),
                    QpEntry::fast_path_for,
                );
                return self.finish(step, consume, convert);
            };
            let wc = fetched.wc(self.buffered);
            let Some(found) = verbs::decode(&self.table, wc) else { return Step::Unresolved };
            let step = self.retire(
                found,
                #[inline(always)]
                || verbs::receive_cqe(wc),
                QpEntry::fast_path_for,
            );
            self.finish(step, consume, convert)
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.shared.close();
    }
}
