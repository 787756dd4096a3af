//! Posting one packet or one RDMA request on an endpoint's lane.

use mlx5_direct::{Buffer, PostError, Status};
use zerocopy::IntoBytes;

use super::Core;
use super::peer::Peer;
use crate::links::error::LinkError;
use crate::links::lane::queues::Queues;
use crate::links::lane::send_queue::{Qp, SendQueue, ring};
use crate::links::lane::{Arrival, Lane, Stall, wr_id};
use crate::links::protocol::State;
use crate::links::wire::packet::{BaseHeader, HEADER};

impl Peer {
    /// Checks that the lane has room for one request.
    pub(crate) fn check_room(&self, queues: &mut Queues) -> Result<(), Stall> {
        match &self.lane {
            _ if self.connection.state() < State::Open => Err(Stall::Peer),
            Lane::Rc(qp) if qp.send_free() == 0 => Err(Stall::Retry),
            Lane::Dc(lane) => queues.dc.check_room(lane, 1),
            Lane::Ud if queues.ud.send_free() == 0 => Err(Stall::Datagrams),
            _ => Ok(()),
        }
    }

    /// As [`check_room`](Self::check_room) for a packet, which may overdraw its credits by `extra`.
    pub(crate) fn check_credit(&self, queues: &mut Queues, extra: i32) -> Result<(), Stall> {
        if self.connection.credits() + extra <= 0 {
            Err(Stall::Peer)
        } else {
            self.check_room(queues)
        }
    }

    /// Starts a request for which there is room. A `counted` request is signalled and awaited.
    pub(crate) fn send_queue<'a>(
        &'a mut self,
        queues: &'a mut Queues,
        counted: bool,
    ) -> Result<SendQueue<'a>, Stall> {
        let endpoint = self.endpoint();
        let (qp, counted) = match &mut self.lane {
            Lane::Rc(qp) => (Qp::Rc(qp), counted),
            // An initiator is released when its last request completes, so DC counts these.
            Lane::Dc(lane) => {
                let (qp, target) = queues.dc.start(endpoint, lane, &self.destination)?;
                (Qp::Dc(qp.to(target)), true)
            }
            Lane::Ud | Lane::Loopback => return Err(LinkError::Device(Status::General).into()),
        };
        if counted {
            (self.posted, self.tail) = (self.posted.wrapping_add(1), 0);
        }
        let id = endpoint.bits() | if counted { wr_id::COUNTED } else { wr_id::UNCOUNTED };
        Ok(SendQueue { qp, id, signaled: counted })
    }

    /// Posts a counted NOP, which completes after the unsignalled requests before it.
    pub(crate) fn signal_tail(&mut self, queues: &mut Queues) -> Result<(), Stall> {
        match &self.lane {
            // The NOP ends the endpoint's turn on its initiator, so it needs no quota.
            Lane::Dc(lane) if queues.dc.held_has_room(lane) => {}
            Lane::Dc(_) => return Err(Stall::Retry),
            _ => self.check_room(queues)?,
        }
        Ok(self.send_queue(queues, true)?.nop().post()?)
    }

    /// Rings the doorbell for all that has been posted for the endpoint.
    pub(crate) fn ring(&mut self, queues: &mut Queues) {
        match &mut self.lane {
            Lane::Rc(qp) => ring(qp, &mut queues.register),
            Lane::Dc(lane) => queues.dc.ring(lane, &mut queues.register),
            Lane::Ud => queues.ring_ud(),
            Lane::Loopback => {}
        }
    }

    /// Takes an empty buffer for one of the endpoint's requests. When locked memory has run out, only
    /// an endpoint with nothing in flight gets one, so that stalled peers cannot take them all.
    pub(crate) fn buffer(&self, queues: &mut Queues) -> Result<Buffer, Stall> {
        let buffer = match self.lane {
            Lane::Loopback => queues.receives.get(),
            _ => queues.sends.get(),
        };
        buffer.or_else(|| self.last_buffer(queues)).ok_or(Stall::Retry)
    }

    #[cold]
    #[inline(never)]
    fn last_buffer(&self, queues: &mut Queues) -> Option<Buffer> {
        let is_idle = match self.lane {
            Lane::Rc(_) | Lane::Dc(_) => self.posted == self.completed && self.tail == 0,
            Lane::Ud => self.connection.has_arrived(self.connection.next_seq()),
            Lane::Loopback => false,
        };
        is_idle.then(|| queues.reserve.try_get()).flatten()
    }

    /// Takes a buffer for a packet whose body has `len` bytes, from [`HEADER`] on.
    pub(crate) fn packet(&self, queues: &mut Queues, len: usize) -> Result<Buffer, Stall> {
        let mut buffer = self.buffer(queues)?;
        buffer.set_len(HEADER + len)?;
        Ok(buffer)
    }
}

/// A failed UD QP counts as a loss on the wire.
fn ignore_failed_qp(posted: Result<(), PostError>) -> Result<(), Stall> {
    match posted {
        Ok(()) | Err(PostError::WrongState(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// These post a packet for which there is credit and room.
impl Core {
    /// Posts a copy of the parts of `body`, in the WQE if they fit.
    pub(crate) fn post_copy(
        &mut self,
        peer: &mut Peer,
        base: BaseHeader,
        body @ [first, second]: [&[u8]; 2],
    ) -> Result<(), Stall> {
        let queues = &mut self.queues;
        if HEADER + first.len() + second.len() > peer.max_inline.into() {
            let mut packet = peer.packet(queues, first.len() + second.len())?;
            let (start, rest) = packet[HEADER..].split_at_mut(first.len());
            start.copy_from_slice(first);
            rest.copy_from_slice(second);
            return self.post_packet(peer, base, packet);
        }
        if let Lane::Ud = peer.lane {
            self.ready.start_timer(peer);
            let (header, _, copy) = peer.connection.send_lossy(base, &mut queues.copies);
            let packet = copy.set_inline(&header, body);
            return ignore_failed_qp(queues.ud.send_to(&peer.destination).inline(packet));
        }
        let header = peer.connection.send(base);
        let request = peer.send_queue(queues, false)?.send();
        Ok(request.inline_pieces(&[header.as_bytes(), first, second])?)
    }

    /// Posts a buffer from [`Peer::packet`].
    pub(crate) fn post_packet(
        &mut self,
        peer: &mut Peer,
        base: BaseHeader,
        mut packet: Buffer,
    ) -> Result<(), Stall> {
        let queues = &mut self.queues;
        if let Lane::Ud = peer.lane {
            self.ready.start_timer(peer);
            let (header, slot, copy) = peer.connection.send_lossy(base, &mut queues.copies);
            packet[..HEADER].copy_from_slice(header.as_bytes());
            let ud = (&mut queues.ud, &mut queues.buffer_posts);
            return ignore_failed_qp(copy.post_buffer(packet, slot, ud, &peer.destination));
        }
        packet[..HEADER].copy_from_slice(peer.connection.send(base).as_bytes());
        if let Lane::Loopback = peer.lane {
            queues.polled.push_packet(Arrival::Loopback, Some(packet));
            return Ok(());
        }
        // Only a completion frees the buffer.
        Ok(peer.send_queue(queues, true)?.send().buffer(packet)?)
    }
}
