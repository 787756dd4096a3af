//! Turning a request into packets or WQEs, one at a time.

use mlx5_direct::{QpState, RemoteRegion};
use zerocopy::IntoBytes;

use super::Core;
use super::peer::{Flags, Peer};
use super::request::{DoneWhen, Transfer, Work};
use crate::links::error::LinkError;
use crate::links::event::Queued;
use crate::links::lane::dc::DcLane;
use crate::links::lane::queues::MAX_GATHER;
use crate::links::lane::{Lane, Stall, wr_id};
use crate::links::memory::{Piece, Span};
use crate::links::wire::packet::{
    Atomic, BaseHeader, HEADER, MAX_INLINE, Operands, PUT_HEADER, kind, status,
};

impl Core {
    /// Sends the next part of `work`. After the last part, returns the condition for its end.
    pub(crate) fn issue(
        &mut self,
        peer: &mut Peer,
        work: &mut Work,
    ) -> Result<Option<DoneWhen>, Stall> {
        let done_when = match work {
            Work::Message(base, payload) => {
                self.send_copy(peer, *base, [&[], payload], 0)?;
                DoneWhen::Now
            }
            Work::ZeroCopy { base, prefix, prefix_len, span } => {
                peer.check_credit(&mut self.queues, 0)?;
                self.post_span(peer, base.urgent_if(true), &prefix[..*prefix_len], *span)?;
                peer.arrival()
            }
            Work::PutBytes { remote, bytes, sent } => {
                *sent += self.put_copy(peer, remote.at(*sent as u64), &bytes[*sent..])?;
                return Ok((*sent == bytes.len()).then_some(DoneWhen::Now));
            }
            Work::Transfer(transfer) => {
                let done_when = self.transfer(peer, transfer)?;
                return Ok(transfer.sent.is_past(&transfer.pieces).then_some(done_when));
            }
            Work::Atomic { remote, atomic, .. } => {
                self.atomic(peer, *remote, *atomic)?;
                DoneWhen::Replied
            }
            Work::Fence => DoneWhen::Now,
            Work::Flush => self.flush(peer)?,
            Work::Confirm => {
                self.read_status(peer)?;
                peer.arrival()
            }
            Work::Writable => {
                peer.check_credit(&mut self.queues, 0)?;
                self.events.push_back(Queued::Writable(peer.endpoint()));
                DoneWhen::Now
            }
        };
        Ok(Some(done_when))
    }

    /// Sends a packet with a copy of the parts of `body`. It may overdraw its credits by `extra`.
    pub(crate) fn send_copy(
        &mut self,
        peer: &mut Peer,
        base: BaseHeader,
        body: [&[u8]; 2],
        extra: i32,
    ) -> Result<(), Stall> {
        peer.check_credit(&mut self.queues, extra)?;
        self.post_copy(peer, base, body)
    }

    /// Posts a packet whose body is `prefix` and then `span`, for which there is credit and room.
    ///
    /// Only RC and DC read the span in place. Endpoints share the UD QP, so a WQE on it could not be
    /// stopped when its endpoint ends and its memory goes back.
    pub(crate) fn post_span(
        &mut self,
        peer: &mut Peer,
        base: BaseHeader,
        prefix: &[u8],
        span: Span,
    ) -> Result<(), Stall> {
        if !peer.lane.has_rdma() {
            let mut packet = peer.packet(&mut self.queues, prefix.len() + span.len)?;
            let (start, rest) = packet[HEADER..].split_at_mut(prefix.len());
            start.copy_from_slice(prefix);
            self.memory.read(span, rest).map_err(|_| LinkError::BadMemory)?;
            return self.post_packet(peer, base, packet);
        }
        let slice = self.memory.slice(span).ok_or(LinkError::BadMemory)?;
        let mut inline = [0; MAX_INLINE];
        let len = peer.connection.send(base).write_before([prefix, &[]], &mut inline);
        let request = peer.send_queue(&mut self.queues, true)?.send();
        Ok(request.header(&inline[..len]).gather(&[slice])?)
    }

    /// Puts as much of `bytes` as one packet holds, and returns that number.
    pub(crate) fn put_copy(
        &mut self,
        peer: &mut Peer,
        remote: RemoteRegion,
        bytes: &[u8],
    ) -> Result<usize, Stall> {
        let has_rdma = peer.lane.has_rdma();
        let max = peer.packet_size as usize - if has_rdma { 0 } else { PUT_HEADER };
        let bytes = &bytes[..bytes.len().min(max)];
        if !has_rdma {
            let base = BaseHeader::new(kind::PUT, remote.addr());
            self.send_copy(peer, base, [&remote.rkey().to_le_bytes(), bytes], 0)?;
            return Ok(bytes.len());
        }
        peer.check_room(&mut self.queues)?;
        if bytes.len() <= peer.max_inline.into() {
            peer.send_queue(&mut self.queues, false)?.write(remote).inline(bytes)?;
        } else {
            let mut buffer = peer.buffer(&mut self.queues)?;
            buffer.extend_from_slice(bytes)?;
            peer.send_queue(&mut self.queues, true)?.write(remote).buffer(buffer)?;
        }
        Ok(bytes.len())
    }

    /// Posts the next WQE of a put or a get, or the next packet that emulates it.
    fn transfer(&mut self, peer: &mut Peer, transfer: &mut Transfer) -> Result<DoneWhen, Stall> {
        let Self { queues, memory, .. } = self;
        if peer.lane.has_rdma() {
            peer.check_room(queues)?;
            let list = GatherList::take(transfer, queues.max_gather, queues.max_message)?;
            let GatherList { count, remote, is_last, .. } = list;
            if transfer.is_get {
                let sinks = list.sges(|span| memory.sink(span))?;
                peer.send_queue(queues, is_last)?.read(remote).scatter(&sinks[..count])?;
            } else {
                let slices = list.sges(|span| memory.slice(span))?;
                peer.send_queue(queues, is_last)?.write(remote).gather(&slices[..count])?;
            }
            return Ok(peer.arrival());
        }
        peer.check_credit(queues, 0)?;
        let max_len =
            if transfer.is_get { usize::MAX } else { peer.packet_size as usize - PUT_HEADER };
        let start = transfer.sent;
        let GatherList { spans: [span, ..], remote, is_last, .. } =
            GatherList::take(transfer, 1, max_len)?;
        let posted = if transfer.is_get {
            let (base, operands) = Operands::get(remote);
            self.send_copy(peer, base, [operands.as_bytes(), &[]], 0).map(|()| DoneWhen::Replied)
        } else {
            let base = BaseHeader::new(kind::PUT, remote.addr()).urgent_if(is_last);
            self.post_span(peer, base, &remote.rkey().to_le_bytes(), span).map(|()| peer.arrival())
        };
        // With no buffer, the same part is tried again.
        posted.inspect_err(|_| transfer.sent = start)
    }

    fn atomic(
        &mut self,
        peer: &mut Peer,
        remote: RemoteRegion,
        atomic: Atomic,
    ) -> Result<(), Stall> {
        if peer.has(Flags::ATOMICS) {
            peer.check_room(&mut self.queues)?;
            let buffer = peer.buffer(&mut self.queues)?;
            let request = peer.send_queue(&mut self.queues, true)?.atomic(remote, atomic);
            return Ok(request.into_buffer(buffer)?);
        }
        let (base, operands) = Operands::atomic(remote, atomic);
        self.send_copy(peer, base, [&[], operands.as_bytes()], 0)
    }

    fn flush(&mut self, peer: &mut Peer) -> Result<DoneWhen, Stall> {
        // Only messages leave a tail on DC, and the status shows that those have arrived.
        let (count, next_seq) = (peer.posted, peer.connection.next_seq());
        match &peer.lane {
            _ if !peer.has(Flags::CONNECTED) => return Err(Stall::Peer),
            // The failure has been polled, and will end the endpoint once it is handled.
            Lane::Rc(qp) if qp.state() == QpState::Failed => return Err(Stall::Peer),
            Lane::Rc(qp) if qp.send_outstanding() > 0 => peer.signal_tail(&mut self.queues)?,
            _ if peer.connection.has_arrived(next_seq) => {}
            Lane::Dc(lane) if lane.status.is_some() => {
                self.read_status(peer)?;
                return Ok(DoneWhen::Confirmed { count, next_seq });
            }
            Lane::Dc(_) if peer.tail > 0 => peer.signal_tail(&mut self.queues)?,
            Lane::Ud => peer.connection.probe(),
            _ => {}
        }
        Ok(peer.arrival())
    }

    /// Writes how far the endpoint has sent into a DC peer's status, and reads whether the peer's
    /// endpoint is open. If it is, it will deliver all that has been sent.
    fn read_status(&mut self, peer: &mut Peer) -> Result<(), Stall> {
        let Lane::Dc(lane @ DcLane { status: Some(address), .. }) = &peer.lane else {
            return Ok(());
        };
        self.queues.dc.check_room(lane, 2)?;
        let (remote, buffer) = (address.remote(), peer.buffer(&mut self.queues)?);
        let next_seq = peer.connection.next_seq();
        let sent = status::sent(next_seq, peer.connection.remote());
        let request = peer.send_queue(&mut self.queues, true)?;
        request.write(remote.at(status::SENT_OFFSET as u64)).inline(&sent)?;
        let mut request = peer.send_queue(&mut self.queues, true)?;
        request.id |= wr_id::with_sequence(next_seq);
        Ok(request.read(remote).into_buffer(buffer, status::SENT_OFFSET)?)
    }
}

/// Parts of pieces that adjoin in the peer's memory, and so fit in one WQE.
struct GatherList {
    spans: [Span; MAX_GATHER],
    count: usize,
    remote: RemoteRegion,
    is_last: bool,
}

impl GatherList {
    fn take(transfer: &mut Transfer, max_spans: usize, max_len: usize) -> Result<Self, Stall> {
        let Transfer { pieces, sent: cursor, .. } = transfer;
        let first = cursor.peek(pieces, max_len).ok_or(LinkError::OutOfBounds)?;
        let (addr, rkey) = (first.remote.addr(), first.remote.rkey());
        let (mut spans, mut count, mut len) = ([first.local; MAX_GATHER], 0, 0);
        while count < max_spans
            && len < max_len
            && let Some(Piece { local, remote }) = cursor.peek(pieces, max_len - len)
            && (remote.addr(), remote.rkey()) == (addr + len as u64, rkey)
        {
            cursor.advance(pieces, local.len);
            (spans[count], count, len) = (local, count + 1, len + local.len);
        }
        let remote = RemoteRegion::new(addr, len as u64, rkey);
        Ok(Self { spans, count, remote, is_last: cursor.is_past(pieces) })
    }

    /// Converts the spans to the driver's SGEs, in the first `count` entries.
    fn sges<T: Copy>(&self, entry: impl Fn(Span) -> Option<T>) -> Result<[T; MAX_GATHER], Stall> {
        let entry = |span| entry(span).ok_or(LinkError::BadMemory);
        let mut list = [entry(self.spans[0])?; MAX_GATHER];
        for (place, &span) in list.iter_mut().zip(&self.spans).take(self.count).skip(1) {
            *place = entry(span)?;
        }
        Ok(list)
    }
}
