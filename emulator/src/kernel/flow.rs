//! Flow-steering rules.

use mlx5_hwdefs::Transport;
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use super::abi::{self, CORE_IN, CORE_OUT};
use super::call::{Call, ensure};
use super::objects::{Kind, Object};
use super::{Host, Kernel};
use crate::config::trace;
use crate::nic::fabric::steering::{Fields, Filter, Flow, FlowKind, Layer};

const DONT_TRAP: u32 = 1 << 1;
const MAX_SPECS: u8 = 10;
const LAST_PRIORITY: u16 = 15;

/// Adds one `ibv_flow_spec` to a rule. A filter is a value and then a mask of the same size.
fn add_spec(flow: &mut Flow, kind: u32, body: &[u8]) -> Result<()> {
    const TAG: u32 = 0x1000;
    const DROP: u32 = 0x1001;
    let (layer, known) = match kind {
        0x20 => (Layer::Ethernet, 16),
        0x30 => (Layer::Ipv4, 12),
        0x31 => (Layer::Ipv6, 40),
        0x40 => (Layer::Tcp, 4),
        0x41 => (Layer::Udp, 4),
        TAG => {
            let (tag, _) = u32::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
            // The kernel allows no tag on a default rule.
            let tagged = matches!(flow.kind, FlowKind::Normal | FlowKind::Copying);
            flow.tag = Some(tag).filter(|tag| tagged && *tag < 1 << 24).ok_or(Errno::INVAL)?;
            return Ok(());
        }
        DROP => {
            flow.qpn = None;
            return Ok(());
        }
        _ => return Err(Errno::OPNOTSUPP),
    };
    ensure(body.len().is_multiple_of(8) && (1..=2 * known).contains(&body.len()), Errno::INVAL)?;
    let (value, mask) = body.split_at(body.len() / 2);
    let pad = |bytes: &[u8]| -> Fields { std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0)) };
    flow.filters.push(Filter { layer, value: pad(value), mask: pad(mask) });
    Ok(())
}

/// Whether a rule looks into TCP or UDP, with neither an IP spec nor the EtherType of an IP version.
fn lacks_ip_version(filters: &[Filter]) -> bool {
    const IP_ETHER_TYPES: [[u8; 2]; 2] = [[0x08, 0x00], [0x86, 0xdd]];
    let names_version = |Filter { layer, value, mask }: &Filter| match layer {
        Layer::Ethernet => {
            mask[12..14] == [0xff; 2] && IP_ETHER_TYPES.contains(&[value[12], value[13]])
        }
        _ => matches!(layer, Layer::Ipv4 | Layer::Ipv6),
    };
    filters.iter().any(|filter| matches!(filter.layer, Layer::Tcp | Layer::Udp))
        && !filters.iter().any(names_version)
}

impl<H: Host> Kernel<H> {
    pub(super) fn create_flow(&mut self, call: &mut Call) -> Result<()> {
        let command: abi::CreateFlow = call.input(CORE_IN)?;
        let qpn = self.lookup(call, Kind::Qp, command.qp_handle)?;
        ensure(self.nic.qps[qpn].spec.transport == Transport::Ethernet, Errno::OPNOTSUPP)?;
        ensure(command.comp_mask == 0, Errno::INVAL)?;
        ensure(command.num_of_specs <= MAX_SPECS, Errno::INVAL)?;
        ensure(command.priority <= LAST_PRIORITY, Errno::NOMEM)?;
        let kind = match (command.kind, command.flags) {
            (0, 0) => FlowKind::Normal,
            (0, DONT_TRAP) => FlowKind::Copying,
            (1, 0) => FlowKind::Default,
            (2, 0) => FlowKind::MulticastDefault,
            (3, 0) => FlowKind::Sniffer,
            (_, 0 | DONT_TRAP) => return Err(Errno::INVAL),
            _ => return Err(Errno::OPNOTSUPP),
        };
        let (port, priority) = (self.port_id(call, command.port.into())?, command.priority);
        let mut flow = Flow { port, qpn: Some(qpn), kind, priority, filters: Vec::new(), tag: 0 };

        let start = size_of_val(&command);
        let bytes = call.input_bytes(CORE_IN, start + usize::from(command.size))?;
        let mut specs = &bytes[start..];
        for _ in 0..command.num_of_specs {
            let (header, _) = abi::FlowSpec::read_from_prefix(specs).map_err(|_| Errno::INVAL)?;
            let spec = specs.split_off(..header.size.into()).ok_or(Errno::INVAL)?;
            let body = spec.get(size_of_val(&header)..).ok_or(Errno::INVAL)?;
            if kind != FlowKind::Sniffer {
                add_spec(&mut flow, header.kind, body)?;
            }
        }
        ensure(specs.is_empty(), Errno::INVAL)?;
        ensure(!self.nic.config.cautious || !lacks_ip_version(&flow.filters), Errno::INVAL)?;
        self.check_limits(call, Kind::Flow, 0)?;

        let layers: Vec<_> = flow.filters.iter().map(|filter| filter.layer).collect();
        trace!(self.nic.config, "QP {qpn:#x}: {kind:?} rule {priority} on {layers:?}");
        let (number, uses) = (self.nic.flows.insert(|_| flow), vec![command.qp_handle]);
        let handle = self.add(Object { uses, ..Object::new(Kind::Flow, call, number) });
        call.reply(CORE_OUT, [0, handle]);
        Ok(())
    }
}
