//! `mlx5-direct selftest`: conformance checks on whatever device is there, direct against verbs.

mod bare;
mod chains;
mod checks;
mod errors;
mod ethernet;
mod keys;
mod offloads;
mod operations;
mod probes;
mod report;
mod rig;
mod rings;
mod tags;

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use mlx5_direct::Backend::{Direct, Verbs};
use mlx5_direct::{Backend, Device, DeviceOptions, Route};
use mlx5_emulator::is_emulated;

use self::checks::{Check, GROUPS, Way};
use self::report::{CheckReport, Outcome, Report, Run};
use self::rig::{Rig, Skip, TimedOut};
use crate::common::flags::{self, PortFlags};
use crate::common::wait;

/// The back ends of the requester and the responder. The mixed ones catch a mistake that would
/// cancel out between two direct ends.
const PATHS: [[Backend; 2]; 4] = [[Direct; 2], [Direct, Verbs], [Verbs, Direct], [Verbs; 2]];
/// A path is given up after this many time-outs with no pass between them.
const MAX_TIME_OUTS: u32 = 3;
/// What a run may take beyond its time-out, to stop its queues.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    port: PortFlags,
    /// The source GID [default: none on InfiniBand, the best RoCE v2 one on Ethernet]
    #[arg(short = 'g', long, value_name = "INDEX", value_parser = flags::number::<u8>)]
    gid_idx: Option<u8>,
    /// Run only these checks, or groups of them
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = checks::known)]
    only: Vec<String>,
    /// The limit for one check on one path
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds, default_value = "20")]
    timeout: Duration,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let route = args.gid_idx.map_or(args.port.route(), |index| args.port.route().gid_index(index));
    let verbs = args.port.options().backend(Verbs).open()?;
    // A port or a GID that cannot be used is one error, and not one for each check.
    let cq = verbs.completion_queue(2)?;
    verbs.protection_domain()?.rc(&cq).route(route).send_depth(1).recv_depth(1).build()?;

    let options = Device::options().name(&verbs.info().name);
    let direct = options.clone().backend(Direct).open();
    let mut report = Report::new(direct.as_ref().unwrap_or(&verbs), args.port.ib_port)?;
    let no_direct = direct.err().map(|error| error.to_string());
    let mut runner = Runner { options, route, timeout: args.timeout, no_direct, time_outs: [0; 4] };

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
    if args.json {
        say!("{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        report.print_totals()?;
    }
    match report.failures()[..] {
        [] => Ok(()),
        ref names => bail!("these checks failed: {}", names.join(", ")),
    }
}

struct Runner {
    options: DeviceOptions,
    route: Route,
    timeout: Duration,
    /// Why the device has no direct path.
    no_direct: Option<String>,
    time_outs: [u32; PATHS.len()],
}

impl Runner {
    fn check(&mut self, check: &'static Check, is_named: bool) -> Vec<Run> {
        let paths = match check.way {
            Way::Both(_) if self.no_direct.is_some() => PATHS.len() - 1..PATHS.len(),
            Way::Both(_) => 0..PATHS.len(),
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
        let body = match (check.way, &self.no_direct) {
            (Way::Unobservable(why), _) => {
                bail!(Skip::new(format!("software cannot observe {why}")))
            }
            (Way::Untried(why), _) => bail!(Skip::new(format!("not tried: {why}"))),
            (Way::Direct(_) | Way::Breach(_), Some(why)) => bail!(Skip::new(why)),
            (Way::Breach(_), _) if is_emulated() && !is_named => bail!(Skip::new(
                "the emulator would stop it for breaking the rule; name it under emulate --lenient"
            )),
            (Way::Both(body) | Way::Direct(body) | Way::Breach(body), _) => body,
        };
        if self.time_outs[path] == MAX_TIME_OUTS {
            bail!(Skip::new(format!("{MAX_TIME_OUTS} checks in a row timed out on this path")));
        }

        let (options, route, timeout) = (self.options.clone(), self.route, self.timeout);
        let is_mlx5 = self.no_direct.is_none();
        let attempt = move || {
            let rig = Rig::open(&options, PATHS[path], route, timeout, is_mlx5)?;
            check.needs.iter().try_for_each(|feature| rig.require(*feature))?;
            body(&rig)
        };
        // A check bounds its own waits. The thread is for a call that hangs in the kernel.
        let ended =
            wait::within(timeout + GRACE, || Ok(panic::catch_unwind(AssertUnwindSafe(attempt))));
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
