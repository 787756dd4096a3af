//! Turning a request into packets or WQEs, one at a time.

use mlx5_direct::{Buffer, RemoteRegion};
use zerocopy::IntoBytes;

use super::Core;
use super::peer::{Flags, Peer};
use super::request::{Cursor, DoneWhen, Work};
use crate::links::error::LinkError;
use crate::links::event::QueuedEvent;
use crate::links::lane::datagram::Tail;
use crate::links::lane::queues::MAX_GATHER;
use crate::links::lane::{Lane, Stall};
use crate::links::memory::{Piece, Span};
use crate::links::wire::MAX_SHORT;
use crate::links::wire::packet::{Atomic, BaseHeader, Operands, PUT_HEADER, kind};

impl Core {
    /// Sends the next part of `work`. After the last part, returns when the request is done.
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
            Work::Put { pieces, sent } => {
                self.put(peer, pieces, sent)?;
                return Ok(sent.is_past(pieces).then(|| peer.arrival()));
            }
            Work::Get { pieces, sent, .. } => {
                let done_when = self.get(peer, pieces, sent)?;
                return Ok(sent.is_past(pieces).then_some(done_when));
            }
            Work::Atomic { remote, atomic, .. } => {
                self.atomic(peer, *remote, *atomic)?;
                DoneWhen::Replied
            }
            Work::Fence => DoneWhen::Now,
            Work::Flush => self.flush(peer)?,
            Work::Writable => {
                peer.check_credit(&mut self.queues, 0)?;
                self.events.push_back(QueuedEvent::Writable(peer.endpoint()));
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

    fn put(&mut self, peer: &mut Peer, pieces: &[Piece], sent: &mut Cursor) -> Result<(), Stall> {
        if peer.lane.has_rdma() {
            peer.check_room(&mut self.queues)?;
            let list =
                GatherList::take(pieces, sent, self.queues.max_gather, self.queues.max_message)?;
            let slices = list.sges(|span| self.memory.slice(span))?;
            let request =
                peer.send_queue(&mut self.queues, sent.is_past(pieces))?.write(list.remote);
            return Ok(request.gather(&slices[..list.count])?);
        }
        peer.check_credit(&mut self.queues, 0)?;
        let GatherList { spans: [span, ..], remote, .. } =
            GatherList::take(pieces, sent, 1, peer.packet_size as usize - PUT_HEADER)?;
        let base = BaseHeader::new(kind::PUT, remote.addr()).urgent_if(sent.is_past(pieces));
        self.transmit(peer, base, [&remote.rkey().to_le_bytes(), &[]], Tail::Span(span))
    }

    fn get(
        &mut self,
        peer: &mut Peer,
        pieces: &[Piece],
        sent: &mut Cursor,
    ) -> Result<DoneWhen, Stall> {
        if peer.lane.has_rdma() {
            peer.check_room(&mut self.queues)?;
            let list =
                GatherList::take(pieces, sent, self.queues.max_gather, self.queues.max_message)?;
            let sinks = list.sges(|span| self.memory.sink(span))?;
            let request =
                peer.send_queue(&mut self.queues, sent.is_past(pieces))?.read(list.remote);
            request.scatter(&sinks[..list.count])?;
            return Ok(peer.arrival());
        }
        peer.check_credit(&mut self.queues, 0)?;
        let (base, operands) = Operands::get(GatherList::take(pieces, sent, 1, usize::MAX)?.remote);
        self.transmit(peer, base, [operands.as_bytes(), &[]], Tail::None)?;
        Ok(DoneWhen::Replied)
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
}

impl GatherList {
    fn take(
        pieces: &[Piece],
        cursor: &mut Cursor,
        max_spans: usize,
        max_len: usize,
    ) -> Result<Self, Stall> {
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
        Ok(Self { spans, count, remote: RemoteRegion::new(addr, len as u64, rkey) })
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
