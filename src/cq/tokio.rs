//! Awaiting completions on a Tokio runtime.

use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::coop::consume_budget;

use super::{CompletionChannel, CompletionQueue, Wait, WakeOn};
use crate::error::{Error, Result};
use crate::queue::Completion;

/// A [`CompletionChannel`] that one Tokio task awaits, for any number of CQs. This type needs the
/// `tokio` feature.
///
/// The futures are cancel-safe: a future that is dropped has taken no completion and lost no
/// wake-up. So they may be branches of `select!`, and `tokio::time::timeout` bounds them. A CQ that
/// is never empty does not starve the runtime's other tasks.
///
/// ```no_run
/// use mlx5_direct::{AsyncChannel, Device, Result};
///
/// async fn serve(device: Device) -> Result<()> {
///     let mut channel = AsyncChannel::new(device.completion_channel()?)?;
///     let mut cq = device.cq_builder().channel(channel.get_ref()).build(256)?;
///     loop {
///         println!("{:?}", channel.next(&mut cq).await?);
///     }
/// }
/// ```
#[derive(Debug)]
pub struct AsyncChannel(AsyncFd<CompletionChannel>);

impl AsyncChannel {
    /// Registers `channel` with the current runtime.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if no Tokio runtime is current, and
    /// [`Os`](crate::ErrorKind::Os) if the runtime cannot watch the channel.
    ///
    /// # Panics
    /// Tokio panics if the runtime was built without `enable_io`.
    #[allow(unsafe_code)]
    pub fn new(channel: CompletionChannel) -> Result<Self> {
        if Handle::try_current().is_err() {
            return Err(Error::invalid(
                "no Tokio runtime is current: make the AsyncChannel in a task, or enter the runtime",
            ));
        }
        // SAFETY: a channel keeps its one descriptor open, and we never swap it for another.
        let registered = unsafe { AsyncFd::register_with_interest(channel, Interest::READABLE) };
        let failed = |error| Error::os("register a completion channel with Tokio", error);
        registered.map(Self).map_err(|error| failed(error.into()))
    }

    /// Waits until one of `cqs` has something to poll.
    ///
    /// The CQE may be one that only frees slots, so a poll can still yield no completion. This is
    /// therefore also the way to wait for free slots in a full queue.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a CQ was not built on this channel, and
    /// [`Os`](crate::ErrorKind::Os) if arming or waiting fails.
    pub async fn ready(&mut self, cqs: &mut [&mut CompletionQueue], wake_on: WakeOn) -> Result<()> {
        consume_budget().await;
        while self.arm(cqs, wake_on)? {
            // Readiness is cleared before the events are taken, so a later event sets it again.
            let readable = self.0.readable().await;
            readable.map_err(|error| Error::os("wait for a completion", error))?.clear_ready();
        }
        Ok(())
    }

    /// Waits for the next completion of `cq`. [`ready`](Self::ready) and then
    /// [`poll`](CompletionQueue::poll) cost less for a batch.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a CQ was not built on this channel, and
    /// [`Os`](crate::ErrorKind::Os) if arming or waiting fails.
    pub async fn next(&mut self, cq: &mut CompletionQueue) -> Result<Completion> {
        loop {
            self.ready(&mut [cq], WakeOn::Any).await?;
            let mut next = None;
            cq.poll_at_most(1, |completion| next = Some(completion));
            if let Some(completion) = next {
                return Ok(completion);
            }
        }
    }

    /// Returns the completion channel, to [build](crate::CqBuilder::channel) CQs on.
    pub fn get_ref(&self) -> &CompletionChannel {
        self.0.get_ref()
    }

    /// Takes the channel off the runtime.
    pub fn into_inner(self) -> CompletionChannel {
        self.0.into_inner()
    }

    /// Returns whether it is safe to sleep.
    fn arm(&mut self, cqs: &mut [&mut CompletionQueue], wake_on: WakeOn) -> Result<bool> {
        let channel = self.0.get_mut();
        if channel.wait(cqs, Wait::up_to(Duration::ZERO))? {
            return Ok(false);
        }
        channel.acknowledge()?;
        for cq in cqs {
            if !cq.arm(wake_on)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
