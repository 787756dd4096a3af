//! Tracing the processes whose signals could fail a call that waits for the emulator.
//!
//! Until the emulator has received a call, a signal takes it back, and a handler without
//! `SA_RESTART` turns that into `EINTR`. Only a tracer can prevent it. A traced process cannot be
//! debugged, so only one that installs such a handler is traced, with the children that it
//! forks, each until it ends or execs.
#![allow(unsafe_code)]

use std::fs;
use std::sync::mpsc;

use libc::c_int;

#[cfg(target_arch = "x86_64")]
use super::chdir::Redirects;
use super::sys::{read_memory, status_field};

/// A process that has this in its environment is not traced.
const OPT_OUT: &[u8] = b"MLX5_EMULATOR_NO_PTRACE=1";

fn status_of(tid: i32, name: &str) -> Option<i32> {
    status_field(&fs::read(format!("/proc/{tid}/status")).ok()?, name)
}

/// A thread is about to install the `sigaction` at `addr`.
pub(super) fn before_sigaction(tid: i32, addr: u64) {
    let interrupts = |[handler, flags]: [u64; 2]| {
        handler > libc::SIG_IGN as u64 && flags & libc::SA_RESTART as u64 == 0
    };
    if addr != 0 && read_memory(tid, addr).is_some_and(interrupts) {
        trace(tid);
    }
}

/// Traces a thread if it can, and has it stop for its tracer before it runs any more code.
#[cfg(target_arch = "x86_64")]
pub(super) fn stop(tid: i32) -> bool {
    trace(tid);
    let is_ours = |tracer| fs::metadata(format!("/proc/self/task/{tracer}")).is_ok();
    // SAFETY: this call takes no pointer.
    let signal = || unsafe { libc::syscall(libc::SYS_tkill, tid, libc::SIGSTOP) == 0 };
    status_of(tid, "TracerPid:").is_some_and(is_ours) && signal()
}

fn opts_out(tid: i32) -> bool {
    let environment = fs::read(format!("/proc/{tid}/environ")).unwrap_or_default();
    environment.split(|byte| *byte == 0).any(|entry| entry == OPT_OUT)
}

/// Traces the process of a thread, unless a debugger or the emulator does so already.
fn trace(tid: i32) {
    let is_free = cfg!(target_arch = "x86_64") && status_of(tid, "TracerPid:") == Some(0);
    let Some(pid) = status_of(tid, "Tgid:").filter(|_| is_free && !opts_out(tid)) else { return };
    let (attaching, attached) = mpsc::channel::<()>();
    // A process and its children have a thread of their own, whose end lets go of them.
    let _ = std::thread::Builder::new().name("mlx5-tracer".into()).spawn(move || {
        seize_threads(pid);
        drop(attaching);
        #[cfg(target_arch = "x86_64")]
        let mut redirects = Redirects::default();
        while let Some((tid, status)) = next_stop(pid) {
            #[cfg(target_arch = "x86_64")]
            if let Some(resumption) = redirects.at_stop(tid, status) {
                request(resumption, tid, 0);
                continue;
            }
            resume(tid, status);
        }
    });
    let _ = attached.recv();
}

/// For the requests whose last argument is a number.
fn request(request: libc::c_uint, tid: i32, data: c_int) -> bool {
    // SAFETY: none of the requests that come here takes a pointer.
    unsafe { libc::ptrace(request as _, tid, 0usize, data as usize) == 0 }
}

/// Seizes threads until no new one is found. Those that a seized one starts are seized by Linux.
fn seize_threads(pid: i32) {
    let options = libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACESYSGOOD;
    let seize_new = || {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let tids = threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok());
        tids.filter(|tid| request(libc::PTRACE_SEIZE as _, *tid, options)).count()
    };
    while seize_new() > 0 {}
}

/// The thread, the code and the status of a change among this thread's tracees.
fn wait(kind: libc::idtype_t, id: i32, flags: c_int) -> Option<(i32, c_int, c_int)> {
    let flags = flags | libc::WEXITED | libc::__WALL | libc::__WNOTHREAD;
    loop {
        // SAFETY: all zeros is a valid `siginfo_t`, and a wait fills the fields that are read.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            if libc::waitid(kind, id as _, &raw mut info, flags) == 0 {
                return Some((info.si_pid(), info.si_code, info.si_status()));
            }
        }
        if nix::Error::last() != nix::Error::EINTR {
            return None;
        }
    }
}

/// Waits for a thread to stop, and returns it with its status. `None` when the tracing is over.
fn next_stop(pid: i32) -> Option<(i32, c_int)> {
    loop {
        let (tid, code, status) = wait(libc::P_ALL, 0, libc::WNOWAIT)?;
        if code == libc::CLD_TRAPPED {
            return Some((tid, status));
        }
        // A wait passes an exit status on to the parent, unless that is the emulator itself.
        let is_anothers = |parent| parent != std::process::id() as i32;
        if tid == pid && !status_of(pid, "PPid:").is_some_and(is_anothers) {
            return None;
        }
        wait(libc::P_PID, tid, 0);
    }
}

/// Lets a stopped thread go on.
fn resume(tid: i32, status: c_int) {
    match (status >> 8, status & 0xff) {
        (0, signal) => {
            #[cfg(target_arch = "x86_64")]
            super::interrupted::restart_call(tid);
            request(libc::PTRACE_CONT as _, tid, signal)
        }
        (libc::PTRACE_EVENT_EXEC, _) => request(libc::PTRACE_DETACH as _, tid, 0),
        // A signal has stopped the process, which stays so until it is continued.
        (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => {
            request(libc::PTRACE_LISTEN as _, tid, 0)
        }
        _ => request(libc::PTRACE_CONT as _, tid, 0),
    };
}
