//! Creates the queues and the memory of a run, and connects them.

use anyhow::{Context, Result, ensure};
use mlx5_direct::rdmacm::Connection;
use mlx5_direct::{Access, Device, GidKind, LinkLayer, Memory, Port, QueuePair, Rc, RemoteRegion};

use super::{Batching, Counts, Post, Progress, Queues, Settings, TestQp};
use crate::cmd::perf::args::{Args, Link, PathFlags, name};
use crate::cmd::perf::dest::Dest;
use crate::cmd::perf::plan::{CycleBuffer, Plan, Verb};
use crate::common::endpoint::{Iface, fit_inline};

fn check_link(path: &PathFlags, port: &Port) -> Result<()> {
    let link =
        if port.link_layer == LinkLayer::Ethernet { Link::Ethernet } else { Link::InfiniBand };
    ensure!(
        path.force_link.is_none_or(|forced| forced == link),
        "the link layer of port {} is {}: leave --force-link out, or choose another with -d and -i",
        port.number,
        name(link)
    );
    Ok(())
}

/// Returns the best RoCE GID that is not an IPv4 address.
fn ipv6_gid(port: &Port) -> Option<u8> {
    let roce = port.gids.iter().filter(|entry| entry.kind != GidKind::InfiniBand);
    let ipv6 = roce.filter(|entry| entry.gid.to_ipv4_mapped().is_none());
    let best =
        ipv6.min_by_key(|entry| (entry.kind != GidKind::RoceV2, entry.gid.is_unicast_link_local()));
    best.map(|entry| entry.index)
}

impl<'a, T: Post> Queues<'a, T> {
    pub(crate) fn new(
        plan: &'a Plan<'a>,
        device: &Device,
        port: Option<u8>,
        cycle: CycleBuffer,
    ) -> Result<Self> {
        let (Args { queues: flags, path, socket, .. }, info) = (plan.args, device.info());
        let open = |gid| Iface::new(device, port, gid, path.route(), socket.timeout());
        let mut iface = open(path.gid_index)?;
        check_link(path, &iface.port)?;
        if path.ipv6 && path.gid_index.is_none() {
            iface = open(ipv6_gid(&iface.port))?;
        }
        let mtu = iface.set_mtu(path.mtu, iface.port.active_mtu)?;
        let (largest, max) = (plan.largest(mtu)?, iface.port.max_message);
        ensure!(
            largest <= max as usize,
            "{largest} bytes is more than the port carries: use -s {max} or less"
        );
        let lacks_atomics = matches!(plan.verb, Verb::Atomic(_)) && !device.has_atomics();
        ensure!(!lacks_atomics, "{} has no atomics: choose another test", info.name);
        let most_reads = info.max_read_depth.min(info.max_responder_depth);
        let reads = flags.outs.map_or(most_reads, |outs| outs.min(most_reads.into()) as u8);

        // With room for two signalling intervals, the driver adds no signal of its own.
        let send_depth = plan.tx_depth.max(2 * plan.cq_mod.max(plan.post_list));
        let most_receives = if flags.use_srq { info.max_srq_depth } else { info.max_depth };
        let rx_depth = if plan.receives() { plan.rx_depth.min(most_receives as usize) } else { 0 };
        let recv_depth = if flags.use_srq { 0 } else { rx_depth };
        let entries = plan.qps * (send_depth + recv_depth) + rx_depth - recv_depth;
        let waiter = iface.waiter(flags.events)?;
        let cq = waiter.cq_builder(device).build(entries);
        let cq = cq.context("-q, -t and -r need too large a CQ")?;

        let has_srq = flags.use_srq && plan.receives();
        let srq = has_srq.then(|| iface.pd.srq(&cq).depth(rx_depth).build()).transpose()?;
        let build = |inline| {
            let builder = iface.qp::<T>(&cq).scatter_to_cqe(true).max_inline(inline);
            let builder = builder.send_depth(send_depth).recv_depth(recv_depth);
            let builder = srq.iter().fold(builder, |builder, srq| builder.srq(srq));
            T::tune(builder, path, reads).build()
        };
        let mut max_inline = flags.inline_size.map_or(plan.default_inline(), usize::from);
        let mut qps = Vec::new();
        for _ in 0..plan.qps {
            // A default shrinks to fit the device, but the value of -I must not.
            let qp = match flags.inline_size {
                Some(_) => build(max_inline)?,
                None => fit_inline(&mut max_inline, build)?,
            };
            let remote = RemoteRegion::new(0, 0, 0);
            qps.push(TestQp { qp, ah: None, remote, state: Progress::default() });
        }

        // A receive of the largest size may start anywhere in the cycle buffer.
        let capacity = largest + T::GRH_BYTES;
        let area = (capacity + cycle.bytes).next_multiple_of(cycle.bytes);
        // Relaxed ordering would invite the flag of `write_lat` to overtake the bytes before it.
        let spins = plan.is_latency && plan.verb == Verb::Write;
        let relaxed = !flags.disable_pcie_relaxed && !spins;
        let ordering = if relaxed { Access::RELAXED_ORDERING } else { Access::empty() };
        let access = match plan.verb {
            Verb::Send => Access::empty(),
            Verb::Write => Access::REMOTE_WRITE,
            Verb::Read => Access::REMOTE_READ,
            Verb::Atomic(_) => Access::REMOTE_ATOMIC,
        };
        let memory = if flags.use_hugepages { Memory::huge } else { Memory::zeroed };
        let local = iface.pd.shared(memory(area)?, ordering)?;
        let target = iface.pd.shared(memory(area * plan.qps)?, ordering | access)?;
        let dests = qps.iter().enumerate().map(|(index, TestQp { qp, .. })| Dest {
            address: iface.address(qp),
            reads: reads.into(),
            rkey: target.remote().rkey(),
            vaddr: target.iova() + (index * area) as u64,
        });
        Ok(Self {
            plan,
            settings: Settings {
                device: info.name.clone(),
                backend: device.backend(),
                path: iface.describe(&qps[0].qp, &cq, flags.events),
                mtu,
                reads,
                max_inline,
                rx_depth,
                link_layer: iface.port.link_layer,
                gid_index: iface.gid_index,
            },
            dests: dests.collect(),
            needs_refill: Vec::with_capacity(qps.len()),
            qps,
            srq,
            cq,
            waiter,
            local,
            target,
            inline: vec![0; max_inline],
            cycle,
            area,
            capacity,
            batching: Batching::new(plan, plan.tx_depth),
            size: largest,
            stride: 0,
            counts: Counts::default(),
        })
    }

    /// Has the RDMA CM connect each QP, and notes the path that it has chosen.
    pub(crate) fn connect_by_cm(
        &mut self,
        mut connect: impl FnMut(&mut QueuePair<Rc>) -> Result<Connection>,
    ) -> Result<Vec<Connection>> {
        let mut connections = Vec::new();
        for (TestQp { qp, ah, .. }, dest) in self.qps.iter_mut().zip(&mut self.dests) {
            let (qp, no_handle) = T::for_cm(qp).context("-R connects only RC QPs")?;
            connections.push(connect(qp)?);
            (*ah, dest.address) = (Some(no_handle), qp.address());
            self.settings.mtu = dest.address.mtu();
        }
        self.settings.gid_index = None;
        Ok(connections)
    }

    /// Connects each QP that is not yet connected, and notes where the peer's memory is.
    pub(crate) fn connect(&mut self, dests: &[Dest]) -> Result<()> {
        for (TestQp { qp, ah, remote, .. }, dest) in self.qps.iter_mut().zip(dests) {
            if ah.is_none() {
                *ah = Some(T::connect(qp, &dest.address.with_mtu(self.settings.mtu))?);
            }
            *remote =
                RemoteRegion::new(dest.vaddr, self.size.max(self.cycle.bytes) as u64, dest.rkey);
            // The QP was created before the peer said how many READs it serves.
            if self.plan.verb.fetches() && dest.reads < self.settings.reads.into() {
                let depth = self.batching.depth.min(dest.reads.max(1).into());
                self.batching = Batching::new(self.plan, depth);
            }
        }
        Ok(())
    }
}
