//! The functions of mlx5dv that this library interposes, since they pass a context's hooks.
//!
//! A program that looks one up with `dlsym` passes these too. Its queues are noticed later, and left.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mlx5_direct::ffi::*;

use crate::attach::Attached;
use crate::context::Context;
use crate::library::{Library, Mlx5dv};
use crate::qp::Qp;
use crate::report::Reason;
use crate::setup::{made_extended_qp, modifying};
use crate::sharing::sharing;
use crate::state::{cq_state, new_extended_cq, srq_state};

/// The functions that the caller meant, and the context if its queues can be taken.
fn find(context: *mut ibv_context) -> (Mlx5dv, Option<Arc<Context>>) {
    let context = Context::find(context);
    let own = context.as_ref().map(|context| context.mlx5dv).filter(|own| own.init_obj.is_some());
    let functions = own.unwrap_or_else(|| Mlx5dv::of(Library::libmlx5().as_ref()));
    (functions, context.filter(|context| context.direct.is_ok()))
}

fn unsupported<T>() -> *mut T {
    // SAFETY: each thread has its own `errno`.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    ptr::null_mut()
}

/// Makes a CQ, whose QPs are left unless `own` only chooses the size of a CQE.
///
/// # Safety
/// As for the function of libmlx5.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_create_cq(
    of: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
    own: *mut mlx5dv_cq_init_attr,
) -> *mut ibv_cq_ex {
    let (functions, context) = find(of);
    let Some(create) = functions.create_cq else { return unsupported() };
    // SAFETY: passed on to the caller. The new CQ is not yet the program's.
    unsafe {
        let object = create(of, attr, own);
        if let Some(context) = context.filter(|_| !object.is_null()) {
            new_extended_cq(context, object, &*attr);
            if !own.is_null()
                && (*own).comp_mask & !MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE != 0
                && let Some(cq) = cq_state(object.cast())
            {
                sharing().leave_cq(&cq, Reason::MadeByMlx5dv);
            }
        }
        object
    }
}

/// Makes a QP, which is taken if `own` only chooses whether data is scattered to CQEs.
///
/// # Safety
/// As for the function of libmlx5.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_create_qp(
    of: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
    own: *mut mlx5dv_qp_init_attr,
) -> *mut ibv_qp {
    const SCATTER: u32 =
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
    let (functions, context) = find(of);
    let Some(create) = functions.create_qp else { return unsupported() };
    // SAFETY: as in `mlx5dv_create_cq`.
    unsafe {
        let object = create(of, attr, own);
        let is_plain = own.is_null()
            || match (*own).comp_mask {
                0 => true,
                MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS => (*own).create_flags & !SCATTER == 0,
                _ => false,
            };
        if let Some(context) = context.filter(|_| is_plain) {
            made_extended_qp(context, object, attr);
        }
        object
    }
}

/// Runs a firmware command on a QP. libmlx5 follows the QP's state from the opcode, and so do we.
///
/// # Safety
/// As for the function of libmlx5.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_devx_qp_modify(
    object: *mut ibv_qp,
    command: *const c_void,
    command_len: usize,
    reply: *mut c_void,
    reply_len: usize,
) -> c_int {
    const RST2INIT: u16 = 0x502;
    const INIT2RTR: u16 = 0x503;
    const RTR2RTS: u16 = 0x504;
    const RTS2RTS: u16 = 0x505;
    const SQERR2RTS: u16 = 0x506;
    const TO_RST: u16 = 0x50a;
    const SQD2RTS: u16 = 0x50c;
    const INIT2INIT: u16 = 0x50e;
    // SAFETY: passed on to the caller. A command starts with its opcode.
    unsafe {
        let (functions, context) = find((*object).context);
        let Some(modify) = functions.devx_qp_modify else { return libc::EOPNOTSUPP };
        let modify = || modify(object, command, command_len, reply, reply_len);
        let has_opcode = !command.is_null() && command_len >= size_of::<u16>();
        let Some(context) = context.filter(|_| has_opcode) else {
            return modify();
        };
        let state = match u16::from_be_bytes(*command.cast()) {
            TO_RST => IBV_QPS_RESET,
            RST2INIT | INIT2INIT => IBV_QPS_INIT,
            INIT2RTR => IBV_QPS_RTR,
            RTR2RTS | RTS2RTS | SQERR2RTS | SQD2RTS => IBV_QPS_RTS,
            _ => return modify(),
        };
        modifying(context, object, state, false, modify)
    }
}

/// Exports objects, and leaves those that have had no post to libmlx5.
///
/// # Safety
/// As for the function of libmlx5.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_init_obj(objects: *mut mlx5dv_obj, types: u64) -> c_int {
    /// QP, CQ, SRQ, WQ, device memory, AH and PD. Each starts with its context.
    const VERBS_TYPES: u64 = 0x7f;
    // SAFETY: the struct has a pair of pointers for each type, of which the first is the object.
    unsafe {
        let object = match types & VERBS_TYPES {
            0 => ptr::null(),
            types => {
                *objects.cast::<*const *mut ibv_context>().add(2 * types.trailing_zeros() as usize)
            }
        };
        let (functions, context) =
            find(object.as_ref().map_or(ptr::null_mut(), |context| *context));
        if context.is_some() {
            exporting(objects, types);
        }
        functions.init_obj.map_or(libc::EOPNOTSUPP, |init_obj| init_obj(objects, types))
    }
}

/// Leaves the queues that the program is about to export.
///
/// # Safety
/// As for `mlx5dv_init_obj`.
unsafe fn exporting(objects: *const mlx5dv_obj, types: u64) {
    // SAFETY: each type's member names a live object.
    unsafe {
        if types & MLX5DV_OBJ_QP != 0
            && let Some(qp) = Qp::clone_of((*objects).qp_in)
        {
            sharing().leave_qp(qp, Reason::Exported);
        }
        if types & MLX5DV_OBJ_CQ != 0
            && let Some(cq) = cq_state((*objects).cq_in)
        {
            let mut sharing = sharing();
            // The mark is the program's now, even if it was hiding the CQ.
            cq.is_hidden.store(false, Relaxed);
            sharing.leave_cq(&cq, Reason::Exported);
        }
        if types & MLX5DV_OBJ_SRQ != 0 {
            let srq = srq_state((*objects).srq_in, Some(Reason::Exported));
            sharing().leave_srq(&srq, Reason::Exported);
        }
    }
}
