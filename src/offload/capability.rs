//! Probing for a feature, by creating an object that needs the feature.

use super::cross_channel;
use crate::device::{AtomicReplies, Device, Feature};
use crate::error::{ErrorKind, Result};
use crate::qp::{Dc, Ethernet, Transport};
use crate::sys::Mr;

impl Device {
    /// Returns whether `feature` can be used now, on the device's back end. The probes of some
    /// features need an active port.
    pub fn has(&self, feature: Feature) -> bool {
        self.require(feature).is_ok()
    }

    /// As [`has`](Self::has), but returns the reason if the feature cannot be used.
    pub fn require(&self, feature: Feature) -> Result<()> {
        self.probe(feature)?;
        match feature {
            Feature::Dc => self.probe_transport::<Dc>(),
            Feature::Ethernet
            | Feature::ChecksumOffload
            | Feature::Tso
            | Feature::MultiPacketSend => self.probe_transport::<Ethernet>(),
            Feature::Windows => self.protection_domain()?.window().map(drop),
            Feature::Timestamps => self.cq_builder().timestamps().build(1).map(drop),
            Feature::CrossChannel => cross_channel::probe(self),
            // `probe` has already checked the other features.
            _ => Ok(()),
        }
    }

    fn probe_transport<T: Transport>(&self) -> Result<()> {
        let smallest = self.protection_domain()?.qp::<T>(self.completion_queue(1)?);
        smallest.send_depth(1).recv_depth(0).max_inline(0).blueflame(false).build().map(drop)
    }

    /// Returns whether RC QPs can post atomics.
    pub fn has_atomics(&self) -> bool {
        self.atomic_replies() != AtomicReplies::None
    }

    /// Returns whether the device has QPs of this transport. The probe needs an active port.
    pub fn has_transport<T: Transport>(&self) -> Result<bool> {
        match self.probe_transport::<T>() {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Returns whether the device can
    /// [register a dma-buf](crate::ProtectionDomain::register_dmabuf).
    pub fn has_dmabuf(&self) -> Result<bool> {
        Ok(Mr::takes_dmabuf(self.protection_domain()?.raw()))
    }
}
