//! `ibv_start_poll`, `ibv_next_poll`, `ibv_end_poll` and the readers of an extended CQ.

use std::ffi::c_int;

use mlx5_direct::ffi::hw::CqeRef;
use mlx5_direct::ffi::*;
use mlx5_hwdefs::{ClockInfo, Cqe, CqeOpcode, Tmh};
use zerocopy::{FromBytes, IntoBytes};

use crate::attach::Attached;
use crate::context::theirs;
use crate::cq::{Cq, Retired};
use crate::lock::{Patience, cold};
use crate::sharing::sharing;
use crate::wc;

/// Replaces the functions that libmlx5 has given an extended CQ.
///
/// # Safety
/// `object` must be the CQ of this state, which [`Cq::of`] or `Sharing::claim` must find from now on.
pub(crate) unsafe fn install(object: *mut ibv_cq_ex, cq: &Cq) {
    // SAFETY: passed on to the caller.
    unsafe {
        macro_rules! replace {
            ($($name:ident)+) => {$(
                if (*object).$name.is_some() {
                    (*object).$name = Some($name);
                }
            )+};
        }
        replace!(next_poll read_opcode read_vendor_err read_byte_len read_imm_data read_qp_num);
        replace!(read_src_qp read_wc_flags read_slid read_sl read_dlid_path_bits read_completion_ts);
        replace!(read_cvlan read_flow_tag read_tm_info read_completion_wallclock_ns);
        let is_locked = cq.extended.is_locked;
        (*object).end_poll = Some(if is_locked { end_poll::<true> } else { end_poll::<false> });
        (*object).start_poll =
            Some(if is_locked { start_poll::<true> } else { start_poll::<false> });
    }
}

/// # Safety
/// A poll of the CQ must have been started.
#[inline(always)]
unsafe fn polled<'c>(object: *mut ibv_cq_ex) -> &'c Cq {
    // SAFETY: `start_poll` has attached the state.
    unsafe { Cq::of(object.cast()).unwrap_unchecked() }
}

/// Makes the CQE at `index` the current one, if it yields a completion. Returns whether it does.
///
/// # Safety
/// `object` must be this CQ, and the caller its poller.
#[inline(always)]
unsafe fn consume(
    object: *mut ibv_cq_ex,
    cq: &Cq,
    index: u32,
    cqe: CqeRef,
    retired: Retired,
) -> bool {
    let (Retired::Sent { wr_id, status, .. }
    | Retired::Received { wr_id, status }
    | Retired::Failed { wr_id, status }) = retired
    else {
        return false;
    };
    if let Retired::Sent { umr_opcode, .. } = retired {
        cq.extended.umr_opcode.set(umr_opcode);
    }
    // SAFETY: passed on to the caller.
    unsafe { ((*object).wr_id, (*object).status) = (wr_id, status) };
    cq.extended.current.set(cqe);
    cq.extended.is_theirs.set(false);
    cq.set_index(index.wrapping_add(1));
    true
}

/// Moves to `cqe`, which is ready at `index`. An empty poll does not pay for this function's
/// registers.
///
/// # Safety
/// As for [`consume`].
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
#[expect(improper_ctypes_definitions, reason = "the ABI is for a jump from a verb")]
unsafe extern "C" fn move_to<const STARTS: bool>(
    object: *mut ibv_cq_ex,
    cq: &Cq,
    index: u32,
    cqe: CqeRef,
) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe {
        if consume(object, cq, index, cqe, cq.retire::<false>(cqe)) {
            0
        } else if STARTS {
            start_any(object, true)
        } else {
            go_on(object, cq)
        }
    }
}

/// Moves to the next completion of any kind. Returns `EAGAIN` at a CQE of a QP that is stopping.
///
/// # Safety
/// As for [`consume`].
#[inline(never)]
unsafe extern "C" fn next_any(object: *mut ibv_cq_ex, cq: &Cq) -> c_int {
    let extended = &cq.extended;
    // SAFETY: passed on to the caller.
    unsafe {
        while let Some(cqe) = cq.ready(cq.index()) {
            match cq.retire::<true>(cqe) {
                Retired::Hidden => cq.release(cq.index().wrapping_add(1)),
                Retired::Stopping => return libc::EAGAIN,
                Retired::Theirs => {
                    // A new start makes libmlx5 forget its last QP. Only a poll that holds no lock
                    // can be stale, and ending it would update the doorbell record too early.
                    let is_stale = extended.is_their_poll_stale.take();
                    let status = if extended.has_their_poll.get() && !is_stale {
                        theirs(extended.ops.next_poll)(object)
                    } else {
                        theirs(extended.ops.start_poll)(object, &mut ibv_poll_cq_attr::default())
                    };
                    extended.has_their_poll.update(|is_open| is_open || status == 0);
                    extended.current.set(cq.ring.get().entry(cq.index().wrapping_sub(1).into()));
                    extended.is_theirs.set(true);
                    return status;
                }
                retired => return (!consume(object, cq, cq.index(), cqe, retired)).into(),
            }
        }
    }
    libc::ENOENT
}

unsafe extern "C" fn start_poll<const LOCKS: bool>(
    object: *mut ibv_cq_ex,
    attr: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the verb's preconditions hold. The lock, or the program, makes this thread the poller.
    unsafe {
        if (*attr).comp_mask != 0 {
            cold();
            return libc::EINVAL;
        }
        let Some(cq) = Cq::of(object.cast()) else { return start_any(object, false) };
        if LOCKS && !cq.lock.try_lock_ours() {
            return start_any(object, false);
        }
        let index = cq.index();
        if let Some(cqe) = cq.ready(index) {
            return move_to::<true>(object, cq, index, cqe);
        } else if LOCKS {
            cq.lock.unlock();
        }
        libc::ENOENT
    }
}

#[inline(never)]
unsafe extern "C" fn start_any(object: *mut ibv_cq_ex, is_poller: bool) -> c_int {
    // SAFETY: as in `start_poll`.
    unsafe {
        if Cq::of(object.cast()).is_none() {
            cold();
            sharing().claim(object.cast());
        }
        let (cq, mut patience) = (polled(object), Patience::default());
        let locks = cq.extended.is_locked;
        if locks && !is_poller && !cq.lock_to_poll(&mut patience) {
            return libc::ENOENT;
        }
        loop {
            match next_any(object, cq) {
                0 => return 0,
                libc::EAGAIN if locks && cq.wait_for_stop(&mut patience) => {}
                libc::EAGAIN => return libc::ENOENT,
                status if locks => {
                    cq.lock.unlock();
                    return status;
                }
                status => return status,
            }
        }
    }
}

unsafe extern "C" fn next_poll(object: *mut ibv_cq_ex) -> c_int {
    // SAFETY: as in `start_poll`.
    unsafe {
        let cq = polled(object);
        let index = cq.index();
        cq.ready(index).map_or(libc::ENOENT, |cqe| move_to::<false>(object, cq, index, cqe))
    }
}

/// As [`next_any`], for a poll that has a completion already and so need not wait.
#[inline(never)]
unsafe extern "C" fn go_on(object: *mut ibv_cq_ex, cq: &Cq) -> c_int {
    // SAFETY: as in `start_poll`.
    match unsafe { next_any(object, cq) } {
        libc::EAGAIN => libc::ENOENT,
        status => status,
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
unsafe extern "C" fn end_poll<const LOCKS: bool>(object: *mut ibv_cq_ex) {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn end_theirs<const LOCKS: bool>(object: *mut ibv_cq_ex, cq: &Cq) {
        cq.extended.has_their_poll.set(false);
        // SAFETY: libmlx5 has a poll open. It publishes the consumer index, which is ours too.
        unsafe { theirs(cq.extended.ops.end_poll)(object) };
        if LOCKS {
            cq.lock.unlock();
        }
    }
    // SAFETY: as in `start_poll`.
    unsafe {
        let cq = polled(object);
        if cq.extended.has_their_poll.get() {
            return end_theirs::<LOCKS>(object, cq);
        }
        cq.publish(cq.index());
        if LOCKS {
            cq.lock.unlock();
        }
    }
}

/// Defines readers of the current CQE. With `or theirs`, libmlx5 reads its own CQEs, since the
/// field depends on more than the CQE.
macro_rules! readers {
    ($($name:ident($cqe:ident $(, $cq:ident)?) -> $type:ty $(, or $theirs:ident)? = $value:expr;)+) => {$(
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
        unsafe extern "C" fn $name(object: *mut ibv_cq_ex) -> $type {
            // SAFETY: a reader is called during a poll, whose current CQE is not yet released.
            let cq = unsafe { polled(object) };
            // SAFETY: as above.
            let $cqe = unsafe { cq.extended.current.get().get() };
            $(if cq.extended.is_theirs.get() {
                #[cold]
                #[inline(never)]
                unsafe extern "C" fn read(object: *mut ibv_cq_ex, cq: &Cq) -> $type {
                    // SAFETY: libmlx5 has made the CQE its current one.
                    unsafe { $theirs(cq.extended.ops.$name)(object) }
                }
                // SAFETY: as above.
                return unsafe { read(object, cq) };
            })?
            $(let $cq = cq;)?
            $value
        }
    )+};
}

readers! {
    read_opcode(cqe, state) -> u32, or theirs = match cqe.op_own.opcode() {
        CqeOpcode::REQ => wc::send_opcode(cqe.wqe_opcode(), state.extended.umr_opcode.get()).unwrap_or(0),
        opcode if opcode.is_receive() => wc::receive_opcode(opcode),
        _ => 0,
    };
    read_wc_flags(cqe) -> u32, or theirs = wc::flags(cqe);
    read_vendor_err(cqe) -> u32 = wc::vendor_err(cqe);
    read_byte_len(cqe) -> u32 = cqe.byte_cnt.get();
    read_imm_data(cqe) -> u32 = wc::immediate(cqe);
    read_qp_num(cqe) -> u32 = cqe.qpn();
    read_src_qp(cqe) -> u32 = cqe.source_qpn();
    read_slid(cqe) -> u32 = cqe.slid.get().into();
    read_sl(cqe) -> u8 = cqe.sl();
    read_dlid_path_bits(cqe) -> u8 = wc::path_bits(cqe);
    read_completion_ts(cqe) -> u64 = cqe.timestamp.get();
    read_cvlan(cqe) -> u16 = cqe.vlan_info.get();
    // A frame's CQE has its flow tag in place of the QP number.
    read_flow_tag(cqe) -> u32 = cqe.qpn();
    read_completion_wallclock_ns(cqe, state) -> u64, or theirs = wallclock(state, cqe);
}

fn wallclock(cq: &Cq, cqe: &Cqe) -> u64 {
    if cq.extended.has_real_time {
        return cqe.timestamp.get();
    }
    let mut info = mlx5dv_clock_info::default();
    // SAFETY: the CQ's context is open. The call fails only while the kernel updates the clock.
    let read = |info: &mut _| unsafe {
        (cq.direct.mlx5.mlx5dv_get_clock_info)(cq.extended.ops.context, info)
    };
    const TRIES: usize = 1000;
    _ = (0..TRIES).find(|_| read(&mut info) != libc::EBUSY);
    let mlx5dv_clock_info { nsec, last_cycles, frac, mult, shift, mask } = info;
    ClockInfo { nsec, last_cycles, frac, mult, shift, mask }.nanoseconds(cqe.timestamp.get())
}

unsafe extern "C" fn read_tm_info(object: *mut ibv_cq_ex, info: *mut ibv_wc_tm_info) {
    // SAFETY: as for the other readers.
    unsafe {
        if let Ok((header, _)) =
            Tmh::read_from_prefix(polled(object).extended.current.get().get().as_bytes())
        {
            ((*info).tag, (*info).private) = (header.tag.get(), header.app_ctx.get());
        }
    }
}
