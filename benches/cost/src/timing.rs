//! Timing. The paths take short samples in turn, so that noise on the machine hits all alike.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mlx5_bench_loops::ROUND;
use mlx5_bench_loops::meter::{Instrument, Meter, Rig};

/// The rounds in a sample: enough to pass the end of every ring, and to average out the clock's steps.
const ROUNDS: u32 = 32;
pub(crate) const MESSAGES_IN_SAMPLE: f64 = ROUNDS as f64 * ROUND as f64;

/// Measures one sample, after a round that is checked and one that warms the caches again.
pub(crate) fn sample(rig: &mut dyn Rig, instrument: Instrument) -> Result<Meter> {
    rig.round(&mut Meter { is_checking: true, ..Meter::default() })?;
    rig.round(&mut Meter::default())?;
    let mut meter = Meter { instrument: Some(instrument), ..Meter::default() };
    (0..ROUNDS).try_for_each(|_| rig.round(&mut meter))?;
    Ok(meter)
}

#[inline(never)]
fn timed(step: &mut dyn FnMut()) -> Duration {
    let start = Instant::now();
    black_box(step)();
    start.elapsed()
}

/// Samples each path's rig at least once. Returns each sample's path, and its nanoseconds for one
/// message, less those of the clock.
pub(crate) fn time<'a>(
    rigs: &mut [(&'a str, Box<dyn Rig>)],
    duration: Duration,
) -> Result<Vec<(&'a str, f64)>> {
    let (start, mut samples, mut clock) = (Instant::now(), Vec::new(), Duration::MAX);
    loop {
        for (path, rig) in &mut *rigs {
            samples.push((*path, sample(&mut **rig, timed).context(path.to_string())?));
            clock = clock.min((0..ROUNDS).map(|_| timed(&mut || ())).sum());
        }
        if start.elapsed() >= duration {
            break;
        }
    }
    let ns = |meter: Meter| meter.total.saturating_sub(clock * meter.calls / ROUNDS).as_nanos();
    Ok(samples.into_iter().map(|(path, it)| (path, ns(it) as f64 / MESSAGES_IN_SAMPLE)).collect())
}

/// The fastest of at least one sample, the median and the 99th percentile.
pub(crate) fn percentiles(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [0, 50, 99].map(|percent| samples[(samples.len() * percent).div_ceil(100).saturating_sub(1)])
}
