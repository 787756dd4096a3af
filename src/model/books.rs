//! The model: what each queue holds, and what polling owes, in order.

use std::collections::VecDeque;

use mlx5_hwdefs::Syndrome;

use super::plain;
use crate::{Buffer, Completion, Operation, PostError, QpState, QueueCounters};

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

pub(super) enum Due {
    Retire(Posted),
    /// The entries that a dropped queue kept for its last CQEs.
    Release(u64),
}

pub(super) struct Queue {
    pub(super) depth: u64,
    pub(super) takes_credits: bool,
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
#[derive(Default)]
pub(super) struct Books {
    pub(super) capacity: u64,
    pub(super) reserved: u64,
    pub(super) queues: Vec<Queue>,
    pub(super) lives: Vec<Life>,
    pub(super) due: VecDeque<Due>,
    pub(super) last_id: u64,
}

impl Books {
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
    pub(super) fn open(&mut self, depth: u64, takes_credits: bool, start: u64) -> Option<usize> {
        let needed = if takes_credits { 0 } else { depth };
        (needed <= self.available()).then(|| {
            self.reserved += needed;
            let counters = QueueCounters { posted: start, completed: start, ..Default::default() };
            self.queues.push(Queue { depth, takes_credits, counters });
            self.queues.len() - 1
        })
    }

    /// Its requests must all be due already.
    pub(super) fn close(&mut self, queue: usize) {
        let queue = &self.queues[queue];
        if !queue.takes_credits {
            self.reserved -= queue.depth - queue.outstanding();
            self.due.push_back(Due::Release(queue.outstanding()));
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

    pub(super) fn owe(&mut self, request: Posted) {
        self.due.push_back(Due::Retire(request));
    }

    /// Owes a request for which the device has written an error CQE.
    pub(super) fn owe_error(&mut self, request: Posted, life: usize, cause: (Syndrome, u8)) {
        let fails = Some((life, self.lives[life].number));
        self.owe(Posted { fails, ..request.failed(cause.0, cause.1) });
    }

    /// Owes the requests of a queue that was stopped.
    pub(super) fn flush(&mut self, requests: impl Iterator<Item = Posted>) {
        requests.for_each(|request| self.owe(request.failed(Syndrome::FLUSHED, 0)));
    }

    /// Settles what is due up to the next completion, and gives that.
    pub(super) fn next_outcome(&mut self) -> Option<Outcome> {
        loop {
            match self.due.pop_front()? {
                Due::Release(entries) => self.reserved -= entries,
                Due::Retire(request) => match self.retire(request) {
                    None => {}
                    outcome => return outcome,
                },
            }
        }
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
