//! Waits with a time-out.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{hint, io, thread};

use anyhow::{Result, ensure};
use mlx5_direct::{CompletionChannel, CompletionQueue, CqBuilder, Device, Wait};

/// A card answers well within this time, so a poller spins until then.
const SPIN: Duration = Duration::from_micros(50);
/// After this time the emulator is not running, and a yield only loses our time slice.
const YIELD: Duration = Duration::from_micros(200);
const SLEEP: Duration = Duration::from_micros(20);
/// The longest sleep on a completion channel, after which the caller can check on its peer.
const EVENT_SLEEP: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("the device had not finished after {0:?}")]
pub(crate) struct TimedOut(pub(crate) Duration);

/// The time-out of a polling loop, and its back-off.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    start: Instant,
    pub(crate) timeout: Duration,
    /// The emulator may need the CPU that a poller would spin on.
    emulated: bool,
}

impl Deadline {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout, emulated: mlx5_emulator::is_emulated() }
    }

    pub(crate) fn restart(&mut self) {
        self.start = Instant::now();
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Returns the time that is left, if there is any.
    pub(crate) fn left(&self) -> Option<Duration> {
        self.timeout.checked_sub(self.elapsed()).filter(|left| !left.is_zero())
    }

    /// Backs off after an empty poll. Returns `false` once the time is up.
    fn back_off(&self) -> bool {
        match self.elapsed() {
            waited if waited >= self.timeout => return false,
            waited if waited < SPIN && !self.emulated => hint::spin_loop(),
            waited if waited < YIELD || !self.emulated => thread::yield_now(),
            _ => thread::sleep(SLEEP),
        }
        true
    }

    /// Calls `poll` until it returns a value.
    pub(crate) fn until<V>(self, mut poll: impl FnMut() -> Result<Option<V>>) -> Result<V> {
        loop {
            if let Some(found) = poll()? {
                return Ok(found);
            }
            ensure!(self.back_off(), TimedOut(self.timeout));
        }
    }

    /// Like [`until`](Self::until), but returns `None` if `poll` has found nothing after `time`.
    pub(crate) fn poll_for<V>(
        self,
        time: Duration,
        mut poll: impl FnMut() -> Result<Option<V>>,
    ) -> Result<Option<V>> {
        let start = Instant::now();
        self.until(|| {
            let is_last = start.elapsed() > time;
            Ok(poll()?.map(Some).or(is_last.then_some(None)))
        })
    }
}

/// Waits for completions: by polling, or under `-e` by sleeping on a completion channel.
pub(crate) struct Waiter {
    pub(crate) deadline: Deadline,
    pub(crate) channel: Option<CompletionChannel>,
}

impl Waiter {
    /// Starts a CQ whose completions wake this waiter.
    pub(crate) fn cq_builder(&self, device: &Device) -> CqBuilder {
        self.channel.iter().fold(device.cq_builder(), CqBuilder::channel)
    }

    /// Waits a while after an empty poll of `cqs`. Returns `false` once the time is up.
    pub(crate) fn idle(&mut self, cqs: &mut [&mut CompletionQueue]) -> Result<bool> {
        let Some(channel) = &mut self.channel else { return Ok(self.deadline.back_off()) };
        let Some(left) = self.deadline.left() else { return Ok(false) };
        channel.wait(cqs, Wait::up_to(left.min(EVENT_SLEEP)))?;
        Ok(true)
    }
}

/// Runs a blocking call on a thread. After `timeout`, the thread is left to end with the process.
pub(crate) fn with_timeout<T: Send + 'static>(
    timeout: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(call()).ok())?;
    receiver.recv_timeout(timeout).unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}
