//! `Emulator::test` and `Emulator::run` themselves.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use mlx5_emulator::{Emulator, Error, is_emulated};
use mlx5_testkit::process::output;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

#[test]
#[should_panic(expected = "what the closure said")]
fn a_panic_fails_the_test_with_its_message() {
    Emulator::new().test(|_| panic!("what the closure said"));
}

#[test]
#[should_panic(expected = "the third")]
fn every_call_in_a_test_runs() {
    for name in ["the first", "the second", "the third"] {
        Emulator::new().env("NAME", name).test(|_| {
            assert!(is_emulated());
            assert_eq!(std::env::var("NAME").unwrap(), name);
            assert_ne!(name, "the third");
        });
    }
}

#[test]
#[should_panic(expected = "ended before the closure did")]
fn an_early_exit_is_no_pass() {
    Emulator::new().test(|_| std::process::exit(0));
}

#[test]
#[should_panic(expected = "still running after 200ms")]
fn a_hang_fails_the_test() {
    Emulator::new().timeout(Duration::from_millis(200)).test(|_| std::thread::sleep(Duration::MAX));
}

#[test]
#[should_panic(expected = "there is no QP 0x7")]
fn a_control_on_nothing_fails_the_test() {
    Emulator::new().test(|nic| nic.fail_qp(7));
}

#[test]
fn a_run_gives_the_programs_status() {
    assert_eq!(Emulator::new().run(shell("exit 3")).unwrap().code(), Some(3));
    assert_eq!(Emulator::new().run(shell("kill $$")).unwrap().signal(), Some(libc::SIGTERM));
    assert!(matches!(
        Emulator::new().run(Command::new("/no/such/program")),
        Err(Error::Spawn { .. })
    ));
}

#[test]
fn a_run_leaves_no_process_or_file() {
    let notes = tempfile::NamedTempFile::new().unwrap();
    let script = r#"sleep 600 & echo $! "$MLX5_EMULATOR" >"$NOTES"; test -d "$MLX5_EMULATOR""#;
    assert!(Emulator::new().env("NOTES", notes.path()).run(shell(script)).unwrap().success());
    let notes = std::fs::read_to_string(notes).unwrap();
    let (pid, dir) = notes.trim().split_once(' ').unwrap();
    // Its new parent may be slow to reap it, but a dead process has no command line.
    assert_eq!(std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default(), []);
    assert!(!Path::new(dir).exists());
}

#[test]
#[ignore = "outside: ibverbs-utils"]
fn an_inner_emulator_joins_the_outer_or_is_refused() {
    Emulator::new().devices(2).test(|_| {
        assert!(Emulator::new().run(shell("ibv_devices | grep -q mlx5_1")).unwrap().success());
        assert!(matches!(Emulator::new().loss(0.5).run(shell("true")), Err(Error::Nested)));
    });
}

#[test]
fn a_setting_out_of_range_is_named() {
    let emulator = Emulator::new;
    let cases = [
        (emulator().devices(0), "the number of devices is 0"),
        (emulator().mtu(1500), "the MTU is 1500"),
        (emulator().device_mtu(1, 1024), "a device index is 1"),
        (emulator().routable_gids([3]), "a routable GID index is 3"),
        (emulator().max_wqe_size(300), "the largest WQE is 300"),
        (emulator().max_message(0), "the largest message is 0"),
        (emulator().loss(f64::NAN), "loss is NaN"),
    ];
    for (emulator, expected) in cases {
        let message = emulator.run(shell("true")).unwrap_err().to_string();
        assert!(message.starts_with(expected) && message.contains("must be"), "{message}");
    }
}

/// Runs a program from a thread that is refused `call`, as in a container.
fn error_without(call: libc::c_long) -> String {
    let (allow, refuse) = (SeccompAction::Allow, SeccompAction::Errno(libc::EPERM as u32));
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new([(call, Vec::new())].into(), allow, refuse, arch).unwrap();
    let confined = std::thread::spawn(|| {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        Emulator::new().run(shell("exec sleep 600")).unwrap_err().to_string()
    });
    confined.join().unwrap()
}

#[test]
fn missing_privileges_are_named_with_their_fix() {
    let message = error_without(libc::SYS_seccomp);
    assert!(message.contains("seccomp=unconfined"), "{message}");
    let message = error_without(libc::SYS_process_vm_readv);
    assert!(message.contains("ptrace_scope") && message.contains("SYS_PTRACE"), "{message}");
}

/// The test that the manual shows.
fn example() -> &'static str {
    let docs = include_str!("../../../docs/guide/testing-without-a-card.md");
    docs.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap()
}

/// Links the example to the emulator that cargo built last, which lies beside this program.
#[test]
#[ignore = "outside: rustc and ibverbs-utils"]
fn the_example_of_the_manual_passes() {
    let deps = std::env::current_exe().unwrap().with_file_name("");
    let files = deps.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let libraries = files.filter(|path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libmlx5_emulator-") && name.ends_with(".rlib")
    });
    let library = libraries.max_by_key(|path| path.metadata().unwrap().modified().unwrap());

    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("example.rs"), example()).unwrap();
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.args(["--test", "--edition=2021", "example.rs"]).current_dir(&dir);
    rustc.arg(format!("--extern=mlx5_emulator={}", library.unwrap().display()));
    output(rustc.arg(format!("-Ldependency={}", deps.display())));
    let report = output(&mut Command::new(dir.path().join("example")));
    assert!(report.contains("1 passed"), "{report}");
}

/// Builds the emulator and all its dependencies again, for a crate that has only the example.
#[test]
#[ignore = "long: run by make test-full"]
fn full_a_crate_outside_the_workspace_can_use_it() {
    let (dir, emulator) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let manifest = format!(
        "[package]\nname = \"outsider\"\nedition = \"2021\"\n[lib]\npath = \"lib.rs\"\n[workspace]\n\
         [profile.dev]\ndebug = false\n[dev-dependencies]\nmlx5-emulator = {{ path = {emulator:?} }}\n"
    );
    std::fs::write(dir.path().join("Cargo.toml"), manifest).unwrap();
    std::fs::write(dir.path().join("lib.rs"), example()).unwrap();
    // The same versions, which are therefore on this machine already.
    std::fs::copy(emulator.join("../Cargo.lock"), dir.path().join("Cargo.lock")).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["test", "--lib", "--offline", "--target-dir"])
        .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("outsider"));
    let report = output(cargo.current_dir(&dir));
    assert!(report.contains("1 passed"), "{report}");
}
