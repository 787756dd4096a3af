//! Local copies, done by the NIC.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, thread};

use mlx5_direct::{
    Access, CompletionQueue, Memory, Opaque, PostError, ProtectionDomain, QpState, QueuePair, Rc,
    Region, RemoteRegion, Route, Shared, Sink,
};

use crate::error::{Error, ErrorKind, Result};
use crate::wait::Deadline;

/// The WQEs that can be outstanding, and the completion objects that are kept.
const DEPTH: usize = 256;
const STAGING: usize = 256 << 10;
/// How long a full queue may go without a completion.
const STALL: Duration = Duration::from_secs(30);
/// The `wr_id` of a copy's last WQE.
const LAST: u64 = 1;

/// A kind of [`Region`] that a copy can write: [`Shared`] or [`Opaque`].
pub trait Writable: sealed::Writable {}

mod sealed {
    use super::*;

    pub trait Writable: Sized {
        fn sink(region: &Region<Self>, range: Range<usize>) -> Result<Sink<'_>, PostError>;
    }
}

macro_rules! writable {
    ($($kind:ty),+) => {$(
        impl Writable for $kind {}

        impl sealed::Writable for $kind {
            fn sink(region: &Region<Self>, range: Range<usize>) -> Result<Sink<'_>, PostError> {
                region.sink(range)
            }
        }
    )+};
}

writable!(Shared, Opaque);

/// The RDMA operation that does a copy, which depends on the regions' access flags.
#[derive(Clone, Copy)]
enum Path {
    Write,
    Read,
    Staged(RemoteRegion),
}

type Outcome = Arc<OnceLock<Result<()>>>;

/// The completion object of a copy. Dropping it returns it to the pool, and the copy goes on.
#[derive(Clone, Debug)]
pub struct Copying(Outcome);

impl Copying {
    /// Returns the copy's result, once [`Copier::progress`] has seen it end. Any thread may call
    /// this.
    pub fn result(&self) -> Option<Result<()>> {
        self.0.get().cloned()
    }
}

/// Copies between the regions of one protection domain, through an RC QP that is its own peer.
///
/// The CPU touches neither region, so either can be a dma-buf. It needs no [`Job`](super::Job).
///
/// ```
/// use mlx5_direct::{Access, Device, Memory};
/// use mlx5_transport::job::Copier;
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// let pd = Device::open_default()?.protection_domain()?;
/// let from = pd.frozen(7u64.to_ne_bytes().to_vec(), Access::empty())?;
/// let to = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_WRITE)?;
///
/// let mut copier = Copier::new(&pd)?;
/// let copying = copier.copy(&from, 0..8, &to, 64)?;
/// copier.wait(&copying, std::time::Duration::from_secs(30))?;
/// assert_eq!(to.load_acquire(64)?, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Copier {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair<Rc>,
    max_message: usize,
    /// Used when neither region allows the remote access that a copy needs. Created on first use.
    staging: Option<Region<Shared>>,
    /// The running copies, in the order of posting, which is also that of completion.
    running: VecDeque<Outcome>,
    /// Objects of ended copies, which their holders may not have dropped yet.
    pool: VecDeque<Outcome>,
}

impl Copier {
    /// Creates a copier on the device's first active port.
    ///
    /// # Errors
    /// The driver's error if the copier's CQ or QP cannot be created or connected.
    pub fn new(pd: &ProtectionDomain) -> Result<Self> {
        Self::with_route(pd, Route::new())
    }

    /// Creates a copier on the port and GID of `route`.
    ///
    /// # Errors
    /// The driver's error if the copier's CQ or QP cannot be created or connected.
    pub fn with_route(pd: &ProtectionDomain, route: Route) -> Result<Self> {
        let cq = pd.device().completion_queue(DEPTH)?;
        let mut qp =
            pd.rc(&cq).send_depth(DEPTH).recv_depth(0).max_inline(0).route(route).build()?;
        qp.connect(&qp.address())?;
        let limits = pd.device().ports()?.into_iter().map(|port| port.max_message as usize);
        let max_message = limits.filter(|&max| max > 0).fold(1 << 30, usize::min);
        let (running, pool) = (VecDeque::with_capacity(DEPTH), VecDeque::with_capacity(DEPTH));
        Ok(Self { pd: pd.clone(), cq, qp, max_message, staging: None, running, pool })
    }

    /// Starts to copy `range` of `from` to `offset` in `to`. Copies that are running at the same
    /// time are not ordered. Either region may be dropped meanwhile.
    ///
    /// The bytes cross the NIC once if `to` has [`Access::REMOTE_WRITE`] or `from` has
    /// [`Access::REMOTE_READ`], and otherwise twice. The call waits only while 256 WQEs are
    /// outstanding.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a range is outside its region, the
    /// ranges overlap, or a region belongs to another PD. [`TimedOut`](crate::ErrorKind::TimedOut)
    /// or [`Device`](crate::ErrorKind::Device) if the NIC stalls or fails.
    pub fn copy<F, T: Writable>(
        &mut self,
        from: &Region<F>,
        range: Range<usize>,
        to: &Region<T>,
        offset: usize,
    ) -> Result<Copying> {
        let target = offset..offset.saturating_add(range.len());
        self.check(from, &range, "source")?;
        self.check(to, &target, "destination")?;
        if from.as_raw() == to.as_raw() && range.start < target.end && target.start < range.end {
            return Err(Error::invalid(format_args!(
                "the source {range:?} and the destination {target:?} overlap: copy by way of a third range"
            )));
        }
        self.recover()?;
        let path = match to.access().contains(Access::REMOTE_WRITE) {
            true => Path::Write,
            false if from.access().contains(Access::REMOTE_READ) => Path::Read,
            false => Path::Staged(self.staging()?),
        };

        let outcome = self.fresh_outcome();
        if range.is_empty() {
            let _ = outcome.set(Ok(()));
            self.pool.push_back(outcome.clone());
        } else {
            if let Err(error) = self.post(path, from, range, to, offset) {
                // Stop the QP, so that a copy which is reported as failed writes nothing more.
                let cause = self.qp.check().map_or_else(Error::from, |()| error);
                self.qp.abort()?;
                return Err(cause);
            }
            self.qp.ring();
            self.running.push_back(outcome.clone());
        }
        Ok(Copying(outcome))
    }

    /// Records the copies that have ended, and returns their number. It never waits.
    pub fn progress(&mut self) -> usize {
        let before = self.running.len();
        self.cq.poll(|completion| {
            let ended = (completion.id() == LAST).then(|| self.running.pop_front());
            let Some(outcome) = ended.flatten() else { return };
            // Most failures are flushes, and the QP knows what caused them.
            let result = completion.result().map(drop).or_else(|failure| {
                self.qp.check()?;
                Err(Error::new(ErrorKind::Device, failure))
            });
            let _ = outcome.set(result);
            if self.pool.len() < DEPTH {
                self.pool.push_back(outcome);
            }
        });
        before - self.running.len()
    }

    /// Makes progress, and returns whether the copy has ended. It never waits.
    ///
    /// # Errors
    /// [`Device`](crate::ErrorKind::Device) if the copy has failed.
    pub fn test(&mut self, copying: &Copying) -> Result<bool> {
        self.progress();
        copying.result().transpose().map(|ended| ended.is_some())
    }

    /// Waits for the copy to end.
    ///
    /// # Errors
    /// [`Device`](crate::ErrorKind::Device) if the copy has failed, and
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`, when the copy is still running.
    pub fn wait(&mut self, copying: &Copying, timeout: Duration) -> Result<()> {
        self.progress_until(timeout, |_| copying.0.get().is_some())?;
        self.test(copying).map(drop)
    }

    fn check<K>(&self, region: &Region<K>, range: &Range<usize>, role: &str) -> Result<()> {
        if !self.pd.owns(region) {
            return Err(Error::invalid(format_args!(
                "the {role} belongs to another protection domain: register it in the copier's too"
            )));
        }
        if range.start > range.end || range.end > region.len() {
            let message =
                format!("bytes {range:?} are outside the {role}, which has {}", region.len());
            return Err(Error::invalid(message));
        }
        Ok(())
    }

    fn staging(&mut self) -> Result<RemoteRegion> {
        if let Some(staging) = &self.staging {
            return Ok(staging.remote());
        }
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        Ok(self.staging.insert(self.pd.shared(Memory::zeroed(STAGING)?, access)?).remote())
    }

    fn post<F, T: Writable>(
        &mut self,
        path: Path,
        from: &Region<F>,
        range: Range<usize>,
        to: &Region<T>,
        offset: usize,
    ) -> Result<()> {
        let step = match path {
            Path::Staged(_) => STAGING.min(self.max_message),
            Path::Write | Path::Read => self.max_message,
        };
        for done in (0..range.len()).step_by(step) {
            if self.qp.send_free() < 2 {
                self.qp.ring();
                self.progress_until(STALL, |copier| copier.qp.send_free() >= 2)?;
            }
            let (start, at, len) =
                (range.start + done, offset + done, step.min(range.len() - done));
            let (slice, sink) = (from.slice(start..start + len)?, T::sink(to, at..at + len)?);
            let is_last = done + len == range.len();
            let by_rkey = match path {
                Path::Staged(staging) => {
                    // The fence keeps this WRITE from overwriting what the last READ has yet to
                    // fetch.
                    self.qp.write(staging).fence().gather(&[slice])?;
                    self.qp
                        .read(staging)
                        .signaled(if is_last { LAST } else { 0 })
                        .scatter(&[sink])?;
                    continue;
                }
                Path::Write => {
                    self.qp.write(to.remote().at(at as u64)).gather(&[slice])?;
                    to.slice(..0)?
                }
                Path::Read => {
                    self.qp.read(from.remote().at(start as u64)).scatter(&[sink])?;
                    from.slice(..0)?
                }
            };
            if is_last {
                // An rkey keeps no region registered, so an empty WRITE borrows that region too.
                self.qp.write(RemoteRegion::new(0, 0, 0)).signaled(LAST).gather(&[by_rkey])?;
            }
        }
        Ok(())
    }

    /// Makes a failed QP usable again, once the copies that failed with it have their results.
    fn recover(&mut self) -> Result<()> {
        if self.qp.state() != QpState::Ready {
            self.progress_until(STALL, |copier| copier.qp.send_outstanding() == 0)?;
            self.qp.reset()?;
            self.qp.connect(&self.qp.address())?;
        }
        Ok(())
    }

    fn fresh_outcome(&mut self) -> Outcome {
        // An object that is still held leaves the pool, and is freed by its holder.
        let unheld = self.pool.pop_front().and_then(|mut outcome| {
            Arc::get_mut(&mut outcome)?.take();
            Some(outcome)
        });
        unheld.unwrap_or_default()
    }

    fn progress_until(&mut self, timeout: Duration, done: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline = Deadline::after(timeout);
        loop {
            self.progress();
            if done(self) {
                return Ok(());
            }
            if deadline.left().is_none() {
                let message = format!("the NIC has not finished copying after {timeout:?}");
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            thread::yield_now();
        }
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Copier").field("running", &self.running.len()).finish_non_exhaustive()
    }
}
