//! What each case of the engines sends and receives, and which steps are measured.

use mlx5_hwdefs::Transport;

use super::super::{BATCH, ROUND};
use super::{HEADER_BYTES, Header, MAX_INLINE, Step};

/// With its GRH it fits a buffer, and it fits RoCE's usual MTU.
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
const RECEIVES: Case = Case { traffic: Traffic::Receives, measures: &[Step::Receive], ..SRQ };

pub(crate) const CASES: &[Case] = &[
    UD,
    Case { name: "rpc_ud1", batch: 1, ..UD },
    SRQ,
    Case { name: "rpc_srq1", batch: 1, ..SRQ },
    Case { name: "inline_varied", lengths: Lengths::Inline, ..SENDS },
    Case {
        name: "unsignalled",
        lengths: Lengths::Pointer,
        measures: &[Step::Send, Step::Reap],
        ..SENDS
    },
    Case { name: "srq_refill", measures: &[Step::Refill], ..RECEIVES },
    Case { name: "srq_poll", ..RECEIVES },
    Case { name: "srq_poll_cold", is_cold: true, ..RECEIVES },
    Case {
        name: "poll_single",
        lengths: Lengths::Inline,
        measures: &[Step::Reap],
        batch: 1,
        signal_every: 1,
        ..SENDS
    },
    Case {
        name: "poll_mixed",
        traffic: Traffic::Mixed,
        measures: &[Step::Poll],
        signal_every: 1,
        ..UD
    },
];

impl Case {
    /// The header of the `nth` message. The lengths do not repeat, so no branch predictor learns them.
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
