//! A named fabric's side of those who join it.
//!
//! A member sends a [`Greeting`], and gets an [`Answer`]. Then it starts its program, and hands over
//! that program's listener. It leaves by closing its socket.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use rustix::net::SocketFlags;

use super::lender::Lender;
use super::messages::Socket;
use super::seccomp::Listener;

/// Each side answers at once, unless the machine is very busy or the other has been stopped.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The most members, each of which takes four descriptors.
const MOST: usize = 1024;

/// The member's version, and its settings unless it has none. No version may change this form.
pub(super) type Greeting = (String, Option<String>);
/// The fabric's directory, or why the member is not or no longer on the fabric.
pub(super) type Answer = Result<PathBuf, String>;

pub(super) struct Member {
    pub socket: Socket,
    is_welcome: bool,
    /// Its program's listener and its standard error, once the program runs.
    pub program: Option<(Rc<Listener>, OwnedFd)>,
}

pub(super) struct Members {
    /// The socket on which they call.
    pub door: Socket,
    /// In the order of their coming.
    pub list: BTreeMap<u64, Member>,
    callers: u64,
    settings: Option<String>,
    dir: PathBuf,
    /// The last to leave waits until this closes, so that it finds nothing left behind.
    last: Option<Member>,
}

impl Members {
    /// Waits for the first member.
    pub(super) fn new(door: Socket, settings: Option<String>) -> Self {
        let (list, dir) = Default::default();
        let mut members = Self { door, list, callers: 0, settings, dir, last: None };
        members.admit();
        members
    }

    pub(super) fn set_dir(&mut self, dir: &Path) {
        self.dir = dir.into();
    }

    /// Takes a call. An abstract socket has no permissions, so any user can make one.
    pub(super) fn admit(&mut self) {
        let Ok(fd) = rustix::net::accept_with(&self.door.0, SocketFlags::CLOEXEC) else { return };
        if let Some(socket) = Socket::new(fd, TIMEOUT).ok().filter(Socket::is_same_user) {
            self.callers += 1;
            self.list.insert(self.callers, Member { socket, is_welcome: false, program: None });
        }
    }

    /// Reads a member's next message. Anything unexpected ends its membership.
    pub(super) fn serve(&mut self, number: u64) {
        let Some(mut member) = self.list.remove(&number) else { return };
        let served =
            if member.is_welcome { take_program(&mut member) } else { self.greet(&mut member) };
        let leaver = match served {
            Ok(()) => self.list.insert(number, member),
            Err(_) => Some(member),
        };
        // The fabric prints where its oldest member does, and keeps no other's output open.
        if let Some((_, stderr)) = self.list.values().find_map(|member| member.program.as_ref()) {
            let _ = nix::unistd::dup2_stderr(stderr);
        }
        self.last = leaver.filter(|_| self.list.is_empty());
    }

    fn greet(&self, member: &mut Member) -> io::Result<()> {
        let ((version, settings), _) = member.socket.receive::<Greeting>()?;
        let answer: Answer = if version != VERSION {
            Err(format!("it runs on version {VERSION} of the emulator, not on {version}"))
        } else if settings.is_some() && settings != self.settings {
            Err("it runs already with other settings; give the same ones, or none".into())
        } else if self.list.len() >= MOST {
            Err(format!("it has {MOST} members already"))
        } else {
            Ok(self.dir.clone())
        };
        member.is_welcome = true;
        member.socket.send(&answer, &[])?;
        answer.map(drop).map_err(io::Error::other)
    }

    /// Tells every member why the fabric stops, and waits until each has stopped its program.
    pub(super) fn dismiss(&mut self, reason: &str) {
        for member in self.list.values() {
            let _ = member.socket.send(&Answer::Err(reason.into()), &[]);
        }
        for member in self.list.values() {
            // It may have two messages on their way.
            let _ = (0..3).try_for_each(|_| member.socket.receive::<()>().map(drop));
        }
    }
}

fn take_program(member: &mut Member) -> io::Result<()> {
    let (_, fds) = member.socket.receive::<bool>()?;
    let [listener, lender, stderr] = fds.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    let lender = Some(Rc::new(Lender(Socket(lender))));
    member.program = Some((Rc::new(Listener { fd: listener, lender }), stderr));
    Ok(())
}
