//! The pending queue, which sends an endpoint's requests in turns and ends them in order.

use super::peer::{Flags, Peer};
use super::request::{Backlog, DoneWhen, Notify, Request, Work};
use super::{Core, FlushAll};
use crate::links::error::LinkError;
use crate::links::event::Queued;
use crate::links::lane::Stall;
use crate::links::protocol::State;
use crate::links::wire::id::Endpoint;

/// The most packets or WQEs that an endpoint sends in one turn.
const TURN: usize = 32;

impl Core {
    /// Adds a request, and starts it unless others are pending. On an error the endpoint must end.
    pub(crate) fn submit(
        &mut self,
        peer: &mut Peer,
        work: Work,
        notify: Notify,
    ) -> Result<(), LinkError> {
        work.spans().for_each(|span| self.memory.pin(span.memory));
        self.budget.copied.add(work.copied());
        let backlog = self.free_lists.backlog(&mut peer.backlog);
        let must_wait = backlog.has_pending();
        backlog.requests.push_back(Request { work, done_when: DoneWhen::Now, notify });
        self.ready.start_timer(peer);
        if must_wait { Ok(()) } else { self.take_turn(peer).map(drop) }
    }

    /// Sends an endpoint's replies and requests under one doorbell. Returns whether any were sent.
    pub(crate) fn take_turn(&mut self, peer: &mut Peer) -> Result<bool, LinkError> {
        let Some(mut backlog) = peer.backlog.take() else { return Ok(false) };
        let mut left = TURN;
        // Replies go first, but a reply that waits for the device need not hold up requests.
        let outcome = match self.send_replies(peer, &mut backlog, &mut left) {
            Ok(()) | Err(Stall::Peer) => self.send_requests(peer, &mut backlog, &mut left),
            stalled => stalled,
        };
        peer.ring(&mut self.queues);
        peer.backlog = Some(backlog);
        match outcome {
            Err(Stall::Fatal(cause)) => return Err(cause),
            Err(stall) => self.ready.schedule(peer, stall),
            Ok(()) => {}
        }
        self.retire(peer)?;
        peer.update_fast_path();
        self.send_control(peer);
        Ok(left < TURN)
    }

    fn send_requests(
        &mut self,
        peer: &mut Peer,
        backlog: &mut Backlog,
        left: &mut usize,
    ) -> Result<(), Stall> {
        while let Some(request) = backlog.requests.get_mut(backlog.sent) {
            if *left == 0 {
                return Err(Stall::Yield);
            }
            if let Work::Fence = request.work
                && backlog.sent > 0
            {
                self.retire_from(peer, backlog);
                if backlog.sent > 0 {
                    return Err(Stall::Peer);
                }
                continue;
            }
            if let Some(done_when) = self.issue(peer, &mut request.work)? {
                request.done_when = done_when;
                backlog.sent += 1;
            }
            *left -= 1;
        }
        Ok(())
    }

    fn retire_from(&mut self, peer: &Peer, backlog: &mut Backlog) {
        let is_over = |request: &Request| {
            peer.is_done(request) && !matches!(request.notify, Notify::Close(_))
        };
        while backlog.sent > 0 && backlog.requests.front().is_some_and(is_over) {
            backlog.sent -= 1;
            if let Some(request) = backlog.requests.pop_front() {
                self.finish(peer.endpoint(), request, Ok(()));
            }
        }
    }

    /// Ends the requests that are done. Returns [`LinkError::Closed`] once both sides have flushed.
    pub(crate) fn retire(&mut self, peer: &mut Peer) -> Result<(), LinkError> {
        let Some(mut backlog) = peer.backlog.take() else { return Ok(()) };
        self.retire_from(peer, &mut backlog);
        if backlog.is_empty() {
            self.free_lists.put_backlog(backlog);
            return Ok(());
        }
        // Only the flush of a close stays at the front when it is done.
        let is_flushed = backlog.sent > 0 && peer.is_done(&backlog.requests[0]);
        peer.backlog = Some(backlog);
        if is_flushed && peer.connection.state() == State::Open {
            peer.connection.close();
            self.ready.start_timer(peer);
        }
        if is_flushed && peer.has(Flags::PEER_CLOSED) { Err(LinkError::Closed) } else { Ok(()) }
    }

    /// Retires and schedules whatever a packet or a completion of this endpoint has made ready.
    #[inline]
    pub(crate) fn advance_requests(&mut self, peer: &mut Peer) -> Result<(), LinkError> {
        if peer.backlog.is_some() {
            self.retire(peer)?;
            if peer.backlog.as_ref().is_some_and(|it| it.has_pending() || !it.replies.is_empty()) {
                self.ready.schedule(peer, Stall::Yield);
            }
        }
        self.ready.schedule_control(peer);
        Ok(())
    }

    /// Frees a request's resources, and reports its end.
    pub(crate) fn finish(
        &mut self,
        endpoint: Endpoint,
        request: Request,
        result: Result<(), LinkError>,
    ) {
        request.work.spans().for_each(|span| self.memory.unpin(span.memory));
        self.budget.copied.sub(request.work.copied());
        let mut result = result.map(|()| 0);
        match request.work {
            Work::Transfer(transfer) => self.free_lists.put_pieces(transfer.pieces),
            Work::Atomic { found: Some(found), .. } => result = result.and(Ok(found)),
            _ => {}
        }
        match request.notify {
            Notify::Token(token) | Notify::Close(Some(token)) => {
                self.events.push_back(Queued::Done { endpoint: Some(endpoint), token, result });
            }
            Notify::FlushAll(number) => self.count_flushed(number, result),
            Notify::Nobody | Notify::Close(None) => {}
        }
    }

    pub(crate) fn count_flushed(&mut self, number: u64, result: Result<u64, LinkError>) {
        let Some(flush) = self.flushes.get_mut(&number) else { return };
        (flush.left, flush.result) = (flush.left - 1, flush.result.and(result));
        if let &mut FlushAll { token, left: 0, result } = flush {
            self.flushes.remove(&number);
            self.events.push_back(Queued::Done { endpoint: None, token, result });
        }
    }
}
