//! How a round of messages is run and measured.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// How long a running device may take over a round.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// One path's queues for one case.
pub trait Rig {
    /// Handles a round of messages, and runs each step through the meter.
    fn round(&mut self, meter: &mut Meter) -> Result<()>;
}

/// Runs a step under a clock, an instruction counter or a tracer. Only a clock returns a duration.
pub type Instrument = fn(&mut dyn FnMut()) -> Duration;

#[derive(Clone, Copy, Default)]
pub struct Meter {
    pub instrument: Option<Instrument>,
    /// Whether the rig decodes every WQE, and compares it with the case.
    pub is_checking: bool,
    pub total: Duration,
    /// The calls of the instrument.
    pub calls: u32,
}

impl Meter {
    pub fn run(&mut self, is_measured: bool, step: &mut dyn FnMut()) {
        let Some(instrument) = self.instrument.filter(|_| is_measured) else { return step() };
        self.total += instrument(step);
        self.calls += 1;
    }
}

pub fn wait_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        ensure!(start.elapsed() < TIMEOUT, "a round did not complete in {TIMEOUT:?}");
        std::thread::yield_now();
    }
    Ok(())
}
