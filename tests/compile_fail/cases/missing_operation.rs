//! An operation that the transport lacks does not exist.

#![allow(unused)]

use mlx5_direct::*;

fn read(mut uc: QueuePair<Uc>, remote: RemoteRegion) {
    uc.read(remote);
}

fn fetch_add(mut uc: QueuePair<Uc>, remote: RemoteRegion) {
    uc.fetch_add(remote, 1);
}

fn compare_swap(mut ud: QueuePair<Ud>, remote: RemoteRegion) {
    ud.compare_swap(remote, 1, 2);
}

fn write(mut ud: QueuePair<Ud>, remote: RemoteRegion) {
    ud.write(remote);
}

fn send(mut ud: QueuePair<Ud>) {
    ud.send();
}

fn send_to(mut rc: QueuePair<Rc>, to: Destination) {
    rc.send_to(&to);
}

fn connect(mut ud: QueuePair<Ud>, to: Destination) {
    ud.connect(&to.address());
}

fn read_in_a_chain(mut uc: QueuePair<Uc>, mut buffer: Buffer, remote: RemoteRegion) {
    uc.chain(|chain| chain.read(remote).into_buffer(buffer, 8));
}

fn inline_read(mut rc: QueuePair<Rc>, remote: RemoteRegion) {
    rc.read(remote).inline(&[]);
}

fn main() {}
