//! Running a program on a private fabric, and leaving nothing behind.

use std::fs::Permissions;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit};
use tempfile::TempDir;

use super::error::{Context, Error};
use super::memory::{PTRACE_ADVICE, Process};
use super::program::Program;
use super::signals::Signals;
use super::supervisor::{Served, Supervisor};
use super::{orphans, sys};
use crate::config::Config;

/// The longest temporary directory that leaves room for a socket's name below it.
const LONGEST_TEMP_DIR: usize = 64;

pub(crate) struct Launch {
    pub config: Config,
    pub timeout: Option<Duration>,
    /// This process exists only to run the program: it passes signals on and adopts orphans.
    pub foreground: bool,
}

impl Launch {
    pub(crate) fn run(&self, command: Command) -> Result<ExitStatus, Error> {
        let signals = self.foreground.then(take_foreground).transpose()?;
        let dir = make_dir()?;

        // The supervisor has a thread of its own, since it changes its scheduling.
        std::thread::scope(|scope| {
            let supervise = || self.supervise(command, dir.path(), signals.as_ref());
            let builder = std::thread::Builder::new().name("mlx5-emulator".into());
            let thread = builder.spawn_scoped(scope, supervise).context("start a thread")?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn supervise(
        &self,
        command: Command,
        dir: &Path,
        signals: Option<&Signals>,
    ) -> Result<ExitStatus, Error> {
        let mut supervisor = Supervisor::new(self.config.clone(), dir)?;
        let mut program = Program::start(command, dir, signals, self.config.memlock_limit)?;
        let result = check_reach(program.pid).and_then(|()| {
            // This comes after the start, or the program would inherit it.
            prepare_to_serve(self.foreground);
            supervisor.run(&mut Served::Program(&program), self.timeout)
        });
        let status = program.stop();
        let users = supervisor.kernel.host.processes.values().map(|(_, pidfd)| pidfd.as_fd());
        orphans::kill_all(&program.listener, &Vec::from_iter(users), dir, self.foreground);
        result.and(status)
    }
}

pub(super) fn take_foreground() -> Result<Signals, Error> {
    let signals = Signals::catch().context("catch signals")?;
    // Yama allows access to descendants only, so orphans must stay descendants.
    process::set_child_subreaper(Some(process::getpid())).context("adopt orphans")?;
    Ok(signals)
}

/// Makes a fabric's directory. Whoever can enter it controls the fabric.
pub(super) fn make_dir() -> Result<TempDir, Error> {
    let suits = |dir: &PathBuf| dir.is_absolute() && dir.as_os_str().len() <= LONGEST_TEMP_DIR;
    let parent = Some(std::env::temp_dir()).filter(suits).unwrap_or("/tmp".into());
    tempfile::Builder::new()
        .prefix("mlx5-emulator-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
        .context("make a temporary directory")
}

/// Makes this thread quick to wake, and lets a process that has no other purpose open many files.
pub(super) fn prepare_to_serve(owns_process: bool) {
    sys::prefer_short_turns();
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
    if owns_process {
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
}

/// Checks that a child's memory is within reach.
fn check_reach(pid: Pid) -> Result<(), Error> {
    // Address 0 is never mapped, and permission is checked before the address.
    match Process::new(pid.as_raw_nonzero().get(), None).read_some(0, &mut [0]).map_err(sys::errno)
    {
        Err(errno @ (Errno::PERM | Errno::NOSYS | Errno::ACCESS)) => {
            Err(Error::Ptrace { source: errno.into(), advice: PTRACE_ADVICE })
        }
        _ => Ok(()),
    }
}
