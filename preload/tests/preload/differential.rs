//! Random verbs programs must observe the same with the library as without it.
//!
//! `tests/random/` is the program. `DIFFERENTIAL_SEEDS=FIRST..END` chooses other seeds for a test.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use mlx5_emulator::{Emulator, LinkLayer};
use mlx5_testkit::{Rng, c};

use crate::setup::{Report, library, on_another_rdma_core};

const STEPS: u32 = 600;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let names = ["main", "foreign", "poll", "post", "queues", "watch"];
    let sources = names.map(|name| format!("preload/tests/random/{name}.c"));
    c::program(&sources.each_ref().map(String::as_str))
});

/// One program, and the device and the settings of libmlx5 that it runs with.
struct Case {
    emulator: Emulator,
    arguments: Vec<String>,
    description: String,
    /// Whether the library has no reason to leave any QP.
    is_plain: bool,
}

impl Case {
    fn new(mut emulator: Emulator, seed: u64, marathon: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut chosen = Vec::new();
        let mut one_in = |n: u8, name: &'static str| {
            let is_chosen = rng.u8(..n) == 0;
            chosen.extend(is_chosen.then_some(name));
            is_chosen
        };
        if one_in(2, "--link-layer roce") {
            emulator = emulator.link_layer(LinkLayer::Roce);
        }
        emulator = emulator
            .reuse_qp_numbers(one_in(2, "--reuse-qp-numbers"))
            .write_combining(!one_in(8, "--no-write-combining"))
            .scatter_to_cqe(!one_in(8, "--scatter-to-cqe never"));
        for setting in [
            "MLX5_SCATTER_TO_CQE=0",
            "MLX5_CQE_SIZE=128",
            "MLX5_SINGLE_THREADED=1",
            "MLX5_SHUT_UP_BF=1",
            "MLX5_POST_SEND_PREFER_BF=0",
            "MLX5_POST_SEND_PREFER_BF=1",
        ] {
            if one_in(7, setting) {
                let (name, value) = setting.split_once('=').unwrap();
                emulator = emulator.env(name, value);
            }
        }
        let (wild, mixed) = (one_in(4, "wild") && !marathon, one_in(3, "mixed") && !marathon);
        let steps = if marathon { 1_000_000 } else { STEPS };
        let modes = [("wild", wild), ("mixed", mixed), ("marathon", marathon)];
        let mut arguments = vec![seed.to_string(), steps.to_string()];
        arguments.extend(modes.iter().filter(|mode| mode.1).map(|mode| mode.0.to_owned()));
        Self {
            emulator: emulator
                .paused(true)
                .strict(!wild)
                .timeout(Duration::from_secs(if marathon { 300 } else { 20 })),
            description: format!("{} {} with {chosen:?}", PROGRAM.display(), arguments.join(" ")),
            arguments,
            is_plain: !mixed,
        }
    }

    /// Returns the trace and the standard error. The trace's last line says how the run ended.
    fn run(&self, preload: bool) -> [String; 2] {
        let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let [stdout, stderr] = files.each_ref().map(|file| File::create(file).unwrap());
        let mut command = Command::new(&*PROGRAM);
        command.args(&self.arguments).stdout(stdout).stderr(stderr);
        if preload {
            command.env("LD_PRELOAD", library()).env("MLX5_DIRECT_REPORT", "1");
        }
        let end = self.emulator.run(command).map_or_else(|it| it.to_string(), |it| it.to_string());
        let [trace, log] = files.map(|file| fs::read_to_string(file).unwrap());
        [trace + &end, log]
    }

    /// Returns the library's report, or what is wrong.
    fn compare(&self) -> Result<Report, String> {
        let ([expected, _], [actual, log]) = (self.run(false), self.run(true));
        let mut last = expected.lines().rev();
        if last.next() != Some("exit status: 0") {
            let end = &expected[expected.len().saturating_sub(600)..];
            return Err(format!("it fails on libmlx5 alone:\n{end}"));
        }
        if expected != actual {
            return Err(self.first_difference(&expected, &actual));
        }
        let report = Report::read(&log);
        let all = format!("end: {} QPs", report.accelerated);
        if self.is_plain
            && !(last.next().unwrap().starts_with(&all) && report == Report::all(report.made))
        {
            let report = log.rfind("accelerated").map_or("no report", |at| &log[at..]);
            return Err(format!("not every QP was accelerated: {report}"));
        }
        Ok(report)
    }

    fn first_difference(&self, expected: &str, actual: &str) -> String {
        let stem = Path::new(env!("CARGO_TARGET_TMPDIR")).join(self.arguments.join("-"));
        fs::write(stem.with_extension("libmlx5"), expected).unwrap();
        fs::write(stem.with_extension("preloaded"), actual).unwrap();
        let same = expected.lines().zip(actual.lines()).take_while(|(a, b)| a == b).count();
        let lines = |text: &str, range: Range<usize>| {
            text.lines().take(range.end).skip(range.start).collect::<Vec<_>>().join("\n")
        };
        format!(
            "the traces {}.* differ at line {}, after\n{}\n-- libmlx5:\n{}\n-- preloaded:\n{}",
            stem.display(),
            same + 1,
            lines(expected, same.saturating_sub(6)..same),
            lines(expected, same..same + 3),
            lines(actual, same..same + 3),
        )
    }
}

fn compare(emulator: &Emulator, seeds: Range<u64>, marathon: bool) {
    let seeds = std::env::var("DIFFERENTIAL_SEEDS").map_or(seeds, |text| {
        let (first, end) = text.split_once("..").expect("DIFFERENTIAL_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut total, mut failures) = (Report::default(), Vec::new());
    for seed in seeds.clone() {
        let case = Case::new(emulator.clone(), seed, marathon);
        match case.compare() {
            Ok(report) => {
                total.accelerated += report.accelerated;
                total.made += report.made;
            }
            Err(why) => failures.push(format!("seed {seed}, {}: {why}", case.description)),
        }
        if failures.len() == 10 {
            break;
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    println!("seeds {seeds:?}: {total:?}");
}

#[test]
fn random_programs_observe_the_same() {
    compare(&Emulator::new(), 0..6, false);
}

#[test]
#[ignore = "needs another rdma-core: run by make test-rdma-core RDMA_CORE=DIR"]
fn random_programs_on_another_rdma_core() {
    compare(&on_another_rdma_core(), 6..12, false);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_random_programs() {
    compare(&Emulator::new(), 100..400, false);
}

#[test]
#[ignore = "long: run by make test-full"]
fn full_counters_wrap() {
    compare(&Emulator::new(), 0..1, true);
}

#[test]
#[ignore = "long, and needs another rdma-core in RDMA_CORE"]
fn full_random_programs_on_another_rdma_core() {
    compare(&on_another_rdma_core(), 1000..1300, false);
    compare(&on_another_rdma_core(), 1..2, true);
}
