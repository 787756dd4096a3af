//! Small wrappers of system calls, with all the `unsafe` that is not seccomp's.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::signal::SigSet;
use nix::unistd::ForkResult;
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, Signal};
use zerocopy::{FromBytes, IntoBytes};

use crate::nic::queue::uar::{UAR_BYTES, UarWords};

pub(super) fn errno(error: impl Into<io::Error>) -> Errno {
    Errno::from_io_error(&error.into()).unwrap_or(Errno::IO)
}

/// A number in the text of a `/proc/PID/status` file.
pub(super) fn status_field(status: &[u8], name: &str) -> Option<i32> {
    String::from_utf8_lossy(status)
        .lines()
        .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

/// Whether one of the host's interfaces has this address. Asking sends no packet.
pub(super) fn has_address(ip: IpAddr) -> bool {
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten();
    addresses.filter_map(|interface| interface.address).any(|address| match ip {
        IpAddr::V4(ip) => address.as_sockaddr_in().is_some_and(|address| address.ip() == ip),
        IpAddr::V6(ip) => address.as_sockaddr_in6().is_some_and(|address| address.ip() == ip),
    })
}

/// A value in a thread's memory.
pub(super) fn read_memory<T: FromBytes + IntoBytes>(tid: i32, addr: u64) -> Option<T> {
    let (memory, mut value) = (File::open(format!("/proc/{tid}/mem")).ok()?, T::new_zeroed());
    memory.read_exact_at(value.as_mut_bytes(), addr).ok().map(|()| value)
}

/// The flags with which one of a thread's descriptors is open.
pub(super) fn descriptor_flags(tid: i32, fd: i32) -> Option<i32> {
    let info = std::fs::read_to_string(format!("/proc/{tid}/fdinfo/{fd}")).ok()?;
    i32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8).ok()
}

/// A page of a device file, shared with a program.
pub(super) struct SharedPage(MmapRaw);

impl SharedPage {
    /// `file` must be sealed against shrinking, or the program could make an access fault.
    pub(super) fn map(file: &File, offset: u64) -> Result<Self> {
        assert!(offset.is_multiple_of(UAR_BYTES as u64));
        MmapOptions::new().offset(offset).len(UAR_BYTES).map_raw(file).map(Self).map_err(errno)
    }
}

impl std::ops::Deref for SharedPage {
    type Target = UarWords;

    fn deref(&self) -> &UarWords {
        // SAFETY: the page is aligned and mapped until drop, and atomics may change at any time.
        unsafe { &*self.0.as_mut_ptr().cast() }
    }
}

/// Asks the scheduler to run this thread in short turns, and so soon after it wakes, although
/// spinning programs fill every core. Linux honours this from 6.12.
pub(super) fn prefer_short_turns() {
    // SAFETY: all zeros is a valid `sched_attr`, and the kernel touches no more than its size.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attr) as libc::c_uint;
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0 {
            attr.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// Makes a child die with the thread that starts it, and sets its signal mask and memlock limit.
pub(super) fn prepare_child(command: &mut Command, mask: Option<SigSet>, memlock: Option<u64>) {
    let prepare = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        mask.map(|mask| mask.thread_set_mask()).transpose()?;
        if let Some(limit) = memlock {
            // For information: the emulator enforces the limit, even above the hard one.
            let maximum = rustix::process::getrlimit(Resource::Memlock).maximum;
            let current = Some(limit.min(maximum.unwrap_or(limit)));
            rustix::process::setrlimit(Resource::Memlock, Rlimit { current, maximum })?;
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls and nothing else.
    unsafe { command.pre_exec(prepare) };
}

/// Runs `work` in a process that is no child of this one and has no terminal, and returns at once.
/// That process keeps standard error and `kept`, and the closures may use no other descriptor of
/// this one. Those close after `prepare`, which can thus still open a path such as `/dev/fd/63`.
pub(super) fn detach<T>(
    kept: RawFd,
    prepare: impl FnOnce() -> T,
    work: impl FnOnce(T),
) -> io::Result<()> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("this process has more than one thread"));
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let names = std::fs::read_dir("/proc/self/fd")?.flatten();
    let mut others: Vec<RawFd> =
        names.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    // The listing's own descriptor has gone by now.
    others.retain(|fd| {
        *fd > 2 && *fd != kept && std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok()
    });
    // SAFETY: this is the only thread, so a child finds no lock held and nothing half done.
    let fork = || unsafe { nix::unistd::fork() };
    if let ForkResult::Parent { child } = fork()? {
        // This fails only if children are reaped unasked.
        let _ = nix::sys::wait::waitpid(child, None);
        return Ok(());
    }
    if nix::unistd::setsid().is_ok() && fork().is_ok_and(ForkResult::is_child) {
        let _ = (nix::unistd::dup2_stdin(&null), nix::unistd::dup2_stdout(&null));
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let prepared = prepare();
            for fd in others {
                // SAFETY: its owner is in a frame to which this process never returns.
                unsafe { libc::close(fd) };
            }
            work(prepared);
        }));
    }
    // SAFETY: this only ends the process, without the exit handlers, which are the parent's.
    unsafe { libc::_exit(0) }
}
