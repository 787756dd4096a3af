//! Reaching the memory of a process that is not the emulator's descendant.
//!
//! Yama lets only an ancestor reach a process, and a named fabric is the ancestor of none. But
//! Linux checks `/proc/PID/mem` only when it is opened. So the member that started the process
//! opens that file, and lends it to the fabric.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use super::messages::Socket;

/// A member answers at once, unless it has been stopped.
const TIMEOUT: Duration = Duration::from_secs(2);

fn open_memory(pid: i32) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))
}

/// Either end of the socket over which memory is lent.
#[derive(Debug)]
pub(super) struct Lender(pub Socket);

impl Lender {
    pub(super) fn pair() -> io::Result<(Self, Self)> {
        Socket::pair(TIMEOUT).map(|(one, other)| (Self(one), Self(other)))
    }

    /// The member's side: answers one request.
    pub(super) fn lend(&self) -> io::Result<()> {
        let (pid, _) = self.0.receive::<i32>()?;
        let file = open_memory(pid).ok();
        self.0.send(&pid, file.as_ref().map(AsFd::as_fd).as_slice())
    }

    /// The fabric's side. `EPERM` means that the member cannot reach the process either.
    pub(super) fn borrow_memory(&self, pid: i32) -> nix::Result<File> {
        self.0.send(&pid, &[]).map_err(|_| nix::Error::ESRCH)?;
        loop {
            // An answer to an earlier request may have come too late.
            let (answered, mut fds) = self.0.receive::<i32>().map_err(|_| nix::Error::ESRCH)?;
            if answered == pid {
                return fds.pop().map(File::from).ok_or(nix::Error::EPERM);
            }
        }
    }
}
