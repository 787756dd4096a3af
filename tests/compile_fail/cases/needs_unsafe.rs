//! Raw addresses and unchecked CQs need `unsafe`.

#![allow(unused)]

use mlx5_direct::*;

fn unchecked_cq(device: Device) {
    device.cq_builder().unchecked();
}

fn raw_gather_list(mut rc: QueuePair<Rc>) {
    rc.send().gather_raw(&[]);
}

fn raw_receive(mut rc: QueuePair<Rc>) {
    rc.receive_raw(0, &[]);
}

fn main() {}
