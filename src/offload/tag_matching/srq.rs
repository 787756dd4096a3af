//! The device's side of a tag matcher: the SRQ, its CQ, and the command QP that changes the tag
//! list.

#![allow(unsafe_code)]

use std::iter;

use mlx5_hwdefs::Opcode;

use super::list::List;
use super::matching::Matching;
use crate::cq::CompletionQueue;
use crate::device::Route;
use crate::error::{Operation, Result};
use crate::memory::{Access, Buffer, ProtectionDomain};
use crate::qp::{QpBuilder, QueuePair, Rc, Responder, SharedReceiveQueue};
use crate::queue::{Completion, TagCqe, Tracer, WqeTrace, Writer};

/// Only a 128-byte CQE can hold a matched message, since the message's header takes the CQE's own
/// 32 bytes.
const CQE_SIZE: usize = 128;

/// More requests than a QP will ever take.
const NEVER: u64 = 1 << 62;

pub(super) struct TagSrq {
    pub(super) tracer: Option<Tracer<WqeTrace>>,
    /// libmlx5 makes a command QP too, but does not export its ring.
    pub(super) command_qp: QueuePair<Rc>,
    attached: QpBuilder<Rc>,
    pub(super) srq: SharedReceiveQueue,
    pub(super) cq: CompletionQueue,
}

impl TagSrq {
    pub(super) fn new(pd: &ProtectionDomain, route: Route, tags: u16, depth: u16) -> Result<Self> {
        let operations = List::max_operations(tags.into());
        // A tag's entry is not reused until all its CQEs are polled, and a match has up to two.
        let entries = usize::from(depth) + operations + 2 * usize::from(tags);
        let cq = pd.device().cq_builder().cqe_size(CQE_SIZE).build(entries)?;
        let srq = pd.srq(&cq).depth(depth.into()).build_tag_matching(tags)?;
        let attached = pd.rc(&cq).srq(&srq).route(route).scatter_to_cqe(true).blueflame(false);
        let mut command_qp = attached
            .clone()
            .remote_access(Access::empty())
            .send_depth(operations)
            .max_inline(0)
            .build()?;
        command_qp.connect(&command_qp.address())?;
        // The tag-matching segment asks for the CQE, not the control segment.
        command_qp.writer().sq.set_signal_interval(NEVER);
        Ok(Self { tracer: None, command_qp, attached, srq, cq })
    }

    /// Makes a QP that takes a peer's messages.
    pub(super) fn matching_qp(&self) -> Result<Responder> {
        // The peer's software reads a rendezvous's data through this QP.
        self.attached.clone().remote_access(Access::REMOTE_READ).build_responder()
    }

    /// Posts the buffers and the list operations that are new.
    pub(super) fn post(&mut self, Matching { list, unposted, .. }: &mut Matching) {
        // The matcher has checked each buffer, and a full SRQ takes none from the iterator.
        let _ = self.srq.refill(iter::from_fn(|| Some((0, unposted.pop_front()?))));
        let mut posted = 0;
        while let Some(operation) = list.next_unposted() {
            let (segments, ds) = operation.encode(0, 0);
            let writer = self.command_qp.writer();
            let wqe = writer.start(Operation::Nop, Opcode::TAG_MATCHING, Writer::ANY, &[]);
            // The send queue holds every operation that can be outstanding, so it refuses one only
            // after the QP has failed, which polling has reported.
            // SAFETY: the list keeps a tag's buffer until the device is done with it.
            let result = unsafe { wqe.post_segments(segments[1..ds].iter().copied()) };
            posted += usize::from(result.is_ok());
        }
        self.command_qp.ring();
        // The tracer runs after the doorbell, so that its panic delays no operation.
        if let Some(tracer) = self.tracer.as_mut().filter(|_| posted != 0) {
            let wqes = self.command_qp.outstanding_wqes();
            wqes[wqes.len() - posted..].iter().for_each(tracer);
        }
    }

    pub(super) fn poll(&mut self) -> Option<TagCqe> {
        self.cq.poller.poll_tags(self.command_qp.qpn())
    }

    /// Takes back the buffers that are posted. Every matching QP must have been stopped.
    pub(super) fn flush(&mut self) -> impl Iterator<Item = Buffer> {
        self.srq.core.reservation.flush();
        iter::from_fn(|| self.cq.poll_one()).filter_map(Completion::into_buffer)
    }
}
