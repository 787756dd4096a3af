//! The main times as a bar chart. It has no background, and its colours suit a light or a dark page.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

use crate::device::Device;
use crate::report::Report;

const INK: RGBColor = RGBColor(0x76, 0x7f, 0x8a);

/// From the bottom up.
const CASES: [(&str, &str); 10] = [
    ("tag_rc", "Whole tagged message (UCX)"),
    ("am_rc", "Whole active message (UCX)"),
    ("poll_receive", "Poll a receive"),
    ("poll16", "Poll a send, 16 at a time"),
    ("send_pointer", "Send by pointer"),
    ("post_batch16", "Write 8 bytes, 16 to a doorbell"),
    ("post_ring", "Write 8 bytes inline, and ring"),
    ("rpc_ud16", "Whole RPC, UD, 16 at a time"),
    ("rpc_srq1", "Whole RPC, SRQ, one at a time"),
    ("rpc_srq16", "Whole RPC, SRQ, 16 at a time"),
];

/// Each has a path, or else is the best baseline.
const SERIES: [(Option<&str>, &str, RGBColor); 4] = [
    (Some("raw"), "raw Rust", RGBColor(0x2d, 0xa4, 0x4e)),
    (Some("c"), "C interface", RGBColor(0xa3, 0x71, 0xf7)),
    (Some("direct"), "safe Rust", RGBColor(0x2f, 0x81, 0xf7)),
    (None, "libmlx5 at its best, or UCX", RGBColor(0x9a, 0xa3, 0xad)),
];

pub(crate) fn draw(report: &Report, file: &Path) -> Result<()> {
    let ns = |case, path: Option<&str>| {
        path.map_or(report.baseline(case), |path| Some(report.get(case, path)?.ns))
    };
    let times = CASES.iter().flat_map(|(case, _)| SERIES.map(|(path, ..)| ns(case, path)));
    let longest = times.flatten().reduce(f64::max).context("the run has no case of the chart")?;
    let place = if report.0[0].device == Device::Card { "on a card" } else { "on the emulator" };
    let (area, font) =
        (SVGBackend::new(file, (860, 560)).into_drawing_area(), ("sans-serif", 17, &INK));
    let mut chart = ChartBuilder::on(&area)
        .caption("CPU time for one message. Shorter is better.", ("sans-serif", 22, &INK))
        .x_label_area_size(45)
        .y_label_area_size(235)
        .build_cartesian_2d(0.0..1.05 * longest, -0.5..CASES.len() as f64 - 0.5)?;
    (chart.configure_mesh().disable_mesh().axis_style(INK).label_style(font))
        .x_desc(format!("Nanoseconds {place}. This is not wire latency."))
        .y_labels(CASES.len() + 1)
        .y_label_formatter(&|&row| CASES[row as usize].1.into())
        .draw()?;
    for (nth, (path, label, colour)) in SERIES.into_iter().enumerate() {
        let bars = CASES.iter().enumerate().filter_map(|(row, (case, _))| {
            let top = row as f64 + 0.4 - 0.2 * nth as f64;
            Some(Rectangle::new([(0.0, top), (ns(case, path)?, top - 0.18)], colour.filled()))
        });
        let key = move |(x, y)| Rectangle::new([(x, y - 4), (x + 16, y + 4)], colour.filled());
        chart.draw_series(bars)?.label(label).legend(key);
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::MiddleRight)
        .label_font(font)
        .draw()?;
    Ok(area.present()?)
}
