//! Sending control packets and retransmissions, and the timer that calls for them.

use mlx5_direct::{Address, DcTarget};
use zerocopy::IntoBytes;

use super::Core;
use super::peer::{Flags, Peer};
use crate::links::error::LinkError;
use crate::links::lane::Lane;
use crate::links::protocol::timer::Tick;
use crate::links::protocol::{OwedControl, State};
use crate::links::wire::address::PackedAddress;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Header, Hello};

impl Core {
    pub(crate) fn tick(&mut self, peer: &mut Peer) -> Tick {
        let expecting = peer.backlog.as_ref().is_some_and(|backlog| backlog.is_waiting());
        let (now, timers) = (self.clock.now, &self.clock.timers);
        let tick = match peer.lane {
            Lane::Loopback => Tick::Idle,
            _ => peer.connection.tick(now, timers, expecting, &mut self.queues.copies),
        };
        peer.flags.set(Flags::TICKING, tick == Tick::Waiting);
        self.ready.schedule_control(peer);
        tick
    }

    /// Sends the retransmissions and the control packet that are due, or waits for room in the UD
    /// QP.
    pub(crate) fn send_control(&mut self, peer: &mut Peer) {
        let Self { queues, memory, counters, .. } = self;
        if !peer.connection.owes() {
            return;
        }
        peer.connection.resend(&mut queues.copies, |slot, sent| {
            let has_room = queues.ud.send_free() > 0;
            if has_room {
                // The packet was posted before, so only a failed QP refuses it. That is one more loss.
                let ud = (&mut queues.ud, &mut queues.buffer_posts);
                let _ = sent.post(slot, ud, &peer.destination, memory);
                counters.retransmissions += 1;
            }
            has_room
        });
        match (queues.ud.send_free() > 0).then(|| peer.connection.take_control()).flatten() {
            Some(OwedControl::Hello(header)) => {
                let hello = self.hello(peer);
                self.queues.post_control(&peer.destination, &header, hello.as_bytes());
            }
            Some(OwedControl::Ack(header, sack)) => {
                queues.post_control(&peer.destination, &header, sack.as_bytes());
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
            window: (self.settings.window as u16).into(),
            is_ready: (peer.connection.state() > State::Connecting).into(),
            rc_qpn: rc.qpn().into(),
            rc_psn: rc.psn().into(),
            dct: dc.qpn().into(),
            dc_key: dc.dc_key().into(),
        }
    }

    /// Sends one reset. If it is lost, the peer's next probe gets another.
    pub(crate) fn reset(&mut self, peer: &Peer, cause: LinkError) {
        let to = peer.connection.remote();
        if to != Endpoint::NONE && to != peer.endpoint() {
            let header = Header::reset(to, peer.endpoint(), cause);
            self.queues.post_control(&peer.destination, &header, &[]);
        }
    }

    /// Sends a reset to a worker to which there is no endpoint.
    pub(crate) fn reject(
        &mut self,
        address: Option<Address>,
        to: Endpoint,
        from: Endpoint,
        cause: LinkError,
    ) {
        if let Some(Ok(destination)) = address.map(|address| self.queues.ud.destination(&address)) {
            self.queues.post_control(&destination, &Header::reset(to, from, cause), &[]);
        }
    }
}
