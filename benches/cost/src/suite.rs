//! Runs the chosen cases on every path.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mlx5_bench_loops::meter::Rig;
use mlx5_bench_loops::rig::LoopRig;
use mlx5_bench_loops::{ROUND, cases, driver};
use mlx5_direct::{Feature, ProtectionDomain};
use mlx5_hwdefs::{CqeFormat, Opcode, Transport};
use mlx5_transport::links::Link;

use crate::callgrind::{self, Count};
use crate::device::{Device, open};
use crate::engine::rig::EngineRig;
use crate::library::Library;
use crate::preload::{Variant, with_variable};
use crate::report::{self, MORE_PATHS, Measurement, PATHS, Report};
use crate::transport::{self, TransportRig};
use crate::ucx::{self, Ucx};
use crate::{bookkeeping, c_queues, engine, timing};

const BUDGETED: [&str; 5] = ["direct", "raw", "c", "preload", "preload_wr"];
/// Each path gets this many sets of queues, since where a set lands in memory can cost it a tenth.
const RIGS: usize = 3;
/// A long run goes through the cases this many times, since a noisy spell can outlast one.
const PASSES: u32 = 5;

#[derive(Clone, Copy)]
pub(crate) enum Case {
    Engine(engine::cases::Case),
    Loop(cases::Case),
    Transport(transport::Case),
}

/// A filter takes the case of that name, or else all whose names contain it. No filter takes all.
pub(crate) fn choose(filters: &[String]) -> Result<Vec<(&'static str, Case)>> {
    let mut all: Vec<_> = engine::cases::CASES.map(|it| (it.name, Case::Engine(it))).into();
    all.extend(cases::all::<ROUND>().into_iter().map(|it| (it.name, Case::Loop(it))));
    all.extend(transport::CASES.map(|it| (it.name, Case::Transport(it))));
    let names: Vec<_> = all.iter().map(|&(name, _)| name).collect();
    // Scripts may still use the name that `tag_rc` was released under.
    let filters: Vec<_> =
        filters.iter().map(|it| if it == "tag_send" { "tag_rc" } else { it }).collect();
    if let Some(filter) = filters.iter().find(|&it| !names.iter().any(|name| name.contains(it))) {
        bail!("no case is called {filter:?}: there are {}", names.join(", "));
    }
    let takes = |filter: &str, name: &str| {
        name == filter || !names.contains(&filter) && name.contains(filter)
    };
    all.retain(|(name, _)| filters.is_empty() || filters.iter().any(|it| takes(it, name)));
    Ok(all)
}

/// Fails if the device or its back end cannot do the case.
fn require(pd: &ProtectionDomain, case: &Case) -> Result<()> {
    let case = match case {
        Case::Loop(case) => case,
        Case::Transport(case) if case.link == Link::Dc => {
            return Ok(pd.device().require(Feature::Dc)?);
        }
        _ => return Ok(()),
    };
    let feature = match case.transport() {
        Transport::Dc => Feature::Dc,
        Transport::Ethernet => Feature::MultiPacketSend,
        _ if case.format != CqeFormat::Plain => Feature::CqeCompression,
        _ if case.opcode == Opcode::ATOMIC_FA && !pd.device().has_atomics() => bail!("no atomics"),
        _ => return Ok(()),
    };
    Ok(pd.device().require(feature)?)
}

pub(crate) struct Suite {
    device: Device,
    cases: Vec<(&'static str, Case)>,
    paths: Vec<&'static str>,
    verbs: Library,
    interface: Library,
    ucx: Option<Library>,
}

impl Suite {
    pub(crate) fn new(device: Device, filters: &[String], only_budgeted: bool) -> Result<Self> {
        let (mut cases, pd) = (choose(filters)?, open("direct")?);
        let leave_out = |what: &str, why: &_| eprintln!("cost: {what} is left out: {why:#}");
        cases.retain(|(name, case)| {
            require(&pd, case).inspect_err(|why| leave_out(name, why)).is_ok()
        });
        cases.retain(|(name, case)| {
            !only_budgeted || !matches!(case, Case::Transport(_)) || transport::FEW.contains(name)
        });
        let paths = [&PATHS[..], &MORE_PATHS].concat();
        let paths = if only_budgeted { BUDGETED.into() } else { paths };
        let wants_ucx = !only_budgeted && cases.iter().any(|it| matches!(it.1, Case::Transport(_)));
        let ucx = wants_ucx.then(|| Library::ucx().inspect_err(|why| leave_out("UCX", why)).ok());
        let (verbs, interface) = (Library::verbs()?, Library::interface()?);
        Ok(Self { device, cases, paths, verbs, interface, ucx: ucx.flatten() })
    }

    /// Returns `None` if the path cannot do the case.
    pub(crate) fn rig(&self, case: &Case, path: &str) -> Result<Option<Box<dyn Rig>>> {
        let variant = Variant::of(path);
        if variant.code != path && !matches!(case, Case::Engine(_)) {
            return Ok(None);
        }
        let is_single_threaded = if variant.is_locked { "0" } else { "1" };
        with_variable("MLX5_SINGLE_THREADED", is_single_threaded, || self.new_rig(case, path))
    }

    fn new_rig(&self, case: &Case, path: &str) -> Result<Option<Box<dyn Rig>>> {
        let (pd, is_paused) = (open(path)?, self.device == Device::Paused);
        let library = if path == "c" { self.interface } else { self.verbs };
        let export = library.export()?;
        Ok(Some(match (case, path, self.ucx) {
            _ if require(&pd, case).is_err() => return Ok(None),
            (Case::Engine(case), ..) => match EngineRig::new(library, path, pd, case, is_paused)? {
                Some(rig) => Box::new(rig),
                None => return Ok(None),
            },
            // SAFETY: the context is new, and `ENVIRONMENT` sizes the CQEs.
            (Case::Loop(case), "direct" | "fallback", _) => Box::new(unsafe {
                LoopRig::new(&pd, case, export, is_paused, |_, peer| driver::path(&pd, case, peer))?
            }),
            // SAFETY: as above. The rig drops its path first, and its memory keeps the PD.
            (Case::Loop(case), ..) => unsafe {
                let Some(make) = c_queues::loop_path(library, path, &pd, case) else {
                    return Ok(None);
                };
                Box::new(LoopRig::new(&pd, case, export, is_paused, make)?)
            },
            (Case::Transport(case), "direct", _) => {
                Box::new(TransportRig::new(transport::pair(case)?, case, is_paused)?)
            }
            (Case::Transport(case), "ucx", Some(ucx)) => {
                Box::new(TransportRig::new(Box::new(Ucx::new(ucx, case)?), case, is_paused)?)
            }
            (Case::Transport(_), ..) => return Ok(None),
        }))
    }

    /// Makes `copies` rigs for each path that can do the case.
    fn rigs(&self, case: &Case, copies: usize) -> Result<Vec<(&'static str, Box<dyn Rig>)>> {
        let paths = self.paths.iter().flat_map(|&path| [path].repeat(copies));
        let rig =
            |path| Some(self.rig(case, path).context(path).transpose()?.map(|rig| (path, rig)));
        paths.filter_map(rig).collect()
    }

    /// Times each case for `duration`, and adds the counts of instructions.
    pub(crate) fn time(&self, duration: Duration, counts: &[Count]) -> Result<Report> {
        let passes = if duration < Duration::from_secs(1) { 1 } else { PASSES };
        let mut samples = HashMap::<_, Vec<_>>::new();
        for &(name, case) in (0..passes).flat_map(|_| &self.cases) {
            let is_small = matches!(case, Case::Engine(_) | Case::Loop(cases::Case { qps: 1, .. }));
            let copies = if is_small && !duration.is_zero() { RIGS } else { 1 };
            let mut rigs = self.rigs(&case, copies).context(name)?;
            for (path, ns) in timing::time(&mut rigs, duration / passes).context(name)? {
                samples.entry((name, path)).or_default().push((ns * 1e3).round() / 1e3);
            }
        }
        let (cpu, software) = (report::cpu(), report::software(self.ucx.and_then(ucx::version)));
        let mut report = Report(Vec::new());
        for (&(name, case), path) in
            self.cases.iter().flat_map(|it| self.paths.iter().map(move |&path| (it, path)))
        {
            let Some(samples) = samples.remove(&(name, path)) else { continue };
            let [ns, ns_median, ns_p99] = timing::percentiles(samples);
            let count = counts.iter().find(|count| count.0 == format!("{name} {path}"));
            let bytes = match (case, name, path) {
                (Case::Loop(case), "post_ring", "direct" | "post_send") => {
                    Some(bookkeeping::measure(self.verbs, &case, path)?)
                }
                _ => None,
            };
            report.0.push(Measurement {
                version: 1,
                case: name,
                path,
                ns,
                ns_median,
                ns_p99,
                instructions: count.map(|count| (count.1 * 100.0).round() / 100.0),
                bytes_per_qp: bytes.map(|bytes| bytes.0),
                bytes_per_wqe: bytes.map(|bytes| bytes.1),
                device: self.device,
                cpu: cpu.clone(),
                software: software.clone(),
            });
        }
        Ok(report)
    }

    /// The child's part of [`callgrind::run`].
    pub(crate) fn count(&self) -> Result<()> {
        callgrind::counted(&mut || ());
        callgrind::dump("nothing", 1);
        for &(name, case) in &self.cases {
            for (path, mut rig) in self.rigs(&case, 1).context(name)? {
                let name = format!("{name} {path}");
                let meter = timing::sample(&mut *rig, callgrind::counted).context(name.clone())?;
                callgrind::dump(&name, meter.calls);
            }
        }
        Ok(())
    }
}
