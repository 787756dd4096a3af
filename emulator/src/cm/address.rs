//! Socket addresses of the three families that the CM takes.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{PKEY, Sockaddr, SockaddrIb, SockaddrIn, SockaddrIn6, space};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Inet = 2,
    Inet6 = 10,
    Ib = 27,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Address {
    pub family: Family,
    /// An IPv6 address, a mapped IPv4 address or a GID.
    pub ip: Ipv6Addr,
    /// The port space and the port, which together make the service ID.
    pub service: (u16, u16),
    scope: u32,
}

impl Address {
    /// Reads an address of `size` bytes, for an ID of the port space `ps`.
    pub(super) fn parse(bytes: &Sockaddr, size: u16, ps: u16) -> Result<Self> {
        let bytes = bytes.get(..size.into()).ok_or(Errno::INVAL)?;
        let is = |family: Family| bytes.starts_with((family as u16).as_bytes());
        let (family, ip, service, scope) = if is(Family::Inet) {
            let raw = SockaddrIn::read_from_bytes(bytes).map_err(|_| Errno::INVAL)?;
            (Family::Inet, Ipv4Addr::from(raw.addr).to_ipv6_mapped(), (ps, raw.port.get()), 0)
        } else if is(Family::Inet6) {
            let raw = SockaddrIn6::read_from_bytes(bytes).map_err(|_| Errno::INVAL)?;
            (Family::Inet6, raw.addr.into(), (ps, raw.port.get()), raw.scope_id)
        } else {
            let raw = SockaddrIb::read_from_bytes(bytes).ok().filter(|_| is(Family::Ib));
            let SockaddrIb { addr, sid, sid_mask, .. } = raw.ok_or(Errno::INVAL)?;
            // An ID of the InfiniBand port space may use the service IDs of the other two.
            let fits = |space: &u16| {
                let differs = (sid.get() >> 16 ^ u64::from(*space)) & sid_mask.get() >> 16;
                [space::IB, *space].contains(&ps) && differs == 0
            };
            let space = [space::IB, space::TCP, space::UDP].into_iter().find(fits);
            (Family::Ib, addr.into(), (space.ok_or(Errno::PROTONOSUPPORT)?, sid.get() as u16), 0)
        };
        Ok(Self { family, ip, service, scope })
    }

    /// The wildcard of a family, with no port.
    pub(super) fn any(family: Family, space: u16) -> Self {
        let ip = match family {
            Family::Inet => Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(),
            Family::Inet6 | Family::Ib => Ipv6Addr::UNSPECIFIED,
        };
        Self { family, ip, service: (space, 0), scope: 0 }
    }

    pub(super) fn is_any(&self) -> bool {
        self.ip.to_canonical().is_unspecified()
    }

    pub(super) fn is_multicast(&self) -> bool {
        self.ip.to_canonical().is_multicast()
    }

    /// The loopback address in place of a wildcard, as Linux takes one that is a destination.
    pub(super) fn or_loopback(self) -> Self {
        match self.family {
            _ if !self.is_any() => self,
            Family::Inet => Self { ip: Ipv4Addr::LOCALHOST.to_ipv6_mapped(), ..self },
            Family::Inet6 | Family::Ib => Self { ip: Ipv6Addr::LOCALHOST, ..self },
        }
    }

    pub(super) fn service_id(&self) -> u64 {
        u64::from(self.service.0) << 16 | u64::from(self.service.1)
    }

    /// The address's bytes, and how many of them count.
    pub(super) fn encode(&self) -> (Sockaddr, u16) {
        let fill = |raw: &[u8]| {
            let mut bytes = [0; 128];
            bytes[..raw.len()].copy_from_slice(raw);
            (bytes, raw.len() as u16)
        };
        let (family, port, addr) = (self.family as u16, self.service.1.into(), self.ip.octets());
        match self.family {
            Family::Inet => {
                let addr = (self.ip.to_bits() as u32).to_be_bytes();
                fill(SockaddrIn { family, port, addr, zero: [0; 8] }.as_bytes())
            }
            Family::Inet6 => fill(
                SockaddrIn6 { family, port, flowinfo: 0, addr, scope_id: self.scope }.as_bytes(),
            ),
            Family::Ib => {
                let (sid, sid_mask) = (self.service_id().into(), u64::MAX.into());
                let raw =
                    SockaddrIb { family, pkey: PKEY, addr, sid, sid_mask, ..Default::default() };
                fill(raw.as_bytes())
            }
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::new(self.ip.to_canonical(), self.service.1).fmt(f)
    }
}
