//! The estimate of the round trip, and the window that backs off under loss.

use std::num::NonZeroU32;

use super::{Time, distance};

/// With fewer packets in flight, few losses would show as gaps, and each would cost a time-out.
const MIN_WINDOW: u16 = 4;

/// The smoothed round trip and its variation in microseconds, as in RFC 6298.
///
/// Only ticks read the clock, so a sample runs from one tick to the first that finds its packet
/// acknowledged. A sample includes the time that the peer takes to poll, as a time-out must.
#[derive(Default)]
pub(super) struct RoundTrip {
    mean: u32,
    variation: u32,
    /// The sequence number that ends the sample, and the sample's start.
    sample: Option<(u32, NonZeroU32)>,
}

impl RoundTrip {
    /// How long an acknowledgement may take.
    pub(super) fn bound(&self) -> Time {
        (Time::from(self.mean) + 4 * Time::from(self.variation)) * 1000
    }

    /// Ends the sample or starts one. Returns whether one ended.
    pub(super) fn measure(&mut self, now: Time, acked: u32, next: u32) -> bool {
        let stamp = NonZeroU32::MIN | (now / 1000) as u32;
        let now = stamp.get();
        let ended = self.sample.take_if(|(end, _)| distance(acked, *end) >= 0);
        match ended.map(|(_, start)| now.wrapping_sub(start.get())) {
            Some(time) if self.mean == 0 => (self.mean, self.variation) = (time, time / 2),
            Some(time) => {
                self.variation = self.variation - self.variation / 4 + self.mean.abs_diff(time) / 4;
                self.mean = self.mean - self.mean / 8 + time / 8;
            }
            None => {}
        }
        if acked != next {
            self.sample.get_or_insert((next, stamp));
        }
        ended.is_some()
    }

    /// Drops the sample, since its acknowledgement may now answer either of two copies.
    pub(super) fn on_timeout(&mut self) {
        self.sample = None;
    }
}

/// The packets that may be unacknowledged. The window halves once for each window with a loss, and
/// grows by one for each window that is acknowledged.
pub(super) struct CongestionWindow {
    pub(super) packets: u16,
    acknowledged: u16,
    /// Packets before this one are acknowledged, or were sent before the window last halved.
    recovery: u32,
}

impl CongestionWindow {
    pub(super) fn new(packets: u16, next: u32) -> Self {
        Self { packets, acknowledged: 0, recovery: next }
    }

    /// Notes that the packets before `received` have been acknowledged.
    #[inline]
    pub(super) fn on_acknowledged(&mut self, received: u32, max: u16) {
        let Ok(count) = u16::try_from(distance(received, self.recovery)) else { return };
        // Following the stream keeps `recovery` comparable across the wrap.
        self.recovery = received;
        if self.packets < max {
            self.acknowledged += count;
            if self.acknowledged >= self.packets {
                (self.packets, self.acknowledged) = (self.packets + 1, 0);
            }
        }
    }

    /// Notes the loss of the packet `seq`.
    pub(super) fn on_loss(&mut self, seq: u32, next: u32) {
        if distance(seq, self.recovery) >= 0 {
            self.halve(next);
        }
    }

    pub(super) fn halve(&mut self, next: u32) {
        *self = Self::new((self.packets / 2).max(MIN_WINDOW).min(self.packets), next);
    }
}
