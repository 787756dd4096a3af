//! The verbs that make, stop and resize queues. Each calls libmlx5's own.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mlx5_direct::ffi::*;

use crate::attach::Attached;
use crate::context::{Context, UNSHARED_PDS, lock, theirs};
use crate::qp::Qp;
use crate::report::Reason;
use crate::sharing::sharing;
use crate::srq::Srq;
use crate::state::{Made, count_as_left, cq_state, new_extended_cq, new_qp, srq_state};
use crate::stop::{cleaning, copy_rings, forget, stop};
use crate::wr;

/// Defines hooks. `context` is the [`Context`] of the first argument, which is a context or starts
/// with a pointer to one.
macro_rules! hooks {
    ($($(#[$doc:meta])* fn $name:ident($context:ident = $of:expr; $($argument:ident: $type:ty),+) -> $result:ty $body:block)+) => {$(
        $(#[$doc])*
        pub(crate) unsafe extern "C" fn $name($($argument: $type),+) -> $result {
            // SAFETY: the verb's preconditions hold, and a new object is not yet the program's.
            unsafe {
                let $context = Context::of($of);
                $body
            }
        }
    )+};
}

fn reason_of(qp_type: u32) -> Option<Reason> {
    match qp_type {
        IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD => None,
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => Some(Reason::Xrc),
        IBV_QPT_DRIVER => Some(Reason::Dc),
        _ => Some(Reason::RawPacket),
    }
}

/// # Safety
/// libmlx5 must just have made `object` from `attr`, or failed to.
unsafe fn made_qp(
    context: Arc<Context>,
    object: *mut ibv_qp,
    attr: &ibv_qp_init_attr,
    is_underlay: bool,
    is_rss: bool,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let Some(qpn) = object.as_ref().map(|qp| qp.qp_num) else { return };
        let reason = context
            .direct
            .err()
            .or(reason_of(attr.qp_type))
            .or(is_underlay.then_some(Reason::RawPacket));
        match reason {
            // These have neither a work queue nor a CQ.
            Some(reason) if is_rss || attr.qp_type == IBV_QPT_XRC_RECV => {
                count_as_left(qpn, reason)
            }
            _ => new_qp(
                context,
                object,
                reason.map_or(Ok(Made { cap: attr.cap, signals_all: attr.sq_sig_all != 0 }), Err),
                true,
            ),
        }
    }
}

/// # Safety
/// As for [`made_qp`].
pub(crate) unsafe fn made_extended_qp(
    context: Arc<Context>,
    object: *mut ibv_qp,
    attr: *const ibv_qp_init_attr_ex,
) {
    // SAFETY: passed on to the caller. The extended attributes start with the classic ones.
    unsafe {
        let has = |bit| (*attr).comp_mask & bit != 0;
        let is_underlay = has(IBV_QP_INIT_ATTR_CREATE_FLAGS)
            && (*attr).create_flags & IBV_QP_CREATE_SOURCE_QPN != 0;
        made_qp(context, object, &*attr.cast(), is_underlay, has(IBV_QP_INIT_ATTR_RX_HASH));
    }
}

/// Runs a call that takes a QP to `state`, and has our queues follow. A reset through verbs `empties`
/// them.
///
/// # Safety
/// `object` must be a live QP of `context`.
pub(crate) unsafe fn modifying(
    context: Arc<Context>,
    object: *mut ibv_qp,
    state: u32,
    empties: bool,
    call: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: passed on to the caller.
    let Some(qp) = &(unsafe { Qp::clone_of(object) }) else {
        let status = call();
        if status == 0 {
            // SAFETY: as above.
            unsafe { first_seen(context, object, state) };
        }
        return status;
    };
    // SAFETY: passed on to the caller.
    let call = || unsafe {
        let is_extended = (*qp.object.cast::<ibv_qp_ex>()).wr_start.is_some();
        if is_extended && matches!(state, IBV_QPS_RESET | IBV_QPS_RTS) {
            wr::reinstalling(qp, call)
        } else {
            call()
        }
    };
    let status = if empties { stop(qp, call) } else { call() };
    if status == 0 {
        qp.reached(state, empties);
    }
    if empties {
        sharing().resume(qp);
    }
    status
}

hooks! {
    fn create_qp(context = (*pd).context; pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        let object = theirs(context.ops.create_qp)(pd, attr);
        made_qp(context, object, &*attr, false, false);
        object
    }

    fn create_qp_ex(context = of; of: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
        let object = theirs(context.extension.create_qp_ex)(of, attr);
        made_extended_qp(context, object, attr);
        object
    }

    fn modify_qp(context = (*object).context; object: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
        let modify = || theirs(context.ops.modify_qp)(object, attr, mask);
        let Some(state) = (mask & IBV_QP_STATE != 0).then(|| (*attr).qp_state) else { return modify() };
        modifying(context.clone(), object, state, state == IBV_QPS_RESET, modify)
    }

    fn destroy_qp(context = (*object).context; object: *mut ibv_qp) -> c_int {
        let destroy = || theirs(context.ops.destroy_qp)(object);
        let Some(qp) = Qp::clone_of(object) else { return destroy() };
        if !copy_rings(&qp) {
            return libc::ENOMEM;
        }
        let status = stop(&qp, destroy);
        if status == 0 {
            forget(&qp);
            qp.detach();
        } else {
            sharing().resume(&qp);
        }
        status
    }

    fn create_cq_ex(context = of; of: *mut ibv_context, attr: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex {
        let object = theirs(context.extension.create_cq_ex)(of, attr);
        if !object.is_null() {
            new_extended_cq(context, object, &*attr);
        }
        object
    }

    fn resize_cq(context = (*object).context; object: *mut ibv_cq, entries: c_int) -> c_int {
        let resize = || theirs(context.ops.resize_cq)(object, entries);
        let Some(cq) = cq_state(object) else { return resize() };
        let _no_cleaning = cq.keep_from_cleaning();
        cq.lock.with(|| {
            let status = resize();
            if status == 0 {
                let _sharing = sharing();
                cq.resized(object);
            }
            status
        })
    }

    fn destroy_cq(context = (*object).context; object: *mut ibv_cq) -> c_int {
        let cq = sharing().claim(object);
        let status = theirs(context.ops.destroy_cq)(object);
        if let Some(cq) = cq.filter(|_| status == 0) {
            sharing().forget(&cq);
            cq.detach();
        }
        status
    }

    fn create_srq_ex(context = of; of: *mut ibv_context, attr: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq {
        let object = theirs(context.extension.create_srq_ex)(of, attr);
        if !object.is_null() && (*attr).comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && (*attr).srq_type != IBV_SRQT_BASIC {
            let srq = srq_state(object, Some(if (*attr).srq_type == IBV_SRQT_TM { Reason::TagMatching } else { Reason::Xrc }));
            if (*attr).comp_mask & IBV_SRQ_INIT_ATTR_CQ != 0 && let Some(cq) = cq_state((*attr).cq) {
                let mut sharing = sharing();
                sharing.leave_cq(&cq, Reason::Shares);
                sharing.srq_cqs.insert(Arc::as_ptr(&srq).addr(), cq);
            }
        }
        object
    }

    /// A tag-matching SRQ has a QP of its own, whose CQEs libmlx5 removes.
    fn destroy_srq(context = (*object).context; object: *mut ibv_srq) -> c_int {
        let destroy = || theirs(context.ops.destroy_srq)(object);
        let Some(srq) = Srq::clone_of(object) else { return destroy() };
        let cq = sharing().srq_cqs.get(&Arc::as_ptr(&srq).addr()).cloned();
        let status = cleaning(cq.as_slice(), destroy);
        if status == 0 {
            sharing().forget(&srq);
            srq.detach();
        }
        status
    }

    fn create_wq(context = of; of: *mut ibv_context, attr: *mut c_void) -> *mut ibv_wq {
        let object = theirs(context.extension.create_wq)(of, attr);
        if let Some(cq) = object.as_ref().and_then(|wq| cq_state(wq.cq)) {
            sharing().leave_cq(&cq, Reason::Shares);
        }
        object
    }

    fn modify_wq(context = (*object).context; object: *mut ibv_wq, attr: *mut c_void) -> c_int {
        cleaning(cq_state((*object).cq).as_slice(), || theirs(context.extension.modify_wq)(object, attr))
    }

    fn destroy_wq(context = (*object).context; object: *mut ibv_wq) -> c_int {
        cleaning(cq_state((*object).cq).as_slice(), || theirs(context.extension.destroy_wq)(object))
    }

    fn alloc_parent_domain(context = of; of: *mut ibv_context, attr: *mut ibv_parent_domain_init_attr) -> *mut ibv_pd {
        let pd = theirs(context.extension.alloc_parent_domain)(of, attr);
        if !pd.is_null() && !(*attr).td.is_null() {
            lock(&UNSHARED_PDS).insert(pd.addr());
        }
        pd
    }

    fn dealloc_pd(context = (*pd).context; pd: *mut ibv_pd) -> c_int {
        // The address may be in use again as soon as the domain is gone.
        let was_unshared = lock(&UNSHARED_PDS).remove(&pd.addr());
        let status = theirs(context.ops.dealloc_pd)(pd);
        if status != 0 && was_unshared {
            lock(&UNSHARED_PDS).insert(pd.addr());
        }
        status
    }

    fn alloc_null_mr(context = (*pd).context; pd: *mut ibv_pd) -> *mut ibv_mr {
        let mr = theirs(context.extension.alloc_null_mr)(pd);
        if let (Some(mr), Ok(direct)) = (mr.as_ref(), context.direct) {
            direct.device.null_lkey.store(mr.lkey, Relaxed);
        }
        mr
    }
}

/// Records a QP that `mlx5dv_create_qp` made and that was not taken, as it reaches `state`.
///
/// # Safety
/// `object` must be a live QP with no state.
unsafe fn first_seen(context: Arc<Context>, object: *mut ibv_qp, state: u32) {
    // SAFETY: passed on to the caller.
    unsafe {
        let qp_type = (*object).qp_type;
        // A DC target has no register, and no number until it is ready to receive. A DC initiator
        // that libmlx5 posts to has the extended interface.
        let rings = qp_type != IBV_QPT_DRIVER || (*object.cast::<ibv_qp_ex>()).wr_start.is_some();
        let is_usable = state == if rings { IBV_QPS_INIT } else { IBV_QPS_RTR };
        if is_usable && qp_type != IBV_QPT_XRC_RECV && context.facts((*object).context).is_ok() {
            new_qp(context, object, Err(reason_of(qp_type).unwrap_or(Reason::MadeByMlx5dv)), rings);
        }
    }
}
