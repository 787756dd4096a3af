//! Flow steering: which QPs get a frame.

use etherparse::IpNumber;

use super::frame::Headers;
use super::port::PortId;
use crate::nic::table::Table;

/// A header that a rule can look into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layer {
    Ethernet,
    Ipv4,
    Ipv6,
    Tcp,
    Udp,
}

/// The fields of one header, laid out as in its filter of the uverbs ABI and padded with zeros.
pub(crate) type Fields = [u8; 40];

/// A header that a frame must have, and the bits that it must have there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Filter {
    pub layer: Layer,
    pub value: Fields,
    pub mask: Fields,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FlowKind {
    /// Takes the frames that it matches, unless a rule with a lower priority number does.
    Normal,
    /// As `Normal`, but takes a copy and lets the frame go on.
    Copying,
    /// Takes what no normal rule did.
    Default,
    MulticastDefault,
    /// Takes a copy of everything.
    Sniffer,
}

#[derive(Debug)]
pub(crate) struct Flow {
    pub port: PortId,
    /// `None` drops the frame.
    pub qpn: Option<u32>,
    pub kind: FlowKind,
    pub priority: u16,
    pub filters: Vec<Filter>,
    /// What the CQE shows in place of a QP number.
    pub tag: u32,
}

fn join(parts: &[&[u8]]) -> Fields {
    let mut fields = [0; size_of::<Fields>()];
    fields.iter_mut().zip(parts.iter().copied().flatten()).for_each(|(to, from)| *to = *from);
    fields
}

impl Layer {
    /// `None` if the frame has no such header.
    fn fields(self, frame: &[u8], headers: &Headers) -> Option<Fields> {
        if self == Self::Ethernet {
            let vlan = headers.vlan.unwrap_or_default();
            return Some(join(&[&frame[..12], &headers.ether_type.0.to_be_bytes(), &vlan]));
        }
        let ip = headers.ip.as_ref()?;
        let (header, protocol) = (&frame[ip.start..], ip.protocol);
        match (self, protocol) {
            (Self::Ipv4, _) if ip.is_v4() => {
                let (tos, ttl, flags) = (header[1], header[8], header[6] >> 5);
                Some(join(&[&header[12..20], &[protocol.0, tos, ttl, flags]]))
            }
            (Self::Ipv6, _) if !ip.is_v4() => {
                let first = u32::from_be_bytes(*header.first_chunk()?);
                let (label, class, hops) = (first & 0xf_ffff, (first >> 20) as u8, header[7]);
                Some(join(&[&header[8..40], &label.to_be_bytes(), &[protocol.0, class, hops]]))
            }
            (Self::Tcp, IpNumber::TCP) | (Self::Udp, IpNumber::UDP) if !ip.fragment => {
                let (source, destination) = frame[ip.payload.start..].get(..4)?.split_at(2);
                Some(join(&[destination, source]))
            }
            _ => None,
        }
    }
}

impl Filter {
    fn matches(&self, frame: &[u8], headers: &Headers) -> bool {
        let wants_vlan = self.layer == Layer::Ethernet && self.mask[14..16] != [0; 2];
        let same = |fields: Fields| {
            (0..fields.len()).all(|at| (fields[at] ^ self.value[at]) & self.mask[at] == 0)
        };
        (headers.vlan.is_some() || !wants_vlan)
            && self.layer.fields(frame, headers).is_some_and(same)
    }
}

/// The QPs of `port` that get a frame, each with its flow tag.
pub(crate) fn steer(
    flows: &Table<Flow>,
    port: PortId,
    frame: &[u8],
    headers: &Headers,
) -> Vec<(u32, u32)> {
    let matching = flows.iter().map(|(_, flow)| flow).filter(|flow| {
        flow.port == port && flow.filters.iter().all(|filter| filter.matches(frame, headers))
    });
    let matching: Vec<&Flow> = matching.collect();
    let normal = matching.iter().filter(|flow| flow.kind == FlowKind::Normal);
    let first = normal.min_by_key(|flow| flow.priority);
    let takes = |flow: &&&Flow| match flow.kind {
        // Rules with the same priority and filters all get the frame.
        FlowKind::Normal => first.is_some_and(|first| {
            (first.priority, &first.filters) == (flow.priority, &flow.filters)
        }),
        FlowKind::Copying => first.is_none_or(|first| flow.priority <= first.priority),
        FlowKind::Default => first.is_none(),
        FlowKind::MulticastDefault => first.is_none() && frame[0] & 1 != 0,
        FlowKind::Sniffer => true,
    };
    matching.iter().filter(takes).filter_map(|flow| Some((flow.qpn?, flow.tag))).collect()
}
