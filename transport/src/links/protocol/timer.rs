//! Retransmission with back-off, and the time-out for a silent peer.

use super::retransmit::RetransmitQueues;
use super::{Connection, State, Time};

/// The wait doubles up to this many times.
const MAX_BACKOFF: u8 = 6;
/// How long a close waits for a silent peer, which may have left after its answer was lost.
const LINGER: Time = 2_000_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timers {
    /// The first wait for an acknowledgement.
    pub(crate) retransmit: Time,
    /// The silence after which a connection times out.
    pub(crate) timeout: Time,
    /// Whether to probe a peer from which nothing is expected.
    pub(crate) keep_alive: bool,
}

impl Timers {
    /// The interval of ticks for a connection that returned [`Tick::Waiting`] or has had traffic.
    pub(crate) fn fast(&self) -> Time {
        self.wait(0) / 4
    }

    /// The interval of ticks for every connection.
    pub(crate) fn slow(&self) -> Time {
        self.timeout / 8
    }

    /// The wait is capped so that a peer is probed many times before it times out.
    fn wait(&self, backoff: u8) -> Time {
        self.retransmit.saturating_mul(1 << backoff).min(self.timeout / 16)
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
    /// Runs the timers. Sending reads no clock, so a wait starts at the first tick after it.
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
        if !timers.keep_alive && (!waiting || timer.due == 0) {
            timer.last_heard = now;
        }
        let silence = now.saturating_sub(timer.last_heard);
        if !waiting && silence < timers.timeout / 4 {
            timer.due = 0;
            return Tick::Idle;
        }
        if silence >= timers.timeout || self.state == State::Closing && silence >= LINGER {
            return Tick::Silent;
        }

        let progress = self.acked.wrapping_add(self.limit) << 1 | u32::from(in_flight);
        if timer.due == 0 || timer.progress != progress {
            (timer.progress, timer.backoff) = (progress, 0);
        } else if now < timer.due {
            return Tick::Waiting;
        } else {
            timer.backoff = MAX_BACKOFF.min(timer.backoff + 1);
            // Resend only both ends of the window, as the peer may just be slow. If the newest
            // packet arrives, its acknowledgement shows every gap.
            copies.lose_ends(self.unacked);
            (self.owed.probe, self.owed.resend) = (true, in_flight);
        }
        timer.due = now + timers.wait(timer.backoff);
        Tick::Waiting
    }
}
