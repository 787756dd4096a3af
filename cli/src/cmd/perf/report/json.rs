//! perftest's JSON, with every size and run added.

use serde_json::{Value, json};

use super::{Run, title};
use crate::cmd::perf::args::name;
use crate::cmd::perf::figures::{Row, Unit};
use crate::cmd::perf::plan::Plan;

/// Goes up when a key is removed or changes its meaning.
const FORMAT: u32 = 1;

pub(super) fn report(plan: &Plan, unit: Unit, runs: &[Run]) -> Value {
    let every_size = |run: &Run| {
        let results: Vec<_> = run.rows.iter().map(|row| results(row, unit)).collect();
        json!({ "backend": run.backend.to_string(), "peer": run.peer, "results": results })
    };
    json!({
        "format": FORMAT,
        "emulated": mlx5_emulator::is_emulated(),
        "unit": if plan.is_latency { "usec" } else { unit.name() },
        "test_info": test_info(plan, &runs[0]),
        "results": runs[0].rows.last().map(|row| results(row, unit)),
        "runs": runs.iter().map(every_size).collect::<Vec<_>>(),
    })
}

fn test_info(plan: &Plan, run: &Run) -> Value {
    let (settings, fetches) = (run.settings, plan.verb.fetches());
    let mut info = json!({
        "test": title(plan).join("_"),
        "Device": run.device,
        "Dual_port": "OFF",
        "Number_of_qps": plan.qps,
        "Transport_type": "IB",
        "Connection_type": name(plan.args.run.connection),
        "Using_SRQ": if plan.args.queues.use_srq { "ON" } else { "OFF" },
        "Mtu": settings.mtu.bytes(),
        "Link_type": run.link_type(),
        "rdma_cm_QPs": "OFF",
        "Data_ex_method": "Ethernet",
    });
    for (key, applies, value) in [
        ("TX_depth", plan.posts(), plan.tx_depth),
        ("RX_depth", plan.receives(), settings.rx_depth),
        ("Post_List", plan.post_list > 1, plan.post_list),
        ("Recv_Post_List", plan.recv_post_list > 1, plan.recv_post_list),
        ("CQ_Moderation", !plan.is_latency, plan.cq_mod),
        ("GID_index", settings.gid_index.is_some(), settings.gid_index.unwrap_or(0).into()),
        ("Max_inline_data", !fetches, settings.max_inline),
        ("Outstand_reads", fetches, settings.reads.into()),
    ] {
        if applies {
            info[key] = value.into();
        }
    }
    info
}

fn results(row: &Row, unit: Unit) -> Value {
    match row {
        Row::Bandwidth(row) => json!({
            "MsgSize": row.size,
            "n_iterations": row.iterations,
            "BW_peak": unit.of(row.peak, row.size),
            "BW_average": unit.of(row.rate, row.size),
            "MsgRate": row.rate / 1e6,
        }),
        Row::Latency(row) => json!({
            "MsgSize": row.size,
            "n_iterations": row.iterations,
            "t_min": row.min,
            "t_max": row.max,
            "t_typical": row.typical,
            "t_avg": row.average,
            "t_stdev": row.deviation,
            "percentile_99": row.p99,
            "percentile_99.9": row.p99_9,
        }),
        Row::TimedLatency(row) => json!({
            "MsgSize": row.size,
            "n_iterations": row.iterations,
            "t_avg": row.average,
            "tps_average": row.rate,
        }),
    }
}
