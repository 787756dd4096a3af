//! What a worker does at intervals: ticks for its endpoints, checks of its device, and shrinking.

use mlx5_direct::Status;

use super::Worker;
use crate::links::endpoint::Core;
use crate::links::endpoint::peer::Flags;
use crate::links::error::LinkError;
use crate::links::protocol::Time;
use crate::links::protocol::timer::Tick;

/// The endpoints that one slow tick visits.
const SLOW_TICK_BATCH: usize = 16;
/// The device is checked this often while an endpoint waits for something, and else at each shrink.
const DEVICE_CHECK_INTERVAL: Time = 100_000_000;
const SHRINK_INTERVAL: Time = 1_000_000_000;
/// The events that the queue keeps room for.
const KEPT_EVENTS: usize = 256;

impl Worker {
    #[inline(never)]
    pub(super) fn run_timers(&mut self) {
        let clock = &mut self.core.clock;
        clock.read();
        let now = clock.now;
        let is_due = |next: &mut Time, interval| {
            let is_due = now >= *next;
            *next = if is_due { now + interval } else { *next };
            is_due
        };
        let fast = is_due(&mut clock.next_fast, clock.timers.fast());
        let shrink = is_due(&mut clock.next_shrink, SHRINK_INTERVAL);
        if is_due(&mut clock.next_device_check, DEVICE_CHECK_INTERVAL) || shrink {
            self.check_device();
        }
        self.start_slow_ticks();
        if fast {
            self.tick();
        }
        if shrink {
            self.signal_tails();
            self.core.queues.shrink();
            self.core.events.shrink_to(KEPT_EVENTS.max(2 * self.core.events.len()));
        }
    }

    /// Asks for the completions that return the buffers and initiators of unsignalled messages.
    pub(super) fn signal_tails(&mut self) {
        let Core { ready, queues, .. } = &mut self.core;
        ready.tails.retain(|&endpoint| {
            let Some(peer) = self.peers.get_mut(endpoint) else { return false };
            let is_refused = peer.tail > 0 && peer.signal_tail(queues).is_err();
            peer.ring(queues);
            peer.flags.set(Flags::HAS_HAD_TAIL, is_refused);
            is_refused
        });
    }

    /// Has the next tick visit the next batches of the endpoints that wait for nothing.
    fn start_slow_ticks(&mut self) {
        let (clock, end) = (&mut self.core.clock, self.peers.index_end());
        let slow = clock.timers.slow();
        // After a long gap between calls, catch up by at most one round.
        clock.next_slow = clock.next_slow.max(clock.now.saturating_sub(slow));
        while clock.next_slow <= clock.now {
            clock.next_slow += (slow / end.div_ceil(SLOW_TICK_BATCH).max(1) as u64).max(1);
            let next = clock.cursor + SLOW_TICK_BATCH;
            clock.cursor = if next < end { next } else { 0 };
            for index in clock.cursor..end.min(clock.cursor + SLOW_TICK_BATCH) {
                if let Some(peer) = self.peers.at(index) {
                    self.core.ready.start_timer(peer);
                }
            }
        }
    }

    fn tick(&mut self) {
        self.core.queues.tick(self.core.ready.awaiting_initiator());
        let mut position = 0;
        while let Some(&endpoint) = self.core.ready.ticking.get(position) {
            match self.peers.get_mut(endpoint).map(|peer| self.core.tick(peer)) {
                Some(Tick::Waiting) => position += 1,
                tick => {
                    self.core.ready.ticking.swap_remove(position);
                    if tick == Some(Tick::Silent) {
                        self.end(endpoint, LinkError::TimedOut);
                    }
                }
            }
        }
    }

    /// Ends every endpoint if the device has failed, and follows the worker's GID if it has moved.
    pub(super) fn check_device(&mut self) {
        let has_failed = self.core.has_failed();
        if !has_failed && !self.core.queues.follow_gid() {
            return;
        }
        for index in 0..self.peers.index_end() {
            let Some(peer) = self.peers.at(index) else { continue };
            let endpoint = peer.endpoint();
            if has_failed {
                self.end(endpoint, LinkError::Device(Status::General));
                continue;
            }
            let destination = self.core.queues.ud.destination(&peer.destination.address());
            let is_found = destination.map(|new| peer.destination = new.compact()).is_ok();
            // An RC QP and a DC target keep their GID index for life.
            if !is_found
                || peer.lane.has_rdma()
                || !peer.has(Flags::CONNECTED) && peer.offer.has_rdma()
            {
                self.end(endpoint, LinkError::GidMoved);
            }
        }
    }
}
