//! `-R` and `-z`, which connect through the RDMA CM.

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::process::{LIMIT, run};

use super::perftest::{at_usual_sizes, both_ways};
use super::{PATIENT, TESTS, call, check_table, pair, serve};

fn both_ours(flags: &str, size: u32, iterations: u32) {
    let line = format!("{PATIENT} {flags}");
    let [_, client] = pair(&line, &line);
    check_table(&client, &[size], Some(iterations));
    assert_eq!(client.stdout.contains("rdma_cm QPs     : ON"), flags.contains("-R"), "{client:#?}");
}

#[test]
fn two_of_ours_connect_their_qps_or_only_their_exchange() {
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).test(|_| {
        both_ours("read_bw -R -T 96 -q 3 -s 100 -n 20", 100, 60);
        both_ours("send_lat -z -c UD -n 10", 2, 10);
    });
}

#[test]
fn a_wrong_device_flag_or_port_is_named() {
    Emulator::new().pedantic(true).devices(2).test(|_| {
        let client = |flags: &str, port| run(&call(&format!("{PATIENT} write_bw {flags}"), port));
        client("-R", 1).refuses(1, "nothing listens there");
        let (server, port) = serve(&format!("{PATIENT} write_bw -z"));
        client("-R -d mlx5_1", port).refuses(1, "leads to port 1 of mlx5_0");
        client("-R", port).refuses(1, "the peer's -R differs");
        server.finish().refuses(1, "the peer's -R differs");
    });
}

#[test]
fn a_peer_that_dies_ends_the_run() {
    Emulator::new().pedantic(true).test(|nic| {
        let line = format!("{PATIENT} write_bw -R -s 8 -D 1000");
        let (server, port) = serve(&line);
        let client = mlx5_testkit::process::Process::start(&call(&line, port));
        mlx5_testkit::eventually(|| client.stdout().contains("#bytes").then_some(()));
        drop(client);
        server.finish().refuses(1, "hung up");
        assert_eq!(nic.stats().objects.contexts, 0);
    });
}

/// perftest sleeps for a second in each run.
#[test]
#[ignore = "long: run by make test-full"]
fn full_with_perftest_at_either_end() {
    Emulator::new().pedantic(true).timeout(LIMIT).test(|_| at_usual_sizes(&TESTS, "-R"));
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).test(|_| {
        both_ways("write_bw -R -s 8 -n 200 -q 3 -b", &[8], Some(600));
        both_ways("send_bw -z -x 3 -s 8 -n 200", &[8], Some(200));
        let line = format!("{PATIENT} send_bw -R -n 20");
        for end in pair(&line, &format!("{line} --compare")) {
            end.says(&["speed-up"]);
        }
    });
}
