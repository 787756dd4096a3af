//! Passing each completion and packet to its endpoint.

use mlx5_direct::{Buffer, Completion, Operation};

use super::Worker;
use crate::links::lane::{Lane, wr_id};
use crate::links::wire::address::Link;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Packet, Sequence};

impl Worker {
    pub(super) fn on_completion(&mut self, completion: Completion) {
        if completion.result().is_err() {
            self.core.queues.recover_ud();
        }
        if completion.operation().is_receive() {
            return self.on_receive(completion);
        }
        let id = completion.id();
        let endpoint = match id & wr_id::MASK {
            wr_id::DATAGRAM => return self.core.queues.on_datagram_sent(completion),
            wr_id::LOOPBACK_ATOMIC => self.core.retire_loopback_atomic().unwrap_or(Endpoint::NONE),
            _ => Endpoint::from_bits(id),
        };
        self.with_peer(endpoint, |core, peer| core.on_sent(peer, &completion));
        if let Some(buffer) = completion.into_buffer() {
            self.core.queues.sends.put(buffer);
        }
    }

    fn on_receive(&mut self, completion: Completion) {
        self.core.queues.needs_refill = true;
        let is_datagram = completion.qpn() == self.core.queues.ud.qpn();
        let is_whole = completion.result().is_ok() && completion.operation() == Operation::Receive;
        match completion.buffer().filter(|_| is_whole).and_then(|bytes| Packet::parse(bytes)) {
            Some(Packet::Data { to, sequence, .. }) => {
                let via = if is_datagram { Link::Ud } else { Link::Rc };
                if let Some(buffer) = completion.into_buffer() {
                    self.on_data(to, sequence, via, buffer);
                }
                return;
            }
            Some(Packet::Control { to, from, control }) if is_datagram => {
                self.on_control(to, from, control, &completion);
            }
            _ => self.core.counters.malformed += u64::from(is_whole),
        }
        if let Some(buffer) = completion.into_buffer() {
            self.release(buffer);
        }
    }

    /// Receives the packets on the loopback queue, and returns their number.
    pub(super) fn poll_loopback(&mut self) -> usize {
        let count = self.core.queues.loopback.len();
        for _ in 0..count {
            if let Some(buffer) = self.core.queues.loopback.pop_front()
                && let Some(Packet::Data { to, sequence, .. }) = Packet::parse(&buffer)
            {
                self.on_data(to, sequence, Link::Loopback, buffer);
            }
        }
        count
    }

    /// RC and DC share an SRQ, so `via` is RC for both.
    fn on_data(&mut self, to: Endpoint, sequence: Sequence, via: Link, buffer: Buffer) {
        let is_its_link =
            |lane: &Lane| if lane.has_rdma() { via == Link::Rc } else { via == lane.link() };
        let Some(peer) = self.peers.get_mut(to).filter(|peer| is_its_link(&peer.lane)) else {
            self.core.counters.stale += 1;
            return self.release(buffer);
        };
        if let Err(cause) = self.core.on_data(peer, sequence, buffer) {
            self.end(to, cause);
        }
    }
}
