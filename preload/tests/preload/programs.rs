//! Other people's programs, unchanged. Each must pass, and report all its QPs as accelerated.

use std::process::Command;

use mlx5_emulator::{Emulator, LinkLayer, Nic, Objects};
use mlx5_testkit::net::{free_port, is_listening};
use mlx5_testkit::process::{
    FI_PINGPONG, Outcome, Process, cm_listens, output, pair, pair_when, run, wait_for,
};

use crate::setup::{Report, assert_accelerated, library, on_another_rdma_core, preloaded};

/// Checks that the NIC runs at least `wqes` for the `ends`, and that they leave nothing behind.
#[track_caller]
fn traffic(nic: &Nic, wqes: u64, ends: impl FnOnce() -> [Outcome; 2]) -> [Outcome; 2] {
    let before = nic.stats().wqes;
    let ends = ends().map(|end| end.says(&[]));
    let after = nic.stats();
    assert!(
        after.wqes - before >= wqes && after.objects == Objects::default(),
        "{after:?} {ends:#?}"
    );
    // The pingpongs only print what `-c` finds.
    assert!(!ends.iter().any(|end| end.stdout.contains("invalid data")), "{ends:#?}");
    ends
}

/// Runs a program that takes a port with `-p` against itself.
#[track_caller]
fn exchange(nic: &Nic, line: &str, wqes: u64) {
    let line = preloaded(line);
    _ = traffic(nic, wqes, || pair(&line, &line)).map(assert_accelerated);
}

#[track_caller]
fn exchange_when(nic: &Nic, is_ready: impl Fn() -> bool, lines: [&str; 2], wqes: u64) {
    let [server, client] = lines.map(preloaded);
    _ = traffic(nic, wqes, || pair_when(is_ready, [&server, &client])).map(assert_accelerated);
}

fn sample(emulator: Emulator) {
    emulator.test(|nic| {
        exchange(nic, "ibv_rc_pingpong -c -e -N -n 50", 100);
        exchange(nic, "ibv_srq_pingpong -c -e -n 50", 100);
        exchange(nic, "ib_send_bw -F -s 8 -n 1000", 1000);
        exchange_when(nic, cm_listens, ["rping -s -V -C 5", "rping -c -V -C 5 -a 127.0.0.1"], 30);
    });
}

fn pingpongs(emulator: Emulator) {
    for (link_layer, gid) in [(LinkLayer::InfiniBand, ""), (LinkLayer::Roce, "-g 3")] {
        emulator.clone().link_layer(link_layer).test(|nic| {
            for flags in ["-c", "-c -e"].map(|flags| format!("{flags} -n 50 {gid}")) {
                for transport in ["rc", "uc", "ud", "srq"] {
                    exchange(nic, &format!("ibv_{transport}_pingpong {flags}"), 100);
                }
                // Only this one has `-N` for `ibv_wr_*`, and `-t` for `ibv_start_poll`.
                exchange(nic, &format!("ibv_rc_pingpong -N -s 20 {flags}"), 100);
            }
            exchange(nic, &format!("ibv_rc_pingpong -t -c -n 50 {gid}"), 100);
        });
    }
}

/// perftest connects twice, and its client does not wait for the server's second listener. So a
/// client that is turned away starts again.
fn perftest_on_rdma_cm(line: &str) -> [Outcome; 2] {
    for port in 20_000..20_030 {
        let mut server = Process::start(&format!("{line} -p {port}"));
        wait_for("the server to listen", || {
            server.assert_running();
            cm_listens().then_some(())
        });
        let client = run(&format!("{line} -p {port} 127.0.0.1"));
        if !client.stderr.contains("RDMA_CM_EVENT_REJECTED") {
            let client = client.says(&[]);
            return [server.finish(), client];
        }
        drop(server);
        wait_for("the server's listener to go", || (!cm_listens()).then_some(()));
    }
    panic!("every client of `{line}` was turned away");
}

fn perftest(emulator: Emulator) {
    emulator.test(|nic| {
        for interface in ["", "--use_old_post_send"] {
            for operation in ["send", "write", "read", "atomic"] {
                let size = if operation == "atomic" { "" } else { "-s 64" };
                exchange(nic, &format!("ib_{operation}_bw -F -n 2000 {size} {interface}"), 2000);
                exchange(nic, &format!("ib_{operation}_lat -F -n 30 {size} {interface}"), 30);
            }
            for flags in [
                "send_bw -c UC -s 8",
                "send_bw -c UD -s 8",
                "send_bw --use-srq -q 4 -s 8",
                "write_bw -b -l 16 -s 110 -I 110",
            ] {
                exchange(nic, &format!("ib_{flags} -F -n 496 {interface}"), 496);
            }
            let line = preloaded(&format!("ib_write_bw -F -R -s 64 -n 1000 {interface}"));
            _ = traffic(nic, 1000, || perftest_on_rdma_cm(&line)).map(assert_accelerated);
        }
    });
}

fn rping_qperf_and_libfabric(emulator: Emulator) {
    emulator.test(|nic| {
        let rping = ["rping -s -V -C 300", "rping -c -V -C 300 -a 127.0.0.1"];
        exchange_when(nic, cm_listens, rping, 1800);
        let port = free_port();
        let server = format!("qperf -lp {port}");
        let client =
            format!("{server} 127.0.0.1 -t 1 rc_lat rc_bw rc_rdma_read_bw uc_lat ud_lat quit");
        exchange_when(nic, || is_listening(port), [&server, &client], 100);
        for endpoint in ["msg", "dgram", "rdm"] {
            let (port, program) = (free_port(), format!("{FI_PINGPONG} -c -e {endpoint}"));
            let ends = [format!("{program} -B {port}"), format!("{program} -P {port} 127.0.0.1")];
            let [server, client] = ends.map(|line| preloaded(&line));
            for end in traffic(nic, 80, || pair_when(|| is_listening(port), [&server, &client])) {
                // The provider also makes XRC QPs, only to find their limits.
                let mut left = end.stderr.lines().filter(|line| line.contains(": left "));
                let is_taken = Report::read(&end.stderr).accelerated > 0;
                assert!(is_taken && left.all(|line| line.ends_with(": XRC")), "{end:#?}");
            }
        }
    });
}

fn ucx(emulator: Emulator) {
    emulator.test(|nic| {
        let line = |transport: &str, test: &str, rounds: u64| {
            format!("ucx_perftest -t {test} -x {transport} -d mlx5_0:1 -n {rounds} -w 10 -f")
        };
        for (test, rounds) in
            [("am_lat", 50), ("am_bw", 2000), ("am_bw -D zcopy -s 2000 -O 64", 500)]
        {
            exchange(nic, &line("rc_verbs", test, rounds), rounds);
            exchange(nic, &line("ud_verbs", test, rounds), rounds);
        }
        exchange(nic, &line("rc_verbs", "put_bw", 2000), 2000);
        exchange(nic, &line("rc_verbs", "get -D bcopy", 50), 50);
        // These write their own WQEs, on queues that they make through DEVX or else export.
        for devx in ["y", "n"] {
            for transport in ["rc_mlx5", "dc_mlx5", "ud_mlx5"] {
                let line = line(transport, "am_bw", 2000);
                let line = preloaded(&format!("UCX_IB_MLX5_DEVX={devx} {line}"));
                traffic(nic, 2000, || pair(&line, &line));
            }
        }
    });
}

fn open_mpi(emulator: Emulator) {
    emulator.test(|nic| {
        let dir = tempfile::tempdir().unwrap();
        let (source, program) = ("../emulator/tests/mpi/calls.c", dir.path().join("calls"));
        output(
            Command::new("/usr/bin/mpicc")
                .args([source, "-o"])
                .arg(&program)
                .env_clear()
                .env("PATH", "/usr/bin"),
        );
        let outcome = run(&format!(
            "mpirun -n 2 --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo \
             --mca pml ob1 --mca btl openib,self --mca btl_openib_allow_ib 1 --mca osc pt2pt \
             -x LD_PRELOAD={} -x MLX5_DIRECT_REPORT=1 {}",
            library().display(),
            program.display()
        ));
        let outcome = assert_accelerated(outcome.says(&["all calls agree"]));
        assert!(nic.stats().wqes > 1500 && Report::read(&outcome.stderr).made >= 4, "{outcome:#?}");
    });
}

#[test]
#[ignore = "outside: ibverbs-utils, perftest and rdmacm-utils"]
fn a_sample_of_programs() {
    sample(Emulator::new());
}

#[test]
#[ignore = "needs another rdma-core: run by make test-rdma-core RDMA_CORE=DIR"]
fn a_sample_of_programs_on_another_rdma_core() {
    sample(on_another_rdma_core());
}

/// Makes a long test of each function, on the system's rdma-core and on another.
macro_rules! on_both_versions {
    ($($name:ident),+) => {$(
        mod $name {
            #[test]
            #[ignore = "long: run by make test-full"]
            fn full_on_the_system() {
                super::$name(super::Emulator::new());
            }

            #[test]
            #[ignore = "long, and needs another rdma-core in RDMA_CORE"]
            fn full_on_another_rdma_core() {
                super::$name(super::on_another_rdma_core());
            }
        }
    )+};
}

on_both_versions!(pingpongs, perftest, rping_qperf_and_libfabric, ucx, open_mpi);
