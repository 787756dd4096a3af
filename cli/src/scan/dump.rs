//! One dump, as its rows come in.

use mlx5_hwdefs::{
    CQE_BYTES, Cqe, CqeOpcode, CtrlSeg, DS_BYTES, MAX_DS, Opcode, Transport, WQEBB_BYTES, wqebbs,
};

use super::finding::{Entry, Finding, ends_bare_error_cqe, ends_error_cqe, guess_transport};
use super::message::Subject;
use super::rows::Row;
use super::source::Source;

/// The longest WQE, in whole WQEBBs.
const MAX_WQE: usize = wqebbs(MAX_DS) * WQEBB_BYTES;

/// Why a dump cannot be explained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Damage {
    #[error("the dump at line {line} is cut off: give all of its lines")]
    CutOff { line: u64 },
    #[error("the error message at line {line} is cut off, or broken within a word: give all of it")]
    Incomplete { line: u64 },
    #[error(
        "the rows after line {line} are not one error CQE: some are cut off, or another process \
         printed between them; have the launcher label each line"
    )]
    Mixed { line: u64 },
}

pub(crate) type Outcome = Result<Finding, Damage>;

pub(super) struct Dump {
    pub(super) source: Source,
    pub(super) subject: Subject,
    /// The lines at which the dump and the entry in `bytes` start.
    pub(super) line: u64,
    entry_line: u64,
    len: Option<usize>,
    /// The number of bytes so far. For a ring, `bytes` keeps only the current entry.
    seen: usize,
    bytes: Vec<u8>,
    fields: usize,
}

impl Dump {
    pub(super) fn new(source: Source, line: u64, subject: Subject, len: Option<usize>) -> Self {
        Self { source, subject, line, entry_line: line, len, seen: 0, bytes: Vec::new(), fields: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.seen == 0
    }

    /// Whether `row` can be the dump's next. A row with fewer fields than the first was truncated,
    /// and only seems whole because its prefix looks like hex.
    pub(super) fn takes(&self, row: &Row) -> bool {
        row.offset.is_none_or(|offset| offset == self.seen) && row.fields >= self.fields
    }

    /// Whether `row` fits the dump's position. An error CQE's fields are all in its last row, so
    /// where ranks share a prefix, only last rows must go to the right dump.
    pub(super) fn awaits(&self, row: &Row) -> bool {
        let lacks_one_row = self.seen + DS_BYTES == CQE_BYTES;
        self.subject != Subject::ErrorCqe || lacks_one_row == ends_error_cqe(&row.bytes)
    }

    /// Takes rows from another error CQE, until this one lacks only its last.
    pub(super) fn take_rows_from(&mut self, other: &mut Self) {
        let len = other.seen.min(CQE_BYTES - DS_BYTES - self.seen);
        self.bytes.extend(other.bytes.drain(..len));
        (self.seen, other.seen) = (self.seen + len, other.seen - len);
    }

    /// Adds a row, and passes a finished entry to `found`. Returns `true` once the dump has ended.
    pub(super) fn push(&mut self, line: u64, row: &Row, mut found: impl FnMut(Outcome)) -> bool {
        if self.is_empty() {
            self.fields = row.fields;
        } else if self.bytes.is_empty() {
            self.entry_line = line;
        }
        self.seen += DS_BYTES;
        self.bytes.extend(row.bytes);
        let is_ring = matches!(self.subject, Subject::CqRing | Subject::SendRing | Subject::Other);
        let is_whole = self.bytes.len() >= self.entry_len();
        if is_whole {
            self.entry().into_iter().for_each(&mut found);
            self.bytes.clear();
        }
        // A ring's length is known, but its last row may be a short one.
        if is_ring { self.len.is_none_or(|len| self.seen + DS_BYTES > len) } else { is_whole }
    }

    /// Returns the outcome of a dump that will get no more rows.
    pub(super) fn abandon(self) -> Option<Outcome> {
        let cut_off = Err(Damage::CutOff { line: self.line });
        match self.subject {
            Subject::Other => None,
            Subject::Unknown => match self.bare_wqe() {
                Some(wqe) => Some(Ok(Finding::new(self.line, wqe))),
                None => self.bytes.last_chunk().is_some_and(ends_bare_error_cqe).then_some(cut_off),
            },
            _ => Some(cut_off),
        }
    }

    fn entry_len(&self) -> usize {
        let wqe = self.ctrl().map_or(DS_BYTES, |ctrl| ctrl.ds() * DS_BYTES);
        match self.subject {
            Subject::Cqe => self.len.unwrap_or(0).clamp(CQE_BYTES, 2 * CQE_BYTES),
            Subject::Wqe(_) => wqe.max(self.len.unwrap_or(0).min(MAX_WQE)),
            Subject::SendRing if self.starts_wqe() => wqe.next_multiple_of(WQEBB_BYTES),
            Subject::Unknown if self.starts_bare_wqe() && !self.is_bare_error_cqe() => {
                wqe.next_multiple_of(WQEBB_BYTES)
            }
            _ => CQE_BYTES,
        }
    }

    fn entry(&self) -> Option<Outcome> {
        let cqe = self.cqe().map(Entry::Cqe);
        let entry = match self.subject {
            Subject::ErrorCqe if self.cqe()?.error().is_none() => {
                return Some(Err(Damage::Mixed { line: self.line }));
            }
            Subject::ErrorCqe | Subject::Cqe => cqe,
            Subject::CqRing if self.is_error_cqe() => cqe,
            Subject::Unknown if self.is_bare_error_cqe() => cqe,
            Subject::Wqe(likely) => {
                let transport = guess_transport(&self.bytes, likely).or(likely);
                Some(Entry::Wqe(self.bytes.clone(), transport.unwrap_or(Transport::Rc)))
            }
            Subject::SendRing => self.plausible_wqe(Some(Transport::Ethernet)),
            Subject::Unknown => self.bare_wqe().or(cqe.filter(|_| self.is_success_cqe())),
            Subject::CqRing | Subject::Other => None,
        };
        entry.map(|entry| Ok(Finding::new(self.entry_line, entry)))
    }

    fn cqe(&self) -> Option<Cqe> {
        self.bytes.last_chunk().map(|bytes| Cqe::from_bytes(*bytes))
    }

    fn is_error_cqe(&self) -> bool {
        let error = self.cqe().and_then(|cqe| cqe.error());
        self.bytes.len() == CQE_BYTES && error.is_some_and(|error| error.syndrome.name().is_some())
    }

    /// Rows with no heading may be any hex dump, so they must also have a CQE's reserved zeros.
    /// DPDK marks the first bytes of a CQE that it has seen.
    fn is_bare_error_cqe(&self) -> bool {
        self.is_error_cqe()
            && self.bytes[8..2 * DS_BYTES] == [0; 24]
            && self.bytes.last_chunk().is_some_and(ends_bare_error_cqe)
    }

    /// Likewise, the opcode modifier and the two bytes after the signature must be zero. Zeros
    /// alone read as a NOP, so that takes a heading.
    fn starts_bare_wqe(&self) -> bool {
        self.starts_wqe()
            && [0, 9, 10].iter().all(|&at| self.bytes[at] == 0)
            && self.ctrl().is_some_and(|ctrl| ctrl.opcode() != Opcode::NOP)
    }

    fn bare_wqe(&self) -> Option<Entry> {
        self.plausible_wqe(None).filter(|_| self.starts_bare_wqe())
    }

    fn is_success_cqe(&self) -> bool {
        self.cqe().is_some_and(|cqe| {
            let opcode = cqe.op_own.opcode();
            let is_request = opcode == CqeOpcode::REQ && cqe.wqe_opcode().name().is_some();
            (is_request || opcode.is_receive()) && cqe.qpn() != 0 && cqe.reserved0 == [0; 17]
        })
    }

    fn ctrl(&self) -> Option<CtrlSeg> {
        self.bytes.first_chunk().map(|bytes| CtrlSeg::from_bytes(*bytes))
    }

    fn starts_wqe(&self) -> bool {
        self.ctrl().is_some_and(|ctrl| {
            // In a ring, this tells a WQE from the stale middle of an older one.
            let position = (self.seen - self.bytes.len()) / WQEBB_BYTES;
            let slots = self.len.map(|len| (len / WQEBB_BYTES).max(1));
            let in_place = slots.is_none_or(|slots| usize::from(ctrl.index()) % slots == position);
            in_place && ctrl.opcode().name().is_some() && ctrl.qpn() != 0 && ctrl.ds() != 0
        })
    }

    fn plausible_wqe(&self, likely: Option<Transport>) -> Option<Entry> {
        let transport = guess_transport(&self.bytes, likely).or(likely);
        Some(Entry::Wqe(self.bytes.clone(), transport.filter(|_| self.starts_wqe())?))
    }
}
