//! The target's side of emulated gets and atomics.

use mlx5_direct::{Access, QpState, RemoteRegion, Status};

use super::Core;
use super::loopback_qp::LoopbackQp;
use super::peer::Peer;
use super::request::{Backlog, Reply};
use crate::links::error::LinkError;
use crate::links::lane::send_queue::{Qp, SendQueue, ring};
use crate::links::lane::{Stall, wr_id};
use crate::links::protocol::REPLY_CREDITS;
use crate::links::wire::MAX_SHORT;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Atomic, BaseHeader, kind};

impl Core {
    pub(crate) fn queue_reply(&mut self, peer: &mut Peer, reply: Reply) {
        self.free_lists.backlog(&mut peer.backlog).replies.push_back(reply);
        self.ready.start_timer(peer);
    }

    /// Sends replies in the order of their requests, which is how the peer matches them.
    pub(crate) fn send_replies(
        &mut self,
        peer: &mut Peer,
        backlog: &mut Backlog,
        left: &mut usize,
    ) -> Result<(), Stall> {
        while let Some(reply) = backlog.replies.front_mut() {
            if *left == 0 {
                return Err(Stall::Yield);
            }
            let rest = match *reply {
                Reply::Data(remote) => self.serve_get(peer, remote)?,
                Reply::Atomic(remote, atomic) => Some(self.serve_atomic(peer, remote, atomic)?),
                Reply::Running => return Err(Stall::Peer),
                Reply::Found(found) => {
                    let base = BaseHeader::new(kind::REPLY, 0);
                    self.send_copy(peer, base, [&found.to_le_bytes(), &[]], REPLY_CREDITS)?;
                    None
                }
            };
            *left -= 1;
            match rest {
                Some(rest) => *reply = rest,
                None => {
                    backlog.replies.pop_front();
                    peer.consume();
                }
            }
        }
        Ok(())
    }

    /// Sends one packet of a get's reply. The data is copied, as the MR may be gone by a
    /// retransmission.
    fn serve_get(&mut self, peer: &mut Peer, remote: RemoteRegion) -> Result<Option<Reply>, Stall> {
        let span = self.memory.resolve(remote, Access::REMOTE_READ)?;
        peer.check_credit(&mut self.queues, REPLY_CREDITS)?;
        let (len, base) = (span.len.min(peer.max_packed()), BaseHeader::new(kind::REPLY, 0));
        if len <= MAX_SHORT {
            let bytes = &mut [0; MAX_SHORT][..len];
            self.memory.read(span, bytes)?;
            self.send_copy(peer, base, [bytes, &[]], REPLY_CREDITS)?;
        } else if self.budget.has_room(len)
            || peer.connection.has_arrived(peer.connection.next_seq())
        {
            self.post_span(peer, base, &[], span.part(0, len))?;
        } else {
            // The copies are held for the peer's sake, so at the budget it gets one at a time.
            return Err(Stall::Peer);
        }
        Ok((len < span.len).then(|| Reply::Data(remote.at(len as u64))))
    }

    fn serve_atomic(
        &mut self,
        peer: &Peer,
        remote: RemoteRegion,
        atomic: Atomic,
    ) -> Result<Reply, Stall> {
        let span = self.memory.resolve(remote, Access::REMOTE_ATOMIC)?;
        if !remote.addr().is_multiple_of(8) {
            return Err(LinkError::RemoteAccess.into());
        }
        if self.address.atomics == 0 {
            let mut word = [0; 8];
            self.memory.read(span, &mut word)?;
            let found = u64::from_ne_bytes(word);
            let stored = atomic.apply(found).to_ne_bytes();
            self.memory.write(span, &stored)?;
            return Ok(Reply::Found(found));
        }
        let LoopbackQp { qp, running } = match &mut self.loopback_qp {
            Some(loopback) => &mut **loopback,
            none => none
                .insert(LoopbackQp::new(&self.queues).ok_or(LinkError::Device(Status::General))?),
        };
        if qp.send_free() == 0 {
            return Err(Stall::Retry);
        }
        let buffer = self.queues.sends.get().or_else(|| self.queues.reserve.try_get());
        let buffer = buffer.ok_or(Stall::Retry)?;
        let queue = SendQueue { qp: Qp::Rc(qp), id: wr_id::LOOPBACK_ATOMIC, signaled: true };
        queue.atomic(remote, atomic).into_buffer(buffer)?;
        ring(qp, &mut self.queues.register);
        running.push_back((peer.endpoint(), span.memory));
        self.memory.pin(span.memory);
        Ok(Reply::Running)
    }

    /// Releases the oldest atomic on the loopback QP, and returns the endpoint that asked for it.
    pub(crate) fn retire_loopback_atomic(&mut self) -> Option<Endpoint> {
        let loopback_qp = self.loopback_qp.as_mut()?;
        let (endpoint, memory) = loopback_qp.running.pop_front()?;
        if loopback_qp.running.is_empty() && loopback_qp.qp.state() == QpState::Failed {
            self.loopback_qp = None;
        }
        self.memory.unpin(memory);
        Some(endpoint)
    }
}
