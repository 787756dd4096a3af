//! Running one closure of a `#[test]` under an emulator of its own.
//!
//! A seccomp filter cannot be removed, and libibverbs lists its devices once, so the closure
//! needs a fresh process. The test binary is run again, for just this test.

use std::cell::Cell;
use std::io::{Read, Seek};
use std::panic::{self, AssertUnwindSafe};
use std::process::{Command, ExitStatus, Stdio};

use super::nic::{Nic, is_emulated};
use crate::linux::error::Error;

/// Tells the child which call of which test is its own, as `NUMBER:NAME`.
const TARGET_VAR: &str = "MLX5_EMULATOR_TEST";
/// How the child says that the closure returned. A test binary that ran nothing also exits with 0.
const PASSED: i32 = 86;

thread_local! {
    /// How many calls this test has made. Each test has a thread of its own.
    static CALLS: Cell<u32> = const { Cell::new(0) };
}

/// Starts a command under the emulator, and waits for it.
type Run<'a> = &'a dyn Fn(Command) -> Result<ExitStatus, Error>;

#[track_caller]
pub(super) fn test(run: Run, body: impl FnOnce(&Nic)) {
    let thread = std::thread::current();
    let Some(name) = thread.name().filter(|name| *name != "main") else {
        panic!(
            "Emulator::test must be called on the thread of a #[test]; elsewhere use Emulator::enter"
        );
    };
    let target = format!("{}:{name}", CALLS.replace(CALLS.get() + 1));
    match std::env::var(TARGET_VAR) {
        Ok(wanted) if wanted == target => run_body(body),
        // An earlier call of the same test, which has had a process of its own.
        Ok(wanted) if wanted.split_once(':').is_some_and(|(_, test)| test == name) => {}
        _ => match run_child(run, name, &target) {
            Ok(output) => print!("{output}"),
            Err(failure) => panic!("{failure}"),
        },
    }
}

fn run_body(body: impl FnOnce(&Nic)) -> ! {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let nic = Nic::connect().expect("the emulator's control socket is there");
        body(&nic);
        // A NIC that is running first deals with the last doorbells, and any violation in them.
        nic.stats();
    }));
    std::process::exit(if outcome.is_ok() { PASSED } else { 101 })
}

/// Returns what the child printed, or the report of its failure.
fn run_child(run: Run, name: &str, target: &str) -> Result<String, Box<dyn std::error::Error>> {
    if is_emulated() {
        return Err(Error::Nested.into());
    }
    let mut log = tempfile::tempfile()?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args([name, "--exact", "--include-ignored", "--nocapture", "--quiet"])
        .env(TARGET_VAR, target);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let result = run(command);

    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output);
    let output = output.strip_prefix("\nrunning 1 test\n").unwrap_or(&output);
    let failure = match result {
        Ok(status) if status.code() == Some(PASSED) => return Ok(output.to_owned()),
        Ok(status) if status.success() => "its process ended before the closure did".to_owned(),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    Err(format!("the test failed under the emulator: {failure}\n--- its output ---\n{output}")
        .into())
}
