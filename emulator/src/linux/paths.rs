//! Showing the emulator's tree in place of the host's `/sys` and `/dev/infiniband`.
//!
//! A mount would need root or a user namespace, which many systems forbid. So each call that names
//! a path comes here. Once a program has a directory of the tree open, Linux does the rest.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::memory::PTRACE_ADVICE;
use super::seccomp::Syscall;
use super::stat::{self, Format};
use super::sys::errno;
use super::sysfs::Node;
use crate::config::report;

/// What a call does with its path.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Open(OFlags),
    /// With the address for the reply.
    Stat(Format, u64),
    Access(i32),
    /// With the address and the size of a buffer.
    ReadLink(u64, i32),
    ChangeDir,
    /// A call on extended attributes, of which sysfs has none.
    Xattr,
}

/// A system call that names a file.
#[derive(Debug)]
pub(super) struct PathCall {
    /// Where a relative path starts. With an empty path, the call is about this descriptor.
    pub dir: i32,
    pub path: PathBuf,
    pub action: Action,
    /// Whether a link at the end of the path is followed.
    follows: bool,
}

impl PathCall {
    pub(super) fn read(syscall: &Syscall) -> Option<Self> {
        const CWD: u64 = libc::AT_FDCWD as u64;
        let [a, b, c, d, e, _] = syscall.args;
        let open = |flags: u64| {
            let flags = OFlags::from_bits_retain(flags as u32);
            (Action::Open(flags), !flags.contains(OFlags::NOFOLLOW))
        };
        let follows = |flags: u64| flags as i32 & libc::AT_SYMLINK_NOFOLLOW == 0;
        let stat = |buffer| Action::Stat(Format::Stat, buffer);
        let (dir, addr, (action, follows)) = match syscall.number {
            libc::SYS_openat => (a, b, open(c)),
            libc::SYS_fstat => (a, 0, (stat(b), true)),
            libc::SYS_newfstatat => (a, b, (stat(c), follows(d))),
            libc::SYS_statx => (a, b, (Action::Stat(Format::Statx, e), follows(c))),
            libc::SYS_faccessat => (a, b, (Action::Access(c as i32), true)),
            libc::SYS_faccessat2 => (a, b, (Action::Access(c as i32), follows(d))),
            libc::SYS_readlinkat => (a, b, (Action::ReadLink(c, d as i32), false)),
            libc::SYS_chdir => (CWD, a, (Action::ChangeDir, true)),
            libc::SYS_getxattr | libc::SYS_listxattr => (CWD, a, (Action::Xattr, true)),
            libc::SYS_lgetxattr | libc::SYS_llistxattr => (CWD, a, (Action::Xattr, false)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => (CWD, a, open(b)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_stat | libc::SYS_lstat => {
                (CWD, a, (stat(b), syscall.number == libc::SYS_stat))
            }
            #[cfg(target_arch = "x86_64")]
            libc::SYS_access => (CWD, a, (Action::Access(b as i32), true)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_readlink => (CWD, a, (Action::ReadLink(b, c as i32), false)),
            _ => return None,
        };
        let path = if addr == 0 { PathBuf::new() } else { read_path(syscall, addr)? };
        Some(Self { dir: dir as i32, path, action, follows })
    }

    /// The path from the root, if the call may concern the tree.
    fn absolute(&self, tid: i32) -> Option<PathBuf> {
        let names_class = |part: &std::ffi::OsStr| part.as_bytes().starts_with(b"infiniband");
        if self.path.is_absolute() {
            return Some(self.path.clone());
        } else if !self.path.iter().any(names_class) {
            return None;
        }
        let start = if self.dir == libc::AT_FDCWD { "cwd" } else { &format!("fd/{}", self.dir) };
        Some(fs::read_link(format!("/proc/{tid}/{start}")).ok()?.join(&self.path))
    }
}

/// A path, if it is short enough to be in the tree. The read may stop at an unmapped page.
fn read_path(syscall: &Syscall, addr: u64) -> Option<PathBuf> {
    let mut bytes = [0; 512];
    let read = syscall.caller().read_some(addr, &mut bytes);
    // A process that has made itself undumpable, or is no longer a descendant, is out of reach.
    if read == Err(nix::Error::EPERM) {
        static WARNED: Once = Once::new();
        let tid = syscall.tid;
        WARNED.call_once(|| report(format!("process {tid} will see no device; {PTRACE_ADVICE}")));
    }
    let len = bytes[..read.ok()?].iter().position(|byte| *byte == 0)?;
    Some(OsString::from_vec(bytes[..len].into()).into())
}

/// Writes a call's reply.
pub(super) fn reply(syscall: &Syscall, addr: u64, bytes: &[u8]) -> Result<u32> {
    let written = syscall.caller().write_some(&[(addr, bytes.len())], bytes);
    if written == Ok(bytes.len()) { Ok(0) } else { Err(Errno::FAULT) }
}

/// A file of the tree.
pub(super) struct Found {
    path: PathBuf,
    /// Opened with `O_PATH`.
    file: File,
    metadata: Metadata,
    pub node: Option<Node>,
}

pub(super) struct Overlay {
    root: File,
    /// The directories that programs have changed to, by inode.
    entered: BTreeMap<u64, File>,
}

impl Overlay {
    pub(super) fn new(root: &Path) -> io::Result<Self> {
        Ok(Self { root: File::open(root)?, entered: BTreeMap::new() })
    }

    /// No `..` leads out of the tree, so a program gets only what describes the devices.
    fn open(&self, path: &Path, flags: OFlags) -> Result<File> {
        let flags = flags | OFlags::CLOEXEC;
        let open =
            |_| rustix::fs::openat2(&self.root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
        // Linux gives up on a `..` if any file on the host is renamed at that moment.
        let settled = (0..1000).map(open).find(|result| !matches!(result, Err(Errno::AGAIN)));
        settled.unwrap_or(Err(Errno::AGAIN)).map(File::from)
    }

    /// The file that a call names, or `None` if the host answers for its path. The host's own RDMA
    /// devices are hidden. Elsewhere in `/sys`, the tree only adds what the host lacks.
    pub(super) fn find(&self, syscall: &Syscall, call: &PathCall) -> Option<Result<Found>> {
        let path = call.absolute(syscall.tid)?;
        let parts: Vec<_> = path.iter().skip(1).take(4).map(OsStrExt::as_bytes).collect();
        let (is_ours, node) = match parts[..] {
            [b"dev", b"infiniband", name] => {
                (true, str::from_utf8(name).ok().and_then(Node::named))
            }
            [b"dev", b"infiniband", ..] => (true, None),
            [b"sys", b"class", class, ..] => (class.starts_with(b"infiniband"), None),
            [b"sys", ..] => (false, None),
            _ => return None,
        };
        let flags = if call.follows { OFlags::PATH } else { OFlags::PATH | OFlags::NOFOLLOW };
        let file = self.open(&path, flags);
        (is_ours || file.is_ok() && fs::symlink_metadata(&path).is_err()).then(|| {
            let file = file?;
            Ok(Found { metadata: file.metadata().map_err(errno)?, path, file, node })
        })
    }

    /// Serves a call on a file of the tree, but for opening a node.
    pub(super) fn serve(
        &mut self,
        syscall: &Syscall,
        call: &PathCall,
        found: Found,
    ) -> Result<u32> {
        let Found { path, file, metadata, node } = found;
        Ok(match call.action {
            Action::Open(flags) if flags.intersects(OFlags::ACCMODE) => return Err(Errno::ACCESS),
            Action::Open(flags) => {
                let kept = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::NONBLOCK;
                let file = self.open(&path, flags & kept)?;
                syscall.add_fd_as(file.as_fd(), None, flags.contains(OFlags::CLOEXEC))?
            }
            Action::Stat(format, addr) => {
                reply(syscall, addr, &stat::describe(format, &metadata, node))?
            }
            Action::Access(mode) => {
                let writes = mode & libc::W_OK != 0 && node.is_none();
                let runs = mode & libc::X_OK != 0 && metadata.is_file();
                if writes || runs { Err(Errno::ACCESS) } else { Ok(0) }?
            }
            Action::ReadLink(addr, size) if metadata.is_symlink() && size > 0 => {
                let mut target = rustix::fs::readlinkat(&file, "", Vec::new())?.into_bytes();
                target.truncate(size as usize);
                reply(syscall, addr, &target)?;
                target.len() as u32
            }
            Action::ReadLink(..) => return Err(Errno::INVAL),
            Action::ChangeDir if metadata.is_dir() => {
                let dir = self.entered.entry(metadata.ino()).or_insert(file);
                return Err(enter(syscall, dir));
            }
            Action::ChangeDir => return Err(Errno::NOTDIR),
            Action::Xattr => return Err(Errno::OPNOTSUPP),
        })
    }
}

/// The response to a `chdir` whose path leads to `dir`.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn enter(syscall: &Syscall, dir: &File) -> Errno {
    let (tid, path) = (syscall.tid, format!("/proc/{}/fd/{}", std::process::id(), dir.as_raw_fd()));
    #[cfg(target_arch = "x86_64")]
    if let Some(restart) = super::chdir::redirect(tid, &path, super::tracer::stop) {
        return restart;
    }
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        report(format!(
            "process {tid} cannot be traced, so it cannot change to a directory of the devices; \
             name the files by their whole paths"
        ));
    });
    Errno::ACCESS
}
