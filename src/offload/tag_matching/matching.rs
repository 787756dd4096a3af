//! What each CQE of a tag-matching SRQ means. Nothing here touches the device, or trusts it.

use std::collections::VecDeque;

use mlx5_hwdefs::{CqeOpcode, Rendezvous, TmEvent, TmOp, Tmh, TmhOp};

use super::list::{List, Phase, Tag};
use super::queues::Entry;
use super::spares::Spares;
use super::{Envelope, Peer, Received, TagError, TagEvent, Unexpected};
use crate::error::{Failure, Operation};
use crate::memory::Buffer;

/// What follows from a CQE.
#[derive(Debug)]
pub(super) enum Outcome {
    Event(TagEvent),
    /// A message that has yet to be compared with the tags, and whether the device counted it just
    /// now. That is put off until the caller is about to hear of it, so no tag can come between.
    Unmatched(Unexpected, bool),
    /// Software must read the data of this rendezvous.
    Fetch(Received, Rendezvous),
    /// The peer has read the data of the rendezvous with this header.
    Finished(Peer, Tmh),
    /// The peer's matching QP has failed, or may have.
    Suspect(Peer, Option<Failure>),
}

#[derive(Debug)]
pub(super) struct Matching {
    pub(super) list: List,
    pub(super) spares: Spares,
    pub(super) outcomes: VecDeque<Outcome>,
    /// Why the command QP failed.
    pub(super) failure: Option<Failure>,
    /// CQEs and messages that made no sense.
    pub(super) strays: u64,
}

impl Matching {
    pub(super) fn new(tags: u16, depth: u16) -> Self {
        let (list, spares) = (List::new(tags), Spares::new(depth));
        Self { list, spares, outcomes: VecDeque::new(), failure: None, strays: 0 }
    }

    pub(super) fn emit(&mut self, event: TagEvent) {
        self.outcomes.push_back(Outcome::Event(event));
    }

    /// Takes in a CQE. `peer` is the connection that its QP number belongs to.
    pub(super) fn handle(&mut self, entry: &Entry, peer: Option<Peer>) {
        let cqe = &entry.cqe;
        let understood = match (cqe.op_own.opcode(), cqe.tm_event()) {
            // A match whose data is yet to come has the opcode of a list operation.
            (_, Some(event)) if event.names_tag() => self.tagged(entry, event, peer),
            (CqeOpcode::NO_PACKET, Some(event)) => self.list_operation(entry, event),
            (CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR, _) => self.error(entry, peer),
            (opcode, _) if !opcode.is_receive() => None,
            (_, event) => self.untagged(entry, event == Some(TmEvent::UNEXPECTED), peer),
        };
        self.strays += u64::from(understood.is_none());
    }

    fn list_operation(&mut self, entry: &Entry, event: TmEvent) -> Option<()> {
        let op = match event {
            TmEvent::APPEND => TmOp::APPEND,
            TmEvent::REMOVE => TmOp::REMOVE,
            TmEvent::NOP => TmOp::NOP,
            _ => return None,
        };
        let result = entry.cqe.tm_cqe();
        if let Some(tag) = self.list.complete(op, result.succeeded(), result.hw_phase_cnt.get())? {
            self.end_unmatched(tag);
        }
        Some(())
    }

    /// Ends a tag that the device has let go without a match.
    fn end_unmatched(&mut self, Tag { receive, phase, .. }: Tag) {
        match phase {
            Phase::Removing(Some(message)) => self.accept(message, receive),
            Phase::Removing(None) | Phase::Listed => self.emit(receive.fail(TagError::Removed)),
            Phase::Matched(_) => self.emit(receive.fail(TagError::Cancelled)),
        }
    }

    /// Receives a message in software.
    pub(super) fn accept(&mut self, message: Unexpected, receive: Received) {
        let receive = Received { envelope: Some(message.envelope), ..receive };
        self.outcomes.push_back(match message.rendezvous {
            Some(request) => Outcome::Fetch(receive, request),
            None => Outcome::Event(receive.fill(&message.buffer)),
        });
        self.spares.push(message.buffer);
    }

    fn error(&mut self, Entry { cqe, .. }: &Entry, peer: Option<Peer>) -> Option<()> {
        let (error, is_receive) = (cqe.error()?, cqe.op_own.opcode() == CqeOpcode::RESP_ERR);
        let failure = Failure {
            id: 0,
            qpn: cqe.qpn(),
            operation: if is_receive { Operation::Receive } else { Operation::Nop },
            syndrome: error.syndrome,
            vendor_syndrome: error.vendor_syndrome,
        };
        match peer {
            Some(peer) => self.outcomes.push_back(Outcome::Suspect(peer, Some(failure))),
            None if !is_receive => _ = self.failure.get_or_insert(failure),
            None => {}
        }
        if is_receive {
            let buffer = self.spares.take(cqe.wqe_counter.get())?;
            self.spares.push(buffer);
        }
        Some(())
    }

    fn tagged(&mut self, entry: &Entry, event: TmEvent, peer: Option<Peer>) -> Option<()> {
        let (cqe, index) = (&entry.cqe, entry.cqe.app_info.get());
        let tag = self.list.tag(index)?;
        let is_software = match (&tag.phase, event) {
            (Phase::Matched(_), _) if event.is_match() => return None,
            (Phase::Matched(is_software), _) => *is_software,
            (_, TmEvent::EXPECTED) => return None,
            _ => {
                // A cancellation that comes alone stands for the match too.
                tag.receive.envelope = peer.map(|peer| Envelope::new(peer, cqe.tmh()));
                matches!(
                    event,
                    TmEvent::CONSUMED_SW_RENDEZVOUS | TmEvent::CONSUMED_MSG_SW_RENDEZVOUS
                )
            }
        };
        if let Some(message) = self.list.advance(index, Phase::Matched(is_software)) {
            // The device did not hold the tag back after all, so the message needs another.
            self.outcomes.push_back(Outcome::Unmatched(message, false));
        }
        if matches!(event, TmEvent::CONSUMED | TmEvent::CONSUMED_SW_RENDEZVOUS) {
            return Some(());
        }

        let mut receive = self.list.take(index)?.receive;
        if event == TmEvent::CANCELED {
            self.emit(receive.fail(TagError::Cancelled));
            self.outcomes.extend(peer.map(|peer| Outcome::Suspect(peer, None)));
            return Some(());
        }
        let (len, data) = (cqe.byte_cnt.get(), entry.data());
        if data.is_none() {
            receive.buffer.set_filled(len, 0);
        }
        receive.offloaded = !is_software;
        let outcome = match data {
            _ if is_software => match Rendezvous::parse(data.unwrap_or(&receive.buffer)) {
                Some(request) => Outcome::Fetch(receive, request),
                None => Outcome::Event(receive.fail(TagError::Cancelled)),
            },
            Some(data) => Outcome::Event(receive.fill(data)),
            None => Outcome::Event(receive.end(len as usize)),
        };
        self.outcomes.push_back(outcome);
        Some(())
    }

    /// A message in one of the SRQ's own entries.
    fn untagged(&mut self, entry: &Entry, is_counted: bool, peer: Option<Peer>) -> Option<()> {
        let sorted = self.spares.take(entry.cqe.wqe_counter.get()).and_then(|buffer| {
            let sorted = Self::sort(entry, is_counted, peer, buffer);
            sorted.map_err(|buffer| self.spares.push(buffer)).ok()
        });
        let Some((outcome, spare)) = sorted else {
            if is_counted {
                self.list.count_unexpected();
            }
            return None;
        };
        spare.into_iter().for_each(|buffer| self.spares.push(buffer));
        self.outcomes.push_back(outcome);
        Some(())
    }

    /// What a message is, and its buffer if that is no longer needed.
    fn sort(
        entry: &Entry,
        is_counted: bool,
        peer: Option<Peer>,
        mut buffer: Buffer,
    ) -> Result<(Outcome, Option<Buffer>), Buffer> {
        let len = entry.cqe.byte_cnt.get();
        let is_whole = len as usize <= buffer.capacity() && entry.cqe.tm_event().is_some();
        let Some(peer) = peer.filter(|_| is_whole) else { return Err(buffer) };
        match entry.data() {
            Some(data) => _ = buffer.scatter(data),
            None => _ = buffer.set_filled(len, 0),
        }
        match (buffer.first().copied().map(TmhOp), Tmh::parse(&buffer)) {
            _ if is_counted => {
                Ok((Outcome::Unmatched(Unexpected::parse(peer, buffer)?, true), None))
            }
            (Some(TmhOp::FINISHED), Some(tmh)) => Ok((Outcome::Finished(peer, tmh), Some(buffer))),
            (Some(TmhOp::NO_TAG), _) => {
                buffer.advance(size_of::<TmhOp>());
                Ok((Outcome::Event(TagEvent::Untagged(peer, buffer)), None))
            }
            _ => Err(buffer),
        }
    }

    /// Gives an [`Outcome::Unmatched`] to a tag, or else back.
    pub(super) fn offer(&mut self, message: Unexpected, is_counted: bool) -> Option<Unexpected> {
        let message = self.list.claim(message);
        if is_counted {
            self.list.count_unexpected();
        }
        message
    }

    /// Cancels the transfers from a peer whose QP has stopped, and has no CQE left.
    pub(super) fn cancel_from(&mut self, peer: Peer) {
        let is_peers = |tag: &mut Tag| tag.receive.envelope.is_some_and(|from| from.peer == peer);
        for index in self.list.indexes() {
            if self.list.tag(index).is_some_and(is_peers)
                && let Some(tag) = self.list.take(index)
            {
                self.end_unmatched(tag);
            }
        }
    }

    /// Ends every tag. The SRQ must be gone.
    pub(super) fn end_all(&mut self) {
        for index in self.list.indexes() {
            self.list.take(index).into_iter().for_each(|tag| self.end_unmatched(tag));
        }
    }
}
