//! Ours at both ends, with the device's counters to show what was done.

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::process::{Outcome, run};

use super::{PATIENT, TESTS, call, check_table, pair, rows, serve, sweep};

#[track_caller]
fn both_ours(line: &str) -> [Outcome; 2] {
    let line = format!("{PATIENT} {line}");
    pair(&line, &line)
}

#[test]
fn each_test_posts_what_it_reports() {
    Emulator::new().pedantic(true).test(|nic| {
        for test in TESTS {
            let before = nic.stats().wqes;
            let line = format!("{PATIENT} {test} -s 8 -n 300");
            let [_, client] = pair(&format!("{line} --backend verbs"), &line);
            check_table(&client, &[8], Some(300));
            let senders = if ["send_lat", "write_lat"].contains(&test) { 2 } else { 1 };
            assert_eq!(nic.stats().wqes - before, 300 * senders, "{test}");
            client.says(&["mlx5_0 (emulated), direct", "Emulated device: these figures time"]);
        }
    });
}

#[test]
fn signalling_and_doorbells_follow_the_flags() {
    Emulator::new().pedantic(true).test(|nic| {
        for (flags, cqes) in [
            ("-s 8", 11),
            ("-s 8 -Q 7", 143),
            ("-s 8 -t 10", 101),
            ("-s 8193", 1001),
            ("-s 8 -l 16 -q 2", 2 * 63),
            ("-s 8 -l 16 -Q 4 -t 16 -e", 251),
        ] {
            let before = nic.stats().cqes;
            let [_, client] = both_ours(&format!("write_bw -n 1001 {flags}"));
            assert_eq!(nic.stats().cqes - before, cqes, "{flags}");
            let row = &rows(&client)[0];
            assert!(row[2] >= row[3], "the peak is below the average: {row:?}");
        }
        assert_eq!(rows(&both_ours("write_bw -s 8 -n 10 -N")[1])[0][2], 0.0);
    });
}

#[test]
fn transports_queues_and_sizes() {
    Emulator::new().pedantic(true).test(|_| {
        for (line, sizes, iterations) in [
            ("send_lat -c ud -a -n 5 -e", sweep(4096), 5),
            ("send_bw -c UD -a -n 50 -b -m 1024", sweep(1024), 50),
            ("send_bw -c UC -s 1K -n 100 -I 512", vec![1024], 100),
            ("send_bw -s 1 -n 300 -q 3 --use-srq -r 16 --recv_post_list 4", vec![1], 900),
            ("send_bw -s 100 -n 300 -r 8 --recv_post_list 8 -b", vec![100], 300),
            ("write_lat -s 221 -n 300 -c UC", vec![221], 300),
            ("read_bw -s 3000 -n 50 -b -q 2 -x 0 -S 2 --tclass 96", vec![3000], 100),
            ("atomic_bw -n 50 -A cmp_and_swap -o 1", vec![8], 50),
        ] {
            both_ours(line).iter().for_each(|end| check_table(end, &sizes, Some(iterations)));
        }
    });
}

#[test]
fn ends_that_differ_in_what_need_not_agree() {
    Emulator::new().pedantic(true).max_wqe_size(256).test(|_| {
        let line = format!("{PATIENT} read_bw -s 512 -n 100");
        for end in pair(&format!("{line} -o 2 -m 512 --report_gbits"), &format!("{line} -l 8")) {
            check_table(&end.says(&["512[B]"]), &[512], Some(100));
        }
        // The server's -o cuts each list to 6, which -Q does not divide.
        for end in pair(&format!("{line} -o 6"), &format!("{line} -l 8 -Q 4")) {
            check_table(&end, &[512], Some(100));
        }
        // The usual inline size does not fit this device.
        both_ours("send_lat -s 230 -n 10")
            .iter()
            .for_each(|end| check_table(end, &[230], Some(10)));
    });
}

#[test]
fn runs_of_a_set_time() {
    Emulator::new().pedantic(true).test(|_| {
        for test in ["send_lat", "send_bw -b", "write_lat", "write_bw"] {
            let ends = both_ours(&format!("{test} -s 8 -D 0.4"));
            ends.iter().for_each(|end| check_table(end, &[8], None));
        }
    });
}

#[test]
fn lost_datagrams_are_counted() {
    Emulator::new().pedantic(true).loss(0.2).test(|_| {
        let [server, _] = both_ours("send_bw -c UD -s 8 -n 200");
        let arrived = rows(&server)[0][1] as u32;
        server.says(&[&format!("Lost {} of 200 messages", 200 - arrived)]);
    });
}

#[test]
fn either_end_can_ask_to_compare() {
    Emulator::new().pedantic(true).test(|_| {
        for (test, server, client) in [("send_lat", "", "--compare"), ("write_bw", "--compare", "")]
        {
            let line = format!("{PATIENT} {test} -s 4096 -n 50");
            for end in pair(&format!("{line} {server}"), &format!("{line} {client}")) {
                let end = end.says(&["(emulated), direct", "(emulated), verbs", "speed-up"]);
                let [direct, verbs, both] = &rows(&end)[..] else { panic!("{end:#?}") };
                let column = if test == "send_lat" { 4 } else { 3 };
                assert_eq!(both[..3], [4096.0, direct[column], verbs[column]]);
                let ratio = if test == "send_lat" { both[2] / both[1] } else { both[1] / both[2] };
                assert!((both[3] - ratio).abs() < 0.01 + ratio / 10.0, "{both:?}");
            }
        }
    });
}

fn runs_on_the_default_port() {
    for test in ["write_bw", "send_lat -c UD"] {
        check_table(&both_ours(&format!("{test} -s 8 -n 10"))[1], &[8], Some(10));
    }
}

#[test]
fn the_first_port_may_be_down() {
    Emulator::new().pedantic(true).ports(2).down_port(1).test(|_| runs_on_the_default_port());
}

#[test]
fn the_port_may_need_a_grh() {
    Emulator::new().pedantic(true).grh_required(true).test(|_| runs_on_the_default_port());
}

#[test]
fn both_ends_refuse_gids_of_different_ip_versions() {
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).test(|_| {
        for (line, ipv6) in [
            ("perf write_bw", "-x 1"),
            ("perf send_lat -c UD", "-x 1"),
            ("pingpong", "-g 1"),
            ("pingpong --transport ud", "-g 1"),
        ] {
            let (server, port) = serve(&format!("mlx5-direct {line}"));
            let client = run(&call(&format!("mlx5-direct {line} {ipv6}"), port));
            for end in [client, server.finish()] {
                end.refuses(1, "IPv4").refuses(1, "IPv6");
            }
        }
    });
}
