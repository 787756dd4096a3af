//! The address vector of a datagram or a DC request.

use std::sync::Arc;

use crate::hw::Segment;
use crate::memory::{BorrowId, Deferred, DomainId};
use crate::sys::Ah;

/// What a request needs of its destination.
#[derive(Clone)]
pub(crate) struct Path {
    pub(crate) av: [Segment; 3],
    pub(crate) pd_and_mtu: PdAndMtu,
    pub(crate) mtu: u32,
    /// The direct path copies the address vector into the WQE, and does not need the AH again.
    pub(crate) ah: Option<Arc<Deferred<Ah>>>,
    /// A copy of the AH's id, which saves the post two loads.
    pub(crate) ah_id: BorrowId,
}

impl Path {
    pub(crate) fn without_ah(av: [Segment; 3], pd_and_mtu: PdAndMtu, mtu: u32) -> Self {
        Self { av, pd_and_mtu, mtu, ah: None, ah_id: BorrowId::NONE }
    }
}

/// The PD and the MTU of the QP that made a destination. The two share a word, so that one
/// comparison shows that a QP can use the destination with no further check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PdAndMtu(u64);

impl PdAndMtu {
    /// Stands in for the MTU on DC, where the MTU does not limit a message.
    pub(crate) const DC: u32 = 1;

    pub(crate) fn new(domain: DomainId, mtu: u32) -> Self {
        Self(domain.0 << u16::BITS | u64::from(mtu as u16))
    }

    #[inline(always)]
    pub(crate) fn domain(self) -> DomainId {
        DomainId(self.0 >> u16::BITS)
    }
}
