//! The report, as text and as JSON. It is meant to be sent, so it does not identify the host.

use std::{env, fmt, fs};

use anyhow::Result;
use mlx5_direct::{Backend, Feature};
use serde::Serialize;

use self::Outcome::{Failed, Passed, Skipped};
use crate::common::endpoint::Iface;
use crate::common::output::{Json, device_label};

const JSON_FORMAT: u32 = 1;
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize)]
pub(super) struct Report {
    device: DeviceReport,
    system: System,
    passed: usize,
    failed: usize,
    skipped: usize,
    checks: Vec<CheckReport>,
}

#[derive(Serialize)]
struct DeviceReport {
    name: String,
    vendor_id: u32,
    part_id: u32,
    firmware: String,
    link_layer: String,
    mtu: u32,
    direct: bool,
    features: Vec<&'static str>,
}

#[derive(Serialize)]
struct System {
    kernel: Option<String>,
    rdma_core: Option<String>,
    cpu: Option<String>,
    arch: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
pub(super) struct CheckReport {
    group: &'static str,
    name: &'static str,
    outcome: Outcome,
    detail: String,
    runs: Vec<Run>,
}

/// A check on one path.
#[derive(Serialize)]
pub(super) struct Run {
    requester: String,
    responder: String,
    outcome: Outcome,
    detail: String,
}

impl Report {
    pub(super) fn new(iface: &Iface) -> Self {
        let (device, info, port) = (iface.device(), iface.device().info(), &iface.port);
        let features = Feature::ALL.iter().filter(|feature| device.has(**feature));
        let device = DeviceReport {
            name: info.name.clone(),
            vendor_id: info.vendor_id,
            part_id: info.part_id,
            firmware: info.firmware.clone(),
            link_layer: port.link_layer.to_string(),
            mtu: port.active_mtu.bytes(),
            direct: device.backend() == Backend::Direct,
            features: features.map(|feature| feature.name()).collect(),
        };
        Self {
            device,
            system: System::read(),
            passed: 0,
            failed: 0,
            skipped: 0,
            checks: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, check: CheckReport) {
        *match check.outcome {
            Passed => &mut self.passed,
            Failed => &mut self.failed,
            Skipped => &mut self.skipped,
        } += 1;
        self.checks.push(check);
    }

    pub(super) fn failures(&self) -> Vec<&str> {
        let failed = self.checks.iter().filter(|check| check.outcome == Failed);
        failed.map(|check| check.name).collect()
    }

    pub(super) fn print_head(&self) -> Result<()> {
        let DeviceReport { name, vendor_id, part_id, firmware, link_layer, mtu, .. } = &self.device;
        let System { kernel, rdma_core, cpu, arch } = &self.system;
        let [kernel, rdma_core, cpu] =
            [kernel, rdma_core, cpu].map(|fact| fact.as_deref().unwrap_or("unknown"));
        let paths = if self.device.direct { "direct against verbs" } else { "verbs only" };
        say!("mlx5-direct {VERSION} on {}, {paths}", device_label(name))?;
        say!(
            "vendor {vendor_id:#06x}, part {part_id}, firmware {firmware}, {link_layer}, MTU {mtu}"
        )?;
        say!("Linux {kernel}, rdma-core {rdma_core}, {cpu} ({arch})\n")
    }

    /// Prints the whole report as JSON, or else the totals that end its text.
    pub(super) fn finish(&self, json: bool) -> Result<()> {
        if json {
            return Json::new(JSON_FORMAT, self).with_version(VERSION).print();
        }
        say!("\n{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

impl System {
    fn read() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let kernel = read("/proc/sys/kernel/osrelease").lines().next().map(str::to_owned);
        // The loaded file is libibverbs.so.1.ABI.RELEASE.
        let maps = read("/proc/self/maps");
        let release =
            maps.lines().find_map(|map| map.split_once("libibverbs.so.1.")?.1.split_once('.'));
        let cpus = read("/proc/cpuinfo");
        let field = |name| {
            let line = cpus.lines().find(|line| line.starts_with(name))?;
            Some(line.split_once(':')?.1.trim().to_owned())
        };
        Self {
            kernel,
            rdma_core: release.map(|(_, release)| release.to_owned()),
            cpu: field("model name").or_else(|| field("CPU part")),
            arch: env::consts::ARCH,
        }
    }
}

impl Run {
    pub(super) fn new(path: [Backend; 2], outcome: Outcome, detail: String) -> Self {
        let [requester, responder] = path.map(|backend| backend.to_string());
        Self { requester, responder, outcome, detail }
    }

    fn path(&self) -> String {
        format!("{} to {}", self.requester, self.responder)
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path(), self.detail)
    }
}

impl CheckReport {
    /// A check passes if some run passed, none failed, and all that passed saw the same.
    pub(super) fn new(group: &'static str, name: &'static str, runs: Vec<Run>) -> Self {
        let with = |outcome| runs.iter().filter(move |run| run.outcome == outcome);
        let [passed, failed, skipped] =
            [Passed, Failed, Skipped].map(|outcome| with(outcome).next());
        let differing =
            passed.and_then(|first| with(Passed).find(|run| run.detail != first.detail));
        let (outcome, detail) = match (failed, passed, differing, skipped) {
            (Some(failed), None, ..) => (Failed, failed.to_string()),
            (Some(failed), Some(_), ..) => {
                let paths = Vec::from_iter(with(Passed).map(Run::path)).join(", ");
                (Failed, format!("{failed} (but it passed from {paths})"))
            }
            (None, Some(first), Some(other), _) => (Failed, format!("{first}; but {other}")),
            (None, Some(first), None, Some(run)) => {
                (Passed, format!("{} (skipped {run})", first.detail))
            }
            (None, Some(first), None, None) => (Passed, first.detail.clone()),
            (None, None, ..) => (Skipped, runs[0].detail.clone()),
        };
        Self { group, name, outcome, detail, runs }
    }

    pub(super) fn print(&self) -> Result<()> {
        let outcome = match self.outcome {
            Passed => "ok",
            Failed => "FAILED",
            Skipped => "skipped",
        };
        say!("{outcome:<8} {:<24} {}", self.name, self.detail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_passes_only_if_its_paths_agree() {
        let cases = [
            ([(Passed, "a"), (Passed, "a")], Passed, "a"),
            ([(Passed, "a"), (Passed, "b")], Failed, "direct to direct: a; but verbs to verbs: b"),
            (
                [(Failed, "a"), (Passed, "b")],
                Failed,
                "direct to direct: a (but it passed from verbs to verbs)",
            ),
            ([(Passed, "a"), (Skipped, "b")], Passed, "a (skipped verbs to verbs: b)"),
            ([(Skipped, "a"), (Failed, "b")], Failed, "verbs to verbs: b"),
            ([(Skipped, "a"), (Skipped, "a")], Skipped, "a"),
        ];
        for (runs, outcome, detail) in cases {
            let runs = runs.into_iter().zip([Backend::Direct, Backend::Verbs]);
            let runs = runs.map(|((outcome, seen), end)| Run::new([end; 2], outcome, seen.into()));
            let check = CheckReport::new("", "", runs.collect());
            assert_eq!((check.outcome, &*check.detail), (outcome, detail));
        }
    }
}
