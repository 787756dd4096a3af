//! Receive work queues, their indirection tables, and the RSS QPs that use those.
//!
//! To the NIC a work queue is a raw packet QP with no send queue, and an RSS QP one with no queue.

use mlx5_hwdefs::{DS_BYTES, QUEUE_NUMBER_MASK, Transport};
use rustix::io::{Errno, Result};

use super::abi::{self, CORE_IN, CORE_OUT, UHW_IN};
use super::call::{Call, ensure};
use super::objects::{Kind, Object, pinned_by};
use super::qp::{ALLOW_SELF_LOOPBACK, ALLOW_SELF_MULTICAST, ALLOW_SELF_UNICAST, reply_qp};
use super::{Host, Kernel, limits};
use crate::config::Feature;
use crate::nic::fabric::rss::{HashFields, Rss};
use crate::nic::queue::qp::{QpSpec, State};
use crate::nic::queue::rq::MAX_RQ_STRIDE;

/// The one hash function.
pub(super) const TOEPLITZ: u8 = 1;

impl<H: Host> Kernel<H> {
    fn raw_spec(&self, call: &Call, pd_handle: u32) -> Result<QpSpec> {
        ensure(self.nic.config.has(Feature::Rss), Errno::OPNOTSUPP)?;
        let pd = self.lookup(call, Kind::Pd, pd_handle)?;
        Ok(QpSpec { pd, ..QpSpec::bare(self.device(call), call.context, Transport::Ethernet) })
    }

    pub(super) fn create_wq(&mut self, call: &mut Call) -> Result<()> {
        let command: abi::CreateWq = call.input(CORE_IN)?;
        let driver: abi::Mlx5CreateWq = call.input(UHW_IN)?;
        let abi::CreateWq { user_handle, pd_handle, cq_handle, .. } = command;
        let spec = self.raw_spec(call, pd_handle)?;
        let extras = command.comp_mask | command.create_flags | driver.flags | driver.comp_mask;
        ensure(extras == 0, Errno::OPNOTSUPP)?;
        let (count, stride) =
            (driver.rq_wqe_count, 1u32.checked_shl(driver.rq_wqe_shift).unwrap_or(0));
        let fits = count <= limits::RING && (DS_BYTES as u32..=MAX_RQ_STRIDE).contains(&stride);
        ensure(command.wq_type == 0 && fits, Errno::INVAL)?;
        let ring = self.user_ring(call, driver.buf_addr, count, stride)?;
        let spec = QpSpec {
            recv_cq: self.lookup(call, Kind::Cq, cq_handle)?,
            user_index: driver.user_index & QUEUE_NUMBER_MASK,
            rq: Some(ring),
            dbrec: self.user_dbrec(call, driver.db_addr)?,
            ..spec
        };
        let (uses, pinned) = (vec![pd_handle, cq_handle], pinned_by(ring.memory));
        self.check_limits(call, Kind::Wq, pinned)?;
        let wqn = self.nic.create_qp(spec);
        let handle =
            self.add(Object { uses, pinned, user_handle, ..Object::new(Kind::Wq, call, wqn) });
        let length = call.len(CORE_OUT) as u32;
        call.reply(CORE_OUT, [0, length, handle, count, stride / DS_BYTES as u32, wqn]);
        Ok(())
    }

    pub(super) fn modify_wq(&mut self, call: &mut Call) -> Result<()> {
        const STATE: u32 = 1;
        const CURRENT_STATE: u32 = 2;
        let abi::ModifyWq { attr_mask, wq_handle, wq_state, curr_wq_state } =
            call.input(CORE_IN)?;
        let wqn = self.lookup(call, Kind::Wq, wq_handle)?;
        ensure(attr_mask & !(STATE | CURRENT_STATE) == 0, Errno::OPNOTSUPP)?;
        let from = self.nic.qps[wqn].state;
        let state = |bit, code: u32| match attr_mask & bit {
            0 => Some(from),
            _ => [State::Reset, State::Rtr, State::Error].get(code as usize).copied(),
        };
        let to = state(STATE, wq_state).ok_or(Errno::INVAL)?;
        let is_step =
            !matches!((from, to), (State::Reset, State::Error) | (State::Error, State::Rtr));
        ensure(
            attr_mask != 0 && is_step && state(CURRENT_STATE, curr_wq_state) == Some(from),
            Errno::INVAL,
        )?;
        self.nic.set_state(wqn, to);
        Ok(())
    }

    /// A table is no more than the handles that it uses.
    pub(super) fn create_rwq_ind_table(&mut self, call: &mut Call) -> Result<()> {
        let [comp_mask, log_size]: [u32; 2] = call.input(CORE_IN)?;
        ensure(self.nic.config.has(Feature::Rss) && comp_mask == 0, Errno::OPNOTSUPP)?;
        ensure(log_size <= limits::RWQ_TABLE.ilog2(), Errno::INVAL)?;
        let bytes = call.input_bytes(CORE_IN, 4 * (2 + (1 << log_size)))?;
        let uses = Vec::from_iter(bytes.as_chunks().0[2..].iter().copied().map(u32::from_ne_bytes));
        uses.iter().try_for_each(|handle| self.lookup(call, Kind::Wq, *handle).map(drop))?;
        self.check_limits(call, Kind::RwqIndTable, 0)?;
        let handle = self.add(Object { uses, ..Object::new(Kind::RwqIndTable, call, 0) });
        call.reply(CORE_OUT, [0, call.len(CORE_OUT) as u32, handle, handle]);
        Ok(())
    }

    pub(super) fn create_rss_qp(
        &mut self,
        call: &mut Call,
        command: abi::ExCreateQp,
    ) -> Result<()> {
        const RAW_PACKET: u8 = 8;
        let abi::ExCreateQp { base, create_flags, rwq_ind_tbl_handle, .. } = command;
        let driver: abi::Mlx5CreateQpRss = call.input(UHW_IN)?;
        let spec = QpSpec {
            loopback_unicast: driver.flags & ALLOW_SELF_UNICAST != 0,
            loopback_multicast: driver.flags & ALLOW_SELF_MULTICAST != 0,
            ..self.raw_spec(call, base.pd_handle)?
        };
        let table = &self.objects[self.lookup(call, Kind::RwqIndTable, rwq_ind_tbl_handle)?].uses;
        let table = Vec::from_iter(table.iter().map(|wq| self.objects[*wq].number));
        let extras = create_flags | driver.comp_mask | driver.flags & !ALLOW_SELF_LOOPBACK;
        let is_plain =
            base.qp_type == RAW_PACKET && extras == 0 && driver.rx_hash_function == TOEPLITZ;
        let fields = driver.rx_hash_fields_mask.try_into().ok().and_then(HashFields::from_bits);
        let fields = fields.filter(|_| is_plain).ok_or(Errno::OPNOTSUPP)?;
        let key = driver.rx_hash_key.as_flattened().get(..driver.rx_key_len.into());
        let rss = key.and_then(|key| Rss::new(fields, key, table)).ok_or(Errno::INVAL)?;
        self.check_firmware(call)?;
        self.check_limits(call, Kind::Qp, 0)?;

        let qpn = self.nic.create_qp(spec);
        self.nic.rss.insert(qpn, rss);
        self.nic.set_state(qpn, State::Rtr);
        let (uses, user_handle) = (vec![base.pd_handle, rwq_ind_tbl_handle], base.user_handle);
        let handle = self.add(Object { uses, user_handle, ..Object::new(Kind::Qp, call, qpn) });
        reply_qp(call, handle, qpn, abi::QpCap::default());
        Ok(())
    }
}
