//! Turning a request into packets or WQEs, one at a time.

use mlx5_direct::{Buffer, RemoteRegion};
use zerocopy::IntoBytes;

use super::Core;
use super::peer::{Flags, Peer};
use super::request::{DoneWhen, Transfer, Work};
use crate::links::error::LinkError;
use crate::links::event::Queued;
use crate::links::lane::datagram::Tail;
use crate::links::lane::queues::MAX_GATHER;
use crate::links::lane::{Lane, Stall};
use crate::links::memory::{Piece, Span};
use crate::links::wire::MAX_SHORT;
use crate::links::wire::packet::{Atomic, BaseHeader, Operands, PUT_HEADER, kind};

impl Core {
    /// Sends the next part of `work`. After the last part, returns the condition for its end.
    pub(crate) fn issue(
        &mut self,
        peer: &mut Peer,
        work: &mut Work,
    ) -> Result<Option<DoneWhen>, Stall> {
        let done_when = match work {
            Work::Message(base, payload) => {
                self.send_copy(peer, *base, &[], payload)?;
                DoneWhen::Now
            }
            Work::ZeroCopy { base, prefix, prefix_len, span } => {
                peer.check_credit(&mut self.queues, 0)?;
                let body = [&prefix[..*prefix_len], &[]];
                self.transmit(peer, base.urgent_if(true), body, Tail::Span(*span))?;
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
            Work::Writable => {
                peer.check_credit(&mut self.queues, 0)?;
                self.events.push_back(Queued::Writable(peer.endpoint()));
                DoneWhen::Now
            }
        };
        Ok(Some(done_when))
    }

    fn copy_of(&mut self, bytes: &[u8]) -> Result<Buffer, Stall> {
        let mut buffer = self.queues.buffer()?;
        buffer.extend_from_slice(bytes)?;
        Ok(buffer)
    }

    /// Sends a packet with a copy of `bytes`, which goes inline or, if it is long, in a buffer.
    pub(crate) fn send_copy(
        &mut self,
        peer: &mut Peer,
        base: BaseHeader,
        key: &[u8],
        bytes: &[u8],
    ) -> Result<(), Stall> {
        peer.check_credit(&mut self.queues, 0)?;
        if bytes.len() <= MAX_SHORT {
            return self.transmit(peer, base, [key, bytes], Tail::None);
        }
        let buffer = self.copy_of(bytes)?;
        self.transmit(peer, base, [key, &[]], Tail::Buffer(buffer))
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
            self.send_copy(peer, base, &remote.rkey().to_le_bytes(), bytes)?;
            return Ok(bytes.len());
        }
        peer.check_room(&mut self.queues)?;
        if bytes.len() <= MAX_SHORT {
            peer.send_queue(&mut self.queues, false)?.write(remote).inline(bytes)?;
        } else {
            let buffer = self.copy_of(bytes)?;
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
        if transfer.is_get {
            let (base, operands) = Operands::get(GatherList::take(transfer, 1, usize::MAX)?.remote);
            self.transmit(peer, base, [operands.as_bytes(), &[]], Tail::None)?;
            return Ok(DoneWhen::Replied);
        }
        let GatherList { spans: [span, ..], remote, is_last, .. } =
            GatherList::take(transfer, 1, peer.packet_size as usize - PUT_HEADER)?;
        let base = BaseHeader::new(kind::PUT, remote.addr()).urgent_if(is_last);
        self.transmit(peer, base, [&remote.rkey().to_le_bytes(), &[]], Tail::Span(span))?;
        Ok(peer.arrival())
    }

    fn atomic(
        &mut self,
        peer: &mut Peer,
        remote: RemoteRegion,
        atomic: Atomic,
    ) -> Result<(), Stall> {
        if peer.has(Flags::ATOMICS) {
            peer.check_room(&mut self.queues)?;
            let buffer = self.queues.buffer()?;
            let request = peer.send_queue(&mut self.queues, true)?.atomic(remote, atomic);
            return Ok(request.into_buffer(buffer)?);
        }
        let (base, operands) = Operands::atomic(remote, atomic);
        self.send_copy(peer, base, &[], operands.as_bytes())
    }

    fn flush(&mut self, peer: &mut Peer) -> Result<DoneWhen, Stall> {
        match &peer.lane {
            _ if !peer.has(Flags::CONNECTED) => return Err(Stall::Peer),
            Lane::Rc(qp) if qp.send_outstanding() > 0 => {
                peer.check_room(&mut self.queues)?;
                peer.send_queue(&mut self.queues, true)?.nop().post()?;
            }
            Lane::Ud if !peer.connection.has_arrived(peer.connection.next_seq()) => {
                peer.connection.probe();
            }
            _ => {}
        }
        Ok(peer.arrival())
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
