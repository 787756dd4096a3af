//! UD: datagrams, which alone can be duplicated or pass each other.

use std::net::Ipv6Addr;

use etherparse::{IpDscp, IpEcn, IpNumber, Ipv4Header};
use mlx5_hwdefs::{AddressVector, Be32, GRH_BYTES, Syndrome, Transport};

use crate::config::trace;
use crate::nic::device::Nic;
use crate::nic::fabric::faults::Fault;
use crate::nic::fabric::message::{Datagram, Reply, Request, SOURCE_UNMAPPED};
use crate::nic::fabric::multicast::{Attachment, MULTICAST_QPN};
use crate::nic::fabric::port::{GidEntry, GidType, GlobalRoute, Path};
use crate::nic::memory::dma::Piece;
use crate::nic::queue::cq::Completion;

/// In a WQE's Q_Key, asks for the QP's own.
const OWN_QKEY: u32 = 1 << 31;
/// The most datagrams that the wire holds back. It loses any more, as a full switch would.
const WIRE_CAPACITY: usize = 1 << 16;

pub(crate) fn send(nic: &mut Nic, request: &Request, av: &AddressVector) -> Result<(), Syndrome> {
    let payload = nic.dma.collect(request.payload).map_err(|_| SOURCE_UNMAPPED)?;
    let qp = &nic.qps[request.from];
    let Some(path) = Path::of(av, nic.config.is_ethernet()).filter(|_| !qp.faults.drops_all) else {
        nic.stats.dropped += 1;
        return Ok(());
    };
    let datagram = Datagram {
        ctrl: request.wqe.ctrl,
        source_port: qp.port(),
        source_qpn: request.from,
        path,
        dest_qpn: av.qpn(),
        qkey: if av.qkey.get() & OWN_QKEY == 0 { av.qkey.get() } else { qp.attrs.qkey },
        payload,
    };
    match request.fault {
        Some(Fault::Lose) => nic.stats.dropped += 1,
        Some(Fault::Delay(_)) if nic.delayed.len() == WIRE_CAPACITY => nic.stats.dropped += 1,
        Some(Fault::Delay(delay)) => {
            // The count of WQEs that have run keeps datagrams of one arrival time in order.
            nic.delayed.insert((nic.now.saturating_add(delay), nic.stats.wqes), datagram);
        }
        Some(Fault::Reorder) => nic.overtaken.push(datagram),
        Some(Fault::Duplicate | Fault::LoseAck) | None => {
            let passed = nic.overtaken.extract_if(.., |held| held.source_qpn == request.from);
            let passed: Vec<_> = passed.collect();
            let copy = (request.fault == Some(Fault::Duplicate)).then_some(&datagram);
            for next in [&datagram].into_iter().chain(copy).chain(&passed) {
                arrive(nic, next);
            }
        }
    }
    Ok(())
}

/// Delivers the next delayed datagram, if its time has come.
pub(crate) fn deliver_due(nic: &mut Nic) -> bool {
    let due = nic.delayed.first_entry().filter(|entry| entry.key().0 <= nic.now);
    let Some(datagram) = due.map(|entry| entry.remove()) else { return false };
    arrive(nic, &datagram);
    true
}

fn arrive(nic: &mut Nic, datagram: &Datagram) {
    let &Datagram { source_qpn, dest_qpn, path, .. } = datagram;
    let taken = match path.group() {
        Some(mgid) if dest_qpn == MULTICAST_QPN => {
            let on_path =
                |member: &&Attachment| nic.config.is_ethernet() || member.mlid == path.dlid;
            let mut members =
                Vec::from_iter(nic.groups.members(mgid).filter(on_path).map(|member| member.qpn));
            members.dedup();
            members.retain(|qpn| *qpn != source_qpn || nic.qps[*qpn].spec.loopback_multicast);
            members.into_iter().filter_map(|qpn| deliver(nic, qpn, datagram)).count() > 0
        }
        Some(_) => false,
        None => deliver(nic, dest_qpn, datagram).is_some(),
    };
    if !taken {
        trace!(nic.config, "QP {source_qpn:#x}: {dest_qpn:#x} did not take it");
        nic.stats.dropped += 1;
    }
}

/// `None` if the datagram was dropped.
fn deliver(nic: &mut Nic, qpn: u32, datagram: &Datagram) -> Option<()> {
    let (path, len) = (datagram.path, datagram.payload.len());
    let qp = nic.qps.get(qpn)?;
    let (from, to) = (nic.port(datagram.source_port), nic.port(qp.port()));
    let accepted = qp.spec.transport == Transport::Ud
        && qp.state.receives()
        && !qp.faults.drops_all
        && qp.attrs.qkey == datagram.qkey
        && if path.group().is_some() {
            path.reaches_member(from, to)
        } else {
            path.connects(from, to)
        }
        && len <= to.mtu as usize;
    accepted.then_some(())?;

    let total = (GRH_BYTES + len) as u64;
    let mut completion = Completion::receive(&datagram.ctrl, total, from.lid);
    let (mut grh, mut sl) = (None, path.sl);
    if let Some(route) = &path.global {
        let (header, packet_type) = network_header(from.gid(route.sgid_index)?, route, len);
        grh = Some(header);
        sl = if nic.config.is_ethernet() { packet_type } else { sl };
    }
    let flags = u32::from(grh.is_some()) << 28 | u32::from(sl) << 24;
    completion.cqe.flags_rqpn = Be32::new(flags | datagram.source_qpn);

    // Without a GRH, its 40 bytes are skipped.
    let header = grh.as_ref().map_or(&[][..], |header| header);
    let data = [Piece::Bytes(header), Piece::Bytes(&datagram.payload)];
    let reply = nic.receive(qpn, &data, (GRH_BYTES - header.len()) as u64..total, completion);
    (!matches!(reply, Ok(Reply::Dropped))).then_some(())
}

/// The 40 bytes that precede a datagram in its receive buffer, and RoCE's code for their kind.
fn network_header(source: &GidEntry, route: &GlobalRoute, payload: usize) -> ([u8; GRH_BYTES], u8) {
    const IB_TRANSPORT: u8 = 0x1b;
    // The base and datagram transport headers, the padded payload and the invariant CRC.
    let len = (12 + 8 + payload.next_multiple_of(4) + 4) as u16;
    let addresses = source.address.to_ipv4_mapped().zip(route.dgid.to_ipv4_mapped());
    match (source.kind, addresses) {
        (GidType::V1, _) => (grh(source.address, route, IB_TRANSPORT, len), 0),
        (GidType::RoceV2, None) => (grh(source.address, route, IpNumber::UDP.0, 8 + len), 8 | 1),
        (GidType::RoceV2, Some((source, dest))) => {
            let mut ipv4 = Ipv4Header {
                dscp: IpDscp::try_new(route.traffic_class >> 2).unwrap_or_default(),
                ecn: IpEcn::try_new(route.traffic_class & 3).unwrap_or_default(),
                total_len: 20 + 8 + len,
                time_to_live: route.hop_limit,
                protocol: IpNumber::UDP,
                source: source.octets(),
                destination: dest.octets(),
                dont_fragment: true,
                ..Ipv4Header::default()
            };
            ipv4.header_checksum = ipv4.calc_header_checksum();
            // The first half is undefined, so it gets bytes that nobody can mistake for a GRH.
            let mut header = [0xa5; GRH_BYTES];
            header[20..].copy_from_slice(&ipv4.to_bytes());
            (header, 8 | 2)
        }
    }
}

fn grh(source: Ipv6Addr, route: &GlobalRoute, next_header: u8, len: u16) -> [u8; GRH_BYTES] {
    let mut header = [0; GRH_BYTES];
    let first = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label;
    header[..4].copy_from_slice(&first.to_be_bytes());
    header[4..6].copy_from_slice(&len.to_be_bytes());
    header[6..8].copy_from_slice(&[next_header, route.hop_limit]);
    header[8..24].copy_from_slice(&source.octets());
    header[24..].copy_from_slice(&route.dgid.octets());
    header
}
