//! Counting instructions: the benchmark runs itself again under callgrind, which collects only
//! inside [`counted`], and writes a profile at each call of [`dump`].

use std::hint::black_box;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::timing::MESSAGES_IN_SAMPLE;

const COUNTING_VAR: &str = "COST_UNDER_CALLGRIND";

/// A case and a path, as in `poll16 direct`, and the instructions for one message.
pub(crate) type Count = (String, f64);

pub(crate) fn is_counting() -> bool {
    env::var_os(COUNTING_VAR).is_some()
}

#[inline(never)]
pub(crate) fn counted(step: &mut dyn FnMut()) -> Duration {
    black_box(step)();
    Duration::ZERO
}

/// Tells the parent what the next profile is of. The first must be of one step that does nothing.
#[inline(never)]
pub(crate) fn dump(name: &str, calls: u32) {
    println!("{name} {calls}");
}

/// Runs the child. It has the same arguments, and so runs the same cases.
pub(crate) fn run() -> Result<Vec<Count>> {
    let folder = tempfile::tempdir()?;
    let out = folder.path().join("out").display().to_string();
    let child = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--vgdb=no", "--collect-atstart=no"])
        .arg(concat!("--toggle-collect=", module_path!(), "::counted"))
        .arg(concat!("--dump-after=", module_path!(), "::dump"))
        .arg(format!("--callgrind-out-file={out}"))
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(COUNTING_VAR, "1")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run valgrind: install it")?;
    ensure!(child.status.success(), "the run under callgrind failed: {}", child.status);
    let total = |part: usize| -> Result<f64> {
        let profile =
            fs::read_to_string(format!("{out}.{part}")).context("a profile is missing")?;
        let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
        Ok(total.context("a profile has no total")?.trim().parse()?)
    };
    let (overhead, dumps) = (total(1)?, String::from_utf8(child.stdout)?);
    let count = |(line, part): (&str, usize)| {
        let (name, calls) = line.rsplit_once(' ').context("the child printed a stray line")?;
        let instructions = total(part)? - overhead * calls.parse::<f64>()?;
        ensure!(instructions > 0.0, "callgrind counted nothing for {name}");
        Ok((name.into(), instructions / MESSAGES_IN_SAMPLE))
    };
    dumps.lines().zip(1..).skip(1).map(count).collect()
}
