//! Tests on the kernel's Soft-RoCE.
//!
//! Such a test is ignored and has `softroce` in its name. `make test-softroce` boots one VM, in
//! which it runs these tests of every crate.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use crate::process::output;

/// The variable that is set in the VM.
pub const IN_GUEST: &str = "MLX5_TEST_IN_GUEST";

/// Runs `body` in the VM, and fails elsewhere: some tests change the network of their machine.
#[track_caller]
pub fn test(body: impl FnOnce()) {
    assert!(env::var_os(IN_GUEST).is_some(), "this test needs the VM: run `make test-softroce`");
    body();
}

/// As [`test()`], but in a new process if `variables` are not set in this one.
#[track_caller]
pub fn test_with_env(variables: &[(&str, OsString)], body: impl FnOnce()) {
    test(|| {
        if variables.iter().all(|(name, value)| env::var_os(name).as_ref() == Some(value)) {
            return body();
        }
        let thread = std::thread::current();
        let name = thread.name().expect("a test's thread has the test's name");
        let mut again = Command::new(env::current_exe().unwrap());
        let report = output(again.args([name, "--exact", "--ignored"]).envs(variables.to_vec()));
        assert!(report.contains("ok. 1 passed"), "{report}");
    });
}
