//! Creating or adopting a CQ.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_hwdefs::CQE_BYTES;
use mlx5_hwdefs::doorbell::{DBREC_CQ_ARM, DBREC_CQ_CONSUMER};

use super::channel::{Arming, DirectArming, Listener};
use super::{CompletionChannel, CompletionQueue, CqHandle};
use crate::device::{Device, Feature};
use crate::error::{Error, ErrorKind, Result, at_most};
use crate::hw::{ArmRegister, CqRing, DoorbellRecord};
use crate::queue::verbs::VerbsCq;
use crate::queue::{Accounting, Clock, CqShared, CqSpace, Poller, Source};
use crate::sys::{Channel, Cq, CqKind, Mlx5, Timestamps};

/// The most entries that a 24-bit consumer index can tell apart.
const MAX_ENTRIES: u32 = (1 << 24) - 1;

/// The settings of a [`CompletionQueue`], in place of `struct ibv_cq_init_attr_ex`.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// // With credits, the QPs' depths may add up to more than the CQ's size.
/// let cq = device.cq_builder().credits().cqe_size(128).build(64)?;
/// let qps = [pd.rc(&cq).send_depth(1024).build()?, pd.rc(&cq).send_depth(1024).build()?];
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "ibv_cq_init_attr_ex")]
#[derive(Clone, Debug)]
#[must_use]
pub struct CqBuilder {
    device: Device,
    accounting: Accounting,
    compressed: bool,
    timestamps: bool,
    cqe_size: Option<usize>,
    channel: Option<Arc<Listener>>,
}

impl Device {
    /// Creates a CQ, as `ibv_create_cq` does, for queues whose depths add up to at most `entries`.
    ///
    /// # Errors
    /// As for [`CqBuilder::build`].
    #[doc(alias("ibv_create_cq"))]
    pub fn completion_queue(&self, entries: usize) -> Result<CompletionQueue> {
        self.cq_builder().build(entries)
    }

    /// Starts building a CQ with more settings, as `ibv_create_cq_ex` takes them.
    #[doc(alias("ibv_create_cq_ex", "mlx5dv_create_cq"))]
    pub fn cq_builder(&self) -> CqBuilder {
        CqBuilder {
            device: self.clone(),
            accounting: Accounting::Reserved,
            compressed: false,
            timestamps: false,
            cqe_size: None,
            channel: None,
        }
    }
}

impl CqBuilder {
    /// Lets QPs of any total depth share the CQ: each request takes a credit when it is posted, and
    /// is refused with [`PostError::CqFull`](crate::PostError::CqFull) if there is none.
    ///
    /// Any thread may still post. The price is an atomic operation and a CQE for each request,
    /// since an unsignalled one would hold its credit for ever. An SRQ still reserves its depth.
    ///
    /// Posted receives hold credits too. Keep them below the capacity, or in another CQ, or no send
    /// will find one.
    pub fn credits(self) -> Self {
        Self { accounting: Accounting::Credits, ..self }
    }

    /// Lets queues of any total depth share the CQ, and leaves it to the caller to keep it from
    /// overrunning, as verbs does. Posts cost nothing more, and need not be signalled.
    ///
    /// # Safety
    /// The CQEs that have been written and not yet polled must never be more than the CQ's
    /// [capacity](CompletionQueue::capacity). After an overrun, an old CQE can pass for a new one
    /// and return a buffer that the device still uses. Count one CQE for:
    ///
    /// - each receive, each signalled request, and each outstanding request of a QP that fails;
    /// - each half of a send queue's depth, since the driver [signals by itself](crate::Request::signaled);
    /// - each [`signal_tail`](crate::QueuePair::signal_tail) or `drain`;
    /// - each READ and atomic of an adopted QP with scatter-to-CQE;
    /// - each request of a QP that signals all: one that was created so, a
    ///   [managed](crate::cross_channel) one, or a raw Ethernet QP on verbs.
    pub unsafe fn unchecked(self) -> Self {
        Self { accounting: Accounting::Unchecked, ..self }
    }

    /// Sets the bytes in one CQE (`cqe_size` of `mlx5dv_cq_init_attr`): 64, or 128 so that up to 64
    /// bytes of data can arrive inside the CQE. By default `MLX5_CQE_SIZE` decides. The size has no
    /// effect on verbs.
    pub fn cqe_size(self, bytes: usize) -> Self {
        Self { cqe_size: Some(bytes), ..self }
    }

    /// Lets the device compress runs of similar CQEs, eight to a cache line, which saves
    /// PCIe writes. Polling returns the same completions. Compression needs
    /// [`Feature::CqeCompression`] and 64-byte CQEs, and rules out timestamps, since a run has only
    /// one.
    #[doc(alias = "cqe_comp_res_format")]
    pub fn compressed(self) -> Self {
        Self { compressed: true, ..self }
    }

    /// Gives each completion a [timestamp](crate::Completion::timestamp), as
    /// `IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK` does. That makes polling slower. Timestamps
    /// need [`Feature::Timestamps`].
    ///
    /// On mlx5 the time is that of the card's PTP clock, which starts out as the wall clock. On a
    /// device whose provider reports only cycles, the time counts from the device's start.
    #[doc(alias = "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK")]
    pub fn timestamps(self) -> Self {
        Self { timestamps: true, ..self }
    }

    /// Sets the completion channel on which a thread can sleep until the CQ has completions.
    pub fn channel(self, channel: &CompletionChannel) -> Self {
        Self { channel: Some(channel.listener().clone()), ..self }
    }

    /// Creates the CQ, as `ibv_create_cq_ex` does, with room for `entries` outstanding requests.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `entries` is 0, the settings conflict,
    ///   or the channel is another device's.
    /// - [`Limit`](crate::ErrorKind::Limit) if the device allows fewer entries.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks compression or
    ///   timestamps, and they were asked for.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the CQ's ring cannot be pinned.
    pub fn build(self, entries: usize) -> Result<CompletionQueue> {
        let info = self.device.info();
        if entries == 0 {
            return Err(Error::invalid("a CQ needs at least one entry"));
        }
        if let Some(bytes) = self.cqe_size.filter(|bytes| !matches!(bytes, 64 | 128)) {
            return Err(Error::invalid(format!("a CQE cannot have {bytes} bytes: use 64 or 128")));
        }
        let most = info.max_cq_entries.min(MAX_ENTRIES).saturating_sub(CqSpace::BATCH);
        let entries = at_most("the CQ's size", entries, most as usize, &info.name)? as u32;
        let (total, channel) = (entries + CqSpace::BATCH, self.raw_channel()?);
        self.check_features()?;
        let create = |kind| Cq::new(self.device.context().clone(), total, channel.clone(), kind);
        let Self { compressed, timestamps, .. } = self;
        let cqe_size = self.cqe_size.or(compressed.then_some(CQE_BYTES)).map(|bytes| bytes as u16);
        let raw = match self.device.direct() {
            Some(mlx5) => create(CqKind::Mlx5 { mlx5, cqe_size, compressed, cycles: timestamps }),
            None if timestamps => create(CqKind::Timestamped(Timestamps::WallClock))
                .or_else(|_| create(CqKind::Timestamped(Timestamps::Cycles))),
            None => create(CqKind::Plain),
        };
        let bytes = (total as usize + 1).next_power_of_two() * self.cqe_size.unwrap_or(CQE_BYTES);
        let raw = raw.map_err(|error| {
            let error =
                Error::pinning(format_args!("make a CQ of {entries} entries"), bytes, error);
            match std::env::var_os("MLX5_CQE_SIZE") {
                Some(size) if size != "64" && size != "128" => {
                    error.note("MLX5_CQE_SIZE must be 64 or 128")
                }
                // A context that found no UAR page opens all the same.
                _ if error.raw_os_error() == Some(libc::EINVAL) => {
                    self.device.blame_uar_pages("make a CQ", error)
                }
                _ => error,
            }
        })?;
        self.assemble(raw, CqSpace::new(entries, self.accounting), CqSpace::BATCH)
    }

    /// Adopts an application's `struct ibv_cq *`, and never destroys it. On the direct path the
    /// driver keeps back one entry in 64, and at most 64, for a poll's batch. To sleep on the CQ,
    /// adopt its channel too.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the CQ belongs to another context or
    ///   channel, or has fewer than two entries.
    /// - [`WrongState`](crate::ErrorKind::WrongState) if the CQ holds completions that have not
    ///   been polled.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device or the back end lacks a
    ///   feature that the builder asks for.
    ///
    /// # Safety
    /// No request that was posted through verbs may still complete in the CQ, and each event that was
    /// taken for it must have been acknowledged. It may be compressed only if this builder says so
    /// too. From now on only this crate may poll or arm it, and post to the queues that complete in
    /// it. The CQ must stay alive until the result and those queues have been dropped, and can then
    /// only be destroyed.
    pub unsafe fn adopt(self, cq: NonNull<c_void>) -> Result<CompletionQueue> {
        self.check_features()?;
        if self.timestamps && self.device.direct().is_none() {
            let why = "on verbs, only a CQ that this crate makes can have them";
            return Err(Feature::Timestamps.refusal(&self.device, why));
        }
        // SAFETY: passed on to the caller.
        let raw =
            unsafe { Cq::adopt(self.device.context().clone(), self.raw_channel()?, cq.cast()) };
        let raw = raw.ok_or_else(|| {
            Error::invalid("the CQ belongs to another context or channel: adopt those first")
        })?;
        let total = raw.entries().min(MAX_ENTRIES);
        // A provider frees an entry before it returns the work completion.
        let is_direct = self.device.direct().is_some();
        let batch = if is_direct { CqSpace::adopted_batch(total) } else { 0 };
        if total <= batch {
            return Err(Error::invalid(
                "the CQ is too small to adopt: it needs at least two entries",
            ));
        }
        let mut space = CqSpace::new(total - batch, self.accounting);
        space.adopted = is_direct;
        self.assemble(raw, space, batch)
    }

    fn check_features(&self) -> Result<()> {
        if self.compressed && (self.timestamps || self.cqe_size == Some(128)) {
            return Err(Error::invalid(
                "a compressed CQ can have neither timestamps nor 128-byte CQEs: leave one out",
            ));
        }
        match (self.compressed, self.timestamps) {
            (true, _) => self.device.offers(Feature::CqeCompression),
            (_, true) => self.device.offers(Feature::Timestamps),
            _ => Ok(()),
        }
    }

    fn raw_channel(&self) -> Result<Option<Arc<Channel>>> {
        match &self.channel {
            Some(channel) if !Arc::ptr_eq(&channel.raw.context, self.device.context()) => {
                Err(Error::invalid("the channel belongs to another device than the CQ"))
            }
            channel => Ok(channel.as_ref().map(|channel| channel.raw.clone())),
        }
    }

    fn assemble(&self, raw: Cq, space: CqSpace, batch: u32) -> Result<CompletionQueue> {
        let raw = Arc::new(raw);
        let (source, record, direct) = match self.device.direct() {
            Some(mlx5) => {
                let (ring, record, direct) = export(mlx5, &raw)?;
                let source = Source::Ring {
                    ring,
                    is_compressed: self.compressed,
                    _memory: Box::new(raw.clone()),
                };
                (source, Some(record), Some(direct))
            }
            None => (Source::Verbs(VerbsCq::new(raw.clone()).into()), None, None),
        };
        let clock = self.timestamps.then(|| Clock::new(&self.device, raw.stamps)).transpose();
        let clock = clock.map_err(|error| {
            Feature::Timestamps
                .refusal(&self.device, format_args!("its clock cannot be read: {error}"))
        })?;
        let number = direct.as_ref().map_or(0, |direct| direct.cqn);
        let sleeper = self.channel.as_ref().map(|channel| channel.notifier.clone());
        let shared = Arc::new(CqShared::new(source, space, sleeper));
        let mut poller = Poller::new(shared.clone(), record, batch, clock);
        if let Some(polled @ 1..) = record.map(DoorbellRecord::load) {
            poller.start_at(polled.into());
        }
        Ok(CompletionQueue {
            poller,
            arming: self.channel.clone().map(|channel| Arming::new(channel, &raw, direct)),
            handle: CqHandle { shared, raw, device: self.device.clone(), number },
        })
    }
}

fn export(mlx5: &Mlx5, raw: &Cq) -> Result<(CqRing, DoorbellRecord, DirectArming)> {
    let cq = raw.export(mlx5).map_err(|error| Error::os("export a CQ", error))?;
    // SAFETY: libmlx5 keeps all this alive with the CQ, which its queues hold, and leaves it to
    // us now that it is exported.
    let views = || unsafe {
        let arming = DirectArming {
            record: DoorbellRecord::new(cq.dbrec, DBREC_CQ_ARM)?,
            register: ArmRegister::new(NonNull::new(cq.cq_uar)?),
            cqn: cq.cqn,
        };
        let ring = CqRing::new(cq.buf, cq.cqe_cnt, cq.cqe_size)
            .filter(|ring| ring.entries() > raw.entries())?;
        Some((ring, DoorbellRecord::new(cq.dbrec, DBREC_CQ_CONSUMER)?, arming))
    };
    let (ring, record, arming) = views().ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, "libmlx5 exported a CQ of unknown layout: use verbs")
    })?;
    if ring.is_ready(record.load().into()) {
        let message = "the CQ holds completions: poll them through verbs, and then adopt it";
        return Err(Error::new(ErrorKind::WrongState, message));
    }
    // SAFETY: the ring is empty, and no request is outstanding. libmlx5 initialises the entries with
    // the owner bit of the first pass.
    unsafe { ring.invalidate(0, ring.entries() as usize) };
    Ok((ring, record, arming))
}
