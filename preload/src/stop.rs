//! Resetting and destroying a queue whose CQs other threads may be polling.
//!
//! `ibv_destroy_qp` waits until the QP's events are acknowledged, and the thread that acknowledges
//! them may first poll, or destroy another QP. So these calls hold up as little as they can.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use mlx5_direct::ffi::{IBV_QPT_RC, IBV_QPT_UD};

use crate::context::lock;
use crate::cq::Cq;
use crate::qp::Qp;
use crate::scatter::RingCopy;
use crate::sharing::sharing;
use crate::table::Entry;

/// Runs a call in which libmlx5 removes CQEs from `cqs`, while no poll of ours reads them. A CQ that
/// has no queue of ours needs no such care, since its polls only call libmlx5's.
pub(crate) fn cleaning(cqs: &[Arc<Cq>], call: impl FnOnce() -> c_int) -> c_int {
    let (mixed, theirs): (Vec<_>, Vec<_>) = cqs.iter().partition(|cq| sharing().start_cleaning(cq));
    let _alone: Vec<_> = mixed
        .iter()
        .map(|cq| cq.cleaning.write().unwrap_or_else(PoisonError::into_inner))
        .collect();
    let set_left = |is_left| mixed.iter().for_each(|cq| cq.lock.with(|| cq.lock.set_left(is_left)));
    set_left(true);
    let status = call();
    set_left(false);
    for cq in theirs {
        // A poll that is under way may have seen a CQE before libmlx5 moved it.
        cq.lock.wait_for_holder();
        sharing().end_cleaning(cq);
    }
    status
}

/// Forgets a QP that has been destroyed. The CQEs of an exported CQ are not removed, so a poll may still
/// be reading the QP's state.
pub(crate) fn forget(qp: &Arc<Qp>) {
    sharing().remove(qp);
    if qp.entry() != Entry::NONE {
        qp.cqs.iter().for_each(|cq| cq.lock.with(|| {}));
    }
}

/// Keeps the WQEs that say where a CQE's data goes, since libmlx5 frees the rings before the CQEs are
/// removed. Returns `false` if there is no memory for that.
///
/// # Safety
/// The QP's object must be live, and the program must post no more to it.
pub(crate) unsafe fn copy_rings(qp: &Qp) -> bool {
    if qp.is_left() {
        return true;
    }
    // SAFETY: passed on to the caller.
    let qp_type = unsafe { (*qp.object).qp_type };
    // Only an RC QP gets replies in CQEs, and a UD QP gets no data in them at all.
    let sq = qp.queues.sq.iter().filter(|_| qp_type == IBV_QPT_RC);
    let rq = qp.queues.rq.iter().filter(|_| qp_type != IBV_QPT_UD);
    let rings = sq.map(|sq| sq.ring).chain(rq.map(|rq| rq.entries.ring));
    // SAFETY: passed on to the caller.
    let copies: Option<_> = rings.map(|ring| unsafe { RingCopy::new(ring) }).collect();
    copies.map(|copies| *lock(&qp.copies) = copies).is_some()
}

/// Runs a call that resets or destroys a QP, and removes the QP's CQEs if the call succeeds. The QP is
/// stopping until [`Sharing::resume`] or [`forget`].
///
/// libmlx5 would return an SRQ's WQEs to its own list, so the CQs are hidden from it if the QP's SRQ
/// is ours, or if the QP has no SRQ and is ours.
///
/// [`Sharing::resume`]: crate::sharing::Sharing::resume
pub(crate) fn stop(qp: &Arc<Qp>, call: impl FnOnce() -> c_int) -> c_int {
    let srq = qp.queues.srq.as_deref();
    let is_ours = {
        let mut sharing = sharing();
        sharing.notice_exports(qp);
        qp.is_stopping.store(true, Relaxed);
        sharing.publish(qp);
        srq.map_or(!qp.is_left(), |srq| !srq.lock.is_left())
    };
    if !is_ours {
        return cleaning(&qp.cqs, call);
    }
    let _no_cleaning: Vec<_> = qp.cqs.iter().map(|cq| cq.keep_from_cleaning()).collect();
    let are_ours: Vec<_> = qp.cqs.iter().map(|cq| cq.lock.with(|| sharing().hide(cq))).collect();
    let status = call();
    for (cq, is_ours) in qp.cqs.iter().zip(are_ours) {
        cq.lock.with(|| {
            if is_ours && status == 0 {
                // SAFETY: the lock is held. An SRQ that was left meanwhile has had no post.
                unsafe { cq.remove(qp.name, srq) };
            }
            if cq.extended.has_their_poll.get() {
                cq.extended.is_their_poll_stale.set(true);
            }
            sharing().reveal(cq);
        });
    }
    status
}
