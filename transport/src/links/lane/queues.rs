//! The device's objects that all of a worker's endpoints share.

use std::collections::VecDeque;
use std::iter;

use mlx5_direct::{
    BlueFlameRegister, Buffer, Completion, CompletionChannel, CompletionQueue, Destination,
    Feature, Pool, ProtectionDomain, QpBuilder, QpState, QueuePair, Rc, Route, SharedReceiveQueue,
    SharedRegister, Ud,
};
use zerocopy::IntoBytes;

use super::datagram::{Datagram, InlinePart, Tail};
use super::dc::Initiators;
use super::send_queue::ring;
use super::{Lane, Stall, wr_id};
use crate::error::{Error, ErrorKind, Result};
use crate::links::memory::MemoryTable;
use crate::links::protocol::retransmit::RetransmitQueues;
use crate::links::settings::WorkerBuilder;
use crate::links::wire::address::{Link, Links};
use crate::links::wire::packet::{Header, MAX_INLINE};

const GRH_BYTES: usize = 40;
const MAX_MTU: usize = 4096;
pub(crate) const MAX_GATHER: usize = 8;
/// The depth of the QP that runs emulated atomics.
pub(crate) const LOOPBACK_QP_DEPTH: usize = 16;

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
    /// The packets in flight on the loopback.
    pub(crate) loopback: VecDeque<Buffer>,
    pub(crate) sends: Pool,
    pub(crate) receives: Pool,
    /// Whether receives have been used up since the last refill.
    pub(crate) needs_refill: bool,
    pub(crate) cq: CompletionQueue,
    pub(crate) channel: CompletionChannel,
    pub(crate) pd: ProtectionDomain,
    pub(crate) links: Links,
    pub(crate) max_gather: usize,
    pub(crate) max_message: usize,
    /// How many more endpoints may have an RC QP.
    pub(crate) rc_left: usize,
    route: Route,
    send_depth: usize,
}

impl Queues {
    pub(crate) fn new(pd: &ProtectionDomain, settings: &WorkerBuilder) -> Result<Self> {
        let &WorkerBuilder { route, send_depth, recv_depth, packet_size, .. } = settings;
        let (device, mut links) = (pd.device(), settings.links);
        // Peers know the worker by one port and GID, which every later QP must have too.
        let (info, route) = (device.info(), route.pin(device)?);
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
        let entries = send_queues * send_depth + 2 * (recv_depth + LOOPBACK_QP_DEPTH);
        let channel = device.completion_channel()?;
        let cq = device.cq_builder().channel(&channel).build(entries).map_err(|error| {
            let error = Error::from(error);
            Error::new(error.kind(), format!("{error}; its size is about max_rc times send_depth"))
        })?;
        let register = pd.blueflame_register();
        let ud = pd.ud(&cq).route(route).send_depth(send_depth).recv_depth(recv_depth);
        let ud = ud.max_inline(MAX_INLINE).build_sharing(&register)?;
        let srq = links.has_rdma().then(|| pd.srq(&cq).depth(recv_depth).build()).transpose()?;
        // On verbs an inline header takes an SGE.
        let max_gather = info.max_sges.saturating_sub(1).min(info.max_read_sges) as usize;
        let max_gather = max_gather.clamp(1, MAX_GATHER);
        let dc = match srq.as_ref().filter(|_| initiators > 0) {
            Some(srq) => {
                let dci = pd.dc(&cq).route(route).send_depth(send_depth).send_sges(max_gather);
                let dcis = (0..initiators)
                    .map(|_| dci.clone().max_inline(MAX_INLINE).build_sharing(&register));
                let target = pd.dc_target(srq).route(route).build()?;
                Initiators::new(target, dcis.collect::<Result<_, _>>()?)
            }
            None => Initiators::default(),
        };

        // A datagram that overran its receive would fail the QP that every endpoint depends on.
        let receives = pd.pool(packet_size.max(MAX_MTU) + GRH_BYTES).headroom(settings.headroom);
        let max_message = device.ports()?.iter().map(|port| port.max_message).min();
        let mut queues = Self {
            ud,
            register,
            copies: RetransmitQueues::new(),
            buffer_posts: 0,
            dc,
            srq,
            loopback: VecDeque::new(),
            sends: pd.pool(packet_size).chunk((128 << 10) / packet_size + 1).build()?,
            receives: receives.chunk((256 << 10) / packet_size.max(MAX_MTU) + 1).build()?,
            needs_refill: true,
            cq,
            channel,
            pd: pd.clone(),
            links,
            max_gather,
            max_message: max_message.unwrap_or(u32::MAX).clamp(1, 1 << 30) as usize,
            rc_left,
            route,
            send_depth,
        };
        queues.refill()?;
        Ok(queues)
    }

    /// A builder for an RC QP with no receive queue.
    pub(crate) fn rc(&self) -> QpBuilder<Rc> {
        self.pd.rc(&self.cq).route(self.route).recv_depth(0)
    }

    /// Creates an endpoint's RC QP, unless `max_rc` has been reached.
    pub(crate) fn take_rc(&mut self) -> Result<Option<Box<QueuePair<Rc, SharedRegister>>>> {
        let Some(srq) = self.srq.as_ref().filter(|_| self.rc_left > 0) else { return Ok(None) };
        let builder = self.rc().srq(srq).send_depth(self.send_depth).send_sges(self.max_gather);
        let qp = builder.max_inline(MAX_INLINE).build_sharing(&self.register)?;
        self.rc_left -= 1;
        Ok(Some(Box::new(qp)))
    }

    /// Posts as many receives as there is room for. If memory runs out, `needs_refill` stays set.
    /// Meanwhile RC and DC peers wait, and UD peers retransmit.
    pub(crate) fn refill(&mut self) -> Result<()> {
        let (pool, mut result) = (&mut self.receives, Ok(()));
        let mut buffers =
            iter::from_fn(|| Some((0, pool.get().map_err(|error| result = Err(error)).ok()?)));
        // Only a failed QP refuses a receive. Dropping the buffer then returns it to the pool.
        let mut refused = self.ud.refill(&mut buffers).is_err();
        refused |= self.srq.as_mut().is_some_and(|srq| srq.refill(&mut buffers).is_err());
        self.needs_refill = refused || result.is_err();
        Ok(result?)
    }

    /// Asks for a completion that retires the unsignalled datagrams. The driver keeps a region
    /// registered until the datagrams that name it have retired, and an idle worker might never
    /// signal one.
    pub(crate) fn retire_datagrams(&mut self) {
        // A full queue has a completion due, and a failed one flushes.
        let _ = self.ud.signal_tail_on(&mut self.register);
    }

    /// Resets the UD QP if it has failed. The QP keeps its number, and lost packets are
    /// retransmitted.
    #[cold]
    pub(crate) fn recover_ud(&mut self) {
        if self.ud.state() == QpState::Failed {
            // If the device is dead, the reset fails and every endpoint times out.
            self.needs_refill |= self.ud.reset().is_ok();
        }
    }

    /// Replaces the DC target if a flap has moved its GID. Its old peers are lost either way,
    /// because their address handles hold the old index too.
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

    /// Takes a buffer from the pool for sends.
    pub(crate) fn buffer(&mut self) -> Result<Buffer, Stall> {
        self.sends.get().map_err(|_| Stall::Retry)
    }

    /// Copies a packet into a receive buffer on the loopback queue.
    pub(crate) fn loop_back(
        &mut self,
        inline: &InlinePart,
        tail: Tail,
        memory: &MemoryTable,
    ) -> Option<()> {
        let mut packet = self.receives.try_get()?;
        packet.extend_from_slice(inline.as_slice()).ok()?;
        match tail {
            Tail::Buffer(buffer) => {
                packet.extend_from_slice(&buffer).ok()?;
                self.sends.put(buffer);
            }
            Tail::Span(span) => {
                let start = packet.len();
                packet.set_len(start + span.len).ok()?;
                memory.read(span, &mut packet[start..]).ok()?;
            }
            Tail::None | Tail::Posted(_) => {}
        }
        self.loopback.push_back(packet);
        Some(())
    }

    /// Sends a control packet. A refused post is ignored, because the packet may be lost anyway.
    pub(crate) fn post_control(&mut self, destination: &Destination, header: &Header, body: &[u8]) {
        let _ = self.ud.send_to(destination).inline_pieces(&[header.as_bytes(), body]);
        self.ring_ud();
    }

    /// Frees an endpoint's QP or initiator. Afterwards the device accesses none of its memory.
    pub(crate) fn free_lane(&mut self, lane: &mut Lane) {
        match std::mem::replace(lane, Lane::Ud) {
            Lane::Rc(_) => self.rc_left += 1,
            Lane::Dc(mut lane) => self.dc.abort(&mut lane),
            Lane::Ud | Lane::Loopback => {}
        }
    }

    /// Puts a datagram's buffer back in its copy, unless the datagram has been acknowledged.
    pub(crate) fn on_datagram_sent(&mut self, completion: Completion) {
        let (id, Some(buffer)) = (completion.id(), completion.into_buffer()) else { return };
        let number = (id & !wr_id::MASK) as u32;
        match self.copies.copy((id >> 32) as u32).map(|sent| &mut sent.tail) {
            Some(tail) if matches!(*tail, Tail::Posted(post) if post == number) => {
                *tail = Tail::Buffer(buffer);
            }
            _ => self.sends.put(buffer),
        }
    }
}
