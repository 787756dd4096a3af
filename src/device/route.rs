//! How packets leave this host: port, source GID and quality of service.

use std::fmt;

use super::{Address, Device, GidEntry, LinkLayer, Mtu, Port};
use crate::error::{Error, ErrorKind, Result, at_most};
use crate::sys::verbs::{Gid, ibv_ah_attr, ibv_global_route};

/// The local half of a path. The default takes the first active port, its
/// [default GID](Port::default_gid) and its active MTU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Route {
    port: Option<u8>,
    gid_index: Option<u8>,
    mtu: Option<Mtu>,
    service_level: u8,
    traffic_class: u8,
    hop_limit: u8,
    flow_label: u32,
    path_bits: u8,
    pkey_index: u16,
}

impl Default for Route {
    fn default() -> Self {
        Self::new()
    }
}

impl Route {
    /// The default route.
    pub const fn new() -> Self {
        Self {
            port: None,
            gid_index: None,
            mtu: None,
            service_level: 0,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
            path_bits: 0,
            pkey_index: 0,
        }
    }

    /// The port, from 1.
    pub const fn port(self, port: u8) -> Self {
        Self { port: Some(port), ..self }
    }

    /// The source GID. On InfiniBand, setting it also puts a GRH on packets to peers with a GID.
    pub const fn gid_index(self, index: u8) -> Self {
        Self { gid_index: Some(index), ..self }
    }

    /// Caps the MTU below the port's.
    pub const fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// The service level: up to 15 on InfiniBand, and up to 7 on Ethernet. Default 0.
    pub const fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// The GRH's traffic class, which on RoCE v2 is the IP header's DSCP and ECN. Default 0.
    pub const fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// The GRH's hop limit. Default 64. On RoCE the kernel may put the IP route's in its place.
    pub const fn hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    /// The GRH's 20-bit flow label. Default 0.
    pub const fn flow_label(self, flow_label: u32) -> Self {
        Self { flow_label, ..self }
    }

    /// The low bits of the source LID, as many as the port's LMC. Default 0.
    pub const fn path_bits(self, path_bits: u8) -> Self {
        Self { path_bits, ..self }
    }

    /// The partition, by its index in the port's P_Key table. Default 0.
    pub const fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index, ..self }
    }

    pub(crate) fn resolve(self, device: &Device) -> Result<Egress> {
        let name = &device.info().name;
        let port = match self.port {
            Some(number) => device.port(number)?.require_active(name)?,
            None => device.first_active_port()?,
        };
        let owner = format!("port {} of {name}", port.number);
        let max_level = if port.link_layer == LinkLayer::Ethernet { 7 } else { 15 };
        at_most("the service level", self.service_level, max_level, &owner)?;
        at_most("the flow label", self.flow_label, 0xf_ffff, "a GRH")?;
        at_most("path_bits", self.path_bits, (1 << port.lmc) - 1, &owner)?;
        at_most("the P_Key index", self.pkey_index, port.pkeys.saturating_sub(1), &owner)?;

        let gid = match self.gid_index {
            Some(index) => port.gids.iter().copied().find(|entry| entry.index == index),
            None => port.default_gid(),
        };
        if gid.is_none() && (self.gid_index.is_some() || port.needs_grh) {
            return Err(no_gid(&owner, self.gid_index, &port));
        }
        let mtu = self.mtu.map_or(port.active_mtu, |mtu| mtu.min(port.active_mtu));
        Ok(Egress { route: self, owner, port, gid, mtu })
    }
}

fn no_gid(owner: &str, index: Option<u8>, port: &Port) -> Error {
    let entries: Vec<String> = port.gids.iter().map(GidEntry::to_string).collect();
    let message = match index {
        Some(index) if !entries.is_empty() => {
            format!("{owner} has no GID at index {index}: choose {}", entries.join(" or "))
        }
        _ => format!("{owner} has no GID: give its network interface an IP address"),
    };
    Error::new(ErrorKind::NotFound, message)
}

/// A [`Route`] that has been checked against its port.
#[derive(Clone)]
pub(crate) struct Egress {
    route: Route,
    owner: String,
    pub(crate) port: Port,
    gid: Option<GidEntry>,
    pub(crate) mtu: Mtu,
}

impl Egress {
    pub(crate) fn pkey_index(&self) -> u16 {
        self.route.pkey_index
    }

    #[cfg(feature = "rdmacm")]
    pub(crate) fn traffic_class(&self) -> u8 {
        self.route.traffic_class
    }

    pub(crate) fn address(&self, qpn: u32, psn: u32) -> Address {
        let address =
            Address::new(qpn, psn).with_lid(self.port.lid | u16::from(self.route.path_bits));
        self.gid.map_or(address, |entry| address.with_gid(entry.gid)).with_mtu(self.mtu)
    }

    /// The path to `peer`, as verbs takes it.
    pub(crate) fn ah_attr(&self, peer: &Address) -> Result<ibv_ah_attr> {
        let route = &self.route;
        let mut attr = ibv_ah_attr {
            dlid: peer.lid(),
            sl: route.service_level,
            src_path_bits: route.path_bits,
            port_num: self.port.number,
            ..Default::default()
        };
        let unreachable = |why| {
            Err(Error::invalid(format!("cannot reach {} from {self}: {why}", peer.describe())))
        };
        if self.port.link_layer == LinkLayer::InfiniBand && peer.lid() == 0 {
            return unreachable("InfiniBand needs the peer's LID; is the peer on RoCE?");
        }
        match (self.gid, peer.gid()) {
            (Some(local), Some(gid)) if self.port.needs_grh || route.gid_index.is_some() => {
                attr.is_global = 1;
                attr.grh = ibv_global_route {
                    dgid: Gid(gid.octets()),
                    flow_label: route.flow_label,
                    sgid_index: local.index,
                    hop_limit: route.hop_limit,
                    traffic_class: route.traffic_class,
                };
            }
            (_, None) if self.port.needs_grh => {
                return unreachable("this port needs the peer's GID");
            }
            _ => {}
        }
        Ok(attr)
    }
}

impl fmt::Display for Egress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, LID {}, ", self.owner, self.port.lid)?;
        if let Some(gid) = self.gid {
            write!(f, "{gid}, ")?;
        }
        write!(f, "SL {}, MTU {}", self.route.service_level, self.mtu)
    }
}
