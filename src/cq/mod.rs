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

/// Where the requests of any number of queues complete. Whichever thread holds it polls it.
///
/// It cannot overrun: each queue reserves an entry for every request that it can hold, or takes
/// [credits](CqBuilder::credits), unless the caller [keeps count](CqBuilder::unchecked). If it is dropped before its queues, they can complete nothing
/// more, and their buffers are freed with them.
pub struct CompletionQueue {
    poller: Poller,
    arming: Option<Arming>,
    handle: CqHandle,
}

/// The counters of a [`CompletionQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqCounters {
    /// The CQEs that were consumed.
    pub cqes: u64,
    /// Those that named no outstanding request, and were dropped. A sound device writes none.
    pub strays: u64,
    /// The completion events that its channel has taken for it.
    pub events: u64,
    /// On verbs, the calls to `ibv_poll_cq` that failed.
    pub poll_errors: u64,
}

impl CompletionQueue {
    /// Passes each completion that is ready to `handle`, up to 64, and gives their number.
    ///
    /// It never waits. Polling is also what frees the slots of send and receive queues.
    #[doc(alias("ibv_poll_cq"))]
    #[inline(always)]
    pub fn poll(&mut self, handle: impl FnMut(Completion)) -> usize {
        self.poll_at_most(usize::MAX, handle)
    }

    /// As [`poll`](Self::poll), but gives no more than `max`.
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

    /// As [`poll_at_most`](Self::poll_at_most), for a handler that can fail. Its first error ends the
    /// poll, and the later completions stay in the CQ.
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

    /// Appends up to `max` completions, and no more than 64, to a `Vec` or any other collection. Gives
    /// their number.
    #[inline(always)]
    pub fn poll_into(&mut self, completions: &mut impl Extend<Completion>, max: usize) -> usize {
        let Ok(count) = self.poller.poll::<_, Infallible>(
            max,
            #[inline(always)]
            |completion| completions.extend([completion]),
            Ok,
        );
        count
    }

    /// Whether a poll would certainly find nothing. It only looks, so it takes no registers from its
    /// caller. Where only a poll can tell it gives `false`: on verbs, and at times after a poll that gave
    /// completions.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.poller.is_idle()
    }

    /// What another thread needs to make queues on this CQ while it is being polled.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// The entries that queues can reserve or take as credits.
    pub fn capacity(&self) -> usize {
        self.poller.shared.space.capacity as usize
    }

    /// Those that are not reserved or taken now.
    pub fn available(&self) -> usize {
        self.poller.shared.space.available() as usize
    }

    /// The bytes in one entry: 64 or 128. Always 64 on verbs.
    pub fn cqe_size(&self) -> usize {
        self.poller.entry_bytes()
    }

    /// Its counters.
    pub fn counters(&self) -> CqCounters {
        CqCounters {
            cqes: self.poller.consumed(),
            strays: self.poller.unmatched,
            events: self.arming.as_ref().map_or(0, Arming::events),
            poll_errors: self.poller.shared.verbs().map_or(0, |cq| cq.errors()),
        }
    }

    /// Shows `tracer` each CQE as it is consumed. While off, tracing costs nothing.
    pub fn trace(&mut self, tracer: impl FnMut(&CqeTrace) + Send + 'static) {
        self.poller.set_tracer(Some(Box::new(tracer)));
    }

    /// Turns tracing off.
    pub fn untrace(&mut self) {
        self.poller.set_tracer(None);
    }

    /// What an [`Event`](crate::Event) calls it.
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

/// A reference to a [`CompletionQueue`] that can make queues on it, but not poll it.
#[derive(Clone)]
pub struct CqHandle {
    pub(crate) shared: Arc<CqShared>,
    pub(crate) raw: Arc<Cq>,
    pub(crate) device: Device,
    /// What a WAIT calls it. 0 on verbs.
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
