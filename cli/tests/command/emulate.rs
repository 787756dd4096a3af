//! `mlx5-direct emulate`, as a user meets it.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::PROGRAM;

fn emulate(program: impl AsRef<Path>, flags: &str, script: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.arg("emulate").args(flags.split_whitespace()).args(["--", "sh", "-c", script]);
    command
}

/// The exit code, and all that was printed.
fn outcome(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn it_exits_with_the_programs_status() {
    for (script, code) in [("true", 0), ("exit 7", 7), ("kill -KILL $$", 137)] {
        assert_eq!(outcome(&mut emulate(PROGRAM, "", script)), (Some(code), String::new()));
    }
}

#[test]
fn bad_input_gets_one_line() {
    let cases = [
        ("-- /no/such/program", 127, "cannot run /no/such/program"),
        ("-- /dev/null", 126, "cannot run /dev/null"),
        ("--loss 2 -- true", 125, "loss is 2, but must be from 0 to 1"),
        ("--mtu 1024,512 -- true", 125, "a device index is 1, but must be below 1"),
        ("--ports 3 -- true", 125, "the number of ports is 3, but must be 1 or 2"),
        ("--down-port 2 -- true", 125, "a port that is down is 2, but must be from 1 to 1"),
        ("--no-roce 0 -- true", 125, "needs the RoCE link layer"),
        ("--link-layer roce --no-roce 1 -- true", 125, "a device index is 1"),
        ("--link-layer roce --gids 4=ipv4-v2,5=ipv4-v2 -- true", 125, "GID 5 repeats"),
        ("--dc-read-depth 3 -- true", 125, "DC's read depth is 3, but must be a power of two"),
        ("--pcap unused -- true", 125, "the RoCE link layer"),
        ("--link-layer roce --pcap /no/such/file -- true", 125, "cannot create the capture file"),
    ];
    for (arguments, expected, message) in cases {
        let (code, text) = outcome(Command::new(PROGRAM).arg("emulate").args(arguments.split(' ')));
        assert!(
            code == Some(expected) && text.contains(message) && text.lines().count() == 1,
            "{code:?} {text}"
        );
    }
}

#[test]
fn the_status_is_the_same_when_nobody_reads_the_error() {
    let (_, unread) = std::io::pipe().unwrap();
    let mut command = Command::new(PROGRAM);
    command.args(["emulate", "--", "/no/such/program"]).stderr(unread);
    assert_eq!(command.status().unwrap().code(), Some(127));
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn flags_shape_the_devices() {
    let flags = "--link-layer roce --devices 2 --mtu 4096,512 --atomics none --max-message 8192 --memlock 32768";
    let (code, text) =
        outcome(&mut emulate(PROGRAM, flags, "ibv_devinfo -v -d mlx5_1; echo locked $(ulimit -l)"));
    assert_eq!(code, Some(0));
    for expected in ["Ethernet", "512 (2)", "ATOMIC_NONE", "0x2000", "192.0.2.2", "locked 32"] {
        assert!(text.contains(expected), "no {expected} in {text}");
    }
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn flags_choose_the_ports_and_their_gids() {
    let flags =
        "--link-layer roce --devices 2 --ports 2 --down-port 1 --gids 9=ipv6-v2 --no-roce 1";
    for (device, present) in [(0, true), (1, false)] {
        let script = format!("ibv_devinfo -v -d mlx5_{device}");
        let (code, text) = outcome(&mut emulate(PROGRAM, flags, &script));
        let found = ["PORT_DOWN", "PORT_ACTIVE", "GID[  9]", "2001:db8::41"]
            .map(|sign| text.contains(sign));
        assert_eq!((code, found), (Some(0), [true, true, present, present]), "{text}");
    }
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn offloads_can_be_taken_away() {
    for (flags, present) in [("", true), ("--without windows,timestamps --without tso", false)] {
        let flags = format!("--link-layer roce {flags}");
        let (code, text) = outcome(&mut emulate(PROGRAM, &flags, "ibv_devinfo -v"));
        let found = ["MEM_WINDOW", "156250kHZ", "262144"].map(|sign| text.contains(sign));
        assert_eq!((code, found), (Some(0), [present; 3]), "{text}");
    }
}

/// A script in which an upstream server and its client exchange two messages.
fn pingpong() -> String {
    let port = mlx5_testkit::net::free_port();
    let run = format!("ibv_rc_pingpong -e -n 1 -s 8 -p {port}");
    let listening = format!("grep -qs ':{port:04X} .* 0A ' /proc/net/tcp /proc/net/tcp6");
    format!("{run} & until {listening}; do kill -0 $! || exit; done; {run} 127.0.0.1 && wait $!")
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn the_trace_decodes_commands_wqes_and_cqes() {
    let (code, text) = outcome(&mut emulate(PROGRAM, "--trace", &pingpong()));
    assert_eq!(code, Some(0), "{text}");
    for expected in [
        "RegMr",
        "Rtr to Rts",
        "SEND qpn=0x10",
        "len=8",
        "RESP_SEND qpn=0x10",
        "doorbell",
        "8 bytes at 0x",
        "dest_qpn: 10",
        "Qp 0x100 is destroyed",
    ] {
        assert!(text.contains(expected), "no {expected} in {text}");
    }
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn it_needs_no_root() {
    const NOBODY: u32 = 65534;
    // A place that any user can reach. `cp` writes the copy, since a descriptor that we held open
    // could leak into another test's child, and keep the file from being run.
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
    let copy = dir.path().join("mlx5-direct");
    assert!(Command::new("cp").arg(PROGRAM).arg(&copy).status().unwrap().success());
    let mut command = emulate(&copy, "", &format!("test $(id -u) != 0 || exit; {}", pingpong()));
    if fs::metadata("/proc/self").unwrap().uid() == 0 {
        command.uid(NOBODY).gid(NOBODY);
    }
    let (code, text) = outcome(command.current_dir(&dir).env("TMPDIR", dir.path()));
    assert!(code == Some(0) && text.contains("1 iters"), "{code:?} {text}");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "it left a file");
}

#[test]
fn a_signal_reaches_the_program_and_nothing_is_left() {
    // The orphan has a session and an environment of its own.
    let orphan = r#"(setsid env -i /bin/sleep 600 & echo $! "$MLX5_EMULATOR")"#;
    for (signal, trap, code) in [("TERM", "", 143), ("USR1", "trap 'exit 9' USR1;", 9)] {
        let script = format!("{trap} {orphan}; sleep 600 & wait");
        let mut child = emulate(PROGRAM, "", &script).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (pid, dir) = line.split_once(' ').unwrap();
        let traces = [Path::new("/proc").join(pid), dir.into()];
        assert!(traces.iter().all(|path| path.exists()));
        let kill = format!("kill -{signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().code(), Some(code));
        assert!(traces.iter().all(|path| !path.exists()), "{traces:?}");
    }
}

#[test]
fn a_child_that_it_did_not_start_is_spared() {
    // The bystander becomes the emulator's child, as does the `tee` of `> >(tee log)`. It lives
    // until its input ends. The leftover process gives the emulator a reason to search.
    let script = r#"exec 3<&0; cat <&3 & exec "$0" emulate -- sh -c 'sleep 600 &'"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, PROGRAM]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = shell.spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    assert!(child.wait().unwrap().success());
    input.write_all(b"alive").expect("the bystander still reads");
    drop(input);
    assert_eq!(child.wait_with_output().unwrap().stdout, b"alive");
}

#[test]
#[ignore = "outside: script, from util-linux"]
fn a_signal_that_a_terminal_sends_to_the_emulator_alone_is_passed_on() {
    // A hang-up goes to the session's leader only, and ^C to a group that `setsid` has left.
    for (signal, prefix) in [("HUP", ""), ("INT", "setsid")] {
        let dir = tempfile::tempdir().unwrap();
        let (inner, report) = (dir.path().join("inner"), dir.path().join("report"));
        assert!(Command::new("mkfifo").arg(&report).status().unwrap().success());
        let script = format!(
            "exec 3>report; trap 'echo {signal} >&3; exit' {signal}\n\
             (echo ready >&3; exec sleep 60 3>&-) & wait"
        );
        fs::write(inner, script).unwrap();
        let line = format!("exec env --default-signal '{PROGRAM}' emulate -- {prefix} sh inner");
        let mut terminal = Command::new("script");
        terminal.args(["-qc", &line, "/dev/null"]).env("SHELL", "/bin/sh").current_dir(&dir);
        let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        // Opening a FIFO waits for its writer, which might never come.
        let mut reader = Command::new("timeout");
        reader.args(["120", "cat"]).arg(report).stdout(Stdio::piped());
        let mut reader = reader.spawn().unwrap();
        let mut lines = BufReader::new(reader.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().as_deref(), Some("ready"));
        match signal {
            "HUP" => terminal.kill().unwrap(),
            _ => terminal.stdin.as_ref().unwrap().write_all(b"\x03").unwrap(),
        }
        assert_eq!(lines.collect::<Vec<_>>(), [signal]);
        assert!(reader.wait().unwrap().success() && terminal.wait().is_ok());
    }
}

/// Builds a crate that has never heard of the emulator, with the line that the docs show.
#[test]
#[ignore = "outside: cargo and ibverbs-utils"]
fn it_can_be_cargos_runner() {
    const MANIFEST: &str = "[package]\nname = 'outsider'\nedition = '2021'\n[workspace]\n";
    const TEST: &str = r#"#[test] fn finds_the_device() {
        let devices = std::process::Command::new("ibv_devices").output().unwrap();
        assert!(String::from_utf8_lossy(&devices.stdout).contains("mlx5_0"));
    }"#;
    let docs = include_str!("../../../docs/guide/testing-without-a-card.md");
    let config = docs.split("```toml\n").nth(1).and_then(|rest| rest.lines().next()).unwrap();
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in
        [("Cargo.toml", MANIFEST), ("src/lib.rs", TEST), (".cargo/config.toml", config)]
    {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let ours = Path::new(PROGRAM).parent().unwrap().display();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["test", "--lib", "--offline", "--target-dir", "target"]).current_dir(&dir);
    cargo.env("PATH", format!("{ours}:{}", std::env::var("PATH").unwrap()));
    let (code, text) = outcome(&mut cargo);
    assert!(code == Some(0) && text.contains("1 passed"), "{text}");
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn an_inner_emulate_joins_the_outer() {
    let inner = |flags| {
        outcome(&mut emulate(
            PROGRAM,
            "--devices 2",
            &format!("'{PROGRAM}' emulate {flags} -- ibv_devices"),
        ))
    };
    let (code, text) = inner("");
    assert!(code == Some(0) && text.contains("mlx5_1"), "{text}");
    let (code, text) = inner("--loss 0.1");
    assert!(code == Some(125) && text.contains("do not nest"), "{text}");
}
