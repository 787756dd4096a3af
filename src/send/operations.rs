//! The operations that each transport has, on a QP and in a chain alike.

use mlx5_hwdefs::AtomicSeg;

use super::wqe::Prefix;
use super::{Chain, Request, kind};
use crate::{Connected, Destination, Operation, QueuePair, Rc, RemoteRegion, Transport, Ud};

macro_rules! operations {
    ($queue:ident<$($lifetime:lifetime,)? _ $(, $register:ident)?>) => {
        impl<T: Transport $(, $register)?> $queue<$($lifetime,)? T $(, $register)?> {
            /// Starts a NOP. Signalled, it retires the unsignalled requests before it.
            #[inline(always)]
            pub fn nop(&mut self) -> Request<'_, kind::Nop> {
                Request::nop(self.poster())
            }
        }

        impl<T: Connected $(, $register)?> $queue<$($lifetime,)? T $(, $register)?> {
            /// Starts a SEND, which fills the peer's next receive.
            #[inline(always)]
            pub fn send(&mut self) -> Request<'_, kind::Message> {
                Request::new(self.poster(), Operation::Send, Prefix::None)
            }

            /// Starts an RDMA WRITE to the start of `remote`.
            #[inline(always)]
            pub fn write(&mut self, remote: RemoteRegion) -> Request<'_, kind::Message> {
                Request::new(self.poster(), Operation::Write, Prefix::Remote(remote))
            }
        }

        impl<$($register)?> $queue<$($lifetime,)? Rc $(, $register)?> {
            /// Starts an RDMA READ from the start of `remote`.
            #[inline(always)]
            pub fn read(&mut self, remote: RemoteRegion) -> Request<'_, kind::Read> {
                Request::new(self.poster(), Operation::Read, Prefix::Remote(remote))
            }

            /// Starts an atomic that adds `value` to the aligned word at the start of `remote`.
            #[inline(always)]
            pub fn fetch_add(&mut self, remote: RemoteRegion, value: u64) -> Request<'_, kind::Atomic> {
                Request::new(self.poster(), Operation::FetchAdd, Prefix::Atomic(remote, AtomicSeg::new(value, 0)))
            }

            /// Starts an atomic that stores `new` in the aligned word at the start of `remote`, if
            /// that holds `expected`.
            #[inline(always)]
            pub fn compare_swap(&mut self, remote: RemoteRegion, expected: u64, new: u64) -> Request<'_, kind::Atomic> {
                let operands = AtomicSeg::new(new, expected);
                Request::new(self.poster(), Operation::CompareSwap, Prefix::Atomic(remote, operands))
            }
        }

        impl<$($register)?> $queue<$($lifetime,)? Ud $(, $register)?> {
            /// Starts a datagram of at most one MTU.
            #[inline(always)]
            pub fn send_to<'q>(&'q mut self, destination: &'q Destination) -> Request<'q, kind::Message> {
                Request::new(self.poster(), Operation::Send, Prefix::Datagram(destination))
            }
        }
    };
}

operations!(QueuePair<_, R>);
operations!(Chain<'_, _>);
