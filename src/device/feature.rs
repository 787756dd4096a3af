//! What a device can do, beyond the limits in its [`DeviceInfo`](crate::DeviceInfo).

use std::sync::OnceLock;
use std::{fmt, io};

use super::{Device, Port};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::Mlx5;
use crate::sys::mlx5dv::*;
use crate::sys::verbs::*;
use crate::util::display;

macro_rules! features {
    ($($(#[$doc:meta])* $name:ident = $key:literal $words:literal,)+) => {
        /// A feature that only some devices have, or that needs the direct path.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Feature {
            $($(#[$doc])* $name,)+
        }

        impl Feature {
            /// All the features that this release knows.
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// Returns the feature's stable name in snake case, for reports and scripts.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => $key,)+
                }
            }
        }

        display! { Feature { $($name => $words),+ } }
    };
}

features! {
    /// [DC initiators](crate::Dc) and [targets](crate::DcTarget). Direct only.
    Dc = "dc" "DC",
    /// [Masked atomics](crate::QpBuilder::masked_atomics) of 4 and 8 bytes, and swap. Direct only.
    MaskedAtomics = "masked_atomics" "masked atomics",
    /// [Indirect mkeys](crate::IndirectKey), which a UMR lays out. Direct only.
    IndirectKeys = "indirect_keys" "indirect keys",
    /// [Memory windows](crate::Window) of type 2.
    Windows = "windows" "memory windows",
    /// [Raw Ethernet](crate::Ethernet) QPs, with flow steering.
    Ethernet = "ethernet" "raw Ethernet",
    /// IP and L4 checksums of Ethernet frames.
    ChecksumOffload = "checksum_offload" "checksum offload",
    /// [TCP segmentation offload](crate::QpBuilder::tso) on raw Ethernet QPs. Direct only, because
    /// libmlx5 misplaces the payload of a request whose headers wrap in its ring.
    Tso = "tso" "TSO",
    /// [Many frames in one WQE](crate::QpBuilder::multi_packet). Direct only.
    MultiPacketSend = "multi_packet_send" "multi-packet send",
    /// CQs that [compress their CQEs](crate::CqBuilder::compressed). Direct only.
    CqeCompression = "cqe_compression" "CQE compression",
    /// CQs that give each completion a [timestamp](crate::CqBuilder::timestamps).
    Timestamps = "timestamps" "completion timestamps",
    /// The [`cd_master` and `cd_slave_*` bits](crate::QpBuilder::cross_channel_rights) on every QP.
    /// Direct only. Without these bits the host runs [chains](crate::cross_channel).
    ///
    /// Cross-channel is **experimental**.
    CrossChannel = "cross_channel" "cross-channel rights",
    /// [Hardware tag matching](crate::tag_matching). Direct only.
    TagMatching = "tag_matching" "tag matching",
    /// Regions that [pin no memory](crate::Access::ON_DEMAND), for RC's sends, receives, WRITEs
    /// and READs.
    OnDemandPaging = "on_demand_paging" "on-demand paging",
    /// [Multicast groups](crate::QueuePair::attach_multicast) of UD QPs.
    Multicast = "multicast" "multicast",
}

impl Feature {
    pub(crate) const LACKING: &str = "the device lacks the feature";

    pub(crate) fn refusal(self, device: &Device, why: impl fmt::Display) -> Error {
        let message = format!("cannot use {self} on {}: {why}", device.info().name);
        Error::new(ErrorKind::Unsupported, message)
    }

    /// Explains a failure to create the mkey that the feature needs.
    pub(crate) fn mkey_error(self, device: &Device, error: io::Error) -> Error {
        let error = Error::os("make the key", error);
        // Linux returns EINVAL to a context without DEVX, and nothing else here can be invalid.
        if error.kind() == ErrorKind::Unsupported || error.raw_os_error() == Some(libc::EINVAL) {
            return self.refusal(device, error);
        }
        error.note(format_args!("it is for {self} on {}", device.info().name))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AtomicReplies {
    #[default]
    None,
    HostOrder,
    BigEndian,
}

/// The byte order of replies to masked atomics of 4 bytes (`narrow`) and of 8 bytes (`wide`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct MaskedReplies {
    pub(crate) narrow: AtomicReplies,
    pub(crate) wide: AtomicReplies,
}

impl MaskedReplies {
    pub(crate) fn has_both(self) -> bool {
        self.narrow != AtomicReplies::None && self.wide != AtomicReplies::None
    }
}

/// The results of the probes that are too slow to repeat.
#[derive(Default)]
pub(crate) struct Probed {
    pub(crate) atomics: OnceLock<AtomicReplies>,
    pub(crate) masked_atomics: OnceLock<MaskedReplies>,
    pub(crate) needs_inline_header: OnceLock<bool>,
}

/// Caches the result of `probe`. A probe that cannot run returns `None`, and is retried next time.
pub(crate) fn cache_probe<T: Copy>(
    cell: &OnceLock<T>,
    probe: impl FnOnce() -> Option<T>,
) -> Option<T> {
    cell.get().copied().or_else(|| probe().map(|answer| *cell.get_or_init(|| answer)))
}

impl Device {
    /// Refuses a feature that the back end or a query rules out. Higher layers probe for the rest.
    pub(crate) fn offers(&self, feature: Feature) -> Result<()> {
        use Feature::*;
        let (caps, direct) = (self.attributes(), || self.direct_for(feature));
        let flags = caps.orig_attr.device_cap_flags;
        let dv = || direct().map(|mlx5| self.context().query_mlx5(mlx5).unwrap_or_default());
        let is_offered = match feature {
            // No query reports these.
            Dc | CrossChannel | IndirectKeys | MaskedAtomics => return direct().map(drop),
            Ethernet if self.best_port(Port::is_ethernet)?.is_ethernet() => true,
            Ethernet => return Err(feature.refusal(self, "it has no Ethernet port")),
            Windows => flags & (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0,
            ChecksumOffload => flags & IBV_DEVICE_RAW_IP_CSUM != 0,
            OnDemandPaging => {
                let needed = IBV_ODP_SUPPORT_SEND
                    | IBV_ODP_SUPPORT_RECV
                    | IBV_ODP_SUPPORT_WRITE
                    | IBV_ODP_SUPPORT_READ;
                caps.odp_caps & u64::from(IBV_ODP_SUPPORT) != 0
                    && caps.rc_odp_caps & needed == needed
            }
            Multicast => caps.orig_attr.max_mcast_grp > 0,
            Timestamps => caps.completion_timestamp_mask != 0,
            Tso => {
                direct()?;
                caps.max_tso != 0 && caps.tso_qp_types & 1 << IBV_QPT_RAW_PACKET != 0
            }
            MultiPacketSend => dv()?.flags & MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW != 0,
            CqeCompression => {
                let (dv, hash) = (dv()?, u32::from(MLX5DV_CQE_RES_FORMAT_HASH));
                dv.max_compressed != 0 && dv.compressed_formats & hash != 0
            }
            TagMatching => direct().map(|_| self.tag_limits().is_some())?,
        };
        if is_offered { Ok(()) } else { Err(feature.refusal(self, Feature::LACKING)) }
    }

    /// Returns libmlx5, or refuses a feature that only the direct path has.
    pub(crate) fn direct_for(&self, feature: Feature) -> Result<&'static Mlx5> {
        self.direct().ok_or_else(|| {
            let reason = self.backend_reason();
            feature.refusal(self, format_args!("it needs the direct path, and {reason}"))
        })
    }
}

/// Keeps the unexpected messages, reported or not, within the range of a 16-bit counter.
const MAX_UNEXPECTED: usize = 0x7fff;

/// The limits of a device's tag matching, from `struct ibv_tm_caps`.
#[doc(alias = "ibv_tm_caps")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagLimits {
    /// The most tags that a matcher can hold.
    pub max_tags: usize,
    /// The most buffers that a matcher can hold for unexpected messages.
    pub max_unexpected: usize,
    /// The longest rendezvous request that the device serves itself, in bytes.
    pub max_rendezvous_header: usize,
}

impl Device {
    /// Returns the limits of [tag matching](crate::tag_matching), or `None` if the device lacks the
    /// feature or runs on the verbs back end.
    pub fn tag_limits(&self) -> Option<TagLimits> {
        self.direct()?;
        let caps = self.attributes();
        // An append, a remove and a report of the count must all fit in the command QP.
        let max_tags = caps.max_num_tags.min(caps.max_tm_ops.saturating_sub(1) / 2);
        (caps.tm_flags & IBV_TM_CAP_RC != 0 && max_tags > 0).then(|| TagLimits {
            max_tags: max_tags.min(u16::MAX.into()) as usize,
            max_unexpected: MAX_UNEXPECTED.min(self.info().max_srq_depth as usize),
            max_rendezvous_header: caps.max_rndv_hdr_size as usize,
        })
    }
}
