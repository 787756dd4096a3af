//! Making our state for an object of libmlx5.
//!
//! libibverbs initialises the mutex of a CQ or an SRQ after the provider has made the object, so
//! their state is attached at their first use.

use std::sync::{Arc, Mutex};
use std::thread::yield_now;
use std::time::{Duration, Instant};

use mlx5_direct::ffi::*;

use crate::attach::Attached;
use crate::context::{Context, lock, refuse_variables};
use crate::cq::{Cq, Name, Queues};
use crate::layout::user_index;
use crate::lock::Lock;
use crate::qp::{Batch, Qp};
use crate::report::{self, Reason};
use crate::rq::Rq;
use crate::sharing::sharing;
use crate::sq::{Doorbell, Sq};
use crate::srq::{List, Srq};
use crate::{poll_ex, wr};

/// How long a new QP waits for another thread's destruction of a queue, which may itself be waiting
/// for this thread.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// Returns `None` if all of the CQ's device is left to libmlx5.
///
/// # Safety
/// `object` must be a live CQ of a context that has our hooks.
pub(crate) unsafe fn cq_state(object: *mut ibv_cq) -> Option<Arc<Cq>> {
    // SAFETY: passed on to the caller.
    unsafe {
        if let Some(cq) = Cq::clone_of(object) {
            return Some(cq);
        }
        let mut sharing = sharing();
        sharing.claim(object).or_else(|| {
            let cq =
                Arc::new(Cq::new(Context::of((*object).context), object, &Default::default())?);
            cq.attach(object);
            // This CQ has passed our hooks, so a thread may be in libmlx5's poll without our lock.
            if cq.extended.ops.start_poll.is_some() {
                poll_ex::install(object.cast(), &cq);
                sharing.leave_cq(&cq, Reason::MadeByMlx5dv);
            }
            Some(cq)
        })
    }
}

/// # Safety
/// libmlx5 must just have made `object` from `attr`.
pub(crate) unsafe fn new_extended_cq(
    context: Arc<Context>,
    object: *mut ibv_cq_ex,
    attr: &ibv_cq_init_attr_ex,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        if let Some(cq) = Cq::new(context, object.cast(), attr) {
            poll_ex::install(object, &cq);
            sharing().new_cqs.insert(object.addr(), Arc::new(cq));
        }
    }
}

/// `reason` has a new SRQ left to libmlx5.
///
/// # Safety
/// `object` must be a live SRQ of a context that has our hooks.
pub(crate) unsafe fn srq_state(object: *mut ibv_srq, reason: Option<Reason>) -> Arc<Srq> {
    let mut sharing = sharing();
    // SAFETY: passed on to the caller. Every post makes the state first.
    unsafe {
        Srq::clone_of(object).unwrap_or_else(|| {
            let context = Context::of((*object).context);
            let direct = context.facts((*object).context).map(|(direct, _)| direct);
            let list = reason.map_or(direct, Err).and_then(|direct| {
                refuse_variables(&["MLX5_SRQ_SIGNATURE"])?;
                List::new(&direct, object)
            });
            let (reason, is_shared) = (
                list.as_ref().err().copied(),
                direct.is_ok_and(|direct| direct.is_shared((*object).pd)),
            );
            let srq = Arc::new(Srq::new(list.ok(), &context.ops, is_shared));
            srq.attach(object);
            if let Some(reason) = reason {
                sharing.leave_srq(&srq, reason);
            }
            srq
        })
    }
}

/// What a QP that can be taken was made with.
#[derive(Clone, Copy)]
pub(crate) struct Made {
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signals_all: bool,
}

pub(crate) fn count_as_left(qpn: u32, reason: Reason) {
    report::made_qp();
    report::left_qp(qpn, reason);
}

/// Takes a QP's work queues, unless there is a reason to leave them.
///
/// # Safety
/// `object` must be a live QP that has had no post and has no state. It must have a doorbell
/// register if `rings` is set.
pub(crate) unsafe fn new_qp(
    context: Arc<Context>,
    object: *mut ibv_qp,
    made: Result<Made, Reason>,
    rings: bool,
) {
    // SAFETY: passed on to the caller. libmlx5 gives every QP the room of an extended one.
    unsafe {
        let qp = *object;
        let (direct, facts) = match context.facts(qp.context) {
            Ok(found) => found,
            Err(reason) => return count_as_left(qp.qp_num, reason),
        };
        let Some(uidx) = user_index(object) else {
            return count_as_left(qp.qp_num, Reason::UnknownLayout);
        };
        let mut cqs: Vec<_> = [qp.send_cq, qp.recv_cq]
            .into_iter()
            .filter(|cq| !cq.is_null())
            .map(|cq| cq_state(cq))
            .collect();
        let made = made.and_then(|made| {
            cqs.iter().all(Option::is_some).then_some(made).ok_or(Reason::UnknownLayout)
        });
        let mut cqs: Vec<_> = cqs.drain(..).flatten().collect();
        cqs.sort_by_key(Arc::as_ptr);
        cqs.dedup_by_key(|cq| Arc::as_ptr(cq));

        let (mut export, is_shared) = (mlx5dv_qp::default(), direct.is_shared(qp.pd));
        let mut exported = mlx5dv_obj { qp_in: object, qp_out: &mut export, ..Default::default() };
        let is_exported = rings && (direct.mlx5.mlx5dv_init_obj)(&mut exported, MLX5DV_OBJ_QP) == 0;
        let doorbell =
            is_exported.then(|| Doorbell::new(&export, direct.settings, is_shared)).flatten();
        if let Some(doorbell) = &doorbell {
            lock(&context.registers).insert(export.bf_reg.addr(), doorbell.lock.clone());
        }
        let queues = made.and_then(|Made { cap, signals_all }| {
            refuse_variables(&["MLX5_QP_SIGNATURE"])?;
            doorbell.as_ref().ok_or(Reason::UnknownLayout)?;
            let sq =
                (export.sq_wqe_cnt != 0).then(|| Sq::new(&qp, &export, cap, signals_all, facts));
            let rq = (export.rq_wqe_cnt != 0).then(|| Rq::new(&export, cap.max_recv_wr));
            Ok((sq.transpose()?, rq.transpose()?))
        });
        let reason = queues.as_ref().err().copied();
        let (sq, rq) = queues.unwrap_or_default();
        let [send_lock, recv_lock] = [sq.is_none(), rq.is_none()].map(|is_left| {
            let lock = Lock::new(is_shared);
            lock.set_left(is_left);
            lock
        });
        let state = Arc::new(Qp {
            send_lock,
            doorbell,
            batch: Batch::default(),
            queues: Queues { sq, rq, srq: (!qp.srq.is_null()).then(|| srq_state(qp.srq, None)) },
            recv_lock,
            object,
            name: Name { uidx, qpn: qp.qp_num },
            cqs,
            their_wr: None.into(),
            is_shared,
            is_reported: false.into(),
            is_stopping: false.into(),
            copies: Mutex::default(),
            direct,
            context,
        });
        if reason.is_none() {
            state.reached(IBV_QPS_RESET, false);
        }
        state.attach(object);
        if (*object.cast::<ibv_qp_ex>()).wr_start.is_some() {
            wr::install(&state);
        }
        let start = Instant::now();
        let is_late = || start.elapsed() >= STOP_LIMIT;
        while sharing().has_namesake(&state) && !is_late() {
            yield_now();
        }
        sharing().add(&state, reason);
        while !state.cqs.iter().all(|cq| sharing().admit(cq, is_late())) {
            yield_now();
        }
    }
}
