//! Starting the requests that each transport has, and ringing the doorbell for them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use mlx5_hwdefs::{AtomicSeg, Opcode};

use super::queues::Core;
use super::register::Exclusive;
use super::{
    BlueFlameRegister, Chain, Connected, Dc, Destination, QueuePair, Request, SharedRegister, Ud,
    kind,
};
use crate::cq::CompletionQueue;
use crate::error::{Error, ErrorKind, Operation, PostError, QpState, Result};
use crate::hw::{Half, Segment, Threads};
use crate::memory::RemoteRegion;
use crate::queue::{Completion, Direction, Via, Writer};
use crate::util::{Deadline, refuse};

impl<T, R> QueuePair<T, R> {
    #[inline(always)]
    pub(crate) fn writer(&mut self) -> Writer<'_> {
        self.core.sq.writer()
    }
}

impl<'q> Writer<'q> {
    #[inline(always)]
    pub(crate) fn send(self) -> Request<'q, kind::Message> {
        Request {
            wqe: self.start(Operation::Send, Opcode::SEND, Self::ANY, &[]),
            kind: kind::Message,
        }
    }

    #[inline(always)]
    pub(crate) fn write(self, remote: RemoteRegion) -> Request<'q, kind::Message> {
        let wqe =
            self.start(Operation::Write, Opcode::RDMA_WRITE, remote.room(), &[remote.segment()]);
        Request { wqe, kind: kind::Message }
    }

    #[inline(always)]
    pub(crate) fn read(self, remote: RemoteRegion) -> Request<'q, kind::Read> {
        let wqe =
            self.start(Operation::Read, Opcode::RDMA_READ, remote.room(), &[remote.segment()]);
        Request { wqe, kind: kind::Read }
    }

    #[inline(always)]
    pub(crate) fn fetch_add(self, remote: RemoteRegion, value: u64) -> Request<'q, kind::Atomic> {
        let (kind, operands) = (self.plain_atomic(), AtomicSeg::new(value, 0).to_bytes());
        self.atomic(
            Operation::FetchAdd,
            Opcode::ATOMIC_FA,
            remote,
            &[remote.segment(), operands],
            kind,
        )
    }

    #[inline(always)]
    pub(crate) fn compare_swap(
        self,
        remote: RemoteRegion,
        expected: u64,
        new: u64,
    ) -> Request<'q, kind::Atomic> {
        let (kind, operands) = (self.plain_atomic(), AtomicSeg::new(new, expected).to_bytes());
        self.atomic(
            Operation::CompareSwap,
            Opcode::ATOMIC_CS,
            remote,
            &[remote.segment(), operands],
            kind,
        )
    }

    #[inline(always)]
    fn plain_atomic(&self) -> kind::Atomic {
        let replies = self.sq.limits.atomics;
        kind::Atomic { bytes: size_of::<u64>() as u8, replies }
    }

    /// `segments` are the remote address and the operands.
    #[inline(always)]
    pub(crate) fn atomic(
        self,
        operation: Operation,
        opcode: Opcode,
        remote: RemoteRegion,
        segments: &[Segment],
        kind: kind::Atomic,
    ) -> Request<'q, kind::Atomic> {
        let mut wqe = self.start(operation, opcode, remote.room(), segments);
        wqe.require(remote.addr() & u64::from(kind.bytes - 1) == 0, PostError::Misaligned);
        Request { wqe, kind }
    }
}

/// Adds the operations that `$methods` declares to RC's QP and chain, and to DC.
macro_rules! on_reliable {
    ($methods:ident) => {
        impl<R> $crate::qp::QueuePair<$crate::qp::Rc, R> {
            $methods!(&mut Self, '_);
        }

        impl $crate::qp::Chain<'_, $crate::qp::Rc> {
            $methods!(&mut Self, '_);
        }

        impl<'q> $crate::qp::Towards<'q> {
            $methods!(Self, 'q);
        }
    };
}

pub(super) use on_reliable;

macro_rules! nop {
    ($this:ty, $q:lifetime, $nop:ident) => {
        /// Starts a NOP. A signalled NOP retires the unsignalled requests before it.
        #[inline(always)]
        pub fn nop(self: $this) -> Request<$q, kind::Nop> {
            Request { wqe: self.writer().$nop(), kind: kind::Nop }
        }
    };
}

macro_rules! messages {
    ($this:ty, $q:lifetime) => {
        nop!($this, $q, nop);

        /// Starts a SEND (`IBV_WR_SEND` of `ibv_post_send`), which fills the peer's next receive.
        #[doc(alias("post_send", "ibv_post_send", "IBV_WR_SEND", "ibv_wr_send"))]
        #[inline(always)]
        pub fn send(self: $this) -> Request<$q, kind::Message> {
            self.writer().send()
        }

        /// Starts an RDMA WRITE (`IBV_WR_RDMA_WRITE`) to the start of `remote`.
        #[doc(alias("IBV_WR_RDMA_WRITE", "ibv_wr_rdma_write"))]
        #[inline(always)]
        pub fn write(self: $this, remote: RemoteRegion) -> Request<$q, kind::Message> {
            self.writer().write(remote)
        }
    };
}

macro_rules! fetches {
    ($this:ty, $q:lifetime) => {
        /// Starts an RDMA READ (`IBV_WR_RDMA_READ`) from the start of `remote`.
        #[doc(alias("IBV_WR_RDMA_READ", "ibv_wr_rdma_read"))]
        #[inline(always)]
        pub fn read(self: $this, remote: RemoteRegion) -> Request<$q, kind::Read> {
            self.writer().read(remote)
        }

        /// Starts a fetch-and-add (`IBV_WR_ATOMIC_FETCH_AND_ADD`) of `value` to the aligned word at
        /// the start of `remote`.
        #[doc(alias("IBV_WR_ATOMIC_FETCH_AND_ADD", "ibv_wr_atomic_fetch_add"))]
        #[inline(always)]
        pub fn fetch_add(
            self: $this,
            remote: RemoteRegion,
            value: u64,
        ) -> Request<$q, kind::Atomic> {
            self.writer().fetch_add(remote, value)
        }

        /// Starts a compare-and-swap (`IBV_WR_ATOMIC_CMP_AND_SWP`), which stores `new` in the
        /// aligned word at the start of `remote` if the word holds `expected`.
        #[doc(alias("IBV_WR_ATOMIC_CMP_AND_SWP", "ibv_wr_atomic_cmp_swp"))]
        #[inline(always)]
        pub fn compare_swap(
            self: $this,
            remote: RemoteRegion,
            expected: u64,
            new: u64,
        ) -> Request<$q, kind::Atomic> {
            self.writer().compare_swap(remote, expected, new)
        }
    };
}

macro_rules! datagrams {
    () => {
        nop!(&mut Self, '_, datagram_nop);

        /// Starts a datagram of at most one MTU, as `ibv_wr_send` with `ibv_wr_set_ud_addr` does.
        #[doc(alias("ibv_wr_set_ud_addr"))]
        #[inline(always)]
        pub fn send_to<'q>(&'q mut self, destination: &'q Destination) -> Request<'q, kind::Message> {
            self.writer().via(Via::Datagram(&destination.path)).send()
        }
    };
}

impl<T: Connected, R> QueuePair<T, R> {
    messages!(&mut Self, '_);
}

impl<T: Connected> Chain<'_, T> {
    messages!(&mut Self, '_);
}

impl<'q> Towards<'q> {
    messages!(Self, 'q);
}

on_reliable!(fetches);

impl<R> QueuePair<Ud, R> {
    datagrams!();
}

impl Chain<'_, Ud> {
    datagrams!();
}

/// A DC initiator that has been given the target of its next request.
#[must_use = "it only starts a request"]
pub struct Towards<'q>(pub(crate) Writer<'q>);

impl<'q> Towards<'q> {
    #[inline(always)]
    pub(crate) fn writer(self) -> Writer<'q> {
        self.0
    }
}

impl fmt::Debug for Towards<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Towards").finish_non_exhaustive()
    }
}

impl<R> QueuePair<Dc, R> {
    /// Starts a request to a DC target, as `mlx5dv_wr_set_dc_addr` does. Requests to all targets
    /// complete in the order of posting.
    #[doc(alias("mlx5dv_wr_set_dc_addr"))]
    #[inline(always)]
    pub fn to<'q>(&'q mut self, target: &'q Destination<Dc>) -> Towards<'q> {
        Towards(self.writer().via(Via::Dc(&target.path)))
    }
}

impl Chain<'_, Dc> {
    /// Starts a request to a DC target, as `mlx5dv_wr_set_dc_addr` does.
    #[inline(always)]
    pub fn to<'q>(&'q mut self, target: &'q Destination<Dc>) -> Towards<'q> {
        Towards(self.writer().via(Via::Dc(&target.path)))
    }
}

impl<T, R: Exclusive> QueuePair<T, R> {
    /// Rings one doorbell for every request posted since the last call, as `ibv_wr_complete` does.
    #[doc(alias("ibv_wr_complete"))]
    #[inline(always)]
    pub fn ring(&mut self) {
        self.core.ring(self.register.half(), R::THREADS);
    }

    /// Rings, and adds a hidden NOP if the newest request is unsignalled, so that polling will
    /// retire every request. Use this in place of [`drain`](Self::drain) when another thread polls.
    ///
    /// # Errors
    /// [`Full`](crate::PostError::Full) or [`CqFull`](crate::PostError::CqFull) if there is no room
    /// for the NOP: poll, and call again. The doorbell has been rung all the same.
    pub fn signal_tail(&mut self) -> Result<(), PostError> {
        self.core.signal_tail(self.register.half())
    }

    /// Rings, and polls `cq` until no send request is outstanding, signalled or not. Every
    /// completion on the way goes to `handle`, other QPs' too.
    ///
    /// # Errors
    /// - [`Failed`](crate::ErrorKind::Failed) with the first cause if the QP has failed. If the
    ///   device fails, the QP is aborted and its requests are flushed.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if requests are still outstanding after
    ///   `timeout`. They stay posted.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `cq` is not the QP's send CQ.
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
        if Arc::ptr_eq(&self.register.0, &register.id) {
            Ok(&mut register.half)
        } else {
            refuse(PostError::WrongRegister)
        }
    }

    /// Rings as [`ring`](QueuePair::ring) does, through the register that the QP was built to
    /// share.
    ///
    /// # Errors
    /// [`WrongRegister`](crate::PostError::WrongRegister) if `register` is another one.
    #[inline(always)]
    pub fn ring_on(&mut self, register: &mut BlueFlameRegister) -> Result<(), PostError> {
        self.half(register).map(|half| self.core.ring(half, Threads::Any))
    }

    /// Rings and signals as [`signal_tail`](QueuePair::signal_tail) does, through the shared
    /// register.
    ///
    /// # Errors
    /// As for `signal_tail`, and [`WrongRegister`](crate::PostError::WrongRegister) if `register`
    /// is another one.
    pub fn signal_tail_on(&mut self, register: &mut BlueFlameRegister) -> Result<(), PostError> {
        self.core.signal_tail(self.half(register)?)
    }

    /// Rings and polls as [`drain`](QueuePair::drain) does, through the shared register.
    ///
    /// # Errors
    /// As for `drain`, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if `register` is
    /// another one.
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

impl Core {
    #[inline(always)]
    fn ring(&mut self, half: &mut Half, threads: Threads) {
        if !self.sq.ring(half, threads) {
            self.ring_out_of_line(half);
        }
    }

    #[inline(never)]
    fn ring_out_of_line(&mut self, half: &mut Half) {
        if self.control.starts_late {
            self.control.starts_late = false;
            self.control.start_late();
        }
        if let Err(rejected) = self.sq.ring_all(half) {
            self.reject(Direction::Send, rejected);
        }
    }

    fn signal_tail(&mut self, half: &mut Half) -> Result<(), PostError> {
        let posted = match self.sq.has_unsignaled_tail() && self.control.state().is(QpState::Ready)
        {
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
        if !Arc::ptr_eq(&cq.as_ref().raw, &self.control.settings.send_cq.raw) {
            return Err(Error::invalid("drain needs the CQ that the QP's sends complete in"));
        }
        let deadline = Deadline::after(timeout);
        loop {
            // A full queue has a CQE due, so polling frees slots for the next try.
            let _ = self.signal_tail(half);
            let idle = cq.poll(&mut *handle) == 0;
            match self.sq.outstanding() {
                0 => return self.control.check(),
                left if deadline.left().is_none() => {
                    self.control.check()?;
                    let message = format!(
                        "{left} request(s) are still outstanding after {timeout:?}: wait on, or abort the QP"
                    );
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
                _ if idle => match self.control.settings.pd.device().check_during(deadline) {
                    Ok(()) => std::thread::yield_now(),
                    Err(error) => {
                        self.abort()?;
                        while cq.poll(&mut *handle) != 0 {}
                        return Err(error);
                    }
                },
                _ => {}
            }
        }
    }
}
