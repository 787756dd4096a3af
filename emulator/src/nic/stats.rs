//! What the NIC has done, and what is alive.

use serde::{Deserialize, Serialize};

/// The counters of all devices, since the emulator started.
///
/// A doorbell register is plain memory here, so a doorbell that is overwritten before the NIC
/// looks goes uncounted. For exact counts, pause the NIC and run it after each doorbell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// The number of BlueFlame doorbells, which carried a copy of their WQE.
    pub blueflame_doorbells: u64,
    /// The number of 8-byte doorbells.
    pub plain_doorbells: u64,
    /// The number of send WQEs that succeeded or failed. Flushed ones do not count.
    pub wqes: u64,
    /// The number of CQEs written, errors included.
    pub cqes: u64,
    /// The number of error CQEs written, flushes included.
    pub error_cqes: u64,
    /// The number of CQEs that carried their data (scatter-to-CQE).
    pub scattered_cqes: u64,
    /// The number of CQEs that were in a compressed run.
    pub compressed_cqes: u64,
    /// The number of completion events raised.
    pub cq_events: u64,
    /// The number of raw Ethernet frames sent. Each segment of a TSO counts.
    pub frames: u64,
    /// The number of messages that matched a tag.
    pub tag_matches: u64,
    /// The number of matches that were a rendezvous whose data the NIC read itself.
    pub rendezvous_reads: u64,
    /// The number of RC and DC requests that found no receive posted.
    pub rnr_naks: u64,
    /// The number of messages and acknowledgements that never arrived, for whatever reason.
    pub dropped: u64,
    /// The verbs objects that exist now.
    pub objects: Objects,
}

/// The number of live verbs objects of each kind, over all processes. With none it equals
/// `Objects::default()`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Objects {
    /// The open device contexts (`ibv_context`).
    pub contexts: usize,
    /// The protection domains (`ibv_pd`). A parent domain exists only in the library, and does not
    /// count.
    pub pds: usize,
    /// The memory regions (`ibv_mr`).
    pub mrs: usize,
    /// The memory regions that allow relaxed ordering.
    pub relaxed_mrs: usize,
    /// The memory windows (`ibv_mw`).
    pub mws: usize,
    /// The indirect mkeys (`mlx5dv_mkey`).
    pub mkeys: usize,
    /// The flow-steering rules (`ibv_flow`).
    pub flows: usize,
    /// The completion queues (`ibv_cq`).
    pub cqs: usize,
    /// The queue pairs (`ibv_qp`), DC targets included.
    pub qps: usize,
    /// The receive work queues (`ibv_wq`), for RSS.
    pub wqs: usize,
    /// The indirection tables of receive work queues (`ibv_rwq_ind_table`).
    pub rwq_ind_tables: usize,
    /// The handles to XRC domains (`ibv_xrcd`).
    pub xrcds: usize,
    /// The QPs in multicast groups, counted once for each group.
    pub multicast_attachments: usize,
    /// The shared receive queues (`ibv_srq`).
    pub srqs: usize,
    /// The address handles (`ibv_ah`). libmlx5 tells the kernel of these on RoCE only.
    pub ahs: usize,
    /// The completion channels (`ibv_comp_channel`).
    pub channels: usize,
    /// The UAR pages that contexts have mapped. libmlx5 keeps them until their context closes.
    pub uars: usize,
    /// Memory pinned by regions and queues, in whole pages.
    pub locked_bytes: u64,
}
