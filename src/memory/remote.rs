//! A peer's memory.

use std::fmt;
use std::hash::{Hash, Hasher};

use mlx5_hwdefs::Be32;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::device::encoding::{Format, text_form};
use crate::error::Result;
use crate::hw::Segment;

const FORMAT: Format = Format { noun: "region token", prefix: "mlx5-mr-", tag: b'M', version: 1 };

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    addr: U64,
    len: U64,
    rkey: U32,
}

/// A token for a range of a peer's registered memory. Send it over any channel, as text or as
/// [bytes](Self::to_bytes).
///
/// A request is checked against its bounds when posted. Making one up is safe: the owner's device
/// checks the key too, and memory open to peers is never lent to Rust code.
#[derive(Clone, Copy)]
pub struct RemoteRegion {
    addr: u64,
    /// The length, which is negative past the end, so that one compare checks an offset and a size.
    room: i64,
    /// The second half of a remote-address segment, ready to store.
    key: u64,
}

impl RemoteRegion {
    /// A token from its parts, for a peer with a handshake of its own. The range is cut off at
    /// the end of the address space, and below 2^63 bytes.
    #[inline]
    pub const fn new(addr: u64, len: u64, rkey: u32) -> Self {
        Self {
            addr,
            room: signed(addr.saturating_add(len) - addr),
            key: Be32::new(rkey).raw() as u64,
        }
    }

    /// The part from `offset` on, which is empty if `offset` is past the end.
    #[inline]
    #[must_use]
    pub const fn at(self, offset: u64) -> Self {
        Self {
            addr: self.addr.wrapping_add(offset),
            room: self.len() as i64 - signed(offset),
            ..self
        }
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    #[must_use]
    pub fn take(self, len: u64) -> Self {
        Self { room: self.room.min(signed(len)), ..self }
    }

    /// The address of its first byte, as the peer registered it.
    #[inline]
    pub const fn addr(&self) -> u64 {
        self.addr
    }

    /// Its length in bytes.
    #[inline]
    pub const fn len(&self) -> u64 {
        if self.room < 0 { 0 } else { self.room as u64 }
    }

    /// Whether it has no bytes.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.room <= 0
    }

    /// The remote key.
    #[inline]
    pub const fn rkey(&self) -> u32 {
        Be32::from_raw(self.key as u32).get()
    }

    /// The token as bytes, with a version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.encode(
            Body { addr: self.addr.into(), len: self.len().into(), rkey: self.rkey().into() }
                .as_bytes(),
        )
    }

    /// Reads what [`RemoteRegion::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body: Body = zerocopy::transmute!(FORMAT.decode::<{ size_of::<Body>() }>(bytes)?);
        let token = Self::new(body.addr.get(), body.len.get(), body.rkey.get());
        if token.len() != body.len.get() {
            return Err(FORMAT.error("is invalid: it runs past the end of the address space"));
        }
        Ok(token)
    }

    #[inline(always)]
    pub(crate) fn segment(&self) -> Segment {
        zerocopy::transmute!([self.addr.to_be(), self.key])
    }

    /// The length, which is negative past the end.
    #[inline(always)]
    pub(crate) fn room(&self) -> i64 {
        self.room
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "RemoteRegion {{ addr: {:#x}, len: {}, rkey: {:#x} }}",
            self.addr,
            self.len(),
            self.rkey()
        )
    }
}

impl PartialEq for RemoteRegion {
    fn eq(&self, other: &Self) -> bool {
        (self.addr, self.len(), self.key) == (other.addr, other.len(), other.key)
    }
}

impl Eq for RemoteRegion {}

impl Hash for RemoteRegion {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.addr, self.len(), self.key).hash(state);
    }
}

#[inline(always)]
const fn signed(len: u64) -> i64 {
    if len > i64::MAX as u64 { i64::MAX } else { len as i64 }
}

text_form!(RemoteRegion, FORMAT, "a region token");
