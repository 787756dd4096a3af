//! Ports and their GID tables.

use std::fmt;
use std::net::Ipv6Addr;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::Context;
use crate::sys::verbs::*;

/// The largest payload of one packet.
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

    /// The MTU of exactly this many bytes, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    /// The MTU in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// The value of `enum ibv_mtu`.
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

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Peers are addressed by LID, and across subnets by GID.
    InfiniBand,
    /// RoCE: peers are addressed by GID.
    Ethernet,
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, but no subnet manager has configured it.
    Initializing,
    /// The subnet manager is about to activate it.
    Armed,
    /// It carries traffic.
    Active,
}

/// The protocol that a GID speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which stays inside one Ethernet segment.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

macro_rules! display {
    ($($type:ident { $($variant:ident => $text:literal),+ })+) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text),+ })
            }
        }
    )+};
}

display! {
    LinkLayer { InfiniBand => "InfiniBand", Ethernet => "Ethernet" }
    PortState { Down => "down", Initializing => "initializing", Armed => "armed", Active => "active" }
    GidKind { InfiniBand => "InfiniBand", RoceV1 => "RoCE v1", RoceV2 => "RoCE v2" }
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The GID, which has the form of an IPv6 address.
    pub gid: Ipv6Addr,
    /// Its protocol.
    pub kind: GidKind,
}

impl GidEntry {
    /// Higher is more likely to reach a peer.
    fn reach(&self) -> impl Ord + use<> {
        let ipv4 = self.gid.to_ipv4_mapped();
        let link_local = ipv4.map_or(self.gid.is_unicast_link_local(), |ip| ip.is_link_local());
        (self.kind == GidKind::RoceV2, !link_local, ipv4.is_some(), std::cmp::Reverse(self.index))
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID index {} ({}, {})", self.index, self.gid, self.kind)
    }
}

/// A port, as it was when queried.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Its logical state.
    pub state: PortState,
    /// InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// Its base LID; 0 on Ethernet.
    pub lid: u16,
    /// The number of path bits in its LID.
    pub lmc: u8,
    /// The MTU in use.
    pub active_mtu: Mtu,
    /// The largest MTU that it can have.
    pub max_mtu: Mtu,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The size of its P_Key table.
    pub pkeys: u16,
    /// Whether every packet needs a GRH, as on Ethernet.
    pub needs_grh: bool,
    /// The entries of its GID table that are in use.
    pub gids: Vec<GidEntry>,
}

impl Port {
    /// The GID that a [`Route`](crate::Route) takes unless told otherwise. On Ethernet it prefers
    /// RoCE v2, then an address that is not link-local, then IPv4, then the lowest index.
    pub fn default_gid(&self) -> Option<GidEntry> {
        match self.link_layer {
            LinkLayer::InfiniBand => self.gids.first().copied(),
            LinkLayer::Ethernet => self.gids.iter().copied().max_by_key(GidEntry::reach),
        }
    }

    pub(crate) fn query(context: &Context, number: u8, ports: u8) -> Result<Self> {
        let failed =
            |error| Error::os(format_args!("query port {number} of {}", context.name()), error);
        let attr = context.query_port(number).map_err(failed)?;
        let room = usize::try_from(attr.gid_tbl_len).unwrap_or(0) * usize::from(ports);
        let entries = context.query_gids(room).map_err(failed)?;
        let entry = |entry: &ibv_gid_entry| {
            // A GRH's source index has 8 bits.
            let (index, gid) = (entry.gid_index.try_into().ok()?, Ipv6Addr::from(entry.gid.0));
            let kind = match entry.gid_type {
                IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            };
            (entry.port_num == u32::from(number) && !gid.is_unspecified()).then_some(GidEntry {
                index,
                gid,
                kind,
            })
        };
        let gids = entries.iter().filter_map(entry).collect();
        let ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
        Ok(Self {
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
            gids,
        })
    }

    pub(crate) fn require_active(self, device: &str) -> Result<Self> {
        let cure = match (self.state, self.link_layer) {
            (PortState::Active, _) => return Ok(self),
            (PortState::Down, LinkLayer::InfiniBand) => "check its cable and the switch",
            (_, LinkLayer::InfiniBand) => "start a subnet manager, such as opensm",
            (_, LinkLayer::Ethernet) => "check its cable, and bring its network interface up",
        };
        let message = format!("port {} of {device} is {}: {cure}", self.number, self.state);
        Err(Error::new(ErrorKind::PortDown, message))
    }
}
