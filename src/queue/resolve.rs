//! The slow path of a poll: errors, control messages, tracing and timestamps.

#![allow(unsafe_code)]

use mlx5_hwdefs::{Cqe, CqeFormat, CqeOpcode, Syndrome};

use super::control::{Flush, Message, SlowPath};
use super::retire::PolledQueue;
use super::retire::{Step, Success};
use super::slot::SLOT_BYTES;
use super::table::{CqeKind, QpEntry};
use super::{Completion, CqeTrace, Direction, Poller, verbs};
use crate::error::GENERAL;

/// A syndrome and a vendor syndrome.
pub(super) type Cause = (Syndrome, u8);

const TOO_LONG: Cause = (Syndrome::LOCAL_LENGTH, 0);
/// A page fault has used up an SRQ's entry. The QP goes on, and the message comes again.
const PAGE_FAULT: Cause = (Syndrome::REMOTE_ABORTED, 0x93);

impl Poller {
    #[inline(never)]
    pub(super) fn resolve(&mut self, wanted: usize) {
        self.resolved = self.next_of_any_kind(wanted);
    }

    /// Returns the next completion. On verbs, the poller takes up to `wanted` work completions from
    /// the provider at a time.
    fn next_of_any_kind(&mut self, wanted: usize) -> Option<Completion> {
        // The loop is bounded, in case the device never stops writing CQEs that yield nothing.
        for _ in 0..=2 * self.shared.space.capacity + u64::from(self.ring.entries()) {
            // The CQE is checked first, since any control message that it depends on was sent
            // before it was written.
            let (is_ready, is_attaching) = (self.has_next(wanted), self.shared.is_attaching());
            if self.read_messages() {
                return self.flush_one();
            } else if !is_ready {
                // `is_idle` needs an open batch.
                if self.fetched.is_none() {
                    self.seek();
                }
                return None;
            }
            self.trace_next();
            let (step, stamp) = match &self.fetched {
                Some(fetched) => {
                    let (wc, stamp) = fetched.get(self.buffered);
                    (self.retire_wc(wc), stamp)
                }
                None => {
                    let cqe = self.next_cqe();
                    (self.retire_cqe(&cqe, is_attaching), cqe.timestamp.get())
                }
            };
            let mut completion = match step {
                Step::Earlier(completion) => {
                    self.release();
                    return Some(completion);
                }
                Step::Consumed(completion) => Some(completion),
                Step::Hidden => None,
                Step::Unresolved if is_attaching => return None,
                Step::Unresolved => {
                    self.unmatched += 1;
                    self.add_credits(u64::MAX);
                    None
                }
            };
            self.consume();
            if let Some((clock, completion)) = self.clock.as_mut().zip(completion.as_mut()) {
                clock.stamp(completion, stamp);
            }
            if completion.is_some() {
                return completion;
            }
        }
        None
    }

    /// Shows the tracer the next CQE, once. Nothing has been retired yet, so a panic loses nothing.
    fn trace_next(&mut self) {
        if self.tracer.is_none() || self.traced > self.consumed() {
            return;
        }
        self.traced = self.consumed() + 1;
        let cqe = match &self.fetched {
            Some(fetched) => verbs::as_cqe(fetched.get(self.buffered).0),
            None => self.next_cqe(),
        };
        self.tracer.iter_mut().for_each(|tracer| tracer(&CqeTrace(cqe)));
    }

    /// Moves past the next CQE, outside the poll loop.
    pub(super) fn consume(&mut self) {
        match self.buffered {
            0 => self.index += 1,
            _ => self.buffered -= 1,
        }
        self.end_batch();
        self.release();
    }

    /// Starts a new poller after the CQEs that verbs has polled.
    pub(crate) fn start_at(&mut self, index: u64) {
        self.index = index;
        self.end_batch();
        self.release();
    }

    #[cfg(test)]
    pub(crate) fn table_capacity(&self) -> usize {
        self.table.capacity()
    }

    /// Whether a poll would find work.
    pub(crate) fn is_ready(&mut self) -> bool {
        self.has_next(1) || self.read_messages()
    }

    fn has_next(&mut self, wanted: usize) -> bool {
        self.fetch(wanted);
        self.buffered != 0 || self.ring.is_ready(self.index)
    }

    /// The next CQE, which must be ready.
    pub(super) fn next_cqe(&mut self) -> Cqe {
        match self.buffered != 0 || self.shared.is_compressed() && self.open_run() {
            true => self.run.expand(self.buffered),
            // SAFETY: the entry is ready, and not yet released.
            false => unsafe { self.ring.load(self.index) },
        }
    }

    /// The Ethernet RQ, if a receive's CQE with an unknown number can only be that queue's.
    ///
    /// A frame has its rule's flow tag for a number, which is 0 in our rules. An error has the RQ's
    /// own number, which verbs does not tell, but every other queue is known by its number.
    pub(super) fn frames(&self, is_error: bool) -> Option<&QpEntry> {
        self.table.frames().filter(|_| is_error || self.shared.takes_only_frames())
    }

    /// `is_attaching` tells whether the CQE may be that of a queue that is not in the table yet.
    pub(super) fn retire_cqe(&self, cqe: &Cqe, is_attaching: bool) -> Step {
        let (counter, opcode, format) =
            (cqe.wqe_counter.get(), cqe.op_own.opcode(), cqe.op_own.format());
        let direction = match opcode {
            CqeOpcode::REQ | CqeOpcode::REQ_ERR => Direction::Send,
            _ if opcode.is_receive() || opcode.is_error() => Direction::Recv,
            _ => return Step::Unresolved,
        };
        let is_frame = direction == Direction::Recv && !is_attaching;
        let frames = || self.frames(opcode.is_error()).filter(|_| is_frame);
        let Some(entry) = self.table.find(cqe.qpn(), direction).or_else(frames) else {
            return Step::Unresolved;
        };
        if let Some(error) = cqe.error() {
            return self.failed(entry, direction, counter, (error.syndrome, error.vendor_syndrome));
        } else if format == CqeFormat::Compressed {
            return Step::Unresolved;
        }
        if format != CqeFormat::Plain
            // SAFETY: a run has only plain CQEs, so this one is in the ring. The CQE is this QP's.
            && !unsafe { self.scatter(entry, entry.queues(), self.ring.entry(self.index)) }
        {
            return self.fail(entry, direction, Some(counter), TOO_LONG);
        }
        let (kind, offset) = (CqeKind::any(direction), usize::from(counter) * SLOT_BYTES);
        let found = Success { entry, kind, offset, bytes: cqe.byte_cnt.get() };
        self.succeeded(found, cqe)
    }

    /// Retires the request that a success from the device names.
    pub(super) fn succeeded(&self, found: Success<'_>, cqe: &Cqe) -> Step {
        let (entry, is_receive, counter) =
            (found.entry, found.kind != CqeKind::Sent, (found.offset / SLOT_BYTES) as u16);
        if is_receive && !entry.holds(counter) {
            return Step::Unresolved;
        }
        // SAFETY: the success comes from the device.
        match unsafe { self.retire(found, || *cqe, QpEntry::queue_for) } {
            Step::Unresolved if is_receive => {
                self.fail(entry, Direction::Recv, Some(counter), TOO_LONG)
            }
            step => step,
        }
    }

    /// Retires the request that an error from the device names.
    pub(super) fn failed(
        &self,
        entry: &QpEntry,
        direction: Direction,
        counter: u16,
        cause: Cause,
    ) -> Step {
        // libmlx5 has never relied on the counter of a flushed receive.
        let has_counter = direction == Direction::Send || entry.queues()[1].is_srq();
        self.fail(entry, direction, has_counter.then_some(counter), cause)
    }

    /// Fails the request at a counter, or else the oldest, and with it the QP.
    fn fail(
        &self,
        entry: &QpEntry,
        direction: Direction,
        counter: Option<u16>,
        cause: Cause,
    ) -> Step {
        let ([sq, rq], offset) = (entry.queues(), |counter| usize::from(counter) * SLOT_BYTES);
        let (queue, request) = match (direction, counter) {
            (Direction::Send, Some(counter)) => (entry.sq.queue(), sq.send(offset(counter))),
            (_, Some(counter)) => {
                (entry.rq.queue(), rq.receive(offset(counter)).filter(|_| entry.holds(counter)))
            }
            (_, None) => (entry.rq.queue(), rq.next_among(0..entry.rq.queue().head())),
        };
        let Some(request) = request else { return Step::Unresolved };
        if direction == Direction::Send {
            let earlier = request.earlier();
            self.add_credits(earlier.map_or(request.skipped(), |earlier| earlier.skipped() + 1));
            if let Some(earlier) = earlier {
                // SAFETY: the requests before the one that failed have succeeded.
                return Step::Earlier(unsafe { earlier.sent(queue.qpn) });
            }
        } else if entry.lacks_credits {
            self.add_credits(u64::MAX);
        }
        // SAFETY: the device is done with the request, and none before it yields a completion.
        let completion = unsafe { request.failed(queue.qpn, cause) };
        if let Err(failure) = completion.result()
            && (cause != PAGE_FAULT || !rq.is_srq() || direction == Direction::Send)
        {
            queue.state.observe(direction, self.consumed(), failure);
        }
        // The provider has flushed the last receive that it took.
        if direction == Direction::Recv && queue.tail() == queue.rejected().start {
            self.shared.flush_rejected(entry.rq.shared_queue());
        }
        Step::Consumed(completion)
    }

    /// Acts on the control messages that are due, up to one that has a request to flush. Returns
    /// whether there is such a request.
    pub(super) fn read_messages(&mut self) -> bool {
        while self.shared.slow_path().contains(SlowPath::MESSAGES) {
            self.end_batch();
            // A stopped queue has completions that do not come from the provider.
            self.fetched.iter_mut().for_each(|fetched| fetched.expect_more());
            match &self.flush {
                Some((due, _)) if *due > self.consumed() => break,
                Some((_, flush)) if has_requests(flush) => return true,
                Some(_) => self.finish_flush(),
                None => match self.shared.next_message() {
                    Some(Message::Attach(queue, larger)) => {
                        larger.into_iter().for_each(|larger| self.table.grow(*larger));
                        self.shared.enable_fast_path(&queue);
                        // SAFETY: the queue was attached to this poller's CQ.
                        unsafe { self.table.attach(queue, self.shared.space.has_credits()) };
                    }
                    Some(Message::Flush(due, flush)) => self.flush = Some((due, flush)),
                    None => break,
                },
            }
        }
        false
    }

    pub(super) fn flush_one(&mut self) -> Option<Completion> {
        let (_, flush) = self.flush.as_ref()?;
        let polled = polled(flush);
        let request = polled.outstanding().next_among(flush.requests.clone())?;
        let syndrome =
            if flush.rejected || request.is_rejected() { GENERAL } else { Syndrome::FLUSHED };
        // SAFETY: the message says that the device is done with the request, which is the oldest.
        let completion = unsafe { request.failed(flush.queue.qpn, (syndrome, 0)) };
        self.add_credits((!flush.queue.is_srq()).into());
        self.release();
        Some(completion)
    }

    fn finish_flush(&mut self) {
        let Some((_, mut flush)) = self.flush.take() else { return };
        if let Some(slots) = flush.renewed.take() {
            // SAFETY: `&mut self` shows that no request is being retired.
            unsafe { polled(&flush).renew(slots) };
        }
        if let Some(reserved) = flush.detach {
            if !flush.queue.is_srq() {
                self.table.detach(&flush.queue);
            }
            self.shared.space.release(reserved);
        } else {
            self.shared.enable_fast_path(&flush.queue);
        }
    }
}

fn polled(flush: &Flush) -> PolledQueue {
    // SAFETY: only the poller of the queue's CQ reads the message, and it keeps the result to
    // itself.
    unsafe { PolledQueue::new(flush.queue.clone()) }
}

fn has_requests(flush: &Flush) -> bool {
    polled(flush).outstanding().next_among(flush.requests.clone()).is_some()
}
