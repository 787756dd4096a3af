//! Building a chain, and posting it to the management QP.

#![allow(unsafe_code)]

use mlx5_hwdefs::{Opcode, WaitEnableSeg};

use super::Engine;
use super::manager::{Action, Manager, Step};
use crate::cq::CqHandle;
use crate::error::{Operation, PostError};
use crate::qp::{Request, kind};
use crate::queue::{Direction, Writer};

/// A chain that is being built. Each step starts when the previous step has ended.
#[derive(Debug)]
#[must_use = "a chain runs only once it is posted"]
pub struct Steps<'m> {
    manager: &'m mut Manager,
    /// The error of the first step that was refused.
    refusal: Option<PostError>,
}

impl Manager {
    /// Starts a chain, which runs after the chains that were posted before it.
    pub fn chain(&mut self) -> Steps<'_> {
        self.staged.clear();
        Steps { manager: self, refusal: None }
    }
}

impl<'m> Steps<'m> {
    /// Waits until `cq` has had `cqes` CQEs since its creation. Unpolled and error CQEs count too.
    ///
    /// Each step, each request of a managed QP and each receive writes one CQE, and so do the sends
    /// of another QP if all are signalled. [`CqCounters::cqes`](crate::CqCounters::cqes) counts the
    /// polled CQEs, and a wait may lie up to 2^23 beyond that count.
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
            // The device would take a very old index for one that is still to come.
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

    /// Asks for a completion of the last step, with `id` as its `wr_id`.
    pub fn signaled(self, id: u64) -> Self {
        let Some(step) = self.manager.staged.last_mut() else {
            return self
                .add(Err(PostError::Unsupported("there is no step to signal: add it first")));
        };
        step.id = Some(id);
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

    /// Posts and starts all the steps. If any step is refused, none is posted.
    ///
    /// # Errors
    /// - [`NotManaged`](crate::PostError::NotManaged) or [`NotHeld`](crate::PostError::NotHeld) if
    ///   a step enables requests that no managed QP holds.
    /// - [`Unsupported`](crate::PostError::Unsupported) if a step waits for a CQ that is
    ///   compressed, of another device or too far behind, or if there is no step to signal.
    /// - [`Full`](crate::PostError::Full) or [`ChainTooLong`](crate::PostError::ChainTooLong) if
    ///   the management QP has no room for the steps.
    /// - [`WrongState`](crate::PostError::WrongState) if the management QP has failed.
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
        let (operation, opcode, segment) = match self.action {
            Action::Wait { ref cq, cqes } => {
                (Operation::Wait, Opcode::WAIT, WaitEnableSeg::wait(cq.number, cqes as u32))
            }
            Action::Enable { qpn, direction, producer, .. } => {
                let segment = WaitEnableSeg::enable(qpn, producer);
                match direction {
                    Direction::Send => (Operation::EnableSends, Opcode::SEND_ENABLE, segment),
                    Direction::Recv => (Operation::EnableReceives, Opcode::RECV_ENABLE, segment),
                }
            }
        };
        // The host engine posts a NOP for each step, which completes as the step would.
        let opcode = if engine == Engine::Nic { opcode } else { Opcode::NOP };
        let request =
            Request { wqe: writer.start(operation, opcode, Writer::ANY, &[]), kind: kind::Nop };
        let request = self.id.into_iter().fold(request, Request::signaled);
        match engine {
            Engine::Host => request.post(),
            // SAFETY: the step releases only whole requests that were posted, and the manager
            // neither resets nor drops the queue that it names until the step is retired or stopped.
            Engine::Nic => unsafe { request.wqe.post_segments([segment.to_bytes()].into_iter()) },
        }
    }
}

impl Drop for Steps<'_> {
    fn drop(&mut self) {
        self.manager.staged.clear();
    }
}
