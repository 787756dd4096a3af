//! Other people's programs, unchanged. Any violation of a rule fails these tests, so they also show
//! that the rules accept real drivers at full speed.

use std::process::Command;
use std::time::Duration;

use mlx5_emulator::{Emulator, LinkLayer, Nic, Objects};
use mlx5_testkit::process::{output, pair, unpack_rdma_core_suite};

const PERFTEST: [&str; 8] = [
    "send_bw",
    "write_bw",
    "read_bw",
    "atomic_bw",
    "send_lat",
    "write_lat",
    "read_lat",
    "atomic_lat",
];

/// Runs a program against itself, and checks that the NIC ran at least `wqes` for it.
#[track_caller]
fn exchange(nic: &Nic, line: &str, wqes: u64) {
    let before = nic.stats().wqes;
    let ends = pair(line, line).map(|end| end.says(&[]));
    let output = ends.map(|end| end.stdout + &end.stderr).concat();
    // The pingpongs only print what `-c` finds.
    assert!(!output.contains("invalid data"), "{line}: {output}");
    let after = nic.stats();
    assert!(after.wqes - before >= wqes, "{line}: {after:?}");
    assert_eq!(after.objects, Objects::default(), "{line}");
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn ibv_devinfo_shows_every_device() {
    for (link_layer, expected) in
        [(LinkLayer::InfiniBand, "InfiniBand"), (LinkLayer::Roce, "::ffff:192.0.2.3, RoCE v2")]
    {
        Emulator::new().link_layer(link_layer).devices(3).test(|_| {
            let output = output(Command::new("ibv_devinfo").arg("-v"));
            assert!(
                output.matches("PORT_ACTIVE (4)").count() == 3 && output.contains(expected),
                "{output}"
            );
        });
    }
}

fn pingpongs(emulator: Emulator, flags: &str, rounds: u64) {
    emulator.test(|nic| {
        for transport in ["rc", "uc", "ud", "srq"] {
            for sleep in ["", "-e"] {
                exchange(
                    nic,
                    &format!("ibv_{transport}_pingpong -c -n {rounds} {sleep} {flags}"),
                    2 * rounds,
                );
            }
        }
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn pingpongs_on_infiniband() {
    pingpongs(Emulator::new(), "", 100);
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn pingpongs_on_roce() {
    pingpongs(Emulator::new().link_layer(LinkLayer::Roce), "-g 3", 100);
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn pingpong_between_two_devices_despite_loss() {
    Emulator::new().devices(2).loss(0.02).test(|nic| {
        let server = "ibv_rc_pingpong -n 50 -e -d mlx5_0";
        let [server, _] = pair(server, &server.replace("mlx5_0", "mlx5_1"));
        server.says(&[]);
        assert!(nic.stats().dropped > 0 && nic.stats().error_cqes == 0, "{:?}", nic.stats());
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn pingpongs_on_xrc_and_on_demand() {
    for (link_layer, flags) in [(LinkLayer::InfiniBand, ""), (LinkLayer::Roce, "-g 3")] {
        Emulator::new().link_layer(link_layer).test(|nic| {
            for program in ["xsrq_pingpong", "rc_pingpong -c -o", "rc_pingpong -c -O -P"] {
                exchange(nic, &format!("ibv_{program} -n 50 {flags}"), 100);
            }
        });
    }
}

fn perftest(emulator: Emulator, flags: &str, bandwidth_rounds: u64) {
    emulator.test(|nic| {
        for program in PERFTEST {
            let rounds = if program.ends_with("bw") { bandwidth_rounds } else { 100 };
            let size = if program.starts_with("atomic") { "" } else { "-s 64" };
            exchange(nic, &format!("ib_{program} -F -n {rounds} {size} {flags}"), rounds);
        }
    });
}

#[test]
#[ignore = "outside: perftest"]
fn all_eight_perftest_programs() {
    perftest(Emulator::new(), "", 5000);
}

#[test]
#[ignore = "outside: perftest"]
fn perftest_on_dc() {
    Emulator::new().test(|nic| exchange(nic, "ib_write_bw -F -c DC -s 64 -n 5000", 5000));
}

#[test]
#[ignore = "outside: perftest"]
fn blueflame_at_full_speed_on_private_and_shared_registers() {
    Emulator::new().test(|nic| {
        exchange(nic, "ib_write_bw -F -s 100 -I 100 -n 70000", 70_000);
        exchange(nic, "ib_write_bw -F -s 40 -I 40 -n 1000 -q 40", 40_000);
        assert!(nic.stats().blueflame_doorbells > 0);
    });
}

fn ucx(emulator: Emulator, transport: &str, tests: &[&str], rounds: u64) {
    emulator.test(|nic| {
        for test in tests {
            exchange(
                nic,
                &format!("ucx_perftest -t {test} -x {transport} -d mlx5_0:1 -n {rounds} -w 10 -f"),
                rounds,
            );
        }
    });
}

#[test]
#[ignore = "outside: UCX"]
fn ucx_on_rc_mlx5() {
    ucx(Emulator::new(), "rc_mlx5", &["am_lat", "put_bw"], 200);
}

/// A message that beats its tag is matched by UCX itself, so only some must be offloaded.
#[test]
#[ignore = "outside: UCX"]
fn ucx_offloads_its_tag_matching() {
    let settings = [
        ("UCX_TLS", "rc_mlx5,ud_mlx5"),
        ("UCX_NET_DEVICES", "mlx5_0:1"),
        ("UCX_RC_MLX5_TM_ENABLE", "y"),
        ("UCX_TM_THRESH", "0"),
    ];
    let emulator = settings.iter().fold(Emulator::new(), |all, (name, value)| all.env(name, value));
    emulator.test(|nic| {
        exchange(nic, "ucx_perftest -t tag_lat -s 100 -n 100 -w 2 -f", 200);
        assert!(nic.stats().tag_matches > 0, "{:?}", nic.stats());
        exchange(nic, "ucx_perftest -t tag_lat -s 200000 -n 100 -w 2 -f", 200);
        assert!(nic.stats().rendezvous_reads > 0, "{:?}", nic.stats());
    });
}

#[test]
#[ignore = "outside: UCX"]
fn ucx_on_dc_mlx5() {
    ucx(Emulator::new(), "dc_mlx5", &["am_lat", "put_bw"], 200);
}

#[test]
#[ignore = "outside: UCX"]
fn ucx_on_ud_mlx5() {
    ucx(Emulator::new(), "ud_mlx5", &["am_lat"], 200);
    // WQEs of several blocks wrap the ring, so a control segment lands on old data.
    ucx(Emulator::new(), "ud_mlx5", &["am_bw -s 100"], 2000);
}

#[test]
#[ignore = "outside: UCX"]
fn ucx_on_ud_mlx5_despite_loss() {
    Emulator::new().loss(0.02).test(|nic| {
        exchange(nic, "ucx_perftest -t am_lat -x ud_mlx5 -d mlx5_0:1 -n 200 -w 10 -f", 400);
        assert!(nic.stats().dropped > 0);
    });
}

const OFFLOAD_MODULES: &str = "mlx5_cq mlx5_dc mlx5_mkey mlx5_raw_wqe mlx5_timestamp";

const CORE_MODULES: &str =
    "addr atomic cq cq_events cqex device fork mr parent_domain pd qp qpex relaxed_ordering";

/// Runs rdma-core's own suite, which Debian ships with pyverbs: the modules `core` and `offloads`,
/// or without `core` all of it. Each of `offloads` must have a pass.
fn rdma_core_suite(emulator: Emulator, core: Option<&str>, offloads: &str, at_least: u32) {
    emulator.timeout(Duration::from_secs(300)).test(|_| {
        let dir = unpack_rdma_core_suite();
        let mut suite = Command::new("/usr/bin/python3");
        // pyverbs is built for the system's libraries.
        suite.args(["tests/run_tests.py", "--dev", "mlx5_0", "-v"]).env_remove("LD_LIBRARY_PATH");
        let modules = core.iter().flat_map(|core| core.split(' ').chain(offloads.split(' ')));
        suite.args(modules.map(|name| format!("test_{name}"))).current_dir(&dir);
        let report = suite.output().expect("python3-pyverbs is installed");
        let output = String::from_utf8_lossy(&report.stderr);
        assert!(report.status.success(), "{output}");
        let number_after = |word: &str| -> u32 {
            let rest = output.rsplit_once(word).map_or("0", |(_, rest)| rest);
            rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
        };
        let passed = number_after("\nRan ") - number_after("(skipped=");
        println!("{passed} tests of rdma-core passed");
        assert!(passed >= at_least, "{output}");
        for module in offloads.split(' ') {
            // Each report starts a line with its test's name, and then names its module.
            let mut reports = output.split("\ntest_").filter(|report| report.ends_with(" ok"));
            assert!(reports.any(|report| report.contains(&format!("test_{module}."))), "{output}");
        }
    });
}

#[test]
#[ignore = "outside: pyverbs"]
fn rdma_core_suite_on_infiniband() {
    rdma_core_suite(
        Emulator::new(),
        Some(CORE_MODULES),
        &format!("{OFFLOAD_MODULES} tag_matching"),
        124,
    );
}

#[test]
#[ignore = "outside: pyverbs"]
fn rdma_core_suite_on_roce() {
    rdma_core_suite(
        Emulator::new().link_layer(LinkLayer::Roce),
        Some(CORE_MODULES),
        OFFLOAD_MODULES,
        129,
    );
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_rdma_core_suite() {
    let (roce, offloads) =
        (Emulator::new().link_layer(LinkLayer::Roce), format!("{OFFLOAD_MODULES} odp rdmacm"));
    rdma_core_suite(roce, None, &offloads, 155);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_pingpongs_on_every_kind_of_device() {
    for gid in 0..3 {
        pingpongs(Emulator::new().link_layer(LinkLayer::Roce), &format!("-g {gid}"), 200);
    }
    pingpongs(Emulator::new().write_combining(false), "-s 1", 1000);
    pingpongs(Emulator::new().env("MLX5_SHUT_UP_BF", "1").scatter_to_cqe(false), "-s 20", 1000);
    pingpongs(Emulator::new().env("MLX5_CQE_SIZE", "128"), "-s 50", 1000);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_perftest() {
    perftest(Emulator::new().link_layer(LinkLayer::Roce), "-x 3", 70_000);
    perftest(Emulator::new().write_combining(false), "--use_old_post_send", 70_000);
    Emulator::new().test(|nic| {
        for flags in [
            "send_bw -c UC -s 8",
            "send_bw --use-srq -q 4 -s 8",
            "write_bw -b -l 16 -s 8",
            "read_bw -s 65536",
            "send_bw -c DC -s 8",
            "read_bw -c DC -s 4096",
            "atomic_bw -c DC",
        ] {
            exchange(nic, &format!("ib_{flags} -F -n 4096"), 4096);
        }
        exchange(nic, "ib_send_lat -F -c UD -n 200", 200);
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_ucx() {
    // Without -O, each zero-copy send waits for its acknowledgement, and so for the scheduler.
    let tests = ["am_bw", "am_bw -D bcopy -s 1000", "am_bw -D zcopy -s 2000 -O 256"];
    let one_sided = ["put_bw -D zcopy -s 65536", "get -D bcopy"];
    ucx(Emulator::new(), "rc_mlx5", &tests, 70_000);
    ucx(Emulator::new(), "rc_mlx5", &one_sided, 1000);
    ucx(Emulator::new(), "dc_mlx5", &tests, 70_000);
    ucx(Emulator::new(), "dc_mlx5", &one_sided, 1000);
    ucx(Emulator::new().link_layer(LinkLayer::Roce), "dc_mlx5", &["am_bw"], 2000);
    ucx(Emulator::new(), "ud_mlx5", &tests, 70_000);
    ucx(Emulator::new().loss(0.02).duplication(0.02).reordering(0.02), "ud_mlx5", &["am_bw"], 2000);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_programs_in_harsh_mode() {
    let harsh = || Emulator::new().harsh(true);
    pingpongs(harsh(), "", 100);
    perftest(harsh(), "", 2000);
    harsh().test(|nic| exchange(nic, "ibv_xsrq_pingpong -n 100", 200));
    for transport in ["rc_mlx5", "dc_mlx5"] {
        ucx(harsh(), transport, &["am_lat", "am_bw -D bcopy -s 5000", "get -D bcopy"], 500);
    }
}

/// WQEs of three blocks never divide a ring, so they come to lie across its end at every offset.
#[test]
#[ignore = "long: run by make test-full"]
fn full_long_wqes_wrap_every_ring_and_the_producer_count() {
    const ROUNDS: u64 = 25_000;
    for transport in ["rc_mlx5", "dc_mlx5", "ud_mlx5"] {
        ucx(Emulator::new(), transport, &["am_bw -s 110"], ROUNDS);
    }
    Emulator::new().pedantic(true).test(|nic| {
        for flags in ["write_bw", "write_bw -c UC", "write_bw -c DC", "send_bw --use-srq"] {
            exchange(nic, &format!("ib_{flags} -F -s 110 -I 110 -n {ROUNDS}"), ROUNDS);
        }
    });
}
