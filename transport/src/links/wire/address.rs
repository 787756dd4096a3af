//! The kinds of link, and the one address that reaches a worker over any of them.

use std::fmt::{self, Debug};
use std::net::Ipv6Addr;
use std::str::FromStr;

use mlx5_direct::{Address, Mtu};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{MIN_PACKET, VERSION};
use crate::error::{Error, Result};

/// The transport that carries an endpoint's traffic. A worker prefers the variants in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// Memory copies, from a worker to itself.
    Loopback,
    /// A reliable connected QP for each peer.
    Rc,
    /// A few DC initiators, which all peers share.
    Dc,
    /// One datagram QP for all peers, made reliable in software.
    Ud,
}

impl Link {
    pub(crate) const ALL: [Self; 4] = [Self::Loopback, Self::Rc, Self::Dc, Self::Ud];

    fn name(self) -> &'static str {
        ["loopback", "rc", "dc", "ud"][self as usize]
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let link = Self::ALL.into_iter().find(|link| link.name().eq_ignore_ascii_case(text));
        link.ok_or_else(|| {
            Error::invalid(format!("there is no link {text:?}: use loopback, rc, dc or ud"))
        })
    }
}

/// A set of links.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub(crate) struct Links(u8);

impl Links {
    pub(crate) fn of(links: &[Link]) -> Self {
        Self(links.iter().fold(0, |bits, &link| bits | 1 << link as u8))
    }

    pub(crate) fn has(self, link: Link) -> bool {
        self.0 >> link as u8 & 1 != 0
    }

    pub(crate) fn has_rdma(self) -> bool {
        self.has(Link::Rc) || self.has(Link::Dc)
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(crate) fn without(self, link: Link) -> Self {
        Self(self.0 & !(1 << link as u8))
    }

    pub(crate) fn best(self) -> Option<Link> {
        Link::ALL.into_iter().find(|&link| self.has(link))
    }
}

impl fmt::Debug for Links {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Link::ALL.into_iter().filter(|&link| self.has(link)).map(Link::name);
        write!(f, "[{}]", names.collect::<Vec<_>>().join(", "))
    }
}

/// The body of a worker address, as it also appears in a hello packet.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct PackedAddress {
    pub(crate) worker: U64,
    pub(crate) gid: [u8; 16],
    /// The number of the worker's UD QP.
    pub(crate) qpn: U32,
    pub(crate) lid: U16,
    pub(crate) mtu: U16,
    /// The longest packet that the worker receives.
    pub(crate) packet_size: U32,
    pub(crate) links: Links,
    /// Nonzero if the worker's device has atomics.
    pub(crate) atomics: u8,
}

impl PackedAddress {
    pub(crate) fn is_valid(&self) -> bool {
        Mtu::from_bytes(self.mtu.get().into()).is_some()
            && self.packet_size.get() as usize >= MIN_PACKET
    }

    /// The address of one of the worker's QPs.
    pub(crate) fn address_of(&self, qpn: u32, psn: u32) -> Address {
        let mtu = Mtu::from_bytes(self.mtu.get().into()).unwrap_or(Mtu::B256);
        let gid = Ipv6Addr::from(self.gid);
        Address::new(qpn, psn).with_lid(self.lid.get()).with_gid(gid).with_mtu(mtu)
    }

    pub(crate) fn datagram_address(&self) -> Address {
        self.address_of(self.qpn.get(), 0)
    }

    /// The longest packet between two workers on `link`.
    pub(crate) fn packet_size_to(&self, peer: &Self, link: Link) -> u32 {
        let size = self.packet_size.min(peer.packet_size).get();
        if link == Link::Ud { size.min(self.mtu.min(peer.mtu).get().into()) } else { size }
    }
}

/// The address of a worker, like `ucp_address_t`: all that a peer needs to
/// [connect](crate::links::Worker::connect). Send it over any channel, as text or as
/// [bytes](Self::to_bytes).
#[doc(alias = "ucp_address_t")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkerAddress(pub(crate) PackedAddress);

const TAG: u8 = b'W';
const PREFIX: &str = "mlx5-worker-";
const LEN: usize = 2 + size_of::<PackedAddress>() + size_of::<u32>();

impl WorkerAddress {
    /// Returns the random number that distinguishes this worker from every other, earlier ones
    /// included.
    pub fn id(&self) -> u64 {
        self.0.worker.get()
    }

    /// Returns the address as bytes, with a version and a checksum. Every address has the same
    /// length.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [&[TAG, VERSION], self.0.as_bytes()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Parses the bytes that [`WorkerAddress::to_bytes`] wrote.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes are not a worker address, are
    /// damaged, or have another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let fault = match *bytes {
            [tag, ..] if tag != TAG => {
                format!("is something else: it starts with {tag:#04x}, not {TAG:#04x}")
            }
            [_, version, ..] if version != VERSION => format!(
                "has format version {version}, and this build speaks {VERSION}: run the same \
                 release on both sides"
            ),
            _ if bytes.len() != LEN => {
                format!("has {} bytes, not {LEN}: copy all of it, and nothing else", bytes.len())
            }
            _ => match PackedAddress::read_from_prefix(&bytes[2..]) {
                Ok((address, _)) if address.is_valid() && Self(address).to_bytes() == bytes => {
                    return Ok(Self(address));
                }
                _ => "is damaged: copy it again".to_owned(),
            },
        };
        Err(invalid(fault))
    }
}

impl fmt::Display for WorkerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIX)?;
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for WorkerAddress {
    type Err = Error;

    /// Ignores case, white space and surrounding quotes.
    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&mlx5_direct::parse_hex(PREFIX, text).map_err(invalid)?)
    }
}

fn invalid(fault: String) -> Error {
    Error::invalid(format!("the worker address {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This sample was built from the manual's table, and must never change.
    const STORED: &str = include_str!("../samples/worker-address-v1.txt");

    #[test]
    fn a_stored_address_of_version_1_is_read_and_written() {
        let address = WorkerAddress(PackedAddress {
            worker: 0x0123_4567_89ab_cdef.into(),
            gid: "::ffff:192.0.2.1".parse::<Ipv6Addr>().unwrap().octets(),
            qpn: 0x1a_2b3c.into(),
            lid: 7.into(),
            mtu: 1024.into(),
            packet_size: 2048.into(),
            links: Links::of(&[Link::Rc, Link::Ud]),
            atomics: 1,
        });
        assert_eq!(STORED.parse::<WorkerAddress>().unwrap(), address);
        assert_eq!(address.to_string(), STORED.trim_end());
    }

    #[test]
    fn pasted_text_is_read_as_the_driver_reads_it() {
        let (text, address) = (STORED.trim_end(), STORED.parse::<WorkerAddress>().unwrap());
        let (start, end) = text.split_at(60);
        for pasted in [
            format!("\u{feff}{text}\r\n"),
            format!("“{}”", text.to_uppercase()),
            format!("`{text}`\0"),
            format!("' {start}\n\u{a0} {end}\u{200b} '"),
        ] {
            assert_eq!(pasted.parse::<WorkerAddress>().unwrap(), address, "{pasted:?}");
        }
        for (pasted, phrase) in [
            (text.to_owned() + &"0".repeat(1 << 20), "over 1024 characters"),
            (format!("{start}o{end}"), "'o' is not a hex digit"),
            (start.to_owned(), "has 24 bytes, not 44"),
            (Address::new(1, 2).to_string(), "does not start with \"mlx5-worker-\""),
        ] {
            let error = pasted.parse::<WorkerAddress>().unwrap_err().to_string();
            assert!(error.starts_with("the worker address") && error.contains(phrase), "{error}");
        }
    }
}
