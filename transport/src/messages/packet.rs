//! This layer's packets. Each is one active message, whose id says which kind it is.
//!
//! Ids 0 to 7 are version 1 of the format. A kind never changes: a later version takes new ids
//! from 8 to 15. Numbers are little-endian.

use mlx5_direct::RemoteRegion;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::error::Result;

/// The ids of the active messages.
pub(super) mod id {
    /// A whole eager message.
    pub(crate) const WHOLE: u8 = 0;
    /// The first fragment of an eager message.
    pub(crate) const FIRST: u8 = 1;
    /// The next fragment of the last eager message.
    pub(crate) const MORE: u8 = 2;
    /// A rendezvous request (RTS): the message stays with its sender until it is pulled or read.
    pub(crate) const ANNOUNCE: u8 = 3;
    /// A rendezvous reply (RTR), which asks for the start of a message. After a READ, for no bytes.
    pub(crate) const PULL: u8 = 4;
    /// The next fragment of a pulled message.
    pub(crate) const DATA: u8 = 5;
    pub(crate) const STATUS: u8 = 6;
    /// The envelopes of messages that wait for credit, in order.
    pub(crate) const OFFERS: u8 = 7;
    /// The first id of the layers above.
    pub(crate) const END: u8 = 16;
}

/// How a peer broke the protocol, as the end of the sentence "the peer sent ...".
pub(super) type Violation = &'static str;
pub(super) const MALFORMED: Violation = "a malformed packet";

#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Offer {
    pub(super) tag: U64,
    pub(super) len: U64,
    /// The sender's request.
    pub(super) send: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Announcement {
    pub(super) len: U64,
    pub(super) send: U64,
    /// 1 if the next two fields say where the message can be read, or else 0.
    readable: U32,
    rkey: U32,
    addr: U64,
}

impl Announcement {
    pub(super) fn new(len: usize, send: u64, region: Option<RemoteRegion>) -> Self {
        Self {
            len: (len as u64).into(),
            send: send.into(),
            readable: u32::from(region.is_some()).into(),
            rkey: region.map_or(0, |region| region.rkey()).into(),
            addr: region.map_or(0, |region| region.addr()).into(),
        }
    }

    pub(super) fn region(&self) -> Result<Option<RemoteRegion>, Violation> {
        let region = RemoteRegion::new(self.addr.get(), self.len.get(), self.rkey.get());
        match self.readable.get() {
            0 => Ok(None),
            1 if region.len() == self.len.get() => Ok(Some(region)),
            _ => Err(MALFORMED),
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Pull {
    /// The receiver's request.
    pub(super) receive: U64,
    pub(super) len: U64,
}

/// What a receiver tells a sender. It fits in an active message's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Status {
    pub(super) credit: u32,
    /// The last offers have been answered, by the pulls that were sent before this status.
    pub(super) answered: bool,
    /// There is a new receive or probe, so what was offered must be offered again.
    pub(super) rewind: bool,
}

impl Status {
    pub(super) fn header(self) -> u64 {
        u64::from(self.credit) | u64::from(self.answered) << 32 | u64::from(self.rewind) << 33
    }

    pub(super) fn parse(header: u64) -> Result<Self, Violation> {
        let flag = |bit: u32| header >> bit & 1 == 1;
        let status = Self { credit: header as u32, answered: flag(32), rewind: flag(33) };
        (status.header() == header).then_some(status).ok_or(MALFORMED)
    }
}

/// Splits a first fragment into the message's length and the bytes that follow it.
pub(super) fn parse_first(payload: &[u8]) -> Result<(usize, &[u8]), Violation> {
    match U32::read_from_prefix(payload) {
        Ok((len, bytes)) if len.get() as usize > bytes.len() => Ok((len.get() as usize, bytes)),
        _ => Err(MALFORMED),
    }
}

/// Converts a length from the wire. It may saturate, since no receive has that much room.
pub(super) fn length(len: U64) -> usize {
    usize::try_from(len.get()).unwrap_or(usize::MAX)
}
