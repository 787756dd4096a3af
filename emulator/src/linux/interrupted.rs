//! Restarting a call that a signal has interrupted only because of the emulator.
#![cfg(target_arch = "x86_64")]

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use nix::sys::ptrace;
use nix::unistd::Pid;

use super::seccomp::{FILE_CALLS, RDMA_VERBS_IOCTL};
use super::sys::{descriptor_flags, read_memory};

pub(super) const ERESTARTSYS: u64 = -512i64 as u64;
pub(super) const ERESTARTNOINTR: u64 = -513i64 as u64;
const ERESTARTNOHAND: u64 = -514i64 as u64;
const EINTR: u64 = -libc::EINTR as u64;

/// If the signal that a thread is about to take has interrupted a call that Linux would have
/// finished, makes that call start again.
pub(super) fn restart_call(tid: i32) {
    let thread = Pid::from_raw(tid);
    let Ok(mut registers) = ptrace::getregs(thread) else { return };
    let (call, arguments) = (registers.orig_rax as libc::c_long, [registers.rdi, registers.rsi]);
    registers.rax = match registers.rax {
        ERESTARTSYS if never_waits(tid, call, arguments) => ERESTARTNOINTR,
        // An ignored signal wakes a thread only if it is traced. With this code Linux restarts
        // the call unless a handler runs. A `close` has taken effect whatever it returns.
        EINTR if call >= 0 && call != libc::SYS_close => ERESTARTNOHAND,
        _ => return,
    };
    let _ = ptrace::setregs(thread, registers);
}

/// Whether Linux would finish a call whatever signal came.
fn never_waits(tid: i32, call: libc::c_long, [first, second]: [u64; 2]) -> bool {
    const RDMA_USER_CM_CMD_GET_EVENT: u32 = 12;
    match call {
        libc::SYS_ioctl => second as u32 == RDMA_VERBS_IOCTL,
        libc::SYS_open => !names_fifo(tid, libc::AT_FDCWD, first),
        libc::SYS_openat => !names_fifo(tid, first as i32, second),
        libc::SYS_write if is_regular_file(tid, first as i32) => true,
        // Only the descriptor of a CM channel is written to without being open for it.
        libc::SYS_write => descriptor_flags(tid, first as i32).is_some_and(|flags| {
            let is_command = flags & libc::O_ACCMODE == libc::O_RDONLY;
            flags & libc::O_NONBLOCK != 0
                || is_command && read_memory(tid, second) != Some(RDMA_USER_CM_CMD_GET_EVENT)
        }),
        libc::SYS_rt_sigaction | libc::SYS_prlimit64 => true,
        _ => FILE_CALLS.contains(&call),
    }
}

fn is_regular_file(tid: i32, fd: i32) -> bool {
    fs::metadata(format!("/proc/{tid}/fd/{fd}")).is_ok_and(|file| file.is_file())
}

/// Whether the path at `addr` leads to a FIFO, whose opening waits for its other end.
fn names_fifo(tid: i32, dir: i32, addr: u64) -> bool {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let _ = File::open(format!("/proc/{tid}/mem")).map(|memory| memory.read_at(&mut bytes, addr));
    let path = OsStr::from_bytes(bytes.split(|byte| *byte == 0).next().unwrap_or_default());
    let dir = if dir == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{dir}") };
    let path = Path::new(&format!("/proc/{tid}/{dir}")).join(path);
    fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo())
}
