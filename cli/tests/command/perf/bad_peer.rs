//! Peers that are silent, foreign, mismatched or dying.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use mlx5_emulator::Emulator;
use mlx5_testkit::net::listener;
use mlx5_testkit::process::{Process, run, wait_for};

use super::{OURS, PATIENT, call, check_table, perftest, rows, serve};

const SIZES: &[u8] = b"\0\0\x10\0\0\0\0\x40";
const KEY: &[u8] = b"0001:0010:000abc:000001:00000001:0000000000001000:00000000\0";

fn version(text: &str) -> Vec<u8> {
    format!("{text:\0<16}").into()
}

fn handshake() -> Vec<u8> {
    [&version("6.29"), SIZES, b"5\0"].concat()
}

/// Starts our server, and says `script` to it.
fn server(flags: &str, script: &[u8]) -> (Process, TcpStream) {
    let (server, port) = serve(&format!("{OURS} {flags}"));
    let mut peer = TcpStream::connect(("127.0.0.1", port)).unwrap();
    peer.write_all(script).unwrap();
    (server, peer)
}

fn client(flags: &str, script: &[u8]) -> (Process, TcpStream) {
    let (listener, port) = listener();
    let client = Process::start(&call(&format!("{OURS} {flags}"), port));
    let mut peer = listener.accept().unwrap().0;
    peer.write_all(script).unwrap();
    (client, peer)
}

/// The handshake, and as many key records as come before the run of a test with one QP.
fn prelude(keys: usize) -> Vec<u8> {
    [handshake(), KEY.repeat(keys)].concat()
}

/// These wait out their time-outs side by side.
#[test]
fn a_silent_peer() {
    Emulator::new().pedantic(true).test(|_| {
        let lonely = Process::start(&format!("{OURS} send_bw --bind 127.0.0.1 -p 0 --timeout 0.2"));
        let ends = [
            (client("send_bw --timeout 3", b""), "did not finish the handshake within 3s"),
            (server("send_bw --timeout 3", b"6.2"), "did not finish the handshake within 3s"),
            (server("send_bw --timeout 3", &handshake()), "was silent for 3s"),
            (server("read_bw --timeout 3", &prelude(3)), "was silent for 3s"),
            (server("send_bw --timeout 3 -e", &prelude(4)), "nothing came from the peer for 3s"),
            (client("write_lat --timeout 3", &prelude(4)), "nothing came from the peer for 3s"),
            (client("write_bw", &prelude(3)), "transport retries exceeded"),
        ];
        lonely.finish().refuses(1, "no client called");
        for ((ours, _peer), phrase) in ends {
            ours.finish().refuses(1, phrase);
        }
    });
}

#[test]
fn a_foreign_peer() {
    let foreign = "is not a perftest program";
    let with_gid = [&KEY[..50], &b"fe:".repeat(16), b"00000000:\0"].concat();
    Emulator::new().pedantic(true).test(|_| {
        for start in [server, client] {
            for (script, phrase) in [
                (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "is not a perftest program: it sent \"GET /"),
                (b"0001:000abc:000001:0000".to_vec(), foreign),
                (version("5.60"), "perftest 5.60: use 5.70 or later"),
                (version("6.29"), "hung up"),
                ([version("6.29"), vec![0xff; 8]].concat(), foreign),
                ([&version("6.29"), SIZES, b"9\0"].concat(), foreign),
                ([handshake(), vec![b'x'; 59]].concat(), foreign),
                ([handshake(), with_gid.clone()].concat(), "give -x to both or to neither"),
            ] {
                let (ours, peer) = start("write_bw", &script);
                // This fails only if ours has closed its end already.
                let _ = peer.shutdown(Shutdown::Write);
                ours.finish().refuses(1, phrase);
            }
        }
    });
}

#[test]
fn endless_heartbeats_hold_up_neither_the_handshake_nor_a_failed_run() {
    let tagged = |words: &[u64]| {
        words.iter().fold(String::from("perf/1"), |text, word| format!("{text}:{word:016x}"))
    };
    let terms = tagged(&[1, 0, 0, 65536, 1, 0, 1000, 0, 0]) + &tagged(&[0]);
    let handshake = [&b"6.20\0mlx5-direct"[..], terms.as_bytes(), SIZES, b"5\0"].concat();
    Emulator::new().pedantic(true).test(|_| {
        for (keys, phrase) in [(0, "it sent \"..."), (4, "nothing came from the peer for 3s")] {
            let script = [handshake.clone(), KEY.repeat(keys), vec![b'.'; 64]].concat();
            let (ours, mut peer) = server("send_bw --timeout 3", &script);
            std::thread::spawn(move || while peer.write_all(&[b'.'; 4096]).is_ok() {});
            ours.finish().refuses(1, phrase);
        }
    });
}

#[test]
fn a_report_is_checked_and_may_come_in_any_unit() {
    Emulator::new().pedantic(true).test(|_| {
        let script = |rate: f64| {
            let words = [1 << 20, 7, 3.0_f64.to_bits(), 2.0_f64.to_bits(), rate.to_bits()];
            [&prelude(4), words.map(u64::to_be_bytes).as_flattened(), KEY].concat()
        };
        let (ours, _peer) = server("write_bw", &script(f64::NAN));
        ours.finish().refuses(1, "report makes no sense");
        let (ours, _peer) = server("write_bw", &script(0.001));
        assert_eq!(rows(&ours.finish().says(&[])), [[1048576.0, 7.0, 1500.0, 1000.0, 0.001]]);
    });
}

#[test]
fn a_peer_with_larger_pages_gets_room_for_them() {
    Emulator::new().pedantic(true).test(|_| {
        let script = [&version("6.06")[..], b"\0\x01\0\0\0\0\0\x80", b"5\0", KEY, KEY].concat();
        let (_ours, mut peer) = server("write_bw -s 8 -q 2", &script);
        let mut answers = [0; 26 + 2 * 59];
        peer.read_exact(&mut answers).unwrap();
        let [first, second] = [26, 26 + 59].map(|key| {
            u64::from_str_radix(str::from_utf8(&answers[key + 33..][..16]).unwrap(), 16).unwrap()
        });
        assert!(second - first >= 65536);
    });
}

#[test]
fn a_mismatched_peer() {
    Emulator::new().pedantic(true).test(|_| {
        let line = format!("{OURS} send_bw");
        let others = ["-c UC", "-a", "-s 64", "-q 2", "-D 1", "-n 9", "-b"];
        let others = others.map(|flags| (format!("{line} {flags}"), &flags[..2]));
        for (other, flag) in others.into_iter().chain([(format!("{OURS} send_lat"), "test")]) {
            let (server, port) = serve(&line);
            for end in [run(&call(&other, port)), server.finish()] {
                end.refuses(1, &format!("the peer's {flag} differs"));
            }
        }
    });
}

#[test]
#[ignore = "outside: perftest"]
fn a_mismatched_perftest_peer() {
    Emulator::new().pedantic(true).test(|_| {
        for (flags, phrase) in [
            ("send_bw -q 2", "not those of this test and -q"),
            ("send_bw -s 64", "sent 64 bytes, not 65536"),
            ("send_bw -x 0", "give -x to both"),
        ] {
            let (server, port) = serve(&format!("{PATIENT} send_bw"));
            let _client = Process::start(&call(&perftest(flags), port));
            server.finish().refuses(1, phrase);
        }
    });
}

/// With a time-out that the test would not sit through, only the socket can tell.
#[test]
fn a_peer_that_dies_leaves_no_file() {
    Emulator::new().pedantic(true).test(|nic| {
        let folder = tempfile::tempdir().unwrap();
        let old = folder.path().join("old.json");
        fs::write(&old, "old").unwrap();
        let files =
            format!("--out_json_file {} --plot {}/new.svg", old.display(), folder.path().display());
        let mut survivors = Vec::new();
        for (test, server_dies, phrase) in [
            ("send_bw -e", false, "hung up before the end"),
            ("read_bw", false, "hung up before the end"),
            ("write_bw", true, "write_bw of 8 bytes, after "),
        ] {
            let line = format!("{OURS} {test} -s 8 -n 4000000000 --timeout 100000 {files}");
            let (server, port) = serve(&line);
            let before = nic.stats().wqes;
            let client = Process::start(&call(&line, port));
            wait_for("traffic", || (nic.stats().wqes > before + 1000).then_some(()));
            survivors.push((if server_dies { client } else { server }, phrase));
        }
        for (survivor, phrase) in survivors {
            survivor.finish().refuses(1, phrase);
        }
        assert_eq!(fs::read_to_string(old).unwrap(), "old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_heartbeats_tell_a_long_run_from_a_stopped_one() {
    Emulator::new().pedantic(true).test(|nic| {
        let line = format!("{OURS} read_bw -s 8 -n 4000000000 --timeout 3");
        let (mut server, port) = serve(&line);
        let client = Process::start(&call(&line, port));
        wait_for("traffic", || (nic.stats().wqes > 0).then_some(()));
        std::thread::sleep(std::time::Duration::from_secs(4));
        server.assert_running();
        run(&format!("kill -STOP {}", client.id())).says(&[]);
        server.finish().refuses(1, "was silent for 3s");
    });
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_an_upstream_server_that_is_not_started_again() {
    Emulator::new().pedantic(true).test(|_| {
        let (_server, port) = serve(&perftest("write_bw -n 10"));
        let client = run(&call(&format!("{OURS} write_bw -n 10 --compare --timeout 3"), port));
        check_table(&client.refuses(1, "start it twice"), &[65536], Some(10));
    });
}

#[test]
fn a_perftest_that_may_turn_on_ooo_dp_is_warned_of() {
    Emulator::new().pedantic(true).test(|_| {
        for (release, flags, cure) in [
            ("6.23", "", None),
            ("6.24", "", Some("--no_ddp")),
            ("6.29", "", Some("--no_enhanced_reorder")),
            ("6.24", "--no_ddp", None),
            ("6.29", "--no_enhanced_reorder", None),
            ("6.29", "--use_old_post_send", None),
            ("6.29", "-c UC", None),
        ] {
            let script = [&version(release), SIZES, b"5\0"].concat();
            let (ours, peer) = server(&format!("write_bw {flags}"), &script);
            peer.shutdown(Shutdown::Write).unwrap();
            let printed = ours.finish().refuses(1, "hung up").stdout;
            let warning = printed.lines().find(|line| line.contains("OOO_DP"));
            let advice = warning.and_then(|line| line.strip_suffix('.')?.rsplit(' ').next());
            assert_eq!(advice, cure, "{release} {flags}: {printed}");
        }
    });
}
