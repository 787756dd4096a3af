//! The report, as text and as JSON. It is meant to be sent, so it does not identify the host.

use std::{env, fmt, fs};

use anyhow::{Context, Result};
use mlx5_direct::{Backend, Device, Feature, PortState};
use serde::Serialize;

/// Goes up when a key of the JSON is removed or changes its meaning, but not when one is added.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub(super) struct Report {
    format: u32,
    version: &'static str,
    emulated: bool,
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
    pub(super) fn new(device: &Device, port: Option<u8>) -> Result<Self> {
        let (info, mut ports) = (device.info(), device.ports()?.into_iter());
        let port = ports
            .find(|each| port.map_or(each.state == PortState::Active, |port| each.number == port))
            .context("the port has gone down")?;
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
        Ok(Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION"),
            emulated: mlx5_emulator::is_emulated(),
            device,
            system: System::read(),
            passed: 0,
            failed: 0,
            skipped: 0,
            checks: Vec::new(),
        })
    }

    pub(super) fn add(&mut self, check: CheckReport) {
        *match check.outcome {
            Outcome::Passed => &mut self.passed,
            Outcome::Failed => &mut self.failed,
            Outcome::Skipped => &mut self.skipped,
        } += 1;
        self.checks.push(check);
    }

    pub(super) fn failures(&self) -> Vec<&str> {
        let failed = self.checks.iter().filter(|check| check.outcome == Outcome::Failed);
        failed.map(|check| check.name).collect()
    }

    pub(super) fn print_head(&self) -> Result<()> {
        let DeviceReport { name, vendor_id, part_id, firmware, link_layer, mtu, .. } = &self.device;
        let System { kernel, rdma_core, cpu, arch } = &self.system;
        let [kernel, rdma_core, cpu] =
            [kernel, rdma_core, cpu].map(|fact| fact.as_deref().unwrap_or("unknown"));
        let emulated = if self.emulated { " (emulated)" } else { "" };
        let paths = if self.device.direct { "direct against verbs" } else { "verbs only" };
        say!("mlx5-direct {} on {name}{emulated}, {paths}", self.version)?;
        say!(
            "vendor {vendor_id:#06x}, part {part_id}, firmware {firmware}, {link_layer}, MTU {mtu}"
        )?;
        say!("Linux {kernel}, rdma-core {rdma_core}, {cpu} ({arch})\n")
    }

    pub(super) fn print_totals(&self) -> Result<()> {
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
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}: {}", self.requester, self.responder, self.detail)
    }
}

impl CheckReport {
    /// It passes if some run did, none failed, and all that passed saw the same.
    pub(super) fn new(group: &'static str, name: &'static str, runs: Vec<Run>) -> Self {
        let with = |outcome| runs.iter().filter(move |run| run.outcome == outcome);
        let (outcome, detail) = match (with(Outcome::Failed).next(), with(Outcome::Passed).next()) {
            (Some(failed), None) => (Outcome::Failed, failed.to_string()),
            (Some(failed), Some(_)) => {
                let good: Vec<_> = with(Outcome::Passed)
                    .map(|run| format!("{} to {}", run.requester, run.responder))
                    .collect();
                (Outcome::Failed, format!("{failed} (but it passed from {})", good.join(", ")))
            }
            (None, Some(first)) => {
                let other = with(Outcome::Passed).find(|run| run.detail != first.detail);
                match (other, with(Outcome::Skipped).next()) {
                    (Some(other), _) => (Outcome::Failed, format!("{first}; but {other}")),
                    (None, Some(skipped)) => {
                        (Outcome::Passed, format!("{} (skipped {skipped})", first.detail))
                    }
                    (None, None) => (Outcome::Passed, first.detail.clone()),
                }
            }
            (None, None) => (Outcome::Skipped, runs[0].detail.clone()),
        };
        Self { group, name, outcome, detail, runs }
    }

    pub(super) fn print(&self) -> Result<()> {
        let outcome = match self.outcome {
            Outcome::Passed => "ok",
            Outcome::Failed => "FAILED",
            Outcome::Skipped => "skipped",
        };
        say!("{outcome:<8} {:<24} {}", self.name, self.detail)
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Failed, Passed, Skipped};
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
