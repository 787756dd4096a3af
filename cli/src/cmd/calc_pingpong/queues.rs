//! The queues of one end, on the NIC's engine if the device grants the rights.

use anyhow::{Result, ensure};
use mlx5_direct::cross_channel::{Manager, Operand};
use mlx5_direct::{
    CompletionChannel, CompletionQueue, CqBuilder, Device, Feature, ProtectionDomain, Route,
};

use super::Args;
use crate::common::application::{Application, Set};

const MAX_ROUNDS: usize = 1024;
/// A wait, and an enable for each direction.
pub(super) const STEPS_PER_ROUND: usize = 3;

pub(super) struct Queues {
    pub(super) manager: Manager,
    /// The managed QP, which talks to the peer.
    pub(super) qpn: u32,
    /// Its receives complete here, and chains wait for them.
    pub(super) arrivals: CompletionQueue,
    /// Its sends complete here, and so do the steps.
    pub(super) departures: CompletionQueue,
    pub(super) channel: Option<CompletionChannel>,
    pub(super) pd: ProtectionDomain,
    /// The rounds that they have room for.
    pub(super) rounds: usize,
    /// The messages that go each way in a round: the result, after any padding.
    pub(super) messages: usize,
    /// Last, so that it outlives what was adopted from it.
    _application: Application,
}

impl Queues {
    pub(super) fn open(
        args: &Args,
        device: &Device,
        route: Route,
        operands: usize,
    ) -> Result<Self> {
        let info = device.info();
        let max = info.max_sges;
        ensure!(
            operands <= max as usize,
            "-o has {operands} operands: {} takes up to {max}",
            info.name
        );
        let most = MAX_ROUNDS.min(info.max_depth as usize / STEPS_PER_ROUND);
        let rounds = most.min(args.rx_depth.min(args.peer.iters) as usize);
        let messages = if args.size > Operand::BYTES { 2 } else { 1 };
        let (depth, steps) = (rounds * messages, rounds * STEPS_PER_ROUND);

        let pd = device.protection_domain()?;
        let channel = args.peer.events.then(|| device.completion_channel()).transpose()?;
        let cq = channel.iter().fold(device.cq_builder(), CqBuilder::channel);
        let worker = |departures: &CompletionQueue, arrivals: &CompletionQueue| {
            let qp = pd.rc(departures).recv_cq(arrivals).route(route).max_inline(0);
            qp.send_depth(depth).recv_depth(depth).send_sges(operands)
        };
        let management = |departures: &CompletionQueue| {
            pd.rc(departures).route(route).max_inline(0).send_depth(steps).recv_depth(0)
        };
        let make = || -> Result<Set> {
            let (departures, arrivals) =
                (cq.clone().build(depth + steps)?, cq.clone().build(depth)?);
            let (worker, management) = (worker(&departures, &arrivals), management(&departures));
            Ok(Set {
                worker: worker.build()?,
                management: management.build()?,
                departures,
                arrivals,
            })
        };

        let mut application = Application::default();
        let mut set = make()?;
        if device.has(Feature::CrossChannel) {
            set = application.lend(set, &cq, worker, management)?;
        }
        let Set { worker, management, departures, arrivals } = set;
        let mut manager = Manager::new(management)?;
        let qpn = manager.manage(worker)?;
        Ok(Self {
            manager,
            qpn,
            arrivals,
            departures,
            channel,
            pd,
            rounds,
            messages,
            _application: application,
        })
    }
}
