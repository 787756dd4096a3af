//! One request, on whichever transport the test runs.

use std::ops::Range;

use mlx5_direct::{
    Chain, PostError, QpBuilder, Rc, Region, RemoteRegion, Request, Shared, Uc, Ud, kind,
};

use crate::cmd::perf::args::Atomic;
use crate::cmd::perf::plan::Verb;
use crate::common::peer::Link;

/// Only [`Queues`](super::Queues) makes one, since an atomic relies on how that keeps `local`.
pub(in crate::cmd::perf) struct Work<'a> {
    pub(super) verb: Verb,
    pub(super) signal: Option<u64>,
    pub(super) remote: RemoteRegion,
    /// The message, if it goes inline.
    pub(super) inline: Option<&'a [u8]>,
    pub(super) local: &'a Region<Shared>,
    pub(super) range: Range<usize>,
}

impl Work<'_> {
    #[inline(always)]
    fn mark<'q, K>(&self, request: Request<'q, K>) -> Request<'q, K> {
        match self.signal {
            Some(id) => request.signaled(id),
            None => request,
        }
    }

    #[inline(always)]
    fn message(self, request: Request<'_, kind::Message>) -> Result<(), PostError> {
        let request = self.mark(request);
        match self.inline {
            Some(bytes) => request.inline(bytes),
            None => request.gather(&[self.local.slice(self.range)?]),
        }
    }

    /// The safe call would give a completion for each request, signalled or not, to return its buffer.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn atomic(self, request: Request<'_, kind::Atomic>) -> Result<(), PostError> {
        let reply = self.local.iova() + self.range.start as u64;
        // SAFETY: the range is inside `local`, which lends no references, and which `Queues` drops
        // after its QPs and its CQ.
        unsafe { self.mark(request).into_raw(reply, self.local.lkey()) }
    }
}

/// A transport, with the verbs that the plan allows on it.
pub(in crate::cmd::perf) trait Verbs: Link {
    fn tune(builder: QpBuilder<Self>, _ack_timeout: u8, _reads: u8) -> QpBuilder<Self> {
        builder
    }

    fn post(chain: &mut Chain<'_, Self>, to: &Self::Peer, work: Work<'_>) -> Result<(), PostError>;
}

impl Verbs for Rc {
    fn tune(builder: QpBuilder<Self>, ack_timeout: u8, reads: u8) -> QpBuilder<Self> {
        builder.ack_timeout(ack_timeout).read_depth(reads)
    }

    #[inline(always)]
    fn post(chain: &mut Chain<'_, Self>, (): &(), work: Work<'_>) -> Result<(), PostError> {
        let remote = work.remote;
        match work.verb {
            Verb::Send => work.message(chain.send()),
            Verb::Write => work.message(chain.write(remote)),
            Verb::Read => work.mark(chain.read(remote)).scatter(&[work.local.sink(work.range)?]),
            Verb::Atomic(Atomic::FetchAndAdd) => work.atomic(chain.fetch_add(remote, 1)),
            Verb::Atomic(Atomic::CmpAndSwap) => work.atomic(chain.compare_swap(remote, 0, 0)),
        }
    }
}

impl Verbs for Uc {
    #[inline(always)]
    fn post(chain: &mut Chain<'_, Self>, (): &(), work: Work<'_>) -> Result<(), PostError> {
        let request = if work.verb == Verb::Send { chain.send() } else { chain.write(work.remote) };
        work.message(request)
    }
}

impl Verbs for Ud {
    #[inline(always)]
    fn post(chain: &mut Chain<'_, Self>, to: &Self::Peer, work: Work<'_>) -> Result<(), PostError> {
        work.message(chain.send_to(to))
    }
}
