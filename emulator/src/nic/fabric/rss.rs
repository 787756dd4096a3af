//! Receive side scaling: choosing a frame's work queue by the Toeplitz hash of its headers.

use etherparse::IpNumber;

use super::frame::Headers;

bitflags::bitflags! {
    /// With the values of `ibv_rx_hash_fields`. Each has a bit for the source, and the next one for
    /// the destination.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct HashFields: u32 {
        const IPV4 = 3;
        const IPV6 = 3 << 2;
        const TCP = 3 << 4;
        const UDP = 3 << 6;
    }
}

#[derive(Debug)]
pub(crate) struct Rss {
    fields: HashFields,
    key: [u8; 40],
    /// The numbers of the work queues.
    table: Vec<u32>,
}

impl Rss {
    /// `None` if the key has the wrong length, or Linux refuses the fields.
    pub(crate) fn new(fields: HashFields, key: &[u8], table: Vec<u32>) -> Option<Self> {
        let both = |one, other| fields.intersects(one) && fields.intersects(other);
        let mixed =
            both(HashFields::IPV4, HashFields::IPV6) || both(HashFields::TCP, HashFields::UDP);
        let is_valid = !mixed && (!fields.is_empty() || table.len() == 1);
        is_valid.then_some(Self { fields, key: key.try_into().ok()?, table })
    }

    /// The work queue for a frame. Fields that the frame lacks add nothing to the hash.
    pub(crate) fn queue(&self, frame: &[u8], headers: &Headers) -> u32 {
        let mut input = Vec::new();
        let mut add = |kind: HashFields, pair: &[u8]| {
            let (source, dest) = pair.split_at(pair.len() / 2);
            let chosen = (self.fields & kind).bits() >> kind.bits().trailing_zeros();
            input.extend(source.iter().filter(|_| chosen & 1 != 0));
            input.extend(dest.iter().filter(|_| chosen & 2 != 0));
        };
        if let Some(ip) = &headers.ip {
            add(if ip.is_v4() { HashFields::IPV4 } else { HashFields::IPV6 }, ip.addresses(frame));
            let ports = frame.get(ip.payload.start..ip.payload.start + 4).filter(|_| !ip.fragment);
            match (ip.protocol, ports) {
                (IpNumber::TCP, Some(ports)) => add(HashFields::TCP, ports),
                (IpNumber::UDP, Some(ports)) => add(HashFields::UDP, ports),
                _ => {}
            }
        }
        self.table[toeplitz(&self.key, &input) as usize % self.table.len()]
    }
}

/// The XOR of the 32 bits of `key` that start at each set bit of `input`.
fn toeplitz(key: &[u8; 40], input: &[u8]) -> u32 {
    let mut hash = 0;
    for (byte, window) in input.iter().zip(key.windows(5)) {
        let window = window.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        for bit in (0..8).filter(|bit| byte << bit & 0x80 != 0) {
            hash ^= (window >> (8 - bit)) as u32;
        }
    }
    hash
}

#[cfg(test)]
mod tests {
    /// The key and the first case with which RSS implementations are commonly verified.
    #[test]
    fn the_hash_is_the_published_one() {
        let key =
            b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
            \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(super::toeplitz(key, &input[..8]), 0x323e_8fc2);
        assert_eq!(super::toeplitz(key, &input), 0x51cc_c178);
    }
}
