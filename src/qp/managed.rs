//! Releasing a part of what was posted, for the QPs of a cross-channel manager.

use std::sync::Arc;

use super::{QueuePair, Rc};
use crate::cq::CompletionQueue;
use crate::error::PostError;
use crate::memory::ProtectionDomain;
use crate::queue::{Direction, WorkQueue};

impl QueuePair<Rc> {
    pub(crate) fn pd(&self) -> &ProtectionDomain {
        &self.core.control.settings.pd
    }

    pub(crate) fn has_cross_channel_rights(&self) -> bool {
        self.core.control.settings.cross_channel_rights && self.pd().device().direct().is_some()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.core.control.raw.is_inherited()
    }

    pub(crate) fn is_receive_queue_taken(&self) -> bool {
        self.core.taken.is_some()
    }

    pub(crate) fn completes_in(&self, cq: &CompletionQueue) -> bool {
        Arc::ptr_eq(&cq.as_ref().raw, &self.core.control.settings.send_cq.raw)
    }

    fn queue(&self, direction: Direction) -> Option<&Arc<WorkQueue>> {
        match direction {
            Direction::Send => Some(self.core.sq.queue()),
            Direction::Recv => self.core.rq.as_ref().map(|rq| &rq.reservation.queue),
        }
    }

    /// Whether data may arrive inside the QP's CQEs.
    pub(crate) fn takes_scatter(&self) -> bool {
        let queues = [Direction::Send, Direction::Recv].map(|direction| self.queue(direction));
        queues.into_iter().flatten().any(|queue| queue.takes_scatter())
    }

    /// Signals every send request, so that a WAIT can count the CQEs.
    pub(crate) fn signal_everything(&mut self) {
        self.core.sq.set_signal_interval(1);
    }

    /// The sequence number of the next request.
    pub(crate) fn seq(&self, direction: Direction) -> u64 {
        match direction {
            Direction::Send => self.core.sq.seq(),
            Direction::Recv => self.core.rq.as_ref().map_or(0, |rq| rq.seq()),
        }
    }

    /// The sequence number of the first request that has not been published to the poller.
    pub(crate) fn handed_over(&self, direction: Direction) -> u64 {
        self.queue(direction).map_or(0, |queue| queue.head())
    }

    /// What the doorbell record holds when it covers the requests before `end`.
    pub(crate) fn counter_at(&self, direction: Direction, end: u64) -> Result<u16, PostError> {
        match (direction, &self.core.rq) {
            (Direction::Send, _) => Ok(self.core.sq.counter_at(end)),
            (Direction::Recv, Some(rq)) => Ok(rq.counter_at(end)),
            (Direction::Recv, None) => Err(super::NO_RECEIVE_QUEUE),
        }
    }

    /// Publishes the requests before `end` to the poller. The device will enable them by itself.
    pub(crate) fn hand_over_until(&mut self, direction: Direction, end: u64) {
        if let Some(queue) = self.queue(direction).filter(|queue| queue.head() < end) {
            queue.set_head(end);
        }
    }

    /// Rings for the requests before `end`, unless they have been rung or flushed.
    pub(crate) fn release_until(&mut self, direction: Direction, end: u64) {
        if end <= self.handed_over(direction) {
            return;
        }
        let result = match (direction, &mut self.core.rq) {
            (Direction::Recv, Some(rq)) => rq.publish_until(end),
            _ => self.core.sq.ring_until(end, &mut self.register.0),
        };
        if let Err(rejected) = result {
            self.core.reject(direction, rejected);
        }
    }
}
