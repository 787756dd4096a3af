//! Running a program on a named fabric, which a process of its own serves while it has members.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{Shutdown, SocketAddrUnix};
use tempfile::TempDir;

use super::error::{Context, Error};
use super::launch::{self, Launch};
use super::lender::Lender;
use super::members::{Answer, Greeting, Members, TIMEOUT, VERSION};
use super::messages::Socket;
use super::program::Program;
use super::supervisor::{Served, Supervisor};
use super::{orphans, sys};

const LONGEST_NAME: usize = 64;
const BACKLOG: i32 = 1024;
const RETRY: Duration = Duration::from_millis(5);

pub(crate) struct Named<'a> {
    pub name: &'a str,
    /// What the fabric must have been started with, if the caller minds.
    pub settings: Option<String>,
    pub launch: Launch,
}

impl Named<'_> {
    pub(crate) fn run(&self, command: Command) -> Result<ExitStatus, Error> {
        if !(1..=LONGEST_NAME).contains(&self.name.len()) {
            return Err(Error::Config(format!(
                "a fabric's name must have 1 to {LONGEST_NAME} bytes"
            )));
        } else if !self.launch.foreground {
            let calls = "only `run_in_foreground` and `enter` can join a named fabric";
            return Err(Error::Config(calls.into()));
        }
        // This comes first, or the fabric would become an orphan of this process.
        let (socket, dir) = self.join()?;
        let signals = launch::take_foreground()?;
        let (lender, borrower) = Lender::pair().context("make a socket pair")?;
        let mut program =
            Program::start(command, &dir, Some(&signals), self.launch.config.memlock_limit)?;
        let stderr = io::stderr();
        // If the fabric has stopped meanwhile, its reason is there to be read.
        let _ = socket
            .send(&true, &[program.listener.fd.as_fd(), borrower.0.0.as_fd(), stderr.as_fd()]);
        drop(borrower);

        let result = self.attend(&program, &socket, lender);
        let status = program.stop();
        let _ = rustix::net::shutdown(&socket.0, Shutdown::Write);
        // The fabric closes the socket once it has let go, or says what has stopped it.
        let verdict = match socket.receive::<Answer>() {
            Ok((Err(reason), _)) => Err(self.error(reason)),
            _ => Ok(()),
        };
        orphans::kill_all(&program.listener, &[], &dir, true);
        result.and(verdict).and(status)
    }

    fn error(&self, reason: impl Into<String>) -> Error {
        Error::Fabric { name: self.name.into(), reason: reason.into() }
    }

    /// Joins the fabric, after starting it if need be, and returns its directory.
    fn join(&self) -> Result<(Socket, PathBuf), Error> {
        // An abstract name goes with its last descriptor, so none is ever stale.
        let name = format!("mlx5-emulator/{}/{}", rustix::process::geteuid().as_raw(), self.name);
        let address =
            SocketAddrUnix::new_abstract_name(name.as_bytes()).context("name the fabric")?;
        let started = Instant::now();
        while started.elapsed() < TIMEOUT {
            let socket = Socket::unconnected(TIMEOUT).context("make a socket")?;
            match rustix::net::bind(&socket.0, &address) {
                Ok(()) => self.start(socket)?,
                Err(Errno::ADDRINUSE) => {}
                Err(errno) => return Err(errno).context("name the fabric"),
            }
            let socket = Socket::unconnected(TIMEOUT).context("make a socket")?;
            // This fails if the fabric does not listen yet, or if its last member has just left.
            if rustix::net::connect(&socket.0, &address).is_ok() {
                if !socket.is_same_user() {
                    return Err(self.error("another user holds that name; choose another"));
                }
                let greeting: Greeting = (VERSION.into(), self.settings.clone());
                let _ = socket.send(&greeting, &[]);
                if let Ok((answer, _)) = socket.receive::<Answer>() {
                    return Ok((socket, answer.map_err(|reason| self.error(reason))?));
                }
            }
            std::thread::sleep(RETRY);
        }
        Err(self.error(format!("it did not answer within {TIMEOUT:?}; choose another name")))
    }

    /// Starts the process that serves the fabric.
    fn start(&self, door: Socket) -> Result<(), Error> {
        rustix::net::listen(&door.0, BACKLOG).context("name the fabric")?;
        let kept = door.0.as_raw_fd();
        let prepare = || {
            let dir = launch::make_dir()?;
            Ok((Supervisor::new(self.launch.config.clone(), dir.path())?, dir))
        };
        let serve = move |outcome: Result<(Supervisor, TempDir), Error>| {
            let mut members = Members::new(door, self.settings.clone());
            match outcome {
                Ok((mut supervisor, dir)) => {
                    members.set_dir(dir.path());
                    launch::prepare_to_serve(true);
                    if let Err(error) = supervisor.run(&mut Served::Members(&mut members), None) {
                        members.dismiss(&error.to_string());
                    }
                }
                Err(error) => members.dismiss(&error.to_string()),
            }
        };
        sys::detach(kept, prepare, serve).context("start the fabric's process")
    }

    /// Waits for the program to end, and meanwhile passes signals on and lends its memory.
    fn attend(&self, program: &Program, socket: &Socket, lender: Lender) -> Result<(), Error> {
        let (started, timeout) = (Instant::now(), self.launch.timeout);
        let mut lender = Some(lender);
        loop {
            let left = timeout
                .map(|limit| limit.checked_sub(started.elapsed()).ok_or(Error::TimedOut(limit)));
            let left = left.transpose()?.and_then(|left| Timespec::try_from(left).ok());
            let others = [
                program.signals.map(|ours| ours.fd.as_fd()),
                lender.as_ref().map(|it| it.0.0.as_fd()),
            ];
            let fds = [socket.0.as_fd(), program.pidfd.as_fd()]
                .into_iter()
                .chain(others.into_iter().flatten());
            let mut fds: Vec<_> =
                fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let _ = rustix::event::poll(&mut fds, left.as_ref());
            let [has_stopped, has_ended, is_signalled, is_asked] =
                [0, 1, 2, 3].map(|index| fds.get(index).is_some_and(|fd| !fd.revents().is_empty()));
            if has_stopped {
                return Err(self.error(match socket.receive::<Answer>() {
                    Ok((Err(reason), _)) => reason,
                    _ => "its process has gone".into(),
                }));
            } else if has_ended {
                return Ok(());
            } else if is_signalled {
                program.forward_signals();
            }
            lender = lender.filter(|lender| !is_asked || lender.lend().is_ok());
        }
    }
}
