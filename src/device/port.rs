//! Ports and their GID tables.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use super::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::verbs::*;
use crate::util::display;

/// The largest payload of one packet, as `enum ibv_mtu`.
#[doc(alias = "ibv_mtu")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Mtu {
    B256 = 1,
    B512,
    B1024,
    B2048,
    B4096,
}

impl Mtu {
    const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// Returns the MTU of exactly this many bytes, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    /// Returns the MTU in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// Returns the value of `enum ibv_mtu`.
    pub(crate) const fn code(self) -> u32 {
        self as u32
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.code() == code)
    }
}

const _: () = assert!(Mtu::B256.code() == IBV_MTU_256 && Mtu::B4096.code() == IBV_MTU_4096);

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

/// The link layer of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Peers are addressed by LID, and across subnets by GID.
    InfiniBand,
    /// RoCE: peers are addressed by GID.
    Ethernet,
}

/// The logical state of a port, as `enum ibv_port_state`.
#[doc(alias = "ibv_port_state")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// The link is up, but no subnet manager has configured the port.
    Initializing,
    /// The subnet manager is about to activate the port.
    Armed,
    /// The port carries traffic.
    Active,
}

/// The protocol of a GID, as `enum ibv_gid_type`.
#[doc(alias = "ibv_gid_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// A native InfiniBand GID.
    InfiniBand,
    /// A RoCE v1 GID, whose packets stay inside one Ethernet segment.
    RoceV1,
    /// A RoCE v2 GID, whose packets travel over UDP.
    RoceV2,
}

display! {
    LinkLayer { InfiniBand => "InfiniBand", Ethernet => "Ethernet" }
    PortState { Down => "down", Initializing => "initializing", Armed => "armed", Active => "active" }
    GidKind { InfiniBand => "InfiniBand", RoceV1 => "RoCE v1", RoceV2 => "RoCE v2" }
}

/// An entry of a port's GID table, as `struct ibv_gid_entry`.
#[doc(alias("ibv_gid_entry", "ibv_query_gid"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The entry's index in the table.
    pub index: u8,
    /// The GID, which has the form of an IPv6 address.
    pub gid: Ipv6Addr,
    /// The GID's protocol.
    pub kind: GidKind,
}

impl GidEntry {
    /// Returns the entry that is the most likely to reach a peer.
    pub(super) fn preferred(
        link_layer: LinkLayer,
        mut entries: impl Iterator<Item = Self>,
    ) -> Option<Self> {
        match link_layer {
            LinkLayer::InfiniBand => entries.next(),
            LinkLayer::Ethernet => entries.max_by_key(|&Self { index, gid, kind }| {
                (kind == GidKind::RoceV2, !is_link_local(gid), is_ipv4(gid), Reverse(index))
            }),
        }
    }

    /// Returns whether this RoCE GID and `peer` suit each other as the ends of a path. RoCE v1 is not
    /// routed, so only RoCE v2 minds the scope. A multicast group takes either scope, and on RoCE v1
    /// either IP version.
    pub(super) fn reaches(&self, peer: Ipv6Addr) -> bool {
        let is_any_scope = self.kind != GidKind::RoceV2 || peer.to_canonical().is_multicast();
        (is_ipv4(self.gid) == is_ipv4(peer) || self.kind != GidKind::RoceV2 && peer.is_multicast())
            && (is_any_scope || is_link_local(self.gid) == is_link_local(peer))
    }
}

pub(super) fn is_ipv4(gid: Ipv6Addr) -> bool {
    gid.to_ipv4_mapped().is_some()
}

fn is_link_local(gid: Ipv6Addr) -> bool {
    gid.to_ipv4_mapped().map_or(gid.is_unicast_link_local(), |ip| ip.is_link_local())
}

/// Names the sort of IP address that a RoCE GID is.
pub(super) fn family(gid: Ipv6Addr) -> &'static str {
    match (is_link_local(gid), is_ipv4(gid)) {
        (false, true) => "IPv4",
        (false, false) => "global IPv6",
        (true, true) => "link-local IPv4",
        (true, false) => "link-local IPv6",
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID index {} ({}, {})", self.index, self.gid, self.kind)
    }
}

/// A port's attributes at the time of the query, from `struct ibv_port_attr`.
#[doc(alias = "ibv_port_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The port number, from 1.
    pub number: u8,
    /// The port's logical state.
    pub state: PortState,
    /// The port's link layer: InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// The base LID, which is 0 on Ethernet.
    pub lid: u16,
    /// The number of path bits in the LID.
    pub lmc: u8,
    /// The MTU in use.
    pub active_mtu: Mtu,
    /// The largest MTU that the port supports.
    pub max_mtu: Mtu,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The size of the P_Key table.
    pub pkeys: u16,
    /// Whether every packet needs a GRH, as on Ethernet.
    pub needs_grh: bool,
    /// The entries of the GID table that are in use.
    pub gids: Vec<GidEntry>,
}

impl Port {
    /// Returns the GID that a [`Route`](crate::Route) uses by default. On Ethernet the order of
    /// preference is RoCE v2, an address that is not link-local, IPv4, and the lowest index.
    pub fn default_gid(&self) -> Option<GidEntry> {
        GidEntry::preferred(self.link_layer, self.gids.iter().copied())
    }

    /// Returns whether the port has InfiniBand or RoCE. An Ethernet port with RoCE off has no GID,
    /// and carries only [raw Ethernet](crate::Ethernet).
    pub fn has_rdma(&self) -> bool {
        self.link_layer == LinkLayer::InfiniBand || !self.gids.is_empty()
    }

    pub(crate) fn is_ethernet(&self) -> bool {
        self.link_layer == LinkLayer::Ethernet
    }

    /// Reads the GID table again. Unlike a query of the port, this takes no firmware command.
    pub(super) fn query_gids(&self, device: &Device) -> Result<Vec<GidEntry>> {
        let (number, info) = (self.number, device.info());
        let entries = device.context().query_gids(info.ports).map_err(|error| {
            Error::os(format_args!("query the GIDs of port {number} of {}", info.name), error)
        })?;
        let entry = |entry: &ibv_gid_entry| {
            // A GRH's source index has 8 bits.
            let (index, gid) = (entry.gid_index.try_into().ok()?, Ipv6Addr::from(entry.gid.0));
            let kind = match entry.gid_type {
                IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            };
            let is_used = entry.port_num == u32::from(number) && !gid.is_unspecified();
            is_used.then_some(GidEntry { index, gid, kind })
        };
        Ok(entries.iter().filter_map(entry).collect())
    }

    pub(super) fn query(device: &Device, number: u8) -> Result<Self> {
        let attr = device.context().query_port(number).map_err(|error| {
            Error::os(format_args!("query port {number} of {}", device.info().name), error)
        })?;
        let ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
        let port = Self {
            number,
            state: match attr.state {
                IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
                IBV_PORT_ARMED => PortState::Armed,
                IBV_PORT_INIT => PortState::Initializing,
                _ => PortState::Down,
            },
            link_layer: if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            lid: attr.lid,
            lmc: attr.lmc.min(7),
            active_mtu: Mtu::from_code(attr.active_mtu).unwrap_or(Mtu::B256),
            max_mtu: Mtu::from_code(attr.max_mtu).unwrap_or(Mtu::B256),
            max_message: attr.max_msg_sz,
            pkeys: attr.pkey_tbl_len,
            needs_grh: ethernet || attr.flags & IBV_QPF_GRH_REQUIRED != 0,
            gids: Vec::new(),
        };
        let gids = if attr.gid_tbl_len > 0 { port.query_gids(device)? } else { Vec::new() };
        Ok(Self { gids, ..port })
    }

    pub(crate) fn require_active(self, device: &str) -> Result<Self> {
        let fix = match (self.state, self.link_layer) {
            (PortState::Active, _) => return Ok(self),
            (PortState::Down, LinkLayer::InfiniBand) => "check its cable and the switch",
            (_, LinkLayer::InfiniBand) => "start a subnet manager, such as opensm",
            (_, LinkLayer::Ethernet) => "check its cable, and bring its network interface up",
        };
        let message = format!("port {} of {device} is {}: {fix}", self.number, self.state);
        Err(Error::new(ErrorKind::PortDown, message))
    }
}
