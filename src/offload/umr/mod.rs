//! Mkeys whose translation is set by a UMR request: indirect keys and memory windows.

mod layout;
mod mappings;
mod requests;

use std::ops::RangeBounds;
use std::{fmt, io};

pub use layout::{Layout, Strided};
use mappings::Mappings;
pub use requests::Change;

use crate::device::Feature;
use crate::error::{PostError, Result, at_most};
use crate::memory::{Deferred, DomainId, ProtectionDomain, RemoteRegion, Sge, Sink, Slice};
use crate::qp::MAX_PIECES;
use crate::sys::Mkey;

mod sealed {
    #[allow(missing_debug_implementations)]
    pub struct Key<'k>(pub(super) &'k mut super::Key);

    pub trait Sealed {
        fn key(&mut self) -> Key<'_>;
    }
}

/// An mkey that a UMR can invalidate: an [`IndirectKey`] or a [`Window`].
pub trait MemoryKey: sealed::Sealed {}

/// The state of an indirect key or a memory window, as it will be once its posted UMRs have run.
struct Key {
    /// The range and the current rkey. The range is empty while nothing is mapped.
    remote: RemoteRegion,
    is_writable: bool,
    /// Whether the start address in the device may be other than 0.
    was_aliased: bool,
    domain: DomainId,
    mappings: Deferred<Mappings>,
}

impl Key {
    fn new(pd: &ProtectionDomain, feature: Feature, handle: io::Result<Mkey>) -> Result<Self> {
        let handle = handle.map_err(|error| feature.mkey_error(pd.device(), error))?;
        let mkey = handle.initial_mkey;
        Ok(Self {
            remote: RemoteRegion::new(0, 0, mkey),
            is_writable: false,
            was_aliased: false,
            domain: pd.id(),
            mappings: pd.defer_drop(Mappings::new(handle), mkey.to_be_bytes()),
        })
    }
}

/// An indirect mkey (`struct mlx5dv_mkey`), which shows the pieces of a [`Layout`] as one range.
///
/// A QP [maps](crate::QueuePair::map) the key, and may use it in the very next request. Send a peer
/// the rkey only in a later request of that QP, or once the mapping has completed.
///
/// The key keeps the regions that it maps registered. Dropping the key revokes it, as for a
/// [`Region`](crate::Region).
///
/// ```
/// use mlx5_direct::{Access, Layout, Memory};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// let mut qp = pd.rc(&cq).indirect_keys(2).build()?;
/// qp.connect(&qp.address())?;
/// let text = pd.frozen(b"hello, world".to_vec(), Access::empty())?;
/// let target = pd.shared(Memory::zeroed(8)?, Access::REMOTE_WRITE)?;
///
/// let mut key = pd.indirect_key(2)?;
/// let pieces = [text.piece(7..)?, text.piece(..3)?];
/// qp.map(&mut key, Layout::list(&pieces), Access::empty()).post()?;
/// qp.write(target.remote()).gather(&[key.slice(..)?])?;
/// qp.drain(&mut cq, std::time::Duration::from_secs(30), drop)?;
/// assert_eq!(&target.load_acquire(0)?.to_ne_bytes(), b"worldhel");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "mlx5dv_mkey")]
pub struct IndirectKey {
    key: Key,
    pieces: usize,
}

/// A memory window of type 2 (`struct ibv_mw`), which opens a range of a region to one QP's peer.
///
/// A QP [binds](crate::QueuePair::bind) the window. To bind it again, this side must first
/// [invalidate](crate::QueuePair::invalidate) it, or the
/// [peer](crate::QueuePair::send_invalidating) must. If a request on a window fails or is flushed,
/// allocate a new window.
///
/// Soft-RoCE does not enforce the range: there the peer can reach the whole region.
///
/// A window keeps its region registered. Dropping it revokes it, as for a
/// [`Region`](crate::Region).
///
/// ```
/// use mlx5_direct::{Access, Memory};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// let mut qp = pd.rc(&cq).windows().build()?;
/// qp.connect(&qp.address())?;
/// let region = pd.shared(Memory::zeroed(4096)?, Access::WINDOWS)?;
///
/// let mut window = pd.window()?;
/// qp.bind(&mut window, region.piece(64..128)?, Access::REMOTE_WRITE).post()?;
/// qp.drain(&mut cq, std::time::Duration::from_secs(30), drop)?;
/// assert_eq!(window.remote().len(), 64); // send this to the peer
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "ibv_mw")]
pub struct Window {
    key: Key,
}

impl ProtectionDomain {
    /// Creates an mkey for up to `pieces`, as `mlx5dv_create_mkey` does. See
    /// [`Feature::IndirectKeys`].
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on the verbs back end or if the device lacks
    /// the feature, and [`Limit`](crate::ErrorKind::Limit) if `pieces` is above 51.
    #[doc(alias = "mlx5dv_create_mkey")]
    pub fn indirect_key(&self, pieces: usize) -> Result<IndirectKey> {
        let mlx5 = self.device().direct_for(Feature::IndirectKeys)?;
        let pieces = at_most("the number of pieces", pieces.max(1), MAX_PIECES, "a WQE")?;
        self.reclaim_some();
        // An interleaved layout takes one more entry, for its header.
        let handle = Mkey::indirect(mlx5, self.raw(), pieces as u16 + 1);
        Ok(IndirectKey { key: Key::new(self, Feature::IndirectKeys, handle)?, pieces })
    }

    /// Allocates a memory window, as `ibv_alloc_mw` does. The device needs [`Feature::Windows`].
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no memory windows of type
    /// 2, and [`Os`](crate::ErrorKind::Os) if the kernel refuses.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn window(&self) -> Result<Window> {
        self.device().offers(Feature::Windows)?;
        self.reclaim_some();
        Ok(Window { key: Key::new(self, Feature::Windows, Mkey::window(self.raw()))? })
    }
}

impl IndirectKey {
    /// Returns the mapped length, which is 0 before the first mapping and after an invalidation.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.key.remote.len()
    }

    /// Returns a range of the mapped layout as an SGE, for a SEND or a WRITE to gather from.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the range is outside the layout.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_>, PostError> {
        let Key { remote, mappings, .. } = &self.key;
        let sge = Sge::within(remote.addr(), remote.len() as usize, remote.rkey(), range)?;
        Ok(Slice::new(sge, &mappings.borrows))
    }

    /// Returns a range of the mapped layout as an SGE, for a READ to fill.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::PostError::OutOfBounds) if the range is outside the layout, and
    /// [`Invalid`](crate::PostError::Invalid) if a piece of the layout is in a frozen region.
    pub fn sink(&self, range: impl RangeBounds<usize>) -> Result<Sink<'_>, PostError> {
        let sink = Sink { slice: self.slice(range)?, host: 0 };
        if self.key.is_writable { Ok(sink) } else { Err(layout::FROZEN) }
    }
}

macro_rules! keys {
    ($($name:ident),+) => {$(
        impl $name {
            /// Returns the address, length and rkey with which a peer reaches the mapped range.
            pub fn remote(&self) -> RemoteRegion {
                self.key.remote
            }

            /// Releases the regions of earlier mappings, if polling has shown that a later request
            /// on this mkey has succeeded. Each such request does this too.
            pub fn reclaim(&mut self) {
                self.key.mappings.release_replaced();
            }
        }

        impl sealed::Sealed for $name {
            fn key(&mut self) -> sealed::Key<'_> {
                sealed::Key(&mut self.key)
            }
        }

        impl MemoryKey for $name {}

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.key.remote).finish()
            }
        }
    )+};
}

keys!(IndirectKey, Window);
