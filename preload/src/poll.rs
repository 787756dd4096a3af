//! `ibv_poll_cq` and `ibv_req_notify_cq`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use mlx5_direct::ffi::*;

use crate::attach::Attached;
use crate::context::{Context, theirs};
use crate::cq::{Cq, Patience, Retired};
use crate::state::cq_state;
use crate::wc::fill;

pub(crate) unsafe extern "C" fn poll_cq(
    object: *mut ibv_cq,
    count: c_int,
    wcs: *mut ibv_wc,
) -> c_int {
    // SAFETY: the verb's preconditions hold, and the lock makes this thread the poller.
    unsafe {
        let Some(cq) = Cq::of(object).filter(|cq| cq.lock.try_lock_ours()) else {
            return lock_and_poll(object, count, wcs);
        };
        if count <= 0 || cq.ready(cq.index()).is_none() {
            cq.lock.unlock();
            return 0;
        }
        poll_plain(object, count, wcs, cq)
    }
}

/// Takes successes while they are plain, and releases the lock. An empty poll does not pay for this
/// function's registers.
#[inline(never)]
unsafe extern "C" fn poll_plain(
    object: *mut ibv_cq,
    count: c_int,
    wcs: *mut ibv_wc,
    cq: &Cq,
) -> c_int {
    let first = cq.index();
    let (mut index, mut wc, end) = (first, wcs, first.wrapping_add(count as u32));
    // SAFETY: as in `poll_cq`.
    unsafe {
        while let Some(cqe) = cq.ready(index) {
            let Some(retired) = cq.retire_plain(cqe) else {
                cq.set_index(index);
                return poll_any(object, count, wc, cq, index.wrapping_sub(first) as c_int);
            };
            fill(&mut *wc, cqe.get(), retired);
            (index, wc) = (index.wrapping_add(1), wc.add(1));
            if index == end {
                break;
            }
        }
    }
    cq.release(index);
    cq.lock.unlock();
    index.wrapping_sub(first) as c_int
}

#[cold]
#[inline(never)]
unsafe extern "C" fn lock_and_poll(object: *mut ibv_cq, count: c_int, wcs: *mut ibv_wc) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe {
        match cq_state(object) {
            Some(cq) if cq.lock_to_poll(&mut Patience::default()) => {
                poll_any(object, count, wcs, &cq, 0)
            }
            Some(_) => 0,
            None => theirs(Context::of((*object).context).ops.poll_cq)(object, count, wcs),
        }
    }
}

/// Goes on with a poll that has `polled` completions before `wc`, and releases the lock.
#[inline(never)]
unsafe extern "C" fn poll_any(
    object: *mut ibv_cq,
    count: c_int,
    mut wc: *mut ibv_wc,
    cq: &Cq,
    mut polled: c_int,
) -> c_int {
    let (mut index, mut patience) = (cq.index(), Patience::default());
    // A program that has exported the CQ may be keeping the doorbell record itself.
    let mut has_consumed = polled != 0;
    // SAFETY: as in `poll_cq`.
    unsafe {
        while polled < count
            && let Some(cqe) = cq.ready(index)
        {
            let got = match cq.retire(cqe) {
                Retired::Theirs => {
                    cq.set_index(index);
                    let wanted = theirs_in_a_row(cq, count - polled);
                    let got = theirs(cq.context.ops.poll_cq)(object, wanted, wc);
                    (index, has_consumed) = (cq.index(), false);
                    if got < wanted {
                        polled = if got < 0 { got } else { polled + got };
                        break;
                    }
                    got
                }
                Retired::Stopping if polled != 0 => break,
                Retired::Stopping => {
                    cq.release(index);
                    if !cq.wait_for_stop(&mut patience) {
                        return 0;
                    }
                    index = cq.index();
                    0
                }
                retired => {
                    (index, has_consumed) = (index.wrapping_add(1), true);
                    fill(&mut *wc, cqe.get(), retired).into()
                }
            };
            (polled, wc) = (polled + got, wc.add(got as usize));
        }
    }
    if has_consumed {
        cq.release(index);
    }
    cq.lock.unlock();
    polled
}

/// How many CQEs libmlx5 may take, up to `max`, given that the next one is its own.
#[inline(never)]
fn theirs_in_a_row(cq: &Cq, max: c_int) -> c_int {
    let is_theirs = |ahead: &c_int| {
        cq.ready(cq.index().wrapping_add(*ahead as u32)).is_some_and(|cqe| cq.is_theirs(cqe))
    };
    1 + (1..max).take_while(is_theirs).count() as c_int
}

pub(crate) unsafe extern "C" fn req_notify_cq(object: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the verb's preconditions hold.
    let Some(cq) = (unsafe { Cq::of(object) }) else {
        // SAFETY: as above.
        return unsafe { first_req_notify_cq(object, solicited_only) };
    };
    cq.arm(solicited_only != 0);
    0
}

/// Has the CQ's events counted from its first.
#[cold]
#[inline(never)]
unsafe extern "C" fn first_req_notify_cq(object: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the verb's preconditions hold.
    unsafe {
        match cq_state(object) {
            Some(_) => req_notify_cq(object, solicited_only),
            None => {
                theirs(Context::of((*object).context).ops.req_notify_cq)(object, solicited_only)
            }
        }
    }
}

/// `ibv_get_cq_event` calls this for each event. libmlx5 uses the count only to arm a CQ.
pub(crate) unsafe extern "C" fn cq_event(object: *mut ibv_cq) {
    // SAFETY: the event's CQ is live.
    unsafe {
        match Cq::of(object) {
            Some(cq) => _ = cq.events.fetch_add(1, Relaxed),
            None => theirs(Context::of((*object).context).ops.cq_event)(object),
        }
    }
}
