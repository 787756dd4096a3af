//! A test's output: the table, the JSON and the plot.

mod file;
mod run;

mod plot;
mod table;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use self::file::AtomicFile;
pub(super) use self::run::Run;
pub(super) use self::table::Table;
use super::args::OutputFlags;
use super::plan::Plan;
use crate::common::output::Json;

const JSON_FORMAT: u32 = 1;

/// The files that were asked for.
pub(super) struct Files {
    json: Option<AtomicFile>,
    plot: Option<AtomicFile>,
}

impl Files {
    /// Fails before the run if a file cannot be written.
    pub(super) fn prepare(flags: &OutputFlags) -> Result<Self> {
        let [json, plot] =
            [flags.json_file(), flags.plot.clone()].map(|path| path.map(AtomicFile::prepare));
        let (json, plot) = (json.transpose()?, plot.transpose()?);
        let clash = json.iter().zip(&plot).any(|(json, plot)| plot.would_replace(json));
        ensure!(!clash, "the plot would replace the JSON: give --plot another name");
        Ok(Self { json, plot })
    }

    /// A server without figures writes no file, since its client may have been given the same name.
    pub(super) fn write(self, plan: &Plan, runs: &[Run]) -> Result<()> {
        let json = format!("{:#}", to_json(plan, runs)?);
        let has_figures = runs.iter().all(|run| !run.rows.is_empty());
        if let Some(file) = self.json.filter(|_| has_figures) {
            file.write(&format!("{json}\n"))?;
        }
        if let Some(file) = self.plot.filter(|_| has_figures) {
            file.write(&plot::draw(plan, runs)?)?;
        }
        if plan.args.output.json {
            say!("{json}")?;
        }
        Ok(())
    }
}

/// Returns perftest's JSON, with every size and run added.
fn to_json(plan: &Plan, runs: &[Run]) -> Result<Value> {
    let mut test_info = json!({
        "test": run::title(plan).replace(' ', "_"),
        "Device": runs[0].settings.device,
        "Dual_port": "OFF",
        "Transport_type": "IB",
        "Using_SRQ": if plan.args.queues.use_srq { "ON" } else { "OFF" },
        "rdma_cm_QPs": if plan.args.path.rdma_cm { "ON" } else { "OFF" },
        "Data_ex_method": if plan.args.path.exchanges_by_cm() { "rdma_cm" } else { "Ethernet" },
    });
    for (label, value, _) in runs[0].labelled(plan) {
        test_info[label.replace(' ', "_")] = value;
    }
    if plan.recv_post_list > 1 {
        test_info["Recv_Post_List"] = plan.recv_post_list.into();
    }
    let each = runs.iter().map(|Run { settings, peer, rows }| {
        json!({ "backend": settings.backend.to_string(), "peer": peer, "results": rows })
    });
    let report = json!({
        "unit": if plan.is_latency { plan.time_unit.0 } else { plan.unit.name() },
        "test_info": test_info,
        "results": runs[0].rows.last(),
        "runs": Value::from_iter(each),
    });
    Ok(serde_json::to_value(Json::new(JSON_FORMAT, report))?)
}
