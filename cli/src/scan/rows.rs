//! The rows of a hex dump: four 32-bit words, or an offset and 16 bytes.

use mlx5_hwdefs::{CQE_BYTES, DS_BYTES};

use super::source::Source;

/// Sixteen bytes of a dump.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    pub(super) bytes: [u8; DS_BYTES],
    pub(super) offset: Option<usize>,
    /// The number of adjacent hex fields on the line, including any in the prefix.
    pub(super) fields: usize,
    /// Whether a word stands before the offset. No driver puts one there, but a log's prefix may.
    pub(super) has_title: bool,
}

impl Row {
    /// Whether this row of `source` may belong to what `other` printed. A title must be part of
    /// both prefixes, or it names some other dump.
    pub(super) fn may_follow(&self, source: &Source, other: &Source) -> bool {
        !self.has_title || source.ends_like(other)
    }
}

/// Hex fields of one width, with only blanks between them.
struct Run {
    width: usize,
    /// The offset of each field.
    starts: Vec<usize>,
}

/// Returns the offset of a line's first row, and its rows.
pub(super) fn rows(line: &str) -> Option<(usize, Vec<Row>)> {
    let run = runs(line).into_iter().rfind(|run| run.starts.len() * run.width >= 2 * DS_BYTES)?;
    let (fields, in_row) = (run.starts.len(), 2 * DS_BYTES / run.width);
    let label = offset_label(&line[..run.starts[0]]).filter(|_| run.width == 2);
    let in_cqe = in_row * CQE_BYTES / DS_BYTES;
    let starts = match label {
        Some(_) => &run.starts[..in_row],
        // A web page may have joined a CQE's four rows.
        None if fields >= in_cqe => &run.starts[fields - in_cqe..],
        None => &run.starts[fields - in_row..],
    };
    let has_title = label.is_some_and(|(at, _)| ends_in_title(&line[..at]));
    let rows = starts.chunks(in_row).map(|row| {
        let digits: String = row.iter().map(|&at| &line[at..at + run.width]).collect();
        let bytes = u128::from_str_radix(&digits, 16).ok()?.to_be_bytes();
        let offset = label.map(|(_, offset)| offset);
        Some(Row {
            bytes,
            offset,
            fields: if label.is_some() { in_row } else { fields },
            has_title,
        })
    });
    Some((label.map_or(starts[0], |(at, _)| at), rows.collect::<Option<_>>()?))
}

/// Returns the runs of bytes and of 32-bit words in `line`.
fn runs(line: &str) -> Vec<Run> {
    let (mut runs, mut at, mut joined) = (Vec::<Run>::new(), 0, false);
    let alike = |a: &u8, b: &u8| a.is_ascii_alphanumeric() == b.is_ascii_alphanumeric();
    for piece in line.as_bytes().chunk_by(alike) {
        if matches!(piece.len(), 2 | 8) && piece.iter().all(u8::is_ascii_hexdigit) {
            match runs.last_mut() {
                Some(run) if joined && run.width == piece.len() => run.starts.push(at),
                _ => runs.push(Run { width: piece.len(), starts: vec![at] }),
            }
            joined = true;
        } else {
            joined &= piece.iter().all(u8::is_ascii_whitespace);
        }
        at += piece.len();
    }
    runs
}

/// Returns the offset and value of a label such as `00000030:` at the end of `before`.
fn offset_label(before: &str) -> Option<(usize, usize)> {
    let before = before.trim_end().strip_suffix(':')?;
    let at = before.len().checked_sub(8)?;
    let offset = usize::from_str_radix(&before[at..], 16).ok()?;
    (offset % DS_BYTES == 0).then_some((at, offset))
}

/// Whether `before` ends in a word that may say what is dumped, as "skb headroom:" does.
fn ends_in_title(before: &str) -> bool {
    let word = before.trim_end_matches([' ', ':']).rsplit(' ').next().unwrap_or_default();
    word.len() > 1
        && word.starts_with(|c: char| c.is_ascii_alphabetic())
        && word.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_-".contains(&byte))
        && !["cqe_dump", "kernel", "stdout", "stderr"].contains(&word)
}

/// The end of a row that a wrapped line has lost.
pub(super) struct Rest {
    width: usize,
    fields: usize,
}

impl Rest {
    /// Returns `None` unless `line` ends in the first part of a row.
    pub(super) fn of(line: &str) -> Option<Self> {
        if offset_label(line).is_some() {
            return Some(Self { width: 2, fields: DS_BYTES });
        }
        let Run { width, starts } = runs(line).pop()?;
        let is_last = starts.last()? + width == line.len();
        let is_row = width == 8 || offset_label(&line[..starts[0]]).is_some();
        let fields = (2 * DS_BYTES / width).checked_sub(starts.len())?;
        (is_last && is_row).then_some(Self { width, fields })
    }

    /// Whether `line` is this rest, or a part of it. DPDK's column of text may follow.
    pub(super) fn starts_with(&self, line: &str) -> bool {
        let fields = line.split(' ').take_while(|field| *field != "|");
        let is_hex = |field: &str| {
            field.len() == self.width && field.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        (1..=self.fields).contains(&fields.clone().count()) && fields.clone().all(is_hex)
    }
}
