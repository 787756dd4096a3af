//! What the Rust engine needs of UD, and of RC with an SRQ.

#![allow(unsafe_code)]

use mlx5_direct::{
    Address, CompletionQueue, Destination, Pool, PostError, ProtectionDomain, QueuePair, Rc,
    Refused, Request, Sge, SharedReceiveQueue, Ud, kind,
};

use super::{DEPTH, GRH_BYTES, MAX_INLINE, Result};

pub(super) trait Wire: Sized + 'static {
    type Transport;
    /// The bytes before a message in its receive buffer.
    const GRH_BYTES: usize;

    /// The CQs are those of sends and of receives.
    fn new(pd: &ProtectionDomain, cqs: [&CompletionQueue; 2]) -> Result<Self>;
    fn connect(&mut self, peer: &Address) -> Result<()>;
    fn qp(&mut self) -> &mut QueuePair<Self::Transport>;
    fn send(&mut self) -> Request<'_, kind::Message>;
    fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Refilled<Refused>;
    /// # Safety
    /// As for [`QueuePair::refill_raw`].
    unsafe fn refill_raw(&mut self, list: impl Iterator<Item = (u64, Sge)>) -> Refilled<PostError>;
}

type Refilled<E> = std::result::Result<usize, E>;

pub(super) struct Datagrams {
    qp: QueuePair<Ud>,
    peer: Destination,
}

impl Wire for Datagrams {
    type Transport = Ud;
    const GRH_BYTES: usize = GRH_BYTES;

    fn new(pd: &ProtectionDomain, [send_cq, recv_cq]: [&CompletionQueue; 2]) -> Result<Self> {
        let builder = pd.ud(send_cq).recv_cq(recv_cq).send_depth(DEPTH).recv_depth(DEPTH);
        let qp = builder.max_inline(MAX_INLINE).build()?;
        Ok(Self { peer: qp.destination(&qp.address())?, qp })
    }

    fn connect(&mut self, peer: &Address) -> Result<()> {
        self.peer = self.qp.destination(peer)?;
        Ok(())
    }

    fn qp(&mut self) -> &mut QueuePair<Ud> {
        &mut self.qp
    }

    fn send(&mut self) -> Request<'_, kind::Message> {
        self.qp.send_to(&self.peer)
    }

    fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Refilled<Refused> {
        self.qp.refill_from(pool, count)
    }

    unsafe fn refill_raw(&mut self, list: impl Iterator<Item = (u64, Sge)>) -> Refilled<PostError> {
        // SAFETY: passed on to the caller.
        unsafe { self.qp.refill_raw(list) }
    }
}

pub(super) struct Connection {
    qp: QueuePair<Rc>,
    srq: SharedReceiveQueue,
}

impl Wire for Connection {
    type Transport = Rc;
    const GRH_BYTES: usize = 0;

    fn new(pd: &ProtectionDomain, [send_cq, recv_cq]: [&CompletionQueue; 2]) -> Result<Self> {
        let srq = pd.srq(recv_cq).depth(DEPTH).build()?;
        let builder = pd.rc(send_cq).srq(&srq).send_depth(DEPTH).max_inline(MAX_INLINE);
        Ok(Self { qp: builder.psn(0).build()?, srq })
    }

    fn connect(&mut self, peer: &Address) -> Result<()> {
        Ok(self.qp.connect(peer)?)
    }

    fn qp(&mut self) -> &mut QueuePair<Rc> {
        &mut self.qp
    }

    fn send(&mut self) -> Request<'_, kind::Message> {
        self.qp.send()
    }

    fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Refilled<Refused> {
        self.srq.refill_from(pool, count)
    }

    unsafe fn refill_raw(&mut self, list: impl Iterator<Item = (u64, Sge)>) -> Refilled<PostError> {
        // SAFETY: passed on to the caller.
        unsafe { self.srq.refill_raw(list) }
    }
}
