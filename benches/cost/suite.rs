//! Runs the chosen cases on every path.

use std::time::Duration;

use super::figures::{Figure, VERSION};
use super::library::Library;
use super::meter::{self, Contender};
use super::path::{BUDGETED, PATHS};
use super::rig::{self, Rig};
use super::transport::{self, Ours, Pair};
use super::ucx::{self, Ucx};
use super::{Device, Result, baselines, bookkeeping, callgrind, cases, engine, machine};

/// Each path gets this many sets of queues, since where a set lands in memory can cost it a tenth.
const RIGS: usize = 3;
/// A long run goes through the cases this many times, since a noisy spell can outlast one.
const PASSES: u32 = 5;

#[derive(Clone, Copy)]
enum Case {
    Engine(&'static engine::cases::Case),
    Driver(&'static cases::Case),
    Transport(&'static transport::Case),
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        let engines = engine::cases::CASES.iter().map(Self::Engine);
        let transports = transport::CASES.iter().map(Self::Transport);
        engines.chain(cases::CASES.iter().map(Self::Driver)).chain(transports)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Engine(case) => case.name,
            Self::Driver(case) => case.name,
            Self::Transport(case) => case.name,
        }
    }
}

pub(super) fn names() -> Vec<&'static str> {
    Case::all().map(Case::name).collect()
}

/// A filter takes the case of that name, or else all whose names contain it.
fn choose(filters: &[String]) -> Result<Vec<Case>> {
    let names = names();
    let takes = |filter: &str, name: &str| match names.contains(&filter) {
        true => name == filter,
        false => name.contains(filter),
    };
    if let Some(filter) =
        filters.iter().find(|filter| !names.iter().any(|name| takes(filter, name)))
    {
        return Err(format!("no case is called {filter:?}: there are {}", names.join(", ")).into());
    }
    let is_chosen = |name| filters.is_empty() || filters.iter().any(|filter| takes(filter, name));
    Ok(Case::all().filter(|case| is_chosen(case.name())).collect())
}

/// The nanoseconds for one message in each turn of a path.
struct Timed {
    case: Case,
    path: &'static str,
    turns: Vec<f64>,
}

pub(super) struct Suite {
    device: Device,
    cases: Vec<Case>,
    only_ours: bool,
    baselines: Library,
    interface: Library,
    ucx: Option<Library>,
}

impl Suite {
    pub(super) fn new(device: Device, filters: &[String], only_ours: bool) -> Result<Self> {
        let (mut cases, pd) = (choose(filters)?, rig::open("direct")?);
        let leave_out = |what: &str, why: &_| eprintln!("cost: {what} is left out: {why}");
        cases.retain(|case| match case {
            Case::Driver(case) => {
                rig::require(&pd, case).inspect_err(|why| leave_out(case.name, why)).is_ok()
            }
            Case::Engine(_) | Case::Transport(_) => true,
        });
        let wants_ucx = !only_ours && cases.iter().any(|case| matches!(case, Case::Transport(_)));
        let ucx = wants_ucx.then(ucx::library);
        let ucx = ucx.and_then(|ucx| ucx.inspect_err(|why| leave_out("UCX", why)).ok());
        let (baselines, interface) = (baselines::library()?, baselines::interface()?);
        Ok(Self { device, cases, only_ours, baselines, interface, ucx })
    }

    fn paths(&self, case: Case) -> &'static [&'static str] {
        match case {
            Case::Transport(_) => &["direct", "ucx"],
            _ if self.only_ours => BUDGETED,
            _ => PATHS,
        }
    }

    /// Gives `None` if the path cannot do the case.
    fn contender(&self, case: Case, path: &str) -> Result<Option<Box<dyn Contender>>> {
        let library = if path == "c" { self.interface } else { self.baselines };
        let make = || -> Result<Option<Box<dyn Contender>>> {
            let pair: Box<dyn Pair> = match (case, path, self.ucx) {
                (Case::Engine(case), ..) => {
                    let rig = engine::rig::Rig::new(library, self.device, case, path)?;
                    return Ok(rig.map(|rig| Box::new(rig) as _));
                }
                (Case::Driver(case), ..) => {
                    let rig = Rig::new(library, self.device, case, path)?;
                    return Ok(rig.map(|rig| Box::new(rig) as _));
                }
                (Case::Transport(case), "direct", _) => Box::new(Ours::new(case)?),
                (Case::Transport(case), _, Some(ucx)) => Box::new(Ucx::new(ucx, case)?),
                (Case::Transport(_), _, None) => return Ok(None),
            };
            Ok(Some(Box::new(transport::Rig::new(self.device, pair)?)))
        };
        Ok(make().map_err(|error| format!("{}: {path}: {error}", case.name()))?)
    }

    /// Gives each case `duration`, or if that is zero one turn.
    pub(super) fn time(&self, duration: Duration) -> Result<Vec<Figure>> {
        let passes = if duration < Duration::from_secs(1) { 1 } else { PASSES };
        let mut timed = self.pass(duration / passes)?;
        for _ in 1..passes {
            for (all, again) in timed.iter_mut().zip(self.pass(duration / passes)?) {
                all.turns.extend(again.turns);
            }
        }
        let (cpu, software) = (machine::cpu(), machine::software(self.ucx.map(ucx::version)));
        let figure = |Timed { case, path, turns }| {
            let [ns, median, p99] = meter::percentiles(turns).map(|ns| (ns * 1e3).round() / 1e3);
            let bookkeeping = match (case, case.name(), path) {
                (Case::Driver(case), "post_ring", "direct" | "post_send") => {
                    Some(bookkeeping::measure(self.baselines, case, path)?)
                }
                _ => None,
            };
            Ok(Figure {
                version: VERSION,
                case: case.name().into(),
                path: path.into(),
                ns,
                ns_median: Some(median),
                ns_p99: Some(p99),
                instructions: None,
                bookkeeping,
                device: self.device,
                cpu: cpu.clone(),
                software: software.clone(),
            })
        };
        timed.into_iter().map(figure).collect()
    }

    fn pass(&self, duration: Duration) -> Result<Vec<Timed>> {
        let mut timed = Vec::new();
        for &case in &self.cases {
            let is_small =
                matches!(case, Case::Engine(_) | Case::Driver(cases::Case { qps: 1, .. }));
            let rigs = if is_small && !duration.is_zero() { RIGS } else { 1 };
            let mut contenders = Vec::new();
            for path in self.paths(case).iter().flat_map(|&path| [path].repeat(rigs)) {
                contenders.extend(self.contender(case, path)?.map(|contender| (path, contender)));
            }
            let turns = meter::time(&mut contenders, duration)
                .map_err(|error| format!("{}: {error}", case.name()))?;
            for (&(path, _), turns) in contenders.iter().step_by(rigs).zip(turns.chunks(rigs)) {
                timed.push(Timed { case, path, turns: turns.concat() });
            }
        }
        Ok(timed)
    }

    /// Runs under callgrind.
    pub(super) fn count(&self) -> Result<()> {
        callgrind::calibrate();
        for &case in &self.cases {
            for path in self.paths(case) {
                if let Some(mut contender) = self.contender(case, path)? {
                    callgrind::count(case.name(), path, &mut *contender)
                        .map_err(|error| format!("{}: {path}: {error}", case.name()))?;
                }
            }
        }
        Ok(())
    }
}
