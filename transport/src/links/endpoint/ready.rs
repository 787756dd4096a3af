//! The lists of endpoints that have work to do, so that progress never visits the others.
//!
//! An endpoint is on each list at most once. One that has ended is skipped when it is reached.

use std::collections::VecDeque;

use super::peer::{Flags, Peer};
use crate::links::lane::Stall;
use crate::links::lane::queues::Queues;
use crate::links::protocol::Time;
use crate::links::wire::id::Endpoint;

/// An RC or DC endpoint that has ended, but may have messages in the CQ.
pub(crate) struct Draining {
    pub(crate) endpoint: Endpoint,
    /// Whether the application must get `Event::Closed`.
    pub(crate) is_known: bool,
    /// All of the CQ's entries at the end have been polled once its counter is here.
    pub(crate) cqes: u64,
    /// The peer may have been shown that the packets before this one have arrived.
    pub(crate) confirmed: Option<u32>,
    /// When to stop waiting for those packets, since the peer may lie.
    pub(crate) deadline: Time,
}

#[derive(Default)]
pub(crate) struct ReadyLists {
    /// Set by whatever gives `progress` more to do than to poll and to deliver events, so that an idle
    /// call has one flag to test.
    pub(crate) has_work: bool,
    /// Endpoints that await or owe an acknowledgement, and so need fast ticks.
    pub(crate) ticking: Vec<Endpoint>,
    /// Endpoints with control packets or retransmissions to send.
    pub(crate) control: VecDeque<Endpoint>,
    /// Endpoints with pending requests, by what they wait for. Each goes to the back after its
    /// turn.
    runnable: VecDeque<Endpoint>,
    retry: VecDeque<Endpoint>,
    datagrams: VecDeque<Endpoint>,
    initiator: VecDeque<Endpoint>,
    pub(crate) draining: Vec<Draining>,
    /// Endpoints that may have an unsignalled tail.
    pub(crate) tails: Vec<Endpoint>,
}

impl ReadyLists {
    /// Whether no endpoint waits for anything but a tick.
    pub(crate) fn is_empty(&self) -> bool {
        let Self { control, runnable, retry, datagrams, initiator, draining, .. } = self;
        [control, runnable, retry, datagrams, initiator].iter().all(|list| list.is_empty())
            && draining.is_empty()
    }

    pub(crate) fn awaiting_initiator(&self) -> usize {
        self.initiator.len()
    }

    #[inline(always)]
    pub(crate) fn start_timer(&mut self, peer: &mut Peer) {
        if !peer.has(Flags::TICKING) {
            self.push_ticking(peer);
        }
    }

    #[cold]
    #[inline(never)]
    fn push_ticking(&mut self, peer: &mut Peer) {
        peer.flags |= Flags::TICKING;
        self.ticking.push(peer.endpoint());
        self.has_work = true;
    }

    #[inline(always)]
    pub(crate) fn note_tail(&mut self, peer: &mut Peer) {
        if !peer.has(Flags::HAS_HAD_TAIL) {
            self.push_tail(peer);
        }
    }

    #[cold]
    #[inline(never)]
    fn push_tail(&mut self, peer: &mut Peer) {
        peer.flags |= Flags::HAS_HAD_TAIL;
        self.tails.push(peer.endpoint());
    }

    #[inline(always)]
    pub(crate) fn schedule_control(&mut self, peer: &mut Peer) {
        if peer.connection.owes() && !peer.has(Flags::OWES_CONTROL) {
            self.push_control(peer);
        }
    }

    #[inline(never)]
    fn push_control(&mut self, peer: &mut Peer) {
        peer.flags |= Flags::OWES_CONTROL;
        self.control.push_back(peer.endpoint());
        self.has_work = true;
    }

    /// Queues the endpoint for a turn, which it gets once the cause of `stall` has passed.
    pub(crate) fn schedule(&mut self, peer: &mut Peer, stall: Stall) {
        let list = match stall {
            Stall::Yield => &mut self.runnable,
            Stall::Retry => &mut self.retry,
            Stall::Datagrams => &mut self.datagrams,
            Stall::Initiator => &mut self.initiator,
            Stall::Peer | Stall::Fatal(_) => return,
        };
        if peer.set_if_clear(Flags::SCHEDULED) {
            list.push_back(peer.endpoint());
            self.has_work = true;
        }
    }

    #[inline]
    pub(crate) fn retry(&mut self) {
        if !self.retry.is_empty() {
            self.runnable.append(&mut self.retry);
        }
    }

    /// The list to take the next endpoint from. Endpoints that waited for a shared queue go first.
    #[inline]
    pub(crate) fn next_list(&mut self, queues: &mut Queues) -> &mut VecDeque<Endpoint> {
        queues.dc.contended |= !self.initiator.is_empty();
        if !self.datagrams.is_empty() && queues.ud.send_free() > 0 {
            &mut self.datagrams
        } else if !self.initiator.is_empty() && queues.dc.has_free() {
            &mut self.initiator
        } else {
            &mut self.runnable
        }
    }
}
