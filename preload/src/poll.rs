//! `ibv_poll_cq` and `ibv_req_notify_cq`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use mlx5_direct::ffi::hw::CqeRef;
use mlx5_direct::ffi::*;

use crate::attach::Attached;
use crate::context::{Context, theirs};
use crate::cq::{Cq, Retired};
use crate::lock::Patience;
use crate::state::cq_state;
use crate::wc::fill;

pub(crate) unsafe extern "C" fn poll_cq(
    object: *mut ibv_cq,
    count: c_int,
    wcs: *mut ibv_wc,
) -> c_int {
    // SAFETY: the verb's preconditions hold, and the lock makes this thread the poller.
    unsafe {
        let Some(cq) = Cq::of(object) else { return lock_and_poll(object, count, wcs) };
        if count <= 0 || !cq.lock.try_lock_ours() {
            return lock_and_poll(object, count, wcs);
        }
        let Some(cqe) = cq.ready(cq.index()) else {
            cq.lock.unlock();
            return 0;
        };
        poll_successes(cq, count, wcs, cqe)
    }
}

/// Takes successes from `cqe` on, which is the next, and releases the lock. An empty poll
/// does not pay for this function's registers.
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "the ABI is for a jump from `poll_cq`")]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
unsafe extern "C" fn poll_successes(
    cq: &Cq,
    count: c_int,
    mut wc: *mut ibv_wc,
    mut cqe: CqeRef,
) -> c_int {
    let mut polled = 0;
    let index = loop {
        // SAFETY: as in `poll_cq`.
        unsafe {
            if !fill(&mut *wc, cqe.get(), cq.retire::<false>(cqe)) {
                return poll_any(cq, count, wc, polled);
            }
            (polled, wc) = (polled + 1, wc.add(1));
        }
        let index = cq.index().wrapping_add(polled as u32);
        match (polled != count).then(|| cq.ready(index)) {
            Some(Some(next)) => cqe = next,
            _ => break index,
        }
    };
    cq.release(index);
    cq.lock.unlock();
    polled
}

#[cold]
#[inline(never)]
unsafe extern "C" fn lock_and_poll(object: *mut ibv_cq, count: c_int, wcs: *mut ibv_wc) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe {
        match cq_state(object) {
            Some(cq) if cq.lock_to_poll(&mut Patience::default()) => poll_any(&cq, count, wcs, 0),
            Some(_) => 0,
            None => theirs(Context::of((*object).context).ops.poll_cq)(object, count, wcs),
        }
    }
}

/// Goes on with a poll that has `polled` completions before `wc`, and releases the lock. The consumer
/// index does not count them yet.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3,movbe"))]
unsafe extern "C" fn poll_any(
    cq: &Cq,
    count: c_int,
    mut wc: *mut ibv_wc,
    mut polled: c_int,
) -> c_int {
    let (mut index, mut patience) = (cq.index().wrapping_add(polled as u32), Patience::default());
    // A program that has exported the CQ may be keeping the doorbell record itself.
    let mut has_consumed = polled != 0;
    // SAFETY: as in `poll_cq`.
    unsafe {
        while polled < count
            && let Some(cqe) = cq.ready(index)
        {
            let got = match cq.retire::<true>(cqe) {
                Retired::Theirs => {
                    if has_consumed {
                        cq.set_index(index);
                    }
                    let wanted = theirs_in_a_row(cq, count - polled);
                    let got = theirs(cq.context.ops.poll_cq)(cq.object, wanted, wc);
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
        // SAFETY: the entry is ready, and lies after the consumer index.
        cq.ready(cq.index().wrapping_add(*ahead as u32))
            .is_some_and(|cqe| unsafe { cq.is_theirs(cqe) })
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
