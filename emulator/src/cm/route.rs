//! Which port an address leads to, and the path between two ports.

use std::net::{IpAddr, Ipv6Addr};

use super::abi::AhAttr;
use super::address::{Address, Family};
use crate::config::Gid;
use crate::kernel::ChannelId;
use crate::nic::device::Nic;
use crate::nic::fabric::port::{GidEntry, GidType, GlobalRoute, Path, PortId};

/// What the CM needs of the operating system.
pub(crate) trait Host {
    /// Whether one of the host's interfaces has this address.
    fn has_address(&self, ip: IpAddr) -> bool;
    /// The channel behind one of the caller's descriptors.
    fn find_channel(&self, fd: i32) -> Option<ChannelId>;
}

/// The ports that can have an address, in order.
fn ports(nic: &Nic) -> impl Iterator<Item = PortId> + Clone {
    let devices = (0..nic.devices.len()).filter(|device| nic.has_device(*device));
    let ports = devices
        .flat_map(|device| (1..=nic.config.ports).map(move |number| PortId { device, number }));
    ports.filter(|id| nic.port(*id).gids.iter().any(Option::is_some))
}

/// The first port of the first device, or its second if only that one is up.
pub(super) fn first_port(nic: &Nic) -> Option<PortId> {
    let first = ports(nic).next()?;
    Some(ports(nic).find(|id| id.device == first.device && nic.port(*id).up).unwrap_or(first))
}

/// The port that an address leads to. A device's own address comes before the host's.
pub(super) fn port_of(nic: &Nic, host: &dyn Host, address: &Address) -> Option<PortId> {
    let owns = |id: &PortId| {
        let port = nic.port(*id);
        // An InfiniBand port has those that it would have on RoCE, as if through IPoIB.
        let ipoib = [Gid::Ipv4V2, Gid::Ipv6V2].map(|gid| GidEntry::new(&nic.config, *id, 0, gid));
        let ipoib = ipoib.iter().filter(|_| !port.is_ethernet() && address.family != Family::Ib);
        port.gids.iter().flatten().chain(ipoib).any(|gid| gid.address == address.ip)
    };
    let ip = address.ip.to_canonical();
    let is_local = || ip.is_loopback() || address.family != Family::Ib && host.has_address(ip);
    ports(nic).find(owns).or_else(|| first_port(nic).filter(|_| is_local()))
}

/// A port, and one entry of its GID table.
#[derive(Clone, Copy, Debug)]
pub(super) struct End {
    pub port: PortId,
    pub gid: GidEntry,
    index: u8,
}

impl End {
    /// The entries that may stand for an address, the best first. An address that is in the table
    /// has only its own. Linux prefers RoCE v2.
    pub(super) fn candidates(nic: &Nic, port: PortId, address: &Address) -> Vec<Self> {
        let entries = nic.port(port).gids.iter().zip(0..=u8::MAX);
        let mut ends: Vec<_> =
            entries.filter_map(|(gid, index)| Some(Self { port, gid: (*gid)?, index })).collect();
        if ends.iter().any(|end| end.gid.address == address.ip) {
            ends.retain(|end| end.gid.address == address.ip);
        }
        ends.sort_by_key(|Self { gid, .. }| {
            let is_link_local = gid.address.is_unicast_link_local();
            (!gid.shares_family(address.ip), gid.kind == GidType::V1, is_link_local)
        });
        ends
    }

    /// The path from here to a GID and a LID. On InfiniBand it has a GRH only if it needs one.
    pub(super) fn path(&self, nic: &Nic, dgid: Ipv6Addr, dlid: u16, traffic_class: u8) -> Path {
        let port = nic.port(self.port);
        let hop_limit = if self.gid.kind == GidType::RoceV2 { 64 } else { 1 };
        let route =
            GlobalRoute { dgid, sgid_index: self.index, flow_label: 0, hop_limit, traffic_class };
        Path { dlid, sl: 0, global: (port.needs_grh || dgid.is_multicast()).then_some(route) }
    }

    pub(super) fn ah_attr(&self, path: Path) -> AhAttr {
        let local = AhAttr { dlid: path.dlid, port_num: self.port.number, ..Default::default() };
        path.global.map_or(local, |route| AhAttr {
            is_global: 1,
            dgid: route.dgid.octets(),
            sgid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            ..local
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub local: End,
    pub remote: End,
    pub traffic_class: u8,
}

impl Route {
    /// The best route that works now between two addresses, each with its port.
    pub(super) fn find(
        nic: &Nic,
        from: (PortId, &Address),
        to: (PortId, &Address),
    ) -> Option<Self> {
        let remotes = End::candidates(nic, to.0, to.1);
        let routes = End::candidates(nic, from.0, from.1).into_iter().flat_map(|local| {
            let remotes = remotes.iter().filter(move |remote| remote.gid.kind == local.gid.kind);
            remotes.map(move |&remote| Self { local, remote, traffic_class: 0 })
        });
        routes.into_iter().find(|route| route.works(nic))
    }

    pub(super) fn reversed(self) -> Self {
        Self { local: self.remote, remote: self.local, ..self }
    }

    pub(super) fn path(&self, nic: &Nic) -> Path {
        let dlid = nic.port(self.remote.port).lid;
        self.local.path(nic, self.remote.gid.address, dlid, self.traffic_class)
    }

    /// Whether a packet would arrive.
    pub(super) fn works(&self, nic: &Nic) -> bool {
        self.path(nic).connects(nic.port(self.local.port), nic.port(self.remote.port))
    }

    pub(super) fn ah_attr(&self, nic: &Nic) -> AhAttr {
        self.local.ah_attr(self.path(nic))
    }

    pub(super) fn mtu(&self, nic: &Nic) -> u32 {
        nic.port(self.local.port).mtu.min(nic.port(self.remote.port).mtu)
    }
}
