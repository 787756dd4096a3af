//! What a send queue was built for.

use mlx5_hwdefs::{DS_BYTES, InlineSeg, Transport, WQEBB_BYTES, wqebbs};

use crate::device::{AtomicReplies, MaskedReplies};

/// What one request may hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendLimits {
    pub(crate) inline: usize,
    pub(crate) sges: usize,
    pub(crate) read_sges: usize,
    pub(crate) sges_after_header: usize,
    /// The size of the largest WQE. The ring holds the queue's depth in WQEs of this size, so a
    /// post counts only requests.
    pub(crate) ds: usize,
    /// The longest message, which is below 2^31. For datagrams, the MTU.
    pub(crate) message: u32,
    pub(crate) atomics: AtomicReplies,
    pub(crate) offloads: OffloadLimits,
}

/// What a queue was built for beyond the plain operations. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OffloadLimits {
    pub(crate) masked: MaskedReplies,
    /// The most pieces in an indirect key's layout.
    pub(crate) pieces: usize,
    pub(crate) windows: bool,
    pub(crate) checksums: bool,
    /// The most payload in a TSO request.
    pub(crate) max_tso: u32,
    pub(crate) multi_packet: bool,
}

impl OffloadLimits {
    pub(crate) fn has_umr(&self) -> bool {
        self.windows || self.pieces != 0
    }
}

impl SendLimits {
    /// The most 16-byte segments (ds) before a WQE's data: the control segment, and an address
    /// vector, a remote address or an Ethernet segment with the L2 header.
    pub(crate) fn prefix_ds(transport: Transport) -> usize {
        match transport {
            Transport::Ethernet => 3,
            Transport::Ud => 4,
            Transport::Dc => 5,
            _ => 2,
        }
    }

    /// The size of a WQE with `inline` bytes and then `sges` pointers, or of an atomic.
    pub(crate) fn largest_ds(transport: Transport, inline: usize, sges: usize) -> usize {
        let inline_ds = if inline == 0 { 0 } else { InlineSeg::ds(inline) };
        let atomic_ds = if transport.is_reliable() { 2 } else { 0 };
        (Self::prefix_ds(transport) + atomic_ds.max(inline_ds + sges)).max(WQEBB_BYTES / DS_BYTES)
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.atomics != AtomicReplies::None
    }

    /// The bytes of ring that `depth` requests can take.
    pub(crate) fn ring_bytes(&self, depth: u32) -> usize {
        depth as usize * wqebbs(self.ds) * WQEBB_BYTES
    }
}
