//! Creating QPs and DC targets.

use std::net::Ipv6Addr;

use mlx5_hwdefs::{DS_BYTES, Transport, WQEBB_BYTES};

use super::format::{Answer, Field, Fields, require, supported};
use super::modify::{QPC, ST, access, mtu};
use crate::config::{Feature, trace};
use crate::kernel::call::Call;
use crate::kernel::objects::{Kind, Object};
use crate::kernel::{Host, Kernel, limits};
use crate::nic::fabric::port::{GlobalRoute, Path};
use crate::nic::queue::qp::{QpAttrs, QpSpec, State};
use crate::nic::queue::rq::MAX_RQ_STRIDE;

/// The service types of a QP's context.
pub(super) const TRANSPORTS: [(u32, Transport); 4] =
    [(0, Transport::Rc), (1, Transport::Uc), (2, Transport::Ud), (5, Transport::Dc)];

impl<H: Host> Kernel<H> {
    pub(super) fn create_devx_qp(&mut self, call: &Call, command: Fields) -> Answer<u32> {
        const WQ_UMEM_OFFSET: usize = 0x800;
        const WQ_UMEM_ID: Field = Field(0x840, 32);
        const WQ_SIGNATURE: Field = Field(0x20, 1);
        const BLOCK_LB_MC: Field = Field(0x21, 1);
        const PD: Field = Field(0x28, 24);
        const LOG_RQ_SIZE: Field = Field(0x49, 4);
        const LOG_RQ_STRIDE: Field = Field(0x4d, 3);
        const NO_SQ: Field = Field(0x50, 1);
        const LOG_SQ_SIZE: Field = Field(0x51, 4);
        const UAR_PAGE: Field = Field(0x68, 24);
        const SEND_DBR_MODE: Field = Field(0x80, 2);
        const USER_INDEX: Field = Field(0x88, 24);
        const LOG_NUM_DCI_STREAM_CHANNELS: Field = Field(0x3e4, 4);
        const CQN_SND: Field = Field(0x3e8, 24);
        const CQN_RCV: Field = Field(0x4e8, 24);
        const DBR_ADDR: usize = 0x500;
        const RQ_TYPE: Field = Field(0x565, 3);
        const SRQN_RMPN_XRQN: Field = Field(0x568, 24);
        const CS_REQ: Field = Field(0x634, 4);
        const CS_RES: Field = Field(0x63c, 4);
        const DBR_UMEM_ID: Field = Field(0x720, 32);
        const REGULAR_RQ: u32 = 0;
        const SHARED_RQ: u32 = 1;
        const NO_RQ: u32 = 3;

        let qpc = command.at(QPC);
        let transport = TRANSPORTS.into_iter().find(|(st, _)| *st == qpc.get(ST));
        let (_, transport) = transport.ok_or(rustix::io::Errno::OPNOTSUPP)?;
        supported(transport != Transport::Dc || self.nic.config.has(Feature::Dc))?;
        let absent = [WQ_SIGNATURE, SEND_DBR_MODE, LOG_NUM_DCI_STREAM_CHANNELS];
        supported(!absent.into_iter().any(|field| qpc.has(field)))?;
        // An initiator receives nothing, whatever its context says.
        let rq_type = if transport == Transport::Dc { NO_RQ } else { qpc.get(RQ_TYPE) };
        require(matches!(rq_type, REGULAR_RQ | SHARED_RQ | NO_RQ), "rq_type is unknown")?;

        let (umem, start) = (command.get(WQ_UMEM_ID), command.wide(WQ_UMEM_OFFSET));
        let rq = (rq_type == REGULAR_RQ).then(|| {
            let stride = (DS_BYTES as u32) << qpc.get(LOG_RQ_STRIDE);
            require(stride <= MAX_RQ_STRIDE, "the RQ's stride is too large")?;
            self.umem_ring(call, (umem, start), 1 << qpc.get(LOG_RQ_SIZE), stride)
        });
        let rq = rq.transpose()?;
        let sq = (!qpc.has(NO_SQ)).then(|| {
            let after_rq = rq.map_or(0, |rq| rq.memory.len.next_multiple_of(WQEBB_BYTES as u64));
            let at = (umem, start + after_rq);
            self.umem_ring(call, at, 1 << qpc.get(LOG_SQ_SIZE), WQEBB_BYTES as u32)
        });
        const { assert!(limits::RING == 1 << 15, "the sizes' four bits must stay in range") };
        let sq = sq.transpose()?;
        let (record_at, page) = ((qpc.get(DBR_UMEM_ID), qpc.wide(DBR_ADDR)), qpc.get(UAR_PAGE));
        let srq = (rq_type == SHARED_RQ).then(|| qpc.get(SRQN_RMPN_XRQN));
        let send_cq = qpc.get(CQN_SND);
        let recv_cq = if rq_type == NO_RQ { send_cq } else { qpc.get(CQN_RCV) };
        let spec = QpSpec {
            pd: qpc.get(PD),
            send_cq,
            recv_cq,
            srq,
            page: Some(page),
            user_index: qpc.get(USER_INDEX),
            sq,
            rq,
            dbrec: self.umem_dbrec(call, record_at)?,
            loopback_multicast: !qpc.has(BLOCK_LB_MC),
            ..QpSpec::bare(self.device(call), call.context, transport)
        };
        let mut uses = vec![self.numbered(call, Kind::Uar, page)?, record_at.0];
        uses.extend(rq.or(sq).map(|_| umem));
        self.add_qp(call, spec, uses, [qpc.get(CS_REQ), qpc.get(CS_RES)])
    }

    /// A target has no states to go through: it receives at once.
    pub(super) fn create_dct(&mut self, call: &Call, command: Fields) -> Answer<u32> {
        const OFFLOAD_TYPE: Field = Field(0x18, 4);
        const USER_INDEX: Field = Field(0x28, 24);
        const CQN: Field = Field(0x48, 24);
        const RRE_RWE_RAE: Field = Field(0x6c, 3);
        const CS_RES: Field = Field(0x8c, 4);
        const MIN_RNR_NAK: Field = Field(0x93, 5);
        const SRQN_XRQN: Field = Field(0xa8, 24);
        const PD: Field = Field(0xc8, 24);
        const DC_ACCESS_KEY: usize = 0x100;
        const MTU: Field = Field(0x145, 3);
        const PORT: Field = Field(0x148, 8);
        const PKEY_INDEX: Field = Field(0x150, 16);
        const MY_ADDR_INDEX: Field = Field(0x168, 8);

        let (dctc, config) = (command.at(0x80), &self.nic.config);
        supported(config.has(Feature::Dc) && !config.bond && !dctc.has(OFFLOAD_TYPE))?;
        let port = dctc.get(PORT) as u8;
        require(config.has_port(port) && !dctc.has(PKEY_INDEX), "there is no such port or P_Key")?;
        let global = config.is_ethernet().then_some(GlobalRoute {
            dgid: Ipv6Addr::UNSPECIFIED,
            sgid_index: dctc.get(MY_ADDR_INDEX) as u8,
            flow_label: 0,
            hop_limit: 0,
            traffic_class: 0,
        });
        let attrs = QpAttrs {
            access: access(dctc.get(RRE_RWE_RAE)),
            port,
            path: Path { global, ..Path::default() },
            mtu: mtu(dctc.get(MTU))?,
            min_rnr_timer: dctc.get(MIN_RNR_NAK) as u8,
            ..QpAttrs::default()
        };
        let spec = QpSpec {
            pd: dctc.get(PD),
            send_cq: dctc.get(CQN),
            recv_cq: dctc.get(CQN),
            srq: Some(dctc.get(SRQN_XRQN)),
            dc_key: Some(dctc.wide(DC_ACCESS_KEY)),
            user_index: dctc.get(USER_INDEX),
            ..QpSpec::bare(self.device(call), call.context, Transport::Dc)
        };
        let handle = self.add_qp(call, spec, Vec::new(), [0, dctc.get(CS_RES)])?;
        let qpn = self.objects[handle].number;
        self.nic.qps[qpn].attrs = attrs;
        self.nic.set_state(qpn, State::Rtr);
        Ok(handle)
    }

    /// Checks the objects that `spec` names, and makes the QP. `scatter` has the most data that a
    /// send's and a receive's CQE may carry, in units of 32 bytes.
    fn add_qp(
        &mut self,
        call: &Call,
        mut spec: QpSpec,
        mut uses: Vec<u32>,
        scatter: [u32; 2],
    ) -> Answer<u32> {
        let named = [(Kind::Pd, spec.pd), (Kind::Cq, spec.send_cq), (Kind::Cq, spec.recv_cq)];
        for (kind, number) in named.into_iter().chain(spec.srq.map(|srqn| (Kind::Srq, srqn))) {
            uses.push(self.numbered(call, kind, number)?);
        }
        if let Some(srq) = spec.srq.map(|srqn| &self.nic.srqs[srqn]) {
            supported(
                srq.xrc.is_none() && (srq.tags.is_none() || spec.transport == Transport::Rc),
            )?;
            spec.recv_cq = srq.tags.as_ref().map_or(spec.recv_cq, |tags| tags.cq);
        }
        // The NIC fills half an entry or nothing, so a smaller allowance goes unused.
        let allows = |units: u32, cqn| {
            spec.transport != Transport::Ud && 64 * units >= self.nic.cqs[cqn].spec.ring.stride
        };
        (spec.scatter_replies, spec.scatter_receives) =
            (allows(scatter[0], spec.send_cq), allows(scatter[1], spec.recv_cq));
        self.check_limits(call, Kind::Qp, 0)?;
        let qpn = self.nic.create_qp(spec);
        trace!(self.nic.config, "QP {qpn:#x}: {spec:x?}");
        Ok(self.add(Object { uses, ..Object::new(Kind::Qp, call, qpn) }))
    }
}
