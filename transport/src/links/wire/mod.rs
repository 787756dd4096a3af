//! The wire format. Numbers are little-endian.

pub(super) mod address;
pub(super) mod id;

pub(super) mod packet;

/// The version in addresses and hello packets. Other packets follow a handshake, and need none.
pub(super) const VERSION: u8 = 1;
/// The revision of version 1 that this worker speaks. A hello or a reset carries it in its sequence
/// field, which the first revision ignores, and fills with no number from 2 to 255.
pub(super) const REVISION: u32 = 2;
/// The smallest MTU.
pub(super) const MIN_PACKET: usize = 256;

/// The longest payload of a short message or put, on every link.
pub const MAX_SHORT: usize = 96;
