//! Ending an endpoint, and dropping a worker.

use std::process;
use std::time::{Duration, Instant};

use mlx5_direct::Status;

use super::Worker;
use crate::links::endpoint::peer::Flags;
use crate::links::endpoint::ready::Draining;
use crate::links::error::LinkError;
use crate::links::event::Queued;
use crate::links::lane::Lane;
use crate::links::lane::datagram::Datagram;
use crate::links::lane::queues::Queues;
use crate::links::protocol::State;
use crate::links::wire::id::Endpoint;

/// How long a drop may wait for the device to send its reset packets.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

impl Worker {
    /// Ends an endpoint and all its requests, and sends its peer a reset.
    #[cold]
    #[inline(never)]
    pub(super) fn end(&mut self, endpoint: Endpoint, cause: LinkError) {
        let (Some(peer), core) = (self.peers.get(endpoint), &mut self.core) else { return };
        // Once all has arrived, the close has succeeded, however the peer leaves.
        let is_flushed = peer.connection.state() == State::Closing;
        // The peer is told the true cause, since its own messages may not have arrived.
        let (reset, told) = (peer.connection.reset(cause), cause);
        let cause = match cause {
            _ if is_flushed => LinkError::Closed,
            LinkError::TimedOut | LinkError::Device(_) if core.has_failed() => {
                LinkError::Device(Status::General)
            }
            cause => cause,
        };
        let Some(mut peer) = self.peers.end(endpoint, cause, reset) else { return };
        let (has_rdma, is_dc) = (peer.lane.has_rdma(), matches!(peer.lane, Lane::Dc(_)));
        // The queues stop before the peer is told, and before any memory goes back.
        let confirmed = core.queues.status.end(endpoint, told).filter(|_| is_dc);
        core.queues.free_lane(&mut peer.lane);
        core.reserve_window(&mut peer, 0);
        core.send_reset(&peer, reset);
        // An RC QP that is gone answers nothing. If the reset were lost and this worker stopped
        // answering probes, the peer's requests would wait out the whole time-out.
        if has_rdma && !is_dc {
            core.send_reset(&peer, reset);
        }
        core.ready.has_work = true;
        let release = Datagram::release(&mut core.queues.sends);
        peer.connection.clear(&mut core.queues.copies, release);
        core.resume(&mut peer);
        for request in peer.backlog.take().into_iter().flat_map(|backlog| backlog.requests) {
            core.finish(endpoint, request, if is_flushed { Ok(()) } else { Err(cause) });
        }
        if has_rdma && peer.connection.state() > State::Connecting {
            let cq = &core.queues.cq;
            core.ready.draining.push(Draining {
                endpoint,
                is_known: peer.has(Flags::KNOWN),
                cqes: cq.counters().cqes + cq.capacity() as u64,
                confirmed,
                deadline: core.clock.now + core.clock.timers.timeout / 2,
            });
        } else {
            self.report_closed(endpoint, peer.has(Flags::KNOWN));
        }
    }

    fn report_closed(&mut self, endpoint: Endpoint, is_known: bool) {
        match self.peers.ended(endpoint).filter(|_| is_known) {
            Some(ended) => self.core.events.push_back(Queued::Closed(endpoint, ended.close())),
            None => self.peers.forget(endpoint),
        }
    }

    /// Reports the ended RC and DC endpoints that have no message left in the CQ. The device has
    /// acknowledged those messages, so a peer's flush may have counted on them. `is_empty` says that
    /// the CQ has just been found empty.
    pub(super) fn finish_draining(&mut self, is_empty: bool) {
        let (cqes, now) = (self.core.queues.cq.counters().cqes, self.core.clock.now);
        for draining in std::mem::take(&mut self.core.ready.draining) {
            let Draining { endpoint, is_known, confirmed, .. } = draining;
            let ended = self.peers.ended(endpoint);
            let is_late = ended.zip(confirmed).is_some_and(|(ended, seq)| ended.awaits(seq));
            if (is_empty || cqes >= draining.cqes) && (!is_late || now >= draining.deadline) {
                self.report_closed(endpoint, is_known);
            } else {
                self.core.ready.draining.push(draining);
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A forked child may drop the driver's handles, but not use them.
        if self.process != process::id() {
            return;
        }
        let (core, start) = (&mut self.core, Instant::now());
        let drain = |Queues { ud, register, cq, .. }: &mut Queues| {
            ud.drain_on(register, cq, DROP_TIMEOUT.saturating_sub(start.elapsed()), drop).is_ok()
        };
        for index in 0..self.peers.index_end() {
            if core.queues.ud.send_free() < 2 && !drain(&mut core.queues) {
                return;
            }
            if let Some(peer) = self.peers.at(index) {
                // The flush of a peer of the first revision may be waiting for this acknowledgement.
                peer.connection.acknowledge();
                core.send_control(peer);
                core.send_reset(peer, peer.connection.reset(LinkError::Closed));
            }
        }
        while drain(&mut core.queues) && !core.queues.resets.is_empty() {
            core.queues.send_resets();
        }
    }
}
