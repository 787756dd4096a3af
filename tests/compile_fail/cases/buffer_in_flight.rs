//! A buffer in flight cannot be touched.

#![allow(unused)]

use mlx5_direct::*;

fn send(mut rc: QueuePair<Rc>, mut buffer: Buffer) {
    buffer[0] = 1;
    rc.send().buffer(buffer);
    buffer[0] = 2;
}

fn read(mut rc: QueuePair<Rc>, mut buffer: Buffer, remote: RemoteRegion) {
    buffer[0] = 1;
    rc.read(remote).into_buffer(buffer, 8);
    buffer[0] = 2;
}

fn fetch_add(mut rc: QueuePair<Rc>, mut buffer: Buffer, remote: RemoteRegion) {
    buffer[0] = 1;
    rc.fetch_add(remote, 1).into_buffer(buffer);
    buffer[0] = 2;
}

fn receive(mut rc: QueuePair<Rc>, mut buffer: Buffer) {
    buffer[0] = 1;
    rc.receive(0, buffer);
    buffer[0] = 2;
}

fn main() {}
