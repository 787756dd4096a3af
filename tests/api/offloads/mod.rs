//! What a card can do beyond plain verbs, and the refusal of each offload on a device without it.

mod allocation;
mod bytes;
mod capabilities;
mod compression;
mod cross_channel;
mod dc;
mod ethernet;
mod indirect;
mod layouts;
mod masked;
mod steering;
mod tag_matching;
mod timestamps;
mod windows;

use mlx5_direct::{Access, Memory, Region, Shared};
use mlx5_testkit::driver::Rig;

/// Bytes that peers can reach only through a window or an indirect key.
fn private(rig: &Rig, bytes: &[u8]) -> Region<Shared> {
    let mut region = rig.pd.shared(Memory::zeroed(bytes.len()).unwrap(), Access::WINDOWS).unwrap();
    region.write(0, bytes).unwrap();
    region
}
