//! Turning receive entries into work requests.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use mlx5_hwdefs::{DS_BYTES, DataSeg, WQEBB_BYTES};

use super::{CHAIN, Rejected, WrId, unsupported};
use crate::dma::Ring;
use crate::ledger::Ledger;
use crate::recv::{Publisher, RecvLayout};
use crate::sys::verbs::*;
use crate::sys::{Qp, Srq};
use crate::{Memory, Result};

enum Target {
    Qp(Arc<Qp>, PostRecv<ibv_qp>),
    Srq(Arc<Srq>, PostRecv<ibv_srq>),
}

pub(crate) struct RecvTranslator {
    target: Target,
    requests: Box<[ibv_recv_wr]>,
    /// The same number for each request.
    sges: Box<[ibv_sge]>,
    _ring: Memory,
}

// SAFETY: the pointers in `requests` are used only inside `post`, and point into the translator.
unsafe impl Send for RecvTranslator {}

impl RecvTranslator {
    pub(crate) fn for_qp(
        qp: &Arc<Qp>,
        depth: usize,
        sges: usize,
    ) -> Result<(RecvLayout, Publisher)> {
        let post = qp
            .spec
            .pd
            .context
            .operations()
            .post_recv
            .ok_or_else(|| unsupported("ibv_post_recv"))?;
        Self::with_ring(Target::Qp(qp.clone(), post), depth, sges)
    }

    pub(crate) fn for_srq(
        srq: &Arc<Srq>,
        depth: usize,
        sges: usize,
    ) -> Result<(RecvLayout, Publisher)> {
        let post = srq
            .pd
            .context
            .operations()
            .post_srq_recv
            .ok_or_else(|| unsupported("ibv_post_srq_recv"))?;
        Self::with_ring(Target::Srq(srq.clone(), post), depth + 1, sges)
    }

    fn with_ring(target: Target, entries: usize, sges: usize) -> Result<(RecvLayout, Publisher)> {
        let linked = matches!(target, Target::Srq(..));
        let stride = RecvLayout::stride_for(sges, linked);
        let memory = Memory::zeroed((entries.next_power_of_two() * stride).max(WQEBB_BYTES))?;
        // SAFETY: the translator keeps the memory, and its queue keeps the translator.
        let ring = unsafe { Ring::new(memory.ptr().as_ptr(), memory.len()) }
            .expect("fresh pages are aligned");
        let chain = entries.min(CHAIN);
        let translator = Self {
            target,
            requests: vec![ibv_recv_wr::default(); chain].into(),
            sges: vec![ibv_sge::default(); chain * sges].into(),
            _ring: memory,
        };
        Ok((RecvLayout { ring, stride, linked, sges }, Publisher::Verbs(Box::new(translator))))
    }

    /// Posts the entries at the positions `new`. At `origin` the queue's counter was 0.
    #[inline(never)]
    pub(crate) fn post(
        &mut self,
        layout: &RecvLayout,
        ledger: &Ledger,
        origin: u64,
        mut new: Range<u64>,
    ) -> Result<(), Rejected> {
        while !new.is_empty() {
            let (first, count) =
                (new.start, self.requests.len().min((new.end - new.start) as usize));
            let mut next = ptr::null_mut();
            let lists = self.sges.chunks_mut(layout.sges);
            for (index, (request, list)) in
                self.requests[..count].iter_mut().zip(lists).enumerate().rev()
            {
                let entry = layout.entry(ledger, origin, first + index as u64);
                let segments = layout
                    .list(entry)
                    .step_by(DS_BYTES)
                    .map(|at| DataSeg::from_bytes(layout.ring.load(at)));
                let mut num_sge = 0;
                // By its length, since on another device the terminator's key may be a real one.
                for (sge, segment) in list
                    .iter_mut()
                    .zip(segments.take_while(|segment| segment.byte_count.get() != 0))
                {
                    *sge = ibv_sge {
                        addr: segment.addr.get(),
                        length: segment.bytes(),
                        lkey: segment.lkey.get(),
                    };
                    num_sge += 1;
                }
                *request = ibv_recv_wr {
                    wr_id: WrId::receive(entry).0,
                    next,
                    sg_list: list.as_mut_ptr(),
                    num_sge,
                };
                next = request;
            }
            let mut bad = ptr::null_mut();
            // SAFETY: the queue is live, the chain is well formed, and whoever pushed the entries
            // vouched for their memory.
            let errno = unsafe {
                match &self.target {
                    Target::Qp(qp, post) => post(qp.as_ptr(), next, &mut bad),
                    Target::Srq(srq, post) => post(srq.as_ptr(), next, &mut bad),
                }
            };
            if errno != 0 {
                return Err(Rejected::new(first, &self.requests[..count], bad, errno));
            }
            new.start += count as u64;
        }
        Ok(())
    }
}
