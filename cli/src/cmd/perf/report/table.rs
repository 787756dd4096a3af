//! The text on standard output. The columns and their headings are perftest's, which scripts parse.

use std::fmt::Display;

use anyhow::Result;
use mlx5_emulator::is_emulated;

use super::run::{EMULATED, Run, title};
use crate::cmd::perf::args::Figure;
use crate::cmd::perf::dest::Dest;
use crate::cmd::perf::plan::Plan;
use crate::cmd::perf::stats::{Bandwidth, Latency, Row, Stats};
use crate::common::output::warn;

const WIDTH: usize = 87;

pub(in super::super) struct Table<'a>(pub(crate) &'a Plan<'a>);

impl Table<'_> {
    /// Whether `--json` or `--output` takes the table's place.
    fn is_hidden(&self) -> bool {
        self.0.args.output.json || self.0.args.output.figure.is_some()
    }

    fn line(&self, text: impl Display) -> Result<()> {
        if self.is_hidden() { Ok(()) } else { say!("{text}") }
    }

    fn rule(&self) -> Result<()> {
        self.line("-".repeat(WIDTH))
    }

    /// Prints a line that the user needs even without the table, and then to standard error.
    pub(crate) fn note(&self, text: impl Display) -> Result<()> {
        if self.is_hidden() {
            warn(&text);
        }
        self.line(text)
    }

    pub(crate) fn banner(&self, run: &Run) -> Result<()> {
        self.rule()?;
        self.line(format_args!("{:20}{}", "", title(self.0)))?;
        let first = [("Device", &run.settings.path), ("Peer", &run.peer)];
        let first = first.map(|(label, text)| (label, text.as_str().into(), ""));
        for (label, value, suffix) in first.into_iter().chain(run.labelled(self.0)) {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            self.line(format_args!(" {label:16}: {value}{suffix}"))?;
        }
        self.rule()
    }

    pub(crate) fn addresses(&self, ours: &[Dest], theirs: &[Dest]) -> Result<()> {
        ours.iter().try_for_each(|dest| self.line(format_args!(" local address: {dest}")))?;
        theirs.iter().try_for_each(|dest| self.line(format_args!(" remote address: {dest}")))
    }

    pub(crate) fn heading(&self) -> Result<()> {
        let (plan, unit) = (self.0, self.0.unit.name());
        let time = plan.time_unit.0;
        let cpu = if plan.args.output.cpu_util { "    CPU_Util[%]" } else { "" };
        self.rule()?;
        if !plan.is_latency {
            self.line(format_args!(
                " #bytes     #iterations    BW peak[{unit}]    BW average[{unit}]   MsgRate[Mpps]{cpu}"
            ))
        } else if !plan.posts() {
            self.note(" Only the client has figures in this test.")
        } else if plan.iters.is_none() {
            self.line(format_args!(
                " #bytes        #iterations       t_avg[{time}]    tps average{cpu}"
            ))
        } else {
            self.line(format_args!(
                " #bytes #iterations    t_min[{time}]    t_max[{time}]  t_typical[{time}]    t_avg[{time}]    \
                 t_stdev[{time}]   99% percentile[{time}]   99.9% percentile[{time}]",
            ))
        }
    }

    pub(crate) fn row(&self, Row { size, iterations, stats, cpu_util }: &Row) -> Result<()> {
        if let Some(figure) = self.0.args.output.figure {
            let value = match stats {
                Stats::Bandwidth { mpps, .. } if figure == Figure::MessageRate => mpps,
                Stats::Bandwidth { average, .. } => average,
                Stats::Latency(Latency { t_avg, .. }) | Stats::TimedLatency { t_avg, .. } => t_avg,
            };
            return say!("{value:.6}");
        }
        let columns = match stats {
            Stats::Bandwidth { peak, average, mpps } => {
                let (digits, unit) = (digits(*average), self.0.unit.name().len());
                let (peak_width, average_width) = (unit + 12, unit + 14);
                format!(
                    " {size:<10} {iterations:<14} {peak:<peak_width$.digits$} \
                     {average:<average_width$.digits$} {mpps:.6}"
                )
            }
            Stats::Latency(row @ Latency { t_min, t_max, t_typical, t_avg, t_stdev, .. }) => {
                format!(
                    " {size:<7} {iterations:<13} {t_min:<14.2} {t_max:<12.2} {t_typical:<18.2} \
                 {t_avg:<14.2} {t_stdev:<15.2} {:<22.2} {:.2}",
                    row.percentile_99, row.percentile_99_9
                )
            }
            Stats::TimedLatency { t_avg, tps_average } => {
                format!(" {size:<13} {iterations:<17} {t_avg:<14.2} {tps_average:.2}")
            }
        };
        let cpu = cpu_util.map(|load| format!("         {load:.2}")).unwrap_or_default();
        self.line(format_args!("{columns}{cpu}"))
    }

    /// Prints the two parts of a bidirectional run.
    pub(crate) fn directions(&self, directions: [Bandwidth; 2]) -> Result<()> {
        for (end, bandwidth) in ["Local", "Remote"].into_iter().zip(directions) {
            self.rule()?;
            self.line(format_args!(" {end} results:"))?;
            self.heading()?;
            self.row(&bandwidth.row(self.0.unit))?;
        }
        Ok(())
    }

    /// Prints the list of `-H` or `-U`, and then the heading again.
    pub(crate) fn samples(&self, times: impl Iterator<Item = f64>) -> Result<()> {
        self.line(format_args!("#, {}", self.0.time_unit.0))?;
        (1_u64..)
            .zip(times)
            .try_for_each(|(number, time)| self.line(format_args!("{number}, {time}")))?;
        self.heading()
    }

    pub(crate) fn losses(&self, size: usize, sent: u64, received: u64) -> Result<()> {
        match sent.saturating_sub(received) {
            0 => Ok(()),
            lost => self.note(format_args!(
                " Lost {lost} of {sent} messages of {size} bytes: UC and UD resend nothing, so try a larger -r."
            )),
        }
    }

    pub(crate) fn footer(&self, rows: &[Row]) -> Result<()> {
        self.rule()?;
        if rows.is_empty() { Ok(()) } else { self.emulated() }
    }

    /// Says so if the figures are the emulator's. The JSON has a key for that.
    pub(crate) fn emulated(&self) -> Result<()> {
        match is_emulated() && !self.0.args.output.json {
            true => self.note(format_args!(" {EMULATED}")),
            false => Ok(()),
        }
    }

    /// Prints a direct run beside one through verbs, if that is what `runs` are.
    pub(crate) fn comparison(&self, runs: &[Run]) -> Result<()> {
        let [direct, verbs] = runs else { return Ok(()) };
        let Some(first) =
            direct.rows.first().filter(|_| direct.settings.backend != verbs.settings.backend)
        else {
            return Ok(());
        };
        self.rule()?;
        self.line(format_args!(" Direct beside verbs, in {}", first.summary(self.0.unit).0))?;
        self.line(" #bytes     direct         verbs          speed-up")?;
        for (ours, theirs) in direct.rows.iter().zip(&verbs.rows) {
            let [direct, verbs] = [ours, theirs].map(|row| row.summary(self.0.unit).1);
            let ratio = if self.0.is_latency { verbs / direct } else { direct / verbs };
            let (size, digits) = (ours.size, digits(direct.min(verbs)));
            self.line(format_args!(
                " {size:<10} {direct:<14.digits$} {verbs:<14.digits$} {ratio:.2}"
            ))?;
        }
        self.footer(&direct.rows)
    }
}

/// Returns enough decimals to tell a small figure from zero.
fn digits(figure: f64) -> usize {
    if figure < 0.1 { 6 } else { 2 }
}
