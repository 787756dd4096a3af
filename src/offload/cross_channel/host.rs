//! The host engine. It holds the same WQEs in the same rings, and rings them where the NIC would.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use mlx5_hwdefs::{CalcOperand, CalcOpmod};

use super::steps::Action;
use super::{Manager, Operand};
use crate::error::{PostError, QpState, Result};
use crate::hw;
use crate::memory::{Access, Memory, Region, Shared, Slice};
use crate::qp::{QueuePair, Rc};
use crate::queue::Direction;

/// Runs the pending steps up to one that must wait.
pub(super) fn run(Manager { qp, members, pending, .. }: &mut Manager) {
    if qp.state() == QpState::Failed {
        // As on the NIC, they are flushed and have no effect.
        pending.clear();
    }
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

/// The CALCs that one QP holds. Each is a plain request whose data is filled in at its release.
pub(super) struct Calcs {
    /// One for each request that can be outstanding.
    results: Region<Shared>,
    held: VecDeque<SlotMemory>,
    /// Where the CPU finds the operands of those, in order.
    operands: VecDeque<usize>,
}

struct SlotMemory {
    seq: u64,
    opmod: CalcOpmod,
    operands: usize,
}

impl Calcs {
    pub(super) fn new(qp: &QueuePair<Rc>) -> Result<Self> {
        let (depth, sges) = (qp.limits().send_depth, qp.limits().send_sges);
        Ok(Self {
            results: qp.pd().shared(Memory::zeroed(depth * Operand::BYTES)?, Access::empty())?,
            held: VecDeque::with_capacity(depth),
            operands: VecDeque::with_capacity(depth * sges),
        })
    }

    fn offset(&self, seq: u64) -> usize {
        (seq % (self.results.len() / Operand::BYTES) as u64) as usize * Operand::BYTES
    }

    /// What the request at `seq` sends.
    pub(super) fn result(&self, seq: u64) -> Result<Slice<'_>, PostError> {
        let start = self.offset(seq);
        self.results.slice(start..start + Operand::BYTES)
    }

    /// # Safety
    /// Each address must be readable for one operand until the request has been retired.
    pub(super) unsafe fn hold(
        &mut self,
        seq: u64,
        opmod: CalcOpmod,
        operands: impl Iterator<Item = usize>,
    ) {
        let before = self.operands.len();
        self.operands.extend(operands);
        self.held.push_back(SlotMemory { seq, opmod, operands: self.operands.len() - before });
    }

    fn reduce_until(&mut self, qp: &QueuePair<Rc>, end: u64) {
        while let Some(&SlotMemory { seq, opmod, operands }) = self.held.front()
            && seq < end
        {
            self.held.pop_front();
            let operands = self.operands.drain(..operands);
            // Its QP was stopped, so it may have been retired, and its operands freed.
            if seq < qp.handed_over(Direction::Send) {
                continue;
            }
            let result = opmod.reduce(operands.map(|address| {
                let mut bytes = [0; Operand::BYTES];
                let from = std::ptr::with_exposed_provenance(address);
                // SAFETY: the poller has yet to get the request, so it has not been retired.
                unsafe { hw::read_as_device(from, &mut bytes) };
                CalcOperand::from_bytes(bytes)
            }));
            self.results
                .write(self.offset(seq), &result.unwrap_or_default().to_bytes())
                .expect("an offset lies inside the results");
        }
    }

    pub(super) fn clear(&mut self) {
        self.held.clear();
        self.operands.clear();
    }
}
