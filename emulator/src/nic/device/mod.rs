//! The state of the whole NIC, and what changes it without running a WQE.

pub(crate) mod clock;
mod completion;
mod doorbell;
mod late;
mod receive;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::clock::Clock;
use self::late::Late;
use super::fabric::faults::Faults;
use super::fabric::message::Datagram;
use super::fabric::multicast::Groups;
use super::fabric::port::{Port, PortId};
use super::fabric::rss::Rss;
use super::fabric::steering::Flow;
use super::memory::dma::Dma;
use super::memory::keys::Keys;
use super::queue::compression::Run;
use super::queue::cq::{Completion, Cq};
use super::queue::qp::{Attempts, Qp, QpSpec, State};
use super::queue::rq::Srq;
use super::queue::uar::Uar;
use super::rules::Breach;
use super::stats::Stats;
use super::table::Table;
use crate::config::Config;

/// With the values of `ibv_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AsyncEvent {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    SqDrained = 5,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqLimitReached = 15,
    LastWqeReached = 16,
    GidChange = 18,
    WqFatal = 19,
}

/// An interrupt, with the number of the queue, port or device that it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Completion(u32),
    Cq(u32, AsyncEvent),
    Qp(u32, AsyncEvent),
    Srq(u32, AsyncEvent),
    Port(PortId, AsyncEvent),
    DeviceFatal(usize),
}

/// How far a device has gone. It never recovers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Health {
    Working,
    /// It flushes its QPs, and does nothing else.
    Failed,
    /// It does nothing at all.
    Dead,
    Unplugged,
}

impl Health {
    /// Whether the device acts on doorbells and writes CQEs.
    pub(crate) fn runs(self) -> bool {
        self <= Self::Failed
    }
}

#[derive(Debug)]
pub(crate) struct Device {
    pub health: Health,
    ports: Vec<Port>,
}

#[derive(Default)]
pub(crate) struct Nic {
    pub config: Config,
    pub dma: Dma,
    pub devices: Vec<Device>,
    pub keys: Keys,
    pub uars: Table<Uar>,
    pub cqs: Table<Cq>,
    pub qps: Table<Qp>,
    pub srqs: Table<Srq>,
    pub flows: Table<Flow>,
    pub groups: Groups,
    /// How each RSS QP chooses among its work queues.
    pub rss: BTreeMap<u32, Rss>,
    pub clock: Clock,
    /// The frames sent since the owner last took them, with their times of day, for a capture.
    pub captured: Vec<(Duration, Vec<u8>)>,
    pub events: Vec<Event>,
    pub violations: Vec<Breach>,
    pub stats: Stats,
    pub now: Duration,
    pub(super) round: u64,
    /// Whether rounds follow each other so closely that each may poll only some of the UAR pages.
    pub hurried: bool,
    /// Where the next such round starts.
    next_page: u32,
    /// QPs that may have WQEs to run.
    pub(super) busy: BTreeSet<u32>,
    /// QPs that have entered the error state, and have yet to be flushed.
    pub(super) failing: BTreeSet<u32>,
    /// QPs in the error state that have a receive queue of their own.
    pub(super) failed: BTreeSet<u32>,
    pub(super) next_flush: Duration,
    /// The QP that `step` served last.
    pub(super) stepped: u32,
    /// Delayed datagrams, by their arrival time and then in the order of sending.
    pub(super) delayed: BTreeMap<(Duration, u64), Datagram>,
    /// Datagrams that each wait for the next one of their QP to pass them.
    pub(super) overtaken: Vec<Datagram>,
    pub(super) late: Late,
    /// The compressed runs that may yet grow, by CQ. There are none between calls.
    runs: BTreeMap<u32, Run>,
    /// Buffers that the requester reuses.
    pub(super) completions: Vec<Completion>,
    pub(super) scratch: Vec<u8>,
}

impl Nic {
    pub(crate) fn new(config: Config) -> Self {
        let mut qps = Table::new(0x100..0xff_ffff);
        qps.reuse = config.reuse_qp_numbers;
        let device = |device| Device {
            health: Health::Working,
            ports: (1..=config.ports)
                .map(|number| Port::new(&config, PortId { device, number }))
                .collect(),
        };
        Self {
            devices: (0..config.devices).map(device).collect(),
            keys: Keys::new(),
            // The ranges differ, so that a number of one kind is seldom valid as another.
            uars: Table::new(1..1 << 16),
            cqs: Table::new(0x400..1 << 24),
            qps,
            srqs: Table::new(0x800..1 << 24),
            clock: Clock::new(config.epoch),
            config,
            ..Self::default()
        }
    }

    pub(crate) fn has_device(&self, device: usize) -> bool {
        self.devices.get(device).is_some_and(|device| device.health != Health::Unplugged)
    }

    pub(crate) fn port(&self, id: PortId) -> &Port {
        &self.devices[id.device].ports[usize::from(id.number) - 1]
    }

    pub(crate) fn port_mut(&mut self, id: PortId) -> &mut Port {
        &mut self.devices[id.device].ports[usize::from(id.number) - 1]
    }

    pub(crate) fn create_qp(&mut self, spec: QpSpec) -> u32 {
        let qpn = self.qps.insert(|qpn| Qp::new(qpn, spec, Faults::new(self.config.seed, qpn)));
        if let Some(page) = spec.page {
            self.uars[page].qps.push(qpn);
        }
        qpn
    }

    pub(crate) fn destroy_qp(&mut self, qpn: u32) {
        self.quiesce(qpn);
        self.groups.forget(qpn);
        self.rss.remove(&qpn);
        if let Some(page) = self.qps.remove(qpn).and_then(|qp| qp.spec.page) {
            self.uars[page].qps.retain(|other| *other != qpn);
        }
    }

    /// Cancels all pending work of a QP.
    fn quiesce(&mut self, qpn: u32) {
        self.release_all();
        self.give_back_receive(qpn);
        if let Some(page) = self.qps[qpn].spec.page {
            self.uars[page].forget_qp(qpn);
        }
        self.busy.remove(&qpn);
        self.failing.remove(&qpn);
        self.failed.remove(&qpn);
    }

    /// Makes a transition that the kernel layer has checked.
    pub(crate) fn set_state(&mut self, qpn: u32, state: State) {
        match state {
            State::Reset => {
                self.quiesce(qpn);
                let qp = &mut self.qps[qpn];
                let faults = std::mem::take(&mut qp.faults);
                *qp = Qp { registers: qp.registers, ..Qp::new(qpn, qp.spec, faults) };
            }
            State::Error => self.fail_qp(qpn, None),
            _ => {
                self.qps[qpn].state = state;
                self.busy.insert(qpn);
            }
        }
    }

    /// Moves a QP to the error state. Its queues are flushed when the NIC next runs.
    pub(crate) fn fail_qp(&mut self, qpn: u32, event: Option<AsyncEvent>) {
        let qp = &mut self.qps[qpn];
        if matches!(qp.state, State::Error | State::Reset) {
            return;
        }
        qp.state = State::Error;
        if !self.devices[qp.spec.device].health.runs() {
            return;
        }
        qp.attempts = Attempts::default();
        if let Some(sq) = &mut qp.sq {
            sq.doorbell_pending = true;
        }
        self.events.extend(event.map(|event| Event::Qp(qpn, event)));
        self.busy.insert(qpn);
        self.failing.insert(qpn);
    }

    pub(crate) fn set_link(&mut self, id: PortId, up: bool) {
        let works = self.devices[id.device].health == Health::Working;
        if works && std::mem::replace(&mut self.port_mut(id).up, up) != up {
            let event = if up { AsyncEvent::PortActive } else { AsyncEvent::PortError };
            self.events.push(Event::Port(id, event));
        }
    }

    /// Makes a device's health this bad, unless it is already.
    pub(crate) fn fail_device(&mut self, device: usize, health: Health) {
        let before = self.devices[device].health;
        if health <= before {
            return;
        }
        self.devices[device].health = health;
        self.devices[device].ports.iter_mut().for_each(|port| port.up = false);
        // The driver reports its first failure, and uverbs reports the removal.
        if before == Health::Working || health == Health::Unplugged {
            self.events.push(Event::DeviceFatal(device));
        }
        for qpn in self.qps.select(|qp| qp.spec.device == device) {
            if health.runs() { self.fail_qp(qpn, None) } else { self.quiesce(qpn) }
        }
    }
}
