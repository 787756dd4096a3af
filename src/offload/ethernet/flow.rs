//! Flow steering.

use std::ffi::c_uint;
use std::fmt;
use std::net::IpAddr;

use crate::error::{Error, Result, at_most};
use crate::qp::{Ethernet, QueuePair};
use crate::sys::verbs::*;
use crate::sys::{self, FlowSpecs};

const VLAN_ID_MASK: u16 = 0xfff;

/// Which frames a rule takes. A frame must match all that is set.
///
/// ```
/// use mlx5_direct::Flow;
///
/// let dns = Flow::matching().destination_ip([192, 0, 2, 1].into()).udp(None, Some(53));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Flow {
    kind: c_uint,
    priority: u16,
    fields: Fields,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Fields {
    source_mac: Option<[u8; 6]>,
    destination_mac: Option<[u8; 6]>,
    ether_type: Option<u16>,
    vlan: Option<u16>,
    source_ip: Option<IpAddr>,
    destination_ip: Option<IpAddr>,
    /// The kind of specification, and the source and destination ports.
    ports: Option<(c_uint, Option<u16>, Option<u16>)>,
}

impl Flow {
    /// Takes the frames that match from the kernel's network stack: until more is set, all.
    pub fn matching() -> Self {
        Self { kind: IBV_FLOW_ATTR_NORMAL, priority: 0, fields: Fields::default() }
    }

    /// Takes the frames that no other rule does. It can match nothing more.
    pub fn leftovers() -> Self {
        Self { kind: IBV_FLOW_ATTR_ALL_DEFAULT, ..Self::matching() }
    }

    /// Takes a copy of every frame. It can match nothing more.
    pub fn sniffer() -> Self {
        Self { kind: IBV_FLOW_ATTR_SNIFFER, ..Self::matching() }
    }

    /// Of two rules that match, the one with the lower number wins. Default 0.
    pub fn priority(self, priority: u16) -> Self {
        Self { priority, ..self }
    }

    fn with(mut self, change: impl FnOnce(&mut Fields)) -> Self {
        change(&mut self.fields);
        self
    }

    /// The source MAC address.
    pub fn source_mac(self, mac: [u8; 6]) -> Self {
        self.with(|fields| fields.source_mac = Some(mac))
    }

    /// The destination MAC address.
    pub fn destination_mac(self, mac: [u8; 6]) -> Self {
        self.with(|fields| fields.destination_mac = Some(mac))
    }

    /// The EtherType.
    pub fn ether_type(self, ether_type: u16) -> Self {
        self.with(|fields| fields.ether_type = Some(ether_type))
    }

    /// The 12-bit VLAN number.
    pub fn vlan(self, id: u16) -> Self {
        self.with(|fields| fields.vlan = Some(id))
    }

    /// The source IP address.
    pub fn source_ip(self, address: IpAddr) -> Self {
        self.with(|fields| fields.source_ip = Some(address))
    }

    /// The destination IP address.
    pub fn destination_ip(self, address: IpAddr) -> Self {
        self.with(|fields| fields.destination_ip = Some(address))
    }

    /// TCP, from and to these ports or any.
    pub fn tcp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        self.with(|fields| fields.ports = Some((IBV_FLOW_SPEC_TCP, source, destination)))
    }

    /// UDP, from and to these ports or any.
    pub fn udp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        self.with(|fields| fields.ports = Some((IBV_FLOW_SPEC_UDP, source, destination)))
    }

    fn specs(&self) -> Result<FlowSpecs> {
        let Fields { source_ip, destination_ip, ports, vlan, .. } = self.fields;
        let mut specs = FlowSpecs::default();
        if self.kind != IBV_FLOW_ATTR_NORMAL {
            return match self.fields == Fields::default() {
                true => Ok(specs),
                false => {
                    Err(Error::invalid("only Flow::matching can match fields: start from that"))
                }
            };
        }
        at_most("the VLAN number", vlan.unwrap_or(0), VLAN_ID_MASK, "a VLAN tag")?;
        specs.eth = Some(self.fields.ethernet());

        let addresses = [source_ip, destination_ip];
        let v4 = addresses.map(|address| match address {
            Some(IpAddr::V4(address)) => Some(address.to_bits().to_be()),
            _ => None,
        });
        let v6 = addresses.map(|address| match address {
            Some(IpAddr::V6(address)) => Some(address.octets()),
            _ => None,
        });
        match (v4 != [None; 2], v6 != [None; 2]) {
            (true, true) => {
                return Err(Error::invalid("a rule cannot mix IPv4 and IPv6: make one for each"));
            }
            (true, _) => {
                let filter = |[src_ip, dst_ip]: [u32; 2]| ibv_flow_ipv4_filter { src_ip, dst_ip };
                let (val, mask) = value_and_mask(v4, u32::MAX, filter);
                let size = size_of::<ibv_flow_spec_ipv4>() as u16;
                specs.ipv4 = Some(ibv_flow_spec_ipv4 { kind: IBV_FLOW_SPEC_IPV4, size, val, mask });
            }
            (_, true) => {
                let filter = |[src_ip, dst_ip]: [[u8; 16]; 2]| ibv_flow_ipv6_filter {
                    src_ip,
                    dst_ip,
                    ..Default::default()
                };
                let (val, mask) = value_and_mask(v6, [u8::MAX; 16], filter);
                let size = size_of::<ibv_flow_spec_ipv6>() as u16;
                specs.ipv6 = Some(ibv_flow_spec_ipv6 { kind: IBV_FLOW_SPEC_IPV6, size, val, mask });
            }
            _ => {}
        }

        specs.ports = ports.map(|(kind, source, destination)| {
            let filter =
                |[src_port, dst_port]: [u16; 2]| ibv_flow_tcp_udp_filter { src_port, dst_port };
            let ports = [source, destination].map(|port| port.map(u16::to_be));
            let (val, mask) = value_and_mask(ports, u16::MAX, filter);
            ibv_flow_spec_tcp_udp {
                kind,
                size: size_of::<ibv_flow_spec_tcp_udp>() as u16,
                val,
                mask,
            }
        });
        Ok(specs)
    }
}

impl Fields {
    fn ethernet(&self) -> ibv_flow_spec_eth {
        let filter = |[src_mac, dst_mac]: [[u8; 6]; 2]| ibv_flow_eth_filter {
            src_mac,
            dst_mac,
            ..Default::default()
        };
        let (mut val, mut mask) =
            value_and_mask([self.source_mac, self.destination_mac], [u8::MAX; 6], filter);
        if let Some(ether_type) = self.ether_type {
            (val.ether_type, mask.ether_type) = (ether_type.to_be(), u16::MAX);
        }
        if let Some(id) = self.vlan {
            (val.vlan_tag, mask.vlan_tag) = (id.to_be(), VLAN_ID_MASK.to_be());
        }
        ibv_flow_spec_eth {
            kind: IBV_FLOW_SPEC_ETH,
            size: size_of::<ibv_flow_spec_eth>() as u16,
            val,
            mask,
        }
    }
}

/// The two filters of a specification that matches a source and a destination, where they are set.
fn value_and_mask<T: Copy + Default, F>(
    ends: [Option<T>; 2],
    ones: T,
    filter: impl Fn([T; 2]) -> F,
) -> (F, F) {
    let mask = ends.map(|end| end.map_or_else(T::default, |_| ones));
    (filter(ends.map(Option::unwrap_or_default)), filter(mask))
}

/// Steers frames to a QP until it is dropped. It holds across a reset of the QP.
#[must_use = "the rule ends when it is dropped"]
pub struct FlowRule {
    flow: Flow,
    _raw: sys::Flow,
}

impl fmt::Debug for FlowRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FlowRule").field(&self.flow).finish()
    }
}

impl<R> QueuePair<Ethernet, R> {
    /// Has the frames of `flow` that arrive at its port fill its receives. One that finds no receive
    /// is lost.
    pub fn steer(&self, flow: Flow) -> Result<FlowRule> {
        if self.limits().recv_depth == 0 {
            return Err(Error::invalid("the QP has no receive queue: set recv_depth"));
        }
        let (qp, port) = self.placement();
        let raw =
            sys::Flow::new(qp, port, flow.kind, flow.priority, flow.specs()?).map_err(|error| {
                Error::os(format_args!("steer a flow to QP {:#x}", self.qpn()), error)
            })?;
        Ok(FlowRule { flow, _raw: raw })
    }
}
