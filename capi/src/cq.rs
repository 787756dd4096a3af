//! Completion queues, and the channels on which to sleep.

use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::slice;

use mlx5_direct::{
    Completion, CompletionChannel, CompletionQueue, CqBuilder, CqHandle, Operation, Wait, WakeOn,
};

use crate::arguments::{array, create, destroy, out_array, raw, required, timeout};
use crate::completion::mlx5d_wc;
use crate::device::mlx5d_device;
use crate::error::{Code, Result, counting, ensure, status};
use crate::options::{apply, setting};
use crate::revision::{self, growing};
use crate::verbs::{ibv_comp_channel, ibv_cq};

/// Any completion wakes a waiting thread.
pub const MLX5D_WAKE_ANY: u32 = 0;
/// Only a failure, or the receive of a message with MLX5D_SEND_SOLICITED, wakes a waiting thread.
pub const MLX5D_WAKE_SOLICITED: u32 = 1;

/// A completion queue (`ibv_cq`), for any number of queues. It cannot overrun unless `unchecked`.
pub struct mlx5d_cq {
    pub(crate) queue: CompletionQueue,
    shared: SharedCq,
}

/// The part that other threads may read while the CQ is polled.
pub(crate) struct SharedCq {
    pub(crate) handle: CqHandle,
    pub(crate) raw: *mut c_void,
}

impl mlx5d_cq {
    fn new(queue: CompletionQueue) -> Self {
        Self { shared: SharedCq { handle: queue.handle(), raw: queue.as_raw() }, queue }
    }

    /// # Safety
    /// `cq` must be null or live, and nothing else may use this part meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn queue<'a>(cq: *mut Self) -> Result<&'a mut CompletionQueue> {
        // SAFETY: passed on to the caller.
        required((!cq.is_null()).then(|| unsafe { &mut (*cq).queue }), "cq")
    }

    /// # Safety
    /// `cq` must be null or live.
    pub(crate) unsafe fn shared<'a>(cq: *const Self) -> Option<&'a SharedCq> {
        // SAFETY: passed on to the caller. This part is never written.
        (!cq.is_null()).then(|| unsafe { &(*cq).shared })
    }
}

/// A completion channel (`ibv_comp_channel`): what one thread sleeps on, for any number of CQs.
pub struct mlx5d_channel(CompletionChannel);

/// The settings of a CQ.
#[repr(C)]
pub struct mlx5d_cq_options {
    /// Set by mlx5d_options_init.
    pub size: u32,
    /// 1 lets queues of any total depth share the CQ: each request takes an entry when it is posted,
    /// or is refused as MLX5D_ERR_FULL. That costs an atomic operation, and posted receives hold
    /// entries too. By default each queue reserves its whole depth when it is made.
    pub credits: u32,
    /// 64 or 128 bytes. By default MLX5_CQE_SIZE in the environment decides.
    pub cqe_size: u32,
    /// 1 lets queues of any total depth share the CQ at no cost, and leaves the accounting to you,
    /// as verbs does. The CQEs that are not yet polled must never be more than its entries, or the
    /// behaviour is undefined. It rules out `credits`. Default 0. Since revision 2. Count a CQE for:
    /// - each receive, each signalled request, and each outstanding request of a QP that fails;
    /// - each half of a send queue's depth, since the library signals by itself;
    /// - each mlx5d_qp_signal_tail or mlx5d_qp_drain;
    /// - each READ and atomic of an adopted QP with `scatter_to_cqe`;
    /// - each request of an adopted QP that was created with `sq_sig_all`.
    pub unchecked: u32,
}

growing!(options: mlx5d_cq_options = 12);

/// # Safety
/// As for [`revision::read`], and the caller must keep the rule of `unchecked` if that is set.
unsafe fn builder(
    device: Option<&mlx5d_device>,
    channel: Option<&mlx5d_channel>,
    options: *const mlx5d_cq_options,
) -> Result<CqBuilder> {
    // SAFETY: passed on to the caller.
    let options = unsafe { revision::read(options) }?;
    let mut builder = apply!(required(device, "device")?.0.cq_builder(), options; cqe_size);
    let credits = setting(options.credits, "credits")? == Some(true);
    if setting(options.unchecked, "unchecked")? == Some(true) {
        ensure!(!credits, "set only one of `credits` and `unchecked`");
        // SAFETY: passed on to the caller.
        builder = unsafe { builder.unchecked() };
    } else if credits {
        builder = builder.credits();
    }
    Ok(channel.into_iter().fold(builder, |builder, channel| builder.channel(&channel.0)))
}

/// Makes a CQ for queues whose depths add up to at most `entries`. `channel` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_create(
    device: Option<&mlx5d_device>,
    entries: usize,
    channel: Option<&mlx5d_channel>,
    options: *const mlx5d_cq_options,
    out: Option<&mut MaybeUninit<*mut mlx5d_cq>>,
) -> c_int {
    // SAFETY: the options are as large as they say, and the caller keeps their rules.
    create(out, || Ok(mlx5d_cq::new(unsafe { builder(device, channel, options) }?.build(entries)?)))
}

/// Adopts a CQ that is empty and not compressed. No request that was posted through verbs may still
/// complete in it. One in 64 of its entries, and at most 64, is kept back. To sleep on it, adopt its
/// channel and pass that, and first acknowledge the events that you have taken.
///
/// From now on only this library may poll or arm it, and post to the queues that complete in it.
/// Afterwards it can only be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_adopt(
    ibv_cq: Option<NonNull<ibv_cq>>,
    device: Option<&mlx5d_device>,
    channel: Option<&mlx5d_channel>,
    options: *const mlx5d_cq_options,
    out: Option<&mut MaybeUninit<*mut mlx5d_cq>>,
) -> c_int {
    create(out, || {
        let cq = required(ibv_cq, "ibv_cq")?.cast();
        // SAFETY: the options are as large as they say, and the rules of adoption are the driver's.
        Ok(mlx5d_cq::new(unsafe { builder(device, channel, options)?.adopt(cq) }?))
    })
}

/// Destroys a CQ. Queues that still use it can complete nothing more.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_cq_destroy(cq: Option<Box<mlx5d_cq>>) {
    destroy(cq);
}

/// Returns the `ibv_cq`. Never poll, arm or resize it through verbs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_raw(cq: *const mlx5d_cq) -> *mut ibv_cq {
    // SAFETY: the handle is null or live.
    raw(unsafe { mlx5d_cq::shared(cq) }, |cq| cq.raw)
}

#[inline(always)]
pub(crate) fn poll(cq: &mut CompletionQueue, room: &mut [MaybeUninit<mlx5d_wc>]) -> usize {
    let mut cursor = WcCursor { next: room.as_mut_ptr(), hidden: 0 };
    cq.poll_into(&mut cursor, room.len()) - cursor.hidden
}

struct WcCursor {
    /// The next entry of the caller's array, which has room for every completion of one poll.
    next: *mut MaybeUninit<mlx5d_wc>,
    /// The completions that were left out.
    hidden: usize,
}

impl Extend<Completion> for WcCursor {
    #[inline(always)]
    fn extend<I: IntoIterator<Item = Completion>>(&mut self, completions: I) {
        // C posts no `Buffer`, so there is nothing to drop.
        let mut completions = ManuallyDrop::new(completions.into_iter());
        while let Some(completion) = completions.next().map(ManuallyDrop::new) {
            // The NOP that signals a tail shows if it fails, but it is not the caller's request.
            if completion.result().is_ok() || completion.operation() != Operation::Nop {
                // SAFETY: there is room.
                unsafe {
                    mlx5d_wc::write(&mut *self.next, &completion);
                    self.next = self.next.add(1);
                }
            } else {
                self.hidden += 1;
            }
        }
    }
}

/// Writes up to `max` completions, and returns their number. It never waits, and returns at most 64
/// at a time, so more may be ready. Polling is also what frees the slots of send and receive
/// queues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_poll(cq: *mut mlx5d_cq, wc: *mut mlx5d_wc, max: usize) -> c_int {
    // SAFETY: this thread has the CQ, and room for `max`.
    unsafe {
        if cq.is_null() || wc.is_null() || max > c_int::MAX as usize {
            return refuse_poll(cq, wc, max);
        }
        // Most polls find nothing, and they need not pay for the registers that the others save.
        let queue = &mut (*cq).queue;
        if queue.is_idle() { 0 } else { poll_ready(queue, wc, max) }
    }
}

/// This and `poll_ready` are `extern "C"` so that they cannot unwind, and are reached by a jump.
#[cold]
#[inline(never)]
unsafe extern "C" fn refuse_poll(cq: *mut mlx5d_cq, wc: *mut mlx5d_wc, max: usize) -> c_int {
    // SAFETY: passed on to the caller. Only an empty array passes the checks.
    status(|| unsafe { mlx5d_cq::queue(cq).and_then(|_| out_array(wc, max, "wc")).map(drop) })
}

#[inline(never)]
unsafe extern "C" fn poll_ready(
    queue: &mut CompletionQueue,
    wc: *mut mlx5d_wc,
    max: usize,
) -> c_int {
    // SAFETY: the caller has room for `max` there.
    counting(|| Ok(poll(queue, unsafe { slice::from_raw_parts_mut(wc.cast(), max) })))
}

fn wake_on(wake: u32) -> Result<WakeOn> {
    match wake {
        MLX5D_WAKE_ANY => Ok(WakeOn::Any),
        MLX5D_WAKE_SOLICITED => Ok(WakeOn::Solicited),
        _ => Err(Code::invalid(format!("`wake` is {wake}, not an MLX5D_WAKE_*"))),
    }
}

/// Asks for one event on the CQ's channel, for an MLX5D_WAKE_*. Returns 1 if it is safe to sleep,
/// and 0 if there is something to poll already, for which no event may come.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_arm(cq: *mut mlx5d_cq, wake: u32) -> c_int {
    // SAFETY: this thread has the CQ.
    counting(|| Ok(unsafe { mlx5d_cq::queue(cq) }?.arm(wake_on(wake)?)?.into()))
}

/// Makes a channel.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_channel_create(
    device: Option<&mlx5d_device>,
    out: Option<&mut MaybeUninit<*mut mlx5d_channel>>,
) -> c_int {
    create(out, || Ok(mlx5d_channel(required(device, "device")?.0.completion_channel()?)))
}

/// Adopts a completion channel, and makes its descriptor non-blocking. Only this library
/// may take events from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_channel_adopt(
    ibv_comp_channel: Option<NonNull<ibv_comp_channel>>,
    device: Option<&mlx5d_device>,
    out: Option<&mut MaybeUninit<*mut mlx5d_channel>>,
) -> c_int {
    create(out, || {
        let channel = required(ibv_comp_channel, "ibv_comp_channel")?;
        let device = &required(device, "device")?.0;
        // SAFETY: a channel is live, and its first field is its context.
        let is_ours = unsafe { channel.cast::<*mut c_void>().read() } == device.as_raw();
        ensure!(is_ours, "the channel belongs to another context: adopt that first");
        // SAFETY: the rules of adoption are the driver's.
        Ok(mlx5d_channel(unsafe { device.adopt_completion_channel(channel.cast()) }?))
    })
}

/// Destroys the handle. The channel is freed after its CQs.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_channel_destroy(channel: Option<Box<mlx5d_channel>>) {
    destroy(channel);
}

/// Returns the `ibv_comp_channel`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_channel_raw(channel: Option<&mlx5d_channel>) -> *mut ibv_comp_channel {
    raw(channel, |channel| channel.0.as_raw())
}

/// Sleeps until one of `count` CQs of this channel has something to poll, with no lost wake-up.
/// Returns 1, or 0 if the time ran out. The poll may still return nothing: some CQEs only free
/// slots.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_channel_wait(
    channel: Option<&mut mlx5d_channel>,
    cqs: *const *mut mlx5d_cq,
    count: usize,
    wake: u32,
    timeout_ms: c_int,
) -> c_int {
    counting(|| {
        let channel = required(channel, "channel")?;
        let wait = Wait::up_to(timeout(timeout_ms)).wake_on(wake_on(wake)?);
        // SAFETY: the caller has `count` handles there.
        let mut cqs = unsafe { array(cqs, count, "cqs") }?.to_vec();
        cqs.sort_unstable();
        cqs.dedup();
        // SAFETY: this thread has the CQs, and each is named once.
        let cqs = cqs.into_iter().map(|cq| unsafe { mlx5d_cq::queue(cq) });
        Ok(channel.0.wait(&mut cqs.collect::<Result<Vec<_>>>()?, wait)?.into())
    })
}

/// Returns the descriptor for an event loop of your own. Do not read or close it. When it is
/// readable, call mlx5d_channel_acknowledge; then poll and arm each CQ until arming returns 1.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_channel_fd(channel: Option<&mlx5d_channel>) -> c_int {
    counting(|| Ok(required(channel, "channel")?.0.as_raw_fd() as usize))
}

/// Takes every event that has arrived, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_channel_acknowledge(channel: Option<&mut mlx5d_channel>) -> c_int {
    status(|| Ok(required(channel, "channel")?.0.acknowledge()?))
}
