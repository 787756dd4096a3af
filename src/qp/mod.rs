//! Queue pairs.

mod adopt;
mod builder;
mod chain;
mod control;
mod create;
mod destination;
mod managed;
mod masked;
mod multicast;
#[cfg(feature = "rdmacm")]
mod negotiated;
mod offloads;
mod order;
mod post_send;
mod probes;
mod queues;
mod receive_queue;
mod recv;
mod register;
mod request;
mod responder;
mod send;
mod size;
mod srq;
mod transport;

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use builder::QpBuilder;
pub use chain::Chain;
pub use destination::Destination;
pub use masked::Word;
pub(crate) use offloads::MAX_PIECES;
pub use order::DataOrder;
pub use post_send::PostSend;
pub(crate) use probes::PROBE_TIMEOUT;
use queues::Core;
pub use receive_queue::ReceiveQueue;
pub use recv::PostRecv;
pub use register::{BlueFlameRegister, DoorbellKind, OwnRegister, SharedRegister, ThreadRegister};
pub use request::Request;
pub(crate) use request::kind;
pub(crate) use responder::Responder;
pub use send::Towards;
pub use size::QpLimits;
pub(crate) use srq::SrqCore;
pub use srq::{SharedReceiveQueue, SrqBuilder};
pub(crate) use transport::kind as transport_kind;
pub use transport::{Connected, Dc, Ethernet, Rc, Reliable, Transport, Uc, Ud};

use crate::device::{Address, Device};
use crate::error::{PostError, QpState, Result};
use crate::queue::{Direction, QueueCounters, RecvQueue, WqeTrace};
use crate::sys::Qp;

const NO_RECEIVE_QUEUE: PostError = PostError::Unsupported(
    "the QP has no receive queue: post to its SRQ or to the queue that was taken out, or set recv_depth",
);

/// A queue pair (QP, `struct ibv_qp`) of transport `T`: a send queue and a receive queue. The
/// thread that owns the QP posts to it, while another thread may poll its CQ. `R` says which
/// BlueFlame register the QP rings, and can usually be left out.
///
/// Dropping the QP stops it at once, without waiting for the peer. The outstanding requests still
/// come out of the CQ, completed or flushed, with their buffers.
///
/// Posting writes a WQE, and [`ring`](Self::ring) hands the WQEs to the device:
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// let mut cq = device.completion_queue(512)?;
/// let mut client = pd.rc(&cq).build()?;
/// let mut server = pd.rc(&cq).build()?;
/// server.receive(1, pd.buffer(64)?)?;
///
/// // Two processes would exchange these addresses as text or bytes.
/// server.connect(&client.address())?;
/// client.connect(&server.address())?;
///
/// client.send().inline(b"hello")?;
/// client.ring();
///
/// let completion = loop {
///     if let Some(completion) = cq.poll_one() {
///         break completion;
///     }
/// };
/// assert_eq!((completion.qpn(), completion.result()?), (server.qpn(), 5));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_qp", "QP"))]
pub struct QueuePair<T, R = OwnRegister> {
    core: Core,
    register: R,
    transport: PhantomData<T>,
}

impl<T> QueuePair<T> {
    /// Turns the QP into one that cannot be sent to another thread. On x86-64 that saves the
    /// barrier after each BlueFlame copy, which on a card waits for the copy to leave the CPU.
    pub fn pin_to_thread(self) -> QueuePair<T, ThreadRegister> {
        QueuePair::new(self.core, ThreadRegister(self.register.0, PhantomData))
    }
}

impl<T: Connected, R> QueuePair<T, R> {
    /// Connects to the QP at `peer`, with the calls to `ibv_modify_qp` for RTR and RTS. The peer
    /// must connect back before it can receive.
    ///
    /// # Errors
    /// - [`WrongState`](crate::ErrorKind::WrongState) if the QP is connected already, or has
    ///   failed.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the route cannot reach `peer`, as when
    ///   the link layers differ.
    /// - [`Os`](crate::ErrorKind::Os) if the kernel refuses, as when it cannot resolve a RoCE
    ///   peer's MAC address.
    #[doc(alias("ibv_modify_qp"))]
    pub fn connect(&mut self, peer: &Address) -> Result<()> {
        self.core.connect(peer)
    }
}

impl<T, R> QueuePair<T, R> {
    fn new(core: Core, register: R) -> Self {
        Self { core, register, transport: PhantomData }
    }

    pub(crate) fn device(&self) -> &Device {
        self.core.control.settings.pd.device()
    }

    /// The verbs QP, and its port.
    pub(crate) fn placement(&self) -> (&Arc<Qp>, u8) {
        (&self.core.control.raw, self.core.control.egress.port.number)
    }

    #[inline(always)]
    pub(crate) fn recv_queue(&mut self) -> Result<&mut RecvQueue, PostError> {
        let queue = self.core.rq.as_mut().ok_or(NO_RECEIVE_QUEUE)?;
        queue.check_state().map(|()| queue)
    }

    #[inline(always)]
    pub(crate) fn publish_receives(&mut self) {
        if let Some(Err(rejected)) = self.core.rq.as_mut().map(RecvQueue::publish) {
            self.core.reject(Direction::Recv, rejected);
        }
    }

    /// Returns the address that a peer needs to reach the QP. A reset changes the PSN, so exchange
    /// the address again after one.
    pub fn address(&self) -> Address {
        self.core.control.public_address()
    }

    /// Returns the QP number (`qp_num`), as completions report it.
    #[doc(alias("qp_num"))]
    pub fn qpn(&self) -> u32 {
        self.core.control.address.qpn()
    }

    /// Returns the QP's state, as far as polling has shown.
    pub fn state(&self) -> QpState {
        self.core.control.state().get()
    }

    /// Checks that the QP has not failed, as far as polling has shown.
    ///
    /// # Errors
    /// [`Failed`](crate::ErrorKind::Failed) if the QP has failed or was aborted. The error names
    /// the first failure, not the flushes that followed, and both ends of the path.
    pub fn check(&self) -> Result<()> {
        self.core.control.check()
    }

    /// Stops the QP at once and leaves it failed, in place of a move to `IBV_QPS_ERR`. Every
    /// outstanding request completes at the next polls.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the kernel refuses to stop the QP. Its requests then stay
    /// outstanding.
    #[doc(alias = "IBV_QPS_ERR")]
    pub fn abort(&mut self) -> Result<()> {
        self.core.abort()
    }

    /// Stops the QP as [`abort`](Self::abort) does, and initialises it again, in place of a move to
    /// `IBV_QPS_RESET`. The old requests keep their slots until they have been polled.
    ///
    /// # Errors
    /// [`WrongState`](crate::ErrorKind::WrongState) while the receive queue is [taken
    /// out](Self::take_receive_queue), and [`Os`](crate::ErrorKind::Os) if the kernel refuses,
    /// which leaves the QP failed.
    #[doc(alias = "IBV_QPS_RESET")]
    pub fn reset(&mut self) -> Result<()> {
        self.core.reset()
    }

    /// Returns the QP's depths, SGE counts and inline limit, as in `struct ibv_qp_cap`.
    pub fn limits(&self) -> QpLimits {
        self.core.limits
    }

    /// Returns the kind of doorbell that the QP uses.
    pub fn doorbell(&self) -> DoorbellKind {
        DoorbellKind::new(
            self.core.control.settings.pd.device().backend(),
            self.core.sq.has_blueflame(),
        )
    }

    /// Returns the number of send requests that can be posted now.
    pub fn send_free(&self) -> usize {
        self.core.sq.free()
    }

    /// Returns the number of send requests that have been posted and not yet retired by a poll.
    pub fn send_outstanding(&self) -> usize {
        self.core.sq.outstanding()
    }

    /// Returns the number of receives that can be posted now.
    pub fn recv_free(&self) -> usize {
        self.core.rq.as_ref().map_or(0, RecvQueue::free)
    }

    /// Returns the number of receives that have been posted and not yet polled.
    pub fn recv_outstanding(&self) -> usize {
        self.core.rq.as_ref().map_or(0, RecvQueue::outstanding)
    }

    /// Returns the send queue's counters.
    pub fn send_counters(&self) -> QueueCounters {
        self.core.sq.counters()
    }

    /// Returns the receive queue's counters.
    pub fn recv_counters(&self) -> QueueCounters {
        self.core.rq.as_ref().map(RecvQueue::counters).unwrap_or_default()
    }

    /// Returns copies of the outstanding send WQEs, oldest first.
    pub fn outstanding_wqes(&self) -> Vec<WqeTrace> {
        self.core.sq.outstanding_wqes()
    }

    /// Shows `tracer` each send WQE as it is rung. While off, tracing costs nothing.
    pub fn trace(&mut self, tracer: impl FnMut(&WqeTrace) + Send + 'static) {
        self.core.sq.set_tracer(Some(Box::new(tracer)));
    }

    /// Removes the tracer that [`trace`](Self::trace) has set.
    pub fn untrace(&mut self) {
        self.core.sq.set_tracer(None);
    }

    /// Returns the `struct ibv_qp *`, for settings such as ECE or the LAG port. Never post to it
    /// through verbs. Change its state through verbs only if it was [adopted](QpBuilder::adopt).
    pub fn as_raw(&self) -> *mut c_void {
        self.core.control.raw.as_ptr().cast()
    }
}

impl<T, R> fmt::Debug for QueuePair<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("transport", &self.core.control.settings.transport)
            .field("qpn", &format_args!("{:#x}", self.qpn()))
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
