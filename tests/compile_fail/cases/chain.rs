//! A chain cannot be rung or swapped while it is built.

#![allow(unused)]

use mlx5_direct::*;

fn ring(mut rc: QueuePair<Rc>) {
    rc.chain(|_| Ok(rc.ring()));
}

fn swap(mut rc: QueuePair<Rc>, mut first: QueuePair<Rc, SharedRegister>) {
    rc.chain(|a| first.chain(|b| Ok(std::mem::swap(a, b))));
}

fn main() {}
