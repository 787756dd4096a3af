//! The ways in which a program comes by libibverbs, and those that must leave it untouched.

use std::fs;
use std::path::Path;

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::process::{pair, run};
use mlx5_testkit::{c, softroce};

use crate::setup::{Report, library, on_another_rdma_core, preloaded, program};

const ARRIVED: &[&str] = &["all messages arrived"];

#[track_caller]
fn report_of(line: &str) -> Report {
    Report::read(&run(&preloaded(line)).says(ARRIVED).stderr)
}

fn plugin() -> String {
    let sources = ["preload/tests/c/linked.c", "preload/tests/c/loopback.c"];
    c::shared_library(&sources).display().to_string()
}

fn every_way_to_load(emulator: Emulator) {
    let (linked, loader, plugin) = (program("linked"), program("loader"), plugin());
    emulator.test(|_| {
        assert_eq!(report_of(&linked), Report::all(2));
        for (how, qps) in [
            ("dlvsym libibverbs.so.1", 2),
            ("dlsym libibverbs.so", 2),
            ("dlvsym,global libibverbs.so.1", 2),
            ("dlvsym,twice libibverbs.so.1", 4),
            ("dlvsym,deep libibverbs.so.1", 2),
            // This libmlx5 binds to libibverbs past the library, and must still work.
            ("dlvsym,deep libmlx5.so.1 libibverbs.so.1", 0),
            (&format!("plugin {plugin}"), 2),
            (&format!("plugin,deep {plugin}"), 2),
            (&format!("plugin,twice {plugin}"), 4),
        ] {
            assert_eq!(report_of(&format!("{loader} {how}")), Report::all(qps), "{how}");
        }
    });
}

#[test]
fn a_program_is_reached_however_it_loads_libibverbs() {
    every_way_to_load(Emulator::new());
}

#[test]
#[ignore = "needs another rdma-core: run by make test-rdma-core RDMA_CORE=DIR"]
fn a_program_is_reached_on_another_rdma_core() {
    every_way_to_load(on_another_rdma_core());
}

#[test]
fn parent_and_child_both_go_on_after_a_fork() {
    let linked = program("linked");
    Emulator::new().test(|_| {
        let outcome = run(&preloaded(&format!("{linked} fork"))).says(&[]);
        assert_eq!(outcome.stdout.matches(ARRIVED[0]).count(), 2, "{outcome:#?}");
        // Each process counts only the QPs that it made itself.
        assert_eq!(Report::read(&outcome.stderr), Report::all(4), "{outcome:#?}");
    });
}

/// Copies a library as a Python wheel bundles it: under another name, and with those of rdma-core changed.
fn bundle(file: &str, copy: &Path) {
    let mut bytes = fs::read(file).unwrap();
    for (old, new) in [("libibverbs.so.1", "libibv-own.so.1"), ("libmlx5.so.1", "libm5-o.so.1")] {
        while let Some(at) = bytes.windows(old.len()).position(|it| it == old.as_bytes()) {
            bytes[at..][..old.len()].copy_from_slice(new.as_bytes());
        }
    }
    fs::write(copy, bytes).unwrap();
}

#[test]
fn a_bundled_libibverbs_is_left_alone() {
    let (loader, plugin) = (program("loader"), plugin());
    Emulator::new().test(|_| {
        let dir = tempfile::tempdir().unwrap();
        for (name, copy) in [("libibverbs.so", "libibv-own.so.1"), ("libmlx5.so", "libm5-o.so.1")] {
            let mut compiler = c::compiler();
            let file =
                mlx5_testkit::process::output(compiler.arg(format!("-print-file-name={name}")));
            bundle(file.trim(), &dir.path().join(copy));
        }
        bundle(&plugin, &dir.path().join("plugin.so"));
        for how in [
            "plugin libm5-o.so.1 plugin.so",
            "plugin libibverbs.so.1 libmlx5.so.1 libm5-o.so.1 plugin.so",
            "dlvsym libm5-o.so.1 libibv-own.so.1",
        ] {
            let line = format!("LD_LIBRARY_PATH={} {loader} {how}", dir.path().display());
            assert_eq!(report_of(&line).accelerated, 0, "{how}");
        }
    });
}

#[test]
fn the_report_says_why_each_qp_was_left() {
    let left = program("left");
    Emulator::new().link_layer(LinkLayer::Roce).test(|_| {
        let outcome = run(&preloaded(&left)).says(&[]);
        assert_eq!(
            Report::read(&outcome.stderr),
            Report { accelerated: 2, made: 9 },
            "{outcome:#?}"
        );
        // The program prints the number of each QP that must be left, and a word of the reason.
        assert_eq!(outcome.stdout.lines().count(), 7);
        for (qpn, word) in outcome.stdout.lines().map(|line| line.split_once(' ').unwrap()) {
            let mut lines = outcome.stderr.lines();
            assert!(
                lines.any(|line| line.contains(qpn) && line.contains(word)),
                "{qpn}: {outcome:#?}"
            );
        }
    });
}

#[test]
fn some_variables_leave_every_qp() {
    let linked = program("linked");
    Emulator::new().test(|_| {
        for (name, value) in [("MLX5_SRQ_SIGNATURE", "1"), ("MLX5_DIRECT_BACKEND", "verbs")] {
            let outcome = run(&preloaded(&format!("{name}={value} {linked}"))).says(ARRIVED);
            assert_eq!(Report::read(&outcome.stderr), Report { accelerated: 0, made: 2 });
            assert!(outcome.stderr.contains(name), "{outcome:#?}");
        }
        assert_eq!(report_of(&format!("MLX5_DIRECT_BACKEND=direct {linked}")), Report::all(2));
    });
}

#[test]
fn the_library_is_silent_unless_asked() {
    let linked = program("linked");
    Emulator::new().test(|_| {
        for setting in ["", "MLX5_DIRECT_REPORT=0"] {
            let outcome = run(&format!("LD_PRELOAD={} {setting} {linked}", library().display()));
            assert_eq!((&*outcome.stdout, &*outcome.stderr), ("all messages arrived\n", ""));
        }
    });
}

#[test]
fn a_program_without_rdma_is_unchanged() {
    let outcome = run(&format!("LD_PRELOAD={} cat /proc/self/maps", library().display()));
    let outcome = outcome.says(&["libmlx5direct_verbs.so"]);
    assert!(!outcome.stdout.contains("libibverbs") && outcome.stderr.is_empty(), "{outcome:#?}");
    assert_eq!(run(&preloaded("false")).code, Some(1));
}

#[test]
#[ignore = "outside: the Soft-RoCE VM"]
fn softroce_is_left_alone() {
    softroce::test(|| {
        let line = preloaded("ibv_rc_pingpong -c -e -g 1 -n 20");
        for end in pair(&line, &line) {
            let end = end.says(&["20 iters"]);
            assert_eq!(Report::read(&end.stderr), Report { accelerated: 0, made: 1 }, "{end:#?}");
        }
    });
}
