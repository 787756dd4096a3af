//! The management QP, and the life of the QPs that it manages.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::Duration;

use super::managed::{Managed, Member};
use super::steps::{Action, Step, Steps};
use super::{Engine, host};
use crate::cq::CompletionQueue;
use crate::error::{Error, ErrorKind, PostError, QpState, Result};
use crate::qp::{QueuePair, Rc};
use crate::queue::Completion;
use crate::util::Deadline;

/// A management QP, with the QPs whose requests its chains release.
///
/// It owns them all, because an ENABLE names a QP by its number and a request by its counter. One
/// that outlived a QP's reset or drop would run whatever had those next. So they stop together,
/// the management QP first.
pub struct Manager {
    pub(super) engine: Engine,
    pub(super) qp: QueuePair<Rc>,
    pub(super) members: BTreeMap<u32, Member>,
    /// What the newest steps do, back to the oldest that may not have run. A wait keeps its CQ
    /// alive, and so its number.
    pub(super) pending: VecDeque<Action>,
    /// The chain that is being built.
    pub(super) staged: Vec<Step>,
}

impl Manager {
    /// Makes `qp` a management QP, and connects it to itself if it is not connected. Its send depth
    /// is the most steps that can be outstanding, and they complete in its CQ.
    pub fn new(qp: QueuePair<Rc>) -> Result<Self> {
        Self::on(engine_of(&qp), qp)
    }

    pub(super) fn on(engine: Engine, mut qp: QueuePair<Rc>) -> Result<Self> {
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

    /// What runs its chains.
    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// Takes a QP of the same [`Device`](crate::Device) that has nothing outstanding, connected or
    /// not, and gives its number. One that is refused is dropped.
    pub fn manage(&mut self, qp: QueuePair<Rc>) -> Result<u32> {
        let qpn = qp.qpn();
        check_idle(&qp)?;
        let fault = if !qp.pd().device().is(self.qp.pd().device()) {
            "belongs to another device than the management QP: make both from one Device"
        } else if engine_of(&qp) != self.engine {
            "and the management QP differ in their cross-channel rights: give them to both or neither"
        } else if qp.takes_scatter() {
            "may put data inside CQEs, where a chain would not find it: make it without \
             scatter-to-CQE, and say so when adopting it"
        } else {
            self.members.insert(qpn, Member::new(qp, self.engine)?);
            return Ok(qpn);
        };
        Err(Error::invalid(format!("QP {qpn:#x} {fault}")))
    }

    /// The managed QP of this number, to connect it and to post to it.
    pub fn qp(&mut self, qpn: u32) -> Result<Managed<'_>, PostError> {
        self.members.get_mut(&qpn).map(Managed).ok_or(PostError::NotManaged { qpn })
    }

    /// The management QP, for its state, its room and its counters. Each step is one send request.
    pub fn management_qp(&self) -> &QueuePair<Rc> {
        &self.qp
    }

    /// Starts a chain, which runs after those that were posted before it.
    pub fn chain(&mut self) -> Steps<'_> {
        Steps::new(self)
    }

    /// Polls any CQ, and then [makes progress](Self::progress). If it gives 0 for each CQ that a
    /// chain waits for, the caller may sleep on them all.
    pub fn poll(&mut self, cq: &mut CompletionQueue, handle: impl FnMut(Completion)) -> usize {
        let polled = cq.poll(handle);
        self.progress();
        polled
    }

    /// Lets the host engine run every step that is not waiting. It consumes no completion, so other
    /// threads may be polling. The NIC engine needs no such call.
    pub fn progress(&mut self) {
        match self.engine {
            Engine::Host => host::run(self),
            Engine::Nic => {
                self.qp.ring();
                let retired = self.pending.len().saturating_sub(self.qp.send_outstanding());
                self.pending.drain(..retired);
            }
        }
    }

    /// Polls `cq`, the management QP's, until every step has completed. Every completion on the way
    /// goes to `handle`. After a time-out the chains still stand.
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
                    return Err(self.overdue(left, timeout));
                }
                _ if idle => std::thread::yield_now(),
                _ => {}
            }
        }
    }

    fn overdue(&self, left: usize, timeout: Duration) -> Error {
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

    /// Stops the chains and every QP, and leaves them failed. All that is outstanding or held
    /// completes at the next polls.
    pub fn abort(&mut self) -> Result<()> {
        self.qp.abort()?;
        self.pending.clear();
        // One that cannot be stopped must not keep the others going.
        self.members.values_mut().map(Member::abort).reduce(Result::and).unwrap_or(Ok(()))
    }

    /// Stops as [`abort`](Self::abort) does, and makes every QP as new. The managed ones must be
    /// connected again. After an error it takes no chain, and may be reset again.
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
    // Receives that were posted to the other half would not be held.
    if qp.is_receive_queue_taken() {
        return Err(Error::invalid(format!(
            "the receive queue of QP {:#x} has been taken out: restore it first",
            qp.qpn()
        )));
    }
    match qp.send_outstanding() + qp.recv_outstanding() {
        0 => Ok(()),
        count => Err(Error::invalid(format!(
            "QP {:#x} has {count} request(s) outstanding: hand it over before posting to it",
            qp.qpn()
        ))),
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        // In a forked child the QP is the parent's, and must go on.
        if !self.qp.is_inherited() && self.qp.abort().is_err() {
            // The device may still run steps, so nothing that they name may be reused.
            std::mem::forget(std::mem::take(&mut self.members));
            std::mem::forget(std::mem::take(&mut self.pending));
        }
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager")
            .field("engine", &self.engine)
            .field("qp", &self.qp)
            .field("managed", &self.members.keys())
            .finish_non_exhaustive()
    }
}
