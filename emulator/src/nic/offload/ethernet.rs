//! Raw Ethernet. The fabric is a hub: every port sees every frame, its own too, and its
//! flow-steering rules say which QPs get it. A cautious port loops back only what is for it.

use mlx5_hwdefs::{Be32, ChecksumFlags, Eth, Opcode, Payload, Syndrome};

use crate::config::{Feature, trace};
use crate::nic::device::Nic;
use crate::nic::fabric::faults::Fault;
use crate::nic::fabric::frame::{self, Headers, MAX_TSO};
use crate::nic::fabric::message::{Reply, Request, SOURCE_UNMAPPED};
use crate::nic::fabric::port::PortId;
use crate::nic::fabric::steering;
use crate::nic::memory::dma::Piece;
use crate::nic::queue::cq::Completion;
use crate::nic::queue::qp::State;

/// The most frames that a TSO WQE may be cut into.
const MAX_TSO_FRAMES: u64 = 4096;
/// The most bytes in any WQE: more than a multi-packet send of the largest frames.
const MAX_WQE_BYTES: u64 = 1 << 20;
/// Where a CQE has a frame's checksum, within `reserved1`.
const CHECKSUM: std::ops::Range<usize> = 2..4;

/// Sends the frames of a WQE. The request's fault applies to each of them.
pub(crate) fn send_frames(nic: &mut Nic, request: &Request, eth: &Eth) -> Result<(), Syndrome> {
    let (opcode, flags, header) = (request.wqe.ctrl.opcode(), eth.seg.cs_flags, eth.header);
    let offered = match opcode {
        Opcode::TSO => nic.config.has(Feature::Tso),
        Opcode::ENHANCED_MPSW => nic.config.has(Feature::MultiPacketSend) && header.is_empty(),
        _ => true,
    };
    let checksums = match nic.config.has(Feature::ChecksumOffload) {
        true => ChecksumFlags::L3 | ChecksumFlags::L4,
        false => ChecksumFlags::empty(),
    };
    let mss = eth.seg.mss.get();
    let most = match opcode {
        Opcode::TSO => u64::from(MAX_TSO).min(MAX_TSO_FRAMES * u64::from(mss.max(1))),
        _ => MAX_WQE_BYTES,
    };
    if !offered || !checksums.contains(flags) {
        return Err(Syndrome::LOCAL_QP_OPERATION);
    } else if request.len - header.len() as u64 > most {
        return Err(Syndrome::LOCAL_LENGTH);
    }

    let pieces = [&[Piece::Bytes(header)], request.payload].concat();
    let mut bytes = nic.dma.collect(&pieces).map_err(|_| SOURCE_UNMAPPED)?;
    let mut sender = Sender { nic, qpn: request.from, flags, fault: request.fault };
    match opcode {
        Opcode::TSO => frame::segments(header, &bytes[header.len()..], mss.into())
            .ok_or(Syndrome::LOCAL_QP_OPERATION)?
            .for_each(|mut frame| sender.transmit(&mut frame)),
        Opcode::ENHANCED_MPSW => {
            let mut rest = &mut bytes[..];
            for segment in request.wqe.segments() {
                let len = match segment {
                    Payload::Inline(bytes) => bytes.len(),
                    Payload::Pointer(segment) => segment.bytes() as usize,
                };
                sender.transmit(rest.split_off_mut(..len).unwrap_or_default());
            }
        }
        _ => sender.transmit(&mut bytes),
    }
    Ok(())
}

/// What the frames of one WQE have in common.
struct Sender<'a> {
    nic: &'a mut Nic,
    qpn: u32,
    flags: ChecksumFlags,
    fault: Option<Fault>,
}

impl Sender<'_> {
    fn transmit(&mut self, frame: &mut [u8]) {
        let Self { qpn, flags, fault, .. } = *self;
        let qp = &self.nic.qps[qpn];
        let leaves = self.nic.port(qp.port()).carries_frame(frame.len()) && !qp.faults.drops_all;
        let Some(headers) = Headers::parse(frame).filter(|_| leaves) else {
            trace!(self.nic.config, "QP {qpn:#x}: dropped a frame of {} bytes", frame.len());
            self.nic.stats.dropped += 1;
            return;
        };
        headers.fill_checksums(frame, flags);
        self.nic.stats.frames += 1;
        if self.nic.config.pcap.is_some() {
            let time = self.nic.config.epoch.saturating_add(self.nic.now);
            self.nic.captured.push((time, frame.to_vec()));
        }
        let mut broadcast = || self.broadcast(frame, &headers);
        let taken = match fault {
            Some(Fault::Lose) => false,
            Some(Fault::Duplicate) => broadcast() | broadcast(),
            _ => broadcast(),
        };
        self.nic.stats.dropped += u64::from(!taken);
    }

    /// Offers a frame to every port. Returns whether any QP took it.
    fn broadcast(&mut self, frame: &[u8], headers: &Headers) -> bool {
        let mut taken = false;
        let numbers = 1..=self.nic.config.ports;
        let ports_of = |device| numbers.clone().map(move |number| PortId { device, number });
        for port in (0..self.nic.devices.len()).flat_map(ports_of) {
            if self.nic.port(port).carries_frame(frame.len()) && self.reaches(port, frame) {
                for (qpn, tag) in steering::steer(&self.nic.flows, port, frame, headers) {
                    taken |=
                        self.accepts(qpn, frame) && self.receive_frame(qpn, tag, frame, headers);
                }
            }
        }
        taken
    }

    /// The kernel's self-test sends to the port's own address. rdma-core's tests send to another
    /// and expect the frame back too, so only a cautious port holds to the first.
    fn reaches(&self, port: PortId, frame: &[u8]) -> bool {
        let is_for_port = frame[0] & 1 != 0 || frame.starts_with(&port.mac());
        !self.nic.config.cautious || port != self.nic.qps[self.qpn].port() || is_for_port
    }

    /// Whether QP `qpn` accepts a frame from this sender. Within one context that needs loopback.
    fn accepts(&self, qpn: u32, frame: &[u8]) -> bool {
        let (qp, is_multicast) = (&self.nic.qps[qpn], frame[0] & 1 != 0);
        let loopback =
            if is_multicast { qp.spec.loopback_multicast } else { qp.spec.loopback_unicast };
        // The receive queue is ready a state sooner than that of any other QP.
        (qp.state.receives() || qp.state == State::Init)
            && !qp.faults.drops_all
            && (loopback || qp.spec.context != self.nic.qps[self.qpn].spec.context)
    }

    /// Returns whether the frame consumed a receive.
    fn receive_frame(&mut self, qpn: u32, tag: u32, frame: &[u8], headers: &Headers) -> bool {
        let qpn = self.nic.rss.get(&qpn).map_or(qpn, |rss| rss.queue(frame, headers));
        if matches!(self.nic.qps[qpn].state, State::Reset | State::Error) {
            return false;
        }
        let mut completion = Completion::of_len(frame.len() as u64);
        completion.cqe.sop_drop_qpn = Be32::new(tag);
        if self.nic.config.has(Feature::ChecksumOffload) {
            let (verdict, l3, l4) = headers.inspect(frame);
            completion.cqe.set_frame(verdict, l3, l4);
            completion.cqe.reserved1[CHECKSUM].copy_from_slice(&frame::sum(frame));
        }
        let reply =
            self.nic.receive(qpn, &[Piece::Bytes(frame)], 0..frame.len() as u64, completion);
        !matches!(reply, Ok(Reply::Dropped))
    }
}
