//! What the NIC has done, and what is alive.

use serde::{Deserialize, Serialize};

/// Counts since the emulator started, over all devices.
///
/// A doorbell register is plain memory here, so a doorbell that is overwritten before the NIC
/// looks goes uncounted. For exact counts, pause the NIC and run it after each doorbell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Doorbells that carried a copy of their WQE.
    pub blueflame_doorbells: u64,
    /// 8-byte doorbells.
    pub plain_doorbells: u64,
    /// Send WQEs that succeeded or failed. Flushed ones do not count.
    pub wqes: u64,
    /// CQEs written, errors included.
    pub cqes: u64,
    /// Error CQEs written, flushes included.
    pub error_cqes: u64,
    /// CQEs that carried their data.
    pub scattered_cqes: u64,
    /// Those of `cqes` that were in a compressed run.
    pub compressed_cqes: u64,
    /// Completion events raised.
    pub cq_events: u64,
    /// Raw Ethernet frames sent. Each segment of a TSO counts.
    pub frames: u64,
    /// Messages that matched a tag.
    pub tag_matches: u64,
    /// Those of `tag_matches` that were a rendezvous, and whose data the NIC read itself.
    pub rendezvous_reads: u64,
    /// RC and DC requests that found no receive posted.
    pub rnr_naks: u64,
    /// Messages and acknowledgements that never arrived, for whatever reason.
    pub dropped: u64,
    /// The verbs objects that exist now.
    pub objects: Objects,
}

/// Live verbs objects by kind, over all processes. With none it equals `Objects::default()`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Objects {
    /// Open device contexts.
    pub contexts: usize,
    /// Protection domains. A parent domain exists only in the library, and does not count.
    pub pds: usize,
    /// Memory regions.
    pub mrs: usize,
    /// Those of `mrs` that allow relaxed ordering.
    pub relaxed_mrs: usize,
    /// Memory windows.
    pub mws: usize,
    /// Indirect keys.
    pub mkeys: usize,
    /// Flow-steering rules.
    pub flows: usize,
    /// Completion queues.
    pub cqs: usize,
    /// Queue pairs, DC targets included.
    pub qps: usize,
    /// Receive work queues, for RSS.
    pub wqs: usize,
    /// Indirection tables of such queues.
    pub rwq_ind_tables: usize,
    /// Handles to XRC domains.
    pub xrcds: usize,
    /// QPs in multicast groups, once for each group.
    pub multicast_attachments: usize,
    /// Shared receive queues.
    pub srqs: usize,
    /// Address handles. libmlx5 tells the kernel of these on RoCE only.
    pub ahs: usize,
    /// Completion channels.
    pub channels: usize,
    /// UAR pages. libmlx5 keeps them until their context closes.
    pub uars: usize,
    /// Memory pinned by regions and queues, in whole pages.
    pub locked_bytes: u64,
}
