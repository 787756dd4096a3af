//! Running send WQEs.

use std::time::Duration;

use mlx5_hwdefs::{
    Be16, Be32, CQE_BYTES, Cqe, CqeOpcode, CtrlFlags, CtrlSeg, Opcode, Payload, Syndrome,
    Transport, Wqe, WqeDump,
};

use super::responder::Responder;
use super::{atomic, datagram};
use crate::config::{Atomics, trace};
use crate::nic::device::Nic;
use crate::nic::fabric::course::Course;
use crate::nic::fabric::faults::Fault;
use crate::nic::fabric::message::{Part, Reply, Request};
use crate::nic::memory::access::Accessor;
use crate::nic::memory::dma::{Piece, slice_of};
use crate::nic::memory::keys::{Extents, MAX_PIECES};
use crate::nic::offload::tag_matching::Matcher;
use crate::nic::offload::{cross_channel, ethernet};
use crate::nic::queue::cq::Completion;
use crate::nic::queue::qp::{Attempts, Resume, State};
use crate::nic::queue::sq::EMPTY_WQE;

/// A QP yields to the others after moving this many bytes.
const BYTES_PER_TURN: u64 = 4 << 20;
/// The `rnr_retry` that never runs out.
const RETRY_FOREVER: u8 = 7;

/// A WQE that succeeded.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Done {
    len: u64,
    /// A reply that travels in the CQE.
    data: Option<([u8; CQE_BYTES], usize)>,
    /// The CQE of a list operation, which asks for one in its own segment.
    pub list_cqe: Option<Cqe>,
    /// Whether it is a READ or an atomic whose reply is still to come.
    pub is_unanswered: bool,
}

/// Why a WQE is not done.
#[derive(Clone, Copy, Debug)]
enum NotDone {
    Failed(Syndrome),
    Stalled(Duration, Resume),
}

impl From<Syndrome> for NotDone {
    fn from(syndrome: Syndrome) -> Self {
        Self::Failed(syndrome)
    }
}

/// The sending side of QP `qpn`.
pub(crate) struct Requester<'a> {
    pub nic: &'a mut Nic,
    pub qpn: u32,
}

impl Requester<'_> {
    /// Runs or flushes up to `most` WQEs of the send queue. Returns how many it tried.
    pub(crate) fn run(&mut self, most: usize) -> usize {
        let qpn = self.qpn;
        if self.nic.qps[qpn].sq.as_ref().is_some_and(|sq| sq.doorbell_pending) {
            self.nic.ring(qpn);
        }
        if self.nic.config.is_harsh() {
            return self.run_harshly(most);
        }
        let (mut tried, mut bytes, mut buffer) = (0, 0, EMPTY_WQE);
        let (mut completions, mut retired) = (std::mem::take(&mut self.nic.completions), 0);
        while tried < most && bytes < BYTES_PER_TURN && !cross_channel::is_waiting(self.nic, qpn) {
            let qp = &self.nic.qps[qpn];
            let Some(sq) = qp.sq.as_ref().filter(|sq| sq.has_work() && qp.can_send(self.nic.now))
            else {
                break;
            };
            tried += 1;
            let (ctrl, index, end) = (sq.ctrl(sq.executed), sq.executed, sq.end_of(sq.executed));
            let wqe = (sq.violation_at != Some(index)).then(|| sq.wqe(index, &mut buffer));
            let Some(result) = self.attempt(wqe, None) else { continue };
            bytes += result.map_or(0, |done| done.len);
            if let Some(completion) = self.finish(ctrl, end, result) {
                completions.push(completion);
                retired = end;
            }
        }
        // Whoever has seen a send complete can see its receive too.
        self.nic.close_runs();
        self.retire(retired, completions);
        tried
    }

    /// Frees the blocks before `retired`, and writes the CQEs that say so.
    pub(super) fn retire(&mut self, retired: u64, mut completions: Vec<Completion>) {
        let qpn = self.qpn;
        let qp = &mut self.nic.qps[qpn];
        let (send_cq, list_cq) = (qp.spec.send_cq, qp.spec.recv_cq);
        if let Some(sq) = qp.sq.as_mut().filter(|_| !completions.is_empty())
            && let Err(violation) = sq.retire(&mut self.nic.dma, retired, &mut self.nic.scratch)
        {
            self.nic.violations.push(violation);
        }
        for completion in completions.drain(..) {
            let cqn = if completion.opcode == CqeOpcode::NO_PACKET { list_cq } else { send_cq };
            self.nic.complete(cqn, &completion);
        }
        self.nic.completions = completions;
    }

    /// Tries the QP's next WQE, which is `None` if it broke a rule. Returns `None` if the WQE must
    /// wait for a timer, or its `course` has more parts.
    pub(super) fn attempt(
        &mut self,
        wqe: Option<&[u8]>,
        course: Option<&Course>,
    ) -> Option<Result<Done, Syndrome>> {
        let (qpn, qp) = (self.qpn, &mut self.nic.qps[self.qpn]);
        let resume = qp.attempts.stall.take().map_or(Resume::Resend, |(_, resume)| resume);
        let outcome = match (qp.state, resume, wqe) {
            (State::Error | State::Sqe, ..) => Err(Syndrome::FLUSHED.into()),
            (_, Resume::Fail(syndrome), _) => Err(syndrome.into()),
            (.., None) => Err(Syndrome::LOCAL_QP_OPERATION.into()),
            (.., Some(wqe)) => {
                if !matches!(resume, Resume::Continue(_)) {
                    trace!(self.nic.config, "QP {qpn:#x}: {}", WqeDump(wqe, qp.spec.transport));
                }
                self.execute(wqe, resume, course)
            }
        };
        let qp = &mut self.nic.qps[qpn];
        let result = match outcome {
            Ok(done) => Ok(done),
            Err(NotDone::Failed(syndrome)) => Err(syndrome),
            Err(NotDone::Stalled(wait, resume)) => {
                if qp.state == State::Rts {
                    qp.attempts.stall = Some((self.nic.now.saturating_add(wait), resume));
                }
                return None;
            }
        };
        qp.attempts = Attempts::default();
        Some(result)
    }

    /// Moves past the WQE that ends at `end`, and returns its completion if it has one.
    pub(super) fn finish(
        &mut self,
        ctrl: CtrlSeg,
        end: u64,
        result: Result<Done, Syndrome>,
    ) -> Option<Completion> {
        let qp = &mut self.nic.qps[self.qpn];
        let index = std::mem::replace(&mut qp.sq.as_mut()?.executed, end);
        self.nic.stats.wqes += u64::from(result.err() != Some(Syndrome::FLUSHED));
        self.completion(ctrl, index, result)
    }

    /// The completion of the WQE at `index`, if it has one. An error also stops the QP.
    pub(super) fn completion(
        &mut self,
        ctrl: CtrlSeg,
        index: u64,
        result: Result<Done, Syndrome>,
    ) -> Option<Completion> {
        let qp = &mut self.nic.qps[self.qpn];
        let number = u32::from(ctrl.opcode().0) << 24 | self.qpn;
        let cqe = || qp.cqe(number, Cqe { wqe_counter: Be16::new(index as u16), ..Cqe::default() });
        match result {
            Ok(Done { list_cqe: Some(cqe), .. }) => {
                Some(Completion::new(CqeOpcode::NO_PACKET, cqe))
            }
            Ok(done) if !ctrl.flags.contains(CtrlFlags::SIGNALED) || done.is_unanswered => None,
            Ok(Done { len, data, .. }) => {
                // Only a reply's length is defined, so any other is reported as 0.
                let len = if has_reply(ctrl.opcode()) { len as u32 } else { 0 };
                let cqe = Cqe { byte_cnt: Be32::new(len), ..cqe() };
                Some(Completion { data, ..Completion::new(CqeOpcode::REQ, cqe) })
            }
            Err(syndrome) => {
                let completion = Completion::error(CqeOpcode::REQ_ERR, cqe(), syndrome);
                match (qp.state, qp.spec.transport.is_reliable()) {
                    (State::Rts, true) => self.nic.fail_qp(self.qpn, None),
                    (State::Rts, false) => qp.state = State::Sqe,
                    _ => {}
                }
                Some(completion)
            }
        }
    }

    fn execute(
        &mut self,
        bytes: &[u8],
        resume: Resume,
        course: Option<&Course>,
    ) -> Result<Done, NotDone> {
        let (nic, qpn) = (&mut *self.nic, self.qpn);
        let spec = nic.qps[qpn].spec;
        let wqe = Wqe::parse(bytes, spec.transport).map_err(|_| Syndrome::LOCAL_QP_OPERATION)?;
        let (opcode, len) = (wqe.ctrl.opcode(), wqe.message_len());
        let atomic_len = atomic::operation(&wqe).map(|(len, _)| len);
        let is_calc = cross_channel::is_calc(&nic.config, spec.transport, &wqe);
        let is_datagram = spec.transport == Transport::Ud;
        if (wqe.ctrl.opmod() != 0 && wqe.masked.is_none() && !is_calc)
            || (atomic_len.is_some() && !atomic::is_offered(&nic.config, &wqe))
        {
            return Err(Syndrome::LOCAL_QP_OPERATION.into());
        }

        // Each of these WQEs ends here, with no message sent.
        if opcode == Opcode::NOP {
            return Ok(Done::default());
        } else if let Some(umr) = &wqe.umr {
            let key = wqe.ctrl.imm.get();
            let mkey =
                nic.keys.indirect(spec.pd, key).ok_or("it is no window or indirect key of this PD");
            if let Err(why) = mkey.and_then(|mkey| mkey.change(qpn, key, umr)) {
                trace!(nic.config, "key {key:#x}: {why}");
                return Err(Syndrome::MW_BIND.into());
            }
            return Ok(Done::default());
        } else if let Some(tm) = wqe.tm {
            return Ok(Done { list_cqe: Matcher { nic, qpn }.change_list(tm)?, ..Done::default() });
        } else if wqe.wait_enable.is_some() {
            cross_channel::wait_or_enable(nic, qpn, &wqe)?;
            return Ok(Done::default());
        } else if is_datagram && len > nic.port(nic.qps[qpn].port()).mtu.into() {
            // The specification allows neither a packet nor an error (C10-93.1.1).
            trace!(nic.config, "QP {qpn:#x}: dropped a datagram above the MTU");
            nic.stats.dropped += 1;
            return Ok(Done::default());
        } else if len > nic.config.max_message.into() || atomic_len.is_some_and(|word| len != word)
        {
            return Err(Syndrome::LOCAL_LENGTH.into());
        }

        let (payload, targets) = translate(nic, spec.pd, &wqe)?;
        let result = is_calc.then(|| cross_channel::calc(nic, &wqe, &payload)).transpose()?;
        let (result, mut flipped) = (result.map(|operand| operand.to_bytes()), [0]);
        let (len, mut payload) = match &result {
            Some(result) => (result.len() as u64, vec![Piece::Bytes(result)]),
            None => (len, payload),
        };
        let part = course.map_or(Part::WHOLE, |course| self.part_to_send(course, &wqe, len));
        if part.bytes.end >= len {
            self.corrupt(&mut payload, &mut flipped);
        }

        let qp = &mut self.nic.qps[qpn];
        let fault = match resume {
            Resume::Arrive => None,
            Resume::Continue(fault) => fault,
            _ => qp.faults.next(&self.nic.config, spec.transport),
        };
        let (psn, payload, targets) = (qp.attrs.sq_psn, &payload, &targets);
        let request =
            Request { from: qpn, wqe: &wqe, psn, len, payload, targets, fault, part, course };
        match (&wqe.av, &wqe.eth, fault) {
            (Some(av), ..) if is_datagram => datagram::send(self.nic, &request, av)?,
            (.., Some(Fault::Delay(delay))) => return Err(NotDone::Stalled(delay, Resume::Arrive)),
            (_, Some(eth), _) => ethernet::send_frames(self.nic, &request, eth)?,
            _ => return self.send_connected(&request),
        }
        Ok(Done { len, ..Done::default() })
    }

    /// Sends a request on RC, UC or DC.
    fn send_connected(&mut self, request: &Request) -> Result<Done, NotDone> {
        let (nic, &Request { wqe, fault, .. }) = (&mut *self.nic, request);
        let qp = &nic.qps[self.qpn];
        let (reliable, mtu) = (qp.spec.transport.is_reliable(), qp.attrs.mtu);
        let is_last = request.part.is_last();
        let loses_first = |course: &Course| course.loses_first || request.len <= mtu.into();
        let is_struck = is_last || request.course.is_some_and(loses_first);
        let reply = match &wqe.av {
            _ if fault == Some(Fault::Lose) && is_struck => Reply::Dropped,
            Some(av) => Responder { nic, qpn: av.qpn(), request }.respond_dc(av)?,
            None => Responder { qpn: qp.attrs.dest_qpn, nic, request }.respond()?,
        };
        if !is_last && matches!(reply, Reply::Ack) {
            let attempts = &mut self.nic.qps[self.qpn].attempts;
            (attempts.parts, attempts.parts_left) = (attempts.parts + 1, request.part.left);
            return Err(NotDone::Stalled(Duration::ZERO, Resume::Continue(fault)));
        }
        let reply = if reliable && fault == Some(Fault::LoseAck) { Reply::Dropped } else { reply };
        self.nic.stats.dropped += u64::from(matches!(reply, Reply::Dropped));

        let mut done = Done { len: request.len, ..Done::default() };
        match reply {
            _ if !reliable => {}
            Reply::Ack => {}
            Reply::Data(_) if request.course.is_some() => done.is_unanswered = true,
            Reply::Data(_) | Reply::Atomic(_) => {
                done = self.take_reply(request, reply).ok_or_else(|| self.time_out())?;
            }
            Reply::Nak(syndrome) => return Err(syndrome.into()),
            Reply::RnrNak(timer) => return Err(self.rnr_nak(timer)),
            Reply::Dropped => return Err(self.time_out()),
        }
        self.nic.qps[self.qpn].attrs.sq_psn = request.next_psn(mtu);
        Ok(done)
    }

    /// If this message is to be corrupted, puts `flipped` in place of the last byte of `data`.
    fn corrupt<'a>(&mut self, data: &mut Vec<Piece<'a>>, flipped: &'a mut [u8; 1]) {
        if self.nic.qps[self.qpn].faults.corrupts(&self.nic.config)
            && let Some(last) = data.iter().map(Piece::len).sum::<u64>().checked_sub(1)
            && self.nic.dma.gather(&slice_of(data, last..last + 1), flipped).is_ok()
        {
            flipped[0] ^= 1;
            *data = slice_of(data, 0..last);
            data.push(Piece::Bytes(flipped));
        }
    }

    /// Puts the result of a read or an atomic in the request's targets, or in the CQE. `None` if
    /// there is none, or the responder's memory has gone, most likely with its process.
    pub(super) fn take_reply(&mut self, request: &Request, reply: Reply) -> Option<Done> {
        match reply {
            Reply::Data(extents) => {
                let mut flipped = [0];
                let mut pieces = extents.into_iter().map(Piece::Memory).collect();
                if request.part.bytes.end >= request.len {
                    self.corrupt(&mut pieces, &mut flipped);
                }
                self.place_reply(request, &pieces)
            }
            Reply::Atomic(old) => {
                let bytes = atomic::reply_bytes(&self.nic.config, old, request.len);
                self.place_reply(request, &[Piece::Bytes(&bytes[..request.len as usize])])
            }
            _ => None,
        }
    }

    fn place_reply(&mut self, request: &Request, reply: &[Piece]) -> Option<Done> {
        let (spec, len) = (&self.nic.qps[self.qpn].spec, request.len);
        let signaled = request.wqe.ctrl.flags.contains(CtrlFlags::SIGNALED);
        // Inside a CQE, libmlx5 takes such a reply to be in host order, and UCX to be big-endian.
        let is_disputed = request.wqe.ctrl.opcode() != Opcode::RDMA_READ
            && (len, self.nic.config.atomics) == (8, Atomics::HostOrder);
        let mut done = Done { len, ..Done::default() };
        let placed = if spec.scatter_replies
            && signaled
            && !is_disputed
            && self.nic.fits_in_cqe(spec.send_cq, len)
        {
            self.nic.dma.gather(reply, &mut done.data.insert(([0; CQE_BYTES], len as usize)).0)
        } else {
            self.nic.dma.copy_part(reply, request.targets, &request.part.bytes)
        };
        placed.ok().map(|()| done)
    }

    fn time_out(&mut self) -> NotDone {
        let qp = &mut self.nic.qps[self.qpn];
        let exhausted = qp.attempts.timeouts >= qp.attrs.retry_cnt;
        qp.attempts.timeouts = qp.attempts.timeouts.saturating_add(1);
        let wait = match qp.attrs.timeout {
            0 => Duration::MAX,
            exponent => Duration::from_nanos(4096 << exponent),
        };
        let resume =
            if exhausted { Resume::Fail(Syndrome::RETRY_EXCEEDED) } else { Resume::Resend };
        NotDone::Stalled(wait, resume)
    }

    fn rnr_nak(&mut self, timer: u8) -> NotDone {
        let qp = &mut self.nic.qps[self.qpn];
        self.nic.stats.rnr_naks += 1;
        // Any answer shows that the path works.
        qp.attempts.timeouts = 0;
        if qp.attrs.rnr_retry != RETRY_FOREVER {
            if qp.attempts.rnr_naks >= qp.attrs.rnr_retry {
                return Syndrome::RNR_RETRY_EXCEEDED.into();
            }
            qp.attempts.rnr_naks += 1;
        }
        NotDone::Stalled(rnr_delay(timer), Resume::Resend)
    }
}

/// The data that a WQE sends, and the memory that takes its reply. One of them is empty.
pub(super) fn translate<'a>(
    nic: &Nic,
    pd: u32,
    wqe: &'a Wqe,
) -> Result<(Vec<Piece<'a>>, Extents), Syndrome> {
    let replied = has_reply(wqe.ctrl.opcode());
    let (mut payload, mut targets) = (Vec::new(), Extents::new());
    for segment in wqe.segments() {
        match segment {
            Payload::Inline(_) if replied => return Err(Syndrome::LOCAL_QP_OPERATION),
            Payload::Inline(bytes) => payload.push(Piece::Bytes(bytes)),
            Payload::Pointer(seg) => {
                let (span, pieces) =
                    ((seg.addr.get(), seg.bytes().into()), payload.len() + targets.len());
                let extents = nic.keys.translate(
                    &nic.dma,
                    Accessor::local(pd, replied),
                    seg.lkey.get(),
                    span,
                );
                match extents.filter(|extents| pieces + extents.len() <= MAX_PIECES) {
                    Some(extents) if replied => targets.extend(extents),
                    Some(extents) => payload.extend(extents.into_iter().map(Piece::Memory)),
                    None => return Err(Syndrome::LOCAL_PROTECTION),
                }
            }
        }
    }
    Ok((payload, targets))
}

/// Whether the data segments of a WQE are where its reply goes.
pub(super) fn has_reply(opcode: Opcode) -> bool {
    opcode == Opcode::RDMA_READ || opcode.is_atomic() || opcode.is_masked_atomic()
}

/// The wait that a 5-bit RNR timer stands for: 10, 20, 30, 40, 60, 80 µs and so on, with 0 last.
fn rnr_delay(timer: u8) -> Duration {
    let code = if timer == 0 { 32 } else { u32::from(timer) };
    Duration::from_micros(match code {
        1 => 10,
        _ if code % 2 == 0 => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_timers_are_those_of_the_specification() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 491_520]);
    }
}
