//! Building a chain, and posting it to the management QP.

#![allow(unsafe_code)]

use std::fmt;

use mlx5_hwdefs::{Opcode, WaitEnableSeg};

use super::{Engine, Manager};
use crate::cq::CqHandle;
use crate::error::{Operation, PostError};
use crate::qp::{Request, kind};
use crate::queue::{Direction, Writer};

pub(super) enum Action {
    Wait {
        cq: CqHandle,
        cqes: u64,
    },
    /// Releases the requests before the sequence number `end`.
    Enable {
        qpn: u32,
        direction: Direction,
        end: u64,
        /// The device's counter at that sequence number.
        producer: u16,
    },
}

pub(super) struct Step {
    action: Action,
    /// Present if the caller wants to hear of its success.
    id: Option<u64>,
}

/// A chain that is being built. Its steps run in order, and each starts when the last has ended.
#[must_use = "a chain runs only once it is posted"]
pub struct Steps<'m> {
    manager: &'m mut Manager,
    /// Why the first step that could not be added was not.
    refusal: Option<PostError>,
}

impl<'m> Steps<'m> {
    pub(super) fn new(manager: &'m mut Manager) -> Self {
        manager.staged.clear();
        Self { manager, refusal: None }
    }

    /// Waits until `cq` has had `cqes` CQEs since it was made, polled or not, with an error or not.
    ///
    /// Each step, each request of a managed QP and each receive writes one, and so do the sends of
    /// another QP if all are signalled. [`CqCounters::cqes`](crate::CqCounters::cqes) counts those
    /// that were polled, and a wait may lie up to 2^23 beyond it.
    pub fn wait(self, cq: impl AsRef<CqHandle>, cqes: u64) -> Self {
        let cq = cq.as_ref();
        let polled = cq.shared.space.consumed();
        let refusal = if !cq.device.is(self.manager.qp.pd().device()) {
            "a chain can wait only for a CQ of its own Device"
        } else if cq.shared.is_compressed() {
            "a chain cannot wait for a compressed CQ: build it without compression"
        } else if cqes.saturating_sub(polled) > WaitEnableSeg::HORIZON.into() {
            "a wait can lie at most 2^23 CQEs beyond those that were polled: post it later"
        } else {
            // An index from long ago would look like one that is still to come.
            return self.add(Ok(Action::Wait { cq: cq.clone(), cqes: cqes.max(polled) }));
        };
        self.add(Err(PostError::Unsupported(refusal)))
    }

    /// Releases the next `count` send requests that a managed QP holds.
    pub fn enable_sends(self, qpn: u32, count: usize) -> Self {
        let action = self.enable(qpn, Direction::Send, count);
        self.add(action)
    }

    /// Releases the next `count` receives that a managed QP holds.
    pub fn enable_receives(self, qpn: u32, count: usize) -> Self {
        let action = self.enable(qpn, Direction::Recv, count);
        self.add(action)
    }

    /// Asks for a completion of the last step, with this id. Without it, success is silent.
    pub fn signaled(mut self, id: u64) -> Self {
        match self.manager.staged.last_mut() {
            Some(step) => step.id = Some(id),
            None => {
                let early = PostError::Unsupported("there is no step to signal: add it first");
                self.refusal.get_or_insert(early);
            }
        }
        self
    }

    fn enable(&self, qpn: u32, direction: Direction, count: usize) -> Result<Action, PostError> {
        let member = self.manager.members.get(&qpn).ok_or(PostError::NotManaged { qpn })?;
        let staged = self.manager.staged.iter().rev().find_map(|step| match step.action {
            Action::Enable { qpn: q, direction: d, end, .. } if (q, d) == (qpn, direction) => {
                Some(end)
            }
            _ => None,
        });
        let start = staged.unwrap_or(member.enabled[direction as usize]);
        let held = (member.qp.seq(direction) - start) as usize;
        if count > held {
            return Err(PostError::NotHeld { count, held });
        }
        let end = start + count as u64;
        Ok(Action::Enable { qpn, direction, end, producer: member.qp.counter_at(direction, end)? })
    }

    fn add(mut self, action: Result<Action, PostError>) -> Self {
        let Manager { staged, qp, .. } = &mut *self.manager;
        let refusal = match action {
            Err(refusal) => refusal,
            Ok(_) if staged.len() == qp.limits().send_depth => PostError::ChainTooLong,
            Ok(action) => {
                staged.push(Step { action, id: None });
                return self;
            }
        };
        self.refusal.get_or_insert(refusal);
        self
    }

    /// Posts every step and starts them, or if any is refused, none.
    pub fn post(self) -> Result<(), PostError> {
        self.refusal.map_or(Ok(()), Err)?;
        let manager = &mut *self.manager;
        let engine = manager.engine;
        let written = manager.qp.chain(|chain| {
            Ok(manager.staged.iter().try_for_each(|step| step.write(chain.writer(), engine))?)
        });
        written.map_err(|refused| refused.error())?;

        for Step { action, .. } in manager.staged.drain(..) {
            if let Action::Enable { qpn, direction, end, .. } = action
                && let Some(member) = manager.members.get_mut(&qpn)
            {
                member.enabled[direction as usize] = end;
                if engine == Engine::Nic {
                    member.qp.hand_over_until(direction, end);
                }
            }
            manager.pending.push_back(action);
        }
        manager.progress();
        Ok(())
    }
}

impl Step {
    fn write(&self, writer: Writer<'_>, engine: Engine) -> Result<(), PostError> {
        let (operation, opcode, segment) = self.action.wqe();
        // The host releases a NOP for each step, which then completes as the step would.
        let opcode = if engine == Engine::Nic { opcode } else { Opcode::NOP };
        let request =
            Request { wqe: writer.start(operation, opcode, Writer::ANY, &[]), kind: kind::Nop };
        let request = self.id.into_iter().fold(request, Request::signaled);
        match engine {
            Engine::Host => request.post(),
            // SAFETY: it releases only whole requests that were posted, and its manager keeps the
            // queue that it names as it is until the step is retired or stopped.
            Engine::Nic => unsafe {
                request.wqe.post_segments(std::iter::once(segment.to_bytes()))
            },
        }
    }
}

impl Action {
    fn wqe(&self) -> (Operation, Opcode, WaitEnableSeg) {
        match *self {
            Self::Wait { ref cq, cqes } => {
                (Operation::Wait, Opcode::WAIT, WaitEnableSeg::wait(cq.number, cqes as u32))
            }
            Self::Enable { qpn, direction, producer, .. } => {
                let (operation, opcode) = match direction {
                    Direction::Send => (Operation::EnableSends, Opcode::SEND_ENABLE),
                    Direction::Recv => (Operation::EnableReceives, Opcode::RECV_ENABLE),
                };
                (operation, opcode, WaitEnableSeg::enable(qpn, producer))
            }
        }
    }
}

impl Drop for Steps<'_> {
    fn drop(&mut self) {
        self.manager.staged.clear();
    }
}

impl fmt::Debug for Steps<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps")
            .field("len", &self.manager.staged.len())
            .field("refusal", &self.refusal)
            .finish()
    }
}
