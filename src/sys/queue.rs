//! SRQs and QPs.

use std::ffi::{c_int, c_uint};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::context::export;
use super::handle::{Handle, check, unsupported};
use super::mlx5dv::*;
use super::verbs::*;
use super::{Cq, Mlx5, ParentDomain, Pd};

pub(crate) struct Srq {
    handle: Handle<ibv_srq>,
    /// The CQ of a tag-matching SRQ, and the thread domain of the QP that libmlx5 makes for it.
    _tags: Option<(Arc<Cq>, Option<Arc<ParentDomain>>)>,
    pub(crate) pd: Arc<Pd>,
}

impl Srq {
    pub(crate) fn new(pd: Arc<Pd>, max_wr: u32, max_sge: u32) -> io::Result<Self> {
        let (create, destroy) = (pd.context.verbs.ibv_create_srq, pd.context.verbs.ibv_destroy_srq);
        let attr = ibv_srq_attr { max_wr, max_sge, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the PD is live, and the SRQ keeps it so.
        let handle = unsafe { Handle::create(destroy, || create(pd.as_ptr(), &mut init)) }?;
        Ok(Self { handle, _tags: None, pd })
    }

    /// Creates a tag-matching SRQ. `cq` must come from an extended call.
    pub(crate) fn tag_matching(
        pd: Arc<Pd>,
        thread_domain: Option<Arc<ParentDomain>>,
        cq: Arc<Cq>,
        max_wr: u32,
        tags: u32,
    ) -> io::Result<Self> {
        let (context, destroy) = (pd.context.as_ptr(), pd.context.verbs.ibv_destroy_srq);
        let create = pd.context.extension().and_then(|extension| extension.create_srq_ex);
        let create = create.ok_or_else(unsupported)?;
        let mut attr = ibv_srq_init_attr_ex {
            attr: ibv_srq_attr { max_wr, max_sge: 1, srq_limit: 0 },
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_CQ
                | IBV_SRQ_INIT_ATTR_TM,
            srq_type: IBV_SRQT_TM,
            pd: thread_domain.as_ref().map_or(pd.as_ptr(), |td| td.as_ptr()),
            cq: cq.as_ptr(),
            max_num_tags: tags,
            // This sizes the library's own command QP, which stays unused.
            max_ops: 1,
            ..Default::default()
        };
        // SAFETY: the PD and the CQ are live, and the SRQ keeps them so.
        let handle = unsafe { Handle::create(destroy, || create(context, &mut attr)) }?;
        Ok(Self { handle, _tags: Some((cq, thread_domain)), pd })
    }

    /// Returns `None` if the SRQ belongs to another context.
    ///
    /// # Safety
    /// `srq` must be an SRQ that outlives the result.
    pub(crate) unsafe fn adopt(pd: Arc<Pd>, srq: NonNull<ibv_srq>) -> Option<Self> {
        // SAFETY: passed on to the caller.
        let (handle, owner) = unsafe { (Handle::adopt(srq), (*srq.as_ptr()).context) };
        (owner == pd.context.as_ptr()).then(|| Self { handle, _tags: None, pd })
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_srq {
        self.handle.as_ptr()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    pub(crate) fn query(&self) -> io::Result<ibv_srq_attr> {
        let (query, mut attr) = (self.pd.context.verbs.ibv_query_srq, ibv_srq_attr::default());
        // SAFETY: the SRQ is live and `attr` is writable.
        check(unsafe { query(self.as_ptr(), &mut attr) }).map(|()| attr)
    }

    pub(crate) fn set_limit(&self, srq_limit: u32) -> io::Result<()> {
        let modify = self.pd.context.verbs.ibv_modify_srq;
        let mut attr = ibv_srq_attr { srq_limit, ..Default::default() };
        // SAFETY: the SRQ is live.
        check(unsafe { modify(self.as_ptr(), &mut attr, IBV_SRQ_LIMIT) })
    }

    /// `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_srq> {
        let mut out = mlx5dv_srq::default();
        let objects = mlx5dv_obj { srq_in: self.as_ptr(), srq_out: &mut out, ..Default::default() };
        // SAFETY: the SRQ is live and `out` is zeroed.
        unsafe { export(mlx5, objects, MLX5DV_OBJ_SRQ) }.map(|()| out)
    }
}

/// A QP's type, and the objects that the QP keeps alive.
#[derive(Clone)]
pub(crate) struct QpSpec {
    pub(crate) qp_type: c_uint,
    pub(crate) srq: Option<Arc<Srq>>,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) recv_cq: Arc<Cq>,
    pub(crate) thread_domain: Option<Arc<ParentDomain>>,
    pub(crate) pd: Arc<Pd>,
}

impl QpSpec {
    fn attributes(&self, cap: ibv_qp_cap) -> ibv_qp_init_attr_ex {
        ibv_qp_init_attr_ex {
            send_cq: self.send_cq.as_ptr(),
            recv_cq: self.recv_cq.as_ptr(),
            srq: self.srq.as_ref().map_or(ptr::null_mut(), |srq| srq.as_ptr()),
            cap,
            qp_type: self.qp_type,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: self.thread_domain.as_ref().map_or(self.pd.as_ptr(), |td| td.as_ptr()),
            ..Default::default()
        }
    }
}

pub(crate) struct Qp {
    handle: Handle<ibv_qp>,
    /// The inline size that the provider granted, or 0 for an adopted QP. Some providers grant less
    /// than was asked for, without an error.
    pub(crate) max_inline: u32,
    pub(crate) spec: QpSpec,
}

impl Qp {
    /// Creates a QP on any device.
    pub(crate) fn new(spec: QpSpec, cap: ibv_qp_cap) -> io::Result<Self> {
        let (verbs, mut attr) = (spec.pd.context.verbs, spec.attributes(cap));
        // SAFETY: `spec` keeps every object that the attributes name alive. The extended
        // attributes start with the plain ones.
        let handle = unsafe {
            let create = || (verbs.ibv_create_qp)(attr.pd, (&raw mut attr).cast());
            Handle::create(verbs.ibv_destroy_qp, create)
        }?;
        Ok(Self { handle, max_inline: attr.cap.max_inline_data, spec })
    }

    /// Creates a QP or a DC initiator with the `MLX5DV_QP_CREATE_*` `flags`. Its ring is compact,
    /// unless libmlx5 is to write UMRs into it. `mlx5` must drive this device.
    pub(crate) fn new_mlx5(
        mlx5: &Mlx5,
        spec: QpSpec,
        cap: ibv_qp_cap,
        flags: u32,
        takes_umrs: bool,
    ) -> io::Result<Self> {
        let mut attr = spec.attributes(cap);
        // libmlx5 uses these flags only to size the ring. By default each WQE has room for a UMR.
        attr.comp_mask |= if takes_umrs { 0 } else { IBV_QP_INIT_ATTR_SEND_OPS_FLAGS };
        attr.send_ops_flags = match spec.qp_type {
            IBV_QPT_UD | IBV_QPT_RAW_PACKET => IBV_QP_EX_WITH_SEND,
            _ => IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
        };
        let dv = mlx5dv_qp_init_attr { dc_type: MLX5DV_DCTYPE_DCI, ..Default::default() };
        Self::create_mlx5(mlx5, spec, attr, dv, flags)
    }

    /// Creates a DC target, which has no number before RTR. `mlx5` must drive this device.
    pub(crate) fn new_dct(mlx5: &Mlx5, spec: QpSpec, dct_access_key: u64) -> io::Result<Self> {
        let (attr, dc_type) = (spec.attributes(ibv_qp_cap::default()), MLX5DV_DCTYPE_DCT);
        let dv = mlx5dv_qp_init_attr { dc_type, dct_access_key, ..Default::default() };
        Self::create_mlx5(mlx5, spec, attr, dv, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE)
    }

    fn create_mlx5(
        mlx5: &Mlx5,
        spec: QpSpec,
        mut attr: ibv_qp_init_attr_ex,
        mut dv: mlx5dv_qp_init_attr,
        flags: u32,
    ) -> io::Result<Self> {
        if spec.qp_type == IBV_QPT_DRIVER {
            dv.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DC;
        }
        if flags != 0 {
            dv.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
            dv.create_flags = flags;
        }
        let (context, destroy) = (spec.pd.context.as_ptr(), spec.pd.context.verbs.ibv_destroy_qp);
        let create = mlx5.mlx5dv_create_qp;
        // SAFETY: `spec` keeps every object that the attributes name alive.
        let handle = unsafe { Handle::create(destroy, || create(context, &mut attr, &mut dv)) }?;
        Ok(Self { handle, max_inline: attr.cap.max_inline_data, spec })
    }

    /// Destroys the QP, and returns whether that succeeded. If not, its PD and queues are leaked.
    pub(crate) fn destroy(mut self) -> bool {
        // SAFETY: `self` is consumed.
        let is_gone = unsafe { self.handle.destroy_in(&self.spec.pd.context) };
        if !is_gone {
            std::mem::forget(self.spec);
        }
        is_gone
    }

    /// Returns whether the device needs the L2 header inline, which libmlx5 shows by refusing a
    /// shorter frame. The QP must be a raw packet QP in the error state, so that nothing is sent,
    /// and must not have been exported.
    pub(crate) fn needs_inline_header(&self) -> io::Result<bool> {
        let post = self.spec.pd.context.operations().post_send.ok_or_else(unsupported)?;
        let frame = [0u8; 14];
        let addr = frame.as_ptr().expose_provenance() as u64;
        let mut sge = ibv_sge { addr, length: frame.len() as u32, lkey: 0 };
        let (sg_list, opcode) = (&raw mut sge, IBV_WR_SEND);
        let mut request = ibv_send_wr { sg_list, num_sge: 1, opcode, ..Default::default() };
        // SAFETY: the QP is live, and flushes the request without reading the frame.
        match unsafe { post(self.as_ptr(), &mut request, &mut ptr::null_mut()) } {
            libc::EINVAL => Ok(true),
            result => check(result).map(|()| false),
        }
    }

    /// On failure, returns the part of `spec` that the QP does not match.
    ///
    /// # Safety
    /// `qp` must be a QP that outlives the result.
    pub(crate) unsafe fn adopt(spec: QpSpec, qp: NonNull<ibv_qp>) -> Result<Self, &'static str> {
        // SAFETY: passed on to the caller.
        let (handle, raw) = unsafe { (Handle::adopt(qp), qp.read()) };
        let ibv_qp_init_attr_ex { send_cq, recv_cq, srq, .. } = spec.attributes(Default::default());
        let parts = [
            (raw.context == spec.pd.context.as_ptr(), "context"),
            (raw.qp_type == spec.qp_type, "transport"),
            (raw.send_cq == send_cq, "send CQ"),
            (raw.recv_cq == recv_cq, "receive CQ"),
            (raw.srq == srq, "SRQ"),
        ];
        let mismatch = parts.into_iter().find(|(same, _)| !same);
        mismatch.map_or(Ok(Self { handle, max_inline: 0, spec }), |(_, part)| Err(part))
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_qp {
        self.handle.as_ptr()
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.handle.is_adopted()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// The state that the last call of `ibv_modify_qp` or `ibv_query_qp` left, whoever made it.
    pub(crate) fn state(&self) -> c_uint {
        // SAFETY: the QP is live, and the field is aligned.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.as_ptr()).state) }.load(Ordering::Relaxed)
    }

    pub(crate) fn modify(&self, mut attr: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let modify = self.spec.pd.context.verbs.ibv_modify_qp;
        // SAFETY: the QP is live.
        check(unsafe { modify(self.as_ptr(), &mut attr, IBV_QP_STATE | mask) })
    }

    pub(crate) fn set_state(&self, qp_state: c_uint) -> io::Result<()> {
        self.modify(ibv_qp_attr { qp_state, ..Default::default() }, 0)
    }

    /// Returns 0 if libibverbs lacks the call.
    pub(crate) fn data_in_order(&self, opcode: c_uint, flags: u32) -> c_int {
        let query = self.spec.pd.context.verbs.ibv_query_qp_data_in_order;
        // SAFETY: the QP is live.
        query.map_or(0, |query| unsafe { query(self.as_ptr(), opcode, flags) })
    }

    pub(crate) fn query(&self) -> io::Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        let query = self.spec.pd.context.verbs.ibv_query_qp;
        let (mut attr, mut init) = Default::default();
        let mask = IBV_QP_STATE
            | IBV_QP_CAP
            | IBV_QP_AV
            | IBV_QP_PORT
            | IBV_QP_QKEY
            | IBV_QP_SQ_PSN
            | IBV_QP_PATH_MTU;
        // SAFETY: the QP is live and both results are writable.
        check(unsafe { query(self.as_ptr(), &mut attr, mask, &mut init) }).map(|()| (attr, init))
    }

    /// `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_qp> {
        let mut out = mlx5dv_qp::default();
        let objects = mlx5dv_obj { qp_in: self.as_ptr(), qp_out: &mut out, ..Default::default() };
        // SAFETY: the QP is live, has a send queue and so a register, and `out` is zeroed.
        unsafe { export(mlx5, objects, MLX5DV_OBJ_QP) }.map(|()| out)
    }
}
