//! A shared receive queue. Its WQEs are a linked list, to whose end each completed one returns.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::offset_of;

use mlx5_direct::ffi::hw::DoorbellRecord;
use mlx5_direct::ffi::*;
use mlx5_hwdefs::{Be16, Be32, SrqNextSeg};

use crate::attach::Attached;
use crate::context::{Direct, theirs};
use crate::lock::Lock;
use crate::report::Reason;
use crate::rq::{Entries, write_list, write_one};

/// The lock guards the cells.
#[repr(align(64))]
pub(crate) struct Srq {
    pub(crate) lock: Lock,
    /// Present unless the SRQ was left from the start.
    list: Option<List>,
    pub(crate) their_post: PostRecv<ibv_srq>,
    pub(crate) is_shared: bool,
}

pub(crate) struct List {
    pub(crate) entries: Entries,
    /// The first free WQE, and the last, which is never posted.
    head: Cell<usize>,
    tail: Cell<usize>,
    posted: Cell<usize>,
    sges: u32,
    record: DoorbellRecord,
}

// SAFETY: the cells are used under the lock.
unsafe impl Sync for Srq {}

impl Attached for Srq {
    type Object = ibv_srq;
    const MUTEX: usize = offset_of!(ibv_srq, mutex);
}

impl Srq {
    pub(crate) fn new(list: Option<List>, ops: &ibv_context, is_shared: bool) -> Self {
        let lock = Lock::new(is_shared);
        lock.set_left(list.is_none());
        Self { lock, list, their_post: theirs(ops.post_srq_recv), is_shared }
    }

    /// # Safety
    /// The caller must hold the lock, and the SRQ must not be left.
    #[inline(always)]
    pub(crate) unsafe fn list(&self) -> &List {
        // SAFETY: an SRQ without a list is left.
        unsafe { self.list.as_ref().unwrap_unchecked() }
    }

    /// Leaves the SRQ to libmlx5 if nothing has been posted to it. Returns whether it is left.
    pub(crate) fn try_leave(&self) -> bool {
        if self.lock.try_lock() {
            if self.list.as_ref().is_some_and(|list| list.posted.get() == 0) {
                self.lock.set_left(true);
            }
            self.lock.unlock();
        }
        self.lock.is_left()
    }
}

impl List {
    /// # Safety
    /// `srq` must be a basic SRQ of this libmlx5 that has had no post, and live while the result is
    /// used.
    pub(crate) unsafe fn new(direct: &Direct, srq: *mut ibv_srq) -> Result<Self, Reason> {
        let mut out = mlx5dv_srq::default();
        let mut object = mlx5dv_obj { srq_in: srq, srq_out: &mut out, ..Default::default() };
        // SAFETY: passed on to the caller. A new SRQ's list runs from its first WQE to `tail`.
        unsafe {
            let is_new =
                (direct.mlx5.mlx5dv_init_obj)(&mut object, MLX5DV_OBJ_SRQ) == 0 && out.head == 0;
            let record = DoorbellRecord::new(out.dbrec, 0).filter(|_| is_new && out.stride >= 32);
            let record = record.ok_or(Reason::UnknownLayout)?;
            let entries = Entries::new(out.buf, out.tail + 1, out.stride)?;
            let (sges, tail) = (entries.segments() - 1, entries.mask.into());
            Ok(Self { entries, head: 0.into(), tail, posted: 0.into(), sges, record })
        }
    }

    #[inline(always)]
    fn link(&self, index: usize) -> *mut Be16 {
        self.entries.wqe(index).wrapping_byte_add(offset_of!(SrqNextSeg, next_wqe_index)).cast()
    }

    /// As [`Rq::post`](crate::rq::Rq::post).
    ///
    /// # Safety
    /// The list of receives must be valid.
    #[inline(always)]
    pub(crate) unsafe fn post<const ANY: bool>(
        &self,
        mut next: *mut ibv_recv_wr,
    ) -> Result<(), (*mut ibv_recv_wr, c_int)> {
        let (first, tail, sges) = (self.posted.get(), self.tail.get(), self.sges);
        let (mut posted, mut head, mut result) = (first, self.head.get(), Ok(()));
        // SAFETY: the WQE is free, and the caller vouches for the rest.
        unsafe {
            while let Some(wr) = next.as_ref() {
                let (list, wr_id, link) =
                    (self.entries.wqe(head).add(1), self.entries.wr_id(head), self.link(head));
                let has_too_many = ANY && wr.num_sge > sges as c_int;
                if has_too_many || head == tail {
                    result = Err((next, if has_too_many { libc::EINVAL } else { libc::ENOMEM }));
                    break;
                } else if ANY {
                    write_list(wr, list, sges, true);
                } else if !write_one(wr, list, sges) {
                    result = Err((next, libc::EINVAL));
                    break;
                }
                wr_id.set(wr.wr_id);
                (posted, head, next) = (posted + 1, link.read().get().into(), wr.next);
            }
        }
        if posted != first {
            self.publish(posted, head);
        }
        result
    }

    #[inline(always)]
    fn publish(&self, posted: usize, head: usize) {
        self.head.set(head);
        self.posted.set(posted);
        self.record.publish(Be32::new(posted as u16 as u32));
    }

    /// Frees the WQE that a CQE names, and returns its `wr_id`.
    #[inline(always)]
    pub(crate) fn retire(&self, counter: Be16) -> u64 {
        let wr_id = self.entries.wr_id(counter.get().into()).get();
        // SAFETY: the last WQE is not the device's.
        unsafe { self.link(self.tail.replace(counter.get().into())).write(counter) };
        wr_id
    }

    /// Posts a receive again that met a page fault. The kernel may still be reading its WQE, which
    /// is therefore the last to be used again.
    pub(crate) fn post_again(&self, counter: Be16) {
        let (entries, index, head) = (&self.entries, counter.get().into(), self.head.get());
        entries.wr_id(head).set(self.retire(counter));
        // SAFETY: both WQEs are inside the ring, and neither is the device's.
        unsafe {
            entries.wqe(head).add(1).copy_from(entries.wqe(index).add(1), self.sges as usize);
            self.publish(self.posted.get() + 1, self.link(head).read().get().into());
        }
    }
}
