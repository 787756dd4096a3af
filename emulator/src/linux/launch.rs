//! Starting a program under the emulator, and leaving nothing behind.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions};

use super::calls::PTRACE_ADVICE;
use super::host::{Backing, Linux};
use super::seccomp::{Handover, Listener};
use super::signals::Signals;
use super::supervisor::Supervisor;
use super::{sys, sysfs};
use crate::config::Config;
use crate::kernel::Kernel;
use crate::{ENV_VAR, Error, control};

/// The longest temporary directory that leaves room for a socket's name below it.
const LONGEST_TEMP_DIR: usize = 64;
/// How long the processes that outlive the program get to die.
const SWEEP_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Launch {
    pub config: Config,
    pub timeout: Option<Duration>,
    /// This process exists only to run the program: it passes signals on and adopts orphans.
    pub foreground: bool,
}

fn system<T>(action: &'static str, result: Result<T, impl Into<io::Error>>) -> Result<T, Error> {
    result.map_err(|source| Error::System { action, source: source.into() })
}

pub(crate) fn run(launch: &Launch, mut command: Command) -> Result<ExitStatus, Error> {
    let signals = system("catch signals", launch.foreground.then(Signals::catch).transpose())?;
    if let Some(signals) = &signals {
        signals.spare(&mut command);
        // Yama lets us reach descendants only, so orphans must stay ours.
        system(
            "adopt orphans",
            rustix::process::set_child_subreaper(Some(rustix::process::getpid())),
        )?;
    }
    let parent = Some(std::env::temp_dir())
        .filter(|dir| dir.is_absolute() && dir.as_os_str().len() <= LONGEST_TEMP_DIR);
    let dir = tempfile::Builder::new()
        .prefix("mlx5-emulator-")
        .tempdir_in(parent.unwrap_or("/tmp".into()));
    let dir = system("make a temporary directory", dir)?;

    // A thread of its own, since it changes its scheduling.
    std::thread::scope(|scope| {
        let supervise = || supervise(launch, command, dir.path(), signals.as_ref());
        let thread =
            std::thread::Builder::new().name("mlx5-emulator".into()).spawn_scoped(scope, supervise);
        system("start a thread", thread)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn supervise(
    launch: &Launch,
    mut command: Command,
    dir: &Path,
    signals: Option<&Signals>,
) -> Result<ExitStatus, Error> {
    let (config, sysfs) = (launch.config.clone(), dir.join("sys"));
    system("describe the devices", sysfs::build(&sysfs, &config))?;
    let socket = system("open the control socket", UnixListener::bind(dir.join(control::SOCKET)))?;
    command.env("SYSFS_PATH", sysfs).env(ENV_VAR, dir);
    sys::prepare_child(&mut command, config.memlock_limit);
    let (mut child, listener) = spawn(command)?;

    let pid = Pid::from_child(&child);
    let pidfd = attach(pid).inspect_err(|_| _ = (child.kill(), child.wait()))?;
    // Only now, or the program would inherit these.
    sys::prefer_short_turns();
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
    let files = rustix::process::getrlimit(Resource::Nofile);
    if launch.foreground {
        let _ = rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit { current: files.maximum, ..files },
        );
    }
    let mut supervisor = Supervisor {
        paused: config.paused,
        kernel: Kernel::new(config, Linux::new(listener)),
        program: (pid, pidfd),
        socket,
        clients: Vec::new(),
        signals,
        caught: None,
        failure: None,
    };
    let result = supervisor.run(launch.timeout);
    let _ = child.kill();
    let status = system("wait for the program", child.wait());
    sweep(supervisor.kernel.host(), dir, launch.foreground);
    result.and(status)
}

fn spawn(mut command: Command) -> Result<(Child, Listener), Error> {
    let handover = system("make a socket pair", Handover::arrange(&mut command))?;
    let child = command.spawn();
    match (child, handover.receive()) {
        (Ok(child), Some(Ok(listener))) => Ok((child, listener)),
        (Ok(mut child), failure) => {
            let _ = (child.kill(), child.wait());
            system(
                "receive the seccomp listener",
                Err(failure.and_then(Result::err).unwrap_or(Errno::PIPE)),
            )
        }
        (Err(_), Some(Err(Errno::BUSY))) => Err(Error::Nested),
        (Err(_), Some(Err(errno))) => Err(Error::Seccomp(errno.into())),
        (Err(source), _) => Err(Error::Spawn { program: command.get_program().into(), source }),
    }
}

/// Checks that a child's memory is within reach, and opens its pidfd.
fn attach(pid: Pid) -> Result<std::os::fd::OwnedFd, Error> {
    // Address 0 is never mapped, and rights are checked before addresses.
    match sys::read_process(pid.as_raw_nonzero().get(), 0, &mut [0]) {
        Err(errno @ (Errno::PERM | Errno::NOSYS | Errno::ACCESS)) => {
            Err(Error::Ptrace { source: errno.into(), advice: PTRACE_ADVICE })
        }
        _ => system("watch the program", rustix::process::pidfd_open(pid, PidfdFlags::empty())),
    }
}

/// The processes whose `file` under `/proc` is one that `wanted` accepts.
fn processes(file: &str, wanted: impl Fn(&[u8]) -> bool) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let read = |pid: &Pid| fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero()));
    pids.filter(|pid| read(pid).is_ok_and(|bytes| wanted(&bytes))).collect()
}

/// The children of this process, adopted ones included.
fn children() -> Vec<Pid> {
    let line = format!("PPid:\t{}", std::process::id());
    processes("status", |status| {
        status.split(|byte| *byte == b'\n').any(|each| each == line.as_bytes())
    })
}

pub(super) fn reap_orphans(program: Pid) {
    for orphan in children().into_iter().filter(|pid| *pid != program) {
        let _ = rustix::process::waitpid(Some(orphan), WaitOptions::NOHANG);
    }
}

/// The processes whose environment names this run's directory.
fn marked(dir: &Path) -> Vec<Pid> {
    let mark = [ENV_VAR.as_bytes(), b"=", dir.as_os_str().as_bytes()].concat();
    processes("environ", |environment| {
        environment.split(|byte| *byte == 0).any(|entry| entry == mark)
    })
}

/// Kills what the program has left running. Without us, such a process could not even `stat`.
fn sweep(host: &mut Linux, dir: &Path, foreground: bool) {
    let started = Instant::now();
    let mut wait = Timespec::default();
    while started.elapsed() < SWEEP_TIME {
        let mut listener = [PollFd::new(&host.listener, PollFlags::IN)];
        let _ = rustix::event::poll(&mut listener, Some(&wait));
        // The listener hangs up once no process is under the filter.
        if listener[0].revents().contains(PollFlags::HUP) {
            break;
        }
        let caller = listener[0].revents().contains(PollFlags::IN).then(|| host.listener.receive());
        let mut strays = if foreground { children() } else { marked(dir) };
        strays.extend(caller.flatten().and_then(|trap| Pid::from_raw(trap.tid)));
        strays.iter().for_each(|pid| _ = rustix::process::kill_process(*pid, Signal::KILL));
        for (_, backing) in host.spaces.iter() {
            if let Backing::Process(_, pidfd) = backing {
                let _ = rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
            }
        }
        if foreground {
            strays
                .iter()
                .for_each(|pid| _ = rustix::process::waitpid(Some(*pid), WaitOptions::NOHANG));
        } else if strays.is_empty() && started.elapsed() > SWEEP_TIME / 8 {
            // What is left is dead, and waits for someone else to reap it.
            break;
        }
        wait.tv_nsec = 10_000_000;
    }
    if foreground {
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    }
}
