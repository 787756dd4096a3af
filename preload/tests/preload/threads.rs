//! Many threads on shared queues, while other queues come and go.

use mlx5_emulator::Emulator;
use mlx5_testkit::process::run;

use crate::setup::{Report, assert_accelerated, on_another_rdma_core, preloaded, program};

fn stress(emulator: Emulator, messages: u32, rounds: u32) {
    let line = preloaded(&format!("{} {messages}", program("threads")));
    emulator.reuse_qp_numbers(true).test(|_| {
        for _ in 0..rounds {
            let outcome = assert_accelerated(run(&line));
            let qps = Report::read(&outcome.stderr).made;
            outcome.says(&[&format!("all messages arrived, with {qps} QPs")]);
            // QPs are exported while the threads are inside their calls.
            run(&format!("{line} export")).says(&["all messages arrived"]);
        }
    });
}

#[test]
fn every_message_arrives_once() {
    stress(Emulator::new(), 1000, 1);
}

#[test]
#[ignore = "needs another rdma-core: run by make test-rdma-core RDMA_CORE=DIR"]
fn every_message_arrives_once_on_another_rdma_core() {
    stress(on_another_rdma_core(), 1000, 1);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_every_message_arrives_once() {
    stress(Emulator::new(), 150_000, 1);
    stress(Emulator::new().harsh(true), 1000, 10);
}
