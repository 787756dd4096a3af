//! Posting several requests, all or none.

use std::fmt;
use std::marker::PhantomData;

use super::QueuePair;
use crate::error::PostError;
use crate::memory::Refused;
use crate::queue::{SendQueue, Writer};

/// A QP inside [`chain`](QueuePair::chain), with the same operations.
pub struct Chain<'q, T> {
    sq: &'q mut SendQueue,
    transport: PhantomData<T>,
}

impl<'q, T> Chain<'q, T> {
    #[inline(always)]
    pub(crate) fn new(sq: &'q mut SendQueue) -> Self {
        Self { sq, transport: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn writer(&mut self) -> Writer<'_> {
        self.sq.chain_writer()
    }
}

impl<T> fmt::Debug for Chain<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain").field("qpn", &self.sq.queue().qpn).finish_non_exhaustive()
    }
}

impl<T, R> QueuePair<T, R> {
    /// Posts all the requests that `build` makes, or none if `build` returns an error. The error
    /// then holds every buffer that the requests had taken. A chain is also the cheapest way to
    /// post a batch.
    ///
    /// A chain of at most `send_depth / 2` requests succeeds once you have polled. A longer chain
    /// may find the other slots held by unsignalled requests, and is refused with
    /// [`PostError::ChainTooLong`].
    #[doc(alias("ibv_wr_start", "ibv_wr_abort"))]
    #[inline(always)]
    pub fn chain<V>(
        &mut self,
        build: impl FnOnce(&mut Chain<'_, T>) -> Result<V, Refused>,
    ) -> Result<V, Refused> {
        self.core.sq.chain(
            #[inline(always)]
            |sq| build(&mut Chain::new(sq)),
            Refused::after,
        )
    }

    /// As [`chain`](Self::chain), with an error type of the caller's. After an error the buffers
    /// that the requests had taken are dropped, which returns pooled buffers to their
    /// [pool](crate::Pool).
    #[inline(always)]
    pub fn try_chain<V, E: From<PostError>>(
        &mut self,
        build: impl FnOnce(&mut Chain<'_, T>) -> Result<V, E>,
    ) -> Result<V, E> {
        self.core.sq.chain(
            #[inline(always)]
            |sq| build(&mut Chain::new(sq)),
            |error, _buffers| error,
        )
    }
}
