//! The CPU's cycle counter for `-C`, and its load for `--cpu_util`.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};

/// Reads the counter that perftest reads, which ticks at a constant rate.
#[allow(unsafe_code)]
fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, which touches no memory.
    let count = unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets a process read this register, and the instruction touches no memory.
    let count = unsafe {
        let count;
        std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nostack));
        count
    };
    count
}

/// Times the counter against the clock.
pub(super) fn cycles_per_microsecond() -> f64 {
    // Of a few readings, the quickest is the one that nothing interrupted.
    let read = || {
        let readings = [(); 8].map(|()| (cycles(), Instant::now(), cycles()));
        let quickest = |(before, _, after): &(u64, Instant, u64)| after.wrapping_sub(*before);
        readings.into_iter().min_by_key(quickest).unwrap_or(readings[0])
    };
    let (first, start, _) = read();
    thread::sleep(Duration::from_millis(20));
    let (last, end, _) = read();
    last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1e6
}

/// The time that all CPUs have spent in user mode and idle, from which perftest takes the load.
#[derive(Clone, Copy)]
pub(super) struct CpuTimes {
    user: u64,
    idle: u64,
}

impl CpuTimes {
    pub(super) fn now() -> Result<Self> {
        let text = fs::read_to_string("/proc/stat").unwrap_or_default();
        let column = |number| text.split_whitespace().nth(number)?.parse().ok();
        let (user, idle) = column(1).zip(column(4)).context("--cpu_util cannot read /proc/stat")?;
        Ok(Self { user, idle })
    }

    /// Returns the load since these times, in percent, and moves them on to the present.
    pub(super) fn lap(&mut self) -> Result<f64> {
        let before = std::mem::replace(self, Self::now()?);
        let (user, idle) =
            (self.user.saturating_sub(before.user), self.idle.saturating_sub(before.idle));
        Ok(100.0 * user as f64 / (user + idle).max(1) as f64)
    }
}
