//! Bad flags and missing parts: one line that names the cause, and a status that is not 0.

use std::{fs, io};

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::net::{free_port, listener};
use mlx5_testkit::process::{Process, command, run};

#[test]
fn bad_flags() {
    for (flags, phrase) in [
        ("pingpong --frobnicate", "unexpected argument '--frobnicate'"),
        ("pingpong -p 65536", "up to 65535"),
        ("pingpong -s 4k", "whole number"),
        ("pingpong -n 0", "1 or more"),
        ("pingpong -r 0", "1 or more"),
        ("pingpong -m 1500", "use 256, 512"),
        ("pingpong --timeout nan", "seconds"),
        ("pingpong --timeout 1e30", "seconds"),
        ("pingpong --transport xrc", "rc, uc, ud"),
        ("pingpong --backend fast", "auto, direct, verbs"),
        ("pingpong --bind 127.0.0.1 127.0.0.1", "cannot be used with"),
        ("pong", "unrecognized subcommand"),
    ] {
        run(&format!("mlx5-direct {flags}")).refuses(2, phrase);
    }
}

#[test]
fn upstream_flags_that_cannot_be_honoured() {
    for flag in ["-o", "-O", "-P", "-t", "-j", "-N", "-U"] {
        run(&format!("mlx5-direct pingpong {flag}")).refuses(1, &format!("{flag} asks for"));
    }
    run("mlx5-direct pingpong --new_send").refuses(1, "leave it out");
}

#[test]
fn what_the_device_lacks() {
    Emulator::new().pedantic(true).mtu(512).max_message(1 << 20).memlock_limit(1 << 20).test(
        |nic| {
            for (flags, phrase) in [
                ("info -d mlx5_9", "choose mlx5_0"),
                ("demo -d mlx5_9", "choose mlx5_0"),
                ("demo -i 2", "has no port 2"),
                ("pingpong -d mlx5_9", "choose mlx5_0"),
                ("pingpong -i 0", "has no port 0"),
                ("pingpong -g 5", "no GID at index 5"),
                ("pingpong -l 16", "service level"),
                ("pingpong -m 1024", "use 512 or less"),
                ("pingpong -s 0x100001", "use 1048576 or less"),
                ("pingpong --transport ud", "use -s 512 or less"),
                ("pingpong --transport ud -m 256", "leave -m out"),
                ("pingpong", "RLIMIT_MEMLOCK"),
            ] {
                run(&format!("mlx5-direct {flags}")).refuses(1, phrase);
            }
            run("MLX5_DIRECT_BACKEND=fast mlx5-direct info").refuses(1, "use direct or verbs");
            nic.link_down(0);
            run("mlx5-direct pingpong").refuses(1, "is down: check its cable");
        },
    );
}

#[test]
fn missing_libraries() {
    Emulator::new().pedantic(true).test(|_| {
        let folder = tempfile::tempdir().unwrap();
        let hidden = format!("LD_LIBRARY_PATH={} mlx5-direct", folder.path().display());
        // The loader stops at a file of the right name, even one that it cannot load.
        fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
        for subcommand in ["info", "demo", "pingpong"] {
            run(&format!("{hidden} {subcommand}")).refuses(1, "apt install libibverbs1");
        }
    });
}

#[test]
fn tcp_ports_that_are_taken_or_closed() {
    Emulator::new().pedantic(true).test(|_| {
        let (_taken, port) = listener();
        run(&format!("mlx5-direct pingpong --bind 127.0.0.1 -p {port}"))
            .refuses(1, "cannot listen");
        let port = free_port();
        run(&format!("mlx5-direct pingpong -p {port} 127.0.0.1"))
            .refuses(1, "start the server first");
    });
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn an_upstream_peer_on_roce_without_a_gid() {
    Emulator::new().pedantic(true).link_layer(LinkLayer::Roce).test(|_| {
        let (server, port) = Process::serve("mlx5-direct pingpong");
        assert_eq!(run(&format!("ibv_rc_pingpong -p {port} 127.0.0.1")).code, Some(1));
        server.finish().refuses(1, "start the peer with -g");
    });
}

#[test]
fn closed_outputs_are_no_panic() {
    Emulator::new().pedantic(true).test(|_| {
        let closed = || io::pipe().unwrap().1;
        for line in ["info", "info --json", "demo", "pingpong"] {
            let mut command = command(&format!("mlx5-direct {line}"));
            let output = command.stdout(closed()).output().unwrap();
            let stderr = String::from_utf8(output.stderr).unwrap();
            assert_eq!((output.status.code(), stderr.lines().count()), (Some(1), 1), "{stderr}");
            assert!(stderr.contains("cannot write to standard output"), "{stderr}");
            assert_eq!(command.stderr(closed()).status().unwrap().code(), Some(1));
        }
    });
}
