//! The model: what each queue holds, and which completions polling must return, in order.

use std::collections::VecDeque;

use mlx5_hwdefs::Syndrome;

use super::cq::{Cq, CqShape};
use super::memory;
use crate::error::{Operation, PostError, QpState};
use crate::memory::Buffer;
use crate::queue::{Accounting, Completion, QueueCounters};

/// A syndrome and a vendor syndrome.
pub(super) type Syndromes = (Syndrome, u8);

/// Everything that a completion reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Outcome {
    pub(super) id: u64,
    pub(super) qpn: u32,
    pub(super) operation: Operation,
    /// The length, or the syndrome and the vendor syndrome.
    pub(super) result: Result<usize, (Syndrome, u8)>,
    pub(super) immediate: Option<u32>,
    pub(super) sender: Option<u32>,
    /// The lkeys of the returned buffers, which identify them, and the buffers' contents.
    pub(super) lkeys: Vec<u32>,
    pub(super) contents: Vec<u8>,
}

impl From<&Completion> for Outcome {
    fn from(completion: &Completion) -> Self {
        Self {
            id: completion.id(),
            qpn: completion.qpn(),
            operation: completion.operation(),
            result: (completion.result())
                .map_err(|failure| (Syndrome(failure.syndrome()), failure.vendor_syndrome())),
            immediate: completion.immediate(),
            sender: completion.sender().map(|sender| sender.qpn),
            lkeys: memory::lkeys(completion.buffer()),
            contents: memory::contents(completion.buffer()),
        }
    }
}

/// A request that was accepted.
pub(super) struct Posted {
    pub(super) queue: usize,
    pub(super) outcome: Outcome,
    /// Whether polling returns a completion if the request succeeds.
    pub(super) reported: bool,
    /// The memory behind a raw scatter list, and the bytes that must be there on retirement.
    pub(super) raw_memory: Option<Buffer>,
    pub(super) arrived: Vec<u8>,
    /// The QP that fails when this request is polled, and the QP's reset count at the error.
    pub(super) fails: Option<(usize, u32)>,
}

impl Posted {
    pub(super) fn new(queue: usize, outcome: Outcome, raw_memory: Option<Buffer>) -> Self {
        Self { queue, outcome, reported: true, raw_memory, arrived: Vec::new(), fails: None }
    }

    /// Records that `bytes` arrive. The first `skip` bytes are a GRH, and not contents.
    pub(super) fn fill(&mut self, bytes: &[u8], skip: usize) {
        match self.raw_memory {
            Some(_) => self.arrived = bytes.to_vec(),
            None => self.outcome.contents = bytes[skip..].to_vec(),
        }
    }

    pub(super) fn failed(mut self, syndrome: Syndrome, vendor_syndrome: u8) -> Self {
        use Operation::{Send, Write};
        if !matches!(self.outcome.operation, Send | Write) {
            self.outcome.contents.clear();
        }
        self.outcome.result = Err((syndrome, vendor_syndrome));
        Self { reported: true, arrived: Vec::new(), ..self }
    }
}

/// What the poller must do for a queue that was stopped.
pub(super) enum Stop {
    Flush(Posted),
    /// Releases the CQ entries that a dropped queue kept for its last CQEs.
    Release(u64),
}

pub(super) struct Queue {
    pub(super) depth: u64,
    pub(super) takes_credits: bool,
    reserves: bool,
    pub(super) counters: QueueCounters,
}

impl Queue {
    pub(super) fn outstanding(&self) -> u64 {
        self.counters.posted - self.counters.completed
    }
}

pub(super) struct QpModel {
    pub(super) state: QpState,
    /// The number of resets so far.
    pub(super) resets: u32,
}

/// Queues and QPs stay in the model after their drop, because their completions may be unpolled.
pub(super) struct Model {
    pub(super) capacity: u64,
    accounting: Accounting,
    batch: u64,
    reserved: u64,
    pub(super) queues: Vec<Queue>,
    pub(super) qps: Vec<QpModel>,
    /// The requests that the device has completed, each with the index of the CQE that retires it.
    pub(super) completed: VecDeque<(u64, Posted)>,
    /// The pending stops, each with the CQ index at which its queue's CQEs end.
    pub(super) stops: VecDeque<(u64, Stop)>,
    last_id: u64,
}

impl Model {
    pub(super) fn new(shape: &CqShape) -> Self {
        Self {
            capacity: shape.capacity().into(),
            accounting: shape.accounting,
            batch: shape.rounded_batch().into(),
            reserved: 0,
            queues: Vec::new(),
            qps: Vec::new(),
            completed: VecDeque::new(),
            stops: VecDeque::new(),
            last_id: 0,
        }
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id.wrapping_mul(0x0101_0101_0101_0101)
    }

    pub(super) fn available(&self) -> u64 {
        let credits = self.queues.iter().filter(|queue| queue.takes_credits);
        let held: u64 = credits.map(Queue::outstanding).sum();
        self.capacity - self.reserved - held
    }

    /// Adds a queue whose counters start at `start`, if the CQ has room for it.
    pub(super) fn open(&mut self, depth: u64, is_srq: bool, start: u64) -> Option<usize> {
        let takes_credits = self.accounting == Accounting::Credits && !is_srq;
        let reserves = !takes_credits && self.accounting != Accounting::Unchecked;
        let needed = if reserves { depth } else { 0 };
        (needed <= self.available()).then(|| {
            self.reserved += needed;
            let counters = QueueCounters { posted: start, completed: start, ..Default::default() };
            self.queues.push(Queue { depth, takes_credits, reserves, counters });
            self.queues.len() - 1
        })
    }

    /// Closes a queue, whose requests must all have been completed or flushed.
    pub(super) fn close(&mut self, cq: &Cq, queue: usize) {
        let queue = &self.queues[queue];
        if queue.reserves {
            self.reserved -= queue.depth - queue.outstanding();
            self.stops.push_back((cq.produced, Stop::Release(queue.outstanding())));
        }
    }

    pub(super) fn free(&self, queue: usize) -> u64 {
        let queue = &self.queues[queue];
        let credits = self.available();
        (queue.depth - queue.outstanding()).min(if queue.takes_credits { credits } else { !0 })
    }

    pub(super) fn refusal(&self, queue: usize) -> Option<PostError> {
        let is_full = self.queues[queue].outstanding() == self.queues[queue].depth;
        (self.free(queue) == 0).then_some(if is_full { PostError::Full } else { PostError::CqFull })
    }

    pub(super) fn accept(&mut self, queue: usize) {
        self.queues[queue].counters.posted += 1;
    }

    /// Expects `request` to be retired by the CQE at `index`.
    pub(super) fn expect(&mut self, index: u64, request: Posted) {
        self.completed.push_back((index, request));
    }

    /// Expects `request` to fail by the error CQE that the device has just written.
    pub(super) fn expect_error(
        &mut self,
        cq: &Cq,
        request: Posted,
        qp_index: usize,
        syndromes: Syndromes,
    ) {
        let fails = Some((qp_index, self.qps[qp_index].resets));
        self.expect(cq.produced - 1, Posted { fails, ..request.failed(syndromes.0, syndromes.1) });
    }

    /// Expects the requests of a stopped queue to be flushed.
    pub(super) fn flush(&mut self, cq: &Cq, requests: impl Iterator<Item = Posted>) {
        let flush = |request: Posted| Stop::Flush(request.failed(Syndrome::FLUSHED, 0));
        self.stops.extend(requests.map(|request| (cq.produced, flush(request))));
    }

    /// Returns the index of the first CQE that polling has yet to consume.
    pub(super) fn consumed(&self, cq: &Cq) -> u64 {
        self.completed.front().map_or(cq.produced, |&(index, _)| index)
    }

    /// Checks that `seen` is the next completion, and retires everything up to it.
    ///
    /// CQEs come in order. So do stops, each after the CQEs that were written before it. A later
    /// CQE may overtake a stop only if the CQE is for another queue, and only within one batch.
    pub(super) fn check_next(&mut self, cq: &Cq, seen: &Outcome) {
        let flush = self.stops.iter().enumerate().find_map(|(index, (end, stop))| match stop {
            Stop::Flush(request) => Some((index, *end, request.outcome == *seen)),
            Stop::Release(_) => None,
        });
        let outcome = match flush {
            Some((index, end, true)) => {
                (0..index).for_each(|_| _ = self.next_stop());
                self.retire_unreported(cq, cq.released());
                assert!(end <= self.consumed(cq), "{seen:?} was flushed before an earlier CQE");
                self.next_stop()
            }
            _ => {
                self.retire_unreported(cq, u64::MAX);
                self.retire_next(cq)
            }
        };
        assert_eq!(Some(seen), outcome.as_ref());
        self.apply_releases(cq);
    }

    /// Retires the requests before the CQE at `end`, but stops at a request that is reported.
    pub(super) fn retire_unreported(&mut self, cq: &Cq, end: u64) {
        while self
            .completed
            .front()
            .is_some_and(|(index, request)| *index < end && !request.reported)
        {
            self.retire_next(cq);
        }
    }

    /// Applies the releases that have happened. Only the CQ's free space shows a release.
    pub(super) fn apply_releases(&mut self, cq: &Cq) {
        while let Some(&(end, Stop::Release(entries))) = self.stops.front()
            && end <= self.consumed(cq)
            && (entries == 0 || self.available() < cq.shared.space.available())
        {
            self.next_stop();
        }
    }

    fn next_stop(&mut self) -> Option<Outcome> {
        match self.stops.pop_front()?.1 {
            Stop::Flush(request) => return self.retire(request),
            Stop::Release(entries) => self.reserved -= entries,
        }
        None
    }

    fn retire_next(&mut self, cq: &Cq) -> Option<Outcome> {
        self.apply_releases(cq);
        let (index, request) = self.completed.pop_front()?;
        let queue =
            |request: &Posted| (request.outcome.qpn, request.outcome.operation.is_receive());
        for (end, stop) in self.stops.iter().take_while(|(end, _)| *end <= index) {
            let is_own = matches!(stop, Stop::Flush(flushed) if queue(flushed) == queue(&request));
            assert!(!is_own && index < end + self.batch, "{:?} passed a stop", request.outcome);
        }
        self.retire(request)
    }

    fn retire(&mut self, mut request: Posted) -> Option<Outcome> {
        let counters = &mut self.queues[request.queue].counters;
        counters.completed += 1;
        match request.outcome.result {
            Ok(_) => {}
            Err((Syndrome::FLUSHED, _)) => counters.flushed += 1,
            Err(_) => counters.failed += 1,
        }
        if let Some((qp_index, _)) =
            request.fails.filter(|&(qp_index, n)| self.qps[qp_index].resets == n)
        {
            self.qps[qp_index].state = QpState::Failed;
        }
        if let Some(raw_memory) = &mut request.raw_memory {
            raw_memory.set_filled(request.arrived.len() as u32, 0);
            assert_eq!(
                memory::contents(Some(raw_memory)),
                request.arrived,
                "{:?}",
                request.outcome
            );
        }
        request.reported.then_some(request.outcome)
    }
}

/// Checks that a post was refused if and only if `reasons` has any, and for one of those reasons.
#[track_caller]
pub(super) fn check_refusal(refusal: Option<PostError>, reasons: &[PostError]) {
    match refusal {
        None => assert_eq!(reasons, [], "the post was accepted"),
        Some(PostError::Unsupported(_)) => assert!(reasons.contains(&UNSUPPORTED)),
        Some(error) => assert!(reasons.contains(&error), "{error:?} is none of {reasons:?}"),
    }
}

/// Matches `PostError::Unsupported` with any text.
pub(super) const UNSUPPORTED: PostError = PostError::Unsupported("");
