//! Receives, and shared receive queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use mlx5_direct::{PostError, Sge, SharedReceiveQueue, SrqBuilder};

use crate::arguments::{array, create, destroy, raw, required};
use crate::cq::mlx5d_cq;
use crate::error::{Result, counting, status};
use crate::memory::{mlx5d_pd, mlx5d_sge};
use crate::options::apply;
use crate::qp::{mlx5d_qp, recv_half};
use crate::revision::{self, growing};
use crate::verbs::ibv_srq;

/// A shared receive queue (`ibv_srq`). Its receives complete in any order, all in one CQ.
pub struct mlx5d_srq(pub(crate) SharedReceiveQueue);

/// The settings of an SRQ.
#[repr(C)]
pub struct mlx5d_srq_options {
    /// Set by mlx5d_options_init.
    pub size: u32,
    /// The receives that the SRQ can hold. Default 128.
    pub depth: u32,
    /// The longest list of a receive. Default 1.
    pub sges: u32,
}

growing!(options: mlx5d_srq_options = 12);

/// One receive of a refill.
#[repr(C)]
pub struct mlx5d_recv {
    /// Returned in the request's completion.
    pub wr_id: u64,
    /// Where the message goes. It may be empty.
    pub data: mlx5d_sge,
}

/// Checks all the entries first, since the driver keeps those before one that it refuses.
///
/// # Safety
/// As for [`array()`].
#[inline(always)]
unsafe fn entries(
    recvs: *const mlx5d_recv,
    count: usize,
) -> Result<impl Iterator<Item = (u64, Sge)>> {
    // SAFETY: passed on to the caller.
    let recvs = unsafe { array(recvs, count, "recvs") }?;
    let (lengths, max) = (recvs.iter().map(|recv| recv.data.length), i32::MAX as u32);
    if lengths.clone().fold(0, |bits, len| bits | len) > max {
        let len = lengths.max().unwrap_or(0).into();
        return Err(PostError::MessageTooLong { len, max }.into());
    }
    Ok(recvs.iter().map(|recv| (recv.wr_id, recv.data.sge())))
}

/// Posts one receive into a list of `num_sge` ranges, which may be 0. It takes effect at once, and
/// the memory is the device's until the completion has been polled. A datagram's payload starts at
/// byte 40, after room for its GRH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_receive(
    qp: *mut mlx5d_qp,
    wr_id: u64,
    sg_list: *const mlx5d_sge,
    num_sge: usize,
) -> c_int {
    // SAFETY: this thread has the receive half and the list, and gives up the list's memory.
    status(|| unsafe {
        let list = mlx5d_sge::list(array(sg_list, num_sge, "sg_list")?);
        Ok(recv_half(qp)?.receive_raw(wr_id, list)?)
    })
}

/// Posts as many of `count` receives as there is room for, from the first on and as one batch, and
/// returns their number. On an error it has posted none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_refill(
    qp: *mut mlx5d_qp,
    recvs: *const mlx5d_recv,
    count: usize,
) -> c_int {
    // SAFETY: this thread has the receive half and the receives, and gives up their memory.
    counting(|| unsafe {
        let entries = entries(recvs, count)?;
        Ok(recv_half(qp)?.refill_raw(entries)?)
    })
}

/// # Safety
/// `cq` must be null or live, and the options as large as they say.
unsafe fn builder(
    pd: Option<&mlx5d_pd>,
    cq: *const mlx5d_cq,
    options: *const mlx5d_srq_options,
) -> Result<SrqBuilder> {
    // SAFETY: passed on to the caller.
    let (cq, options) = unsafe { (mlx5d_cq::shared(cq), revision::read(options)?) };
    Ok(apply!(required(pd, "pd")?.0.srq(&required(cq, "cq")?.handle), options; depth sges))
}

/// Makes an SRQ. The receives of all its QPs complete in `cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_srq_create(
    pd: Option<&mlx5d_pd>,
    cq: *const mlx5d_cq,
    options: *const mlx5d_srq_options,
    out: Option<&mut MaybeUninit<*mut mlx5d_srq>>,
) -> c_int {
    // SAFETY: the handle is null or live, and the options as large as they say.
    create(out, || Ok(mlx5d_srq(unsafe { builder(pd, cq, options) }?.build()?)))
}

/// Adopts a shared receive queue of this PD that was never posted to. Its limits are the options', or
/// its own where those are smaller. From now on only this library's QPs may use it, and afterwards
/// it can only be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_srq_adopt(
    ibv_srq: Option<NonNull<ibv_srq>>,
    pd: Option<&mlx5d_pd>,
    cq: *const mlx5d_cq,
    options: *const mlx5d_srq_options,
    out: Option<&mut MaybeUninit<*mut mlx5d_srq>>,
) -> c_int {
    create(out, || {
        let srq = required(ibv_srq, "ibv_srq")?.cast();
        // SAFETY: as in `mlx5d_srq_create`, and the rules of adoption are the driver's.
        Ok(mlx5d_srq(unsafe { builder(pd, cq, options)?.adopt(srq) }?))
    })
}

/// Destroys the handle. Its receives are flushed once all its QPs have been destroyed too.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_srq_destroy(srq: Option<Box<mlx5d_srq>>) {
    destroy(srq);
}

/// Returns the `ibv_srq`. Never post to it through verbs.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_srq_raw(srq: Option<&mlx5d_srq>) -> *mut ibv_srq {
    raw(srq, |srq| srq.0.as_raw())
}

/// As mlx5d_qp_receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_srq_receive(
    srq: Option<&mut mlx5d_srq>,
    wr_id: u64,
    sg_list: *const mlx5d_sge,
    num_sge: usize,
) -> c_int {
    // SAFETY: the caller has the list there, and gives up its memory.
    status(|| unsafe {
        let list = mlx5d_sge::list(array(sg_list, num_sge, "sg_list")?);
        Ok(required(srq, "srq")?.0.receive_raw(wr_id, list)?)
    })
}

/// As mlx5d_qp_refill.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_srq_refill(
    srq: Option<&mut mlx5d_srq>,
    recvs: *const mlx5d_recv,
    count: usize,
) -> c_int {
    // SAFETY: the caller has the receives there, and gives up their memory.
    counting(|| unsafe { Ok(required(srq, "srq")?.0.refill_raw(entries(recvs, count)?)?) })
}
