//! One connection: a sending QP, a matching QP, and what is under way on them.

use std::collections::VecDeque;

use mlx5_hwdefs::{Rendezvous, Tmh, TmhOp};

use super::matching::Matching;
use super::{Envelope, Peer, Received, Sent, TagAddress, TagError, TagEvent};
use crate::error::{Error, ErrorKind, Failure, PostError, QpState, Result, Status};
use crate::memory::{Refused, RemoteRegion};
use crate::qp::{QueuePair, Rc, Request, Responder, kind};
use crate::queue::Completion;

/// A request in the send queue. All are signalled, so they complete in this order.
#[derive(Debug)]
enum Posted {
    Message(u64),
    Read {
        id: u64,
        envelope: Option<Envelope>,
        len: usize,
    },
    /// A rendezvous request, or its "finished" message.
    Headers,
}

/// A step of a software rendezvous that waits for room in the send queue.
#[derive(Debug)]
enum RendezvousStep {
    Read(Received, Rendezvous),
    Finish(Rendezvous),
}

pub(super) struct Connection {
    pub(super) peer: Peer,
    sending: QueuePair<Rc>,
    matching: Responder,
    posted: VecDeque<Posted>,
    backlog: VecDeque<RendezvousStep>,
    /// The ids of the unfinished rendezvous, by the `app_ctx` that they were sent with.
    rendezvous: Box<[Option<u64>]>,
    free_contexts: VecDeque<u32>,
    cause: Option<Failure>,
    pub(super) failed: bool,
    /// Whether the caller has disconnected the peer.
    pub(super) closed: bool,
}

impl Connection {
    /// `sending` has a receive for each "finished" message that the peer's device may send.
    pub(super) fn new(peer: Peer, sending: QueuePair<Rc>, matching: Responder) -> Self {
        let contexts = sending.recv_outstanding() as u32;
        Self {
            peer,
            posted: VecDeque::with_capacity(sending.limits().send_depth),
            sending,
            matching,
            backlog: VecDeque::new(),
            rendezvous: (0..contexts).map(|_| None).collect(),
            free_contexts: (0..contexts).collect(),
            cause: None,
            failed: false,
            closed: false,
        }
    }

    pub(super) fn address(&self) -> TagAddress {
        let matching = self.matching.address();
        TagAddress::new(self.sending.address(), matching.qpn(), matching.psn())
    }

    pub(super) fn is_unconnected(&self) -> bool {
        self.sending.state() == QpState::Unconnected
    }

    pub(super) fn connect(&mut self, to: &TagAddress) -> Result<()> {
        self.sending.connect(&to.matching())?;
        self.matching.connect(&to.sending())
    }

    pub(super) fn sends_outstanding(&self) -> usize {
        self.posted.len() + self.backlog.len() + self.rendezvous.len() - self.free_contexts.len()
    }

    /// Posts and rings the message that `post` names.
    pub(super) fn send<E>(
        &mut self,
        id: u64,
        post: impl FnOnce(&mut QueuePair<Rc>, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        post(&mut self.sending, self.peer.slot.into())?;
        self.posted.push_back(Posted::Message(id));
        self.sending.ring();
        Ok(())
    }

    fn headers(&mut self) -> Request<'_, kind::Message> {
        self.sending.send().signaled(self.peer.slot.into())
    }

    pub(super) fn send_rendezvous(
        &mut self,
        tag: u64,
        data: RemoteRegion,
        id: u64,
    ) -> Result<(), PostError> {
        let context = *self.free_contexts.front().ok_or(PostError::Full)?;
        let request = Rendezvous::new(context, tag, data.addr(), data.rkey(), data.len() as u32);
        self.headers().inline(&request.to_bytes())?;
        self.posted.push_back(Posted::Headers);
        self.free_contexts.pop_front();
        self.rendezvous[context as usize] = Some(id);
        self.sending.ring();
        Ok(())
    }

    /// Ends the rendezvous that a "finished" message names.
    pub(super) fn finished(&mut self, tmh: Option<Tmh>, out: &mut Matching) {
        let context = tmh.filter(|tmh| tmh.opcode == TmhOp::FINISHED).map(|tmh| tmh.app_ctx.get());
        if context.and_then(|context| self.end_rendezvous(context, Ok(()), out)).is_none() {
            out.unmatched_cqes += 1;
        }
    }

    fn end_rendezvous(
        &mut self,
        context: u32,
        result: Result<(), TagError>,
        out: &mut Matching,
    ) -> Option<()> {
        let id = self.rendezvous.get_mut(context as usize)?.take()?;
        self.free_contexts.push_back(context);
        out.emit(TagEvent::Sent(Sent { id, peer: self.peer, result, buffer: None }));
        Some(())
    }

    /// Reads what fits of a rendezvous's data, and tells the sender.
    pub(super) fn read(&mut self, receive: Received, request: Rendezvous, out: &mut Matching) {
        self.backlog.push_back(RendezvousStep::Read(receive, request));
        self.post_backlog(out);
    }

    fn post_backlog(&mut self, out: &mut Matching) {
        while (self.sending.send_free() > 0 || self.failed || self.closed)
            && let Some(step) = self.backlog.pop_front()
        {
            match step {
                RendezvousStep::Read(Received { id, envelope, buffer, .. }, request) => {
                    let (rvh, len) = (request.rvh, request.rvh.len.get() as usize);
                    let data = RemoteRegion::new(rvh.va.get(), len as u64, rvh.rkey.get());
                    let fitting = len.min(buffer.capacity());
                    let read = self.sending.read(data).signaled(self.peer.slot.into());
                    match read.into_buffer(buffer, fitting).map_err(Refused::into_buffer) {
                        Ok(()) => {
                            self.posted.push_back(Posted::Read { id, envelope, len });
                            self.backlog.push_front(RendezvousStep::Finish(request));
                        }
                        Err(buffer) => buffer.into_iter().for_each(|buffer| {
                            let receive = Received { envelope, ..Received::new(id, buffer) };
                            out.emit(receive.fail(TagError::Cancelled));
                        }),
                    }
                }
                RendezvousStep::Finish(request) => {
                    // The fence keeps the sender from reusing its memory before the READ has ended.
                    if self.headers().fence().inline(&request.finished().to_bytes()).is_ok() {
                        self.posted.push_back(Posted::Headers);
                    }
                }
            }
        }
        self.sending.ring();
    }

    /// Handles a completion of the sending QP, and returns its failure if it has one.
    pub(super) fn complete(&mut self, done: Completion, out: &mut Matching) -> Option<Failure> {
        let failure = done.result().err();
        let error = failure.map(|failure| match failure.status() {
            Status::Flushed => TagError::Cancelled,
            _ => TagError::Failed(failure),
        });
        if done.operation().is_receive() {
            let buffer = done.into_buffer().filter(|_| failure.is_none());
            if let Some(buffer) = buffer {
                self.finished(Tmh::parse(&buffer), out);
                // Only a failed QP refuses the receive, and a failed QP needs none.
                let _ = self.sending.receive(self.peer.slot.into(), buffer);
            }
            return failure;
        }
        match (self.posted.pop_front(), done.into_buffer()) {
            (Some(Posted::Message(id)), buffer) => {
                let result = error.map_or(Ok(()), Err);
                out.emit(TagEvent::Sent(Sent { id, peer: self.peer, result, buffer }));
            }
            (Some(Posted::Read { id, envelope, len }), Some(buffer)) => {
                let receive = Received { id, envelope, error: None, offloaded: false, buffer };
                out.emit(match error {
                    Some(error) => receive.fail(error),
                    None => receive.end(len),
                });
            }
            _ => {}
        }
        if !self.backlog.is_empty() {
            self.post_backlog(out);
        }
        failure
    }

    /// Whether the device has moved the matching QP to the error state, which it can do without a
    /// CQE.
    pub(super) fn is_in_error(&self) -> bool {
        self.matching.is_in_error()
    }

    pub(super) fn note_cause(&mut self, failure: Option<Failure>) {
        self.cause = self.cause.or(failure.filter(|failure| failure.status() != Status::Flushed));
    }

    pub(super) fn check(&self) -> Result<()> {
        let (sending, matching) = (self.sending.qpn(), self.matching.address().qpn());
        let what = format!("the connection of QPs {sending:#x} and {matching:#x} has failed");
        let fix = "disconnect it and connect anew";
        match self.cause {
            _ if !self.failed => Ok(()),
            Some(cause) => Err(Error::failed(cause, format!("{what}: {cause}; {fix}"))),
            None => {
                let usual = "an eager message was longer than its buffer, the data of a \
                             rendezvous could not be read, or the peer is gone";
                Err(Error::new(ErrorKind::Failed, format!("{what}: {usual}; {fix}")))
            }
        }
    }

    /// Stops both QPs, and returns the index in the SRQ's CQ where the matching QP's CQEs end.
    pub(super) fn stop(&mut self) -> Result<u64> {
        let aborted = self.sending.abort();
        let end = self.matching.stop()?;
        aborted.map(|()| end)
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.sending.send_outstanding() + self.sending.recv_outstanding() == 0
    }

    /// Ends the rendezvous that still wait, once the connection has stopped and all its CQEs have
    /// been polled.
    pub(super) fn finish(&mut self, out: &mut Matching) {
        let error = self.cause.map_or(TagError::Cancelled, TagError::Failed);
        for context in 0..self.rendezvous.len() as u32 {
            self.end_rendezvous(context, Err(error), out);
        }
        self.post_backlog(out);
        out.cancel_from(self.peer);
    }
}
