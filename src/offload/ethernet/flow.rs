//! Flow steering.

use std::ffi::c_uint;
use std::fmt;
use std::net::IpAddr::{self, V4, V6};

use crate::error::{Error, Result, at_most};
use crate::qp::{Ethernet, QueuePair};
use crate::sys::verbs::*;
use crate::sys::{self, FlowSpecs};

const VLAN_ID_MASK: u16 = 0xfff;
const ETHER_TYPE_IPV4: u16 = 0x0800;
const ETHER_TYPE_IPV6: u16 = 0x86dd;
/// The kernel refuses a higher one with ENOMEM.
const MLX5_LAST_PRIORITY: u16 = 15;

/// The frames that a rule selects, as `struct ibv_flow_attr`. A frame must match every set field.
///
/// ```
/// use mlx5_direct::Flow;
///
/// let dns = Flow::matching().destination_ip([192, 0, 2, 1].into()).udp(None, Some(53));
/// ```
#[doc(alias = "ibv_flow_attr")]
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
    /// The type of specification (TCP or UDP), and the source and destination ports.
    ports: Option<(c_uint, Option<u16>, Option<u16>)>,
}

impl Flow {
    /// Takes matching frames from the kernel's stack. With no field set, every frame matches.
    pub fn matching() -> Self {
        Self { kind: IBV_FLOW_ATTR_NORMAL, priority: 0, fields: Fields::default() }
    }

    /// Takes the frames that no other rule takes (`IBV_FLOW_ATTR_ALL_DEFAULT`). Set no field.
    #[doc(alias = "IBV_FLOW_ATTR_ALL_DEFAULT")]
    pub fn leftovers() -> Self {
        Self { kind: IBV_FLOW_ATTR_ALL_DEFAULT, ..Self::matching() }
    }

    /// Takes a copy of every frame (`IBV_FLOW_ATTR_SNIFFER`). Set no field.
    #[doc(alias = "IBV_FLOW_ATTR_SNIFFER")]
    pub fn sniffer() -> Self {
        Self { kind: IBV_FLOW_ATTR_SNIFFER, ..Self::matching() }
    }

    /// Sets the priority. Of two rules that match, the lower number wins. Default 0, and on mlx5 at
    /// most 15.
    pub fn priority(self, priority: u16) -> Self {
        Self { priority, ..self }
    }

    /// Matches the source MAC address.
    pub fn source_mac(self, mac: [u8; 6]) -> Self {
        Self { fields: Fields { source_mac: Some(mac), ..self.fields }, ..self }
    }

    /// Matches the destination MAC address.
    pub fn destination_mac(self, mac: [u8; 6]) -> Self {
        Self { fields: Fields { destination_mac: Some(mac), ..self.fields }, ..self }
    }

    /// Matches the EtherType.
    pub fn ether_type(self, ether_type: u16) -> Self {
        Self { fields: Fields { ether_type: Some(ether_type), ..self.fields }, ..self }
    }

    /// Matches the 12-bit VLAN number.
    pub fn vlan(self, id: u16) -> Self {
        Self { fields: Fields { vlan: Some(id), ..self.fields }, ..self }
    }

    /// Matches the source IP address.
    pub fn source_ip(self, address: IpAddr) -> Self {
        Self { fields: Fields { source_ip: Some(address), ..self.fields }, ..self }
    }

    /// Matches the destination IP address.
    pub fn destination_ip(self, address: IpAddr) -> Self {
        Self { fields: Fields { destination_ip: Some(address), ..self.fields }, ..self }
    }

    /// Matches TCP with these ports, over IPv4 and IPv6 alike. `None` matches any port.
    pub fn tcp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        let ports = Some((IBV_FLOW_SPEC_TCP, source, destination));
        Self { fields: Fields { ports, ..self.fields }, ..self }
    }

    /// Matches UDP with these ports, over IPv4 and IPv6 alike. `None` matches any port.
    pub fn udp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        let ports = Some((IBV_FLOW_SPEC_UDP, source, destination));
        Self { fields: Fields { ports, ..self.fields }, ..self }
    }

    /// Returns the rules of verbs that make up the flow.
    fn specs(&self) -> Result<Vec<FlowSpecs>> {
        let (fields, mut specs) = (self.fields, FlowSpecs::default());
        if self.kind != IBV_FLOW_ATTR_NORMAL {
            let why = "only Flow::matching can match fields: start from that";
            return if fields == Fields::default() {
                Ok(vec![specs])
            } else {
                Err(Error::invalid(why))
            };
        }
        at_most("the VLAN number", fields.vlan.unwrap_or(0), VLAN_ID_MASK, "a VLAN tag")?;
        let ibv_flow_spec_eth { kind, val, mask, .. } = specs.eth.insert(Default::default());
        *kind = IBV_FLOW_SPEC_ETH;
        (val.src_mac, mask.src_mac) = masked(fields.source_mac, [!0; 6]);
        (val.dst_mac, mask.dst_mac) = masked(fields.destination_mac, [!0; 6]);
        (val.ether_type, mask.ether_type) = masked(fields.ether_type.map(u16::to_be), !0);
        (val.vlan_tag, mask.vlan_tag) = masked(fields.vlan.map(u16::to_be), VLAN_ID_MASK.to_be());

        if let Some((protocol, source, destination)) = fields.ports {
            let spec = specs.ports.insert(Default::default());
            spec.kind = protocol;
            (spec.val.src_port, spec.mask.src_port) = masked(source.map(u16::to_be), !0);
            (spec.val.dst_port, spec.mask.dst_port) = masked(destination.map(u16::to_be), !0);
        }
        let ips = [fields.source_ip, fields.destination_ip];
        if ips == [None; 2] && fields.ports.is_none() {
            return Ok(vec![specs]);
        }

        // Ports can be matched only above an IP layer, so each version that is left gets a rule.
        let v4 = ips.map(|ip| if let V4(ip) = ip? { Some(ip.to_bits().to_be()) } else { None });
        let v6 = ips.map(|ip| if let V6(ip) = ip? { Some(ip.octets()) } else { None });
        let mut ipv4 = ibv_flow_spec_ipv4 { kind: IBV_FLOW_SPEC_IPV4, ..Default::default() };
        let ibv_flow_spec_ipv4 { val, mask, .. } = &mut ipv4;
        [(val.src_ip, mask.src_ip), (val.dst_ip, mask.dst_ip)] = v4.map(|ip| masked(ip, !0));
        let mut ipv6 = ibv_flow_spec_ipv6 { kind: IBV_FLOW_SPEC_IPV6, ..Default::default() };
        let ibv_flow_spec_ipv6 { val, mask, .. } = &mut ipv6;
        [(val.src_ip, mask.src_ip), (val.dst_ip, mask.dst_ip)] = v6.map(|ip| masked(ip, [!0; 16]));
        let (ipv4, ipv6) =
            (FlowSpecs { ipv4: Some(ipv4), ..specs }, FlowSpecs { ipv6: Some(ipv6), ..specs });

        let has_ether_type = |ether_type| fields.ether_type == Some(ether_type);
        let is_v4 = v4 != [None; 2] || has_ether_type(ETHER_TYPE_IPV4);
        let is_v6 = v6 != [None; 2] || has_ether_type(ETHER_TYPE_IPV6);
        match (is_v4, is_v6) {
            (true, true) => {
                Err(Error::invalid("a rule cannot mix IPv4 and IPv6: make one for each"))
            }
            (true, false) => Ok(vec![ipv4]),
            (false, true) => Ok(vec![ipv6]),
            (false, false) => Ok(vec![ipv4, ipv6]),
        }
    }
}

/// Returns a filter's value and mask for one field. An unset field has an empty mask.
fn masked<T: Default>(field: Option<T>, mask: T) -> (T, T) {
    field.map(|value| (value, mask)).unwrap_or_default()
}

/// A steering rule, as `struct ibv_flow`. It survives resets of its QP, and ends when dropped.
#[doc(alias = "ibv_flow")]
#[must_use = "the rule ends when it is dropped"]
pub struct FlowRule {
    flow: Flow,
    _raw: Vec<sys::Flow>,
}

impl fmt::Debug for FlowRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FlowRule").field(&self.flow).finish()
    }
}

impl<R> QueuePair<Ethernet, R> {
    /// Steers the frames of `flow` at the QP's port to its receive queue, as `ibv_create_flow`
    /// does. A frame that finds no receive is lost.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the QP has no receive queue, or the
    ///   flow's fields conflict.
    /// - [`Limit`](crate::ErrorKind::Limit) if the priority or the VLAN number is too high.
    /// - [`Os`](crate::ErrorKind::Os) or [`Unsupported`](crate::ErrorKind::Unsupported) if the
    ///   kernel refuses the rule.
    #[doc(alias = "ibv_create_flow")]
    pub fn steer(&self, flow: Flow) -> Result<FlowRule> {
        if self.limits().recv_depth == 0 {
            return Err(Error::invalid("the QP has no receive queue: set recv_depth"));
        }
        let (qp, port) = self.placement();
        let device = self.device();
        if device.mlx5().is_some() {
            at_most("the flow's priority", flow.priority, MLX5_LAST_PRIORITY, &device.info().name)?;
        }
        let failed = |error| Error::os(format_args!("steer a flow to QP {:#x}", self.qpn()), error);
        let create =
            |specs| sys::Flow::new(qp, port, flow.kind, flow.priority, specs).map_err(failed);
        Ok(FlowRule { flow, _raw: flow.specs()?.into_iter().map(create).collect::<Result<_>>()? })
    }
}
