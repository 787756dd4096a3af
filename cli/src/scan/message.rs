//! What a message in a log says, and how its fields are read.

use mlx5_hwdefs::{Opcode, Syndrome, Transport};
use regex_lite::Captures;

use super::failure::Failure;
use super::rows::Row;
use super::source::Source;
use super::status::Status;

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
}

/// The messages that take two lines, between which other processes may print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pair {
    Mlx5Ib,
    Nccl,
    Perftest,
    Ucx,
    /// The kernel's fields, and then the rows of the CQE.
    Cqe,
    /// DPDK's fields, and then a dump of the whole CQ.
    Ring,
}

/// How much of a message a line of fields is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Whole,
    First(Pair),
    Last(Pair),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Message {
    /// A heading, with the dump's length if it states one.
    Heading(Subject, Option<usize>),
    Row(Row),
    Fields(Part, Failure),
    /// The start of a line of fields, without the rest.
    CutOff,
}

pub(super) struct Item {
    pub(super) line: u64,
    pub(super) source: Source,
    pub(super) message: Message,
}

/// The names that UCX and SPDK give to opcodes.
pub(super) const OPERATIONS: [(&str, Opcode); 11] = [
    ("nop", Opcode::NOP),
    ("send", Opcode::SEND),
    ("send_imm", Opcode::SEND_IMM),
    ("rdma_write", Opcode::RDMA_WRITE),
    ("rdma_read", Opcode::RDMA_READ),
    ("cswap", Opcode::ATOMIC_CS),
    ("compare_swap", Opcode::ATOMIC_CS),
    ("fetch_add", Opcode::ATOMIC_FA),
    ("masked_cswap", Opcode::ATOMIC_MASKED_CS),
    ("masked_compare_swap", Opcode::ATOMIC_MASKED_CS),
    ("masked_fetch_add", Opcode::ATOMIC_MASKED_FA),
];

/// Reads the groups that a form has matched. Returns `None` for a success, for a number that is
/// out of range, and for a status whose text and number disagree, as those of HTTP would.
pub(super) fn fields(groups: &Captures) -> Option<Failure> {
    let named = |group| {
        let text = groups.name(group)?.as_str().replace('\n', " ");
        Status::texts().find(|(_, known)| known.eq_ignore_ascii_case(&text)).map(|known| known.0)
    };
    let numbered = number(groups, "status")?.map(Status);
    let status = numbered.or(named("text"));
    if status == Some(Status::SUCCESS) || named("text").is_some_and(|named| Some(named) != status) {
        return None;
    }
    let syndrome = number(groups, "syndrome")?.or(named("syndrome_text").map(|index| index.0));
    let operation = groups.name("operation").map(|name| name.as_str());
    let is_requester = groups.name("requester").is_some() || operation.is_some();
    Some(Failure {
        is_responder: groups.name("responder").map(|_| true).or(is_requester.then_some(false)),
        status,
        syndrome: syndrome.map(Syndrome),
        vendor_syndrome: number(groups, "vendor")?,
        qpn: number(groups, "qpn")?,
        wqe_counter: number(groups, "counter")?
            .filter(|_| groups.name("either_byte_order").is_none()),
        operation: OPERATIONS.iter().find(|known| Some(known.0) == operation).map(|known| known.1),
    })
}

/// Reads the group `NAME_x` as hexadecimal, or else `NAME_d` as decimal. The outer `None` is for a
/// number that is out of range.
pub(super) fn number<T: TryFrom<u64>>(groups: &Captures, name: &str) -> Option<Option<T>> {
    let group = |suffix, radix| Some((groups.name(&format!("{name}_{suffix}"))?.as_str(), radix));
    let Some((digits, radix)) = group('x', 16).or_else(|| group('d', 10)) else {
        return Some(None);
    };
    u64::from_str_radix(digits, radix).ok()?.try_into().ok().map(Some)
}
