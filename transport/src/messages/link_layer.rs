//! What the protocols need of the links. The model implements it with plain queues.

use std::mem;

use mlx5_direct::RemoteRegion;

use super::data::Payload;
use crate::links::{
    Endpoint, Link, LinkError, MAX_SHORT, MemoryId, Piece, Registered, Span, Worker,
};

/// Reliable, ordered packets to each endpoint.
pub(super) trait LinkLayer {
    /// Whether the endpoint's last event is still to come.
    fn knows(&self, endpoint: Endpoint) -> bool;

    /// The longest payload, which is at least 64 bytes.
    fn max_payload(&self, to: Endpoint) -> usize;

    /// Sends `len` bytes, which `fill` writes. `fill` may run although the send is refused.
    fn pack(
        &mut self,
        to: Endpoint,
        id: u8,
        header: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), LinkError>;

    /// Sends a copy of at most [`max_payload`](Self::max_payload) bytes.
    fn send(&mut self, to: Endpoint, id: u8, header: u64, bytes: &[u8]) -> Result<(), LinkError>;

    /// Asks to be told when there is room again, after [`LinkError::Busy`].
    fn notify_writable(&mut self, to: Endpoint);

    /// Where the NIC of the peer `to` can read `payload`, if it can.
    fn expose(&self, to: Endpoint, payload: &Payload) -> Option<RemoteRegion>;

    /// Starts a READ of all of `remote` for the receive `key`, if it can. The READ takes `into`.
    fn try_read(
        &mut self,
        from: Endpoint,
        remote: RemoteRegion,
        into: &mut Payload,
        key: u32,
    ) -> Option<Read>;

    /// Aborts the endpoint of a peer that broke the protocol.
    fn abort(&mut self, peer: Endpoint);
}

/// The range of an attached region that a READ is filling.
#[derive(Clone, Copy, Debug)]
pub(super) struct Read {
    memory: MemoryId,
    range: (usize, usize),
    /// A DC target serves a READ even after its sender has given up and reused the memory. So the
    /// bytes count only if the sender's endpoint is still open afterwards.
    needs_confirmation: bool,
}

impl Read {
    /// Takes the result of the READ or of its confirmation. Returns the outcome, unless another
    /// result will come for `key`.
    pub(super) fn on_done(
        &mut self,
        worker: &mut Worker,
        (from, key): (Endpoint, u32),
        result: Result<(), LinkError>,
    ) -> Option<Result<(), LinkError>> {
        match result {
            Ok(()) if mem::take(&mut self.needs_confirmation) => {
                worker.confirm(from, key.into()).err().map(Err)
            }
            result => Some(result),
        }
    }

    /// Detaches the region, once the READ has ended.
    pub(super) fn finish(&self, worker: &mut Worker) -> Payload {
        let Ok(Registered::Shared(region)) = worker.detach(self.memory) else {
            unreachable!("only this READ used the region");
        };
        Payload::Shared(Box::new((region, self.range.0..self.range.1)))
    }
}

impl LinkLayer for Worker {
    fn knows(&self, endpoint: Endpoint) -> bool {
        self.peer(endpoint).is_some()
    }

    fn max_payload(&self, to: Endpoint) -> usize {
        self.max_packed(to)
    }

    fn pack(
        &mut self,
        to: Endpoint,
        id: u8,
        header: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), LinkError> {
        if len <= MAX_SHORT {
            let short = &mut [0; MAX_SHORT][..len];
            fill(short);
            return self.send_now(to, id, header, short);
        }
        self.send_packed(to, id, header, |room| {
            fill(&mut room[..len]);
            len
        })
    }

    #[inline(always)]
    fn send(&mut self, to: Endpoint, id: u8, header: u64, bytes: &[u8]) -> Result<(), LinkError> {
        self.send_now(to, id, header, bytes)
    }

    fn notify_writable(&mut self, to: Endpoint) {
        // Only an endpoint that is ending refuses, and its last event will come.
        _ = Worker::notify_writable(self, to);
    }

    fn expose(&self, to: Endpoint, payload: &Payload) -> Option<RemoteRegion> {
        payload.remote(self.pd()).filter(|_| self.has_safe_reads(to))
    }

    fn try_read(
        &mut self,
        from: Endpoint,
        remote: RemoteRegion,
        into: &mut Payload,
        key: u32,
    ) -> Option<Read> {
        let (region, range) = match mem::take(into) {
            Payload::Shared(shared) if self.has_safe_reads(from) => *shared,
            other => {
                *into = other;
                return None;
            }
        };
        let (memory, needs_confirmation) = (self.attach(region), self.link(from) == Some(Link::Dc));
        let piece = Piece::new(Span::new(memory, range.start, remote.len() as usize), remote);
        let read = Read { memory, range: (range.start, range.end), needs_confirmation };
        if self.get(from, &[piece], key.into()).is_err() {
            *into = read.finish(self);
            return None;
        }
        Some(read)
    }

    fn abort(&mut self, peer: Endpoint) {
        Worker::abort(self, peer);
    }
}
