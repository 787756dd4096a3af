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
use crate::links::wire::packet::{Ack, Hello, StatusAddress, kind};

/// The window of an RC or DC endpoint when the budget has none left to reserve.
const MIN_WINDOW: usize = 4;

impl Core {
    /// The window to offer on RC or DC beside `endpoints` others. The worker cannot refuse what has
    /// credit on those links, so the windows are shares of the budget. Each endpoint takes an
    /// equal part of what is left, and so there is always some for later ones.
    pub(crate) fn reliable_window(&self, endpoints: usize) -> u16 {
        let packets = self.budget.shareable() / self.settings.packet_cost();
        let share = packets.saturating_sub(self.reserved_packets) / (endpoints + 2);
        share.max(MIN_WINDOW).min(self.settings.window) as u16
    }

    pub(crate) fn reserve_window(&mut self, peer: &mut Peer, packets: u16) {
        self.reserved_packets -= usize::from(std::mem::replace(&mut peer.reserved, packets));
        self.reserved_packets += usize::from(packets);
    }

    /// Returns [`LinkError::Reset`] if the hello begins a newer connection.
    pub(crate) fn on_hello(
        &mut self,
        peer: &mut Peer,
        to: Endpoint,
        from: Endpoint,
        hello: &Hello,
        status: Option<StatusAddress>,
    ) -> Result<(), LinkError> {
        match peer.connection.on_hello(to, from, hello) {
            HelloAction::Replaced => return Err(LinkError::Reset),
            HelloAction::Stale => self.counters.stale += 1,
            HelloAction::Accept => {
                self.accept_peer(peer, hello, status).ok_or(LinkError::Refused)?
            }
            HelloAction::Answer => {}
        }
        self.report_connected(peer);
        self.advance_requests(peer)
    }

    /// Sets up the best link that both sides offer. The peer makes the same choice.
    fn accept_peer(
        &mut self,
        peer: &mut Peer,
        hello: &Hello,
        status: Option<StatusAddress>,
    ) -> Option<()> {
        let remote = &hello.address;
        let link = peer.offer.and(remote.links).best()?;
        match (link, &mut peer.lane) {
            (Link::Rc, Lane::Rc(qp)) => {
                qp.connect(&remote.address_of(hello.rc_qpn.get(), hello.rc_psn.get())).ok()?;
            }
            (Link::Dc, lane) => {
                self.queues.free_lane(lane);
                *lane = Lane::Dc(DcLane {
                    dct: hello.dct.get(),
                    key: hello.dc_key,
                    held: None,
                    status,
                });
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
        peer.max_inline = self.queues.max_inline(&peer.lane).min(packet_size as usize) as u16;
        peer.connection.accept_peer(hello, link == Link::Ud);
        self.reserve_window(peer, if link == Link::Ud { 0 } else { peer.connection.window() });
        Some(())
    }

    /// Tells the application, once, that the endpoint is open.
    #[inline]
    pub(crate) fn report_connected(&mut self, peer: &mut Peer) {
        if peer.connection.state() >= State::Open && !peer.has(Flags::CONNECTED) {
            peer.set_delivery(Flags::CONNECTED, true);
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
        let queues = &mut self.queues;
        let release = Datagram::release(&mut queues.sends);
        if !peer.connection.on_ack(from, ack, &mut queues.copies, release) {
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

    /// Ends the requests that the acknowledgement in a reset covers.
    pub(crate) fn on_last_ack(&mut self, peer: &mut Peer, received: u32) -> Result<(), LinkError> {
        let release = Datagram::release(&mut self.queues.sends);
        peer.connection.on_arrived(received, &mut self.queues.copies, release);
        self.retire(peer)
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
        peer.set_delivery(Flags::PAUSED, false);
        let held = peer.backlog.iter_mut().flat_map(|backlog| backlog.held.drain(..).rev());
        held.for_each(|(envelope, payload)| {
            self.events.push_front(Queued::Message(envelope, payload))
        });
    }
}
