//! Flags and value parsers that the subcommands share.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use mlx5_direct::{Backend, Device, Mtu, Route};

use super::endpoint::Iface;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum BackendChoice {
    /// What MLX5_DIRECT_BACKEND says, or else direct on mlx5 and verbs on any other device
    Auto,
    /// Write WQEs and read CQEs directly
    Direct,
    /// Go through ibv_post_send and ibv_poll_cq
    Verbs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct PortFlags {
    /// The device [default: the first with an active port]
    #[arg(short = 'd', long, value_name = "NAME")]
    pub(crate) ib_dev: Option<String>,
    /// The device's port [default: the first that is active]
    #[arg(short = 'i', long, value_name = "N", value_parser = number::<u8>)]
    pub(crate) ib_port: Option<u8>,
}

impl PortFlags {
    pub(crate) fn open(&self, backend: BackendChoice) -> mlx5_direct::Result<Device> {
        let options =
            self.ib_dev.iter().fold(Device::options(), |options, name| options.name(name));
        match backend {
            BackendChoice::Auto => options.open(),
            BackendChoice::Direct => options.backend(Backend::Direct).open(),
            BackendChoice::Verbs => options.backend(Backend::Verbs).open(),
        }
    }
}

/// [`PortFlags`] and the service level, under the names that `ibv_rc_pingpong` uses.
#[derive(Debug, clap::Args)]
pub(crate) struct RouteFlags {
    #[command(flatten)]
    pub(crate) port: PortFlags,
    /// The service level
    #[arg(short = 'l', long, value_name = "N", value_parser = number::<u8>, default_value_t = 0)]
    sl: u8,
}

impl RouteFlags {
    pub(crate) fn open(
        &self,
        backend: BackendChoice,
        gid: Option<u8>,
        timeout: Duration,
    ) -> Result<Iface> {
        let route = Route::new().service_level(self.sl);
        Iface::new(&self.port.open(backend)?, self.port.ib_port, gid, route, timeout)
    }
}

/// [`RouteFlags`], with a choice of GID and back end.
#[derive(Debug, clap::Args)]
pub(crate) struct DeviceFlags {
    #[command(flatten)]
    pub(crate) route: RouteFlags,
    /// The source GID [default: none on InfiniBand, the best RoCE v2 one on Ethernet]
    #[arg(short = 'g', long, value_name = "INDEX", value_parser = number::<u8>)]
    gid_idx: Option<u8>,
    /// How requests reach the device
    #[arg(long, value_enum, default_value = "auto")]
    backend: BackendChoice,
}

impl DeviceFlags {
    pub(crate) fn open(&self, timeout: Duration) -> Result<Iface> {
        self.route.open(self.backend, self.gid_idx, timeout)
    }
}

/// Parses a whole number, in decimal or after `0x` in hexadecimal.
pub(crate) fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let value = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let max = u64::MAX >> (64 - 8 * size_of::<T>());
    let value = value.ok().and_then(|value| value.try_into().ok());
    value.ok_or_else(|| format!("use a whole number up to {max}"))
}

/// Like [`number`], but refuses 0.
pub(crate) fn count(text: &str) -> Result<u32, String> {
    match number(text)? {
        0 => Err("use 1 or more".into()),
        count => Ok(count),
    }
}

pub(crate) fn mtu(text: &str) -> Result<Mtu, String> {
    let mtu = number(text).ok().and_then(Mtu::from_bytes);
    mtu.ok_or_else(|| "use 256, 512, 1024, 2048 or 4096".into())
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "use 0.001 to 1000000 seconds".into())
}
