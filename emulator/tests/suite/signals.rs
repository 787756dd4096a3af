//! A signal fails no call that Linux would have finished, and the tracing that this takes is unseen.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use mlx5_emulator::{Emulator, Objects};
use mlx5_testkit::c;
use mlx5_testkit::process::output;

fn dash(script: &str) -> Command {
    let mut command = Command::new("dash");
    command.args(["-c", script]);
    command
}

#[test]
fn a_timer_without_sa_restart_fails_no_verb() {
    Emulator::new().test(|nic| {
        let (program, dir) =
            (c::program(&["emulator/tests/c/signals.c"]), tempfile::tempdir().unwrap());
        for caller in ["main", "thread", "child", "parent"] {
            output(Command::new(&program).arg(caller).arg(dir.path().join(caller)));
            assert_eq!(nic.stats().objects, Objects::default());
        }
    });
}

/// dash catches `SIGCHLD` without `SA_RESTART`.
#[test]
fn only_a_process_with_such_a_handler_is_traced_and_only_until_it_execs() {
    Emulator::new().test(|_| {
        let script = "grep TracerPid /proc/$$/status; grep TracerPid /proc/self/status
                      exec grep TracerPid /proc/self/status";
        let tracers = output(&mut dash(script));
        let traced: Vec<_> = tracers.lines().map(|line| !line.ends_with("\t0")).collect();
        assert_eq!(traced, [cfg!(target_arch = "x86_64"), false, false], "{tracers}");
    });
}

#[test]
fn a_traced_program_stops_continues_and_ends_as_any_other() {
    let stopped = "(until grep -q '^State:.[tT]' /proc/$$/status; do :; done; kill -CONT $$) &
                   kill -STOP $$; wait; exit 7";
    assert_eq!(Emulator::new().run(dash(stopped)).unwrap().code(), Some(7));
    assert_eq!(Emulator::new().run(dash("kill -TERM $$")).unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn a_subshell_loses_no_call_to_the_handler_that_it_inherits() {
    let script = "(for i in $(seq 50); do sleep 0.001 &
                   for j in $(seq 60); do [ -f /etc/passwd ] || exit 1; done; done; wait) && exit 7";
    assert_eq!(Emulator::new().run(dash(script)).unwrap().code(), Some(7));
}

#[test]
fn a_process_can_opt_out_of_tracing() {
    Emulator::new().env("MLX5_EMULATOR_NO_PTRACE", "1").test(|_| {
        let script =
            "grep TracerPid /proc/$$/status; cd /sys/class/infiniband 2>&- || echo refused";
        assert_eq!(output(&mut dash(script)), "TracerPid:\t0\nrefused\n");
    });
}
