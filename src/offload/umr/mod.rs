//! Keys whose translation is set by a UMR request: indirect keys and memory windows.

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
use crate::memory::{Deferred, DomainId, ProtectionDomain, RemoteRegion, Sink, Slice};
use crate::qp::MAX_PIECES;
use crate::sys::KeyHandle;

mod sealed {
    #[allow(missing_debug_implementations)]
    pub struct Key<'k>(pub(super) &'k mut super::Key);

    pub trait Sealed {
        fn key(&mut self) -> Key<'_>;
    }
}

/// An [`IndirectKey`] or a [`Window`].
pub trait MemoryKey: sealed::Sealed {}

/// What the two kinds share. It describes the key as it will be once its requests have run.
struct Key {
    /// The range and the current key. The range is empty while nothing is mapped.
    token: RemoteRegion,
    is_writable: bool,
    /// Whether the start address in the device may be other than 0.
    was_aliased: bool,
    domain: DomainId,
    mappings: Deferred<Mappings>,
}

impl Key {
    fn new(pd: &ProtectionDomain, feature: Feature, handle: io::Result<KeyHandle>) -> Result<Self> {
        let handle = handle.map_err(|error| feature.mkey_error(pd.device(), error))?;
        Ok(Self {
            token: RemoteRegion::new(0, 0, handle.first_key),
            is_writable: false,
            was_aliased: false,
            domain: pd.id(),
            mappings: pd.defer_drop(Mappings::new(handle)),
        })
    }
}

/// A key for a [`Layout`]: pieces of regions that local requests and peers see as one range.
///
/// A QP [maps](crate::QueuePair::map) it, and may use it in the very next request. Give a peer
/// its token only in a later request of that QP, or once the mapping has completed.
///
/// It keeps the regions that it maps registered. Dropping it revokes it, as for a
/// [`Region`](crate::Region).
pub struct IndirectKey {
    key: Key,
    pieces: usize,
}

/// A memory window of type 2: a range of a region, lent to the peer of one QP under a key of its own.
///
/// A QP [binds](crate::QueuePair::bind) it. It can be bound again only after this side has
/// [invalidated](crate::QueuePair::invalidate) it, or the [peer](crate::QueuePair::send_invalidating)
/// has. If a request on it fails or is flushed, its state is unknown: make a new one.
///
/// Soft-RoCE does not enforce the range: there the peer can reach the whole region.
///
/// It keeps its region registered. Dropping it revokes it, as for a [`Region`](crate::Region).
pub struct Window {
    key: Key,
}

impl ProtectionDomain {
    /// Makes a key for layouts of up to `pieces`, which needs [`Feature::IndirectKeys`].
    pub fn indirect_key(&self, pieces: usize) -> Result<IndirectKey> {
        let mlx5 = self.device().direct_for(Feature::IndirectKeys)?;
        let pieces = at_most("the number of pieces", pieces.max(1), MAX_PIECES, "a WQE")?;
        self.reclaim();
        // An interleaved layout takes one more entry, for its header.
        let handle = KeyHandle::indirect(mlx5, self.raw(), pieces as u16 + 1);
        Ok(IndirectKey { key: Key::new(self, Feature::IndirectKeys, handle)?, pieces })
    }

    /// Makes a window, which needs [`Feature::Windows`].
    pub fn window(&self) -> Result<Window> {
        self.device().offers(Feature::Windows)?;
        self.reclaim();
        Ok(Window { key: Key::new(self, Feature::Windows, KeyHandle::window(self.raw()))? })
    }
}

impl IndirectKey {
    /// The bytes that it maps, which are none until it is mapped and after it is invalidated.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.key.token.len()
    }

    /// A range to send or write from.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_>, PostError> {
        let Key { token, domain, mappings, .. } = &self.key;
        mappings.note_borrow();
        Slice::new(token.addr(), token.len() as usize, token.rkey(), *domain, range)
    }

    /// A range for a READ to fill. No piece may be of a frozen region.
    pub fn sink(&self, range: impl RangeBounds<usize>) -> Result<Sink<'_>, PostError> {
        let slice = self.slice(range)?;
        self.key
            .is_writable
            .then_some(Sink { slice, host: 0, receives: self.key.mappings.receives() })
            .ok_or(layout::FROZEN)
    }
}

macro_rules! keys {
    ($($name:ident),+) => {$(
        impl $name {
            /// The token with which a peer reaches what it maps.
            pub fn remote(&self) -> RemoteRegion {
                self.key.token
            }

            /// Lets go of the regions that it mapped before, if polling has shown that a later
            /// request on it has succeeded. Each such request does this too.
            pub fn reclaim(&mut self) {
                self.key.mappings.settle();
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
                f.debug_tuple(stringify!($name)).field(&self.key.token).finish()
            }
        }
    )+};
}

keys!(IndirectKey, Window);
