//! Completion queues.

mod builder;
mod channel;
#[cfg(feature = "tokio")]
mod tokio;

use std::convert::{Infallible, identity};
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

#[cfg(feature = "tokio")]
pub use self::tokio::AsyncChannel;
pub use builder::CqBuilder;
use channel::Arming;
pub use channel::{CompletionChannel, Wait, WakeOn};

use crate::device::{Device, QueueId};
use crate::queue::{Completion, CqShared, CqeTrace, Poller};
use crate::sys::Cq;

/// A completion queue (CQ, `struct ibv_cq`), in which the requests of any number of queues
/// complete. The thread that owns the CQ polls it.
///
/// The CQ cannot overrun: each queue reserves an entry for every request that it can hold, or takes
/// [credits](CqBuilder::credits), unless the caller [keeps count](CqBuilder::unchecked). If the CQ
/// is dropped before its queues, they can complete nothing more, and their buffers are freed with
/// them.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// // One entry for each send and each receive that can be outstanding.
/// let mut cq = device.completion_queue(16 + 16)?;
/// let mut qp = pd.rc(&cq).send_depth(16).recv_depth(16).build()?;
/// qp.connect(&qp.address())?;
///
/// qp.receive(1, pd.buffer(64)?)?;
/// qp.send().signaled(2).inline(b"hello")?;
/// qp.ring();
///
/// let mut ids = Vec::new();
/// while ids.len() < 2 {
///     // `poll` takes a handler that cannot fail. `try_poll` stops at the handler's first error.
///     cq.try_poll(64, |completion| completion.result().map(|_| ids.push(completion.id())))?;
/// }
/// assert!(ids.contains(&1) && ids.contains(&2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_cq", "CQ"))]
pub struct CompletionQueue {
    pub(crate) poller: Poller,
    arming: Option<Arming>,
    handle: CqHandle,
}

/// The counters of a [`CompletionQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqCounters {
    /// The number of CQEs that polling has consumed.
    pub cqes: u64,
    /// The number of CQEs that matched no outstanding request, and were dropped. A sound device
    /// writes none.
    pub strays: u64,
    /// The number of completion events that the CQ's channel has taken for it.
    pub events: u64,
    /// On verbs, the number of calls to `ibv_poll_cq` that failed.
    pub poll_errors: u64,
}

impl CompletionQueue {
    /// Passes each completion that is ready to `handle`, up to 64, and returns their number, as
    /// `ibv_poll_cq` does.
    ///
    /// A poll never waits. Polling also frees the slots of send and receive queues.
    #[doc(alias("ibv_poll_cq"))]
    #[inline(always)]
    pub fn poll(&mut self, handle: impl FnMut(Completion)) -> usize {
        self.poll_at_most(usize::MAX, handle)
    }

    /// Polls as [`poll`](Self::poll) does, for at most `max` completions: `num_entries` of
    /// `ibv_poll_cq`.
    #[inline(always)]
    pub fn poll_at_most(&mut self, max: usize, mut handle: impl FnMut(Completion)) -> usize {
        let Ok(count) = self.poller.poll::<_, Infallible>(
            max,
            identity,
            #[inline(always)]
            |completion| {
                handle(completion);
                Ok(())
            },
        );
        count
    }

    /// Polls as [`poll_at_most`](Self::poll_at_most) does, with a handler that can fail.
    ///
    /// # Errors
    /// The handler's first error ends the poll and is returned. The later completions stay in the
    /// CQ.
    #[inline(always)]
    pub fn try_poll<E>(
        &mut self,
        max: usize,
        handle: impl FnMut(Completion) -> Result<(), E>,
    ) -> Result<usize, E> {
        self.poller.poll(max, identity, handle)
    }

    /// Takes one completion if one is ready, as `ibv_start_poll` and `ibv_next_poll` do. The CQ is
    /// not borrowed while the caller handles it.
    #[doc(alias("ibv_start_poll", "ibv_next_poll"))]
    #[inline(always)]
    pub fn poll_one(&mut self) -> Option<Completion> {
        self.poller.poll_one()
    }

    /// Appends up to `max` completions, and no more than 64, to a `Vec` or any other collection.
    /// Returns their number.
    #[inline(always)]
    pub fn poll_into(&mut self, completions: &mut impl Extend<Completion>, max: usize) -> usize {
        let Ok(count) = self.poller.poll::<_, Infallible>(
            max,
            #[inline(always)]
            |completion| completions.extend(Some(completion)),
            Ok,
        );
        count
    }

    /// Returns whether a poll would certainly find nothing. The check makes no call, so it takes no
    /// registers from its caller. It returns `false` where only a poll can tell: on verbs, and at
    /// times after a poll that yielded completions.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.poller.is_idle()
    }

    /// Returns a handle with which another thread can create queues on this CQ while the CQ is
    /// being polled.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// Returns the number of CQ entries that queues can reserve or take as credits.
    pub fn capacity(&self) -> usize {
        self.poller.shared.space.capacity as usize
    }

    /// Returns the number of CQ entries that are not reserved or taken now.
    pub fn available(&self) -> usize {
        self.poller.shared.space.available() as usize
    }

    /// Returns the bytes in one entry: 64 or 128. Always 64 on verbs.
    pub fn cqe_size(&self) -> usize {
        self.poller.entry_bytes()
    }

    /// Returns the CQ's counters.
    pub fn counters(&self) -> CqCounters {
        CqCounters {
            cqes: self.poller.consumed(),
            strays: self.poller.unmatched,
            events: self.arming.as_ref().map_or(0, Arming::events),
            poll_errors: self.poller.shared.verbs().map_or(0, |cq| cq.errors()),
        }
    }

    /// Shows `tracer` each CQE just before it is consumed. While off, tracing costs nothing.
    pub fn trace(&mut self, tracer: impl FnMut(&CqeTrace) + Send + 'static) {
        self.poller.set_tracer(Some(Box::new(tracer)));
    }

    /// Removes the tracer that [`trace`](Self::trace) has set.
    pub fn untrace(&mut self) {
        self.poller.set_tracer(None);
    }

    /// Returns the value that identifies the CQ in an [`Event`](crate::Event).
    pub fn id(&self) -> QueueId {
        QueueId(self.as_raw().addr())
    }

    /// Returns the `struct ibv_cq *`. Never poll, arm or resize it through verbs.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.raw.as_ptr().cast()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("capacity", &self.capacity())
            .field("counters", &self.counters())
            .finish()
    }
}

/// A reference to a [`CompletionQueue`] with which queues can be created on the CQ. The handle
/// cannot poll.
#[derive(Clone)]
pub struct CqHandle {
    pub(crate) shared: Arc<CqShared>,
    pub(crate) raw: Arc<Cq>,
    pub(crate) device: Device,
    /// The CQ number, by which a WAIT names the CQ. 0 on verbs.
    pub(crate) number: u32,
}

impl fmt::Debug for CqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CqHandle").field(&self.raw.as_ptr()).finish()
    }
}

impl AsRef<CqHandle> for CqHandle {
    fn as_ref(&self) -> &CqHandle {
        self
    }
}

impl AsRef<CqHandle> for CompletionQueue {
    fn as_ref(&self) -> &CqHandle {
        &self.handle
    }
}
