//! `calc-pingpong` on both engines, and with bad input and bad peers.

use std::io::{Read, Write};
use std::net::TcpStream;

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::net::listener;
use mlx5_testkit::process::{Outcome, Process, run};

const OURS: &str = "mlx5-direct calc-pingpong";
const SUM: &str = "-c add -t int64 -o 1,2";

/// Each valid pair, with operands and the last result of 5 rounds at the server and at the client.
/// Those come after 9 and 10 CALCs, and were worked out in Python.
const PAIRS: [(&str, &str, &str, [&str; 2]); 13] = [
    ("add", "int64", "-100,2,5", ["-37", "-30"]),
    ("add", "uint64", "0xfffffffffffffff0,2", ["2", "4"]),
    ("add", "float64", "0.1,0.2,-1e-3", ["1.8910000000000005", "2.0900000000000007"]),
    ("and", "int64", "-1,-4,-9", ["-12", "-12"]),
    ("and", "uint64", "0xff,0x3c,0xf0", ["48", "48"]),
    ("and", "float64", "-2.5,3", ["2.0", "2.0"]),
    ("or", "int64", "1,-8", ["-7", "-7"]),
    ("or", "uint64", "1,4,0x8000000000000000", ["9223372036854775813", "9223372036854775813"]),
    ("or", "float64", "2.5,-3", ["-3.5", "-3.5"]),
    ("xor", "int64", "5,-1", ["-6", "5"]),
    ("xor", "uint64", "12,10,1", ["7", "12"]),
    ("xor", "float64", "2.5,-0", ["-2.5", "2.5"]),
    ("maxloc", "uint64", "3,7,90,90,4", ["90 at 2", "90 at 2"]),
];

fn play(server: &str, client: &str) -> [Outcome; 2] {
    let (server, port) = Process::serve(server);
    let client = run(&format!("{client} -p {port} 127.0.0.1"));
    [server.finish(), client]
}

/// Both ends run with `flags`, and must say `phrases` and their own last result.
#[track_caller]
pub(crate) fn passes(flags: &str, phrases: &[&str], results: [&str; 2]) {
    let line = format!("{OURS} {flags} -V");
    for (end, result) in play(&line, &line).into_iter().zip(results) {
        end.says(phrases).says(&[&format!("last result: {result}\n"), "results verified"]);
    }
}

/// Runs each pair in `modes` of the four modes, which take turns.
fn every_pair(engine: &str, modes: usize) {
    let engine = format!("engine:         {engine}\n");
    passes(SUM, &[&engine, "8192000 bytes in", "1000 iters in"], ["3999", "4001"]);
    let mut turns = ["", "-w", "-e", "-w -e"].into_iter().cycle();
    for (operation, kind, operands, results) in PAIRS {
        for mode in turns.by_ref().take(modes) {
            let flags = format!("-c {operation} -t {kind} -o {operands} -n 5 {mode}");
            passes(&flags, &[&engine], results);
        }
    }
}

#[test]
fn every_pair_on_the_host() {
    Emulator::new().pedantic(true).test(|_| every_pair("host", 1));
}

#[test]
fn every_pair_on_the_nic() {
    Emulator::new().pedantic(true).cross_channel(true).test(|_| every_pair("NIC", 1));
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_every_pair_in_every_mode() {
    Emulator::new().pedantic(true).test(|_| every_pair("host", 4));
    Emulator::new().pedantic(true).cross_channel(true).test(|_| every_pair("NIC", 4));
}

#[test]
fn sizes_depths_and_paths() {
    for granted in [false, true] {
        Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).cross_channel(granted).test(
            |_| {
                for flags in [
                    "-s 16 -r 1",
                    "-s 16 -r 1 -w -e",
                    "-s 17 -r 2 -w",
                    "-s 70000 -r 7 -w -m 256 -l 3 -d mlx5_0 -i 1",
                ] {
                    passes(&format!("{SUM} -n 50 {flags}"), &[], ["199", "201"]);
                }
                let most = vec!["1"; 30].join(",");
                passes(&format!("-c ADD -t INT64 -o {most} -n 1 -w"), &[], ["30", "59"]);
            },
        );
    }
}

#[test]
fn the_engines_talk_to_each_other() {
    Emulator::new().pedantic(true).cross_channel(true).test(|_| {
        let line = format!("{OURS} {SUM} -n 3 -w -v -V");
        let [server, client] = play(&line, &format!("MLX5_DIRECT_BACKEND=verbs {line} -e"));
        server.says(&["NIC\n", "round 1 of 3: 3\nround 2 of 3: 7\nround 3 of 3: 11\n"]);
        client.says(&["host\n", "round 1 of 3: 5\nround 2 of 3: 9\nround 3 of 3: 13\n"]);
    });
}

#[test]
fn the_flag_of_emulate_grants_the_rights() {
    for (flag, engine) in [("", "host"), ("--cross-channel", "NIC")] {
        // It names its engine before it calls, and this server hangs up.
        let (listener, port) = listener();
        let client = Process::start(&format!(
            "mlx5-direct emulate {flag} -- {OURS} {SUM} -p {port} 127.0.0.1"
        ));
        drop(listener.accept().unwrap());
        let client = client.finish().refuses(1, "during the handshake");
        assert!(client.stdout.contains(&format!("engine:         {engine}\n")), "{client:?}");
    }
}

#[test]
fn bad_input() {
    for (flags, code, phrase) in [
        ("-c mul -t int64 -o 1", 2, "add, and, or, xor, maxloc"),
        ("-c add -t int8 -o 1", 2, "int64, uint64, float64"),
        ("-c add -t int64", 2, "--operands"),
        ("-c add -t int64 -o 1 -s 15", 2, "use 16 or more"),
        ("-c add -t int64 -o 1 -r 0", 2, "1 or more"),
        ("-c maxloc -t int64 -o 1", 1, "use -t uint64"),
        ("-c maxloc -t float64 -o 1", 1, "use -t uint64"),
        ("-c add -t int64 -o 1,,2", 1, "operand 2 of -o is \"\""),
        ("-c add -t int64 -o 1.5", 1, "whole number"),
        ("-c add -t int64 -o 9223372036854775808", 1, "to 9223372036854775807"),
        ("-c add -t uint64 -o 1,-1", 1, "operand 2 of -o is \"-1\""),
        ("-c add -t float64 -o 1,nan", 1, "finite"),
    ] {
        run(&format!("{OURS} {flags}")).refuses(code, phrase);
    }
    Emulator::new().pedantic(true).mtu(512).test(|_| {
        let many = vec!["1"; 31].join(",");
        run(&format!("{OURS} -c or -t int64 -o {many}")).refuses(1, "takes up to 30");
        run(&format!("{OURS} {SUM} -m 1024")).refuses(1, "use 512 or less");
        run(&format!("{OURS} {SUM} -s 0x40000001")).refuses(1, "more than the port carries");
        run(&format!("{OURS} {SUM} -d mlx5_9")).refuses(1, "choose mlx5_0");
    });
}

#[test]
fn a_mismatched_peer() {
    Emulator::new().pedantic(true).test(|_| {
        let line = format!("{OURS} {SUM}");
        for other in ["-c or", "-t uint64", "-s 64", "-m 512", "-n 9", "-o 1,2,3", "-o 1,3"] {
            for end in play(&line, &format!("{line} {other}")) {
                end.refuses(1, &format!("the peer's {} differs", &other[..2]));
            }
        }
        let [server, client] = play(&line, "mlx5-direct pingpong");
        server.refuses(1, "is not a calc-pingpong program");
        client.refuses(1, "is not a pingpong program");
    });
}

/// These wait out their time-outs side by side.
#[test]
fn a_silent_peer() {
    Emulator::new().pedantic(true).cross_channel(true).test(|_| {
        let line = format!("{OURS} {SUM} --timeout 3");
        let lonely = Process::start(&format!("{line} --bind 127.0.0.1 -p 0"));
        let (mute, port) = Process::serve(&line);
        let _caller = TcpStream::connect(("127.0.0.1", port)).unwrap();

        // Two servers that are shown each other's handshake both wait for the first message.
        let [(first, a), (second, b)] =
            ["-w", "-e"].map(|mode| Process::serve(&format!("{line} {mode}")));
        let [a, b] = [a, b].map(|port| TcpStream::connect(("127.0.0.1", port)).unwrap());
        std::thread::scope(|scope| {
            for (mut from, mut to) in [(&a, &b), (&b, &a)] {
                scope.spawn(move || {
                    let mut bytes = [0; 256];
                    while let Ok(len @ 1..) = from.read(&mut bytes) {
                        to.write_all(&bytes[..len]).unwrap();
                    }
                });
            }
            for server in [first, second] {
                server.finish().refuses(1, "round 1 of 1000: nothing came from the peer for 3s");
            }
        });
        mute.finish().refuses(1, "did not finish the handshake within 3s");
        lonely.finish().refuses(1, "no client called within 3s");
    });
}

#[test]
fn a_wrong_result_is_caught() {
    Emulator::new().pedantic(true).test(|_| {
        // Between the ends, each one's second operand is passed off as the other's.
        let (server, port) = Process::serve(&format!("{OURS} -c add -t int64 -o 1,2 -V"));
        let (listener, front) = listener();
        let client = Process::start(&format!("{OURS} -c add -t int64 -o 1,5 -p {front} 127.0.0.1"));
        let (a, b) =
            (listener.accept().unwrap().0, TcpStream::connect(("127.0.0.1", port)).unwrap());
        std::thread::scope(|scope| {
            for (mut from, mut to, [real, shown]) in [(&a, &b, [5, 2]), (&b, &a, [2, 5])] {
                scope.spawn(move || {
                    let mut bytes = [0; 256];
                    let list = |last| format!("/1:{:016x}:{last:016x}", 1);
                    while let Ok(len @ 1..) = from.read(&mut bytes) {
                        let text = str::from_utf8(&bytes[..len]).unwrap();
                        to.write_all(text.replace(&list(real), &list(shown)).as_bytes()).unwrap();
                    }
                });
            }
            server.finish().refuses(1, "round 1 of 1000: the result is 6, not 3");
            drop(client);
        });
    });
}
