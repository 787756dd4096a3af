//! Posting to a QP or to a chain through one trait.

use super::{Chain, Connected, Dc, Destination, QueuePair, Rc, Request, Towards, Ud, kind};
use crate::memory::RemoteRegion;
use crate::queue::Via;

mod sealed {
    /// A writer of a send queue, in a type that no other crate can name.
    #[derive(Debug)]
    pub struct Access<'q>(pub(super) super::Towards<'q>);

    pub trait Sealed {
        fn access(&mut self) -> Access<'_>;
    }
}

/// A [`QueuePair`] or a [`Chain`] of transport `T`, for code that posts to either, as
/// `ibv_post_send` does. Each method is the QP's own of that name.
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
