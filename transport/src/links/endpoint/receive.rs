//! An endpoint's sequenced packets, and the completions of its requests.

use mlx5_direct::{Access, Completion, Operation};

use super::Core;
use super::peer::{Flags, Peer};
use super::request::{Reply, Transfer, Work};
use crate::hint::cold;
use crate::links::budget::Held;
use crate::links::error::LinkError;
use crate::links::event::{Envelope, Queued};
use crate::links::lane::datagram::Datagram;
use crate::links::lane::{Arrival, Lane, wr_id};
use crate::links::protocol::stream::Order;
use crate::links::wire::packet::{Data, HEADER, Header, Packet, Sequence, status};

impl Core {
    /// Consumes the next message of an endpoint that receives at once, and returns whether it can go
    /// to the handler now.
    #[inline(always)]
    pub(crate) fn take_message(
        &mut self,
        peer: &mut Peer,
        arrival: Arrival,
        header: &Header,
    ) -> bool {
        if arrival != Arrival::Srq {
            if arrival == Arrival::Loopback {
                return self.take_own_message(peer, header);
            } else if self.budget.is_spent() {
                return false;
            }
            self.ready.start_timer(peer);
        }
        let release = Datagram::release(&mut self.queues.sends);
        let Some(may_owe) =
            peer.connection.take_next(header.sequence(), &mut self.queues.copies, release)
        else {
            return false;
        };
        // Consume before the handler runs, so that its answer carries the credit.
        peer.connection.consume();
        if may_owe {
            cold();
            self.after_message(peer);
        }
        true
    }

    #[inline(never)]
    fn take_own_message(&mut self, peer: &mut Peer, header: &Header) -> bool {
        let is_next =
            peer.connection.take_next(header.sequence(), &mut self.queues.copies, |_| {}).is_some();
        if is_next {
            peer.consume();
        }
        is_next
    }

    #[inline(never)]
    fn after_message(&mut self, peer: &mut Peer) {
        // One acknowledgement after the last packet of a poll covers them all.
        match self.queues.polled.len() {
            0 if peer.lane.has_rdma() => self.send_control(peer),
            _ => self.ready.schedule_control(peer),
        }
    }

    /// Handles any sequenced packet. `has_handler` says that events are being delivered.
    pub(crate) fn on_data(
        &mut self,
        peer: &mut Peer,
        (sequence, data): (Sequence, Data<'_>),
        packet: &[u8],
        has_handler: bool,
    ) -> Result<(), LinkError> {
        let Self { queues, budget, .. } = self;
        let waits =
            matches!(data, Data::Message { .. }) && (peer.has(Flags::PAUSED) || !has_handler);
        // The sender of a datagram keeps it, and sends it again.
        if matches!(peer.lane, Lane::Ud)
            && (budget.is_spent() || waits && !budget.has_room(packet.len()))
        {
            return Ok(());
        }
        let (keep, release) =
            (|| Held::if_room(packet, budget), Datagram::release(&mut queues.sends));
        let order = peer.connection.on_data(sequence, keep, &mut queues.copies, release);
        self.report_connected(peer);
        match order {
            Order::Next => {
                self.handle_packet(peer, packet)?;
                while let Some(packet) = peer.connection.next_early() {
                    self.handle_packet(peer, &packet)?;
                }
            }
            Order::Early => {}
            Order::Duplicate => self.counters.duplicates += 1,
            Order::Invalid => {
                self.counters.stale += 1;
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

    /// Queues the message in `packet` for the handler.
    pub(crate) fn queue_message(&mut self, envelope: Envelope, packet: &[u8]) {
        self.events
            .push_back(Queued::Message(envelope, Held::new(&packet[HEADER..], &self.budget)));
    }

    /// Acts on the next packet of an endpoint's stream.
    fn handle_packet(&mut self, peer: &mut Peer, packet: &[u8]) -> Result<(), LinkError> {
        let Some(Packet::Data { data, .. }) = Packet::parse(packet) else {
            return Err(LinkError::Protocol);
        };
        match data {
            Data::Message { id, header } => {
                self.queue_message(Envelope { endpoint: peer.endpoint(), id, header }, packet);
            }
            Data::Put(remote, bytes) => {
                self.memory.write(self.memory.resolve(remote, Access::REMOTE_WRITE)?, bytes)?;
                peer.consume();
            }
            Data::Reply(bytes) => {
                self.on_reply(peer, bytes).unwrap_or(Err(LinkError::Protocol))?;
                peer.consume();
            }
            Data::Get(remote) => self.queue_reply(peer, Reply::Data(remote)),
            Data::Atomic(remote, atomic) => self.queue_reply(peer, Reply::Atomic(remote, atomic)),
        }
        Ok(())
    }

    /// Applies a reply to the oldest emulated request that awaits one. Returns `None` if it does
    /// not fit.
    fn on_reply(&mut self, peer: &mut Peer, bytes: &[u8]) -> Option<Result<(), LinkError>> {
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
                let span = Some(filled.peek(pieces, bytes.len())?.local)
                    .filter(|it| it.len == bytes.len())?;
                if self.memory.write(span, bytes).is_err() {
                    return Some(Err(LinkError::BadMemory));
                }
                filled.advance(pieces, span.len);
            }
            Work::Atomic { found, .. } if place < backlog.sent => {
                *found = Some(u64::from_le_bytes(bytes.try_into().ok()?));
            }
            _ => return None,
        }
        Some(Ok(()))
    }

    /// Handles the completion of a request on RC or DC, or of an atomic on the loopback QP.
    pub(crate) fn on_sent(
        &mut self,
        peer: &mut Peer,
        completion: &Completion,
    ) -> Result<(), LinkError> {
        completion.result().map_err(|failure| failure.status())?;
        // Only the READ of a peer's status has a buffer.
        if let Some(word) =
            completion.buffer().filter(|_| completion.operation() == Operation::Read)
        {
            status::check_open(word, peer.connection.remote())?;
            let sent = wr_id::sequence(completion.id(), peer.connection.next_seq());
            peer.connection.on_arrived(sent, &mut self.queues.copies, |_| {});
        }
        match completion.id() & wr_id::MASK {
            wr_id::COUNTED => peer.count_completion(&mut self.queues.dc),
            wr_id::LOOPBACK_ATOMIC => {
                let reply = peer.backlog.as_mut().and_then(|backlog| backlog.replies.front_mut());
                if let Some((reply, found)) = reply.zip(completion.fetched()) {
                    *reply = Reply::Found(found);
                }
                return self.advance_requests(peer);
            }
            _ => {}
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
