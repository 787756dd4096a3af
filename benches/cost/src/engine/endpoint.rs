//! What the Rust engine needs of UD, and of RC with an SRQ.

#![allow(unsafe_code)]

use anyhow::Result;
use mlx5_bench_loops::nic::GRH_BYTES;
use mlx5_bench_loops::peer::Peer;
use mlx5_direct::{
    CompletionQueue, Destination, Pool, PostError, ProtectionDomain, QueuePair, Rc, Refused,
    Request, Sge, SharedReceiveQueue, Ud, kind,
};

use super::{DEPTH, MAX_INLINE};

pub(super) trait Endpoint: Sized + 'static {
    type Transport;
    /// The bytes before a message in its receive buffer.
    const GRH_BYTES: usize;

    fn new(pd: &ProtectionDomain, cqs: Cqs, peer: &mut Peer) -> Result<Self>;
    fn qp(&mut self) -> &mut QueuePair<Self::Transport>;
    fn send(&mut self) -> Request<'_, kind::Message>;
    fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Refilled<Refused>;
    /// # Safety
    /// As for [`QueuePair::refill_raw`].
    unsafe fn refill_raw(&mut self, list: impl Iterator<Item = (u64, Sge)>) -> Refilled<PostError>;
}

/// The send CQ and the receive CQ.
type Cqs<'a> = [&'a CompletionQueue; 2];
type Refilled<E> = Result<usize, E>;

pub(super) struct UdEndpoint {
    qp: QueuePair<Ud>,
    ah: Destination,
}

impl Endpoint for UdEndpoint {
    type Transport = Ud;
    const GRH_BYTES: usize = GRH_BYTES;

    fn new(pd: &ProtectionDomain, [send_cq, recv_cq]: Cqs, peer: &mut Peer) -> Result<Self> {
        let builder = pd.ud(send_cq).recv_cq(recv_cq).send_depth(DEPTH).recv_depth(DEPTH);
        let qp = builder.max_inline(MAX_INLINE).build()?;
        Ok(Self { ah: qp.destination(&peer.accept(qp.qpn())?)?, qp })
    }

    fn qp(&mut self) -> &mut QueuePair<Ud> {
        &mut self.qp
    }

    fn send(&mut self) -> Request<'_, kind::Message> {
        self.qp.send_to(&self.ah)
    }

    fn refill_from(&mut self, pool: &mut Pool, count: usize) -> Refilled<Refused> {
        self.qp.refill_from(pool, count)
    }

    unsafe fn refill_raw(&mut self, list: impl Iterator<Item = (u64, Sge)>) -> Refilled<PostError> {
        // SAFETY: passed on to the caller.
        unsafe { self.qp.refill_raw(list) }
    }
}

pub(super) struct RcEndpoint {
    qp: QueuePair<Rc>,
    srq: SharedReceiveQueue,
}

impl Endpoint for RcEndpoint {
    type Transport = Rc;
    const GRH_BYTES: usize = 0;

    fn new(pd: &ProtectionDomain, [send_cq, recv_cq]: Cqs, peer: &mut Peer) -> Result<Self> {
        let srq = pd.srq(recv_cq).depth(DEPTH).build()?;
        let builder = pd.rc(send_cq).srq(&srq).send_depth(DEPTH).max_inline(MAX_INLINE);
        let mut qp = builder.psn(0).build()?;
        qp.connect(&peer.accept(qp.qpn())?)?;
        Ok(Self { qp, srq })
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
