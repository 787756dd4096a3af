//! Placing messages in receives, and completing those.

use std::ops::Range;

use mlx5_hwdefs::{Be16, Be32, CQE_BYTES, Cqe, CqeOpcode, Syndrome, Transport};

use super::{AsyncEvent, Event, Nic};
use crate::nic::fabric::message::{Part, Reply, Request, SOURCE_UNMAPPED};
use crate::nic::memory::dma::{Dma, Piece};
use crate::nic::memory::keys::Keys;
use crate::nic::queue::cq::Completion;
use crate::nic::queue::rq::{Receive, rq_number};
use crate::nic::rules::Breach;

impl Nic {
    /// The next receive of a QP, which stays posted, and what it takes to follow its keys.
    pub(crate) fn next_receive(&mut self, qpn: u32) -> Option<(&Receive, u32, &Keys, &Dma)> {
        let qp = &mut self.qps[qpn];
        let (queue, pd, kind, number) = match qp.spec.srq {
            Some(srqn) => {
                let srq = &mut self.srqs[srqn];
                (&mut srq.queue, srq.pd, "SRQ", srqn)
            }
            None => (qp.rq.as_mut()?, qp.spec.pd, "QP", qpn),
        };
        if let Err((rule, detail)) = queue.refresh(&mut self.dma, self.round, self.config.strict) {
            self.violations.push(Breach::new(rule, kind, number, detail));
        }
        Some((queue.front(qpn)?, pd, &self.keys, &self.dma))
    }

    /// The completion with which the responder reports `request`.
    pub(crate) fn completion_of(&self, request: &Request) -> Completion {
        let sender = &self.qps[request.from];
        let slid = self.port(sender.port()).lid;
        let mut completion = Completion::receive(&request.wqe.ctrl, request.len, slid);
        if sender.spec.transport == Transport::Dc {
            completion.cqe.flags_rqpn = Be32::new(request.from);
        }
        completion
    }

    /// Puts `data` in bytes `range` of the next receive, and reports that with `completion`.
    pub(crate) fn receive(
        &mut self,
        qpn: u32,
        data: &[Piece],
        range: Range<u64>,
        completion: Completion,
    ) -> Result<Reply, Syndrome> {
        self.receive_part(qpn, data, range, &Part::WHOLE, completion)
    }

    /// As [`receive`](Self::receive), for one part of `data`. Only the last part is reported.
    pub(crate) fn receive_part(
        &mut self,
        qpn: u32,
        data: &[Piece],
        range: Range<u64>,
        part: &Part,
        mut completion: Completion,
    ) -> Result<Reply, Syndrome> {
        let Some((receive, pd, keys, dma)) = self.next_receive(qpn) else {
            return Ok(self.no_receive(qpn));
        };
        let len = range.end;
        if len > receive.capacity() {
            return Ok(self.fail_receive(qpn, Syndrome::LOCAL_LENGTH));
        }
        let Some(targets) = keys.scatter(dma, pd, &receive.list, range) else {
            return Ok(self.fail_receive(qpn, Syndrome::LOCAL_PROTECTION));
        };
        let key = receive.list.first().map(|segment| segment.lkey.get());
        let spec = &self.qps[qpn].spec;
        // A page fault cannot hold up an SRQ, so it uses up the entry, and the message comes again.
        if self.config.is_harsh()
            && spec.srq.is_some_and(|srqn| self.srqs[srqn].tags.is_none())
            && spec.transport.is_reliable()
            && key.is_some_and(|key| self.keys.warm(key))
        {
            self.complete_receive(qpn, Err(Syndrome::REMOTE_ABORTED));
            return Ok(self.no_receive(qpn));
        }
        let copied = if spec.scatter_receives && self.fits_in_cqe(spec.recv_cq, len) {
            self.dma.gather(data, &mut completion.data.insert(([0; CQE_BYTES], len as usize)).0)
        } else {
            self.dma.copy_part(data, &targets, &part.bytes)
        };
        copied.map_err(|_| SOURCE_UNMAPPED)?;
        if part.is_last() {
            self.complete_receive(qpn, Ok(completion));
        } else if let Some(srqn) = self.qps[qpn].spec.srq {
            self.srqs[srqn].queue.take(qpn);
        }
        Ok(Reply::Ack)
    }

    /// Makes the receive that a QP has partly filled the oldest of its SRQ again, if there is one.
    pub(crate) fn give_back_receive(&mut self, qpn: u32) -> bool {
        self.qps[qpn].spec.srq.is_some_and(|srqn| self.srqs[srqn].queue.give_back(qpn))
    }

    /// The reply of a QP that has no receive posted.
    pub(crate) fn no_receive(&self, qpn: u32) -> Reply {
        let qp = &self.qps[qpn];
        if qp.spec.transport.is_reliable() {
            Reply::RnrNak(qp.attrs.min_rnr_timer)
        } else {
            Reply::Dropped
        }
    }

    /// Fails the next receive, and with it the QP, unless that is a DC target.
    pub(crate) fn fail_receive(&mut self, qpn: u32, syndrome: Syndrome) -> Reply {
        self.complete_receive(qpn, Err(syndrome));
        if self.qps[qpn].spec.dc_key.is_none() {
            self.fail_qp(qpn, None);
        }
        Reply::Nak(match syndrome {
            Syndrome::LOCAL_LENGTH => Syndrome::REMOTE_INVALID_REQUEST,
            Syndrome::LOCAL_ACCESS => Syndrome::REMOTE_ACCESS,
            _ => Syndrome::REMOTE_OPERATION,
        })
    }

    /// Consumes the receive that `next_receive` found, and writes its CQE.
    pub(crate) fn complete_receive(&mut self, qpn: u32, result: Result<Completion, Syndrome>) {
        let qp = &mut self.qps[qpn];
        let queue = qp.spec.srq.map(|srqn| &mut self.srqs[srqn].queue).or(qp.rq.as_mut());
        let Some(queue) = queue else { return };
        let Some(counter) = queue.pop(qpn) else { return };
        if let Some(srqn) = qp.spec.srq.filter(|_| queue.posted.len() < queue.limit as usize) {
            queue.limit = 0;
            self.events.push(Event::Srq(srqn, AsyncEvent::SrqLimitReached));
        }
        let number = match (qp.spec.transport, &result) {
            // A frame's CQE holds its flow tag instead.
            (Transport::Ethernet, Ok(completion)) => completion.cqe.qpn(),
            (Transport::Ethernet, Err(_)) => rq_number(qpn),
            _ => qpn,
        };
        let cqe = |cqe| Cqe { wqe_counter: Be16::new(counter), ..qp.cqe(number, cqe) };
        let completion = match result {
            Ok(completion) => Completion { cqe: cqe(completion.cqe), ..completion },
            Err(syndrome) => Completion::error(CqeOpcode::RESP_ERR, cqe(Cqe::default()), syndrome),
        };
        let cqn = qp.spec.recv_cq;
        self.complete(cqn, &completion);
    }

    /// Flushes the receives of a failed QP that has no SRQ. Returns whether there were any.
    pub(crate) fn flush_receives(&mut self, qpn: u32) -> bool {
        self.next_receive(qpn);
        let posted = self.qps[qpn].rq.as_ref().map_or(0, |queue| queue.posted.len());
        (0..posted).for_each(|_| self.complete_receive(qpn, Err(Syndrome::FLUSHED)));
        posted > 0
    }
}
