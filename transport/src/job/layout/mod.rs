//! Which bytes a transfer moves, and how.

use std::sync::Arc;

use crate::error::{Error, Result};

const MAX_STRIDES: usize = 8;
/// A WQE costs the card about as much as a CPU takes to copy this many bytes twice. This is an
/// estimate, not a measurement.
const SMALL_BLOCK: usize = 256;
/// With fewer WQEs than this, involving the target's CPU is the greater cost.
const MANY_WQES: usize = 16;
/// Without RDMA, blocks below this size would each leave most of a packet empty.
const SMALL_PACKET: usize = 2048;

/// One dimension of a [strided](Layout::strided) layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stride {
    count: usize,
    from: usize,
    to: usize,
}

impl Stride {
    /// Returns a dimension of `count` repeats, which start `from` bytes apart in the source and
    /// `to` bytes apart in the destination.
    pub const fn new(count: usize, from: usize, to: usize) -> Self {
        Self { count, from, to }
    }

    /// Whether this stride starts where `inner` ends, in both the source and the destination.
    fn continues(self, inner: Self) -> bool {
        (inner.count.checked_mul(inner.from), inner.count.checked_mul(inner.to))
            == (Some(self.from), Some(self.to))
    }
}

/// One block of a [vector](Layout::vector) layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) len: usize,
}

impl Piece {
    /// Returns a block of `len` bytes, at offset `from` in the source and `to` in the destination.
    pub const fn new(from: usize, to: usize, len: usize) -> Self {
        Self { from, to, len }
    }

    pub(super) fn offset(self, end: End) -> usize {
        match end {
            End::Source => self.from,
            End::Destination => self.to,
        }
    }
}

/// A way to move the blocks of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// A chain of WQEs under one doorbell. Blocks that adjoin on the remote rank share a WQE, as
    /// its gather or scatter list. A link without RDMA takes a packet or more for each block.
    Rdma,
    /// Blocks are copied into active messages, which the remote rank's CPU must serve.
    Pack,
}

/// One end of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Source,
    Destination,
}

impl End {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }
}

/// The blocks of a transfer, as offsets from a place in the source and one in the destination.
///
/// A layout is checked and simplified once, and can be used any number of times. Where blocks
/// overlap in the destination of a put or get, it is not defined which of them wins.
///
/// ```
/// use mlx5_transport::job::{Layout, Stride};
///
/// // One column of a 100 × 100 matrix of `f64`, to a contiguous array.
/// let column = Layout::strided(8, &[Stride::new(100, 100 * 8, 8)])?;
/// assert_eq!(column.len(), 800);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Layout {
    shape: Shape,
    len: usize,
    blocks: usize,
    /// For each [`End`], the offset just past its last byte.
    extents: [usize; 2],
    /// For each [`End`], an upper bound on the contiguous ranges that the blocks form there.
    ranges: [usize; 2],
    method: Option<Method>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Shape {
    Strided { block: usize, strides: [Stride; MAX_STRIDES], depth: usize },
    Vector(Arc<[Piece]>),
}

impl Layout {
    /// Returns the layout of one block of `len` bytes.
    pub fn contiguous(len: usize) -> Self {
        let shape = Shape::Strided { block: len, strides: Default::default(), depth: 0 };
        let blocks = len.min(1);
        Self { shape, len, blocks, extents: [len; 2], ranges: [blocks; 2], method: None }
    }

    /// Returns the layout of a block of `block` bytes, repeated along up to 8 dimensions, innermost
    /// first.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there are more than 8 dimensions, or an
    /// offset overflows.
    pub fn strided(mut block: usize, dimensions: &[Stride]) -> Result<Self> {
        if dimensions.len() > MAX_STRIDES {
            return Err(Error::invalid(format_args!(
                "{} dimensions are above the limit of {MAX_STRIDES}: loop over the outer ones",
                dimensions.len()
            )));
        }
        if block == 0 || dimensions.iter().any(|stride| stride.count == 0) {
            return Ok(Self::contiguous(0));
        }
        let len = dimensions.iter().try_fold(block, |len, stride| len.checked_mul(stride.count));
        let len = len.ok_or_else(too_large)?;

        let (mut strides, mut depth) = ([Stride::default(); MAX_STRIDES], 0);
        for &stride in dimensions.iter().filter(|stride| stride.count > 1) {
            match strides[..depth].last_mut() {
                None if stride.continues(Stride::new(block, 1, 1)) => block *= stride.count,
                Some(inner) if stride.continues(*inner) => inner.count *= stride.count,
                _ => (strides[depth], depth) = (stride, depth + 1),
            }
        }

        let blocks = len / block;
        let measure = |step: fn(&Stride) -> usize| {
            let (mut extent, mut range_len, mut adjoins) = (block, block, true);
            for stride in &strides[..depth] {
                extent = extent.checked_add(step(stride).checked_mul(stride.count - 1)?)?;
                adjoins &= step(stride) == range_len;
                range_len *= if adjoins { stride.count } else { 1 };
            }
            Some((extent, len / range_len))
        };
        let measures = measure(|stride| stride.from).zip(measure(|stride| stride.to));
        let (from, to) = measures.ok_or_else(too_large)?;
        let (extents, ranges) = ([from.0, to.0], [from.1, to.1]);
        let shape = Shape::Strided { block, strides, depth };
        Ok(Self { shape, len, blocks, extents, ranges, method: None })
    }

    /// Returns the layout of any list of blocks.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if an offset or the total length overflows.
    pub fn vector(pieces: impl IntoIterator<Item = Piece>) -> Result<Self> {
        let (mut merged, mut len) = (Vec::<Piece>::new(), 0_usize);
        let (mut extents, mut ranges) = ([0; 2], [0; 2]);
        for piece in pieces.into_iter().filter(|piece| piece.len > 0) {
            len = len.checked_add(piece.len).ok_or_else(too_large)?;
            let mut adjoins = true;
            for end in [End::Source, End::Destination] {
                let (start, index) = (piece.offset(end), end as usize);
                extents[index] =
                    start.checked_add(piece.len).ok_or_else(too_large)?.max(extents[index]);
                if merged.last().is_none_or(|last| last.offset(end) + last.len != start) {
                    (ranges[index], adjoins) = (ranges[index] + 1, false);
                }
            }
            match merged.last_mut() {
                Some(last) if adjoins => last.len += piece.len,
                _ => merged.push(piece),
            }
        }
        let (blocks, shape) = (merged.len(), Shape::Vector(merged.into()));
        Ok(Self { shape, len, blocks, extents, ranges, method: None })
    }

    /// Forces a method for puts and gets. An accumulate always packs.
    #[must_use]
    pub fn with_method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    /// Returns the number of bytes that the layout moves.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the layout moves nothing.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn extent(&self, end: End) -> usize {
        self.extents[end as usize]
    }

    /// Whether every block is a whole number of elements.
    pub(super) fn is_made_of(&self, element: usize) -> bool {
        match &self.shape {
            Shape::Strided { block, .. } => block.is_multiple_of(element),
            Shape::Vector(pieces) => pieces.iter().all(|piece| piece.len.is_multiple_of(element)),
        }
    }

    /// Chooses a method for a link whose WQEs have `sges` entries, or which has no RDMA.
    pub(super) fn choose(
        &self,
        remote: End,
        sges: Option<usize>,
        has_progress_thread: bool,
    ) -> Method {
        let packs = || match sges {
            None => self.blocks > 1 && self.len / self.blocks < SMALL_PACKET,
            // Packing would stall while the target computes, which RDMA does not.
            Some(_) if !has_progress_thread => false,
            Some(sges) => {
                let wqes = self.ranges[remote as usize].max(self.blocks.div_ceil(sges));
                wqes >= MANY_WQES && self.len / wqes < SMALL_BLOCK
            }
        };
        self.method.unwrap_or_else(|| if packs() { Method::Pack } else { Method::Rdma })
    }

    /// The blocks from `cursor` on that one stride describes. The rest of a partly taken block is a
    /// run of its own.
    fn run(&self, cursor: Cursor) -> Option<Run> {
        if cursor.block == self.blocks {
            return None;
        }
        let mut run = Run { first: Piece::new(0, 0, 0), repeat: Stride::new(1, 0, 0) };
        match &self.shape {
            Shape::Vector(pieces) => run.first = pieces[cursor.block],
            Shape::Strided { block, strides, depth } => {
                run.first.len = *block;
                let mut rest = cursor.block;
                for (level, stride) in strides[..*depth].iter().enumerate() {
                    let index = rest % stride.count;
                    rest /= stride.count;
                    run.first.from += index * stride.from;
                    run.first.to += index * stride.to;
                    if level == 0 && cursor.within == 0 {
                        run.repeat = Stride { count: stride.count - index, ..*stride };
                    }
                }
            }
        }
        let Piece { from, to, len } = run.first;
        run.first = Piece::new(from + cursor.within, to + cursor.within, len - cursor.within);
        Some(run)
    }

    /// Takes the next run, cut to at most `blocks` blocks and `bytes` bytes. `blocks` must not be
    /// 0.
    pub(super) fn take(&self, cursor: &mut Cursor, blocks: usize, bytes: usize) -> Option<Run> {
        let mut run = self.run(*cursor).filter(|_| bytes > 0)?;
        if run.first.len > bytes {
            (run.first.len, run.repeat.count) = (bytes, 1);
            cursor.within += bytes;
        } else {
            run.repeat.count = run.repeat.count.min(blocks).min(bytes / run.first.len);
            *cursor = Cursor { block: cursor.block + run.repeat.count, within: 0 };
        }
        Some(run)
    }

    pub(super) fn is_done(&self, cursor: Cursor) -> bool {
        cursor.block == self.blocks
    }
}

fn too_large() -> Error {
    Error::invalid(
        "the layout reaches past the end of the address space: check its counts and offsets",
    )
}

/// A position in a [`Layout`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    block: usize,
    within: usize,
}

/// Equal blocks at equal steps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) first: Piece,
    repeat: Stride,
}

impl Run {
    pub(super) fn count(self) -> usize {
        self.repeat.count
    }

    pub(super) fn len(self) -> usize {
        self.repeat.count * self.first.len
    }

    pub(super) fn step(self, end: End) -> usize {
        Piece::new(self.repeat.from, self.repeat.to, 0).offset(end)
    }

    /// Where each block starts.
    pub(super) fn offsets(self, end: End) -> impl Iterator<Item = usize> {
        (0..self.count()).map(move |index| self.first.offset(end) + index * self.step(end))
    }
}

#[cfg(test)]
mod tests;
