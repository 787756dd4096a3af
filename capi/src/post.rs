//! The calls that post send requests.
//!
//! The functions beneath them are `extern "C"` too, so that they cannot unwind and are reached by a
//! jump. Each has the safety contract of `mlx5d_qp_post`.

use std::ffi::c_int;
use std::ptr;

use mlx5_direct::QueuePair;

use crate::arguments::{array, required};
use crate::error::{Code, counting, status};
use crate::qp::{any, mlx5d_qp, send_half, send_half_ref};
use crate::request::{self, Opcodes};
use crate::send::mlx5d_send;

/// Writes `count` requests into the send queue, all or none. They leave with the next ring. A batch
/// of at most half the queue's depth succeeds once you have polled.
///
/// The requests, their lists and inline data may be reused on return. Other memory is the device's
/// until that request, or a later one of the QP, has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_post(
    qp: *mut mlx5d_qp,
    sends: *const mlx5d_send,
    count: usize,
) -> c_int {
    // SAFETY: the caller keeps the rules above.
    unsafe { dispatch::<false>(qp, sends, count) }
}

/// Hands the device every request posted since the last ring, with one doorbell.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_ring(qp: *mut mlx5d_qp) -> c_int {
    // SAFETY: this thread has the send half.
    status(|| unsafe { send_half(qp) }.map(|qp| any!(qp, qp => qp.ring())))
}

/// Posts, and if that succeeds rings, in one call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_post_ring(
    qp: *mut mlx5d_qp,
    sends: *const mlx5d_send,
    count: usize,
) -> c_int {
    // SAFETY: the caller keeps the rules of `mlx5d_qp_post`.
    unsafe { dispatch::<true>(qp, sends, count) }
}

/// Returns the number of send requests that the QP has room for now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_send_free(qp: *const mlx5d_qp) -> c_int {
    // SAFETY: this thread has the send half.
    counting(|| Ok(any!(unsafe { send_half_ref(qp) }?, qp => qp.send_free())))
}

#[inline(always)]
unsafe fn dispatch<const RING: bool>(
    qp: *mut mlx5d_qp,
    sends: *const mlx5d_send,
    count: usize,
) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe {
        let Some(qp) = (!qp.is_null()).then(|| &mut (*qp).send) else { return refuse_null() };
        if count != 1 {
            return any!(qp, qp => post_chain(qp, sends, count, RING));
        }
        // A single request needs no chain to be all or none.
        any!(qp, qp => post_one::<_, RING>(qp, sends))
    }
}

#[cold]
#[inline(never)]
extern "C" fn refuse_null() -> c_int {
    status(|| required(None, "qp"))
}

#[inline(never)]
unsafe extern "C" fn post_one<T: Opcodes, const RING: bool>(
    qp: &mut QueuePair<T>,
    send: *const mlx5d_send,
) -> c_int {
    status(|| {
        // SAFETY: passed on to the caller.
        unsafe { request::post(qp, required(send.as_ref(), "sends")?) }?;
        if RING {
            qp.ring();
        }
        Ok(())
    })
}

#[inline(never)]
unsafe extern "C" fn post_chain<T: Opcodes>(
    qp: &mut QueuePair<T>,
    first: *const mlx5d_send,
    count: usize,
    ring: bool,
) -> c_int {
    status(|| {
        // SAFETY: passed on to the caller.
        let sends = unsafe { array(first, count, "sends") }?;
        qp.try_chain(
            #[inline(always)]
            |chain| {
                for send in sends {
                    // SAFETY: passed on to the caller. The request is one of those from `first`.
                    unsafe {
                        request::post(chain, send).map_err(|code| {
                            code.at(ptr::from_ref(send).offset_from_unsigned(first))
                        })?;
                    }
                }
                Ok::<_, Code>(())
            },
        )?;
        if ring {
            qp.ring();
        }
        Ok(())
    })
}
