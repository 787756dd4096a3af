//! The kinds of work request.

use crate::util::display;

/// The kind of request that completed, as `enum ibv_wc_opcode`.
#[doc(alias = "ibv_wc_opcode")]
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
    /// A NOP, which transfers nothing.
    Nop,
    /// A receive that a SEND consumed, or that failed.
    Receive,
    /// A receive that a WRITE with immediate consumed. The data is where the peer wrote it.
    ReceiveWrite,
    /// An atomic swap.
    Swap,
    /// The mapping of an indirect key.
    Map,
    /// The binding of a memory window.
    Bind,
    /// The invalidation of a memory window or an indirect key.
    Invalidate,
    /// A [step](crate::cross_channel::Steps) that waits for a CQ.
    Wait,
    /// A step that releases send requests.
    EnableSends,
    /// A step that releases receives.
    EnableReceives,
}

impl Operation {
    /// Returns whether the request was posted to a receive queue.
    #[inline]
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveWrite)
    }

    /// Returns whether the device writes the request's local memory.
    #[inline]
    pub(crate) fn fills(self) -> bool {
        self == Self::Read || self.is_atomic() || self.is_receive()
    }

    #[inline]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd | Self::Swap)
    }
}

display! {
    Operation {
        Send => "send",
        Write => "write",
        Read => "read",
        CompareSwap => "compare-swap",
        FetchAdd => "fetch-add",
        Nop => "NOP",
        Receive => "receive",
        ReceiveWrite => "receive of a write",
        Swap => "swap",
        Map => "map",
        Bind => "bind",
        Invalidate => "invalidate",
        Wait => "wait",
        EnableSends => "send enable",
        EnableReceives => "receive enable",
    }
}
