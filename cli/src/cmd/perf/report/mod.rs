//! What a test leaves behind: the table, the JSON and the plot.

mod file;
mod json;
mod plot;
mod table;

use anyhow::{Result, ensure};
use mlx5_direct::{Backend, LinkLayer};

use self::file::WholeFile;
pub(super) use self::table::Table;
use super::args::{OutputFlags, name};
use super::figures::{Row, Unit};
use super::plan::{Plan, Verb};
use super::queues::Settings;

const EMULATED: &str = "Emulated device: these figures time a software model, not a card.";

/// One connection's results.
pub(super) struct Run {
    pub(super) device: String,
    pub(super) backend: Backend,
    pub(super) path: String,
    pub(super) peer: String,
    pub(super) settings: Settings,
    pub(super) rows: Vec<Row>,
}

impl Run {
    fn link_type(&self) -> &'static str {
        if self.settings.link_layer == LinkLayer::Ethernet { "Ethernet" } else { "IB" }
    }
}

/// The test's name in perftest, as words.
fn title(plan: &Plan) -> Vec<String> {
    let mut words = match plan.verb {
        Verb::Send => vec!["Send".into()],
        Verb::Write => vec!["RDMA_Write".into()],
        Verb::Read => vec!["RDMA_Read".into()],
        Verb::Atomic(operation) => vec!["Atomic".into(), name(operation)],
    };
    let traits = [
        (plan.args.run.bidirectional, "Bidirectional"),
        (plan.post_list > 1, "Post"),
        (plan.post_list > 1, "List"),
        (true, if plan.is_latency { "Latency" } else { "BW" }),
        (true, "Test"),
    ];
    words.extend(traits.into_iter().filter(|&(has, _)| has).map(|(_, word)| word.into()));
    words
}

/// The files that were asked for.
pub(super) struct Files {
    json: Option<WholeFile>,
    plot: Option<WholeFile>,
}

impl Files {
    /// Fails now if one cannot be written, rather than after the run.
    pub(super) fn prepare(flags: &OutputFlags) -> Result<Self> {
        let [json, plot] =
            [flags.json_file(), flags.plot.clone()].map(|path| path.map(WholeFile::prepare));
        let (json, plot) = (json.transpose()?, plot.transpose()?);
        let clash = json.iter().zip(&plot).any(|(json, plot)| plot.would_replace(json));
        ensure!(!clash, "the plot would replace the JSON: give --plot another name");
        Ok(Self { json, plot })
    }

    /// A server without figures writes no file, since its client may have been given the same name.
    pub(super) fn write(self, plan: &Plan, unit: Unit, runs: &[Run]) -> Result<()> {
        let json = format!("{:#}", json::report(plan, unit, runs));
        let has_figures = runs.iter().all(|run| !run.rows.is_empty());
        if let Some(file) = self.json.filter(|_| has_figures) {
            file.write(&format!("{json}\n"))?;
        }
        if let Some(file) = self.plot.filter(|_| has_figures) {
            file.write(&plot::draw(plan, unit, runs)?)?;
        }
        if plan.args.output.json {
            say!("{json}")?;
        }
        Ok(())
    }
}
