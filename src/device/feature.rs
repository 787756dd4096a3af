//! What a device can do, beyond the limits in its [`DeviceInfo`](crate::DeviceInfo).

use std::sync::OnceLock;
use std::{fmt, io};

use super::{Device, LinkLayer};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::Mlx5;
use crate::sys::mlx5dv::*;
use crate::sys::verbs::*;

macro_rules! features {
    ($($(#[$doc:meta])* $name:ident = $key:literal $words:literal,)+) => {
        /// Something that only some devices can do, or only on the direct path.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Feature {
            $($(#[$doc])* $name,)+
        }

        impl Feature {
            /// Every feature.
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// A name in snake case that never changes, for reports and scripts.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => $key,)+
                }
            }
        }

        impl fmt::Display for Feature {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$name => $words,)+
                })
            }
        }
    };
}

features! {
    /// [DC initiators](crate::Dc) and [targets](crate::DcTarget). Direct only.
    Dc = "dc" "DC",
    /// [Masked atomics](crate::QpBuilder::masked_atomics) of 4 and 8 bytes, and swap. Direct only.
    MaskedAtomics = "masked_atomics" "masked atomics",
    /// [Indirect keys](crate::IndirectKey). Direct only.
    IndirectKeys = "indirect_keys" "indirect keys",
    /// [Memory windows](crate::Window).
    Windows = "windows" "memory windows",
    /// [Raw Ethernet](crate::Ethernet).
    Ethernet = "ethernet" "raw Ethernet",
    /// IP and L4 checksums of Ethernet frames.
    ChecksumOffload = "checksum_offload" "checksum offload",
    /// [TCP segmentation](crate::QpBuilder::tso). Direct only, since libmlx5 misplaces the
    /// payload of a request whose headers wrap in its ring.
    Tso = "tso" "TSO",
    /// [Many frames in one WQE](crate::QpBuilder::multi_packet). Direct only.
    MultiPacketSend = "multi_packet_send" "multi-packet send",
    /// [Compressed CQEs](crate::CqBuilder::compressed). Direct only.
    CqeCompression = "cqe_compression" "CQE compression",
    /// [Completion timestamps](crate::CqBuilder::timestamps).
    Timestamps = "timestamps" "completion timestamps",
    /// [Cross-channel rights](crate::QpBuilder::cross_channel_rights) on every QP that verbs makes.
    /// Direct only. Without them the host runs [chains](crate::cross_channel).
    CrossChannel = "cross_channel" "cross-channel rights",
    /// [Hardware tag matching](crate::tag_matching). Direct only.
    TagMatching = "tag_matching" "tag matching",
}

impl Feature {
    pub(crate) const LACKING: &str = "the device lacks the feature";

    pub(crate) fn refusal(self, device: &Device, why: impl fmt::Display) -> Error {
        let message = format!("cannot use {self} on {}: {why}", device.info().name);
        Error::new(ErrorKind::Unsupported, message)
    }

    /// The error of a failure to make the mkey that the feature needs.
    pub(crate) fn mkey_error(self, device: &Device, error: io::Error) -> Error {
        let error = Error::os("make the key", error);
        // Linux returns EINVAL to a context without DEVX, and nothing else here can be invalid.
        if error.kind() == ErrorKind::Unsupported || error.raw_os_error() == Some(libc::EINVAL) {
            return self.refusal(device, error);
        }
        error.note(format_args!("it is for {self} on {}", device.info().name))
    }

    fn is_direct_only(self) -> bool {
        use Feature::*;
        matches!(
            self,
            Dc | MaskedAtomics
                | IndirectKeys
                | Tso
                | MultiPacketSend
                | CqeCompression
                | CrossChannel
                | TagMatching
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AtomicReplies {
    #[default]
    None,
    HostOrder,
    BigEndian,
}

/// The replies to masked atomics, which differ by size.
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

/// The answers of the trials that are too slow to repeat.
#[derive(Default)]
pub(crate) struct Probed {
    pub(crate) atomics: OnceLock<AtomicReplies>,
    pub(crate) masked_atomics: OnceLock<MaskedReplies>,
    pub(crate) needs_inline_header: OnceLock<bool>,
}

/// A trial that could not be run gives `None`, and is run again the next time.
pub(crate) fn remember<T: Copy>(
    cell: &OnceLock<T>,
    trial: impl FnOnce() -> Option<T>,
) -> Option<T> {
    cell.get().copied().or_else(|| trial().map(|answer| *cell.get_or_init(|| answer)))
}

impl Device {
    /// Refuses a feature that the back end or a query rules out. The higher layers probe for the rest.
    pub(crate) fn offers(&self, feature: Feature) -> Result<()> {
        let refuse = |why: &str| Err(feature.refusal(self, why));
        if feature.is_direct_only() {
            self.direct_for(feature)?;
        }
        let attributes = self.attributes();
        let flags = attributes.orig_attr.device_cap_flags;
        let mlx5 = || self.direct().and_then(|mlx5| self.context().query_mlx5(mlx5).ok());
        let is_there = match feature {
            // No query tells of these.
            Feature::Dc
            | Feature::CrossChannel
            | Feature::IndirectKeys
            | Feature::MaskedAtomics => true,
            Feature::Windows => {
                flags & (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0
            }
            Feature::Ethernet => {
                if !self.ports()?.iter().any(|port| port.link_layer == LinkLayer::Ethernet) {
                    return refuse("it has no Ethernet port");
                }
                true
            }
            Feature::ChecksumOffload => flags & IBV_DEVICE_RAW_IP_CSUM != 0,
            Feature::Tso => {
                attributes.max_tso != 0 && attributes.tso_qp_types & 1 << IBV_QPT_RAW_PACKET != 0
            }
            Feature::MultiPacketSend => {
                mlx5().is_some_and(|mlx5| mlx5.flags & MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW != 0)
            }
            Feature::CqeCompression => mlx5().is_some_and(|mlx5| {
                mlx5.max_compressed != 0
                    && mlx5.compressed_formats & u32::from(MLX5DV_CQE_RES_FORMAT_HASH) != 0
            }),
            Feature::Timestamps => attributes.completion_timestamp_mask != 0,
            Feature::TagMatching => self.tag_limits().is_some(),
        };
        if is_there { Ok(()) } else { refuse(Feature::LACKING) }
    }

    /// libmlx5, for a feature that only the direct path has.
    pub(crate) fn direct_for(&self, feature: Feature) -> Result<&'static Mlx5> {
        self.direct().ok_or_else(|| {
            let reason = self.backend_reason();
            feature.refusal(self, format_args!("it needs the direct path, and {reason}"))
        })
    }
}

/// With the unreported ones, fewer unexpected messages than a 16-bit count can tell apart.
const MAX_UNEXPECTED: usize = 0x7fff;

/// The limits of a device's tag matching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagLimits {
    /// The most tags that a matcher can hold.
    pub max_tags: usize,
    /// The most buffers that it can hold for unexpected messages.
    pub max_unexpected: usize,
    /// The longest rendezvous request that the device serves itself, in bytes.
    pub max_rendezvous_header: usize,
}

impl Device {
    /// The limits of [tag matching](crate::tag_matching), or `None` if the device has none, or is
    /// driven through verbs.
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
