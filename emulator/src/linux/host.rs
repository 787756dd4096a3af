//! The kernel layer's view of real processes: their descriptors, mappings and limits.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::rc::Rc;
use std::sync::RwLock;

use rustix::fs::{MemfdFlags, OFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, PidfdFlags, Resource, getrlimit, pidfd_open};

use super::seccomp::Syscall;
use super::sys::{self, errno};
use crate::kernel::{ChannelId, Host, Inode};
use crate::nic::memory::dma::{AddressSpace, Dma, Space};
use crate::nic::queue::uar::UarMemory;

/// The size of a device file, which is sparse. A program maps its UAR pages with a plain `mmap`.
const DEVICE_FILE_BYTES: u64 = 1 << 36;
/// The most that a channel holds: the largest pipe that Linux allows any user.
const CHANNEL_BYTES: usize = 1 << 20;

/// Held, shared, while this process has a reading end of a channel. A child forked meanwhile for
/// another emulator would keep the channel open, and its context alive, until its `exec`.
static READERS: RwLock<()> = RwLock::new(());

pub(super) fn without_readers<T>(spawn: impl FnOnce() -> T) -> T {
    let _alone = READERS.write();
    spawn()
}

struct DeviceFile {
    file: File,
    identity: (u64, u64),
    device: usize,
}

#[derive(Default)]
pub(super) struct Linux {
    /// The call being served.
    pub syscall: Option<Syscall>,
    /// By PID, each with a pidfd, which reports its end before the PID can be reused.
    pub processes: BTreeMap<i32, (Space, OwnedFd)>,
    /// By context.
    devices: BTreeMap<u32, DeviceFile>,
    /// The writing ends of pipes, by inode.
    pub channels: BTreeMap<ChannelId, File>,
}

fn identity(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl Linux {
    /// A path in the caller's directory under `/proc`.
    fn proc(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.syscall.as_ref().map_or(0, |syscall| syscall.tid))
    }

    fn path_of(&self, fd: i32) -> String {
        self.proc(&format!("fd/{fd}"))
    }

    fn add_fd(&self, fd: impl AsFd) -> Result<u32> {
        self.syscall.as_ref().ok_or(Errno::SRCH)?.add_fd(fd.as_fd())
    }

    /// The memory of the process that a thread belongs to, which outlives the thread.
    pub(super) fn space_of(&mut self, tid: i32, dma: &mut Dma) -> Result<Space> {
        let pid = if self.processes.contains_key(&tid) {
            tid
        } else {
            let status = fs::read(format!("/proc/{tid}/status")).map_err(errno)?;
            sys::status_field(&status, "Tgid:").ok_or(Errno::SRCH)?
        };
        if let Some((space, _)) = self.processes.get(&pid) {
            return Ok(*space);
        }
        let pidfd = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let process = self.syscall.as_ref().ok_or(Errno::SRCH)?.process(pid);
        let space = Space(dma.spaces.insert(|_| Rc::new(process)));
        self.processes.insert(pid, (space, pidfd));
        Ok(space)
    }

    /// Opens a new device file in the caller, and returns its descriptor.
    pub(super) fn open_device(&mut self, context: u32, device: usize) -> Result<u32> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create(format!("uverbs{device}"), flags)?);
        file.set_len(DEVICE_FILE_BYTES).map_err(errno)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let identity = identity(&file.metadata().map_err(errno)?);
        let fd = self.add_fd(&file)?;
        self.devices.insert(context, DeviceFile { file, identity, device });
        Ok(fd)
    }

    /// Makes a channel, and gives the caller its reading end, under `number` if there is one.
    pub(super) fn open_pipe(&mut self, number: Option<u32>) -> Result<(ChannelId, u32)> {
        let _reading = READERS.read();
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        let channel = ChannelId(rustix::fs::fstat(&writer)?.st_ino);
        let fd =
            self.syscall.as_ref().ok_or(Errno::SRCH)?.add_fd_as(reader.as_fd(), number, true)?;
        self.channels.insert(channel, writer.into());
        Ok((channel, fd))
    }

    /// The context and the device behind one of the caller's descriptors, if it is a device file.
    pub(super) fn find_device(&self, fd: i32) -> Option<(u32, usize)> {
        if self.devices.is_empty() {
            return None;
        }
        let wanted = identity(&fs::metadata(self.path_of(fd)).ok()?);
        let (context, file) = self.devices.iter().find(|(_, file)| file.identity == wanted)?;
        Some((*context, file.device))
    }
}

impl Host for Linux {
    fn is_mapped(&self, range: Range<u64>, writable: bool) -> bool {
        let tid = self.syscall.as_ref().map(|syscall| syscall.tid);
        tid.is_some_and(|tid| super::maps::is_mapped(tid, range, writable))
    }

    fn lowered_memlock_limit(&self) -> Option<u64> {
        let limits = fs::read_to_string(self.proc("limits")).ok()?;
        let line = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?;
        let limit = line.split_whitespace().next()?.parse().ok()?;
        getrlimit(Resource::Memlock).current.is_none_or(|ours| limit < ours).then_some(limit)
    }

    fn page_size(&self) -> u64 {
        rustix::param::page_size() as u64
    }

    fn map_uar(&mut self, context: u32, offset: u64) -> Result<UarMemory> {
        let device = self.devices.get(&context).filter(|_| offset < DEVICE_FILE_BYTES);
        Ok(Box::new(sys::SharedPage::map(&device.ok_or(Errno::NOMEM)?.file, offset)?))
    }

    fn close_device(&mut self, context: u32) {
        self.devices.remove(&context);
    }

    fn open_file(&mut self, fd: i32, writable: bool) -> Result<(Rc<dyn AddressSpace>, u64)> {
        let path = self.path_of(fd);
        let metadata = fs::metadata(&path).map_err(|_| Errno::BADF)?;
        if !metadata.is_file() {
            return Err(Errno::INVAL);
        }
        // Reopening the file must not exceed the descriptor's access mode, which its link shows.
        let mode = fs::symlink_metadata(&path).map_err(errno)?.mode();
        let needed = libc::S_IRUSR | if writable { libc::S_IWUSR } else { 0 };
        if mode & needed != needed {
            return Err(Errno::ACCESS);
        }
        let file = File::options().read(true).write(writable).open(&path).map_err(errno)?;
        Ok((Rc::new(file), metadata.len()))
    }

    fn inode(&mut self, fd: i32) -> Result<Inode> {
        let file = File::options().read(true).custom_flags(libc::O_PATH).open(self.path_of(fd));
        let file = file.map_err(|_| Errno::BADF)?;
        Ok(Inode { identity: identity(&file.metadata().map_err(errno)?), _open: Some(file) })
    }

    fn open_channel(&mut self) -> Result<(ChannelId, u32)> {
        self.open_pipe(None)
    }

    fn hang_up(&mut self, channel: ChannelId) {
        self.channels.remove(&channel);
    }

    fn find_channel(&mut self, fd: i32) -> Option<ChannelId> {
        Some(ChannelId(fs::metadata(self.path_of(fd)).ok()?.ino()))
    }

    fn post_event(&mut self, channel: ChannelId, event: &[u8]) -> bool {
        let Some(pipe) = self.channels.get(&channel) else { return false };
        match rustix::io::write(pipe, event) {
            // Few pipes need their largest size, and it counts against the user's limit.
            Err(Errno::AGAIN) => rustix::pipe::fcntl_setpipe_size(pipe, CHANNEL_BYTES)
                .and_then(|_| rustix::io::write(pipe, event))
                .is_ok(),
            result => result.is_ok(),
        }
    }

    fn drain_events(&mut self, channel: ChannelId) -> Vec<u8> {
        let (mut events, _reading) = (Vec::new(), READERS.read());
        // The emulator keeps no reading end, so that it can tell when the program closes its own.
        let reader = self.channels.get(&channel).map(|pipe| {
            let path = format!("/proc/self/fd/{}", pipe.as_raw_fd());
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        });
        if let Some(Ok(mut reader)) = reader {
            // The read ends with "would block", and keeps the bytes so far.
            let _ = reader.read_to_end(&mut events);
        }
        events
    }
}
