//! The transport's packets, written from the manual's tables, and not by the code under test.

use mlx5_direct::Address;

pub const MESSAGE: u8 = 0;
pub const PUT: u8 = 1;
pub const GET: u8 = 2;
pub const FETCH_ADD: u8 = 3;
pub const REPLY: u8 = 5;
pub const HELLO: u8 = 16;
pub const ACK: u8 = 17;
pub const PROBE: u8 = 18;
pub const RESET: u8 = 20;
pub const FIRST: u32 = 0xffff_ff00;

pub fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..][..8].try_into().unwrap())
}

/// The endpoint that a packet is for. It shares the first word with the packet's id and kind.
pub fn addressee(packet: &[u8]) -> u64 {
    word(&[&[0, 0], &packet[2..8]].concat(), 0)
}

pub fn packet(to: u64, [kind, id]: [u8; 2], counts: [u32; 2], word: u64, body: &[u8]) -> Vec<u8> {
    let route = to | u64::from(kind) << 8 | u64::from(id);
    let [seq, consumed] = counts.map(u32::to_le_bytes);
    [&route.to_le_bytes()[..], &seq, &consumed, &word.to_le_bytes(), body].concat()
}

/// An acknowledgement, a probe or a close, from a side that is done with `count` packets.
pub fn status(to: u64, from: u64, kind: u8, count: u32) -> Vec<u8> {
    let count = FIRST.wrapping_add(count);
    let receipt = [&count.to_le_bytes()[..], &[0; 16]].concat();
    packet(to, [kind, 0], [FIRST, count], from, &receipt)
}

/// The handshake of a peer on InfiniBand with a window of 16, whose endpoint is its epoch.
pub struct Handshake {
    pub id: u64,
    pub target: u64,
    pub epoch: u64,
    pub ud: Address,
    /// With neither of these, it offers UD.
    pub rc: Option<Address>,
    pub dc: Option<Address>,
}

impl Handshake {
    pub fn hello(&self, to: u64, bound: bool) -> Vec<u8> {
        let links = self.rc.map(|_| 2).or(self.dc.map(|_| 4)).unwrap_or(8);
        let [rc, dc] = [self.rc, self.dc].map(|qp| qp.unwrap_or(Address::new(0, 0)));
        let body = [
            &self.id.to_le_bytes()[..],
            &[0; 16],
            &self.ud.qpn().to_le_bytes(),
            &self.ud.lid().to_le_bytes(),
            &4096u16.to_le_bytes(),
            &4096u32.to_le_bytes(),
            &[links, 0],
            &self.target.to_le_bytes(),
            &self.epoch.to_le_bytes(),
            &16u16.to_le_bytes(),
            &[bound.into()],
            &rc.qpn().to_le_bytes(),
            &rc.psn().to_le_bytes(),
            &dc.qpn().to_le_bytes(),
            &dc.dc_key().to_le_bytes(),
        ];
        packet(to, [HELLO, 1], [FIRST; 2], self.epoch << 16, &body.concat())
    }
}
