//! An endpoint's state, and all that a worker does for one endpoint.

// State.
mod loopback_qp;
pub(super) mod request;

pub(super) mod peer;

pub(super) mod ready;
pub(super) mod table;

// Sending, from single packets up to the pending queue.
mod post;

mod control;
mod issue;
mod serve;

mod pending;

// Receiving.
mod wireup;

mod receive;

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::process;
use std::time::{Duration, Instant, SystemTime};

use mlx5_direct::ProtectionDomain;

use self::loopback_qp::LoopbackQp;
use self::ready::ReadyLists;
use self::request::FreeLists;
use super::error::LinkError;
use super::event::{Counters, Queued};
use super::lane::queues::Queues;
use super::memory::MemoryTable;
use super::protocol::Time;
use super::protocol::timer::Timers;
use super::settings::WorkerBuilder;
use super::wire::address::PackedAddress;
use crate::error::Result;

/// The state that a worker's endpoints share. It can be borrowed together with one `Peer`.
pub(super) struct Core {
    pub(super) loopback_qp: Option<Box<LoopbackQp>>,
    pub(super) queues: Queues,
    pub(super) memory: MemoryTable,
    pub(super) ready: ReadyLists,
    pub(super) clock: Clock,
    pub(super) events: VecDeque<Queued>,
    pub(super) flushes: HashMap<u64, FlushAll>,
    pub(super) free_lists: FreeLists,
    pub(super) counters: Counters,
    pub(super) address: PackedAddress,
    pub(super) settings: WorkerBuilder,
    /// The number of polls so far, which shows a progress thread whether the application is
    /// polling.
    pub(super) calls: u64,
    serial: u64,
}

impl Core {
    pub(super) fn new(pd: &ProtectionDomain, settings: WorkerBuilder) -> Result<Self> {
        let queues = Queues::new(pd, &settings)?;
        let ud = queues.ud.address();
        let address = PackedAddress {
            // A forked child inherits the state of a random generator, so that alone would repeat.
            worker: RandomState::new().hash_one((process::id(), SystemTime::now(), ud)).into(),
            gid: ud.gid().map_or([0; 16], |gid| gid.octets()),
            qpn: ud.qpn().into(),
            lid: ud.lid().into(),
            mtu: (ud.mtu().bytes() as u16).into(),
            packet_size: (settings.packet_size as u32).into(),
            links: queues.links,
            atomics: (queues.links.has_rdma() && pd.device().has_atomics()).into(),
        };
        Ok(Self {
            loopback_qp: None,
            queues,
            memory: MemoryTable::new(address.worker.get() as u32),
            ready: ReadyLists::default(),
            clock: Clock::new(settings.timers()),
            events: VecDeque::new(),
            flushes: HashMap::new(),
            free_lists: FreeLists::default(),
            counters: Counters::default(),
            address,
            settings,
            calls: 0,
            serial: 0,
        })
    }

    /// Returns a number above 0, and above all that it has returned before.
    pub(super) fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

/// The state of one `flush_all`.
pub(super) struct FlushAll {
    pub(super) token: u64,
    pub(super) left: usize,
    pub(super) result: Result<u64, LinkError>,
}

/// The worker's time, and when its ticks are due.
pub(super) struct Clock {
    pub(super) now: Time,
    pub(super) timers: Timers,
    read_at: Instant,
    pub(super) next_fast: Time,
    pub(super) next_slow: Time,
    /// The index that the next slow tick starts at.
    pub(super) cursor: usize,
}

impl Clock {
    pub(super) fn new(timers: Timers) -> Self {
        Self { now: 0, timers, read_at: Instant::now(), next_fast: 0, next_slow: 0, cursor: 0 }
    }

    /// Updates `now`. A long gap between calls counts as at most a quarter of the time-out, because
    /// no peer was probed during it.
    #[inline]
    pub(super) fn read(&mut self) {
        let now = Instant::now();
        let elapsed = (now - std::mem::replace(&mut self.read_at, now)).as_nanos();
        self.now += elapsed.min((self.timers.timeout / 4).into()) as Time;
    }

    pub(super) fn until(&self, time: Time) -> Duration {
        Duration::from_nanos(time.saturating_sub(self.now)).saturating_sub(self.read_at.elapsed())
    }
}
