//! A peer's memory.

use std::fmt;
use std::hash::{Hash, Hasher};

use mlx5_hwdefs::Be32;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::device::encoding::{Format, text_form};
use crate::error::Result;
use crate::hw::Segment;

const FORMAT: Format = Format { noun: "remote region", prefix: "mlx5-mr-", tag: b'M', version: 1 };

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    addr: U64,
    len: U64,
    rkey: U32,
}

/// A range of a peer's MR: the `remote_addr` and `rkey` of verbs, with a length. Send it over any
/// channel, as text or as [bytes](Self::to_bytes).
///
/// A request is checked against these bounds when it is posted. Making up a value is safe: the
/// owner's device checks the rkey too, and Rust code never borrows memory that peers can write.
///
/// ```
/// use mlx5_direct::RemoteRegion;
///
/// let text = RemoteRegion::new(0x7f00_0000_1000, 4096, 0x1234).to_string();
/// let slot = text.parse::<RemoteRegion>()?.at(128).take(64);
/// assert_eq!((slot.addr(), slot.len(), slot.rkey()), (0x7f00_0000_1080, 64, 0x1234));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("rkey", "remote_addr"))]
#[derive(Clone, Copy)]
pub struct RemoteRegion {
    addr: u64,
    /// The length. It is negative past the end, so one comparison checks an offset and a size.
    room: i64,
    /// The second half of a remote-address segment, ready to store.
    rkey_word: u64,
}

impl RemoteRegion {
    /// Builds a remote region from its parts, for a peer that has its own handshake. The range is
    /// cut off at the end of the address space, and below 2^63 bytes.
    #[inline]
    pub const fn new(addr: u64, len: u64, rkey: u32) -> Self {
        Self {
            addr,
            room: signed(addr.saturating_add(len) - addr),
            rkey_word: Be32::new(rkey).raw() as u64,
        }
    }

    /// Returns the part from `offset` on, which is empty if `offset` is past the end.
    #[inline]
    #[must_use]
    pub const fn at(self, offset: u64) -> Self {
        Self {
            addr: self.addr.wrapping_add(offset),
            room: self.len() as i64 - signed(offset),
            ..self
        }
    }

    /// Returns the first `len` bytes, or all if there are fewer.
    #[inline]
    #[must_use]
    pub fn take(self, len: u64) -> Self {
        Self { room: self.room.min(signed(len)), ..self }
    }

    /// Returns the address of the first byte, as the peer registered it.
    #[inline]
    pub const fn addr(&self) -> u64 {
        self.addr
    }

    /// Returns the length in bytes.
    #[inline]
    pub const fn len(&self) -> u64 {
        if self.room < 0 { 0 } else { self.room as u64 }
    }

    /// Returns whether the length is 0.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.room <= 0
    }

    /// Returns the remote key (`rkey`) of the peer's MR.
    #[inline]
    pub const fn rkey(&self) -> u32 {
        Be32::from_raw(self.rkey_word as u32).get()
    }

    /// Returns the remote region as bytes, with a version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body =
            Body { addr: self.addr.into(), len: self.len().into(), rkey: self.rkey().into() };
        FORMAT.encode(body.as_bytes())
    }

    /// Parses the bytes that [`RemoteRegion::to_bytes`] wrote.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes are not a remote region, are
    /// damaged, or have an unknown version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body: Body = zerocopy::transmute!(FORMAT.decode::<{ size_of::<Body>() }>(bytes)?);
        let remote = Self::new(body.addr.get(), body.len.get(), body.rkey.get());
        if remote.len() != body.len.get() {
            return Err(FORMAT.error("is invalid: it runs past the end of the address space"));
        }
        Ok(remote)
    }

    #[inline(always)]
    pub(crate) fn segment(&self) -> Segment {
        zerocopy::transmute!([self.addr.to_be(), self.rkey_word])
    }

    /// Returns the length, which is negative past the end.
    #[inline(always)]
    pub(crate) fn room(&self) -> i64 {
        self.room
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (addr, len, rkey) = (self.addr, self.len(), self.rkey());
        write!(f, "RemoteRegion {{ addr: {addr:#x}, len: {len}, rkey: {rkey:#x} }}")
    }
}

impl PartialEq for RemoteRegion {
    fn eq(&self, other: &Self) -> bool {
        (self.addr, self.len(), self.rkey_word) == (other.addr, other.len(), other.rkey_word)
    }
}

impl Eq for RemoteRegion {}

impl Hash for RemoteRegion {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.addr, self.len(), self.rkey_word).hash(state);
    }
}

#[inline(always)]
const fn signed(len: u64) -> i64 {
    if len > i64::MAX as u64 { i64::MAX } else { len as i64 }
}

text_form!(RemoteRegion, FORMAT, "a remote region");
