//! The receiving end of RC, UC, XRC and DC.
//!
//! A DC target is a QP with no rings of its own. It keeps nothing about its initiators, so no
//! request can fail it, and it is the initiator that remembers what has been served.

use mlx5_hwdefs::{AddressVector, Opcode, Syndrome, Transport};

use super::atomic;
use crate::config::trace;
use crate::nic::device::{AsyncEvent, Event, Nic};
use crate::nic::fabric::message::{PSN_MASK, Part, Reply, Request, SOURCE_UNMAPPED};
use crate::nic::fabric::port::Path;
use crate::nic::memory::access::{Access, Accessor};
use crate::nic::memory::dma::{extents_of, slice_of};
use crate::nic::memory::keys::Extents;
use crate::nic::offload::tag_matching::Matcher;
use crate::nic::queue::qp::{QpSpec, State};
use crate::nic::queue::rq::XrcSrq;

/// QP `qpn`, as it serves one request. Unless a method says otherwise, its error is a local one of
/// the requester.
pub(super) struct Responder<'a> {
    pub nic: &'a mut Nic,
    pub qpn: u32,
    pub request: &'a Request<'a>,
}

impl Responder<'_> {
    /// Whether the request gets here along `path`.
    fn arrives(&self, path: Path) -> bool {
        let (sender, request) = (&self.nic.qps[self.request.from], self.request);
        let Some(qp) = self.nic.qps.get(self.qpn) else { return false };
        let (from, to) = (self.nic.port(sender.port()), self.nic.port(qp.port()));
        let is_read = request.wqe.ctrl.opcode() == Opcode::RDMA_READ && request.wqe.av.is_none();
        let data_mtu = if is_read { qp.attrs.mtu } else { sender.attrs.mtu };
        qp.state.receives()
            && qp.spec.transport == sender.spec.transport
            && (qp.spec.transport != Transport::Xrc || qp.spec.xrcd.is_some())
            && !(sender.faults.drops_all || qp.faults.drops_all)
            && path.connects(from, to)
            && request.len.min(data_mtu.into()) <= from.mtu.min(to.mtu).into()
    }

    /// Serves a request on RC, UC or XRC, and returns the reply that reaches the requester.
    pub(super) fn respond(&mut self) -> Result<Reply, Syndrome> {
        let (qpn, request) = (self.qpn, self.request);
        let sender = &self.nic.qps[request.from];
        if !self.arrives(sender.attrs.path) {
            return Ok(Reply::Dropped);
        }
        let qp = &self.nic.qps[qpn];
        let answers = qp.attrs.dest_qpn == request.from
            && qp.attrs.path.connects(self.nic.port(qp.port()), self.nic.port(sender.port()));
        // Every packet but the last is one MTU long, so both ends must agree on the MTU.
        let (mtu, other_mtu) = (qp.attrs.mtu, sender.attrs.mtu);
        let misframed = mtu != other_mtu && request.len > mtu.min(other_mtu).into();
        let reliable = qp.spec.transport.is_reliable();
        let behind = qp.attrs.rq_psn.wrapping_sub(request.psn) & PSN_MASK;

        if qp.state == State::Rtr && !qp.established {
            self.nic.qps[qpn].established = true;
            self.nic.events.push(Event::Qp(qpn, AsyncEvent::CommunicationEstablished));
        }
        let reply = if reliable && behind > PSN_MASK / 2 {
            Reply::Dropped
        } else if reliable && behind > 0 {
            self.serve_duplicate()?
        } else if misframed && request.wqe.ctrl.opcode() == Opcode::RDMA_READ {
            Reply::Nak(Syndrome::BAD_RESPONSE)
        } else if misframed {
            self.nak(Syndrome::REMOTE_INVALID_REQUEST)
        } else {
            let reply = self.serve()?;
            if matches!(reply, Reply::Ack | Reply::Data(_) | Reply::Atomic(_))
                && request.part.is_last()
            {
                self.nic.qps[qpn].attrs.rq_psn = request.next_psn(mtu);
            }
            reply
        };
        Ok(if answers || !reliable { reply } else { Reply::Dropped })
    }

    /// As [`respond`](Self::respond), for the DC target that `av` names.
    pub(super) fn respond_dc(&mut self, av: &AddressVector) -> Result<Reply, Syndrome> {
        let path = Path::of(av, self.nic.config.is_ethernet()).filter(|path| self.arrives(*path));
        let Some(key) = path.and_then(|_| self.nic.qps[self.qpn].spec.dc_key) else {
            return Ok(Reply::Dropped);
        };
        // A target answers from the GID index that it was given, so that must not be empty.
        let target = &self.nic.qps[self.qpn];
        let port = self.nic.port(target.port());
        if target.attrs.path.global.is_some_and(|route| port.gid(route.sgid_index).is_none()) {
            return Ok(Reply::Dropped);
        }
        if key != av.dc_key() {
            trace!(self.nic.config, "DCT {:#x}: the key is not {:#x}", self.qpn, av.dc_key());
            return Ok(Reply::Nak(Syndrome::REMOTE_ACCESS));
        }
        if let Some(old) = self.nic.qps[self.request.from].attempts.served {
            return Ok(old.map_or(Reply::Ack, Reply::Atomic));
        }
        let reply = self.serve()?;
        self.nic.qps[self.request.from].attempts.served = match reply {
            Reply::Ack if self.request.part.is_last() => Some(None),
            Reply::Atomic(old) => Some(Some(old)),
            // A duplicate read is executed again.
            _ => None,
        };
        Ok(reply)
    }

    /// Serves a READ or an atomic that arrived earlier, unless the QP has stopped since. One that
    /// has just rejected a later request still answers.
    pub(super) fn answer(&mut self, has_rejected: bool) -> Result<Reply, Syndrome> {
        let serves = self.nic.qps.get(self.qpn).is_some_and(|qp| {
            (qp.state.receives() || has_rejected && qp.state == State::Error)
                && self.nic.devices[qp.spec.device].health.runs()
                && (qp.spec.dc_key.is_some() || qp.attrs.dest_qpn == self.request.from)
        });
        if serves { self.serve() } else { Ok(Reply::Dropped) }
    }

    fn serve(&mut self) -> Result<Reply, Syndrome> {
        let Some(srqn) = self.request.wqe.xrc_srqn else { return self.execute() };
        // For one request, an XRC target takes on the PD and the CQ of the SRQ that it names.
        let (own, srq) = (self.nic.qps[self.qpn].spec, self.nic.srqs.get(srqn));
        let named = srq.and_then(|srq| Some((srq.pd, srq.xrc?)));
        let Some((pd, xrc)) = named.filter(|(_, xrc)| Some(xrc.xrcd) == own.xrcd) else {
            trace!(self.nic.config, "QP {:#x}: its domain has no SRQ {srqn:#x}", self.qpn);
            return Ok(self.nak(Syndrome::REMOTE_INVALID_REQUEST));
        };
        let XrcSrq { cq: recv_cq, user_index, .. } = xrc;
        self.nic.qps[self.qpn].spec = QpSpec { pd, srq: Some(srqn), recv_cq, user_index, ..own };
        let reply = self.execute();
        self.nic.qps[self.qpn].spec = own;
        reply
    }

    fn execute(&mut self) -> Result<Reply, Syndrome> {
        if self.nic.late.holds_write() && !self.is_relaxed_write() {
            self.nic.release_write();
        }
        let fetched = match self.request.wqe.ctrl.opcode() {
            Opcode::SEND | Opcode::SEND_IMM => return self.send(),
            Opcode::SEND_INVAL => return self.send_with_invalidate(),
            Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_IMM => return self.write(),
            Opcode::RDMA_READ => self.target(Access::REMOTE_READ).map(Reply::Data),
            _ => self.atomic(),
        };
        Ok(fetched.unwrap_or_else(|syndrome| self.nak(syndrome)))
    }

    fn is_relaxed_write(&self) -> bool {
        let wqe = self.request.wqe;
        wqe.ctrl.opcode() == Opcode::RDMA_WRITE
            && wqe.raddr.is_some_and(|raddr| self.nic.keys.is_relaxed(raddr.rkey.get()))
    }

    /// Answers a request whose first reply was lost. Only a read is executed a second time.
    fn serve_duplicate(&mut self) -> Result<Reply, Syndrome> {
        match (self.request.wqe.ctrl.opcode(), self.nic.qps[self.qpn].last_atomic) {
            (Opcode::RDMA_READ, _) => self.serve(),
            (opcode, _) if !opcode.is_atomic() && !opcode.is_masked_atomic() => Ok(Reply::Ack),
            _ if self.request.course.is_some() => self.serve(),
            (_, Some((psn, value))) if psn == self.request.psn => Ok(Reply::Atomic(value)),
            _ => Ok(Reply::Dropped),
        }
    }

    /// Rejects the request. RC sends a NAK and fails, DC only sends the NAK, and UC sends nothing.
    fn nak(&mut self, syndrome: Syndrome) -> Reply {
        let event = match (self.nic.qps[self.qpn].spec.transport, syndrome) {
            (Transport::Rc | Transport::Xrc, Syndrome::REMOTE_ACCESS) => AsyncEvent::QpAccessError,
            (Transport::Rc | Transport::Xrc, _) => AsyncEvent::QpRequestError,
            (Transport::Dc, _) => return Reply::Nak(syndrome),
            _ => return Reply::Dropped,
        };
        self.nic.fail_qp(self.qpn, Some(event));
        Reply::Nak(syndrome)
    }

    /// The memory that a write, read or atomic names, or the syndrome for a NAK. An empty request
    /// names none, and needs no key.
    fn target(&self, access: Access) -> Result<Extents, Syndrome> {
        let (qp, len) = (&self.nic.qps[self.qpn], self.request.len);
        let earlier = self
            .request
            .course
            .map_or(0, |_| self.nic.qps[self.request.from].in_flight.unanswered.len());
        // The device keeps the depth as a power of two.
        let depth = qp.attrs.max_dest_rd_atomic;
        let has_resources = access == Access::REMOTE_WRITE
            || depth > 0 && earlier < depth.next_power_of_two().into()
            || qp.spec.dc_key.is_some();
        if !qp.attrs.access.contains(access) || !has_resources {
            return Err(Syndrome::REMOTE_INVALID_REQUEST);
        }
        let Some(raddr) = self.request.wqe.raddr.filter(|_| len > 0) else {
            return Ok(Extents::new());
        };
        if access == Access::REMOTE_ATOMIC && !raddr.addr.get().is_multiple_of(len) {
            return Err(Syndrome::REMOTE_INVALID_REQUEST);
        }
        let who = Accessor { pd: qp.spec.pd, responder: Some(self.qpn), access, depth: 0 };
        let extents =
            self.nic.keys.translate(&self.nic.dma, who, raddr.rkey.get(), (raddr.addr.get(), len));
        extents.ok_or(Syndrome::REMOTE_ACCESS)
    }

    fn send(&mut self) -> Result<Reply, Syndrome> {
        let (qpn, request) = (self.qpn, self.request);
        let mut matcher = Matcher { nic: self.nic, qpn };
        let is_tagged = matcher.list().is_some();
        // These choose among the receives of several QPs or SRQs, and do so once all has arrived.
        let is_joined = is_tagged || request.wqe.av.is_some() || request.wqe.xrc_srqn.is_some();
        if is_joined && !request.part.is_last() {
            return Ok(Reply::Ack);
        } else if is_tagged {
            return matcher.serve_tagged(request);
        }
        let part = if is_joined { &Part::WHOLE } else { &request.part };
        let completion = self.nic.completion_of(request);
        self.nic.receive_part(qpn, request.payload, 0..request.len, part, completion)
    }

    /// The message is placed first, since it may land in the very key that it frees.
    fn send_with_invalidate(&mut self) -> Result<Reply, Syndrome> {
        let (pd, key) = (self.nic.qps[self.qpn].spec.pd, self.request.wqe.ctrl.imm.get());
        if !self.nic.keys.indirect(pd, key).is_some_and(|mkey| mkey.may_invalidate(self.qpn, key)) {
            return Ok(self.nak(Syndrome::REMOTE_INVALID_REQUEST));
        }
        let reply = self.send()?;
        if let (Reply::Ack, Some(mkey)) = (&reply, self.nic.keys.indirect(pd, key))
            && self.request.part.is_last()
        {
            mkey.invalidate();
        }
        Ok(reply)
    }

    fn write(&mut self) -> Result<Reply, Syndrome> {
        let (qpn, request) = (self.qpn, self.request);
        let with_imm = request.wqe.ctrl.opcode() == Opcode::RDMA_WRITE_IMM;
        if with_imm && self.nic.next_receive(qpn).is_none() {
            return Ok(self.nic.no_receive(qpn));
        }
        let fails_receive = with_imm && self.nic.qps[qpn].spec.transport.is_reliable();
        let target = match self.target(Access::REMOTE_WRITE) {
            Ok(target) => target,
            Err(Syndrome::REMOTE_ACCESS) if fails_receive => {
                return Ok(self.nic.fail_receive(qpn, Syndrome::LOCAL_ACCESS));
            }
            Err(syndrome) => return Ok(self.nak(syndrome)),
        };
        let Request { payload, part, course, .. } = request;
        let is_passed = course.is_some_and(|course| course.is_passed && part.is_last());
        if is_passed && !self.nic.late.holds_write() && self.is_relaxed_write() {
            let bytes = self.nic.dma.collect(&slice_of(payload, part.bytes.clone()));
            self.nic
                .hold_write(bytes.map_err(|_| SOURCE_UNMAPPED)?, extents_of(&target, &part.bytes));
            return Ok(Reply::Ack);
        }
        self.nic.dma.copy_part(payload, &target, &part.bytes).map_err(|_| SOURCE_UNMAPPED)?;
        if with_imm && part.is_last() {
            self.nic.complete_receive(qpn, Ok(self.nic.completion_of(request)));
        }
        Ok(Reply::Ack)
    }

    /// Executes an atomic, or returns the syndrome for a NAK.
    fn atomic(&mut self) -> Result<Reply, Syndrome> {
        let (target, operation) =
            (self.target(Access::REMOTE_ATOMIC)?, atomic::operation(self.request.wqe));
        // An indirect key could cut the word in two.
        let (&[word], Some((len, operation))) = (&target[..], operation) else {
            return Err(Syndrome::REMOTE_INVALID_REQUEST);
        };
        if self.request.course.is_some() {
            return Ok(Reply::Data(target));
        }
        let (mut bytes, len) = ([0; 8], len as usize);
        let low = if cfg!(target_endian = "little") { 0..len } else { 8 - len..8 };
        if self.nic.dma.read_fresh(word, &mut bytes[low.clone()]).is_err() {
            return Ok(Reply::Dropped);
        }
        let old = u64::from_ne_bytes(bytes);
        if let Some(new) = atomic::apply(operation, old) {
            self.nic.dma.write(word, &new.to_ne_bytes()[low]);
        }
        self.nic.qps[self.qpn].last_atomic = Some((self.request.psn, old));
        Ok(Reply::Atomic(old))
    }
}
