//! The progress loop: polling, pending requests, handlers, acknowledgements and timers.

use std::time::Duration;

use mlx5_direct::{Wait, WakeOn};

use super::Worker;
use crate::error::Result;
use crate::links::endpoint::Core;
use crate::links::endpoint::peer::Flags;
use crate::links::error::LinkError;
use crate::links::event::{Event, Message, Queued};
use crate::links::lane::Lane;
use crate::links::protocol::timer::Tick;
use crate::links::wire::id::Endpoint;

/// How often one call alternates between sending and handlers, so that it returns.
const ROUNDS: usize = 16;
/// The endpoints that one slow tick visits.
const SLOW_TICK_BATCH: usize = 16;
/// The most turns in one dispatch, so that progress returns.
const TURNS: usize = 64;

/// Progress.
impl Worker {
    /// Does all that can be done without waiting, and passes each event to `handler`. Returns 0 if
    /// nothing happened.
    ///
    /// No other call runs a handler, and a handler may make any call.
    #[inline]
    pub fn progress(&mut self, mut handler: impl FnMut(&mut Self, Event<'_>)) -> usize {
        let mut work = self.poll();
        for _ in 0..ROUNDS {
            work += self.dispatch();
            let due = self.core.events.len();
            if due == 0 {
                break;
            }
            work += due;
            for _ in 0..due {
                let mut buffer = None;
                if let Some(event) = self.next_event(&mut buffer) {
                    handler(self, event);
                }
                if let Some(buffer) = buffer {
                    self.release(buffer);
                }
            }
        }
        self.finish_progress();
        work
    }

    /// As [`progress`](Self::progress) without a handler: it acknowledges, retransmits and serves
    /// emulated requests. Events wait, and so hold their senders' credits.
    pub fn serve(&mut self) -> usize {
        let work = self.poll() + self.dispatch();
        self.finish_progress();
        work
    }

    /// The endpoint, id and header of the messages among the next `events`.
    pub(crate) fn next_messages(&self, events: usize) -> impl Iterator<Item = (Endpoint, u8, u64)> {
        self.core.events.iter().take(events).filter_map(|event| match event {
            Queued::Message(it, _) => Some((it.endpoint, it.id, it.header)),
            _ => None,
        })
    }

    /// Sleeps until [`progress`](Self::progress) may have something to do, or for `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Result<()> {
        if self.core.events.is_empty() {
            let wait = Wait::up_to(self.idle_time().min(timeout));
            self.core.queues.channel.wait(&mut [&mut self.core.queues.cq], wait)?;
        }
        Ok(())
    }

    /// Arms the CQ for a sleep on the completion channel, and returns the longest safe sleep.
    pub(super) fn arm(&mut self) -> Result<Duration> {
        self.core.queues.channel.acknowledge()?;
        Ok(if self.core.queues.cq.arm(WakeOn::Any)? { self.idle_time() } else { Duration::ZERO })
    }

    /// How long there is nothing to do, unless a completion comes.
    fn idle_time(&mut self) -> Duration {
        let Core { ready, queues, clock, .. } = &mut self.core;
        let can_send_control = !ready.control.is_empty() && queues.ud.send_free() > 0;
        if can_send_control || !queues.loopback.is_empty() || !ready.next_list(queues).is_empty() {
            Duration::ZERO
        } else if !ready.ticking.is_empty() || queues.needs_refill {
            clock.until(clock.next_fast)
        } else {
            clock.until(clock.next_slow)
        }
    }

    /// Stops delivering an endpoint's messages, from the very next one. Up to a window of them
    /// wait, and then the peer runs out of credits. Everything else goes on.
    ///
    /// An endpoint that closes or fails delivers the messages that wait.
    pub fn pause(&mut self, endpoint: Endpoint) {
        if let Ok(peer) = self.peers.usable(endpoint) {
            peer.flags |= Flags::PAUSED;
        }
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, endpoint: Endpoint) {
        self.with_peer(endpoint, |core, peer| {
            core.resume(peer);
            core.retire(peer)
        });
    }

    fn poll(&mut self) -> usize {
        self.core.calls += 1;
        self.core.clock.read();
        let had_control = !self.core.ready.control.is_empty();
        // Handling a completion may drop a QP or post to one, so the poll must end first.
        let mut batch = std::mem::take(&mut self.batch);
        let polled = self.core.queues.cq.poll(|completion| batch.push(completion));
        batch.drain(..).for_each(|completion| self.on_completion(completion));
        self.batch = batch;
        if had_control {
            self.send_control();
        }
        self.core.ready.retry();
        polled + self.poll_loopback()
    }

    /// Takes the oldest queued event. A message leaves its buffer in `buffer`.
    fn next_event<'b>(&mut self, buffer: &'b mut Option<mlx5_direct::Buffer>) -> Option<Event<'b>> {
        Some(match self.core.events.pop_front()? {
            Queued::Message(envelope, payload) => {
                if let Some(peer) = self.peers.get_mut(envelope.endpoint) {
                    if peer.has(Flags::PAUSED) {
                        let backlog = self.core.free_lists.backlog(&mut peer.backlog);
                        backlog.held.push_back((envelope, payload));
                        return None;
                    }
                    // Consume before the handler runs, so that its answer carries the credit.
                    peer.consume();
                    self.core.ready.schedule_control(peer);
                    if let Lane::Loopback = peer.lane {
                        self.with_peer(envelope.endpoint, Core::advance_requests);
                    }
                }
                *buffer = Some(payload);
                Event::Message(Message { envelope, buffer })
            }
            Queued::Done { endpoint, token, result } => Event::Done { endpoint, token, result },
            Queued::Writable(endpoint) => {
                self.peers.get_mut(endpoint)?.flags -= Flags::WANTS_WRITABLE;
                Event::Writable(endpoint)
            }
            Queued::Connected(endpoint) => Event::Connected(endpoint),
            Queued::Closed(endpoint, cause) => {
                self.peers.forget(endpoint);
                Event::Closed { endpoint, cause }
            }
        })
    }

    fn finish_progress(&mut self) {
        if self.core.queues.needs_refill {
            self.core.counters.starved += u64::from(self.core.queues.refill().is_err());
        }
        let clock = &self.core.clock;
        if clock.now >= clock.next_fast.min(clock.next_slow) {
            self.run_timers();
        }
        self.send_control();
    }

    fn send_control(&mut self) {
        while !self.core.ready.control.is_empty()
            && self.core.queues.ud.send_free() > 0
            && let Some(endpoint) = self.core.ready.control.pop_front()
        {
            if let Some(peer) = self.peers.get_mut(endpoint) {
                peer.flags -= Flags::OWES_CONTROL;
                self.core.send_control(peer);
            }
        }
    }

    /// Ticks the endpoints that wait for something, and the next batch of the others.
    fn run_timers(&mut self) {
        let clock = &mut self.core.clock;
        let (now, fast, slow) = (clock.now, clock.timers.fast(), clock.timers.slow());
        let (end, ticking) = (self.peers.index_end(), &mut self.core.ready.ticking);
        // After a long gap between calls, catch up by at most one round of slow ticks.
        clock.next_slow = clock.next_slow.max(now.saturating_sub(slow));
        while clock.next_slow <= now {
            clock.next_slow += (slow / end.div_ceil(SLOW_TICK_BATCH).max(1) as u64).max(1);
            let next = clock.cursor + SLOW_TICK_BATCH;
            clock.cursor = if next < end { next } else { 0 };
            if clock.cursor == 0 && self.core.queues.pd.reclaim() > 0 {
                self.core.queues.retire_datagrams();
            }
            for index in clock.cursor..end.min(clock.cursor + SLOW_TICK_BATCH) {
                if let Some(peer) = self.peers.at(index)
                    && peer.set_if_clear(Flags::TICKING)
                {
                    ticking.push(peer.endpoint());
                }
            }
        }
        if now < clock.next_fast {
            return;
        }
        clock.next_fast = now + fast;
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

    /// Gives the waiting endpoints their turns, and counts those that sent something. It stops at
    /// an [`Event::Writable`], because the next endpoint would use up the room that the event
    /// reports.
    #[inline]
    fn dispatch(&mut self) -> usize {
        let mut turns = 0;
        for _ in 0..TURNS {
            let Some(endpoint) = self.core.ready.next_list(&mut self.core.queues).pop_front()
            else {
                break;
            };
            let (events, mut sent) = (self.core.events.len(), false);
            self.with_peer(endpoint, |core, peer| {
                peer.flags -= Flags::SCHEDULED;
                core.take_turn(peer).map(|any| sent = any)
            });
            turns += usize::from(sent);
            if self.core.events.range(events..).any(|event| matches!(event, Queued::Writable(_))) {
                break;
            }
        }
        turns
    }
}
