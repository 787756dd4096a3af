//! `mlx5-direct demo`: verified traffic between two peers, and its cost beside that of verbs.

// Verified traffic, and the timed workloads.
mod operations;
mod workload;

// The two implementations of the workloads.
mod driver;
mod verbs;

// The comparison.
mod cost;

use anyhow::{Context, Result};
use mlx5_direct::Device;
use mlx5_emulator::{Emulator, is_emulated};

use self::workload::TIMEOUT;
use crate::common::flags::DeviceFlags;
use crate::common::output::device_label;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    device: DeviceFlags,
}

pub(crate) fn run(Args { device: flags }: &Args) -> Result<()> {
    verbs::disable_locks();
    if flags.route.port.ib_dev.is_none() && !is_emulated() && Device::list()?.is_empty() {
        say!(
            "There is no RDMA device here, so the demo runs on the emulator, a software ConnectX.\n"
        )?;
        Emulator::new().enter().context("cannot start the emulator")?;
    }

    // Each peer has a context of its own, as it would in a process of its own.
    let ifaces = [flags.open(TIMEOUT)?, flags.open(TIMEOUT)?];
    let device = ifaces[0].device();
    let (name, backend) = (device_label(&device.info().name), device.backend());
    say!("Two peers on {name} take the {backend} path: {}.\n", device.backend_reason())?;
    let mut peers = workload::pair(ifaces.each_ref())?;
    operations::run(&mut peers)?;
    cost::run(peers)
}
