//! How packets leave this host: port, source GID and quality of service.

use super::{GidEntry, LinkLayer, Mtu};

/// How a route chooses its source GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SourceGid {
    Default,
    Index(u8),
    /// This GID of this type, at whichever index.
    Same(GidEntry),
}

impl SourceGid {
    pub(super) fn find(self, link_layer: LinkLayer, table: &[GidEntry]) -> Option<GidEntry> {
        let mut entries = table.iter().copied();
        match self {
            Self::Default => GidEntry::preferred(link_layer, entries),
            Self::Index(index) => entries.find(|entry| entry.index == index),
            // Two VLANs can have the same GID, so the old index comes first.
            Self::Same(old) => entries
                .filter(|entry| (entry.gid, entry.kind) == (old.gid, old.kind))
                .min_by_key(|entry| entry.index != old.index),
        }
    }
}

/// The local half of a path, as in `struct ibv_ah_attr`. The default route uses the first active
/// port that can carry the QP's traffic, with its [default GID](crate::Port::default_gid) and its
/// active MTU.
///
/// ```
/// use mlx5_direct::{Mtu, Route};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let cq = device.completion_queue(256)?;
/// let route = Route::new().port(1).service_level(3).mtu(Mtu::B1024);
/// let qp = pd.rc(&cq).route(route).build()?;
/// assert_eq!(qp.address().mtu(), Mtu::B1024);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "ibv_ah_attr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Route {
    pub(super) port: Option<u8>,
    pub(super) gid: SourceGid,
    pub(super) mtu: Option<Mtu>,
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) hop_limit: u8,
    pub(super) flow_label: u32,
    pub(super) path_bits: u8,
    pub(super) pkey_index: u16,
}

impl Default for Route {
    fn default() -> Self {
        Self::new()
    }
}

impl Route {
    /// Returns the default route.
    pub const fn new() -> Self {
        Self {
            port: None,
            gid: SourceGid::Default,
            mtu: None,
            service_level: 0,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
            path_bits: 0,
            pkey_index: 0,
        }
    }

    /// Sets the port (`port_num`). Ports are numbered from 1.
    #[doc(alias = "port_num")]
    pub const fn port(self, port: u8) -> Self {
        Self { port: Some(port), ..self }
    }

    /// Sets the source GID by its index (`sgid_index`). On InfiniBand this also puts a GRH on
    /// packets to peers that have a GID.
    ///
    /// The index is looked up when a QP is built. The QP then keeps that GID, even if the kernel
    /// moves it to another index.
    #[doc(alias = "sgid_index")]
    pub const fn gid_index(self, index: u8) -> Self {
        Self { gid: SourceGid::Index(index), ..self }
    }

    /// Caps the path MTU (`path_mtu`) below the port's.
    #[doc(alias = "path_mtu")]
    pub const fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// Sets the service level (`sl`): up to 15 on InfiniBand, and up to 7 on Ethernet. Default 0.
    #[doc(alias = "sl")]
    pub const fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// Sets the GRH's traffic class, which on RoCE v2 is the IP header's DSCP and ECN. Default 0.
    pub const fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// Sets the GRH's hop limit. Default 64. On RoCE the kernel may use the IP route's instead.
    pub const fn hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    /// Sets the GRH's 20-bit flow label. Default 0.
    pub const fn flow_label(self, flow_label: u32) -> Self {
        Self { flow_label, ..self }
    }

    /// Sets the low bits of the source LID (`src_path_bits`), as many as the port's LMC. Default 0.
    #[doc(alias = "src_path_bits")]
    pub const fn path_bits(self, path_bits: u8) -> Self {
        Self { path_bits, ..self }
    }

    /// Sets the partition, by its index in the port's P_Key table. Default 0.
    pub const fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index, ..self }
    }
}
