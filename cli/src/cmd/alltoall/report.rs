//! The matrix that rank 0 prints.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Args;
use crate::common::output::Json;

const JSON_FORMAT: u32 = 1;

/// One rank's results.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) links: BTreeSet<String>,
    /// In MB/s, to each rank.
    pub(super) rates: Vec<f64>,
    /// The wrong data that the rank has found. Ranks send rows to each other, so the name is fixed.
    pub(super) wrong: Vec<String>,
}

impl Row {
    /// The most errors that a rank reports. Later ones would only repeat them.
    pub(super) const MAX_WRONG: usize = 8;

    /// Returns the greatest length of a row as JSON.
    pub(super) fn max_len(ranks: usize) -> usize {
        32 * ranks + 256 * (Self::MAX_WRONG + 1)
    }
}

#[derive(Debug, Serialize)]
struct Pair {
    from: usize,
    to: usize,
    rate: f64,
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    ranks: usize,
    links: BTreeSet<String>,
    bytes: u32,
    rounds: u32,
    rates: Vec<Vec<f64>>,
    slowest: Option<Pair>,
    pub(super) errors: Vec<String>,
}

impl Report {
    pub(super) fn new(args: &Args, rows: Vec<Row>) -> Self {
        let pairs = rows.iter().enumerate().flat_map(|(from, row)| {
            row.rates.iter().enumerate().map(move |(to, &rate)| Pair { from, to, rate })
        });
        Self {
            ranks: rows.len(),
            links: rows.iter().flat_map(|row| row.links.clone()).collect(),
            bytes: args.bytes,
            rounds: args.rounds,
            slowest: pairs
                .filter(|pair| pair.from != pair.to)
                .min_by(|a, b| a.rate.total_cmp(&b.rate)),
            errors: rows.iter().flat_map(|row| row.wrong.clone()).collect(),
            rates: rows.into_iter().map(|row| row.rates).collect(),
        }
    }

    pub(super) fn print(&self, json: bool) -> Result<()> {
        if json {
            return say!("{}", serde_json::to_string(&Json::new(JSON_FORMAT, self))?);
        }
        let links = Vec::from_iter(self.links.clone()).join(" and ");
        let unit = if mlx5_emulator::is_emulated() { "emulated MB/s" } else { "MB/s" };
        say!("{} round(s) of {} bytes over {links}, in {unit}:", self.rounds, self.bytes)?;
        say!("from\\to{}", (0..self.ranks).map(|to| format!(" {to:>9}")).collect::<String>())?;
        for (from, row) in self.rates.iter().enumerate() {
            let rates: String = row.iter().map(|rate| format!(" {rate:>9.2}")).collect();
            say!("{from:>7}{rates}")?;
        }
        if let Some(Pair { from, to, rate }) = self.slowest {
            say!("slowest pair: rank {from} to rank {to}, at {rate:.2} {unit}")?;
        }
        match &self.errors[..] {
            [] => say!("every tagged message, strided put and atomic was right"),
            errors => errors.iter().try_for_each(|error| say!("WRONG: {error}")),
        }
    }
}
