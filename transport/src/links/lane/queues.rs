//! The device's objects that all of a worker's endpoints share.

use std::collections::VecDeque;

use mlx5_direct::{
    BlueFlameRegister, CompletionChannel, CompletionQueue, Dc, Destination, Feature, Pool,
    ProtectionDomain, QpBuilder, QpState, QueuePair, Rc, Route, SharedReceiveQueue, SharedRegister,
    Transport, Ud,
};
use zerocopy::IntoBytes;

use super::Lane;
use super::buffers::Buffers;
use super::datagram::{Datagram, MAX_INLINE_UD};
use super::dc::{Initiators, MAX_INITIATORS};
use super::polled::Polled;
use super::send_queue::ring;
use super::status::StatusTable;
use crate::error::{Error, ErrorKind, Result};
use crate::links::protocol::retransmit::RetransmitQueues;
use crate::links::settings::WorkerBuilder;
use crate::links::wire::address::{Link, Links};
use crate::links::wire::packet::{Header, MAX_INLINE};

const GRH_BYTES: usize = 40;
const MAX_MTU: usize = 4096;
pub(crate) const MAX_GATHER: usize = 8;
/// The depth of the QP that runs emulated atomics.
pub(crate) const LOOPBACK_QP_DEPTH: usize = 16;
/// The depth of a DC initiator that is added beside stalled ones.
const ADDED_INITIATOR_DEPTH: usize = 8;
/// An inline packet needs no buffer and no completion. On mlx5 this many bytes and a
/// gather list fill a WQE of 8 WQEBBs, to which the ring is rounded up anyway.
const MAX_INLINE_RC: usize = 348;
const MAX_INLINE_DC: usize = 300;

/// Builds a QP with `wanted` inline bytes if the device has room for those, or else with the least
/// that packets need.
fn build<T: Transport + Clone>(
    builder: QpBuilder<T>,
    wanted: usize,
    register: &BlueFlameRegister,
) -> Result<QueuePair<T, SharedRegister>> {
    let build = |bytes| builder.clone().max_inline(bytes).build_sharing(register);
    Ok(build(wanted).or_else(|_| build(MAX_INLINE))?)
}

pub(crate) struct Queues {
    /// Carries the UD link, and every link's control packets.
    pub(crate) ud: QueuePair<Ud, SharedRegister>,
    /// One thread rings all the worker's QPs, so they share a register and its UAR page.
    pub(crate) register: BlueFlameRegister,
    pub(crate) copies: RetransmitQueues<Datagram>,
    /// Numbers the posts of datagram buffers, so that a late completion can be recognised.
    pub(crate) buffer_posts: u32,
    pub(crate) dc: Initiators,
    pub(crate) srq: Option<SharedReceiveQueue>,
    /// What has been polled and not yet handled, and the packets in flight on the loopback.
    pub(crate) polled: Polled,
    pub(crate) sends: Buffers,
    /// The buffers for sends once `sends` cannot grow.
    pub(crate) reserve: Pool,
    pub(crate) receives: Buffers,
    /// The receives that have completed since the last full refill, and how many call for the next.
    pub(crate) used_receives: usize,
    refill_batch: usize,
    /// The resets that wait for room in the UD QP.
    pub(crate) resets: VecDeque<(Destination, Header)>,
    pub(crate) status: StatusTable,
    pub(crate) cq: CompletionQueue,
    pub(crate) channel: CompletionChannel,
    pub(crate) pd: ProtectionDomain,
    pub(crate) links: Links,
    pub(crate) max_gather: usize,
    pub(crate) max_message: usize,
    /// How many more endpoints may have an RC QP.
    pub(crate) rc_left: usize,
    route: Route,
    /// The device's count of port events when `route` was last checked.
    port_events: u64,
    send_depth: usize,
    ack_timeout: u8,
}

impl Queues {
    pub(crate) fn new(pd: &ProtectionDomain, settings: &WorkerBuilder) -> Result<Self> {
        let &WorkerBuilder { route, send_depth, recv_depth, packet_size, .. } = settings;
        let (device, mut links) = (pd.device(), settings.links);
        // Peers know the worker by one port and GID, which every later QP must have too.
        let (info, port_events, route) = (device.info(), device.port_events(), route.pin(device)?);
        if info.max_srq_depth == 0 || settings.max_rc == 0 {
            links = links.without(Link::Rc);
        }
        if links.has(Link::Dc) && !device.has(Feature::Dc) {
            links = links.without(Link::Dc);
        }
        if links.best().is_none() {
            let message = format!(
                "{} on the {} back end has none of the links {:?}: allow ud too",
                info.name,
                device.backend(),
                settings.links
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }

        // A dropped QP keeps its CQ reservation until the next poll, so allow for a few more QPs.
        let rc_left = if links.has(Link::Rc) { settings.max_rc } else { 0 };
        let initiators = if links.has(Link::Dc) { settings.dc_initiators } else { 0 };
        let send_queues = 1 + initiators + rc_left + rc_left.min(4);
        let added =
            if initiators > 0 { (MAX_INITIATORS - initiators) * ADDED_INITIATOR_DEPTH } else { 0 };
        let entries = send_queues * send_depth + added + 2 * (recv_depth + LOOPBACK_QP_DEPTH);
        let channel = device.completion_channel()?;
        let cq = device.cq_builder().channel(&channel).build(entries).map_err(|error| {
            let error = Error::from(error);
            Error::new(error.kind(), format!("{error}; its size is about max_rc times send_depth"))
        })?;
        let register = pd.blueflame_register();
        let ud = pd.ud(&cq).route(route).send_depth(send_depth).recv_depth(recv_depth);
        let ud = build(ud, MAX_INLINE_UD, &register)?;
        let srq = links.has_rdma().then(|| pd.srq(&cq).depth(recv_depth).build()).transpose()?;
        // On verbs an inline header takes an SGE.
        let max_gather = info.max_sges.saturating_sub(1).min(info.max_read_sges) as usize;
        let max_gather = max_gather.clamp(1, MAX_GATHER);

        // A datagram that overran its receive would fail the QP that every endpoint depends on.
        let receives = pd.pool(packet_size.max(MAX_MTU) + GRH_BYTES).headroom(settings.headroom);
        let receives = receives.chunk((256 << 10) / packet_size.max(MAX_MTU) + 1).build()?;
        let sends = || pd.pool(packet_size).chunk((64 << 10) / packet_size + 1).build();
        let max_message = device.ports()?.iter().map(|port| port.max_message).min();
        let mut queues = Self {
            ud,
            register,
            copies: RetransmitQueues::new(),
            buffer_posts: 0,
            dc: Initiators::default(),
            srq,
            polled: Polled::default(),
            sends: Buffers::new(sends()?),
            reserve: sends()?,
            receives: Buffers::new(receives),
            used_receives: 0,
            refill_batch: recv_depth.div_ceil(8),
            resets: VecDeque::new(),
            status: StatusTable::default(),
            cq,
            channel,
            pd: pd.clone(),
            links,
            max_gather,
            max_message: max_message.unwrap_or(u32::MAX).clamp(1, 1 << 30) as usize,
            rc_left,
            route,
            port_events,
            send_depth,
            ack_timeout: settings.ack_timeout(),
        };
        if let Some(srq) = queues.srq.as_ref().filter(|_| initiators > 0) {
            let qps =
                (0..initiators).map(|_| queues.initiator(send_depth)).collect::<Result<_>>()?;
            queues.dc = Initiators::new(pd.dc_target(srq).route(route).build()?, qps);
        }
        queues.refill(true);
        queues.receives.starved.take().map_or(Ok(queues), |error| Err(error.into()))
    }

    fn initiator(&self, depth: usize) -> Result<QueuePair<Dc, SharedRegister>> {
        let builder = self.pd.dc(&self.cq).route(self.route).ack_timeout(self.ack_timeout);
        let builder = builder.send_depth(depth).send_sges(self.max_gather);
        build(builder, MAX_INLINE_DC, &self.register)
    }

    /// The longest packet that goes in the WQE.
    pub(crate) fn max_inline(&self, lane: &Lane) -> usize {
        match lane {
            Lane::Rc(qp) => qp.limits().max_inline,
            Lane::Dc(_) => self.dc.max_inline(),
            Lane::Ud => self.ud.limits().max_inline.min(MAX_INLINE_UD),
            Lane::Loopback => 0,
        }
    }

    /// A builder for an RC QP with no receive queue.
    pub(crate) fn rc(&self) -> QpBuilder<Rc> {
        self.pd.rc(&self.cq).route(self.route).recv_depth(0)
    }

    /// Creates an endpoint's RC QP, unless `max_rc` has been reached.
    pub(crate) fn take_rc(&mut self) -> Result<Option<Box<QueuePair<Rc, SharedRegister>>>> {
        let Some(srq) = self.srq.as_ref().filter(|_| self.rc_left > 0) else { return Ok(None) };
        let builder = self.rc().srq(srq).send_depth(self.send_depth).send_sges(self.max_gather);
        let qp = build(builder.ack_timeout(self.ack_timeout), MAX_INLINE_RC, &self.register)?;
        self.rc_left -= 1;
        Ok(Some(Box::new(qp)))
    }

    #[inline(always)]
    pub(crate) fn needs_refill(&self) -> bool {
        self.used_receives >= self.refill_batch
    }

    /// Posts as many receives as there is room for, to the SRQ only if `with_srq`. Returns `false` if
    /// memory ran out. Until the queues are full, RC and DC peers wait and UD peers retransmit.
    pub(crate) fn refill(&mut self, with_srq: bool) -> bool {
        let receives = &mut self.receives;
        let mut is_full = receives.refill(&mut self.ud, QueuePair::recv_free);
        is_full &= self
            .srq
            .as_mut()
            .is_none_or(|srq| with_srq && receives.refill(srq, SharedReceiveQueue::free));
        self.used_receives = if is_full { 0 } else { self.refill_batch };
        is_full || self.receives.starved.is_none()
    }

    pub(crate) fn is_starved(&self) -> bool {
        self.sends.starved.is_some() || self.receives.starved.is_some()
    }

    /// Lets the pools try to grow again, and adds DC initiators if the `waiting` endpoints need them.
    pub(crate) fn tick(&mut self, waiting: usize) {
        (self.sends.starved, self.receives.starved) = (None, None);
        for _ in 0..self.dc.tick(waiting) {
            // Without another, the endpoints wait on.
            let Ok(qp) = self.initiator(ADDED_INITIATOR_DEPTH) else { break };
            self.dc.add(qp);
        }
    }

    /// Frees the memory that has not been needed since the last call.
    pub(crate) fn shrink(&mut self) {
        self.sends.shrink();
        self.receives.shrink();
        self.copies.shrink();
        // The driver keeps an AH until the datagrams that name it have retired, and an idle worker
        // might never signal one. A full queue has a completion due, and a failed one flushes.
        if self.pd.reclaim() > 0 {
            let _ = self.ud.signal_tail_on(&mut self.register);
        }
    }

    /// Returns whether the worker's GID has moved to another index, by the events read so far.
    pub(crate) fn follow_gid(&mut self) -> bool {
        let device = self.pd.device();
        let events = device.port_events();
        if std::mem::replace(&mut self.port_events, events) == events {
            return false;
        }
        // While the port is down or lacks the GID, another event is still to come.
        let route = self.route.pin(device).unwrap_or(self.route);
        std::mem::replace(&mut self.route, route) != route
    }

    /// Resets the UD QP if it has failed. The QP keeps its number, and lost packets are
    /// retransmitted.
    #[cold]
    pub(crate) fn recover_ud(&mut self) {
        // If the device is dead, the reset fails and the next check of the device says so.
        if self.ud.state() == QpState::Failed && self.ud.reset().is_ok() {
            self.used_receives += self.refill_batch;
        }
    }

    /// Replaces the DC target if a flap has moved its GID.
    pub(crate) fn renew_dc_target(&mut self) -> Result<()> {
        if let (Some(target), Some(srq)) = (&mut self.dc.target, &self.srq)
            && target.is_stale()
        {
            *target = self.pd.dc_target(srq).route(self.route).build()?;
            self.dc.reset_free();
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn ring_ud(&mut self) {
        ring(&mut self.ud, &mut self.register);
    }

    /// Sends a control packet. A refused post is one more loss, which a retry makes good.
    #[inline]
    pub(crate) fn post_control(
        &mut self,
        destination: &Destination,
        header: &Header,
        body: [&[u8]; 2],
    ) {
        let _ = self.ud.send_to(destination).inline_pieces(&[header.as_bytes(), body[0], body[1]]);
        self.ring_ud();
    }

    /// Sends the waiting resets that there is room for.
    pub(crate) fn send_resets(&mut self) {
        while self.ud.send_free() > 0
            && let Some((destination, reset)) = self.resets.pop_front()
        {
            self.post_control(&destination, &reset, [&[], &[]]);
        }
    }

    /// Frees an endpoint's QP or initiator. Afterwards the device accesses none of its memory.
    pub(crate) fn free_lane(&mut self, lane: &mut Lane) {
        match std::mem::replace(lane, Lane::Ud) {
            Lane::Rc(_) => self.rc_left += 1,
            Lane::Dc(mut lane) => self.dc.abort(&mut lane),
            Lane::Ud | Lane::Loopback => {}
        }
    }
}
