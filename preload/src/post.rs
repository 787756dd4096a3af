//! `ibv_post_send`, `ibv_bind_mw`, `ibv_post_recv` and `ibv_post_srq_recv`.
//!
//! Each verb has a loop for the usual requests. Whatever that loop does not take goes to a second
//! function, which makes libmlx5's checks in libmlx5's order.

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use mlx5_direct::ffi::*;
use mlx5_hwdefs::{Be32, CtrlFlags, DS_BYTES, WQEBB_BYTES};

use crate::attach::Attached;
use crate::context::{Context, theirs};
use crate::lock::cold;
use crate::qp::Qp;
use crate::sq::{ATOMIC_BYTES, Header, Piece, Producer, Sq, Wqe};
use crate::srq::Srq;
use crate::state::srq_state;
use crate::umr::Bind;

/// Writes the segments of a request up to its data, and returns whether they are an atomic's.
///
/// # Safety
/// `wr` must be valid for a request with this header.
#[inline(always)]
unsafe fn write_header(sq: &Sq, wqe: &mut Wqe, wr: &ibv_send_wr, header: Header) -> bool {
    // SAFETY: the header says which member of the union the request has.
    unsafe {
        if header.has(Header::REMOTE) {
            if header.has(Header::ATOMIC) {
                let AtomicTarget { remote_addr, compare_add, swap, rkey } = wr.wr.atomic;
                wqe.push_remote(remote_addr, rkey);
                match wr.opcode {
                    IBV_WR_ATOMIC_CMP_AND_SWP => wqe.push_atomic(swap, Some(compare_add)),
                    _ => wqe.push_atomic(compare_add, None),
                }
                return true;
            }
            wqe.push_remote(wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
        } else if header.has(Header::DATAGRAM) {
            sq.write_av(wqe, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
            wqe.end += WQEBB_BYTES - DS_BYTES;
        }
    }
    false
}

/// The first `count` SGEs of a request. The list may be null if it is empty, so it cannot be a slice.
///
/// # Safety
/// The request must have that many.
#[inline(always)]
unsafe fn sges(wr: &ibv_send_wr, count: u32) -> impl Iterator<Item = &ibv_sge> {
    let list = wr.sg_list;
    // SAFETY: passed on to the caller.
    (0..count as usize).map(move |at| unsafe { &*list.add(at) })
}

/// Writes a request's data segments, unless one would be empty.
///
/// # Safety
/// `wr` must be valid, and have `count` SGEs that the queue takes.
#[inline(always)]
unsafe fn write_pointers(_: &Sq, wqe: &mut Wqe, wr: &ibv_send_wr, count: u32) -> Option<()> {
    // SAFETY: passed on to the caller.
    unsafe { sges(wr, count) }.all(|sge| wqe.push_sge(sge)).then_some(())
}

/// Writes a request's inline segment, unless the data is too long or would wrap.
///
/// # Safety
/// As for [`write_pointers`].
#[inline(always)]
unsafe fn write_inline(sq: &Sq, wqe: &mut Wqe, wr: &ibv_send_wr, count: u32) -> Option<()> {
    // SAFETY: passed on to the caller.
    unsafe { wqe.try_push_inline(sges(wr, count).map(piece), sq.inline) }
}

#[inline(always)]
fn piece(sge: &ibv_sge) -> Piece {
    (ptr::with_exposed_provenance(sge.addr as usize), sge.length as usize)
}

/// As [`write_pointers`] or [`write_inline`], whichever the request asks for.
#[inline(always)]
unsafe fn write_either(sq: &Sq, wqe: &mut Wqe, wr: &ibv_send_wr, count: u32) -> Option<()> {
    /// As a function of its own, it leaves the loop over a list its registers.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
    unsafe fn inline_at(
        sq: &Sq,
        offset: usize,
        wr: &ibv_send_wr,
        count: u32,
    ) -> Option<NonZeroUsize> {
        let mut wqe = Wqe::at(sq.ring, offset, offset);
        // SAFETY: passed on to the caller.
        unsafe { write_inline(sq, &mut wqe, wr, count) }.and(NonZeroUsize::new(wqe.end))
    }
    // SAFETY: passed on to the caller.
    unsafe {
        if wr.send_flags & IBV_SEND_INLINE == 0 {
            return write_pointers(sq, wqe, wr, count);
        }
        inline_at(sq, wqe.end, wr, count).map(|end| wqe.end = end.get())
    }
}

type WriteData = unsafe fn(&Sq, &mut Wqe, &ibv_send_wr, u32) -> Option<()>;

/// Writes a request that needs no decision, and returns the offsets of its segments.
///
/// # Safety
/// `wr` must be valid, and have `count` SGEs.
#[inline(always)]
unsafe fn write_usual(
    sq: &Sq,
    producer: Producer,
    wr: &ibv_send_wr,
    count: u32,
    write_data: WriteData,
) -> Option<Range<usize>> {
    let encoding = sq.encodings.get(wr.opcode as usize)?;
    if sq.is_full(producer) || count >= encoding.quick_sges.get().into() {
        return None;
    }
    let mut wqe = sq.start(producer, wr.wr_id);
    wqe.set_flags(sq.flags(wr.send_flags));
    wqe.set_immediate(Be32::from_raw(wr.imm_data & encoding.immediate));
    wqe.set_opcode(encoding.ctrl);
    // SAFETY: passed on to the caller.
    unsafe {
        if write_header(sq, &mut wqe, wr, encoding.header)
            && (count != 1 || (*wr.sg_list).length != ATOMIC_BYTES)
        {
            return None;
        }
        write_data(sq, &mut wqe, wr, count)?;
    }
    Some(wqe.finish())
}

/// Writes any request or refuses it, and returns the offsets of its segments.
///
/// # Safety
/// `wr` must be valid.
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
unsafe fn write_any(sq: &Sq, producer: Producer, wr: &ibv_send_wr) -> Result<Range<usize>, c_int> {
    let encoding = sq.encodings.get(wr.opcode as usize).ok_or(libc::EINVAL)?;
    if sq.is_full(producer) || !sq.is_ready() || wr.num_sge > sq.sges as c_int {
        return Err(libc::ENOMEM);
    }
    let count = wr.num_sge.max(0) as u32;
    let is_atomic = matches!(wr.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD);
    let mut wqe = sq.start(producer, wr.wr_id);
    wqe.set_flags(sq.flags_with_fence(wr.send_flags));
    if encoding.quick_sges.get() == 0 {
        sq.set_fence(CtrlFlags::empty());
    }
    sq.slot(wqe.start).umr_opcode.set(0);
    wqe.set_immediate(match wr.opcode {
        IBV_WR_SEND_WITH_INV => Be32::new(wr.imm_data),
        _ => Be32::from_raw(wr.imm_data & encoding.immediate),
    });
    // SAFETY: passed on to the caller.
    unsafe {
        match wr.opcode {
            _ if sq.qp_type == IBV_QPT_UD => _ = write_header(sq, &mut wqe, wr, Header::DATAGRAM),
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
            _ => _ = write_header(sq, &mut wqe, wr, encoding.header),
        }
        if wr.send_flags & IBV_SEND_INLINE != 0 {
            wqe.push_inline(sges(wr, count).map(piece), sq.inline)?;
        } else {
            for sge in sges(wr, count).filter(|sge| sge.length != 0) {
                // These QPs have no segmentation offload.
                if wr.opcode == IBV_WR_TSO {
                    return Err(libc::EINVAL);
                }
                wqe.push_sge(&ibv_sge {
                    length: if is_atomic { ATOMIC_BYTES } else { sge.length },
                    ..*sge
                });
            }
        }
    }
    wqe.set_opcode(encoding.ctrl);
    Ok(wqe.finish())
}

pub(crate) unsafe extern "C" fn post_send(
    object: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the verb's preconditions hold, and the send queue is used under its lock.
    unsafe {
        let Some(qp) = Qp::of(object) else { return lock_and_post_send(object, first, bad) };
        if first.is_null() || !qp.send_lock.try_lock_ours() {
            return lock_and_post_send(object, first, bad);
        }
        let wr = &*first;
        if !wr.next.is_null() {
            return post_usual::<true, false, false>(qp, first, bad);
        }
        match (wr.send_flags & IBV_SEND_INLINE != 0, wr.num_sge == 1) {
            (false, false) => post_usual::<false, false, false>(qp, first, bad),
            (false, true) => post_usual::<false, false, true>(qp, first, bad),
            (true, false) => post_usual::<false, true, false>(qp, first, bad),
            (true, true) => post_usual::<false, true, true>(qp, first, bad),
        }
    }
}

/// Posts a `LIST` of usual requests or else one, and releases the send lock. Most programs post one
/// request of `ONE_SGE` at a time, which thus pays for no loop, and saves few registers.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
unsafe extern "C" fn post_usual<const LIST: bool, const INLINE: bool, const ONE_SGE: bool>(
    qp: &Qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let write_data = match (LIST, INLINE) {
        (true, _) => write_either,
        (false, true) => write_inline,
        (false, false) => write_pointers,
    };
    // SAFETY: as in `post_send`.
    unsafe {
        let (sq, doorbell) = qp.sq();
        let (mut producer, mut wr) = (sq.producer.get(), &*first);
        // Until the doorbell, nothing is the device's, so `post_any_send` can write the list again.
        let last = loop {
            let count = if ONE_SGE { 1 } else { wr.num_sge as u32 };
            let Some(last) = write_usual(sq, producer, wr, count, write_data) else {
                return post_any_send(qp, first, bad);
            };
            producer = producer.past(last.end);
            match wr.next.as_ref() {
                Some(next) if LIST => wr = next,
                _ => break last,
            }
        };
        let Some(half) = doorbell.try_lock() else { return post_any_send(qp, first, bad) };
        sq.ring(
            doorbell,
            Some(half),
            producer,
            last,
            (!LIST).then_some(|| INLINE && wr.num_sge != 0),
        );
    }
    qp.send_lock.unlock();
    0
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
                Ok(wqe) => (producer, last, next) = (producer.past(wqe.end), Some(wqe), wr.next),
                Err(error) => {
                    (*bad, status) = (next, error);
                    break;
                }
            }
        }
        if let Some(last) = last {
            let is_inline = || (*first).send_flags & IBV_SEND_INLINE != 0 && (*first).num_sge != 0;
            let lone = (last.start == sq.producer.get().offset).then_some(is_inline);
            sq.ring(doorbell, doorbell.lock(), producer, last, lone);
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

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
pub(crate) unsafe extern "C" fn post_recv(
    object: *mut ibv_qp,
    next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's preconditions hold. A receive queue that is not left exists.
    unsafe {
        let Some(qp) = Qp::of(object) else { return post_any_recv(object, next, bad, false) };
        if !qp.recv_lock.try_lock_ours() {
            return post_any_recv(object, next, bad, false);
        }
        if let Err((rest, _)) = qp.queues.rq.as_ref().unwrap_unchecked().post::<false>(next) {
            return post_any_recv(object, rest, bad, true);
        }
        qp.recv_lock.unlock();
        0
    }
}

#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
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

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
pub(crate) unsafe extern "C" fn post_srq_recv(
    object: *mut ibv_srq,
    next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's preconditions hold, and the SRQ is used under its lock.
    unsafe {
        let Some(srq) = Srq::of(object) else { return post_any_srq_recv(object, next, bad, false) };
        if !srq.lock.try_lock_ours() {
            return post_any_srq_recv(object, next, bad, false);
        }
        if let Err((rest, _)) = srq.list().post::<false>(next) {
            return post_any_srq_recv(object, rest, bad, true);
        }
        srq.lock.unlock();
        0
    }
}

#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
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
