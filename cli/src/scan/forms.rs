//! The headings and the error messages that each program prints.

use std::sync::{LazyLock, OnceLock};

use mlx5_hwdefs::{CQE_BYTES, Transport};
use regex_lite::Regex;

use self::Kind::{Cqes, CutOff, Fields, Heading};
use super::message::Part::{First, Last, Whole};
use super::message::{self, Message, OPERATIONS, Pair, Part, Subject};
use super::status::Status;

#[derive(Clone, Copy)]
enum Kind {
    Heading(Subject),
    /// The heading of one CQE or of a ring of them, as its length says.
    Cqes,
    Fields(Part),
    /// The start of a message that no form before this one has matched.
    CutOff,
}

const ETHERNET_WQE: Kind = Heading(Subject::Wqe(Some(Transport::Ethernet)));
/// The heading of `rte_hexdump`, whose title is free text.
const HEXDUMP: &str = r"[a-z: ]*\[\S*\], len={len_d}";
/// What follows a WQE's index in UCX's and SPDK's messages.
const REQUEST: &str =
    r"(?: opcode)? (?:(?<responder>recv|next_wqe|strides)|{operation}|(?<requester>mmo|gga_dma))\b";

/// Each form: its kind, the phrases with which it may start, its pattern from there, and a pattern
/// that may follow. Where several start at one place, the first that matches wins.
///
/// The patterns see lower-case text, and a blank in them also matches the end of a wrapped line.
/// `{NAME_d}` is a decimal number and `{NAME_x}` a hexadecimal one, with or without `0x`. `{text}`
/// is the text of a status. `{sides:A:B}` matches A at a requester and B at a responder. A form
/// names the text after its last number, so that a line which is wrapped in that number is noticed.
#[rustfmt::skip]
const TABLE: &[(Kind, &[&str], &str, &str)] = &[
    // libmlx5
    (Heading(Subject::ErrorCqe), &["mlx5: "], r"mlx5: \S+ got completion with error", ""),
    (Heading(Subject::ErrorCqe), &["got completion with error:"], "got completion with error:$", ""),
    (Heading(Subject::Cqe), &["dump cqe for cqn"], "dump cqe for cqn", ""),
    (Heading(Subject::Wqe(None)), &["dump wqe at"], "dump wqe at", ""),

    // mlx5_ib
    (Heading(Subject::ErrorCqe), &["dump error cqe"], "dump error cqe", ""),
    (Fields(First(Pair::Cqe)), &["wc error: "], "wc error: {status_d}, message: {text}", ""),
    (Fields(First(Pair::Mlx5Ib)), &["requestor error cqe", "responder error cqe"],
        "{sides:requestor:responder} error cqe on cqn", ""),
    (Fields(Last(Pair::Mlx5Ib)), &["syndrome 0x"],
        "syndrome {syndrome_x}, vendor syndrome {vendor_x}", ""),
    // It looks this syndrome up among the statuses, so the text is wrong but its index is right.
    (Fields(Whole), &["qp "],
        r"qp {qpn_d} error: (?:{syndrome_text}|unrecognized status) \({vendor_x} 0x", ""),

    // mlx5e, whose opcode is the CQE's
    (Fields(First(Pair::Cqe)), &["error cqe on cqn"],
        r"error cqe on cqn \S+ ci \S+ s?qn {qpn_x},(?: opcode (?:0x{sides:d:e},|\S+))? syndrome {syndrome_x}, vendor syndrome {vendor_x}", ""),
    (ETHERNET_WQE, &["wqe dump: wq size"], "wqe dump: wq size", r"[a-z0-9, ]* len: {len_d}"),

    // NVMe, iSER, SRP, RDS, NFS and IPoIB
    (Fields(Whole), &["send for cqe", "recv for cqe", "read for cqe", "write for cqe"],
        r"{sides:send|read|write:recv} for cqe(?: \S+| \(null\))? failed with status {text} \({status_d}\)", ""),
    (Fields(Whole), &["failed with status"], r"failed with status {text} \({status_d}\)", ""),
    (Fields(Whole), &["failure: "], r"failure: {text} \({status_d}\)", " vend_err {vendor_x}"),
    (Fields(Whole), &["ib_srp: failed"],
        r"ib_srp: failed (?:{sides:send:recv|receive}|[a-z_ ]+?) status {text} \({status_d}\)", ""),
    (Fields(Whole), &["send completion on", "recv completion on"],
        r"{sides:send:recv} completion on \S+(?: \S+)? had status {status_d} \({text}\)",
        ", vendor err {vendor_x},"),
    (Fields(Whole), &["rpcrdma: ", "svcrdma: "],
        r"\w+: (?:{sides:send:recv}|[a-z_ ]+): {text} \({status_d}/{vendor_x}\)", ""),
    (Fields(Whole), &["send event (status=", "recv event (status=", "recv error (status="],
        r"{sides:send:recv} \w+ \(status={status_d}, wrid=\d+ vend_err {vendor_x}\)", ""),

    // NCCL. Its opcode is left out, since a failed `ibv_wc` has no valid one.
    (Fields(First(Pair::Nccl)), &["got cqe with error"],
        r"got cqe with error \(devindex=\S+ req=\S+ comm=\S+ \S+ wr_id=\S+ qp_num={qpn_d}\)", ""),
    (Fields(Last(Pair::Nccl)), &["got completion from peer"],
        r"got completion from peer \S+ with (?:error |status=(?:\w+\()?){status_d}\)?,? opcode(?:=| )\S+(?: (?:len|reqsize)(?:=| )\S+)? vendor(?:_| )err(?:=| ){vendor_d}",
        r" (?:\(|req_type=){sides:send|flush|iput:recv}\b| qp_num={qpn_d} +[a-z]| tprank| localgid| hca"),
    (Fields(Whole), &["got completion with error"],
        r"got completion with error {status_d}, opcode \S+(?: len \S+)? vendor err {vendor_d}", ""),
    (Fields(Whole), &["got completion with error"],
        r"got completion with error \(devindex=\S+ wc->status=\(\w+\){status_d}, \S+ \S+ wc->qp_num={qpn_d}", ","),

    // perftest, whose "syndrom" is the vendor's, and rdma-core's examples
    (Fields(First(Pair::Perftest)), &["completion with error at"],
        "completion with error at {sides:client:server}", ""),
    (Fields(Last(Pair::Perftest)), &["failed status"],
        r"failed status {status_d}:(?: qp_num {qpn_d})? wr_id \S+", " syndrom {vendor_x}"),
    (Fields(Last(Pair::Perftest)), &["failed status-"],
        r"failed status-{text} \({status_d}\): wr_id \S+ syndrom {vendor_x}", ""),
    (Fields(Whole), &["failed status"], r"failed status {text} \({status_d}\)", ""),
    (Fields(Whole), &["poll send cq error"], "poll (?<requester>send) cq error status={status_d}", ""),
    (Fields(Whole), &["bad wc status", "cq completion failed status", "work completion error"],
        r"[a-z ]+ (?:-- )?{status_d}", " --"),
    (Fields(Whole), &["completion status is"], "completion status is {text}", ""),

    // DOCA GPUNetIO. Of its printers that add `wqe_qpn`, only some swap the numbers' bytes.
    (Fields(Whole), &["got completion with err:"],
        r"got completion with err: syndrome={syndrome_x}, vendor_err_synd={vendor_x},(?: hw_err_synd=\S+ hw_synd_type=\S+ wqe_counter={counter_d})?",
        "(?<either_byte_order> wqe_qpn=)"),

    // SPDK's target and initiator, and their forms before 2020
    (Fields(Whole), &["error on cq", "wc error, "],
        r"[a-z0-9_,() ]{1,120}? type (?:{sides:send|data|1:recv|0}|\w+),(?: opcode \S+)? status: \({status_d}\)", ": {text}"),
    (Fields(Whole), &["cq error on"], r"cq error on [a-z0-9, ]{1,80} \({status_d}\): {text}", ""),

    // UCX on mlx5. SPDK's own driver prints the first form too.
    (Fields(Whole), &["error on qp 0x", "error on mlx5_"],
        r"error on (?:\S+ )?qp {qpn_x} wqe\[{counter_d}\]: [a-z ()-]{1,60}synd {syndrome_x} vend {vendor_x}(?: hw \S+|\))",
        REQUEST),
    (Fields(First(Pair::Ucx)), &["(synd 0x"], r"\(synd {syndrome_x} vend {vendor_x} hw_synd", ""),
    (Fields(Last(Pair::Ucx)), &["qp 0x"], r"qp {qpn_x} wqe\[{counter_d}\]:", REQUEST),
    // UCX on verbs
    (Fields(Whole), &["send completion with error"],
        "(?<requester>send) completion with error: {text}",
        r" \[?qpn {qpn_x} wrid \S+ vendor_err {vendor_x}\]?"),
    (Fields(Whole), &["send completion[", "receive completion["],
        r"{sides:send:receive} completion\[\d+\] with error on \S+ {text}, vendor_err {vendor_x}", " wr_id"),
    (Fields(Whole), &["send completion (wr_id="],
        r"(?<requester>send) completion \(wr_id=\S+ with error: {text}", ""),

    // DPDK
    (Fields(First(Pair::Ring)), &["unexpected cqe error syndrome"],
        r"unexpected cqe error syndrome {syndrome_x} cqn = \d+ {sides:sqn:rqn} = {qpn_d} wqe_counter = {counter_d}",
        " [rw]q_ci"),
    (Cqes, &["cqe at [", "cqe: at ["], HEXDUMP, ""),
    (Heading(Subject::CqRing), &["error cq at [", "error cq: at ["], HEXDUMP, ""),
    (ETHERNET_WQE, &["wqe at [", "wqe: at ["], HEXDUMP, ""),
    (Heading(Subject::SendRing), &["error sq at [", "error sq: at ["], HEXDUMP, ""),
    (Heading(Subject::Other), &["at ["], HEXDUMP, ""),

    // NCCL also traces its successes in these words.
    (CutOff, &["got completion from peer"],
        r"got completion from peer(?:$| \S+$| \S+ with$| \S+ with (?:error|status=[^0]))", ""),
    (CutOff, &["got completion with err"], r"got completion with err(?::|or \d)", ""),
    (CutOff, &["error cqe on cqn", "wc error: ", "(synd 0x", "error on qp 0x", "error on cq 0x"],
        r"wc error: \d+,|\(synd|error [a-z ]+(?:cqn|0x)", ""),
];

static FORMS: LazyLock<Vec<Form>> = LazyLock::new(|| {
    let form =
        |&(kind, leads, pattern, tail)| Form { kind, leads, pattern, tail, regex: OnceLock::new() };
    TABLE.iter().map(form).collect()
});

pub(super) struct Form {
    kind: Kind,
    leads: &'static [&'static str],
    pattern: &'static str,
    tail: &'static str,
    /// Compiled on its first use, since a log has few of the forms.
    regex: OnceLock<Regex>,
}

pub(super) struct Match {
    pub(super) message: Message,
    pub(super) len: usize,
    /// Whether more text could add nothing.
    pub(super) is_whole: bool,
}

/// Returns where a form may start in `line`, in order. A wrapped line may end within the phrase.
pub(super) fn starts(line: &str) -> Vec<(usize, &'static Form)> {
    let mut starts = Vec::new();
    for form in FORMS.iter() {
        for &lead in form.leads {
            if line.contains(lead) {
                starts.extend(line.match_indices(lead).map(|(at, _)| (at, form)));
            }
            let blanks = (0..lead.len()).filter(|&at| lead.as_bytes()[at] == b' ');
            let cut = blanks.filter_map(|at| line.strip_suffix(&lead[..at]));
            starts.extend(cut.map(|before| (before.len(), form)));
        }
    }
    starts.sort_by_key(|&(at, _)| at);
    starts
}

impl Form {
    /// Matches the start of `text`, whose lines are joined by `\n`.
    pub(super) fn read(&self, text: &str) -> Option<Match> {
        let start = text.get(..self.leads.iter().map(|lead| lead.len()).max()?).unwrap_or(text);
        let start = start.replace('\n', " ");
        self.leads.iter().find(|&lead| start.starts_with(lead))?;
        let groups = self.regex.get_or_init(|| self.compile()).captures(text)?;
        // A number that starts a line and is followed by a colon is a rank's label or a time.
        let (read, rest) = text.split_at(groups[0].len());
        if rest.starts_with(':') && read.trim_end_matches(char::is_numeric).ends_with('\n') {
            return None;
        }
        let len = message::number(&groups, "len")?;
        let message = match self.kind {
            Heading(subject) => Message::Heading(subject, len),
            Cqes if len == Some(CQE_BYTES) || len == Some(2 * CQE_BYTES) => {
                Message::Heading(Subject::Cqe, len)
            }
            Cqes => Message::Heading(Subject::CqRing, len),
            Fields(part) => Message::Fields(part, message::fields(&groups)?),
            CutOff => Message::CutOff,
        };
        let is_whole = groups.name("tail").is_some() && !matches!(self.kind, CutOff);
        Some(Match { message, len: read.len(), is_whole })
    }

    fn compile(&self) -> Regex {
        static FIELD: LazyLock<Regex> =
            LazyLock::new(|| regex(r"\{([a-z_]+)(?::([^:]+):([^}]+))?\}"));
        let field = |groups: &regex_lite::Captures| match &groups[1] {
            "sides" => format!("(?:(?<requester>{})|(?<responder>{}))", &groups[2], &groups[3]),
            "operation" => format!("(?<operation>{})", OPERATIONS.map(|known| known.0).join("|")),
            name if name.ends_with("_d") => format!(r"(?<{name}>\d+)\b"),
            name if name.ends_with("_x") => format!(r"(?:0x)?(?<{name}>[0-9a-f]+)\b"),
            name => {
                let texts = Status::texts().map(|(_, text)| text.to_ascii_lowercase());
                format!("(?<{name}>{})", texts.collect::<Vec<_>>().join("|"))
            }
        };
        let optional = if self.tail.is_empty() { "" } else { "?" };
        let pattern = format!(r"(?m)\A(?:{})(?<tail>{}){optional}", self.pattern, self.tail);
        regex(&FIELD.replace_all(&pattern, field).replace(' ', r"\s"))
    }
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a test compiles each pattern")
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_pattern_compiles() {
        assert!(super::FORMS.iter().all(|form| !form.compile().is_match("")));
    }
}
