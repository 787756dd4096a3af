//! perftest's `pingpong_dest`: where a QP and its memory are. On TCP it is text of 59 bytes, or of
//! 108 with a GID. On a QP it is the C struct, with big-endian fields.

use std::fmt;

use anyhow::Result;
use mlx5_direct::Address;

use crate::common::socket::{Socket, hex_fields};

/// The start of the message, up to the byte that tells its two forms apart.
const START: &str = "####:####:######:######:########:################:##?";
const END: &str = "#####\0";
const END_WITH_GID: &str = "##:##:##:##:##:##:##:##:##:##:##:##:##:##:##:########:\0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Dest {
    pub(super) address: Address,
    /// The READs and atomics that the QP serves at once.
    pub(super) reads: u16,
    pub(super) rkey: u32,
    pub(super) vaddr: u64,
}

impl Dest {
    /// What is exchanged when only the exchange matters.
    pub(super) const NONE: Self = Self { address: Address::new(0, 0), reads: 0, rkey: 0, vaddr: 0 };

    pub(super) fn encode_struct(&self) -> Vec<u8> {
        let Self { address, reads, rkey, vaddr } = *self;
        let words = [address.lid().into(), reads.into(), address.qpn(), address.psn(), rkey, 0];
        let (words, gid) =
            (words.map(u32::to_be_bytes), address.gid().map_or([0; 16], |gid| gid.octets()));
        // The zeros are the SRQ number, and a GID index that nobody reads.
        [words.as_flattened(), &vaddr.to_be_bytes(), &gid, &[0; 8]].concat()
    }

    pub(super) fn receive_struct(socket: &mut Socket) -> Result<Self> {
        let bytes = socket.receive_bytes::<56>()?;
        let field = |at: usize, len| {
            bytes[at..][..len].iter().fold(0, |n, byte| n << 8 | u128::from(*byte))
        };
        let [lid, reads, qpn, psn, rkey] = [0, 4, 8, 12, 16].map(|at| field(at, 4) as u32);
        let address = Address::new(qpn, psn).with_lid(lid as u16).with_gid(field(32, 16).into());
        Ok(Self { address, reads: reads as u16, rkey, vaddr: field(24, 8) as u64 })
    }

    pub(super) fn encode(&self) -> String {
        let Self { address, reads, rkey, vaddr } = self;
        let (lid, qpn, psn) = (address.lid(), address.qpn(), address.psn());
        let start = format!("{lid:04x}:{reads:04x}:{qpn:06x}:{psn:06x}:{rkey:08x}:{vaddr:016x}");
        // The zeros are the SRQ number of XRC and DC.
        match address.gid().map(|gid| gid.octets().map(|byte| format!("{byte:02x}"))) {
            Some(gid) => format!("{start}:{}:00000000:\0", gid.join(":")),
            None => format!("{start}:00000000\0"),
        }
    }

    pub(super) fn receive(socket: &mut Socket) -> Result<Self> {
        let mut message = socket.receive(START)?;
        message.extend(socket.receive(if message.ends_with(b":") { END_WITH_GID } else { END })?);
        let [lid, reads, qpn, psn, rkey, vaddr, ref gid @ .., _srqn] = hex_fields(&message)[..]
        else {
            return Err(socket.protocol_error(&message));
        };
        let gid = gid.iter().fold(0, |gid, byte| gid << 8 | byte);
        let address =
            Address::new(qpn as u32, psn as u32).with_lid(lid as u16).with_gid(gid.into());
        Ok(Self { address, reads: reads as u16, rkey: rkey as u32, vaddr: vaddr as u64 })
    }
}

impl fmt::Display for Dest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, rkey, vaddr, .. } = self;
        let (lid, qpn, psn) = (address.lid(), address.qpn(), address.psn());
        write!(f, "LID {lid:#04x} QPN {qpn:#06x} PSN {psn:#06x} ")?;
        write!(f, "RKey {rkey:#08x} VAddr {vaddr:#016x}")?;
        address.gid().map_or(Ok(()), |gid| write!(f, " GID {gid}"))
    }
}
