//! What a log tells of a failed completion, in words and as JSON.

use std::fmt;

use mlx5_hwdefs::{Cqe, CqeOpcode, Opcode, Syndrome};
use serde_json::{Value, json};

use super::advice;
use super::status::Status;

/// The fields of an error CQE. A line of text has only some of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Failure {
    pub(super) is_responder: Option<bool>,
    pub(super) status: Option<Status>,
    pub(super) syndrome: Option<Syndrome>,
    pub(super) vendor_syndrome: Option<u32>,
    pub(super) qpn: Option<u32>,
    pub(super) wqe_counter: Option<u16>,
    pub(super) operation: Option<Opcode>,
}

impl Failure {
    pub(super) fn of(cqe: &Cqe) -> Option<Self> {
        let error = cqe.error()?;
        let is_responder = cqe.op_own.opcode() == CqeOpcode::RESP_ERR;
        Some(Self {
            is_responder: Some(is_responder),
            status: None,
            syndrome: Some(error.syndrome),
            vendor_syndrome: Some(error.vendor_syndrome.into()),
            qpn: Some(cqe.qpn()),
            wqe_counter: Some(cqe.wqe_counter.get()),
            operation: (!is_responder).then(|| cqe.wqe_opcode()),
        })
    }

    /// Fills in what this lacks from another line of the same message.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            is_responder: self.is_responder.or(other.is_responder),
            status: self.status.or(other.status),
            syndrome: self.syndrome.or(other.syndrome),
            vendor_syndrome: self.vendor_syndrome.or(other.vendor_syndrome),
            qpn: self.qpn.or(other.qpn),
            wqe_counter: self.wqe_counter.or(other.wqe_counter),
            operation: self.operation.or(other.operation),
        }
    }

    /// Whether these fields may have been printed from `cqe`.
    pub(super) fn describes(&self, cqe: &Self) -> bool {
        self.status() == cqe.status() && self.qpn.is_none_or(|qpn| cqe.qpn == Some(qpn))
    }

    pub(super) fn status(&self) -> Option<Status> {
        self.status.or(self.syndrome.map(Status::of))
    }

    fn syndrome(&self) -> Option<Syndrome> {
        self.syndrome.or(self.status.and_then(Status::syndrome))
    }

    fn is_responder(&self) -> Option<bool> {
        let only_requesters = [
            Syndrome::BAD_RESPONSE,
            Syndrome::REMOTE_INVALID_REQUEST,
            Syndrome::REMOTE_ACCESS,
            Syndrome::REMOTE_OPERATION,
            Syndrome::RETRY_EXCEEDED,
            Syndrome::RNR_RETRY_EXCEEDED,
        ];
        let implied = self.syndrome().filter(|syndrome| only_requesters.contains(syndrome));
        match self.status {
            // Only a CQE knows its side. NCCL's "Recv", for one, also posts writes.
            Some(_) => implied.map(|_| false).or(self.is_responder),
            None => self.is_responder.or(implied.map(|_| false)),
        }
    }

    fn side(&self) -> Option<&'static str> {
        self.is_responder().map(|is_responder| if is_responder { "responder" } else { "requester" })
    }

    fn name(&self) -> &'static str {
        let name = self.syndrome().and_then(Syndrome::name);
        name.or(self.status.and_then(Status::text)).unwrap_or("unknown error")
    }

    /// Whether every field of an error CQE is known.
    fn is_whole(&self) -> bool {
        self.is_responder.and(self.syndrome).and(self.vendor_syndrome).is_some()
            && self.qpn.and(self.wqe_counter).is_some()
    }

    pub(super) fn to_json(self) -> Value {
        let [cause, fix] = advice::on(self.syndrome(), self.is_responder());
        json!({
            "kind": if self.is_whole() { "error_cqe" } else { "failed_completion" },
            "side": self.side(),
            "status": self.status().map(|status| status.0),
            "syndrome": self.syndrome().map(|syndrome| syndrome.0),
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
        f.write_str(if self.is_whole() { "error CQE" } else { "failed completion" })?;
        self.side().map_or(Ok(()), |side| write!(f, ", {side}"))?;
        write!(f, ": {}", self.name())?;
        let [cause, fix] = advice::on(self.syndrome(), self.is_responder());
        let status = |status: Status| {
            format!("{} ({})", status.0, status.constant().as_deref().unwrap_or("not in verbs.h"))
        };
        let vendor = |code| format!("{code:#04x} (its meaning is not published)");
        let fields = [
            ("status:", self.status().map(status)),
            ("syndrome:", self.syndrome().map(|syndrome| format!("{:#04x}", syndrome.0))),
            ("vendor syndrome:", self.vendor_syndrome.map(vendor)),
            ("operation:", self.operation.map(|opcode| opcode.to_string())),
            ("QP:", self.qpn.map(|qpn| format!("{qpn:#08x} ({qpn})"))),
            ("WQE counter:", self.wqe_counter.map(|index| format!("{index:#06x} ({index})"))),
            ("likely cause:", Some(cause.into())),
            ("what to do:", Some(fix.into())),
        ];
        let mut known = fields.into_iter().filter_map(|(label, value)| Some((label, value?)));
        known.try_for_each(|(label, value)| write!(f, "\n  {label:18}{value}"))
    }
}
