//! A doorbell is rung by one thread at a time.

#![allow(unused)]

use mlx5_direct::*;

/// Has the bounds of two scoped threads. Errors that quote `std` would depend on its source being installed.
fn in_two_threads<A, B>(_: impl FnOnce() -> A + Send, _: impl FnOnce() -> B + Send) {}

fn one_register_in_two_threads(
    mut first: QueuePair<Rc, SharedRegister>,
    mut second: QueuePair<Rc, SharedRegister>,
    mut register: BlueFlameRegister,
) {
    in_two_threads(|| first.ring_on(&mut register), || second.ring_on(&mut register));
}

fn copy_of_a_register(mut register: BlueFlameRegister) {
    let copy = register.clone();
}

fn ring_without_the_shared_register(mut first: QueuePair<Rc, SharedRegister>) {
    first.ring();
}

fn one_qp_in_two_threads(mut rc: QueuePair<Rc>) {
    in_two_threads(|| rc.ring(), || rc.ring());
}

fn main() {}
