//! `mlx5-direct emulate --fabric`, and the hint for those who need it.

use std::path::Path;
use std::process::Command;

use mlx5_testkit::process::{Process, output, run, wait_for};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// The start of a command line on a fabric that no other test uses.
fn on(fabric: &str, flags: &str) -> String {
    format!("mlx5-direct emulate --fabric {fabric}-{} {flags} --", std::process::id())
}

/// A member that stays until it is dropped, and its fabric's directory.
fn stay(start: &str) -> (Process, String) {
    let script = r#"echo${IFS}$MLX5_EMULATOR;exec${IFS}sleep${IFS}600"#;
    let mut member = Process::start(&format!("{start} sh -c {script}"));
    let dir = wait_for("the member to start", || {
        member.assert_running();
        member.stdout().strip_suffix('\n').map(str::to_owned)
    });
    (member, dir)
}

/// Runs a server and its client under two `emulate` commands.
fn exchange([first, second]: [&str; 2], program: &str) {
    let (server, port) = Process::serve(&format!("{first} {program}"));
    let client = run(&format!("{second} {program} -p {port} 127.0.0.1")).says(&[]);
    assert_eq!([client.stderr, server.finish().says(&[]).stderr], ["", ""]);
}

#[test]
fn programs_that_give_one_name_reach_each_other() {
    let (roce, plain) = (on("reach", "--link-layer roce"), on("reach", ""));
    exchange([&roce, &plain], "mlx5-direct pingpong -n 20");
    exchange([&roce, &roce], "mlx5-direct perf write_bw -R -n 20");
}

#[test]
fn a_fabric_lasts_from_its_first_member_to_its_last() {
    let (start, show) = (on("lasts", ""), "printenv MLX5_EMULATOR");
    let (first, dir) = stay(&on("lasts", "--devices 3"));
    let (second, same) = stay(&start);
    drop(first);
    assert_eq!(same, dir);
    run(&format!("{start} ls /sys/class/infiniband")).says(&["mlx5_2"]);
    assert_ne!(run(&format!("{} {show}", on("other", ""))).says(&[]).stdout.trim(), dir);
    let refused = run(&format!("{} true", on("lasts", "--devices 2")));
    assert!(refused.code == Some(125) && refused.stderr.contains("other settings"), "{refused:?}");

    drop(second);
    wait_for("the fabric to end", || (!Path::new(&dir).exists()).then_some(()));
    let again = run(&format!("{start} {show}")).says(&[]).stdout;
    assert!(again.trim() != dir && !Path::new(again.trim()).exists(), "{again}");
}

#[test]
fn members_that_come_and_go_at_once_all_run() {
    let line = format!("{} cat /sys/class/infiniband/mlx5_0/ports/1/lid", on("crowd", ""));
    let members: Vec<_> = (0..8).map(|_| Process::start(&line)).collect();
    members.into_iter().for_each(|member| _ = member.finish().says(&["0x1"]));
}

#[test]
fn a_failure_is_told_in_one_line() {
    let long = format!("mlx5-direct emulate --fabric {} -- true", "n".repeat(65));
    for (line, code, message) in [
        (long, 125, "1 to 64 bytes"),
        (format!("{} /no/such/program", on("fails", "")), 127, "cannot run"),
        (
            format!("{} true", on("fails", "--link-layer roce --pcap /no/such/file")),
            125,
            "capture file",
        ),
        (format!("mlx5-direct emulate -- {} true", on("fails", "")), 125, "do not nest"),
    ] {
        let outcome = run(&line);
        let is_told = outcome.stderr.contains(message) && outcome.stderr.lines().count() == 1;
        assert!(outcome.code == Some(code) && is_told, "{outcome:?}");
    }
}

/// Yama refuses these two calls to a fabric, which is the ancestor of no program.
#[test]
fn members_lend_the_memory_that_the_fabric_may_not_reach() {
    let calls =
        [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].map(|call| (call, vec![]));
    let (allow, refuse) = (SeccompAction::Allow, SeccompAction::Errno(libc::EPERM as u32));
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls.into(), allow, refuse, arch).unwrap();
    let confined = std::thread::spawn(|| {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        let start = on("lent", "");
        exchange([&start, &start], "mlx5-direct pingpong -n 20 -s 10000 -c");
    });
    confined.join().unwrap();
}

#[test]
fn a_client_is_told_that_its_server_is_on_another_fabric() {
    const HINT: &str = "is on another fabric";
    let alone = "mlx5-direct emulate -- mlx5-direct perf write_bw";
    for (flags, port_name) in [("", "TCP port"), ("-R", "the RDMA CM's port")] {
        let (_server, port) = Process::serve(&format!("{alone} {flags}"));
        // With another -n the two part at once.
        let told = run(&format!("{alone} {flags} -n 7 -p {port} 127.0.0.1")).stderr;
        assert!(told.contains(&format!("{port_name} {port} {HINT}")), "{told}");
        assert!(told.contains("--fabric NAME"), "{told}");
    }
    // A server outside any emulator may be anything.
    let (_listener, port) = mlx5_testkit::net::listener();
    let told = run(&format!("{alone} --timeout 0.01 -p {port} 127.0.0.1")).stderr;
    assert!(told.contains("handshake") && !told.contains(HINT), "{told}");
}

#[test]
fn only_its_user_can_enter_a_fabrics_directory() {
    for flags in [String::new(), format!("--fabric mode-{}", std::process::id())] {
        let script =
            format!(r#"umask 0; "$0" emulate {flags} -- sh -c 'stat -c%a $MLX5_EMULATOR'"#);
        let program = env!("CARGO_BIN_EXE_mlx5-direct");
        assert_eq!(output(Command::new("sh").args(["-c", &script, program])), "700\n");
    }
}

#[test]
fn a_fabric_keeps_no_file_of_its_first_member() {
    let (start, file) = (on("lock", ""), tempfile::NamedTempFile::new().unwrap());
    let (first, _) = stay(&format!("flock --no-fork {} {start}", file.path().display()));
    let _second = stay(&start);
    let is_free = || run(&format!("flock -n {} true", file.path().display())).code == Some(0);
    assert!(!is_free());
    drop(first);
    wait_for("the lock", || is_free().then_some(()));
}
