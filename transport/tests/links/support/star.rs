//! One worker with many peers.

use mlx5_transport::links::{Endpoint, WorkerBuilder};

use super::{Node, Pair, Rig, raw_peer, run};

pub(crate) struct Star {
    pub(crate) hub: Node,
    pub(crate) spokes: Vec<Spoke>,
}

pub(crate) struct Spoke {
    pub(crate) node: Node,
    pub(crate) to_hub: Endpoint,
    pub(crate) from_hub: Endpoint,
}

impl Star {
    /// The spokes share a context, which is quicker than one for each.
    pub(crate) fn new(rig: &Rig, hub: WorkerBuilder, spoke: WorkerBuilder, count: usize) -> Self {
        let (mut hub, pd) = (rig.node(hub), rig.pd_on(0));
        let spoke = |_| {
            let mut node = Node::new(spoke.clone().build(&pd).unwrap());
            let (to_hub, from_hub) = (node.connect(&hub.address()), hub.connect(&node.address()));
            Spoke { node, to_hub: to_hub.unwrap(), from_hub: from_hub.unwrap() }
        };
        let spokes = (0..count).map(spoke).collect();
        let mut star = Self { hub, spokes };
        star.until(|star| {
            star.hub.seen.connected.len() == count
                && star.spokes.iter().all(|spoke| !spoke.node.seen.connected.is_empty())
        });
        star
    }

    pub(crate) fn step_spokes(&mut self) -> usize {
        self.spokes.iter_mut().map(|spoke| spoke.node.step()).sum()
    }

    #[track_caller]
    pub(crate) fn until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        run(|| {
            let work = self.hub.step() + self.step_spokes();
            (done(self), work)
        });
    }
}

impl Rig<'_> {
    /// Settings for a worker that is one of many.
    pub(crate) fn small(&self) -> WorkerBuilder {
        self.builder().max_rc(1).dc_initiators(1).send_depth(16).recv_depth(8)
    }
}

impl Pair {
    /// Runs until neither the NIC nor a worker has work.
    pub(crate) fn settle(&mut self, rig: &Rig) {
        let mut idle = 0;
        run(|| {
            rig.nic().run_until_idle();
            idle = if self.a.step() + self.b().step() == 0 { idle + 1 } else { 0 };
            (idle == 2, 1)
        });
    }
}

impl Node {
    pub(crate) fn ud_qpn(&self) -> u32 {
        raw_peer::word(&self.address().to_bytes(), 26) as u32
    }
}
