//! Changing and querying the context of a QP, whether DEVX or verbs made it.

use mlx5_hwdefs::Transport;
use rustix::io::Errno;

use super::HANDLE;
use super::format::{Answer, Field, Fields, NUMBER, OPCODE, Refusal, Status};
use super::format::{reply_with, require, supported};
use super::qp::TRANSPORTS;
use crate::config::trace;
use crate::kernel::abi::mtu_code;
use crate::kernel::call::{Call, ensure};
use crate::kernel::objects::Kind;
use crate::kernel::{Host, Kernel, limits};
use crate::nic::fabric::port::{GlobalRoute, Path};
use crate::nic::memory::access::Access;
use crate::nic::queue::qp::State::{self, Error, Init, Reset, Rtr, Rts, Sqd, Sqe};

/// Where the context lies in each command, and in the reply to a query.
pub(super) const QPC: usize = 0xc0;
const OPT_PARAM_MASK: Field = Field(0x80, 32);

const STATE: Field = Field(0, 4);
pub(super) const ST: Field = Field(0x8, 8);
const PD: Field = Field(0x28, 24);
const MTU: Field = Field(0x40, 3);
const REMOTE_QPN: Field = Field(0xa8, 24);
const LOG_SRA_MAX: Field = Field(0x388, 3);
const RETRY_COUNT: Field = Field(0x38d, 3);
const RNR_RETRY: Field = Field(0x390, 3);
const NEXT_SEND_PSN: Field = Field(0x3c8, 24);
const LOG_RRA_MAX: Field = Field(0x488, 3);
const RRE_RWE_RAE: Field = Field(0x490, 3);
const MIN_RNR_NAK: Field = Field(0x4a3, 5);
const NEXT_RCV_PSN: Field = Field(0x4a8, 24);
const Q_KEY: Field = Field(0x540, 32);

// The primary address path.
const PKEY_INDEX: Field = Field(0xd0, 16);
const GRH: Field = Field(0xe8, 1);
const RLID: Field = Field(0xf0, 16);
const ACK_TIMEOUT: Field = Field(0x100, 5);
const SRC_ADDR_INDEX: Field = Field(0x108, 8);
const HOP_LIMIT: Field = Field(0x118, 8);
const TCLASS: Field = Field(0x124, 8);
const FLOW_LABEL: Field = Field(0x12c, 20);
const RGID_RIP: usize = 0x140;
const SL: Field = Field(0x1e4, 4);
const VHCA_PORT_NUM: Field = Field(0x1e8, 8);

/// Each access flag, its bit among `rre`, `rwe` and `rae`, and the option that changes it.
const ACCESS: [(Access, u32, u32); 3] = [
    (Access::REMOTE_READ, 4, 1 << 1),
    (Access::REMOTE_WRITE, 2, 1 << 3),
    (Access::REMOTE_ATOMIC, 1, 1 << 2),
];
const OPTION_Q_KEY: u32 = 1 << 5;
const OPTION_RNR_TIMEOUT: u32 = 1 << 6;
const OPTION_PRI_PORT: u32 = 1 << 16;

pub(super) fn access(rre_rwe_rae: u32) -> Access {
    ACCESS.iter().filter(|(_, bit, _)| rre_rwe_rae & bit != 0).map(|(flag, ..)| *flag).collect()
}

pub(super) fn mtu(code: u32) -> Answer<u32> {
    require((1..=5).contains(&code), "the MTU is out of range").map(|()| 128 << code)
}

/// The state that a command starts from, unless any will do, and the one that it leads to.
fn transition(opcode: u32) -> Option<(Option<State>, State)> {
    Some(match opcode {
        0x502 => (Some(Reset), Init),
        0x503 => (Some(Init), Rtr),
        0x504 => (Some(Rtr), Rts),
        0x505 => (Some(Rts), Rts),
        0x506 => (Some(Sqe), Rts),
        0x507 => (None, Error),
        0x50a => (None, Reset),
        0x50e => (Some(Init), Init),
        _ => return None,
    })
}

impl<H: Host> Kernel<H> {
    /// The QP of a call's handle, which its command must name too, and its service type.
    fn named_qp(&self, call: &Call, command: Fields) -> Answer<(u32, u32)> {
        let qpn = self.lookup(call, Kind::Qp, call.handle(HANDLE)?)?;
        let spec = self.nic.qps[qpn].spec;
        ensure(command.get(NUMBER) == qpn && spec.dc_key.is_none(), Errno::INVAL)?;
        let service = TRANSPORTS.into_iter().find(|(_, transport)| *transport == spec.transport);
        Ok((qpn, service.ok_or(Errno::OPNOTSUPP)?.0))
    }

    pub(super) fn modify_qp_context(&mut self, call: &Call, command: Fields) -> Answer<Vec<u8>> {
        let (start, to) = transition(command.get(OPCODE)).ok_or(Errno::OPNOTSUPP)?;
        let (qpn, _) = self.named_qp(call, command)?;
        let (qp, config) = (&self.nic.qps[qpn], &self.nic.config);
        let (from, transport, mut attrs) = (qp.state, qp.spec.transport, qp.attrs);
        supported(!config.roce_is_off(qp.spec.device))?;
        if start.is_some_and(|start| start != from) {
            return Err(Refusal::Firmware(Status::QpState, "the QP is in another state"));
        }
        let qpc = command.at(QPC);
        let options = match start {
            None => 0,
            Some(Reset) => !OPTION_RNR_TIMEOUT,
            Some(_) => command.get(OPT_PARAM_MASK),
        };
        for (flag, bit, _) in ACCESS.into_iter().filter(|(.., option)| options & option != 0) {
            attrs.access.set(flag, qpc.get(RRE_RWE_RAE) & bit != 0);
        }
        if options & OPTION_Q_KEY != 0 {
            attrs.qkey = qpc.get(Q_KEY);
        }
        if options & OPTION_RNR_TIMEOUT != 0 || to == Rtr {
            attrs.min_rnr_timer = qpc.get(MIN_RNR_NAK) as u8;
        }
        if options & OPTION_PRI_PORT != 0 && to == Init {
            attrs.port = qpc.get(VHCA_PORT_NUM) as u8;
            let exists = config.has_port(attrs.port) && !qpc.has(PKEY_INDEX);
            require(exists, "there is no such port or P_Key")?;
        }
        let most =
            if transport == Transport::Dc { config.dc_read_depth } else { limits::RD_ATOMIC };
        let depth = |field| {
            let depth = 1 << qpc.get(field);
            require(depth <= most, "the read depth is above the device's").map(|()| depth)
        };
        if to == Rtr && transport != Transport::Ud {
            attrs.mtu = mtu(qpc.get(MTU))?;
            attrs.max_dest_rd_atomic = depth(LOG_RRA_MAX)?;
            (attrs.dest_qpn, attrs.rq_psn) = (qpc.get(REMOTE_QPN), qpc.get(NEXT_RCV_PSN));
            attrs.path = path(qpc, config.is_ethernet());
        } else if start == Some(Rtr) {
            (attrs.max_rd_atomic, attrs.sq_psn) = (depth(LOG_SRA_MAX)?, qpc.get(NEXT_SEND_PSN));
            [attrs.retry_cnt, attrs.rnr_retry, attrs.timeout] =
                [RETRY_COUNT, RNR_RETRY, ACK_TIMEOUT].map(|field| qpc.get(field) as u8);
        }
        trace!(config, "QP {qpn:#x}: {from:?} to {to:?}, {attrs:x?}");
        self.nic.qps[qpn].attrs = attrs;
        self.nic.set_state(qpn, to);
        Ok(Vec::new())
    }

    pub(super) fn query_qp_context(&self, call: &Call, command: Fields) -> Answer<Vec<u8>> {
        let (qpn, service) = self.named_qp(call, command)?;
        let qp = &self.nic.qps[qpn];
        let (attrs, log) = (qp.attrs, |depth: u8| depth.max(1).next_power_of_two().ilog2());
        let state = match qp.state {
            Sqe => 4,
            Sqd => 7,
            state => state as u32,
        };
        let granted = ACCESS.into_iter().filter(|(flag, ..)| attrs.access.contains(*flag));
        let mut fields = vec![
            (STATE, state),
            (ST, service),
            (PD, qp.spec.pd),
            (MTU, mtu_code(attrs.mtu).into()),
            (REMOTE_QPN, attrs.dest_qpn),
            (LOG_SRA_MAX, log(attrs.max_rd_atomic)),
            (RETRY_COUNT, attrs.retry_cnt.into()),
            (RNR_RETRY, attrs.rnr_retry.into()),
            (NEXT_SEND_PSN, attrs.sq_psn),
            (LOG_RRA_MAX, log(attrs.max_dest_rd_atomic)),
            (RRE_RWE_RAE, granted.map(|(_, bit, _)| bit).sum()),
            (MIN_RNR_NAK, attrs.min_rnr_timer.into()),
            (NEXT_RCV_PSN, attrs.rq_psn),
            (Q_KEY, attrs.qkey),
            (RLID, attrs.path.dlid.into()),
            (ACK_TIMEOUT, attrs.timeout.into()),
            (SL, u32::from(attrs.path.sl) & 0xf),
            (VHCA_PORT_NUM, attrs.port.into()),
        ];
        if let Some(route) = attrs.path.global {
            let gid = route.dgid.to_bits();
            let word =
                |nth: usize| (Field(RGID_RIP + 32 * nth, 32), (gid >> (96 - 32 * nth)) as u32);
            fields.extend((0..4).map(word).chain([
                (GRH, (!self.nic.config.is_ethernet()).into()),
                (SRC_ADDR_INDEX, route.sgid_index.into()),
                (HOP_LIMIT, route.hop_limit.into()),
                (TCLASS, route.traffic_class.into()),
                (FLOW_LABEL, route.flow_label & 0xf_ffff),
            ]));
        }
        Ok(reply_with(QPC, &fields))
    }
}

/// The firmware takes any address. What is sent along a wrong one is lost.
fn path(qpc: Fields, is_ethernet: bool) -> Path {
    let global = (is_ethernet || qpc.has(GRH)).then(|| GlobalRoute {
        dgid: qpc.bytes::<16>(RGID_RIP).into(),
        sgid_index: qpc.get(SRC_ADDR_INDEX) as u8,
        flow_label: qpc.get(FLOW_LABEL),
        hop_limit: qpc.get(HOP_LIMIT) as u8,
        traffic_class: qpc.get(TCLASS) as u8,
    });
    Path { dlid: qpc.get(RLID) as u16, sl: qpc.get(SL) as u8, global }
}
