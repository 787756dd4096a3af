//! The SVG of `--plot`: a sweep over sizes, a latency distribution, or else a bar for each run.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::{EMULATED, Run, title};
use crate::cmd::perf::args::name;
use crate::cmd::perf::figures::{Row, Unit};
use crate::cmd::perf::plan::Plan;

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

struct Plot {
    kind: Kind,
    title: String,
    subtitle: String,
    y_name: String,
    series: Vec<(String, Vec<(f64, f64)>)>,
}

/// Each run must have a row.
pub(super) fn draw(plan: &Plan, unit: Unit, runs: &[Run]) -> Result<String> {
    let (run, first) = (&runs[0], &runs[0].rows[0]);
    let kind = match first {
        _ if run.rows.len() > 1 => Kind::Sweep,
        Row::Latency(_) => Kind::Distribution,
        _ => Kind::Bars,
    };
    let points = |index: usize, run: &Run| match (kind, &run.rows[0]) {
        (Kind::Distribution, Row::Latency(row)) => row.distribution.clone(),
        (Kind::Sweep, _) => {
            run.rows.iter().map(|row| ((row.size() as f64).log2(), row.headline(unit).1)).collect()
        }
        (_, row) => vec![(index as f64, row.headline(unit).1)],
    };
    let size =
        if kind == Kind::Sweep { String::new() } else { format!(", {} bytes", first.size()) };
    let caveat = if mlx5_emulator::is_emulated() { EMULATED } else { "" };
    let (connection, mtu) = (name(plan.args.run.connection), run.settings.mtu);
    let plot = Plot {
        kind,
        title: format!("{}{size}", title(plan).join(" ")),
        subtitle: format!(
            "{}, {connection}, MTU {mtu}, against {}. {caveat}",
            run.device, run.peer
        ),
        y_name: match kind {
            Kind::Distribution => "latency [usec]".into(),
            _ => first.headline(unit).0.replace('[', " ["),
        },
        series: runs
            .iter()
            .enumerate()
            .map(|(index, run)| (run.backend.to_string(), points(index, run)))
            .collect(),
    };

    let Range { start: low, end: high } = plot.extent(|(_, y)| y);
    let mut svg = String::new();
    if plan.is_latency && kind != Kind::Bars {
        // Whole decades, so that the axis always has labels.
        let [low, high] = [low.max(1e-3).log10().floor(), high.max(1e-3).log10().floor() + 1.0];
        plot.render(&mut svg, (10_f64.powf(low)..10_f64.powf(high)).log_scale())?;
    } else {
        plot.render(&mut svg, 0.0..1.25 * high.max(1e-6))?;
    }
    Ok(svg)
}

impl Plot {
    fn extent(&self, of: fn((f64, f64)) -> f64) -> Range<f64> {
        let values = self.series.iter().flat_map(|(_, points)| points).map(|&point| of(point));
        values.fold(f64::MAX..f64::MIN, |range, value| range.start.min(value)..range.end.max(value))
    }

    fn render<Y>(&self, svg: &mut String, y: Y) -> Result<()>
    where
        Y: AsRangedCoord<Value = f64>,
        Y::CoordDescType: ValueFormatter<f64>,
    {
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
        let area = root.margin(14, 10, 10, 30).titled(&self.title, (FONT, 24))?;
        let area = area.titled(&self.subtitle, (FONT, 15).into_font().color(&GREY))?;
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
            .y_desc(&self.y_name)
            .y_label_formatter(&|&y| figure_label(y))
            .draw()?;
        for ((name, points), colour) in self.series.iter().zip(COLOURS) {
            let drawn = match self.kind {
                Kind::Bars => chart.draw_series(points.iter().map(|&(x, y)| {
                    Rectangle::new([(x - 0.35, 0.0), (x + 0.35, y)], colour.filled())
                })),
                kind => chart.draw_series(
                    LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2))
                        .point_size(if kind == Kind::Sweep { 3 } else { 0 }),
                ),
            };
            drawn?.label(name).legend(move |(x, y)| {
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

/// Without the noise that an axis's arithmetic leaves in the last digits.
fn figure_label(figure: f64) -> String {
    ((figure * 1e9).round() / 1e9).to_string()
}
