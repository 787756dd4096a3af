//! The lines that libmlx5, the kernel, DPDK and UCX print.

use mlx5_hwdefs::{CQE_BYTES, DS_BYTES, Opcode, Syndrome, Transport};

use super::finding::Failure;
use super::source::Source;

/// What a heading announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subject {
    /// Rows with no heading, which may be anything.
    Unknown,
    ErrorCqe,
    Cqe,
    Wqe(Option<Transport>),
    /// DPDK dumps whole rings.
    CqRing,
    SendRing,
    /// A dump of something else, whose rows are not to be read.
    Other,
    /// The first of UCX's two lines.
    Ucx(Syndrome, u8),
}

/// Sixteen bytes of a dump.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    pub(super) bytes: [u8; DS_BYTES],
    pub(super) offset: Option<usize>,
    /// The number of adjacent hex fields on the line, including any in the prefix.
    pub(super) fields: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    /// A heading, with the dump's length if it states one.
    Heading(Subject, Option<usize>),
    Row(Row),
    /// The second of UCX's two lines. The syndromes are on the first, and are 0 here.
    UcxQp(Failure),
}

/// Passes each heading and row in `line` to `found`. The line is lower-case ASCII.
pub(super) fn read(line: &str, mut found: impl FnMut(Source, Form)) {
    let mut printer = None;
    if let Some((at, subject, len)) = heading(line) {
        let source = printer.insert(source_of_message(&line[..at]));
        found(source.clone(), Form::Heading(subject, len));
    }
    if let Some((at, qp)) = ucx_qp(line) {
        found(printer.unwrap_or_else(|| source_of_message(&line[..at])), Form::UcxQp(qp));
    } else if let Some((at, rows)) = rows(line) {
        let source = printer.unwrap_or_else(|| Source::new(&line[..at]));
        rows.into_iter().for_each(|row| found(source.clone(), Form::Row(row)));
    }
}

/// Returns a heading's source without the driver's name, which the rows do not repeat.
fn source_of_message(before: &str) -> Source {
    let names = ["ib_mlx5_log.c", "mlx5: ", "mlx5_core ", "infiniband ", "mlx5_warn", "mlx5 error"];
    let end = names.iter().filter_map(|name| before.rfind(name)).min();
    Source::new(&before[..end.unwrap_or(before.len())])
}

fn heading(line: &str) -> Option<(usize, Subject, Option<usize>)> {
    const PHRASES: [(&str, Subject); 7] = [
        // libmlx5
        ("got completion with error", Subject::ErrorCqe),
        ("dump cqe for cqn", Subject::Cqe),
        ("dump wqe at", Subject::Wqe(None)),
        // mlx5_ib, old and new
        ("dump error cqe", Subject::ErrorCqe),
        ("wc error: ", Subject::ErrorCqe),
        // mlx5e
        ("error cqe on cqn", Subject::ErrorCqe),
        ("wqe dump: wq size", Subject::Wqe(Some(Transport::Ethernet))),
    ];
    // NCCL and others report a failed `ibv_wc` in much the same words, with no dump.
    let is_drivers = |phrase, (before, after): (&str, &str)| match phrase {
        "got completion with error" => before.contains("mlx5: ") || after.trim() == ":",
        "wc error: " => after.contains(", message: "),
        _ => true,
    };
    for (phrase, subject) in PHRASES {
        if let Some((before, after)) = line.split_once(phrase)
            && is_drivers(phrase, (before, after))
        {
            return Some((before.len(), subject, number_after(after, "len: ", 10)));
        }
    }
    if let Some(at) = line.find("(synd 0x") {
        let syndrome = Syndrome(number_after(&line[at..], "synd 0x", 16)?);
        let vendor_syndrome = number_after(&line[at..], " vend 0x", 16)?;
        return Some((at, Subject::Ucx(syndrome, vendor_syndrome), None));
    }
    // rte_hexdump, whose title is free text
    let (title, rest) = line.split_at(line.find(" at [")?);
    let len = number_after(rest, "], len=", 10)?;
    let ends = |word| title.trim_end_matches([':', ' ']).ends_with(word);
    let subject = match len {
        _ if ends("cqe") && (len == CQE_BYTES || len == 2 * CQE_BYTES) => Subject::Cqe,
        _ if ends("cqe") || ends("error cq") => Subject::CqRing,
        _ if ends("wqe") => Subject::Wqe(Some(Transport::Ethernet)),
        _ if ends("error sq") => Subject::SendRing,
        _ => Subject::Other,
    };
    Some((title.len(), subject, Some(len)))
}

fn ucx_qp(line: &str) -> Option<(usize, Failure)> {
    const OPERATIONS: [(&str, Opcode); 9] = [
        ("nop", Opcode::NOP),
        ("send", Opcode::SEND),
        ("send_imm", Opcode::SEND_IMM),
        ("rdma_write", Opcode::RDMA_WRITE),
        ("rdma_read", Opcode::RDMA_READ),
        ("cswap", Opcode::ATOMIC_CS),
        ("fetch_add", Opcode::ATOMIC_FA),
        ("masked_cswap", Opcode::ATOMIC_MASKED_CS),
        ("masked_fetch_add", Opcode::ATOMIC_MASKED_FA),
    ];
    let (before, after) = line.split_once(" wqe[")?;
    let at = before.rfind("qp 0x")?;
    let (index, request) = after.split_once("]:")?;
    let request = request.split_once("opcode").map_or(request, |(_, name)| name);
    let name = request.split_whitespace().next().unwrap_or_default();
    let qp = Failure {
        syndrome: Syndrome(0),
        vendor_syndrome: 0,
        qpn: number_after(&before[at..], "qp 0x", 16)?,
        wqe_counter: index.parse().ok()?,
        is_responder: matches!(name, "recv" | "strides"),
        operation: OPERATIONS.iter().find(|(known, _)| *known == name).map(|(_, opcode)| *opcode),
    };
    Some((at, qp))
}

fn number_after<T: TryFrom<u64>>(text: &str, label: &str, radix: u32) -> Option<T> {
    let digits = text.split_once(label)?.1.split(|c: char| !c.is_digit(radix)).next()?;
    u64::from_str_radix(digits, radix).ok()?.try_into().ok()
}

/// Hex fields of one width, with only blanks between them.
struct Run {
    width: usize,
    /// The offset of each field.
    starts: Vec<usize>,
}

/// Returns the offset of a line's first row, and its rows.
fn rows(line: &str) -> Option<(usize, Vec<Row>)> {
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
    let rows = starts.chunks(in_row).map(|row| {
        let digits: String = row.iter().map(|&at| &line[at..at + run.width]).collect();
        let bytes = u128::from_str_radix(&digits, 16).ok()?.to_be_bytes();
        let offset = label.map(|(_, offset)| offset);
        Some(Row { bytes, offset, fields: if label.is_some() { in_row } else { fields } })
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
