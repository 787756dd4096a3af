//! Completion timestamps.

use std::io;
use std::num::NonZeroU64;

use mlx5_hwdefs::ClockInfo;

use super::Completion;
use crate::device::Device;
use crate::sys::mlx5dv::mlx5dv_clock_info;
use crate::sys::{Mlx5, Timestamps};

/// Turns the timestamp of a CQE into nanoseconds.
pub(crate) enum Clock {
    /// The provider converts the timestamp itself.
    Converted,
    /// The provider reports only cycles, of which there are this many in a millisecond.
    Cycles(NonZeroU64),
    /// The kernel keeps a recent cycle count and its time in a shared page.
    Mlx5(Device, &'static Mlx5, ClockInfo),
}

impl Clock {
    /// `stamps` is what the provider reports, on verbs.
    pub(crate) fn new(device: &Device, stamps: Option<Timestamps>) -> io::Result<Self> {
        match (device.direct(), stamps) {
            (Some(mlx5), _) => Ok(Self::Mlx5(device.clone(), mlx5, read(device, mlx5)?)),
            (None, Some(Timestamps::WallClock)) => Ok(Self::Converted),
            (None, _) => NonZeroU64::new(device.attributes().hca_core_clock)
                .map(Self::Cycles)
                .ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP)),
        }
    }

    pub(super) fn stamp(&mut self, completion: &mut Completion, stamp: u64) {
        if completion.result().is_ok() {
            let nanoseconds = self.nanoseconds(stamp);
            completion.timestamp = Some(NonZeroU64::new(nanoseconds).unwrap_or(NonZeroU64::MIN));
        }
    }

    fn nanoseconds(&mut self, stamp: u64) -> u64 {
        match self {
            Self::Converted => stamp,
            Self::Cycles(khz) => (u128::from(stamp) * 1_000_000 / u128::from(khz.get())) as u64,
            Self::Mlx5(device, mlx5, info) => {
                // While the kernel is rewriting the page, the last reading serves as well.
                *info = read(device, mlx5).unwrap_or(*info);
                info.nanoseconds(stamp)
            }
        }
    }
}

fn read(device: &Device, mlx5: &Mlx5) -> io::Result<ClockInfo> {
    let mlx5dv_clock_info { nsec, last_cycles, frac, mult, shift, mask } =
        device.context().clock_info(mlx5)?;
    Ok(ClockInfo { nsec, last_cycles, frac, mult, shift, mask })
}
