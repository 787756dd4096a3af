//! Creating, changing and querying QPs.

use mlx5_hwdefs::{DS_BYTES, QUEUE_NUMBER_MASK, Transport, WQEBB_BYTES};
use rustix::io::Errno;

use super::abi::{self, CORE_IN, CORE_OUT, UHW_IN};
use super::call::Call;
use super::objects::{Kind, Object, QpRecord, pinned_by};
use super::transition::{self, Mask};
use super::{Host, Kernel, limits};
use crate::nic::{
    Access, AsyncEvent, Event, Extent, GlobalRoute, MAX_RQ_STRIDE, Path, QpAttrs, QpSpec, Ring,
    State,
};

const SCATTER_CQE: u32 = 1 << 1;
const ALLOW_SCATTER_CQE: u32 = 1 << 8;
const UAR_PAGE_INDEX: u32 = 1 << 10;

impl<H: Host> Kernel<H> {
    pub(super) fn create_qp(
        &mut self,
        call: &mut Call,
        command: abi::CreateQp,
    ) -> Result<(), Errno> {
        let transport = match command.qp_type {
            2 => Transport::Rc,
            3 => Transport::Uc,
            4 => Transport::Ud,
            _ => return Err(Errno::OPNOTSUPP),
        };
        let driver: abi::Mlx5CreateQp = self.input(call, UHW_IN)?;
        if driver.flags & !(SCATTER_CQE | ALLOW_SCATTER_CQE) != UAR_PAGE_INDEX {
            return Err(Errno::OPNOTSUPP);
        }
        let srq_handle = (command.is_srq != 0).then_some(command.srq_handle);
        let mut uses = vec![command.pd_handle, command.send_cq_handle, command.recv_cq_handle];
        uses.extend(srq_handle.into_iter().chain([self.uar_handle(call, driver.bfreg_index)?]));
        let (rq, sq, pinned) = self.qp_rings(call, &driver)?;
        let scatter = driver.flags & SCATTER_CQE != 0 && transport != Transport::Ud;
        let spec = QpSpec {
            device: self.device(call),
            transport,
            pd: self.lookup(call, Kind::Pd, command.pd_handle)?,
            send_cq: self.lookup(call, Kind::Cq, command.send_cq_handle)?,
            recv_cq: self.lookup(call, Kind::Cq, command.recv_cq_handle)?,
            srq: srq_handle.map(|handle| self.lookup(call, Kind::Srq, handle)).transpose()?,
            page: driver.bfreg_index,
            user_index: driver.uidx & QUEUE_NUMBER_MASK,
            sq,
            rq,
            dbrec: self.user_dbrec(call, driver.db_addr)?,
            scatter_receives: scatter,
            scatter_replies: scatter
                && (command.sq_sig_all != 0 || driver.flags & ALLOW_SCATTER_CQE != 0),
        };
        self.admit(call, Kind::Qp, pinned)?;

        let granted = abi::QpCap {
            max_recv_wr: rq.map_or(0, |ring| ring.count),
            max_recv_sge: rq.map_or(0, |ring| ring.stride / DS_BYTES as u32),
            ..command.cap
        };
        let (qpn, cap, user_handle) = (self.nic.create_qp(spec), granted, command.user_handle);
        self.nic.config.trace(format_args!("QP {qpn:#x}: {spec:x?}"));
        let qp =
            Some(Box::new(QpRecord { cap, sq_sig_all: command.sq_sig_all, ..Default::default() }));
        let qp_handle =
            self.add(Object { uses, pinned, user_handle, qp, ..Object::new(Kind::Qp, call, qpn) });
        let response_length = call.len(CORE_OUT) as u32;
        call.reply(
            CORE_OUT,
            abi::ExCreateQpResp { qp_handle, qpn, cap, response_length, ..Default::default() },
        );
        Ok(())
    }

    /// The receive ring and the send ring that follows it in one buffer, and the bytes they pin.
    fn qp_rings(
        &mut self,
        call: &Call,
        driver: &abi::Mlx5CreateQp,
    ) -> Result<(Option<Ring>, Option<Ring>, u64), Errno> {
        let rq_stride = 1u32.checked_shl(driver.rq_wqe_shift).unwrap_or(0);
        let rq_fits =
            driver.rq_wqe_count == 0 || (DS_BYTES as u32..=MAX_RQ_STRIDE).contains(&rq_stride);
        if !rq_fits || driver.rq_wqe_count.max(driver.sq_wqe_count) > limits::RING {
            return Err(Errno::INVAL);
        }
        let mut end = driver.buf_addr;
        let mut ring = |count, stride| {
            let ring = (count > 0).then(|| self.user_ring(call, end, count, stride)).transpose()?;
            end += ring.map_or(0, |ring| ring.memory.len);
            Ok::<_, Errno>(ring)
        };
        let (rq, sq) =
            (ring(driver.rq_wqe_count, rq_stride)?, ring(driver.sq_wqe_count, WQEBB_BYTES as u32)?);
        let buffer =
            rq.or(sq).map(|_| Extent::new(call.space, driver.buf_addr, end - driver.buf_addr));
        Ok((rq, sq, buffer.map_or(0, pinned_by)))
    }

    /// Checks an address as the kernel does: its source must exist, whatever its destination.
    pub(super) fn path(&self, call: &Call, dest: &abi::QpDest) -> Result<Path, Errno> {
        let global = (dest.is_global != 0).then(|| GlobalRoute {
            dgid: dest.dgid.into(),
            sgid_index: dest.sgid_index,
            flow_label: dest.flow_label,
            hop_limit: dest.hop_limit,
            traffic_class: dest.traffic_class,
        });
        let gids = self.nic.ports[self.device(call)].gids.len();
        match global.map(|route| route.sgid_index) {
            _ if dest.port_num != 1 => Err(Errno::INVAL),
            None if self.nic.config.is_roce() => Err(Errno::INVAL),
            Some(index) if u32::from(index) >= limits::GID_TABLE => Err(Errno::INVAL),
            Some(index) if usize::from(index) >= gids => Err(Errno::NODATA),
            _ => Ok(Path { dlid: dest.dlid, sl: dest.sl, global }),
        }
    }

    pub(super) fn modify_qp(&mut self, call: &mut Call) -> Result<(), Errno> {
        let abi::ModifyQp { dest, qp_handle, attr_mask, settings, .. } =
            self.input(call, CORE_IN)?;
        let qpn = self.lookup(call, Kind::Qp, qp_handle)?;
        let mask = Mask::from_bits(attr_mask).ok_or(Errno::OPNOTSUPP)?;
        let qp = &self.nic.qps[qpn];
        let from = qp.state();
        let to = if mask.contains(Mask::STATE) { state(settings.qp_state)? } else { from };
        if let Err(why) = transition::check(qp.spec.transport, from, to, mask) {
            self.nic.config.trace(format_args!("QP {qpn:#x}: {why}"));
            return Err(Errno::INVAL);
        }
        let mut attrs = updated(qp.attrs, mask, &settings).ok_or(Errno::INVAL)?;
        if mask.contains(Mask::CUR_STATE) && state(settings.cur_qp_state)? != from {
            return Err(Errno::INVAL);
        }
        if mask.contains(Mask::AV) {
            attrs.path = self.path(call, &dest)?;
            self.objects[qp_handle].qp.get_or_insert_default().dest = dest;
        }
        self.nic.config.trace(format_args!("QP {qpn:#x}: {from:?} to {to:?}, {attrs:x?}"));
        self.nic.qps[qpn].attrs = attrs;
        self.nic.set_state(qpn, to);
        // A WQE runs whole or not at all, so the queue has always drained.
        if mask.contains(Mask::EN_SQD_ASYNC_NOTIFY) && settings.en_sqd_async_notify != 0 {
            self.nic.events.push(Event::Qp(qpn, AsyncEvent::SqDrained));
        }
        Ok(())
    }

    pub(super) fn query_qp(&mut self, call: &mut Call) -> Result<(), Errno> {
        let command: abi::Handle = self.input(call, CORE_IN)?;
        let qp = &self.nic.qps[self.lookup(call, Kind::Qp, command.handle)?];
        let record = self.objects[command.handle].qp.as_deref().ok_or(Errno::INVAL)?;
        let (attrs, datagram) = (&qp.attrs, qp.spec.transport == Transport::Ud);
        let settings = abi::QpSettings {
            qkey: attrs.qkey,
            rq_psn: attrs.rq_psn,
            sq_psn: attrs.sq_psn,
            dest_qp_num: attrs.dest_qpn,
            qp_access_flags: attrs.access.bits(),
            qp_state: qp.state() as u8,
            cur_qp_state: qp.state() as u8,
            path_mtu: abi::mtu_code(if datagram {
                self.nic.ports[qp.spec.device].mtu
            } else {
                attrs.mtu
            }),
            max_rd_atomic: attrs.max_rd_atomic,
            max_dest_rd_atomic: attrs.max_dest_rd_atomic,
            min_rnr_timer: attrs.min_rnr_timer,
            port_num: 1,
            timeout: attrs.timeout,
            retry_cnt: attrs.retry_cnt,
            rnr_retry: attrs.rnr_retry,
            sq_sig_all: record.sq_sig_all,
            ..Default::default()
        };
        call.reply(
            CORE_OUT,
            abi::QueryQpResp { dest: record.dest, cap: record.cap, settings, ..Default::default() },
        );
        Ok(())
    }
}

fn state(code: u8) -> Result<State, Errno> {
    use State::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(usize::from(code)).copied().ok_or(Errno::INVAL)
}

/// `attrs` with the settings that `mask` selects, or `None` if one is out of range.
fn updated(mut attrs: QpAttrs, mask: Mask, new: &abi::QpSettings) -> Option<QpAttrs> {
    let bounded = [
        (Mask::TIMEOUT, &mut attrs.timeout, new.timeout, 31),
        (Mask::RETRY_CNT, &mut attrs.retry_cnt, new.retry_cnt, 7),
        (Mask::RNR_RETRY, &mut attrs.rnr_retry, new.rnr_retry, 7),
        (Mask::MIN_RNR_TIMER, &mut attrs.min_rnr_timer, new.min_rnr_timer, 31),
        (Mask::MAX_QP_RD_ATOMIC, &mut attrs.max_rd_atomic, new.max_rd_atomic, limits::RD_ATOMIC),
        (
            Mask::MAX_DEST_RD_ATOMIC,
            &mut attrs.max_dest_rd_atomic,
            new.max_dest_rd_atomic,
            limits::RD_ATOMIC,
        ),
    ];
    for (_, field, value, most) in bounded.into_iter().filter(|(bit, ..)| mask.contains(*bit)) {
        *field = (value <= most).then_some(value)?;
    }
    let words = [
        (Mask::QKEY, &mut attrs.qkey, new.qkey),
        (Mask::RQ_PSN, &mut attrs.rq_psn, new.rq_psn & QUEUE_NUMBER_MASK),
        (Mask::SQ_PSN, &mut attrs.sq_psn, new.sq_psn & QUEUE_NUMBER_MASK),
        (Mask::DEST_QPN, &mut attrs.dest_qpn, new.dest_qp_num & QUEUE_NUMBER_MASK),
    ];
    words
        .into_iter()
        .filter(|(bit, ..)| mask.contains(*bit))
        .for_each(|(_, field, value)| *field = value);
    if mask.contains(Mask::ACCESS_FLAGS) {
        attrs.access = Access::from_bits_truncate(new.qp_access_flags);
    }
    if mask.contains(Mask::PATH_MTU) {
        attrs.mtu = (1..=5).contains(&new.path_mtu).then(|| 128 << new.path_mtu)?;
    }
    let bad_port = mask.contains(Mask::PORT) && new.port_num != 1;
    let bad_pkey = mask.contains(Mask::PKEY_INDEX) && new.pkey_index != 0;
    (!bad_port && !bad_pkey).then_some(attrs)
}
