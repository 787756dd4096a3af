//! The public calls of the layer.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::time::Duration;

use mlx5_direct::{Frozen, Region};

use super::data::{Data, Payload};
use super::engine::{Engine, Limits};
use super::error::{MessageError, Result};
use super::packet::id;
use super::pattern::{Envelope, Pattern};
use super::request::{Completed, Request, Sent};
use crate::hint::cold;
use crate::links::{Endpoint, Event, Progress, Worker, WorkerAddress};
use crate::wait;

/// Lower tokens are the keys of receives that READ, and higher ones number the flushes.
const CLOSE_TOKEN: u64 = 1 << 32;

/// Sends and receives tagged messages, to and from any number of peers, like UCX's
/// `ucp_tag_send_nbx` and `ucp_tag_recv_nbx`.
///
/// No call blocks but [`wait`](Self::wait), [`wait_any`](Self::wait_any) and
/// [`flush`](Self::flush). Messages move only while both ends call those or
/// [`progress`](Self::progress).
///
/// ```
/// use std::time::Duration;
/// use mlx5_transport::links::Worker;
/// use mlx5_transport::messages::{Messenger, Pattern};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// let pd = mlx5_direct::Device::open_default()?.protection_domain()?;
/// let mut sender = Messenger::new(Worker::builder().build(&pd)?);
/// let mut receiver = Messenger::new(Worker::builder().build(&pd)?);
///
/// let receive = receiver.recv(Pattern::masked(0x4200, 0xff00), vec![0; 64]);
/// let peer = sender.connect(&receiver.address())?;
/// if let Some(send) = sender.send(peer, 0x42ab, b"hello")? {
///     sender.detach(send);
/// }
/// let received = loop {
///     sender.progress();
///     receiver.progress();
///     if let Some(received) = receiver.test(receive)? {
///         break received;
///     }
/// };
/// assert_eq!(received.result()?.tag(), 0x42ab);
/// assert_eq!(received.into_vec()?, b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Messenger {
    worker: Worker,
    engine: Engine,
    flushes: Flushes,
}

/// The tokens of the last flush that was started, and of the last that has ended.
struct Flushes {
    started: u64,
    ended: u64,
}

/// Handles an event that is not one of this layer's packets. Returns whether other layers get it too.
#[inline(never)]
fn on_event(
    engine: &mut Engine,
    flushes: &mut Flushes,
    worker: &mut Worker,
    event: &Event<'_>,
) -> bool {
    match *event {
        Event::Done { token, result, .. } if token >> 63 == 0 => {
            if let Ok(key) = u32::try_from(token) {
                engine.on_read(worker, key, result.map(drop));
            } else if token > CLOSE_TOKEN && token <= flushes.started {
                flushes.ended = token.max(flushes.ended);
                // Keep the error, as the flush may have timed out and will be called again.
                let error = result.err().map(|cause| MessageError::of(worker, cause));
                engine.send_error = engine.send_error.take().or(error);
            }
            return false;
        }
        // The peer has its first credit from now on, and the budget must count that.
        Event::Connected(endpoint) => _ = engine.add_peer(endpoint),
        Event::Writable(to) => engine.on_writable(worker, to),
        Event::Closed { endpoint, cause } => {
            engine.on_closed(endpoint, MessageError::of(worker, cause))
        }
        _ => {}
    }
    true
}

impl Messenger {
    pub(super) fn with_limits(worker: Worker, limits: Limits) -> Self {
        // A random start keeps one messenger from accepting the requests of another.
        let engine =
            Engine::new(limits, worker.budget().clone(), RandomState::new().hash_one(()) as u32);
        Self { worker, engine, flushes: Flushes { started: CLOSE_TOKEN, ended: CLOSE_TOKEN } }
    }

    /// Returns the worker beneath the messenger.
    #[inline]
    pub fn links(&self) -> &Worker {
        &self.worker
    }

    /// Returns the worker beneath the messenger, for active messages with ids from 16 and tokens
    /// with the top bit set. Leave its `progress` to [`Self::progress_with`], or tagged messages
    /// are lost.
    #[inline]
    pub fn links_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }

    /// Returns the address that a peer needs to connect, over any link.
    pub fn address(&self) -> WorkerAddress {
        self.worker.address()
    }

    /// Begins to connect to a peer, over the best link that both allow, and returns the endpoint.
    /// It can be used at once. The peer need not connect too: it finds its own endpoint in
    /// [`Envelope::peer`].
    ///
    /// # Errors
    /// As for [`Worker::connect`].
    pub fn connect(&mut self, address: &WorkerAddress) -> crate::error::Result<Endpoint> {
        self.worker.connect(address)
    }

    /// Starts to close an endpoint. Sends that have finished still arrive, and other requests on
    /// it end with [`Closed`](crate::links::LinkError::Closed), at both ends.
    ///
    /// # Errors
    /// [`MessageError::Link`] if the endpoint is closing already, or has ended.
    pub fn close(&mut self, endpoint: Endpoint) -> Result<()> {
        Ok(self.worker.close(endpoint, CLOSE_TOKEN)?)
    }

    /// Sends `bytes` as a tagged message, like `ucp_tag_send_nbx`. Returns `None` if the send has
    /// finished, and otherwise copies the bytes and returns a request. A finished send may not have
    /// arrived yet: see [`Self::flush`].
    ///
    /// # Errors
    /// [`MessageError::Link`] if the endpoint has ended, or with
    /// [`Busy`](crate::links::LinkError::Busy) at the worker's [limit on
    /// copies](crate::links::WorkerBuilder::max_copied). Nothing has been sent then.
    #[doc(alias("ucp_tag_send_nbx", "MPI_Isend"))]
    #[inline(always)]
    pub fn send(&mut self, to: Endpoint, tag: u64, bytes: &[u8]) -> Result<Option<Request>> {
        if self.engine.try_send(&mut self.worker, to, tag, bytes) {
            return Ok(None);
        }
        cold();
        self.send_pieces(to, tag, &[bytes])
    }

    /// Sends as [`Self::send`] does, one message that is gathered from pieces.
    ///
    /// # Errors
    /// As for [`Self::send`].
    pub fn send_pieces(
        &mut self,
        to: Endpoint,
        tag: u64,
        pieces: &[&[u8]],
    ) -> Result<Option<Request>> {
        self.engine.send_borrowed(&mut self.worker, to, tag, pieces)
    }

    /// Sends memory that moves in, and so need not be copied to wait. The outcome returns the
    /// memory.
    pub fn send_owned(&mut self, to: Endpoint, tag: u64, data: impl Into<Data>) -> Sent {
        self.engine.send_owned(&mut self.worker, to, tag, data.into().into())
    }

    /// Sends a range of a frozen region as [`Self::send`] does, but a request shares the region and
    /// copies nothing. The NIC can read the region only if it is in the links' protection domain.
    ///
    /// # Errors
    /// [`MessageError::Invalid`] if the range is outside the region, and [`MessageError::Link`] if
    /// the endpoint has ended.
    pub fn send_frozen(
        &mut self,
        to: Endpoint,
        tag: u64,
        region: &Region<Frozen>,
        range: Range<usize>,
    ) -> Result<Option<Request>> {
        let payload = Payload::Frozen(Box::new((region.clone(), range)));
        match self.engine.send_owned(&mut self.worker, to, tag, payload) {
            Sent::Done(sent) => sent.result().map(|_| None),
            Sent::Pending(request) => Ok(Some(request)),
        }
    }

    /// Posts a receive for the oldest message that `pattern` accepts, like `ucp_tag_recv_nbx`. The
    /// memory comes back in the outcome, which also carries any error.
    #[doc(alias("ucp_tag_recv_nbx", "MPI_Irecv"))]
    #[inline]
    pub fn recv(&mut self, pattern: Pattern, into: impl Into<Data>) -> Request {
        self.engine.recv(&mut self.worker, pattern, into.into().into())
    }

    /// Looks for the message that a receive with this pattern would take, and leaves it there. The
    /// next receive for its source and tag gets it. Call [`Self::progress`] between tries.
    #[doc(alias("ucp_tag_probe_nb", "MPI_Iprobe"))]
    pub fn probe(&mut self, pattern: Pattern) -> Option<Envelope> {
        self.engine.probe(pattern)
    }

    /// Ends a receive that has not been matched, or a send that the peer has not heard of, with
    /// [`MessageError::Cancelled`]. If it is too late, this returns `false` and changes nothing.
    pub fn cancel(&mut self, request: Request) -> bool {
        self.engine.cancel(request)
    }

    /// Lets a request carry on, and drops its outcome and memory when it ends.
    pub fn detach(&mut self, request: Request) {
        self.engine.requests.detach(request);
    }

    /// Takes a request's outcome, if it has ended. It makes no progress.
    ///
    /// # Errors
    /// [`MessageError::UnknownRequest`] if the request was detached, or its outcome has been taken.
    /// A request's own failure is in [`Completed::result`].
    #[inline]
    pub fn test(&mut self, request: Request) -> Result<Option<Completed>> {
        self.engine.requests.test(request)
    }

    /// Takes the outcome of whichever request ended first, if any has. It makes no progress.
    #[inline]
    pub fn next_completed(&mut self) -> Option<Completed> {
        self.engine.requests.next_completed()
    }

    /// Returns the bytes of unexpected messages that are held now, counted as their limit is.
    pub fn unexpected_bytes(&self) -> u64 {
        self.engine.held
    }

    /// Moves messages, and never waits. It returns 0 if nothing happened.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        self.progress_with(|_, _| {})
    }

    /// Makes progress as [`Self::progress`] does, and passes to `other` the events of other layers:
    /// messages with ids from 16, tokens with the top bit set, and every event about an endpoint
    /// itself.
    #[inline(always)]
    pub fn progress_with(&mut self, mut other: impl FnMut(&mut Worker, Event<'_>)) -> usize {
        let Self { worker, engine, flushes } = self;
        let events = worker.progress(
            #[inline(always)]
            |worker, event| match event {
                Event::Message(it) if it.id() < id::END => {
                    engine.on_packet(it.endpoint(), it.id(), it.header(), it.payload());
                }
                event => {
                    if on_event(engine, flushes, worker, &event) {
                        other(worker, event);
                    }
                }
            },
        );
        match engine.has_work() | worker.failure().is_some() {
            true => events + self.finish_progress(),
            false => events,
        }
    }

    #[inline(never)]
    fn finish_progress(&mut self) -> usize {
        let failed = self.worker.failure().map_or(0, |failure| self.engine.fail_posted(failure));
        failed + self.engine.progress(&mut self.worker)
    }

    /// Makes progress until a request ends, and takes its outcome. It sleeps while nothing happens.
    ///
    /// # Errors
    /// As for [`Self::test`] and [`Self::wait_any`].
    pub fn wait(&mut self, request: Request, timeout: Duration) -> Result<Completed> {
        self.until(timeout, |this| this.test(request))
    }

    /// Waits as [`Self::wait`] does, for whichever request ends first.
    ///
    /// # Errors
    /// [`MessageError::TimedOut`] after `timeout`, which leaves the requests running, and
    /// [`MessageError::Device`] if the device has failed.
    pub fn wait_any(&mut self, timeout: Duration) -> Result<Completed> {
        self.until(timeout, |this| Ok(this.next_completed()))
    }

    /// Waits until every send has ended, and all that was sent has arrived. Call it before the
    /// messenger is dropped, which abandons whatever is on its way.
    ///
    /// # Errors
    /// - [`MessageError::Link`] if a send request has failed with its endpoint since the last flush
    ///   that did not time out, or if an endpoint ends during the flush. The flush still waits for
    ///   the other endpoints first.
    /// - [`MessageError::TimedOut`] after `timeout`.
    /// - [`MessageError::Device`] if the device has failed.
    pub fn flush(&mut self, timeout: Duration) -> Result<()> {
        let mut asked = false;
        self.until(timeout, |this| {
            if asked {
                return Ok((this.flushes.ended == this.flushes.started).then_some(()));
            }
            if this.engine.sending == 0 {
                (asked, this.flushes.started) = (true, this.flushes.started + 1);
                this.worker.flush_all(this.flushes.started);
            }
            Ok(None)
        })?;
        self.engine.send_error.take().map_or(Ok(()), Err)
    }

    fn until<T>(
        &mut self,
        timeout: Duration,
        done: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        wait::until(self, wait::SPIN, timeout, done)?.ok_or(MessageError::TimedOut(timeout))
    }
}

impl Progress for Messenger {
    fn worker(&mut self) -> &mut Worker {
        &mut self.worker
    }

    fn progress(&mut self) -> usize {
        Self::progress(self)
    }
}

impl fmt::Debug for Messenger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messenger")
            .field("requests", &self.engine.requests.iter().count())
            .field("unexpected_bytes", &self.engine.held)
            .finish_non_exhaustive()
    }
}
