//! Holds the instructions of the driver's paths to those in `budgets.txt`.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs;

use anyhow::{Context, Result, ensure};

use crate::callgrind::Count;
use crate::report::compiler;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/budgets.txt");
const HEADER: &str = "# Instructions for each message, format 1. `make budgets` writes this file.";
const TOLERANCE: f64 = 0.05;

pub(crate) fn render(counts: &[Count], compiler: &str) -> String {
    let lines: String = counts.iter().map(|(name, it)| format!("{name:<24}{it:>6.1}\n")).collect();
    format!("{HEADER}\n{compiler} on {ARCH}\n\n{lines}")
}

fn parse(file: &str) -> Option<(&str, BTreeMap<&str, f64>)> {
    let (compiler, lines) = file.strip_prefix(HEADER)?.trim_start().split_once('\n')?;
    let budgets = lines.trim().lines().map(|line| {
        let (name, budget) = line.rsplit_once(' ')?;
        Some((name.trim_end(), budget.parse().ok().filter(|budget: &f64| budget.is_normal())?))
    });
    Some((compiler, budgets.collect::<Option<_>>()?))
}

pub(crate) fn compare(file: &str, counts: &[Count], compiler: &str) -> Result<String> {
    let (taken_with, mut budgets) =
        parse(file).context("budgets.txt is malformed: write it again with `make budgets`")?;
    let (mut faults, mut notes) = (String::new(), String::new());
    for (name, count) in counts {
        match budgets.remove(&**name) {
            None => faults += &format!("\n  {name} has no budget"),
            Some(budget) if *count > budget * (1.0 + TOLERANCE) => {
                faults += &format!("\n  {name} takes {count:.1}, and its budget is {budget}");
            }
            Some(budget) if *count < budget * (1.0 - TOLERANCE) => {
                notes += &format!("{name} takes {count:.1} of {budget}: run `make budgets`\n");
            }
            Some(_) => {}
        }
    }
    budgets.keys().for_each(|name| faults += &format!("\n  {name} was not counted"));
    ensure!(
        faults.is_empty(),
        "the instruction budgets are not kept:{faults}\n\
         Counts depend on the compiler: the budgets are from {taken_with}, and this is {compiler} on {ARCH}.\n\
         If the change is meant, or is the compiler's, run `make budgets` and commit the result."
    );
    Ok(format!("{notes}{} cases are within their instruction budgets\n", counts.len()))
}

pub(crate) fn check(counts: &[Count]) -> Result<String> {
    compare(&fs::read_to_string(FILE).context(FILE)?, counts, &compiler())
}

pub(crate) fn write(counts: &[Count]) -> Result<String> {
    fs::write(FILE, render(counts, &compiler())).context(FILE)?;
    Ok(format!("wrote {FILE}\n"))
}
