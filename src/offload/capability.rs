//! Asking whether a device has a feature, by making the object that needs it.

use super::cross_channel;
use crate::device::{AtomicReplies, Device, Feature};
use crate::error::{ErrorKind, Result};
use crate::qp::{Dc, Ethernet, Transport};
use crate::sys::Mr;

impl Device {
    /// Whether `feature` can be used now, on the back end that the device has. Some need an active
    /// port to find out.
    pub fn has(&self, feature: Feature) -> bool {
        self.require(feature).is_ok()
    }

    /// As [`has`](Self::has), but says why not.
    pub fn require(&self, feature: Feature) -> Result<()> {
        self.probe(feature)?;
        match feature {
            Feature::Dc => self.try_transport::<Dc>(),
            Feature::Ethernet
            | Feature::ChecksumOffload
            | Feature::Tso
            | Feature::MultiPacketSend => self.try_transport::<Ethernet>(),
            Feature::Windows => self.protection_domain()?.window().map(drop),
            Feature::Timestamps => self.cq_builder().timestamps().build(1).map(drop),
            Feature::CrossChannel => cross_channel::try_rights(self),
            Feature::MaskedAtomics
            | Feature::IndirectKeys
            | Feature::CqeCompression
            | Feature::TagMatching => Ok(()),
        }
    }

    fn try_transport<T: Transport>(&self) -> Result<()> {
        let smallest = self.protection_domain()?.qp::<T>(self.completion_queue(1)?);
        smallest.send_depth(1).recv_depth(0).max_inline(0).blueflame(false).build().map(drop)
    }

    /// Whether RC QPs can post atomics.
    pub fn has_atomics(&self) -> bool {
        self.atomic_replies() != AtomicReplies::None
    }

    /// Whether it has QPs of this transport. It needs an active port to find out.
    pub fn has_transport<T: Transport>(&self) -> Result<bool> {
        match self.try_transport::<T>() {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Whether it can [register a dma-buf](crate::ProtectionDomain::register_dmabuf).
    pub fn has_dmabuf(&self) -> Result<bool> {
        Ok(Mr::takes_dmabuf(self.protection_domain()?.raw()))
    }
}
