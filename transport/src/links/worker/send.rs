//! The calls that send.

use mlx5_direct::RemoteRegion;

use super::Worker;
use crate::links::endpoint::peer::{Flags, Peer};
use crate::links::endpoint::request::{Notify, Transfer, Work, copy_cost};
use crate::links::endpoint::{Core, FlushAll};
use crate::links::error::LinkError;
use crate::links::lane::send_queue::ring;
use crate::links::lane::{Lane, Stall, wr_id};
use crate::links::memory::{Piece, Span};
use crate::links::wire::MAX_SHORT;
use crate::links::wire::address::Link;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Atomic, BaseHeader, HEADER, PUT_HEADER};

#[inline(always)]
fn check_len(len: usize, max: usize) -> Result<(), LinkError> {
    if len > max { Err(LinkError::TooLong { len, max }) } else { Ok(()) }
}

#[inline]
fn check_fits(remote: RemoteRegion, len: usize) -> Result<(), LinkError> {
    if len as u64 > remote.len() { Err(LinkError::OutOfBounds) } else { Ok(()) }
}

/// These sends go at once, or return [`LinkError::Busy`]. They are also refused while the endpoint
/// has pending requests, which they would overtake.
impl Worker {
    /// Sends an active message of up to [`MAX_SHORT`] bytes, written straight into the WQE, like
    /// `uct_ep_am_short`.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "uct_ep_am_short")]
    #[inline(always)]
    pub fn send_short(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        check_len(payload.len(), MAX_SHORT)?;
        self.send_now(endpoint, id, header, payload)
    }

    /// As [`send_short`](Self::send_short), for up to [`max_packed`](Self::max_packed) bytes.
    #[inline(always)]
    pub(crate) fn send_now(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        if let Some(peer) = self.peers.at(endpoint.index())
            && peer.fast_path == endpoint
            && peer.connection.has_credit()
            && self.core.send_message(peer, id, header, payload)
        {
            return Ok(());
        }
        self.send_on_any_link(endpoint, BaseHeader::message(id, header), payload)
    }

    #[cold]
    #[inline(never)]
    fn send_on_any_link(
        &mut self,
        endpoint: Endpoint,
        base: BaseHeader,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        let peer = self.peers.usable(endpoint)?;
        check_len(payload.len(), peer.max_packed())?;
        // The credit may be in the CQ already, and a send that waits costs far more than a poll.
        if peer.fast_path == endpoint && !peer.connection.has_credit() {
            self.poll_for_credit();
        }
        self.try_send(endpoint, |core, peer| core.send_copy(peer, base, [&[], payload], 0))
    }

    /// Sends an active message that `pack` writes into a pooled buffer, like `uct_ep_am_bcopy`.
    /// `pack` gets [`max_packed`](Self::max_packed) bytes, which hold leftovers of earlier
    /// messages, and returns how many it wrote. It is not called if there are no resources.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "uct_ep_am_bcopy")]
    pub fn send_packed(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), LinkError> {
        self.try_send(endpoint, |core, peer| {
            peer.check_credit(&mut core.queues, 0)?;
            let max = peer.max_packed();
            let mut packet = peer.packet(&mut core.queues, max)?;
            let len = pack(&mut packet[HEADER..]);
            if len > max {
                return Ok(check_len(len, max));
            }
            packet.set_len(HEADER + len)?;
            core.post_packet(peer, BaseHeader::message(id, header), packet).map(Ok)
        })?
    }

    /// Writes up to [`MAX_SHORT`] bytes, straight from the WQE, to the start of `remote`, like
    /// `uct_ep_put_short`. A [`flush`](Self::flush) shows that they have arrived.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "uct_ep_put_short")]
    #[inline]
    pub fn put_short(
        &mut self,
        endpoint: Endpoint,
        remote: RemoteRegion,
        bytes: &[u8],
    ) -> Result<(), LinkError> {
        check_len(bytes.len(), MAX_SHORT)?;
        check_fits(remote, bytes.len())?;
        if bytes.is_empty() {
            return self.peers.usable(endpoint).map(drop);
        }
        if let Some(Peer { lane: Lane::Rc(qp), fast_path, .. }) = self.peers.at(endpoint.index())
            && *fast_path == endpoint
            && qp.write(remote).id(endpoint.bits() | wr_id::UNCOUNTED).inline(bytes).is_ok()
        {
            ring(qp, &mut self.core.queues.register);
            return Ok(());
        }
        self.put_short_on_any_link(endpoint, remote, bytes)
    }

    fn put_short_on_any_link(
        &mut self,
        endpoint: Endpoint,
        remote: RemoteRegion,
        bytes: &[u8],
    ) -> Result<(), LinkError> {
        self.try_send(endpoint, |core, peer| core.put_copy(peer, remote, bytes).map(drop))
    }

    /// Asks for one [`Event::Writable`](crate::links::Event::Writable). It comes when the endpoint
    /// has resources and no pending requests, and earlier endpoints have had their turns. Asking
    /// again before then changes nothing.
    ///
    /// # Errors
    /// [`LinkError::Closed`] if the endpoint is closing, or the cause if it has ended.
    pub fn notify_writable(&mut self, endpoint: Endpoint) -> Result<(), LinkError> {
        if self.peers.usable(endpoint)?.set_if_clear(Flags::WANTS_WRITABLE) {
            self.with_peer(endpoint, |core, peer| {
                core.submit(peer, Work::Writable, Notify::Nobody)
            });
        }
        Ok(())
    }

    #[inline]
    fn try_send<T>(
        &mut self,
        endpoint: Endpoint,
        send: impl FnOnce(&mut Core, &mut Peer) -> Result<T, Stall>,
    ) -> Result<T, LinkError> {
        let peer = self.peers.usable(endpoint)?;
        if peer.fast_path != endpoint {
            return Err(LinkError::Busy);
        }
        match send(&mut self.core, peer) {
            Ok(value) => {
                peer.ring(&mut self.core.queues);
                Ok(value)
            }
            Err(Stall::Fatal(cause)) => {
                self.end(endpoint, cause);
                Err(cause)
            }
            Err(_) => {
                // The packet that returns the endpoint's credits may have been lost.
                self.core.ready.start_timer(peer);
                self.core.ready.has_work = true;
                Err(LinkError::Busy)
            }
        }
    }
}

/// These requests go at once, or join the endpoint's pending queue. They return [`LinkError::Busy`]
/// only at [`max_pending`](crate::links::WorkerBuilder::max_pending) unfinished requests, or at
/// [`max_copied`](crate::links::WorkerBuilder::max_copied).
///
/// A request that is accepted with a token yields one [`Event::Done`](crate::links::Event::Done).
/// Until then its memory stays attached, and should be left alone.
impl Worker {
    /// Sends a copy of an active message of up to [`max_packed`](Self::max_packed) bytes.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[inline]
    pub fn send(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        match self.send_now(endpoint, id, header, payload) {
            Err(LinkError::Busy) => {
                self.queue_copy(endpoint, BaseHeader::message(id, header), payload)
            }
            result => result,
        }
    }

    fn queue_copy(
        &mut self,
        to: Endpoint,
        base: BaseHeader,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        self.enqueue(to, Notify::Nobody, |core, _| {
            let may_copy = core.budget.may_copy(copy_cost(payload.len()));
            may_copy.then(|| Work::Message(base, payload.into())).ok_or(LinkError::Busy)
        })
    }

    /// Sends an active message whose payload is a copy of `prefix`, of up to [`MAX_SHORT`] bytes, and
    /// then `span`, which RC and DC read in place. Both must fit in
    /// [`max_packed`](Self::max_packed).
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "uct_ep_am_zcopy")]
    pub fn send_zero_copy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        prefix: &[u8],
        span: Span,
        token: u64,
    ) -> Result<(), LinkError> {
        self.enqueue(endpoint, Notify::Token(token), |core, peer| {
            let (base, prefix_len) = (BaseHeader::message(id, header), prefix.len());
            check_len(prefix_len, MAX_SHORT)?;
            core.memory.check(span, peer.usage(false))?;
            check_len(prefix_len + span.len, peer.max_packed())?;
            let mut copy = [0; MAX_SHORT];
            copy[..prefix_len].copy_from_slice(prefix);
            Ok(Work::ZeroCopy { base, prefix: copy, prefix_len, span })
        })
    }

    /// Writes a copy of any number of bytes to the start of `remote`. A [`flush`](Self::flush) shows
    /// that they have arrived.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    pub fn put_bytes(
        &mut self,
        endpoint: Endpoint,
        remote: RemoteRegion,
        bytes: &[u8],
    ) -> Result<(), LinkError> {
        check_fits(remote, bytes.len())?;
        let (core, peer) = self.check_pending_limit(endpoint)?;
        if !core.budget.may_copy(copy_cost(bytes.len())) {
            // Only a put of one packet goes whole or not at all.
            let is_one_packet = bytes.len() <= peer.packet_size as usize - PUT_HEADER;
            return match is_one_packet && !bytes.is_empty() {
                true => self.put_short_on_any_link(endpoint, remote, bytes),
                false => Err(LinkError::Busy),
            };
        }
        let mut sent = 0;
        let result = self.try_send(endpoint, |core, peer| {
            while sent < bytes.len() {
                sent += core.put_copy(peer, remote.at(sent as u64), &bytes[sent..])?;
            }
            Ok(())
        });
        match result {
            Err(LinkError::Busy) if sent == bytes.len() => Ok(()),
            // The queued request's first turn rings the doorbell for what has been posted here.
            Err(LinkError::Busy) => self.enqueue(endpoint, Notify::Nobody, |_, _| {
                let (remote, bytes) = (remote.at(sent as u64), bytes[sent..].into());
                Ok(Work::PutBytes { remote, bytes, sent: 0 })
            }),
            result => result,
        }
    }

    /// Puts any number of pieces into the peer's memory, as an RDMA WRITE does. It is done when all
    /// are in the peer's memory.
    ///
    /// On RC and DC, up to [`max_gather`](Self::max_gather) pieces that adjoin in the peer's memory
    /// become one WQE with a gather list, and the WQEs go as a chain. On other links the peer's
    /// worker checks and copies each piece.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    pub fn put(
        &mut self,
        endpoint: Endpoint,
        pieces: &[Piece],
        token: u64,
    ) -> Result<(), LinkError> {
        self.transfer(endpoint, pieces, false, token)
    }

    /// Gets any number of pieces from the peer's memory, as an RDMA READ does. It sees every put
    /// before it.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "IBV_WR_RDMA_READ")]
    pub fn get(
        &mut self,
        endpoint: Endpoint,
        pieces: &[Piece],
        token: u64,
    ) -> Result<(), LinkError> {
        self.transfer(endpoint, pieces, true, token)
    }

    /// Runs an atomic on the word at the start of `remote`. It sees every put before it, and is
    /// atomic with respect to atomics on any other link.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors), and [`LinkError::Misaligned`] if the word's
    /// address is not a multiple of 8.
    pub fn atomic(
        &mut self,
        endpoint: Endpoint,
        remote: RemoteRegion,
        atomic: Atomic,
        token: u64,
    ) -> Result<(), LinkError> {
        check_fits(remote, size_of::<u64>())?;
        if !remote.addr().is_multiple_of(8) {
            return Err(LinkError::Misaligned);
        }
        let work = Work::Atomic { remote, atomic, found: None };
        self.enqueue(endpoint, Notify::Token(token), |_, _| Ok(work))
    }

    /// Holds later requests back until the earlier ones are done. Without it, a put or a message
    /// may overtake a get or an atomic, and under adaptive routing two puts may cross.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "uct_ep_fence")]
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<(), LinkError> {
        self.check_pending_limit(endpoint)?;
        let is_ordered = matches!(self.link(endpoint), Some(Link::Ud | Link::Loopback));
        self.with_peer(endpoint, |core, peer| {
            // Copied puts count as done once they are posted, so only a flush waits for them.
            if !is_ordered {
                core.submit(peer, Work::Flush, Notify::Nobody)?;
            }
            core.submit(peer, Work::Fence, Notify::Nobody)
        });
        Ok(())
    }

    /// Reports `token` with whether a DC peer's endpoint is still open.
    pub(crate) fn confirm(&mut self, endpoint: Endpoint, token: u64) -> Result<(), LinkError> {
        self.peers.usable(endpoint)?;
        self.with_peer(endpoint, |core, peer| {
            core.submit(peer, Work::Confirm, Notify::Token(token))
        });
        Ok(())
    }

    /// Reports `token` when all earlier sends have arrived. The peer may not have handled them yet,
    /// but will get them before its `Event::Closed`, however the endpoint ends.
    ///
    /// # Errors
    /// As for [every call that sends](Worker#errors).
    #[doc(alias = "uct_ep_flush")]
    pub fn flush(&mut self, endpoint: Endpoint, token: u64) -> Result<(), LinkError> {
        self.enqueue(endpoint, Notify::Token(token), |_, _| Ok(Work::Flush))
    }

    /// Flushes every endpoint. Reports `token` when each has been flushed or has ended, with the
    /// first failure among them.
    pub fn flush_all(&mut self, token: u64) {
        let number = self.core.serial();
        self.core.flushes.insert(number, FlushAll { token, left: 1, result: Ok(0) });
        for index in 0..self.peers.index_end() {
            let Some(peer) = self.peers.at(index).filter(|peer| peer.has(Flags::KNOWN)) else {
                continue;
            };
            let endpoint = peer.endpoint();
            self.core.flushes.entry(number).and_modify(|flush| flush.left += 1);
            self.with_peer(endpoint, |core, peer| {
                core.submit(peer, Work::Flush, Notify::FlushAll(number))
            });
        }
        self.core.count_flushed(number, Ok(0));
    }

    fn transfer(
        &mut self,
        endpoint: Endpoint,
        pieces: &[Piece],
        is_get: bool,
        token: u64,
    ) -> Result<(), LinkError> {
        self.enqueue(endpoint, Notify::Token(token), |core, peer| {
            for piece in pieces {
                core.memory.check(piece.local, peer.usage(is_get))?;
                check_fits(piece.remote, piece.local.len)?;
            }
            let mut list = core.free_lists.pieces();
            list.extend(pieces.iter().filter(|piece| piece.local.len > 0));
            if list.is_empty() {
                return Ok(Work::Flush);
            }
            Ok(Work::Transfer(Transfer { is_get, pieces: list, ..Transfer::default() }))
        })
    }

    fn check_pending_limit(
        &mut self,
        endpoint: Endpoint,
    ) -> Result<(&mut Core, &mut Peer), LinkError> {
        let peer = self.peers.usable(endpoint)?;
        let unfinished = peer.backlog.as_ref().map_or(0, |backlog| backlog.requests.len());
        if unfinished >= self.core.settings.max_pending {
            return Err(LinkError::Busy);
        }
        Ok((&mut self.core, peer))
    }

    fn enqueue(
        &mut self,
        endpoint: Endpoint,
        notify: Notify,
        work: impl FnOnce(&mut Core, &Peer) -> Result<Work, LinkError>,
    ) -> Result<(), LinkError> {
        let (core, peer) = self.check_pending_limit(endpoint)?;
        let work = work(core, peer)?;
        if let Err(cause) = core.submit(peer, work, notify) {
            self.end(endpoint, cause);
        }
        Ok(())
    }
}
