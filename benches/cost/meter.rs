//! Timing. Paths take short turns, so that a noisy spell on the machine hits all alike.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::{ROUND, Result};

/// Enough to pass the end of every ring, and to average out the clock's steps.
pub(super) const ROUNDS_IN_TURN: u32 = 32;

/// One path's queues for one case.
pub(super) trait Contender {
    /// Handles [`ROUND`] messages, and passes the parts that count to the meter.
    fn round(&mut self, meter: &mut Meter) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(super) enum Meter {
    /// The round is not measured, and should check all that it can.
    Checking,
    Warming,
    Timing {
        total: Duration,
        readings: u32,
    },
    Counting {
        calls: u32,
    },
}

impl Meter {
    pub(super) fn is_checking(&self) -> bool {
        matches!(self, Self::Checking)
    }

    pub(super) fn run(&mut self, counts: bool, work: &mut dyn FnMut()) {
        match self {
            Self::Timing { total, readings } if counts => {
                *total += timed(work);
                *readings += 1;
            }
            Self::Counting { calls } if counts => {
                super::callgrind::counted(work);
                *calls += 1;
            }
            _ => work(),
        }
    }

    /// Runs one turn, after a round that is checked and one that warms the caches again.
    pub(super) fn turn(mut self, contender: &mut dyn Contender) -> Result<Self> {
        contender.round(&mut Self::Checking)?;
        contender.round(&mut Self::Warming)?;
        (0..ROUNDS_IN_TURN).try_for_each(|_| contender.round(&mut self))?;
        Ok(self)
    }
}

#[inline(never)]
fn timed(work: &mut dyn FnMut()) -> Duration {
    let start = Instant::now();
    black_box(work)();
    start.elapsed()
}

/// The nanoseconds for each message in every turn of each contender, less those of the clock.
pub(super) fn time(
    contenders: &mut [(&str, Box<dyn Contender>)],
    duration: Duration,
) -> Result<Vec<Vec<f64>>> {
    let (mut turns, mut clock) = (vec![Vec::new(); contenders.len()], Duration::MAX);
    let start = Instant::now();
    loop {
        for ((path, contender), turns) in contenders.iter_mut().zip(&mut turns) {
            let meter = Meter::Timing { total: Duration::ZERO, readings: 0 };
            let turn = meter.turn(&mut **contender).map_err(|error| format!("{path}: {error}"))?;
            if let Meter::Timing { total, readings } = turn {
                turns.push((total, readings));
            }
            clock = clock.min((0..ROUNDS_IN_TURN).map(|_| timed(&mut || ())).sum());
        }
        if start.elapsed() >= duration {
            break;
        }
    }
    let per_message = |&(total, readings): &(Duration, u32)| {
        let work = total.saturating_sub(clock * readings / ROUNDS_IN_TURN);
        work.as_nanos() as f64 / f64::from(ROUNDS_IN_TURN) / ROUND as f64
    };
    Ok(turns.iter().map(|turns| turns.iter().map(per_message).collect()).collect())
}

/// The fastest of at least one turn, the median and the 99th percentile.
pub(super) fn percentiles(mut turns: Vec<f64>) -> [f64; 3] {
    turns.sort_by(f64::total_cmp);
    [0, 50, 99].map(|percent| turns[(turns.len() * percent).div_ceil(100).saturating_sub(1)])
}
