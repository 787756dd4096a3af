//! perftest's key record: 59 bytes of text, or 108 with a GID.

use std::fmt;
use std::net::Ipv6Addr;

use anyhow::Result;
use mlx5_direct::{Address, Mtu, RemoteRegion};

use crate::common::peer::Socket;

/// The start of a key record, up to the first byte that tells its two forms apart.
const START: &str = "####:####:######:######:########:################:##?";
const END: &str = "#####\0";
const END_WITH_GID: &str = "##:##:##:##:##:##:##:##:##:##:##:##:##:##:##:########:\0";

/// Where a QP and its memory are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) lid: u16,
    /// The READs and atomics that the QP serves at once.
    pub(super) reads: u16,
    pub(super) qpn: u32,
    pub(super) psn: u32,
    pub(super) rkey: u32,
    pub(super) vaddr: u64,
    pub(super) gid: Option<Ipv6Addr>,
}

impl Key {
    pub(super) fn address(&self, mtu: Mtu) -> Address {
        let address = Address::new(self.qpn, self.psn).with_lid(self.lid).with_mtu(mtu);
        self.gid.map_or(address, |gid| address.with_gid(gid))
    }

    pub(super) fn region(&self, len: usize) -> RemoteRegion {
        RemoteRegion::new(self.vaddr, len as u64, self.rkey)
    }

    pub(super) fn encode(&self) -> String {
        let Self { lid, reads, qpn, psn, rkey, vaddr, gid } = self;
        let start = format!("{lid:04x}:{reads:04x}:{qpn:06x}:{psn:06x}:{rkey:08x}:{vaddr:016x}");
        // The zeros are the SRQ number of XRC and DC.
        match gid.map(|gid| gid.octets().map(|byte| format!("{byte:02x}"))) {
            Some(gid) => format!("{start}:{}:00000000:\0", gid.join(":")),
            None => format!("{start}:00000000\0"),
        }
    }

    pub(super) fn receive(socket: &mut Socket) -> Result<Self> {
        let mut record = socket.receive(START)?;
        let has_gid = record.ends_with(b":");
        record.extend(socket.receive(if has_gid { END_WITH_GID } else { END })?);
        Self::decode(&record, has_gid).ok_or_else(|| socket.foreign(&record))
    }

    fn decode(record: &[u8], has_gid: bool) -> Option<Self> {
        let text = str::from_utf8(record.split(|&byte| byte == 0).next()?).ok()?;
        let mut fields = text.split(':');
        let mut next = || u64::from_str_radix(fields.next()?, 16).ok();
        Some(Self {
            lid: next()?.try_into().ok()?,
            reads: next()?.try_into().ok()?,
            qpn: next()?.try_into().ok()?,
            psn: next()?.try_into().ok()?,
            rkey: next()?.try_into().ok()?,
            vaddr: next()?,
            gid: match has_gid {
                true => {
                    Some((0..16).try_fold(0, |gid, _| Some(gid << 8 | u128::from(next()?)))?.into())
                }
                false => None,
            },
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lid, qpn, psn, rkey, vaddr, gid, .. } = self;
        write!(
            f,
            "LID {lid:#04x} QPN {qpn:#06x} PSN {psn:#06x} RKey {rkey:#08x} VAddr {vaddr:#016x}"
        )?;
        gid.map_or(Ok(()), |gid| write!(f, " GID {gid}"))
    }
}
