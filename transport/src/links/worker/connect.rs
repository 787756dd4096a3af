//! Opening and closing endpoints, and the control packets that arrive for them.

use mlx5_direct::Completion;

use super::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::links::endpoint::Core;
use crate::links::endpoint::peer::{Flags, Peer};
use crate::links::error::LinkError;
use crate::links::lane::Lane;
use crate::links::protocol::Connection;
use crate::links::settings::WorkerBuilder;
use crate::links::wire::address::{Link, Links, PackedAddress, WorkerAddress};
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::{Control, Header, Hello, StatusAddress, kind};

/// These calls open and close endpoints.
impl Worker {
    /// Begins to connect to a peer, like `ucp_ep_create`, over the best link that both sides allow
    /// and have room on. The peer need not know this worker's address, but must call
    /// [`progress`](Self::progress).
    ///
    /// The endpoint takes requests at once. There is only one endpoint to each peer, so connecting
    /// again, or from both sides, returns the same one.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the two workers have no link in common.
    /// - [`Limit`](crate::ErrorKind::Limit) at the limit on endpoints, or on RC QPs if no other
    ///   link is allowed.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the endpoint to that peer is closing,
    ///   or the route cannot reach the peer.
    /// - [`Device`](crate::ErrorKind::Device) if the device has failed.
    #[doc(alias = "ucp_ep_create")]
    pub fn connect(&mut self, address: &WorkerAddress) -> Result<Endpoint> {
        self.connect_among(&address.0, Links::of(&Link::ALL))
    }

    /// Connects as [`connect`](Self::connect) does, over `link` or not at all. If there is an
    /// endpoint to that peer already, this returns it, whatever its link.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect).
    pub fn connect_over(&mut self, address: &WorkerAddress, link: Link) -> Result<Endpoint> {
        self.connect_among(&address.0, Links::of(&[link]))
    }

    fn connect_among(&mut self, remote: &PackedAddress, wanted: Links) -> Result<Endpoint> {
        let endpoint = match self.peers.of_worker(remote.worker.get()) {
            Some(peer) if peer.has(Flags::CLOSING) => {
                let message = "the endpoint to that peer is closing: connect after Event::Closed";
                return Err(Error::invalid(message));
            }
            Some(peer) => peer.endpoint(),
            None => self.open(remote, wanted)?,
        };
        self.with_peer(endpoint, |core, peer| {
            peer.flags |= Flags::KNOWN;
            core.report_connected(peer);
            core.send_control(peer);
            Ok(())
        });
        Ok(endpoint)
    }

    /// Creates an endpoint that owes its first hello.
    fn open(&mut self, remote: &PackedAddress, wanted: Links) -> Result<Endpoint> {
        self.check_device();
        let (core, index) = (&mut self.core, self.peers.next_index());
        core.failure.clone().map_or(Ok(()), Err)?;
        let WorkerBuilder { max_endpoints, max_rc, .. } = core.settings;
        if index >= max_endpoints {
            let message = format!(
                "all {max_endpoints} endpoints are in use: close some, or raise max_endpoints"
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let mut offer = core.address.links.and(remote.links).and(wanted);
        if remote.worker != core.address.worker {
            offer = offer.without(Link::Loopback);
        }
        // An initiator has one MTU for all its targets.
        if remote.mtu != core.address.mtu {
            offer = offer.without(Link::Dc);
        }
        let destination = core.queues.ud.destination(&remote.datagram_address())?.compact();
        let epoch = core.serial();
        let endpoint = Endpoint::new(index, epoch.wrapping_add(core.address.worker.get()));
        if offer.has(Link::Dc) {
            core.queues.renew_dc_target()?;
            core.queues.status.open(endpoint, &core.queues.pd)?;
        }
        let lane = match offer.best() {
            None => {
                let (ours, theirs) = (core.address.links, remote.links);
                let message = format!(
                    "none of the links {wanted:?} reaches that peer: this worker has {ours:?}, and \
                     it has {theirs:?}; dc also needs equal MTUs, and loopback the same worker"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            Some(Link::Loopback) => Lane::Loopback,
            Some(Link::Rc) => match (core.queues.take_rc(), offer.without(Link::Rc)) {
                (Ok(Some(qp)), _) => Lane::Rc(qp),
                (_, others) if others.best().is_some() => {
                    offer = others;
                    Lane::Ud
                }
                (Err(error), _) => return Err(error),
                (Ok(None), _) => {
                    let message = format!(
                        "all {max_rc} RC QPs are in use: raise max_rc, or allow another link"
                    );
                    return Err(Error::new(ErrorKind::Limit, message));
                }
            },
            Some(_) => Lane::Ud,
        };

        let is_reliable = offer.has_rdma() && !matches!(lane, Lane::Loopback);
        let reserved = if is_reliable { core.reliable_window(self.peers.len()) } else { 0 };
        let window = if is_reliable { reserved } else { core.settings.window as u16 };
        let mut peer = Peer {
            fast_path: Endpoint::NONE,
            receives_at_once: u64::MAX,
            connection: Connection::new(endpoint, window),
            lane,
            destination,
            backlog: None,
            worker: remote.worker.get(),
            epoch,
            packet_size: core.address.packet_size_to(remote, Link::Ud),
            max_inline: 0,
            reserved: 0,
            posted: 0,
            completed: 0,
            tail: 0,
            offer,
            flags: Flags::empty(),
        };
        if let Lane::Loopback = peer.lane {
            peer.connection.loop_back();
            peer.packet_size = core.address.packet_size.get();
        }
        core.reserve_window(&mut peer, reserved);
        core.ready.start_timer(&mut peer);
        self.peers.insert(peer);
        Ok(endpoint)
    }

    /// Flushes the endpoint, has its peer do the same, and ends it. The endpoint takes no more
    /// requests, and delivers what the peer has sent, even if it was paused.
    ///
    /// # Errors
    /// [`LinkError::Closed`] if the endpoint is closing, or the cause if it has ended.
    pub fn close(&mut self, endpoint: Endpoint, token: u64) -> Result<(), LinkError> {
        self.peers.usable(endpoint)?;
        self.with_peer(endpoint, |core, peer| core.close(peer, Some(token)));
        Ok(())
    }

    /// Ends the endpoint at once, with [`LinkError::Aborted`] for its requests and
    /// [`LinkError::Reset`] for its peer's.
    pub fn abort(&mut self, endpoint: Endpoint) {
        self.end(endpoint, LinkError::Aborted);
    }

    pub(super) fn on_control(
        &mut self,
        to: Endpoint,
        from: Endpoint,
        control: Control<'_>,
        datagram: &Completion,
    ) {
        match (control, self.peers.get_mut(to)) {
            (Control::Hello { hello, is_revised, status }, _) => {
                self.on_hello(to, from, hello, is_revised, status);
            }
            (Control::Ack(ack), Some(_)) => {
                self.with_peer(to, |core, peer| core.on_ack(peer, from, ack));
            }
            (Control::Reset { cause, received }, Some(peer)) => {
                if !peer.connection.on_reset(from, cause, peer.has(Flags::KNOWN)) {
                    self.core.counters.stale += 1;
                    return;
                }
                let retired = received.map_or(Ok(()), |it| self.core.on_last_ack(peer, it));
                self.end(to, retired.err().unwrap_or(cause));
            }
            (Control::Ack(ack), None) => {
                self.core.counters.stale += 1;
                if ack.kind != kind::ACK {
                    let first = self.peers.reset_of(to);
                    let unknown = Header::reset(from, to, LinkError::Reset, None);
                    let reset = first.filter(|reset| reset.to() == from).unwrap_or(unknown);
                    self.core.reject(datagram.reply_address(), reset);
                }
            }
            // This is the peer's answer to our own reset.
            (Control::Reset { .. }, None) => {}
        }
    }

    fn on_hello(
        &mut self,
        to: Endpoint,
        from: Endpoint,
        hello: &Hello,
        is_revised: bool,
        status: Option<StatusAddress>,
    ) {
        let reject = |core: &mut Core, cause| {
            core.reject(
                Some(hello.address.datagram_address()),
                Header::reset(from, to, cause, None),
            );
        };
        let answer = |core: &mut Core, peer: &mut Peer| {
            peer.flags.set(Flags::REVISED, is_revised);
            core.on_hello(peer, to, from, hello, status)
        };
        if hello.target != self.core.address.worker {
            return reject(&mut self.core, LinkError::Refused);
        }
        if let Some(peer) = self.peers.of_worker(hello.address.worker.get()) {
            // The hello is left from an earlier connection to ourselves over another link.
            if let Lane::Loopback = peer.lane {
                self.core.counters.stale += 1;
                return;
            }
            let endpoint = peer.endpoint();
            match answer(&mut self.core, peer) {
                Ok(()) => return,
                Err(LinkError::Reset) => self.end(endpoint, LinkError::Reset),
                Err(cause) => return self.end(endpoint, cause),
            }
        }
        if to != Endpoint::NONE {
            self.core.counters.stale += 1;
            return reject(&mut self.core, LinkError::Reset);
        }
        match self.open(&hello.address, hello.address.links.without(Link::Loopback)) {
            Ok(endpoint) => self.with_peer(endpoint, answer),
            Err(_) => reject(&mut self.core, LinkError::Refused),
        }
    }
}
