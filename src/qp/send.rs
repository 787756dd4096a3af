//! The operations that each transport has: on a QP, in a chain, and towards a DC target.

use std::fmt;

use mlx5_hwdefs::{AtomicSeg, Opcode};

use super::{Chain, Connected, Dc, Destination, QueuePair, Rc, Request, Ud, kind};
use crate::error::{Operation, PostError};
use crate::hw::Segment;
use crate::memory::RemoteRegion;
use crate::queue::{Via, Writer};

impl<'q> Writer<'q> {
    #[inline(always)]
    pub(crate) fn send(self) -> Request<'q, kind::Message> {
        Request {
            wqe: self.start(Operation::Send, Opcode::SEND, Self::ANY, &[]),
            kind: kind::Message,
        }
    }

    #[inline(always)]
    pub(crate) fn write(self, remote: RemoteRegion) -> Request<'q, kind::Message> {
        let wqe =
            self.start(Operation::Write, Opcode::RDMA_WRITE, remote.room(), &[remote.segment()]);
        Request { wqe, kind: kind::Message }
    }

    #[inline(always)]
    pub(crate) fn read(self, remote: RemoteRegion) -> Request<'q, kind::Read> {
        let wqe =
            self.start(Operation::Read, Opcode::RDMA_READ, remote.room(), &[remote.segment()]);
        Request { wqe, kind: kind::Read }
    }

    #[inline(always)]
    pub(crate) fn fetch_add(self, remote: RemoteRegion, value: u64) -> Request<'q, kind::Atomic> {
        let (kind, operands) = (self.plain_atomic(), AtomicSeg::new(value, 0).to_bytes());
        self.atomic(
            Operation::FetchAdd,
            Opcode::ATOMIC_FA,
            remote,
            &[remote.segment(), operands],
            kind,
        )
    }

    #[inline(always)]
    pub(crate) fn compare_swap(
        self,
        remote: RemoteRegion,
        expected: u64,
        new: u64,
    ) -> Request<'q, kind::Atomic> {
        let (kind, operands) = (self.plain_atomic(), AtomicSeg::new(new, expected).to_bytes());
        self.atomic(
            Operation::CompareSwap,
            Opcode::ATOMIC_CS,
            remote,
            &[remote.segment(), operands],
            kind,
        )
    }

    #[inline(always)]
    fn plain_atomic(&self) -> kind::Atomic {
        let replies = self.sq.limits.atomics;
        kind::Atomic { bytes: size_of::<u64>() as u8, replies }
    }

    /// `segments` are the remote address and the operands.
    #[inline(always)]
    pub(crate) fn atomic(
        self,
        operation: Operation,
        opcode: Opcode,
        remote: RemoteRegion,
        segments: &[Segment],
        kind: kind::Atomic,
    ) -> Request<'q, kind::Atomic> {
        let mut wqe = self.start(operation, opcode, remote.room(), segments);
        wqe.require(remote.addr() & u64::from(kind.bytes - 1) == 0, PostError::Misaligned);
        Request { wqe, kind }
    }
}

/// Gives the operations that `$methods` declares to RC's QP and chain, and to DC.
macro_rules! on_reliable {
    ($methods:ident) => {
        impl<R> $crate::qp::QueuePair<$crate::qp::Rc, R> {
            $methods!(&mut Self, '_);
        }

        impl $crate::qp::Chain<'_, $crate::qp::Rc> {
            $methods!(&mut Self, '_);
        }

        impl<'q> $crate::qp::Towards<'q> {
            $methods!(Self, 'q);
        }
    };
}

pub(super) use on_reliable;

macro_rules! nop {
    ($this:ty, $q:lifetime) => {
        /// Starts a NOP. Signalled, it retires the unsignalled requests before it.
        #[inline(always)]
        pub fn nop(self: $this) -> Request<$q, kind::Nop> {
            Request { wqe: self.writer().nop(), kind: kind::Nop }
        }
    };
}

macro_rules! messages {
    ($this:ty, $q:lifetime) => {
        nop!($this, $q);

        /// Starts a SEND, which fills the peer's next receive.
        #[doc(alias("post_send", "ibv_post_send"))]
        #[inline(always)]
        pub fn send(self: $this) -> Request<$q, kind::Message> {
            self.writer().send()
        }

        /// Starts an RDMA WRITE to the start of `remote`.
        #[inline(always)]
        pub fn write(self: $this, remote: RemoteRegion) -> Request<$q, kind::Message> {
            self.writer().write(remote)
        }
    };
}

macro_rules! fetches {
    ($this:ty, $q:lifetime) => {
        /// Starts an RDMA READ from the start of `remote`.
        #[inline(always)]
        pub fn read(self: $this, remote: RemoteRegion) -> Request<$q, kind::Read> {
            self.writer().read(remote)
        }

        /// Starts an atomic that adds `value` to the aligned word at the start of `remote`.
        #[inline(always)]
        pub fn fetch_add(
            self: $this,
            remote: RemoteRegion,
            value: u64,
        ) -> Request<$q, kind::Atomic> {
            self.writer().fetch_add(remote, value)
        }

        /// Starts an atomic that stores `new` in the aligned word at the start of `remote`, if
        /// that holds `expected`.
        #[inline(always)]
        pub fn compare_swap(
            self: $this,
            remote: RemoteRegion,
            expected: u64,
            new: u64,
        ) -> Request<$q, kind::Atomic> {
            self.writer().compare_swap(remote, expected, new)
        }
    };
}

macro_rules! datagrams {
    () => {
        nop!(&mut Self, '_);

        /// Starts a datagram of at most one MTU.
        #[inline(always)]
        pub fn send_to<'q>(&'q mut self, destination: &'q Destination) -> Request<'q, kind::Message> {
            self.writer().via(Via::Datagram(&destination.path)).send()
        }
    };
}

impl<T: Connected, R> QueuePair<T, R> {
    messages!(&mut Self, '_);
}

impl<T: Connected> Chain<'_, T> {
    messages!(&mut Self, '_);
}

impl<'q> Towards<'q> {
    messages!(Self, 'q);
}

on_reliable!(fetches);

impl<R> QueuePair<Ud, R> {
    datagrams!();
}

impl Chain<'_, Ud> {
    datagrams!();
}

/// A DC initiator that has been given the target of its next request.
#[must_use = "it only starts a request"]
pub struct Towards<'q>(pub(crate) Writer<'q>);

impl<'q> Towards<'q> {
    #[inline(always)]
    pub(crate) fn writer(self) -> Writer<'q> {
        self.0
    }
}

impl fmt::Debug for Towards<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Towards").finish_non_exhaustive()
    }
}

impl<R> QueuePair<Dc, R> {
    /// Starts a request to `target`. Requests to all targets complete in the order of posting.
    #[inline(always)]
    pub fn to<'q>(&'q mut self, target: &'q Destination<Dc>) -> Towards<'q> {
        Towards(self.writer().via(Via::Dc(&target.path)))
    }
}

impl Chain<'_, Dc> {
    /// Starts a request to `target`.
    #[inline(always)]
    pub fn to<'q>(&'q mut self, target: &'q Destination<Dc>) -> Towards<'q> {
        Towards(self.writer().via(Via::Dc(&target.path)))
    }
}

mod sealed {
    /// A way in to a send queue, which no other crate can name.
    #[derive(Debug)]
    pub struct Access<'q>(pub(super) super::Towards<'q>);

    pub trait Sealed {
        fn access(&mut self) -> Access<'_>;
    }
}

/// A [`QueuePair`] or a [`Chain`] of transport `T`, for code that posts to either. Each method is the
/// QP's own of that name.
///
/// ```
/// use mlx5_direct::{PostError, PostSend, Rc, RemoteRegion};
///
/// fn put(queue: &mut impl PostSend<Rc>, to: RemoteRegion, bytes: &[u8]) -> Result<(), PostError> {
///     queue.write(to).inline(bytes)
/// }
/// ```
#[doc(alias("ibv_post_send"))]
pub trait PostSend<T>: sealed::Sealed {
    /// Starts a SEND.
    #[inline(always)]
    fn send(&mut self) -> Request<'_, kind::Message>
    where
        T: Connected,
    {
        self.access().0.send()
    }

    /// Starts an RDMA WRITE.
    #[inline(always)]
    fn write(&mut self, remote: RemoteRegion) -> Request<'_, kind::Message>
    where
        T: Connected,
    {
        self.access().0.write(remote)
    }

    /// Starts an RDMA READ.
    #[inline(always)]
    fn read(&mut self, remote: RemoteRegion) -> Request<'_, kind::Read>
    where
        Self: PostSend<Rc>,
    {
        self.access().0.read(remote)
    }

    /// Starts a fetch-and-add.
    #[inline(always)]
    fn fetch_add(&mut self, remote: RemoteRegion, value: u64) -> Request<'_, kind::Atomic>
    where
        Self: PostSend<Rc>,
    {
        self.access().0.fetch_add(remote, value)
    }

    /// Starts a compare-and-swap.
    #[inline(always)]
    fn compare_swap(
        &mut self,
        remote: RemoteRegion,
        expected: u64,
        new: u64,
    ) -> Request<'_, kind::Atomic>
    where
        Self: PostSend<Rc>,
    {
        self.access().0.compare_swap(remote, expected, new)
    }

    /// Starts a datagram.
    #[inline(always)]
    fn send_to<'q>(&'q mut self, destination: &'q Destination) -> Request<'q, kind::Message>
    where
        Self: PostSend<Ud>,
    {
        self.access().0.writer().via(Via::Datagram(&destination.path)).send()
    }

    /// Starts a request to a DC target.
    #[inline(always)]
    fn to<'q>(&'q mut self, target: &'q Destination<Dc>) -> Towards<'q>
    where
        Self: PostSend<Dc>,
    {
        Towards(self.access().0.writer().via(Via::Dc(&target.path)))
    }
}

impl<T, R> sealed::Sealed for QueuePair<T, R> {
    #[inline(always)]
    fn access(&mut self) -> sealed::Access<'_> {
        sealed::Access(Towards(self.writer()))
    }
}

impl<T> sealed::Sealed for Chain<'_, T> {
    #[inline(always)]
    fn access(&mut self) -> sealed::Access<'_> {
        sealed::Access(Towards(self.writer()))
    }
}

impl<T, R> PostSend<T> for QueuePair<T, R> {}

impl<T> PostSend<T> for Chain<'_, T> {}
