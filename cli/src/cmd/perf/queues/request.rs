//! One request, on whichever transport the test runs.

use std::ops::Range;

use mlx5_direct::{
    Chain, PostError, QpBuilder, QueuePair, Rc, Region, RemoteRegion, Request, Shared, Uc, Ud, kind,
};

use crate::cmd::perf::args::{Atomic, PathFlags};
use crate::cmd::perf::plan::Verb;
use crate::common::qp_type::QpType;

/// Only [`Queues`](super::Queues) creates a request, since an atomic needs `local` to outlive the QP.
pub(in super::super) struct WorkRequest<'a> {
    pub(super) verb: Verb,
    /// The `wr_id`, if the request is signalled.
    pub(super) signal: Option<u64>,
    pub(super) remote: RemoteRegion,
    /// The message, if it goes inline.
    pub(super) inline: Option<&'a [u8]>,
    pub(super) local: &'a Region<Shared>,
    pub(super) range: Range<usize>,
}

impl WorkRequest<'_> {
    #[inline(always)]
    fn signal<'q, K>(&self, request: Request<'q, K>) -> Request<'q, K> {
        match self.signal {
            Some(id) => request.signaled(id),
            None => request,
        }
    }

    #[inline(always)]
    fn message(self, request: Request<'_, kind::Message>) -> Result<(), PostError> {
        let request = self.signal(request);
        match self.inline {
            Some(bytes) => request.inline(bytes),
            None => request.gather(&[self.local.slice(self.range)?]),
        }
    }

    /// Posts raw: the safe call needs a completion for every request, to return its buffer.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn atomic(self, request: Request<'_, kind::Atomic>) -> Result<(), PostError> {
        let reply = self.local.iova() + self.range.start as u64;
        // SAFETY: the range is inside `local`, which hands out no references, and which `Queues`
        // drops after its QPs and its CQ.
        unsafe { self.signal(request).into_raw(reply, self.local.lkey()) }
    }
}

/// Posts the operations that the plan allows on a QP type.
pub(in super::super) trait Post: QpType {
    fn tune(builder: QpBuilder<Self>, _path: &PathFlags, _reads: u8) -> QpBuilder<Self> {
        builder
    }

    /// The QP, if the RDMA CM can connect it, and what its sends then need.
    fn for_cm(_: &mut QueuePair<Self>) -> Option<(&mut QueuePair<Rc>, Self::Ah)> {
        None
    }

    fn post(
        chain: &mut Chain<'_, Self>,
        to: &Self::Ah,
        wr: WorkRequest<'_>,
    ) -> Result<(), PostError>;
}

impl Post for Rc {
    fn tune(builder: QpBuilder<Self>, path: &PathFlags, reads: u8) -> QpBuilder<Self> {
        builder.ack_timeout(path.qp_timeout).retries(path.retry_count).read_depth(reads)
    }

    fn for_cm(qp: &mut QueuePair<Self>) -> Option<(&mut QueuePair<Rc>, ())> {
        Some((qp, ()))
    }

    #[inline(always)]
    fn post(chain: &mut Chain<'_, Self>, (): &(), wr: WorkRequest<'_>) -> Result<(), PostError> {
        let remote = wr.remote;
        match wr.verb {
            Verb::Send => wr.message(chain.send()),
            Verb::Write => wr.message(chain.write(remote)),
            Verb::Read => wr.signal(chain.read(remote)).scatter(&[wr.local.sink(wr.range)?]),
            Verb::Atomic(Atomic::FetchAndAdd) => wr.atomic(chain.fetch_add(remote, 1)),
            Verb::Atomic(Atomic::CmpAndSwap) => wr.atomic(chain.compare_swap(remote, 0, 0)),
        }
    }
}

impl Post for Uc {
    #[inline(always)]
    fn post(chain: &mut Chain<'_, Self>, (): &(), wr: WorkRequest<'_>) -> Result<(), PostError> {
        let request = if wr.verb == Verb::Send { chain.send() } else { chain.write(wr.remote) };
        wr.message(request)
    }
}

impl Post for Ud {
    #[inline(always)]
    fn post(
        chain: &mut Chain<'_, Self>,
        to: &Self::Ah,
        wr: WorkRequest<'_>,
    ) -> Result<(), PostError> {
        wr.message(chain.send_to(to))
    }
}
