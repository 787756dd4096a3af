//! Posting several requests, all or none.

use std::fmt;
use std::marker::PhantomData;

use super::QueuePair;
use crate::error::PostError;
use crate::memory::Refused;
use crate::queue::{SendQueue, Writer};

/// A QP inside [`chain`](QueuePair::chain), as between `ibv_wr_start` and `ibv_wr_complete`. It
/// starts the same requests as the QP.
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
    /// Posts all the requests that `build` makes, or none if `build` returns an error, as
    /// `ibv_wr_start` and `ibv_wr_abort` do. The error then holds every buffer that the requests
    /// had taken. A chain is also the cheapest way to post a batch.
    ///
    /// A chain of at most `send_depth / 2` requests succeeds once you have polled. A longer chain
    /// may find the other slots held by unsignalled requests, and is refused with
    /// [`PostError::ChainTooLong`].
    ///
    /// ```
    /// # use mlx5_direct::{Access, Memory};
    /// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
    /// # let device = mlx5_direct::Device::open_default()?;
    /// # let pd = device.protection_domain()?;
    /// # let mut cq = device.completion_queue(256)?;
    /// # let mut qp = pd.rc(&cq).build()?;
    /// # qp.connect(&qp.address())?;
    /// # let timeout = std::time::Duration::from_secs(30);
    /// # let region = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_WRITE)?;
    /// # let remote = region.remote();
    /// qp.chain(|chain| {
    ///     chain.write(remote.at(8)).inline(b"the data")?;
    ///     chain.write(remote.at(0)).signaled(1).inline(&1u64.to_ne_bytes())?;
    ///     Ok(())
    /// })?;
    /// qp.drain(&mut cq, timeout, drop)?; // rings one doorbell for both
    /// # assert_eq!(region.load_acquire(0)?, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Whatever `build` returns, with the buffers. Nothing has been posted then.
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

    /// Posts as [`chain`](Self::chain) does, with an error type of the caller's. After an error the
    /// buffers that the requests had taken are dropped, which returns pooled buffers to their
    /// [pool](crate::Pool).
    ///
    /// # Errors
    /// Whatever `build` returns. Nothing has been posted then.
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
