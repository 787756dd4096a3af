//! `demo`, on devices of several kinds.

use mlx5_direct::Device;
use mlx5_emulator::{Atomics, Emulator, LinkLayer, Objects};
use mlx5_testkit::process::run;

const STEPS: [&str; 3] = ["send     ok", "write    ok", "read     ok"];

#[test]
fn it_starts_the_emulator_only_if_there_is_no_device() {
    let stdout = run("mlx5-direct demo").says(&STEPS).stdout;
    let no_device = Device::list().unwrap().is_empty();
    for label in ["runs on the emulator", "(emulated)", "Emulated CPU cost"] {
        assert_eq!(stdout.contains(label), no_device, "{stdout}");
    }
}

#[test]
fn it_shows_a_wqe_with_its_cqe_and_four_costs() {
    Emulator::new().pedantic(true).test(|nic| {
        let phrases = ["atomics  ok", "rung by BlueFlame", "inline len=5 68656c6c 6f"];
        let stdout = run("mlx5-direct demo").says(&phrases).stdout;
        assert!(!stdout.contains("no RDMA device"), "{stdout}");
        let field = |name| stdout.split_once(name).unwrap().1.split(' ').next();
        assert_eq!(field(" index="), field(" wqe_counter="), "{stdout}");
        let costs = stdout.lines().filter(|line| line.matches(" ns").count() == 2);
        let costs: Vec<_> = costs.collect();
        assert!(costs.len() == 4 && costs[0].contains("whole RPC"), "{stdout}");
        assert_eq!(nic.stats().objects, Objects::default());
    });
}

#[test]
fn it_runs_on_other_devices_and_on_verbs() {
    let roce = Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).write_combining(false);
    for (emulator, flags, phrase) in [
        (roce.atomics(Atomics::BigEndian), "", "atomics  ok"),
        (Emulator::new().pedantic(true).atomics(Atomics::Absent), "", "atomics  skipped"),
        (Emulator::new().pedantic(true), "--backend verbs", "turned into a work request"),
    ] {
        emulator
            .test(|_| drop(run(&format!("mlx5-direct demo {flags}")).says(&STEPS).says(&[phrase])));
    }
}

#[test]
fn a_fabric_that_loses_everything_fails_it() {
    Emulator::new()
        .pedantic(true)
        .loss(1.0)
        .test(|_| drop(run("mlx5-direct demo").refuses(1, "the send step failed")));
}
