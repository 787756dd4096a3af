//! What a dump says, in words and as JSON.

use std::fmt;

use mlx5_hwdefs::{CQE_BYTES, Cqe, CtrlSeg, DS_BYTES, Payload, Transport, Wqe, WqeDump};
use serde_json::{Value, json};

use super::failure::Failure;

/// Goes up when a key is removed or changes its meaning.
const JSON_FORMAT: u32 = 1;

#[derive(Debug)]
pub(crate) struct Finding {
    pub(super) line: u64,
    pub(super) entry: Entry,
}

#[derive(Debug)]
pub(super) enum Entry {
    Cqe(Cqe),
    Failure(Failure),
    Wqe(Vec<u8>, Transport),
}

impl Finding {
    pub(super) fn new(line: u64, entry: Entry) -> Self {
        let entry = match entry {
            Entry::Cqe(cqe) => Failure::of(&cqe).map_or(entry, Entry::Failure),
            entry => entry,
        };
        Self { line, entry }
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut object = match &self.entry {
            Entry::Failure(failure) => failure.to_json(),
            Entry::Cqe(cqe) => json!({
                "kind": "cqe",
                "opcode": cqe.op_own.opcode().to_string(),
                "qpn": cqe.qpn(),
                "wqe_counter": cqe.wqe_counter.get(),
                "text": cqe.to_string(),
            }),
            Entry::Wqe(bytes, transport) => {
                let ctrl = CtrlSeg::from_bytes(bytes.first_chunk().copied().unwrap_or_default());
                let wqe = Wqe::parse(bytes, *transport);
                json!({
                    "kind": "wqe",
                    "operation": ctrl.opcode().to_string(),
                    "qpn": ctrl.qpn(),
                    "wqe_counter": ctrl.index(),
                    "transport": transport.to_string(),
                    "message_bytes": wqe.ok().map(|wqe| wqe.message_len()),
                    "malformed": wqe.err().map(|error| error.to_string()),
                    "text": WqeDump(bytes, *transport).to_string(),
                })
            }
        };
        object["format"] = JSON_FORMAT.into();
        object["line"] = self.line.into();
        object
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: ", self.line)?;
        match &self.entry {
            Entry::Failure(failure) => failure.fmt(f),
            Entry::Cqe(cqe) => write!(f, "CQE, no error\n  {cqe}"),
            Entry::Wqe(bytes, transport) => {
                write!(f, "WQE, read as {transport}\n  {:#}", WqeDump(bytes, *transport))
            }
        }
    }
}

fn cqe_that_ends_in(row: &[u8; DS_BYTES]) -> Cqe {
    let mut bytes = [0; CQE_BYTES];
    bytes[CQE_BYTES - DS_BYTES..].copy_from_slice(row);
    Cqe::from_bytes(bytes)
}

pub(super) fn ends_error_cqe(row: &[u8; DS_BYTES]) -> bool {
    cqe_that_ends_in(row).error().is_some_and(|error| error.syndrome.name().is_some())
}

/// Like [`ends_error_cqe`], for a row with no heading, which may be of any hex dump.
pub(super) fn ends_bare_error_cqe(row: &[u8; DS_BYTES]) -> bool {
    ends_error_cqe(row) && row.starts_with(&[0; 4]) && cqe_that_ends_in(row).qpn() != 0
}

/// Returns the first transport on which the WQE is valid, since a WQE does not name its QP's type.
pub(super) fn guess_transport(bytes: &[u8], likely: Option<Transport>) -> Option<Transport> {
    let others = [Transport::Rc, Transport::Ud, Transport::Dc, Transport::Ethernet];
    likely.into_iter().chain(others).find(|&transport| {
        Wqe::parse(bytes, transport).is_ok_and(|wqe| {
            let has_key = |payload| match payload {
                Payload::Pointer(segment) => segment.lkey.get() != 0,
                Payload::Inline(_) => true,
            };
            wqe.av.is_none_or(|av| av.qpn() != 0)
                && wqe.raddr.is_none_or(|raddr| raddr.to_bytes().ends_with(&[0; 4]))
                && wqe.segments().all(has_key)
        })
    })
}
