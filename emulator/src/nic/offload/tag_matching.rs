//! Tag matching: operations on an SRQ's list, and the messages that arrive there.

use mlx5_hwdefs::{
    Be16, Be32, CQE_BYTES, Cqe, CqeOpcode, Rendezvous, Syndrome, TmCqe, TmEvent, TmFlags, TmOp,
    TmWqe, Tmh, TmhOp,
};

use crate::nic::device::{AsyncEvent, Nic};
use crate::nic::fabric::message::{Reply, Request, SOURCE_UNMAPPED};
use crate::nic::memory::dma::slice_of;
use crate::nic::queue::cq::Completion;
use crate::nic::queue::tag_list::{MAX_RENDEZVOUS_HEADER, Tag, TagList, Transfer};

/// The tag matcher of one QP.
pub(crate) struct Matcher<'a> {
    pub nic: &'a mut Nic,
    pub qpn: u32,
}

impl Matcher<'_> {
    /// The list of the QP's SRQ, if that is a tag-matching one.
    pub(crate) fn list(&mut self) -> Option<&mut TagList> {
        self.nic.srqs[self.nic.qps[self.qpn].spec.srq?].tags.as_mut()
    }

    /// Runs a list operation of a command QP. Returns its CQE, if it asks for one.
    pub(crate) fn change_list(&mut self, wqe: TmWqe) -> Result<Option<Cqe>, Syndrome> {
        let looped = self.nic.qps[self.qpn].attrs.dest_qpn == self.qpn;
        let list = self.list().filter(|_| looped).ok_or(Syndrome::LOCAL_QP_OPERATION)?;
        let succeeded = list.apply(wqe).ok_or(Syndrome::LOCAL_QP_OPERATION)?;
        let event = match wqe.seg.opcode {
            TmOp::APPEND => TmEvent::APPEND,
            TmOp::REMOVE => TmEvent::REMOVE,
            _ => TmEvent::NOP,
        };
        let result = TmCqe::new(succeeded, list.phase).to_bytes();
        // No source says that the CQE names the WQE, so it carries no counter.
        let cqe = self.nic.qps[self.qpn].cqe(self.qpn, Cqe::default()).with_tm_event(event, result);
        Ok(wqe.seg.flags.contains(TmFlags::SIGNALED).then_some(cqe))
    }

    /// Serves a send to a QP of a tag-matching SRQ.
    pub(crate) fn serve_tagged(&mut self, request: &Request) -> Result<Reply, Syndrome> {
        let mut start = [0; size_of::<Rendezvous>()];
        let start = &mut start[..request.len.min(size_of::<Rendezvous>() as u64) as usize];
        let pieces = slice_of(request.payload, 0..start.len() as u64);
        self.nic.dma.gather(&pieces, start).map_err(|_| SOURCE_UNMAPPED)?;

        let tmh =
            Tmh::parse(start).filter(|tmh| matches!(tmh.opcode, TmhOp::EAGER | TmhOp::RENDEZVOUS));
        if let Some(tmh) = tmh
            && let Some(tag) = self.list().and_then(|list| list.find(tmh.tag.get()))
        {
            return self.serve_match(request, tag, tmh, Rendezvous::parse(start));
        }
        let event = if tmh.is_some() { TmEvent::UNEXPECTED } else { TmEvent::NO_TAG };
        let mut completion = self.nic.completion_of(request);
        completion.cqe = completion.cqe.with_tm_event(event, Tmh::default().to_bytes());
        let reply = self.nic.receive(self.qpn, request.payload, 0..request.len, completion)?;
        if let (Reply::Ack, Some(_), Some(list)) = (&reply, tmh, self.list()) {
            list.phase = list.phase.wrapping_add(1);
        }
        Ok(reply)
    }

    fn serve_match(
        &mut self,
        request: &Request,
        tag: Tag,
        tmh: Tmh,
        headers: Option<Rendezvous>,
    ) -> Result<Reply, Syndrome> {
        let (qp, mut completion) = (&self.nic.qps[self.qpn], self.nic.completion_of(request));
        let offloads = qp.sq.is_none() && request.len <= MAX_RENDEZVOUS_HEADER.into();
        if let Some(headers) = headers
            && offloads
            && u64::from(headers.rvh.len.get()) <= tag.capacity()
        {
            self.report(tag, TmEvent::CONSUMED, Some(tmh), completion);
            self.nic.qps[self.qpn].transfers.push_back(Transfer::Read(tag, headers));
            self.nic.busy.insert(self.qpn);
            return Ok(Reply::Ack);
        }

        // Software needs the headers of a rendezvous that it is to finish.
        let (skip, matched, whole) = match tmh.opcode {
            TmhOp::EAGER => (size_of::<Tmh>() as u64, TmEvent::CONSUMED, TmEvent::CONSUMED_MSG),
            _ => (0, TmEvent::CONSUMED_SW_RENDEZVOUS, TmEvent::CONSUMED_MSG_SW_RENDEZVOUS),
        };
        let (len, payload) = (request.len - skip, slice_of(request.payload, skip..request.len));
        let (spec, is_one_packet) = (qp.spec, request.len <= qp.attrs.mtu.into());
        completion.cqe.byte_cnt = Be32::new(len as u32);
        // The header takes the place of 32-byte scatter, so only a 128-byte entry holds data.
        let in_cqe = spec.scatter_receives
            && self.nic.fits_in_cqe(spec.recv_cq, CQE_BYTES as u64)
            && self.nic.fits_in_cqe(spec.recv_cq, len);
        let copied = if in_cqe {
            let (data, _) = completion.data.insert(([0; CQE_BYTES], len as usize));
            self.nic.dma.gather(&payload, data)
        } else {
            let pd = spec.srq.map_or(spec.pd, |srqn| self.nic.srqs[srqn].pd);
            match self.nic.keys.scatter(&self.nic.dma, pd, tag.buffer.as_slice(), 0..len) {
                Some(targets) if len <= tag.capacity() => self.nic.dma.copy(&payload, &targets),
                targets => {
                    self.report(tag, matched, Some(tmh), completion);
                    self.cancel(tag);
                    self.nic.fail_qp(self.qpn, Some(AsyncEvent::QpRequestError));
                    return Ok(Reply::Nak(match targets {
                        Some(_) => Syndrome::REMOTE_INVALID_REQUEST,
                        None => Syndrome::REMOTE_OPERATION,
                    }));
                }
            }
        };
        copied.map_err(|_| SOURCE_UNMAPPED)?;
        if is_one_packet {
            self.report(tag, whole, Some(tmh), completion);
        } else {
            self.report(tag, matched, Some(tmh), Completion::of_len(0));
            self.report(tag, TmEvent::EXPECTED, None, completion);
        }
        Ok(Reply::Ack)
    }

    pub(crate) fn cancel(&mut self, tag: Tag) {
        self.report(tag, TmEvent::CANCELED, None, Completion::of_len(0));
    }

    /// Writes a CQE about `tag`. The first takes it out of the list, and the last frees its entry.
    pub(crate) fn report(&mut self, tag: Tag, event: TmEvent, tmh: Option<Tmh>, base: Completion) {
        let Some(list) = self.list() else { return };
        list.unlink(tag.index);
        if !matches!(event, TmEvent::CONSUMED | TmEvent::CONSUMED_SW_RENDEZVOUS) {
            list.release(tag.index);
        }
        let cqn = list.cq;
        self.nic.stats.tag_matches += u64::from(tmh.is_some());
        let cqe = self.nic.qps[self.qpn].cqe(self.qpn, base.cqe);
        let cqe = Cqe { app_info: Be16::new(tag.index), ..cqe };
        let cqe = cqe.with_tm_event(event, tmh.unwrap_or_default().to_bytes());
        // libmlx5 knows a match without data only under this opcode.
        let opcode = if event == TmEvent::CONSUMED { CqeOpcode::NO_PACKET } else { base.opcode };
        self.nic.complete(cqn, &Completion { cqe, opcode, has_tag_header: true, ..base });
    }
}
