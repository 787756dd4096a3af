//! The results of one size, and the arithmetic behind them.

use std::time::Instant;

use serde::Serialize;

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

    /// Returns the bandwidth of `rate` messages a second.
    fn of(self, rate: f64, size: usize) -> f64 {
        let bytes = match self {
            Self::Mebibytes => f64::from(1 << 20),
            Self::Gigabits => 1e9 / 8.0,
        };
        rate * size as f64 / bytes
    }
}

/// The results of one message size, under perftest's JSON keys.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Row {
    #[serde(rename = "MsgSize")]
    pub(super) size: usize,
    #[serde(rename = "n_iterations")]
    pub(super) iterations: u64,
    #[serde(flatten)]
    pub(super) stats: Stats,
    /// In percent.
    #[serde(rename = "CPU_util", skip_serializing_if = "Option::is_none")]
    pub(super) cpu_util: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(super) enum Stats {
    Bandwidth {
        #[serde(rename = "BW_peak")]
        peak: f64,
        #[serde(rename = "BW_average")]
        average: f64,
        #[serde(rename = "MsgRate")]
        mpps: f64,
    },
    Latency(Latency),
    /// A latency test under `-D`, which keeps no samples.
    TimedLatency {
        t_avg: f64,
        tps_average: f64,
    },
}

impl Row {
    /// Returns the figure by which runs are compared and drawn, after the name of its column.
    pub(super) fn summary(&self, unit: Unit) -> (String, f64) {
        match &self.stats {
            Stats::Bandwidth { average, .. } => (format!("BW average[{}]", unit.name()), *average),
            Stats::Latency(latency) => ("t_typical[usec]".into(), latency.t_typical),
            Stats::TimedLatency { t_avg, .. } => ("t_avg[usec]".into(), *t_avg),
        }
    }
}

/// What a bandwidth test measures.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bandwidth {
    pub(super) size: usize,
    pub(super) iterations: u64,
    /// Messages a second. The peak is 0 if it was not measured.
    pub(super) rate: f64,
    pub(super) peak: f64,
}

impl Bandwidth {
    /// Returns the peak and average bandwidth, and millions of messages a second.
    pub(super) fn figures(self, unit: Unit) -> [f64; 3] {
        [unit.of(self.peak, self.size), unit.of(self.rate, self.size), self.rate / 1e6]
    }

    pub(super) fn row(self, unit: Unit) -> Row {
        let (Self { size, iterations, .. }, [peak, average, mpps]) = (self, self.figures(unit));
        Row { size, iterations, stats: Stats::Bandwidth { peak, average, mpps }, cpu_util: None }
    }
}

/// The requests that had been posted and had completed at one time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub(super) time: Instant,
    pub(super) posted: u64,
    pub(super) completed: u64,
}

/// Returns the highest rate of requests that were posted and completed between any two samples.
///
/// Each pass finds the pair that most exceeds the best rate so far (Dinkelbach's method), so a few
/// passes do the work of comparing all pairs.
pub(super) fn peak(samples: &[Sample]) -> f64 {
    let [start, later @ ..] = samples else { return 0.0 };
    let (origin, mut best) = (start.time, 0.0);
    loop {
        let lead = |count: u64, sample: &Sample| {
            count as f64 - best * (sample.time - origin).as_secs_f64()
        };
        let (mut first, mut widest, mut rate) = (start, 0.0, best);
        for sample in later {
            let excess = lead(sample.completed, sample) - lead(first.posted, first);
            if excess > widest && sample.time > first.time {
                let messages = sample.completed.saturating_sub(first.posted);
                (widest, rate) =
                    (excess, messages as f64 / (sample.time - first.time).as_secs_f64());
            }
            if lead(sample.posted, sample) < lead(first.posted, first) {
                first = sample;
            }
        }
        if rate <= best {
            return best;
        }
        best = rate;
    }
}

/// Times in microseconds, or under `-C` in cycles.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Latency {
    pub(super) t_min: f64,
    pub(super) t_max: f64,
    pub(super) t_typical: f64,
    pub(super) t_avg: f64,
    pub(super) t_stdev: f64,
    pub(super) percentile_99: f64,
    #[serde(rename = "percentile_99.9")]
    pub(super) percentile_99_9: f64,
    /// Pairs of a percentile, as its number of nines, and its time.
    #[serde(skip)]
    pub(super) distribution: Vec<(f64, f64)>,
}

impl Latency {
    /// Takes more than `TAIL` sorted samples, which `micros` converts to microseconds.
    pub(super) fn new(sorted: &[u64], micros: impl Fn(u64) -> f64) -> Self {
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
            t_min: at(0),
            t_max: at(kept.len() - 1),
            t_typical: f64::midpoint(at((kept.len() - 1) / 2), at(kept.len() / 2)),
            t_avg: average,
            t_stdev: mean(&|time| (time - average).powi(2)).sqrt(),
            percentile_99: percentile(0.99),
            percentile_99_9: percentile(0.999),
            distribution: nines
                .map(|nines| (nines, percentile(1.0 - 0.1_f64.powf(nines))))
                .collect(),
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
        let row = Latency::new(&samples, |time| time as f64 / 2.0);
        let figures = [
            row.t_min,
            row.t_max,
            row.t_typical,
            row.t_avg,
            row.percentile_99,
            row.percentile_99_9,
        ];
        assert_eq!(figures, [0.5, 500.0, 250.25, 250.25, 495.0, 499.5]);
        assert!((row.t_stdev - 144.337).abs() < 0.001, "{row:?}");
        assert_eq!([0, 50].map(|point| row.distribution[point]), [(0.0, 0.5), (1.0, 450.0)]);
    }

    #[test]
    fn the_peak_is_that_of_the_best_pair() {
        let mut random = crate::common::pattern::words(1);
        for len in 1..100 {
            let mut samples = vec![Sample { time: Instant::now(), posted: 0, completed: 0 }];
            for index in 1..len {
                let Sample { time, posted, completed } = samples[index - 1];
                let posted = posted + 1 + random() % 50;
                let completed = completed + 1 + random() % (posted - completed);
                let time = time + Duration::from_nanos(1 + random() % 9999);
                samples.push(Sample { time, posted, completed });
            }
            let rate = |first: &Sample, last: &Sample| {
                last.completed.saturating_sub(first.posted) as f64
                    / (last.time - first.time).as_secs_f64()
            };
            let pairs = (0..len).flat_map(|last| (0..last).map(move |first| (first, last)));
            let best = pairs
                .map(|(first, last)| rate(&samples[first], &samples[last]))
                .fold(0.0, f64::max);
            assert!((peak(&samples) - best).abs() <= best * 1e-9, "{samples:?}");
        }
    }
}
