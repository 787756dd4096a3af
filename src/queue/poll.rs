//! The poll loop: one path for the successes of every SQ, RQ and SRQ.
//!
//! A CQE, a mini CQE or a work completion is first [decoded](Found), and the same step then retires for
//! any of them. Whatever is not a success is left to [`resolve`](super::resolve).
//!
//! The loop is inlined into its caller, and calls the handler from one place so that the handler is
//! inlined too. No call lies between finding a slot and retiring it, since the compiler would keep all
//! that lives across such a call on the stack.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem;
use std::sync::Arc;

use mlx5_hwdefs::doorbell::CQ_INDEX_MASK;
use mlx5_hwdefs::{Be32, CqeFormat, CqeOpcode, OpOwn};

use super::compression::Run;
use super::control::{Flush, SlowPath};
use super::retire::Outstanding;
use super::slot::SLOT_BYTES;
use super::table::{Entry, Kind, Table, tail};
use super::verbs::Fetched;
use super::{Clock, CqShared, CqSpace, Source};
use crate::completion::Arrival;
use crate::dma::{CqRing, CqeRef, DoorbellRecord};
use crate::hint::cold;
use crate::trace::Tracer;
use crate::{Completion, CqeTrace, mmio};

pub(crate) struct Poller {
    /// The consumer index. It counts what has been copied out as consumed.
    pub(super) index: u64,
    /// The entry at that index, and the owner bit that it has once it is written.
    next: CqeRef,
    phase: usize,
    /// The index up to which CQEs may be read before the device hears of it.
    batch_end: u64,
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
    pub(super) run: Run,
    pub(super) fetched: Fetched,
    /// The control message in hand, and the CQ index at which it is due.
    pub(super) flush: Option<(u64, Flush)>,
    pub(crate) unmatched: u64,
    pub(super) clock: Option<Clock>,
    pub(super) tracer: Option<Tracer<CqeTrace>>,
}

// SAFETY: `next` points into the ring, which may be sent.
unsafe impl Send for Poller {}

/// A success, and the QP that it is of.
pub(super) struct Found<'p> {
    pub(super) entry: &'p Entry,
    pub(super) kind: Kind,
    /// The WQE counter times [`SLOT_BYTES`], plus anything below that or far above.
    pub(super) offset: usize,
    /// These two mean something only for a receive.
    pub(super) bytes: u32,
    pub(super) arrival: Arrival,
}

impl Found<'_> {
    /// # Safety
    /// The success must come from the device.
    #[inline(always)]
    unsafe fn received(self, queue: Outstanding<'_>, is_write: bool) -> Option<Completion> {
        let Self { entry, offset, bytes, arrival, .. } = self;
        let len = bytes.checked_sub(entry.grh_bytes)?;
        let (placed, grh_bytes) = if is_write { (0, 0) } else { (bytes, entry.grh_bytes) };
        // SAFETY: passed on to the caller.
        let (id, buffer) = unsafe { queue.receive(offset)?.received(placed, grh_bytes) }?;
        Some(Completion::received(id, entry.qpn, len, is_write, arrival, buffer))
    }
}

/// What retiring for a CQE came to.
pub(super) enum Step {
    Consumed(Completion),
    /// It is consumed, and only freed slots.
    Hidden,
    /// It retired a request before its own, and must be looked at again.
    Earlier(Completion),
    /// Nothing has changed.
    Unresolved,
}

impl Poller {
    /// `batch` is the most CQEs to read before the device hears of it.
    pub(crate) fn new(
        shared: Arc<CqShared>,
        record: Option<DoorbellRecord>,
        batch: u32,
        clock: Option<Clock>,
    ) -> Self {
        let (ring, fetched) = match shared.source {
            Source::Ring { ring, .. } => (ring, Fetched::default()),
            Source::Verbs(_) => (CqRing::empty(), Fetched::with_room()),
        };
        shared.set_slow_path(SlowPath::TIMESTAMPS, clock.is_some());
        let mut poller = Self {
            index: 0,
            next: ring.entry(0),
            phase: 0,
            batch_end: 0,
            batch: 1 << batch.clamp(1, ring.entries()).ilog2(),
            ring,
            table: Table::with_room_for(Table::FIRST_ROOM, shared.closed_queue()),
            credit_bias: 0.into(),
            record,
            copies: 0,
            run: if shared.is_compressed() { Run::for_ring(ring) } else { Run::default() },
            shared,
            fetched,
            flush: None,
            unmatched: 0,
            clock,
            tracer: None,
        };
        poller.seek();
        poller
    }

    /// The CQEs that have been consumed, mini CQEs and work completions included.
    pub(crate) fn consumed(&self) -> u64 {
        self.index - self.copies as u64
    }

    pub(crate) fn entry_bytes(&self) -> usize {
        self.ring.entry_bytes()
    }

    pub(crate) fn set_tracer(&mut self, tracer: Option<Tracer<CqeTrace>>) {
        self.shared.set_slow_path(SlowPath::TRACE, tracer.is_some());
        self.tracer = tracer;
    }

    #[inline(always)]
    fn reads_only_the_ring(&self) -> bool {
        self.shared.slow_path().bits() | self.copies as u64 == 0
    }

    #[inline(always)]
    fn is_next_unwritten(&self) -> bool {
        (usize::from(self.next.op_own().0) ^ self.phase) & 1 != 0
    }

    /// Whether a poll would certainly find nothing.
    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.is_next_unwritten() && self.reads_only_the_ring()
    }

    /// Passes up to `max` completions to `handle`, or until that fails, and gives their number.
    #[inline(always)]
    pub(crate) fn poll<E>(
        &mut self,
        max: usize,
        mut handle: impl FnMut(Completion) -> Result<(), E>,
    ) -> Result<usize, E> {
        /// Closes the batch if the handler panics. It is small enough to stay in registers.
        struct Unread<'p>(&'p mut Poller, usize, usize);

        impl Drop for Unread<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.close_in_panic(self.1, self.2);
            }
        }

        let max = max.min(CqSpace::BATCH as usize);
        let mut batch =
            Batch { state: State::Closed, cqe: self.next, cqes: 0, copies: 0, wanted: max };
        while let Some(completion) = batch.next(self) {
            let unread = Unread(self, batch.cqes, batch.copies);
            let result = handle(completion);
            mem::forget(unread);
            if let Err(error) = result {
                batch.close(self);
                return Err(error);
            }
        }
        Ok(max - batch.wanted)
    }

    #[cold]
    #[inline(never)]
    fn close_in_panic(&mut self, cqes: usize, copies: usize) {
        self.index -= cqes as u64;
        self.copies += copies;
        self.seek();
        self.release();
    }

    /// Finds the entry at the consumer index, and the end of its batch.
    #[inline(always)]
    pub(super) fn seek(&mut self) {
        (self.next, self.phase) = (self.ring.entry(self.index), self.ring.phase(self.index).into());
        self.batch_end = (self.index | (self.batch - 1)) + 1;
    }

    /// Tells the device and the other threads of the entries and the credits that are free again.
    #[inline(always)]
    pub(super) fn release(&self) {
        self.release_with(self.copies as u64);
    }

    #[inline(always)]
    fn release_with(&self, copies: u64) {
        let returned = (self.index - copies).wrapping_add(self.credit_bias.get());
        // Before the device can reuse an entry, so that `CqShared::produced` can tell when it has.
        self.shared.space.publish(self.index, returned);
        if let Some(record) = self.record {
            mmio::to_device_barrier();
            record.release(Be32::new(self.index as u32 & CQ_INDEX_MASK));
        }
    }

    #[inline(always)]
    pub(super) fn add_credits(&self, credits: u64) {
        self.credit_bias.set(self.credit_bias.get().wrapping_add(credits));
    }

    /// Decodes an entry of the ring if it is a success. Otherwise gives whether it is written.
    #[inline(always)]
    fn decode(&self, cqe: CqeRef) -> Result<Found<'_>, bool> {
        let bits = tail::bits(cqe.tail());
        let mut entry = self.table.first_choice(bits);
        // What is left of a match is the counter, and for a receive the opcode.
        // SAFETY: the phase is 0 or 1.
        let mut diff = bits ^ unsafe { entry.expected.get_unchecked(self.phase) };
        mmio::from_device_barrier();
        // SAFETY, for each use of the CQE below: the entry is ready.
        let kind = match entry.plain_kind(diff) {
            Some(Kind::Sent) => return Ok(unsafe { entry.found_at(Kind::Sent, diff, cqe) }),
            Some(_) => return Ok(unsafe { entry.found_at(Kind::Received, diff, cqe) }),
            None if diff & tail::OWNER != 0 => return Err(false),
            None => match entry.kind(diff) {
                Some(kind) => kind,
                None if OpOwn(diff as u8).opcode() == CqeOpcode::INVALID => return Err(false),
                None => {
                    // SAFETY: the entry is ready.
                    (entry, diff) = unsafe { self.make_plain(cqe) }.ok_or(true)?;
                    entry.kind(diff).ok_or(true)?
                }
            },
        };
        Ok(unsafe { entry.found_at(kind, diff, cqe) })
    }

    /// Finds the QP of a CQE that is not at its first choice in the table, and copies out the data that
    /// is inside the CQE. Gives the QP's entry, and how a plain CQE would differ from what that expects.
    ///
    /// # Safety
    /// The CQE must be ready and unreleased.
    #[inline(never)]
    unsafe fn make_plain(&self, cqe: CqeRef) -> Option<(&Entry, u64)> {
        let tail = cqe.tail();
        mmio::from_device_barrier();
        let entry = self.table.get(tail.qpn())?;
        let diff = tail::bits(tail) ^ entry.expected[self.phase & 1];
        match tail.op_own.format() {
            CqeFormat::Plain => Some((entry, diff)),
            CqeFormat::Compressed => None,
            // SAFETY: passed on to the caller.
            _ => unsafe { self.scatter(entry, entry.gated(), cqe) }
                .then_some((entry, diff & !tail::FORMAT)),
        }
    }

    /// Copies the data inside a CQE to the memory of its request. Gives whether it did.
    ///
    /// # Safety
    /// The CQE must be ready and unreleased, and be one of this QP.
    #[inline(always)]
    pub(super) unsafe fn scatter(
        &self,
        entry: &Entry,
        [sq, rq]: [Outstanding<'_>; 2],
        cqe: CqeRef,
    ) -> bool {
        // SAFETY: passed on to the caller.
        let whole = unsafe { cqe.load() };
        let (opcode, counter) = (whole.op_own.opcode(), whole.wqe_counter.get());
        let offset = usize::from(counter) * SLOT_BYTES;
        let (named, len) = match opcode {
            CqeOpcode::REQ => match sq.send(offset).map(|named| (named, named.metadata())) {
                Some((named, request)) if request.operation.fills() => (named, request.len),
                other => return other.is_some(),
            },
            CqeOpcode::RESP_WRITE_IMM => return true,
            _ => match rq.receive(offset).filter(|_| opcode.is_receive() && entry.holds(counter)) {
                Some(named) => (named, whole.byte_cnt.get()),
                None => return false,
            },
        };
        // SAFETY: passed on to the caller. The request is one that the device fills.
        unsafe {
            let data = self.ring.scattered(cqe, whole.op_own.format()).get(..len as usize);
            data.is_some_and(|data| named.scatter(data))
        }
    }

    /// Retires the request that a success names, or first an earlier one that must give a completion.
    /// `queue` chooses the QP's queue for a kind of CQE.
    ///
    /// # Safety
    /// The success must come from the device.
    #[inline(always)]
    pub(super) unsafe fn retire<'p>(
        &self,
        found: Found<'p>,
        queue: impl Fn(&'p Entry, Kind) -> Outstanding<'p>,
    ) -> Step {
        let Found { entry, kind, offset, arrival, .. } = found;
        match kind {
            // SAFETY: passed on to the caller.
            Kind::Received => unsafe { found.received(queue(entry, kind), false) }
                .map_or(Step::Unresolved, Step::Consumed),
            Kind::OtherReceive => {
                // SAFETY: passed on to the caller.
                let received = unsafe { found.received(queue(entry, kind), arrival.is_write()) };
                let Some(completion) = received else { return Step::Unresolved };
                self.add_credits(u64::from(entry.lacks_credits).wrapping_neg());
                Step::Consumed(completion)
            }
            Kind::Sent => {
                let Some(named) = queue(entry, kind).send(offset) else { return Step::Unresolved };
                if !named.is_oldest() {
                    // Those before it succeeded, or the device would have written a CQE for them.
                    let earlier = named.earlier();
                    self.add_credits(
                        earlier.map_or(named.skipped(), |earlier| earlier.skipped() + 1),
                    );
                    if let Some(earlier) = earlier {
                        // SAFETY: a send queue runs in order, and nothing before this gives a completion.
                        return Step::Earlier(unsafe { earlier.sent(entry.number()) });
                    }
                }
                // SAFETY: as above.
                unsafe { named.sent_unless_quiet(entry.number()) }
                    .map_or(Step::Hidden, Step::Consumed)
            }
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.shared.close();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Closed,
    Ring,
    Copies,
}

/// The state of one poll. It takes several CQEs at a time and counts them as consumed, and gives back
/// those that it did not read when it closes. No call may get its address, or it would leave the registers.
struct Batch {
    state: State,
    /// The next of `cqes` entries of the ring.
    cqe: CqeRef,
    cqes: usize,
    /// Or else the mini CQEs or work completions that are left of the batch.
    copies: usize,
    /// The completions that the caller wants beyond those.
    wanted: usize,
}

impl Batch {
    /// The batch is closed once this gives `None`.
    #[inline(always)]
    fn next(&mut self, poller: &mut Poller) -> Option<Completion> {
        loop {
            let found = if self.cqes != 0 {
                let cqe = self.cqe;
                // SAFETY: it is read only if the batch, which ends with the ring, has more.
                (self.cqe, self.cqes) = (unsafe { poller.ring.step(cqe, 1) }, self.cqes - 1);
                match poller.decode(cqe) {
                    Ok(found) => found,
                    Err(is_written) => {
                        (self.cqe, self.cqes) = (cqe, self.cqes + 1);
                        self.close_ring(poller);
                        match is_written {
                            false if poller.reads_only_the_ring() => return None,
                            true if poller.reads_only_the_ring() && poller.open_run() => continue,
                            _ => break,
                        }
                    }
                }
            } else if self.copies != 0 {
                let left = poller.copies + self.copies;
                // SAFETY: `take_copies` took them, and the table changes only while no batch is open.
                let found = unsafe {
                    match poller.record {
                        Some(_) => Some(poller.run.decode(&poller.table, left)),
                        None => poller.fetched.decode(&poller.table, left),
                    }
                };
                let Some(found) = found else { break };
                self.copies -= 1;
                found
            } else {
                self.close(poller);
                if self.wanted == 0 {
                    return None;
                } else if poller.reads_only_the_ring() {
                    if poller.is_next_unwritten() {
                        return None;
                    }
                    let cqes = self.wanted.min((poller.batch_end - poller.index) as usize);
                    (self.state, self.cqe, self.cqes) = (State::Ring, poller.next, cqes);
                    poller.index += cqes as u64;
                    self.wanted -= cqes;
                } else {
                    let Some(copies) = poller.take_copies(self.wanted) else { break };
                    if copies == 0 {
                        return None;
                    }
                    (self.state, self.copies) = (State::Copies, copies);
                    self.wanted -= copies;
                }
                continue;
            };
            // SAFETY: it comes from the device.
            match unsafe { poller.retire(found, Entry::gated_for) } {
                Step::Consumed(completion) => return Some(completion),
                Step::Hidden => self.wanted += 1,
                Step::Earlier(completion) => {
                    self.put_back(poller);
                    return Some(completion);
                }
                Step::Unresolved => {
                    cold();
                    self.put_back(poller);
                    self.wanted += 1;
                    break;
                }
            }
        }
        self.close(poller);
        let completion = poller.resolve(self.wanted)?;
        self.wanted -= 1;
        Some(completion)
    }

    /// Makes the CQE that was just decoded the next again, and the batch one shorter for it.
    #[inline(always)]
    fn put_back(&mut self, poller: &mut Poller) {
        if self.state == State::Ring {
            // SAFETY: that entry is in the ring.
            self.cqe = unsafe { poller.ring.step(self.cqe, -1) };
            poller.index -= 1;
        } else {
            poller.copies += 1;
        }
    }

    #[inline(always)]
    fn close(&mut self, poller: &mut Poller) {
        match self.state {
            State::Closed => {}
            State::Ring => self.close_ring(poller),
            State::Copies => {
                self.wanted += self.copies;
                poller.copies += mem::take(&mut self.copies);
                self.state = State::Closed;
                poller.release();
            }
        }
    }

    #[inline(always)]
    fn close_ring(&mut self, poller: &mut Poller) {
        self.wanted += self.cqes;
        poller.index -= mem::take(&mut self.cqes) as u64;
        (self.state, poller.next) = (State::Closed, self.cqe);
        if poller.index == poller.batch_end {
            poller.seek();
        }
        poller.release_with(0);
    }
}

impl Poller {
    /// Takes up to `wanted` mini CQEs or work completions for a batch, and gives their number. Gives
    /// `None` if the loop cannot handle what is next.
    #[inline(never)]
    fn take_copies(&mut self, wanted: usize) -> Option<usize> {
        self.fetch(wanted);
        // After that: a control message that a completion depends on was sent before it.
        let is_usual = match self.record {
            Some(_) => {
                self.shared.slow_path().is_empty() && self.copies != 0 && self.run.aim(&self.table)
            }
            None => self.shared.slow_path().bits() == SlowPath::VERBS.bits(),
        };
        let count = Some(wanted.min(self.copies)).filter(|_| is_usual)?;
        self.copies -= count;
        Some(count)
    }

    /// On verbs, takes up to `wanted` work completions from the provider if none is left.
    #[inline(always)]
    pub(super) fn fetch(&mut self, wanted: usize) {
        if let Some(cq) = self.shared.verbs().filter(|_| self.copies == 0) {
            self.copies = self.fetched.fill(cq, wanted);
            self.index += self.copies as u64;
        }
    }

    /// Takes the next compressed run out of the ring, if the next entry, which is ready, opens one.
    /// Gives whether it did.
    #[inline(never)]
    pub(super) fn open_run(&mut self) -> bool {
        // SAFETY: the entry is ready.
        self.copies = unsafe { self.run.open(self.ring, self.index) };
        self.index += self.copies as u64;
        self.seek();
        self.copies != 0
    }
}
