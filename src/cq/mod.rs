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

/// An `ibv_cq`, where the requests of any number of queues complete. The thread that owns the CQ
/// polls it.
///
/// The CQ cannot overrun: each queue reserves an entry for every request that it can hold, or takes
/// [credits](CqBuilder::credits), unless the caller [keeps count](CqBuilder::unchecked). If the CQ
/// is dropped before its queues, they can complete nothing more, and their buffers are freed with
/// them.
#[doc(alias("ibv_cq"))]
pub struct CompletionQueue {
    pub(crate) poller: Poller,
    arming: Option<Arming>,
    handle: CqHandle,
}

/// The counters of a [`CompletionQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqCounters {
    /// The CQEs that were consumed.
    pub cqes: u64,
    /// The CQEs that matched no outstanding request, and were dropped. A sound device writes none.
    pub strays: u64,
    /// The completion events that the CQ's channel has taken for it.
    pub events: u64,
    /// On verbs, the calls to `ibv_poll_cq` that failed.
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

    /// As [`poll`](Self::poll), for at most `max` completions.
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

    /// As [`poll_at_most`](Self::poll_at_most), for a handler that can fail. The handler's first
    /// error ends the poll, and the later completions stay in the CQ.
    #[inline(always)]
    pub fn try_poll<E>(
        &mut self,
        max: usize,
        handle: impl FnMut(Completion) -> Result<(), E>,
    ) -> Result<usize, E> {
        self.poller.poll(max, identity, handle)
    }

    /// Takes one completion, if one is ready. The CQ is not borrowed while the caller handles it.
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

    /// Whether a poll would certainly find nothing. The check makes no call, so it takes no
    /// registers from its caller. It returns `false` where only a poll can tell: on verbs, and at
    /// times after a poll that yielded completions.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.poller.is_idle()
    }

    /// A handle with which another thread can create queues on this CQ while the CQ is being
    /// polled.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// The entries that queues can reserve or take as credits.
    pub fn capacity(&self) -> usize {
        self.poller.shared.space.capacity as usize
    }

    /// The entries that are not reserved or taken now.
    pub fn available(&self) -> usize {
        self.poller.shared.space.available() as usize
    }

    /// The bytes in one entry: 64 or 128. Always 64 on verbs.
    pub fn cqe_size(&self) -> usize {
        self.poller.entry_bytes()
    }

    /// The CQ's counters.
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

    /// Turns tracing off.
    pub fn untrace(&mut self) {
        self.poller.set_tracer(None);
    }

    /// The CQ's name in an [`Event`](crate::Event).
    pub fn id(&self) -> QueueId {
        QueueId(self.as_raw().addr())
    }

    /// The `struct ibv_cq *`. Never poll, arm or resize it through verbs.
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
