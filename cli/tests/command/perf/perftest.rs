//! Each test with upstream perftest at the other end, as server and as client.

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::process::{LIMIT, Process, run};

use super::{PATIENT, TESTS, call, check_table, pair, perftest, rows, serve, sweep};

/// Runs `line` with ours as the server and then as the client, and checks all four tables.
#[track_caller]
pub(super) fn both_ways(line: &str, sizes: &[u32], iterations: Option<u32>) {
    let (ours, upstream) = (format!("{PATIENT} {line}"), perftest(line));
    let test = line.split(' ').next().unwrap();
    let [our_server, upstream_client] = pair(&ours, &upstream);
    let [upstream_server, our_client] = pair(&upstream, &ours);
    for (server, client) in [(&our_server, &upstream_client), (&upstream_server, &our_client)] {
        check_table(client, sizes, iterations);
        if ["read_lat", "atomic_lat"].contains(&test) {
            check_table(server, &[], None);
        } else if test.starts_with("send") || test == "write_lat" || line.contains(" -b") {
            check_table(server, sizes, iterations);
        } else {
            // This server shows the report that the client sent it.
            check_table(server, &sizes[sizes.len() - 1..], iterations);
            let [shown, sent] = [server, client].map(|end| rows(end).pop().unwrap());
            assert!(
                shown.iter().zip(&sent).all(|(a, b)| (a - b).abs() < 0.011),
                "{shown:?} {sent:?}"
            );
        }
    }
    for end in [our_server, our_client] {
        end.says(&["Peer            : perftest "]);
    }
}

fn usual_size(test: &str) -> u32 {
    match test.split_once('_').unwrap() {
        ("atomic", _) => 8,
        (_, "lat") => 2,
        _ => 65536,
    }
}

pub(super) fn at_usual_sizes(tests: &[&str], flags: &str) {
    for test in tests {
        both_ways(&format!("{test} -n 10 {flags}"), &[usual_size(test)], Some(10));
    }
}

#[test]
#[ignore = "outside: perftest"]
fn sends_and_writes() {
    Emulator::new().pedantic(true).test(|_| at_usual_sizes(&TESTS[..4], ""));
}

#[test]
#[ignore = "outside: perftest"]
fn reads_and_atomics() {
    Emulator::new().pedantic(true).test(|_| at_usual_sizes(&TESTS[4..], ""));
}

#[test]
#[ignore = "outside: perftest"]
fn roce_with_many_qps_both_ways() {
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).routable_gids([3]).test(|_| {
        both_ways("write_bw -s 8 -n 200 -q 3 -b -l 4 -I 8 -x 3 --report_gbits", &[8], Some(600));
    });
}

pub(crate) fn on_soft_roce() {
    both_ways("write_bw -x 1 -s 4096 -n 50", &[4096], Some(50));
    both_ways("read_lat -x 1 -n 10", &[2], Some(10));
    for end in pair(&format!("{PATIENT} send_lat -n 10 -e"), &format!("{PATIENT} send_lat -n 10")) {
        check_table(&end, &[2], Some(10));
        assert!(end.stdout.contains("rxe0, verbs") && !end.stdout.contains("mulated"), "{end:#?}");
    }
    run(&format!("{PATIENT} send_lat --compare")).refuses(1, "--compare cannot run");
}

fn long(body: impl FnOnce()) {
    Emulator::new().pedantic(true).timeout(LIMIT).test(|_| body());
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_sweeps() {
    long(|| {
        for test in ["send_lat", "send_bw", "write_lat", "write_bw", "read_bw"] {
            both_ways(&format!("{test} -a -n 5"), &sweep(8 << 20), Some(5));
        }
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_sweeps_both_ways() {
    long(|| {
        both_ways("write_bw -a -n 5 -b", &sweep(8 << 20), Some(5));
        both_ways("send_bw -a -n 5 -b -c UD -m 256", &sweep(256), Some(5));
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_flags() {
    long(|| {
        for (line, size, iterations) in [
            ("send_bw -s 64 -n 1000 -q 2 --use-srq", 64, 2000),
            ("send_bw -n 100 -c UD", 4096, 100),
            ("send_bw -n 100 -b -s 100", 100, 100),
            // Without -e: upstream send_lat can take a receive's event for its send's, and overfill its SQ.
            ("send_lat -n 20 -c UC -s 300 -x 0", 300, 20),
            ("write_lat -n 300 -s 1001", 1001, 300),
            ("write_bw -n 300 -c UC -s 1000 -m 512 -t 7", 1000, 300),
            ("read_bw -n 100 -s 16 -o 2 -b", 16, 100),
            ("atomic_bw -n 100 -A CMP_AND_SWAP -b -q 2", 8, 200),
        ] {
            both_ways(line, &[size], Some(iterations));
        }
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_durations() {
    long(|| {
        for test in ["send_lat", "send_bw", "write_lat", "read_bw"] {
            both_ways(&format!("{test} -s 64 -D 1"), &[64], None);
        }
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_compare_with_an_upstream_peer_that_runs_twice() {
    long(|| {
        let (upstream, ours) =
            (perftest("write_bw -n 20"), format!("{PATIENT} write_bw -n 20 --compare"));
        let (first, port) = serve(&upstream);
        let client = Process::start(&call(&ours, port));
        first.finish().says(&[]);
        let second = Process::start(&format!("{upstream} --source_ip 127.0.0.1 -p {port}"));
        client.finish().says(&["speed-up"]);
        second.finish().says(&[]);

        let (server, port) = serve(&ours);
        for _ in 0..2 {
            run(&call(&upstream, port)).says(&[]);
        }
        server.finish().says(&["speed-up"]);
    });
}
