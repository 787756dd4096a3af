//! Registered memory.
//!
//! Safe code can never make the device touch memory that Rust has freed or borrowed. A [`Buffer`]
//! moves into a queue and back. A [`Region`] is either never written, or never borrowed as a slice.

#![allow(unsafe_code)]

mod backing;
pub(crate) mod buffer;
mod deferred;
mod domain;
mod pool;
mod refused;
mod region;
mod registration;
mod remote;

pub use backing::Memory;
pub use buffer::Buffer;
pub(crate) use deferred::{BorrowId, Borrows, Deferred, Progress};
pub(crate) use domain::DomainId;
pub use domain::ProtectionDomain;
pub use pool::{Pool, PoolBuilder, PoolStats};
pub use refused::Refused;
pub use region::{Frozen, Opaque, Piece, Region, Shared, Sink, Slice};
pub(crate) use registration::Registration;
pub use registration::{Access, RegisterError};
pub use remote::RemoteRegion;

use mlx5_hwdefs::DataSeg;

/// A scatter/gather entry for the `unsafe` calls, as `struct ibv_sge`.
///
/// The CPU never dereferences the address, so it may be a GPU's, unless the queue has
/// [`scatter_to_cqe`](crate::QpBuilder::scatter_to_cqe). An entry of length 0 is skipped.
#[doc(alias = "ibv_sge")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The address, as it was registered.
    pub addr: u64,
    /// The length in bytes.
    pub len: u32,
    /// The lkey of the MR.
    pub lkey: u32,
}

impl Sge {
    /// Builds an entry.
    #[inline]
    pub const fn new(addr: u64, len: u32, lkey: u32) -> Self {
        Self { addr, len, lkey }
    }

    #[inline(always)]
    pub(crate) const fn segment(self) -> DataSeg {
        DataSeg::new(self.addr, self.len, self.lkey)
    }
}
