//! The WQEs of a send queue that have started and not completed. Only harsh mode leaves any.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::cq::Completion;
use crate::nic::fabric::course::Course;

/// A WQE whose request or reply is on its way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moving {
    /// The WQE's first block.
    pub index: u64,
    pub course: Course,
    /// When its next part moves.
    pub due: Duration,
    /// How many parts of its reply have been placed.
    pub parts: u64,
    /// Whether it makes no pause, since many WQEs wait behind it.
    pub hurries: bool,
    /// Whether it is an atomic that overtakes READs, and so is answered at once.
    pub overtakes: bool,
}

#[derive(Debug, Default)]
pub(crate) struct InFlight {
    /// The next WQE to be sent, once it has a course.
    pub head: Option<Moving>,
    /// The READs and atomics that have been sent, oldest first.
    pub unanswered: VecDeque<Moving>,
    /// The CQEs to write and when, by where their WQEs end.
    pub cqes: BTreeMap<u64, (Duration, Completion)>,
    /// Whether the queue has not been empty since its last WQE was sent.
    pub has_backlog: bool,
    /// When the queue next has something to do, unless it waits for a timer or a program.
    pub wake: Option<Duration>,
}

impl InFlight {
    pub(crate) fn is_empty(&self) -> bool {
        self.unanswered.is_empty() && self.cqes.is_empty()
    }
}
