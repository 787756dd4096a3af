//! Turning receive entries into work requests.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use mlx5_hwdefs::{DataSeg, WQEBB_BYTES};

use super::reader::sge;
use super::{Chain, Rejected, WrId, unsupported};
use crate::dma::Ring;
use crate::queue::recv::Entries;
use crate::queue::{Publisher, RecvLayout};
use crate::sync::lock;
use crate::sys::verbs::*;
use crate::sys::{Qp, Srq};
use crate::{Memory, Result};

enum Target {
    Qp(Arc<Qp>, PostRecv<ibv_qp>),
    Srq(Arc<Srq>, PostRecv<ibv_srq>),
}

pub(crate) struct RecvTranslator {
    target: Target,
    chain: Chain<ibv_recv_wr>,
    sges: usize,
    /// While another thread can reset the QP: whether it has. No provider takes both calls at once.
    pub(crate) stopped: Option<Arc<Mutex<bool>>>,
    _ring: Memory,
}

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
        let chain = Chain::new(entries, sges, |next, sg_list| ibv_recv_wr {
            next,
            sg_list,
            ..Default::default()
        });
        let translator = Self { target, chain, sges, stopped: None, _ring: memory };
        Ok((RecvLayout { ring, stride, linked, sges }, Publisher::Verbs(Box::new(translator))))
    }

    /// Posts the entries of the receives `new`.
    #[inline(never)]
    pub(in crate::queue) fn post(
        &mut self,
        entries: &Entries,
        new: Range<u64>,
    ) -> Result<(), Rejected> {
        let (Self { target, chain, sges, stopped, .. }, entries) = (self, *entries);
        let stopped = stopped.as_deref().map(lock);
        if stopped.as_deref() == Some(&true) {
            return Ok(());
        }
        let sges = *sges;
        // SAFETY: an entry and a request both have room for `sges`. The queue is live, and whoever
        // pushed the entries vouched for their memory.
        unsafe {
            let fill = |seq, request: &mut ibv_recv_wr| {
                let entry = entries.of(seq);
                let segment = |nth| sge(DataSeg::from_bytes(entries.list(entry).add(nth).read()));
                // A list ends at a length of 0, since on another device the terminator's key may be real.
                let first = segment(0);
                request.sg_list.write(first);
                (request.wr_id, request.num_sge) =
                    (WrId::receive(entry).0, (first.length != 0).into());
                if sges > 1 && first.length != 0 {
                    for sge in (1..sges).map(segment).take_while(|sge| sge.length != 0) {
                        request.sg_list.add(request.num_sge as usize).write(sge);
                        request.num_sge += 1;
                    }
                }
            };
            chain.post(new, fill, |first, bad| match &*target {
                Target::Qp(qp, post) => post(qp.as_ptr(), first, bad),
                Target::Srq(srq, post) => post(srq.as_ptr(), first, bad),
            })
        }
    }
}
