//! Posting new send WQEs as lists of work requests.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::{MAX_LIST, Rejected, WqeReader, unsupported};
use crate::error::Result;
use crate::sys::Qp;
use crate::sys::verbs::*;

pub(crate) struct SendTranslator {
    reader: WqeReader,
    /// The requests are linked in order once and for all, so the last few always form a list.
    requests: Vec<ibv_send_wr>,
    _lists: Vec<ibv_sge>,
    post: PostSend,
    qp: Arc<Qp>,
}

// SAFETY: the requests point into the translator's own vectors, and only `&mut self` follows them.
unsafe impl Send for SendTranslator {}

impl SendTranslator {
    /// `depth` is the most requests in one call, and `sges` the longest list in a WQE, not counting
    /// an inline header.
    pub(crate) fn new(qp: &Arc<Qp>, reader: WqeReader, depth: usize, sges: usize) -> Result<Self> {
        let operations = qp.spec.pd.context.operations();
        let post = operations.post_send.ok_or_else(|| unsupported("ibv_post_send"))?;
        let (len, sges) = (depth.clamp(1, MAX_LIST), sges + 1);
        let mut requests = Vec::<ibv_send_wr>::with_capacity(len);
        let mut lists = vec![ibv_sge::default(); len * sges];
        for nth in 1..=len {
            let next =
                if nth < len { requests.as_mut_ptr().wrapping_add(nth) } else { ptr::null_mut() };
            let sg_list = lists.as_mut_ptr().wrapping_add((nth - 1) * sges);
            requests.push(ibv_send_wr { next, sg_list, ..Default::default() });
        }
        Ok(Self { reader, requests, _lists: lists, post, qp: qp.clone() })
    }

    /// Posts the WQEs of the requests `new`, which lie at the offsets `wqes`.
    #[inline(always)]
    pub(crate) fn post(&mut self, wqes: Range<usize>, mut new: Range<u64>) -> Result<(), Rejected> {
        let mut offset = wqes.start;
        self.reader.copy_wrapped(wqes);
        while !new.is_empty() {
            let (len, mut bad) = (self.requests.len(), ptr::null_mut());
            let count = len.min((new.end - new.start) as usize);
            let first = self.requests.as_mut_ptr().wrapping_add(len - count);
            // SAFETY: each request has room for the longest list. The QP is live, and whoever
            // posted the WQEs vouched for their memory.
            let errno = unsafe {
                offset = self.reader.read_requests(offset, first);
                (self.post)(self.qp.as_ptr(), first, &mut bad)
            };
            if errno != 0 {
                let taken = (0..count).find(|&nth| first.wrapping_add(nth) == bad).unwrap_or(0);
                return Err(Rejected { seq: new.start + taken as u64, errno });
            }
            new.start += count as u64;
        }
        Ok(())
    }
}
