//! What queues and CQs have counted.

use std::ffi::c_int;

use mlx5_direct::{CqCounters, QueueCounters};

use crate::arguments::required;
use crate::cq::mlx5d_cq;
use crate::qp::{any, mlx5d_qp, recv_counters, send_half_ref};
use crate::recv::mlx5d_srq;
use crate::revision::{growing, query};

/// The counters of a send queue, a receive queue or an SRQ. A reset keeps them. They include
/// the hidden requests of mlx5d_qp_drain and mlx5d_qp_signal_tail.
#[repr(C)]
pub struct mlx5d_queue_counters {
    /// The requests that were accepted.
    pub posted: u64,
    /// The requests that polling has retired, with or without an error.
    pub completed: u64,
    /// The requests that failed for a cause of their own.
    pub failed: u64,
    /// The requests that were flushed.
    pub flushed: u64,
    /// The doorbells, or for receives the updates of the doorbell record.
    pub doorbells: u64,
}

growing!(counters: mlx5d_queue_counters = 40);

impl From<QueueCounters> for mlx5d_queue_counters {
    fn from(counters: QueueCounters) -> Self {
        let QueueCounters { posted, completed, failed, flushed, doorbells, .. } = counters;
        Self { posted, completed, failed, flushed, doorbells }
    }
}

/// The counters of a CQ.
#[repr(C)]
pub struct mlx5d_poll_counters {
    /// The CQEs that were consumed.
    pub cqes: u64,
    /// CQEs that matched no outstanding request, and were dropped. A healthy device writes none.
    pub strays: u64,
    /// The completion events that the channel has read for this CQ.
    pub events: u64,
    /// On verbs, the calls to `ibv_poll_cq` that failed.
    pub poll_errors: u64,
}

growing!(counters: mlx5d_poll_counters = 32);

/// Fills `counters`, whose `sizeof` is `size`, from the send queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_send_counters(
    qp: *const mlx5d_qp,
    counters: *mut mlx5d_queue_counters,
    size: usize,
) -> c_int {
    // SAFETY: this thread has the send half, and `size` bytes there.
    unsafe {
        query(counters, size, || Ok(any!(send_half_ref(qp)?, qp => qp.send_counters()).into()))
    }
}

/// As mlx5d_qp_send_counters, from the receive queue. A QP that has none returns zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_recv_counters(
    qp: *const mlx5d_qp,
    counters: *mut mlx5d_queue_counters,
    size: usize,
) -> c_int {
    // SAFETY: this thread has the receive half, and `size` bytes there.
    unsafe { query(counters, size, || Ok(recv_counters(qp)?.into())) }
}

/// As mlx5d_qp_send_counters, from an SRQ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_srq_counters(
    srq: Option<&mlx5d_srq>,
    counters: *mut mlx5d_queue_counters,
    size: usize,
) -> c_int {
    // SAFETY: the caller has `size` bytes there.
    unsafe { query(counters, size, || Ok(required(srq, "srq")?.0.counters().into())) }
}

/// Fills `counters`, whose `sizeof` is `size`. It may not run beside a poll of this CQ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_counters(
    cq: Option<&mlx5d_cq>,
    counters: *mut mlx5d_poll_counters,
    size: usize,
) -> c_int {
    let get = || {
        let CqCounters { cqes, strays, events, poll_errors, .. } =
            required(cq, "cq")?.queue.counters();
        Ok(mlx5d_poll_counters { cqes, strays, events, poll_errors })
    };
    // SAFETY: the caller has `size` bytes there.
    unsafe { query(counters, size, get) }
}
