//! How the cost of making, connecting and destroying QPs grows with their number.
//!
//!     cargo bench -p mlx5-emulator --bench setup

use std::process::Command;

use mlx5_emulator::Emulator;

const COUNTS: [u32; 2] = [500, 5000];
const TURNS: usize = 3;

/// The best time of a few runs, in seconds.
fn measure(emulator: &Emulator, count: u32, kind: &str) -> f64 {
    let run = |_| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut command =
            Command::new(mlx5_testkit::c::program(&["emulator/benches/c/many_qps.c"]));
        command.args([&count.to_string(), kind]).stdout(log.reopen().unwrap());
        assert!(emulator.run(command).unwrap().success());
        std::fs::read_to_string(log).unwrap().trim().parse().unwrap()
    };
    (0..TURNS).map(run).fold(f64::INFINITY, f64::min)
}

fn main() {
    // `cargo test --all-targets` runs benchmarks too.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    println!("Seconds for {COUNTS:?} RC QPs, emulated, best of {TURNS} runs");
    for (name, emulator, kind) in [
        ("sharing all else", Emulator::new(), "plain"),
        ("each with a thread domain", Emulator::new(), "domains"),
        ("each with a CQ and an MR", Emulator::new().memlock_limit(1 << 30), "regions"),
    ] {
        let [few, many] = COUNTS.map(|count| measure(&emulator, count, kind));
        println!("  {name:<28} {few:.3}  {many:.3}  ratio {:.1}", many / few);
    }
}
