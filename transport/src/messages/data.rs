//! The memory that a request owns while it runs.

use std::ops::Range;

use mlx5_direct::{Access, Frozen, ProtectionDomain, Region, RemoteRegion, Shared};

use super::error::{MessageError, Result};

/// Memory that moves into a request, and comes back when the request ends.
///
/// A send takes all of the memory. A receive has room for its length, whatever a vector's capacity.
#[derive(Debug)]
#[non_exhaustive]
pub enum Data {
    /// One contiguous run of bytes.
    Bytes(Vec<u8>),
    /// Several pieces, which are gathered or filled in order.
    Pieces(Vec<Vec<u8>>),
    /// A range of a region. The NIC can move a long message between regions with no copy, if each
    /// is in its links' protection domain and the sender's allows [`Access::REMOTE_READ`].
    Region(Region<Shared>, Range<usize>),
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

impl From<Vec<Vec<u8>>> for Data {
    fn from(pieces: Vec<Vec<u8>>) -> Self {
        Self::Pieces(pieces)
    }
}

impl From<Region<Shared>> for Data {
    fn from(region: Region<Shared>) -> Self {
        let all = 0..region.len();
        Self::Region(region, all)
    }
}

/// A position in a list of pieces, so that a long list is not searched again for each fragment.
#[derive(Debug, Default)]
pub(super) struct Cursor {
    piece: usize,
    /// The offset of that piece's first byte.
    start: usize,
}

impl Cursor {
    /// The piece that holds the byte at `offset`, which must exist, and the byte's index in it.
    fn seek(&mut self, pieces: &[impl AsRef<[u8]>], offset: usize) -> (usize, usize) {
        if offset < self.start {
            *self = Self::default();
        }
        while offset - self.start >= pieces[self.piece].as_ref().len() {
            self.start += pieces[self.piece].as_ref().len();
            self.piece += 1;
        }
        (self.piece, offset - self.start)
    }

    pub(super) fn gather(&mut self, pieces: &[impl AsRef<[u8]>], offset: usize, out: &mut [u8]) {
        let mut done = 0;
        while done < out.len() {
            let (piece, at) = self.seek(pieces, offset + done);
            done += copy(&pieces[piece].as_ref()[at..], &mut out[done..]);
        }
    }

    fn scatter(&mut self, pieces: &mut [Vec<u8>], offset: usize, bytes: &[u8]) {
        let mut done = 0;
        while done < bytes.len() {
            let (piece, at) = self.seek(pieces, offset + done);
            done += copy(&bytes[done..], &mut pieces[piece][at..]);
        }
    }
}

fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

/// [`Data`] as a request holds it. The rarer kinds are boxed, to keep requests small.
#[derive(Debug)]
pub(super) enum Payload {
    Bytes(Vec<u8>),
    Pieces(Box<(Vec<Vec<u8>>, Cursor)>),
    Shared(Box<(Region<Shared>, Range<usize>)>),
    /// Only sends use this.
    Frozen(Box<(Region<Frozen>, Range<usize>)>),
}

impl Default for Payload {
    fn default() -> Self {
        Self::Bytes(Vec::new())
    }
}

impl From<Data> for Payload {
    #[inline]
    fn from(data: Data) -> Self {
        match data {
            Data::Bytes(bytes) => Self::Bytes(bytes),
            Data::Pieces(pieces) => Self::Pieces(Box::new((pieces, Cursor::default()))),
            Data::Region(region, range) => Self::Shared(Box::new((region, range))),
        }
    }
}

fn check_range(range: &Range<usize>, len: usize) -> Result<()> {
    if range.start > range.end || range.end > len {
        let message = format!("the range {range:?} is not inside its region of {len} bytes");
        return Err(MessageError::Invalid(message));
    }
    Ok(())
}

const CHECKED: &str = "the range was checked when the request began";

impl Payload {
    #[inline]
    pub(super) fn into_data(self) -> Data {
        match self {
            Self::Bytes(bytes) => Data::Bytes(bytes),
            Self::Pieces(pieces) => Data::Pieces(pieces.0),
            Self::Shared(shared) => Data::Region(shared.0, shared.1),
            Self::Frozen(_) => Data::Bytes(Vec::new()),
        }
    }

    /// Copies the first `len` bytes.
    pub(super) fn into_copy(mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.read(0, &mut bytes);
        bytes
    }

    #[inline(always)]
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Bytes(_) | Self::Pieces(_) => Ok(()),
            Self::Shared(shared) => check_range(&shared.1, shared.0.len()),
            Self::Frozen(frozen) => check_range(&frozen.1, frozen.0.len()),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Pieces(pieces) => pieces.0.iter().map(Vec::len).sum(),
            Self::Shared(shared) => shared.1.len(),
            Self::Frozen(frozen) => frozen.1.len(),
        }
    }

    /// The rkey and address at which a peer can read the payload through `pd`, if it can. The rkey
    /// of a region in another PD would name nothing, or other memory.
    pub(super) fn remote(&self, pd: &ProtectionDomain) -> Option<RemoteRegion> {
        let (access, remote, range) = match self {
            Self::Shared(it) if pd.owns(&it.0) => (it.0.access(), it.0.remote(), &it.1),
            Self::Frozen(it) if pd.owns(&it.0) => (it.0.access(), it.0.remote(), &it.1),
            _ => return None,
        };
        access.contains(Access::REMOTE_READ).then(|| remote.at(range.start as u64))
    }

    /// Fills `out` from `offset` on. The range must lie inside.
    pub(super) fn read(&mut self, offset: usize, out: &mut [u8]) {
        match self {
            Self::Bytes(bytes) => out.copy_from_slice(&bytes[offset..][..out.len()]),
            Self::Pieces(pieces) => pieces.1.gather(&pieces.0, offset, out),
            Self::Shared(shared) => shared.0.read(shared.1.start + offset, out).expect(CHECKED),
            Self::Frozen(frozen) => {
                out.copy_from_slice(&frozen.0[frozen.1.start + offset..][..out.len()]);
            }
        }
    }

    /// Copies `bytes` to `offset`. The range must lie inside.
    #[inline]
    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Bytes(room) => room[offset..][..bytes.len()].copy_from_slice(bytes),
            Self::Pieces(pieces) => pieces.1.scatter(&mut pieces.0, offset, bytes),
            Self::Shared(shared) => shared.0.write(shared.1.start + offset, bytes).expect(CHECKED),
            Self::Frozen(_) => unreachable!("no receive takes a frozen region"),
        }
    }
}
