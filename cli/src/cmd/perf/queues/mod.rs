//! The data path of every test: QPs with a window each, one CQ, and their memory.
//!
//! As in perftest, all requests share a little memory, so the caches see the same load.

mod setup;
mod work;

use std::iter;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mlx5_direct::{
    CompletionChannel, CompletionQueue, Failure, LinkLayer, Mtu, QueuePair, Region, RemoteRegion,
    Sge, Shared, SharedReceiveQueue, Wait,
};

pub(super) use self::work::Verbs;
use self::work::Work;
use super::handshake::Cycle;
use super::plan::Plan;

/// A request's id is its lane, above the number of requests on that lane up to itself.
const LANE_SHIFT: u32 = 48;

/// What came of the flags on this device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) mtu: Mtu,
    pub(super) reads: u8,
    pub(super) max_inline: usize,
    pub(super) rx_depth: usize,
    pub(super) link_layer: LinkLayer,
    /// Set if packets carry a GRH.
    pub(super) gid_index: Option<u8>,
}

/// Messages of the current size, on all QPs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub(super) posted: u64,
    pub(super) completed: u64,
    pub(super) received: u64,
}

/// The offset of the next message in the cycle.
#[derive(Clone, Copy, Default)]
struct Cursor(usize);

impl Cursor {
    #[inline(always)]
    fn advance(&mut self, stride: usize, cycle: Cycle) -> usize {
        let next = self.0 + stride;
        std::mem::replace(&mut self.0, if next + stride > cycle.bytes { 0 } else { next })
    }
}

/// How many requests a lane has outstanding, to a doorbell, and to a signal.
#[derive(Clone, Copy)]
struct Window {
    depth: usize,
    list: usize,
    interval: usize,
}

impl Window {
    fn new(plan: &Plan, depth: usize) -> Self {
        let (list, interval) = (plan.post_list.min(depth), plan.cq_mod.min(depth));
        // An unsignalled tail of one list could leave no room for the next.
        let divides = list == 1 || list.is_multiple_of(interval);
        Self { depth, list, interval: if divides { interval } else { list } }
    }
}

struct Lane<T: Verbs> {
    qp: QueuePair<T>,
    peer: Option<T::Peer>,
    remote: RemoteRegion,
    posted: u64,
    completed: u64,
    unsignaled: usize,
    source: Cursor,
    sink: Cursor,
    /// The receives that have not been reposted.
    consumed: usize,
}

pub(super) struct Queues<'a, T: Verbs> {
    plan: &'a Plan<'a>,
    pub(super) path: String,
    pub(super) settings: Settings,
    lanes: Vec<Lane<T>>,
    srq: Option<SharedReceiveQueue>,
    cq: CompletionQueue,
    channel: Option<CompletionChannel>,
    // Raw requests point into the two regions, so they must drop after the queues above.
    /// What requests send from, and fetch into.
    local: Region<Shared>,
    /// What the peer reaches, and receives fill: an area for each lane.
    target: Region<Shared>,
    inline: Vec<u8>,
    cycle: Cycle,
    area: usize,
    /// The length of a receive.
    capacity: usize,
    /// The lanes that are due more receives.
    hungry: Vec<usize>,
    window: Window,
    size: usize,
    stride: usize,
    pub(super) counts: Counts,
}

impl<T: Verbs> Queues<'_, T> {
    /// Gets ready for messages of `size` bytes. No request may be outstanding.
    pub(super) fn begin(&mut self, size: usize) -> Result<()> {
        let cycles = !self.plan.is_latency && size <= self.cycle.bytes / 2;
        self.stride = if cycles { size.next_multiple_of(self.cycle.line) } else { 0 };
        (self.size, self.counts) = (size, Counts::default());
        for lane in &mut self.lanes {
            (lane.posted, lane.completed, lane.source) = (0, 0, Cursor::default());
        }
        if self.plan.receives() {
            (0..self.lanes.len()).try_for_each(|index| self.refill(index))?;
        }
        Ok(())
    }

    /// Fills each window, until its lane has posted `limit`. The last request is signalled.
    #[inline]
    pub(super) fn post(&mut self, limit: u64) -> Result<()> {
        let Self { plan, local, size, stride, cycle, window, .. } = self;
        let (size, Window { depth, list, interval }) = (*size, *window);
        let inline = self.inline.get(..size);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let peer = lane.peer.as_ref().context("the QP is not connected")?;
            loop {
                let count = (limit - lane.posted).min(list as u64);
                if count == 0 || lane.posted + count - lane.completed > depth as u64 {
                    break;
                }
                lane.qp.chain(|chain| {
                    for _ in 0..count {
                        lane.posted += 1;
                        lane.unsignaled += 1;
                        let signal =
                            (lane.unsignaled == interval || lane.posted == limit).then(|| {
                                lane.unsignaled = 0;
                                (index as u64) << LANE_SHIFT | lane.posted
                            });
                        let offset = lane.source.advance(*stride, *cycle);
                        let (remote, range) =
                            (lane.remote.at(offset as u64), offset..offset + size);
                        T::post(
                            chain,
                            peer,
                            Work { verb: plan.verb, signal, remote, inline, local, range },
                        )?;
                    }
                    Ok(())
                })?;
                lane.qp.ring();
                self.counts.posted += count;
            }
        }
        Ok(())
    }

    /// Takes a batch of completions, reposts receives, and says whether there were any.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<bool> {
        let Self { lanes, counts, hungry, size, .. } = self;
        let batch = self.plan.recv_post_list.min(self.settings.rx_depth);
        let (mut failure, mut misfit) = (None, None);
        let polled = self.cq.poll(|completion| match completion.result() {
            Err(error) => failure = failure.or(Some(error)),
            Ok(len) if completion.operation().is_receive() => {
                let index = completion.id() as usize;
                counts.received += 1;
                lanes[index].consumed += 1;
                if lanes[index].consumed == batch {
                    hungry.push(index);
                }
                if len != *size {
                    misfit = Some(len);
                }
            }
            Ok(_) => {
                let lane = &mut lanes[(completion.id() >> LANE_SHIFT) as usize];
                let completed = completion.id() & ((1 << LANE_SHIFT) - 1);
                counts.completed += completed - std::mem::replace(&mut lane.completed, completed);
            }
        });
        if let Some(failure) = failure {
            return Err(self.explain(failure));
        }
        if let Some(len) = misfit {
            bail!("the peer sent {len} bytes, not {}: give both ends the same -s", self.size);
        }
        while let Some(index) = self.hungry.pop() {
            self.refill(index)?;
        }
        Ok(polled > 0)
    }

    #[cold]
    fn explain(&self, failure: Failure) -> anyhow::Error {
        let cause = self.lanes.iter().find_map(|lane| lane.qp.check().err());
        cause.map_or_else(|| failure.into(), Into::into)
    }

    /// The safe calls need a buffer for each receive: at the defaults, up to 4 GiB of cold memory.
    #[allow(unsafe_code)]
    fn refill(&mut self, index: usize) -> Result<()> {
        let lane = &mut self.lanes[index];
        let (start, lkey) = (self.target.iova() + (index * self.area) as u64, self.target.lkey());
        let entries = iter::repeat_with(|| {
            let addr = start + lane.sink.advance(self.stride, self.cycle) as u64;
            (index as u64, Sge { addr, len: self.capacity as u32, lkey })
        });
        // SAFETY: each entry is inside `target`, which is host memory at its own address, lends no
        // references, and drops after the QPs, the SRQ and the CQ.
        unsafe {
            match &mut self.srq {
                Some(srq) => srq.refill_raw(entries),
                None => lane.qp.refill_raw(entries),
            }
        }?;
        lane.consumed = 0;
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

    /// The last byte that the peer has written.
    #[inline]
    pub(super) fn flag(&self) -> Result<u8> {
        let last = self.size - 1;
        Ok(self.target.load_acquire(last & !7)?.to_ne_bytes()[last & 7])
    }

    /// With `-e`, sleeps until there is a completion or `limit` has passed. Otherwise gives `false`.
    pub(super) fn sleep(&mut self, limit: Duration) -> Result<bool> {
        let Some(channel) = &mut self.channel else { return Ok(false) };
        channel.wait(&mut [&mut self.cq], Wait::up_to(limit))?;
        Ok(true)
    }
}
