//! Ethernet frames that carry TCP or UDP over IPv4 or IPv6, with their checksums left at a wrong value.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];

pub const HERE: Mac = [2, 0, 0, 0, 0, 0xa];
pub const THERE: Mac = [2, 0, 0, 0, 0, 0xb];
/// Not zero, which in UDP over IPv4 means that there is no checksum.
const WRONG: [u8; 2] = [0xde, 0xad];

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub to: Mac,
    pub vlan: Option<u16>,
    pub is_ipv6: bool,
    pub is_tcp: bool,
    pub port: u16,
}

impl Frame {
    pub const UDP: Self =
        Self { to: THERE, vlan: None, is_ipv6: false, is_tcp: false, port: 40_001 };
    pub const TCP: Self = Self { is_tcp: true, ..Self::UDP };
    pub const SOURCE_PORT: u16 = 40_000;
    /// Near the end of its range, so that TSO has to wrap it.
    pub const SEQUENCE: u32 = u32::MAX - 2000;

    /// Both IP versions with both protocols.
    pub fn kinds() -> [Self; 4] {
        let six = |frame| Self { is_ipv6: true, ..frame };
        [Self::UDP, Self::TCP, six(Self::UDP), six(Self::TCP)]
    }

    /// The source and the destination, from the ranges that are set aside for examples.
    pub fn addresses(self) -> [IpAddr; 2] {
        [1, 2].map(|host| match self.is_ipv6 {
            true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into(),
            false => Ipv4Addr::new(198, 51, 100, host).into(),
        })
    }

    /// The headers before a payload of `len` bytes.
    pub fn headers(self, len: usize) -> Vec<u8> {
        let mut bytes = [self.to, HERE].concat();
        if let Some(vlan) = self.vlan {
            bytes.extend([0x8100, vlan].map(u16::to_be_bytes).as_flattened());
        }
        let (protocol, l4_len) = if self.is_tcp { (6, 20 + len) } else { (17, 8 + len) };
        let length = |len: usize| (len as u16).to_be_bytes();
        if self.is_ipv6 {
            bytes
                .extend([[0x86, 0xdd], [0x60, 0], [0, 0], length(l4_len), [protocol, 64]].concat());
        } else {
            let (id, dont_fragment) = ([0xff, 0xfe], [0x40, 0]);
            let total = length(20 + l4_len);
            bytes.extend(
                [[8, 0], [0x45, 0], total, id, dont_fragment, [64, protocol], WRONG].concat(),
            );
        }
        for address in self.addresses() {
            match address {
                IpAddr::V4(address) => bytes.extend(address.octets()),
                IpAddr::V6(address) => bytes.extend(address.octets()),
            }
        }
        bytes.extend([Self::SOURCE_PORT, self.port].map(u16::to_be_bytes).as_flattened());
        if self.is_tcp {
            let (push_and_ack, window) = ([0x50, 0x18], [0xff, 0xff]);
            bytes.extend([Self::SEQUENCE, 1].map(u32::to_be_bytes).as_flattened());
            bytes.extend([push_and_ack, window, WRONG, [0, 0]].concat());
        } else {
            bytes.extend([length(l4_len), WRONG].concat());
        }
        bytes
    }

    pub fn with(self, payload: &[u8]) -> Vec<u8> {
        [&self.headers(payload.len()), payload].concat()
    }

    /// What follows the headers in a frame of this kind.
    pub fn payload(self, frame: &[u8]) -> &[u8] {
        &frame[self.headers(0).len()..]
    }
}
