//! An endpoint's sequenced packets, and the completions of its requests.

use mlx5_direct::{Access, Buffer, Completion};

use super::Core;
use super::peer::{Flags, Peer};
use super::request::{Reply, Transfer, Work};
use crate::links::error::LinkError;
use crate::links::event::{Envelope, Queued};
use crate::links::lane::datagram::Datagram;
use crate::links::lane::{Lane, wr_id};
use crate::links::protocol::stream::Arrival;
use crate::links::wire::packet::{Data, HEADER, Packet, Sequence};

impl Core {
    pub(crate) fn on_data(
        &mut self,
        peer: &mut Peer,
        sequence: Sequence,
        buffer: Buffer,
    ) -> Result<(), LinkError> {
        let (queues, now) = (&mut self.queues, self.clock.now);
        let release = Datagram::release(&mut queues.sends);
        let arrival = peer.connection.on_data(sequence, buffer, now, &mut queues.copies, release);
        self.report_connected(peer);
        match arrival {
            Arrival::Next(buffer) => {
                self.handle_packet(peer, buffer)?;
                while let Some(buffer) = peer.connection.next_early() {
                    self.handle_packet(peer, buffer)?;
                }
            }
            Arrival::Early => {}
            Arrival::Duplicate(buffer) => {
                self.counters.duplicates += 1;
                self.queues.receives.put(buffer);
            }
            Arrival::Invalid(buffer) => {
                self.counters.stale += 1;
                self.queues.receives.put(buffer);
                // Only UD has stale packets. No other link could retransmit this one either.
                return if let Lane::Ud = peer.lane { Ok(()) } else { Err(LinkError::Protocol) };
            }
        }
        match peer.lane {
            Lane::Ud => self.ready.start_timer(peer),
            Lane::Loopback => peer.connection.acknowledge_self(),
            _ => {}
        }
        self.advance_requests(peer)
    }

    /// Acts on the next packet of an endpoint's stream.
    fn handle_packet(&mut self, peer: &mut Peer, mut buffer: Buffer) -> Result<(), LinkError> {
        let Some(Packet::Data { data, .. }) = Packet::parse(&buffer) else {
            return Err(LinkError::Protocol);
        };
        match data {
            Data::Message { id, header } => {
                buffer.advance(HEADER);
                let envelope = Envelope { endpoint: peer.endpoint(), id, header };
                self.events.push_back(Queued::Message(envelope, buffer));
                return Ok(());
            }
            Data::Put(remote, bytes) => {
                self.memory.write(self.memory.resolve(remote, Access::REMOTE_WRITE)?, bytes)?;
                peer.consume();
            }
            Data::Reply(bytes) => {
                self.on_reply(peer, bytes).ok_or(LinkError::Protocol)?;
                peer.consume();
            }
            Data::Get(remote) => self.queue_reply(peer, Reply::Data(remote)),
            Data::Atomic(remote, atomic) => self.queue_reply(peer, Reply::Atomic(remote, atomic)),
        }
        self.queues.receives.put(buffer);
        Ok(())
    }

    /// Applies a reply to the oldest emulated request that awaits one. Returns `None` if it does
    /// not fit.
    fn on_reply(&mut self, peer: &mut Peer, bytes: &[u8]) -> Option<()> {
        let (has_rdma, has_atomics) = (peer.lane.has_rdma(), peer.has(Flags::ATOMICS));
        let backlog = peer.backlog.as_mut()?;
        // A get may be answered while its later pieces are pending.
        let mut begun = backlog.requests.iter_mut().take(backlog.sent + 1).enumerate();
        let (place, request) = begun.find(|(_, request)| match request.work {
            Work::Transfer(_) => !has_rdma && request.work.awaits_reply(),
            _ => !has_atomics && request.work.awaits_reply(),
        })?;
        match &mut request.work {
            Work::Transfer(Transfer { pieces, filled, .. }) => {
                let span = filled.peek(pieces, bytes.len())?.local;
                (span.len == bytes.len()).then(|| self.memory.write(span, bytes).ok())??;
                filled.advance(pieces, span.len);
            }
            Work::Atomic { found, .. } if place < backlog.sent => {
                *found = Some(u64::from_le_bytes(bytes.try_into().ok()?));
            }
            _ => return None,
        }
        Some(())
    }

    /// Handles the completion of a request on RC or DC, or of an atomic on the loopback QP.
    pub(crate) fn on_sent(
        &mut self,
        peer: &mut Peer,
        completion: &Completion,
    ) -> Result<(), LinkError> {
        completion.result().map_err(|failure| failure.status())?;
        match completion.id() & wr_id::MASK {
            wr_id::COUNTED => peer.completed = peer.completed.wrapping_add(1),
            wr_id::LOOPBACK_ATOMIC => {
                let reply = peer.backlog.as_mut().and_then(|backlog| backlog.replies.front_mut());
                if let Some((reply, found)) = reply.zip(completion.fetched()) {
                    *reply = Reply::Found(found);
                }
                return self.advance_requests(peer);
            }
            _ => {}
        }
        if let Lane::Dc(lane) = &mut peer.lane
            && peer.completed == peer.posted
        {
            self.queues.dc.release(lane);
        }
        if let Some((value, backlog)) = completion.fetched().zip(peer.backlog.as_mut()) {
            let waiting = backlog.requests.iter_mut().find_map(|request| match &mut request.work {
                Work::Atomic { found: found @ None, .. } => Some(found),
                _ => None,
            });
            waiting.into_iter().for_each(|found| *found = Some(value));
        }
        self.advance_requests(peer)
    }
}
