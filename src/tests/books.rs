//! The model: what each queue holds, and what polling owes, in order.

use std::collections::VecDeque;

use mlx5_hwdefs::Syndrome;

use super::cq::{Cq, CqShape};
use super::plain;
use crate::error::{Operation, PostError, QpState};
use crate::memory::Buffer;
use crate::queue::{Accounting, Completion, QueueCounters};

/// A syndrome, and the vendor's.
pub(super) type Cause = (Syndrome, u8);

/// All that a completion shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Outcome {
    pub(super) id: u64,
    pub(super) qpn: u32,
    pub(super) operation: Operation,
    /// The length, or the syndrome and the vendor's.
    pub(super) result: Result<usize, (Syndrome, u8)>,
    pub(super) immediate: Option<u32>,
    pub(super) sender: Option<u32>,
    /// The keys of the buffers that come back, and what those hold.
    pub(super) keys: Vec<u32>,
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
            keys: plain::keys(completion.buffer()),
            contents: plain::contents(completion.buffer()),
        }
    }
}

/// A request that was accepted.
pub(super) struct Posted {
    pub(super) queue: usize,
    pub(super) outcome: Outcome,
    /// Whether its success is shown.
    pub(super) reported: bool,
    /// The memory behind a raw scatter list, and what must be in it once the request is retired.
    pub(super) lent: Option<Buffer>,
    pub(super) arrived: Vec<u8>,
    /// The QP, and which of its lives, that fails when this is polled.
    pub(super) fails: Option<(usize, u32)>,
}

impl Posted {
    pub(super) fn new(queue: usize, outcome: Outcome, lent: Option<Buffer>) -> Self {
        Self { queue, outcome, reported: true, lent, arrived: Vec::new(), fails: None }
    }

    /// Notes that `bytes` arrive, of which the first `skip` are not contents.
    pub(super) fn fill(&mut self, bytes: &[u8], skip: usize) {
        match self.lent {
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

/// What the poller owes for a queue that was stopped.
pub(super) enum Stop {
    Flush(Posted),
    /// The entries that a dropped queue kept for its last CQEs.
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

pub(super) struct Life {
    pub(super) state: QpState,
    /// Counts resets.
    pub(super) number: u32,
}

/// Queues and QPs stay in the books after their drop, since polling still owes for them.
pub(super) struct Books {
    pub(super) capacity: u64,
    accounting: Accounting,
    batch: u64,
    reserved: u64,
    pub(super) queues: Vec<Queue>,
    pub(super) lives: Vec<Life>,
    /// What the device has completed, each with the index of the CQE that shows it.
    pub(super) due: VecDeque<(u64, Posted)>,
    /// Each with the index at which its queue's CQEs end.
    pub(super) stops: VecDeque<(u64, Stop)>,
    last_id: u64,
}

impl Books {
    pub(super) fn new(shape: &CqShape) -> Self {
        Self {
            capacity: shape.capacity().into(),
            accounting: shape.accounting,
            batch: shape.whole_batch().into(),
            reserved: 0,
            queues: Vec::new(),
            lives: Vec::new(),
            due: VecDeque::new(),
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

    /// Enters a queue whose counters start at `start`, if the CQ has room for it.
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

    /// Its requests must all be owed already.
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

    /// Owes a request that the CQE at `index` shows.
    pub(super) fn owe(&mut self, index: u64, request: Posted) {
        self.due.push_back((index, request));
    }

    /// Owes a request for which the device has just written an error CQE.
    pub(super) fn owe_error(&mut self, cq: &Cq, request: Posted, life: usize, cause: Cause) {
        let fails = Some((life, self.lives[life].number));
        self.owe(cq.produced - 1, Posted { fails, ..request.failed(cause.0, cause.1) });
    }

    /// Owes the requests of a queue that was stopped.
    pub(super) fn flush(&mut self, cq: &Cq, requests: impl Iterator<Item = Posted>) {
        let flush = |request: Posted| Stop::Flush(request.failed(Syndrome::FLUSHED, 0));
        self.stops.extend(requests.map(|request| (cq.produced, flush(request))));
    }

    /// The index of the first CQE that is still owed for.
    pub(super) fn consumed(&self, cq: &Cq) -> u64 {
        self.due.front().map_or(cq.produced, |&(index, _)| index)
    }

    /// Settles what is owed up to the completion `seen`, which must be the next.
    ///
    /// CQEs come in order, and so do stops, each after the CQEs that were written before it. A later
    /// CQE may pass a stop only if it is of another queue, and within one batch.
    pub(super) fn settle(&mut self, cq: &Cq, seen: &Outcome) {
        let flush = self.stops.iter().enumerate().find_map(|(place, (end, stop))| match stop {
            Stop::Flush(request) => Some((place, *end, request.outcome == *seen)),
            Stop::Release(_) => None,
        });
        let outcome = match flush {
            Some((place, end, true)) => {
                (0..place).for_each(|_| _ = self.next_stop());
                self.settle_quiet(cq, cq.released());
                assert!(end <= self.consumed(cq), "{seen:?} was flushed before an earlier CQE");
                self.next_stop()
            }
            _ => {
                self.settle_quiet(cq, u64::MAX);
                self.next_due(cq)
            }
        };
        assert_eq!(Some(seen), outcome.as_ref());
        self.settle_releases(cq);
    }

    /// Settles the requests before the CQE at `end`, up to one that gives a completion.
    pub(super) fn settle_quiet(&mut self, cq: &Cq, end: u64) {
        while self.due.front().is_some_and(|(index, request)| *index < end && !request.reported) {
            self.next_due(cq);
        }
    }

    /// No completion shows a release, so the CQ's count tells whether one that is due has come.
    pub(super) fn settle_releases(&mut self, cq: &Cq) {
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

    fn next_due(&mut self, cq: &Cq) -> Option<Outcome> {
        self.settle_releases(cq);
        let (index, request) = self.due.pop_front()?;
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
        if let Some((life, _)) = request.fails.filter(|&(life, n)| self.lives[life].number == n) {
            self.lives[life].state = QpState::Failed;
        }
        if let Some(lent) = &mut request.lent {
            lent.set_filled(request.arrived.len() as u32, 0);
            assert_eq!(plain::contents(Some(lent)), request.arrived, "{:?}", request.outcome);
        }
        request.reported.then_some(request.outcome)
    }
}

/// Checks that a post was refused if, and only if, there was a reason, and for one of those.
#[track_caller]
pub(super) fn check_refusal(refusal: Option<PostError>, reasons: &[PostError]) {
    match refusal {
        None => assert_eq!(reasons, [], "it was accepted"),
        Some(PostError::Unsupported(_)) => assert!(reasons.contains(&UNSUPPORTED)),
        Some(error) => assert!(reasons.contains(&error), "{error:?} is none of {reasons:?}"),
    }
}

/// Stands for that error with any text.
pub(super) const UNSUPPORTED: PostError = PostError::Unsupported("");
