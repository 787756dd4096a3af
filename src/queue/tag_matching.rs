//! Polling the CQ of a tag-matching SRQ.
//!
//! An unexpected message takes an entry of the SRQ, and completes as any receive does. Two other
//! kinds of CQE have no WQE counter: a match names an entry of the tag list, and a list operation
//! ends the oldest WQE of the command QP.

#![allow(unsafe_code)]

use mlx5_hwdefs::{CQE_BYTES, Cqe, CqeFormat, CqeOpcode};

use super::retire::Step;
use super::{Completion, Poller};

/// A copy of a CQE, and the request that it retired.
#[derive(Debug)]
pub(crate) struct TagCqe {
    pub(crate) cqe: Cqe,
    /// The first half of the 128-byte entry, where a matched message may lie.
    pub(crate) scattered: Option<[u8; CQE_BYTES]>,
    pub(crate) completion: Option<Completion>,
}

impl Poller {
    /// Takes the next CQE. The command QP's requests must all be unsignalled.
    pub(crate) fn poll_tags(&mut self, command_qpn: u32) -> Option<TagCqe> {
        // The CQE is checked first, since any control message that it depends on was sent before it
        // was written.
        let is_ready = self.ring.is_ready(self.index);
        // Only a stopped command QP leaves requests to flush, and those hold no buffer.
        while self.read_messages() {
            self.flush_one();
        }
        if !is_ready {
            return None;
        }
        let cqe = self.next_cqe();
        let scattered = (cqe.op_own.format() == CqeFormat::Scatter64).then(|| {
            // SAFETY: the entry is ready, and is released only below.
            unsafe { self.ring.scattered(self.ring.entry(self.index), CqeFormat::Scatter64) }
        });
        let scattered = scattered.and_then(|bytes| bytes.try_into().ok());
        let step = match cqe.tm_event() {
            Some(event) if event.names_tag() => Step::Hidden,
            Some(_) if cqe.op_own.opcode() == CqeOpcode::NO_PACKET => {
                self.retire_oldest(command_qpn);
                Step::Hidden
            }
            _ => self.retire_cqe(&cqe, false),
        };
        self.consume();
        let completion =
            if let Step::Consumed(completion) = step { Some(completion) } else { None };
        Some(TagCqe { cqe, scattered, completion })
    }

    fn retire_oldest(&self, qpn: u32) -> Option<Completion> {
        let sq = &self.table.get(qpn)?.sq;
        let oldest = sq.outstanding().next_among(0..sq.queue().head())?;
        // SAFETY: list operations complete in order, so the device has completed the oldest.
        unsafe { oldest.sent_unless_quiet(qpn) }
    }
}
