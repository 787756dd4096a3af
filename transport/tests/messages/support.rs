//! What the cases share.

use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use mlx5_direct::{Backend, Device, ProtectionDomain};
use mlx5_emulator::{Emulator, Nic};
pub(crate) use mlx5_testkit::{PATIENCE, pattern};
use mlx5_transport::links::{Endpoint, Link, Worker, WorkerBuilder};
use mlx5_transport::messages::{Completed, Messenger, Pattern, Request};

/// As [`mlx5_testkit::cases!`], with names for the usual sets of variants.
macro_rules! cases {
    (every_link: $($cases:tt)+) => {
        cases!([loopback, rc, rc_verbs, dc, ud, ud_verbs, ud_lossy]: $($cases)+);
    };
    (between_peers: $($cases:tt)+) => { cases!([rc, rc_verbs, dc, ud, ud_verbs, ud_lossy]: $($cases)+); };
    ($($all:tt)+) => { mlx5_testkit::cases!($($all)+); };
}

pub(crate) struct Rig<'a> {
    pub(crate) nic: &'a Nic,
    pub(crate) link: Link,
    backend: Backend,
}

impl Rig<'_> {
    /// Runs `case` on the link that `variant` names, which may end in `_verbs` or `_lossy`.
    pub(crate) fn run(variant: &str, mut emulator: Emulator, case: fn(&Rig)) {
        let (link, suffix) = variant.split_once('_').unwrap_or((variant, ""));
        let backend = if suffix == "verbs" { Backend::Verbs } else { Backend::Direct };
        if suffix == "lossy" {
            emulator = emulator.loss(0.05).duplication(0.05).reordering(0.05);
        }
        emulator
            .pedantic(true)
            .devices(3)
            .test(|nic| case(&Rig { nic, link: link.parse().unwrap(), backend }));
    }

    pub(crate) fn pd(&self, device: usize) -> ProtectionDomain {
        let options = Device::options().name(&format!("mlx5_{device}")).backend(self.backend);
        options.open().unwrap().protection_domain().unwrap()
    }

    pub(crate) fn builder(&self) -> WorkerBuilder {
        Worker::builder()
            .links(&[self.link])
            .timeout(PATIENCE)
            .retransmit_after(Duration::from_millis(2))
    }

    /// Nodes on a device each. On the loopback they are all one node.
    pub(crate) fn net(&self, nodes: usize) -> Net {
        self.net_with(nodes, self.builder())
    }

    pub(crate) fn net_with(&self, nodes: usize, builder: WorkerBuilder) -> Net {
        let nodes = if self.link == Link::Loopback { 1 } else { nodes };
        Net((0..nodes)
            .map(|n| Messenger::new(builder.clone().build(&self.pd(n)).unwrap()))
            .collect())
    }
}

pub(crate) struct Net(pub(crate) Vec<Messenger>);

impl Index<usize> for Net {
    type Output = Messenger;

    fn index(&self, node: usize) -> &Messenger {
        &self.0[node % self.0.len()]
    }
}

impl IndexMut<usize> for Net {
    fn index_mut(&mut self, node: usize) -> &mut Messenger {
        let len = self.0.len();
        &mut self.0[node % len]
    }
}

impl Net {
    /// What node `at` calls node `peer`.
    pub(crate) fn endpoint(&mut self, at: usize, peer: usize) -> Endpoint {
        let address = self[peer].address();
        self[at].connect(&address).unwrap()
    }

    /// As [`Self::endpoint`], once a message has gone that way.
    pub(crate) fn open(&mut self, at: usize, peer: usize) -> Endpoint {
        let to = self.endpoint(at, peer);
        self.send(at, to, u64::MAX, &[]);
        self.recv(peer, Pattern::tag(u64::MAX), 0);
        to
    }

    pub(crate) fn progress(&mut self) -> usize {
        self.0.iter_mut().map(Messenger::progress).sum()
    }

    /// Makes progress until `attempt` returns a value, and leaves the CPU to the device in between.
    #[track_caller]
    pub(crate) fn until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = attempt(self) {
                return value;
            }
            assert!(start.elapsed() < PATIENCE, "it did not happen within {PATIENCE:?}");
            if self.progress() == 0 {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }

    #[track_caller]
    pub(crate) fn wait(&mut self, node: usize, request: Request) -> Completed {
        self.until(|net| net[node].test(request).unwrap())
    }

    /// Sends, and does not wait.
    #[track_caller]
    pub(crate) fn send(&mut self, node: usize, to: Endpoint, tag: u64, bytes: &[u8]) {
        if let Some(request) = self[node].send(to, tag, bytes).unwrap() {
            self[node].detach(request);
        }
    }

    #[track_caller]
    pub(crate) fn recv(&mut self, node: usize, pattern: Pattern, room: usize) -> Vec<u8> {
        let request = self[node].recv(pattern, vec![0; room]);
        self.wait(node, request).into_vec().unwrap()
    }
}
