//! One interface for starting a request through our public API, whatever the transport.

use mlx5_direct::Operation::{self, CompareSwap, FetchAdd, Read, Send as Message, Write};
use mlx5_direct::{
    Chain, Destination, QueuePair, Rc, Refused, RemoteRegion, Request, Transport, Uc, Ud, kind,
};
use mlx5_testkit::verbs;

use super::script::Send;

impl Send {
    fn target(&self) -> RemoteRegion {
        RemoteRegion::new(self.remote.0, u64::MAX, self.remote.1)
    }
}

/// A QP, or a chain on one.
pub(crate) trait Starter {
    fn message<'q>(&'q mut self, send: &Send, to: &'q Destination) -> Request<'q, kind::Message>;

    fn fetch(&mut self, send: &Send) -> Request<'_, kind::Read> {
        unreachable!("this transport lacks {}", send.operation)
    }

    fn atomic(&mut self, send: &Send) -> Request<'_, kind::Atomic> {
        unreachable!("this transport lacks {}", send.operation)
    }
}

macro_rules! starters {
    ($transport:ty, $methods:tt) => {
        impl Starter for QueuePair<$transport> $methods
        impl Starter for Chain<'_, $transport> $methods
    };
}

macro_rules! connected_message {
    () => {
        fn message(&mut self, send: &Send, _: &Destination) -> Request<'_, kind::Message> {
            if send.operation == Write { self.write(send.target()) } else { self.send() }
        }
    };
}

starters!(Rc, {
    connected_message!();

    fn fetch(&mut self, send: &Send) -> Request<'_, kind::Read> {
        self.read(send.target())
    }

    fn atomic(&mut self, send: &Send) -> Request<'_, kind::Atomic> {
        match send.operation {
            FetchAdd => self.fetch_add(send.target(), send.operands.0),
            _ => self.compare_swap(send.target(), send.operands.0, send.operands.1),
        }
    }
});
starters!(Uc, {
    connected_message!();
});
starters!(Ud, {
    fn message<'q>(&'q mut self, _: &Send, to: &'q Destination) -> Request<'q, kind::Message> {
        self.send_to(to)
    }
});

type Build<'a> = &'a mut dyn FnMut(&mut dyn Starter) -> Result<(), Refused>;

pub(crate) trait Subject: Transport + Sized {
    /// The value of `enum ibv_qp_type`.
    const QP_TYPE: u64;
    const OPERATIONS: &[Operation];

    fn connect(qp: &mut QueuePair<Self>);

    fn post(qp: &mut QueuePair<Self>, chained: bool, build: Build<'_>) -> Result<(), Refused>;
}

macro_rules! subject {
    ($transport:ty, $qp_type:path, $operations:expr, $connect:expr) => {
        impl Subject for $transport {
            const QP_TYPE: u64 = $qp_type;
            const OPERATIONS: &[Operation] = &$operations;

            fn connect(qp: &mut QueuePair<Self>) {
                let connect: fn(&mut QueuePair<Self>) = $connect;
                connect(qp);
            }

            fn post(
                qp: &mut QueuePair<Self>,
                chained: bool,
                build: Build<'_>,
            ) -> Result<(), Refused> {
                if chained { qp.chain(|chain| build(chain)) } else { build(qp) }
            }
        }
    };
}

subject!(Rc, verbs::RC, [Message, Write, Read, CompareSwap, FetchAdd], |qp| qp
    .connect(&qp.address())
    .unwrap());
subject!(Uc, verbs::UC, [Message, Write], |qp| qp.connect(&qp.address()).unwrap());
subject!(Ud, verbs::UD, [Message], |_| {});
