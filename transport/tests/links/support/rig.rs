//! Running a case on each link and each back end.

use mlx5_direct::{Backend, Device, ProtectionDomain};
use mlx5_emulator::{Emulator, Nic, Objects};
use mlx5_transport::links::{Endpoint, Link, Worker, WorkerBuilder};

use super::{Node, run};

/// What a case runs on.
pub(crate) struct Rig<'a> {
    pub(crate) link: Link,
    pub(crate) backend: Backend,
    nic: Option<&'a Nic>,
}

impl Rig<'_> {
    /// Runs `case` on the link that `variant` names, which may end in `_verbs` or `_softroce`.
    pub(crate) fn run(variant: &str, emulator: Emulator, case: fn(&Rig)) {
        let (link, device) = variant.split_once('_').unwrap_or((variant, ""));
        let link = link.parse().unwrap();
        let backend = if device.is_empty() { Backend::Direct } else { Backend::Verbs };
        if device == "softroce" {
            return mlx5_testkit::softroce::test(|| case(&Rig { link, backend, nic: None }));
        }
        emulator.pedantic(true).test(|nic| {
            case(&Rig { link, backend, nic: Some(nic) });
            run(|| (nic.stats().objects == Objects::default(), 0));
        });
    }

    pub(crate) fn nic(&self) -> &Nic {
        self.nic.expect("this case needs the emulator")
    }

    /// A protection domain on a context of its own, as another process would have.
    pub(crate) fn pd_on(&self, device: usize) -> ProtectionDomain {
        let options = Device::options().name(&Device::list().unwrap()[device]);
        options.backend(self.backend).open().unwrap().protection_domain().unwrap()
    }

    /// Settings that allow only this case's link, and keep the queues small.
    pub(crate) fn builder(&self) -> WorkerBuilder {
        Worker::builder().links(&[self.link]).max_rc(8).dc_initiators(2).recv_depth(128)
    }

    pub(crate) fn node(&self, builder: WorkerBuilder) -> Node {
        Node::new(builder.build(&self.pd_on(0)).unwrap())
    }

    pub(crate) fn pair(&self) -> Pair {
        self.pair_of(self.builder())
    }

    /// Two connected nodes, or on the loopback one.
    pub(crate) fn pair_of(&self, builder: WorkerBuilder) -> Pair {
        let b = (self.link != Link::Loopback).then(|| self.node(builder.clone()));
        let pair = Pair::connect(self.node(builder), b);
        assert_eq!(pair.a.link(pair.ab), Some(self.link));
        pair
    }
}

pub(crate) struct Pair {
    pub(crate) a: Node,
    pub(crate) b: Option<Node>,
    /// A's endpoint to B, and B's to A.
    pub(crate) ab: Endpoint,
    pub(crate) ba: Endpoint,
}

impl Pair {
    pub(crate) fn connect(mut a: Node, b: Option<Node>) -> Self {
        let address = b.as_ref().unwrap_or(&a).address();
        let ab = a.connect(&address).unwrap();
        let mut pair = Self { a, b, ab, ba: ab };
        pair.until(|a, b| !a.seen.connected.is_empty() && !b.seen.connected.is_empty());
        pair.ba = pair.b().seen.connected[0];
        pair
    }

    pub(crate) fn b(&mut self) -> &mut Node {
        self.b.as_mut().unwrap_or(&mut self.a)
    }

    #[track_caller]
    pub(crate) fn until(&mut self, mut done: impl FnMut(&Node, &Node) -> bool) {
        run(|| {
            let work = self.a.step() + self.b().step();
            (done(&self.a, self.b.as_ref().unwrap_or(&self.a)), work)
        });
    }

    /// Runs until A's request `token` is done, and returns its result.
    #[track_caller]
    pub(crate) fn done(&mut self, token: u64) -> Result<u64, mlx5_transport::links::LinkError> {
        self.until(|a, _| a.seen.result(token).is_some());
        let result = self.a.seen.result(token).unwrap();
        self.a.seen.done.retain(|(other, _)| *other != token);
        result
    }
}
