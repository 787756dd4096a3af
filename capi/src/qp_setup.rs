//! Making QPs and DC targets.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use mlx5_direct::{DcTarget, QpBuilder, QueuePair, Reliable, Route, Transport};

use crate::address::mlx5d_address;
use crate::arguments::{create, destroy, raw, required};
use crate::cq::{SharedCq, mlx5d_cq};
use crate::error::{Code, Result, status};
use crate::memory::mlx5d_pd;
use crate::options::apply;
use crate::qp::{Qp, mlx5d_qp};
use crate::recv::mlx5d_srq;
use crate::revision::{self, growing};
use crate::verbs::ibv_qp;

/// Reliable connected: every opcode, acknowledged and in order.
pub const MLX5D_RC: u32 = 2;
/// Unreliable connected: sends and writes, which may be lost.
pub const MLX5D_UC: u32 = 3;
/// Unreliable datagram: sends of one packet to any destination, which may be lost.
pub const MLX5D_UD: u32 = 4;
/// A DC initiator: all that RC has, to any number of DC targets. It takes no receives.
pub const MLX5D_DC: u32 = 255;

/// The settings of a QP or a DC target. Those that its transport lacks are ignored.
#[repr(C)]
pub struct mlx5d_qp_options {
    /// Set by mlx5d_options_init.
    pub size: u32,
    /// The send requests that can be outstanding, whatever their size. Default 128.
    pub send_depth: u32,
    /// The receives that can be posted, which may be 0. Default 128.
    pub recv_depth: u32,
    /// The longest list of a send request. Default 1.
    pub send_sges: u32,
    /// The longest list of a receive. Default 1.
    pub recv_sges: u32,
    /// The most inline bytes in a request. By default 64, or what the device allows.
    pub max_inline: u32,
    /// 1 to copy a lone small request to the device, which is the default unless the QP is adopted.
    /// A created QP with 1 gets a register of its own, and not one that it may have to lock. An
    /// adopted QP may have 1 only if nothing is posted through verbs to a QP of its thread domain,
    /// or, if it has none, to a QP of the context that has none.
    pub blueflame: u32,
    /// 1 lets a small message arrive inside its CQE, from where polling copies it, so the CPU must
    /// be able to write there. Default 0, or for an adopted QP 1, as in libmlx5.
    pub scatter_to_cqe: u32,
    /// The first packet's 24-bit sequence number. By default it is random, and new at each reset.
    pub psn: u32,
    /// On UD, the key that datagrams for this QP must carry. Default 0x11111111.
    pub qkey: u32,
    /// Waits 4.096 us times 2 to this power for an acknowledgement; 0 is for ever. Default 14.
    pub ack_timeout: u32,
    /// How often to resend after that time-out: up to 7. Default 7.
    pub retries: u32,
    /// How often to resend when the peer has no receive: up to 6, and 7 for ever. Default 7.
    pub rnr_retries: u32,
    /// How long the peer is told to wait for a receive, as `min_rnr_timer` of verbs. Default 12.
    pub rnr_timer: u32,
    /// The READs and atomics that may be on the wire. By default 16, or what the device allows.
    pub read_depth: u32,
    /// The port, from 1. By default the first that is active.
    pub port: u32,
    /// The source GID. By default on Ethernet the best of RoCE v2, and on InfiniBand no GRH.
    pub gid_index: u32,
    /// Caps the MTU below the port's, in bytes.
    pub mtu: u32,
    /// The SL. Default 0.
    pub service_level: u32,
    /// The GRH's traffic class, which on RoCE v2 is DSCP and ECN. Default 0.
    pub traffic_class: u32,
    /// The GRH's hop limit. Default 64.
    pub hop_limit: u32,
    /// The GRH's flow label. Default 0.
    pub flow_label: u32,
    /// The low bits of the source LID. Default 0.
    pub path_bits: u32,
    /// The partition. Default 0.
    pub pkey_index: u32,
    /// The key of a DC target. By default it is random.
    pub dc_key: u64,
}

growing!(options: mlx5d_qp_options = 104);

impl mlx5d_qp_options {
    fn route(&self) -> Result<Route> {
        Ok(apply!(Route::new(), self;
            port gid_index mtu service_level traffic_class hop_limit flow_label path_bits pkey_index))
    }

    fn reliable<T: Reliable>(&self, builder: QpBuilder<T>) -> Result<QpBuilder<T>> {
        Ok(apply!(builder, self; ack_timeout retries rnr_retries rnr_timer read_depth))
    }
}

/// What a QP is made from, whatever its transport.
struct Common<'a> {
    adopted: Option<NonNull<c_void>>,
    recv_cq: Option<&'a SharedCq>,
    srq: Option<&'a mlx5d_srq>,
    options: &'a mlx5d_qp_options,
}

impl Common<'_> {
    /// # Safety
    /// A QP to be adopted must keep the driver's rules.
    unsafe fn build<T: Transport>(&self, builder: QpBuilder<T>) -> Result<QueuePair<T>> {
        let mut builder = apply!(builder.route(self.options.route()?), self.options;
            send_depth recv_depth send_sges recv_sges max_inline blueflame scatter_to_cqe psn);
        if let Some(cq) = self.recv_cq {
            builder = builder.recv_cq(&cq.handle);
        }
        if let Some(srq) = self.srq {
            builder = builder.srq(&srq.0);
        }
        Ok(match self.adopted {
            // SAFETY: passed on to the caller.
            Some(qp) => unsafe { builder.adopt(qp) },
            None => builder.build(),
        }?)
    }
}

/// # Safety
/// As for [`mlx5d_qp_adopt`].
unsafe fn make(
    adopted: Option<NonNull<c_void>>,
    pd: Option<&mlx5d_pd>,
    transport: u32,
    [send_cq, recv_cq]: [*const mlx5d_cq; 2],
    srq: Option<&mlx5d_srq>,
    options: *const mlx5d_qp_options,
) -> Result<mlx5d_qp> {
    const KNOWN: &str = "MLX5D_RC, UC, UD or DC";
    // SAFETY: passed on to the caller.
    unsafe {
        let (pd, options) = (&required(pd, "pd")?.0, &revision::read(options)?);
        let SharedCq { handle: cq, raw } = required(mlx5d_cq::shared(send_cq), "send_cq")?;
        let common = Common { adopted, recv_cq: mlx5d_cq::shared(recv_cq), srq, options };
        let qp = match transport {
            MLX5D_RC => Qp::Rc(common.build(options.reliable(pd.rc(cq))?)?),
            MLX5D_UC => Qp::Uc(common.build(pd.uc(cq))?),
            MLX5D_UD => Qp::Ud(common.build(apply!(pd.ud(cq), options; qkey))?),
            MLX5D_DC => Qp::Dc(common.build(options.reliable(pd.dc(cq))?)?),
            _ => return Err(Code::invalid(format!("`transport` is {transport}, not {KNOWN}"))),
        };
        Ok(mlx5d_qp::new(qp, *raw))
    }
}

/// Makes a QP of MLX5D_RC, MLX5D_UC, MLX5D_UD or MLX5D_DC. It takes receives at once. RC and UC send
/// once they are connected, and the others at once.
///
/// `recv_cq` and `srq` may be null. Receives complete in the SRQ's CQ, `recv_cq` or else `send_cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_create(
    pd: Option<&mlx5d_pd>,
    transport: u32,
    send_cq: *const mlx5d_cq,
    recv_cq: *const mlx5d_cq,
    srq: Option<&mlx5d_srq>,
    options: *const mlx5d_qp_options,
    out: Option<&mut MaybeUninit<*mut mlx5d_qp>>,
) -> c_int {
    // SAFETY: the handles are null or live, and the options as large as they say.
    create(out, || unsafe { make(None, pd, transport, [send_cq, recv_cq], srq, options) })
}

/// Adopts a QP in RESET, INIT, RTR or RTS. Its PD, CQs and SRQ must have been adopted, and be passed
/// here. Its limits are its own, and so is `sq_sig_all`. On mlx5 a QP that verbs has posted to since
/// its last reset is refused. It has BlueFlame only with the option `blueflame`.
///
/// It must have no signatures and no out-of-order receives, and from now on only this library may
/// post to it. You may go on calling ibv_modify_qp, but call mlx5d_qp_reset in place of a move to
/// RESET, or beside it. A UD or DC QP in RESET goes to RTS here. One in INIT waits for your calls,
/// until its first doorbell or mlx5d_qp_address. If the QP has an SRQ, then between its RTR and this
/// call do not poll the SRQ's CQ, nor stop a queue of that CQ. Destroying the handle resets the QP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_adopt(
    ibv_qp: Option<NonNull<ibv_qp>>,
    pd: Option<&mlx5d_pd>,
    transport: u32,
    send_cq: *const mlx5d_cq,
    recv_cq: *const mlx5d_cq,
    srq: Option<&mlx5d_srq>,
    options: *const mlx5d_qp_options,
    out: Option<&mut MaybeUninit<*mut mlx5d_qp>>,
) -> c_int {
    create(out, || {
        let qp = required(ibv_qp, "ibv_qp")?.cast();
        // SAFETY: as in `mlx5d_qp_create`, and the rules of adoption are the driver's.
        unsafe { make(Some(qp), pd, transport, [send_cq, recv_cq], srq, options) }
    })
}

/// The receiving end of DC.
pub struct mlx5d_dct(pub(crate) DcTarget);

/// Makes a DC target, which at once serves any initiator that has its address: sends go to `srq`,
/// and the rest to the PD's MRs. It takes the options from `port` on, and `rnr_timer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_dct_create(
    pd: Option<&mlx5d_pd>,
    srq: Option<&mlx5d_srq>,
    options: *const mlx5d_qp_options,
    out: Option<&mut MaybeUninit<*mut mlx5d_dct>>,
) -> c_int {
    create(out, || {
        // SAFETY: the options are as large as they say.
        let options = unsafe { revision::read(options) }?;
        let builder = required(pd, "pd")?.0.dc_target(&required(srq, "srq")?.0);
        let builder = apply!(builder.route(options.route()?), options; rnr_timer);
        let has_key = options.dc_key != u64::MAX;
        Ok(mlx5d_dct(if has_key { builder.key(options.dc_key) } else { builder }.build()?))
    })
}

/// Destroys a DC target.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_dct_destroy(dct: Option<Box<mlx5d_dct>>) {
    destroy(dct);
}

/// Writes what an initiator needs to reach the target, the key included.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_dct_address(
    dct: Option<&mlx5d_dct>,
    address: Option<&mut MaybeUninit<mlx5d_address>>,
) -> c_int {
    status(|| {
        required(address, "address")?.write(mlx5d_address::new(required(dct, "dct")?.0.address()));
        Ok(())
    })
}

/// Returns the `ibv_qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_dct_raw(dct: Option<&mlx5d_dct>) -> *mut ibv_qp {
    raw(dct, |dct| dct.0.as_raw())
}
