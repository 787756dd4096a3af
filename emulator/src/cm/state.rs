//! IDs, their events and their timers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rustix::io::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

use super::abi::{ConnParam, EventResp, EventType, qp_type};
use super::address::Address;
use super::route::Route;
use crate::config::trace;
use crate::kernel::{ChannelId, limits};
use crate::nic::device::Nic;
use crate::nic::fabric::port::PortId;
use crate::nic::table::Table;

pub(super) fn ensure(condition: bool, errno: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(errno) }
}

/// The states of the kernel's RDMA CM, and from `ReqSent` on those of the InfiniBand CM below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    #[default]
    Idle,
    Bound,
    Listening,
    AddrResolved,
    RouteResolved,
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    Timewait,
    Closed,
    /// Its device has gone, and it can only be destroyed.
    Removed,
}

/// What one end says of itself in its request or its reply.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Offer {
    pub param: ConnParam,
    pub ece: [u32; 2],
    /// The first PSN that this end expects.
    pub psn: u32,
}

#[derive(Debug, Default)]
pub(super) struct Id {
    pub channel: ChannelId,
    /// The program's name for it. A request's ID has none, and gets no event, until it is accepted.
    pub uid: u64,
    pub space: u16,
    pub qp_type: u8,
    pub state: State,
    pub events_reported: u32,

    pub source: Option<Address>,
    pub destination: Option<Address>,
    /// `None` until it is bound, and while it is bound to a wildcard.
    pub port: Option<PortId>,
    pub route: Option<Route>,
    /// How many more requests may wait to be read.
    pub backlog: u32,
    pub groups: BTreeSet<u32>,

    pub reuses_address: bool,
    /// Whether a wildcard leaves the other families alone, if the program has said.
    pub family_only: Option<bool>,
    pub type_of_service: u8,
    pub ack_timeout: Option<u8>,

    pub peer: Option<u32>,
    pub is_passive: bool,
    /// Its request has not been read, so no program may name it yet.
    pub is_unannounced: bool,
    pub ours: Offer,
    pub theirs: Offer,
    /// When it stops waiting for the peer.
    pub deadline: Duration,
    pub timer: Option<Duration>,
}

impl Id {
    pub(super) fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }
}

/// One joining of a multicast group.
#[derive(Debug)]
pub(super) struct Group {
    pub id: u32,
    pub events_reported: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Event {
    pub kind: EventType,
    /// The ID that counts it. For a request that is the listener, and `subject` is the new ID.
    pub owner: u32,
    /// The number and the name of what it is about, if that is a new ID or a group.
    pub subject: Option<(u32, u64)>,
    pub resp: EventResp,
}

impl Event {
    pub(super) fn new(owner: u32, kind: EventType, status: i32) -> Self {
        let resp = EventResp { event: kind as u32, status, ..Default::default() };
        Self { kind, owner, subject: None, resp }
    }

    pub(super) fn failure(owner: u32, kind: EventType, errno: Errno) -> Self {
        Self::new(owner, kind, -errno.raw_os_error())
    }

    pub(super) fn with(mut self, param: impl IntoBytes + Immutable) -> Self {
        self.resp.param[..size_of_val(&param)].copy_from_slice(param.as_bytes());
        self
    }

    /// The new ID of a request.
    pub(super) fn request(&self) -> Option<u32> {
        (self.kind == EventType::ConnectRequest).then_some(self.resp.id)
    }

    pub(super) fn group(&self) -> Option<u32> {
        matches!(self.kind, EventType::MulticastJoin | EventType::MulticastError)
            .then_some(self.resp.id)
    }
}

/// One opening of the device file.
#[derive(Debug, Default)]
pub(super) struct Channel {
    pub ids: BTreeSet<u32>,
    pub events: VecDeque<Event>,
}

/// What the owner of the CM must act on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Notice {
    /// The channel has a new event.
    Event(ChannelId),
    /// The channel has no event left.
    Empty(ChannelId),
    /// Whether anything now listens for this service ID.
    Listening(u64, bool),
    /// A request for this service ID found nothing listening.
    Refused(u64),
}

#[derive(Debug, Default)]
pub(crate) struct Cm {
    pub(super) ids: Table<Id>,
    pub(super) groups: Table<Group>,
    /// How many IDs and groups there are.
    pub(super) objects: u32,
    pub(super) channels: BTreeMap<ChannelId, Channel>,
    /// The IDs that are bound to each port space and port.
    pub(super) services: BTreeMap<(u16, u16), BTreeSet<u32>>,
    /// The port that was last chosen for an ID that asked for none.
    pub(super) last_port: u16,
    pub(super) timers: BTreeSet<(Duration, u32)>,
    pub notices: VecDeque<Notice>,
}

impl Cm {
    /// When the next timer is due, on the NIC's clock.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|(time, _)| *time)
    }

    pub(super) fn count_object(&mut self) -> Result<()> {
        ensure(self.objects < limits::OBJECTS, Errno::NOMEM)?;
        self.objects += 1;
        Ok(())
    }

    pub(super) fn channel_of(&mut self, id: u32) -> &mut Channel {
        self.channels.entry(self.ids[id].channel).or_default()
    }

    pub(super) fn add(&mut self, nic: &Nic, mut new: Id) -> Result<u32> {
        self.count_object()?;
        let id = self.ids.insert(|id| {
            new.ours.psn = fastrand::Rng::with_seed(nic.config.seed ^ u64::from(id)).u32(..1 << 24);
            new
        });
        self.channel_of(id).ids.insert(id);
        Ok(id)
    }

    /// Changes an ID's state, which stops its timer.
    pub(super) fn enter(&mut self, id: u32, state: State) {
        self.ids[id].state = state;
        self.set_timer(id, None);
    }

    pub(super) fn set_timer(&mut self, id: u32, time: Option<Duration>) {
        if let Some(old) = std::mem::replace(&mut self.ids[id].timer, time) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(time.map(|time| (time, id)));
    }

    pub(super) fn post(&mut self, nic: &Nic, mut event: Event) {
        let (Id { uid, channel, .. }, Event { owner, kind, .. }) = (&self.ids[event.owner], &event);
        trace!(nic.config, "CM ID {owner}: event {kind:?}, status {}", event.resp.status);
        if *uid != 0 {
            (event.resp.id, event.resp.uid) = event.subject.unwrap_or((*owner, *uid));
            self.notices.push_back(Notice::Event(*channel));
            self.channel_of(event.owner).events.push_back(event);
        }
    }

    /// Takes the unread events that `wanted` accepts out of an ID's channel.
    pub(super) fn withdraw(&mut self, id: u32, wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        let (events, mut taken) = (&mut self.channel_of(id).events, Vec::new());
        events.retain(|event| {
            taken.extend(wanted(event).then_some(*event));
            !wanted(event)
        });
        if events.is_empty() && !taken.is_empty() {
            self.notices.push_back(Notice::Empty(self.ids[id].channel));
        }
        taken
    }
}
