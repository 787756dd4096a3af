//! Lanes: the device's side of each link.

pub(super) mod buffers;
mod stall;
mod status;

pub(super) mod datagram;
pub(super) mod dc;
pub(super) mod polled;
pub(super) mod send_queue;

pub(super) mod queues;

use mlx5_direct::{QueuePair, Rc, SharedRegister};

use self::dc::DcLane;
pub(super) use self::stall::Stall;
use super::wire::address::Link;

/// The resources of one endpoint's link. During the handshake this is RC, if RC was offered.
// An explicit tag takes one compare to test, where one packed into a field takes five instructions.
// A wide tag also has room for the tag of the endpoint's slot.
#[repr(u32)]
pub(super) enum Lane {
    Rc(Box<QueuePair<Rc, SharedRegister>>),
    Dc(DcLane),
    Ud,
    Loopback,
}

/// Where a packet arrives. RC and DC share an SRQ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrival {
    Srq = 0,
    Datagram,
    Loopback,
}

impl Lane {
    #[inline(always)]
    pub(super) fn arrival(&self) -> Arrival {
        match self {
            Self::Rc(_) | Self::Dc(_) => Arrival::Srq,
            Self::Ud => Arrival::Datagram,
            Self::Loopback => Arrival::Loopback,
        }
    }

    #[inline(always)]
    pub(super) fn link(&self) -> Link {
        match self {
            Self::Rc(_) => Link::Rc,
            Self::Dc(_) => Link::Dc,
            Self::Ud => Link::Ud,
            Self::Loopback => Link::Loopback,
        }
    }

    /// Whether the device runs the lane's puts and gets.
    #[inline]
    pub(super) fn has_rdma(&self) -> bool {
        !matches!(self, Self::Ud | Self::Loopback)
    }
}

/// The low bits of a send request's `wr_id`, which say how to handle its completion.
pub(super) mod wr_id {
    pub(crate) const MASK: u64 = 3;
    /// The other bits are an endpoint, to which only a failure matters.
    pub(crate) const UNCOUNTED: u64 = 0;
    /// The other bits are an endpoint, which counts the completion.
    pub(crate) const COUNTED: u64 = 1;
    /// A datagram with a buffer. The high half is its slot, and the low half numbers the post.
    pub(crate) const DATAGRAM: u64 = 2;
    /// An emulated atomic on the loopback QP.
    pub(crate) const LOOPBACK_ATOMIC: u64 = 3;

    /// A counted request has 14 spare bits, which span more than any window.
    const SEQUENCE_MASK: u32 = (1 << 14) - 1;

    /// The bits that store a sequence number in a counted request.
    pub(crate) fn with_sequence(seq: u32) -> u64 {
        u64::from(seq & SEQUENCE_MASK) << 2
    }

    /// The sequence number in `id`, which is shortly before `next`.
    pub(crate) fn sequence(id: u64, next: u32) -> u32 {
        next.wrapping_sub(next.wrapping_sub(id as u32 >> 2) & SEQUENCE_MASK)
    }
}
