//! Catching signals, to pass them on.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

use super::sys::check;

const CAUGHT: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::CHILD,
];

/// While this lives, the calling thread and those it starts take these signals from a descriptor.
pub(super) struct Signals {
    fd: OwnedFd,
    old_mask: libc::sigset_t,
}

fn set_mask(mask: &libc::sigset_t) {
    // SAFETY: `mask` is a valid set, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, std::ptr::null_mut()) };
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        // SAFETY: all zeros is a valid set, and nothing else owns the new descriptor.
        unsafe {
            let (mut mask, mut old_mask) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sigemptyset(&mut mask);
            CAUGHT.iter().for_each(|signal| _ = libc::sigaddset(&mut mask, signal.as_raw()));
            let fd = check(libc::signalfd(-1, &mask, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
            libc::pthread_sigmask(libc::SIG_BLOCK, &mask, &mut old_mask);
            Ok(Self { fd: OwnedFd::from_raw_fd(fd as i32), old_mask })
        }
    }

    /// Keeps a child from inheriting our mask.
    pub(super) fn spare(&self, command: &mut Command) {
        let mask = self.old_mask;
        // SAFETY: `pthread_sigmask` is async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                set_mask(&mask);
                Ok(())
            })
        };
    }

    /// The next signal, and whether a process sent it rather than the terminal.
    pub(super) fn next(&self) -> Option<(Signal, bool)> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.fd, &mut info).ok()?;
        let field = |offset: usize| info[offset..].first_chunk().copied().map(i32::from_ne_bytes);
        let signal = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_signo))?;
        let code = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_code))?;
        Some((Signal::from_named_raw(signal)?, code <= 0))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        while self.next().is_some() {}
        set_mask(&self.old_mask);
    }
}
