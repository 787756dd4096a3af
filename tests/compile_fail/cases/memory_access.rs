//! Memory that a peer may write is never a slice, and memory that is a slice is never written.

#![allow(unused)]

use mlx5_direct::*;

fn shared_region_as_a_slice(mut shared: Region<Shared>) {
    let bytes: &[u8] = &shared;
}

fn opaque_region_as_a_slice(opaque: Region<Opaque>) {
    let bytes: &[u8] = &opaque;
}

fn write_to_a_frozen_region(mut frozen: Region<Frozen>) {
    frozen[0] = 1;
}

fn sink_in_a_frozen_region(mut frozen: Region<Frozen>) {
    frozen.sink(..);
}

fn read_into_a_slice(mut rc: QueuePair<Rc>, mut shared: Region<Shared>, remote: RemoteRegion) {
    rc.read(remote).scatter(&[shared.slice(..).unwrap()]);
}

fn main() {}
