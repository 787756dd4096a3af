//! The kinds of work request.

use std::fmt;

/// The kind of request that completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A SEND, with or without an immediate, or one request of Ethernet frames.
    Send,
    /// An RDMA WRITE, with or without an immediate.
    Write,
    /// An RDMA READ.
    Read,
    /// An atomic compare-and-swap, masked or not.
    CompareSwap,
    /// An atomic fetch-and-add, masked or not.
    FetchAdd,
    /// A NOP.
    Nop,
    /// A receive that took a SEND, or that failed.
    Receive,
    /// A receive that a WRITE with immediate consumed. The data is where the peer wrote it.
    ReceiveWrite,
    /// An atomic swap.
    Swap,
    /// The mapping of an indirect key.
    Map,
    /// The binding of a window.
    Bind,
    /// The invalidation of a window or an indirect key.
    Invalidate,
    /// A [step](crate::cross_channel::Steps) that waits for a CQ.
    Wait,
    /// A step that releases send requests.
    EnableSends,
    /// A step that releases receives.
    EnableReceives,
}

impl Operation {
    /// Whether it came from a receive queue.
    #[inline]
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveWrite)
    }

    /// Whether the device writes the request's local memory.
    #[inline]
    pub(crate) fn fills(self) -> bool {
        self == Self::Read || self.is_atomic() || self.is_receive()
    }

    #[inline]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd | Self::Swap)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Send => "send",
            Self::Write => "write",
            Self::Read => "read",
            Self::CompareSwap => "compare-swap",
            Self::FetchAdd => "fetch-add",
            Self::Nop => "NOP",
            Self::Receive => "receive",
            Self::ReceiveWrite => "receive of a write",
            Self::Swap => "swap",
            Self::Map => "map",
            Self::Bind => "bind",
            Self::Invalidate => "invalidate",
            Self::Wait => "wait",
            Self::EnableSends => "send enable",
            Self::EnableReceives => "receive enable",
        })
    }
}
