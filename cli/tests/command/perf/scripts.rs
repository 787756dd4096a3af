//! The flags that acceptance scripts give to perftest.

use std::process::Command;

use mlx5_emulator::{Emulator, Gid, LinkLayer};
use mlx5_testkit::process::{Outcome, Process, output, run, wait_for};
use serde_json::Value;

use super::perftest::both_ways;
use super::{PATIENT, call, check_table, pair, perftest, rows, serve};

/// Gives both ends `line`.
#[track_caller]
fn ours(line: &str) -> [Outcome; 2] {
    pair(&format!("{PATIENT} {line}"), &format!("{PATIENT} {line}"))
}

fn emulator() -> Emulator {
    Emulator::new().pedantic(true)
}

#[test]
fn a_flag_may_be_cut_short() {
    emulator().test(|_| {
        let flags = "--report_gbit --it=10 --si 64 --CPU --no_lock --no_enh --force-link=IB";
        for end in ours(&format!("write_bw {flags} --retry_count 3 -L 9 --flow_label 5")) {
            check_table(&end, &[64], Some(10));
            end.says(&["BW average[Gb/sec]"]);
        }
    });
    run(&format!("{PATIENT} --version")).says(&[env!("CARGO_PKG_VERSION")]);
}

#[test]
fn output_prints_one_figure_and_nothing_else() {
    emulator().test(|_| {
        let saved = tempfile::NamedTempFile::new().unwrap();
        for (line, key) in [
            ("write_bw --output=bandwidth --report_gbits", "BW_average"),
            ("read_bw --output message_rate", "MsgRate"),
            ("read_lat --output=latency", "t_avg"),
        ] {
            let line = format!("{PATIENT} {line} -s 64 -n 10");
            let [_, client] =
                pair(&line, &format!("{line} --out_json_file {}", saved.path().display()));
            let json: Value = serde_json::from_slice(&std::fs::read(&saved).unwrap()).unwrap();
            assert_eq!(client.stdout, format!("{:.6}\n", json["results"][key].as_f64().unwrap()));
            assert!(client.stderr.contains("Emulated device"), "{client:?}");
        }
    });
}

#[test]
fn a_warm_up_is_posted_and_not_counted() {
    emulator().test(|nic| {
        let mut posted = Vec::new();
        for flags in ["", "--perform_warm_up"] {
            let before = nic.stats().wqes;
            check_table(
                &ours(&format!("write_bw -s 8 -n 20 -t 8 -q 2 {flags}"))[1],
                &[8],
                Some(40),
            );
            posted.push(nic.stats().wqes - before);
        }
        assert_eq!(posted, [40, 56]);
    });
}

#[test]
fn ipv6_chooses_the_gid() {
    let gids = [(0, Gid::LinkLocalV2), (1, Gid::Ipv4V2), (2, Gid::Ipv6V1), (3, Gid::Ipv6V2)];
    emulator().link_layer(LinkLayer::Roce).gids(gids).test(|_| {
        for (flags, index) in [("", 1), ("--ipv6", 3), ("--ipv6 -x 1", 1)] {
            let [_, client] = ours(&format!("write_bw -s 8 -n 5 {flags}"));
            client.says(&[&format!("GID index       : {index}")]);
        }
    });
}

#[test]
fn latency_may_be_in_cycles() {
    emulator().test(|_| {
        let [_, client] = ours("read_lat -n 5 -C -U");
        client.says(&["#, cycles", "t_typical[cycles]"]);
        let [_, client] = ours("read_lat -D 0.05 -C --json --cpu_util");
        let json: Value = serde_json::from_str(&client.stdout).unwrap();
        let figure = |key: &str| json["results"][key].as_f64().unwrap();
        // No counter is slower than 10 MHz or faster than 10 GHz.
        let hertz = figure("t_avg") * figure("tps_average");
        assert!(json["unit"] == "cycles" && (1e7..1e10).contains(&hertz), "{json}");
        assert!((0.0..=100.0).contains(&figure("CPU_util")), "{json}");
    });
}

#[test]
fn a_figure_below_its_limit_fails_the_run() {
    emulator().test(|_| {
        let line = format!("{PATIENT} write_bw -s 8 -n 5");
        for (flags, phrase) in [
            ("-w 1e9 -y 0", "MiB/sec is below --limit_bw 1000000000"),
            ("--limit_bw=0 --limit_msgrate=9999", "Mpps is below --limit_msgrate 9999"),
        ] {
            let (server, port) = serve(&format!("{line} -w 1e-9 -y 1e-12"));
            let client = run(&call(&format!("{line} {flags}"), port)).refuses(1, phrase);
            check_table(&client, &[8], Some(5));
            server.finish().says(&[]);
        }
    });
}

#[test]
fn either_direction_may_be_measured_alone() {
    emulator().test(|_| {
        let [server, client] = ours("read_lat -n 5 --reversed");
        check_table(&server, &[2], Some(5));
        check_table(&client, &[], None);

        let [server, client] = ours("write_bw -s 8 -n 5 -b --report-both").map(|end| rows(&end));
        assert_eq!([client[1][4], client[2][4]], [server[2][4], server[1][4]]);
        assert!((client[0][4] - client[1][4] - client[2][4]).abs() < 2e-6, "{client:?}");

        let (server, port) = serve(&format!("{PATIENT} write_bw"));
        run(&call(&format!("{PATIENT} write_bw --reversed"), port))
            .refuses(1, "--reversed differs");
        server.finish().refuses(1, "test differs");
    });
}

#[test]
fn a_client_calls_from_its_source_address() {
    emulator().test(|_| {
        let (listener, port) = mlx5_testkit::net::listener();
        let line = |source| call(&format!("{PATIENT} write_bw --bind_source_ip {source}"), port);
        let _client = Process::start(&line("127.0.0.2"));
        assert_eq!(listener.accept().unwrap().1.ip().to_string(), "127.0.0.2");
        run(&line("::1")).refuses(1, "cannot call 127.0.0.1 from ::1");
    });
}

/// Interrupts the client once it has printed two rows, and returns both outcomes.
fn interrupted(server: &str, client: &str) -> [Outcome; 2] {
    let (server, port) = serve(server);
    // A shell has its background jobs ignore SIGINT, and the client would inherit that.
    let mut client = Process::start(&call(&format!("env --default-signal {client}"), port));
    wait_for("two rows", || {
        client.assert_running();
        client.stdout().lines().filter(|line| line.starts_with(" 64 ")).nth(1).map(drop)
    });
    output(Command::new("sh").args(["-c", &format!("kill -INT {}", client.id())]));
    let client = client.finish();
    [server.finish(), client]
}

#[test]
fn an_infinite_run_prints_rows_until_it_is_interrupted() {
    emulator().test(|_| {
        for test in ["write_bw -a", "send_bw"] {
            let line = format!("{PATIENT} {test} -s 64 --run_infinitely -D 0.05");
            let [server, client] = interrupted(&line, &line);
            assert!(rows(&client).iter().all(|row| row.len() == 5), "{client:?}");
            server.says(&["The peer has ended the run"]);
        }
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_perftest_takes_the_same_flags() {
    emulator().test(|_| {
        // Without -Q 1, the warm-up of perftest 6.06 waits for completions that it did not ask for.
        both_ways("write_bw -s 64 -n 50 -Q 1 --perform_warm_up --report_gbit", &[64], Some(50));
        both_ways("read_bw -s 64 -n 50 -Q 1 --perform_warm_up -b", &[64], Some(50));
        both_ways("write_bw -s 64 -n 50 --reversed", &[64], Some(50));
        both_ways("send_lat -n 10 --reversed", &[2], Some(10));
        for test in ["write_bw", "send_bw"] {
            let line = format!("{test} -s 64 --run_infinitely -D 1");
            let (ours, upstream) =
                (format!("{PATIENT} {line}"), format!("stdbuf -oL {}", perftest(&line)));
            let [server, _] = interrupted(&ours, &upstream);
            server.says(&["The peer has ended the run"]);

            // perftest's server of sends never ends.
            let (_server, port) = serve(&perftest(&line));
            let mut client = Process::start(&call(&ours, port));
            wait_for("a row", || {
                client.assert_running();
                client.stdout().contains("\n 64 ").then_some(())
            });
        }
    });
}
