//! Compressed runs of CQEs.
//!
//! A run takes one entry for each completion: a title, arrays of mini CQEs, and entries that the
//! device leaves as they were. The poller copies a whole run out at once, so the ring never holds
//! half a run, and no stale entry can pass for a CQE on a later pass through the ring.
//!
//! The poll loop takes runs of plain receives, whose counters rise by one. Any other run, such as
//! one of sends with a counter in each mini CQE, is expanded on the slow path.

#![allow(unsafe_code)]

use mlx5_hwdefs::{Cqe, CqeFormat, CqeTail, MiniCqe};

use super::retire::Success;
use super::slot::SLOT_BYTES;
use super::table::{CqeKind, QpTable, tail};
use crate::hw::CqRing;

const PER_ARRAY: usize = MiniCqe::PER_ARRAY as usize;

/// The run that was opened last. A mini CQE is named by how many are `left` from it to the run's
/// end.
#[derive(Default)]
pub(super) struct Run {
    /// The title CQE, with its format changed to plain.
    title: Cqe,
    /// Empty unless the CQ is compressed.
    arrays: Box<[[MiniCqe; PER_ARRAY]]>,
    len: usize,
    /// The title's WQE counter, and the offset of its QP in the table.
    counter: usize,
    entry: usize,
}

impl Run {
    /// Makes room for the longest run that `ring` can hold.
    pub(super) fn for_ring(ring: CqRing) -> Self {
        let arrays =
            vec![[MiniCqe::new(0, 0); PER_ARRAY]; (ring.entries() as usize).div_ceil(PER_ARRAY)];
        Self { arrays: arrays.into(), ..Self::default() }
    }

    /// Takes the run at `index` out of the ring, and returns its length, or 0 if no title is there.
    ///
    /// # Safety
    /// The entry must have been seen ready, and not yet released. Only the poller may call this.
    #[inline]
    pub(super) unsafe fn open(&mut self, ring: CqRing, index: u64) -> usize {
        // SAFETY: passed on to the caller.
        self.title = unsafe { ring.load(index) };
        let len = self.title.run_len().filter(|&len| ring.is_run(len)).unwrap_or(0) as usize;
        let Some(arrays @ [_, ..]) = self.arrays.get_mut(..len.div_ceil(PER_ARRAY)) else {
            return 0;
        };
        for (first, array) in (0..).step_by(PER_ARRAY).zip(arrays) {
            let entry = ring.entry(index + u64::from(MiniCqe::position(first).0));
            // SAFETY: the device wrote the run's entries before its title, and they are ours now.
            *array = zerocopy::transmute!(unsafe { entry.load() });
        }
        // SAFETY: as above.
        unsafe { ring.invalidate(index + 1, len - 1) };
        self.title.op_own = self.title.op_own.with_format(CqeFormat::Plain).with_owner(false);
        (self.len, self.counter) = (len, self.title.wqe_counter.get().into());
        len
    }

    /// Finds the run's QP for [`Run::decode`]. Returns whether the run is one of plain receives.
    #[inline]
    pub(super) fn find_qp(&mut self, table: &QpTable) -> bool {
        let Cqe { sop_drop_qpn, wqe_counter, signature, op_own, .. } = self.title;
        let Some(entry) = table.get(self.title.qpn()) else { return false };
        self.entry = table.offset_of(entry);
        let bits = tail::bits(CqeTail { sop_drop_qpn, wqe_counter, signature, op_own });
        entry.is_received(bits ^ entry.expected)
    }

    /// # Safety
    /// The table must be as it was for [`Run::find_qp`], and `left` from 1 to the length of the
    /// run.
    #[inline(always)]
    pub(super) unsafe fn decode<'t>(&self, table: &'t QpTable, left: usize) -> Success<'t> {
        let nth = self.len - left;
        // SAFETY: passed on to the caller.
        let (entry, mini) =
            unsafe { (table.at(self.entry), self.arrays.as_flattened().get_unchecked(nth)) };
        let offset = (self.counter + nth) * SLOT_BYTES;
        Success { entry, kind: CqeKind::Received, offset, bytes: mini.byte_cnt.get() }
    }

    /// The CQE fields that the receives of a run have in common.
    #[inline(always)]
    pub(super) fn title(&self) -> Cqe {
        Cqe { op_own: CqeKind::Received.op_own(self.title.op_own), ..self.title }
    }

    /// The plain CQE that stands for a mini CQE.
    pub(super) fn expand(&self, left: usize) -> Cqe {
        let nth = self.len - left;
        self.title.expand(nth as u32, self.arrays.as_flattened()[nth])
    }
}
