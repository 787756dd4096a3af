//! DC, masked atomics, windows and indirect keys, raw Ethernet, CQE compression and timestamps.

mod allocation;
mod bytes;
mod capabilities;
mod capture;
mod compression;
mod cross_channel;
mod dc;
mod dc_stock;
mod ethernet;
mod frames;
mod indirect;
mod layouts;
mod masked;
mod steering;
mod tag_matching;
mod timestamps;
mod windows;

use mlx5_direct::{Access, Memory, Region, Shared};
use mlx5_emulator::{Emulator, LinkLayer};

use crate::support::Rig;

/// Devices with Ethernet ports, which carry RoCE and raw frames alike.
fn ethernet() -> Emulator {
    Emulator::new().devices(2).link_layer(LinkLayer::Roce)
}

/// Bytes that peers can reach only through a window or an indirect key.
fn private(rig: &Rig, bytes: &[u8]) -> Region<Shared> {
    let mut region = rig.pd.shared(Memory::zeroed(bytes.len()).unwrap(), Access::WINDOWS).unwrap();
    region.write(0, bytes).unwrap();
    region
}
