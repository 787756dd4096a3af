//! What an indirect key or a window maps.

use mlx5_hwdefs::{KlmSeg, RepeatEntrySeg, RepeatHeaderSeg};

use crate::error::PostError;
use crate::hw::Segment;
use crate::memory::{Piece, Sge};

pub(super) const FROZEN: PostError =
    PostError::Invalid("a frozen region cannot be written, through any key: use a shared one");

impl<'a> Piece<'a> {
    /// Its first `bytes` in every `stride`, for an [interleaved](Layout::interleaved) layout.
    pub fn strided(self, bytes: u16, stride: u16) -> Strided<'a> {
        Strided { piece: self, bytes, stride }
    }

    fn segment(&self) -> Segment {
        KlmSeg::new(self.sge.addr, self.sge.len, self.sge.lkey).to_bytes()
    }
}

/// A [`Piece`] of which each cycle of a layout takes a few bytes.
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
            return Err(PostError::Invalid(
                "a strided piece must take from 1 byte to its whole stride",
            ));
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
    Interleaved(&'a [Strided<'a>], u32),
    /// With the address of its first byte.
    Alias(Piece<'a>, u64),
}

impl<'a> Layout<'a> {
    /// The pieces end to end, from address 0. Each has at most 2 GiB, and empty ones are left out.
    pub fn list(pieces: &'a [Piece<'a>]) -> Self {
        Self(Shape::List(pieces))
    }

    /// `cycles` times, the next bytes of each piece in turn, from address 0.
    pub fn interleaved(pieces: &'a [Strided<'a>], cycles: u32) -> Self {
        Self(Shape::Interleaved(pieces, cycles))
    }

    /// The same bytes, at an address `offset` higher than their own.
    pub fn alias(piece: Piece<'a>, offset: u64) -> Self {
        Self(Shape::Alias(piece, piece.sge.addr.saturating_add(offset)))
    }

    /// One piece at its own address, as a window has it.
    pub(super) fn window(piece: Piece<'a>) -> Self {
        Self::alias(piece, 0)
    }

    fn parts(&self) -> (&[Piece<'a>], &[Strided<'a>]) {
        match &self.0 {
            Shape::List(pieces) => (pieces, &[]),
            Shape::Interleaved(pieces, _) => (&[], pieces),
            Shape::Alias(piece, _) => (std::slice::from_ref(piece), &[]),
        }
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = &Piece<'a>> + Clone {
        let (whole, strided) = self.parts();
        whole
            .iter()
            .filter(|piece| piece.sge.len != 0)
            .chain(strided.iter().map(|each| &each.piece))
    }

    /// The address of its first byte, if that is not simply 0.
    pub(super) fn start(&self) -> Option<u64> {
        if let Shape::Alias(_, start) = self.0 { Some(start) } else { None }
    }

    fn cycle_bytes(&self) -> u64 {
        self.parts().1.iter().map(|piece| u64::from(piece.bytes)).sum()
    }

    /// Checks it, given that it has no more pieces than a WQE holds, and gives its length.
    pub(super) fn check(&self) -> Result<u64, PostError> {
        let len = match self.0 {
            Shape::Interleaved(pieces, cycles) => {
                pieces.iter().try_for_each(|piece| piece.check(cycles))?;
                self.cycle_bytes() * u64::from(cycles)
            }
            _ if self.pieces().any(|piece| piece.sge.len > KlmSeg::MAX_LEN) => {
                return Err(PostError::Invalid("a piece can have at most 2 GiB: split it"));
            }
            _ => self.pieces().map(|piece| u64::from(piece.sge.len)).sum(),
        };
        match self.start().unwrap_or(0).checked_add(len) {
            _ if len == 0 => {
                Err(PostError::Invalid("a key cannot map 0 bytes: invalidate it instead"))
            }
            None => Err(PostError::Invalid("the alias runs past the end of the address space")),
            Some(_) => Ok(len),
        }
    }

    /// The translation list, without its padding.
    pub(super) fn translation(&self) -> impl Iterator<Item = Segment> + Clone {
        let (whole, strided) = self.parts();
        let header = match self.0 {
            Shape::Interleaved(pieces, cycles) => Some(
                RepeatHeaderSeg::new(self.cycle_bytes() as u32, cycles, pieces.len() as u16)
                    .to_bytes(),
            ),
            _ => None,
        };
        let whole = whole.iter().filter(|piece| piece.sge.len != 0).map(Piece::segment);
        header.into_iter().chain(whole).chain(strided.iter().map(Strided::segment))
    }
}
