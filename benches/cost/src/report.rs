//! The results of a run, as JSON or as Markdown tables.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde::Serialize;

use crate::device::Device;

/// In the order of the tables' columns.
pub(crate) const PATHS: [&str; 8] =
    ["direct", "raw", "c", "post_send", "wr", "floor", "fallback", "ucx"];
/// The paths of the tables that compare the preloaded library with libmlx5, besides two of the above.
pub(crate) const MORE_PATHS: [&str; 6] = [
    "preload",
    "preload_wr",
    "post_send_locked",
    "preload_locked",
    "wr_locked",
    "preload_wr_locked",
];
/// For each column of those tables, its heading, the preloaded library's path and libmlx5's.
const COMPARED: [[&str; 3]; 4] = [
    ["post_send", "preload", "post_send"],
    ["wr", "preload_wr", "wr"],
    ["post_send, locked", "preload_locked", "post_send_locked"],
    ["wr, locked", "preload_wr_locked", "wr_locked"],
];

/// The cost of one message: one line of `--json`. docs/reference/performance.md has its keys.
#[derive(Serialize)]
pub(crate) struct Measurement {
    /// It rises when a key goes or changes its meaning, and not when one is added.
    pub version: u32,
    pub case: &'static str,
    pub path: &'static str,
    pub ns: f64,
    pub ns_median: f64,
    pub ns_p99: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_qp: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_wqe: Option<u32>,
    pub device: Device,
    pub cpu: String,
    pub software: String,
}

/// The measurements of each case lie together.
pub(crate) struct Report(pub Vec<Measurement>);

impl Report {
    pub(crate) fn get(&self, case: &str, path: &str) -> Option<&Measurement> {
        self.0.iter().find(|it| it.case == case && it.path == path)
    }

    /// The nanoseconds of the faster of libmlx5's interfaces, or of UCX.
    pub(crate) fn baseline(&self, case: &str) -> Option<f64> {
        let times = ["post_send", "wr", "ucx"].map(|path| Some(self.get(case, path)?.ns));
        times.into_iter().flatten().min_by(f64::total_cmp)
    }

    pub(crate) fn json(&self) -> Result<String> {
        self.0.iter().map(|it| Ok(serde_json::to_string(it)? + "\n")).collect()
    }

    pub(crate) fn tables(&self) -> String {
        let Some(Measurement { device, cpu, software, .. }) = self.0.first() else {
            return String::new();
        };
        let device = device.description();
        let heading = format!(
            "CPU cost of one message on {cpu}, with {software}.\n{device}. This is not latency.\n"
        );
        let fastest = |it: &Measurement| Some(format!("{:.2}", it.ns));
        let spread = |it: &Measurement| Some(format!("{:.1} / {:.1}", it.ns_median, it.ns_p99));
        let count = |it: &Measurement| Some(format!("{:.1}", it.instructions?));
        let heap = |it: &Measurement| Some(format!("{}, {}", it.bytes_per_qp?, it.bytes_per_wqe?));
        heading
            + &self.by_path("Fastest, ns", fastest, true)
            + &self.by_path("Median / 99th, ns", spread, false)
            + &self.by_path("Instructions", count, false)
            + &self.by_path("Bytes per QP, WQE", heap, false)
            + &self.compared("Preloaded, ns", |it| Some(it.ns))
            + &self.compared("Preloaded, instr.", |it| it.instructions)
    }

    fn by_path(
        &self,
        title: &str,
        value: fn(&Measurement) -> Option<String>,
        has_speedup: bool,
    ) -> String {
        let columns = [&PATHS[..], if has_speedup { &["speedup"] } else { &[] }].concat();
        self.table(title, &columns, |case, column| match columns[column] {
            "speedup" => {
                Some(format!("{:.1}", self.baseline(case)? / self.get(case, "direct")?.ns))
            }
            path => value(self.get(case, path)?),
        })
    }

    /// Each cell has the preloaded library's cost, libmlx5's and their ratio.
    fn compared(&self, title: &str, value: fn(&Measurement) -> Option<f64>) -> String {
        self.table(title, &COMPARED.map(|[heading, ..]| heading), |case, column| {
            let [_, ours, theirs] = COMPARED[column].map(|path| value(self.get(case, path)?));
            Some(format!("{:.1} / {:.1} = {:.2}", ours?, theirs?, ours? / theirs?))
        })
    }

    /// A table that is aligned for a terminal too. It leaves out empty rows and columns.
    fn table(
        &self,
        title: &str,
        columns: &[&str],
        cell: impl Fn(&str, usize) -> Option<String>,
    ) -> String {
        let mut cases: Vec<_> = self.0.iter().map(|it| it.case).collect();
        cases.dedup();
        cases.retain(|case| (0..columns.len()).any(|column| cell(case, column).is_some()));
        let mut lines = vec![format!("\n| {title:<17} |"), format!("\n| {:-<17} |", "")];
        lines.extend(cases.iter().map(|case| format!("\n| {:<17} |", format!("`{case}`"))));
        for (at, &column) in columns.iter().enumerate() {
            let cells = cases.iter().map(|case| cell(case, at));
            let Some(widest) = cells.clone().flatten().map(|it| it.len()).max() else { continue };
            let width = widest.max(column.len());
            let heading = [Some(column.into()), Some(format!("{:->width$}", ":"))];
            for (line, cell) in lines.iter_mut().zip(heading.into_iter().chain(cells)) {
                *line += &format!(" {:>width$} |", cell.unwrap_or_default());
            }
        }
        if cases.is_empty() { String::new() } else { lines.concat() + "\n" }
    }
}

/// The processor's name, and on x86-64 its family and model, since a VM may hide the rest.
pub(crate) fn cpu() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    match ["model name", "cpu family", "model"].map(field) {
        [Some(name), Some(family), Some(model)] => {
            format!("{name} (family {family}, model {model})")
        }
        [name, ..] => name.unwrap_or(std::env::consts::ARCH).into(),
    }
}

/// As in `rustc 1.95.0`. Cargo runs a benchmark with the toolchain that built it.
pub(crate) fn compiler() -> String {
    let output = Command::new("rustc").arg("--version").output().map(|output| output.stdout);
    let version = String::from_utf8(output.unwrap_or_default()).unwrap_or_default();
    format!("rustc {}", version.split(' ').nth(1).unwrap_or("of unknown version"))
}

/// libmlx5 must be loaded. Its file's name has rdma-core's version, as in `libmlx5.so.1.24.44.0`.
pub(crate) fn software(ucx: Option<String>) -> String {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let version = maps.split("libmlx5.so.").nth(1).and_then(|rest| rest.split('.').nth(2));
    let rdma_core = version.map(|version| format!("rdma-core {version}"));
    [Some(compiler()), rdma_core, ucx].into_iter().flatten().collect::<Vec<_>>().join(", ")
}
