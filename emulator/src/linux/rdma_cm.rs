//! The device file of the RDMA CM.
//!
//! A program's descriptor is the reading end of a pipe, which is readable while its channel has an
//! event. Commands are plain `write`s, which the filter can tell from others only by the
//! descriptor's number. So a channel gets one from [`FIRST_CM_FD`] on.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};

use super::host::Linux;
use super::neighbours::Neighbours;
use super::seccomp::{FIRST_CM_FD, Syscall};
use super::sys::{self, errno};
use crate::cm::{self, Caller, Cm, Notice};
use crate::kernel::{ChannelId, Host, Kernel};
use crate::nic::device::Nic;

/// How often the threads that wait for an event are checked for a signal, if they are few.
const SIGNAL_CHECK: Duration = Duration::from_millis(10);
/// A channel's number has this many free ones below it, which other threads would take first.
const FREE_BELOW: usize = 32;
/// Linux turns this into `EINTR`, or restarts the call, as the signal's handler asks.
const ERESTARTSYS: i32 = 512;

/// The channels, as the process of one call sees them.
struct View<'a> {
    channels: &'a BTreeMap<ChannelId, VecDeque<Syscall>>,
    syscall: &'a Syscall,
}

impl cm::Host for View<'_> {
    fn has_address(&self, ip: IpAddr) -> bool {
        sys::has_address(ip)
    }

    fn find_channel(&self, fd: i32) -> Option<ChannelId> {
        if self.channels.is_empty() || fd < FIRST_CM_FD as i32 {
            return None;
        }
        let file = fs::metadata(self.syscall.path_of(fd)).ok()?;
        let channel = ChannelId(file.ino());
        (file.file_type().is_fifo() && self.channels.contains_key(&channel)).then_some(channel)
    }
}

/// A number for a channel in the caller's table.
fn free_number(syscall: &Syscall) -> Result<u32> {
    let fds = fs::read_dir(format!("/proc/{}/fd", syscall.tid)).map_err(errno)?.flatten();
    let used: BTreeSet<u32> = fds.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    let mut free = (0..).filter(|number| !used.contains(number)).skip(FREE_BELOW);
    free.find(|number| *number >= FIRST_CM_FD).ok_or(Errno::MFILE)
}

fn is_blocking(syscall: &Syscall) -> bool {
    let flags = super::sys::descriptor_flags(syscall.tid, syscall.args[0] as i32);
    flags.is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
}

/// Whether a signal waits for the thread of a call that the emulator has received. Linux then
/// changes the thread's sleep to one that only its death ends, which shows as state `D`.
fn is_signalled(syscall: &Syscall) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", syscall.tid)).unwrap_or_default();
    stat.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" D"))
}

#[derive(Default)]
pub(super) struct CmFiles {
    cm: Cm,
    /// The open channels, each with the calls that wait for an event on it.
    channels: BTreeMap<ChannelId, VecDeque<Syscall>>,
    /// The calls whose channel another thread has closed. In Linux too they wait for a signal.
    stranded: VecDeque<Syscall>,
    /// When to check the calls that wait, if there may be any.
    next_check: Option<Instant>,
}

impl CmFiles {
    pub(super) fn open(&mut self, host: &mut Linux, syscall: &Syscall) -> Result<u32> {
        // Linux gives `EBADF` for a number beyond the caller's limit.
        let opened = host.open_pipe(Some(free_number(syscall)?));
        let (channel, fd) =
            opened.map_err(|errno| if errno == Errno::BADF { Errno::MFILE } else { errno })?;
        self.channels.insert(channel, VecDeque::new());
        Ok(fd)
    }

    pub(super) fn find_channel(&self, syscall: &Syscall, fd: i32) -> Option<ChannelId> {
        cm::Host::find_channel(&View { channels: &self.channels, syscall }, fd)
    }

    pub(super) fn close(&mut self, nic: &Nic, channel: ChannelId) {
        if let Some(waiting) = self.channels.remove(&channel) {
            self.stranded.extend(waiting);
            self.cm.close(nic, channel);
        }
    }

    pub(super) fn remove_device(&mut self, nic: &Nic, device: usize) {
        self.cm.remove_device(nic, device);
    }

    /// Serves a `write` to a channel. Returns `None` if the call must wait for an event.
    pub(super) fn write(
        &mut self,
        nic: &Nic,
        channel: ChannelId,
        syscall: &Syscall,
    ) -> Option<Result<u32>> {
        let [_, addr, len, ..] = syscall.args;
        let host = &View { channels: &self.channels, syscall };
        match self.cm.write(nic, &Caller { memory: &syscall.caller(), host, channel }, addr, len) {
            Err(Errno::AGAIN) if is_blocking(syscall) => {
                self.channels.entry(channel).or_default().push_back(syscall.clone());
                self.next_check.get_or_insert_with(|| Instant::now() + SIGNAL_CHECK);
                None
            }
            result => Some(result.map(|()| len as u32)),
        }
    }

    /// How soon [`run`](Self::run) has something to do. A paused NIC's clock fires no timer.
    pub(super) fn sleep_time(&self, nic: &Nic, paused: bool) -> Option<Duration> {
        let timer = self.cm.next_deadline().filter(|_| !paused);
        let check = self.next_check.map(|time| time.saturating_duration_since(Instant::now()));
        timer.map(|time| time.saturating_sub(nic.now)).into_iter().chain(check).min()
    }

    /// Fires timers, passes events on, and ends the waits that a signal interrupts.
    pub(super) fn run(&mut self, kernel: &mut Kernel<Linux>, neighbours: &mut Neighbours) {
        self.cm.tick(&kernel.nic);
        let mut woken = Vec::new();
        while let Some(notice) = self.cm.notices.pop_front() {
            match notice {
                Notice::Event(channel) => {
                    kernel.host.post_event(channel, &[0]);
                    woken.extend(self.wake(&kernel.nic, channel));
                }
                Notice::Empty(channel) => _ = kernel.host.drain_events(channel),
                Notice::Listening(service, listens) => neighbours.advertise(service, listens),
                Notice::Refused(service) => neighbours.check_request(service),
            }
        }
        // Only now do the descriptors show whether any event is left.
        woken.into_iter().for_each(|(syscall, result)| syscall.respond(Some(result)));
        if self.next_check.is_some_and(|time| time <= Instant::now()) {
            self.interrupt();
        }
    }

    /// Serves the call that has waited longest on a channel.
    fn wake(&mut self, nic: &Nic, channel: ChannelId) -> Option<(Syscall, Result<u32>)> {
        let waiting = self.channels.get_mut(&channel)?;
        let syscall = std::iter::from_fn(|| waiting.pop_front()).find(Syscall::is_waiting)?;
        self.write(nic, channel, &syscall).map(|result| (syscall, result))
    }

    fn interrupt(&mut self) {
        let (started, mut any_waits) = (Instant::now(), false);
        for waiting in self.channels.values_mut().chain([&mut self.stranded]) {
            waiting.retain(|syscall| {
                if is_signalled(syscall) {
                    syscall.respond(Some(Err(Errno::from_raw_os_error(ERESTARTSYS))));
                }
                syscall.is_waiting()
            });
            any_waits |= !waiting.is_empty();
        }
        // However many threads wait, checking them takes a small part of the time.
        self.next_check =
            any_waits.then(|| Instant::now() + SIGNAL_CHECK.max(started.elapsed() * 20));
    }
}
