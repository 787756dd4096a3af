//! What a dump says, in words and as JSON.

use std::fmt;

use mlx5_hwdefs::{
    CQE_BYTES, Cqe, CqeOpcode, CtrlSeg, DS_BYTES, Opcode, Payload, Syndrome, Transport, Wqe,
    WqeDump,
};
use serde_json::{Value, json};

use super::advice;

/// Goes up when a key is removed or changes its meaning.
const JSON_FORMAT: u32 = 1;

#[derive(Debug)]
pub(crate) struct Finding {
    line: u64,
    entry: Entry,
}

#[derive(Debug)]
pub(super) enum Entry {
    Cqe(Cqe),
    Failure(Failure),
    Wqe(Vec<u8>, Transport),
}

/// The fields of an error CQE.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub(super) is_responder: bool,
    pub(super) syndrome: Syndrome,
    pub(super) vendor_syndrome: u8,
    pub(super) qpn: u32,
    pub(super) wqe_counter: u16,
    pub(super) operation: Option<Opcode>,
}

impl Failure {
    fn of(cqe: &Cqe) -> Option<Self> {
        let error = cqe.error()?;
        let is_responder = cqe.op_own.opcode() == CqeOpcode::RESP_ERR;
        Some(Self {
            is_responder,
            syndrome: error.syndrome,
            vendor_syndrome: error.vendor_syndrome,
            qpn: cqe.qpn(),
            wqe_counter: cqe.wqe_counter.get(),
            operation: (!is_responder).then(|| cqe.wqe_opcode()),
        })
    }

    fn side(&self) -> &'static str {
        if self.is_responder { "responder" } else { "requester" }
    }

    fn name(&self) -> &'static str {
        self.syndrome.name().unwrap_or("unknown error")
    }

    fn to_json(self) -> Value {
        let [cause, fix] = advice::on(self.syndrome, self.is_responder);
        json!({
            "kind": "error_cqe",
            "side": self.side(),
            "syndrome": self.syndrome.0,
            "vendor_syndrome": self.vendor_syndrome,
            "qpn": self.qpn,
            "wqe_counter": self.wqe_counter,
            "operation": self.operation.map(|opcode| opcode.to_string()),
            "error": self.name(),
            "cause": cause,
            "cure": fix,
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { syndrome, vendor_syndrome, qpn, wqe_counter, .. } = self;
        writeln!(f, "error CQE, {}: {}", self.side(), self.name())?;
        writeln!(f, "  syndrome:         {:#04x}", syndrome.0)?;
        writeln!(f, "  vendor syndrome:  {vendor_syndrome:#04x} (its meaning is not published)")?;
        if let Some(operation) = self.operation {
            writeln!(f, "  operation:        {operation}")?;
        }
        writeln!(f, "  QP:               {qpn:#08x} ({qpn})")?;
        writeln!(f, "  WQE counter:      {wqe_counter:#06x} ({wqe_counter})")?;
        let [cause, fix] = advice::on(*syndrome, self.is_responder);
        writeln!(f, "  likely cause:     {cause}")?;
        write!(f, "  what to do:       {fix}")
    }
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

pub(super) fn ends_error_cqe(row: &[u8; DS_BYTES]) -> bool {
    let mut bytes = [0; CQE_BYTES];
    bytes[CQE_BYTES - DS_BYTES..].copy_from_slice(row);
    Cqe::from_bytes(bytes).error().is_some_and(|error| error.syndrome.name().is_some())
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
