//! The lists of endpoints that have work to do, so that progress never visits the others.
//!
//! An endpoint is on each list at most once. One that has ended is skipped when it is reached.

use std::collections::VecDeque;

use super::peer::{Flags, Peer};
use crate::links::lane::Stall;
use crate::links::lane::queues::Queues;
use crate::links::wire::id::Endpoint;

#[derive(Default)]
pub(crate) struct ReadyLists {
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
}

impl ReadyLists {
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
    }

    #[inline]
    pub(crate) fn schedule_control(&mut self, peer: &mut Peer) {
        if peer.connection.owes() && peer.set_if_clear(Flags::OWES_CONTROL) {
            self.control.push_back(peer.endpoint());
        }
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
