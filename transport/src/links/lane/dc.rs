//! The DC link: one target, and a few initiators that the endpoints take turns on.
//!
//! An endpoint has an initiator to itself for as long as it has requests in flight. That keeps its
//! requests in order, and keeps a dead peer from failing those of other endpoints. A peer that is dead
//! or has no receives can hold an initiator for a long time, so more are added while all are held so.

use std::collections::VecDeque;

use mlx5_direct::{
    Address, BlueFlameRegister, Dc, DcTarget, Destination, QueuePair, SharedRegister, Status,
};
use zerocopy::little_endian::U64;

use super::send_queue::ring;
use super::stall::Stall;
use crate::links::error::LinkError;
use crate::links::wire::id::Endpoint;
use crate::links::wire::packet::StatusAddress;

/// The requests that an endpoint may post before it must let another have its initiator.
const QUOTA: u32 = 64;
pub(crate) const MAX_INITIATORS: usize = u8::MAX as usize;
/// The ticks for which endpoints wait, with no initiator released, before more are added.
const PATIENCE: u8 = 3;

/// Where an endpoint's peer is, and which initiator it holds.
pub(crate) struct DcLane {
    pub(crate) dct: u32,
    /// Unaligned, which makes every endpoint a word smaller.
    pub(crate) key: U64,
    pub(crate) held: Option<u8>,
    /// A peer of the first revision has none.
    pub(crate) status: Option<StatusAddress>,
}

impl DcLane {
    #[inline(never)]
    fn destination(&self, port: &Destination) -> Option<Destination<Dc>> {
        let peer = port.address();
        let address = Address::new(self.dct, 0).with_lid(peer.lid()).with_dc_key(self.key.get());
        port.with_dc_target(&peer.gid().map_or(address, |gid| address.with_gid(gid))).ok()
    }
}

struct Initiator {
    qp: QueuePair<Dc, SharedRegister>,
    /// The last endpoint's address handle, kept because that endpoint is likely to send again.
    target: Option<(Endpoint, Destination<Dc>)>,
    quota: u32,
}

#[derive(Default)]
pub(crate) struct Initiators {
    pub(crate) target: Option<DcTarget>,
    all: Vec<Initiator>,
    /// The back is taken first. Added initiators are shallow, and return to the front.
    free: VecDeque<u8>,
    /// How many the worker was built with.
    deep: usize,
    stalled_ticks: u8,
    /// Whether an endpoint has found no free initiator since the last release.
    pub(crate) contended: bool,
}

impl Initiators {
    pub(crate) fn new(target: DcTarget, qps: Vec<QueuePair<Dc, SharedRegister>>) -> Self {
        let mut initiators = Self { target: Some(target), deep: qps.len(), ..Self::default() };
        qps.into_iter().for_each(|qp| initiators.add(qp));
        initiators
    }

    pub(crate) fn add(&mut self, qp: QueuePair<Dc, SharedRegister>) {
        self.free.push_back(self.all.len() as u8);
        self.all.push(Initiator { qp, target: None, quota: 0 });
    }

    /// Returns how many initiators to add for the endpoints that are `waiting`.
    pub(crate) fn tick(&mut self, waiting: usize) -> usize {
        let is_stalled = waiting > 0 && self.free.is_empty();
        self.stalled_ticks = if is_stalled { PATIENCE.min(self.stalled_ticks + 1) } else { 0 };
        let wanted = if self.stalled_ticks == PATIENCE { waiting.min(self.all.len()) } else { 0 };
        wanted.min(MAX_INITIATORS - self.all.len())
    }

    /// Whether each request must be signalled, so that its initiator is released at once. Otherwise
    /// an endpoint may keep its initiator until another needs it, and save the completions.
    #[inline(always)]
    pub(crate) fn is_scarce(&self) -> bool {
        self.free.len() <= self.deep.div_ceil(2)
    }

    pub(crate) fn max_inline(&self) -> usize {
        self.all.first().map_or(0, |initiator| initiator.qp.limits().max_inline)
    }

    pub(crate) fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    pub(crate) fn check_room(&mut self, lane: &DcLane, requests: usize) -> Result<(), Stall> {
        let initiator = |index: u8| &self.all[usize::from(index)];
        if let Some(held) = lane.held.map(initiator) {
            return match held.quota == 0 && self.contended {
                true => Err(Stall::Peer),
                false if held.qp.send_free() < requests => Err(Stall::Retry),
                false => Ok(()),
            };
        }
        match self.free.back().copied().map(initiator) {
            // After a reset, the old requests keep their slots until the next poll.
            Some(free) if free.qp.send_free() < requests => Err(Stall::Retry),
            Some(_) => Ok(()),
            None => {
                self.contended = true;
                Err(Stall::Initiator)
            }
        }
    }

    /// Whether an endpoint may try a post. An initiator that it holds already may be full.
    #[inline(always)]
    pub(crate) fn may_post(&mut self, lane: &DcLane) -> bool {
        lane.held.is_some() && !self.contended || self.check_room(lane, 1).is_ok()
    }

    pub(crate) fn held_has_room(&self, lane: &DcLane) -> bool {
        lane.held.is_some_and(|index| self.all[usize::from(index)].qp.send_free() > 0)
    }

    /// Starts a request, after `check_room`. `port` is any address handle for the peer's port.
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        endpoint: Endpoint,
        lane: &mut DcLane,
        port: &Destination,
    ) -> Result<(&mut QueuePair<Dc, SharedRegister>, &Destination<Dc>), LinkError> {
        const FAILED: LinkError = LinkError::Device(Status::General);
        let (index, is_new) = match lane.held {
            Some(index) => (index, false),
            None => (*lane.held.insert(self.free.pop_back().ok_or(FAILED)?), true),
        };
        let Initiator { qp, target, quota } = &mut self.all[usize::from(index)];
        *quota = if is_new { QUOTA } else { quota.saturating_sub(1) };
        if target.as_ref().is_none_or(|(last, _)| *last != endpoint) {
            *target = lane.destination(port).map(|target| (endpoint, target));
        }
        Ok((qp, &target.as_ref().ok_or(FAILED)?.1))
    }

    #[inline(always)]
    pub(crate) fn ring(&mut self, lane: &DcLane, register: &mut BlueFlameRegister) {
        if let Some(index) = lane.held {
            ring(&mut self.all[usize::from(index)].qp, register);
        }
    }

    /// Takes back the initiator of an endpoint that has nothing in flight.
    pub(crate) fn release(&mut self, lane: &mut DcLane) {
        match lane.held.take() {
            Some(index) if usize::from(index) < self.deep => self.free.push_back(index),
            Some(index) => self.free.push_front(index),
            None => {}
        }
        (self.contended, self.stalled_ticks) = (false, 0);
    }

    /// Gives the free initiators a new path. The others get one when their endpoints fail.
    pub(crate) fn reset_free(&mut self) {
        self.free.iter().for_each(|&index| drop(self.all[usize::from(index)].qp.reset()));
    }

    /// Stops an endpoint's requests in flight. If the reset fails, so does the next holder's post.
    pub(crate) fn abort(&mut self, lane: &mut DcLane) {
        if let Some(index) = lane.held {
            let _ = self.all[usize::from(index)].qp.reset();
            self.release(lane);
        }
    }
}
