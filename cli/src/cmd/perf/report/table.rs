//! The text on standard output. The columns and their headings are perftest's, which scripts read.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use mlx5_emulator::is_emulated;

use super::{EMULATED, Run, title};
use crate::cmd::perf::args::name;
use crate::cmd::perf::figures::{Row, Unit};
use crate::cmd::perf::key::Key;
use crate::cmd::perf::plan::Plan;

const WIDTH: usize = 87;

pub(in crate::cmd::perf) struct Table<'a> {
    plan: &'a Plan<'a>,
    pub(in crate::cmd::perf) unit: Unit,
}

impl<'a> Table<'a> {
    pub(in crate::cmd::perf) fn new(plan: &'a Plan) -> Self {
        let unit = if plan.args.output.report_gbits { Unit::Gigabits } else { Unit::Mebibytes };
        Self { plan, unit }
    }

    fn line(&self, text: impl Display) -> Result<()> {
        if self.plan.args.output.json { Ok(()) } else { say!("{text}") }
    }

    fn rule(&self) -> Result<()> {
        self.line("-".repeat(WIDTH))
    }

    /// A line that is needed even with `--json`, and then goes to standard error.
    pub(in crate::cmd::perf) fn note(&self, text: impl Display) -> Result<()> {
        if self.plan.args.output.json {
            // The JSON is still worth having without it.
            let _ = writeln!(io::stderr(), "{text}");
        }
        self.line(text)
    }

    pub(in crate::cmd::perf) fn banner(&self, run: &Run) -> Result<()> {
        let (plan, settings, fetches) = (self.plan, run.settings, self.plan.verb.fetches());
        self.rule()?;
        self.line(format_args!("{:20}{}", "", title(plan).join(" ")))?;
        let shared = if plan.args.queues.use_srq { ", shared" } else { "" };
        for (label, value) in [
            ("Device", Some(run.path.clone())),
            ("Peer", Some(run.peer.clone())),
            ("Number of qps", Some(plan.qps.to_string())),
            ("Connection type", Some(name(plan.args.run.connection))),
            ("TX depth", plan.posts().then(|| plan.tx_depth.to_string())),
            ("RX depth", plan.receives().then(|| format!("{}{shared}", settings.rx_depth))),
            ("Post List", (plan.post_list > 1).then(|| plan.post_list.to_string())),
            ("CQ Moderation", (!plan.is_latency).then(|| plan.cq_mod.to_string())),
            ("Mtu", Some(format!("{}[B]", settings.mtu.bytes()))),
            ("Link type", Some(run.link_type().into())),
            ("GID index", settings.gid_index.map(|index| index.to_string())),
            ("Max inline data", (!fetches).then(|| format!("{}[B]", settings.max_inline))),
            ("Outstand reads", fetches.then(|| settings.reads.to_string())),
        ] {
            value.map_or(Ok(()), |value| self.line(format_args!(" {label:16}: {value}")))?;
        }
        self.rule()
    }

    pub(in crate::cmd::perf) fn addresses(&self, ours: &[Key], theirs: &[Key]) -> Result<()> {
        ours.iter().try_for_each(|key| self.line(format_args!(" local address: {key}")))?;
        theirs.iter().try_for_each(|key| self.line(format_args!(" remote address: {key}")))
    }

    pub(in crate::cmd::perf) fn heading(&self) -> Result<()> {
        let (plan, unit) = (self.plan, self.unit.name());
        self.rule()?;
        if !plan.is_latency {
            self.line(format_args!(
                " #bytes     #iterations    BW peak[{unit}]    BW average[{unit}]   MsgRate[Mpps]"
            ))
        } else if !plan.posts() {
            self.note(" Only the client has figures in this test.")
        } else if plan.messages().is_none() {
            self.line(" #bytes        #iterations       t_avg[usec]    tps average")
        } else {
            self.line(
                " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    \
                 t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]",
            )
        }
    }

    pub(in crate::cmd::perf) fn row(&self, row: &Row) -> Result<()> {
        self.line(match row {
            Row::Bandwidth(row) => {
                let [peak, average] = [row.peak, row.rate].map(|rate| self.unit.of(rate, row.size));
                let (digits, unit) = (digits(average), self.unit.name().len());
                let (peak_width, average_width) = (unit + 12, unit + 14);
                format!(
                    " {:<10} {:<14} {peak:<peak_width$.digits$} {average:<average_width$.digits$} {:.6}",
                    row.size,
                    row.iterations,
                    row.rate / 1e6
                )
            }
            Row::Latency(row) => format!(
                " {:<7} {:<13} {:<14.2} {:<12.2} {:<18.2} {:<14.2} {:<15.2} {:<22.2} {:.2}",
                row.size, row.iterations, row.min, row.max, row.typical, row.average, row.deviation, row.p99, row.p99_9
            ),
            Row::TimedLatency(row) => {
                format!(" {:<13} {:<17} {:<14.2} {:.2}", row.size, row.iterations, row.average, row.rate)
            }
        })
    }

    /// The list of `-H` and `-U`. The heading is repeated after it.
    pub(in crate::cmd::perf) fn samples(&self, times: impl Iterator<Item = f64>) -> Result<()> {
        self.line("#, usec")?;
        (1_u64..)
            .zip(times)
            .try_for_each(|(number, time)| self.line(format_args!("{number}, {time}")))?;
        self.heading()
    }

    pub(in crate::cmd::perf) fn losses(&self, size: usize, sent: u64, received: u64) -> Result<()> {
        match sent.saturating_sub(received) {
            0 => Ok(()),
            lost => self.note(format_args!(
                " Lost {lost} of {sent} messages of {size} bytes: UC and UD resend nothing, so try a larger -r."
            )),
        }
    }

    pub(in crate::cmd::perf) fn footer(&self, rows: &[Row]) -> Result<()> {
        self.rule()?;
        if is_emulated() && !rows.is_empty() {
            self.line(format_args!(" {EMULATED}"))?;
        }
        Ok(())
    }

    /// Sets a direct run beside one through verbs, if that is what `runs` are.
    pub(in crate::cmd::perf) fn comparison(&self, runs: &[Run]) -> Result<()> {
        let [direct, verbs] = runs else { return Ok(()) };
        let Some(first) = direct.rows.first().filter(|_| direct.backend != verbs.backend) else {
            return Ok(());
        };
        self.rule()?;
        self.line(format_args!(" Direct beside verbs, in {}", first.headline(self.unit).0))?;
        self.line(" #bytes     direct         verbs          speed-up")?;
        for (ours, theirs) in direct.rows.iter().zip(&verbs.rows) {
            let [direct, verbs] = [ours, theirs].map(|row| row.headline(self.unit).1);
            let ratio = if self.plan.is_latency { verbs / direct } else { direct / verbs };
            let (size, digits) = (ours.size(), digits(direct.min(verbs)));
            self.line(format_args!(
                " {size:<10} {direct:<14.digits$} {verbs:<14.digits$} {ratio:.2}"
            ))?;
        }
        self.footer(&direct.rows)
    }
}

/// Enough to tell a small figure from nothing.
fn digits(figure: f64) -> usize {
    if figure < 0.1 { 6 } else { 2 }
}
