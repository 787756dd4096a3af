//! Sending an active message at once.
//!
//! Each link has a function of its own, which returns `false` and changes nothing unless all goes
//! well. The general path then finds out why.

use mlx5_direct::{Buffer, Request, kind};
use zerocopy::IntoBytes;

use super::Core;
use super::peer::Peer;
use crate::links::lane::buffers::Buffers;
use crate::links::lane::send_queue::ring;
use crate::links::lane::{Lane, wr_id};
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{BaseHeader, HEADER, Header};

/// The most unsignalled buffers in a row. They stay in the QP until a later request completes.
const MAX_TAIL: u8 = 7;

/// Copies a packet into a registered buffer.
#[inline(always)]
fn copy_packet(buffers: &mut Buffers, header: &Header, payload: &[u8]) -> Option<Buffer> {
    let mut packet = buffers.get()?;
    packet.set_len(HEADER + payload.len()).ok()?;
    header.write_before([&[], payload], &mut packet);
    Some(packet)
}

#[inline(always)]
fn label(
    request: Request<'_, kind::Message>,
    endpoint: Endpoint,
    signaled: bool,
) -> Request<'_, kind::Message> {
    match signaled {
        true => request.signaled(endpoint.bits() | wr_id::COUNTED),
        false => request.id(endpoint.bits() | wr_id::UNCOUNTED),
    }
}

#[inline(always)]
fn post_inline(request: Request<'_, kind::Message>, header: &Header, payload: &[u8]) -> bool {
    request.inline_pieces(&[header.as_bytes(), payload]).is_ok()
}

impl Core {
    /// Sends a message on an endpoint that is open and has credit.
    #[inline(always)]
    pub(crate) fn send_message(
        &mut self,
        peer: &mut Peer,
        id: u8,
        word: u64,
        payload: &[u8],
    ) -> bool {
        let len = HEADER + payload.len();
        let (is_inline, fits) = (len <= peer.max_inline.into(), len <= peer.packet_size as usize);
        if let Lane::Rc(_) = peer.lane {
            match is_inline {
                true => self.send_inline_on_rc(peer, id, word, payload),
                false => fits && self.send_buffer_on_rc(peer, id, word, payload),
            }
        } else if let Lane::Dc(_) = peer.lane {
            match is_inline {
                true => self.send_inline_on_dc(peer, id, word, payload),
                false => fits && self.send_buffer_on_dc(peer, id, word, payload),
            }
        } else {
            fits && matches!(peer.lane, Lane::Ud) && self.send_on_ud(peer, id, word, payload)
        }
    }

    /// This case is inlined into the application, so that a payload's length can be a constant.
    #[inline(always)]
    fn send_inline_on_rc(&mut self, peer: &mut Peer, id: u8, word: u64, payload: &[u8]) -> bool {
        let Peer { lane: Lane::Rc(qp), connection, fast_path, .. } = peer else { return false };
        let header = connection.header(BaseHeader::message(id, word));
        if !post_inline(label(qp.send(), *fast_path, false), &header, payload) {
            return false;
        }
        ring(qp, &mut self.queues.register);
        connection.count_sent();
        true
    }

    #[inline(never)]
    fn send_buffer_on_rc(&mut self, peer: &mut Peer, id: u8, word: u64, payload: &[u8]) -> bool {
        let header = peer.connection.header(BaseHeader::message(id, word));
        let Some(packet) = copy_packet(&mut self.queues.sends, &header, payload) else {
            return false;
        };
        let signaled = peer.tail == MAX_TAIL || self.queues.sends.starved.is_some();
        let Lane::Rc(qp) = &mut peer.lane else { return false };
        if label(qp.send(), peer.fast_path, signaled).buffer(packet).is_err() {
            return false;
        }
        ring(qp, &mut self.queues.register);
        self.count_sent(peer, signaled, peer.tail + 1)
    }

    #[inline(never)]
    fn send_inline_on_dc(&mut self, peer: &mut Peer, id: u8, word: u64, payload: &[u8]) -> bool {
        let (Lane::Dc(lane), queues) = (&mut peer.lane, &mut self.queues) else { return false };
        if !queues.dc.may_post(lane) {
            return false;
        }
        let signaled = queues.dc.is_scarce();
        let Ok((qp, target)) = queues.dc.start(peer.fast_path, lane, &peer.destination) else {
            return false;
        };
        let header = peer.connection.header(BaseHeader::message(id, word));
        if !post_inline(label(qp.to(target).send(), peer.fast_path, signaled), &header, payload) {
            return false;
        }
        ring(qp, &mut queues.register);
        self.count_sent(peer, signaled, peer.tail.max(1))
    }

    #[inline(never)]
    fn send_buffer_on_dc(&mut self, peer: &mut Peer, id: u8, word: u64, payload: &[u8]) -> bool {
        let header = peer.connection.header(BaseHeader::message(id, word));
        let (Lane::Dc(lane), queues) = (&mut peer.lane, &mut self.queues) else { return false };
        if !queues.dc.may_post(lane) {
            return false;
        }
        let Some(packet) = copy_packet(&mut queues.sends, &header, payload) else { return false };
        let signaled =
            peer.tail == MAX_TAIL || queues.sends.starved.is_some() || queues.dc.is_scarce();
        let Ok((qp, target)) = queues.dc.start(peer.fast_path, lane, &peer.destination) else {
            return false;
        };
        if label(qp.to(target).send(), peer.fast_path, signaled).buffer(packet).is_err() {
            return false;
        }
        ring(qp, &mut queues.register);
        self.count_sent(peer, signaled, peer.tail + 1)
    }

    /// Counts a message that either was `signaled`, or leaves the endpoint with this `tail`.
    #[inline(always)]
    fn count_sent(&mut self, peer: &mut Peer, signaled: bool, tail: u8) -> bool {
        peer.connection.count_sent();
        if signaled {
            (peer.posted, peer.tail) = (peer.posted.wrapping_add(1), 0);
        } else {
            peer.tail = tail;
            self.ready.note_tail(peer);
        }
        true
    }

    #[inline(never)]
    fn send_on_ud(&mut self, peer: &mut Peer, id: u8, word: u64, payload: &[u8]) -> bool {
        let (queues, base) = (&mut self.queues, BaseHeader::message(id, word));
        if queues.ud.send_free() == 0 {
            return false;
        }
        // The QP has room, so only a failed one refuses. That counts as a loss on the wire.
        if HEADER + payload.len() <= peer.max_inline.into() {
            let (header, _, copy) = peer.connection.send_lossy(base, &mut queues.copies);
            post_inline(queues.ud.send_to(&peer.destination), &header, payload);
            ring(&mut queues.ud, &mut queues.register);
            // The copy is made after the doorbell, where it does not delay the packet.
            copy.set_inline(&header, [&[], payload]);
        } else {
            let Some(mut packet) = queues.sends.get() else { return false };
            let (header, slot, copy) = peer.connection.send_lossy(base, &mut queues.copies);
            packet.set_len(HEADER + payload.len()).expect("the payload fits in a packet");
            header.write_before([&[], payload], &mut packet);
            let _ = copy.post_buffer(
                packet,
                slot,
                (&mut queues.ud, &mut queues.buffer_posts),
                &peer.destination,
            );
            queues.ring_ud();
        }
        self.ready.start_timer(peer);
        true
    }
}
