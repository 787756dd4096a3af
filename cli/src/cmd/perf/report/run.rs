//! The results of one connection, and how perftest names their test and settings.

use anyhow::{Result, ensure};
use mlx5_direct::LinkLayer;
use serde_json::Value;

use crate::cmd::perf::args::name;
use crate::cmd::perf::plan::{Plan, Verb};
use crate::cmd::perf::queues::Settings;
use crate::cmd::perf::stats::{Row, Stats};

pub(super) const EMULATED: &str =
    "Emulated device: these figures time a software model, not a card.";

pub(in super::super) struct Run {
    pub(crate) settings: Settings,
    /// The peer's program and version.
    pub(crate) peer: String,
    pub(crate) rows: Vec<Row>,
}

impl Run {
    /// Applies `--limit_bw` and `--limit_msgrate`. As in perftest, one size that passes is enough.
    pub(crate) fn check_limits(&self, plan: &Plan) -> Result<()> {
        let figures = self.rows.iter().filter_map(|row| match row.stats {
            Stats::Bandwidth { average, mpps, .. } => Some([average, mpps]),
            _ => None,
        });
        let Some(best) = figures.reduce(|a, b| [a[0].max(b[0]), a[1].max(b[1])]) else {
            return Ok(());
        };
        let limits = [
            ("bandwidth", plan.unit.name(), "--limit_bw", plan.args.output.limit_bw),
            ("message rate", "Mpps", "--limit_msgrate", plan.args.output.limit_msgrate),
        ];
        for (best, (what, unit, flag, limit)) in best.into_iter().zip(limits) {
            let limit = limit.unwrap_or_default();
            ensure!(best >= limit, "the {what} of {best:.6} {unit} is below {flag} {limit}");
        }
        Ok(())
    }

    /// Returns each setting that applies to the test: its label, its value, and its suffix in text.
    pub(super) fn labelled(&self, plan: &Plan) -> impl Iterator<Item = (&str, Value, &str)> {
        let Settings { mtu, reads, max_inline, rx_depth, link_layer, gid_index, .. } =
            self.settings;
        let shared = if plan.args.queues.use_srq { ", shared" } else { "" };
        let link_type = if link_layer == LinkLayer::Ethernet { "Ethernet" } else { "IB" };
        let all = [
            (true, ("Number of qps", plan.qps.into(), "")),
            (true, ("Connection type", name(plan.args.run.connection).into(), "")),
            (plan.posts(), ("TX depth", plan.tx_depth.into(), "")),
            (plan.receives(), ("RX depth", rx_depth.into(), shared)),
            (plan.post_list > 1, ("Post List", plan.post_list.into(), "")),
            (!plan.is_latency, ("CQ Moderation", plan.cq_mod.into(), "")),
            (plan.args.path.rdma_cm, ("rdma_cm QPs", "ON".into(), "")),
            (true, ("Mtu", mtu.bytes().into(), "[B]")),
            (true, ("Link type", link_type.into(), "")),
            (gid_index.is_some(), ("GID index", gid_index.into(), "")),
            (!plan.verb.fetches(), ("Max inline data", max_inline.into(), "[B]")),
            (plan.verb.fetches(), ("Outstand reads", reads.into(), "")),
        ];
        all.into_iter().filter_map(|(applies, setting)| applies.then_some(setting))
    }
}

pub(super) fn title(plan: &Plan) -> String {
    let verb = match plan.verb {
        Verb::Send => "Send".into(),
        Verb::Write => "RDMA_Write".into(),
        Verb::Read => "RDMA_Read".into(),
        Verb::Atomic(operation) => format!("Atomic {}", name(operation)),
    };
    let bidirectional = if plan.args.run.bidirectional { " Bidirectional" } else { "" };
    let list = if plan.post_list > 1 { " Post List" } else { "" };
    format!("{verb}{bidirectional}{list} {} Test", if plan.is_latency { "Latency" } else { "BW" })
}
