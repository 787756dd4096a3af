//! Sending control packets and retransmissions, and the timer that calls for them.

use mlx5_direct::{Address, DcTarget};
use zerocopy::IntoBytes;

use super::Core;
use super::peer::{Flags, Peer};
use crate::links::lane::Lane;
use crate::links::protocol::timer::Tick;
use crate::links::protocol::{OwedControl, State};
use crate::links::wire::address::{Link, PackedAddress};
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Header, Hello, StatusAddress};

impl Core {
    pub(crate) fn tick(&mut self, peer: &mut Peer) -> Tick {
        let expecting = peer.backlog.as_ref().is_some_and(|backlog| backlog.is_waiting());
        let (now, timers) = (self.clock.now, &self.clock.timers);
        let tick = match peer.lane {
            Lane::Loopback => Tick::Idle,
            _ => peer.connection.tick(now, timers, expecting, &mut self.queues.copies),
        };
        if peer.connection.owes_resend() {
            let (queues, budget) = (&mut self.queues, &self.budget);
            peer.connection
                .for_each_copy(&mut queues.copies, |it| it.spill(&mut queues.sends, budget));
        }
        peer.flags.set(Flags::TICKING, tick == Tick::Waiting);
        self.ready.schedule_control(peer);
        tick
    }

    /// Sends the retransmissions and the control packet that are due, or waits for room in the UD
    /// QP.
    pub(crate) fn send_control(&mut self, peer: &mut Peer) {
        let Self { queues, counters, .. } = self;
        if !peer.connection.owes() {
            return;
        }
        peer.connection.resend(&mut queues.copies, |slot, sent| {
            let has_room = queues.ud.send_free() > 0;
            if has_room {
                // The packet was posted before, so only a failed QP refuses it. That is one more loss.
                let ud = (&mut queues.ud, &mut queues.buffer_posts);
                let buffer = || queues.sends.get().or_else(|| queues.reserve.try_get());
                let _ = sent.resend(slot, ud, &peer.destination, buffer);
                counters.retransmissions += 1;
            }
            has_room
        });
        match (queues.ud.send_free() > 0).then(|| peer.connection.take_control()).flatten() {
            Some(OwedControl::Hello(header)) => {
                // The first revision refuses a longer hello.
                let has_status = peer.has(Flags::REVISED) && peer.offer.has(Link::Dc);
                let status = queues.status.remote(peer.endpoint()).filter(|_| has_status);
                let (hello, status) = (self.hello(peer), status.map(StatusAddress::new));
                let body = [hello.as_bytes(), status.as_slice().as_bytes()];
                self.queues.post_control(&peer.destination, &header, body);
            }
            Some(OwedControl::Ack(header, sack)) => {
                queues.post_control(&peer.destination, &header, [sack.as_bytes(), &[]]);
            }
            None => queues.ring_ud(),
        }
        self.ready.schedule_control(peer);
    }

    fn hello(&self, peer: &Peer) -> Hello {
        let none = Address::new(0, 0);
        let rc = if let Lane::Rc(qp) = &peer.lane { qp.address() } else { none };
        let dc = self.queues.dc.target.as_ref().map_or(none, DcTarget::address);
        Hello {
            address: PackedAddress { links: peer.offer, ..self.address },
            target: peer.worker.into(),
            epoch: peer.epoch.into(),
            window: peer.connection.window().into(),
            is_ready: (peer.connection.state() > State::Connecting).into(),
            rc_qpn: rc.qpn().into(),
            rc_psn: rc.psn().into(),
            dct: dc.qpn().into(),
            dc_key: dc.dc_key().into(),
        }
    }

    /// Sends one reset, as soon as there is room. If it is lost, the peer's next probe gets another.
    pub(crate) fn send_reset(&mut self, peer: &Peer, reset: Header) {
        if ![Endpoint::NONE, peer.endpoint()].contains(&reset.to()) && self.failure.is_none() {
            self.queues.resets.push_back((peer.destination.clone(), reset));
            self.queues.send_resets();
        }
    }

    /// Sends a reset to a worker to which there is no endpoint, and which will ask again.
    pub(crate) fn reject(&mut self, address: Option<Address>, reset: Header) {
        if let Some(Ok(destination)) = address.map(|address| self.queues.ud.destination(&address)) {
            self.queues.post_control(&destination, &reset, [&[], &[]]);
        }
    }
}
