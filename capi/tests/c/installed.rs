//! One installation for all tests, and what it holds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use mlx5_testkit::process::output;

use crate::header;

pub(crate) const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// It is staged through DESTDIR and then moved into place, as a package would be.
pub(crate) static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c-interface");
    let _ = fs::remove_dir_all(&scratch);
    let (stage, prefix) = (scratch.join("stage"), scratch.join("prefix"));
    output(install(&prefix).arg(format!("DESTDIR={}", stage.display())));
    fs::rename(stage.join(prefix.strip_prefix("/").unwrap()), &prefix).unwrap();
    prefix
});

/// Installs the libraries that cargo has built beside this test.
fn install(prefix: &Path) -> Command {
    let built = env::current_exe().unwrap().with_file_name("");
    let mut make = Command::new("make");
    make.current_dir(Path::new(CRATE).join("..")).env_remove("MAKEFLAGS").env_remove("LIBDIR");
    make.arg("install").arg(format!("FROM={}", built.display()));
    make.arg(format!("PREFIX={}", prefix.display()));
    make
}

pub(crate) fn pkg_config(question: &str) -> String {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"));
    output(command.args([question, "mlx5direct"]))
}

pub(crate) fn dynamic_section(file: &Path) -> String {
    output(Command::new("readelf").arg("-d").arg(file))
}

#[test]
#[ignore = "outside: make, pkg-config and binutils"]
fn both_libraries_export_what_the_header_declares_and_nothing_else() {
    for (library, table) in [("libmlx5direct.so", "-D"), ("libmlx5direct.a", "-g")] {
        let mut nm = Command::new("nm");
        let symbols =
            output(nm.args([table, "--defined-only"]).arg(PREFIX.join("lib").join(library)));
        let mut names: Vec<_> = symbols.lines().filter_map(|line| line.split(' ').nth(2)).collect();
        names.sort();
        assert_eq!(names, header::functions(), "{library}");
        assert!(names.iter().all(|name| name.starts_with("mlx5d_")));
    }
}

#[test]
#[ignore = "outside: make, pkg-config and binutils"]
fn the_shared_library_has_a_soname_and_links_no_rdma_library() {
    let section = dynamic_section(&PREFIX.join("lib/libmlx5direct.so"));
    assert!(section.contains("[libmlx5direct.so.1]"), "{section}");
    assert!(!section.contains("libibverbs") && !section.contains("libmlx5.so"), "{section}");
    assert_eq!(pkg_config("--modversion").trim(), env!("CARGO_PKG_VERSION"));
}

#[test]
#[ignore = "outside: make, pkg-config and binutils"]
fn a_prefix_that_pkg_config_cannot_name_is_refused_before_anything_is_written() {
    let scratch = tempfile::tempdir().unwrap();
    for prefix in ["relative", "/with space"] {
        let stage = format!("DESTDIR={}/", scratch.path().display());
        let result = install(Path::new(prefix)).arg(stage).output().unwrap();
        assert!(!result.status.success());
        assert!(String::from_utf8_lossy(&result.stderr).contains("must be absolute"));
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}
