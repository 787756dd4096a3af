//! Probing for a feature, by creating an object that needs the feature.

use mlx5_hwdefs::Transport as Kind;

use super::cross_channel;
use super::ethernet::Flow;
use crate::device::{AtomicReplies, Device, Feature};
use crate::error::{ErrorKind, Result};
use crate::memory::{Access, Memory};
use crate::qp::{Dc, Ethernet, QpBuilder, Rc, Transport, Ud, transport_kind};
use crate::sys::Mr;

/// An EtherType that IEEE 802 keeps for experiments, so that a probe's rule takes no one's frames.
const EXPERIMENTAL: u16 = 0x88b6;

impl Device {
    /// Returns whether all of `feature` can be used now, on the device's back end. The probes of
    /// most features need an active port.
    pub fn has(&self, feature: Feature) -> bool {
        self.require(feature).is_ok()
    }

    /// Checks as [`has`](Self::has) does that `feature` can be used, and returns the reason if not.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device, the back end or this user's
    /// privileges rule the feature out. Any other kind means that the probe could not run, such as
    /// [`PortDown`](crate::ErrorKind::PortDown).
    pub fn require(&self, feature: Feature) -> Result<()> {
        self.probe(feature)?;
        let pd = || self.protection_domain();
        match feature {
            Feature::Dc => {
                self.smallest_qp::<Dc>()?.build()?;
                let (pd, cq) = (pd()?, self.completion_queue(1)?);
                pd.dc_target(&pd.srq(cq).depth(1).build()?).build().map(drop)
            }
            // `probe` has run one of each size.
            Feature::MaskedAtomics => Ok(()),
            Feature::IndirectKeys => self.smallest_qp::<Rc>()?.indirect_keys(1).build().map(drop),
            Feature::Windows => {
                pd()?.window()?;
                self.smallest_qp::<Rc>()?.windows().build().map(drop)
            }
            Feature::Ethernet => {
                let qp = self.smallest_qp::<Ethernet>()?.recv_depth(1).build()?;
                qp.steer(Flow::matching().ether_type(EXPERIMENTAL)).map(drop)
            }
            Feature::ChecksumOffload => self.smallest_qp::<Ethernet>()?.build().map(drop),
            Feature::Tso => self.smallest_qp()?.tso().build().map(drop),
            Feature::MultiPacketSend => self.smallest_qp()?.multi_packet().build().map(drop),
            Feature::CqeCompression => self.cq_builder().compressed().build(1).map(drop),
            Feature::Timestamps => self.cq_builder().timestamps().build(1).map(drop),
            Feature::OnDemandPaging => {
                pd()?.shared(Memory::zeroed(1)?, Access::ON_DEMAND)?;
                self.smallest_qp::<Rc>()?.build().map(drop)
            }
            Feature::Multicast => self.smallest_qp::<Ud>()?.build().map(drop),
            Feature::CrossChannel => cross_channel::probe(self),
            Feature::TagMatching => pd()?.tag_matcher().tags(1).send_depth(1).build().map(drop),
        }
    }

    fn smallest_qp<T: Transport>(&self) -> Result<QpBuilder<T>> {
        let builder = self.protection_domain()?.qp(self.completion_queue(2)?);
        Ok(builder.send_depth(1).recv_depth(0).max_inline(0).blueflame(false))
    }

    /// Returns whether RC QPs can post atomics.
    pub fn has_atomics(&self) -> bool {
        self.atomic_replies() != AtomicReplies::None && self.has_rdma().unwrap_or(false)
    }

    /// Returns whether the device has QPs of this transport, and for DC targets too. The probe
    /// needs an active port.
    ///
    /// # Errors
    /// The error of a probe that could not run, such as [`PortDown`](crate::ErrorKind::PortDown). A
    /// missing transport is `Ok(false)`.
    pub fn has_transport<T: Transport>(&self) -> Result<bool> {
        let probed = match transport_kind::<T>() {
            Kind::Ethernet => self.require(Feature::Ethernet),
            _ if !self.has_rdma()? => return Ok(false),
            Kind::Dc => self.require(Feature::Dc),
            _ => self.smallest_qp::<T>()?.build().map(drop),
        };
        match probed {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Returns whether the device can
    /// [register a dma-buf](crate::ProtectionDomain::register_dmabuf).
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the PD for the probe cannot be allocated.
    pub fn has_dmabuf(&self) -> Result<bool> {
        Ok(Mr::takes_dmabuf(self.protection_domain()?.raw()))
    }
}
