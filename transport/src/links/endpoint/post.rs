//! Posting one packet or one RDMA request on an endpoint's lane.

use mlx5_direct::{PostError, Status};

use super::Core;
use super::peer::Peer;
use crate::links::error::LinkError;
use crate::links::lane::datagram::{Datagram, InlinePart, Tail};
use crate::links::lane::queues::Queues;
use crate::links::lane::send_queue::{Qp, SendQueue, ring};
use crate::links::lane::{Lane, Stall, wr_id};
use crate::links::protocol::State;
use crate::links::wire::packet::{BaseHeader, HEADER};

impl Peer {
    /// Checks that the lane has room for one request.
    #[inline]
    pub(crate) fn check_room(&self, queues: &mut Queues) -> Result<(), Stall> {
        match &self.lane {
            _ if self.connection.state() < State::Open => Err(Stall::Peer),
            Lane::Rc(qp) if qp.send_free() == 0 => Err(Stall::Retry),
            Lane::Dc(lane) => queues.dc.check_room(lane),
            Lane::Ud if queues.ud.send_free() == 0 => Err(Stall::Datagrams),
            Lane::Loopback => {
                let buffer = queues.receives.get().map_err(|_| Stall::Retry)?;
                queues.receives.put(buffer);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// As [`check_room`](Self::check_room) for a packet, which may overdraw its credits by `extra`.
    #[inline]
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
        // An initiator is released when its last request completes, so DC counts them all.
        let (endpoint, counted) = (self.endpoint(), counted || matches!(self.lane, Lane::Dc(_)));
        let id = endpoint.bits() | if counted { wr_id::COUNTED } else { wr_id::UNCOUNTED };
        self.posted = self.posted.wrapping_add(counted.into());
        let qp = match &mut self.lane {
            Lane::Rc(qp) => Qp::Rc(qp),
            Lane::Dc(lane) => Qp::Dc(queues.dc.start(endpoint, lane, &self.destination)?),
            Lane::Ud | Lane::Loopback => return Err(LinkError::Device(Status::General).into()),
        };
        Ok(SendQueue { qp, id, signaled: counted })
    }

    /// Rings the doorbell for all that has been posted for the endpoint.
    #[inline]
    pub(crate) fn ring(&mut self, queues: &mut Queues) {
        match &mut self.lane {
            Lane::Rc(qp) => ring(qp, &mut queues.register),
            Lane::Dc(lane) => queues.dc.ring(lane, &mut queues.register),
            Lane::Ud => queues.ring_ud(),
            Lane::Loopback => {}
        }
    }
}

impl Core {
    /// Posts a packet for which there is room: its header, the parts of `body`, and `tail`.
    pub(crate) fn transmit(
        &mut self,
        peer: &mut Peer,
        base: BaseHeader,
        body: [&[u8]; 2],
        tail: Tail,
    ) -> Result<(), Stall> {
        let Self { queues, memory, .. } = self;
        let inline_of = |header| {
            let mut inline = InlinePart::default();
            inline.set(&header, body[0]);
            inline.append(body[1]);
            inline
        };
        if let Lane::Ud = peer.lane {
            self.ready.start_timer(peer);
            let (header, slot, sent) = peer.connection.send_lossy(base, &mut queues.copies);
            *sent = Datagram { inline: inline_of(header), tail };
            let ud = (&mut queues.ud, &mut queues.buffer_posts);
            return match sent.post(slot, ud, &peer.destination, memory) {
                // A failed QP counts as a loss on the wire.
                Ok(()) | Err(PostError::WrongState(_)) => Ok(()),
                Err(error) => Err(error.into()),
            };
        }
        let inline = inline_of(peer.connection.send(base));
        if let Lane::Loopback = peer.lane {
            return Ok(queues.loop_back(&inline, tail, memory).ok_or(LinkError::BadMemory)?);
        }
        // Only a completion frees a buffer or a span, so those are signalled.
        let request = peer.send_queue(queues, !matches!(tail, Tail::None))?.send();
        match tail {
            Tail::Buffer(buffer) => request.header(inline.as_slice()).buffer(buffer)?,
            Tail::Span(span) => {
                request.header(inline.as_slice()).gather(memory.slice(span).as_slice())?;
            }
            Tail::None | Tail::Posted(_) => request.inline(inline.as_slice())?,
        }
        Ok(())
    }

    /// As [`transmit`](Self::transmit), but writes the packet straight into the WQE.
    #[inline]
    pub(crate) fn send_short_on_dc(
        &mut self,
        peer: &mut Peer,
        base: BaseHeader,
        payload: &[u8],
    ) -> Result<(), Stall> {
        let endpoint = peer.endpoint();
        let Lane::Dc(lane) = &mut peer.lane else { return Err(Stall::Peer) };
        let request = self.queues.dc.start(endpoint, lane, &peer.destination)?.send();
        let request = request.signaled(endpoint.bits() | wr_id::COUNTED);
        let write = |room: &mut [u8]| peer.connection.send(base).write_before(payload, room);
        request.inline_with(HEADER + payload.len(), write)?;
        peer.posted = peer.posted.wrapping_add(1);
        Ok(())
    }
}
