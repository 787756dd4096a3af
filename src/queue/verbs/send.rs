//! Posting new send WQEs as chains of work requests.

use std::ops::Range;
use std::sync::Arc;

use super::{Chain, Reader, Rejected, unsupported};
use crate::Result;
use crate::sys::Qp;
use crate::sys::verbs::*;

pub(crate) struct SendTranslator {
    reader: Reader,
    chain: Chain<ibv_send_wr>,
    post: PostSend,
    qp: Arc<Qp>,
}

impl SendTranslator {
    /// `depth` is the most requests in one call, and `sges` the longest list in a WQE, not counting
    /// an inline header.
    pub(crate) fn new(qp: &Arc<Qp>, reader: Reader, depth: usize, sges: usize) -> Result<Self> {
        let operations = qp.spec.pd.context.operations();
        let post = operations.post_send.ok_or_else(|| unsupported("ibv_post_send"))?;
        let chain = Chain::new(depth, sges + 1, |next, sg_list| ibv_send_wr {
            next,
            sg_list,
            ..Default::default()
        });
        Ok(Self { reader, chain, post, qp: qp.clone() })
    }

    /// Posts the WQEs of the requests `new`, of which the first is at `offset` in the ring.
    #[inline(always)]
    pub(crate) fn post(&mut self, mut offset: usize, new: Range<u64>) -> Result<(), Rejected> {
        let Self { reader, chain, post, qp } = self;
        // SAFETY: each request has room for the longest list. The QP is live, and whoever posted the
        // WQEs vouched for their memory.
        unsafe {
            chain.post(
                new,
                #[inline(always)]
                |_, request| offset += reader.read(offset, request),
                |first, bad| post(qp.as_ptr(), first, bad),
            )
        }
    }
}
