//! The real queues and poller on heap memory, tested against a scripted device and a simple model.
//!
//! A script is any bytes. Each [`STEP_BYTES`] bytes choose one step: post, ring, let the device run
//! or fail a WQE, poll, trace, or create, reset or drop a QP. The device knows only what it reads
//! from the rings and doorbell records. The model lists the completions that polling must return. A
//! run panics as soon as the driver disagrees with the device or the model.

#![allow(unsafe_code)]

#[cfg(test)]
mod cases;
mod corrupt;
mod cq;
mod input;
mod memory;
mod model;
mod recv;
mod request;
mod rig;
mod send;

use input::Input;
use rig::Rig;

/// The number of script bytes that choose one step. The first step chooses the CQ and the SRQ.
pub const STEP_BYTES: usize = 16;

fn run_script(script: &[u8]) -> (Rig, crate::queue::Poller) {
    let mut steps = script.as_chunks().0.iter().map(|&bytes| Input::new(bytes));
    let (mut rig, mut poller) = Rig::arbitrary(&mut steps.next().unwrap_or_default());
    steps.for_each(|mut input| rig.step(&mut poller, &mut input));
    (rig, poller)
}

/// Runs a script, and then checks that every queue drains and every CQ entry is released.
pub fn run(script: &[u8]) {
    let (rig, mut poller) = run_script(script);
    rig.drain(&mut poller);
}

/// Runs a script, and then has the device write `cqes`, which may be any bytes.
pub fn run_then_corrupt(script: &[u8], cqes: &[u8]) {
    let (rig, mut poller) = run_script(script);
    corrupt::run(rig, &mut poller, cqes);
}
