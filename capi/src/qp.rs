//! Connecting, querying, draining and destroying a QP.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Instant;

use mlx5_direct::{
    Dc, DoorbellKind, PostError, QpState, QueueCounters, QueuePair, Rc, ReceiveQueue, Uc, Ud,
};

use crate::address::mlx5d_address;
use crate::arguments::{destroy, out_array, raw, required, timeout};
use crate::completion::mlx5d_wc;
use crate::cq::{self, mlx5d_cq};
use crate::error::{Code, MLX5D_ERR_TIMED_OUT, Result, counting, ensure, status};
use crate::revision::{growing, query};
use crate::verbs::ibv_qp;

/// The QP takes receives, and waits to be connected.
pub const MLX5D_QP_UNCONNECTED: u32 = 1;
/// The QP takes all requests.
pub const MLX5D_QP_READY: u32 = 2;
/// A completion reported an error, or the QP was aborted. It takes nothing until it is reset.
pub const MLX5D_QP_FAILED: u32 = 3;

/// A queue pair (`ibv_qp`): a send queue and a receive queue, which two threads may use at once.
///
/// mlx5d_qp_receive, mlx5d_qp_refill and mlx5d_qp_recv_counters use its receive half. mlx5d_qp_query,
/// mlx5d_qp_reset and mlx5d_qp_destroy use both halves. Every other call uses its send half.
pub struct mlx5d_qp {
    pub(crate) send: Qp,
    /// Identifies the send CQ, and is never dereferenced.
    send_cq: *mut c_void,
    /// Dropped after the send half, which stops the QP.
    recv: OwnLine<Option<ReceiveQueue>>,
}

/// Keeps what one thread reads out of the cache lines that the other writes.
#[repr(align(64))]
struct OwnLine<T>(T);

pub(crate) enum Qp {
    Rc(QueuePair<Rc>),
    Uc(QueuePair<Uc>),
    Ud(QueuePair<Ud>),
    Dc(QueuePair<Dc>),
}

/// Runs `$body` on a [`Qp`] of any transport.
macro_rules! any {
    ($of:expr, $qp:ident => $body:expr) => {
        match $of {
            $crate::qp::Qp::Rc($qp) => $body,
            $crate::qp::Qp::Uc($qp) => $body,
            $crate::qp::Qp::Ud($qp) => $body,
            $crate::qp::Qp::Dc($qp) => $body,
        }
    };
}

pub(crate) use any;

impl mlx5d_qp {
    pub(crate) fn new(mut send: Qp, send_cq: *mut c_void) -> Self {
        let recv = OwnLine(any!(&mut send, qp => qp.take_receive_queue()));
        Self { send, send_cq, recv }
    }
}

/// Borrows only the send half, since another thread may have the receive half.
///
/// # Safety
/// `qp` must be null or live, and nothing else may use this half meanwhile.
#[inline(always)]
pub(crate) unsafe fn send_half<'a>(qp: *mut mlx5d_qp) -> Result<&'a mut Qp> {
    // SAFETY: passed on to the caller.
    required((!qp.is_null()).then(|| unsafe { &mut (*qp).send }), "qp")
}

/// # Safety
/// `qp` must be null or live, and nothing may change this half meanwhile.
#[inline(always)]
pub(crate) unsafe fn send_half_ref<'a>(qp: *const mlx5d_qp) -> Result<&'a Qp> {
    // SAFETY: passed on to the caller.
    required((!qp.is_null()).then(|| unsafe { &(*qp).send }), "qp")
}

/// # Safety
/// As for [`send_half`].
#[inline(always)]
pub(crate) unsafe fn recv_half<'a>(qp: *mut mlx5d_qp) -> Result<&'a mut ReceiveQueue> {
    const NO_RECEIVE_QUEUE: PostError =
        PostError::Unsupported("the QP has no receive queue: post to its SRQ, or set recv_depth");
    // SAFETY: passed on to the caller.
    let half = required((!qp.is_null()).then(|| unsafe { &mut (*qp).recv.0 }), "qp")?;
    Ok(half.as_mut().ok_or(NO_RECEIVE_QUEUE)?)
}

/// # Safety
/// `qp` must be null or live, and nothing may change its receive half meanwhile.
pub(crate) unsafe fn recv_counters(qp: *const mlx5d_qp) -> Result<QueueCounters> {
    // SAFETY: passed on to the caller.
    let half = required((!qp.is_null()).then(|| unsafe { &(*qp).recv.0 }), "qp")?;
    Ok(half.as_ref().map(ReceiveQueue::counters).unwrap_or_default())
}

/// A QP's state and limits.
#[repr(C)]
pub struct mlx5d_qp_info {
    /// The QP number, as in `qp_num` of its completions.
    pub qpn: u32,
    /// An MLX5D_QP_*, as far as polling has shown.
    pub state: u32,
    /// The send requests that can be outstanding.
    pub send_depth: u32,
    /// The receives that can be posted; 0 with an SRQ.
    pub recv_depth: u32,
    /// The longest list of a send request.
    pub send_sges: u32,
    /// The longest list of a receive.
    pub recv_sges: u32,
    /// The most inline bytes in a request.
    pub max_inline: u32,
    /// 1 if the QP has a BlueFlame register, or else 0.
    pub blueflame: u32,
    /// The send requests that have been posted and not yet retired by a poll.
    pub send_outstanding: u32,
    /// The receives that have been posted and not yet polled.
    pub recv_outstanding: u32,
}

growing!(info: mlx5d_qp_info = 40);

/// Stops a QP at once and destroys it. Outstanding requests still come out of its CQs, completed or
/// flushed, and until then the memory of receives, READs and atomics must stay.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_qp_destroy(qp: Option<Box<mlx5d_qp>>) {
    destroy(qp);
}

/// Returns the `ibv_qp`, for settings such as ECE or the LAG port. Never post to it through verbs.
/// Change its state through verbs only if it was adopted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_raw(qp: *const mlx5d_qp) -> *mut ibv_qp {
    // SAFETY: this thread has the send half.
    raw((!qp.is_null()).then(|| unsafe { &(*qp).send }), |qp| any!(qp, qp => qp.as_raw()))
}

/// Fills `info`, whose `sizeof` is `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_query(
    qp: Option<&mlx5d_qp>,
    info: *mut mlx5d_qp_info,
    size: usize,
) -> c_int {
    let get = || {
        let mlx5d_qp { send, recv, .. } = required(qp, "qp")?;
        Ok(any!(send, qp => describe(qp, recv.0.as_ref())))
    };
    // SAFETY: the caller has `size` bytes there.
    unsafe { query(info, size, get) }
}

fn describe<T>(qp: &QueuePair<T>, recv: Option<&ReceiveQueue>) -> mlx5d_qp_info {
    let (limits, receives) = (qp.limits(), recv.map(ReceiveQueue::counters).unwrap_or_default());
    mlx5d_qp_info {
        qpn: qp.qpn(),
        state: match qp.state() {
            QpState::Unconnected => MLX5D_QP_UNCONNECTED,
            QpState::Ready => MLX5D_QP_READY,
            _ => MLX5D_QP_FAILED,
        },
        send_depth: limits.send_depth as u32,
        recv_depth: limits.recv_depth as u32,
        send_sges: limits.send_sges as u32,
        recv_sges: limits.recv_sges as u32,
        max_inline: limits.max_inline as u32,
        blueflame: (qp.doorbell() == DoorbellKind::BlueFlame).into(),
        send_outstanding: qp.send_outstanding() as u32,
        recv_outstanding: (receives.posted - receives.completed) as u32,
    }
}

/// Writes what a peer needs to reach the QP. A reset changes the PSN, so exchange it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_address(
    qp: *const mlx5d_qp,
    address: Option<&mut MaybeUninit<mlx5d_address>>,
) -> c_int {
    status(|| {
        // SAFETY: this thread has the send half.
        let local = any!(unsafe { send_half_ref(qp) }?, qp => qp.address());
        required(address, "address")?.write(mlx5d_address::new(local));
        Ok(())
    })
}

/// Connects an RC or UC QP to `peer`, which must connect back before it can receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_connect(
    qp: *mut mlx5d_qp,
    peer: Option<&mlx5d_address>,
) -> c_int {
    status(|| {
        // SAFETY: this thread has the send half.
        let (qp, peer) = (unsafe { send_half(qp) }?, required(peer, "peer")?.parse()?);
        match qp {
            Qp::Rc(qp) => Ok(qp.connect(&peer)?),
            Qp::Uc(qp) => Ok(qp.connect(&peer)?),
            _ => Err(Code::invalid("a UD or DC QP is not connected: make a destination")),
        }
    })
}

/// Returns MLX5D_ERR_FAILED if the QP has failed. Then mlx5d_last_error has the first cause, apart
/// from the flushes that followed, and both ends of the path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_check(qp: *const mlx5d_qp) -> c_int {
    // SAFETY: this thread has the send half.
    status(|| Ok(any!(unsafe { send_half_ref(qp) }?, qp => qp.check())?))
}

/// Stops a QP at once, and leaves it failed. The next polls complete every outstanding request. A
/// receive that another thread posts at that very moment may wait for the reset or the destruction.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_abort(qp: *mut mlx5d_qp) -> c_int {
    // SAFETY: this thread has the send half.
    status(|| Ok(any!(unsafe { send_half(qp) }?, qp => qp.abort())?))
}

/// Aborts a QP, and makes it as new. The old requests keep their slots until they have been polled.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_qp_reset(qp: Option<&mut mlx5d_qp>) -> c_int {
    status(|| {
        let mlx5d_qp { send, recv, .. } = required(qp, "qp")?;
        Ok(any!(send, qp => reset(qp, &mut recv.0))?)
    })
}

fn reset<T>(qp: &mut QueuePair<T>, recv: &mut Option<ReceiveQueue>) -> mlx5_direct::Result<()> {
    if let Some(half) = recv.take() {
        qp.restore_receive_queue(half).expect("the half is this QP's");
    }
    let result = qp.reset();
    *recv = qp.take_receive_queue();
    result
}

/// Rings, and if the newest request is unsignalled adds a hidden one, so that polling will retire
/// them all. It is the part of mlx5d_qp_drain for when another thread polls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_signal_tail(qp: *mut mlx5d_qp) -> c_int {
    // SAFETY: this thread has the send half.
    status(|| Ok(any!(unsafe { send_half(qp) }?, qp => qp.signal_tail())?))
}

/// Rings, and polls the QP's send CQ until no send request is outstanding, signalled or not.
///
/// If the CQ has completions, of any QP, the call writes up to `max` and returns their number: call
/// it again. Once the queue is empty it returns 0, or MLX5D_ERR_FAILED as mlx5d_qp_check does. If
/// neither happens within `timeout_ms`, it returns MLX5D_ERR_TIMED_OUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_drain(
    qp: *mut mlx5d_qp,
    cq: *mut mlx5d_cq,
    wc: *mut mlx5d_wc,
    max: usize,
    timeout_ms: c_int,
) -> c_int {
    counting(|| {
        // SAFETY: this thread has the send half, and `send_cq` is never written.
        let (qp, send_cq) = unsafe { (send_half(qp)?, (*qp).send_cq) };
        // SAFETY: this thread has the CQ, and room for `max`.
        let (cq, room) = unsafe { (mlx5d_cq::queue(cq)?, out_array(wc, max, "wc")?) };
        ensure!(cq.as_raw() == send_cq, "drain needs the CQ that the QP's sends complete in");
        ensure!(max > 0, "`max` is 0, but drain needs room for a completion");
        let (start, mut is_late) = (Instant::now(), false);
        loop {
            let left = any!(&*qp, qp => qp.send_outstanding());
            if left == 0 || is_late {
                any!(&*qp, qp => qp.check())?;
                let text =
                    || format!("{left} request(s) are still outstanding: wait on, or abort the QP");
                return if left == 0 { Ok(0) } else { Err(Code::new(MLX5D_ERR_TIMED_OUT, text())) };
            }
            // A full queue has a CQE due, so polling makes room for the next try.
            let _ = any!(&mut *qp, qp => qp.signal_tail());
            match cq::poll(cq, room) {
                0 => std::thread::yield_now(),
                count => return Ok(count),
            }
            is_late = start.elapsed() >= timeout(timeout_ms);
        }
    })
}
