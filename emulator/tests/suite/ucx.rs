//! UCX as it runs on a card, through DEVX, and Open MPI above it.

use std::process::Command;

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::process::{output, pair, run};

/// Leaves UCX no way round the device, and no socket but `ucx_perftest`'s own.
fn only(transports: &str) -> Emulator {
    Emulator::new().env("UCX_TLS", transports).env("UCX_IB_MLX5_DEVX", "y")
}

fn perftest(emulator: Emulator, tests: &[&str], rounds: u64) {
    emulator.test(|nic| {
        for test in tests {
            let line = format!("ucx_perftest -t {test} -n {rounds} -w 2 -f");
            let before = nic.stats();
            let [server, client] = pair(&line, &line);
            assert!(!(server.says(&[]).stdout + &client.stdout).contains("ERROR"), "{line}");
            let after = nic.stats();
            assert!(after.wqes - before.wqes >= rounds, "{line}: {after:?}");
        }
    });
}

#[test]
#[ignore = "outside: UCX"]
fn puts_go_through_devx() {
    perftest(only("rc_x"), &["ucp_put_bw -s 100"], 2000);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_every_kind_of_operation() {
    let bulk = ["tag_bw -s 100", "ucp_am_bw -s 100", "ucp_put_bw -s 3000", "ucp_get"];
    let waiting = ["ucp_fadd", "tag_lat -E sleep", "tag_bw -s 200000 -e"];
    for (transport, link_layer) in [("rc_x", LinkLayer::InfiniBand), ("dc_x", LinkLayer::Roce)] {
        perftest(only(transport).link_layer(link_layer), &bulk, 3000);
        perftest(only(transport).link_layer(link_layer), &waiting, 100);
    }
}

#[test]
#[ignore = "long: Open MPI and its headers"]
fn full_open_mpi_sends_and_uses_windows() {
    only("ib,self").test(|nic| {
        let dir = tempfile::tempdir().unwrap();
        let (source, program) = ("tests/mpi/calls.c", dir.path().join("calls"));
        output(Command::new("mpicc").args([source, "-o"]).arg(&program));
        run(&format!(
            "mpirun -n 2 --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo \
             --mca btl self --mca pml ucx --mca osc ucx {}",
            program.display()
        ))
        .says(&["all calls agree"]);
        assert!(nic.stats().wqes > 1500, "{:?}", nic.stats());
    });
}
