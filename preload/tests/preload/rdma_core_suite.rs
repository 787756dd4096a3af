//! rdma-core's own suite must give each test the same result with the library as without it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use mlx5_emulator::{Emulator, LinkLayer, Nic};
use mlx5_testkit::process::unpack_rdma_core_suite;

use crate::setup::{Report, library};

#[derive(Debug)]
struct Test {
    /// Its name and its result.
    verdict: String,
    report: Report,
    wqes: u64,
}

fn run_suite(nic: &Nic, preload: bool) -> Vec<Test> {
    let dir = unpack_rdma_core_suite();
    let mut command = Command::new("/usr/bin/python3");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/each_test.py"));
    // pyverbs is built for the system's libraries.
    command.current_dir(&dir).env_remove("LD_LIBRARY_PATH");
    if preload {
        command.env("LD_PRELOAD", library()).env("MLX5_DIRECT_REPORT", "1");
    }
    let runner = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut runner = runner.expect("python3-pyverbs is installed");
    let (mut tests, mut log, mut wqes) = (Vec::new(), String::new(), nic.stats().wqes);
    for line in BufReader::new(runner.stdout.take().unwrap()).lines().map(Result::unwrap) {
        let Some(verdict) = line.strip_prefix("verdict: ") else {
            log += &line;
            continue;
        };
        let before = std::mem::replace(&mut wqes, nic.stats().wqes);
        let report = Report::read(&std::mem::take(&mut log));
        tests.push(Test { verdict: verdict.to_owned(), report, wqes: wqes - before });
        writeln!(runner.stdin.as_ref().unwrap()).unwrap();
    }
    assert!(runner.wait().unwrap().success(), "{log}");
    tests
}

fn compare(emulator: Emulator, at_least: usize) {
    emulator.timeout(Duration::from_secs(600)).test(|nic| {
        let (plain, preloaded) = (run_suite(nic, false), run_suite(nic, true));
        let changed: Vec<_> =
            plain.iter().zip(&preloaded).filter(|(a, b)| a.verdict != b.verdict).collect();
        assert!(plain.len() == preloaded.len() && changed.is_empty(), "{changed:#?}");
        let passed = || preloaded.iter().filter(|test| test.verdict.ends_with(" passed"));
        let taken = || passed().filter(|test| test.report.accelerated > 0);
        let whole = |test: &&Test| test.wqes > 0 && test.report == Report::all(test.report.made);
        let on_our_path = taken().filter(whole).count();
        println!(
            "of {} tests, {} passed, {} of those posted WQEs, {} had an accelerated QP, and {on_our_path} \
             posted WQEs with every QP accelerated",
            plain.len(),
            passed().count(),
            passed().filter(|test| test.wqes > 0).count(),
            taken().count(),
        );
        assert!(on_our_path >= at_least, "{:#?}", passed().filter(|it| it.wqes > 0).collect::<Vec<_>>());
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_suite_on_roce() {
    compare(Emulator::new().link_layer(LinkLayer::Roce), 55);
}
