//! Copies of WQEs and CQEs that print decoded.

use std::fmt;

use mlx5_hwdefs::{Cqe, Transport, WqeDump};

pub(crate) type Tracer<T> = Box<dyn FnMut(&T) + Send>;

/// A copy of a send WQE. The copy prints decoded: on one line, or with `{:#}` a segment to a line.
#[derive(Clone, PartialEq, Eq)]
pub struct WqeTrace {
    pub(crate) id: u64,
    pub(crate) bytes: Vec<u8>,
    pub(crate) transport: Transport,
}

impl WqeTrace {
    /// Returns the `wr_id` that the request was posted with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the WQE's segments, as they lie in the ring.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Display for WqeTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        WqeDump(&self.bytes, self.transport).fmt(f)
    }
}

impl fmt::Debug for WqeTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "id={} {self}", self.id)
    }
}

/// A copy of a CQE, which prints decoded. On verbs, the CQE is made from a work completion.
#[derive(Clone, PartialEq, Eq)]
pub struct CqeTrace(pub(crate) Cqe);

impl CqeTrace {
    /// Returns the CQE's 64 bytes.
    pub fn bytes(&self) -> &[u8] {
        zerocopy::IntoBytes::as_bytes(&self.0)
    }
}

impl fmt::Display for CqeTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for CqeTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
