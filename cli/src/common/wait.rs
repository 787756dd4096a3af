//! Bounded waits.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{hint, io, thread};

use mlx5_direct::{CompletionChannel, CompletionQueue, Wait};

/// A card answers well within this. A software device may need the very CPU that we spin on.
const SPIN: Duration = Duration::from_micros(50);
/// Past this the peer is not running, and yielding to whoever is only costs us our turn.
const YIELD: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(20);

/// Paces a polling loop, and ends it in time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    start: Instant,
    timeout: Duration,
    emulated: bool,
}

impl Patience {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout, emulated: mlx5_emulator::is_emulated() }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Starts the time-out anew.
    pub(crate) fn restart(&mut self) {
        self.start = Instant::now();
    }

    pub(crate) fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    /// The time that is left, if there is any.
    pub(crate) fn left(&self) -> Option<Duration> {
        self.timeout.checked_sub(self.start.elapsed()).filter(|left| !left.is_zero())
    }

    /// Lets a moment pass after a poll that found nothing. Gives `false` once the time is up.
    pub(crate) fn pause(&self) -> bool {
        match self.start.elapsed() {
            waited if waited >= self.timeout => return false,
            waited if waited < SPIN && !self.emulated => hint::spin_loop(),
            waited if waited < YIELD || !self.emulated => thread::yield_now(),
            _ => thread::sleep(NAP),
        }
        true
    }

    /// As [`pause`](Self::pause), but with a channel it sleeps until one of `cqs` has something.
    pub(crate) fn idle(
        &self,
        channel: Option<&mut CompletionChannel>,
        cqs: &mut [&mut CompletionQueue],
    ) -> mlx5_direct::Result<bool> {
        let Some(channel) = channel else { return Ok(self.pause()) };
        self.left().map_or(Ok(false), |left| channel.wait(cqs, Wait::up_to(left)))
    }
}

/// Bounds a call that has no time-out of its own. If it is late, it is left to end with the process.
pub(crate) fn within<T: Send + 'static>(
    timeout: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(call()).ok())?;
    receiver.recv_timeout(timeout).unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}
