//! Which QP runs next, and when timers fire.

use std::time::Duration;

use mlx5_hwdefs::Syndrome;

use super::device::{AsyncEvent, Event, Nic};
use super::transport::requester::Requester;
use super::transport::{datagram, rendezvous};

/// A QP yields to the others after this many WQEs.
const WQES_PER_TURN: usize = 256;
/// In harsh mode, after this many packets or CQEs.
const STEPS_PER_TURN: usize = 4;
/// How often failed QPs are searched for new receives to flush. Receives have no doorbell.
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);
/// Bounds the work of one control request, should a program keep the NIC busy for ever.
const MAX_ROUNDS: usize = 100_000;
/// The furthest that the clock moves at once: a century. `Duration::MAX` stands for never.
const LONGEST_ADVANCE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

impl Nic {
    /// Lets time pass, and leaves what falls due to the next round.
    pub(crate) fn tick(&mut self, elapsed: Duration) {
        self.now = self.now.saturating_add(elapsed);
        self.clock.set(self.now);
    }

    /// When the next timer expires.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        let sending = self.busy.iter().map(|qpn| &self.qps[*qpn]);
        let stalls = sending.filter_map(|qp| qp.attempts.stall).map(|(until, _)| until);
        let arrival = self.delayed.keys().next().map(|(time, _)| *time);
        let pause = self.end_of_pause().map(|time| time.saturating_sub(self.late.skipped));
        stalls.chain(arrival).chain(pause).min().filter(|deadline| *deadline < Duration::MAX)
    }

    /// When the first of harsh mode's pauses ends, by its own clock.
    fn end_of_pause(&self) -> Option<Duration> {
        let wakes = self.busy.iter().filter_map(|qpn| self.qps[*qpn].in_flight.wake);
        self.config.is_harsh().then(|| wakes.chain(self.late.next_due()).min())?
    }

    /// Ends that pause at once, and those up to `more` after it. Returns whether there was one.
    fn skip_pause(&mut self, more: Duration) -> bool {
        let Some(end) = self.end_of_pause() else { return false };
        self.late.skipped += end.saturating_sub(self.harsh_now()) + more;
        true
    }

    /// Finishes the messages that a QP has started, unless one waits for a retry.
    pub(crate) fn drain_sq(&mut self, qpn: u32) {
        Requester { nic: self, qpn }.finish_started();
        self.close_runs();
    }

    /// Gives every QP one turn. Returns whether anything happened.
    pub(crate) fn run_round(&mut self) -> bool {
        self.round += 1;
        let mut progress = self.take_doorbells();
        while datagram::deliver_due(self) || self.release_due(self.harsh_now()) {
            progress = true;
        }
        let most = if self.config.is_harsh() { STEPS_PER_TURN } else { WQES_PER_TURN };
        let mut after = 0;
        while let Some(&qpn) = self.busy.range(after..).next() {
            progress |= self.take_turn(qpn, most);
            after = qpn + 1;
        }
        progress |= self.flush_failed();
        self.close_runs();
        self.dma.flush();
        progress
    }

    /// Tries one WQE, or delivers one delayed datagram. In harsh mode it moves one part of a
    /// message, or writes CQEs. Returns whether there was any to do.
    pub(crate) fn step(&mut self) -> bool {
        self.step_if_due() || self.skip_pause(Duration::ZERO) && self.step_if_due()
    }

    fn step_if_due(&mut self) -> bool {
        self.round += 1;
        self.next_flush = self.now;
        self.take_doorbells();
        let (earlier, later) =
            (self.busy.range(..=self.stepped), self.busy.range(self.stepped + 1..));
        let turns: Vec<u32> = later.chain(earlier).copied().collect();
        let progress = datagram::deliver_due(self)
            || self.release_due(self.harsh_now())
            || turns.into_iter().any(|qpn| {
                self.stepped = qpn;
                self.take_turn(qpn, 1)
            })
            || self.flush_failed();
        self.close_runs();
        self.dma.flush();
        progress
    }

    /// Runs until only a timer or a program could make more work.
    pub(crate) fn run_until_idle(&mut self) {
        for _ in 0..MAX_ROUNDS {
            self.next_flush = self.now;
            // A round visits every busy QP, so it should have work for many of them.
            let more = Duration::from_micros(self.busy.len() as u64);
            if !self.run_round() && !self.skip_pause(more) {
                break;
            }
        }
    }

    /// Runs for `duration` of the NIC's own time, firing each timer at its moment.
    pub(crate) fn advance(&mut self, duration: Duration) {
        let end = self.now.saturating_add(duration.min(LONGEST_ADVANCE));
        for _ in 0..MAX_ROUNDS {
            self.run_until_idle();
            let Some(deadline) = self.next_deadline().filter(|deadline| *deadline <= end) else {
                break;
            };
            self.tick(deadline.saturating_sub(self.now));
        }
        self.tick(end.saturating_sub(self.now));
        self.run_until_idle();
    }

    fn take_turn(&mut self, qpn: u32, most: usize) -> bool {
        let tried = rendezvous::run(self, qpn, most) + Requester { nic: self, qpn }.run(most);
        let qp = &self.qps[qpn];
        let has_wqes = qp.sq.as_ref().is_some_and(|sq| sq.has_work() || sq.doorbell_pending);
        if !qp.state.sends() || !has_wqes && qp.transfers.is_empty() && qp.in_flight.is_empty() {
            self.busy.remove(&qpn);
        }
        tried > 0
    }

    fn flush_failed(&mut self) -> bool {
        // The last WQE is reached only once the send queue is flushed too.
        let drained: Vec<u32> = self.failing.difference(&self.busy).copied().collect();
        let mut progress = !drained.is_empty();
        for qpn in drained {
            self.failing.remove(&qpn);
            if self.qps[qpn].spec.srq.is_some() {
                if self.give_back_receive(qpn) {
                    self.complete_receive(qpn, Err(Syndrome::FLUSHED));
                }
                self.release_all();
                self.events.push(Event::Qp(qpn, AsyncEvent::LastWqeReached));
            } else {
                self.flush_receives(qpn);
                self.failed.insert(qpn);
            }
        }
        if !self.failed.is_empty() && self.now >= self.next_flush {
            // Many failed QPs are searched less often, so that an idle NIC stays cheap.
            self.next_flush = self.now + FLUSH_INTERVAL * (1 + self.failed.len() as u32 / 32);
            for qpn in self.failed.clone() {
                progress |= self.flush_receives(qpn);
            }
        }
        progress
    }
}
