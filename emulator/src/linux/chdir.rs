//! Changing a program's directory to one of the emulator's tree.
//!
//! No process can change another's directory, and a listener cannot change a call's arguments. So
//! the tracer stops the caller, and has it make the call again with another path.
#![cfg(target_arch = "x86_64")]

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::{c_int, c_uint};
use nix::sys::ptrace;
use nix::unistd::Pid;
use rustix::io::Errno;

use super::interrupted::{ERESTARTNOINTR, ERESTARTSYS};

/// The signal of a stop at the start or the end of a system call.
const SYSCALL_STOP: c_int = libc::SIGTRAP | 0x80;
/// The bytes below the stack pointer that a function may be using.
const RED_ZONE: u64 = 128;

/// The path for each thread that has been told to stop.
fn wanted() -> MutexGuard<'static, BTreeMap<i32, String>> {
    static WANTED: Mutex<BTreeMap<i32, String>> = Mutex::new(BTreeMap::new());
    WANTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sends a thread that waits in `chdir` to `path`. Returns the response that restarts its call,
/// or `None` if `stop` cannot make it stop for its tracer.
pub(super) fn redirect(tid: i32, path: &str, stop: fn(i32) -> bool) -> Option<Errno> {
    wanted().insert(tid, format!("{path}\0"));
    if !stop(tid) {
        wanted().remove(&tid);
        return None;
    }
    Some(Errno::from_raw_os_error(ERESTARTNOINTR.wrapping_neg() as i32))
}

/// The argument that each thread had before its call was redirected.
#[derive(Default)]
pub(super) struct Redirects(BTreeMap<i32, u64>);

impl Redirects {
    /// Returns the request with which a stopped thread goes on, if the stop is part of a redirect.
    pub(super) fn at_stop(&mut self, tid: i32, status: c_int) -> Option<c_uint> {
        let thread = Pid::from_raw(tid);
        if let Some(argument) = self.0.remove(&tid) {
            let mut registers = ptrace::getregs(thread).ok()?;
            if status == SYSCALL_STOP && registers.rax == -libc::ENOSYS as u64 {
                self.0.insert(tid, argument);
                return Some(libc::PTRACE_SYSCALL as _);
            }
            // The call has ended, or else a signal has come first and it will start afresh.
            registers.rdi = argument;
            let _ = ptrace::setregs(thread, registers);
            if status == SYSCALL_STOP {
                return Some(libc::PTRACE_CONT as _);
            }
        }
        let path = (status == libc::SIGSTOP).then(|| wanted().remove(&tid))??;
        let mut registers = ptrace::getregs(thread).ok()?;
        if registers.orig_rax != libc::SYS_chdir as u64
            || ![ERESTARTSYS, ERESTARTNOINTR].contains(&registers.rax)
        {
            // A handler has come first, after which the call starts afresh.
            return Some(libc::PTRACE_CONT as _);
        }
        let addr = registers.rsp.wrapping_sub(RED_ZONE + path.len() as u64);
        let memory = File::options().write(true).open(format!("/proc/{tid}/mem"));
        let written = memory.and_then(|memory| memory.write_all_at(path.as_bytes(), addr));
        let resumption = if written.is_ok() {
            self.0.insert(tid, std::mem::replace(&mut registers.rdi, addr));
            libc::PTRACE_SYSCALL
        } else {
            registers.rax = -libc::EFAULT as u64;
            libc::PTRACE_CONT
        };
        let _ = ptrace::setregs(thread, registers);
        Some(resumption as _)
    }
}
