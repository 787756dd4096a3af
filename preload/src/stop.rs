//! Resetting and destroying a queue whose CQs other threads may be polling.
//!
//! `ibv_destroy_qp` waits until the QP's events are acknowledged, and the thread that acknowledges
//! them may first poll, or destroy another QP. So these calls hold up as little as they can.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use crate::context::lock;
use crate::cq::{Cq, Queues};
use crate::qp::Qp;
use crate::scatter::RingCopy;
use crate::sharing::sharing;
use crate::table::Entry;

/// Runs a call in which libmlx5 removes CQEs from `cqs`, while no poll of ours reads them. A CQ that
/// has no queue of ours needs no such care, since its polls only call libmlx5's.
pub(crate) fn cleaning(cqs: &[Arc<Cq>], call: impl FnOnce() -> c_int) -> c_int {
    let cqs: Vec<_> = cqs.iter().filter(|cq| cq.has_ours()).collect();
    let _alone: Vec<_> =
        cqs.iter().map(|cq| cq.cleaning.write().unwrap_or_else(PoisonError::into_inner)).collect();
    let set_left = |is_left| cqs.iter().for_each(|cq| cq.lock.with(|| cq.lock.set_left(is_left)));
    set_left(true);
    let status = call();
    set_left(false);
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

/// Runs a call that resets a QP, or that `frees` it, and removes the QP's CQEs if the call succeeds.
/// The QP is stopping until [`Sharing::resume`] or [`forget`].
///
/// libmlx5 would return an SRQ's WQEs to its own list, so the CQs are hidden from it if any of the
/// QP's queues is ours.
///
/// [`Sharing::resume`]: crate::sharing::Sharing::resume
pub(crate) fn stop(qp: &Arc<Qp>, frees: bool, call: impl FnOnce() -> c_int) -> c_int {
    let Queues { sq, rq, srq } = &qp.queues;
    let srq = srq.as_deref();
    let sq = sq.as_ref().filter(|sq| frees && !sq.is_unused());
    let rq = rq.as_ref().filter(|rq| frees && !rq.is_unused());
    let rings = sq.map(|sq| sq.ring).into_iter().chain(rq.map(|rq| rq.entries.ring));
    // SAFETY: the QP is not yet destroyed, and the program posts no more to it.
    let copies = rings.map(|ring| unsafe { RingCopy::new(ring) });
    let Some(copies) = copies.collect() else { return libc::ENOMEM };
    *lock(&qp.copies) = copies;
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
            sharing().reveal(cq);
        });
    }
    status
}
