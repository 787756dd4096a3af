//! The QP that runs emulated atomics.

use std::collections::VecDeque;

use mlx5_direct::{QueuePair, Rc, SharedRegister};

use crate::links::lane::queues::{LOOPBACK_QP_DEPTH, Queues};
use crate::links::memory::MemoryId;
use crate::links::wire::id::Endpoint;

/// An RC QP that is connected to itself, and runs emulated atomics. The CPU cannot run them where
/// peers also send real ones, because its atomics are not atomic with the device's.
pub(crate) struct LoopbackQp {
    pub(super) qp: QueuePair<Rc, SharedRegister>,
    pub(super) running: VecDeque<(Endpoint, MemoryId)>,
}

impl LoopbackQp {
    pub(super) fn new(queues: &Queues) -> Option<Box<Self>> {
        let mut qp =
            queues.rc().send_depth(LOOPBACK_QP_DEPTH).build_sharing(&queues.register).ok()?;
        qp.connect(&qp.address()).ok()?;
        Some(Box::new(Self { qp, running: VecDeque::new() }))
    }
}
