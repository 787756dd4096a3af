//! Making the queues and the memory of a run, and connecting them.

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Access, Device, ErrorKind, Memory, Mtu, Port, RemoteRegion};

use super::{Cursor, Lane, Queues, Verbs, Window};
use crate::cmd::perf::handshake::Cycle;
use crate::cmd::perf::key::Key;
use crate::cmd::perf::plan::{Plan, Verb};
use crate::common::peer::{self, GRH_BYTES};

impl<'a, T: Verbs> Queues<'a, T> {
    pub(in crate::cmd::perf) fn open(
        plan: &'a Plan<'a>,
        device: &Device,
        cycle: Cycle,
    ) -> Result<Self> {
        let (flags, path, info) = (&plan.args.queues, &plan.args.path, device.info());
        let port = peer::port(device, path.ib_port, 0)?;
        let mtu = peer::mtu(path.mtu, &port)?.unwrap_or(port.active_mtu);
        let largest = plan.largest(mtu)?;
        check(plan, device, &port, largest)?;
        let route = path.route().port(port.number).mtu(mtu);
        let most_reads = info.max_read_depth.min(info.max_responder_depth);
        let reads = flags.outs.map_or(most_reads, |outs| outs.min(most_reads.into()) as u8);

        // With room for two intervals, the driver adds no signal of its own.
        let send_depth = plan.tx_depth.max(2 * plan.cq_mod.max(plan.post_list));
        let most_receives = if flags.use_srq { info.max_srq_depth } else { info.max_depth };
        let rx_depth = if plan.receives() { plan.rx_depth.min(most_receives as usize) } else { 0 };
        let recv_depth = if flags.use_srq { 0 } else { rx_depth };
        let entries = plan.qps * (send_depth + recv_depth) + rx_depth - recv_depth;
        let channel = flags.events.then(|| device.completion_channel()).transpose()?;
        let cq =
            channel.iter().fold(device.cq_builder(), |builder, channel| builder.channel(channel));
        let cq = cq.build(entries).context("-q, -t and -r need too large a CQ")?;

        let pd = device.protection_domain()?;
        let has_srq = flags.use_srq && plan.receives();
        let srq = has_srq.then(|| pd.srq(&cq).depth(rx_depth).build()).transpose()?;
        let build = |inline| {
            let builder = pd.qp::<T>(&cq).route(route).scatter_to_cqe(true).max_inline(inline);
            let builder = builder.send_depth(send_depth).recv_depth(recv_depth);
            let builder = srq.iter().fold(builder, |builder, srq| builder.srq(srq));
            T::tune(builder, path.qp_timeout, reads).build()
        };
        let mut max_inline = flags.inline_size.map_or(plan.usual_inline(), usize::from);
        let mut lanes = Vec::new();
        while lanes.len() < plan.qps {
            match build(max_inline) {
                Ok(qp) => lanes.push(Lane {
                    qp,
                    peer: None,
                    remote: RemoteRegion::new(0, 0, 0),
                    posted: 0,
                    completed: 0,
                    unsignaled: 0,
                    source: Cursor::default(),
                    sink: Cursor::default(),
                    consumed: 0,
                }),
                // Only what the user asked for is worth failing over.
                Err(error)
                    if error.kind() == ErrorKind::Limit
                        && flags.inline_size.is_none()
                        && max_inline > 0 =>
                {
                    max_inline /= 2;
                }
                Err(error) => return Err(error.into()),
            }
        }

        // A receive of the largest size may start anywhere in the cycle.
        let capacity = largest + if T::DATAGRAM { GRH_BYTES } else { 0 };
        let area = (capacity + cycle.bytes).next_multiple_of(cycle.bytes);
        // The flag of `write_lat` must not overtake the bytes before it.
        let spins = plan.is_latency && plan.verb == Verb::Write;
        let relaxed = !flags.disable_pcie_relaxed && !spins;
        let ordering = if relaxed { Access::RELAXED_ORDERING } else { Access::empty() };
        let rights = match plan.verb {
            Verb::Send => Access::empty(),
            Verb::Write => Access::REMOTE_WRITE,
            Verb::Read => Access::REMOTE_READ,
            Verb::Atomic(_) => Access::REMOTE_ATOMIC,
        };
        let memory = if flags.use_hugepages { Memory::huge } else { Memory::zeroed };
        Ok(Self {
            plan,
            path: peer::describe(device, lanes[0].qp.doorbell(), &cq, flags.events),
            settings: super::Settings {
                mtu,
                reads,
                max_inline,
                rx_depth,
                link_layer: port.link_layer,
                gid_index: match path.gid_index {
                    None if port.needs_grh => port.default_gid().map(|entry| entry.index),
                    index => index,
                },
            },
            hungry: Vec::with_capacity(lanes.len()),
            lanes,
            srq,
            cq,
            channel,
            local: pd.shared(memory(area)?, ordering)?,
            target: pd.shared(memory(area * plan.qps)?, ordering | rights)?,
            inline: vec![0; max_inline],
            cycle,
            area,
            capacity,
            window: Window::new(plan, plan.tx_depth),
            size: largest,
            stride: 0,
            counts: super::Counts::default(),
        })
    }

    pub(in crate::cmd::perf) fn keys(&self) -> Vec<Key> {
        let key = |(index, lane): (usize, &Lane<T>)| {
            let (address, memory) = (lane.qp.address(), self.target.remote());
            Key {
                lid: address.lid(),
                reads: self.settings.reads.into(),
                qpn: address.qpn(),
                psn: address.psn(),
                rkey: memory.rkey(),
                vaddr: memory.at((index * self.area) as u64).addr(),
                gid: self.settings.gid_index.and(address.gid()),
            }
        };
        self.lanes.iter().enumerate().map(key).collect()
    }

    pub(in crate::cmd::perf) fn connect(&mut self, keys: &[Key], mtu: Mtu) -> Result<()> {
        for (lane, key) in self.lanes.iter_mut().zip(keys) {
            lane.peer = Some(T::connect(&mut lane.qp, &key.address(mtu))?);
            lane.remote = key.region(self.size.max(self.cycle.bytes));
            // The QP was made before the peer said how many READs it serves.
            if self.plan.verb.fetches() && key.reads < self.settings.reads.into() {
                let depth = self.window.depth.min(key.reads.max(1).into());
                self.window = Window::new(self.plan, depth);
            }
        }
        Ok(())
    }
}

fn check(plan: &Plan, device: &Device, port: &Port, largest: usize) -> Result<()> {
    let (name, max) = (&device.info().name, port.max_message);
    ensure!(
        largest <= max as usize,
        "{largest} bytes is more than the port carries: use -s {max} or less"
    );
    let is_atomic = matches!(plan.verb, Verb::Atomic(_));
    ensure!(!is_atomic || device.has_atomics(), "{name} has no atomics: choose another test");
    Ok(())
}
