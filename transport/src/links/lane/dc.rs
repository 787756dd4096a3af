//! The DC link: one target, and a few initiators that the endpoints take turns on.
//!
//! An endpoint has an initiator to itself for as long as it has requests in flight. That keeps its
//! requests in order, and keeps a dead peer from failing those of other endpoints.

use mlx5_direct::{
    Address, BlueFlameRegister, Dc, DcTarget, Destination, QueuePair, SharedRegister, Status,
    Towards,
};

use super::send_queue::ring;
use super::stall::Stall;
use crate::links::error::LinkError;
use crate::links::wire::id::Endpoint;

/// The requests that an endpoint may post before it must let another have its initiator.
const QUOTA: u32 = 64;

/// Where an endpoint's peer is, and which initiator it holds.
pub(crate) struct DcLane {
    pub(crate) dct: u32,
    pub(crate) key: u64,
    pub(crate) held: Option<u8>,
}

impl DcLane {
    #[inline(never)]
    fn destination(&self, port: &Destination) -> Option<Destination<Dc>> {
        let peer = port.address();
        let address = Address::new(self.dct, 0).with_lid(peer.lid()).with_dc_key(self.key);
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
    free: Vec<u8>,
    /// Whether an endpoint has found no free initiator since the last release.
    pub(crate) contended: bool,
}

impl Initiators {
    pub(crate) fn new(target: DcTarget, qps: Vec<QueuePair<Dc, SharedRegister>>) -> Self {
        let free = (0..qps.len() as u8).collect();
        let all = qps.into_iter().map(|qp| Initiator { qp, target: None, quota: 0 }).collect();
        Self { target: Some(target), all, free, contended: false }
    }

    pub(crate) fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    #[inline]
    pub(crate) fn check_room(&mut self, lane: &DcLane) -> Result<(), Stall> {
        let initiator = |index: u8| &self.all[usize::from(index)];
        match (lane.held.map(initiator), self.free.last().copied().map(initiator)) {
            // Every request is signalled, so a completion will come.
            (Some(held), _) if held.qp.send_free() == 0 => Err(Stall::Peer),
            (Some(held), _) if held.quota == 0 && self.contended => Err(Stall::Peer),
            (Some(_), _) => Ok(()),
            // After a reset, the old requests keep their slots until the next poll.
            (None, Some(free)) if free.qp.send_free() == 0 => Err(Stall::Retry),
            (None, Some(_)) => Ok(()),
            (None, None) => {
                self.contended = true;
                Err(Stall::Initiator)
            }
        }
    }

    /// Starts a request, after `check_room`. `port` is any address handle for the peer's port.
    #[inline]
    pub(crate) fn start(
        &mut self,
        endpoint: Endpoint,
        lane: &mut DcLane,
        port: &Destination,
    ) -> Result<Towards<'_>, LinkError> {
        const FAILED: LinkError = LinkError::Device(Status::General);
        let is_new = lane.held.is_none();
        let index = *lane.held.insert(lane.held.or_else(|| self.free.pop()).ok_or(FAILED)?);
        let Initiator { qp, target, quota } = &mut self.all[usize::from(index)];
        *quota = if is_new { QUOTA } else { *quota }.saturating_sub(1);
        if target.as_ref().is_none_or(|(last, _)| *last != endpoint) {
            *target = lane.destination(port).map(|target| (endpoint, target));
        }
        Ok(qp.to(&target.as_ref().ok_or(FAILED)?.1))
    }

    #[inline]
    pub(crate) fn ring(&mut self, lane: &DcLane, register: &mut BlueFlameRegister) {
        if let Some(index) = lane.held {
            ring(&mut self.all[usize::from(index)].qp, register);
        }
    }

    /// Takes back the initiator of an endpoint that has nothing in flight.
    pub(crate) fn release(&mut self, lane: &mut DcLane) {
        self.free.extend(lane.held.take());
        self.contended = false;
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
