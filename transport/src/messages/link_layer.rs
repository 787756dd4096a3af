//! What the protocols need of the links. The model implements it with plain queues.

use std::mem;
use std::ops::Range;

use mlx5_direct::RemoteRegion;

use super::data::Payload;
use crate::links::{Endpoint, LinkError, MAX_SHORT, MemoryId, Piece, Registered, Span, Worker};

/// Reliable, ordered packets to each endpoint.
pub(super) trait LinkLayer {
    /// Whether the endpoint's last event is still to come.
    fn knows(&self, endpoint: Endpoint) -> bool;

    /// The longest payload, which is at least 64 bytes.
    fn max_payload(&self, to: Endpoint) -> usize;

    /// Sends `len` bytes, which `fill` writes.
    fn pack(
        &mut self,
        to: Endpoint,
        id: u8,
        header: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), LinkError>;

    /// Sends at most [`MAX_SHORT`] bytes.
    fn send(&mut self, to: Endpoint, id: u8, header: u64, bytes: &[u8]) -> Result<(), LinkError>;

    /// Asks to be told when there is room again, after [`LinkError::Busy`].
    fn notify_writable(&mut self, to: Endpoint);

    /// Where a peer's NIC can read `payload`, if it can.
    fn expose(&self, payload: &Payload) -> Option<RemoteRegion>;

    /// Starts a READ of all of `remote` for the receive `key`, if it can. The READ takes `into`.
    fn try_read(
        &mut self,
        from: Endpoint,
        remote: RemoteRegion,
        into: &mut Payload,
        key: u32,
    ) -> Option<Box<Read>>;

    /// Aborts the endpoint of a peer that broke the protocol.
    fn abort(&mut self, peer: Endpoint);
}

/// The range of an attached region that a READ is filling.
#[derive(Debug)]
pub(super) struct Read(MemoryId, Range<usize>);

impl Read {
    /// Detaches the region, once the READ has ended.
    pub(super) fn finish(&self, worker: &mut Worker) -> Payload {
        let Ok(Registered::Shared(region)) = worker.detach(self.0) else {
            unreachable!("only this READ used the region");
        };
        Payload::Shared(Box::new((region, self.1.clone())))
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
        self.send_packed(to, id, header, |room| {
            fill(&mut room[..len]);
            len
        })
    }

    #[inline(always)]
    fn send(&mut self, to: Endpoint, id: u8, header: u64, bytes: &[u8]) -> Result<(), LinkError> {
        debug_assert!(bytes.len() <= MAX_SHORT);
        self.send_short(to, id, header, bytes)
    }

    fn notify_writable(&mut self, to: Endpoint) {
        // Only an endpoint that is ending refuses, and its last event will come.
        _ = Worker::notify_writable(self, to);
    }

    fn expose(&self, payload: &Payload) -> Option<RemoteRegion> {
        payload.remote(self.pd())
    }

    fn try_read(
        &mut self,
        from: Endpoint,
        remote: RemoteRegion,
        into: &mut Payload,
        key: u32,
    ) -> Option<Box<Read>> {
        let (region, range) = match mem::take(into) {
            Payload::Shared(shared) if self.has_rdma(from) => *shared,
            other => {
                *into = other;
                return None;
            }
        };
        let read = Read(self.attach(region), range);
        let piece = Piece::new(Span::new(read.0, read.1.start, remote.len() as usize), remote);
        if self.get(from, &[piece], key.into()).is_err() {
            *into = read.finish(self);
            return None;
        }
        Some(Box::new(read))
    }

    fn abort(&mut self, peer: Endpoint) {
        Worker::abort(self, peer);
    }
}
