//! The data path of every test: its QPs, one CQ, and their memory.
//!
//! As in perftest, all requests share a little memory, so the caches see the same load.

mod request;
mod setup;

use std::iter;

use anyhow::{Context, Result, bail};
use mlx5_direct::{
    Backend, CompletionQueue, Failure, LinkLayer, Mtu, QueuePair, Region, RemoteRegion, Sge,
    Shared, SharedReceiveQueue,
};

pub(super) use self::request::Post;
use self::request::WorkRequest;
use super::dest::Dest;
use super::plan::{CycleBuffer, Plan};
use crate::common::wait::Waiter;

/// A `wr_id` has the QP's index above this bit, and the QP's count of requests below it.
const QP_SHIFT: u32 = 48;

/// The settings that took effect on this device.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) device: String,
    pub(super) backend: Backend,
    pub(super) path: String,
    pub(super) mtu: Mtu,
    pub(super) reads: u8,
    pub(super) max_inline: usize,
    pub(super) rx_depth: usize,
    pub(super) link_layer: LinkLayer,
    pub(super) gid_index: Option<u8>,
}

/// Messages of the current size, on all QPs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub(super) posted: u64,
    pub(super) completed: u64,
    pub(super) received: u64,
}

/// The offset of the next message in the cycle buffer.
#[derive(Default)]
struct Cursor(usize);

impl Cursor {
    #[inline(always)]
    fn advance(&mut self, stride: usize, cycle: CycleBuffer) -> usize {
        let next = self.0 + stride;
        std::mem::replace(&mut self.0, if next + stride > cycle.bytes { 0 } else { next })
    }
}

/// The requests that a QP keeps outstanding, posts with one doorbell, and posts for one CQE.
#[derive(Clone, Copy)]
struct Batching {
    depth: usize,
    list: usize,
    interval: usize,
}

impl Batching {
    fn new(plan: &Plan, depth: usize) -> Self {
        let (list, interval) = (plan.post_list.min(depth), plan.cq_mod.min(depth));
        // A list must end with a signalled request, or its tail could leave no room for the next.
        let divides = list == 1 || list.is_multiple_of(interval);
        Self { depth, list, interval: if divides { interval } else { list } }
    }
}

struct TestQp<T: Post> {
    qp: QueuePair<T>,
    ah: Option<T::Ah>,
    remote: RemoteRegion,
    state: Progress,
}

#[derive(Default)]
struct Progress {
    posted: u64,
    completed: u64,
    unsignaled: usize,
    source: Cursor,
    sink: Cursor,
    /// The receives that have not been reposted.
    consumed: usize,
}

pub(super) struct Queues<'a, T: Post> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) settings: Settings,
    qps: Vec<TestQp<T>>,
    srq: Option<SharedReceiveQueue>,
    pub(super) cq: CompletionQueue,
    pub(super) waiter: Waiter,
    // Raw requests point into the two regions, so they must drop after the queues above.
    /// The memory that requests send from and fetch into.
    local: Region<Shared>,
    /// The memory that the peer accesses and receives fill: `area` bytes for each QP.
    target: Region<Shared>,
    /// The data of inline messages.
    inline: Vec<u8>,
    /// Where each QP and its area of `target` are.
    pub(super) dests: Vec<Dest>,
    cycle: CycleBuffer,
    area: usize,
    /// The length of a receive.
    capacity: usize,
    /// The indexes of the QPs whose receives are due to be reposted.
    needs_refill: Vec<usize>,
    batching: Batching,
    pub(super) size: usize,
    stride: usize,
    pub(super) counts: Counts,
}

impl<T: Post> Queues<'_, T> {
    /// Gets ready for messages of `size` bytes. No request may be outstanding.
    pub(super) fn begin(&mut self, size: usize) -> Result<()> {
        let cycles = !self.plan.is_latency && size <= self.cycle.bytes / 2;
        self.stride = if cycles { size.next_multiple_of(self.cycle.line) } else { 0 };
        (self.size, self.counts) = (size, Counts::default());
        for TestQp { state, .. } in &mut self.qps {
            (state.posted, state.completed, state.source) = (0, 0, Cursor::default());
        }
        if self.plan.receives() {
            (0..self.qps.len()).try_for_each(|index| self.refill(index))?;
        }
        Ok(())
    }

    /// Fills each send queue, until its QP has posted `limit`. The last request is signalled.
    #[inline]
    pub(super) fn post(&mut self, limit: u64) -> Result<()> {
        let Self { plan, local, size, stride, cycle, batching, .. } = self;
        let (size, Batching { depth, list, interval }) = (*size, *batching);
        let (verb, inline) = (plan.verb, self.inline.get(..size));
        for (index, TestQp { qp, ah, remote, state }) in self.qps.iter_mut().enumerate() {
            let ah = ah.as_ref().context("the QP is not connected")?;
            loop {
                let count = (limit - state.posted).min(list as u64);
                if count == 0 || state.posted + count - state.completed > depth as u64 {
                    break;
                }
                qp.chain(|chain| {
                    for _ in 0..count {
                        state.posted += 1;
                        state.unsignaled += 1;
                        let is_due = state.unsignaled == interval || state.posted == limit;
                        let signal = is_due.then(|| {
                            state.unsignaled = 0;
                            (index as u64) << QP_SHIFT | state.posted
                        });
                        let offset = state.source.advance(*stride, *cycle);
                        let (remote, range) = (remote.at(offset as u64), offset..offset + size);
                        let wr = WorkRequest { verb, signal, remote, inline, local, range };
                        T::post(chain, ah, wr)?;
                    }
                    Ok(())
                })?;
                qp.ring();
                self.counts.posted += count;
            }
        }
        Ok(())
    }

    /// Takes a batch of completions, reposts receives, and returns whether there were any.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<bool> {
        let Self { qps, counts, needs_refill, size, .. } = self;
        let batch = self.plan.recv_post_list.min(self.settings.rx_depth);
        let (mut failure, mut wrong_len) = (None, None);
        let polled = self.cq.poll(|completion| match completion.result() {
            Err(error) => failure = failure.or(Some(error)),
            Ok(len) if completion.operation().is_receive() => {
                let index = completion.id() as usize;
                counts.received += 1;
                qps[index].state.consumed += 1;
                if qps[index].state.consumed == batch {
                    needs_refill.push(index);
                }
                if len != *size {
                    wrong_len = Some(len);
                }
            }
            Ok(_) => {
                let state = &mut qps[(completion.id() >> QP_SHIFT) as usize].state;
                let completed = completion.id() & ((1 << QP_SHIFT) - 1);
                counts.completed += completed - std::mem::replace(&mut state.completed, completed);
            }
        });
        if let Some(failure) = failure {
            return Err(self.first_cause(failure));
        }
        if let Some(len) = wrong_len {
            bail!("the peer sent {len} bytes, not {}: give both ends the same -s", self.size);
        }
        while let Some(index) = self.needs_refill.pop() {
            self.refill(index)?;
        }
        Ok(polled > 0)
    }

    /// Prefers a QP's own error, since `failure` may be only a flush that followed it.
    #[cold]
    fn first_cause(&self, failure: Failure) -> anyhow::Error {
        let cause = self.qps.iter().find_map(|each| each.qp.check().err());
        cause.map_or_else(|| failure.into(), Into::into)
    }

    /// Posts raw: the safe calls need a buffer for each receive, which is up to 4 GiB by default.
    #[allow(unsafe_code)]
    fn refill(&mut self, index: usize) -> Result<()> {
        let TestQp { qp, state, .. } = &mut self.qps[index];
        let (start, lkey) = (self.target.iova() + (index * self.area) as u64, self.target.lkey());
        let entries = iter::repeat_with(|| {
            let addr = start + state.sink.advance(self.stride, self.cycle) as u64;
            (index as u64, Sge { addr, len: self.capacity as u32, lkey })
        });
        // SAFETY: each entry is inside `target`, which is host memory at its own address, hands out
        // no references, and drops after the QPs, the SRQ and the CQ.
        unsafe {
            match &mut self.srq {
                Some(srq) => srq.refill_raw(entries),
                None => qp.refill_raw(entries),
            }
        }?;
        state.consumed = 0;
        Ok(())
    }

    /// Sets the last byte of the next message, on which the peer of `write_lat` spins.
    #[inline]
    pub(super) fn set_flag(&mut self, flag: u8) -> Result<()> {
        match self.inline.get_mut(self.size - 1) {
            Some(byte) => *byte = flag,
            None => self.local.write(self.size - 1, &[flag])?,
        }
        Ok(())
    }

    /// Returns the last byte of the peer's message. The others may land later, and are never read.
    #[inline]
    pub(super) fn flag(&self) -> Result<u8> {
        let last = self.size - 1;
        Ok(self.target.load_acquire(last & !7)?.to_ne_bytes()[last & 7])
    }
}
