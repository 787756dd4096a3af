//! A QP's own receive queue.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mlx5_direct::ffi::hw::{DoorbellRecord, Ring, Segment};
use mlx5_direct::ffi::*;
use mlx5_hwdefs::doorbell::DBREC_RECV;
use mlx5_hwdefs::{Be32, DS_BYTES, DataSeg};

use crate::context::slots;
use crate::lock::cold;
use crate::report::Reason;
use crate::shuffle::data_segment;

/// The WQEs of an RQ or an SRQ, and their `wr_id`s.
pub(crate) struct Entries {
    pub(crate) ring: Ring,
    wr_ids: Box<[Cell<u64>]>,
    pub(crate) mask: usize,
    stride: usize,
}

impl Entries {
    /// # Safety
    /// The WQEs must be initialised, and live while the result is used.
    pub(crate) unsafe fn new(base: *mut u8, count: u32, stride: u32) -> Result<Self, Reason> {
        let (count, stride) = (count as usize, stride as usize);
        // SAFETY: passed on to the caller.
        let ring = unsafe { Ring::new(base, count * stride) }.filter(|_| stride >= DS_BYTES);
        Ok(Self {
            ring: ring.ok_or(Reason::UnknownLayout)?,
            wr_ids: slots(count)?,
            mask: count - 1,
            stride,
        })
    }

    pub(crate) fn segments(&self) -> u32 {
        (self.stride / DS_BYTES) as u32
    }

    #[inline(always)]
    pub(crate) fn wqe(&self, index: usize) -> *mut DataSeg {
        self.ring.at(0).wrapping_add((index & self.mask) * self.stride).cast()
    }

    #[inline(always)]
    pub(crate) fn wr_id(&self, index: usize) -> &Cell<u64> {
        // SAFETY: there is one for each WQE.
        unsafe { self.wr_ids.get_unchecked(index & self.mask) }
    }

    /// Where the data segments of a WQE lie, which follow `skipped` others.
    #[inline(always)]
    pub(crate) fn data_segments(&self, index: usize, skipped: usize) -> Range<usize> {
        let start = (index & self.mask) * self.stride;
        start + skipped * DS_BYTES..start + self.stride
    }
}

/// Writes a receive's list from `to` on, with a terminator if it has fewer than `max` segments.
///
/// # Safety
/// `wr` must be valid with at most `max` SGEs, and `to` writable for `max` segments.
#[inline(always)]
pub(crate) unsafe fn write_list(
    wr: &ibv_recv_wr,
    mut to: *mut DataSeg,
    max: u32,
    keeps_empty: bool,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let (end, mut sge) = (to.add(max as usize), wr.sg_list);
        for _ in 0..wr.num_sge {
            if keeps_empty || (*sge).length != 0 {
                to.cast::<Segment>().write(data_segment(&*sge));
                to = to.add(1);
            }
            sge = sge.add(1);
        }
        if to != end {
            to.write(DataSeg::TERMINATOR);
        }
    }
}

/// As [`write_list`], for the usual receive, which has one buffer. Returns whether this is one.
///
/// # Safety
/// `wr` must be valid, and `to` writable for `max` segments, which must not be 0.
#[inline(always)]
pub(crate) unsafe fn write_one(wr: &ibv_recv_wr, to: *mut DataSeg, max: u32) -> bool {
    // SAFETY: passed on to the caller.
    unsafe {
        if wr.num_sge != 1 || (*wr.sg_list).length == 0 {
            cold();
            return false;
        }
        to.cast::<Segment>().write(data_segment(&*wr.sg_list));
        if max > 1 {
            to.add(1).write(DataSeg::TERMINATOR);
        }
    }
    true
}

/// The queue's lock guards its cells, but for the `wr_id`s of outstanding receives, which are the
/// poller's.
pub(crate) struct Rq {
    pub(crate) entries: Entries,
    posted: Cell<usize>,
    /// The number of receives at which the queue is full. The poller moves it.
    limit: AtomicUsize,
    depth: usize,
    sges: u32,
    pub(crate) is_ready: Cell<bool>,
    record: DoorbellRecord,
}

impl Rq {
    /// # Safety
    /// `export` must describe a new QP that lives while the result is used.
    pub(crate) unsafe fn new(export: &mlx5dv_qp, depth: u32) -> Result<Self, Reason> {
        // SAFETY: passed on to the caller.
        let (entries, record) = unsafe {
            let entries = Entries::new(export.rq_buf, export.rq_wqe_cnt, export.rq_stride)?;
            (entries, DoorbellRecord::new(export.dbrec, DBREC_RECV).ok_or(Reason::UnknownLayout)?)
        };
        let (depth, sges) = (depth as usize, entries.segments());
        Ok(Self {
            entries,
            posted: 0.into(),
            limit: depth.into(),
            depth,
            sges,
            is_ready: false.into(),
            record,
        })
    }

    /// Whether libmlx5's own state of the queue is still true.
    pub(crate) fn is_unused(&self) -> bool {
        self.posted.get() == 0
    }

    pub(crate) fn reset(&self) {
        self.posted.set(0);
        self.limit.store(self.depth, Relaxed);
    }

    /// Posts a list of receives until one is refused, and returns that one with the error. Unless
    /// `ANY` is set, a receive that has not exactly one buffer is returned too.
    ///
    /// # Safety
    /// The list must be valid, and the caller must hold the queue's lock.
    #[inline(always)]
    pub(crate) unsafe fn post<const ANY: bool>(
        &self,
        mut next: *mut ibv_recv_wr,
    ) -> Result<(), (*mut ibv_recv_wr, c_int)> {
        let (first, limit, sges) = (self.posted.get(), self.limit.load(Acquire), self.sges);
        let (mut posted, mut result) = (first, Ok(()));
        if !ANY && !self.is_ready.get() {
            return Err((next, libc::EINVAL));
        }
        // SAFETY: the WQE is not outstanding, and the caller vouches for the rest.
        unsafe {
            while let Some(wr) = next.as_ref() {
                let (wqe, wr_id) = (self.entries.wqe(posted), self.entries.wr_id(posted));
                if posted == limit {
                    result = Err((next, libc::ENOMEM));
                    break;
                } else if ANY && self.is_ready.get() && wr.num_sge <= sges as c_int {
                    write_list(wr, wqe, sges, false);
                } else if ANY || !write_one(wr, wqe, sges) {
                    result = Err((next, libc::EINVAL));
                    break;
                }
                wr_id.set(wr.wr_id);
                (posted, next) = (posted + 1, wr.next);
            }
        }
        if posted != first {
            self.posted.set(posted);
            self.record.publish(Be32::new(posted as u16 as u32));
        }
        result
    }

    /// Frees the oldest receive, which is at `index`, and returns its `wr_id`.
    #[inline(always)]
    pub(crate) fn retire(&self, index: usize) -> u64 {
        let wr_id = self.entries.wr_id(index).get();
        self.limit.store(self.limit.load(Relaxed) + 1, Release);
        wr_id
    }
}
