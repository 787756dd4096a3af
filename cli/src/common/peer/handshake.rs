//! The TCP handshake of the stock pingpong programs.
//!
//! The client sends its record, the server connects its QP and answers with its own, and the
//! client says `done`. Size, MTU and count are not exchanged, unless a program of our own adds them.

use std::fmt;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Address, Port};

use super::Socket;

/// The form of what the peer sends.
const RECORD: &str = "####:######:######:################################\0";
const DONE: &str = "done\0";

/// Where a QP is. The GID is all zeros if its packets carry no GRH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    lid: u16,
    qpn: u32,
    psn: u32,
    gid: Ipv6Addr,
}

impl Record {
    pub(crate) fn new(address: &Address, tells_gid: bool) -> Self {
        let gid = address.gid().filter(|_| tells_gid).unwrap_or(Ipv6Addr::UNSPECIFIED);
        Self { lid: address.lid(), qpn: address.qpn(), psn: address.psn(), gid }
    }

    /// What a QP on `port` connects to.
    pub(crate) fn address(self, port: &Port) -> Result<Address> {
        ensure!(
            !(port.needs_grh && self.gid.is_unspecified()),
            "the peer sent no GID, and this port needs one: start the peer with -g"
        );
        Ok(Address::new(self.qpn, self.psn).with_lid(self.lid).with_gid(self.gid))
    }

    fn encode(self) -> String {
        let Self { lid, qpn, psn, gid } = self;
        format!("{lid:04x}:{qpn:06x}:{psn:06x}:{:032x}\0", gid.to_bits())
    }

    fn decode(text: &str) -> Option<Self> {
        let mut fields = text.strip_suffix('\0')?.split(':');
        let mut next = || u128::from_str_radix(fields.next()?, 16).ok();
        Some(Self {
            lid: next()?.try_into().ok()?,
            qpn: next()?.try_into().ok()?,
            psn: next()?.try_into().ok()?,
            gid: next()?.into(),
        })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lid, qpn, psn, gid } = self;
        write!(f, "LID {lid:#06x}, QPN {qpn:#08x}, PSN {psn:#08x}, GID {gid}")
    }
}

impl Socket {
    pub(crate) fn send_record(&mut self, record: Record) -> Result<()> {
        self.send(record.encode())
    }

    pub(crate) fn send_done(&mut self) -> Result<()> {
        self.send(DONE)
    }

    pub(crate) fn receive_record(&mut self) -> Result<Record> {
        let record = Record::decode(str::from_utf8(&self.receive(RECORD)?)?);
        let record = record.context("the peer's address is malformed")?;
        say!("  remote address: {record}").map(|()| record)
    }

    pub(crate) fn receive_done(&mut self) -> Result<()> {
        self.receive(DONE).map(drop)
    }
}
