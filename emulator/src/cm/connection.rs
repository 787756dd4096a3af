//! The messages that make and end a connection, and those that look up a datagram service.

use std::time::Duration;

use rustix::io::{Errno, Result};

use super::abi::{ConnParam, Connect, EventType, QKEY, UdParam, qp_type};
use super::address::Family;
use super::state::State::{self, *};
use super::state::{Cm, Event, Id, Notice, Offer, ensure};
use crate::nic::device::Nic;

/// How long Linux waits for an answer: 16 tries of 4 seconds.
const PATIENCE: Duration = Duration::from_millis(16 << 12);
/// The same once the peer's kernel has said that its program has the message.
const PATIENCE_AFTER_RECEIPT: Duration = Duration::from_millis(16 << 16);
/// How soon a message that did not arrive is sent again. Linux takes 4 seconds.
const RETRY: Duration = Duration::from_millis(50);
/// About the ACK time-out of a connected QP.
const TIMEWAIT: Duration = Duration::from_millis(1 << 10);

/// The private data of each message. It arrives padded to this size.
mod room {
    pub(super) const REQ: u8 = 92;
    pub(super) const REP: u8 = 196;
    pub(super) const REJ: u8 = 148;
    pub(super) const SIDR_REQ: u8 = 216;
    pub(super) const SIDR_REP: u8 = 136;
    /// What the two IP addresses take of a request.
    pub(super) const IP_HEADER: u8 = 36;
}

/// With the values of `ib_cm_rej_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Timeout = 4,
    InvalidCommId = 6,
    InvalidServiceId = 8,
    ConsumerDefined = 28,
    VendorOptionNotSupported = 35,
}

/// Parameters with nothing but private data, as it arrives.
fn padded(data: &[u8], room: u8) -> Result<ConnParam> {
    ensure(data.len() <= room.into(), Errno::INVAL)?;
    let mut param = ConnParam { private_data_len: room, ..Default::default() };
    param.private_data[..data.len()].copy_from_slice(data);
    Ok(param)
}

fn for_datagrams(param: &ConnParam) -> UdParam {
    let ConnParam { private_data, private_data_len, .. } = *param;
    UdParam { private_data, private_data_len, ..Default::default() }
}

impl Offer {
    /// Takes a program's parameters, as a message with this much `room` carries them.
    fn set(&mut self, Connect { conn_param: param, ece, .. }: &Connect, room: u8) -> Result<()> {
        let data = padded(&param.private_data[..param.private_data_len.into()], room)?;
        self.param = ConnParam {
            qp_num: param.qp_num & 0xff_ffff,
            retry_count: param.retry_count.min(7),
            rnr_retry_count: param.rnr_retry_count.min(7),
            private_data: data.private_data,
            private_data_len: room,
            ..*param
        };
        self.ece = *ece;
        Ok(())
    }

    /// The event that brings it to the peer, whose depths are the other way round.
    fn event(&self, owner: u32, kind: EventType) -> Event {
        let ConnParam { responder_resources: initiator_depth, initiator_depth: served, .. } =
            self.param;
        let param =
            ConnParam { initiator_depth, responder_resources: served, valid: 0, ..self.param };
        let mut event = Event::new(owner, kind, 0).with(ConnParam { qkey: 0, ..param });
        event.resp.ece = self.ece;
        event
    }
}

impl Id {
    fn uses_gids(&self) -> bool {
        self.source.is_some_and(|source| source.family == Family::Ib)
    }
}

impl Cm {
    /// The peer, if a message would reach it and it is in one of `states`.
    fn reach(&self, nic: &Nic, id: u32, states: &[State]) -> Option<u32> {
        let Id { peer, route, .. } = &self.ids[id];
        peer.filter(|peer| states.contains(&self.ids[*peer].state))
            .filter(|_| route.is_some_and(|route| route.works(nic)))
    }

    pub(super) fn connect(&mut self, nic: &Nic, id: u32, command: &Connect) -> Result<()> {
        let this = &mut self.ids[id];
        ensure(this.state == RouteResolved && command.conn_param.valid != 0, Errno::INVAL)?;
        let types = [qp_type::RC, qp_type::UC, qp_type::UD, qp_type::XRC_SEND];
        ensure(types.contains(&this.qp_type), Errno::INVAL)?;
        let room = if this.is_datagram() { room::SIDR_REQ } else { room::REQ };
        this.ours.set(command, room - if this.uses_gids() { 0 } else { room::IP_HEADER })?;
        self.send(nic, id, ReqSent);
        Ok(())
    }

    /// Answers a request, or with no valid parameters confirms a reply. A failure rejects the peer.
    pub(super) fn accept(&mut self, nic: &Nic, id: u32, uid: u64, command: &Connect) -> Result<()> {
        let this = &mut self.ids[id];
        let result = match (this.state, command.conn_param.valid != 0) {
            (ReqReceived, _) if this.is_datagram() => self.announce_service(nic, id, command),
            (ReqReceived, true) => this.ours.set(command, room::REP).map(|()| {
                self.ids[id].uid = uid;
                self.ids[id].ours.param.retry_count = 0;
                self.send(nic, id, RepSent);
            }),
            (RepReceived, false) => {
                self.enter(id, Established);
                if let Some(peer) = self.reach(nic, id, &[RepSent]) {
                    self.establish(nic, peer);
                }
                Ok(())
            }
            _ => Err(Errno::INVAL),
        };
        result.inspect_err(|_| _ = self.reject(nic, id, Reason::ConsumerDefined, &[]))
    }

    fn establish(&mut self, nic: &Nic, id: u32) {
        self.enter(id, Established);
        self.post(nic, Event::new(id, EventType::Established, 0));
    }

    /// A program says that data has come before the confirmation.
    pub(super) fn notify(&mut self, nic: &Nic, id: u32) -> Result<()> {
        ensure(self.ids[id].state != Established, Errno::ISCONN)?;
        ensure(self.ids[id].state == RepSent, Errno::INVAL)?;
        self.establish(nic, id);
        Ok(())
    }

    /// Tells the peer the QP and the Q_Key of a datagram service. That is all there is to it.
    fn announce_service(&mut self, nic: &Nic, id: u32, command: &Connect) -> Result<()> {
        let this = &mut self.ids[id];
        this.ours.set(command, room::SIDR_REP)?;
        let (param, uses_gids) = (this.ours.param, this.uses_gids());
        let qkey = if uses_gids && param.qkey != 0 { param.qkey } else { QKEY };
        self.enter(id, Closed);
        if let Some(peer) = self.reach(nic, id, &[ReqSent]) {
            self.enter(peer, Closed);
            let ah_attr = self.ids[peer].route.map(|route| route.ah_attr(nic)).unwrap_or_default();
            let param = UdParam { qp_num: param.qp_num, qkey, ah_attr, ..for_datagrams(&param) };
            self.post(nic, Event::new(peer, EventType::Established, 0).with(param));
        }
        Ok(())
    }

    pub(super) fn reject(&mut self, nic: &Nic, id: u32, reason: Reason, data: &[u8]) -> Result<()> {
        let this = &self.ids[id];
        let (states, room): (&[_], _) = match this.is_datagram() {
            true => (&[ReqReceived], room::SIDR_REP),
            false => (&[ReqSent, ReqReceived, RepSent, RepReceived], room::REJ),
        };
        ensure(states.contains(&this.state), Errno::INVAL)?;
        let data = padded(data, room)?;
        self.enter(id, Closed);
        let open = [ReqSent, ReqReceived, RepSent, RepReceived, Established, DreqSent];
        if let Some(peer) = self.reach(nic, id, &open) {
            self.take_rejection(nic, peer, reason, Some(data));
        }
        Ok(())
    }

    fn take_rejection(&mut self, nic: &Nic, id: u32, reason: Reason, data: Option<ConnParam>) {
        const SIDR_UNSUPPORTED: i32 = 1;
        const SIDR_REJECT: i32 = 2;
        let empty = |room| ConnParam { private_data_len: room, ..Default::default() };
        self.enter(id, Closed);
        let event = if self.ids[id].is_datagram() {
            let status =
                if reason == Reason::InvalidServiceId { SIDR_UNSUPPORTED } else { SIDR_REJECT };
            let param = for_datagrams(&data.unwrap_or(empty(room::SIDR_REP)));
            Event::new(id, EventType::Unreachable, status).with(param)
        } else {
            Event::new(id, EventType::Rejected, reason as i32)
                .with(data.unwrap_or(empty(room::REJ)))
        };
        self.post(nic, event);
    }

    /// Asks the peer to disconnect, or answers its asking. In any later state it does nothing.
    pub(super) fn disconnect(&mut self, nic: &Nic, id: u32) -> Result<()> {
        match self.ids[id].state {
            Established => self.send(nic, id, DreqSent),
            DreqReceived => {
                self.enter_timewait(nic, id);
                if let Some(peer) = self.reach(nic, id, &[DreqSent]) {
                    self.finish_disconnect(nic, peer, 0);
                }
            }
            state => ensure(state >= ReqSent, Errno::INVAL)?,
        }
        Ok(())
    }

    fn finish_disconnect(&mut self, nic: &Nic, id: u32, status: i32) {
        self.enter_timewait(nic, id);
        self.post(nic, Event::new(id, EventType::Disconnected, status));
    }

    fn enter_timewait(&mut self, nic: &Nic, id: u32) {
        self.enter(id, Timewait);
        self.set_timer(id, Some(nic.now.saturating_add(TIMEWAIT)));
    }

    /// Tells the peer of an ID that is about to go, and parts the two.
    pub(super) fn abandon(&mut self, nic: &Nic, id: u32) {
        let _ = match self.ids[id].state {
            ReqSent => self.reject(nic, id, Reason::Timeout, &[]),
            // The QP of an XRC target may outlive its program.
            Established if self.ids[id].qp_type == qp_type::XRC_RECV => Ok(()),
            Established | DreqReceived => self.disconnect(nic, id),
            _ => self.reject(nic, id, Reason::ConsumerDefined, &[]),
        };
        if let Some(peer) = self.ids[id].peer.take() {
            self.ids[peer].peer = None;
        }
    }

    /// Enters a state in which an ID has sent a message, and waits for the answer.
    fn send(&mut self, nic: &Nic, id: u32, state: State) {
        self.enter(id, state);
        self.ids[id].deadline = nic.now.saturating_add(PATIENCE);
        self.transmit(nic, id);
    }

    fn transmit(&mut self, nic: &Nic, id: u32) {
        let Id { state, route, .. } = self.ids[id];
        let arrived = route.is_some_and(|route| route.works(nic))
            && match state {
                ReqSent => self.deliver_request(nic, id).is_ok(),
                RepSent => self.deliver_reply(nic, id),
                _ => self.deliver_disconnect(nic, id),
            };
        let this = &mut self.ids[id];
        if this.state != state {
            return;
        } else if arrived && state != DreqSent && !this.is_datagram() {
            this.deadline = nic.now.saturating_add(PATIENCE_AFTER_RECEIPT);
        }
        let time = if arrived { this.deadline } else { nic.now.saturating_add(RETRY) };
        self.set_timer(id, Some(time));
    }

    /// Fails if the request is dropped, as it is while the listener's backlog is full.
    fn deliver_request(&mut self, nic: &Nic, id: u32) -> Result<()> {
        let Id { source, destination, route, ours, qp_type, .. } = self.ids[id];
        let (address, route) = destination.zip(route).ok_or(Errno::INVAL)?;
        let qp_type = if qp_type == qp_type::XRC_SEND { qp_type::XRC_RECV } else { qp_type };
        let suits = |listener: &u32| [0, qp_type].contains(&self.ids[*listener].qp_type);
        let Some(listener) = self.listener(&address, &route).filter(suits) else {
            let is_served = self.is_served(&address);
            self.notices.extend((!is_served).then_some(Notice::Refused(address.service_id())));
            let reason = if is_served { Reason::ConsumerDefined } else { Reason::InvalidServiceId };
            self.take_rejection(nic, id, reason, None);
            return Ok(());
        };
        let Id { channel, space, uid, backlog, .. } = self.ids[listener];
        ensure(backlog > 0, Errno::NOMEM)?;
        let passive = Id {
            channel,
            space,
            qp_type,
            state: ReqReceived,
            source: destination,
            destination: source,
            port: Some(route.remote.port),
            route: Some(route.reversed()),
            peer: Some(id),
            is_passive: true,
            is_unannounced: true,
            theirs: ours,
            ..Id::default()
        };
        let passive = self.add(nic, passive)?;
        (self.ids[id].peer, self.ids[listener].backlog) = (Some(passive), backlog - 1);
        let event = match qp_type {
            qp_type::UD => {
                Event::new(listener, EventType::ConnectRequest, 0).with(for_datagrams(&ours.param))
            }
            _ => ours.event(listener, EventType::ConnectRequest),
        };
        self.post(nic, Event { subject: Some((passive, uid)), ..event });
        Ok(())
    }

    fn deliver_reply(&mut self, nic: &Nic, id: u32) -> bool {
        let ours = self.ids[id].ours;
        match self.reach(nic, id, &[ReqSent]) {
            Some(peer) => {
                self.enter(peer, RepReceived);
                self.ids[peer].theirs = ours;
                self.post(nic, ours.event(peer, EventType::ConnectResponse));
            }
            None => self.take_rejection(nic, id, Reason::InvalidCommId, None),
        }
        true
    }

    fn deliver_disconnect(&mut self, nic: &Nic, id: u32) -> bool {
        match self.reach(nic, id, &[RepSent, Established, DreqSent]) {
            // Its program answers, by disconnecting too or by destroying its ID.
            Some(peer) => {
                self.enter(peer, DreqReceived);
                self.post(nic, Event::new(peer, EventType::Disconnected, 0));
            }
            None => self.finish_disconnect(nic, id, 0),
        }
        true
    }

    /// Fires the timers that are due.
    pub(crate) fn tick(&mut self, nic: &Nic) {
        let due = self.timers.iter().take_while(|(time, _)| *time <= nic.now);
        for timer @ (_, id) in Vec::from_iter(due.copied()) {
            match self.ids[id].state {
                // An earlier timer has ended its wait.
                _ if !self.timers.contains(&timer) => {}
                Timewait => {
                    self.enter(id, Closed);
                    self.post(nic, Event::new(id, EventType::TimewaitExit, 0));
                }
                _ if nic.now < self.ids[id].deadline => self.transmit(nic, id),
                DreqSent => self.finish_disconnect(nic, id, -Errno::TIMEDOUT.raw_os_error()),
                _ => {
                    self.enter(id, Closed);
                    self.post(nic, Event::failure(id, EventType::Unreachable, Errno::TIMEDOUT));
                }
            }
        }
    }

    /// Ends the IDs of a device that has been unplugged. Their peers hear nothing.
    pub(crate) fn remove_device(&mut self, nic: &Nic, device: usize) {
        for id in self.ids.select(|id| id.port.is_some_and(|port| port.device == device)) {
            self.unbind(id);
            self.enter(id, Removed);
            self.post(nic, Event::new(id, EventType::DeviceRemoval, 0));
        }
    }
}
