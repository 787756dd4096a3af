//! Runs a model's random operations among three workers, and mixes faults into them.
//!
//! `SOAK_SEED` fixes the random choices. The workers' timers follow real time, so it does not fix
//! the interleaving.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mlx5_direct::{Device, ProtectionDomain};
use mlx5_emulator::{Emulator, Fault, Nic};
use mlx5_testkit::driver::packets::word;
use mlx5_testkit::{PATIENCE, Rng, pattern};
use mlx5_transport::links::{Endpoint, Link, LinkError, Worker};

/// Only the first node restarts, so that a death excuses nothing that the others lose.
pub(crate) const NODES: usize = 3;
/// What memory is filled with once it has come back. No message has this byte.
pub(crate) const POISON: u8 = 0xff;

/// Makes a short test and a long one for each link, with every fault and with loss alone.
macro_rules! soaks {
    ($model:ty) => {
        soaks!($model, rc, Rc);
        soaks!($model, dc, Dc);
        soaks!($model, ud, Ud);
    };
    ($model:ty, $name:ident, $link:ident) => {
        mod $name {
            use mlx5_transport::links::Link;

            use super::*;
            use crate::faults::{Faults, soak};

            #[test]
            fn no_success_is_false() {
                soak::<$model>(Link::$link, Faults::All, 3000);
            }

            #[test]
            fn loss_alone_fails_nothing() {
                soak::<$model>(Link::$link, Faults::Loss, 1000);
            }

            #[test]
            #[ignore = "long: a million operations"]
            fn full_no_success_is_false() {
                soak::<$model>(Link::$link, Faults::All, 1_000_000);
            }
        }
    };
}
pub(crate) use soaks;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Faults {
    /// Loss, duplication and reordering, of control datagrams too.
    Loss,
    /// Those, and aborts, lost resets, time-outs, flaps and restarts.
    All,
}

/// One layer's operations, and the checks of their outcomes.
pub(crate) trait Model: Default {
    /// Gives a node its first worker, or drops the one that it has for another.
    fn start(&mut self, node: usize, worker: Worker);
    fn worker(&mut self, node: usize) -> &mut Worker;
    /// Makes a random request, and returns whether it was accepted.
    fn operate(&mut self, node: usize, endpoint: Endpoint, rng: &mut Rng) -> bool;
    fn close(&mut self, node: usize, endpoint: Endpoint);
    fn progress(&mut self, node: usize, rng: &mut Rng) -> usize;
    fn endpoints(&mut self, node: usize) -> &mut Endpoints;
    fn successes(&self) -> u64;
    /// Checks what can be known only once every endpoint has ended.
    fn finish(&mut self, faults: Faults);
}

/// A worker's endpoints that have not ended, and why the others did.
#[derive(Default)]
pub(crate) struct Endpoints {
    pub(crate) live: Vec<Endpoint>,
    pub(crate) ended: HashMap<Endpoint, LinkError>,
}

impl Endpoints {
    pub(crate) fn add(&mut self, endpoint: Endpoint) {
        if !self.live.contains(&endpoint) {
            self.live.push(endpoint);
        }
    }

    pub(crate) fn end(&mut self, endpoint: Endpoint, cause: LinkError) {
        assert_eq!(self.ended.insert(endpoint, cause), None, "{endpoint:?} ended twice");
        self.live.retain(|&live| live != endpoint);
    }
}

/// The bytes of every message and transfer, which its number picks.
pub(crate) struct Contents(Vec<u8>);

impl Default for Contents {
    fn default() -> Self {
        Self(pattern(1, 1 << 16).into_iter().map(|byte| byte & 0x7f).collect())
    }
}

impl Contents {
    /// Half have under 100 bytes, and the rest under `max`, which is at most 32 KiB.
    pub(crate) fn of(&self, number: u64, max: usize) -> &[u8] {
        let mut rng = Rng::with_seed(number);
        let max = if rng.bool() { 100 } else { max };
        &self.0[rng.usize(..1 << 15)..][..rng.usize(1..max)]
    }
}

pub(crate) fn soak<M: Model>(link: Link, faults: Faults, operations: u64) {
    let seed = std::env::var("SOAK_SEED").map_or(1, |seed| seed.parse().expect("SOAK_SEED"));
    let emulator = Emulator::new().pedantic(true).devices(NODES).seed(seed).timeout(10 * PATIENCE);
    emulator.loss(0.02).duplication(0.02).reordering(0.02).test(|nic| {
        let pd = |node| Device::open(&format!("mlx5_{node}"))?.protection_domain();
        let mut soak = Soak {
            nic,
            link,
            faults,
            // A short run needs its faults closer together.
            period: (operations as usize / 5).clamp(600, 3000),
            pds: std::array::from_fn(|node| pd(node).unwrap()),
            model: M::default(),
            rng: Rng::with_seed(seed),
            outage: None,
            accepted: 0,
            aborts: 0,
            restarts: 0,
            outages: 0,
        };
        (0..NODES).for_each(|node| soak.start(node));
        nic.pause();
        soak.run(operations);
        soak.drain();
        nic.resume();
        soak.model.finish(faults);
        let successes = soak.model.successes();
        let Soak { accepted, aborts, restarts, outages, .. } = soak;
        let causes = (1..NODES).flat_map(|node| soak.model.endpoints(node).ended.clone());
        let time_outs = causes.filter(|&(_, cause)| cause == LinkError::TimedOut).count();
        println!(
            "{link}, seed {seed}: {accepted} operations, {successes} checked successes, {aborts} \
             aborts, {outages} outages, {time_outs} time-outs, {restarts} restarts"
        );
    });
}

/// A node that makes no progress, or whose link is down, until a peer has given it up.
struct Outage {
    node: usize,
    is_link_down: bool,
    until: Instant,
}

struct Soak<'a, M> {
    nic: &'a Nic,
    link: Link,
    faults: Faults,
    /// About how many operations lie between two closes. Faults come in proportion.
    period: usize,
    pds: [ProtectionDomain; NODES],
    model: M,
    rng: Rng,
    outage: Option<Outage>,
    accepted: u64,
    aborts: u64,
    restarts: u64,
    outages: u64,
}

impl<M: Model> Soak<'_, M> {
    const TIMEOUT: Duration = Duration::from_millis(50);

    fn start(&mut self, node: usize) {
        let timeout = if self.faults == Faults::All { Self::TIMEOUT } else { PATIENCE };
        let timers =
            Worker::builder().timeout(timeout).retransmit_after(Duration::from_micros(300));
        // Short queues are often full.
        let queues = timers.window(16).send_depth(32).recv_depth(32).max_pending(64);
        let builder = queues.links(&[self.link]).max_rc(8).dc_initiators(1).memory_budget(1 << 20);
        self.model.start(node, builder.build(&self.pds[node]).unwrap());
    }

    fn run(&mut self, operations: u64) {
        let period = 3 * self.period as u64 / 2;
        let (mut last_success, mut next_rare) = (Instant::now(), period);
        // A loaded machine causes more time-outs, and the run goes on until enough has succeeded.
        while self.accepted < operations || self.model.successes() < operations / 10 {
            let successes = self.model.successes();
            for _ in 0..self.rng.usize(..100) {
                self.accepted += u64::from(self.operate());
            }
            if self.faults == Faults::All && self.accepted >= next_rare && self.outage.is_none() {
                next_rare += period;
                self.rare_fault();
            }
            self.turn();
            if self.model.successes() > successes {
                last_success = Instant::now();
            }
            assert!(last_success.elapsed() < PATIENCE, "nothing succeeds any more");
        }
    }

    fn is_stalled(&self, node: usize) -> bool {
        self.outage.as_ref().is_some_and(|outage| outage.node == node && !outage.is_link_down)
    }

    fn operate(&mut self) -> bool {
        let node = self.rng.usize(..NODES);
        if self.is_stalled(node) {
            return false;
        }
        let live = &self.model.endpoints(node).live;
        let Some(&endpoint) = live.get(self.rng.usize(..live.len().max(NODES - 1))) else {
            let peer = (node + self.rng.usize(1..NODES)) % NODES;
            let address = self.model.worker(peer).address();
            // It is refused while the last endpoint to that peer is closing.
            let endpoint = self.model.worker(node).connect(&address);
            endpoint.into_iter().for_each(|it| self.model.endpoints(node).add(it));
            return false;
        };
        match self.rng.usize(..self.period) {
            0 => self.model.close(node, endpoint),
            1 | 2 if self.faults == Faults::All => self.abort(node, endpoint),
            3..=5 => self.model.worker(node).pause(endpoint),
            6..=50 => self.model.worker(node).resume(endpoint),
            _ => return self.model.operate(node, endpoint, &mut self.rng),
        }
        false
    }

    fn abort(&mut self, node: usize, endpoint: Endpoint) {
        if self.rng.bool() {
            // The reset is the next datagram once those that are queued have left.
            self.nic.run_until_idle();
            let qpn = word(&self.model.worker(node).address().to_bytes(), 26) as u32;
            self.nic.inject(qpn, 0, Fault::Lose);
        }
        self.model.worker(node).abort(endpoint);
        self.aborts += 1;
    }

    fn rare_fault(&mut self) {
        if self.restarts < self.outages {
            self.nic.resume();
            self.start(0);
            self.nic.pause();
            self.restarts += 1;
            return;
        }
        let (node, is_link_down) = (self.rng.usize(..NODES), self.rng.bool());
        if is_link_down {
            self.nic.link_down(node);
        }
        let until = Instant::now() + Self::TIMEOUT.mul_f64(0.8 + self.rng.f64());
        self.outage = Some(Outage { node, is_link_down, until });
        self.outages += 1;
    }

    /// Runs some of the NIC's work and some of the workers', so that each is often caught halfway.
    fn turn(&mut self) -> usize {
        match self.rng.usize(..8) {
            0 => (0..self.rng.usize(..4)).for_each(|_| _ = self.nic.step()),
            1 | 2 => self.nic.run_until_idle(),
            // The device's retries after a loss are timed from the workers' time-out.
            _ if self.faults == Faults::Loss => self.nic.advance(PATIENCE / 4),
            _ => self.nic.advance(Self::TIMEOUT / 2),
        }
        if let Some(outage) = self.outage.take_if(|outage| Instant::now() >= outage.until)
            && outage.is_link_down
        {
            self.nic.link_up(outage.node);
        }
        let mut work = 0;
        for node in 0..NODES {
            if !self.is_stalled(node) && self.rng.usize(..4) > 0 {
                work += self.model.progress(node, &mut self.rng);
            }
        }
        work
    }

    /// Closes every endpoint, and those that late hellos open.
    fn drain(&mut self) {
        let (start, mut quiet_turns) = (Instant::now(), 0);
        while quiet_turns < 20 {
            let mut left = 0;
            for node in 0..NODES {
                for endpoint in self.model.endpoints(node).live.clone() {
                    self.model.close(node, endpoint);
                    left += 1;
                }
            }
            assert!(start.elapsed() < PATIENCE, "{left} endpoints never end");
            let work = self.turn();
            quiet_turns =
                if left + work == 0 && self.outage.is_none() { quiet_turns + 1 } else { 0 };
        }
    }
}
