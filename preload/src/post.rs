//! `ibv_post_send`, `ibv_bind_mw`, `ibv_post_recv` and `ibv_post_srq_recv`.
//!
//! Each verb has a loop for the usual requests. Whatever that loop does not take goes to a second
//! function, which makes libmlx5's checks in libmlx5's order.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use mlx5_direct::ffi::*;
use mlx5_hwdefs::{Be32, CtrlFlags, DS_BYTES, WQEBB_BYTES};

use crate::attach::Attached;
use crate::context::{Context, theirs};
use crate::lock::cold;
use crate::qp::Qp;
use crate::sq::{Header, Producer, Sq, Wqe};
use crate::srq::Srq;
use crate::state::srq_state;
use crate::umr::Bind;

/// The length of an atomic's operand, whatever its SGE says.
const ATOMIC_BYTES: u32 = 8;

/// Writes the segments of a request up to its data.
///
/// # Safety
/// `wr` must be valid for a request with this header.
#[inline(always)]
unsafe fn write_header(sq: &Sq, wqe: &mut Wqe, wr: &ibv_send_wr, header: Header) {
    // SAFETY: the header says which member of the union the request has.
    unsafe {
        match header {
            Header::None | Header::Rare => {}
            Header::Remote => wqe.push_remote(wr.wr.rdma.remote_addr, wr.wr.rdma.rkey),
            Header::Datagram => {
                sq.write_av(wqe, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
                wqe.end += WQEBB_BYTES - DS_BYTES;
            }
            Header::Atomic => {
                let AtomicTarget { remote_addr, compare_add, swap, rkey } = wr.wr.atomic;
                wqe.push_remote(remote_addr, rkey);
                match wr.opcode {
                    IBV_WR_ATOMIC_CMP_AND_SWP => wqe.push_atomic(swap, Some(compare_add)),
                    _ => wqe.push_atomic(compare_add, None),
                }
            }
        }
    }
}

/// # Safety
/// `wr` must be valid, and have `count` SGEs that the queue takes.
#[inline(always)]
unsafe fn write_data(
    sq: &Sq,
    wqe: &mut Wqe,
    wr: &ibv_send_wr,
    count: u32,
    is_atomic: bool,
) -> Result<(), c_int> {
    let (mut next, end) = (wr.sg_list, wr.sg_list.wrapping_add(count as usize));
    // The list may be null if it is empty, so it cannot be a slice.
    let list = std::iter::from_fn(move || {
        // SAFETY: passed on to the caller.
        (next != end).then(|| unsafe {
            next = next.add(1);
            next.sub(1).read()
        })
    });
    if wr.send_flags & IBV_SEND_INLINE != 0 {
        let pieces =
            list.map(|sge| (ptr::with_exposed_provenance(sge.addr as usize), sge.length as usize));
        // SAFETY: passed on to the caller.
        return unsafe { wqe.push_inline(pieces, sq.inline) };
    }
    for sge in list {
        wqe.push_sge(if is_atomic && sge.length != 0 {
            ibv_sge { length: ATOMIC_BYTES, ..sge }
        } else {
            sge
        });
    }
    Ok(())
}

/// Writes a request that needs no decision, and returns the offset after it.
///
/// # Safety
/// `wr` must be valid.
#[inline(always)]
unsafe fn write_usual(sq: &Sq, producer: Producer, wr: &ibv_send_wr) -> Option<usize> {
    let (encoding, count) = (sq.encodings.get(wr.opcode as usize)?, wr.num_sge as u32);
    if sq.is_full(producer) || count >= sq.quick_sges.get() {
        return None;
    }
    let mut wqe = sq.start(producer, wr.wr_id, sq.flags(wr.send_flags));
    wqe.set_immediate(Be32::from_raw(wr.imm_data & encoding.immediate));
    wqe.set_opcode(encoding.ctrl);
    // SAFETY: passed on to the caller.
    unsafe {
        if encoding.header == Header::Datagram {
            write_header(sq, &mut wqe, wr, Header::Datagram);
        } else if encoding.header == Header::Remote {
            write_header(sq, &mut wqe, wr, Header::Remote);
        } else if encoding.header == Header::Atomic {
            write_header(sq, &mut wqe, wr, Header::Atomic);
            return write_data(sq, &mut wqe, wr, count, true).ok().map(|()| wqe.finish());
        } else if encoding.header != Header::None {
            return None;
        }
        write_data(sq, &mut wqe, wr, count, false).ok()?;
    }
    Some(wqe.finish())
}

/// Writes any request or refuses it, and returns the offset after it.
///
/// # Safety
/// `wr` must be valid.
unsafe fn write_any(sq: &Sq, producer: Producer, wr: &ibv_send_wr) -> Result<usize, c_int> {
    let encoding = sq.encodings.get(wr.opcode as usize).ok_or(libc::EINVAL)?;
    if sq.is_full(producer) || !sq.is_ready() || wr.num_sge > sq.sges as c_int {
        return Err(libc::ENOMEM);
    }
    let count = wr.num_sge.max(0) as u32;
    let is_atomic = matches!(wr.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD);
    let mut wqe = sq.start(producer, wr.wr_id, sq.flags_with_fence(wr.send_flags));
    sq.slot(wqe.start).umr_opcode.set(0);
    wqe.set_immediate(match wr.opcode {
        IBV_WR_SEND_WITH_INV => Be32::new(wr.imm_data),
        _ => Be32::from_raw(wr.imm_data & encoding.immediate),
    });
    // SAFETY: passed on to the caller.
    unsafe {
        match wr.opcode {
            _ if sq.qp_type == IBV_QPT_UD => write_header(sq, &mut wqe, wr, Header::Datagram),
            _ if is_atomic && sq.qp_type == IBV_QPT_RC && !sq.has_atomics => {
                return Err(libc::EOPNOTSUPP);
            }
            IBV_WR_LOCAL_INV => Bind::invalidate(wr.imm_data).write(sq, &mut wqe)?,
            IBV_WR_BIND_MW => {
                let BindMw { mw, rkey, bind_info } = wr.bind_mw;
                // libmlx5 fences the next request even if it refuses this one.
                sq.set_fence(CtrlFlags::SMALL_FENCE);
                Bind::window((*mw).rkey, rkey, (*mw).kind, bind_info).write(sq, &mut wqe)?;
            }
            _ => write_header(sq, &mut wqe, wr, encoding.header),
        }
        let before = wqe.end;
        write_data(sq, &mut wqe, wr, count, is_atomic)?;
        // These QPs have no segmentation offload.
        if wr.opcode == IBV_WR_TSO && wqe.end != before && wr.send_flags & IBV_SEND_INLINE == 0 {
            return Err(libc::EINVAL);
        }
    }
    wqe.set_opcode(encoding.ctrl);
    Ok(wqe.finish())
}

#[inline(always)]
fn is_inline(wr: &ibv_send_wr) -> bool {
    wr.send_flags & IBV_SEND_INLINE != 0 && wr.num_sge != 0
}

pub(crate) unsafe extern "C" fn post_send(
    object: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the verb's preconditions hold, and the send queue is used under its lock.
    unsafe {
        let Some(qp) = Qp::of(object).filter(|qp| !first.is_null() && qp.send_lock.try_lock_ours())
        else {
            return lock_and_post_send(object, first, bad);
        };
        let (sq, doorbell) = qp.sq();
        let (mut producer, mut wr) = (sq.producer.get(), &*first);
        loop {
            let last = producer.offset;
            // Nothing has been handed to the device, so the list can be written again.
            let Some(offset) = write_usual(sq, producer, wr) else {
                return post_any_send(qp, first, bad);
            };
            producer = Producer { offset, requests: producer.requests.wrapping_add(1) };
            match wr.next.as_ref() {
                Some(next) => wr = next,
                None => break sq.ring(doorbell, producer, last, || is_inline(wr)),
            }
        }
        qp.send_lock.unlock();
        0
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn lock_and_post_send(
    object: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let Some(qp) = Qp::of(object) else {
            return theirs(Context::of((*object).context).ops.post_send)(object, first, bad);
        };
        if qp.send_lock.lock_ours() {
            return post_any_send(qp, first, bad);
        }
        let status = qp.ring_theirs(|| theirs(qp.context.ops.post_send)(object, first, bad));
        qp.send_lock.unlock();
        status
    }
}

/// Posts a list up to the request that is refused, and releases the send lock.
#[cold]
#[inline(never)]
unsafe extern "C" fn post_any_send(
    qp: &Qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let (sq, doorbell) = qp.sq();
        let (mut producer, mut next, mut last, mut status) = (sq.producer.get(), first, None, 0);
        while let Some(wr) = next.as_ref() {
            match write_any(sq, producer, wr) {
                Ok(offset) => {
                    (last, next) = (Some(producer.offset), wr.next);
                    producer = Producer { offset, requests: producer.requests.wrapping_add(1) };
                }
                Err(error) => {
                    (*bad, status) = (next, error);
                    break;
                }
            }
        }
        if let Some(last) = last {
            sq.ring(doorbell, producer, last, || is_inline(&*first));
        }
        qp.send_lock.unlock();
        status
    }
}

/// How libibverbs extends an `ibv_mr` for its providers: `struct verbs_mr`.
#[repr(C)]
struct ProviderMr {
    mr: ibv_mr,
    /// 0 for an MR of ordinary memory.
    kind: u32,
    access: u32,
}

impl ProviderMr {
    /// An MR of device memory has no address, and need not have its access flags here.
    fn is_zero_based(&self) -> bool {
        self.access & IBV_ACCESS_ZERO_BASED != 0
            || self.mr.addr.is_null() && self.mr.length != usize::MAX
    }
}

/// Binds a window of type 1.
pub(crate) unsafe extern "C" fn bind_mw(
    object: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let their_bind = || theirs(Context::of((*object).context).ops.bind_mw)(object, mw, bind);
        let Some(qp) = Qp::of(object) else { return their_bind() };
        let ibv_mw_bind { wr_id, send_flags, bind_info } = *bind;
        if !qp.send_lock.lock_ours() {
            let status = qp.ring_theirs(their_bind);
            qp.send_lock.unlock();
            return status;
        }
        let refusal = match bind_info.mr.cast::<ProviderMr>().as_ref() {
            _ if bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0 => libc::EINVAL,
            Some(mr) if mr.kind != 0 => libc::ENOTSUP,
            Some(mr) if mr.is_zero_based() => libc::EINVAL,
            _ => 0,
        };
        if refusal != 0 {
            qp.send_lock.unlock();
            *libc::__errno_location() = refusal;
            return refusal;
        }
        let rkey = (*mw).rkey & !0xff | (*mw).rkey.wrapping_add(1) & 0xff;
        let bind_mw = BindMw { mw, rkey, bind_info };
        let mut wr = ibv_send_wr {
            wr_id,
            send_flags,
            opcode: IBV_WR_BIND_MW,
            bind_mw,
            ..Default::default()
        };
        let status = post_any_send(qp, &mut wr, &mut ptr::null_mut());
        if status == 0 {
            (*mw).rkey = rkey;
        }
        status
    }
}

/// Returns the error of a list of receives, and names the one that was refused.
///
/// # Safety
/// `bad` must be writable.
unsafe fn status_of(
    result: Result<(), (*mut ibv_recv_wr, c_int)>,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    let Err((refused, error)) = result else { return 0 };
    // SAFETY: passed on to the caller.
    unsafe { *bad = refused };
    error
}

pub(crate) unsafe extern "C" fn post_recv(
    object: *mut ibv_qp,
    next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's preconditions hold. A receive queue that is not left exists.
    unsafe {
        let Some(qp) = Qp::of(object).filter(|qp| qp.recv_lock.try_lock_ours()) else {
            cold();
            return post_any_recv(object, next, bad, false);
        };
        if let Err((rest, _)) = qp.queues.rq.as_ref().unwrap_unchecked().post::<false>(next) {
            return post_any_recv(object, rest, bad, true);
        }
        qp.recv_lock.unlock();
        0
    }
}

#[inline(never)]
unsafe extern "C" fn post_any_recv(
    object: *mut ibv_qp,
    next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    is_locked: bool,
) -> c_int {
    // SAFETY: as in `post_recv`.
    unsafe {
        let Some(qp) = Qp::of(object) else {
            cold();
            return theirs(Context::of((*object).context).ops.post_recv)(object, next, bad);
        };
        if !is_locked && !qp.recv_lock.lock_if_ours() {
            return theirs(qp.context.ops.post_recv)(object, next, bad);
        }
        let result = qp.queues.rq.as_ref().unwrap_unchecked().post::<true>(next);
        qp.recv_lock.unlock();
        status_of(result, bad)
    }
}

pub(crate) unsafe extern "C" fn post_srq_recv(
    object: *mut ibv_srq,
    next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's preconditions hold, and the SRQ is used under its lock.
    unsafe {
        let Some(srq) = Srq::of(object).filter(|srq| srq.lock.try_lock_ours()) else {
            cold();
            return post_any_srq_recv(object, next, bad, false);
        };
        if let Err((rest, _)) = srq.list().post::<false>(next) {
            return post_any_srq_recv(object, rest, bad, true);
        }
        srq.lock.unlock();
        0
    }
}

#[inline(never)]
unsafe extern "C" fn post_any_srq_recv(
    object: *mut ibv_srq,
    next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    is_locked: bool,
) -> c_int {
    // SAFETY: as in `post_srq_recv`.
    unsafe {
        let srq = Srq::of(object).unwrap_or_else(|| &*Arc::as_ptr(&srq_state(object, None)));
        if !is_locked && !srq.lock.lock_if_ours() {
            return (srq.their_post)(object, next, bad);
        }
        let result = srq.list().post::<true>(next);
        srq.lock.unlock();
        status_of(result, bad)
    }
}
