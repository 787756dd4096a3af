//! A QP that holds its requests back.

#![allow(unsafe_code)]

use std::ops::Deref;

use super::Engine;
use super::calc::{Calc, CalcRequest, HostCalcs};
use crate::device::Address;
use crate::error::{PostError, Result};
use crate::memory::{Buffer, Refused, Region, RemoteRegion, Shared, Sink};
use crate::qp::{QueuePair, Rc, Request, kind};
use crate::queue::Direction;

#[derive(Debug)]
pub(super) struct Member {
    pub(super) qp: QueuePair<Rc>,
    /// For each direction, the sequence number after the last request that a posted step enables.
    pub(super) enabled: [u64; 2],
    /// The held CALCs, on the host engine only.
    pub(super) calcs: Option<HostCalcs>,
}

impl Member {
    pub(super) fn new(mut qp: QueuePair<Rc>, engine: Engine) -> Result<Self> {
        let calcs = (engine == Engine::Host).then(|| HostCalcs::new(&qp)).transpose()?;
        qp.signal_everything();
        Ok(Self { enabled: seqs(&qp), qp, calcs })
    }

    pub(super) fn abort(&mut self) -> Result<()> {
        self.enabled = seqs(&self.qp);
        self.calcs.iter_mut().for_each(HostCalcs::clear);
        self.qp.abort()
    }
}

fn seqs(qp: &QueuePair<Rc>) -> [u64; 2] {
    [Direction::Send, Direction::Recv].map(|direction| qp.seq(direction))
}

/// A QP of a [`Manager`](super::Manager). A managed QP has no doorbell: each request is *held* in
/// its queue until a step enables it, and then completes as usual.
///
/// This type derefs to the [`QueuePair`], for the QP's address, state, free slots and counters.
#[derive(Debug)]
pub struct Managed<'m>(pub(super) &'m mut Member);

impl Managed<'_> {
    /// Connects the managed QP to the QP at `peer`.
    ///
    /// # Errors
    /// As for [`QueuePair::connect`].
    pub fn connect(&mut self, peer: &Address) -> Result<()> {
        self.0.qp.connect(peer)
    }

    /// Starts a held SEND, as [`QueuePair::send`] does.
    pub fn send(&mut self) -> Request<'_, kind::Message> {
        self.0.qp.send()
    }

    /// Starts a held RDMA WRITE, as [`QueuePair::write`] does.
    pub fn write(&mut self, remote: RemoteRegion) -> Request<'_, kind::Message> {
        self.0.qp.write(remote)
    }

    /// Starts a held RDMA READ, as [`QueuePair::read`] does.
    pub fn read(&mut self, remote: RemoteRegion) -> Request<'_, kind::Read> {
        self.0.qp.read(remote)
    }

    /// Starts a held fetch-and-add, as [`QueuePair::fetch_add`] does.
    pub fn fetch_add(&mut self, remote: RemoteRegion, value: u64) -> Request<'_, kind::Atomic> {
        self.0.qp.fetch_add(remote, value)
    }

    /// Starts a held compare-and-swap, as [`QueuePair::compare_swap`] does.
    pub fn compare_swap(
        &mut self,
        remote: RemoteRegion,
        expected: u64,
        new: u64,
    ) -> Request<'_, kind::Atomic> {
        self.0.qp.compare_swap(remote, expected, new)
    }

    /// Starts a held SEND or WRITE of one [`Operand`](super::Operand): the result of `calc` on the
    /// operands at `offsets` in `region`. Each is 16-byte aligned, and takes one SGE.
    ///
    /// The operands are read once the request has been enabled, so an earlier step can wait for the
    /// receives or READs that deliver them.
    pub fn calc<'q>(
        &'q mut self,
        calc: Calc,
        region: &'q Region<Shared>,
        offsets: &'q [usize],
    ) -> CalcRequest<'q> {
        let Member { qp, calcs, .. } = &mut *self.0;
        CalcRequest { qp, host: calcs.as_mut(), calc, region, offsets, id: 0, signaled: false }
    }

    /// Posts a held receive into a buffer.
    ///
    /// # Errors
    /// As for [`QueuePair::receive`].
    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused> {
        match self.0.qp.recv_queue() {
            Ok(queue) => queue.push(id, buffer),
            Err(error) => Err(Refused::new(error, Some(buffer))),
        }
    }

    /// Posts a held receive with no buffer.
    ///
    /// # Errors
    /// As for [`QueuePair::receive`].
    pub fn receive_empty(&mut self, id: u64) -> Result<(), PostError> {
        // SAFETY: the list is empty, so the device writes no memory.
        unsafe { self.0.qp.recv_queue()?.push_raw(id, &[]) }
    }

    /// Posts a held receive into a memory region, so that a later request can send or reduce the
    /// data.
    ///
    /// # Errors
    /// As for [`QueuePair::receive_into`].
    pub fn receive_into(&mut self, id: u64, sink: Sink<'_>) -> Result<(), PostError> {
        self.0.qp.recv_queue()?.push_sink(id, sink)
    }

    /// Returns the number of send requests that no posted step enables yet.
    pub fn held_sends(&self) -> usize {
        self.held(Direction::Send)
    }

    /// Returns the number of receives that no posted step enables yet.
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
