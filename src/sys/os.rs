//! The few system calls that the standard library lacks.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use crate::error::{Error, ErrorKind};

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Returns whether a non-blocking read found data.
pub(super) fn ready(read: io::Result<()>) -> io::Result<bool> {
    match read {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
        {
            Ok(false)
        }
        read => read.map(|()| true),
    }
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: plain system calls on a live descriptor.
    unsafe {
        let flags = check(libc::fcntl(fd.as_raw_fd(), libc::F_GETFL))?;
        check(libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, flags | libc::O_NONBLOCK)).map(drop)
    }
}

/// Fails if `count` more files cannot be open at once.
pub(crate) fn spare_descriptors(count: usize) -> io::Result<()> {
    match (0..count).map(|_| File::open("/")).collect::<io::Result<Vec<_>>>() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

pub(crate) fn page_size() -> usize {
    // SAFETY: the call has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Error {
    /// As [`Error::os`], for a call that pins about `bytes` of memory.
    pub(crate) fn pinning(action: impl Display, bytes: usize, error: io::Error) -> Self {
        let error = Self::os(action, error);
        // A limit of zero causes EPERM.
        if !matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) {
            return error;
        }
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is writable.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
        let limit = match limit.rlim_cur {
            libc::RLIM_INFINITY => {
                "unlimited, so the host or the device is out of resources".into()
            }
            limit => format!(
                "{limit} bytes for the whole process: raise it with `ulimit -l`, or LimitMEMLOCK= \
                 in a systemd unit"
            ),
        };
        let note =
            format!("it needs {bytes} bytes of locked memory, and RLIMIT_MEMLOCK is {limit}");
        error.note(note).with_kind(ErrorKind::OutOfMemory)
    }
}

/// A descriptor that is readable when a device's event descriptor is, or after [`Self::wake`].
pub(crate) struct Notifier {
    epoll: OwnedFd,
    eventfd: File,
}

impl Notifier {
    /// Watches `events`, and makes that descriptor non-blocking.
    pub(crate) fn new(events: BorrowedFd<'_>) -> io::Result<Self> {
        set_nonblocking(events)?;
        // SAFETY: plain system calls on live descriptors; each new descriptor gets one owner.
        unsafe {
            let epoll = OwnedFd::from_raw_fd(check(libc::epoll_create1(libc::EPOLL_CLOEXEC))?);
            let eventfd =
                File::from_raw_fd(check(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK))?);
            for fd in [events.as_raw_fd(), eventfd.as_raw_fd()] {
                let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
                check(libc::epoll_ctl(epoll.as_raw_fd(), libc::EPOLL_CTL_ADD, fd, &mut event))?;
            }
            Ok(Self { epoll, eventfd })
        }
    }

    pub(crate) fn wake(&self) {
        // The write fails only when the counter is full, and then the descriptor is readable.
        let _ = (&self.eventfd).write(&1u64.to_ne_bytes());
    }

    /// Undoes [`Self::wake`].
    pub(crate) fn clear(&self) {
        // The read fails only when there is nothing to clear.
        let _ = (&self.eventfd).read(&mut [0; 8]);
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Sleeps until `fd` is readable, a signal arrives or `timeout` passes.
pub(crate) fn sleep_on(fd: BorrowedFd<'_>, timeout: Duration) -> io::Result<()> {
    let mut fd = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let tv_sec = timeout.as_secs().min(i32::MAX as u64).cast_signed();
    let timeout = libc::timespec { tv_sec, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: both pointers are to live locals.
    ready(check(unsafe { libc::ppoll(&mut fd, 1, &timeout, std::ptr::null()) }).map(drop)).map(drop)
}
