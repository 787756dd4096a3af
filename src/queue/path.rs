//! The address vector of a datagram or a DC request.

use crate::hw::Segment;
use crate::memory::DomainId;

/// What a request needs of its destination.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) av: [Segment; 3],
    pub(crate) origin: Origin,
    pub(crate) mtu: u32,
}

/// The protection domain of the QP that made a destination, and that QP's MTU. They share a word, so that
/// one comparison shows that a QP can take the destination as it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Origin(u64);

impl Origin {
    /// It stands for the MTU on DC, where that does not limit a message.
    pub(crate) const DC: u32 = 1;

    pub(crate) fn new(domain: DomainId, mtu: u32) -> Self {
        Self(domain.0 << u16::BITS | u64::from(mtu as u16))
    }

    #[inline(always)]
    pub(crate) fn domain(self) -> DomainId {
        DomainId(self.0 >> u16::BITS)
    }
}
