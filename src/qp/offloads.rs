//! The operations that a QP must be built for, because they need room or may be missing.

use mlx5_hwdefs::{EthSeg, MAX_DS, Transport as Kind, Umr, UmrCtrlSeg};

use super::builder::Settings;
use super::{Connected, Ethernet, QpBuilder, Rc, Reliable};
use crate::device::{AtomicReplies, Egress, Feature, MaskedReplies, Port};
use crate::error::{Error, Result, at_most};
use crate::queue::{OffloadLimits, SendLimits};
use crate::sys::mlx5dv::*;

/// A repeat header and this many entries fill the largest translation list.
pub(crate) const MAX_PIECES: usize = (MAX_DS - Umr::FIXED_DS) / 4 * 4 - 1;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Offloads {
    masked_atomics: bool,
    /// The most pieces in a layout; 0 without indirect keys.
    pieces: usize,
    pub(super) windows: bool,
    pub(super) tso: bool,
    multi_packet: bool,
    self_loopback: bool,
}

impl<T: Reliable> QpBuilder<T> {
    /// Makes room for masked atomics and swap, which need [`Feature::MaskedAtomics`].
    pub fn masked_atomics(self) -> Self {
        self.with(|settings| settings.offloads.masked_atomics = true)
    }
}

impl<T: Connected> QpBuilder<T> {
    /// Makes room for binding and invalidating windows, which needs [`Feature::Windows`]. On verbs,
    /// such a QP makes one call of `ibv_post_send` for each request.
    pub fn windows(self) -> Self {
        self.with(|settings| settings.offloads.windows = true)
    }
}

impl QpBuilder<Rc> {
    /// Makes room for mapping indirect keys with layouts of up to `pieces`, which needs
    /// [`Feature::IndirectKeys`]. The limit is 51, or less if the device's WQEs are below 1 KiB.
    pub fn indirect_keys(self, pieces: usize) -> Self {
        self.with(|settings| settings.offloads.pieces = pieces.max(1))
    }
}

impl QpBuilder<Ethernet> {
    /// Allows [`send_segmented`](crate::QueuePair::send_segmented), which needs [`Feature::Tso`].
    /// The headers must fit in [`max_inline`](Self::max_inline), whose default is then 128.
    pub fn tso(self) -> Self {
        self.with(|settings| settings.offloads.tso = true)
    }

    /// Allows [`send_frames`](crate::QueuePair::send_frames), which needs
    /// [`Feature::MultiPacketSend`]. [`send_sges`](Self::send_sges) is the most frames in one.
    pub fn multi_packet(self) -> Self {
        self.with(|settings| settings.offloads.multi_packet = true)
    }

    /// Lets the QP receive the frames that this same [`Device`](crate::Device) sends, the QP's own
    /// included. An mlx5 card otherwise holds those frames back. The setting needs libmlx5, and has
    /// no effect on an adopted QP.
    pub fn self_loopback(self) -> Self {
        self.with(|settings| settings.offloads.self_loopback = true)
    }
}

impl Settings {
    pub(super) fn check_offloads(&self) -> Result<()> {
        let Offloads { masked_atomics, pieces, windows, tso, multi_packet, .. } = self.offloads;
        at_most("the number of pieces", pieces, MAX_PIECES, "a WQE")?;
        if self.srq.is_some() && matches!(self.transport, Kind::Dc | Kind::Ethernet) {
            return Err(Error::invalid(format!(
                "a QP for {} cannot use an SRQ: leave it out",
                self.transport
            )));
        }
        let device = self.pd.device();
        if self.offloads.self_loopback && device.mlx5().is_none() {
            return Err(Feature::Ethernet.refusal(device, "only libmlx5 has self_loopback"));
        }
        let wanted = [
            (self.transport == Kind::Dc, Feature::Dc),
            (self.transport == Kind::Ethernet, Feature::Ethernet),
            (masked_atomics, Feature::MaskedAtomics),
            (pieces != 0, Feature::IndirectKeys),
            (windows, Feature::Windows),
            (tso, Feature::Tso),
            (multi_packet, Feature::MultiPacketSend),
        ];
        wanted
            .into_iter()
            .filter(|&(is_wanted, _)| is_wanted)
            .try_for_each(|(_, feature)| device.probe(feature))
    }

    /// The flags with which libmlx5 creates the QP.
    pub(super) fn mlx5_flags(&self) -> u32 {
        let mut flags = 0;
        if self.scatter_to_cqe != Some(true) {
            flags |= MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
        }
        if self.offloads.self_loopback {
            flags |= MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC
                | MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC;
        }
        flags
    }

    pub(super) fn egress(&self) -> Result<Egress> {
        if self.transport != Kind::Ethernet {
            return self.route.resolve(self.pd.device());
        }
        let egress = self.route.resolve_port(self.pd.device(), Port::is_ethernet)?;
        if !egress.port.is_ethernet() {
            let why = format!("port {} is InfiniBand: route it to another", egress.port.number);
            return Err(Feature::Ethernet.refusal(self.pd.device(), why));
        }
        Ok(egress)
    }

    /// The fewest inline bytes that the QP can work with.
    pub(super) fn least_inline(&self) -> usize {
        if self.transport == Kind::Ethernet { EthSeg::L2_INLINE_BYTES } else { 0 }
    }

    /// The size of the largest WQE that the offloads need.
    pub(super) fn offload_ds(&self) -> usize {
        let Offloads { masked_atomics, pieces, windows, .. } = self.offloads;
        let umr = |entries| Umr::FIXED_DS + UmrCtrlSeg::list_ds(entries);
        // Two segments of operands, and one for the reply.
        let masked = SendLimits::prefix_ds(self.transport) + 3;
        [
            (masked_atomics || self.assume_atomics, masked),
            (pieces != 0, umr(pieces + 1)),
            (windows, umr(1)),
        ]
        .into_iter()
        .fold(0, |most, (wanted, ds)| if wanted { most.max(ds) } else { most })
    }

    pub(super) fn offload_limits(&self) -> OffloadLimits {
        let Offloads { masked_atomics, pieces, windows, tso, multi_packet, .. } = self.offloads;
        let (device, assumed) = (self.pd.device(), AtomicReplies::HostOrder);
        OffloadLimits {
            masked: match masked_atomics {
                _ if self.assume_atomics => MaskedReplies { narrow: assumed, wide: assumed },
                true => device.masked_replies().unwrap_or_default(),
                false => MaskedReplies::default(),
            },
            pieces,
            windows,
            checksums: self.transport == Kind::Ethernet
                && device.offers(Feature::ChecksumOffload).is_ok(),
            max_tso: if tso { device.attributes().max_tso } else { 0 },
            multi_packet,
        }
    }
}
