//! One interface to the send queues of RC and DC.

use mlx5_direct::{
    BlueFlameRegister, QueuePair, Rc, RemoteRegion, Request, SharedRegister, Towards, kind,
};

use crate::links::wire::packet::Atomic;

/// Rings a QP of the worker that has `register`.
#[inline(always)]
pub(crate) fn ring<T>(qp: &mut QueuePair<T, SharedRegister>, register: &mut BlueFlameRegister) {
    let rung = qp.ring_on(register);
    debug_assert!(rung.is_ok(), "a worker has only one register");
}

/// An RC QP or a DC initiator, ready to start one request.
pub(crate) struct SendQueue<'a> {
    pub(crate) qp: Qp<'a>,
    pub(crate) id: u64,
    pub(crate) signaled: bool,
}

pub(crate) enum Qp<'a> {
    Rc(&'a mut QueuePair<Rc, SharedRegister>),
    Dc(Towards<'a>),
}

macro_rules! start {
    ($queue:ident.$operation:ident($($argument:expr),*)) => {{
        let request = match $queue.qp {
            Qp::Rc(qp) => qp.$operation($($argument),*),
            Qp::Dc(towards) => towards.$operation($($argument),*),
        };
        if $queue.signaled { request.signaled($queue.id) } else { request.id($queue.id) }
    }};
}

impl<'a> SendQueue<'a> {
    #[inline(always)]
    pub(crate) fn send(self) -> Request<'a, kind::Message> {
        start!(self.send())
    }

    pub(crate) fn write(self, remote: RemoteRegion) -> Request<'a, kind::Message> {
        start!(self.write(remote))
    }

    pub(crate) fn read(self, remote: RemoteRegion) -> Request<'a, kind::Read> {
        start!(self.read(remote))
    }

    pub(crate) fn atomic(self, remote: RemoteRegion, atomic: Atomic) -> Request<'a, kind::Atomic> {
        match atomic {
            Atomic::FetchAdd(value) => start!(self.fetch_add(remote, value)),
            Atomic::CompareSwap { expected, new } => {
                start!(self.compare_swap(remote, expected, new))
            }
        }
    }

    pub(crate) fn nop(self) -> Request<'a, kind::Nop> {
        start!(self.nop())
    }
}
