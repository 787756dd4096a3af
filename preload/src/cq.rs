//! A CQ: retiring the CQEs of our work queues, and telling which are libmlx5's.

use std::cell::Cell;
use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use mlx5_direct::ffi::hw::{
    ArmRegister, CqRing, CqeRef, DoorbellRecord, Ring, from_device_barrier, to_device_barrier,
};
use mlx5_direct::ffi::*;
use mlx5_hwdefs::doorbell::{Arm, CQ_INDEX_MASK, DBREC_CQ_ARM, DBREC_CQ_CONSUMER};
use mlx5_hwdefs::{
    Be32, Cqe, CqeFormat, CqeOpcode, Opcode, QUEUE_NUMBER_MASK, Syndrome, WQEBB_BYTES,
};

use crate::attach::Attached;
use crate::context::{Context, Direct, lock};
use crate::layout::{CqWords, export_cq};
use crate::lock::{Lock, Patience, cold};
use crate::rq::Rq;
use crate::scatter::{RingCopy, place};
use crate::sq::{ATOMIC_BYTES, Sq, Wqe};
use crate::srq::Srq;
use crate::table::{EMPTY, Entry, QpTable};

/// The work queues of a QP, as its [`Entry`] points to them.
#[repr(align(64))]
pub(crate) struct Queues {
    pub(crate) sq: Option<Sq>,
    pub(crate) rq: Option<Rq>,
    pub(crate) srq: Option<Arc<Srq>>,
}

/// What became of a CQE.
#[derive(Clone, Copy)]
pub(crate) enum Retired {
    /// A send completed. `umr_opcode` means something only if it was a UMR.
    Sent {
        wr_id: u64,
        status: u32,
        umr_opcode: u32,
    },
    Received {
        wr_id: u64,
        status: u32,
    },
    Failed {
        wr_id: u64,
        status: u32,
    },
    /// The CQE yields no completion.
    Hidden,
    /// The CQE is libmlx5's, and has not been consumed.
    Theirs,
    /// The CQE cannot be consumed yet.
    Stopping,
}

/// How a QP's CQEs name it. Once a QP is destroyed, a new one may have its user index.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Name {
    pub(crate) uidx: u32,
    pub(crate) qpn: u32,
}

impl Name {
    fn of(cqe: &Cqe) -> Self {
        Self { uidx: cqe.srqn_uidx.get() & QUEUE_NUMBER_MASK, qpn: cqe.qpn() }
    }
}

/// A QP of a CQ, while the table has [`Entry::STOPPING`] under its index.
#[derive(Clone)]
pub(crate) struct Owner {
    pub(crate) name: Name,
    pub(crate) entry: Entry,
    pub(crate) is_stopping: bool,
    pub(crate) copies: Arc<[RingCopy]>,
}

/// The state of an extended CQ between `ibv_start_poll` and `ibv_end_poll`.
pub(crate) struct Extended {
    /// libmlx5's functions.
    pub(crate) ops: ibv_cq_ex,
    pub(crate) is_locked: bool,
    pub(crate) has_real_time: bool,
    pub(crate) current: Cell<CqeRef>,
    pub(crate) umr_opcode: Cell<u32>,
    /// Whether the current CQE is libmlx5's. Some programs read that CQE after the poll's end.
    pub(crate) is_theirs: Cell<bool>,
    /// Whether libmlx5 has a poll open, which lasts from its first CQE to the end of ours.
    pub(crate) has_their_poll: Cell<bool>,
    /// Whether that poll may remember a QP that was destroyed while the CQ was hidden from libmlx5.
    pub(crate) is_their_poll_stale: Cell<bool>,
}

/// The lock guards the cells, the consumer index and the pollers' side of the work queues. The lock
/// says that the CQ is left while libmlx5 removes CQEs from it.
#[repr(align(64))]
pub(crate) struct Cq {
    pub(crate) lock: Lock,
    pub(crate) ring: Cell<CqRing>,
    pub(crate) words: CqWords,
    /// The context's table, which the context keeps, or else the empty one.
    qps: AtomicPtr<QpTable>,
    record: DoorbellRecord,
    pub(crate) extended: Extended,
    arm: (DoorbellRecord, ArmRegister, u32),
    /// The number of events so far, which the next arming repeats.
    pub(crate) events: AtomicU8,
    /// Held for writing while libmlx5 removes CQEs from among ours.
    pub(crate) cleaning: RwLock<()>,
    pub(crate) owners: Mutex<Vec<Owner>>,
    /// Whether it was this library that marked the CQ as exported, and for how many calls it has.
    pub(crate) is_hidden: AtomicBool,
    pub(crate) hides: AtomicUsize,
    pub(crate) object: *mut ibv_cq,
    pub(crate) direct: Direct,
    pub(crate) context: Arc<Context>,
}

// SAFETY: the cells are used under the lock, and an arming is one store.
unsafe impl Sync for Cq {}
// SAFETY: as above.
unsafe impl Send for Cq {}

impl Attached for Cq {
    type Object = ibv_cq;
    const MUTEX: usize = offset_of!(ibv_cq, mutex);
}

/// Exports a CQ without marking it as exported.
///
/// # Safety
/// `cq` must be live, with these words.
unsafe fn export(mlx5: &Mlx5, cq: *mut ibv_cq, words: &CqWords) -> Option<(mlx5dv_cq, CqRing)> {
    let was_exported = words.is_exported();
    // SAFETY: passed on to the caller.
    unsafe {
        let export = export_cq(mlx5, cq)?;
        words.set_exported(was_exported);
        Some((export, CqRing::new(export.buf, export.cqe_cnt, export.cqe_size)?))
    }
}

impl Cq {
    /// # Safety
    /// `cq` must be one of `context`, and live while the result is used.
    pub(crate) unsafe fn new(
        context: Arc<Context>,
        cq: *mut ibv_cq,
        attr: &ibv_cq_init_attr_ex,
    ) -> Option<Self> {
        // SAFETY: passed on to the caller. libmlx5 gives every CQ the room of an extended one.
        unsafe {
            let (direct, facts) = context.facts((*cq).context).ok()?;
            let words = facts.layout.words(cq);
            let (export, ring) = export(direct.mlx5, cq, &words)?;
            let flags =
                if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { attr.flags } else { 0 };
            let arm = ArmRegister::new(NonNull::new(export.cq_uar)?);
            Some(Self {
                lock: Lock::new(direct.settings.is_threaded),
                ring: ring.into(),
                words,
                qps: AtomicPtr::new((&raw const EMPTY).cast_mut()),
                record: DoorbellRecord::new(export.dbrec, DBREC_CQ_CONSUMER)?,
                extended: Extended {
                    ops: cq.cast::<ibv_cq_ex>().read(),
                    is_locked: flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0,
                    has_real_time: facts.has_real_time
                        && attr.wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP == 0,
                    current: CqRing::empty().entry(0).into(),
                    umr_opcode: 0.into(),
                    is_theirs: false.into(),
                    has_their_poll: false.into(),
                    is_their_poll_stale: false.into(),
                },
                arm: (DoorbellRecord::new(export.dbrec, DBREC_CQ_ARM)?, arm, export.cqn),
                events: 0.into(),
                cleaning: RwLock::default(),
                owners: Mutex::default(),
                is_hidden: false.into(),
                hides: 0.into(),
                object: cq,
                direct,
                context,
            })
        }
    }

    /// Finds the ring again after a resize.
    ///
    /// # Safety
    /// `cq` must be this CQ, and the caller must hold its lock.
    pub(crate) unsafe fn resized(&self, cq: *mut ibv_cq) {
        // SAFETY: passed on to the caller.
        let export = unsafe { export(self.direct.mlx5, cq, &self.words) };
        self.ring.set(export.map_or(CqRing::empty(), |(_, ring)| ring));
        self.extended.current.set(CqRing::empty().entry(0));
        self.publish(self.index());
    }

    pub(crate) fn keep_from_cleaning(&self) -> RwLockReadGuard<'_, ()> {
        self.cleaning.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the lock once libmlx5 is removing no CQEs. Returns whether it has.
    pub(crate) fn lock_to_poll(&self, patience: &mut Patience) -> bool {
        while !self.lock.lock_if_ours() {
            if !patience.wait() {
                return false;
            }
        }
        true
    }

    /// Releases the lock for a moment. Returns whether the lock is held again.
    pub(crate) fn wait_for_stop(&self, patience: &mut Patience) -> bool {
        self.lock.unlock();
        patience.wait() && self.lock_to_poll(patience)
    }

    #[inline(always)]
    pub(crate) fn index(&self) -> u32 {
        self.words.index.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn set_index(&self, index: u32) {
        self.words.index.store(index, Relaxed);
    }

    /// Consumes the entries before `index`, and gives them to the device.
    #[inline(always)]
    pub(crate) fn release(&self, index: u32) {
        self.set_index(index);
        self.publish(index);
    }

    /// Gives the device the entries before `index`, which have been consumed.
    #[inline(always)]
    pub(crate) fn publish(&self, index: u32) {
        self.record.release(Be32::new(index & CQ_INDEX_MASK));
    }

    #[inline(always)]
    pub(crate) fn arm(&self, solicited_only: bool) {
        let (record, register, cqn) = &self.arm;
        let arm = Arm {
            sequence: self.events.load(Relaxed),
            solicited_only,
            index: self.index(),
            cqn: *cqn,
        };
        record.publish(arm.record());
        register.arm(arm);
    }

    /// The entry at `index`, if the device has written it.
    #[inline(always)]
    pub(crate) fn ready(&self, index: u32) -> Option<CqeRef> {
        let ring = self.ring.get();
        let cqe = ring.entry(index.into());
        cqe.op_own().is_ready(index, ring.entries()).then(|| {
            from_device_barrier();
            cqe
        })
    }

    /// Without a queue of ours, libmlx5 may move the CQEs while a poll reads them. Such a poll must not
    /// find a QP by an index that has gone to another CQ.
    pub(crate) fn set_has_ours(&self, has_ours: bool) {
        let table = if has_ours { self.context.qps() } else { &EMPTY };
        self.qps.store(ptr::from_ref(table).cast_mut(), Release);
    }

    #[inline(always)]
    fn entry_of(&self, cqe: &Cqe) -> Entry {
        // SAFETY: the CQ keeps its context.
        unsafe { &*self.qps.load(Acquire) }.named_by(&cqe.srqn_uidx)
    }

    /// Whether no queue of ours can be the one that a CQE names.
    ///
    /// # Safety
    /// The CQE must be ready, and not yet released.
    pub(crate) unsafe fn is_theirs(&self, cqe: CqeRef) -> bool {
        // SAFETY: passed on to the caller.
        self.entry_of(unsafe { cqe.get() }) == Entry::NONE
    }

    /// Retires the request of a CQE. Unless `ANY` is set, it takes only a success whose queue is free
    /// for the taking, and leaves the others as [`Retired::Theirs`].
    ///
    /// # Safety
    /// The CQE must be ready and the next, and the caller must be the poller.
    #[inline(always)]
    pub(crate) unsafe fn retire<const ANY: bool>(&self, at: CqeRef) -> Retired {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.entry_of(at.get()) {
                Entry::STOPPING if ANY => self.retire_by_owner(at),
                entry => self.retire_by::<ANY>(at, entry, |ring| ring),
            }
        }
    }

    /// As [`Cq::retire`], for a CQE whose index is that of a QP that is stopping.
    #[cold]
    unsafe fn retire_by_owner(&self, at: CqeRef) -> Retired {
        // SAFETY: passed on to the caller. The owner keeps the copies of its rings.
        unsafe {
            let name = Name::of(at.get());
            let owner = lock(&self.owners).iter().find(|owner| owner.name == name).cloned();
            let Some(Owner { entry, is_stopping, copies, .. }) = owner else {
                return Retired::Stopping;
            };
            match self.retire_by::<true>(at, entry, |ring| RingCopy::instead_of(&copies, ring)) {
                // libmlx5 may have forgotten the QP already.
                Retired::Theirs if is_stopping && entry != Entry::NONE => Retired::Stopping,
                retired => retired,
            }
        }
    }

    /// # Safety
    /// As for [`Cq::scatter`].
    #[inline(always)]
    unsafe fn retire_by<const ANY: bool>(
        &self,
        at: CqeRef,
        entry: Entry,
        readable: impl Fn(Ring) -> Ring,
    ) -> Retired {
        // SAFETY: an entry has the bits of the queues that exist, until their QP is stopped under
        // the CQ's lock.
        unsafe {
            let cqe = at.get();
            let (has_failed, mut status) = (ANY && cqe.op_own.opcode().is_error(), IBV_WC_SUCCESS);
            if has_failed {
                status = status_of(cqe);
            } else if cqe.op_own.format() != CqeFormat::Plain {
                match self.scatter(at, entry, readable) {
                    IBV_WC_SUCCESS => {}
                    error if ANY => status = error,
                    _ => return Retired::Theirs,
                }
            }
            let (opcode, queues, counter) =
                (cqe.op_own.opcode(), entry.queues::<Queues>(), cqe.wqe_counter);
            if opcode.is_receive() || ANY && opcode == CqeOpcode::RESP_ERR {
                let wr_id = if entry.has(Entry::RQ) {
                    (*queues).rq.as_ref().unwrap_unchecked().retire(counter.get().into())
                } else if entry.has(Entry::SRQ) {
                    let srq: &Srq = (*queues).srq.as_ref().unwrap_unchecked();
                    if !(if ANY { srq.lock.lock_if_ours() } else { srq.lock.try_lock_ours() }) {
                        return Retired::Theirs;
                    }
                    if has_failed && is_page_fault(cqe) {
                        srq.list().post_again(counter);
                        srq.lock.unlock();
                        return Retired::Hidden;
                    }
                    let wr_id = srq.list().retire(counter);
                    srq.lock.unlock();
                    wr_id
                } else {
                    cold();
                    return Retired::Theirs;
                };
                if has_failed {
                    Retired::Failed { wr_id, status }
                } else {
                    Retired::Received { wr_id, status }
                }
            } else if (opcode == CqeOpcode::REQ || has_failed) && entry.has(Entry::SQ) {
                let sq = (*queues).sq.as_ref().unwrap_unchecked();
                let slot = sq.slot(usize::from(counter.get()) * WQEBB_BYTES);
                let (umr_opcode, wr_id) = (slot.umr_opcode.get(), sq.retire(slot));
                if has_failed {
                    Retired::Failed { wr_id, status }
                } else {
                    Retired::Sent { wr_id, status, umr_opcode }
                }
            } else {
                cold();
                Retired::Theirs
            }
        }
    }

    /// Copies the data inside a CQE to the buffers of its request, if that is ours, and returns an
    /// `ibv_wc_status`. A second call does no harm.
    ///
    /// # Safety
    /// As for [`Cq::retire`]. `entry` must be that of the CQE's QP, and `readable` must give a live
    /// ring for each of that QP's.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
    unsafe fn scatter(&self, at: CqeRef, entry: Entry, readable: impl Fn(Ring) -> Ring) -> u32 {
        // SAFETY: as in `retire`. The request is outstanding, so no post touches its WQE, and an SRQ
        // that has had a post of ours is never left.
        unsafe {
            let (cqe, queues) = (at.get(), entry.queues::<Queues>());
            let (index, mut len) = (usize::from(cqe.wqe_counter.get()), cqe.byte_cnt.get());
            let (ring, segments) = match cqe.op_own.opcode() {
                opcode if opcode.is_receive() && entry.has(Entry::RQ) => {
                    let entries = &(*queues).rq.as_ref().unwrap_unchecked().entries;
                    (readable(entries.ring), entries.data_segments(index, 0))
                }
                opcode if opcode.is_receive() && entry.has(Entry::SRQ) => {
                    let srq: &Srq = (*queues).srq.as_ref().unwrap_unchecked();
                    if srq.lock.is_left() {
                        return IBV_WC_SUCCESS;
                    }
                    (srq.list().entries.ring, srq.list().entries.data_segments(index, 1))
                }
                CqeOpcode::REQ if entry.has(Entry::SQ) => {
                    let is_atomic = cqe.wqe_opcode().is_atomic();
                    if is_atomic {
                        len = ATOMIC_BYTES;
                    } else if cqe.wqe_opcode() != Opcode::RDMA_READ {
                        return IBV_WC_SUCCESS;
                    }
                    let ring = readable((*queues).sq.as_ref().unwrap_unchecked().ring);
                    (ring, Wqe::data_segments(ring, index, is_atomic))
                }
                _ => return IBV_WC_SUCCESS,
            };
            let data = self.ring.get().scattered(at, cqe.op_own.format());
            let null_lkey = &self.direct.device.null_lkey;
            place(&data[..data.len().min(len as usize)], ring, segments, null_lkey.load(Relaxed))
        }
    }

    /// Removes the CQEs of a QP that has stopped, and returns its receives to `srq`.
    ///
    /// # Safety
    /// The caller must hold the lock, and `srq` must be the QP's and not left.
    pub(crate) unsafe fn remove(&self, qp: Name, srq: Option<&Srq>) {
        let (ring, first) = (self.ring.get(), self.index());
        let indices = (0..ring.entries()).map(|count| first.wrapping_add(count));
        let written: Vec<_> = indices.map_while(|index| self.ready(index)).collect();
        // The others move towards the newest entry, and keep their order.
        let mut removed = 0;
        for (at, cqe) in written.iter().enumerate().rev() {
            let tail = cqe.tail();
            let opcode = tail.op_own.opcode();
            // SAFETY: the entry is ready, and not yet released.
            if Name::of(unsafe { cqe.get() }) == qp {
                removed += 1;
                if let Some(srq) =
                    srq.filter(|_| opcode.is_receive() || opcode == CqeOpcode::RESP_ERR)
                {
                    // SAFETY: passed on to the caller.
                    srq.lock.with(|| unsafe { srq.list() }.retire(tail.wqe_counter));
                }
            } else if removed != 0 {
                // SAFETY: both entries are ready, and not yet released.
                unsafe { ring.copy(*cqe, written[at + removed]) };
            }
        }
        if removed != 0 {
            to_device_barrier();
            self.release(first.wrapping_add(removed as u32));
        }
    }
}

/// The `ibv_wc_status` of an error CQE.
#[cold]
fn status_of(cqe: &Cqe) -> u32 {
    let syndrome = cqe.error().map(|error| error.syndrome);
    SYNDROMES.iter().find(|pair| Some(pair.1) == syndrome).map_or(IBV_WC_GENERAL_ERR, |pair| pair.0)
}

#[cold]
fn is_page_fault(cqe: &Cqe) -> bool {
    cqe.error().is_some_and(|error| {
        (error.syndrome, error.vendor_syndrome)
            == (Syndrome::REMOTE_ABORTED, MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT)
    })
}
