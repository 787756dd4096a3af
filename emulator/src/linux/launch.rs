//! Starting a program under the emulator, and leaving nothing behind.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit};
use tempfile::TempDir;

use super::calls::Calls;
use super::control::{ENV_VAR, SOCKET};
use super::error::{Context, Error};
use super::host::{self, Linux};
use super::memory::{PTRACE_ADVICE, Process};
use super::neighbours::Neighbours;
use super::paths::Overlay;
use super::seccomp::{Handover, Listener};
use super::signals::Signals;
use super::supervisor::Supervisor;
use super::sysfs::Sysfs;
use super::{orphans, pcap, sys};
use crate::config::Config;
use crate::kernel::Kernel;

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
        let signals = self.foreground.then(Signals::catch).transpose().context("catch signals")?;
        if self.foreground {
            // Yama allows access to descendants only, so orphans must stay descendants.
            process::set_child_subreaper(Some(process::getpid())).context("adopt orphans")?;
        }
        let suits = |dir: &PathBuf| dir.is_absolute() && dir.as_os_str().len() <= LONGEST_TEMP_DIR;
        let parent = Some(std::env::temp_dir()).filter(suits).unwrap_or("/tmp".into());
        let dir = TempDir::with_prefix_in("mlx5-emulator-", parent);
        let dir = dir.context("make a temporary directory")?;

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
        mut command: Command,
        dir: &Path,
        signals: Option<&Signals>,
    ) -> Result<ExitStatus, Error> {
        let (config, kernel) = (&self.config, Kernel::new(self.config.clone(), Linux::default()));
        let sysfs = Sysfs::build(dir.join("root"), &kernel.nic).context("describe the devices")?;
        let overlay = Overlay::new(&sysfs.root).context("describe the devices")?;
        let socket = UnixListener::bind(dir.join(SOCKET)).context("open the control socket")?;
        let pcap = config.pcap.as_deref().map(pcap::create).transpose();
        let pcap = pcap.context("create the capture file")?;
        command.env("SYSFS_PATH", "/sys").env(ENV_VAR, dir);
        sys::prepare_child(&mut command, signals.map(|ours| ours.old_mask), config.memlock_limit);
        let (mut child, listener) = spawn(command)?;

        let pid = Pid::from_child(&child);
        let pidfd = attach(pid).inspect_err(|_| _ = (child.kill(), child.wait()))?;
        // These come after the spawn, or the program would inherit them.
        sys::prefer_short_turns();
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
        if self.foreground {
            let maximum = process::getrlimit(Resource::Nofile).maximum;
            let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        }
        let mut supervisor = Supervisor {
            paused: config.paused,
            kernel,
            listener: Rc::new(listener),
            program: (pid, pidfd),
            socket,
            sysfs,
            calls: Calls { overlay, cm: Default::default(), neighbours: Neighbours::new(dir) },
            clients: Vec::new(),
            signals,
            pcap,
            breaches: Default::default(),
            failure: None,
        };
        let result = supervisor.run(self.timeout);
        let _ = child.kill();
        let status = child.wait().context("wait for the program");
        orphans::kill_all(&supervisor.kernel.host, &supervisor.listener, dir, self.foreground);
        result.and(status)
    }
}

fn spawn(mut command: Command) -> Result<(Child, Listener), Error> {
    let handover = Handover::arrange(&mut command).context("make a socket pair")?;
    let child = host::without_readers(|| command.spawn());
    match (child, handover.receive()) {
        (Ok(child), Some(Ok(listener))) => Ok((child, listener)),
        (Ok(mut child), failure) => {
            let _ = (child.kill(), child.wait());
            let errno = failure.and_then(Result::err).unwrap_or(Errno::PIPE);
            Err(errno).context("receive the seccomp listener")
        }
        (Err(_), Some(Err(Errno::BUSY))) => Err(Error::Nested),
        (Err(_), Some(Err(errno))) => Err(Error::Seccomp(errno.into())),
        (Err(source), _) => Err(Error::Spawn { program: command.get_program().into(), source }),
    }
}

/// Checks that a child's memory is within reach, and opens its pidfd.
fn attach(pid: Pid) -> Result<std::os::fd::OwnedFd, Error> {
    // Address 0 is never mapped, and permission is checked before the address.
    match Process(pid.as_raw_nonzero().get()).read_some(0, &mut [0]).map_err(sys::errno) {
        Err(errno @ (Errno::PERM | Errno::NOSYS | Errno::ACCESS)) => {
            Err(Error::Ptrace { source: errno.into(), advice: PTRACE_ADVICE })
        }
        _ => process::pidfd_open(pid, PidfdFlags::empty()).context("watch the program"),
    }
}
