//! What a success does to its queue, whether it came as a CQE, a mini CQE or a work completion.

#![allow(unsafe_code)]

use mlx5_hwdefs::{Cqe, CqeOpcode};

use super::retire::Outstanding;
use super::slot::SLOT_BYTES;
use super::table::{Entry, Kind};
use super::{Completion, Poller};
use crate::hw::CqeRef;

/// A success, and the QP that it is of.
#[derive(Clone, Copy)]
pub(super) struct Found<'p> {
    pub(super) entry: &'p Entry,
    pub(super) kind: Kind,
    /// The WQE counter times [`SLOT_BYTES`], plus anything below that or far above.
    pub(super) offset: usize,
    /// It means something only for a receive.
    pub(super) bytes: u32,
}

impl Found<'_> {
    /// # Safety
    /// The success must come from the device.
    #[inline(always)]
    unsafe fn received(
        self,
        queue: Outstanding<'_>,
        is_write: bool,
        cqe: impl Fn() -> Cqe,
    ) -> Option<Completion> {
        let Self { entry, offset, bytes, .. } = self;
        let len = bytes.checked_sub(entry.grh_bytes)?;
        let (placed, grh_bytes) = if is_write { (0, 0) } else { (bytes, entry.grh_bytes) };
        // SAFETY: passed on to the caller.
        let (id, buffer) = unsafe { queue.receive(offset)?.received(placed, grh_bytes) }?;
        Some(Completion::received(id, entry.qpn, len, is_write, (cqe(), entry.carrier), buffer))
    }
}

/// What retiring for a CQE came to.
pub(super) enum Step<V = Completion> {
    Consumed(V),
    /// It is consumed, and only freed slots.
    Hidden,
    /// It retired a request before its own, and must be looked at again.
    Earlier(V),
    /// Nothing has changed.
    Unresolved,
}

impl Poller {
    /// Copies the data inside a CQE to the memory of its request. Gives whether it did.
    ///
    /// # Safety
    /// The CQE must be ready and unreleased, and be one of this QP.
    #[inline(always)]
    pub(super) unsafe fn scatter(
        &self,
        entry: &Entry,
        [sq, rq]: [Outstanding<'_>; 2],
        cqe: CqeRef,
    ) -> bool {
        // SAFETY: passed on to the caller.
        let whole = unsafe { cqe.load() };
        let (opcode, counter) = (whole.op_own.opcode(), whole.wqe_counter.get());
        let offset = usize::from(counter) * SLOT_BYTES;
        let (named, len) = match opcode {
            CqeOpcode::REQ => match sq.send(offset).map(|named| (named, named.metadata())) {
                Some((named, request)) if request.operation.fills() => (named, request.len),
                other => return other.is_some(),
            },
            CqeOpcode::RESP_WRITE_IMM => return true,
            _ => match rq.receive(offset).filter(|_| opcode.is_receive() && entry.holds(counter)) {
                Some(named) => (named, whole.byte_cnt.get()),
                None => return false,
            },
        };
        // SAFETY: passed on to the caller. The request is one that the device fills.
        unsafe {
            let data = self.ring.scattered(cqe, whole.op_own.format()).get(..len as usize);
            data.is_some_and(|data| named.scatter(data))
        }
    }

    /// Retires the request that a success names, or first an earlier one that must give a completion.
    /// `cqe` is called late, so that few values are live. `queue` chooses the QP's queue for a kind.
    ///
    /// # Safety
    /// The success must come from the device.
    #[inline(always)]
    pub(super) unsafe fn retire<'p>(
        &self,
        found: Found<'p>,
        cqe: impl Fn() -> Cqe,
        queue: impl Fn(&'p Entry, Kind) -> Outstanding<'p>,
    ) -> Step {
        let Found { entry, kind, offset, .. } = found;
        match kind {
            // SAFETY: passed on to the caller.
            Kind::Received => match unsafe { found.received(queue(entry, kind), false, cqe) } {
                Some(completion) => Step::Consumed(completion),
                None => Step::Unresolved,
            },
            Kind::OtherReceive => {
                let is_write = cqe().op_own.opcode() == CqeOpcode::RESP_WRITE_IMM;
                // SAFETY: passed on to the caller.
                let received = unsafe { found.received(queue(entry, kind), is_write, cqe) };
                let Some(completion) = received else { return Step::Unresolved };
                self.add_credits(u64::from(entry.lacks_credits).wrapping_neg());
                Step::Consumed(completion)
            }
            Kind::Sent => {
                let Some(named) = queue(entry, kind).send(offset) else { return Step::Unresolved };
                if !named.is_oldest() {
                    // Those before it succeeded, or the device would have written a CQE for them.
                    if let Some(earlier) = named.earlier() {
                        self.add_credits(earlier.skipped() + 1);
                        // SAFETY: a send queue runs in order, and nothing before this gives a completion.
                        return Step::Earlier(unsafe { earlier.sent(entry.number()) });
                    }
                    self.add_credits(named.skipped());
                }
                // SAFETY: as above.
                match unsafe { named.sent_unless_quiet(entry.number()) } {
                    Some(completion) => Step::Consumed(completion),
                    None => Step::Hidden,
                }
            }
        }
    }
}
