//! Running a program under the library, and reading its report.

use std::env;
use std::path::{Path, PathBuf};

use mlx5_emulator::Emulator;
use mlx5_testkit::c;
use mlx5_testkit::process::Outcome;

/// The library that cargo has built.
pub(crate) fn library() -> PathBuf {
    let path = env::current_exe().unwrap().with_file_name("libmlx5direct_verbs.so");
    assert!(path.exists(), "there is no {}", path.display());
    path
}

/// Puts a command line under the library, with its report on.
pub(crate) fn preloaded(line: &str) -> String {
    format!("LD_PRELOAD={} MLX5_DIRECT_REPORT=1 {line}", library().display())
}

/// Builds one of the small programs in C.
pub(crate) fn program(name: &str) -> String {
    let source = format!("preload/tests/c/{name}.c");
    c::program(&[&source, "preload/tests/c/loopback.c"]).display().to_string()
}

/// A fabric whose programs use the rdma-core in `RDMA_CORE`, and any other programs of that prefix.
pub(crate) fn on_another_rdma_core() -> Emulator {
    let prefix = env::var("RDMA_CORE").expect("RDMA_CORE names an installation's prefix");
    let libmlx5 = format!("{prefix}/lib/libmlx5.so.1");
    assert!(Path::new(&libmlx5).exists(), "there is no {libmlx5}");
    let path = format!("{prefix}/bin:{}", env::var("PATH").unwrap());
    Emulator::new().env("LD_LIBRARY_PATH", format!("{prefix}/lib")).env("PATH", path)
}

/// The QPs that the reports of one or more processes count.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Report {
    pub accelerated: u32,
    pub made: u32,
}

impl Report {
    /// Adds up each `accelerated N of M QPs` in `text`.
    pub(crate) fn read(text: &str) -> Self {
        let numbers = |rest: &str| {
            let (accelerated, made) = rest.split_once(" QP")?.0.split_once(" of ")?;
            Some((accelerated.parse::<u32>().ok()?, made.parse::<u32>().ok()?))
        };
        let reports = text.split("accelerated ").skip(1).filter_map(numbers);
        reports.fold(Self::default(), |sum, (accelerated, made)| Self {
            accelerated: sum.accelerated + accelerated,
            made: sum.made + made,
        })
    }

    pub(crate) fn all(qps: u32) -> Self {
        Self { accelerated: qps, made: qps }
    }
}

/// Asserts that a process succeeded, and that it made QPs and all of them were accelerated.
#[track_caller]
pub(crate) fn assert_accelerated(outcome: Outcome) -> Outcome {
    let report = Report::read(&outcome.stderr);
    let outcome = outcome.says(&[]);
    assert!(report.made > 0 && report.accelerated == report.made, "{outcome:#?}");
    outcome
}
