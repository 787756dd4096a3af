//! Retransmission with back-off, and the time-out for a silent peer.

use super::retransmit::RetransmitQueues;
use super::{Connection, State, Time};

/// The wait doubles up to this many times.
const MAX_BACKOFF: u8 = 6;
/// How long a close waits for a silent peer, which may have left after its answer was lost.
const LINGER: Time = 2_000_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timers {
    /// The shortest wait for an acknowledgement.
    pub(crate) retransmit: Time,
    /// How long probes may go unanswered.
    pub(crate) timeout: Time,
    /// Whether to probe a peer from which nothing is expected.
    pub(crate) keep_alive: bool,
}

impl Timers {
    /// The interval of ticks for a connection that returned [`Tick::Waiting`] or has had traffic.
    pub(crate) fn fast(&self) -> Time {
        self.wait(0, 0) / 4
    }

    /// The interval of ticks for every connection.
    pub(crate) fn slow(&self) -> Time {
        self.timeout / 8
    }

    /// The wait is capped so that a peer is probed many times before it times out.
    fn wait(&self, round_trip: Time, backoff: u8) -> Time {
        self.retransmit.max(round_trip).saturating_mul(1 << backoff).min(self.timeout / 16)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tick {
    Idle,
    Waiting,
    /// The peer has been silent for too long.
    Silent,
}

impl<P> Connection<P> {
    /// Runs the timers. Packets read no clock, so a wait starts at the first tick after them.
    /// `expecting` says that the caller has requests that only the peer can complete.
    pub(crate) fn tick<C: Default>(
        &mut self,
        now: Time,
        timers: &Timers,
        expecting: bool,
        copies: &mut RetransmitQueues<C>,
    ) -> Tick {
        self.acknowledge();
        let in_flight = self.lossy && self.acked != self.counts.next;
        let waiting = self.state != State::Open || in_flight || expecting || !self.has_credit();
        let timer = &mut self.timer;
        if std::mem::take(&mut timer.has_heard) || !waiting && !timers.keep_alive {
            (timer.since, timer.has_probed) = (now, false);
        }
        if self.lossy && self.round_trip.measure(now, self.acked, self.counts.next) {
            timer.backoff = 0;
        }
        let silence = now - timer.since;
        if !waiting && !timer.has_probed && silence < timers.timeout / 5 {
            timer.due = 0;
            return Tick::Idle;
        }
        if self.state == State::Closing && silence >= LINGER {
            return Tick::Silent;
        }

        let round_trip = self.round_trip.bound();
        let progress = self.acked.wrapping_add(self.peer_consumed) << 1 | u32::from(in_flight);
        if timer.due == 0 || timer.progress != progress {
            // Packets keep their back-off until one is acknowledged in time. Otherwise a round trip
            // that is longer than the wait could never be measured.
            (timer.progress, timer.backoff) = (progress, if in_flight { timer.backoff } else { 0 });
        } else if now < timer.due {
            return Tick::Waiting;
        } else if timer.has_probed
            && silence >= timers.timeout + timers.wait(round_trip, timer.backoff)
        {
            // The last probe went a whole time-out after the first.
            return Tick::Silent;
        } else {
            if !std::mem::replace(&mut timer.has_probed, true) {
                timer.since = now;
            }
            timer.backoff = MAX_BACKOFF.min(timer.backoff + 1);
            (self.owed.probe, self.owed.resend) = (true, in_flight);
            if in_flight {
                // Resend only both ends of the window, as the peer may just be slow. If the newest
                // packet arrives, its acknowledgement shows every gap.
                copies.lose_ends(self.unacked, self.counts.next.wrapping_sub(1));
                self.round_trip.on_timeout();
                self.congestion.halve(self.counts.next);
                self.update_limit();
            }
        }
        self.timer.due = now + timers.wait(round_trip, self.timer.backoff);
        Tick::Waiting
    }

    /// Whether packets are due to be sent again.
    pub(crate) fn owes_resend(&self) -> bool {
        self.owed.resend
    }
}
