//! The packets that all links share.

use mlx5_direct::RemoteRegion;
use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute};

use super::address::PackedAddress;
use super::id::Endpoint;
use super::{MAX_SHORT, VERSION};
use crate::links::error::LinkError;

pub(crate) const HEADER: usize = size_of::<Header>();
/// A put's data follows the header and the remote key.
pub(crate) const PUT_HEADER: usize = HEADER + size_of::<u32>();
pub(crate) const MAX_INLINE: usize = PUT_HEADER + MAX_SHORT;
pub(crate) const MAX_WINDOW: u16 = 1024;

/// The values of a header's second byte.
pub(crate) mod kind {
    /// Zero, so that the first two bytes of a message are just its id.
    pub(crate) const MESSAGE: u8 = 0;
    pub(crate) const PUT: u8 = 1;
    pub(crate) const GET: u8 = 2;
    pub(crate) const FETCH_ADD: u8 = 3;
    pub(crate) const COMPARE_SWAP: u8 = 4;
    pub(crate) const REPLY: u8 = 5;
    pub(crate) const HELLO: u8 = 16;
    pub(crate) const ACK: u8 = 17;
    pub(crate) const PROBE: u8 = 18;
    pub(crate) const CLOSE: u8 = 19;
    pub(crate) const RESET: u8 = 20;
    /// A flag in the kind of a sequenced packet, which asks for an immediate acknowledgement.
    pub(crate) const URGENT: u8 = 0x80;
}

/// An operation on an aligned 64-bit word in host order, which returns the value that it found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Fetch-and-add, which wraps round.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    FetchAdd(u64),
    /// Compare-and-swap, which stores `new` if the word holds `expected`.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    CompareSwap {
        /// The value that the word must hold.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

impl Atomic {
    pub(crate) fn apply(self, found: u64) -> u64 {
        match self {
            Self::FetchAdd(value) => found.wrapping_add(value),
            Self::CompareSwap { expected, new } if found == expected => new,
            Self::CompareSwap { .. } => found,
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Header {
    /// From the low byte up: an id, the kind, and the receiver's [`Endpoint`].
    route: U64,
    /// The sender's [`Counts`].
    counts: U64,
    /// A message's header, a remote address, or in a control packet the sender's [`Endpoint`].
    word: U64,
}

/// The sequence number and acknowledgement of a packet, in wire order so that they take one copy.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C, align(8))]
pub(crate) struct Counts {
    /// The number of the sender's next sequenced packet, which may be this one.
    pub(crate) next: u32,
    /// How many of the receiver's packets the sender has consumed, counted from the first sequence
    /// number. This both acknowledges packets and returns their credits.
    pub(crate) consumed: u32,
}

/// The part of a [`Header`] that does not depend on the connection.
#[derive(Clone, Copy)]
pub(crate) struct BaseHeader {
    pub(crate) kind: u8,
    pub(crate) id: u8,
    pub(crate) word: u64,
}

impl BaseHeader {
    #[inline(always)]
    pub(crate) fn message(id: u8, header: u64) -> Self {
        Self { kind: kind::MESSAGE, id, word: header }
    }

    #[inline(always)]
    pub(crate) fn new(kind: u8, word: u64) -> Self {
        Self { kind, id: 0, word }
    }

    pub(crate) fn urgent_if(self, urgent: bool) -> Self {
        Self { kind: self.kind | if urgent { kind::URGENT } else { 0 }, ..self }
    }
}

impl Header {
    #[inline(always)]
    pub(crate) fn new(to: Endpoint, base: BaseHeader, counts: Counts) -> Self {
        let route = to.bits() + (u64::from(base.kind) << 8 | u64::from(base.id));
        Self { route: route.into(), counts: U64::new(transmute!(counts)), word: base.word.into() }
    }

    /// A whole reset packet. A cause that has no code is sent as [`LinkError::Reset`].
    pub(crate) fn reset(to: Endpoint, from: Endpoint, cause: LinkError) -> Self {
        let id = RESET_CAUSES.iter().position(|&known| known == cause).unwrap_or(0) as u8;
        Self::new(to, BaseHeader { kind: kind::RESET, id, word: from.bits() }, Counts::default())
    }

    /// Writes the header and then `body` at the start of `room`, and returns their length.
    #[inline(always)]
    pub(crate) fn write_before(&self, body: &[u8], room: &mut [u8]) -> usize {
        room[..HEADER].copy_from_slice(self.as_bytes());
        room[HEADER..][..body.len()].copy_from_slice(body);
        HEADER + body.len()
    }
}

/// The body of a get or an atomic.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Operands {
    rkey: U32,
    /// The length to get, the value to add, or the value to store.
    value: U64,
    expected: U64,
}

impl Operands {
    pub(crate) fn get(remote: RemoteRegion) -> (BaseHeader, Self) {
        Self::new(kind::GET, remote, remote.len(), 0)
    }

    pub(crate) fn atomic(remote: RemoteRegion, atomic: Atomic) -> (BaseHeader, Self) {
        match atomic {
            Atomic::FetchAdd(value) => Self::new(kind::FETCH_ADD, remote, value, 0),
            Atomic::CompareSwap { expected, new } => {
                Self::new(kind::COMPARE_SWAP, remote, new, expected)
            }
        }
    }

    fn new(kind: u8, remote: RemoteRegion, value: u64, expected: u64) -> (BaseHeader, Self) {
        let (rkey, value, expected) = (remote.rkey().into(), value.into(), expected.into());
        (BaseHeader::new(kind, remote.addr()), Self { rkey, value, expected })
    }
}

/// The body of a handshake packet. The links in its address are those offered for this connection.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Hello {
    pub(crate) address: PackedAddress,
    /// The id of the worker that the packet is for.
    pub(crate) target: U64,
    /// Grows with each endpoint that the sender creates, so that a delayed hello can be recognised.
    pub(crate) epoch: U64,
    pub(crate) window: U16,
    /// Nonzero once the sender knows the receiver's endpoint, and is ready to receive from it.
    pub(crate) is_ready: u8,
    pub(crate) rc_qpn: U32,
    pub(crate) rc_psn: U32,
    pub(crate) dct: U32,
    pub(crate) dc_key: U64,
}

/// A selective acknowledgement: the body of an acknowledgement, a probe or a close.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Sack {
    /// The first packet that is missing.
    pub(crate) received: U32,
    /// Bit N is set if packet `received + N` has arrived.
    pub(crate) early: U128,
}

/// The causes that a reset packet can report, in the order of their codes.
const RESET_CAUSES: [LinkError; 4] =
    [LinkError::Reset, LinkError::Refused, LinkError::Closed, LinkError::RemoteAccess];

/// The header fields of a sequenced packet that the protocol acts on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sequence {
    pub(crate) seq: u32,
    pub(crate) consumed: u32,
    pub(crate) urgent: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Data<'a> {
    /// The payload is what follows the header.
    Message {
        id: u8,
        header: u64,
    },
    Put(RemoteRegion, &'a [u8]),
    Get(RemoteRegion),
    Atomic(RemoteRegion, Atomic),
    Reply(&'a [u8]),
}

/// An acknowledgement, a probe or a close.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ack<'a> {
    pub(crate) kind: u8,
    pub(crate) consumed: u32,
    pub(crate) sack: &'a Sack,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Control<'a> {
    Hello(&'a Hello),
    Ack(Ack<'a>),
    Reset(LinkError),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Packet<'a> {
    /// Arrives once and in order, on the endpoint's link.
    Data { to: Endpoint, sequence: Sequence, data: Data<'a> },
    /// Always a datagram, which may be lost.
    Control { to: Endpoint, from: Endpoint, control: Control<'a> },
}

impl<'a> Packet<'a> {
    #[inline]
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, body) = Header::ref_from_prefix(bytes).ok()?;
        let ([id, kind, ..], to) =
            (header.route.to_bytes(), Endpoint::from_bits(header.route.get()));
        let (word, Counts { next: seq, consumed }) =
            (header.word.get(), transmute!(header.counts.get()));
        if (kind::HELLO..=kind::RESET).contains(&kind) {
            let control = Control::parse(kind, id, consumed, body)?;
            return Some(Self::Control { to, from: Endpoint::from_bits(word), control });
        }
        let sequence = Sequence { seq, consumed, urgent: kind & kind::URGENT != 0 };
        Some(Self::Data { to, sequence, data: Data::parse(kind & !kind::URGENT, id, word, body)? })
    }
}

impl<'a> Data<'a> {
    #[inline]
    fn parse(kind: u8, id: u8, word: u64, body: &'a [u8]) -> Option<Self> {
        // `RemoteRegion::new` would truncate a range that wraps round, so reject it first.
        let range = |len: u64, rkey: U32| {
            word.checked_add(len).map(|_| RemoteRegion::new(word, len, rkey.get()))
        };
        Some(match kind {
            kind::MESSAGE => Self::Message { id, header: word },
            kind::REPLY => Self::Reply(body),
            kind::PUT => {
                let (rkey, bytes) = U32::read_from_prefix(body).ok()?;
                Self::Put(range(bytes.len() as u64, rkey)?, bytes)
            }
            _ => {
                let Operands { rkey, value, expected } = Operands::read_from_bytes(body).ok()?;
                let (value, expected) = (value.get(), expected.get());
                match kind {
                    kind::GET => Self::Get(range(value, rkey)?),
                    kind::FETCH_ADD => Self::Atomic(range(8, rkey)?, Atomic::FetchAdd(value)),
                    kind::COMPARE_SWAP => {
                        Self::Atomic(range(8, rkey)?, Atomic::CompareSwap { expected, new: value })
                    }
                    _ => return None,
                }
            }
        })
    }
}

impl<'a> Control<'a> {
    fn parse(kind: u8, id: u8, consumed: u32, body: &'a [u8]) -> Option<Self> {
        match kind {
            kind::HELLO => {
                let hello = Hello::ref_from_bytes(body).ok()?;
                let window_fits = (1..=MAX_WINDOW).contains(&hello.window.get());
                (id == VERSION && window_fits && hello.address.is_valid())
                    .then_some(Self::Hello(hello))
            }
            kind::RESET => RESET_CAUSES.get(usize::from(id)).copied().map(Self::Reset),
            _ => Some(Self::Ack(Ack { kind, consumed, sack: Sack::ref_from_bytes(body).ok()? })),
        }
    }
}
