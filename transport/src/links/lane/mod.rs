//! Lanes: the device's side of each link.

pub(super) mod datagram;
pub(super) mod dc;
pub(super) mod send_queue;

pub(super) mod queues;

use mlx5_direct::{PostError, QueuePair, Rc, Status};

use self::dc::DcLane;
use super::error::LinkError;
use super::wire::address::Link;

/// The resources of one endpoint's link. During the handshake this is RC, if RC was offered.
// An explicit tag takes one compare to test, where one packed into a field takes five instructions.
// A wide tag also has room for the tag of the endpoint's slot.
#[repr(u32)]
pub(super) enum Lane {
    Rc(Box<QueuePair<Rc>>),
    Dc(DcLane),
    Ud,
    Loopback,
}

impl Lane {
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

/// Why a send cannot go now, and so what its endpoint waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stall {
    /// A packet or a completion of this endpoint.
    Peer,
    /// Room in the UD QP.
    Datagrams,
    /// A free DC initiator.
    Initiator,
    /// Something that no event announces, such as room in an RC QP.
    Retry,
    /// The turns of other endpoints.
    Yield,
    /// Nothing: the endpoint must end.
    Fatal(LinkError),
}

impl From<LinkError> for Stall {
    fn from(cause: LinkError) -> Self {
        Self::Fatal(cause)
    }
}

impl From<PostError> for Stall {
    /// The queue had room and the request was checked, so the QP has failed or the MR is foreign.
    fn from(error: PostError) -> Self {
        Self::Fatal(match error {
            PostError::WrongDomain => LinkError::BadMemory,
            _ => LinkError::Device(Status::General),
        })
    }
}

impl From<mlx5_direct::Refused> for Stall {
    fn from(refused: mlx5_direct::Refused) -> Self {
        refused.error().into()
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
}
