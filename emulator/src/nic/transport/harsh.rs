//! Running a send queue in harsh mode, one step at a time.
//!
//! Requests leave in order, a part at a time. A READ or an atomic is only checked when it arrives,
//! and is answered after later requests. CQEs follow in order. Each step looks its keys up and
//! reads its memory anew.

use std::time::Duration;

use mlx5_hwdefs::{CQE_BYTES, Opcode, Syndrome, Transport, Wqe};

use super::requester::{Done, Requester, has_reply, translate};
use super::responder::Responder;
use crate::config::trace;
use crate::nic::fabric::course::Course;
use crate::nic::fabric::message::{PSN_MASK, Part, Reply, Request};
use crate::nic::offload::cross_channel;
use crate::nic::queue::in_flight::Moving;
use crate::nic::queue::qp::State;
use crate::nic::queue::sq::EMPTY_WQE;

/// The fence modes that wait for READs and atomics. The small fence waits only for a UMR.
const FENCE_BITS: u8 = 0xc0;
/// With more blocks than this to run, a queue makes no pause, or it would never catch up.
const SHORT_BACKLOG: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Send,
    Answer,
    Complete,
}

impl Moving {
    /// The pause after the `nth` part to be placed, when `left` are still to come.
    fn pause_after(&self, nth: u64, left: u64) -> Duration {
        match (self.hurries, nth, left) {
            (false, 0, _) => self.course.pauses[1],
            (false, _, 1) => self.course.pauses[2],
            _ => Duration::ZERO,
        }
    }
}

impl Requester<'_> {
    /// Takes up to `most` steps that are due. Returns how many.
    pub(super) fn run_harshly(&mut self, most: usize) -> usize {
        for taken in 0..most {
            let next = self.next_step();
            self.nic.qps[self.qpn].in_flight.wake = next.map(|(due, _)| due);
            let now = self.nic.harsh_now();
            match next.filter(|(due, _)| *due <= now) {
                Some((_, Step::Send)) => self.send(),
                Some((_, Step::Answer)) => self.answer(false),
                Some((_, Step::Complete)) => self.complete(now),
                None => return taken,
            }
        }
        most
    }

    /// Finishes the messages that have started, unless one waits for a retry.
    pub(crate) fn finish_started(&mut self) {
        loop {
            let qp = &self.nic.qps[self.qpn];
            if !qp.in_flight.unanswered.is_empty() {
                self.answer(false);
            } else if qp.attempts.parts > 0 && qp.can_send(self.nic.now) {
                self.send();
            } else {
                return self.complete(Duration::MAX);
            }
        }
    }

    fn next_step(&mut self) -> Option<(Duration, Step)> {
        let send = self.next_send();
        let qp = &self.nic.qps[self.qpn];
        let oldest = qp.in_flight.unanswered.front();
        let answer = oldest.filter(|oldest| oldest.course.overtakers == 0 || send.is_none());
        let cqe = qp.in_flight.cqes.first_key_value();
        let cqe = cqe.filter(|(end, _)| oldest.is_none_or(|oldest| **end <= oldest.index));
        let steps = [
            send.map(|due| (due, Step::Send)),
            answer.map(|oldest| (oldest.due, Step::Answer)),
            cqe.map(|(_, (due, _))| (*due, Step::Complete)),
        ];
        steps.into_iter().flatten().min().filter(|_| qp.state.sends())
    }

    /// When the next WQE's next part leaves, unless that must wait for something else.
    fn next_send(&mut self) -> Option<Duration> {
        let (now, qp) = (self.nic.harsh_now(), &self.nic.qps[self.qpn]);
        let sq = qp.sq.as_ref().filter(|sq| sq.has_work() && qp.can_send(self.nic.now))?;
        let (index, ctrl, flight) = (sq.executed, sq.ctrl(sq.executed), &qp.in_flight);
        // The device keeps the depth as a power of two.
        let depth = 1 << qp.attrs.max_rd_atomic.checked_ilog2().unwrap_or(0);
        let most_unanswered = match ctrl.opcode() {
            _ if ctrl.flags.bits() & FENCE_BITS != 0 || qp.state != State::Rts => 0,
            opcode if has_reply(opcode) => depth - 1,
            _ => depth,
        };
        if flight.unanswered.len() > most_unanswered
            || cross_channel::is_waiting(self.nic, self.qpn)
        {
            return None;
        } else if let Some(head) = flight.head {
            return Some(head.due);
        }
        let course = self.nic.course(self.qpn, index);
        let hurries =
            qp.state != State::Rts || flight.has_backlog && sq.fetched - index > SHORT_BACKLOG;
        let is_read = |index| sq.ctrl(index).opcode() == Opcode::RDMA_READ;
        let yields = |earlier: &Moving| is_read(earlier.index) && earlier.course.overtakers > 0;
        let overtakes = has_reply(ctrl.opcode())
            && !is_read(index)
            && !flight.unanswered.is_empty()
            && flight.unanswered.iter().all(yields);
        let due = if hurries { now } else { now + course.pauses[0] };
        let head = Moving { index, course, due, parts: 0, hurries, overtakes };
        self.nic.qps[self.qpn].in_flight.head = Some(head);
        Some(due)
    }

    /// The part of a WQE's message of `len` bytes that is sent next.
    pub(super) fn part_to_send(&self, course: &Course, wqe: &Wqe, len: u64) -> Part {
        let qp = &self.nic.qps[self.qpn];
        let is_one_packet = matches!(qp.spec.transport, Transport::Ud | Transport::Ethernet);
        if is_one_packet || has_reply(wqe.ctrl.opcode()) {
            return Part::WHOLE;
        }
        let addr = wqe.raddr.map(|raddr| raddr.addr.get()).or(unless_in_cqe(0, len));
        let part = course.part(qp.attempts.parts, len, qp.attrs.mtu, addr);
        if qp.attempts.parts + part.left > 0 {
            trace!(self.nic.config, "QP {:#x}: sends bytes {:?}", self.qpn, part.bytes);
        }
        part
    }

    fn send(&mut self) {
        self.nic.dma.discard_prefetch();
        let (now, qp, mut buffer) = (self.nic.harsh_now(), &self.nic.qps[self.qpn], EMPTY_WQE);
        let (Some(sq), Some(head)) = (&qp.sq, qp.in_flight.head) else { return };
        let (ctrl, end, nth) = (sq.ctrl(head.index), sq.end_of(head.index), qp.attempts.parts);
        let wqe = (sq.violation_at != Some(head.index)).then(|| sq.wqe(head.index, &mut buffer));
        let Some(result) = self.attempt(wqe, (!head.overtakes).then_some(&head.course)) else {
            let qp = &mut self.nic.qps[self.qpn];
            let due = now + head.pause_after(nth, qp.attempts.parts_left);
            qp.in_flight.head = Some(Moving { due, ..head });
            return;
        };
        // An error is reported after the replies to earlier requests, unless one of those fails.
        while result.is_err() && !self.nic.qps[self.qpn].in_flight.unanswered.is_empty() {
            self.answer(true);
        }
        if self.nic.qps[self.qpn].in_flight.head.take().is_none() {
            return;
        }
        let completion = self.finish(ctrl, end, result);
        let qp = &mut self.nic.qps[self.qpn];
        let flight = &mut qp.in_flight;
        flight.has_backlog = qp.sq.as_ref().is_some_and(|sq| sq.has_work());
        for earlier in &mut flight.unanswered {
            earlier.course.overtakers = earlier.course.overtakers.saturating_sub(1);
        }
        flight.cqes.extend(completion.map(|cqe| (end, (now + head.course.cqe_pause, cqe))));
        match result {
            Ok(Done { is_unanswered: true, .. }) => {
                flight.unanswered.push_back(Moving { due: now + head.course.reply_pause, ..head });
            }
            // The CQE of a list operation must precede that of any match that follows from it.
            Ok(Done { list_cqe: Some(_), .. }) => self.complete(Duration::MAX),
            _ => {}
        }
    }

    /// Places one part of the oldest reply.
    fn answer(&mut self, has_rejected: bool) {
        self.nic.dma.discard_prefetch();
        let (now, qp, mut buffer) = (self.nic.harsh_now(), &self.nic.qps[self.qpn], EMPTY_WQE);
        let (Some(sq), Some(&oldest)) = (&qp.sq, qp.in_flight.unanswered.front()) else { return };
        let (ctrl, end) = (sq.ctrl(oldest.index), sq.end_of(oldest.index));
        let result = self.fetch_reply(sq.wqe(oldest.index, &mut buffer), &oldest, has_rejected);
        let qp = &mut self.nic.qps[self.qpn];
        let flight = &mut qp.in_flight;
        flight.unanswered.pop_front();
        match (result, &mut qp.sq) {
            (Ok((_, left @ 1..)), _) => {
                let due = now + oldest.pause_after(oldest.parts, left);
                flight.unanswered.push_front(Moving { due, parts: oldest.parts + 1, ..oldest });
                return;
            }
            // Every later WQE is flushed, even if it has had its effect.
            (Err(_), Some(sq)) => {
                (sq.executed, flight.head) = (end, None);
                flight.unanswered.clear();
                flight.cqes.split_off(&end);
            }
            _ => {}
        }
        let completion = self.completion(ctrl, oldest.index, result.map(|(done, _)| done));
        let cqe = completion.map(|cqe| (end, (now + oldest.course.cqe_pause, cqe)));
        self.nic.qps[self.qpn].in_flight.cqes.extend(cqe);
    }

    /// Also returns how many parts are still to come.
    fn fetch_reply(
        &mut self,
        bytes: &[u8],
        oldest: &Moving,
        has_rejected: bool,
    ) -> Result<(Done, u64), Syndrome> {
        let (from, qp) = (self.qpn, &self.nic.qps[self.qpn]);
        if qp.state != State::Rts {
            return Err(Syndrome::FLUSHED);
        }
        let wqe =
            &Wqe::parse(bytes, qp.spec.transport).map_err(|_| Syndrome::LOCAL_QP_OPERATION)?;
        let (len, (_, targets)) = (wqe.message_len(), translate(self.nic, qp.spec.pd, wqe)?);
        let addr = targets.first().and_then(|target| unless_in_cqe(target.addr, len));
        let part = oldest.course.part(oldest.parts, len, qp.attrs.mtu, addr);
        trace!(
            self.nic.config,
            "QP {from:#x}: bytes {:?} of the reply to index {}",
            part.bytes,
            wqe.ctrl.index()
        );
        // Nothing asks for this reply again, so it has a PSN that no request can have.
        let (psn, left, targets) = (PSN_MASK + 1, part.left, &targets);
        let request = &Request {
            from,
            wqe,
            psn,
            len,
            payload: &[],
            targets,
            fault: None,
            part,
            course: None,
        };
        let qpn = wqe.av.map_or(qp.attrs.dest_qpn, |av| av.qpn());
        match (Responder { nic: self.nic, qpn, request }).answer(has_rejected)? {
            Reply::Nak(syndrome) => Err(syndrome),
            reply => Ok((self.take_reply(request, reply).ok_or(Syndrome::RETRY_EXCEEDED)?, left)),
        }
    }

    /// Writes the CQEs that are due by `time`, and whose turn it is.
    fn complete(&mut self, time: Duration) {
        let (mut completions, mut retired) = (std::mem::take(&mut self.nic.completions), 0);
        let flight = &mut self.nic.qps[self.qpn].in_flight;
        let unanswered = flight.unanswered.front().map_or(u64::MAX, |oldest| oldest.index);
        while let Some(first) = flight.cqes.first_entry()
            && *first.key() <= unanswered
            && first.get().0 <= time
        {
            retired = *first.key();
            completions.push(first.remove().1);
        }
        self.retire(retired, completions);
    }
}

/// `addr`, unless a message of `len` bytes may go to a CQE, and so cannot be cut.
fn unless_in_cqe(addr: u64, len: u64) -> Option<u64> {
    (len > CQE_BYTES as u64).then_some(addr)
}
