//! A refused post that hands its buffers back.

use super::Buffer;
use crate::error::{Error, PostError};

/// A [`PostError`], with the buffers that the refused call had taken.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    error: PostError,
    buffer: Option<Buffer>,
}

impl Refused {
    #[inline]
    pub(crate) fn new(error: PostError, buffer: Option<Buffer>) -> Self {
        Self { error, buffer }
    }

    /// Why the call was refused.
    pub fn error(&self) -> PostError {
        self.error
    }

    /// Takes the buffer back. Several come [linked](Buffer::link), in the order of posting.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// For the refusal of a call that took no buffer, so that there is none to drop.
    #[inline(always)]
    pub(crate) fn into_error(self) -> PostError {
        debug_assert!(self.buffer.is_none());
        std::mem::ManuallyDrop::new(self).error
    }

    /// Puts `earlier` before the buffers that it holds.
    pub(crate) fn after(self, earlier: Option<Buffer>) -> Self {
        Self { buffer: Buffer::join(earlier, self.buffer), ..self }
    }
}

impl From<PostError> for Refused {
    #[inline]
    fn from(error: PostError) -> Self {
        Self::new(error, None)
    }
}

/// Drops the buffers.
impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}
