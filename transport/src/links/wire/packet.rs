//! The packets that all links share.

use mlx5_direct::RemoteRegion;
use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute};

use super::address::PackedAddress;
use super::id::Endpoint;
use super::{MAX_SHORT, REVISION, VERSION};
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

    pub(crate) fn hello(to: Endpoint, from: Endpoint) -> Self {
        let base = BaseHeader { kind: kind::HELLO, id: VERSION, word: from.bits() };
        Self::new(to, base, Counts { next: REVISION, consumed: 0 })
    }

    /// A whole reset packet, which may also acknowledge the packets before `received`.
    pub(crate) fn reset(
        to: Endpoint,
        from: Endpoint,
        cause: LinkError,
        received: Option<u32>,
    ) -> Self {
        let base = BaseHeader { kind: kind::RESET, id: code_of(cause), word: from.bits() };
        let counts = received.map(|consumed| Counts { next: REVISION, consumed });
        Self::new(to, base, counts.unwrap_or_default())
    }

    #[inline(always)]
    pub(crate) fn is_control(packet: &[u8]) -> bool {
        packet.get(1).is_some_and(|kind| (kind::HELLO..=kind::RESET).contains(kind))
    }

    /// The endpoint that the packet is for.
    #[inline(always)]
    pub(crate) fn to(&self) -> Endpoint {
        Endpoint::from_bits(self.route.get())
    }

    #[inline(always)]
    pub(crate) fn sequence(&self) -> Sequence {
        let Counts { next: seq, consumed } = transmute!(self.counts.get());
        Sequence { seq, consumed, urgent: (self.route.get() >> 8) as u8 & kind::URGENT != 0 }
    }

    /// Equals the [`bits`](Endpoint::bits) of the receiver's endpoint only if the packet is a message.
    #[inline(always)]
    pub(crate) fn message_to(&self) -> u64 {
        self.route.get() & !(u64::from(kind::URGENT) << 8 | 0xff)
    }

    /// A message's id and header.
    #[inline(always)]
    pub(crate) fn message(&self) -> (u8, u64) {
        (self.route.get() as u8, self.word.get())
    }

    /// Writes the header and then the parts of `body` at the start of `room`, and returns their
    /// length.
    #[inline(always)]
    pub(crate) fn write_before(&self, [first, second]: [&[u8]; 2], room: &mut [u8]) -> usize {
        room[..HEADER].copy_from_slice(self.as_bytes());
        room[HEADER..][..first.len()].copy_from_slice(first);
        room[HEADER + first.len()..][..second.len()].copy_from_slice(second);
        HEADER + first.len() + second.len()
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

/// Follows the body of a hello that offers DC to a peer of revision 2: where the sender's endpoint
/// has its [`status`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct StatusAddress {
    addr: U64,
    rkey: U32,
}

impl StatusAddress {
    pub(crate) fn new(remote: RemoteRegion) -> Self {
        Self { addr: remote.addr().into(), rkey: remote.rkey().into() }
    }

    pub(crate) fn remote(self) -> RemoteRegion {
        RemoteRegion::new(self.addr.get(), status::BYTES as u64, self.rkey.get())
    }
}

/// The two words of a DC endpoint's status. The endpoint writes the first, and its peer the second.
pub(crate) mod status {
    use super::{Endpoint, LinkError, RESET_CAUSES, code_of};

    pub(crate) const BYTES: usize = 16;
    pub(crate) const SENT_OFFSET: usize = 8;

    pub(crate) fn open(endpoint: Endpoint) -> [u8; 8] {
        endpoint.bits().to_le_bytes()
    }

    pub(crate) fn ended(endpoint: Endpoint, cause: LinkError) -> [u8; 8] {
        (endpoint.bits() | u64::from(code_of(cause) + 1)).to_le_bytes()
    }

    /// Returns why `endpoint` has ended, unless its first word says that it is open.
    pub(crate) fn check_open(word: &[u8], endpoint: Endpoint) -> Result<(), LinkError> {
        let cause = RESET_CAUSES.into_iter().find(|&cause| word == ended(endpoint, cause));
        if word == open(endpoint) { Ok(()) } else { Err(cause.unwrap_or(LinkError::Reset)) }
    }

    /// The second word: the peer's next sequence number, below the low 32 bits of the endpoint's id.
    pub(crate) fn sent(seq: u32, endpoint: Endpoint) -> [u8; 8] {
        (endpoint.bits() << 16 | u64::from(seq)).to_le_bytes()
    }

    pub(crate) fn parse_sent(word: [u8; 8], endpoint: Endpoint) -> Option<u32> {
        Some(u64::from_le_bytes(word) as u32).filter(|&seq| word == sent(seq, endpoint))
    }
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

/// A cause that has no code is sent as [`LinkError::Reset`].
fn code_of(cause: LinkError) -> u8 {
    RESET_CAUSES.iter().position(|&known| known == cause).unwrap_or(0) as u8
}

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
    Hello { hello: &'a Hello, is_revised: bool, status: Option<StatusAddress> },
    Ack(Ack<'a>),
    Reset { cause: LinkError, received: Option<u32> },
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
        let [id, kind, ..] = header.route.to_bytes();
        let (to, sequence, word) = (header.to(), header.sequence(), header.word.get());
        if Header::is_control(bytes) {
            let control = Control::parse(kind, id, sequence, body)?;
            return Some(Self::Control { to, from: Endpoint::from_bits(word), control });
        }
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
    fn parse(kind: u8, id: u8, sequence: Sequence, body: &'a [u8]) -> Option<Self> {
        let (is_revised, consumed) = ((REVISION..256).contains(&sequence.seq), sequence.consumed);
        match kind {
            kind::HELLO => {
                let (hello, rest) = Hello::ref_from_prefix(body).ok()?;
                let status = StatusAddress::read_from_prefix(rest).ok().map(|(status, _)| status);
                let window_fits = (1..=MAX_WINDOW).contains(&hello.window.get());
                let length_fits = rest.is_empty() || is_revised && status.is_some();
                (id == VERSION && window_fits && length_fits && hello.address.is_valid())
                    .then_some(Self::Hello { hello, is_revised, status })
            }
            kind::RESET => {
                let cause = *RESET_CAUSES.get(usize::from(id))?;
                Some(Self::Reset { cause, received: is_revised.then_some(consumed) })
            }
            _ => Some(Self::Ack(Ack { kind, consumed, sack: Sack::ref_from_bytes(body).ok()? })),
        }
    }
}
