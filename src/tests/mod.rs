//! The real queues and poller on plain memory, against a scripted device and a simple model.
//!
//! A script is any bytes. Each [`STEP_BYTES`] of them roll one step: post, ring, let the device
//! work or fail, poll, trace, or make, reset or drop a QP. The device knows only what it reads from the
//! rings and doorbell records. The model is a list of what polling owes, in order. A run panics at
//! the first difference between the driver and either of them.

#![allow(unsafe_code)]

mod books;
#[cfg(test)]
mod cases;
mod cq;
mod dice;
mod garble;
mod plain;
mod recv;
mod request;
mod send;
mod world;

use dice::Dice;
use world::World;

/// The bytes of script that roll one step. The first step rolls the CQ and the SRQ.
pub const STEP_BYTES: usize = 16;

fn play(script: &[u8]) -> (World, crate::queue::Poller) {
    let mut steps = script.as_chunks().0.iter().map(|&bytes| Dice::new(bytes));
    let (mut world, mut poller) = World::roll(&mut steps.next().unwrap_or_default());
    steps.for_each(|mut dice| world.step(&mut poller, &mut dice));
    (world, poller)
}

/// Runs a script, and then checks that every queue drains and every entry of the CQ comes back.
pub fn run(script: &[u8]) {
    let (world, mut poller) = play(script);
    world.settle(&mut poller);
}

/// Runs a script, and then has the device write `cqes`, which may be any bytes.
pub fn run_then_garble(script: &[u8], cqes: &[u8]) {
    let (world, mut poller) = play(script);
    garble::run(world, &mut poller, cqes);
}
