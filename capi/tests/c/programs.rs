//! The examples, the manual's snippets and the suite in C, on both back ends.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use mlx5_emulator::{Atomics, Emulator, LinkLayer};
use mlx5_testkit::c;
use mlx5_testkit::process::output;

use crate::installed::{CRATE, PREFIX, dynamic_section, pkg_config};

const SOURCES: [&str; 7] =
    ["suite.c", "adoption.c", "arguments.c", "queues.c", "threads.c", "traffic.c", "with_verbs.c"];
const BACKENDS: [&str; 2] = ["direct", "verbs"];
const DYNAMIC: &str = "--libs";
const STATIC: &str = "--variable=static_libs";

/// It is linked to the library that cargo has built, so it needs no installation.
static SUITE: LazyLock<PathBuf> = LazyLock::new(|| {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c-suite");
    let _ = fs::remove_dir_all(&scratch);
    fs::create_dir_all(&scratch).unwrap();
    let (program, library) = (scratch.join("suite"), scratch.join("libmlx5direct.so.1"));
    let built = std::env::current_exe().unwrap().with_file_name("libmlx5direct.so");
    std::os::unix::fs::symlink(built, &library).unwrap();

    let mut compiler = c::compiler();
    compiler.current_dir(CRATE).args(SOURCES.map(|name| format!("tests/c/{name}")));
    compiler.args(["-g", "-pthread", "-Iinclude", "-o"]).args([&program, &library]);
    compiler.arg(concat!("-DVERSION=\"", env!("CARGO_PKG_VERSION"), "\""));
    output(compiler.arg(format!("-Wl,-rpath,{}", scratch.display())).arg("-libverbs"));
    program
});

pub(crate) fn suite_source() -> String {
    let read = |name| fs::read_to_string(Path::new(CRATE).join("tests/c").join(name)).unwrap();
    SOURCES.map(read).concat()
}

/// Builds against the installation, as its user would.
fn build(name: &str, compiler: &str, arguments: &[&str], linking: &str) -> PathBuf {
    let program = PREFIX.with_file_name(name);
    let flags = pkg_config("--cflags") + &pkg_config(linking);
    let mut command = Command::new(compiler);
    command.current_dir(CRATE).args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(&program);
    output(command.args(arguments).args(flags.split_whitespace()));
    program
}

/// What the command prints. It must succeed, and break no rule of the device.
fn run(emulator: Emulator, backend: &str, mut command: Command) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let file = File::create(&log).unwrap();
    command.stdout(file.try_clone().unwrap()).stderr(file);
    command.env("MLX5_DIRECT_BACKEND", backend);
    let status = emulator.pedantic(true).timeout(Duration::from_secs(120)).run(command);
    let log = fs::read_to_string(&log).unwrap();
    assert!(status.as_ref().is_ok_and(|it| it.success()), "on {backend}: {status:?}\n{log}");
    log
}

fn example(compiler: &str, arguments: &[&str], expected: &str) {
    for (name, linking) in [("dynamic", DYNAMIC), ("static", STATIC)] {
        let program = build(&format!("{compiler}-{name}"), compiler, arguments, linking);
        assert_eq!(dynamic_section(&program).contains("libmlx5direct"), linking == DYNAMIC);
        for backend in BACKENDS {
            let mut command = Command::new(&program);
            command.env("LD_LIBRARY_PATH", PREFIX.join("lib"));
            let log = run(Emulator::new(), backend, command);
            assert_eq!(log, format!("{backend}: {expected}\n"));
        }
    }
}

#[test]
#[ignore = "outside: make, pkg-config and binutils"]
fn the_c_example_runs() {
    example("cc", &["-std=c99", "-pedantic", "examples/loopback.c"], "read back \"hello\"");
}

#[test]
#[ignore = "outside: make, pkg-config, binutils and a C++ compiler"]
fn the_cpp_example_runs() {
    let arguments = ["-std=c++17", "-pedantic", "-pthread", "examples/stream.cpp"];
    example("c++", &arguments, "10000 messages arrived in order");
}

#[test]
#[ignore = "outside: make, pkg-config and binutils"]
fn the_snippets_of_the_manual_link_and_its_program_runs() {
    let page = fs::read_to_string(Path::new(CRATE).join("../docs/guide/c.md")).unwrap();
    let snippets = page.split("```c\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let (text, source) = (snippets.collect::<String>(), PREFIX.with_file_name("snippets.c"));
    assert!(text.contains("mlx5d_qp_post_ring("));
    fs::write(&source, text).unwrap();
    let mut command = Command::new(build("snippets", "cc", &[source.to_str().unwrap()], DYNAMIC));
    command.env("LD_LIBRARY_PATH", PREFIX.join("lib"));
    assert_eq!(run(Emulator::new(), "direct", command), "the client wrote \"hello\"\n");
}

fn run_suite(link_layer: LinkLayer, backend: &str, command: Command) {
    let log = run(Emulator::new().link_layer(link_layer), backend, command);
    let cases = suite_source().matches("\nCASE(").count();
    assert!(log.ends_with(&format!("\n{cases} passed\n")), "{log}");
}

fn run_plainly(backend: &str) {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Roce] {
        run_suite(link_layer, backend, Command::new(&*SUITE));
    }
}

#[test]
fn the_suite_passes_on_the_direct_back_end() {
    run_plainly("direct");
}

#[test]
fn the_suite_passes_on_verbs() {
    run_plainly("verbs");
}

#[test]
fn atomics_are_refused_where_replies_are_big_endian() {
    let mut command = Command::new(&*SUITE);
    command.arg("atomics_are_refused");
    let log = run(Emulator::new().atomics(Atomics::BigEndian), "direct", command);
    assert!(log.ends_with("\n1 passed\n"), "{log}");
}

#[test]
fn a_bond_without_targets_has_no_dc() {
    let mut command = Command::new(&*SUITE);
    command.arg("a_bond_has_no_dc");
    let log = run(Emulator::new().link_layer(LinkLayer::Roce).bond(true), "direct", command);
    assert!(log.ends_with("\n1 passed\n"), "{log}");
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_the_suite_leaks_nothing_and_stays_in_bounds_under_valgrind() {
    for backend in BACKENDS {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--quiet", "--vgdb=no", "--error-exitcode=1", "--leak-check=full"]);
        valgrind.arg(format!("--suppressions={CRATE}/tests/c/valgrind.supp"));
        // It cannot see what a device writes, so it would take all that for undefined.
        valgrind.arg("--undef-value-errors=no").arg(&*SUITE);
        run_suite(LinkLayer::InfiniBand, backend, valgrind);
    }
}
