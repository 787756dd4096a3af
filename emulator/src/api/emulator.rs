//! Choosing a fabric, and running things on it.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, UNIX_EPOCH};

use super::harness;
use super::nic::{Nic, is_emulated};
use crate::config::{Atomics, Config, Feature, Gid, LinkLayer};
use crate::linux::error::{Context, Error};
use crate::linux::launch::Launch;
use crate::linux::named::Named;

/// Turns the trace on without a change to the code.
const TRACE_VAR: &str = "MLX5_EMULATOR_TRACE";
/// Likewise turns harsh mode on, and holds its seed.
const HARSH_VAR: &str = "MLX5_EMULATOR_HARSH";
const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// A fabric of software ConnectX devices, `mlx5_0` and on.
///
/// Settings are checked when it starts. Each start makes a new, private fabric, unless it has a
/// [name](Self::fabric).
///
/// A test runs its body under an emulator of its own, and a program can put itself under one:
///
/// ```
/// use mlx5_emulator::{Emulator, Feature, LinkLayer};
///
/// let emulator = Emulator::new().devices(2).link_layer(LinkLayer::Roce).without(Feature::Dc);
/// let nic = emulator.enter()?; // in a #[test]: emulator.test(|nic| ...)
///
/// // From here on, libibverbs finds mlx5_0 and mlx5_1.
/// assert_eq!(nic.stats().objects.contexts, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Emulator {
    config: Config,
    env: Vec<(OsString, OsString)>,
    timeout: Option<Duration>,
    fabric: Option<String>,
}

/// Defines builder methods that each store their argument.
macro_rules! settings {
    ($($(#[$doc:meta])+ $name:ident($argument:ident: $type:ty);)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $argument: $type) -> Self {
            self.config.$name = $argument.into();
            self
        }
    )+};
}

impl Emulator {
    /// Returns the default settings: one InfiniBand device with BlueFlame, on a fabric that loses
    /// nothing.
    pub fn new() -> Self {
        Self::default()
    }

    settings! {
        /// Sets the link layer of every port.
        link_layer(link_layer: LinkLayer);
        /// Sets the number of devices, up to 32.
        devices(count: usize);
        /// Sets the number of ports of each device: 1, the default, or 2. Each has its own
        /// addresses and link.
        ports(count: u8);
        /// Sets whether an InfiniBand port needs a GRH in every path, as that of a virtual function
        /// may. A RoCE port always does.
        grh_required(required: bool);
        /// Sets whether each device is a bond whose firmware has no DC targets on one. It still
        /// grants DC initiators.
        bond(bonded: bool);
        /// Sets the number of UAR pages of each device, which all its contexts share. Asking for
        /// one more fails with `ENOMEM`. By default only the fabric has a limit, of 8192.
        uar_pages(count: u32);
        /// Sets whether the verbs that destroy still succeed after [`Nic::unplug`], as in Linux
        /// 6.12. By default they fail with `EIO`, as `ibv_open_device(3)` says that they may.
        destroy_after_unplug(succeeds: bool);
        /// Sets the active MTU of every port. The default is 4096.
        mtu(bytes: u32);
        /// Sets whether UAR pages combine writes. Without that there is no BlueFlame, as in some
        /// VMs.
        write_combining(enabled: bool);
        /// Sets whether data that fits a CQE always goes there (the default) or never does, on the
        /// QPs that allow it.
        scatter_to_cqe(always: bool);
        /// Sets whether there are atomics, and the byte order of their replies.
        atomics(atomics: Atomics);
        /// Sets whether an MR may ask for relaxed ordering. If not, registration fails with
        /// `EINVAL`.
        relaxed_ordering(accepted: bool);
        /// Sets whether the next QP gets the number of the one last destroyed. By default a number
        /// stays unused for as long as it can.
        reuse_qp_numbers(at_once: bool);
        /// Sets the largest send WQE: a multiple of 64 from 256 to 1024, the default. libmlx5
        /// derives the inline limits from it: 196 bytes less for a plain RC QP, and 68 less for UD.
        max_wqe_size(bytes: u32);
        /// Sets the largest message. The default is 2^30.
        max_message(bytes: u32);
        /// Limits the memory that each process may pin, root or not, and sets its
        /// `RLIMIT_MEMLOCK` to match. By default the machine's limit is ignored, and only one that
        /// a program lowers for itself holds.
        memlock_limit(bytes: u64);
        /// Sets whether the first 18 bytes of each Ethernet frame must be inline, as on a
        /// ConnectX-4. Such a device has no multi-packet send. By default they need not be.
        inline_headers(required: bool);
        /// Sets whether every QP may post cross-channel WQEs, which verbs cannot ask for. Without
        /// that, the default, a WAIT, an ENABLE or a CALC fails.
        cross_channel(granted: bool);
        /// Sets whether a compressed CQ compresses the completions of sends too, and not only
        /// receives.
        compress_sends(enabled: bool);
        /// Sets the most outstanding reads that a DC initiator may ask for: a power of two. It is a
        /// capability of its own, which `ibv_query_device` does not show. The default is 16, as on
        /// RC.
        dc_read_depth(depth: u8);
        /// Sets whether to refuse three things that upstream drivers avoid, though no source says
        /// that a card refuses them: a TCP or UDP flow rule that names no IP version, a NOP on UD
        /// with no room for an address vector, and looping back a unicast frame that is not for
        /// the port's own MAC address.
        cautious(enabled: bool);
        /// Sets whether the NIC reorders and delays whatever verbs allows it to. Messages move
        /// packet by packet and are placed out of order, requests overtake READs and atomics unless
        /// they are fenced, sources are read late, and CQEs come late. A correct program only runs
        /// slower.
        ///
        /// Without this call, setting `MLX5_EMULATOR_HARSH` to a seed turns it on.
        harsh(enabled: bool);
        /// Seeds the random faults, and [harsh mode](Self::harsh).
        seed(seed: u64);
        /// Sets the fraction of messages that are lost. On RC, half of those losses are of the
        /// reply.
        loss(fraction: f64);
        /// Sets the fraction of datagrams that arrive twice.
        duplication(fraction: f64);
        /// Sets the fraction of datagrams that are up to 1 ms late, so that others pass them.
        reordering(fraction: f64);
        /// Sets the fraction of sends, writes and reads whose last byte arrives with a bit flipped,
        /// and with no error, as through bad memory.
        corruption(fraction: f64);
        /// Sets how long each message is on its way. An RC or UC QP has one on its way at a time.
        delay(delay: Duration);
        /// Sets whether to start [paused](Nic::pause). A paused NIC takes no CPU and checks
        /// nothing.
        paused(paused: bool);
        /// Sets whether a broken [`Rule`](crate::Rule) that a card is known to mind ends the run
        /// (the default), or is only printed.
        strict(strict: bool);
        /// Sets whether the other rules end a strict run too. By default they print a warning at
        /// most.
        pedantic(pedantic: bool);
        /// Sets whether to print every command, WQE and CQE to standard error. Setting
        /// `MLX5_EMULATOR_TRACE` does the same.
        trace(trace: bool);
    }

    /// Makes every device lack a feature.
    pub fn without(mut self, feature: Feature) -> Self {
        self.config.lacking.push(feature);
        self
    }

    /// Records every raw Ethernet frame that is sent in a pcap file, which replaces any at `path`.
    /// The file holds a WQE's frames once any later call on [`Nic`] has returned.
    pub fn pcap(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.pcap = Some(path.into());
        self
    }

    /// Starts with the link of this port number down, on every device.
    pub fn down_port(mut self, port: u8) -> Self {
        self.config.down_ports.push(port);
        self
    }

    /// Turns RoCE off on one Ethernet device, as switchdev mode does. It has no GID table, and
    /// only its raw packet QPs can leave RESET.
    pub fn without_roce(mut self, device: usize) -> Self {
        self.config.without_roce.push(device);
        self
    }

    /// Sets the entries of every RoCE GID table, by index. The other indexes are empty. A table has
    /// 8 indexes, or the next power of two that these need.
    pub fn gids(mut self, entries: impl IntoIterator<Item = (u8, Gid)>) -> Self {
        self.config.gids = Some(entries.into_iter().collect());
        self
    }

    /// Sets the active MTU of one device's ports.
    pub fn device_mtu(mut self, device: usize, bytes: u32) -> Self {
        self.config.device_mtus.push((device, bytes));
        self
    }

    /// Sets the only GID indexes that carry traffic. The others can be chosen, and lose all of it.
    pub fn routable_gids(mut self, indexes: impl IntoIterator<Item = u8>) -> Self {
        self.config.routable_gids = Some(indexes.into_iter().collect());
        self
    }

    /// Shares the fabric with every other program of this user that gives the same name, such as
    /// one in another terminal. The first starts it, and it ends when the last has ended. The
    /// others must have the same settings, or none.
    ///
    /// This is for [`run_in_foreground`](Self::run_in_foreground) and [`enter`](Self::enter), and
    /// the other ways to run fail with it.
    pub fn fabric(mut self, name: impl Into<String>) -> Self {
        self.fabric = Some(name.into());
        self
    }

    /// Sets an environment variable for the program.
    pub fn env(mut self, key: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((key.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Stops the program after this long. The default is never, or for a test 120 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Runs a program and all that it starts on this fabric, and waits for it. A process that
    /// it leaves behind is killed, unless it has dropped [`ENV_VAR`](crate::ENV_VAR) and never
    /// opened a device. Nothing reads a piped output meanwhile, so use a file.
    ///
    /// Under an emulator already, the program joins that one, if this one has no setting of its own.
    ///
    /// # Errors
    /// An [`Error`](crate::Error) if a setting is out of range, the program cannot be started or
    /// supervised, or it breaks a rule or times out. A program that fails by itself is no error:
    /// see its status.
    pub fn run(&self, command: Command) -> Result<ExitStatus, Error> {
        self.launch(command, false)
    }

    /// Runs a program as [`run`](Self::run) does, from a process that has no other thread, child or
    /// purpose, and passes signals on to the program. Returns the code to exit with, as a shell
    /// would report it.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn run_in_foreground(&self, command: Command) -> Result<u8, Error> {
        let status = self.launch(command, true)?;
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
    }

    /// Puts this very program under the emulator. Call it first thing in `main`.
    ///
    /// It runs the executable again with the same arguments, and exits with that run's status.
    /// Only there does it return `Ok`, as it does at once under any other emulator.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn enter(&self) -> Result<Nic, Error> {
        if is_emulated() {
            return Nic::connect().context("reach the emulator");
        }
        let mut command = Command::new(std::env::current_exe().context("find this program")?);
        let mut arguments = std::env::args_os();
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        std::process::exit(self.run_in_foreground(command)?.into())
    }

    /// Runs `body` on a private fabric, from within a `#[test]`.
    ///
    /// The body runs in a new process of the test binary, and the programs that it starts share
    /// its fabric. What the test does before this call is done again there, except that earlier
    /// calls are skipped; so a test may loop over several emulators.
    ///
    /// # Panics
    /// With the body's output, if it panics, crashes, breaks a [`Rule`](crate::Rule) or times out.
    #[track_caller]
    pub fn test(&self, body: impl FnOnce(&Nic)) {
        let emulator = self.clone().timeout(self.timeout.unwrap_or(TEST_TIMEOUT));
        harness::test(&|command| emulator.run(command), body);
    }

    fn launch(&self, mut command: Command, foreground: bool) -> Result<ExitStatus, Error> {
        self.config.validate().map_err(Error::Config)?;
        command.envs(self.env.iter().cloned());
        if !is_emulated() {
            let trace = self.config.trace || std::env::var_os(TRACE_VAR).is_some();
            let epoch = UNIX_EPOCH.elapsed().unwrap_or_default();
            let harsh_seed = if self.config.harsh.is_none() { harsh_seed()? } else { None };
            let harsh = self.config.harsh.or(Some(harsh_seed.is_some()));
            let config = Config { trace, epoch, harsh, harsh_seed, ..self.config.clone() };
            let launch = Launch { config, timeout: self.timeout, foreground };
            let Some(name) = &self.fabric else { return launch.run(command) };
            let settings = (self.config != Config::default()).then(|| format!("{:?}", self.config));
            return Named { name, settings, launch }.run(command);
        } else if self.config != Config::default()
            || self.timeout.is_some()
            || self.fabric.is_some()
        {
            return Err(Error::Nested);
        }
        let result = if foreground { Err(command.exec()) } else { command.status() };
        result.map_err(|source| Error::Spawn { program: command.get_program().into(), source })
    }
}

/// The seed with which the environment asks for harsh mode, if it does.
fn harsh_seed() -> Result<Option<u64>, Error> {
    let Some(text) = std::env::var_os(HARSH_VAR).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let seed = text.to_str().and_then(|text| text.parse().ok());
    let message = || format!("{HARSH_VAR} is {text:?}, but must be a seed such as 1, or be unset");
    seed.map(Some).ok_or_else(|| Error::Config(message()))
}
