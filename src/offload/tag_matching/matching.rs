//! What each CQE of a tag-matching SRQ means. Nothing here touches the device, or trusts it.

use std::collections::VecDeque;

use mlx5_hwdefs::{Cqe, CqeFormat, CqeOpcode, Rendezvous, TmEvent, TmOp, Tmh, TmhOp};

use super::list::{List, Phase, Tag};
use super::{Envelope, Peer, Received, TagError, TagEvent, Unexpected};
use crate::error::{Failure, Operation};
use crate::memory::Buffer;
use crate::queue::{Completion, TagCqe};

/// What follows from a CQE.
#[derive(Debug)]
pub(super) enum Outcome {
    Event(TagEvent),
    /// A message that has yet to be compared with the tags, and whether the device has counted it.
    /// The comparison is put off until the caller is about to see the message, so that no tag can
    /// be added in between.
    Unmatched(Unexpected, bool),
    /// Software must read the data of this rendezvous.
    Read(Received, Rendezvous),
    /// The peer has read the data of the rendezvous with this header.
    Finished(Peer, Tmh),
    /// The peer's matching QP has failed, or may have.
    CheckPeer(Peer, Option<Failure>),
}

#[derive(Debug)]
pub(super) struct Matching {
    pub(super) list: List,
    /// Buffers for unexpected messages that wait for an entry of the SRQ.
    pub(super) unposted: VecDeque<Buffer>,
    pub(super) outcomes: VecDeque<Outcome>,
    /// Why the command QP failed.
    pub(super) failure: Option<Failure>,
    /// The number of CQEs and messages that made no sense.
    pub(super) unmatched_cqes: u64,
}

impl Matching {
    pub(super) fn new(tags: u16) -> Self {
        let (unposted, outcomes) = Default::default();
        Self { list: List::new(tags), unposted, outcomes, failure: None, unmatched_cqes: 0 }
    }

    pub(super) fn emit(&mut self, event: TagEvent) {
        self.outcomes.push_back(Outcome::Event(event));
    }

    /// Handles a CQE. `peer` is the connection that the CQE's QP number belongs to.
    pub(super) fn handle(
        &mut self,
        TagCqe { cqe, scattered, completion }: TagCqe,
        peer: Option<Peer>,
    ) {
        let understood = match (cqe.op_own.opcode(), cqe.tm_event()) {
            // A match whose data is yet to come has the opcode of a list operation.
            (_, Some(event)) if event.names_tag() => {
                let own = cqe.to_bytes();
                let data = match cqe.op_own.format() {
                    CqeFormat::Scatter32 => Some(&own[..Cqe::SCATTER32_BYTES]),
                    _ => scattered.as_ref().map(|bytes| &bytes[..]),
                };
                self.tagged(&cqe, data, event, peer)
            }
            (CqeOpcode::NO_PACKET, Some(event)) => self.list_operation(&cqe, event),
            (CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR, _) => self.error(&cqe, completion, peer),
            (opcode, _) if !opcode.is_receive() => None,
            (_, event) => self.unmatched(completion, event, peer),
        };
        self.unmatched_cqes += u64::from(understood.is_none());
    }

    fn list_operation(&mut self, cqe: &Cqe, event: TmEvent) -> Option<()> {
        let op = match event {
            TmEvent::APPEND => TmOp::APPEND,
            TmEvent::REMOVE => TmOp::REMOVE,
            TmEvent::NOP => TmOp::NOP,
            _ => return None,
        };
        let result = cqe.tm_cqe();
        if let Some(tag) = self.list.complete(op, result.succeeded(), result.hw_phase_cnt.get())? {
            self.end_unmatched(tag);
        }
        Some(())
    }

    /// Ends a tag that the device has released without a match.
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
            Some(request) => Outcome::Read(receive, request),
            None => Outcome::Event(receive.fill(&message.buffer)),
        });
        self.unposted.push_back(message.buffer);
    }

    fn error(
        &mut self,
        cqe: &Cqe,
        completion: Option<Completion>,
        peer: Option<Peer>,
    ) -> Option<()> {
        let (error, is_receive) = (cqe.error()?, cqe.op_own.opcode() == CqeOpcode::RESP_ERR);
        let failure = Failure {
            id: 0,
            qpn: cqe.qpn(),
            operation: if is_receive { Operation::Receive } else { Operation::Nop },
            syndrome: error.syndrome,
            vendor_syndrome: error.vendor_syndrome,
        };
        match peer {
            Some(peer) => self.outcomes.push_back(Outcome::CheckPeer(peer, Some(failure))),
            None if !is_receive => _ = self.failure.get_or_insert(failure),
            None => {}
        }
        if is_receive {
            self.unposted.push_back(completion?.into_buffer()?);
        }
        Some(())
    }

    /// `data` is the part of the CQE that holds the message, unless the message is in its buffer.
    fn tagged(
        &mut self,
        cqe: &Cqe,
        data: Option<&[u8]>,
        event: TmEvent,
        peer: Option<Peer>,
    ) -> Option<()> {
        let index = cqe.app_info.get();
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
            // The device did not hold the tag back after all, so the message needs another tag.
            self.outcomes.push_back(Outcome::Unmatched(message, false));
        }
        if matches!(event, TmEvent::CONSUMED | TmEvent::CONSUMED_SW_RENDEZVOUS) {
            return Some(());
        }

        let mut receive = self.list.take(index)?.receive;
        if event == TmEvent::CANCELED {
            self.emit(receive.fail(TagError::Cancelled));
            self.outcomes.extend(peer.map(|peer| Outcome::CheckPeer(peer, None)));
            return Some(());
        }
        let len = cqe.byte_cnt.get();
        let data = data.map(|data| data.get(..len as usize).unwrap_or(data));
        if data.is_none() {
            receive.buffer.set_filled(len, 0);
        }
        receive.offloaded = !is_software;
        let outcome = match data {
            _ if is_software => match Rendezvous::parse(data.unwrap_or(&receive.buffer)) {
                Some(request) => Outcome::Read(receive, request),
                None => Outcome::Event(receive.fail(TagError::Cancelled)),
            },
            Some(data) => Outcome::Event(receive.fill(data)),
            None => Outcome::Event(receive.end(len as usize)),
        };
        self.outcomes.push_back(outcome);
        Some(())
    }

    /// Handles a message that the device put in one of the SRQ's own entries.
    fn unmatched(
        &mut self,
        completion: Option<Completion>,
        event: Option<TmEvent>,
        peer: Option<Peer>,
    ) -> Option<()> {
        let is_counted = event == Some(TmEvent::UNEXPECTED);
        let is_whole =
            event.is_some() && completion.as_ref().is_some_and(|done| done.result().is_ok());
        let buffer = completion.and_then(Completion::into_buffer);
        let outcome = buffer.and_then(|buffer| {
            let outcome = match peer.filter(|_| is_whole) {
                Some(peer) => self.classify(peer, buffer, is_counted),
                None => Err(buffer),
            };
            outcome.map_err(|buffer| self.unposted.push_back(buffer)).ok()
        });
        if outcome.is_none() && is_counted {
            self.list.count_unexpected();
        }
        outcome.map(|outcome| self.outcomes.push_back(outcome))
    }

    /// Reads a message's header. Returns the buffer if the header makes no sense.
    fn classify(
        &mut self,
        peer: Peer,
        mut buffer: Buffer,
        is_counted: bool,
    ) -> Result<Outcome, Buffer> {
        match (buffer.first().copied().map(TmhOp), Tmh::parse(&buffer)) {
            _ if is_counted => Ok(Outcome::Unmatched(Unexpected::parse(peer, buffer)?, true)),
            (Some(TmhOp::FINISHED), Some(tmh)) => {
                self.unposted.push_back(buffer);
                Ok(Outcome::Finished(peer, tmh))
            }
            (Some(TmhOp::NO_TAG), _) => {
                buffer.advance(size_of::<TmhOp>());
                Ok(Outcome::Event(TagEvent::Untagged(peer, buffer)))
            }
            _ => Err(buffer),
        }
    }

    /// Gives an [`Outcome::Unmatched`] message to a tag. Returns the message if no tag matches.
    pub(super) fn match_in_software(
        &mut self,
        message: Unexpected,
        is_counted: bool,
    ) -> Option<Unexpected> {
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

    /// Ends every tag. The SRQ's QPs must all have been stopped.
    pub(super) fn end_all(&mut self) {
        for index in self.list.indexes() {
            self.list.take(index).into_iter().for_each(|tag| self.end_unmatched(tag));
        }
    }
}
