//! The opt-in thread that makes progress while the application computes.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io, mem, panic, process};

use super::Worker;
use crate::error::{Error, ErrorKind, Result};

/// How long the thread sleeps when the application has been making progress itself.
const BACK_OFF: Duration = Duration::from_millis(1);
/// The thread's longest sleep. The application may meanwhile start a timer, or take the CQ event.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// A worker together with the state that its handler needs, for a [`ProgressThread`] to drive.
pub trait Progress: Send + 'static {
    /// Returns the worker that the thread drives.
    fn worker(&mut self) -> &mut Worker;

    /// Calls [`Worker::progress`] or [`Worker::serve`], and returns 0 if nothing happened.
    fn progress(&mut self) -> usize;
}

/// A bare worker is [served](Worker::serve), and its events wait for the application.
impl Progress for Worker {
    fn worker(&mut self) -> &mut Worker {
        self
    }

    fn progress(&mut self) -> usize {
        self.serve()
    }
}

/// A thread that makes progress whenever the application does not, and otherwise sleeps on the
/// completion channel. Dropping it stops the thread.
///
/// ```
/// use mlx5_transport::links::{ProgressThread, Worker};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// let pd = mlx5_direct::Device::open_default()?.protection_domain()?;
/// let thread = ProgressThread::spawn(Worker::builder().build(&pd)?)?;
/// let address = thread.lock().address();
/// // Peers can connect, put and get while this thread computes.
/// assert_eq!(thread.stop().address(), address);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ProgressThread<T> {
    state: Arc<Mutex<T>>,
    thread: Stopper,
}

/// Ignores poisoning, because a handler that panics leaves the worker consistent.
fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Stopper {
    stop: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
    process: u32,
}

impl Stopper {
    fn join(&mut self) -> thread::Result<()> {
        self.stop.store(true, Ordering::Relaxed);
        self.handle.take().map_or(Ok(()), JoinHandle::join)
    }
}

impl Drop for Stopper {
    fn drop(&mut self) {
        // A forked child has the handle, but not the thread.
        if self.process != process::id() {
            return mem::forget(self.handle.take());
        }
        // The thread has printed its panic.
        let _ = self.join();
    }
}

impl<T: Progress> ProgressThread<T> {
    /// Starts a thread that drives `state`.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the thread or its file descriptor cannot be created.
    pub fn spawn(mut state: T) -> Result<Self> {
        let failed = |error: io::Error| {
            Error::new(ErrorKind::Os, format!("cannot start a progress thread: {error}"))
        };
        let channel =
            state.worker().core.queues.channel.as_fd().try_clone_to_owned().map_err(failed)?;
        let (state, stop) = (Arc::new(Mutex::new(state)), Arc::<AtomicBool>::default());
        let handle = thread::Builder::new().name("mlx5-progress".into()).spawn({
            let (state, stop) = (state.clone(), stop.clone());
            move || run(&state, &stop, &channel)
        });
        let handle = Some(handle.map_err(failed)?);
        Ok(Self { state, thread: Stopper { stop, handle, process: process::id() } })
    }

    /// Locks the state. The thread can do nothing meanwhile, so drop the guard before computing.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.state)
    }

    /// Stops the thread, and returns the state.
    ///
    /// # Panics
    /// If [`Progress::progress`] panicked on the thread.
    pub fn stop(mut self) -> T {
        self.thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
        let state = Arc::into_inner(self.state).expect("the thread has ended");
        state.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> fmt::Debug for ProgressThread<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgressThread").finish_non_exhaustive()
    }
}

fn run<T: Progress>(shared: &Mutex<T>, stop: &AtomicBool, channel: &OwnedFd) {
    let mut calls = 0;
    while !stop.load(Ordering::Relaxed) {
        let mut state = lock(shared);
        let is_needed = state.worker().core.calls == calls;
        let sleep = is_needed.then(|| match state.progress() {
            0 => state.worker().arm().ok(),
            _ => Some(Duration::ZERO),
        });
        calls = state.worker().core.calls;
        drop(state);
        match sleep.flatten() {
            Some(Duration::ZERO) => thread::yield_now(),
            Some(sleep) => sleep_on(channel, sleep.min(LONGEST_SLEEP)),
            None => thread::sleep(BACK_OFF),
        }
    }
}

/// Waits for `fd` to be readable. Errors are ignored, because the caller polls again anyway.
#[allow(unsafe_code)]
fn sleep_on(fd: &OwnedFd, timeout: Duration) {
    let mut fd = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live entry.
    unsafe { libc::poll(&mut fd, 1, timeout.as_micros().div_ceil(1000) as libc::c_int) };
}
