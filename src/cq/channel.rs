//! Sleeping until a CQ has completions.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use mlx5_hwdefs::doorbell::Arm;

use super::CompletionQueue;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::hw::{ArmRegister, DoorbellRecord};
use crate::sys::os::Notifier;
use crate::sys::{Channel, Cq, os};
use crate::util::{Deadline, lock};

/// The completions that raise an event on an armed CQ: `solicited_only` of `ibv_req_notify_cq`.
#[doc(alias = "solicited_only")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WakeOn {
    /// Any completion raises the event.
    #[default]
    Any,
    /// Only a failure, or the receive of a message that was sent
    /// [solicited](crate::Request::solicited), raises the event.
    Solicited,
}

/// The time-out, spinning time and wake-up condition of a [`CompletionChannel::wait`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Wait {
    timeout: Duration,
    spin: Duration,
    wake_on: WakeOn,
}

impl Wait {
    /// Returns a wait that sleeps at once, and gives up after `timeout`.
    pub const fn up_to(timeout: Duration) -> Self {
        Self { timeout, spin: Duration::ZERO, wake_on: WakeOn::Any }
    }

    /// Sets how much of the time-out is spent spinning before the thread sleeps. Default none.
    pub const fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// Sets which completions end the sleep. Default [`WakeOn::Any`].
    pub const fn wake_on(self, wake_on: WakeOn) -> Self {
        Self { wake_on, ..self }
    }
}

/// A completion channel (`struct ibv_comp_channel`), on which one thread sleeps until any of its
/// CQs has a completion.
///
/// [`wait`](Self::wait) arms, sleeps and acknowledges. For an event loop of your own, watch the
/// descriptor for reading. When the descriptor is readable, [`acknowledge`](Self::acknowledge);
/// then poll and [`arm`](CompletionQueue::arm) each CQ until arming returns `true`.
///
/// ```
/// use std::time::Duration;
/// use mlx5_direct::Wait;
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// let mut channel = device.completion_channel()?;
/// let mut cq = device.cq_builder().channel(&channel).build(256)?;
/// let mut qp = pd.rc(&cq).build()?;
/// qp.connect(&qp.address())?;
///
/// qp.nop().signaled(7).post()?;
/// qp.ring();
/// assert!(channel.wait(&mut [&mut cq], Wait::up_to(Duration::from_secs(30)))?);
/// cq.poll(|completion| assert_eq!(completion.id(), 7));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_comp_channel"))]
#[derive(Debug)]
pub struct CompletionChannel(Arc<Listener>);

pub(super) struct Listener {
    pub(super) raw: Arc<Channel>,
    /// Also wakes for completions that the driver makes itself, when a queue is stopped.
    pub(super) notifier: Arc<Notifier>,
    /// The number of events taken so far, by the address of the CQ.
    events: Mutex<HashMap<usize, Arc<AtomicU64>>>,
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.notifier.as_fd().fmt(f)
    }
}

impl Device {
    /// Creates a completion channel, as `ibv_create_comp_channel` does.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the kernel refuses, as when the process is out of file
    /// descriptors.
    #[doc(alias("ibv_create_comp_channel"))]
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        CompletionChannel::new(Channel::new(self.context().clone()))
    }

    /// Adopts an application's `struct ibv_comp_channel *`, makes its descriptor non-blocking, and
    /// never destroys it.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the descriptor cannot be made non-blocking or be watched.
    ///
    /// # Safety
    /// The channel must belong to this device, and stay alive until the result and its CQs have
    /// been dropped. Only this crate may take events from it.
    #[allow(unsafe_code)]
    pub unsafe fn adopt_completion_channel(
        &self,
        channel: NonNull<c_void>,
    ) -> Result<CompletionChannel> {
        // SAFETY: passed on to the caller.
        CompletionChannel::new(Ok(unsafe {
            Channel::adopt(self.context().clone(), channel.cast())
        }))
    }
}

impl CompletionChannel {
    fn new(raw: io::Result<Channel>) -> Result<Self> {
        let listener = raw.and_then(|raw| {
            let notifier = Arc::new(Notifier::new(raw.fd())?);
            Ok(Listener { raw: Arc::new(raw), notifier, events: Mutex::default() })
        });
        Ok(Self(Arc::new(listener.map_err(|error| Error::os("make a completion channel", error))?)))
    }

    pub(super) fn listener(&self) -> &Arc<Listener> {
        &self.0
    }

    /// Takes every event that has arrived, as `ibv_get_cq_event` and `ibv_ack_cq_events` do,
    /// without waiting. A CQ that fired must be armed again.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the channel's descriptor cannot be read.
    #[doc(alias("ibv_get_cq_event", "ibv_ack_cq_events"))]
    pub fn acknowledge(&mut self) -> Result<()> {
        self.0.notifier.clear();
        while let Some(cq) =
            self.0.raw.next_event().map_err(|error| Error::os("read a completion event", error))?
        {
            if let Some(events) = lock(&self.0.events).get(&cq) {
                events.fetch_add(1, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    /// Waits until one of `cqs` has something to poll, and returns `false` if the time ran out
    /// first.
    ///
    /// The CQE may be one that only frees slots, so a poll can still yield no completion. If the
    /// device fails, the wait ends with an error: abort or drop the QPs to get their buffers back.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a CQ was not built on this channel.
    /// - [`Failed`](crate::ErrorKind::Failed) if the device has failed or been removed.
    /// - [`Os`](crate::ErrorKind::Os) if arming or sleeping fails.
    pub fn wait(&mut self, cqs: &mut [&mut CompletionQueue], wait: Wait) -> Result<bool> {
        let is_ours = |cq: &&mut CompletionQueue| {
            cq.arming.as_ref().is_some_and(|a| Arc::ptr_eq(&a.listener, &self.0))
        };
        if !cqs.iter().all(is_ours) {
            return Err(Error::invalid("a CQ is not on this channel: build it with channel()"));
        }
        let (deadline, spin) =
            (Deadline::after(wait.timeout), Deadline::after(wait.spin.min(wait.timeout)));
        loop {
            if cqs.iter_mut().any(|cq| cq.poller.is_ready()) {
                return Ok(true);
            }
            if spin.left().is_some() {
                std::hint::spin_loop();
                continue;
            }
            let Some(left) = deadline.left() else { return Ok(false) };
            self.acknowledge()?;
            for cq in cqs.iter_mut() {
                if !cq.arm(wait.wake_on)? {
                    return Ok(true);
                }
            }
            os::sleep_on(self.as_fd(), left.min(Device::CHECK_INTERVAL))
                .map_err(|error| Error::os("wait for a completion", error))?;
            if !cqs.iter_mut().any(|cq| cq.poller.is_ready()) {
                cqs.first().map_or(Ok(()), |cq| cq.handle.device.check())?;
            }
        }
    }

    /// Returns the `struct ibv_comp_channel *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.as_ptr().cast()
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.notifier.as_fd()
    }
}

impl AsRawFd for CompletionChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// What arms an exported CQ. `ibv_req_notify_cq` would use libmlx5's consumer index, which stays at
/// 0.
pub(super) struct DirectArming {
    pub(super) record: DoorbellRecord,
    pub(super) register: ArmRegister,
    pub(super) cqn: u32,
}

/// A CQ's side of its channel.
pub(super) struct Arming {
    listener: Arc<Listener>,
    cq: usize,
    events: Arc<AtomicU64>,
    direct: Option<DirectArming>,
}

impl Arming {
    pub(super) fn new(listener: Arc<Listener>, cq: &Cq, direct: Option<DirectArming>) -> Self {
        // An arming carries the number of events so far, and an adopted CQ may have had some.
        let (cq, events) = (cq.as_ptr().addr(), Arc::new(AtomicU64::new(cq.events().into())));
        lock(&listener.events).insert(cq, events.clone());
        Self { listener, cq, events, direct }
    }

    pub(super) fn events(&self) -> u64 {
        self.events.load(Ordering::Relaxed)
    }
}

impl Drop for Arming {
    fn drop(&mut self) {
        lock(&self.listener.events).remove(&self.cq);
    }
}

impl CompletionQueue {
    /// Asks for one event on the CQ's channel, as `ibv_req_notify_cq` does, and returns whether it
    /// is safe to sleep. `false` means that there is something to poll already, for which no event
    /// may come.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the CQ has no channel, and
    /// [`Os`](crate::ErrorKind::Os) if the provider refuses to arm it.
    #[doc(alias("ibv_req_notify_cq"))]
    pub fn arm(&mut self, wake_on: WakeOn) -> Result<bool> {
        let arming = self
            .arming
            .as_ref()
            .ok_or_else(|| Error::invalid("the CQ has no channel: build it with channel()"))?;
        let solicited_only = wake_on == WakeOn::Solicited;
        match &arming.direct {
            Some(DirectArming { record, register, cqn }) => {
                let arm = Arm {
                    sequence: arming.events() as u8,
                    solicited_only,
                    index: self.poller.consumed() as u32,
                    cqn: *cqn,
                };
                record.publish(arm.record());
                register.arm(arm);
            }
            None => self
                .handle
                .raw
                .request_event(solicited_only)
                .map_err(|error| Error::os("arm a CQ", error))?,
        }
        // The check below must not be reordered before the arming, or a CQE between the two would
        // wake nobody.
        std::sync::atomic::fence(Ordering::SeqCst);
        Ok(!self.poller.is_ready())
    }
}
