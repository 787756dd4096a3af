//! The benchmark's inline writes, on a QP that stays on its thread.

use std::ffi::c_void;

use mlx5_direct::{CompletionQueue, ProtectionDomain, QueuePair, Rc, ThreadRegister};

use super::cases::Case;
use super::driver::sized;
use super::path::Path;
use super::site::{Kit, Peer};
use super::{ROUND, Result};

pub(super) struct Pinned {
    case: Case,
    qp: QueuePair<Rc, ThreadRegister>,
    cq: CompletionQueue,
    raw: [*mut c_void; 1],
}

impl Pinned {
    pub(super) fn new(pd: &ProtectionDomain, case: &Case, peer: &mut Peer) -> Result<Self> {
        let cq = pd.device().completion_queue(case.depth)?;
        let mut qp = sized(pd.rc(&cq), case).build()?.pin_to_thread();
        qp.connect(&peer.accept(qp.qpn())?)?;
        Ok(Self { case: *case, raw: [qp.as_raw()], qp, cq })
    }
}

#[inline(never)]
fn post(qp: &mut QueuePair<Rc, ThreadRegister>, case: &Case, kit: &Kit, id: u64) {
    for (i, payload) in (0..ROUND).zip(kit.payload.chunks_exact(case.bytes)) {
        let write = qp.write(kit.remote.at((case.bytes * i) as u64));
        write.signaled(id + i as u64).inline(payload).expect("the queue has room");
        if (i + 1) % case.batch == 0 {
            qp.ring();
        }
    }
}

impl Path for Pinned {
    fn post(&mut self, kit: &mut Kit, first_id: u64) {
        post(&mut self.qp, &self.case, kit, first_id);
    }

    fn poll(&mut self, kit: &mut Kit) -> u64 {
        (self.case.poll.1)(&mut self.cq, &mut kit.pool)
    }

    fn qps(&self) -> &[*mut c_void] {
        &self.raw
    }
}
