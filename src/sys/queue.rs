//! CQs, SRQs and QPs.

use std::ffi::{c_int, c_uint};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::context::export;
use super::handle::{Handle, check, clear_errno};
use super::mlx5dv::*;
use super::verbs::*;
use super::{Channel, Context, Mlx5, Pd, ThreadDomain};

pub(crate) struct Cq {
    handle: Handle<ibv_cq>,
    _channel: Option<Arc<Channel>>,
    pub(crate) context: Arc<Context>,
}

impl Cq {
    /// `cqe_size` asks libmlx5 for entries of that size; without it the library chooses.
    pub(crate) fn new(
        context: Arc<Context>,
        entries: u32,
        channel: Option<Arc<Channel>>,
        cqe_size: Option<(&Mlx5, u16)>,
    ) -> io::Result<Self> {
        let (verbs, raw_channel) =
            (context.verbs, channel.as_ref().map_or(ptr::null_mut(), |c| c.as_ptr()));
        clear_errno();
        // SAFETY: the context and the channel are live, and the CQ keeps them so. An `ibv_cq_ex`
        // starts with an `ibv_cq`.
        let handle = unsafe {
            let cq = match cqe_size {
                None => (verbs.ibv_create_cq)(
                    context.as_ptr(),
                    entries.cast_signed(),
                    ptr::null_mut(),
                    raw_channel,
                    0,
                ),
                Some((mlx5, cqe_size)) => {
                    let comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE;
                    let mut attr = ibv_cq_init_attr_ex {
                        cqe: entries,
                        channel: raw_channel,
                        ..Default::default()
                    };
                    let mut dv = mlx5dv_cq_init_attr { comp_mask, cqe_size, ..Default::default() };
                    (mlx5.mlx5dv_create_cq)(context.as_ptr(), &mut attr, &mut dv).cast()
                }
            };
            Handle::own(cq, verbs.ibv_destroy_cq)
        }?;
        Ok(Self { handle, _channel: channel, context })
    }

    /// Gives `None` if the CQ belongs to another context, or not to the given channel.
    ///
    /// # Safety
    /// `cq` must be a CQ that outlives the result.
    pub(crate) unsafe fn adopt(
        context: Arc<Context>,
        channel: Option<Arc<Channel>>,
        cq: NonNull<ibv_cq>,
    ) -> Option<Self> {
        // SAFETY: passed on to the caller.
        let (handle, raw) = unsafe { (Handle::adopt(cq), cq.read()) };
        let fits = raw.context == context.as_ptr()
            && channel.as_ref().is_none_or(|c| c.as_ptr() == raw.channel);
        fits.then(|| Self { handle, _channel: channel, context })
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut ibv_cq {
        self.handle.as_ptr()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    /// The completions that it can hold.
    pub(crate) fn entries(&self) -> u32 {
        // SAFETY: the CQ is live.
        unsafe { (*self.as_ptr()).cqe }.cast_unsigned()
    }

    /// From now on libmlx5 leaves the ring alone. `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_cq> {
        let mut out = mlx5dv_cq::default();
        let objects = mlx5dv_obj { cq_in: self.as_ptr(), cq_out: &mut out, ..Default::default() };
        // SAFETY: the CQ is live and `out` is zeroed.
        unsafe { export(mlx5, objects, MLX5DV_OBJ_CQ) }.map(|()| out)
    }

    /// `ibv_poll_cq`. Not for an exported CQ.
    #[inline]
    pub(crate) fn poll<'a>(&self, completions: &'a mut [ibv_wc]) -> Option<&'a [ibv_wc]> {
        let room = c_int::try_from(completions.len()).unwrap_or(c_int::MAX);
        // SAFETY: the CQ and its context are live, and the slice has `room` entries.
        let count = unsafe {
            (*self.context.as_ptr()).poll_cq?(self.as_ptr(), room, completions.as_mut_ptr())
        };
        completions.get(..usize::try_from(count).ok()?)
    }

    /// `ibv_req_notify_cq`. Not for an exported CQ.
    pub(crate) fn request_event(&self, solicited_only: bool) -> io::Result<()> {
        // SAFETY: the CQ and its context are live.
        let result = unsafe {
            (*self.context.as_ptr())
                .req_notify_cq
                .map(|arm| arm(self.as_ptr(), solicited_only.into()))
        };
        check(result.unwrap_or(libc::EOPNOTSUPP))
    }
}

pub(crate) struct Srq {
    handle: Handle<ibv_srq>,
    pub(crate) pd: Arc<Pd>,
}

impl Srq {
    pub(crate) fn new(pd: Arc<Pd>, max_wr: u32, max_sge: u32) -> io::Result<Self> {
        let verbs = pd.context.verbs;
        let mut attr = ibv_srq_init_attr {
            attr: ibv_srq_attr { max_wr, max_sge, srq_limit: 0 },
            ..Default::default()
        };
        clear_errno();
        // SAFETY: the PD is live, and the SRQ keeps it so.
        let handle = unsafe {
            Handle::own((verbs.ibv_create_srq)(pd.as_ptr(), &mut attr), verbs.ibv_destroy_srq)
        }?;
        Ok(Self { handle, pd })
    }

    /// Gives `None` if the SRQ belongs to another context.
    ///
    /// # Safety
    /// `srq` must be an SRQ that outlives the result.
    pub(crate) unsafe fn adopt(pd: Arc<Pd>, srq: NonNull<ibv_srq>) -> Option<Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            ((*srq.as_ptr()).context == pd.context.as_ptr())
                .then(|| Self { handle: Handle::adopt(srq), pd })
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_srq {
        self.handle.as_ptr()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    pub(crate) fn query(&self) -> io::Result<ibv_srq_attr> {
        let mut attr = ibv_srq_attr::default();
        // SAFETY: the SRQ is live and `attr` is writable.
        check(unsafe { (self.pd.context.verbs.ibv_query_srq)(self.as_ptr(), &mut attr) })
            .map(|()| attr)
    }

    pub(crate) fn set_limit(&self, srq_limit: u32) -> io::Result<()> {
        let mut attr = ibv_srq_attr { srq_limit, ..Default::default() };
        // SAFETY: the SRQ is live.
        check(unsafe {
            (self.pd.context.verbs.ibv_modify_srq)(self.as_ptr(), &mut attr, IBV_SRQ_LIMIT)
        })
    }

    /// `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_srq> {
        let mut out = mlx5dv_srq::default();
        let objects = mlx5dv_obj { srq_in: self.as_ptr(), srq_out: &mut out, ..Default::default() };
        // SAFETY: the SRQ is live and `out` is zeroed.
        unsafe { export(mlx5, objects, MLX5DV_OBJ_SRQ) }.map(|()| out)
    }
}

/// A QP's kind, and the objects that it keeps alive.
#[derive(Clone)]
pub(crate) struct QpSpec {
    pub(crate) qp_type: c_uint,
    pub(crate) srq: Option<Arc<Srq>>,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) recv_cq: Arc<Cq>,
    pub(crate) thread_domain: Option<Arc<ThreadDomain>>,
    pub(crate) pd: Arc<Pd>,
}

impl QpSpec {
    fn raw_pd(&self) -> *mut ibv_pd {
        self.thread_domain.as_ref().map_or(self.pd.as_ptr(), |td| td.as_ptr())
    }

    fn raw_queues(&self) -> (*mut ibv_cq, *mut ibv_cq, *mut ibv_srq) {
        (
            self.send_cq.as_ptr(),
            self.recv_cq.as_ptr(),
            self.srq.as_ref().map_or(ptr::null_mut(), |srq| srq.as_ptr()),
        )
    }
}

pub(crate) struct Qp {
    handle: Handle<ibv_qp>,
    /// The inline size that creation granted, which some providers lower without an error.
    /// 0 for an adopted QP.
    pub(crate) max_inline: u32,
    pub(crate) spec: QpSpec,
}

impl Qp {
    /// Creates a QP on any device.
    pub(crate) fn new(spec: QpSpec, cap: ibv_qp_cap) -> io::Result<Self> {
        let (verbs, (send_cq, recv_cq, srq)) = (spec.pd.context.verbs, spec.raw_queues());
        let mut attr = ibv_qp_init_attr {
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type: spec.qp_type,
            ..Default::default()
        };
        clear_errno();
        // SAFETY: `spec` keeps every object that the attributes name alive.
        let handle = unsafe {
            Handle::own((verbs.ibv_create_qp)(spec.raw_pd(), &mut attr), verbs.ibv_destroy_qp)
        }?;
        Ok(Self { handle, max_inline: attr.cap.max_inline_data, spec })
    }

    /// Creates a QP with a compact ring, and scatter-to-CQE only if asked. `mlx5` must drive this
    /// device.
    pub(crate) fn new_mlx5(
        mlx5: &Mlx5,
        spec: QpSpec,
        cap: ibv_qp_cap,
        scatter_to_cqe: bool,
    ) -> io::Result<Self> {
        let (context, (send_cq, recv_cq, srq)) = (&spec.pd.context, spec.raw_queues());
        // libmlx5 uses these only to size the ring. Unasked, it leaves room for a UMR in each WQE.
        let send_ops_flags = match spec.qp_type {
            IBV_QPT_RC => {
                IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ
            }
            IBV_QPT_UC => IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
            _ => IBV_QP_EX_WITH_SEND,
        };
        let mut attr = ibv_qp_init_attr_ex {
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type: spec.qp_type,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: spec.raw_pd(),
            send_ops_flags,
            ..Default::default()
        };
        let mut dv = mlx5dv_qp_init_attr::default();
        if !scatter_to_cqe {
            dv.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
            dv.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
        }
        clear_errno();
        // SAFETY: `spec` keeps every object that the attributes name alive.
        let handle = unsafe {
            Handle::own(
                (mlx5.mlx5dv_create_qp)(context.as_ptr(), &mut attr, &mut dv),
                context.verbs.ibv_destroy_qp,
            )
        }?;
        Ok(Self { handle, max_inline: attr.cap.max_inline_data, spec })
    }

    /// On failure, names the part of `spec` that the QP does not match.
    ///
    /// # Safety
    /// `qp` must be a QP that outlives the result.
    pub(crate) unsafe fn adopt(spec: QpSpec, qp: NonNull<ibv_qp>) -> Result<Self, &'static str> {
        // SAFETY: passed on to the caller.
        let (handle, raw) = unsafe { (Handle::adopt(qp), qp.read()) };
        let (send_cq, recv_cq, srq) = spec.raw_queues();
        let parts = [
            (raw.context == spec.pd.context.as_ptr(), "context"),
            (raw.qp_type == spec.qp_type, "transport"),
            (raw.send_cq == send_cq, "send CQ"),
            (raw.recv_cq == recv_cq, "receive CQ"),
            (raw.srq == srq, "SRQ"),
        ];
        parts
            .iter()
            .find(|(same, _)| !same)
            .map_or(Ok(Self { handle, max_inline: 0, spec }), |&(_, part)| Err(part))
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_qp {
        self.handle.as_ptr()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.as_ptr()).qp_num }
    }

    pub(crate) fn modify(&self, mut attr: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        // SAFETY: the QP is live.
        check(unsafe {
            (self.spec.pd.context.verbs.ibv_modify_qp)(
                self.as_ptr(),
                &mut attr,
                IBV_QP_STATE | mask,
            )
        })
    }

    pub(crate) fn set_state(&self, qp_state: c_uint) -> io::Result<()> {
        self.modify(ibv_qp_attr { qp_state, ..Default::default() }, 0)
    }

    pub(crate) fn query(&self) -> io::Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        let (mut attr, mut init) = Default::default();
        let mask =
            IBV_QP_STATE | IBV_QP_CAP | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_PATH_MTU;
        // SAFETY: the QP is live and both results are writable.
        check(unsafe {
            (self.spec.pd.context.verbs.ibv_query_qp)(self.as_ptr(), &mut attr, mask, &mut init)
        })?;
        Ok((attr, init))
    }

    /// `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_qp> {
        let mut out = mlx5dv_qp::default();
        let objects = mlx5dv_obj { qp_in: self.as_ptr(), qp_out: &mut out, ..Default::default() };
        // SAFETY: the QP is live, is RC, UC or UD and so has a register, and `out` is zeroed.
        unsafe { export(mlx5, objects, MLX5DV_OBJ_QP) }.map(|()| out)
    }
}
