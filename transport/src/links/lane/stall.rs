//! Why a send must wait.

use mlx5_direct::{PostError, Status};

use crate::links::error::LinkError;

/// Why a send cannot go now, and so what its endpoint waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stall {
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
