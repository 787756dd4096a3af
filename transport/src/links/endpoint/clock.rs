//! The worker's time, and when its timers are due.
//!
//! Reading the system's clock costs more than all the rest of an idle `progress`. So `progress`
//! reads the CPU's cycle counter, and the clock only once a timer can be due.

use std::time::{Duration, Instant};

use crate::links::protocol::Time;
use crate::links::protocol::timer::Timers;

pub(crate) struct Clock {
    /// The time of the last [`read`](Self::read).
    pub(crate) now: Time,
    pub(crate) timers: Timers,
    read_at: Instant,
    /// No timer is due until the counter is `quiet_for` past `quiet_from`.
    quiet_from: u64,
    quiet_for: u64,
    /// The counts in a nanosecond between the last two reads, and between the two before.
    rates: [f32; 2],
    pub(crate) next_fast: Time,
    pub(crate) next_slow: Time,
    pub(crate) next_device_check: Time,
    pub(crate) next_shrink: Time,
    /// The index that the next slow tick starts at.
    pub(crate) cursor: usize,
}

impl Clock {
    pub(crate) fn new(timers: Timers) -> Self {
        Self {
            now: 0,
            timers,
            read_at: Instant::now(),
            quiet_from: 0,
            quiet_for: 0,
            rates: [0.0; 2],
            next_fast: 0,
            next_slow: 0,
            next_device_check: 0,
            next_shrink: 0,
            cursor: 0,
        }
    }

    /// Whether a timer can be due. A counter that has jumped back says so too.
    #[inline(always)]
    pub(crate) fn may_be_due(&self) -> bool {
        counter().wrapping_sub(self.quiet_from) >= self.quiet_for
    }

    /// Updates `now`. A long gap between calls counts as at most a quarter of the time-out, because
    /// no peer was probed during it.
    pub(crate) fn read(&mut self) {
        // The counts are taken inside the interval, so a preemption can only lower the rate.
        let (counts, now) = (counter().saturating_sub(self.quiet_from), Instant::now());
        self.quiet_from = counter();
        let elapsed = (now - std::mem::replace(&mut self.read_at, now)).as_nanos() as Time;
        self.now += elapsed.min(self.timers.timeout / 4);
        self.rates = [counts as f32 / elapsed.max(1) as f32, self.rates[0]];
    }

    /// Has [`may_be_due`](Self::may_be_due) follow the timers, the fast ticks only if `is_ticking`.
    pub(crate) fn arm(&mut self, is_ticking: bool) {
        let next_fast =
            if is_ticking { self.next_fast.min(self.next_device_check) } else { Time::MAX };
        let left = next_fast.min(self.next_slow).min(self.next_shrink).saturating_sub(self.now);
        // The lower rate is taken, in case the counter has jumped ahead.
        self.quiet_for = (left as f32 * self.rates[0].min(self.rates[1])) as u64;
    }

    pub(crate) fn until(&self, time: Time) -> Duration {
        Duration::from_nanos(time.saturating_sub(self.now)).saturating_sub(self.read_at.elapsed())
    }
}

/// A counter that runs at a steady rate.
#[allow(unsafe_code)]
#[inline(always)]
fn counter() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_rdtsc()
    }
    // SAFETY: Linux lets a process read the register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        let count;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack));
        count
    }
}
