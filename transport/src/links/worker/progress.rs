//! The progress loop: polling, pending requests, handlers and acknowledgements.

use std::time::Duration;

use mlx5_direct::{Buffer, Wait, WakeOn};

use super::Worker;
use super::poll::COMPLETIONS;
use crate::error::Result;
use crate::hint::cold;
use crate::links::endpoint::Core;
use crate::links::endpoint::peer::Flags;
use crate::links::event::{Envelope, Event, Message, Queued};
use crate::links::lane::Lane;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::HEADER;

/// These bound one call, so that it returns: how often it alternates between sending and handlers,
/// and the turns that it gives each time.
const ROUNDS: usize = 16;
const TURNS: usize = 64;

type Handler<'h> = dyn FnMut(&mut Worker, Event<'_>) + 'h;

/// These calls make progress, and wait for something to do.
impl Worker {
    /// Polls, sends and retransmits without waiting, like `ucp_worker_progress`, and passes each
    /// event to `handler`. Returns 0 if nothing happened.
    ///
    /// No other call runs a handler, and a handler may make any call.
    #[doc(alias = "ucp_worker_progress")]
    #[inline(always)]
    pub fn progress(&mut self, handler: impl FnMut(&mut Self, Event<'_>)) -> usize {
        self.core.calls += 1;
        let Core { queues, .. } = &self.core;
        if queues.cq.is_idle() && !self.has_work(queues.polled.extent()) {
            return 0;
        }
        self.poll_with(handler)
    }

    /// A message goes from the CQ straight to the handler. All else is queued first.
    #[inline(never)]
    fn poll_with(&mut self, mut handler: impl FnMut(&mut Self, Event<'_>)) -> usize {
        let mut work = self.core.queues.polled.len() + self.poll();
        for _ in 0..self.core.queues.polled.len() {
            if !self.core.events.is_empty() {
                cold();
                work += self.deliver_queued(&mut handler);
                if !self.core.events.is_empty() {
                    self.handle_next(true, false);
                    continue;
                }
            }
            if let Some(message) = self.handle_next(true, true) {
                self.deliver(message, &mut handler);
            }
        }
        self.core.queues.polled.compact();
        if self.has_work(0) {
            work += self.do_work(Some(&mut handler));
        } else if self.core.queues.needs_refill() {
            self.refill();
        }
        work
    }

    /// Makes progress without a handler: it acknowledges, retransmits, and serves the puts and gets
    /// of peers on UD. Events wait, and so hold their senders' credits.
    pub fn serve(&mut self) -> usize {
        self.core.calls += 1;
        self.core.queues.polled.len() + self.poll_and_queue() + self.do_work(None)
    }

    /// Whether there may be anything to do but to poll, given that there are `packets` to handle.
    #[inline(always)]
    fn has_work(&self, packets: usize) -> bool {
        let Core { events, ready, clock, .. } = &self.core;
        packets | events.len() | usize::from(ready.has_work) != 0 || clock.may_be_due()
    }

    #[inline(never)]
    fn do_work(&mut self, mut handler: Option<&mut Handler<'_>>) -> usize {
        if self.core.clock.may_be_due() {
            self.run_timers();
        }
        self.send_control();
        self.core.ready.retry();
        let mut work = 0;
        for _ in 0..ROUNDS {
            work += self.dispatch();
            if !self.core.ready.draining.is_empty() {
                let polled = self.poll_and_queue();
                self.finish_draining(polled < COMPLETIONS);
                work += polled;
            }
            match &mut handler {
                Some(handler) if !self.core.events.is_empty() => {
                    work += self.deliver_queued(handler)
                }
                _ => break,
            }
        }
        if self.core.queues.needs_refill() {
            self.refill();
        }
        if self.core.queues.sends.starved.is_some() || self.core.queues.dc.contended {
            self.signal_tails();
        }
        self.send_control();
        let Core { queues, ready, clock, .. } = &mut self.core;
        ready.has_work = !(ready.is_empty() && queues.resets.is_empty()) || queues.needs_refill();
        clock.arm(ready.has_work || !ready.ticking.is_empty() || queues.is_starved());
        work
    }

    #[inline(never)]
    fn refill(&mut self) {
        let Core { queues, budget, counters, ready, .. } = &mut self.core;
        counters.starved += u64::from(!queues.refill(!budget.is_spent()));
        ready.has_work |= queues.needs_refill();
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        (envelope, packet): (Envelope, Buffer),
        handler: &mut impl FnMut(&mut Self, Event<'_>),
    ) {
        let mut buffer = Some(packet);
        handler(self, Event::Message(Message { envelope, buffer: &mut buffer }));
        if let Some(buffer) = buffer {
            self.release(buffer);
        }
    }

    /// Delivers the events that are queued now, and counts them.
    #[inline(never)]
    fn deliver_queued(&mut self, mut handler: &mut Handler<'_>) -> usize {
        let due = self.core.events.len();
        for delivered in 0..due {
            let event = match self.core.events.pop_front() {
                None => break,
                Some(Queued::Message(envelope, payload)) => {
                    let peer = self.peers.get_mut(envelope.endpoint);
                    if let Some(peer) = peer.filter(|peer| peer.has(Flags::PAUSED)) {
                        let backlog = self.core.free_lists.backlog(&mut peer.backlog);
                        backlog.held.push_back((envelope, payload));
                        continue;
                    }
                    // Only buffers that the application has kept can leave none.
                    let Some(mut buffer) = self.core.queues.receives.get() else {
                        self.core.events.push_front(Queued::Message(envelope, payload));
                        return delivered;
                    };
                    buffer
                        .set_len(HEADER)
                        .and_then(|()| buffer.extend_from_slice(&payload))
                        .expect("it came in a buffer of this pool");
                    drop(payload);
                    self.consume(envelope.endpoint);
                    self.deliver((envelope, buffer), &mut handler);
                    continue;
                }
                Some(Queued::Done { endpoint, token, result }) => {
                    Event::Done { endpoint, token, result }
                }
                Some(Queued::Writable(endpoint)) => {
                    let Some(peer) = self.peers.get_mut(endpoint) else { continue };
                    peer.flags -= Flags::WANTS_WRITABLE;
                    Event::Writable(endpoint)
                }
                Some(Queued::Connected(endpoint)) => Event::Connected(endpoint),
                Some(Queued::Closed(endpoint, cause)) => {
                    self.peers.forget(endpoint);
                    Event::Closed { endpoint, cause }
                }
            };
            handler(self, event);
        }
        due
    }

    /// Frees the credit of a queued message, before its handler runs and answers.
    fn consume(&mut self, endpoint: Endpoint) {
        let Some(peer) = self.peers.get_mut(endpoint) else { return };
        peer.consume();
        self.core.ready.schedule_control(peer);
        if let Lane::Loopback = peer.lane {
            self.advance_requests(endpoint);
        }
    }

    /// Sleeps until [`progress`](Self::progress) may have something to do, or for `timeout`, like
    /// `ucp_worker_wait`.
    ///
    /// # Errors
    /// [`Device`](crate::ErrorKind::Device) once the device has failed and every event has been
    /// delivered. A time-out is no error.
    #[doc(alias = "ucp_worker_wait")]
    pub fn wait(&mut self, timeout: Duration) -> Result<()> {
        if self.failure().is_some() {
            self.check_device();
        }
        if !self.core.events.is_empty() {
            return Ok(());
        } else if let Some(failure) = self.failure().filter(|_| self.core.ready.draining.is_empty())
        {
            return Err(failure.clone());
        }
        let wait = Wait::up_to(self.idle_time().min(timeout));
        let Err(error) = self.core.queues.channel.wait(&mut [&mut self.core.queues.cq], wait)
        else {
            return Ok(());
        };
        // The requests that a failed device has ended are reported first.
        self.check_device();
        if self.core.ready.has_work && self.failure().is_some() {
            Ok(())
        } else {
            Err(error.into())
        }
    }

    /// Arms the CQ for a sleep on the completion channel, and returns the longest safe sleep.
    pub(super) fn arm(&mut self) -> Result<Duration> {
        self.core.queues.channel.acknowledge()?;
        Ok(if self.core.queues.cq.arm(WakeOn::Any)? { self.idle_time() } else { Duration::ZERO })
    }

    /// How long there is nothing to do, unless a completion comes.
    fn idle_time(&mut self) -> Duration {
        let Core { ready, queues, clock, .. } = &mut self.core;
        let owes_control = !ready.control.is_empty() || !queues.resets.is_empty();
        if owes_control && queues.ud.send_free() > 0
            || queues.polled.len() > 0
            || !ready.next_list(queues).is_empty()
            || ready.draining.iter().any(|draining| draining.confirmed.is_none())
        {
            Duration::ZERO
        } else if !ready.ticking.is_empty() || !ready.draining.is_empty() || queues.needs_refill() {
            clock.until(clock.next_fast)
        } else {
            clock.until(clock.next_slow.min(clock.next_shrink))
        }
    }

    /// Stops delivering an endpoint's messages, from the very next one. Up to a window of them
    /// wait, and then the peer runs out of credits. Everything else goes on.
    ///
    /// An endpoint that closes or fails delivers the messages that wait.
    pub fn pause(&mut self, endpoint: Endpoint) {
        if let Ok(peer) = self.peers.usable(endpoint) {
            peer.set_delivery(Flags::PAUSED, true);
        }
    }

    /// Delivers an endpoint's messages again, after a [`pause`](Self::pause).
    pub fn resume(&mut self, endpoint: Endpoint) {
        self.with_peer(endpoint, |core, peer| {
            core.resume(peer);
            core.retire(peer)
        });
    }

    #[inline]
    fn send_control(&mut self) {
        if !self.core.queues.resets.is_empty() {
            self.core.queues.send_resets();
        }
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
