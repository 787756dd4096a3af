//! A managed QP, and the management QP that runs cross-channel chains on it.

use std::ffi::c_void;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use mlx5_direct::cross_channel::{Engine, Managed, Manager};
use mlx5_direct::{CompletionQueue, CqBuilder, QpBuilder, QueuePair, Rc};

use super::endpoint::{Iface, Tune};

pub(crate) struct ManagedQp {
    pub(crate) manager: Manager,
    pub(crate) qpn: u32,
    /// The managed QP's receives complete here, and chains wait on it.
    pub(crate) recv_cq: CompletionQueue,
    /// The managed QP's sends complete here, and so do the steps of chains.
    pub(crate) send_cq: CompletionQueue,
    /// The owners of adopted queues. This field is last, so that they outlive the adopted handles.
    _owners: Option<([QueuePair<Rc>; 2], [CompletionQueue; 2])>,
}

impl ManagedQp {
    /// Creates a managed QP of this `depth`, and a management QP for this many `steps`.
    ///
    /// The NIC runs chains only on adopted queues. On a device that allows cross-channel work on
    /// every QP, anyone may create them, so for [`Engine::Nic`] we adopt the driver's own.
    #[allow(unsafe_code)]
    pub(crate) fn new(
        iface: &Iface,
        cq: CqBuilder,
        engine: Engine,
        (depth, steps): (usize, usize),
        tune: impl Tune<QpBuilder<Rc>>,
    ) -> Result<Self> {
        let builders = |[send_cq, recv_cq]: &[CompletionQueue; 2]| {
            [
                tune(iface.qp(send_cq).recv_cq(recv_cq).send_depth(depth).recv_depth(depth)),
                iface.qp(send_cq).max_inline(0).send_depth(steps).recv_depth(0),
            ]
        };
        let cqs = [cq.clone().build(depth + steps)?, cq.clone().build(depth)?];
        let [managed, management] = builders(&cqs);
        let created = ([managed.build()?, management.build()?], cqs);
        let (owners, ([managed, management], [send_cq, recv_cq])) = if engine == Engine::Nic {
            let raw = |handle: *mut c_void| NonNull::new(handle).context("a queue has no handle");
            let (qps, cqs) = &created;
            // SAFETY: the queues are unused and have no scatter-to-CQE. Their owners never post or
            // poll, and are dropped after the adopted handles.
            let adopted = unsafe {
                let cqs =
                    [cq.clone().adopt(raw(cqs[0].as_raw())?)?, cq.adopt(raw(cqs[1].as_raw())?)?];
                let [a, b] =
                    builders(&cqs).map(|qp| qp.scatter_to_cqe(false).cross_channel_rights(true));
                ([a.adopt(raw(qps[0].as_raw())?)?, b.adopt(raw(qps[1].as_raw())?)?], cqs)
            };
            (Some(created), adopted)
        } else {
            (None, created)
        };
        let mut manager = Manager::new(management)?;
        let qpn = manager.manage(managed)?;
        Ok(Self { manager, qpn, recv_cq, send_cq, _owners: owners })
    }

    pub(crate) fn qp(&mut self) -> Result<Managed<'_>> {
        Ok(self.manager.qp(self.qpn)?)
    }
}
