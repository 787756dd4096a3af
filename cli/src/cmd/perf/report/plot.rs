//! The SVG of `--plot`: a sweep over sizes, a latency distribution, or else a bar for each run.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::run::{EMULATED, Run, title};
use crate::cmd::perf::args::name;
use crate::cmd::perf::plan::Plan;
use crate::cmd::perf::stats::Stats;

const SIZE: (u32, u32) = (880, 540);
const FONT: &str = "sans-serif";
/// Blue and orange, which most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];
const GREY: RGBColor = RGBColor(90, 90, 90);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// x is the logarithm of the size.
    Sweep,
    /// x is the number of nines in the percentile.
    Distribution,
    /// x is the number of the run.
    Bars,
}

struct Plot<'a> {
    plan: &'a Plan<'a>,
    runs: &'a [Run],
    kind: Kind,
    /// The points of each run.
    series: Vec<Vec<(f64, f64)>>,
}

/// Returns the SVG. Each run must have a row.
pub(super) fn draw(plan: &Plan, runs: &[Run]) -> Result<String> {
    let kind = match runs[0].rows[0].stats {
        _ if runs[0].rows.len() > 1 => Kind::Sweep,
        Stats::Latency(_) => Kind::Distribution,
        _ => Kind::Bars,
    };
    let points = |(index, Run { rows, .. }): (usize, &Run)| match (kind, &rows[0].stats) {
        (Kind::Distribution, Stats::Latency(latency)) => latency.distribution.clone(),
        (Kind::Sweep, _) => {
            rows.iter().map(|row| ((row.size as f64).log2(), row.summary(plan.unit).1)).collect()
        }
        _ => vec![(index as f64, rows[0].summary(plan.unit).1)],
    };
    let plot = Plot { plan, runs, kind, series: runs.iter().enumerate().map(points).collect() };

    let Range { start: low, end: high } = plot.extent(|(_, y)| y);
    let mut svg = String::new();
    if plan.is_latency && kind != Kind::Bars {
        // The axis spans whole decades, so that it always has labels.
        let [low, high] = [low.max(1e-3).log10().floor(), high.max(1e-3).log10().floor() + 1.0];
        plot.render(&mut svg, (10_f64.powf(low)..10_f64.powf(high)).log_scale())?;
    } else {
        plot.render(&mut svg, 0.0..1.25 * high.max(1e-6))?;
    }
    Ok(svg)
}

impl Plot<'_> {
    fn extent(&self, of: fn((f64, f64)) -> f64) -> Range<f64> {
        let values = self.series.iter().flatten().map(|&point| of(point));
        values.fold(f64::MAX..f64::MIN, |range, value| range.start.min(value)..range.end.max(value))
    }

    fn render<Y>(&self, svg: &mut String, y: Y) -> Result<()>
    where
        Y: AsRangedCoord<Value = f64>,
        Y::CoordDescType: ValueFormatter<f64>,
    {
        let (plan, Run { settings, peer, rows }) = (self.plan, &self.runs[0]);
        let title = match self.kind {
            Kind::Sweep => title(plan),
            _ => format!("{}, {} bytes", title(plan), rows[0].size),
        };
        let (device, connection, mtu) =
            (&settings.device, name(plan.args.run.connection), settings.mtu);
        let caveat = if mlx5_emulator::is_emulated() { EMULATED } else { "" };
        let subtitle = format!("{device}, {connection}, MTU {mtu}, against {peer}. {caveat}");
        let y_name = match self.kind {
            Kind::Distribution => "latency [usec]".into(),
            _ => rows[0].summary(plan.unit).0.replace('[', " ["),
        };
        let x = self.extent(|(x, _)| x);
        let (x, x_name, x_labels, x_label): (_, _, _, fn(&f64) -> String) = match self.kind {
            Kind::Sweep => (x.start - 0.5..x.end + 0.5, "message size [bytes]", 13, size_label),
            Kind::Distribution => {
                (0.0..x.end.ceil(), "percentile", x.end.ceil() as usize + 1, percentile_label)
            }
            Kind::Bars => (-1.0..x.end + 1.0, "", 0, |_| String::new()),
        };
        let root = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        root.fill(&WHITE)?;
        let area = root.margin(14, 10, 10, 30).titled(&title, (FONT, 24))?;
        let area = area.titled(&subtitle, (FONT, 15).into_font().color(&GREY))?;
        let mut chart = ChartBuilder::on(&area)
            .margin_top(10)
            .x_label_area_size(48)
            .y_label_area_size(76)
            .build_cartesian_2d(x, y)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.12))
            .label_style((FONT, 16))
            .x_desc(x_name)
            .x_labels(x_labels)
            .x_label_formatter(&x_label)
            .y_desc(y_name)
            .y_label_formatter(&|&y| figure_label(y))
            .draw()?;
        for ((run, points), colour) in self.runs.iter().zip(&self.series).zip(COLOURS) {
            let drawn = match self.kind {
                Kind::Bars => chart.draw_series(points.iter().map(|&(x, y)| {
                    Rectangle::new([(x - 0.35, 0.0), (x + 0.35, y)], colour.filled())
                })),
                kind => chart.draw_series(
                    LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2))
                        .point_size(if kind == Kind::Sweep { 3 } else { 0 }),
                ),
            };
            drawn?.label(run.settings.backend.to_string()).legend(move |(x, y)| {
                Rectangle::new([(x, y - 5), (x + 18, y + 5)], colour.filled())
            });
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .background_style(WHITE)
            .border_style(GREY)
            .label_font((FONT, 16))
            .draw()?;
        Ok(root.present()?)
    }
}

fn size_label(&power: &f64) -> String {
    let power = power.round() as u32;
    format!("{}{}", 1 << (power % 10), ["", "K", "M", "G"][power as usize / 10])
}

fn percentile_label(&nines: &f64) -> String {
    let digits = (nines - 2.0).max(0.0).round() as usize;
    format!("{:.digits$}", 100.0 - 100.0 * 0.1_f64.powf(nines))
}

/// Rounds away the error that the axis's arithmetic leaves in the last digits.
fn figure_label(figure: f64) -> String {
    ((figure * 1e9).round() / 1e9).to_string()
}
