//! Creating, changing and querying QPs.

use mlx5_hwdefs::{DS_BYTES, QUEUE_NUMBER_MASK, Transport, WQEBB_BYTES};
use rustix::io::{Errno, Result};

use super::abi::{self, CORE_IN, CORE_OUT, UHW_IN, UHW_OUT};
use super::call::{Call, ensure};
use super::objects::{Kind, Object, pinned_by};
use super::transition::{self, Mask};
use super::{Host, Kernel, limits};
use crate::config::{Feature, trace};
use crate::nic::device::{AsyncEvent, Event};
use crate::nic::memory::access::Access;
use crate::nic::memory::dma::Extent;
use crate::nic::queue::Ring;
use crate::nic::queue::qp::{QpAttrs, QpSpec, State};
use crate::nic::queue::rq::{MAX_RQ_STRIDE, rq_number};

const SCATTER_CQE: u32 = 1 << 1;
const TYPE_DCT: u32 = 1 << 4;
const TYPE_DCI: u32 = 1 << 5;
pub(super) const ALLOW_SELF_UNICAST: u32 = 1 << 6;
pub(super) const ALLOW_SELF_MULTICAST: u32 = 1 << 7;
pub(super) const ALLOW_SELF_LOOPBACK: u32 = ALLOW_SELF_UNICAST | ALLOW_SELF_MULTICAST;
const ALLOW_SCATTER_CQE: u32 = 1 << 8;
const UAR_PAGE_INDEX: u32 = 1 << 10;

/// The types of XRC's initiator and target.
const XRC_SEND: u8 = 9;
pub(super) const XRC_RECV: u8 = 10;

const CONTROLLED_QKEY: u32 = 1 << 31;

impl<H: Host> Kernel<H> {
    /// The transport of a new QP, if the device has it and the rest of the command suits it.
    fn transport(&self, command: &abi::CreateQp, flags: u32) -> Result<Transport> {
        const DRIVER: u8 = 0xff;
        let has = |feature| self.nic.config.has(feature);
        let receives = command.cap.max_recv_wr != 0 || command.cap.max_recv_sge != 0;
        let (transport, valid) = match (command.qp_type, flags & !(SCATTER_CQE | ALLOW_SCATTER_CQE))
        {
            (2, UAR_PAGE_INDEX) => (Transport::Rc, true),
            (3, UAR_PAGE_INDEX) => (Transport::Uc, true),
            (4, UAR_PAGE_INDEX) => (Transport::Ud, true),
            (XRC_SEND, UAR_PAGE_INDEX) if has(Feature::Xrc) => (Transport::Xrc, true),
            (8, flags)
                if flags & !ALLOW_SELF_LOOPBACK == UAR_PAGE_INDEX && has(Feature::RawEthernet) =>
            {
                (Transport::Ethernet, command.is_srq == 0)
            }
            (DRIVER, TYPE_DCT) if has(Feature::Dc) && !self.nic.config.bond => {
                (Transport::Dc, command.is_srq != 0)
            }
            (DRIVER, flags) if flags == TYPE_DCI | UAR_PAGE_INDEX && has(Feature::Dc) => {
                (Transport::Dc, !receives)
            }
            _ => return Err(Errno::OPNOTSUPP),
        };
        valid.then_some(transport).ok_or(Errno::INVAL)
    }

    pub(super) fn create_qp(&mut self, call: &mut Call, command: abi::ExCreateQp) -> Result<()> {
        const IND_TABLE: u32 = 1;
        const BLOCK_MULTICAST_LOOPBACK: u32 = 2;
        let abi::ExCreateQp { base: mut command, create_flags, .. } = match command.comp_mask {
            0 if command.base.qp_type == XRC_RECV => {
                return self.create_xrc_target(call, command.base);
            }
            0 if command.create_flags & !BLOCK_MULTICAST_LOOPBACK == 0 => command,
            IND_TABLE => return self.create_rss_qp(call, command),
            _ => return Err(Errno::OPNOTSUPP),
        };
        let driver: abi::Mlx5CreateQp = call.input(UHW_IN)?;
        let transport = self.transport(&command, driver.flags)?;
        if transport == Transport::Xrc {
            // An initiator receives nothing.
            (command.recv_cq_handle, command.is_srq) = (command.send_cq_handle, 0);
        }
        let dc_key = (driver.flags & TYPE_DCT != 0).then_some(driver.sq_buf_addr_or_access_key);
        // The firmware hears of a DC target only at RTR.
        if dc_key.is_none() {
            self.check_firmware(call)?;
        }
        let srq_handle = (command.is_srq != 0).then_some(command.srq_handle);
        let mut uses = vec![command.pd_handle, command.send_cq_handle, command.recv_cq_handle];
        uses.extend(srq_handle);
        let (page, dbrec, (rq, sq, pinned)) = if dc_key.is_some() {
            Default::default()
        } else {
            uses.push(self.uar_handle(call, driver.bfreg_index)?);
            let rings = self.qp_rings(call, &driver, transport)?;
            (Some(driver.bfreg_index), self.user_dbrec(call, driver.db_addr)?, rings)
        };
        let scatter = driver.flags & SCATTER_CQE != 0
            && !matches!(transport, Transport::Ud | Transport::Ethernet | Transport::Xrc);
        let srq = srq_handle.map(|handle| self.lookup(call, Kind::Srq, handle)).transpose()?;
        ensure(srq.is_none_or(|srqn| self.nic.srqs[srqn].xrc.is_none()), Errno::INVAL)?;
        // The receives of a tag-matching SRQ complete in its own CQ, whatever the QP names.
        let tag_cq = srq.and_then(|srqn| self.nic.srqs[srqn].tags.as_ref()).map(|tags| tags.cq);
        ensure(tag_cq.is_none() || transport == Transport::Rc, Errno::OPNOTSUPP)?;
        let spec = QpSpec {
            device: self.device(call),
            context: call.context,
            transport,
            pd: self.lookup(call, Kind::Pd, command.pd_handle)?,
            send_cq: self.lookup(call, Kind::Cq, command.send_cq_handle)?,
            recv_cq: tag_cq.unwrap_or(self.lookup(call, Kind::Cq, command.recv_cq_handle)?),
            srq,
            dc_key,
            xrcd: None,
            page,
            user_index: driver.uidx & QUEUE_NUMBER_MASK,
            sq,
            rq,
            dbrec,
            scatter_receives: scatter,
            scatter_replies: scatter
                && (command.sq_sig_all != 0 || driver.flags & ALLOW_SCATTER_CQE != 0),
            loopback_unicast: driver.flags & ALLOW_SELF_UNICAST != 0,
            loopback_multicast: match transport {
                Transport::Ud => create_flags & BLOCK_MULTICAST_LOOPBACK == 0,
                _ => driver.flags & ALLOW_SELF_MULTICAST != 0,
            },
        };
        self.check_limits(call, Kind::Qp, pinned)?;

        let cap = abi::QpCap {
            max_recv_wr: rq.map_or(0, |ring| ring.count),
            max_recv_sge: rq.map_or(0, |ring| ring.stride / DS_BYTES as u32),
            ..command.cap
        };
        let qpn = self.nic.create_qp(spec);
        trace!(self.nic.config, "QP {qpn:#x}: {spec:x?}");
        let abi::CreateQp { user_handle, sq_sig_all, .. } = command;
        let object = Object::new(Kind::Qp, call, qpn);
        let qp_handle = self.add(Object { uses, pinned, user_handle, cap, sq_sig_all, ..object });
        if transport == Transport::Ethernet && self.contexts[call.context].devx {
            const RQN_AND_SQN: u32 = 1 << 2 | 1 << 3;
            let (comp_mask, rqn, sqn) = (RQN_AND_SQN, rq_number(qpn), qpn);
            let response = abi::Mlx5CreateQpResp { comp_mask, rqn, sqn, ..Default::default() };
            call.reply(UHW_OUT, response);
        }
        // A DC target learns its number when it reaches RTR.
        reply_qp(call, qp_handle, if dc_key.is_some() { 0 } else { qpn }, cap);
        Ok(())
    }

    /// The receive ring, the send ring, and the bytes they pin. Only on a raw packet QP does the
    /// second not follow the first in one buffer.
    fn qp_rings(
        &self,
        call: &Call,
        driver: &abi::Mlx5CreateQp,
        transport: Transport,
    ) -> Result<(Option<Ring>, Option<Ring>, u64)> {
        let rq_stride = 1u32.checked_shl(driver.rq_wqe_shift).unwrap_or(0);
        let stride_fits = (DS_BYTES as u32..=MAX_RQ_STRIDE).contains(&rq_stride);
        ensure(stride_fits || driver.rq_wqe_count == 0, Errno::INVAL)?;
        ensure(driver.rq_wqe_count.max(driver.sq_wqe_count) <= limits::RING, Errno::INVAL)?;
        let ring = |addr, count, stride| {
            (count > 0).then(|| self.user_ring(call, addr, count, stride)).transpose()
        };
        let len = |ring: Option<Ring>| ring.map_or(0, |ring| ring.memory.len);
        let (apart, start) = (transport == Transport::Ethernet, driver.buf_addr);
        let rq = ring(start, driver.rq_wqe_count, rq_stride)?;
        let sq_addr = if apart { driver.sq_buf_addr_or_access_key } else { start + len(rq) };
        let sq = ring(sq_addr, driver.sq_wqe_count, WQEBB_BYTES as u32)?;
        let pinned = match rq.or(sq) {
            Some(_) if !apart => pinned_by(Extent::new(call.space, start, len(rq) + len(sq))),
            _ => rq.iter().chain(&sq).map(|ring| pinned_by(ring.memory)).sum(),
        };
        Ok((rq, sq, pinned))
    }

    pub(super) fn modify_qp(&mut self, call: &mut Call) -> Result<()> {
        let abi::ModifyQp { dest, qp_handle, attr_mask, settings, .. } = call.input(CORE_IN)?;
        let qpn = self.lookup(call, Kind::Qp, qp_handle)?;
        let mask = Mask::from_bits(attr_mask).ok_or(Errno::OPNOTSUPP)?;
        ensure(!self.nic.rss.contains_key(&qpn), Errno::NOSYS)?;
        let qp = &self.nic.qps[qpn];
        let (from, QpSpec { device, transport, dc_key, .. }) = (qp.state, qp.spec);
        let is_raw = transport == Transport::Ethernet;
        ensure(is_raw || !self.nic.config.roce_is_off(device), Errno::OPNOTSUPP)?;
        let to = if mask.contains(Mask::STATE) { state(settings.qp_state)? } else { from };
        if let Err(why) = transition::check(&qp.spec, from, to, mask) {
            trace!(self.nic.config, "QP {qpn:#x}: {why}");
            return Err(Errno::INVAL);
        }
        let depth = if transport == Transport::Dc {
            self.nic.config.dc_read_depth
        } else {
            limits::RD_ATOMIC
        };
        let mut attrs = updated(qp.attrs, mask, &settings, depth).ok_or(Errno::INVAL)?;
        // Such a Q_Key needs CAP_NET_RAW.
        ensure(!mask.contains(Mask::QKEY) || settings.qkey & CONTROLLED_QKEY == 0, Errno::PERM)?;
        ensure(
            !mask.contains(Mask::CUR_STATE) || state(settings.cur_qp_state)? == from,
            Errno::INVAL,
        )?;
        if mask.contains(Mask::PORT) {
            attrs.port = self.port_id(call, settings.port_num.into())?.number;
        }
        if mask.contains(Mask::AV) {
            ensure(dest.port_num == attrs.port, Errno::INVAL)?;
            attrs.path = self.path(call, &dest)?;
            if transport != Transport::Dc {
                self.resolve(call, &dest)?;
            }
        }
        // The kernel pretends that a dead device has stopped a QP. A raw packet QP is an RQ and an
        // SQ, whose commands get no such pretence.
        let needs_firmware = match (from, to) {
            (State::Reset, State::Reset) => false,
            (_, State::Reset | State::Error) => is_raw,
            _ => dc_key.is_none() || to == State::Rtr,
        };
        if needs_firmware {
            self.check_firmware(call)?;
        }
        if mask.contains(Mask::AV) {
            for handle in self.handles_of(Kind::Qp, qpn) {
                self.objects[handle].dest = dest;
            }
        }
        trace!(self.nic.config, "QP {qpn:#x}: {from:?} to {to:?}, {attrs:x?}");
        self.nic.qps[qpn].attrs = attrs;
        if to == State::Sqd {
            self.nic.drain_sq(qpn);
        }
        // Draining may have failed the QP.
        if to != State::Sqd || self.nic.qps[qpn].state == from {
            self.nic.set_state(qpn, to);
        }
        if dc_key.is_some() && to == State::Rtr {
            call.reply(UHW_OUT, [2 * size_of::<u32>() as u32, qpn]);
        }
        if mask.contains(Mask::EN_SQD_ASYNC_NOTIFY) && settings.en_sqd_async_notify != 0 {
            self.nic.events.push(Event::Qp(qpn, AsyncEvent::SqDrained));
        }
        Ok(())
    }

    pub(super) fn query_qp(&mut self, call: &mut Call) -> Result<()> {
        let command: abi::Handle = call.input(CORE_IN)?;
        let qp = &self.nic.qps[self.lookup(call, Kind::Qp, command.handle)?];
        let Object { cap, sq_sig_all, dest, .. } = self.objects[command.handle];
        if qp.spec.dc_key.is_some() {
            let init = Mask::ACCESS_FLAGS | Mask::PKEY_INDEX | Mask::PORT;
            let known = Mask::STATE | init | Mask::MIN_RNR_TIMER | Mask::AV | Mask::PATH_MTU;
            ensure(command.argument & !known.bits() == 0, Errno::INVAL)?;
            ensure(!matches!(qp.state, State::Reset | State::Init), Errno::INVAL)?;
        }
        let (attrs, datagram) = (&qp.attrs, qp.spec.transport == Transport::Ud);
        let mtu = if datagram { self.nic.port(qp.port()).mtu } else { attrs.mtu };
        let settings = abi::QpSettings {
            qkey: attrs.qkey,
            rq_psn: attrs.rq_psn,
            sq_psn: attrs.sq_psn,
            dest_qp_num: attrs.dest_qpn,
            qp_access_flags: attrs.access.bits(),
            qp_state: qp.state as u8,
            cur_qp_state: qp.state as u8,
            path_mtu: abi::mtu_code(mtu),
            max_rd_atomic: attrs.max_rd_atomic,
            max_dest_rd_atomic: attrs.max_dest_rd_atomic,
            min_rnr_timer: attrs.min_rnr_timer,
            port_num: qp.port().number,
            timeout: attrs.timeout,
            retry_cnt: attrs.retry_cnt,
            rnr_retry: attrs.rnr_retry,
            sq_sig_all,
            ..Default::default()
        };
        call.reply(CORE_OUT, abi::QueryQpResp { dest, cap, settings, ..Default::default() });
        Ok(())
    }
}

pub(super) fn reply_qp(call: &mut Call, qp_handle: u32, qpn: u32, cap: abi::QpCap) {
    let response_length = call.len(CORE_OUT) as u32;
    let reply = abi::ExCreateQpResp { qp_handle, qpn, cap, response_length, ..Default::default() };
    call.reply(CORE_OUT, reply);
}

fn state(code: u8) -> Result<State> {
    use State::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(usize::from(code)).copied().ok_or(Errno::INVAL)
}

/// `attrs` with the settings that `mask` selects, or `None` if one is out of range.
fn updated(
    mut attrs: QpAttrs,
    mask: Mask,
    new: &abi::QpSettings,
    read_depth: u8,
) -> Option<QpAttrs> {
    let at_most = |most, value| (value <= most).then_some(value);
    for bit in mask {
        match bit {
            Mask::TIMEOUT => attrs.timeout = at_most(31, new.timeout)?,
            Mask::RETRY_CNT => attrs.retry_cnt = at_most(7, new.retry_cnt)?,
            Mask::RNR_RETRY => attrs.rnr_retry = at_most(7, new.rnr_retry)?,
            Mask::MIN_RNR_TIMER => attrs.min_rnr_timer = at_most(31, new.min_rnr_timer)?,
            Mask::MAX_QP_RD_ATOMIC => attrs.max_rd_atomic = at_most(read_depth, new.max_rd_atomic)?,
            Mask::MAX_DEST_RD_ATOMIC => {
                attrs.max_dest_rd_atomic = at_most(read_depth, new.max_dest_rd_atomic)?
            }
            Mask::QKEY => attrs.qkey = new.qkey,
            Mask::RQ_PSN => attrs.rq_psn = new.rq_psn & QUEUE_NUMBER_MASK,
            Mask::SQ_PSN => attrs.sq_psn = new.sq_psn & QUEUE_NUMBER_MASK,
            Mask::DEST_QPN => attrs.dest_qpn = new.dest_qp_num & QUEUE_NUMBER_MASK,
            Mask::ACCESS_FLAGS => attrs.access = Access::from_bits_truncate(new.qp_access_flags),
            Mask::PATH_MTU if (1..=5).contains(&new.path_mtu) => attrs.mtu = 128 << new.path_mtu,
            Mask::PATH_MTU => return None,
            Mask::PKEY_INDEX if new.pkey_index != 0 => return None,
            _ => {}
        }
    }
    Some(attrs)
}
