//! `mlx5-direct selftest`: conformance checks on whatever device is there, direct against verbs.

// What the checks run on, and their report.
mod report;
mod rig;

mod raw;

// The checks.
mod chains;
mod errors;
mod ethernet;
mod keys;
mod memory;
mod offloads;
mod operations;
mod probes;
mod rings;
mod setups;
mod tags;

// The list of checks.
mod checks;

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use mlx5_direct::Backend::{self, Direct, Verbs};
use mlx5_direct::{Device, PortState, Rc};
use mlx5_emulator::is_emulated;

use self::checks::{Check, GROUPS, Mode};
use self::report::{CheckReport, Outcome, Report, Run};
use self::rig::{Rig, Skip, skip};
use crate::common::endpoint::Iface;
use crate::common::flags::{self, BackendChoice, RouteFlags};
use crate::common::wait::{TimedOut, with_timeout};

/// The back ends of the requester and the responder. The mixed paths catch a mistake that would
/// cancel out between two direct ends.
const PATHS: [[Backend; 2]; 4] = [[Direct; 2], [Direct, Verbs], [Verbs, Direct], [Verbs; 2]];
/// A path is given up after this many time-outs with no pass between them.
const MAX_TIME_OUTS: u32 = 3;
/// The time that a run may take beyond its time-out, to stop its queues.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    route: RouteFlags,
    /// The source GID [default: none on InfiniBand, the best RoCE v2 one on Ethernet]
    #[arg(short = 'g', long, value_name = "INDEX", value_parser = flags::number::<u8>)]
    gid_idx: Option<u8>,
    /// Run only these checks, or groups of them
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = checks::known)]
    only: Vec<String>,
    /// Also run the checks that take all of a resource which other processes share, for a moment
    #[arg(long)]
    exhaust: bool,
    /// The limit for one check on one path
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds, default_value = "20")]
    timeout: Duration,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    Device::prepare_for_fork()?;
    let iface = args.route.open(BackendChoice::Verbs, args.gid_idx, args.timeout)?;
    // A port or a GID that cannot be used is one error, and not one for each check.
    if iface.port.has_rdma() || iface.port.state != PortState::Active {
        iface.qp::<Rc>(&iface.cq()?).send_depth(1).recv_depth(1).build()?;
    }

    let direct = iface.reopen(Direct);
    let mut report = Report::new(direct.as_ref().unwrap_or(&iface));
    let no_direct = direct.err().map(|error| error.to_string());
    let mut runner =
        Runner { iface, no_direct, may_exhaust: args.exhaust, time_outs: [0; PATHS.len()] };

    if !args.json {
        report.print_head()?;
    }
    for (group, checks) in GROUPS {
        for check in *checks {
            let is_named = args.only.iter().any(|name| name == check.name);
            if is_named || args.only.is_empty() || args.only.iter().any(|name| name == group) {
                let checked = CheckReport::new(group, check.name, runner.check(check, is_named));
                if !args.json {
                    checked.print()?;
                }
                report.add(checked);
            }
        }
    }
    report.finish(args.json)?;
    match report.failures()[..] {
        [] => Ok(()),
        ref names => bail!("these checks failed: {}", names.join(", ")),
    }
}

struct Runner {
    /// Each run opens this device and route again.
    iface: Iface,
    /// Why the device has no direct path.
    no_direct: Option<String>,
    may_exhaust: bool,
    time_outs: [u32; PATHS.len()],
}

impl Runner {
    fn check(&mut self, check: &'static Check, is_named: bool) -> Vec<Run> {
        let paths = match check.mode {
            Mode::Both(_) if self.no_direct.is_some() => PATHS.len() - 1..PATHS.len(),
            Mode::Both(_) => 0..PATHS.len(),
            _ => 0..1,
        };
        let run = |path| {
            let (outcome, detail) = match self.run(check, path, is_named) {
                Ok(seen) => (Outcome::Passed, seen),
                Err(error) if error.is::<Skip>() => (Outcome::Skipped, error.to_string()),
                Err(error) => (Outcome::Failed, format!("{error:#}")),
            };
            Run::new(PATHS[path], outcome, detail)
        };
        paths.map(run).collect()
    }

    fn run(&mut self, check: &'static Check, path: usize, is_named: bool) -> Result<String> {
        let body = match (check.mode, &self.no_direct) {
            (Mode::Unobservable(why), _) => {
                bail!(skip(format!("software cannot observe {why}")))
            }
            (Mode::Untried(why), _) => bail!(skip(format!("not tried: {why}"))),
            (Mode::Needs(what), _) => bail!(skip(format!("it needs {what}"))),
            _ if !self.iface.port.has_rdma() && !check.is_raw_ethernet() => {
                bail!(skip("RoCE is off, so the port carries only raw Ethernet"))
            }
            (Mode::Direct(_) | Mode::Violation(_) | Mode::Exhausting(_), Some(why)) => {
                bail!(skip(why))
            }
            (Mode::Exhausting(_), _) if !self.may_exhaust => {
                bail!(skip("it would leave other processes short for a moment; pass --exhaust"))
            }
            (Mode::Violation(_), _) if is_emulated() && !is_named => bail!(skip(
                "the emulator would stop it for breaking the rule; name it under emulate --lenient"
            )),
            (
                Mode::Both(body)
                | Mode::Direct(body)
                | Mode::Violation(body)
                | Mode::Exhausting(body),
                _,
            ) => body,
        };
        if self.time_outs[path] == MAX_TIME_OUTS {
            bail!(skip(format!("{MAX_TIME_OUTS} checks in a row timed out on this path")));
        }

        let (iface, timeout) = (self.iface.clone(), self.iface.deadline.timeout);
        let is_mlx5 = self.no_direct.is_none();
        let attempt = move || {
            let [requester, responder] = PATHS[path].map(|backend| iface.reopen(backend));
            let (requester, responder) = (requester?, responder?);
            for device in [requester.device(), responder.device()] {
                check.needs.map_or(Ok(()), |feature| device.require(feature)).map_err(skip)?;
            }
            body(&Rig { deadline: requester.deadline, requester, responder, is_mlx5 })
        };
        // A check bounds its own waits. The thread is for a call that hangs in the kernel.
        let ended =
            with_timeout(timeout + GRACE, || Ok(panic::catch_unwind(AssertUnwindSafe(attempt))));
        let result = match ended {
            Ok(result) => result.unwrap_or_else(|_| Err(anyhow!("it panicked"))),
            Err(error) => Err(anyhow!(error).context(TimedOut(timeout))),
        };
        match &result {
            Ok(_) => self.time_outs[path] = 0,
            Err(error) => self.time_outs[path] += u32::from(error.is::<TimedOut>()),
        }
        result
    }
}
