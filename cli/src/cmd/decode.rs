//! `mlx5-direct decode`: explains the failed completions and the CQE and WQE dumps in a log.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::common::output::{print, warn};
use crate::scan::{Damage, Scanner};

const PRINTERS: &str = "\
It reads the hex dumps of libmlx5, Linux and DPDK, and the error lines of Linux (mlx5_ib, mlx5e,
NVMe, iSER, SRP, RDS, NFS and IPoIB), NCCL, UCX, perftest, DOCA GPUNetIO, SPDK, DPDK and rdma-core's
examples. Prefixes, colours, quoting and wrapped lines do not matter.

  dmesg | mlx5-direct decode
  mlx5-direct decode job.log --json";

#[derive(Debug, clap::Args)]
#[command(after_help = PRINTERS)]
pub(crate) struct Args {
    /// The log [default: standard input]
    file: Option<PathBuf>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut totals = Totals::default();
    let printed = print_findings(args, &mut totals);
    // The array is closed even after an error.
    let closed = match totals.found {
        _ if !args.json => Ok(()),
        0 => say!("[]"),
        _ => say!("\n]"),
    };
    match printed.and(closed) {
        Err(error) if is_closed_pipe(&error) => return Ok(()),
        outcome => outcome?,
    }
    match (totals.first_damage, totals.damaged) {
        (Some(damage), 1) => bail!("{damage}"),
        (Some(damage), count) => bail!("{count} dumps or messages are damaged; {damage}"),
        (None, _) if totals.found == 0 => bail!(
            "no dump of a CQE or a WQE was found, and no line that reports a failed completion: \
             give the text as it was printed, and see --help for the programs that are known"
        ),
        (None, _) => Ok(()),
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

#[derive(Default)]
struct Totals {
    found: u64,
    damaged: u64,
    first_damage: Option<Damage>,
}

/// Prints each dump as it ends, since the log may still be growing.
fn print_findings(args: &Args, totals: &mut Totals) -> Result<()> {
    let path = args.file.as_deref().filter(|path| *path != Path::new("-"));
    let name = path.map_or("standard input".into(), Path::to_string_lossy);
    let unreadable = || format!("cannot read {name}");
    let input: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path).with_context(unreadable)?),
        None => Box::new(io::stdin().lock()),
    };
    if path.is_none() && io::stdin().is_terminal() {
        warn("Paste the log, and end it with Ctrl-D.");
    }
    for dump in Scanner::new(input) {
        match dump.with_context(unreadable)? {
            Ok(finding) => {
                totals.found += 1;
                print(match (args.json, totals.found) {
                    (true, 1) => format!("[\n  {}", finding.to_json()),
                    (true, _) => format!(",\n  {}", finding.to_json()),
                    (false, 1) => format!("{finding}\n"),
                    (false, _) => format!("\n{finding}\n"),
                })?;
            }
            Err(damage) => {
                totals.damaged += 1;
                totals.first_damage.get_or_insert(damage);
            }
        }
    }
    Ok(())
}
