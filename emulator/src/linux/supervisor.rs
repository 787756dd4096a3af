//! The event loop: one thread that serves calls and requests, and runs the NIC between them.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::breaches::Breaches;
use super::calls::{Calls, Outcome};
use super::control::{self, Reply, Request};
use super::error::{Context, Error};
use super::host::Linux;
use super::members::Members;
use super::neighbours::Neighbours;
use super::paths::Overlay;
use super::pcap;
use super::program::Program;
use super::seccomp::Listener;
use super::sysfs::Sysfs;
use crate::config::{Config, trace};
use crate::kernel::{ChannelId, Kernel};
use crate::nic::device::{AsyncEvent, Health};
use crate::nic::fabric::port::PortId;
use crate::nic::queue::qp::State;

/// No doorbell can wake this thread, so it polls: without a break for this long after any work, and
/// then after sleeps that grow with the time idle.
const SPIN: Duration = Duration::from_micros(25);
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// While the NIC is busy, descriptors are polled this often.
const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// A client sends each request in one piece and then reads, so nothing should ever wait this long.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// What a descriptor stands for. Ready ones are served in this order: what has ended comes
/// before any call that may have followed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Channel(ChannelId),
    Process(i32),
    Signals,
    /// With the number of its member, or 0.
    Listener(u64),
    Client(usize),
    Socket,
    Door,
    Member(u64),
    Program,
}

/// Whose calls a fabric serves. It lasts as long as they do.
pub(super) enum Served<'a> {
    Program(&'a Program<'a>),
    Members(&'a mut Members),
}

impl Served<'_> {
    fn sources(&self) -> Vec<(Source, BorrowedFd<'_>)> {
        let mut sources = Vec::new();
        match self {
            Self::Program(program) => {
                sources.push((Source::Listener(0), program.listener.fd.as_fd()));
                sources.push((Source::Program, program.pidfd.as_fd()));
                sources
                    .extend(program.signals.map(|signals| (Source::Signals, signals.fd.as_fd())));
            }
            Self::Members(members) => {
                sources.push((Source::Door, members.door.0.as_fd()));
                for (&number, member) in &members.list {
                    sources.push((Source::Member(number), member.socket.0.as_fd()));
                    sources.extend(
                        self.listener(number).map(|it| (Source::Listener(number), it.fd.as_fd())),
                    );
                }
            }
        }
        sources
    }

    fn listener(&self, member: u64) -> Option<&Rc<Listener>> {
        match self {
            Self::Program(program) => Some(&program.listener),
            Self::Members(members) => Some(&members.list.get(&member)?.program.as_ref()?.0),
        }
    }
}

pub(super) struct Supervisor {
    pub kernel: Kernel<Linux>,
    socket: UnixListener,
    sysfs: Sysfs,
    calls: Calls,
    clients: Vec<Option<UnixStream>>,
    paused: bool,
    pcap: Option<File>,
    breaches: Breaches,
    failure: Option<Error>,
}

impl Supervisor {
    /// Makes a fabric, whose files go in `dir`.
    pub(super) fn new(config: Config, dir: &Path) -> Result<Self, Error> {
        let pcap = config.pcap.as_deref().map(pcap::create).transpose();
        let (paused, kernel) = (config.paused, Kernel::new(config, Linux::default()));
        let sysfs = Sysfs::build(dir.join("root"), &kernel.nic).context("describe the devices")?;
        let overlay = Overlay::new(&sysfs.root).context("describe the devices")?;
        Ok(Self {
            kernel,
            socket: UnixListener::bind(dir.join(control::SOCKET))
                .context("open the control socket")?,
            sysfs,
            calls: Calls { overlay, cm: Default::default(), neighbours: Neighbours::new(dir) },
            clients: Vec::new(),
            paused,
            pcap: pcap.context("create the capture file")?,
            breaches: Breaches::default(),
            failure: None,
        })
    }

    /// Serves until nobody is left, a rule is broken or the time is up.
    pub(super) fn run(
        &mut self,
        served: &mut Served,
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        let started = Instant::now();
        let (mut ticked, mut polled, mut worked) = (started, started, started);
        loop {
            let now = Instant::now();
            if !self.paused {
                self.kernel.nic.tick(now - ticked);
                // Polling thousands of pages between any two commands would make set-up quadratic.
                self.kernel.nic.hurried = now.saturating_duration_since(worked) < LONGEST_SLEEP;
                if self.kernel.nic.run_round() {
                    worked = Instant::now();
                }
            }
            self.drain_nic();
            ticked = now;
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            } else if let Some(timeout) = timeout.filter(|timeout| now - started >= *timeout) {
                return Err(Error::TimedOut(timeout));
            } else if matches!(served, Served::Members(members) if members.list.is_empty()) {
                return Ok(());
            }

            let left = timeout.map(|timeout| timeout - (now - started));
            let idle = now.saturating_duration_since(worked);
            let cm = self.calls.cm.sleep_time(&self.kernel.nic, self.paused);
            let sleep = [self.sleep_time(idle), left, cm].into_iter().flatten().min();
            if sleep == Some(Duration::ZERO) && now - polled < POLL_INTERVAL {
                continue;
            }
            let was_paused = self.paused;
            let sources = self.poll(served, sleep);
            polled = Instant::now();
            for source in sources {
                match source {
                    Source::Program => return self.failure.take().map_or(Ok(()), Err),
                    // A doorbell often follows a command closely.
                    source if self.serve(served, source) => worked = polled - SPIN,
                    _ => {}
                }
            }
            self.clients.retain(Option::is_some);
            if was_paused {
                ticked = Instant::now();
            }
        }
    }

    /// How long to wait for a descriptor, after `idle` without work. `None` is no limit.
    fn sleep_time(&self, idle: Duration) -> Option<Duration> {
        let nic = &self.kernel.nic;
        if self.paused || nic.uars.is_empty() {
            return None;
        } else if idle < SPIN {
            return Some(Duration::ZERO);
        }
        let timer = nic.next_deadline().map_or(Duration::MAX, |time| time.saturating_sub(nic.now));
        Some((idle / 8).min(timer).clamp(SHORTEST_SLEEP, LONGEST_SLEEP))
    }

    fn poll(&self, served: &Served, timeout: Option<Duration>) -> Vec<Source> {
        let (host, mut watched) = (&self.kernel.host, served.sources());
        watched.push((Source::Socket, self.socket.as_fd()));
        // The writing end of a pipe is never readable, but reports the loss of its readers.
        watched.extend(host.channels.iter().map(|(id, pipe)| (Source::Channel(*id), pipe.as_fd())));
        let processes = host.processes.iter();
        watched.extend(processes.map(|(pid, (_, pidfd))| (Source::Process(*pid), pidfd.as_fd())));
        let clients = self.clients.iter().flatten().enumerate();
        watched.extend(clients.map(|(index, client)| (Source::Client(index), client.as_fd())));
        // Descriptors are examined in this order, so one that ended before a call is seen with it.
        watched.sort_by_key(|(source, _)| std::cmp::Reverse(*source));

        let mut fds: Vec<_> =
            watched.iter().map(|(_, fd)| PollFd::from_borrowed_fd(*fd, PollFlags::IN)).collect();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = rustix::event::poll(&mut fds, timeout.as_ref());
        let is_ready = |(source, fd): &(Source, &PollFd)| match source {
            Source::Listener(_) => fd.revents().contains(PollFlags::IN),
            _ => !fd.revents().is_empty(),
        };
        let sources = watched.iter().map(|(source, _)| *source).zip(&fds).rev();
        sources.filter(is_ready).map(|(source, _)| source).collect()
    }

    /// Serves a ready descriptor. Returns whether it brought a command or a control request.
    fn serve(&mut self, served: &mut Served, source: Source) -> bool {
        match source {
            _ if self.failure.is_some() => {}
            Source::Channel(channel) => {
                self.kernel.host.channels.remove(&channel);
                self.kernel.channel_closed(channel);
                self.calls.cm.close(&self.kernel.nic, channel);
            }
            Source::Process(pid) => {
                if let Some((space, _)) = self.kernel.host.processes.remove(&pid) {
                    self.kernel.process_ended(space);
                }
            }
            Source::Listener(member) => {
                return served.listener(member).is_some_and(|listener| self.serve_call(listener));
            }
            Source::Client(index) => {
                let client = self.clients[index].take();
                self.clients[index] = client.filter(|client| self.serve_client(client));
                return true;
            }
            Source::Socket => {
                self.clients.push(self.socket.accept().ok().map(|(client, _)| client))
            }
            _ => match (served, source) {
                (Served::Program(program), _) => program.forward_signals(),
                (Served::Members(members), Source::Member(number)) => members.serve(number),
                (Served::Members(members), _) => members.admit(),
            },
        }
        false
    }

    fn serve_call(&mut self, listener: &Rc<Listener>) -> bool {
        let Some(syscall) = listener.receive() else { return false };
        let (running, mut is_command) = (!self.paused, false);
        let outcome = self.calls.serve(&mut self.kernel, &syscall, |kernel| {
            (is_command, kernel.nic.hurried) = (true, true);
            // A card would have acted on every doorbell that came before this command.
            if running {
                kernel.nic.run_round();
                kernel.deliver_events();
            }
        });
        if running && is_command {
            self.kernel.nic.run_round();
        }
        self.drain_nic();
        if let (Outcome::Done(result), None) = (outcome, &self.failure) {
            syscall.respond(result);
        }
        is_command
    }

    /// Serves one request. Returns false when the client has gone.
    fn serve_client(&mut self, stream: &UnixStream) -> bool {
        let _ = stream.set_read_timeout(Some(CLIENT_TIMEOUT));
        let _ = stream.set_write_timeout(Some(CLIENT_TIMEOUT));
        let Ok(request) = control::receive(stream) else { return false };
        let reply = self.handle(request);
        self.drain_nic();
        // The client must not run on past a violation that ends the run.
        self.failure.is_some() || control::send(stream, &reply).is_ok()
    }

    fn handle(&mut self, request: Request) -> Result<Reply, String> {
        // What the program did before it asked comes first.
        self.kernel.nic.hurried = false;
        if !self.paused {
            self.kernel.nic.run_until_idle();
            self.drain_nic();
        }
        trace!(self.kernel.nic.config, "control: {request:x?}");
        let nic = &mut self.kernel.nic;
        match request {
            Request::SetLink(device, _)
            | Request::SetPort(device, ..)
            | Request::SetGid(device, ..)
            | Request::FailDevice(device)
            | Request::KillDevice(device)
            | Request::Unplug(device)
                if !nic.has_device(device) =>
            {
                return Err(format!("there is no device {device}"));
            }
            Request::SetPort(_, port, _) | Request::SetGid(_, port, ..)
                if !nic.config.has_port(port) =>
            {
                return Err(format!("there is no port {port}"));
            }
            Request::FailQp(qpn) | Request::DropTraffic(qpn, _) | Request::Inject(qpn, ..)
                if nic.qps.get(qpn).is_none() =>
            {
                return Err(format!("there is no QP {qpn:#x}"));
            }
            Request::FailQp(qpn) if nic.qps[qpn].state == State::Reset => {
                return Err(format!("QP {qpn:#x} is in RESET, and cannot fail"));
            }
            Request::SetPaused(paused) => self.paused = paused,
            Request::Step => return Ok(Reply::Progress(nic.step())),
            Request::RunUntilIdle => nic.run_until_idle(),
            Request::Advance(duration) => nic.advance(duration),
            Request::SetLink(device, up) => nic.set_link(PortId { device, number: 1 }, up),
            Request::SetPort(device, number, up) => nic.set_link(PortId { device, number }, up),
            Request::SetGid(device, number, index, gid) => {
                let id = PortId { device, number };
                self.kernel.set_gid(id, index, gid)?;
                self.sysfs
                    .write_gid(id, self.kernel.nic.port(id), index.into())
                    .map_err(|error| format!("cannot describe the GID: {error}"))?;
            }
            Request::FailDevice(device) => nic.fail_device(device, Health::Failed),
            Request::KillDevice(device) => nic.fail_device(device, Health::Dead),
            Request::Unplug(device) => {
                self.sysfs
                    .remove(device)
                    .map_err(|error| format!("cannot unlist the device: {error}"))?;
                self.kernel.unplug(device);
                self.calls.cm.remove_device(&self.kernel.nic, device);
            }
            Request::FailQp(qpn) => nic.fail_qp(qpn, Some(AsyncEvent::QpFatal)),
            Request::DropTraffic(qpn, drops_all) => nic.qps[qpn].faults.drops_all = drops_all,
            Request::Inject(qpn, skip, fault) => nic.qps[qpn].faults.inject(skip, fault),
            Request::Stats => return Ok(Reply::Stats(self.kernel.stats())),
            Request::CatchViolations => self.breaches.caught = Some(Vec::new()),
            Request::TakeViolations => {
                return Ok(Reply::Violations(self.breaches.caught.take().unwrap_or_default()));
            }
        }
        if let Request::SetLink(device, _)
        | Request::SetPort(device, ..)
        | Request::FailDevice(device)
        | Request::KillDevice(device) = request
        {
            let written = self.sysfs.write_links(&self.kernel.nic, device);
            written.map_err(|error| format!("cannot describe the links: {error}"))?;
        }
        Ok(Reply::Done)
    }

    /// Passes on the events of the NIC and the CM, captured frames and rule violations.
    fn drain_nic(&mut self) {
        self.kernel.deliver_events();
        self.calls.cm.run(&mut self.kernel, &mut self.calls.neighbours);
        if let Some(file) = &mut self.pcap {
            let written = pcap::append(file, std::mem::take(&mut self.kernel.nic.captured));
            self.failure = self.failure.take().or(written.context("write the capture file").err());
        }
        let nic = &mut self.kernel.nic;
        for violation in nic.violations.drain(..) {
            let fatal = self.breaches.judge(violation, &nic.config);
            self.failure = self.failure.take().or(fatal.map(Error::Breach));
        }
    }
}
