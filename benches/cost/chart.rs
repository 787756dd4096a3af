//! The times as an SVG bar chart. It has no background, and its colours suit a light or a dark page.

use super::Device;
use super::figures::{Figure, Row, rows};

const INK: &str = "#767f8a";
const OURS: &str = "#2f81f7";
const RAW: &str = "#2da44e";
const C: &str = "#a371f7";
const RIVAL: &str = "#9aa3ad";
const FLOOR: &str = "#e3831c";

const WIDTH: f64 = 860.0;
/// Where the bars start and may end.
const LEFT: f64 = 240.0;
const RIGHT: f64 = WIDTH - 110.0;
const TOP: f64 = 88.0;
const BAR: f64 = 9.0;
/// From one bar of a case to the next, and between two cases.
const PITCH: f64 = BAR + 2.0;
const GAP: f64 = 6.0;

/// The cases that are drawn. The tables have all.
const LABELS: [(&str, &str); 23] = [
    ("rpc_ud16", "Whole RPC, UD, 16 at a time"),
    ("rpc_ud1", "Whole RPC, UD, one at a time"),
    ("rpc_srq16", "Whole RPC, SRQ, 16 at a time"),
    ("rpc_srq1", "Whole RPC, SRQ, one at a time"),
    ("post_ring", "Write 8 bytes inline, and ring"),
    ("post_batch16", "Write 8 bytes, 16 to a doorbell"),
    ("poll16", "Poll, 16 at a time"),
    ("inline64", "Write 64 bytes inline"),
    ("inline220", "Write 220 bytes inline"),
    ("send_pointer", "Send by pointer"),
    ("gather4", "Send 4 SGEs"),
    ("read", "Read"),
    ("fetch_add", "Fetch and add"),
    ("ud_send", "UD send"),
    ("dc_write", "DC write"),
    ("ethernet16", "Ethernet frame, 16 at a time"),
    ("pooled", "Pooled buffer, get to completion"),
    ("refill", "Refill a receive"),
    ("poll_receive", "Poll a receive"),
    ("poll_qps1000", "Poll, 1,000 QPs on the CQ"),
    ("am_rc", "Active message on RC (UCX)"),
    ("am_ud", "Active message on UD (UCX)"),
    ("tag_send", "Tagged send (UCX)"),
];

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {style}>{words}</text>\n")
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, fill: &str) -> String {
    format!(r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height}" fill="{fill}"/>"#)
        + "\n"
}

/// A case's bars, with their colours. One that has raw Rust shows all three of our interfaces.
fn times(row: &Row) -> Vec<(f64, &'static str)> {
    let (raw, c) = (row.path("raw"), row.path("raw").and(row.path("c")));
    let bars = [(row.ours(), OURS), (raw, RAW), (c, C), (row.rival(), RIVAL)];
    bars.into_iter().filter_map(|(figure, fill)| Some((figure?.ns, fill))).collect()
}

/// Gives `None` if the case lacks a side.
fn bars(row: &Row, label: &str, y: f64, scale: f64) -> Option<String> {
    let (speedup, times) = (row.speedup()?, times(row));
    let middle = y + times.len() as f64 * PITCH / 2.0 + 3.0;
    let mut svg = text(LEFT - 10.0, middle, r#"text-anchor="end""#, label);
    for (nth, (ns, fill)) in times.into_iter().enumerate() {
        let (y, ink) = (y + nth as f64 * PITCH, if fill == RIVAL { INK } else { fill });
        let style = format!(r#"font-size="11" fill="{ink}""#);
        svg += &rectangle(LEFT, y, ns * scale, BAR, fill);
        svg += &text(LEFT + ns * scale + 5.0, y + BAR - 0.5, &style, &format!("{ns:.1}"));
    }
    if let Some(floor) = row.path("floor") {
        svg += &rectangle(LEFT + floor.ns * scale - 1.0, y - 2.0, 2.0, BAR + 2.0, FLOOR);
    }
    let style = format!(r#"text-anchor="end" font-weight="bold" fill="{OURS}""#);
    Some(svg + &text(WIDTH - 10.0, middle, &style, &format!("{speedup:.1}×")))
}

pub(super) fn draw(figures: &[Figure]) -> String {
    let shown: Vec<_> = (LABELS.iter())
        .filter_map(|&(case, label)| Some((rows(figures).find(|row| row.case == case)?, label)))
        .collect();
    let all = shown.iter().flat_map(|(row, _)| times(row)).map(|(ns, _)| ns);
    let scale = (RIGHT - LEFT) / all.fold(1.0, f64::max);

    let title = "CPU time for one message, in nanoseconds. Shorter is better.";
    let place = match figures[0].device {
        Device::Card => "On a card",
        _ => "Emulated: the doorbell page is ordinary memory",
    };
    let mut svg = text(10.0, 22.0, r#"font-size="16" font-weight="bold""#, title);
    svg += &text(10.0, 42.0, "", &format!("{place}. Not wire latency. {}.", figures[0].cpu));
    for (x, width, fill, name) in [
        (10.0, 14.0, OURS, "mlx5-direct: safe Rust"),
        (180.0, 14.0, RAW, "raw Rust"),
        (275.0, 14.0, C, "C interface"),
        (380.0, 14.0, RIVAL, "libmlx5 at its best, or UCX"),
        (585.0, 2.0, FLOOR, "unchecked C"),
    ] {
        svg += &(rectangle(x, 62.0, width, BAR, fill) + &text(x + width + 6.0, 71.0, "", name));
    }
    svg += &text(WIDTH - 10.0, 71.0, r#"text-anchor="end""#, "speedup");
    let mut y = TOP;
    for (row, label) in &shown {
        if let Some(bars) = bars(row, label, y, scale) {
            svg += &bars;
            y += times(row).len() as f64 * PITCH + GAP;
        }
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {y}\" width=\"{WIDTH}\" \
         height=\"{y}\" font-family=\"Helvetica, Arial, sans-serif\" font-size=\"13\" fill=\"{INK}\">\n\
         <title>{title}</title>\n{svg}</svg>\n"
    )
}
