//! Ports, their addresses, and the routes between them.

use std::net::{Ipv4Addr, Ipv6Addr};

use mlx5_hwdefs::AddressVector;

use crate::config::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidType {
    /// InfiniBand or RoCE v1, whose GRH is the same.
    V1,
    RoceV2,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gid {
    pub address: Ipv6Addr,
    pub kind: GidType,
    routable: bool,
}

/// The one port of a device.
#[derive(Debug)]
pub(crate) struct Port {
    pub guid: u64,
    /// Zero on RoCE.
    pub lid: u16,
    pub mtu: u32,
    pub gids: Vec<Gid>,
    pub up: bool,
    /// The whole device has failed, and cannot recover.
    pub failed: bool,
}

impl Port {
    pub(crate) fn new(config: &Config, device: usize) -> Self {
        let host = device as u8 + 1;
        // The modified EUI-64 of MAC address 02:02:c9:00:00:HOST.
        let guid = u64::from_be_bytes([0, 0x02, 0xc9, 0xff, 0xfe, 0, 0, host]);
        let link_local = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(guid));
        let ipv4 = Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped();
        let gid = |index: u8| Gid {
            address: if index < 2 { link_local } else { ipv4 },
            kind: if index.is_multiple_of(2) { GidType::V1 } else { GidType::RoceV2 },
            routable: config.routable_gids.as_ref().is_none_or(|list| list.contains(&index)),
        };
        Self {
            guid,
            lid: if config.is_roce() { 0 } else { host.into() },
            mtu: config.mtu_of(device),
            gids: (0..config.gids()).map(gid).collect(),
            up: true,
            failed: false,
        }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.up && !self.failed
    }

    /// Whether the port sends and receives Ethernet frames of `len` bytes. A port whose RoCE MTU is
    /// above 1024 must have jumbo frames.
    pub(crate) fn carries_frame(&self, len: usize) -> bool {
        const HEADER_WITH_VLAN: usize = 18;
        self.is_active() && len <= HEADER_WITH_VLAN + if self.mtu > 1024 { 9000 } else { 1500 }
    }
}

/// The MAC address that a GID resolves to. All of a port's GIDs end in the same byte.
pub(crate) fn mac_of(gid: Ipv6Addr) -> [u8; 6] {
    [0x02, 0x02, 0xc9, 0, 0, gid.octets()[15]]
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

    /// Whether a packet sent along this path by `from` arrives at `to`.
    pub(crate) fn connects(&self, from: &Port, to: &Port) -> bool {
        let is_roce = to.lid == 0;
        let by_gid = self.global.map_or(!is_roce, |route| {
            from.gids.get(usize::from(route.sgid_index)).is_some_and(|source| {
                let accepts = |gid: &Gid| gid.address == route.dgid && gid.kind == source.kind;
                let is_ipv4 = |address: Ipv6Addr| address.to_ipv4_mapped().is_some();
                source.routable
                    && is_ipv4(source.address) == is_ipv4(route.dgid)
                    && to.gids.iter().any(|gid| gid.routable && accepts(gid))
            })
        });
        from.is_active() && to.is_active() && by_gid && (is_roce || self.dlid == to.lid)
    }
}
