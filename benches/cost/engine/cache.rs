//! Takes CQEs out of the CPU's caches, where a card does not leave them.

#![allow(unsafe_code)]

use std::arch::asm;

use mlx5_hwdefs::Cqe;

/// Returns once the CQEs have left every cache.
///
/// # Safety
/// They must be mapped.
pub(super) unsafe fn flush(cqes: impl Iterator<Item = *mut Cqe>) {
    for cqe in cqes {
        // SAFETY: the line is mapped, and its contents do not change.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("clflush [{}]", in(reg) cqe, options(nostack));
            #[cfg(target_arch = "aarch64")]
            asm!("dc civac, {}", in(reg) cqe, options(nostack));
        }
    }
    // SAFETY: a barrier changes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mfence", options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb sy", options(nostack));
    }
}
