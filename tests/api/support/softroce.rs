//! One boot of the Soft-RoCE VM for all tests.
//!
//! The first `softroce` test boots it, with this same program and the names of all that were
//! selected. The guest prints a verdict after each, and each test on the host waits for its own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Lines, PipeReader};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};
use std::{env, io, mem, thread};

use super::{WORKSPACE, prepare_guest};

const IN_GUEST: &str = "CONFORMANCE_IN_GUEST";
const VERDICT: &str = "verdict: ";
/// Reserves huge pages, which a host seldom has, and keeps the two streams in order.
const GUEST_SCRIPT: &str = r#"echo 8 >/proc/sys/vm/nr_hugepages && exec "$0" "$@" 2>&1"#;

pub(super) fn test(environment: &[(&str, OsString)], body: impl FnOnce()) {
    static VM: LazyLock<Mutex<Vm>> = LazyLock::new(|| Mutex::new(Vm::boot()));
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let passed = if env::var_os(IN_GUEST).is_none() {
        let (passed, output) = VM.lock().unwrap().verdict(&name);
        print!("{output}");
        passed
    } else {
        let is_set = |(name, value): &(&str, OsString)| env::var_os(name).as_ref() == Some(value);
        let passed = match environment.iter().all(is_set) {
            true => panic::catch_unwind(AssertUnwindSafe(body)).is_ok(),
            false => run_again(&name, environment),
        };
        println!("\n{VERDICT}{name} {passed}");
        passed
    };
    assert!(passed, "{name} failed on Soft-RoCE");
}

/// Runs one test in a process of its own.
fn run_again(name: &str, environment: &[(&str, OsString)]) -> bool {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([name, "--exact", "--nocapture"]).envs(environment.iter().cloned());
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    output.status.success()
        && String::from_utf8_lossy(&output.stdout).contains(&format!("{VERDICT}{name} true"))
}

struct Vm {
    process: Child,
    lines: Lines<BufReader<PipeReader>>,
    /// What the guest has printed since its last verdict.
    output: String,
    verdicts: HashMap<String, (bool, String)>,
    selected: usize,
}

impl Vm {
    fn boot() -> Self {
        let program = env::current_exe().unwrap();
        let list = Command::new(&program).args(env::args_os().skip(1)).arg("--list").output();
        let list = String::from_utf8(list.unwrap().stdout).unwrap();
        let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
        let names: Vec<&str> = names.filter(|name| name.ends_with("softroce")).collect();

        // The guest cannot write the host's files, and of those in /tmp sees only its directory.
        prepare_guest();
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let directory = scratch.ancestors().find(|directory| program.starts_with(directory));
        let (reader, writer) = io::pipe().unwrap();
        let process = Command::new(Path::new(WORKSPACE).join("scripts/softroce-vm"))
            .args(["sh", "-c", GUEST_SCRIPT])
            .arg(&program)
            .args(["--exact", "--nocapture", "--test-threads=1"])
            .args(&names)
            .env(IN_GUEST, "1")
            .env_remove("MLX5_DIRECT_BACKEND")
            .env("RUST_BACKTRACE", "0")
            .current_dir(directory.unwrap())
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .expect("scripts/softroce-vm starts");
        let (lines, verdicts) = (BufReader::new(reader).lines(), HashMap::new());
        Self { process, lines, output: String::new(), verdicts, selected: names.len() }
    }

    /// Whether the test passed, and what it printed.
    fn verdict(&mut self, name: &str) -> (bool, String) {
        while !self.verdicts.contains_key(name) {
            let Some(Ok(line)) = self.lines.next() else {
                let status = self.process.wait();
                return (false, format!("{}\nthe VM ended first: {status:?}\n", self.output));
            };
            match line.strip_prefix(VERDICT).and_then(|verdict| verdict.split_once(' ')) {
                Some((name, passed)) => {
                    let verdict = (passed == "true", mem::take(&mut self.output));
                    self.verdicts.insert(name.to_owned(), verdict);
                }
                None => self.output += &(line + "\n"),
            }
        }
        if self.verdicts.len() == self.selected {
            self.lines.by_ref().map_while(Result::ok).for_each(drop);
            self.process.wait().unwrap();
        }
        self.verdicts[name].clone()
    }
}
