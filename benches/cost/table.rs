//! The figures as Markdown tables, aligned so that they read well on a terminal too.

use super::figures::{Figure, Row, rows};
use super::path::PATHS;

/// The first line is the heading. Columns that are empty below it are left out.
pub(super) fn markdown(lines: &[Vec<String>]) -> String {
    let cells = |column: usize| lines.iter().map(move |line| line[column].chars().count());
    let columns: Vec<_> = (0..lines[0].len())
        .filter(|&column| cells(column).skip(1).any(|width| width > 0))
        .map(|column| (column, cells(column).max().unwrap_or(0)))
        .collect();
    let line = |cell: &dyn Fn(usize, usize) -> String| {
        columns
            .iter()
            .map(|&(column, width)| format!("| {} ", cell(column, width)))
            .collect::<String>()
            + "|\n"
    };
    let mut text: Vec<_> = (lines.iter())
        .map(|cells| {
            line(&|column, width| match column {
                0 => format!("{:<width$}", cells[0]),
                _ => format!("{:>width$}", cells[column]),
            })
        })
        .collect();
    text.insert(
        1,
        line(&|column, width| "-".repeat(width - 1) + if column == 0 { "-" } else { ":" }),
    );
    text.concat()
}

/// One column for each path, and one for what `speedup` gives. It is `None` if no path has a value.
fn by_path(
    figures: &[Figure],
    unit: &str,
    value: impl Fn(&Figure) -> Option<String>,
    speedup: impl Fn(&Row) -> Option<f64>,
) -> Option<String> {
    figures.iter().find_map(&value)?;
    let paths = [PATHS, &["ucx"]].concat();
    let heading = [&[unit], &paths[..], &["speedup"]].concat();
    let mut lines = vec![heading.into_iter().map(String::from).collect()];
    for row in rows(figures) {
        let name = Some(format!("`{}`", row.case));
        let values = paths.iter().map(|path| row.path(path).and_then(&value));
        let speedup = speedup(&row).map(|speedup| format!("{speedup:.1}"));
        let cells = [name].into_iter().chain(values).chain([speedup]);
        lines.push(cells.map(Option::unwrap_or_default).collect());
    }
    Some(markdown(&lines))
}

fn bookkeeping(figures: &[Figure]) -> Option<String> {
    let mut lines = vec![["Bytes of bookkeeping", "per QP", "per WQE"].map(String::from).to_vec()];
    for figure in figures {
        if let Some(bytes) = figure.bookkeeping {
            let name =
                if figure.path == "direct" { "direct, libmlx5's included" } else { "libmlx5" };
            lines.push(vec![
                name.into(),
                bytes.bytes_per_qp.to_string(),
                bytes.bytes_per_wqe.to_string(),
            ]);
        }
    }
    (lines.len() > 1).then(|| markdown(&lines))
}

pub(super) fn tables(figures: &[Figure]) -> String {
    let Some(Figure { device, cpu, software, .. }) = figures.first() else { return String::new() };
    let heading = format!("CPU cost of one message on {cpu}, with {software}.\n{device}\n");
    let fastest = |figure: &Figure| Some(format!("{:.2}", figure.ns));
    let spread =
        |figure: &Figure| Some(format!("{:.1} / {:.1}", figure.ns_median?, figure.ns_p99?));
    let instructions = |figure: &Figure| Some(format!("{:.1}", figure.instructions?));
    let parts = [
        Some(heading),
        by_path(figures, "Fastest turn, ns", fastest, |row| row.speedup()),
        by_path(figures, "Median / 99th, ns", spread, |_| None),
        by_path(figures, "Instructions", instructions, |_| None),
        bookkeeping(figures),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
