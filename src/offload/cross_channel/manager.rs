//! The management QP, the QPs that it manages, and the host engine.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Engine;
use super::managed::{Managed, Member};
use crate::cq::{CompletionQueue, CqHandle};
use crate::error::{Error, ErrorKind, PostError, QpState, Result};
use crate::qp::{QueuePair, Rc};
use crate::queue::{Completion, Direction};
use crate::util::Deadline;

#[derive(Debug)]
pub(super) enum Action {
    /// Waits until `cq` has had `cqes` CQEs.
    Wait { cq: CqHandle, cqes: u64 },
    /// Releases the requests before the sequence number `end`, whose WQE counter is `producer`.
    Enable { qpn: u32, direction: Direction, end: u64, producer: u16 },
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) action: Action,
    /// The `wr_id`, if the step is signalled.
    pub(super) id: Option<u64>,
}

/// A management QP, with the QPs whose requests its chains release. Cross-channel is
/// **experimental**: see the [module](crate::cross_channel), which has an example.
///
/// The manager owns all these QPs, because an ENABLE names a QP by its number and a request by its
/// counter. An ENABLE that outlived a QP's reset or drop would release an unrelated request. So the
/// QPs stop together, the management QP first.
#[derive(Debug)]
pub struct Manager {
    pub(super) engine: Engine,
    pub(super) qp: QueuePair<Rc>,
    pub(super) members: BTreeMap<u32, Member>,
    /// The posted steps that may not have run, oldest first. A wait keeps its CQ alive, so that the
    /// CQ number is not reused.
    pub(super) pending: VecDeque<Action>,
    /// The chain that is being built.
    pub(super) staged: Vec<Step>,
}

impl Manager {
    /// Makes `qp` a management QP, and connects it to itself unless it is connected. The QP's send
    /// depth limits the outstanding steps, which complete in its CQ.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the QP has requests outstanding or its
    /// receive queue is taken out, [`Failed`](crate::ErrorKind::Failed) if it has failed, and the
    /// errors of [`QueuePair::connect`].
    pub fn new(qp: QueuePair<Rc>) -> Result<Self> {
        Self::with_engine(engine_of(&qp), qp)
    }

    pub(super) fn with_engine(engine: Engine, mut qp: QueuePair<Rc>) -> Result<Self> {
        check_idle(&qp)?;
        if qp.state() == QpState::Unconnected {
            qp.connect(&qp.address())?;
        }
        qp.signal_everything();
        let depth = qp.limits().send_depth;
        // Steps that the NIC has run stay pending until the next chain has been added.
        let (pending, staged) = (VecDeque::with_capacity(2 * depth), Vec::with_capacity(depth));
        Ok(Self { engine, qp, members: BTreeMap::new(), pending, staged })
    }

    /// Returns the engine that runs the chains.
    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// Takes an idle QP of the same [`Device`](crate::Device), connected or not, and returns its QP
    /// number. A QP that is refused is dropped.
    ///
    /// # Errors
    /// [`Failed`](crate::ErrorKind::Failed) if the QP has failed.
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is not idle, belongs to another
    /// device, has scatter-to-CQE, or differs from the management QP in its cross-channel bits.
    pub fn manage(&mut self, qp: QueuePair<Rc>) -> Result<u32> {
        let qpn = qp.qpn();
        check_idle(&qp)?;
        let fault = if !qp.pd().device().is(self.qp.pd().device()) {
            "belongs to another device than the management QP: make both from one Device"
        } else if engine_of(&qp) != self.engine {
            "and the management QP differ in cross_channel_rights: set it on both or neither"
        } else if qp.takes_scatter() {
            "may put data inside CQEs, where a chain would not find it: make it without \
             scatter-to-CQE, and say so when adopting it"
        } else {
            self.members.insert(qpn, Member::new(qp, self.engine)?);
            return Ok(qpn);
        };
        Err(Error::invalid(format!("QP {qpn:#x} {fault}")))
    }

    /// Returns the managed QP of this number, for connecting and posting.
    ///
    /// # Errors
    /// [`NotManaged`](crate::PostError::NotManaged) if the manager has no QP of this number.
    pub fn qp(&mut self, qpn: u32) -> Result<Managed<'_>, PostError> {
        self.members.get_mut(&qpn).map(Managed).ok_or(PostError::NotManaged { qpn })
    }

    /// Returns the management QP, for its state, free slots and counters. Each step is one request.
    pub fn management_qp(&self) -> &QueuePair<Rc> {
        &self.qp
    }

    /// Polls any CQ, and then [makes progress](Self::progress). Once this returns 0 for every CQ
    /// that a chain waits for, the caller may sleep on those CQs.
    pub fn poll(&mut self, cq: &mut CompletionQueue, handle: impl FnMut(Completion)) -> usize {
        let polled = cq.poll(handle);
        self.progress();
        polled
    }

    /// Lets the host engine run every step that is not waiting. This consumes no completion, so
    /// other threads may be polling. The NIC engine needs no such call.
    pub fn progress(&mut self) {
        let Self { engine, qp, members, pending, .. } = self;
        if *engine == Engine::Nic {
            qp.ring();
            pending.drain(..pending.len().saturating_sub(qp.send_outstanding()));
            return;
        }
        if qp.state() == QpState::Failed {
            // As on the NIC, the steps are flushed and have no effect.
            pending.clear();
        }
        // The host engine holds the same WQEs in the same rings, and rings them where the NIC would.
        while let Some(action) = pending.front() {
            match *action {
                Action::Wait { ref cq, cqes } if !cq.shared.has_produced(cqes) => break,
                Action::Wait { .. } => {}
                Action::Enable { qpn, direction, end, .. } => {
                    let Some(member) = members.get_mut(&qpn) else { break };
                    if let (Direction::Send, Some(calcs)) = (direction, &mut member.calcs) {
                        calcs.reduce_until(&member.qp, end);
                    }
                    member.qp.release_until(direction, end);
                }
            }
            pending.pop_front();
        }
        qp.release_until(Direction::Send, qp.seq(Direction::Send) - pending.len() as u64);
    }

    /// Polls the management QP's `cq` until every step has completed, and passes each completion to
    /// `handle`. After a time-out the chains are still posted.
    ///
    /// # Errors
    /// As for [`QueuePair::drain`], on the management QP.
    pub fn drain(
        &mut self,
        cq: &mut CompletionQueue,
        timeout: Duration,
        mut handle: impl FnMut(Completion),
    ) -> Result<()> {
        if !self.qp.completes_in(cq) {
            return Err(Error::invalid("drain needs the CQ that the management QP completes in"));
        }
        let deadline = Deadline::after(timeout);
        loop {
            let idle = self.poll(cq, &mut handle) == 0;
            match self.qp.send_outstanding() {
                0 => return self.qp.check(),
                left if deadline.left().is_none() => {
                    self.qp.check()?;
                    return Err(self.timeout_error(left, timeout));
                }
                _ if idle => match self.qp.pd().device().check_during(deadline) {
                    Ok(()) => std::thread::yield_now(),
                    Err(error) => {
                        self.abort()?;
                        while cq.poll(&mut handle) != 0 {}
                        return Err(error);
                    }
                },
                _ => {}
            }
        }
    }

    fn timeout_error(&self, left: usize, timeout: Duration) -> Error {
        let cause = self.pending.iter().find_map(|action| match action {
            Action::Wait { cq, cqes } if !cq.shared.has_produced(*cqes) => {
                Some(format!(", behind a wait for a CQ to have had {cqes} CQE(s)"))
            }
            _ => None,
        });
        let cause = cause.unwrap_or_default();
        let message = format!(
            "{left} step(s) are still outstanding after {timeout:?}{cause}: wait on, or abort the manager"
        );
        Error::new(ErrorKind::TimedOut, message)
    }

    /// Stops the chains, and leaves every QP failed. The next polls complete every request that is
    /// outstanding or held.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the kernel refuses to change the state of a QP.
    pub fn abort(&mut self) -> Result<()> {
        self.qp.abort()?;
        self.pending.clear();
        // A QP that cannot be stopped must not keep the others running.
        self.members.values_mut().map(Member::abort).reduce(Result::and).unwrap_or(Ok(()))
    }

    /// Stops as [`abort`](Self::abort) does, and resets every QP. The managed QPs must be connected
    /// again. After an error the manager accepts no chain, and may be reset again.
    ///
    /// # Errors
    /// [`Os`](crate::ErrorKind::Os) if the kernel refuses to change the state of a QP.
    pub fn reset(&mut self) -> Result<()> {
        self.abort()?;
        self.members.values_mut().try_for_each(|member| member.qp.reset())?;
        self.qp.reset()?;
        self.qp.connect(&self.qp.address())
    }
}

fn engine_of(qp: &QueuePair<Rc>) -> Engine {
    if qp.has_cross_channel_rights() { Engine::Nic } else { Engine::Host }
}

fn check_idle(qp: &QueuePair<Rc>) -> Result<()> {
    qp.check()?;
    let (qpn, count) = (qp.qpn(), qp.send_outstanding() + qp.recv_outstanding());
    // Receives that are posted to a separate `ReceiveQueue` would not be held.
    let fault = if qp.is_receive_queue_taken() {
        format!("the receive queue of QP {qpn:#x} has been taken out: restore it first")
    } else if count != 0 {
        format!("QP {qpn:#x} has {count} request(s) outstanding: hand it over before posting to it")
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

impl Drop for Manager {
    fn drop(&mut self) {
        // In a forked child the QP belongs to the parent, and must keep running.
        if !self.qp.is_inherited() && self.qp.abort().is_err() {
            // The device may still run steps, so the QPs and CQs that they name must not be reused.
            std::mem::forget(std::mem::take(&mut self.members));
            std::mem::forget(std::mem::take(&mut self.pending));
        }
    }
}
