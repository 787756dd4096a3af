//! A QP that holds its requests back.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;

use super::host::Calcs;
use super::{Calc, CalcRequest, Engine};
use crate::device::Address;
use crate::error::{PostError, Result};
use crate::memory::{Buffer, Refused, Region, RemoteRegion, Shared, Sink};
use crate::qp::{QueuePair, Rc, Request, kind};
use crate::queue::Direction;

pub(super) struct Member {
    pub(super) qp: QueuePair<Rc>,
    /// For each direction, the sequence number after the last request that a posted step enables.
    pub(super) enabled: [u64; 2],
    /// Present on the host engine.
    pub(super) calcs: Option<Calcs>,
}

impl Member {
    pub(super) fn new(mut qp: QueuePair<Rc>, engine: Engine) -> Result<Self> {
        let calcs = (engine == Engine::Host).then(|| Calcs::new(&qp)).transpose()?;
        qp.signal_everything();
        Ok(Self { enabled: seqs(&qp), qp, calcs })
    }

    pub(super) fn abort(&mut self) -> Result<()> {
        self.enabled = seqs(&self.qp);
        self.calcs.iter_mut().for_each(Calcs::clear);
        self.qp.abort()
    }
}

fn seqs(qp: &QueuePair<Rc>) -> [u64; 2] {
    [Direction::Send, Direction::Recv].map(|direction| qp.seq(direction))
}

/// A QP of a [`Manager`](super::Manager). It has no doorbell: each request is *held* in its queue
/// until a step enables it, and then completes as usual.
///
/// It derefs to the [`QueuePair`], for its address, state, room and counters.
pub struct Managed<'m>(pub(super) &'m mut Member);

impl Managed<'_> {
    /// As [`QueuePair::connect`].
    pub fn connect(&mut self, peer: &Address) -> Result<()> {
        self.0.qp.connect(peer)
    }

    /// As [`QueuePair::send`], but held.
    pub fn send(&mut self) -> Request<'_, kind::Message> {
        self.0.qp.send()
    }

    /// As [`QueuePair::write`], but held.
    pub fn write(&mut self, remote: RemoteRegion) -> Request<'_, kind::Message> {
        self.0.qp.write(remote)
    }

    /// As [`QueuePair::read`], but held.
    pub fn read(&mut self, remote: RemoteRegion) -> Request<'_, kind::Read> {
        self.0.qp.read(remote)
    }

    /// As [`QueuePair::fetch_add`], but held.
    pub fn fetch_add(&mut self, remote: RemoteRegion, value: u64) -> Request<'_, kind::Atomic> {
        self.0.qp.fetch_add(remote, value)
    }

    /// As [`QueuePair::compare_swap`], but held.
    pub fn compare_swap(
        &mut self,
        remote: RemoteRegion,
        expected: u64,
        new: u64,
    ) -> Request<'_, kind::Atomic> {
        self.0.qp.compare_swap(remote, expected, new)
    }

    /// Starts a held SEND or WRITE of one [`Operand`](super::Operand): the result of `calc` on
    /// those at `offsets` in `region`, each on a 16-byte boundary and each taking one SGE.
    ///
    /// They are read once the request has been enabled, so an earlier step can wait for the
    /// receives or READs that deliver them.
    pub fn calc<'q>(
        &'q mut self,
        calc: Calc,
        region: &'q Region<Shared>,
        offsets: &'q [usize],
    ) -> CalcRequest<'q> {
        CalcRequest::new(self.0, calc, region, offsets)
    }

    /// As [`QueuePair::receive`], but held.
    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused> {
        match self.0.qp.recv_queue() {
            Ok(queue) => queue.push(id, buffer),
            Err(error) => Err(Refused::new(error, Some(buffer))),
        }
    }

    /// As [`QueuePair::receive_empty`], but held.
    pub fn receive_empty(&mut self, id: u64) -> Result<(), PostError> {
        // SAFETY: there is no memory.
        unsafe { self.0.qp.recv_queue()?.push_raw(id, &[]) }
    }

    /// Holds a receive into a region, from where a later request can send or reduce what arrived.
    pub fn receive_into(&mut self, id: u64, sink: Sink<'_>) -> Result<(), PostError> {
        self.0.qp.recv_queue()?.push_sink(id, sink)
    }

    /// The send requests that no posted step enables yet.
    pub fn held_sends(&self) -> usize {
        self.held(Direction::Send)
    }

    /// The receives that no posted step enables yet.
    pub fn held_receives(&self) -> usize {
        self.held(Direction::Recv)
    }

    fn held(&self, direction: Direction) -> usize {
        (self.0.qp.seq(direction) - self.0.enabled[direction as usize]) as usize
    }
}

impl Deref for Managed<'_> {
    type Target = QueuePair<Rc>;

    fn deref(&self) -> &QueuePair<Rc> {
        &self.0.qp
    }
}

impl fmt::Debug for Managed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Managed").field(&self.0.qp).finish()
    }
}
