//! Queues and keys that a program makes from the firmware's own commands.

use std::process::Command;

use mlx5_emulator::{Emulator, Objects};
use mlx5_testkit::c;
use mlx5_testkit::process::output;

fn check(name: &str) {
    Emulator::new().pedantic(true).test(|nic| {
        output(Command::new(c::program(&["emulator/tests/c/devx.c"])).arg(name));
        assert_eq!(nic.stats().objects, Objects::default());
    });
}

#[test]
fn a_qp_sends_to_a_cyclic_rmp_and_writes_through_a_ksm_key() {
    check("traffic");
}

#[test]
fn events_go_to_their_subscribers_and_not_to_verbs() {
    check("events");
}

#[test]
fn a_bad_command_gets_the_firmwares_status() {
    check("refusals");
}

#[test]
fn corrupted_commands_harm_nothing() {
    check("corruption");
}
