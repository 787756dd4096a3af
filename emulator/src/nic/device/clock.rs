//! The core clock, and the two pages in which a program reads it.
//!
//! One page holds the counter. The other holds what the kernel publishes to turn its cycles into
//! the time of day. Both move only when the NIC's own time does.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::nic::queue::uar::{UarMemory, UarWords};

/// The rate of the counter. A cycle is no whole number of nanoseconds, so a missing or a careless
/// conversion shows.
pub(crate) const CLOCK_KHZ: u64 = 156_250;
/// Where the counter lies in its page.
pub(crate) const CLOCK_OFFSET: usize = 0x10;
/// The counter starts above 32 bits, as on any card that has been up for half a minute.
const FIRST_CYCLE: u64 = 1 << 40;

/// A cycle lasts `MULT >> SHIFT` nanoseconds, and conversions use the counter's `MASK` bits.
const SHIFT: u32 = 23;
const MULT: u64 = (1_000_000 << SHIFT) / CLOCK_KHZ;
const MASK: u64 = (1 << 41) - 1;
/// How often the conversion is published anew, and how long a program may keep a copy of it.
const REFRESH: Duration = Duration::from_secs(1);
const OVERFLOW_PERIOD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Clock {
    /// The time of day when the NIC started.
    epoch: Duration,
    /// The cycles since then: as of now, and when the conversion was published.
    elapsed: u64,
    published: u64,
    /// The counter page and the info page of each context.
    pub pages: BTreeMap<u32, (UarMemory, UarMemory)>,
}

fn cycles_in(duration: Duration) -> u64 {
    (duration.as_nanos() * u128::from(CLOCK_KHZ) / 1_000_000) as u64
}

impl Clock {
    pub(crate) fn new(epoch: Duration) -> Self {
        Self { epoch, ..Self::default() }
    }

    pub(crate) fn cycles(&self) -> u64 {
        FIRST_CYCLE.wrapping_add(self.elapsed)
    }

    pub(crate) fn attach(&mut self, context: u32, counter: UarMemory, info: UarMemory) {
        self.write_counter(&counter);
        self.publish(&info);
        self.pages.insert(context, (counter, info));
    }

    /// Leaves a context's pages with zeros for good.
    pub(crate) fn detach(&mut self, context: u32) {
        if let Some((counter, info)) = self.pages.remove(&context) {
            counter.iter().chain(info.iter()).for_each(|word| word.store(0, Ordering::SeqCst));
        }
    }

    /// Moves on to `now`, before any CQE can carry that time.
    pub(crate) fn set(&mut self, now: Duration) {
        self.elapsed = cycles_in(now);
        self.pages.values().for_each(|(counter, _)| self.write_counter(counter));
        if self.elapsed.wrapping_sub(self.published) >= cycles_in(REFRESH) {
            self.published = self.elapsed;
            self.pages.values().for_each(|(_, info)| self.publish(info));
        }
    }

    fn write_counter(&self, page: &UarWords) {
        page[CLOCK_OFFSET / 8].store(self.cycles().to_be(), Ordering::Release);
    }

    /// Writes `mlx5_ib_clock_info`, whose first word is odd meanwhile.
    fn publish(&self, page: &UarWords) {
        let pair = |first: u32, second: u32| zerocopy::transmute!([first, second]);
        let scaled = u128::from(self.published) * u128::from(MULT);
        let fields: [u64; 6] = [
            (self.epoch.as_nanos() + (scaled >> SHIFT)) as u64,
            FIRST_CYCLE.wrapping_add(self.published) & MASK,
            scaled as u64 & ((1 << SHIFT) - 1),
            pair(MULT as u32, SHIFT),
            MASK,
            OVERFLOW_PERIOD.as_nanos() as u64,
        ];
        let [sign, _]: [u32; 2] = zerocopy::transmute!(page[0].load(Ordering::Relaxed));
        page[0].store(pair(sign | 1, 0), Ordering::SeqCst);
        page[1..].iter().zip(fields).for_each(|(word, field)| word.store(field, Ordering::SeqCst));
        page[0].store(pair((sign | 1).wrapping_add(1), 0), Ordering::SeqCst);
    }
}
