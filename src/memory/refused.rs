//! A refused post that hands its buffers back.

use super::Buffer;
use crate::error::{Error, PostError};

/// A [`PostError`], with the buffers that the refused call had taken.
///
/// ```
/// use mlx5_direct::PostError;
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let cq = device.completion_queue(256)?;
/// let mut qp = pd.rc(&cq).recv_depth(1).build()?;
/// qp.receive(1, pd.buffer(64)?)?;
/// let refused = qp.receive(2, pd.buffer(64)?).unwrap_err();
/// assert_eq!(refused.error(), PostError::Full);
/// let buffer = refused.into_buffer().unwrap(); // post it again after a poll
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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

    /// Returns why the call was refused.
    pub fn error(&self) -> PostError {
        self.error
    }

    /// Takes the buffer back. Several buffers come [linked](Buffer::link), in the order of posting.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// Returns the error of a call that took no buffer, without the code to drop one.
    #[inline(always)]
    pub(crate) fn into_error(self) -> PostError {
        debug_assert!(self.buffer.is_none());
        std::mem::ManuallyDrop::new(self).error
    }

    /// Links `earlier` in front of the refused buffers.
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
