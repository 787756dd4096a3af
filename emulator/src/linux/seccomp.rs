//! The seccomp filter that hands a program's calls to the emulator, and its listener.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use libc::{seccomp_data, sock_filter};
use rustix::io::{Errno, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::lender::Lender;
use super::memory::Process;
use super::sys::errno;

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;

pub(super) const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// The lowest descriptor whose small writes may be commands to the RDMA CM: a power of two.
pub(super) const FIRST_CM_FD: u32 = 512;

/// The calls, other than `open`, with which programs look at `/sys` and at a device file.
pub(super) const FILE_CALLS: &[libc::c_long] = &[
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_faccessat,
    libc::SYS_faccessat2,
    libc::SYS_readlinkat,
    libc::SYS_chdir,
    libc::SYS_getxattr,
    libc::SYS_lgetxattr,
    libc::SYS_listxattr,
    libc::SYS_llistxattr,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_stat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lstat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_access,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
];

/// The signals that come in the course of a run, as the real-time ones do too. Most programs catch
/// those that end one, such as `SIGINT`, so those would have nearly every process traced.
const ROUTINE_SIGNALS: [libc::c_int; 8] = {
    use libc::{SIGALRM, SIGCHLD, SIGIO, SIGPROF, SIGURG, SIGUSR1, SIGUSR2, SIGVTALRM};
    [SIGALRM, SIGVTALRM, SIGPROF, SIGCHLD, SIGIO, SIGURG, SIGUSR1, SIGUSR2]
};
/// The bits of which the number of a real-time signal has one.
const REAL_TIME_SIGNALS: u32 = 32 | 64;

/// An argument's number, the bits of it that matter, and their value.
type Condition = (usize, u32, u32);

/// Turns a C function's -1 into the error.
fn check(result: impl Into<i64>) -> Result<usize> {
    usize::try_from(result.into()).map_err(|_| errno(io::Error::last_os_error()))
}

fn instruction(code: u32, k: u32, skip_if_false: usize) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skip_if_false as u8, k }
}

/// Code that returns `action` for one system call if all `conditions` hold, and else goes on.
fn rule(call: libc::c_long, conditions: &[Condition], action: u32) -> Vec<sock_filter> {
    let header = [
        (offset_of!(seccomp_data, arch), !0, AUDIT_ARCH),
        (offset_of!(seccomp_data, nr), !0, call as u32),
    ];
    let mut tests = Vec::from(header);
    let args = offset_of!(seccomp_data, args);
    tests.extend(conditions.iter().map(|&(number, mask, value)| (args + 8 * number, mask, value)));
    let code = tests.iter().enumerate().flat_map(|(index, &(offset, mask, value))| {
        let rest = 3 * (tests.len() - index - 1) + 1;
        [
            instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0),
            instruction(BPF_ALU | BPF_AND | BPF_K, mask, 0),
            instruction(BPF_JMP | BPF_JEQ | BPF_K, value, rest),
        ]
    });
    code.chain([instruction(BPF_RET | BPF_K, action, 0)]).collect()
}

/// A filter cannot read a path, so it narrows each call down by its flags alone.
fn filter() -> Vec<sock_filter> {
    let notify =
        |call, conditions: &[Condition]| rule(call, conditions, libc::SECCOMP_RET_USER_NOTIF);
    let existing = |flags| [(flags, libc::O_CREAT as u32, 0)];
    let allow = |call, conditions: &[Condition]| rule(call, conditions, libc::SECCOMP_RET_ALLOW);
    let connect = |size: usize| notify(libc::SYS_connect, &[(2, !0, size as u32)]);
    let rdma_netlink = [(0, !0, libc::AF_NETLINK as u32), (2, !0, libc::NETLINK_RDMA as u32)];
    let unsupported = libc::SECCOMP_RET_ERRNO | libc::EPROTONOSUPPORT as u32;
    [
        notify(libc::SYS_ioctl, &[(1, !0, RDMA_VERBS_IOCTL)]),
        notify(libc::SYS_openat, &existing(2)),
        #[cfg(target_arch = "x86_64")]
        notify(libc::SYS_open, &existing(1)),
        FILE_CALLS.iter().flat_map(|call| notify(*call, &[])).collect(),
        // A command to the CM has a multiple of 4 bytes below 512, and never the 8 of an eventfd.
        allow(libc::SYS_write, &[(0, !(FIRST_CM_FD - 1), 0)]),
        allow(libc::SYS_write, &[(2, !0, 8)]),
        notify(libc::SYS_write, &[(2, !0x1fc, 0)]),
        connect(size_of::<libc::sockaddr_in>()),
        connect(size_of::<libc::sockaddr_in6>()),
        allow(libc::SYS_rt_sigaction, &[(1, !0, 0)]),
        ROUTINE_SIGNALS
            .map(|signal| notify(libc::SYS_rt_sigaction, &[(0, !0, signal as u32)]))
            .concat(),
        allow(libc::SYS_rt_sigaction, &[(0, REAL_TIME_SIGNALS, 0)]),
        // The first two are the C library's own.
        allow(libc::SYS_rt_sigaction, &[(0, !1, 32)]),
        notify(libc::SYS_rt_sigaction, &[]),
        notify(libc::SYS_prlimit64, &[(0, !0, 0), (1, !0, libc::RLIMIT_MEMLOCK as _)]),
        // Without RDMA netlink, libibverbs lists the devices in sysfs.
        rule(libc::SYS_socket, &rdma_netlink, unsupported),
        vec![instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0)],
    ]
    .concat()
}

/// Runs between fork and exec, so it may not allocate.
fn install(code: &[sock_filter]) -> Result<OwnedFd> {
    rustix::thread::set_no_new_privs(true)?;
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_ptr().cast_mut() };
    let attempt = |flags: libc::c_ulong| {
        let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: `program` describes `code`, which the kernel copies.
        check(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
        })
    };
    // From Linux 5.19 a signal need not restart a call that is being served.
    let fd = match attempt(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(Errno::INVAL) => attempt(0),
        result => result,
    }?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// The parent's end of the socket over which a child sends its listener, or the reason it has none.
/// Containers often forbid `pidfd_getfd`, which would be shorter.
pub(super) struct Handover(UnixDatagram);

impl Handover {
    /// Arranges for `command` to run under the filter.
    pub(super) fn arrange(command: &mut Command) -> io::Result<Self> {
        let ((ours, theirs), code) = (UnixDatagram::pair()?, filter());
        let hand_over = move || {
            let listener = install(&code);
            let errno = listener.as_ref().map_or_else(|errno| errno.raw_os_error(), |_| 0);
            let fds = listener.as_ref().ok().map(AsFd::as_fd);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if fds.is_some() {
                control.push(SendAncillaryMessage::ScmRights(fds.as_slice()));
            }
            let message = errno.to_ne_bytes();
            sendmsg(&theirs, &[IoSlice::new(&message)], &mut control, SendFlags::empty())?;
            if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
        };
        // SAFETY: the closure makes system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(hand_over) };
        Ok(Self(ours))
    }

    /// What the child sent before its exec. `None` if it did not get that far.
    pub(super) fn receive(self) -> Option<Result<Listener>> {
        let (mut errno, flags) = ([0; 4], RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&self.0, &mut [IoSliceMut::new(&mut errno)], &mut control, flags).ok()?;
        match (i32::from_ne_bytes(errno), control.drain().next()) {
            (0, Some(RecvAncillaryMessage::ScmRights(mut fds))) => {
                fds.next().map(|fd| Ok(Listener { fd, lender: None }))
            }
            (0, _) => Some(Err(Errno::MFILE)),
            (errno, _) => Some(Err(Errno::from_raw_os_error(errno))),
        }
    }
}

#[derive(Debug)]
pub(super) struct Listener {
    pub fd: OwnedFd,
    /// The member that started its processes, on a named fabric.
    pub lender: Option<Rc<Lender>>,
}

impl Listener {
    /// # Safety
    /// `T` must be the structure that `request` takes.
    unsafe fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<usize> {
        // SAFETY: the caller vouches for the type, and the reference is exclusive.
        check(unsafe { libc::ioctl(self.fd.as_raw_fd(), request, std::ptr::from_mut(argument)) })
    }

    /// The call that made the listener readable, unless a signal has since cancelled it.
    pub(super) fn receive(self: &Rc<Self>) -> Option<Syscall> {
        let data = seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut notif = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: this request takes a `seccomp_notif`.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notif) }.ok()?;
        let (libc::seccomp_notif { id, pid, data, .. }, listener) = (notif, Rc::clone(self));
        Some(Syscall { listener, id, tid: pid as i32, number: data.nr.into(), args: data.args })
    }
}

/// A system call whose thread waits for the emulator's response.
#[derive(Clone, Debug)]
pub(super) struct Syscall {
    listener: Rc<Listener>,
    id: u64,
    pub tid: i32,
    pub number: libc::c_long,
    pub args: [u64; 6],
}

impl Syscall {
    /// The caller's memory.
    pub(super) fn caller(&self) -> Process {
        self.process(self.tid)
    }

    /// The memory of the caller's process, by the ID of any of its threads.
    pub(super) fn process(&self, id: i32) -> Process {
        Process::new(id, self.listener.lender.clone())
    }

    /// Whether the caller still waits for a response.
    pub(super) fn is_waiting(&self) -> bool {
        // SAFETY: this request takes the ID of a call.
        unsafe { self.listener.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { self.id }) }.is_ok()
    }

    /// Where one of the caller's descriptors appears under `/proc`.
    pub(super) fn path_of(&self, fd: i32) -> String {
        format!("/proc/{}/fd/{fd}", self.tid)
    }

    /// Makes the call return `result`. With `None`, the kernel executes the call as usual.
    pub(super) fn respond(&self, result: Option<Result<u32>>) {
        let (val, error, flags) = match result {
            None => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Some(Ok(value)) => (value.into(), 0, 0),
            Some(Err(errno)) => (0, -errno.raw_os_error(), 0),
        };
        let mut response = libc::seccomp_notif_resp { id: self.id, val, error, flags };
        // SAFETY: this request takes a `seccomp_notif_resp`. It fails if the caller has died.
        let _ = unsafe { self.listener.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Puts a copy of `fd` in the caller's table, and returns its number there.
    pub(super) fn add_fd(&self, fd: BorrowedFd) -> Result<u32> {
        self.add_fd_as(fd, None, true)
    }

    /// The same, under a chosen `number` if there is one.
    pub(super) fn add_fd_as(
        &self,
        fd: BorrowedFd,
        number: Option<u32>,
        close_on_exec: bool,
    ) -> Result<u32> {
        let mut request = libc::seccomp_notif_addfd {
            id: self.id,
            flags: number.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD as u32),
            srcfd: fd.as_raw_fd() as u32,
            newfd: number.unwrap_or(0),
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request takes a `seccomp_notif_addfd`.
        unsafe { self.listener.ioctl(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
            .map(|fd| fd as u32)
    }
}
