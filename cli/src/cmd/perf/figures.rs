//! The results of one size, and the arithmetic behind them.

use std::time::Instant;

use anyhow::{Result, ensure};

/// The slowest samples that the statistics leave out, as perftest's do.
const TAIL: usize = 2;
/// The points of a distribution for each factor of ten in its tail.
const POINTS_PER_NINE: f64 = 50.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Mebibytes,
    Gigabits,
}

impl Unit {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Mebibytes => "MiB/sec",
            Self::Gigabits => "Gb/sec",
        }
    }

    /// The bandwidth of `rate` messages a second.
    pub(super) fn of(self, rate: f64, size: usize) -> f64 {
        let bytes = match self {
            Self::Mebibytes => f64::from(1 << 20),
            Self::Gigabits => 1e9 / 8.0,
        };
        rate * size as f64 / bytes
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bandwidth {
    pub(super) size: usize,
    pub(super) iterations: u64,
    /// Messages a second. The peak is 0 if it was not sought.
    pub(super) rate: f64,
    pub(super) peak: f64,
}

impl Bandwidth {
    /// Makes sure that what a peer has reported can be shown.
    pub(super) fn checked(self) -> Result<Self> {
        let is_sound = [self.rate, self.peak].iter().all(|rate| (0.0..1e15).contains(rate));
        let is_size = u32::try_from(self.size).is_ok_and(|size| size > 0);
        ensure!(is_sound && is_size, "the peer's report makes no sense: see what it printed");
        Ok(self)
    }

    /// Both directions together.
    pub(super) fn plus(self, other: Self) -> Self {
        Self { rate: self.rate + other.rate, peak: self.peak + other.peak, ..self }
    }
}

/// The requests that had been posted and had completed at some time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    pub(super) time: Instant,
    pub(super) posted: u64,
    pub(super) completed: u64,
}

/// The highest rate, between any two marks, of requests that were both posted and completed there.
///
/// Each pass finds the pair that most exceeds the best rate so far (Dinkelbach's method), so a few
/// passes do the work of comparing all pairs.
pub(super) fn peak(marks: &[Mark]) -> f64 {
    let [start, later @ ..] = marks else { return 0.0 };
    let (origin, mut best) = (start.time, 0.0);
    loop {
        let lead =
            |count: u64, mark: &Mark| count as f64 - best * (mark.time - origin).as_secs_f64();
        let (mut first, mut widest, mut rate) = (start, 0.0, best);
        for mark in later {
            let excess = lead(mark.completed, mark) - lead(first.posted, first);
            if excess > widest && mark.time > first.time {
                let messages = mark.completed.saturating_sub(first.posted);
                (widest, rate) = (excess, messages as f64 / (mark.time - first.time).as_secs_f64());
            }
            if lead(mark.posted, mark) < lead(first.posted, first) {
                first = mark;
            }
        }
        if rate <= best {
            return best;
        }
        best = rate;
    }
}

/// Times in microseconds.
#[derive(Clone, Debug)]
pub(super) struct Latency {
    pub(super) size: usize,
    pub(super) iterations: u64,
    pub(super) min: f64,
    pub(super) max: f64,
    pub(super) typical: f64,
    pub(super) average: f64,
    pub(super) deviation: f64,
    pub(super) p99: f64,
    pub(super) p99_9: f64,
    /// Pairs of a percentile, as its number of nines, and its time.
    pub(super) distribution: Vec<(f64, f64)>,
}

impl Latency {
    /// From sorted samples, of which `micros` gives the time. There must be more than the tail.
    pub(super) fn new(size: usize, sorted: &[u64], micros: impl Fn(u64) -> f64) -> Self {
        let kept = &sorted[..sorted.len() - TAIL];
        let (count, at) = (kept.len() as f64, |index: usize| micros(kept[index]));
        let percentile =
            |share: f64| at(((share * count).ceil() as usize).clamp(1, kept.len()) - 1);
        let mean = |of: &dyn Fn(f64) -> f64| {
            kept.iter().map(|&time| of(micros(time))).sum::<f64>() / count
        };
        let average = mean(&|time| time);
        let nines = (0..=(count.log10() * POINTS_PER_NINE).ceil() as u32)
            .map(|point| f64::from(point) / POINTS_PER_NINE);
        Self {
            size,
            iterations: sorted.len() as u64 + 1,
            min: at(0),
            max: at(kept.len() - 1),
            typical: f64::midpoint(at((kept.len() - 1) / 2), at(kept.len() / 2)),
            average,
            deviation: mean(&|time| (time - average).powi(2)).sqrt(),
            p99: percentile(0.99),
            p99_9: percentile(0.999),
            distribution: nines
                .map(|nines| (nines, percentile(1.0 - 0.1_f64.powf(nines))))
                .collect(),
        }
    }
}

/// A latency test under `-D`, which keeps no samples.
#[derive(Clone, Copy, Debug)]
pub(super) struct TimedLatency {
    pub(super) size: usize,
    pub(super) iterations: u64,
    pub(super) average: f64,
    /// Round trips a second.
    pub(super) rate: f64,
}

#[derive(Clone, Debug)]
pub(super) enum Row {
    Bandwidth(Bandwidth),
    Latency(Latency),
    TimedLatency(TimedLatency),
}

impl Row {
    pub(super) fn size(&self) -> usize {
        match *self {
            Self::Bandwidth(Bandwidth { size, .. })
            | Self::Latency(Latency { size, .. })
            | Self::TimedLatency(TimedLatency { size, .. }) => size,
        }
    }

    /// The one figure by which runs are compared and drawn, after the name of its column.
    pub(super) fn headline(&self, unit: Unit) -> (String, f64) {
        match self {
            Self::Bandwidth(row) => {
                (format!("BW average[{}]", unit.name()), unit.of(row.rate, row.size))
            }
            Self::Latency(row) => ("t_typical[usec]".into(), row.typical),
            Self::TimedLatency(row) => ("t_avg[usec]".into(), row.average),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn statistics_leave_out_the_two_slowest() {
        let samples: Vec<u64> = (1..=1000).chain([1 << 40, 1 << 41]).collect();
        let row = Latency::new(2, &samples, |time| time as f64 / 2.0);
        let figures = [row.min, row.max, row.typical, row.average, row.p99, row.p99_9];
        assert_eq!((row.iterations, figures), (1003, [0.5, 500.0, 250.25, 250.25, 495.0, 499.5]));
        assert!((row.deviation - 144.337).abs() < 0.001, "{row:?}");
        assert_eq!([0, 50].map(|point| row.distribution[point]), [(0.0, 0.5), (1.0, 450.0)]);
    }

    #[test]
    fn the_peak_is_that_of_the_best_pair() {
        let mut random = crate::common::pattern::words(1);
        for len in 1..100 {
            let mut marks = vec![Mark { time: Instant::now(), posted: 0, completed: 0 }];
            for index in 1..len {
                let Mark { time, posted, completed } = marks[index - 1];
                let posted = posted + 1 + random() % 50;
                let completed = completed + 1 + random() % (posted - completed);
                let time = time + Duration::from_nanos(1 + random() % 9999);
                marks.push(Mark { time, posted, completed });
            }
            let rate = |first: &Mark, last: &Mark| {
                last.completed.saturating_sub(first.posted) as f64
                    / (last.time - first.time).as_secs_f64()
            };
            let pairs = (0..len).flat_map(|last| (0..last).map(move |first| (first, last)));
            let best =
                pairs.map(|(first, last)| rate(&marks[first], &marks[last])).fold(0.0, f64::max);
            assert!((peak(&marks) - best).abs() <= best * 1e-9, "{marks:?}");
        }
    }
}
