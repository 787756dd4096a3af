//! Shared receive queues.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use mlx5_hwdefs::doorbell::DBREC_RECV;

use crate::cq::CqHandle;
use crate::device::QueueId;
use crate::error::{Error, ErrorKind, PostError, Result, at_most};
use crate::hw::{DoorbellRecord, Ring};
use crate::memory::ProtectionDomain;
use crate::queue::verbs::{RecvTranslator, Rejected};
use crate::queue::{QueueCounters, RecvBackend, RecvLayout, RecvQueue, Reservation, WorkQueue};
use crate::sys::{Mlx5, Srq};

/// An entry's index has 16 bits, and one entry is always held back.
const MAX_DEPTH: u32 = u16::MAX as u32;

/// The settings of a [`SharedReceiveQueue`], in place of `struct ibv_srq_init_attr`.
#[doc(alias = "ibv_srq_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct SrqBuilder {
    pd: ProtectionDomain,
    cq: CqHandle,
    depth: usize,
    sges: usize,
}

impl ProtectionDomain {
    /// Starts building an SRQ, for `ibv_create_srq`. The receives of all its QPs complete in `cq`.
    #[doc(alias("ibv_create_srq"))]
    pub fn srq(&self, cq: impl AsRef<CqHandle>) -> SrqBuilder {
        SrqBuilder { pd: self.clone(), cq: cq.as_ref().clone(), depth: 128, sges: 1 }
    }
}

impl SrqBuilder {
    /// Sets the number of receives that the SRQ can hold (`max_wr`). Default 128.
    #[doc(alias = "max_wr")]
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// Sets the longest scatter list of a receive (`max_sge`). Default 1.
    #[doc(alias = "max_sge")]
    pub fn sges(self, sges: usize) -> Self {
        Self { sges: sges.max(1), ..self }
    }

    /// Creates the SRQ, as `ibv_create_srq` does.
    ///
    /// # Errors
    /// - [`Limit`](crate::ErrorKind::Limit) if the depth or the SGE count is above the device's
    ///   limit, or the CQ has too few free entries for the depth.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the depth is 0, or the CQ belongs to
    ///   another device.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no SRQs.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the SRQ's ring cannot be pinned.
    pub fn build(self) -> Result<SharedReceiveQueue> {
        let info = self.pd.device().info();
        if info.max_srq_depth == 0 {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("{} has no SRQs: give each QP its own receives", info.name),
            ));
        }
        if self.depth == 0 {
            return Err(Error::invalid("an SRQ needs a depth of at least 1"));
        }
        let depth = at_most(
            "the SRQ's depth",
            self.depth,
            info.max_srq_depth.min(MAX_DEPTH) as usize,
            &info.name,
        )?;
        let sges =
            at_most("the SRQ's SGE count", self.sges, info.max_srq_sges as usize, &info.name)?;
        let raw = Srq::new(self.pd.raw().clone(), depth as u32, sges as u32);
        let raw = raw.map_err(|error| self.creation_error(error))?;
        self.assemble(raw)
    }

    /// Creates an SRQ of one SGE with a tag list. The caller has checked the depth.
    pub(crate) fn build_tag_matching(self, tags: u16) -> Result<SharedReceiveQueue> {
        let (pd, cq) = (self.pd.raw().clone(), self.cq.raw.clone());
        let raw = Srq::tag_matching(
            pd,
            self.pd.on_register(None).ok(),
            cq,
            self.depth as u32,
            tags.into(),
        );
        let raw = raw.map_err(|error| self.creation_error(error))?;
        self.assemble(raw)
    }

    fn creation_error(&self, error: io::Error) -> Error {
        let bytes =
            (2 * self.depth + 1).next_power_of_two() * RecvLayout::stride_for(self.sges, true);
        Error::pinning(format_args!("make an SRQ of depth {}", self.depth), bytes, error)
    }

    /// Adopts an application's `struct ibv_srq *`, and never destroys it. The depth and the SGE
    /// count are the builder's, or the SRQ's own where those are smaller.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the SRQ belongs to another context or
    /// has been posted to, and [`Limit`](crate::ErrorKind::Limit) if the CQ has too few free
    /// entries for its depth.
    ///
    /// # Safety
    /// The SRQ must be fresh, and in the builder's PD. From now on only this crate may post to it,
    /// and only QPs that this crate drives may use it. The SRQ must stay alive until the result and
    /// those QPs have been dropped, and can then only be destroyed.
    pub unsafe fn adopt(mut self, srq: NonNull<c_void>) -> Result<SharedReceiveQueue> {
        // SAFETY: passed on to the caller.
        let raw = unsafe { Srq::adopt(self.pd.raw().clone(), srq.cast()) };
        let raw = raw.ok_or_else(|| {
            Error::invalid("the SRQ belongs to another context: adopt that context first")
        })?;
        let granted = raw.query().map_err(|error| Error::os("query the SRQ", error))?;
        let depth = match self.pd.device().mlx5() {
            Some(mlx5) => {
                let srq = raw.export(mlx5).map_err(|error| Error::os("export an SRQ", error))?;
                // SAFETY: libmlx5 keeps the record with the SRQ, and nothing posts meanwhile.
                let record = unsafe { DoorbellRecord::new(srq.dbrec, DBREC_RECV) };
                if srq.head != 0 || record.is_some_and(|record| record.load() != 0) {
                    return Err(Error::invalid(
                        "the SRQ has been used: adopt it before its first post",
                    ));
                }
                // The query also counts libmlx5's reserve for page faults, which takes no posts.
                srq.tail
            }
            None => granted.max_wr,
        };
        self.depth = self.depth.clamp(1, depth.clamp(1, MAX_DEPTH) as usize);
        self.sges = self.sges.min(granted.max_sge.max(1) as usize);
        self.assemble(raw)
    }

    fn assemble(self, raw: Srq) -> Result<SharedReceiveQueue> {
        let Self { pd, cq, depth, sges } = self;
        if !cq.device.is(pd.device()) {
            return Err(Error::invalid("the CQ belongs to another device than the SRQ"));
        }
        let raw = Arc::new(raw);
        let (layout, backend) = match pd.device().direct() {
            Some(mlx5) => export(mlx5, &raw, sges)?,
            None => RecvTranslator::for_srq(&raw, depth, sges)?,
        };
        let mut shared = WorkQueue::srq(depth);
        if pd.device().direct().is_some() {
            shared.expect_scatter(depth, sges, Some(pd.clone()));
        }
        let reservation = Arc::new(Reservation::open(&cq.shared, shared, depth as u32)?);
        let queue = RecvQueue::new(layout, reservation.clone(), backend, pd.id());
        Ok(SharedReceiveQueue { queue, core: SrqCore { reservation, raw, cq, pd } })
    }
}

fn export(mlx5: &Mlx5, raw: &Srq, sges: usize) -> Result<(RecvLayout, RecvBackend)> {
    let srq = raw.export(mlx5).map_err(|error| Error::os("export an SRQ", error))?;
    let (entries, stride) = (srq.tail as usize + 1, srq.stride as usize);
    // SAFETY: libmlx5 keeps these alive with the SRQ, which outlives its queue.
    let views = || unsafe {
        let layout =
            RecvLayout { ring: Ring::new(srq.buf, entries * stride)?, stride, linked: true, sges };
        Some((layout, RecvBackend::Direct(DoorbellRecord::new(srq.dbrec, DBREC_RECV)?)))
    };
    views().filter(|(layout, _)| entries > 1 && layout.holds(entries)).ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, "libmlx5 exported an SRQ of unknown layout: use verbs")
    })
}

/// What an SRQ shares with its QPs. The last of them to be dropped flushes the remaining receives.
#[derive(Clone)]
pub(crate) struct SrqCore {
    pub(crate) reservation: Arc<Reservation>,
    pub(crate) raw: Arc<Srq>,
    pub(crate) cq: CqHandle,
    pub(crate) pd: ProtectionDomain,
}

impl fmt::Debug for SrqCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.as_ptr().fmt(f)
    }
}

/// A shared receive queue (SRQ, `struct ibv_srq`), whose receives any of several QPs may consume.
/// The receives complete in any order, all in one CQ.
///
/// A QP that fails or is dropped leaves the receives posted. They are flushed when the SRQ and all
/// its QPs have been dropped.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// let mut cq = device.completion_queue(64 + 2 * 16)?;
/// let mut srq = pd.srq(&cq).depth(64).build()?;
/// let mut pool = pd.pool(1024).build()?;
/// srq.refill_from(&mut pool, 64)?;
///
/// let builder = pd.rc(&cq).srq(&srq).send_depth(16);
/// let (mut a, mut b) = (builder.clone().build()?, builder.build()?);
/// a.connect(&b.address())?;
/// b.connect(&a.address())?;
///
/// a.send().inline(b"hello")?;
/// a.ring();
/// // The completion names the QP that consumed the receive.
/// while cq.poll(|completion| assert_eq!(completion.qpn(), b.qpn())) == 0 {}
/// assert_eq!(srq.refill_from(&mut pool, srq.free())?, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_srq", "SRQ"))]
pub struct SharedReceiveQueue {
    queue: RecvQueue,
    pub(crate) core: SrqCore,
}

impl SharedReceiveQueue {
    #[inline(always)]
    pub(super) fn recv_queue(&mut self) -> Result<&mut RecvQueue, PostError> {
        Ok(&mut self.queue)
    }

    #[inline(always)]
    pub(super) fn publish_receives(&mut self) {
        if let Err(rejected) = self.queue.publish() {
            self.complete_rejected(rejected);
        }
    }

    /// The device never saw the rejected receives, so they can fail without the others.
    #[cold]
    fn complete_rejected(&self, rejected: Rejected) {
        self.core.reservation.reject(rejected.seq..self.queue.seq());
    }

    /// Returns the number of receives that the SRQ can hold.
    pub fn depth(&self) -> usize {
        self.core.reservation.depth as usize
    }

    /// Returns the number of receives that can be posted now.
    pub fn free(&self) -> usize {
        self.queue.free()
    }

    /// Returns the SRQ's counters.
    pub fn counters(&self) -> QueueCounters {
        self.queue.counters()
    }

    /// Asks for one [`Event::SrqLimitReached`](crate::Event::SrqLimitReached) when fewer than
    /// `limit` receives are left, as `ibv_modify_srq` does.
    ///
    /// # Errors
    /// [`Limit`](crate::ErrorKind::Limit) if `limit` is above the SRQ's depth, and
    /// [`Os`](crate::ErrorKind::Os) or [`Unsupported`](crate::ErrorKind::Unsupported) if the
    /// provider refuses.
    #[doc(alias("ibv_modify_srq", "srq_limit"))]
    pub fn set_limit(&self, limit: usize) -> Result<()> {
        let limit = at_most("the SRQ's limit", limit, self.depth(), "its depth")?;
        self.core
            .raw
            .set_limit(limit as u32)
            .map_err(|error| Error::os("set the SRQ's limit", error))
    }

    /// Returns the value that identifies the SRQ in an [`Event`](crate::Event).
    pub fn id(&self) -> QueueId {
        QueueId(self.as_raw().addr())
    }

    /// Returns the `struct ibv_srq *`. Never post to it through verbs.
    pub fn as_raw(&self) -> *mut c_void {
        self.core.raw.as_ptr().cast()
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        self.queue.rewind();
        if self.core.raw.is_inherited() {
            // A forked child may not even have the CQ's ring mapped.
            self.core.reservation.abandon();
        }
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue")
            .field("depth", &self.depth())
            .field("counters", &self.counters())
            .finish()
    }
}
