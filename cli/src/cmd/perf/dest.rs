//! perftest's `pingpong_dest`: where a QP and its memory are. It is 59 bytes, or 108 with a GID.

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
