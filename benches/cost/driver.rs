//! The driver, through its public and safe API.

use std::cell::Cell;
use std::ffi::c_void;

use mlx5_direct::{Backend, CompletionQueue, Device, QueuePair, Rc, RemoteRegion};

use crate::{BATCH, Contender, DEPTH, Payloads, RKEY, ROUND, Result};

pub(crate) struct Driver {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
    remote: RemoteRegion,
}

impl Driver {
    pub(crate) fn new(backend: Backend) -> Result<Self> {
        let device = Device::options().backend(backend).open()?;
        let cq = device.completion_queue(DEPTH)?;
        let mut qp = device
            .protection_domain()?
            .rc(&cq)
            .send_depth(DEPTH)
            .recv_depth(0)
            .max_inline(8)
            .build()?;
        qp.connect(&qp.address())?;
        Ok(Self { qp, cq, remote: RemoteRegion::new(0, 8 * ROUND as u64, RKEY) })
    }

    #[inline(never)]
    fn post_ring(&mut self, first_id: u64, payloads: &Payloads) {
        let (qp, remote) = (&mut self.qp, self.remote);
        for (index, payload) in payloads.iter().enumerate() {
            let request = qp.write(remote.at(8 * index as u64)).signaled(first_id + index as u64);
            request.inline(&payload.get().to_ne_bytes()).expect("the queue has room");
            qp.ring();
        }
    }

    #[inline(always)]
    fn post_chain(&mut self, first_id: u64, payloads: &[Cell<u64>]) {
        let (qp, remote) = (&mut self.qp, self.remote);
        let posted = qp.chain(|chain| {
            for (index, payload) in payloads.iter().enumerate() {
                let request =
                    chain.write(remote.at(8 * index as u64)).signaled(first_id + index as u64);
                request.inline(&payload.get().to_ne_bytes())?;
            }
            Ok(())
        });
        posted.expect("the queue has room");
        qp.ring();
    }
}

impl Contender for Driver {
    fn post(&mut self, batch: usize, first_id: u64, payloads: &Payloads) {
        if batch == 1 {
            return self.post_ring(first_id, payloads);
        }
        for (first_id, payloads) in (first_id..).step_by(BATCH).zip(payloads.chunks(BATCH)) {
            self.post_chain(first_id, payloads);
        }
    }

    #[inline(never)]
    fn poll(&mut self) -> u64 {
        let mut sum = 0;
        for _ in 0..ROUND / BATCH {
            let count = self.cq.poll_at_most(BATCH, |completion| {
                sum += completion.id() + u64::from(completion.result().is_err());
            });
            assert!(count == BATCH);
        }
        sum
    }

    fn raw_qp(&self) -> *mut c_void {
        self.qp.as_raw()
    }
}
