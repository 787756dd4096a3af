//! Engines joined by short queues, which move only when they are told to.

use std::collections::VecDeque;

use mlx5_direct::RemoteRegion;

use crate::links::budget::Budget;
use crate::links::{Endpoint, LinkError};
use crate::messages::data::Payload;
use crate::messages::engine::{Engine, Limits};
use crate::messages::link_layer::{LinkLayer, Read};

pub(super) const NODES: usize = 3;

/// Small, so that a few messages use up the credit, and a pass takes several packets.
pub(super) const LIMITS: Limits =
    Limits { eager: 300, unexpected: 1024, may_grow: false, first_credit: 768 };
/// Room for the peers' limits, and for one of them to grow. Allowances get half of a budget.
const BUDGET: usize = 4608;
const PAYLOAD: usize = 96;
const DEPTH: usize = 3;

/// The endpoint by which every node knows node `n`.
pub(super) fn endpoint(n: usize) -> Endpoint {
    Endpoint::new(n, 1)
}

pub(super) struct Packet {
    pub(super) id: u8,
    pub(super) header: u64,
    pub(super) payload: Vec<u8>,
}

/// One node's queues, by destination.
#[derive(Default)]
pub(super) struct Port {
    pub(super) queues: [VecDeque<Packet>; NODES],
    wants_turn: [bool; NODES],
    pub(super) aborted: [bool; NODES],
}

impl LinkLayer for Port {
    fn knows(&self, endpoint: Endpoint) -> bool {
        !self.aborted[endpoint.index()]
    }

    fn max_payload(&self, _: Endpoint) -> usize {
        PAYLOAD
    }

    fn pack(
        &mut self,
        to: Endpoint,
        id: u8,
        header: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), LinkError> {
        assert!(len <= PAYLOAD);
        let queue = &mut self.queues[to.index()];
        if self.aborted[to.index()] {
            return Err(LinkError::Aborted);
        } else if queue.len() >= DEPTH {
            return Err(LinkError::Busy);
        }
        let mut payload = vec![0; len];
        fill(&mut payload);
        queue.push_back(Packet { id, header, payload });
        Ok(())
    }

    fn send(&mut self, to: Endpoint, id: u8, header: u64, bytes: &[u8]) -> Result<(), LinkError> {
        if bytes.len() > PAYLOAD {
            return Err(LinkError::TooLong { len: bytes.len(), max: PAYLOAD });
        }
        self.pack(to, id, header, bytes.len(), |out| out.copy_from_slice(bytes))
    }

    fn notify_writable(&mut self, to: Endpoint) {
        self.wants_turn[to.index()] = true;
    }

    fn expose(&self, _: Endpoint, _: &Payload) -> Option<RemoteRegion> {
        None
    }

    fn try_read(&mut self, _: Endpoint, _: RemoteRegion, _: &mut Payload, _: u32) -> Option<Read> {
        None
    }

    fn abort(&mut self, peer: Endpoint) {
        self.aborted[peer.index()] = true;
    }
}

pub(super) struct Fabric {
    pub(super) engines: [Engine; NODES],
    pub(super) ports: [Port; NODES],
    may_grow: bool,
}

impl Fabric {
    pub(super) fn new() -> Self {
        Self::with_limits(LIMITS)
    }

    pub(super) fn with_limits(limits: Limits) -> Self {
        Self {
            engines: [(); NODES]
                .map(|()| Engine::new(limits, Budget::new(2 * BUDGET, usize::MAX), 0)),
            ports: Default::default(),
            may_grow: limits.may_grow,
        }
    }

    /// Delivers one packet, if there is one.
    pub(super) fn deliver(&mut self, from: usize, to: usize) -> bool {
        let Some(packet) = self.ports[from].queues[to].pop_front() else { return false };
        self.engines[to].on_packet(endpoint(from), packet.id, packet.header, &packet.payload);
        let limit = if self.may_grow { BUDGET } else { NODES * LIMITS.unexpected as usize };
        assert!(self.engines[to].held <= limit as u64);
        true
    }

    /// Lets a node send, and says whether it did anything.
    pub(super) fn progress(&mut self, node: usize) -> bool {
        let (engine, port) = (&mut self.engines[node], &mut self.ports[node]);
        let mut worked = false;
        for to in 0..NODES {
            if port.queues[to].len() < DEPTH && std::mem::take(&mut port.wants_turn[to]) {
                engine.on_writable(port, endpoint(to));
                worked = true;
            }
        }
        worked |= engine.progress(port) > 0;
        for peer in 0..NODES {
            if self.ports[node].aborted[peer] {
                self.cut(node, peer);
            }
        }
        worked
    }

    /// Ends the connection between two nodes, and loses what is on its way.
    pub(super) fn cut(&mut self, a: usize, b: usize) {
        for (node, peer) in [(a, b), (b, a)] {
            self.ports[node].aborted[peer] = true;
            self.ports[node].queues[peer].clear();
            self.engines[node].on_closed(endpoint(peer), LinkError::Reset.into());
        }
    }

    /// Moves every packet one step, and says whether anything happened.
    pub(super) fn step(&mut self) -> bool {
        let mut worked = false;
        for from in 0..NODES {
            worked |= self.progress(from);
            (0..NODES).for_each(|to| worked |= self.deliver(from, to));
        }
        worked
    }

    pub(super) fn settle(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the protocol never comes to rest");
    }
}
