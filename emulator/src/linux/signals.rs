//! Catching signals, to pass them on.

use nix::sys::signal::Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::Signal;

/// While this lives, the calling thread and those it starts read these signals from `fd`.
pub(super) struct Signals {
    pub fd: SignalFd,
    pub old_mask: SigSet,
}

impl Signals {
    pub(super) fn catch() -> nix::Result<Self> {
        let mask = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD]);
        let fd = SignalFd::with_flags(&mask, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { fd, old_mask: mask.thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    /// The next signal, and whether a process sent it rather than the terminal.
    pub(super) fn next(&self) -> Option<(Signal, bool)> {
        let mut signals = std::iter::from_fn(|| self.fd.read_signal().ok()?);
        // Each stop of a traced process raises one, and concerns its tracer alone.
        let stop = (SIGCHLD as u32, libc::CLD_TRAPPED);
        let info = signals.find(|info| (info.ssi_signo, info.ssi_code) != stop)?;
        Some((Signal::from_named_raw(info.ssi_signo as i32)?, info.ssi_code <= 0))
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        while self.next().is_some() {}
        let _ = self.old_mask.thread_set_mask();
    }
}
