//! What each case of the engines sends and receives, and which steps are measured.

use mlx5_bench_loops::{BATCH, ROUND};
use mlx5_hwdefs::Transport;

use super::{HEADER_BYTES, Header, MAX_INLINE, Step};

/// The longest message fits RoCE's usual MTU, and with its GRH fits a buffer.
const MAX_LEN: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Traffic {
    /// Each request that arrives gets a response with the same header.
    Rpc,
    Sends,
    Receives,
    /// A send and a receive in turn, on one CQ.
    Mixed,
}

#[derive(Clone, Copy)]
enum Lengths {
    Inline,
    Pointer,
    /// Half of each kind, in no order.
    Either,
}

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    /// UD, or RC with an SRQ.
    pub(super) transport: Transport,
    pub(super) traffic: Traffic,
    pub(super) measures: &'static [Step],
    lengths: Lengths,
    /// The messages to a doorbell, to a poll and to a refill.
    pub(super) batch: usize,
    /// The sends to a CQE: a power of two.
    pub(crate) signal_every: usize,
    /// Whether the CQEs are flushed from the cache before they are polled.
    pub(super) is_cold: bool,
}

const SRQ: Case = Case {
    name: "rpc_srq16",
    transport: Transport::Rc,
    traffic: Traffic::Rpc,
    measures: &[Step::Serve],
    lengths: Lengths::Either,
    batch: BATCH,
    signal_every: ROUND,
    is_cold: false,
};
const UD: Case = Case { name: "rpc_ud16", transport: Transport::Ud, ..SRQ };
const SENDS: Case = Case { traffic: Traffic::Sends, measures: &[Step::Send], ..SRQ };
const INLINE: Case = Case { lengths: Lengths::Inline, ..SENDS };
const POINTERS: Case = Case { lengths: Lengths::Pointer, ..SENDS };
const MIXED: Case = Case { traffic: Traffic::Mixed, signal_every: 1, ..UD };
const RECEIVES: Case = Case { traffic: Traffic::Receives, measures: &[Step::Receive], ..SRQ };

pub(crate) const CASES: [Case; 11] = [
    UD,
    Case { name: "rpc_ud1", batch: 1, ..UD },
    SRQ,
    Case { name: "rpc_srq1", batch: 1, ..SRQ },
    Case { name: "inline_varied", ..INLINE },
    Case { name: "unsignalled", measures: &[Step::Send, Step::Reap], ..POINTERS },
    Case { name: "srq_refill", measures: &[Step::Refill], ..RECEIVES },
    Case { name: "srq_poll", ..RECEIVES },
    Case { name: "srq_poll_cold", is_cold: true, ..RECEIVES },
    Case { name: "poll_single", measures: &[Step::Reap], batch: 1, signal_every: 1, ..INLINE },
    Case { name: "poll_mixed", measures: &[Step::Poll], ..MIXED },
];

impl Case {
    /// The header of the `nth` message. The lengths do not repeat, so no branch predictor learns them.
    /// The budgets depend on the sequence, so it does not come from a crate.
    pub(super) fn header(&self, nth: u64) -> Header {
        let mix = |x: u64| (x ^ x >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let random = (mix(mix(nth + 1)) >> 32) as usize;
        let is_inline = match self.lengths {
            Lengths::Inline => true,
            Lengths::Pointer => false,
            Lengths::Either => random >> 31 == 0,
        };
        let (least, most) =
            if is_inline { (HEADER_BYTES, MAX_INLINE) } else { (MAX_INLINE + 1, MAX_LEN) };
        Header { id: nth as u32, len: (least + random % (most - least + 1)) as u32 }
    }
}
