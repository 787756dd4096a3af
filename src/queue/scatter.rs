//! Scatter-to-CQE: copying a small message out of its CQE, to where the device would have put it.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use mlx5_hwdefs::{CqeFormat, CqeOpcode};

use super::retire::{Outstanding, ShadowRing};
use super::slot::{Metadata, SLOT_BYTES};
use super::table::{QpEntry, tail};
use super::{Poller, SlotFlags};
use crate::hw::{self, CqeRef};

impl Poller {
    /// Finds the QP of a CQE anywhere in the table, and copies out any data that is inside the CQE.
    /// For a success, returns the QP's entry and how a plain CQE would differ from the one that the
    /// entry expects.
    ///
    /// # Safety
    /// The CQE must be ready and unreleased.
    #[inline(never)]
    pub(super) unsafe fn locate_and_scatter(&self, cqe: CqeRef) -> Option<(&QpEntry, u64)> {
        let tail = cqe.tail();
        hw::from_device_barrier();
        let entry = self.table.get(tail.qpn())?;
        let diff = (tail::bits(tail) ^ self.phase ^ entry.expected) & !tail::FORMAT;
        let is_success =
            entry.is_sent(diff) || entry.is_received(diff) || entry.is_other_receive(diff);
        let is_placed = is_success
            && match tail.op_own.format() {
                CqeFormat::Plain => true,
                CqeFormat::Compressed => false,
                // SAFETY: passed on to the caller.
                _ => unsafe { self.scatter(entry, entry.fast_path(), cqe) },
            };
        is_placed.then_some((entry, diff))
    }

    /// Copies the data inside a CQE to the memory of its request. Returns whether the CQE can now
    /// be retired as a plain one.
    ///
    /// # Safety
    /// The CQE must be ready and unreleased, and be one of this QP.
    #[inline(always)]
    pub(super) unsafe fn scatter(
        &self,
        entry: &QpEntry,
        [sq, rq]: [ShadowRing<'_>; 2],
        cqe: CqeRef,
    ) -> bool {
        // SAFETY: passed on to the caller.
        let whole = unsafe { cqe.load() };
        let (opcode, counter) = (whole.op_own.opcode(), whole.wqe_counter.get());
        let offset = usize::from(counter) * SLOT_BYTES;
        let (request, len) = match opcode {
            CqeOpcode::REQ => match sq.send(offset).map(|request| (request, request.metadata())) {
                Some((request, sent)) if sent.operation.fills() => (request, sent.len),
                other => return other.is_some(),
            },
            CqeOpcode::RESP_WRITE_IMM => return true,
            _ => match rq.receive(offset).filter(|_| opcode.is_receive() && entry.holds(counter)) {
                Some(request) => (request, whole.byte_cnt.get()),
                None => return false,
            },
        };
        // SAFETY: passed on to the caller. The request is one that the device fills.
        unsafe {
            let data = self.ring.scattered(cqe, whole.op_own.format()).get(..len as usize);
            data.is_some_and(|data| request.scatter(data))
        }
    }
}

impl Outstanding<'_> {
    /// Copies data from a CQE to where the device would have put it. Returns whether the data fits.
    ///
    /// # Safety
    /// The device must have completed the request, which must be one that it fills.
    #[inline(always)]
    unsafe fn scatter(self, data: &[u8]) -> bool {
        let Metadata { len, flags, .. } = self.metadata();
        // SAFETY: passed on to the caller.
        if let Some(buffer) = unsafe { self.slot.buffer() } {
            return buffer.scatter(data);
        }
        if data.len() > len as usize || !self.queue.takes_scatter() {
            return false;
        }
        // SAFETY: the poster vouched that the targets stay writable until the request is retired.
        let copy = |part: &[u8], target: usize| unsafe {
            let target = ptr::with_exposed_provenance_mut(target);
            match flags.contains(SlotFlags::REGION) {
                true => hw::write_as_device(part, target),
                false => hw::copy_short(part, target),
            }
        };
        if !flags.contains(SlotFlags::LIST) {
            // SAFETY: a request that the device fills has a buffer, a list or a target.
            copy(data, unsafe { self.slot.target() });
            return true;
        }
        let request = if self.queue.is_srq() { self.index() as u64 } else { self.seq };
        self.queue.targets(request).iter().fold(data, |data, target| {
            let (part, rest) = data.split_at(data.len().min(target.len.load(Relaxed) as usize));
            if !part.is_empty() {
                copy(part, target.host.load(Relaxed));
            }
            rest
        });
        true
    }
}
