//! The settings of the devices and of their fabric.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The link layer of every port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand: device N has LID N + 1 and one GID.
    #[default]
    InfiniBand,
    /// Ethernet, with four GIDs: RoCE v1 and v2 link-local, then v1 and v2 IPv4.
    Roce,
}

/// An entry of a RoCE GID table: one of its port's addresses, and a RoCE version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Gid {
    /// The link-local IPv6 address, for RoCE v1.
    LinkLocalV1,
    /// The link-local IPv6 address, for RoCE v2.
    LinkLocalV2,
    /// The address in `192.0.2.0/24`, for RoCE v1.
    Ipv4V1,
    /// The address in `192.0.2.0/24`, for RoCE v2.
    Ipv4V2,
    /// The address in `2001:db8::/64`, for RoCE v1.
    Ipv6V1,
    /// The address in `2001:db8::/64`, for RoCE v2.
    Ipv6V2,
}

/// How a device answers atomics. The target word is in host order in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomics {
    /// Replies are in host order.
    #[default]
    HostOrder,
    /// Replies are big-endian, so `atomic_cap` is `NONE`, as the kernel reports such a device.
    BigEndian,
    /// Replies are big-endian although `atomic_cap` offers atomics.
    BigEndianAdvertised,
    /// `atomic_cap` is `NONE`, and an atomic WQE fails.
    Absent,
}

macro_rules! features {
    ($($(#[$doc:meta])+ $variant:ident = $name:literal,)+) => {
        /// A feature that every emulated device has, unless it is made
        /// [without](crate::Emulator::without) it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Feature {
            $($(#[$doc])+ $variant,)+
        }

        impl Feature {
            /// All the features that a device can be made to lack.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Returns the feature's name for `mlx5-direct emulate --without`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }
    };
}

features! {
    /// DC initiators and targets.
    Dc = "dc",
    /// Masked atomics of 4 and 8 bytes. Without them, such a WQE fails with a local QP operation
    /// error.
    MaskedAtomics = "masked-atomics",
    /// Memory windows of both types.
    Windows = "windows",
    /// The keys of `mlx5dv_create_mkey`, which a UMR lays out.
    IndirectKeys = "indirect-keys",
    /// Contexts that accept DEVX commands. Indirect keys need one.
    Devx = "devx",
    /// The core clock, and its readings in CQEs.
    Timestamps = "timestamps",
    /// CQs that compress their receive completions.
    CqeCompression = "cqe-compression",
    /// Raw packet QPs and flow steering. They need an Ethernet port.
    RawEthernet = "raw-ethernet",
    /// Filling in and checking the IP, TCP and UDP checksums of Ethernet frames.
    ChecksumOffload = "checksum-offload",
    /// TCP segmentation offload.
    Tso = "tso",
    /// Enhanced multi-packet send.
    MultiPacketSend = "multi-packet-send",
    /// Tag-matching SRQs for RC, with rendezvous. They need an InfiniBand port.
    TagMatching = "tag-matching",
    /// XRC domains, with their QPs and SRQs.
    Xrc = "xrc",
    /// MRs that pin nothing, explicit and implicit, and prefetching for them.
    OnDemandPaging = "on-demand-paging",
    /// Multicast groups of UD QPs.
    Multicast = "multicast",
    /// Receive work queues, and raw packet QPs that spread frames over them by a hash.
    Rss = "rss",
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub link_layer: LinkLayer,
    pub devices: usize,
    /// The ports of each device.
    pub ports: u8,
    /// The port numbers whose links start down.
    pub down_ports: Vec<u8>,
    pub grh_required: bool,
    pub bond: bool,
    /// The devices whose RoCE is off.
    pub without_roce: Vec<usize>,
    /// The entries that each RoCE GID table starts with, if not the usual four.
    pub gids: Option<Vec<(u8, Gid)>>,
    /// The UAR pages of each device.
    pub uar_pages: Option<u32>,
    pub destroy_after_unplug: bool,
    pub mtu: u32,
    /// Exceptions to `mtu`, by device. The last one counts.
    pub device_mtus: Vec<(usize, u32)>,
    /// `None` when every GID carries traffic.
    pub routable_gids: Option<Vec<u8>>,
    pub write_combining: bool,
    pub scatter_to_cqe: bool,
    pub atomics: Atomics,
    pub relaxed_ordering: bool,
    pub reuse_qp_numbers: bool,
    pub max_wqe_size: u32,
    pub max_message: u32,
    pub memlock_limit: Option<u64>,
    pub lacking: Vec<Feature>,
    /// Whether the start of each Ethernet frame must be in its WQE.
    pub inline_headers: bool,
    pub cross_channel: bool,
    pub compress_sends: bool,
    pub dc_read_depth: u8,
    /// Whether to refuse what upstream drivers avoid, though no source says that a card does.
    pub cautious: bool,
    pub pcap: Option<PathBuf>,
    /// The time of day at the start, since 1970.
    pub epoch: Duration,
    pub seed: u64,
    /// `None` leaves it to the environment.
    pub harsh: Option<bool>,
    /// The seed of harsh mode, if that is not `seed`.
    pub harsh_seed: Option<u64>,
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    pub corruption: f64,
    pub delay: Duration,
    pub paused: bool,
    pub strict: bool,
    pub pedantic: bool,
    pub trace: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            link_layer: LinkLayer::default(),
            devices: 1,
            ports: 1,
            down_ports: Vec::new(),
            grh_required: false,
            bond: false,
            without_roce: Vec::new(),
            gids: None,
            uar_pages: None,
            destroy_after_unplug: false,
            mtu: 4096,
            device_mtus: Vec::new(),
            routable_gids: None,
            write_combining: true,
            scatter_to_cqe: true,
            atomics: Atomics::default(),
            relaxed_ordering: true,
            reuse_qp_numbers: false,
            max_wqe_size: 1024,
            max_message: 1 << 30,
            memlock_limit: None,
            lacking: Vec::new(),
            inline_headers: false,
            cross_channel: false,
            compress_sends: false,
            dc_read_depth: 16,
            cautious: false,
            pcap: None,
            epoch: Duration::ZERO,
            seed: 0,
            harsh: None,
            harsh_seed: None,
            loss: 0.0,
            duplication: 0.0,
            reordering: 0.0,
            corruption: 0.0,
            delay: Duration::ZERO,
            paused: false,
            strict: true,
            pedantic: false,
            trace: false,
        }
    }
}

impl Config {
    const MAX_DEVICES: usize = 32;

    pub(crate) fn mtu_of(&self, device: usize) -> u32 {
        let exception = self.device_mtus.iter().rfind(|(index, _)| *index == device);
        exception.map_or(self.mtu, |(_, mtu)| *mtu)
    }

    pub(crate) fn is_ethernet(&self) -> bool {
        self.link_layer == LinkLayer::Roce
    }

    /// Whether the devices have a feature, and every feature that it needs.
    pub(crate) fn has(&self, feature: Feature) -> bool {
        !self.lacking.contains(&feature)
            && match feature {
                Feature::IndirectKeys => self.has(Feature::Devx),
                Feature::RawEthernet => self.is_ethernet(),
                // libmlx5 connects its command QP by LID alone.
                Feature::TagMatching => !self.is_ethernet(),
                Feature::ChecksumOffload | Feature::Tso | Feature::Rss => {
                    self.has(Feature::RawEthernet)
                }
                // Such a WQE has no room for a header.
                Feature::MultiPacketSend => self.has(Feature::RawEthernet) && !self.inline_headers,
                _ => true,
            }
    }

    pub(crate) fn is_harsh(&self) -> bool {
        self.harsh == Some(true)
    }

    pub(crate) fn has_port(&self, number: u8) -> bool {
        (1..=self.ports).contains(&number)
    }

    pub(crate) fn roce_is_off(&self, device: usize) -> bool {
        self.without_roce.contains(&device)
    }

    /// The entries that a GID table starts with, by index.
    pub(crate) fn first_gids(&self) -> &[(u8, Gid)] {
        const ROCE: &[(u8, Gid)] =
            &[(0, Gid::LinkLocalV1), (1, Gid::LinkLocalV2), (2, Gid::Ipv4V1), (3, Gid::Ipv4V2)];
        self.gids.as_deref().unwrap_or(if self.is_ethernet() { ROCE } else { &ROCE[..1] })
    }

    /// The index after the last of `first_gids`.
    pub(crate) fn end_of_gids(&self) -> usize {
        self.first_gids().iter().map(|(index, _)| usize::from(*index) + 1).max().unwrap_or(0)
    }

    /// Names the first setting that is out of range.
    pub(crate) fn validate(&self) -> Result<(), String> {
        fn need(ok: bool, what: &str, got: impl fmt::Display, range: &str) -> Result<(), String> {
            if ok { Ok(()) } else { Err(format!("{what} is {got}, but must be {range}")) }
        }
        let (devices, wqe, message) = (self.devices, self.max_wqe_size, self.max_message);
        let range = format!("from 1 to {}", Self::MAX_DEVICES);
        need((1..=Self::MAX_DEVICES).contains(&devices), "the number of devices", devices, &range)?;
        for &(device, mtu) in [(0, self.mtu)].iter().chain(&self.device_mtus) {
            need(device < devices, "a device index", device, &format!("below {devices}"))?;
            let known = [256, 512, 1024, 2048, 4096].contains(&mtu);
            need(known, "the MTU", mtu, "256, 512, 1024, 2048 or 4096")?;
        }
        for &index in self.routable_gids.iter().flatten() {
            let range = format!("below {} on this link layer", self.end_of_gids());
            need(usize::from(index) < self.end_of_gids(), "a routable GID index", index, &range)?;
        }
        need((1..=2).contains(&self.ports), "the number of ports", self.ports, "1 or 2")?;
        for &port in &self.down_ports {
            let range = format!("from 1 to {}", self.ports);
            need(self.has_port(port), "a port that is down", port, &range)?;
        }
        for &device in &self.without_roce {
            need(device < devices, "a device index", device, &format!("below {devices}"))?;
        }
        if !self.is_ethernet() && (self.gids.is_some() || !self.without_roce.is_empty()) {
            return Err("choosing GIDs or turning RoCE off needs the RoCE link layer".into());
        }
        for (nth, (index, gid)) in self.first_gids().iter().enumerate() {
            if self.first_gids()[..nth].iter().any(|other| other.0 == *index || other.1 == *gid) {
                return Err(format!("GID {index} repeats an index or an entry of its table"));
            }
        }
        if self.pcap.is_some() && !self.has(Feature::RawEthernet) {
            let needs = "devices that have that feature and the RoCE link layer";
            return Err(format!("a capture holds raw Ethernet frames only, so it needs {needs}"));
        }
        let depth = self.dc_read_depth;
        need(depth.is_power_of_two(), "DC's read depth", depth, "a power of two")?;
        let whole_blocks = (256..=1024).contains(&wqe) && wqe.is_multiple_of(64);
        need(whole_blocks, "the largest WQE", wqe, "a multiple of 64 from 256 to 1024")?;
        need((8..=1 << 30).contains(&message), "the largest message", message, "from 8 to 2^30")?;
        let fraction =
            |what, rate: f64| need((0.0..=1.0).contains(&rate), what, rate, "from 0 to 1");
        fraction("loss", self.loss)?;
        fraction("duplication", self.duplication)?;
        fraction("reordering", self.reordering)?;
        fraction("corruption", self.corruption)
    }
}

/// Prints one line of the trace, if `$config` turns it on.
macro_rules! trace {
    ($config:expr, $($line:tt)+) => {
        if $config.trace {
            $crate::config::report(format_args!($($line)+));
        }
    };
}

pub(crate) use trace;

/// Prints a line to standard error in one piece, since the programs write there too.
#[cold]
pub(crate) fn report(line: impl fmt::Display) {
    let line = format!("mlx5-emulator: {line}\n");
    // Not `eprint!`, which panics when the reader has gone.
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}
