//! `mlx5-direct demo`: two peers exchange verified traffic, then its cost is set beside verbs.

mod bare;
mod cost;
mod peer;
mod rpc;
mod tour;

use anyhow::{Context, Result};
use mlx5_direct::Device;
use mlx5_emulator::{Emulator, is_emulated};

use crate::common::flags::DeviceFlags;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    device: DeviceFlags,
}

pub(crate) fn run(Args { device: flags }: &Args) -> Result<()> {
    bare::drop_locks();
    if flags.port.ib_dev.is_none() && !is_emulated() && Device::list()?.is_empty() {
        say!(
            "There is no RDMA device here, so the demo runs on the emulator, a software ConnectX.\n"
        )?;
        Emulator::new().enter().context("cannot start the emulator")?;
    }

    let device = flags.open()?;
    let emulated = if is_emulated() { " (emulated)" } else { "" };
    let (name, backend, reason) = (&device.info().name, device.backend(), device.backend_reason());
    say!("Two peers on {name}{emulated} take the {backend} path: {reason}.")?;
    // Each peer has a context of its own, as it would in a process of its own.
    let mut peers = peer::pair([&device, &flags.open()?], flags.route())?;
    tour::run(&mut peers)?;
    cost::run(&mut peers, flags.route())
}
