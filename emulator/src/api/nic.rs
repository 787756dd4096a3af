//! Controlling the emulator from a program that runs under it.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::config::Gid;
use crate::linux::control::{ENV_VAR, Reply, Request, SOCKET, receive, send};
use crate::nic::fabric::faults::Fault;
use crate::nic::rules::{Breach, Rule};
use crate::nic::stats::Stats;

/// Returns whether this process runs under an emulator. If so, it should yield the CPU while it
/// waits for the device, which needs a core too.
pub fn is_emulated() -> bool {
    std::env::var_os(ENV_VAR).is_some()
}

/// The controls of the NIC that this process runs under: every device of its fabric.
///
/// Each call returns once it has taken effect. Unless the NIC is paused, it first finishes the
/// work that it has been given. QP numbers are unique across the fabric, and device N is `mlx5_N`.
///
/// ```
/// use std::time::Duration;
///
/// let nic = mlx5_emulator::Emulator::new().enter()?;
/// nic.pause();
/// // Post requests here. The NIC runs only when it is told to, so a test is repeatable.
/// nic.link_down(0);
/// nic.advance(Duration::from_secs(60)); // every time-out of a minute fires at once
/// assert_eq!(nic.stats().cqes, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Panics
/// These are tools for tests, so each panics if it names a QP, a device or a port that does not exist.
#[derive(Debug)]
pub struct Nic(Mutex<UnixStream>);

impl Nic {
    /// Connects to the emulator that this process runs under.
    ///
    /// # Errors
    /// `NotFound` if this process is not under an emulator, or the error of connecting to its
    /// socket.
    pub fn connect() -> io::Result<Self> {
        let absent =
            || io::Error::new(io::ErrorKind::NotFound, "this process is not under an emulator");
        let dir = std::env::var_os(ENV_VAR).ok_or_else(absent)?;
        Ok(Self(Mutex::new(UnixStream::connect(Path::new(&dir).join(SOCKET))?)))
    }

    #[track_caller]
    fn request(&self, request: Request) -> Reply {
        let stream = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match send(&stream, &request).and_then(|()| receive::<Result<Reply, String>>(&stream)) {
            Ok(Ok(reply)) => reply,
            Ok(Err(refusal)) => panic!("the emulator refused {request:?}: {refusal}"),
            Err(error) => panic!("the emulator did not answer {request:?}: {error}"),
        }
    }

    /// Stops the NIC and its clock. It then runs only within [`step`](Self::step),
    /// [`run_until_idle`](Self::run_until_idle) and [`advance`](Self::advance). Verbs still work.
    pub fn pause(&self) {
        self.request(Request::SetPaused(true));
    }

    /// Lets the NIC run by itself, with its clock following real time.
    pub fn resume(&self) {
        self.request(Request::SetPaused(false));
    }

    /// Tries one send WQE, delivers one delayed datagram, or flushes the receives of failed QPs.
    /// QPs take turns. Returns false if there was nothing to do.
    pub fn step(&self) -> bool {
        matches!(self.request(Request::Step), Reply::Progress(true))
    }

    /// Runs until only a timer or a program could make more work.
    pub fn run_until_idle(&self) {
        self.request(Request::RunUntilIdle);
    }

    /// Runs for `duration` of the NIC's own time, at once, firing each timer at its moment.
    /// One call moves the clock a century at most, and after 100,000 timers it jumps to the end.
    pub fn advance(&self, duration: Duration) {
        self.request(Request::Advance(duration));
    }

    /// Takes a device's first port down: it raises `IBV_EVENT_PORT_ERR` and loses all its traffic.
    #[track_caller]
    pub fn link_down(&self, device: usize) {
        self.request(Request::SetLink(device, false));
    }

    /// Brings a device's first port back up, and raises `IBV_EVENT_PORT_ACTIVE`.
    #[track_caller]
    pub fn link_up(&self, device: usize) {
        self.request(Request::SetLink(device, true));
    }

    /// Takes any port up or down, as [`link_up`](Self::link_up) and [`link_down`](Self::link_down)
    /// do for the first.
    #[track_caller]
    pub fn set_port(&self, device: usize, port: u8, up: bool) {
        self.request(Request::SetPort(device, port, up));
    }

    /// Fills an empty index of a port's RoCE GID table, or empties one, with `IBV_EVENT_GID_CHANGE`.
    /// What a QP or an address handle sends from an empty index is lost.
    ///
    /// # Panics
    /// If Linux would not put the entry there: the table has it already, or the index is in use,
    /// as it is for as long as a QP or an address handle names it.
    #[track_caller]
    pub fn set_gid(&self, device: usize, port: u8, index: u8, gid: Option<Gid>) {
        self.request(Request::SetGid(device, port, index, gid));
    }

    /// Fails a device permanently. It raises `IBV_EVENT_DEVICE_FATAL`, flushes its QPs, and answers
    /// `EIO` to every verb but those that destroy.
    #[track_caller]
    pub fn fail_device(&self, device: usize) {
        self.request(Request::FailDevice(device));
    }

    /// Kills a device, as a firmware crash or a PCI error does. It raises `IBV_EVENT_DEVICE_FATAL`,
    /// and never writes another CQE, not even a flush. Destroying works, and so does moving a QP
    /// to ERR or RESET. Most other verbs fail with `ENOLINK`.
    #[track_caller]
    pub fn kill_device(&self, device: usize) {
        self.request(Request::KillDevice(device));
    }

    /// Removes a device while it is open. It raises `IBV_EVENT_DEVICE_FATAL`, frees every object
    /// with no flush, and leaves the device list. Every verb then fails with `EIO`, but see
    /// [`destroy_after_unplug`](crate::Emulator::destroy_after_unplug).
    #[track_caller]
    pub fn unplug(&self, device: usize) {
        self.request(Request::Unplug(device));
    }

    /// Moves a QP to the error state, with `IBV_EVENT_QP_FATAL`.
    #[track_caller]
    pub fn fail_qp(&self, qpn: u32) {
        self.request(Request::FailQp(qpn));
    }

    /// Starts or stops losing all that a QP sends and all that is sent to it.
    #[track_caller]
    pub fn drop_traffic(&self, qpn: u32, drop: bool) {
        self.request(Request::DropTraffic(qpn, drop));
    }

    /// Lets `skip` more messages leave a QP, and injects `fault` into the next. Each RC
    /// retransmission counts as a message; a NOP does not.
    #[track_caller]
    pub fn inject(&self, qpn: u32, skip: u64, fault: Fault) {
        self.request(Request::Inject(qpn, skip, fault));
    }

    /// Returns the counters of what the NIC has done, and of the verbs objects that are alive.
    pub fn stats(&self) -> Stats {
        match self.request(Request::Stats) {
            Reply::Stats(stats) => stats,
            reply => panic!("the emulator answered {reply:?} when asked for its statistics"),
        }
    }

    /// Runs `action` and then the NIC until it is idle, and returns any rule violations instead of
    /// letting them end the run. A WQE that would have ended it completes with a local QP operation
    /// error.
    pub fn catch_breaches(&self, action: impl FnOnce()) -> Vec<Breach> {
        self.request(Request::CatchViolations);
        action();
        self.run_until_idle();
        match self.request(Request::TakeViolations) {
            Reply::Violations(violations) => violations,
            reply => panic!("the emulator answered {reply:?} when asked for violations"),
        }
    }

    /// Runs `action` as [`catch_breaches`](Self::catch_breaches) does, and returns its one
    /// violation of `rule`.
    ///
    /// # Panics
    /// Unless `rule` is broken exactly once, and no other rule is.
    #[track_caller]
    pub fn expect_breach(&self, rule: Rule, action: impl FnOnce()) -> Breach {
        match <[Breach; 1]>::try_from(self.catch_breaches(action)) {
            Ok([breach]) if breach.rule() == rule => breach,
            Ok([breach]) => panic!("expected a breach of {rule}, but {breach}"),
            Err(breaches) => panic!("expected one breach of {rule}, but there were {breaches:#?}"),
        }
    }
}
