//! What a program may ask about an ID: its addresses, its path and the attributes for its QP.

use rustix::io::{Errno, Result};

use super::abi::{PKEY, QKEY, QpAttr, QueryAddrResp, QueryPathResp, qp_type};
use super::address::{Address, Family};
use super::route::End;
use super::state::{Id, State, ensure};
use crate::kernel::abi::mtu_code;
use crate::kernel::transition::Mask;
use crate::nic::device::Nic;
use crate::nic::fabric::port::PortId;

/// Linux's value for RoCE, as a power of two of 4.096 µs.
const PACKET_LIFETIME: u8 = 16;
/// What Linux makes of that and of the device's ACK delay, in the same unit.
const ACK_TIMEOUT: u8 = 18;

impl Id {
    fn describe(&self, source: Option<Address>, destination: Option<Address>) -> QueryAddrResp {
        let [(src_addr, src_size), (dst_addr, dst_size)] =
            [source, destination].map(|address| address.map_or(([0; 128], 0), |it| it.encode()));
        let resp = QueryAddrResp { src_addr, src_size, dst_addr, dst_size, ..Default::default() };
        self.port.map_or(resp, |port| QueryAddrResp {
            node_guid: PortId { number: 1, ..port }.guid().into(),
            ibdev_index: port.device as u32,
            port_num: port.number,
            pkey: PKEY,
            ..resp
        })
    }

    pub(super) fn query_addr(&self) -> QueryAddrResp {
        let any = self.source.map(|source| Address::any(source.family, source.service.0));
        self.describe(self.source, self.destination.or(any))
    }

    pub(super) fn query_gid(&self, nic: &Nic) -> QueryAddrResp {
        let bound = || End::candidates(nic, self.port?, &self.source?).first().copied();
        let gid = |address: Option<Address>, end: Option<End>| {
            let mut gid = Address::any(Family::Ib, self.space);
            gid.ip = end.map_or(gid.ip, |end| end.gid.address);
            gid.service = address.map_or(gid.service, |address| address.service);
            Some(gid)
        };
        let (local, remote) = self.route.map(|route| (route.local, route.remote)).unzip();
        self.describe(gid(self.source, local.or_else(bound)), gid(self.destination, remote))
    }

    pub(super) fn query_path(&self, nic: &Nic) -> QueryPathResp {
        const PRIMARY_AND_BIDIRECTIONAL: u32 = 0x2b;
        const REVERSIBLE: u8 = 0x80;
        const EXACTLY: u8 = 2 << 6;
        const RATE_100_GBPS: u8 = 16;
        let has_path =
            self.state >= State::RouteResolved && !(self.is_passive && self.is_datagram());
        let Some(route) = self.route.filter(|_| has_path) else { return QueryPathResp::default() };
        let (ah, listener) =
            (route.ah_attr(nic), if self.is_passive { self.source } else { self.destination });
        QueryPathResp {
            num_paths: 1,
            flags: PRIMARY_AND_BIDIRECTIONAL,
            service_id: listener.map_or(0, |address| address.service_id()).into(),
            dgid: route.remote.gid.address.octets(),
            sgid: route.local.gid.address.octets(),
            dlid: ah.dlid.into(),
            slid: nic.port(route.local.port).lid.into(),
            flowlabel_hoplimit: u32::from(ah.hop_limit).into(),
            tclass: ah.traffic_class,
            reversible_numpath: REVERSIBLE,
            pkey: PKEY,
            mtu: EXACTLY | mtu_code(route.mtu(nic)),
            rate: EXACTLY | RATE_100_GBPS,
            packetlifetime: EXACTLY | PACKET_LIFETIME,
            ..Default::default()
        }
    }

    /// The attributes that take this ID's QP to `qp_state`.
    pub(super) fn qp_attr(&self, nic: &Nic, qp_state: u32) -> Result<QpAttr> {
        const INIT: u32 = 1;
        const RTR: u32 = 2;
        const RTS: u32 = 3;
        const REMOTE_WRITE: u32 = 2;
        const REMOTE_READ_AND_ATOMIC: u32 = 4 | 8;
        let port_num = self.port.ok_or(Errno::INVAL)?.number;
        let with = |mask: Mask| QpAttr {
            qp_attr_mask: (mask | Mask::STATE).bits(),
            qp_state,
            port_num,
            ..Default::default()
        };
        let placement = Mask::PKEY_INDEX | Mask::PORT;
        if self.is_datagram() {
            return Ok(QpAttr { qkey: QKEY, ..with(placement | Mask::QKEY) });
        }
        let Some(route) = self.route.filter(|_| self.state >= State::ReqSent) else {
            return Ok(with(placement | Mask::ACCESS_FLAGS));
        };
        let earliest = if qp_state == INIT { State::ReqSent } else { State::ReqReceived };
        ensure((earliest..=State::Established).contains(&self.state), Errno::INVAL)?;

        // The latest message sets the depths of both ends, and the request sets their retries.
        let (ours, theirs) = (&self.ours.param, &self.theirs.param);
        let (max_rd_atomic, max_dest_rd_atomic) = match self.state {
            State::ReqSent => (ours.initiator_depth, ours.responder_resources),
            State::RepSent | State::Established if self.is_passive => {
                (ours.initiator_depth, ours.responder_resources)
            }
            _ => (theirs.responder_resources, theirs.initiator_depth),
        };
        let only =
            |types: &[u8], mask| if types.contains(&self.qp_type) { mask } else { Mask::empty() };
        let responder = [qp_type::RC, qp_type::XRC_RECV];
        let requester = [qp_type::RC, qp_type::XRC_SEND];
        Ok(match qp_state {
            INIT => {
                let fetches = if max_dest_rd_atomic > 0 { REMOTE_READ_AND_ATOMIC } else { 0 };
                QpAttr {
                    qp_access_flags: REMOTE_WRITE | fetches,
                    ..with(placement | Mask::ACCESS_FLAGS)
                }
            }
            RTR => QpAttr {
                ah_attr: route.ah_attr(nic),
                path_mtu: mtu_code(route.mtu(nic)).into(),
                dest_qp_num: theirs.qp_num,
                rq_psn: self.ours.psn,
                max_dest_rd_atomic,
                ..with(
                    Mask::AV
                        | Mask::PATH_MTU
                        | Mask::DEST_QPN
                        | Mask::RQ_PSN
                        | only(&responder, Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER),
                )
            },
            RTS => QpAttr {
                sq_psn: self.theirs.psn,
                timeout: self.ack_timeout.unwrap_or(ACK_TIMEOUT),
                retry_cnt: if self.is_passive { theirs } else { ours }.retry_count,
                rnr_retry: theirs.rnr_retry_count,
                max_rd_atomic,
                ..with(
                    Mask::SQ_PSN
                        | only(&responder, Mask::TIMEOUT)
                        | only(&requester, Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY)
                        | only(&requester, Mask::MAX_QP_RD_ATOMIC),
                )
            },
            _ => return Err(Errno::INVAL),
        })
    }
}
