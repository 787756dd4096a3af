//! What harsh mode holds back at the responder: CQEs, and a WRITE with relaxed ordering.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Nic;
use crate::nic::fabric::course::Course;
use crate::nic::memory::dma::{Extent, Piece};
use crate::nic::queue::cq::Completion;

/// How long a WRITE waits for others to pass it.
const PASSING_TIME: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(crate) struct Late {
    /// The pauses that were not waited out. They move no timer.
    pub skipped: Duration,
    /// By when each is due, its CQ, and its place there.
    cqes: BTreeMap<(Duration, u32, u64), Completion>,
    write: Option<(Duration, Vec<u8>, Vec<Extent>)>,
}

impl Late {
    pub(crate) fn next_due(&self) -> Option<Duration> {
        let write = self.write.as_ref().map(|(due, ..)| *due);
        self.cqes.keys().next().map(|(due, ..)| *due).into_iter().chain(write).min()
    }

    pub(crate) fn holds_write(&self) -> bool {
        self.write.is_some()
    }
}

impl Nic {
    /// The clock by which harsh mode pauses.
    pub(crate) fn harsh_now(&self) -> Duration {
        self.now.saturating_add(self.late.skipped)
    }

    /// The course of entry `index` of a queue.
    pub(crate) fn course(&self, queue: u32, index: u64) -> Course {
        Course::new(self.config.harsh_seed.unwrap_or(self.config.seed), queue, index)
    }

    /// Holds back a CQE, behind those of its CQ that are held already.
    pub(super) fn hold_cqe(&mut self, cqn: u32, completion: &Completion) {
        let (count, last_due) = self.cqs[cqn].late;
        let due = last_due.max(self.harsh_now() + self.course(cqn, count).cqe_pause);
        self.cqs[cqn].late = (count + 1, due);
        self.late.cqes.insert((due, cqn, count), *completion);
    }

    pub(crate) fn hold_write(&mut self, bytes: Vec<u8>, targets: Vec<Extent>) {
        self.late.write = Some((self.harsh_now() + PASSING_TIME, bytes, targets));
    }

    /// Places the WRITE that is held back, before something that may not pass it.
    pub(crate) fn release_write(&mut self) {
        if self.late.holds_write()
            && let Some((_, bytes, targets)) = self.late.write.take()
        {
            // Only reading can fail.
            let _ = self.dma.copy(&[Piece::Bytes(&bytes)], &targets);
        }
    }

    /// Releases one thing that is due by `time`. Returns whether there was any.
    pub(crate) fn release_due(&mut self, time: Duration) -> bool {
        if self.late.write.as_ref().is_some_and(|(due, ..)| *due <= time) {
            self.release_write();
            return true;
        }
        let due = self.late.cqes.first_entry().filter(|entry| entry.key().0 <= time);
        let Some(((_, cqn, _), completion)) = due.map(|entry| entry.remove_entry()) else {
            return false;
        };
        self.complete_now(cqn, &completion);
        true
    }

    /// Releases everything, as a card does before it finishes a command.
    pub(crate) fn release_all(&mut self) {
        if self.late.next_due().is_some() {
            while self.release_due(Duration::MAX) {}
            self.close_runs();
            self.dma.flush();
        }
    }
}
