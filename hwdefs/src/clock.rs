//! The device's free-running clock, in whose cycles CQEs are stamped.

/// A reading of the device's clock beside the time of day, and the rate that relates them.
///
/// The kernel publishes it, in host order, and this is the layout of `mlx5dv_clock_info`.
#[doc(alias = "mlx5dv_clock_info")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ClockInfo {
    /// The time at `last_cycles`, in nanoseconds.
    pub nsec: u64,
    /// The device's clock at `nsec`.
    pub last_cycles: u64,
    /// The part of a nanosecond beyond `nsec`, in units of 2^-`shift`.
    pub frac: u64,
    /// The length of a cycle, in units of 2^-`shift` nanoseconds.
    pub mult: u32,
    /// The binary point of `mult` and `frac`.
    pub shift: u32,
    /// The bits of the cycle counter.
    pub mask: u64,
}

static_assertions::const_assert_eq!(size_of::<ClockInfo>(), 40);

impl ClockInfo {
    /// Converts a CQE's timestamp to nanoseconds, as `mlx5dv_ts_to_ns` does. The counter wraps, so
    /// the stamp is taken to lie within half a wrap of the reading, before or after.
    #[doc(alias = "mlx5dv_ts_to_ns")]
    #[inline]
    pub fn nanoseconds(&self, cycles: u64) -> u64 {
        let scaled = |cycles: u64| u128::from(cycles) * u128::from(self.mult);
        let whole = |scaled: u128| scaled.checked_shr(self.shift).unwrap_or(0) as u64;
        let (ahead, frac) = (cycles.wrapping_sub(self.last_cycles) & self.mask, self.frac.into());
        if ahead <= self.mask / 2 {
            return self.nsec.wrapping_add(whole(scaled(ahead) + frac));
        }
        let behind = self.last_cycles.wrapping_sub(cycles) & self.mask;
        self.nsec.wrapping_sub(whole(scaled(behind).saturating_sub(frac)))
    }
}
