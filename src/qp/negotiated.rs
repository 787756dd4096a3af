//! Connecting a QP with the attributes that the RDMA CM has negotiated with its peer.

use super::{QueuePair, Rc};
use crate::device::{Address, Mtu};
use crate::error::Result;
use crate::sys::rdma_cma::rdma_conn_param;
use crate::sys::verbs::{IBV_QP_PKEY_INDEX, ibv_qp_attr};

impl<R> QueuePair<Rc, R> {
    pub(crate) fn traffic_class(&self) -> u8 {
        self.core.control.egress.traffic_class()
    }

    /// The parameters that the QP asks of a peer, and offers.
    pub(crate) fn conn_param(&self) -> rdma_conn_param {
        let local = self.core.control.local_attr();
        rdma_conn_param {
            responder_resources: local.max_dest_rd_atomic,
            initiator_depth: local.max_rd_atomic,
            retry_count: local.retry_cnt,
            rnr_retry_count: local.rnr_retry,
            srq: self.core.control.settings.srq.is_some().into(),
            qp_num: self.qpn(),
            ..Default::default()
        }
    }

    /// Connects with the CM's attributes for INIT, RTR and RTS. The QP keeps its own timers, and
    /// each read depth is the smaller of the two ends'. Returns the QP's parameters with those
    /// depths.
    pub(crate) fn connect_negotiated(
        &mut self,
        [init, rtr, rts]: [ibv_qp_attr; 3],
    ) -> Result<rdma_conn_param> {
        let (local, path) = (self.core.control.local_attr(), rtr.ah_attr);
        let mtu = Mtu::from_code(rtr.path_mtu).unwrap_or(Mtu::B256);
        let peer = Address::new(rtr.dest_qp_num, rtr.rq_psn).with_lid(path.dlid);
        let peer = peer.with_gid(path.grh.dgid.0.into()).with_mtu(mtu);

        // The QP's address and its errors must name the path that is in use.
        let route =
            self.core.control.settings.route.port(path.port_num).service_level(path.sl).mtu(mtu);
        let route = route.path_bits(path.src_path_bits).pkey_index(init.pkey_index);
        let route = if path.is_global == 0 { route } else { route.gid_index(path.grh.sgid_index) };
        self.core.control.egress = route.resolve(self.device())?;
        self.core.control.set_psn(rts.sq_psn);

        let attr = ibv_qp_attr {
            pkey_index: init.pkey_index,
            ah_attr: path,
            path_mtu: rtr.path_mtu,
            dest_qp_num: peer.qpn(),
            rq_psn: peer.psn(),
            sq_psn: self.address().psn(),
            max_dest_rd_atomic: local.max_dest_rd_atomic.min(rtr.max_dest_rd_atomic),
            max_rd_atomic: local.max_rd_atomic.min(rts.max_rd_atomic),
            ..local
        };
        self.core.connect_with(&peer, attr, IBV_QP_PKEY_INDEX)?;
        Ok(rdma_conn_param {
            responder_resources: attr.max_dest_rd_atomic,
            initiator_depth: attr.max_rd_atomic,
            ..self.conn_param()
        })
    }
}
