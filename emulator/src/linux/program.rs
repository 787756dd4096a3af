//! A program's first process: starting it under the filter, and passing signals on to it.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::rc::Rc;

use nix::unistd::{self, getpgid, getsid};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::control::ENV_VAR;
use super::error::{Context, Error};
use super::seccomp::{Handover, Listener};
use super::signals::Signals;
use super::{host, orphans, sys};

pub(super) struct Program<'a> {
    child: Child,
    pub pid: Pid,
    pub pidfd: OwnedFd,
    pub listener: Rc<Listener>,
    pub signals: Option<&'a Signals>,
}

impl<'a> Program<'a> {
    /// Starts a program on the fabric whose directory is `dir`. It dies with the calling thread.
    pub(super) fn start(
        mut command: Command,
        dir: &Path,
        signals: Option<&'a Signals>,
        memlock_limit: Option<u64>,
    ) -> Result<Self, Error> {
        command.env("SYSFS_PATH", "/sys").env(ENV_VAR, dir);
        sys::prepare_child(&mut command, signals.map(|ours| ours.old_mask), memlock_limit);
        let (mut child, listener) = spawn(command)?;
        let pid = Pid::from_child(&child);
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty());
        let pidfd = pidfd.inspect_err(|_| _ = (child.kill(), child.wait()));
        Ok(Self {
            pidfd: pidfd.context("watch the program")?,
            child,
            pid,
            listener: Rc::new(listener),
            signals,
        })
    }

    /// Kills the process if it still runs, and returns how it ended.
    pub(super) fn stop(&mut self) -> Result<ExitStatus, Error> {
        let _ = self.child.kill();
        self.child.wait().context("wait for the program")
    }

    pub(super) fn forward_signals(&self) {
        while let Some((signal, from_process)) = self.signals.and_then(Signals::next) {
            if signal == Signal::CHILD {
                orphans::reap_orphans(self.pid);
            } else if from_process || !self.terminal_reaches(signal) {
                let _ = rustix::process::pidfd_send_signal(&self.pidfd, signal);
            }
        }
    }

    /// A terminal signals a whole process group, which the program may have left. When it hangs
    /// up, it signals only the leader of its session.
    fn terminal_reaches(&self, signal: Signal) -> bool {
        // Unlike rustix's PID, nix's can be 0, as that of a group in an outer PID namespace is.
        let program = unistd::Pid::from_raw(self.pid.as_raw_nonzero().get());
        let leads_session = getsid(None) == Ok(unistd::getpid());
        getpgid(Some(program)) == getpgid(None) && !(signal == Signal::HUP && leads_session)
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
