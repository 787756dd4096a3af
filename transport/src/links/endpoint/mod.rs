//! An endpoint's state, and all that a worker does for one endpoint.

// State.
mod clock;
mod loopback_qp;
pub(super) mod request;

pub(super) mod peer;

pub(super) mod ready;
pub(super) mod table;

// Sending, from single packets up to the pending queue.
mod post;
mod send;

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
use std::sync::Arc;
use std::time::SystemTime;

use mlx5_direct::ProtectionDomain;

use self::clock::Clock;
use self::loopback_qp::LoopbackQp;
use self::ready::ReadyLists;
use self::request::FreeLists;
use super::budget::Budget;
use super::error::LinkError;
use super::event::{Counters, Queued};
use super::lane::queues::Queues;
use super::memory::MemoryTable;
use super::settings::WorkerBuilder;
use super::wire::address::PackedAddress;
use crate::error::{Error, Result};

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
    pub(super) budget: Arc<Budget>,
    /// The packets that RC and DC peers have credit for, which the worker cannot refuse.
    reserved_packets: usize,
    /// Why the device has failed, once that is known.
    pub(super) failure: Option<Error>,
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
            budget: settings.budget(),
            reserved_packets: 0,
            failure: None,
            settings,
            calls: 0,
            serial: 0,
        })
    }

    /// Asks the device whether it has failed.
    pub(super) fn has_failed(&mut self) -> bool {
        if self.failure.is_none() {
            self.failure = self.queues.pd.device().check().err().map(Error::from);
        }
        self.failure.is_some()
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
