//! Boots the VM once, and runs the Soft-RoCE tests of every crate in it. See `make test-softroce`.
//!
//! Standard input has the messages of `cargo test --no-run --message-format=json`, which name the
//! test programs. The arguments select among their tests, as they would for one program. The report
//! comes at the end, so that it does not mix with the output of tests that run at the same time.

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode};

use mlx5_testkit::process::output;
use mlx5_testkit::{c, softroce};
use serde_json::Value;

/// Reserves huge pages, which a host seldom has. The arguments come in pairs: a test program, and
/// the names of its tests.
const GUEST_SCRIPT: &str = r#"
    exec 2>&1
    echo 8 >/proc/sys/vm/nr_hugepages || exit
    status=0
    while [ $# != 0 ]; do
        echo "On Soft-RoCE: $1"
        "$1" --ignored --test-threads=1 --exact $2 || status=1
        shift 2
    done
    exit $status"#;

fn test_programs() -> Vec<String> {
    let messages = io::stdin().lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap());
    let messages: Vec<Value> = messages.collect();
    assert!(messages.last().is_some_and(|last| last["success"] == true), "the build failed");
    let tests = messages.iter().filter(|message| message["profile"]["test"] == true);
    tests.filter_map(|message| Some(message["executable"].as_str()?.to_owned())).collect()
}

/// The selected Soft-RoCE tests of `program`, with a space between their names.
fn selected_tests(program: &str) -> String {
    let list =
        output(Command::new(program).args(["--list", "--ignored"]).args(env::args().skip(1)));
    let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
    names.filter(|name| name.contains("softroce")).collect::<Vec<_>>().join(" ")
}

fn main() -> ExitCode {
    let mut work: Vec<_> =
        test_programs().into_iter().map(|it| [it.clone(), selected_tests(&it)]).collect();
    work.retain(|[_, names]| !names.is_empty());
    work.sort();
    assert!(!work.is_empty(), "no Soft-RoCE test is selected");
    // The guest cannot write the host's files, so its C fixtures are built here.
    let _ = (c::application(), c::lacking(), c::verbs_process());

    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut vm = Command::new(workspace.join("scripts/softroce-vm"));
    vm.args(["sh", "-c", GUEST_SCRIPT, "sh"]).args(work.concat());
    vm.env(softroce::IN_GUEST, "1").env("RUST_BACKTRACE", "0").env_remove("MLX5_DIRECT_BACKEND");
    // The guest sees these two folders even if they are under /tmp.
    vm.current_dir(workspace).env("CARGO_TARGET_DIR", target);
    // One boot serves every crate, on a machine that the other tests keep busy.
    vm.env("SOFTROCE_TIMEOUT", env::var_os("SOFTROCE_TIMEOUT").unwrap_or("1800".into()));
    let report = vm.output().expect("scripts/softroce-vm starts");
    io::stderr().write_all(&[report.stdout, report.stderr].concat()).unwrap();
    if report.status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
