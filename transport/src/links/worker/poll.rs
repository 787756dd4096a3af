//! Polling the CQ, and passing each completion and packet to its endpoint.

use mlx5_direct::{Buffer, Completion, Operation};
use zerocopy::FromBytes;

use super::Worker;
use crate::hint::cold;
use crate::links::endpoint::Core;
use crate::links::event::Envelope;
use crate::links::lane::datagram::Datagram;
use crate::links::lane::queues::Queues;
use crate::links::lane::{Arrival, wr_id};
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Data, Header, Packet, kind};

/// The most completions that one poll takes.
pub(super) const COMPLETIONS: usize = 64;

/// `poll_into` has a copy of this closure for each kind of CQE, in which the other kinds fold away.
struct ForEach<F>(F);

impl<F: FnMut(Completion)> Extend<Completion> for ForEach<F> {
    #[inline(always)]
    fn extend<I: IntoIterator<Item = Completion>>(&mut self, completions: I) {
        for completion in completions {
            (self.0)(completion);
        }
    }
}

impl Worker {
    /// Polls the CQ, and returns the number of completions. Those of sends that no request waits for
    /// are handled at once. Handling the others may post to a QP or drop one, so they are queued.
    // Unoptimised, its frame is too large to keep while handlers run and call `progress` again.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn poll(&mut self) -> usize {
        let Self { peers, core, .. } = self;
        let Queues { cq, polled, used_receives, ud, sends, copies, dc, .. } = &mut core.queues;
        let ud_qpn = ud.qpn();
        let mut sort = ForEach(
            #[inline(always)]
            |completion: Completion| {
                let (id, is_ok) = (completion.id(), completion.result().is_ok());
                if is_ok && completion.operation() == Operation::Receive {
                    *used_receives += 1;
                    let is_datagram = completion.qpn() == ud_qpn;
                    // The answer to a control packet may need the address in its completion.
                    if !is_datagram || !completion.buffer().is_some_and(|it| Header::is_control(it))
                    {
                        let arrival = if is_datagram { Arrival::Datagram } else { Arrival::Srq };
                        return polled.push_packet(arrival, completion.into_buffer());
                    }
                } else if is_ok && completion.operation() == Operation::Send {
                    let is_done = match id & wr_id::MASK {
                        wr_id::UNCOUNTED => true,
                        wr_id::DATAGRAM => {
                            return Datagram::on_sent(id, completion.into_buffer(), copies, sends);
                        }
                        _ => match peers.get_mut(Endpoint::from_bits(id)) {
                            Some(peer) if peer.backlog.is_none() && !polled.has_sends() => {
                                peer.count_completion(dc);
                                true
                            }
                            _ => false,
                        },
                    };
                    if is_done {
                        if let Some(buffer) = completion.into_buffer() {
                            sends.put(buffer);
                        }
                        return;
                    }
                }
                cold();
                polled.push_other(completion);
            },
        );
        cq.poll_into(&mut sort, COMPLETIONS)
    }

    /// Handles the next thing that was polled. Returns a message that the handler must get next, if
    /// it `is_first` among the events. Any other message is copied and queued.
    #[inline(always)]
    pub(super) fn handle_next(
        &mut self,
        has_handler: bool,
        is_first: bool,
    ) -> Option<(Envelope, Buffer)> {
        let (arrival, Some(packet)) = self.core.queues.polled.pop()? else {
            self.on_other();
            return None;
        };
        if is_first && let Some(envelope) = self.take_message(arrival, &packet) {
            return Some((envelope, packet));
        }
        cold();
        self.on_packet(arrival, packet, has_handler);
        None
    }

    /// Polls, and queues the events of all that was polled. Returns the number of completions.
    pub(super) fn poll_and_queue(&mut self) -> usize {
        let completions = self.poll_out_of_line();
        for _ in 0..self.core.queues.polled.len() {
            self.handle_next(false, false);
        }
        self.core.queues.polled.compact();
        completions
    }

    /// Handles the acknowledgements and successful sends that come first. Other control packets and
    /// failures can create or stop a QP, which a send must not wait for.
    pub(super) fn poll_for_credit(&mut self) {
        if self.core.queues.polled.len() == 0 && !self.core.queues.cq.is_idle() {
            self.poll_out_of_line();
            let is_quick = |it: &Completion| {
                let is_ack = it.buffer().is_some_and(|packet| packet.get(1) == Some(&kind::ACK));
                it.result().is_ok() && (is_ack || !it.operation().is_receive())
            };
            while self.core.queues.polled.peek_other().is_some_and(is_quick) {
                self.handle_next(false, false);
            }
            self.core.queues.polled.compact();
            self.core.ready.has_work = true;
        }
    }

    #[inline(never)]
    fn poll_out_of_line(&mut self) -> usize {
        self.poll()
    }

    #[inline(always)]
    fn take_message(&mut self, arrival: Arrival, packet: &[u8]) -> Option<Envelope> {
        let (packet, _) = Header::ref_from_prefix(packet).ok()?;
        let endpoint = packet.to();
        let peer = self.peers.at(endpoint.index())?;
        if peer.receives_at_once != packet.message_to() | arrival as u64
            || !self.core.take_message(peer, arrival, packet)
        {
            return None;
        }
        if peer.backlog.is_some() {
            cold();
            self.advance_requests(endpoint);
        }
        let (id, header) = packet.message();
        Some(Envelope { endpoint, id, header })
    }

    #[inline(never)]
    pub(super) fn advance_requests(&mut self, endpoint: Endpoint) {
        self.with_peer(endpoint, Core::advance_requests);
    }

    /// Handles a failure, a control packet, or the completion of a request.
    #[inline(never)]
    fn on_other(&mut self) {
        let Some(completion) = self.core.queues.polled.pop_other() else { return };
        let (queues, id) = (&mut self.core.queues, completion.id());
        if completion.result().is_err() {
            queues.recover_ud();
        }
        if completion.operation().is_receive() {
            match completion.buffer().map(|packet| Packet::parse(packet)) {
                _ if completion.result().is_err()
                    || completion.operation() != Operation::Receive =>
                {
                    queues.used_receives += 1;
                }
                Some(Some(Packet::Control { to, from, control })) => {
                    self.on_control(to, from, control, &completion);
                }
                _ => self.core.counters.malformed += 1,
            }
            return completion.into_buffer().into_iter().for_each(|it| self.release(it));
        }
        let endpoint = match id & wr_id::MASK {
            wr_id::DATAGRAM => {
                return Datagram::on_sent(
                    id,
                    completion.into_buffer(),
                    &mut queues.copies,
                    &mut queues.sends,
                );
            }
            wr_id::LOOPBACK_ATOMIC => self.core.retire_loopback_atomic().unwrap_or(Endpoint::NONE),
            _ => Endpoint::from_bits(id),
        };
        self.with_peer(endpoint, |core, peer| core.on_sent(peer, &completion));
        if let Some(buffer) = completion.into_buffer() {
            self.core.queues.sends.put(buffer);
        }
    }

    #[inline(never)]
    fn on_packet(&mut self, arrival: Arrival, packet: Buffer, has_handler: bool) {
        let Some(Packet::Data { to, sequence, data }) = Packet::parse(&packet) else {
            self.core.counters.malformed += 1;
            return self.release(packet);
        };
        if let Some(peer) = self.peers.get_mut(to).filter(|peer| peer.lane.arrival() == arrival) {
            if let Err(cause) = self.core.on_data(peer, (sequence, data), &packet, has_handler) {
                self.end(to, cause);
            }
        } else if arrival == Arrival::Srq
            && self.peers.ended(to).is_some_and(|ended| ended.take(sequence.seq))
        {
            if let Data::Message { id, header } = data {
                self.core.queue_message(Envelope { endpoint: to, id, header }, &packet);
            }
        } else {
            self.core.counters.stale += 1;
        }
        self.release(packet);
    }
}
