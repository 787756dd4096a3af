//! Ports, their GID tables, and the addresses that use them.

use std::net::Ipv6Addr;

use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::abi::{self, CORE_IN, CORE_OUT};
use super::call::{Call, ensure};
use super::objects::Object;
use super::{Host, Kernel};
use crate::config::Gid;
use crate::nic::device::{AsyncEvent, Event};
use crate::nic::fabric::port::{GidEntry, GidType, GlobalRoute, Path, PortId, is_multicast};

impl<H: Host> Kernel<H> {
    /// The caller's port of this number.
    pub(super) fn port_id(&self, call: &Call, number: u64) -> Result<PortId> {
        let number = number.try_into().ok().filter(|number| self.nic.config.has_port(*number));
        Ok(PortId { device: self.device(call), number: number.ok_or(Errno::INVAL)? })
    }

    pub(super) fn query_port(&mut self, call: &mut Call) -> Result<()> {
        let command: abi::QueryPort = call.input(CORE_IN)?;
        let port = self.nic.port(self.port_id(call, command.port_num.into())?);
        let ethernet = port.is_ethernet();
        // ACTIVE and LinkUp, or DOWN and Disabled.
        let (state, phys_state) = if port.up { (4, 5) } else { (1, 3) };
        let response = abi::QueryPortResp {
            port_cap_flags: port.cap_flags(),
            max_msg_sz: self.nic.config.max_message,
            gid_tbl_len: port.gids.len() as u32,
            pkey_tbl_len: 1,
            lid: port.lid,
            sm_lid: (!ethernet).into(),
            state,
            max_mtu: abi::mtu_code(4096),
            active_mtu: abi::mtu_code(port.mtu),
            max_vl_num: 3,
            // Four lanes of 25 Gb/s.
            active_width: 2,
            active_speed: 32,
            phys_state,
            link_layer: 1 + u8::from(ethernet),
            flags: port.needs_grh.into(),
            ..Default::default()
        };
        call.reply(CORE_OUT, response);
        Ok(())
    }

    fn gid(&self, port: PortId, index: u64) -> Result<GidEntry> {
        let slot =
            index.try_into().ok().and_then(|index: usize| self.nic.port(port).gids.get(index));
        slot.ok_or(Errno::INVAL)?.ok_or(Errno::NODATA)
    }

    fn describe_gid(&self, port: PortId, index: u64) -> Result<abi::GidEntry> {
        // The interface must exist, and `lo` has this index everywhere.
        const LOOPBACK: u32 = 1;
        let gid = self.gid(port, index)?;
        let (gid_type, netdev_ifindex) = match gid.kind {
            _ if !self.nic.config.is_ethernet() => (0, 0),
            GidType::V1 => (1, LOOPBACK),
            GidType::RoceV2 => (2, LOOPBACK),
        };
        let (gid_index, port_num) = (index as u32, port.number.into());
        Ok(abi::GidEntry {
            gid: gid.address.octets(),
            gid_index,
            port_num,
            gid_type,
            netdev_ifindex,
        })
    }

    pub(super) fn query_gid_entry(&mut self, call: &mut Call) -> Result<()> {
        let [port, index, flags, entry] = [0, 1, 2, 3];
        ensure(call.value(flags)? == 0, Errno::INVAL)?;
        call.probe(entry)?;
        let port = self.port_id(call, call.value(port)?)?;
        call.reply(entry, self.describe_gid(port, call.value(index)?)?);
        Ok(())
    }

    pub(super) fn query_gid_table(&mut self, call: &mut Call) -> Result<()> {
        let [entry_size, flags, entries, count] = [0, 1, 2, 3];
        let is_known = call.value(entry_size)? == size_of::<abi::GidEntry>() as u64;
        ensure(is_known && call.value(flags).unwrap_or(0) == 0, Errno::INVAL)?;
        call.probe(entries)?;
        let mut table = Vec::new();
        for number in 1..=self.nic.config.ports {
            let port = PortId { device: self.device(call), number };
            let indexes = 0..self.nic.port(port).gids.len() as u64;
            table.extend(indexes.filter_map(|index| self.describe_gid(port, index).ok()));
        }
        // Even an empty table needs room for one entry.
        ensure(call.len(entries) / size_of::<abi::GidEntry>() >= table.len().max(1), Errno::INVAL)?;
        call.reply_bytes(entries, table.as_bytes());
        call.reply(count, table.len() as u64);
        Ok(())
    }

    /// Checks an address as the kernel does: its source must exist, whatever its destination.
    pub(super) fn path(&self, call: &Call, dest: &abi::QpDest) -> Result<Path> {
        let port = self.port_id(call, dest.port_num.into())?;
        let global = (dest.is_global != 0).then(|| GlobalRoute {
            dgid: dest.dgid.into(),
            sgid_index: dest.sgid_index,
            flow_label: dest.flow_label,
            hop_limit: dest.hop_limit,
            traffic_class: dest.traffic_class,
        });
        match global {
            Some(route) => _ = self.gid(port, route.sgid_index.into())?,
            None => ensure(!self.nic.port(port).needs_grh, Errno::INVAL)?,
        }
        Ok(Path { dlid: dest.dlid, sl: dest.sl, global })
    }

    /// Checks that the MAC address of a RoCE destination can be found. The IP stack finds most,
    /// and needs both ends to be IPv4 or both IPv6.
    pub(super) fn resolve(&self, call: &Call, dest: &abi::QpDest) -> Result<()> {
        if !self.nic.config.is_ethernet() {
            return Ok(());
        }
        let source = self.gid(self.port_id(call, dest.port_num.into())?, dest.sgid_index.into())?;
        let dgid = Ipv6Addr::from(dest.dgid);
        let holds_mac = source.kind == GidType::V1 && dgid.to_bits() >> 64 == 0xfe80 << 48;
        ensure(is_multicast(dgid) || holds_mac || source.shares_family(dgid), Errno::INVAL)
    }

    /// Adds or removes a GID, as a change of the interface's addresses does. The error says why
    /// Linux would not.
    pub(crate) fn set_gid(
        &mut self,
        id: PortId,
        index: u8,
        gid: Option<Gid>,
    ) -> std::result::Result<(), String> {
        let port = self.nic.port(id);
        let Some(old) = port.gids.get(usize::from(index)).filter(|_| port.is_ethernet()) else {
            return Err(format!("the port has no RoCE GID index {index}"));
        };
        let new = gid.map(|gid| GidEntry::new(&self.nic.config, id, index, gid));
        let holds = |Object { context, dest, .. }: &Object| {
            let source = (self.contexts[*context].device, dest.port_num, dest.sgid_index);
            dest.is_global != 0 && source == (id.device, id.number, index)
        };
        if let Some(new) = new {
            let same = |gid: &GidEntry| (gid.address, gid.kind) == (new.address, new.kind);
            if port.gids.iter().flatten().any(same) {
                return Err("the table has that entry already".into());
            } else if old.is_some() || !self.objects.select(holds).is_empty() {
                return Err(format!(
                    "index {index} is full, or a QP or an address handle names it"
                ));
            }
        } else if old.is_none() {
            return Err(format!("index {index} is empty already"));
        }
        self.nic.port_mut(id).gids[usize::from(index)] = new;
        self.nic.events.push(Event::Port(id, AsyncEvent::GidChange));
        Ok(())
    }
}
