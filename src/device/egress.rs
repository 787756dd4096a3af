//! A route on its port: choosing the port and the source GID, and the path to a peer.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::port::{family, is_ipv4};
use super::route::SourceGid;
use super::{Address, Device, GidEntry, LinkLayer, Mtu, Port, Route};
use crate::error::{Error, ErrorKind, Result, at_most};
use crate::sys::verbs::{Gid, ibv_ah_attr, ibv_global_route};

/// A [`Route`] that has been checked against its port.
pub(crate) struct Egress {
    device: Device,
    route: Route,
    pub(crate) port: Port,
    gid: Option<GidEntry>,
    /// Where the GID was last seen. The kernel removes a RoCE port's GIDs when its interface goes
    /// down, and may put them back at other indexes.
    index: AtomicU8,
    pub(crate) mtu: Mtu,
}

impl Route {
    /// Resolves the route's port and source GID now. Every QP on the result has that port and
    /// that GID, even if another port comes up or the kernel moves the GID to another index.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) or [`PortDown`](ErrorKind::PortDown) if the route names no
    /// usable port or GID, and [`Limit`](ErrorKind::Limit) if a setting is above the port's limit.
    pub fn pin(self, device: &Device) -> Result<Self> {
        Ok(self.resolve(device)?.route())
    }

    pub(crate) fn resolve(self, device: &Device) -> Result<Egress> {
        let mut egress = self.resolve_port(device, Port::has_rdma)?;
        let (port, owner) = (&egress.port, egress.owner());
        let gid = self.gid.find(port.link_layer, &port.gids);
        if gid.is_none() && (self.gid != SourceGid::Default || port.needs_grh) {
            return Err(no_gid(&owner, self.gid, port.link_layer, &port.gids));
        }
        egress.set_gid(gid);
        Ok(egress)
    }

    /// Resolves all but the GID. The default port is the first active one that is `suitable`.
    pub(crate) fn resolve_port(
        self,
        device: &Device,
        suitable: fn(&Port) -> bool,
    ) -> Result<Egress> {
        let port = self.port.map_or_else(|| device.best_port(suitable), |port| device.port(port));
        let port = port?.require_active(&device.info().name)?;
        let mtu = self.mtu.map_or(port.active_mtu, |mtu| mtu.min(port.active_mtu));
        let egress =
            Egress { device: device.clone(), route: self, port, gid: None, index: 0.into(), mtu };
        let (port, owner) = (&egress.port, egress.owner());
        let max_level = if port.is_ethernet() { 7 } else { 15 };
        at_most("the service level", self.service_level, max_level, &owner)?;
        at_most("the flow label", self.flow_label, 0xf_ffff, "a GRH")?;
        at_most("path_bits", self.path_bits, (1 << port.lmc) - 1, &owner)?;
        at_most("the P_Key index", self.pkey_index, port.pkeys.saturating_sub(1), &owner)?;
        Ok(egress)
    }
}

fn no_gid(owner: &str, wanted: SourceGid, link_layer: LinkLayer, table: &[GidEntry]) -> Error {
    let message = match wanted {
        SourceGid::Same(GidEntry { gid, kind, .. }) => format!(
            "{owner} no longer has the GID {gid} ({kind}): bring its network interface up with \
             that IP address"
        ),
        SourceGid::Index(index) if !table.is_empty() => {
            let entries: Vec<String> = table.iter().map(GidEntry::to_string).collect();
            format!("{owner} has no GID at index {index}: choose {}", entries.join(" or "))
        }
        _ if link_layer == LinkLayer::InfiniBand => {
            format!("{owner} has no GID: give the port a GUID, and check the subnet manager")
        }
        _ => format!(
            "{owner} has no GID, so RoCE is off and it carries only raw Ethernet: set devlink's \
             enable_roce and give its network interface an IP address, or in switchdev mode use a \
             virtual function"
        ),
    };
    Error::new(ErrorKind::NotFound, message)
}

impl Egress {
    fn owner(&self) -> String {
        format!("port {} of {}", self.port.number, self.device.info().name)
    }

    fn set_gid(&mut self, gid: Option<GidEntry>) {
        (self.gid, self.index) = (gid, gid.map_or(0, |entry| entry.index).into());
    }

    fn gid(&self) -> Option<GidEntry> {
        self.gid.map(|entry| GidEntry { index: self.index.load(Relaxed), ..entry })
    }

    fn roce_gid(&self) -> Option<GidEntry> {
        self.gid().filter(|_| self.port.is_ethernet())
    }

    /// The route, held to this port and on RoCE to this GID.
    pub(crate) fn route(&self) -> Route {
        let gid = self.roce_gid().map_or(self.route.gid, SourceGid::Same);
        Route { gid, ..self.route.port(self.port.number) }
    }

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

    /// Returns whether the GID has left the index that the last path had.
    pub(crate) fn has_moved(&self) -> bool {
        let is_gone = |gid| self.port.query_gids(&self.device).is_ok_and(|all| !all.contains(&gid));
        self.roce_gid().is_some_and(is_gone)
    }

    /// Takes the route's present GID if the interface has a new IP address. Only a GID of the old
    /// one's sort will do, because an interface that is coming up has its link-local GIDs first.
    pub(crate) fn renew(&mut self) {
        let Some(old) = self.roce_gid() else { return };
        let Ok(table) = self.port.query_gids(&self.device) else { return };
        let find = |source: SourceGid| source.find(LinkLayer::Ethernet, &table);
        let successor =
            || find(self.route.gid).filter(|new| new.kind == old.kind && new.reaches(old.gid));
        self.set_gid(find(SourceGid::Same(old)).or_else(successor).or(Some(old)));
    }

    /// Returns the attributes of an AH for `peer`, from the GID of [`Egress::address`].
    pub(crate) fn ah_attr(&self, peer: &Address) -> Result<ibv_ah_attr> {
        self.path(peer, false)
    }

    /// As [`Egress::ah_attr`]. The receiver of a datagram takes it from any GID, so a route that
    /// names none uses one that suits the peer.
    pub(crate) fn datagram_ah_attr(&self, peer: &Address) -> Result<ibv_ah_attr> {
        self.path(peer, self.route.gid == SourceGid::Default)
    }

    fn path(&self, peer: &Address, may_choose: bool) -> Result<ibv_ah_attr> {
        let route = &self.route;
        let mut attr = ibv_ah_attr {
            dlid: peer.lid(),
            sl: route.service_level,
            src_path_bits: route.path_bits,
            port_num: self.port.number,
            ..Default::default()
        };
        if self.port.link_layer == LinkLayer::InfiniBand && peer.lid() == 0 {
            return Err(self.refusal(peer, "InfiniBand needs the peer's LID; is the peer on RoCE?"));
        }
        let is_global = self.port.needs_grh || route.gid != SourceGid::Default;
        match (self.gid(), peer.gid()) {
            (Some(own), Some(gid)) if is_global || gid.is_multicast() => {
                attr.is_global = 1;
                attr.grh = ibv_global_route {
                    dgid: Gid(gid.octets()),
                    flow_label: route.flow_label,
                    sgid_index: match self.port.link_layer {
                        LinkLayer::InfiniBand => own.index,
                        LinkLayer::Ethernet => self.roce_source(own, peer, gid, may_choose)?.index,
                    },
                    hop_limit: route.hop_limit,
                    traffic_class: route.traffic_class,
                };
            }
            (_, None) if self.port.needs_grh => {
                return Err(self.refusal(peer, "this port needs the peer's GID"));
            }
            _ => {}
        }
        Ok(attr)
    }

    /// Finds the source for `peer` in the port's present table. The kernel would take a stale index
    /// that another GID has come to hold.
    fn roce_source(
        &self,
        own: GidEntry,
        peer: &Address,
        gid: Ipv6Addr,
        may_choose: bool,
    ) -> Result<GidEntry> {
        let (table, roce) = (self.port.query_gids(&self.device)?, LinkLayer::Ethernet);
        let own = SourceGid::Same(own)
            .find(roce, &table)
            .ok_or_else(|| no_gid(&self.owner(), SourceGid::Same(own), roce, &table))?;
        self.index.store(own.index, Relaxed);
        if own.reaches(gid) {
            return Ok(own);
        }
        let suitable =
            table.into_iter().filter(|entry| entry.kind == own.kind && entry.reaches(gid));
        let (ours, theirs) = (family(own.gid), family(gid));
        let fix = match GidEntry::preferred(roce, suitable) {
            Some(entry) if may_choose => return Ok(entry),
            // Two scopes of one IP version may work on one link.
            _ if is_ipv4(own.gid) == is_ipv4(gid) => return Ok(own),
            Some(entry) => format!("use {entry} here, or a GID that is {ours} there"),
            None => format!("this port has no such GID, so use one that is {ours} there"),
        };
        let mut why = format!("this end's GID is {ours} and the peer's is {theirs}: {fix}");
        if peer.lid() != 0 {
            why += "; is the peer on InfiniBand?";
        }
        Err(self.refusal(peer, &why))
    }

    fn refusal(&self, peer: &Address, why: &str) -> Error {
        Error::invalid(format!("cannot reach {} from {self}: {why}", peer.describe()))
    }
}

impl fmt::Display for Egress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, LID {}, ", self.owner(), self.port.lid)?;
        if let Some(gid) = self.gid() {
            write!(f, "{gid}, ")?;
        }
        write!(f, "SL {}, MTU {}", self.route.service_level, self.mtu)
    }
}
