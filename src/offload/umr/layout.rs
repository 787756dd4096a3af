//! The layouts that an indirect key or a memory window maps.

use mlx5_hwdefs::{KlmSeg, RepeatEntrySeg, RepeatHeaderSeg};

use crate::error::PostError::{self, Invalid};
use crate::hw::Segment;
use crate::memory::{Piece, Sge};

pub(super) const FROZEN: PostError =
    Invalid("a frozen region cannot be written, through any key: use a shared one");

impl<'a> Piece<'a> {
    /// Takes the first `bytes` of every `stride`, for [`Layout::interleaved`].
    pub fn strided(self, bytes: u16, stride: u16) -> Strided<'a> {
        Strided { piece: self, bytes, stride }
    }

    fn segment(&self) -> Segment {
        KlmSeg::new(self.sge.addr, self.sge.len, self.sge.lkey).to_bytes()
    }
}

/// A strided [`Piece`] of an interleaved layout, as `struct mlx5dv_mr_interleaved`.
#[doc(alias = "mlx5dv_mr_interleaved")]
#[derive(Clone, Copy, Debug)]
pub struct Strided<'a> {
    piece: Piece<'a>,
    bytes: u16,
    stride: u16,
}

impl Strided<'_> {
    fn check(&self, cycles: u32) -> Result<(), PostError> {
        let Self { piece, bytes, stride } = *self;
        if bytes == 0 || stride < bytes {
            return Err(Invalid("a strided piece must take from 1 byte to its whole stride"));
        }
        let len = u64::from(cycles.saturating_sub(1)) * u64::from(stride) + u64::from(bytes);
        let room = piece.sge.len.into();
        if len > room { Err(PostError::OutOfBounds { len, room }) } else { Ok(()) }
    }

    fn segment(&self) -> Segment {
        let Sge { addr, lkey, .. } = self.piece.sge;
        RepeatEntrySeg::new(addr, self.bytes, self.stride, lkey).to_bytes()
    }
}

/// How an [`IndirectKey`](crate::IndirectKey) lays pieces of regions out as one range.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a>(Shape<'a>);

#[derive(Clone, Copy, Debug)]
enum Shape<'a> {
    List(&'a [Piece<'a>]),
    /// The pieces, and the number of cycles.
    Interleaved(&'a [Strided<'a>], u32),
    /// The piece, and the address that the mkey gives its first byte.
    Alias(Piece<'a>, u64),
}

impl<'a> Layout<'a> {
    /// Lays the pieces end to end from address 0, as `mlx5dv_wr_mr_list` does. Each piece has at
    /// most 2 GiB, and empty pieces are left out.
    #[doc(alias = "mlx5dv_wr_mr_list")]
    pub fn list(pieces: &'a [Piece<'a>]) -> Self {
        Self(Shape::List(pieces))
    }

    /// Interleaves the pieces from address 0, as `mlx5dv_wr_mr_interleaved` does. Each of the
    /// `cycles` takes the next bytes of every piece in turn.
    #[doc(alias = "mlx5dv_wr_mr_interleaved")]
    pub fn interleaved(pieces: &'a [Strided<'a>], cycles: u32) -> Self {
        Self(Shape::Interleaved(pieces, cycles))
    }

    /// Maps the piece at an address that is `offset` higher than its own.
    pub fn alias(piece: Piece<'a>, offset: u64) -> Self {
        Self(Shape::Alias(piece, piece.sge.addr.saturating_add(offset)))
    }

    /// Returns the pieces that are mapped whole, without the empty ones, and the strided pieces.
    fn parts(&self) -> (impl Iterator<Item = &Piece<'a>> + Clone, &[Strided<'a>]) {
        let (whole, strided): (&[_], &[_]) = match &self.0 {
            Shape::List(pieces) => (pieces, &[]),
            Shape::Interleaved(pieces, _) => (&[], pieces),
            Shape::Alias(piece, _) => (std::slice::from_ref(piece), &[]),
        };
        (whole.iter().filter(|piece| piece.sge.len != 0), strided)
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = &Piece<'a>> + Clone {
        let (whole, strided) = self.parts();
        whole.chain(strided.iter().map(|each| &each.piece))
    }

    /// Returns the start address of an alias. The other layouts start at 0.
    pub(super) fn start(&self) -> Option<u64> {
        if let Shape::Alias(_, start) = self.0 { Some(start) } else { None }
    }

    fn cycle_bytes(&self) -> u64 {
        self.parts().1.iter().map(|piece| u64::from(piece.bytes)).sum()
    }

    /// Checks the layout and returns its length. The pieces must already be known to fit in a WQE.
    pub(super) fn check(&self) -> Result<u64, PostError> {
        let len = match self.0 {
            Shape::Interleaved(pieces, cycles) => {
                pieces.iter().try_for_each(|piece| piece.check(cycles))?;
                self.cycle_bytes() * u64::from(cycles)
            }
            _ if self.pieces().any(|piece| piece.sge.len > KlmSeg::MAX_LEN) => {
                return Err(Invalid("a piece can have at most 2 GiB: split it"));
            }
            _ => self.pieces().map(|piece| u64::from(piece.sge.len)).sum(),
        };
        match self.start().unwrap_or(0).checked_add(len) {
            _ if len == 0 => Err(Invalid("a key cannot map 0 bytes: invalidate it instead")),
            None => Err(Invalid("the alias runs past the end of the address space")),
            Some(_) => Ok(len),
        }
    }

    /// Returns the translation list, without its padding.
    pub(super) fn translation(&self) -> impl Iterator<Item = Segment> + Clone {
        let (whole, strided) = self.parts();
        let cycles = if let Shape::Interleaved(_, cycles) = self.0 { Some(cycles) } else { None };
        let (bytes, count) = (self.cycle_bytes() as u32, strided.len() as u16);
        let header = cycles.map(|cycles| RepeatHeaderSeg::new(bytes, cycles, count).to_bytes());
        let entries = whole.map(Piece::segment).chain(strided.iter().map(Strided::segment));
        header.into_iter().chain(entries)
    }
}
