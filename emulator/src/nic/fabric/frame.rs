//! The headers of an Ethernet frame: finding them, their checksums, and TCP segmentation.

use std::ops::Range;

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, Ethernet2HeaderSlice, IpNumber, Ipv4HeaderSlice,
    Ipv6ExtensionsSlice, Ipv6Header, Ipv6HeaderSlice, SingleVlanHeader, SingleVlanHeaderSlice,
    TcpHeaderSlice, UdpHeader,
};
use mlx5_hwdefs::{ChecksumFlags, ChecksumVerdict, L3Header, L4Header};

/// The largest payload of a TSO WQE.
pub(crate) const MAX_TSO: u32 = 1 << 18;

/// The offsets of fields in their headers.
const IPV4_LENGTH: usize = 2;
const IPV4_ID: usize = 4;
const IPV4_CHECKSUM: usize = 10;
const IPV4_ADDRESSES: Range<usize> = 12..20;
const IPV6_LENGTH: usize = 4;
const IPV6_ADDRESSES: Range<usize> = 8..40;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;

/// What the device's parser finds in a frame.
#[derive(Clone, Debug)]
pub(crate) struct Headers {
    /// The EtherType after the VLAN tag, if there is a tag.
    pub ether_type: EtherType,
    pub vlan: Option<[u8; 2]>,
    pub ip: Option<Ip>,
}

#[derive(Clone, Debug)]
pub(crate) struct Ip {
    pub version: L3Header,
    pub start: usize,
    /// The bytes after the IP headers. The end is the header's claim, and may lie past the frame.
    pub payload: Range<usize>,
    pub protocol: IpNumber,
    pub fragment: bool,
}

impl Ip {
    fn parse(frame: &[u8], start: usize, ether_type: EtherType) -> Option<Self> {
        if ether_type == EtherType::IPV4 {
            let header = Ipv4HeaderSlice::from_slice(&frame[start..]).ok()?;
            let payload = start + header.slice().len()..start + usize::from(header.total_len());
            let (protocol, fragment) = (header.protocol(), header.is_fragmenting_payload());
            return Some(Self { version: L3Header::IPV4, start, payload, protocol, fragment });
        }
        let header = Ipv6HeaderSlice::from_slice(&frame[start..]).ok();
        let (header, after) =
            (header.filter(|_| ether_type == EtherType::IPV6)?, start + Ipv6Header::LEN);
        let (extensions, protocol, _) =
            Ipv6ExtensionsSlice::from_slice(header.next_header(), &frame[after..]).ok()?;
        let payload =
            after + extensions.slice().len()..after + usize::from(header.payload_length());
        let fragment = extensions.is_fragmenting_payload();
        Some(Self { version: L3Header::IPV6, start, payload, protocol, fragment })
    }

    /// The whole TCP segment or UDP datagram, and the offset in the frame of its checksum.
    fn l4<'a>(&self, frame: &'a [u8]) -> Option<(&'a [u8], usize)> {
        let bytes = frame.get(self.payload.clone()).filter(|_| !self.fragment)?;
        let field = match self.protocol {
            IpNumber::TCP => TcpHeaderSlice::from_slice(bytes).ok().map(|_| TCP_CHECKSUM),
            IpNumber::UDP => (bytes.len() >= UdpHeader::LEN).then_some(UDP_CHECKSUM),
            _ => None,
        };
        Some((bytes, self.payload.start + field?))
    }

    fn header_sum(&self, frame: &[u8]) -> Sum16BitWords {
        Sum16BitWords::new().add_slice(&frame[self.start..self.payload.start])
    }

    /// The source address, and then the destination's.
    pub(crate) fn addresses<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        &frame[self.start..][if self.is_v4() { IPV4_ADDRESSES } else { IPV6_ADDRESSES }]
    }

    /// The sum of the pseudo-header and of `l4`.
    fn l4_sum(&self, frame: &[u8], l4: &[u8]) -> Sum16BitWords {
        Sum16BitWords::new()
            .add_slice(self.addresses(frame))
            .add_2bytes([0, self.protocol.0])
            .add_2bytes((l4.len() as u16).to_be_bytes())
            .add_slice(l4)
    }

    pub(crate) fn is_v4(&self) -> bool {
        self.version == L3Header::IPV4
    }
}

impl Headers {
    /// `None` if the frame is shorter than an Ethernet header.
    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        let mut ether_type = Ethernet2HeaderSlice::from_slice(frame).ok()?.ether_type();
        let (mut start, mut vlan) = (Ethernet2Header::LEN, None);
        if ether_type == EtherType::VLAN_TAGGED_FRAME
            && let Ok(tag) = SingleVlanHeaderSlice::from_slice(&frame[start..])
        {
            (ether_type, vlan) = (tag.ether_type(), tag.slice().first_chunk().copied());
            start += SingleVlanHeader::LEN;
        }
        Some(Self { ether_type, vlan, ip: Ip::parse(frame, start, ether_type) })
    }

    /// Fills in the checksums that `flags` ask for, in the headers that the frame has.
    pub(crate) fn fill_checksums(&self, frame: &mut [u8], flags: ChecksumFlags) {
        let Some(ip) = &self.ip else { return };
        if flags.contains(ChecksumFlags::L3) && ip.is_v4() {
            put(frame, ip.start + IPV4_CHECKSUM, [0; 2]);
            let sum = ip.header_sum(frame).ones_complement();
            put(frame, ip.start + IPV4_CHECKSUM, sum.to_ne_bytes());
        }
        if let Some((_, field)) = ip.l4(frame).filter(|_| flags.contains(ChecksumFlags::L4)) {
            put(frame, field, [0; 2]);
            let sum = ip.l4_sum(frame, &frame[ip.payload.clone()]);
            // To UDP, zero means that there is no checksum.
            let sum = match ip.protocol {
                IpNumber::UDP => sum.to_ones_complement_with_no_zero(),
                _ => sum.ones_complement(),
            };
            put(frame, field, sum.to_ne_bytes());
        }
    }

    /// Which layers of a frame are valid, and the types of its headers.
    pub(crate) fn inspect(&self, frame: &[u8]) -> (ChecksumVerdict, L3Header, L4Header) {
        let mut verdict = ChecksumVerdict::L2_OK;
        let Some(ip) = &self.ip else { return (verdict, L3Header::NONE, L4Header::NONE) };
        let whole = frame.get(ip.payload.clone()).is_some();
        let summed = !ip.is_v4() || ip.header_sum(frame).ones_complement() == 0;
        verdict.set(ChecksumVerdict::L3_OK, whole && summed);
        let Some((l4, field)) = ip.l4(frame) else { return (verdict, ip.version, L4Header::NONE) };
        let valid = match (ip.protocol, &frame[field..][..2]) {
            (IpNumber::UDP, [0, 0]) => ip.is_v4(),
            _ => ip.l4_sum(frame, l4).ones_complement() == 0,
        };
        verdict.set(ChecksumVerdict::L4_OK, valid);
        let kind = match TcpHeaderSlice::from_slice(l4) {
            Ok(tcp) if ip.protocol == IpNumber::TCP => match l4.len() - tcp.slice().len() {
                _ if !tcp.ack() => L4Header::TCP_NO_ACK,
                0 => L4Header::TCP_ACK_NO_DATA,
                _ => L4Header::TCP_ACK_AND_DATA,
            },
            _ => L4Header::UDP,
        };
        (verdict, ip.version, kind)
    }
}

/// The one's-complement sum of all that follows the Ethernet header, which a CQE reports.
pub(crate) fn sum(frame: &[u8]) -> [u8; 2] {
    let after = frame.get(Ethernet2Header::LEN..).unwrap_or_default();
    (!Sum16BitWords::new().add_slice(after).ones_complement()).to_ne_bytes()
}

fn put<const N: usize>(frame: &mut [u8], offset: usize, bytes: [u8; N]) {
    frame[offset..][..N].copy_from_slice(&bytes);
}

/// Cuts `payload` into TCP segments of `mss` bytes, each behind its own copy of `header`.
/// `None` unless `header` ends with its TCP header.
pub(crate) fn segments<'a>(
    header: &'a [u8],
    payload: &'a [u8],
    mss: usize,
) -> Option<impl Iterator<Item = Vec<u8>> + 'a> {
    const FIN_AND_PSH: u8 = 0x09;
    const CWR: u8 = 0x80;
    let ip = Headers::parse(header)?.ip.filter(|ip| ip.protocol == IpNumber::TCP && mss > 0)?;
    let tcp_at = ip.payload.start;
    let tcp = TcpHeaderSlice::from_slice(&header[tcp_at..]).ok();
    let sequence = tcp.filter(|tcp| tcp_at + tcp.slice().len() == header.len())?.sequence_number();
    let count = payload.len().div_ceil(mss).max(1);
    Some((0..count).map(move |index| {
        let offset = index * mss;
        let mut frame = [header, &payload[offset..payload.len().min(offset + mss)]].concat();
        let len = frame.len() - ip.start;
        if ip.is_v4() {
            let id = u16::from_be_bytes([0, 1].map(|byte| header[ip.start + IPV4_ID + byte]));
            put(&mut frame, ip.start + IPV4_ID, id.wrapping_add(index as u16).to_be_bytes());
            put(&mut frame, ip.start + IPV4_LENGTH, (len as u16).to_be_bytes());
        } else {
            put(&mut frame, ip.start + IPV6_LENGTH, ((len - Ipv6Header::LEN) as u16).to_be_bytes());
        }
        put(&mut frame, tcp_at + TCP_SEQUENCE, sequence.wrapping_add(offset as u32).to_be_bytes());
        if index > 0 {
            frame[tcp_at + TCP_FLAGS] &= !CWR;
        }
        if index + 1 < count {
            frame[tcp_at + TCP_FLAGS] &= !FIN_AND_PSH;
        }
        frame
    }))
}
