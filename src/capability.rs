//! What a device can do, beyond the limits in its [`DeviceInfo`](crate::DeviceInfo).
//!
//! Verbs reports none of this reliably, so each answer may take a trial.

use crate::atomics::AtomicReplies;
use crate::sys::Mr;
use crate::{Device, ErrorKind, Result, Transport};

impl Device {
    /// Whether RC QPs can post atomics.
    pub fn has_atomics(&self) -> bool {
        self.atomic_replies() != AtomicReplies::None
    }

    /// Whether it has QPs of this transport. It needs an active port to find out.
    pub fn has_transport<T: Transport>(&self) -> Result<bool> {
        let smallest = self.protection_domain()?.qp::<T>(self.completion_queue(1)?);
        match smallest.send_depth(1).recv_depth(0).max_inline(0).blueflame(false).build() {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Whether it can [register a dma-buf](crate::ProtectionDomain::register_dmabuf).
    pub fn has_dmabuf(&self) -> Result<bool> {
        Ok(Mr::takes_dmabuf(self.protection_domain()?.raw()))
    }
}
