//! Ending the processes that outlive the program. Without the emulator they could not even `stat`.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use super::control::ENV_VAR;
use super::seccomp::Listener;
use super::sys::status_field;

/// How long orphans may take to die.
const TIMEOUT: Duration = Duration::from_secs(10);
const SEARCH_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// One empty search proves little: a process has no environment in the middle of an `exec`.
const EMPTY_SEARCHES: u32 = 20;

/// The processes whose `file` under `/proc` is one that `wanted` accepts.
pub(super) fn processes(file: &str, wanted: impl Fn(&[u8]) -> bool) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let read = |pid: &Pid| fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero()));
    pids.filter(|pid| read(pid).is_ok_and(|bytes| wanted(&bytes))).collect()
}

fn is_child(status: &[u8]) -> bool {
    status_field(status, "PPid:") == Some(std::process::id() as i32)
}

pub(super) fn reap_orphans(program: Pid) {
    // A wait for one that lives could take a stop that its tracer waits for.
    let has_ended = |status: &[u8]| status.windows(9).any(|text| text == b"\nState:\tZ");
    for orphan in processes("status", |status| is_child(status) && has_ended(status))
        .into_iter()
        .filter(|pid| *pid != program)
    {
        let _ = rustix::process::waitpid(Some(orphan), WaitOptions::NOHANG);
    }
}

/// This process's children that are under the filter. A shell that became this process may have
/// left it others, such as the `tee` that takes its output.
fn adopted() -> Vec<Pid> {
    let filters = |status: &[u8]| status_field(status, "Seccomp_filters:");
    let ours = fs::read("/proc/thread-self/status").ok().and_then(|status| filters(&status));
    processes("status", |status| is_child(status) && (ours.is_none() || filters(status) > ours))
}

/// The processes whose environment names this run's directory.
fn with_env_var(dir: &Path) -> Vec<Pid> {
    let variable = [ENV_VAR.as_bytes(), b"=", dir.as_os_str().as_bytes()].concat();
    processes("environ", |environment| {
        environment.split(|byte| *byte == 0).any(|entry| entry == variable)
    })
}

fn reap_all() {
    while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
}

/// Kills what the program has left running, and waits for it to end. In the `foreground` every
/// orphan has become a child of this process. `users` are the pidfds of those that used a device.
pub(super) fn kill_all(
    listener: &Rc<Listener>,
    users: &[BorrowedFd],
    dir: &Path,
    foreground: bool,
) {
    let deadline = Instant::now() + TIMEOUT;
    let (mut dying, mut empty_searches, mut wait) = (BTreeMap::new(), 0, Timespec::default());
    while empty_searches < EMPTY_SEARCHES && Instant::now() < deadline {
        let mut polled = [PollFd::new(&listener.fd, PollFlags::IN)];
        let _ = rustix::event::poll(&mut polled, Some(&wait));
        // The listener hangs up once no process is under the filter.
        if polled[0].revents().contains(PollFlags::HUP) {
            break;
        }
        let caller = polled[0].revents().contains(PollFlags::IN).then(|| listener.receive());
        let mut orphans = if foreground { adopted() } else { with_env_var(dir) };
        orphans.extend(caller.flatten().and_then(|syscall| Pid::from_raw(syscall.tid)));
        empty_searches = if orphans.is_empty() { empty_searches + 1 } else { 0 };
        for pid in orphans {
            let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty());
            dying.extend(pidfd.map(|pidfd| (pid.as_raw_nonzero(), pidfd)));
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        for pidfd in users {
            let _ = rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
        }
        if foreground {
            reap_all();
        }
        wait = SEARCH_INTERVAL;
    }
    // A process may leave the filter as it begins to die, while it still has its files and memory.
    for pidfd in dying.values() {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        let mut ended = [PollFd::new(pidfd, PollFlags::IN)];
        let _ = rustix::event::poll(&mut ended, Some(&left.unwrap_or_default()));
    }
    if foreground {
        reap_all();
    }
}
