//! Queue pairs.

mod builder;
mod chain;
mod control;
mod create;
mod destination;
mod held;
mod masked;
#[cfg(feature = "rdmacm")]
mod negotiated;
mod offloads;
mod probes;
mod receive_queue;
mod recv;
mod register;
mod request;
mod send;
mod shape;
mod srq;
mod transport;

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

pub use builder::QpBuilder;
pub use chain::Chain;
use control::Core;
pub use destination::Destination;
pub use masked::Word;
pub(crate) use offloads::MAX_PIECES;
pub use receive_queue::ReceiveQueue;
pub use recv::PostRecv;
use register::Exclusive;
pub use register::{BlueFlameRegister, DoorbellKind, OwnRegister, SharedRegister, ThreadRegister};
pub use request::Request;
pub(crate) use request::kind;
pub use send::{PostSend, Towards};
pub use shape::QpLimits;
pub(crate) use srq::SrqCore;
pub use srq::{SharedReceiveQueue, SrqBuilder};
pub use transport::{Connected, Dc, Ethernet, Rc, Reliable, Transport, Uc, Ud};

use crate::cq::CompletionQueue;
use crate::device::Address;
use crate::error::{Error, ErrorKind, PostError, QpState, Result};
use crate::hw::{Half, Threads};
use crate::queue::{Completion, Direction, QueueCounters, RecvQueue, WqeTrace, Writer};
use crate::sys::Qp;
use crate::util::Deadline;

const NO_RECEIVE_QUEUE: PostError = PostError::Unsupported(
    "the QP has no receive queue: post to its SRQ or to the queue that was taken out, or set recv_depth",
);

/// A send queue and a receive queue, of transport `T`. Whichever thread holds it posts to it, while
/// another may poll its CQ.
///
/// Dropping it stops it at once, without waiting for the peer. What was outstanding still comes
/// out of the CQ, completed or flushed, and so do its buffers.
pub struct QueuePair<T, R = OwnRegister> {
    core: Core,
    register: R,
    transport: PhantomData<T>,
}

impl Core {
    #[inline(always)]
    fn ring(&mut self, half: &mut Half, threads: Threads) {
        if !self.sq.ring(half, threads) {
            self.ring_out_of_line(half);
        }
    }

    #[inline(never)]
    fn ring_out_of_line(&mut self, half: &mut Half) {
        if let Err(rejected) = self.sq.ring_all(half) {
            self.reject(Direction::Send, rejected);
        }
    }

    fn signal_tail(&mut self, half: &mut Half) -> Result<(), PostError> {
        let posted = match self.sq.has_unsignaled_tail() && self.state().is(QpState::Ready) {
            true => self.sq.post_hidden_nop(),
            false => Ok(()),
        };
        self.ring(half, Threads::Any);
        posted
    }

    fn drain(
        &mut self,
        half: &mut Half,
        cq: &mut CompletionQueue,
        timeout: Duration,
        handle: &mut dyn FnMut(Completion),
    ) -> Result<()> {
        if !Arc::ptr_eq(&cq.as_ref().raw, &self.settings.send_cq.raw) {
            return Err(Error::invalid("drain needs the CQ that the QP's sends complete in"));
        }
        let deadline = Deadline::after(timeout);
        loop {
            // A full queue has a CQE due, so polling makes room for the next try.
            let _ = self.signal_tail(half);
            let idle = cq.poll(&mut *handle) == 0;
            match self.sq.outstanding() {
                0 => return self.check(),
                left if deadline.left().is_none() => {
                    self.check()?;
                    let message = format!(
                        "{left} request(s) are still outstanding after {timeout:?}: wait on, or abort the QP"
                    );
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
                _ if idle => std::thread::yield_now(),
                _ => {}
            }
        }
    }
}

impl<T> QueuePair<T> {
    /// Makes it a QP that cannot be sent to another thread. On x86-64 that saves the barrier after each
    /// BlueFlame copy, which on a card waits for the copy to leave the CPU.
    pub fn pin_to_thread(self) -> QueuePair<T, ThreadRegister> {
        QueuePair::new(self.core, ThreadRegister(self.register.0, PhantomData))
    }
}

impl<T, R: Exclusive> QueuePair<T, R> {
    /// Hands the device every request posted since the last call, with one doorbell.
    #[inline(always)]
    pub fn ring(&mut self) {
        self.core.ring(self.register.half(), R::THREADS);
    }

    /// Rings, and if the newest request is unsignalled adds a hidden NOP, so that polling will
    /// retire them all. It is the part of [`drain`](Self::drain) for when another thread polls.
    pub fn signal_tail(&mut self) -> Result<(), PostError> {
        self.core.signal_tail(self.register.half())
    }

    /// Rings, and polls `cq` until no send request is outstanding, signalled or not. Every
    /// completion on the way goes to `handle`, other QPs' too. Gives the first cause if the QP has
    /// failed.
    pub fn drain(
        &mut self,
        cq: &mut CompletionQueue,
        timeout: Duration,
        mut handle: impl FnMut(Completion),
    ) -> Result<()> {
        self.core.drain(self.register.half(), cq, timeout, &mut handle)
    }
}

impl<T> QueuePair<T, SharedRegister> {
    #[inline(always)]
    fn half<'r>(&self, register: &'r mut BlueFlameRegister) -> Result<&'r mut Half, PostError> {
        if Arc::ptr_eq(&self.register.0, &register.identity) {
            Ok(&mut register.half)
        } else {
            Err(PostError::WrongRegister)
        }
    }

    /// As [`ring`](QueuePair::ring), through the register that the QP was built to share.
    #[inline(always)]
    pub fn ring_on(&mut self, register: &mut BlueFlameRegister) -> Result<(), PostError> {
        self.half(register).map(|half| self.core.ring(half, Threads::Any))
    }

    /// As [`signal_tail`](QueuePair::signal_tail), through the shared register.
    pub fn signal_tail_on(&mut self, register: &mut BlueFlameRegister) -> Result<(), PostError> {
        self.core.signal_tail(self.half(register)?)
    }

    /// As [`drain`](QueuePair::drain), through the shared register.
    pub fn drain_on(
        &mut self,
        register: &mut BlueFlameRegister,
        cq: &mut CompletionQueue,
        timeout: Duration,
        mut handle: impl FnMut(Completion),
    ) -> Result<()> {
        let half = self.half(register)?;
        self.core.drain(half, cq, timeout, &mut handle)
    }
}

impl<T: Connected, R> QueuePair<T, R> {
    /// Connects to the QP at `peer`, which must connect back before it can receive.
    pub fn connect(&mut self, peer: &Address) -> Result<()> {
        self.core.connect(peer)
    }
}

impl<R> QueuePair<Ud, R> {
    /// Makes a destination for `peer` on this QP's route.
    pub fn destination(&self, peer: &Address) -> Result<Destination> {
        Destination::new(&self.core.settings.pd, &self.core.egress, peer)
    }
}

impl<R> QueuePair<Dc, R> {
    /// Makes a destination for the DC target at `target`, on this QP's route.
    pub fn destination(&self, target: &Address) -> Result<Destination<Dc>> {
        Destination::new(&self.core.settings.pd, &self.core.egress, target)?.with_dc_target(target)
    }
}

impl<T, R> QueuePair<T, R> {
    fn new(core: Core, register: R) -> Self {
        Self { core, register, transport: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn writer(&mut self) -> Writer<'_> {
        self.core.sq.writer()
    }

    /// The verbs object, and the port that it is on.
    pub(crate) fn placement(&self) -> (&Arc<Qp>, u8) {
        (&self.core.raw, self.core.egress.port.number)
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

    /// What a peer needs to reach it. A reset changes the PSN, so exchange it again.
    pub fn address(&self) -> Address {
        self.core.address
    }

    /// Its number, as its completions give it.
    pub fn qpn(&self) -> u32 {
        self.core.address.qpn()
    }

    /// Its state, as far as polling has shown.
    pub fn state(&self) -> QpState {
        self.core.state().get()
    }

    /// If it has failed, gives the first cause, apart from the flushes that followed, and both ends
    /// of its path.
    pub fn check(&self) -> Result<()> {
        self.core.check()
    }

    /// Stops it at once, and leaves it failed. All that is outstanding completes at the next polls.
    pub fn abort(&mut self) -> Result<()> {
        self.core.abort()
    }

    /// Stops it as [`abort`](Self::abort) does, and makes it as new. The old requests keep their
    /// slots until they have been polled.
    pub fn reset(&mut self) -> Result<()> {
        self.core.reset()
    }

    /// Its limits.
    pub fn limits(&self) -> QpLimits {
        self.core.limits
    }

    /// How it is rung.
    pub fn doorbell(&self) -> DoorbellKind {
        DoorbellKind::new(self.core.settings.pd.device().backend(), self.core.sq.has_blueflame())
    }

    /// The send requests that it has room for now.
    pub fn send_free(&self) -> usize {
        self.core.sq.free()
    }

    /// The send requests that have been posted and not yet retired by a poll.
    pub fn send_outstanding(&self) -> usize {
        self.core.sq.outstanding()
    }

    /// The receives that it has room for now.
    pub fn recv_free(&self) -> usize {
        self.core.rq.as_ref().map_or(0, RecvQueue::free)
    }

    /// The receives that have been posted and not yet polled.
    pub fn recv_outstanding(&self) -> usize {
        self.core.rq.as_ref().map_or(0, RecvQueue::outstanding)
    }

    /// The send queue's counters.
    pub fn send_counters(&self) -> QueueCounters {
        self.core.sq.counters()
    }

    /// The receive queue's counters.
    pub fn recv_counters(&self) -> QueueCounters {
        self.core.rq.as_ref().map(RecvQueue::counters).unwrap_or_default()
    }

    /// Copies of the outstanding send WQEs, oldest first.
    pub fn outstanding_wqes(&self) -> Vec<WqeTrace> {
        self.core.sq.outstanding_wqes()
    }

    /// Shows `tracer` each send WQE as it is rung. While off, tracing costs nothing.
    pub fn trace(&mut self, tracer: impl FnMut(&WqeTrace) + Send + 'static) {
        self.core.sq.set_tracer(Some(Box::new(tracer)));
    }

    /// Turns tracing off.
    pub fn untrace(&mut self) {
        self.core.sq.set_tracer(None);
    }

    /// The `struct ibv_qp *`, for settings such as ECE or the LAG port. Never change its state
    /// through verbs, nor post to it both there and here.
    pub fn as_raw(&self) -> *mut c_void {
        self.core.raw.as_ptr().cast()
    }
}

impl<T, R> fmt::Debug for QueuePair<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("transport", &self.core.settings.transport)
            .field("qpn", &format_args!("{:#x}", self.qpn()))
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
