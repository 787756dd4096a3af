//! The id of an endpoint, which is both the application's handle and its name on the wire.

use std::fmt;

const INDEX_BITS: u32 = 20;
const NONCE_BITS: u32 = 28;
/// The low bits hold a packet's id and kind, or the flags of a `wr_id`.
const LOW_BITS: u32 = 16;
pub(crate) const MAX_ENDPOINTS: usize = 1 << INDEX_BITS;

/// A worker's connection to one peer, like UCX's `ucp_ep_h`.
///
/// After [`Event::Closed`](crate::links::Event::Closed), calls on the endpoint return
/// [`Closed`](crate::links::LinkError::Closed), even when another endpoint has taken its index.
#[doc(alias = "ucp_ep_h")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Endpoint(u64);

impl Endpoint {
    pub(crate) const NONE: Self = Self(0);

    /// Consecutive serials yield different endpoints, and none of them is [`Self::NONE`].
    pub(crate) fn new(index: usize, serial: u64) -> Self {
        let nonce = serial % ((1 << NONCE_BITS) - 1) + 1;
        Self(((index as u64) << NONCE_BITS | nonce) << LOW_BITS)
    }

    /// Returns a small number that no other live endpoint of the worker has, to index a table with.
    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 >> (NONCE_BITS + LOW_BITS)) as usize
    }

    /// The endpoint as a word whose low 16 bits are 0.
    #[inline(always)]
    pub(crate) fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn from_bits(word: u64) -> Self {
        Self(word >> LOW_BITS << LOW_BITS)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nonce = self.0 >> LOW_BITS & ((1 << NONCE_BITS) - 1);
        write!(f, "Endpoint({}:{nonce:x})", self.index())
    }
}
