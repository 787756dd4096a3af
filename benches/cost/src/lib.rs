//! The CPU cost of posting and polling: the driver beside libmlx5, UCX and unchecked C.
//!
//! docs/reference/performance.md has the method. A *case* is a workload, and a *path* is one way
//! to do it.
//! The driver's side of the cases is in `benches/loops`, `engine/rust.rs` and `transport.rs`.

// The instruments.
mod callgrind;
mod device;
mod library;
mod preload;
mod timing;

// The rigs.
mod bookkeeping;
mod c_queues;
mod engine;
mod transport;
mod ucx;

// The run and its results.
mod budgets;
mod chart;
mod report;
mod suite;

#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use device::Device;
use suite::Suite;

/// What the benchmark sets before it loads libmlx5 and UCX.
pub const ENVIRONMENT: [(&str, &str); 12] = [
    // libmlx5's fastest settings, and CQEs that are all alike.
    ("MLX5_SINGLE_THREADED", "1"),
    ("MLX5_CQE_SIZE", "64"),
    ("MLX5_SCATTER_TO_CQE", "0"),
    // UCX must leave the rest of the process alone, and not resend while the device is paused.
    ("UCX_MEM_EVENTS", "n"),
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_LOG_FILE", "stderr"),
    ("UCX_UD_TIMER_TICK", "60s"),
    // A copy costs it less than a registration at these sizes, and it need not watch its peers.
    ("UCX_ZCOPY_THRESH", "inf"),
    ("UCX_RNDV_THRESH", "inf"),
    ("UCX_KEEPALIVE_INTERVAL", "inf"),
    // The host may have no route to an emulated port's address. Older releases lack the setting.
    ("UCX_IB_ROCE_REACHABILITY_MODE", "all"),
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
];

/// Measures the CPU cost of posting and polling.
#[derive(clap::Parser)]
#[command(bin_name = "cargo bench --bench cost --")]
pub struct Options {
    /// A case's name, or a part of several
    #[arg(value_name = "CASE")]
    filters: Vec<String>,
    /// Print one object a line, instead of tables
    #[arg(long)]
    json: bool,
    /// Count instructions too, with callgrind
    #[arg(long)]
    instructions: bool,
    /// Time each case for this long
    #[arg(long, value_name = "N", default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Use the emulator even if there is a card
    #[arg(long)]
    emulated: bool,
    /// Draw the times as a chart too
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
    /// Fail if a case takes over 5% more instructions than budgets.txt says
    #[arg(long, conflicts_with_all = ["filters", "write_budgets"])]
    check_budgets: bool,
    /// Rewrite budgets.txt
    #[arg(long, conflicts_with = "filters")]
    write_budgets: bool,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl Options {
    /// Runs the benchmark, and returns its output.
    pub fn run(&self) -> Result<String> {
        let is_budgets = self.check_budgets || self.write_budgets;
        preload::load()?;
        let device = Device::choose(!self.emulated && !is_budgets)?;
        let suite = || Suite::new(device, &self.filters, is_budgets);
        if callgrind::is_counting() {
            return suite()?.count().map(|()| String::new());
        } else if self.check_budgets {
            return budgets::check(&callgrind::run()?);
        } else if self.write_budgets {
            return budgets::write(&callgrind::run()?);
        }
        let suite = suite()?;
        let counts = if self.instructions { callgrind::run()? } else { Vec::new() };
        let report = suite.time(self.seconds, &counts)?;
        self.chart.iter().try_for_each(|file| chart::draw(&report, file))?;
        if self.json { report.json() } else { Ok(report.tables()) }
    }
}
