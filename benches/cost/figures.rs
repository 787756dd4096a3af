//! What a run gives, and what each case is set against.

use serde::{Deserialize, Serialize};

use super::Device;
use super::bookkeeping::Bookkeeping;

/// Of the JSON. It rises when a key goes or changes its meaning, and not when one is added.
pub(super) const VERSION: u32 = 1;

/// One line of `--json`: the cost of one message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Figure {
    pub(super) version: u32,
    pub(super) case: String,
    pub(super) path: String,
    /// In the fastest turn.
    pub(super) ns: f64,
    /// Of all turns. JSON from before these keys lacks them.
    pub(super) ns_median: Option<f64>,
    pub(super) ns_p99: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) instructions: Option<f64>,
    /// Of the QP that `post_ring` uses.
    #[serde(flatten)]
    pub(super) bookkeeping: Option<Bookkeeping>,
    pub(super) device: Device,
    pub(super) cpu: String,
    pub(super) software: String,
}

/// The figures of one case.
pub(super) struct Row<'a> {
    pub(super) case: &'a str,
    all: &'a [Figure],
}

pub(super) fn rows(all: &[Figure]) -> impl Iterator<Item = Row<'_>> {
    all.chunk_by(|a, b| a.case == b.case).map(|figures| Row { case: &figures[0].case, all })
}

impl<'a> Row<'a> {
    fn of(&self, case: &'a str) -> Self {
        Self { case, ..*self }
    }

    pub(super) fn path(&self, path: &str) -> Option<&'a Figure> {
        self.all.iter().find(|figure| figure.case == self.case && figure.path == path)
    }

    pub(super) fn ours(&self) -> Option<&'a Figure> {
        self.path("direct")
    }

    /// The faster of libmlx5's interfaces, or UCX. Only we can poll compressed CQEs, so the rival
    /// of those is our plain ones.
    pub(super) fn rival(&self) -> Option<&'a Figure> {
        if self.case == "poll_compressed" {
            return self.of("poll_receive").ours();
        }
        let rivals = ["post_send", "wr", "ucx"].into_iter().filter_map(|path| self.path(path));
        rivals.min_by(|a, b| a.ns.total_cmp(&b.ns))
    }

    pub(super) fn speedup(&self) -> Option<f64> {
        Some(self.rival()?.ns / self.ours()?.ns)
    }
}
