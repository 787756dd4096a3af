//! Registered memory.
//!
//! Safe code can never make the device touch memory that Rust has freed or lent out. A [`Buffer`]
//! moves into a queue and back. A [`Region`] is either never written, or never lent as a slice.

#![allow(unsafe_code)]

mod backing;
pub(crate) mod buffer;
mod domain;
mod pool;
mod refused;
mod region;
mod registration;
mod remote;

pub use backing::Memory;
pub use buffer::Buffer;
pub use domain::ProtectionDomain;
pub(crate) use domain::{Deferred, DomainId, Progress, Receives};
pub use pool::{Pool, PoolBuilder, PoolStats};
pub use refused::Refused;
pub use region::{Frozen, Opaque, Piece, Region, Shared, Sink, Slice};
pub(crate) use registration::Registration;
pub use registration::{Access, RegisterError};
pub use remote::RemoteRegion;

use mlx5_hwdefs::DataSeg;

/// A raw address, length and local key: one entry of a list for the `unsafe` calls.
///
/// The address is never dereferenced, so it may be a GPU's. The one exception is a queue with
/// [`scatter_to_cqe`](crate::QpBuilder::scatter_to_cqe). An entry of length 0 is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The address, as it was registered.
    pub addr: u64,
    /// The length in bytes.
    pub len: u32,
    /// The local key.
    pub lkey: u32,
}

impl Sge {
    /// An entry.
    #[inline]
    pub const fn new(addr: u64, len: u32, lkey: u32) -> Self {
        Self { addr, len, lkey }
    }

    #[inline(always)]
    pub(crate) const fn segment(self) -> DataSeg {
        DataSeg::new(self.addr, self.len, self.lkey)
    }
}
