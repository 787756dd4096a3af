//! Ports, their addresses, and the routes between them.

use std::net::{Ipv4Addr, Ipv6Addr};

use mlx5_hwdefs::AddressVector;

use crate::config::{Config, Gid};

/// The fewest indexes in a GID table.
const GID_TABLE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidType {
    /// InfiniBand or RoCE v1, whose GRH is the same.
    V1,
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortId {
    pub device: usize,
    /// From 1.
    pub number: u8,
}

impl PortId {
    /// The port's LID, and the last byte of each of its addresses.
    fn host(self) -> u8 {
        self.device as u8 + 1 + 64 * (self.number - 1)
    }

    pub(crate) fn mac(self) -> [u8; 6] {
        [0x02, 0x02, 0xc9, 0, 0, self.host()]
    }

    /// The modified EUI-64 of the port's MAC address. A device has that of its first port.
    pub(crate) fn guid(self) -> u64 {
        u64::from_be_bytes([0, 0x02, 0xc9, 0xff, 0xfe, 0, 0, self.host()])
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GidEntry {
    pub address: Ipv6Addr,
    pub kind: GidType,
    routable: bool,
}

impl GidEntry {
    pub(crate) fn new(config: &Config, port: PortId, index: u8, gid: Gid) -> Self {
        let address = match gid {
            Gid::LinkLocalV1 | Gid::LinkLocalV2 => {
                Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(port.guid()))
            }
            Gid::Ipv4V1 | Gid::Ipv4V2 => Ipv4Addr::new(192, 0, 2, port.host()).to_ipv6_mapped(),
            Gid::Ipv6V1 | Gid::Ipv6V2 => {
                Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, port.host().into())
            }
        };
        let v1 = matches!(gid, Gid::LinkLocalV1 | Gid::Ipv4V1 | Gid::Ipv6V1);
        let routable = config.routable_gids.as_ref().is_none_or(|list| list.contains(&index));
        Self { address, kind: if v1 { GidType::V1 } else { GidType::RoceV2 }, routable }
    }

    /// Whether `other` is an IPv4 address if this one is, and an IPv6 address if not.
    pub(crate) fn shares_family(&self, other: Ipv6Addr) -> bool {
        self.address.to_ipv4_mapped().is_some() == other.to_ipv4_mapped().is_some()
    }
}

#[derive(Debug)]
pub(crate) struct Port {
    /// Zero on Ethernet.
    pub lid: u16,
    pub mtu: u32,
    /// The GID table. It has no indexes at all where RoCE is off.
    pub gids: Vec<Option<GidEntry>>,
    pub needs_grh: bool,
    pub up: bool,
}

impl Port {
    pub(crate) fn new(config: &Config, id: PortId) -> Self {
        let (mut gids, ethernet) = (Vec::new(), config.is_ethernet());
        if !config.roce_is_off(id.device) {
            gids.resize(config.end_of_gids().next_power_of_two().max(GID_TABLE), None);
            for &(index, gid) in config.first_gids() {
                gids[usize::from(index)] = Some(GidEntry::new(config, id, index, gid));
            }
        }
        Self {
            lid: if ethernet { 0 } else { id.host().into() },
            mtu: config.mtu_of(id.device),
            needs_grh: if ethernet { !gids.is_empty() } else { config.grh_required },
            gids,
            up: !config.down_ports.contains(&id.number),
        }
    }

    pub(crate) fn is_ethernet(&self) -> bool {
        self.lid == 0
    }

    /// With the values of `ibv_port_cap_flags`.
    pub(crate) fn cap_flags(&self) -> u32 {
        const IP_BASED_GIDS: u32 = 1 << 26;
        if self.is_ethernet() && !self.gids.is_empty() { IP_BASED_GIDS } else { 0 }
    }

    pub(crate) fn gid(&self, index: u8) -> Option<&GidEntry> {
        self.gids.get(usize::from(index))?.as_ref()
    }

    /// Whether the port sends and receives Ethernet frames of `len` bytes. A port whose RoCE MTU is
    /// above 1024 must have jumbo frames.
    pub(crate) fn carries_frame(&self, len: usize) -> bool {
        const HEADER_WITH_VLAN: usize = 18;
        self.up && len <= HEADER_WITH_VLAN + if self.mtu > 1024 { 9000 } else { 1500 }
    }
}

pub(crate) fn is_multicast(gid: Ipv6Addr) -> bool {
    gid.to_canonical().is_multicast()
}

/// The MAC address that a GID resolves to. All of a port's GIDs end in the same byte.
pub(crate) fn mac_of(gid: Ipv6Addr) -> [u8; 6] {
    let [.., a, b, c, d] = gid.octets();
    if gid.is_multicast() {
        [0x33, 0x33, a, b, c, d]
    } else if is_multicast(gid) {
        [0x01, 0x00, 0x5e, b & 0x7f, c, d]
    } else {
        [0x02, 0x02, 0xc9, 0, 0, d]
    }
}

/// Where a packet is sent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Path {
    pub dlid: u16,
    pub sl: u8,
    pub global: Option<GlobalRoute>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GlobalRoute {
    pub dgid: Ipv6Addr,
    pub sgid_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

impl Path {
    /// The path of a WQE's address vector, unless its MAC address is not that of its GID.
    pub(crate) fn of(av: &AddressVector, roce: bool) -> Option<Self> {
        let route = GlobalRoute {
            dgid: av.rgid.into(),
            sgid_index: av.gid_index(),
            flow_label: av.flow_label(),
            hop_limit: av.hop_limit,
            traffic_class: av.tclass,
        };
        let global = (roce || av.has_grh()).then_some(route);
        let path = Self { dlid: av.rlid.get(), sl: av.sl(), global };
        (!roce || av.rmac == mac_of(route.dgid)).then_some(path)
    }

    /// The multicast group that the path leads to.
    pub(crate) fn group(&self) -> Option<Ipv6Addr> {
        self.global.map(|route| route.dgid).filter(|gid| is_multicast(*gid))
    }

    /// Whether a packet that `from` sends to this path's group can arrive at `to`.
    pub(crate) fn reaches_member(&self, from: &Port, to: &Port) -> bool {
        let Some(route) = self.global.filter(|_| from.up && to.up) else { return false };
        from.gid(route.sgid_index).is_some_and(|source| {
            // A GRH can hold an IPv4 source and an IPv6 group, which an IP header cannot.
            source.routable
                && (source.kind == GidType::V1 || source.shares_family(route.dgid))
                && to.gids.iter().flatten().any(|gid| gid.routable && gid.kind == source.kind)
        })
    }

    /// Whether a packet sent along this path by `from` arrives at `to`.
    pub(crate) fn connects(&self, from: &Port, to: &Port) -> bool {
        let by_gid = self.global.map_or(!from.needs_grh && !to.needs_grh, |route| {
            from.gid(route.sgid_index).is_some_and(|source| {
                let accepts = |gid: &GidEntry| gid.address == route.dgid && gid.kind == source.kind;
                source.routable
                    && source.shares_family(route.dgid)
                    && to.gids.iter().flatten().any(|gid| gid.routable && accepts(gid))
            })
        });
        from.up && to.up && by_gid && (to.is_ethernet() || self.dlid == to.lid)
    }
}
