//! `ibv_wr_start`, the builders and setters of an extended QP, and `ibv_wr_complete`.
//!
//! The send lock is held from the start to the completion, so a QP's builders cannot change in
//! between. A QP that is left has libmlx5's builders, inside our start and completion.

use std::ffi::c_int;

use mlx5_direct::ffi::hw::Half;
use mlx5_direct::ffi::*;
use mlx5_hwdefs::{Be32, DS_BYTES, DataSeg, WQEBB_BYTES};

use crate::attach::Attached;
use crate::context::theirs;
use crate::lock::cold;
use crate::qp::Qp;
use crate::sq::{Piece, Sq, Wqe};
use crate::umr::Bind;

/// Replaces the functions that libmlx5 has given an extended QP.
///
/// # Safety
/// `qp` must be attached to its object, and no thread may be building a request.
pub(crate) unsafe fn install(qp: &Qp) {
    let object = qp.object.cast::<ibv_qp_ex>();
    // SAFETY: passed on to the caller.
    unsafe {
        qp.their_wr.set(Some(*object));
        (*object).wr_start = Some(start);
        (*object).wr_complete = Some(complete);
        (*object).wr_abort = Some(abort);
        if qp.send_lock.is_left() {
            return;
        }
        let builders = &mut (*object).builders;
        macro_rules! replace {
            ($($name:ident = $ours:expr,)+) => {$(
                if builders.$name.is_some() {
                    builders.$name = Some($ours);
                }
            )+};
        }
        macro_rules! replace_for {
            ($ud:literal) => {
                replace! {
                    wr_send = send::<$ud>,
                    wr_send_imm = send_imm::<$ud>,
                    wr_set_sge = set_sge::<$ud>,
                    wr_set_sge_list = set_sge_list::<$ud>,
                    wr_set_inline_data = set_inline_data::<$ud, false>,
                    wr_set_inline_data_list = set_inline_data_list::<$ud, false>,
                }
            };
        }
        replace! {
            wr_send_inv = send_inv,
            wr_rdma_write = rdma_write,
            wr_rdma_write_imm = rdma_write_imm,
            wr_rdma_read = rdma_read,
            wr_atomic_cmp_swp = atomic_cmp_swp,
            wr_atomic_fetch_add = atomic_fetch_add,
            wr_bind_mw = bind_mw,
            wr_local_inv = local_inv,
            wr_set_ud_addr = set_ud_addr,
        }
        if (*qp.object).qp_type == IBV_QPT_UD {
            replace_for!(true);
        } else {
            replace_for!(false);
        }
    }
}

/// Runs `modify`, in which libmlx5 may set `wr_complete` to suit the QP's new state.
///
/// # Safety
/// `qp` must be attached to its object.
pub(crate) unsafe fn reinstalling(qp: &Qp, modify: impl FnOnce() -> c_int) -> c_int {
    let object = qp.object.cast::<ibv_qp_ex>();
    qp.send_lock.with(|| {
        let Some(mut their_wr) = qp.their_wr.get() else { return modify() };
        // SAFETY: passed on to the caller. No thread reads the pointer without the lock.
        unsafe {
            (*object).wr_complete = their_wr.wr_complete;
            let status = modify();
            their_wr.wr_complete = (&raw mut (*object).wr_complete).replace(Some(complete));
            qp.their_wr.set(Some(their_wr));
            status
        }
    })
}

/// # Safety
/// The QP must have these functions.
#[inline(always)]
unsafe fn qp_of<'q>(object: *mut ibv_qp_ex) -> &'q Qp {
    // SAFETY: the state is attached before the functions are installed.
    unsafe { Qp::of(object.cast()).unwrap_unchecked() }
}

/// # Safety
/// A batch of ours must be open.
#[inline(always)]
unsafe fn sq_of<'q>(object: *mut ibv_qp_ex) -> (&'q Qp, &'q Sq) {
    // SAFETY: passed on to the caller.
    unsafe {
        let qp = qp_of(object);
        (qp, qp.sq().0)
    }
}

/// # Safety
/// The caller must hold the send lock of an extended QP.
unsafe fn their_wr(qp: &Qp) -> &ibv_qp_ex {
    // SAFETY: passed on to the caller.
    unsafe { (*qp.their_wr.as_ptr()).as_ref().unwrap_unchecked() }
}

unsafe extern "C" fn start(object: *mut ibv_qp_ex) {
    #[inline(always)]
    fn open(qp: &Qp, sq: &Sq) {
        let batch = &qp.batch;
        batch.producer.set(sq.producer.get());
        batch.fence.set(sq.fence());
        batch.is_inline.set(false);
        batch.error.set(0);
    }
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn lock_and_start(object: *mut ibv_qp_ex, qp: &Qp) {
        // SAFETY: as below.
        unsafe {
            if qp.send_lock.lock_ours() {
                open(qp, qp.sq().0)
            } else {
                theirs(their_wr(qp).wr_start)(object)
            }
        }
    }
    // SAFETY: the verb's preconditions hold, and the send queue is used under its lock.
    unsafe {
        let qp = qp_of(object);
        if qp.send_lock.try_lock_ours() { open(qp, qp.sq().0) } else { lock_and_start(object, qp) }
    }
}

/// # Safety
/// A batch of ours must be open, with a request in it.
#[inline(always)]
unsafe fn ring(qp: &Qp, half: Option<Half>) {
    // SAFETY: passed on to the caller.
    let ((sq, doorbell), batch) = (unsafe { qp.sq() }, &qp.batch);
    let last = batch.start.get()..batch.end.get();
    let lone = (last.start == sq.producer.get().offset).then_some(|| batch.is_inline.get());
    sq.ring(doorbell, half, batch.producer.get(), last, lone);
}

unsafe extern "C" fn complete(object: *mut ibv_qp_ex) -> c_int {
    // SAFETY: as in `start`.
    unsafe {
        let qp = qp_of(object);
        let batch = &qp.batch;
        if qp.send_lock.is_left() || batch.error.get() != 0 || !qp.sq().0.is_ready() {
            return complete_any(object, qp);
        }
        let ((sq, doorbell), producer) = (qp.sq(), batch.producer.get());
        if producer.offset != sq.producer.get().offset {
            let Some(half) = doorbell.try_lock() else { return complete_any(object, qp) };
            ring(qp, Some(half));
        }
        qp.send_lock.unlock();
        0
    }
}

/// Completes a batch that is libmlx5's, that is refused, or that must wait for its register.
#[cold]
#[inline(never)]
unsafe extern "C" fn complete_any(object: *mut ibv_qp_ex, qp: &Qp) -> c_int {
    // SAFETY: as in `start`.
    unsafe {
        if qp.send_lock.is_left() {
            let status = qp.ring_theirs(|| theirs(their_wr(qp).wr_complete)(object));
            qp.send_lock.unlock();
            return status;
        }
        let ((sq, doorbell), batch) = (qp.sq(), &qp.batch);
        let status = if sq.is_ready() { batch.error.get() } else { libc::EINVAL };
        if status == 0 {
            ring(qp, doorbell.lock());
            qp.send_lock.unlock();
        } else {
            abort(object);
        }
        status
    }
}

unsafe extern "C" fn abort(object: *mut ibv_qp_ex) {
    // SAFETY: as in `start`.
    unsafe {
        let qp = qp_of(object);
        if qp.send_lock.is_left() {
            theirs(their_wr(qp).wr_abort)(object);
        } else {
            qp.sq().0.set_fence(qp.batch.fence.get());
            qp.batch.setters.set(0);
        }
        qp.send_lock.unlock();
    }
}

/// Records the batch's first error.
#[inline(always)]
fn fail(qp: &Qp, error: c_int) {
    cold();
    if qp.batch.error.get() == 0 {
        qp.batch.error.set(error);
    }
}

/// Starts a request that `header` continues and that this many `setters` finish. If the queue is
/// full, the setters do nothing.
///
/// # Safety
/// A batch of ours must be open.
#[inline(always)]
unsafe fn build(object: *mut ibv_qp_ex, opcode: u32, setters: u8, header: impl FnOnce(&mut Wqe)) {
    // SAFETY: passed on to the caller.
    let (qp, sq) = unsafe { sq_of(object) };
    let (batch, producer) = (&qp.batch, qp.batch.producer.get());
    if sq.is_full(producer) {
        batch.setters.set(0);
        return fail(qp, libc::ENOMEM);
    }
    // SAFETY: as above.
    let ibv_qp_ex { wr_id, wr_flags: flags, .. } = unsafe { &*object };
    let mut wqe = sq.start(producer, *wr_id);
    wqe.set_flags(sq.flags_with_fence(*flags));
    wqe.set_opcode(sq.encodings[opcode as usize].ctrl);
    header(&mut wqe);
    batch.start.set(wqe.start);
    batch.end.set(wqe.end);
    batch.setters.set(setters);
}

/// Continues the latest request, and finishes it if this is its last setter. Only a datagram has two.
/// If `write` gives up, so does this function, and the request is as it was.
///
/// # Safety
/// As for [`build`].
#[inline(always)]
unsafe fn try_set<const UD: bool>(
    object: *mut ibv_qp_ex,
    write: impl FnOnce(&Qp, &Sq, &mut Wqe) -> Option<()>,
) -> Option<()> {
    // SAFETY: passed on to the caller.
    let (qp, sq) = unsafe { sq_of(object) };
    let batch = &qp.batch;
    if batch.setters.get() == 0 {
        cold();
        return Some(());
    }
    let mut wqe = Wqe::at(sq.ring, batch.start.get(), batch.end.get());
    write(qp, sq, &mut wqe)?;
    let setters = if UD { batch.setters.get() - 1 } else { 0 };
    batch.setters.set(setters);
    batch.end.set(wqe.end);
    if setters == 0 {
        batch.producer.set(batch.producer.get().past(wqe.finish().end));
    }
    Some(())
}

/// As [`try_set`], but an error of `write` fails the batch.
#[inline(always)]
unsafe fn set<const UD: bool>(
    object: *mut ibv_qp_ex,
    write: impl FnOnce(&Sq, &mut Wqe) -> Result<(), c_int>,
) {
    // SAFETY: passed on to the caller.
    _ = unsafe {
        try_set::<UD>(object, |qp, sq, wqe| {
            write(sq, wqe).unwrap_or_else(|error| fail(qp, error));
            Some(())
        })
    };
}

/// Sets inline data, or gives up if that would wrap or is too long, unless `ANY` is set.
///
/// # Safety
/// As for [`build`] and [`Wqe::push_inline`].
#[inline(always)]
unsafe fn set_inline<const UD: bool, const ANY: bool>(
    object: *mut ibv_qp_ex,
    pieces: impl Iterator<Item = Piece>,
) -> Option<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        try_set::<UD>(object, |qp, sq, wqe| {
            qp.batch.is_inline.set(true);
            if !ANY {
                return wqe.try_push_inline(pieces, sq.inline);
            }
            wqe.push_inline(pieces, sq.inline).unwrap_or_else(|error| fail(qp, error));
            Some(())
        })
    }
}

/// Defines the functions that a program calls between `ibv_wr_start` and `ibv_wr_complete`.
macro_rules! in_batch {
    ($(fn $name:ident $(<$($flag:ident),+>)? ($($argument:ident: $type:ty),*) $body:block)+) => {$(
        #[inline(never)]
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
        unsafe extern "C" fn $name $(<$(const $flag: bool),+>)? ($($argument: $type),*) {
            // SAFETY: the verb's preconditions hold, and the QP has these functions only while its
            // send queue is ours.
            unsafe { $body }
        }
    )+};
}

/// Starts a send. A datagram's address vector fills its first WQEBB.
///
/// # Safety
/// As for [`build`].
#[inline(always)]
unsafe fn build_send<const UD: bool>(qp: *mut ibv_qp_ex, opcode: u32, immediate: Option<Be32>) {
    // SAFETY: passed on to the caller.
    unsafe {
        build(qp, opcode, 1 + u8::from(UD), |wqe| {
            immediate.inspect(|&immediate| wqe.set_immediate(immediate));
            wqe.end += if UD { WQEBB_BYTES - DS_BYTES } else { 0 };
        });
    }
}

/// # Safety
/// As for [`build`] and [`Bind::write`].
unsafe fn build_umr(qp: *mut ibv_qp_ex, bind: &Bind) {
    // SAFETY: passed on to the caller.
    unsafe {
        build(qp, IBV_WR_BIND_MW, 1, |_| {});
        set::<false>(qp, |sq, wqe| bind.write(sq, wqe));
    }
}

in_batch! {
    fn send<UD>(qp: *mut ibv_qp_ex) {
        build_send::<UD>(qp, IBV_WR_SEND, None)
    }
    fn send_imm<UD>(qp: *mut ibv_qp_ex, immediate: u32) {
        build_send::<UD>(qp, IBV_WR_SEND_WITH_IMM, Some(Be32::from_raw(immediate)))
    }
    fn send_inv(qp: *mut ibv_qp_ex, rkey: u32) {
        build_send::<false>(qp, IBV_WR_SEND_WITH_INV, Some(Be32::new(rkey)))
    }
    fn rdma_write(qp: *mut ibv_qp_ex, rkey: u32, address: u64) {
        build(qp, IBV_WR_RDMA_WRITE, 1, |wqe| wqe.push_remote(address, rkey))
    }
    fn rdma_write_imm(qp: *mut ibv_qp_ex, rkey: u32, address: u64, immediate: u32) {
        build(qp, IBV_WR_RDMA_WRITE_WITH_IMM, 1, |wqe| {
            wqe.set_immediate(Be32::from_raw(immediate));
            wqe.push_remote(address, rkey);
        })
    }
    fn rdma_read(qp: *mut ibv_qp_ex, rkey: u32, address: u64) {
        build(qp, IBV_WR_RDMA_READ, 1, |wqe| wqe.push_remote(address, rkey))
    }
    fn atomic_cmp_swp(qp: *mut ibv_qp_ex, rkey: u32, address: u64, compare: u64, swap: u64) {
        build(qp, IBV_WR_ATOMIC_CMP_AND_SWP, 1, |wqe| {
            wqe.push_remote(address, rkey);
            wqe.push_atomic(swap, Some(compare));
        })
    }
    fn atomic_fetch_add(qp: *mut ibv_qp_ex, rkey: u32, address: u64, add: u64) {
        build(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, |wqe| {
            wqe.push_remote(address, rkey);
            wqe.push_atomic(add, None);
        })
    }
    fn bind_mw(qp: *mut ibv_qp_ex, mw: *mut ibv_mw, rkey: u32, range: *const ibv_mw_bind_info) {
        build_umr(qp, &Bind::window((*mw).rkey, rkey, IBV_MW_TYPE_2, *range))
    }
    fn local_inv(qp: *mut ibv_qp_ex, rkey: u32) {
        build_umr(qp, &Bind::invalidate(rkey))
    }

    fn set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
        set::<true>(qp, |sq, wqe| {
            sq.write_av(wqe, ah, qpn, qkey);
            Ok(())
        })
    }
    fn set_sge<UD>(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
        set::<UD>(qp, |_, wqe| {
            if length != 0 {
                wqe.push(DataSeg::new(addr, length, lkey).to_bytes());
            }
            Ok(())
        })
    }
    fn set_sge_list<UD>(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
        set::<UD>(qp, |sq, wqe| {
            if count > sq.sges as usize {
                return Err(libc::ENOMEM);
            }
            (0..count).for_each(|at| _ = wqe.push_sge(&*list.add(at)));
            Ok(())
        })
    }
    fn set_inline_data<UD, ANY>(qp: *mut ibv_qp_ex, data: *mut u8, len: usize) {
        if set_inline::<UD, ANY>(qp, std::iter::once((data.cast_const(), len))).is_none() {
            set_inline_data::<UD, true>(qp, data, len);
        }
    }
    fn set_inline_data_list<UD, ANY>(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
        let pieces = (0..count).map(|at| *list.add(at));
        let pieces = pieces.map(|piece| (piece.addr.cast_const(), piece.length));
        if set_inline::<UD, ANY>(qp, pieces).is_none() {
            set_inline_data_list::<UD, true>(qp, count, list);
        }
    }
}
