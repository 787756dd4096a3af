//! Opening and closing one endpoint.

use super::Core;
use super::peer::{Flags, Peer};
use super::request::{Notify, Work};
use crate::links::error::LinkError;
use crate::links::event::Queued;
use crate::links::lane::Lane;
use crate::links::lane::datagram::Datagram;
use crate::links::lane::dc::DcLane;
use crate::links::protocol::State;
use crate::links::protocol::handshake::HelloAction;
use crate::links::wire::address::Link;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Ack, Hello, kind};

impl Core {
    /// Returns [`LinkError::Reset`] if the hello begins a newer connection.
    pub(crate) fn on_hello(
        &mut self,
        peer: &mut Peer,
        to: Endpoint,
        from: Endpoint,
        hello: &Hello,
    ) -> Result<(), LinkError> {
        match peer.connection.on_hello(to, from, hello, self.clock.now) {
            HelloAction::Replaced => return Err(LinkError::Reset),
            HelloAction::Stale => self.counters.stale += 1,
            HelloAction::Accept => self.accept_peer(peer, hello).ok_or(LinkError::Refused)?,
            HelloAction::Answer => {}
        }
        self.report_connected(peer);
        self.advance_requests(peer)
    }

    /// Sets up the best link that both sides offer. The peer makes the same choice.
    fn accept_peer(&mut self, peer: &mut Peer, hello: &Hello) -> Option<()> {
        let remote = &hello.address;
        let link = peer.offer.and(remote.links).best()?;
        match (link, &mut peer.lane) {
            (Link::Rc, Lane::Rc(qp)) => {
                qp.connect(&remote.address_of(hello.rc_qpn.get(), hello.rc_psn.get())).ok()?;
            }
            (Link::Dc, lane) => {
                self.queues.free_lane(lane);
                *lane =
                    Lane::Dc(DcLane { dct: hello.dct.get(), key: hello.dc_key.get(), held: None });
            }
            (Link::Ud, lane) => self.queues.free_lane(lane),
            _ => return None,
        }
        // Queued requests were checked against the size in the peer's address, so it must not
        // shrink.
        let packet_size = self.address.packet_size_to(remote, link);
        peer.packet_size = Some(packet_size).filter(|&size| size >= peer.packet_size)?;
        let has_atomics = self.address.atomics != 0 && remote.atomics != 0;
        peer.flags.set(Flags::ATOMICS, has_atomics && peer.lane.has_rdma());
        peer.connection.accept_peer(hello, self.settings.window as u16, link == Link::Ud);
        Some(())
    }

    /// Tells the application, once, that the endpoint is open.
    #[inline]
    pub(crate) fn report_connected(&mut self, peer: &mut Peer) {
        if peer.connection.state() >= State::Open && peer.set_if_clear(Flags::CONNECTED) {
            peer.flags |= Flags::KNOWN;
            peer.update_fast_path();
            self.events.push_back(Queued::Connected(peer.endpoint()));
        }
    }

    pub(crate) fn on_ack(
        &mut self,
        peer: &mut Peer,
        from: Endpoint,
        ack: Ack<'_>,
    ) -> Result<(), LinkError> {
        let (queues, now) = (&mut self.queues, self.clock.now);
        let release = Datagram::release(&mut queues.sends);
        if !peer.connection.on_ack(from, ack, now, &mut queues.copies, release) {
            self.counters.stale += 1;
            return Ok(());
        }
        self.report_connected(peer);
        if ack.kind == kind::CLOSE
            && peer.set_if_clear(Flags::PEER_CLOSED)
            && !peer.has(Flags::CLOSING)
        {
            self.close(peer, None)?;
        }
        self.advance_requests(peer)
    }

    pub(crate) fn close(&mut self, peer: &mut Peer, token: Option<u64>) -> Result<(), LinkError> {
        peer.flags |= Flags::CLOSING;
        peer.update_fast_path();
        self.resume(peer);
        if let Lane::Loopback = peer.lane {
            peer.flags |= Flags::PEER_CLOSED;
        }
        self.submit(peer, Work::Flush, Notify::Close(token))
    }

    /// Queues the held messages ahead of all other events, which may include later messages.
    pub(crate) fn resume(&mut self, peer: &mut Peer) {
        peer.flags -= Flags::PAUSED;
        let held = peer.backlog.iter_mut().flat_map(|backlog| backlog.held.drain(..).rev());
        held.for_each(|(envelope, buffer)| {
            self.events.push_front(Queued::Message(envelope, buffer))
        });
    }
}
