//! The memory barriers between the CPU and the device.
//!
//! Rust's fences cannot serve here: on x86-64 none emits `sfence`, and on aarch64 they order only
//! the inner shareable domain, which a device is outside of.
//!
//! | Barrier | x86-64 | aarch64 |
//! |---|---|---|
//! | [`to_device_barrier`] | compiler only | `dmb oshst` |
//! | [`from_device_barrier`] | compiler only | `dmb oshld` |
//! | [`write_combining_barrier`] | `sfence` | `dsb st` |

use std::arch::asm;

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("mlx5-direct has barriers only for little-endian Linux on x86-64 and aarch64");

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no state. Without `nomem`, it also stops the compiler.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// The device sees earlier stores to host memory before later ones.
    to_device_barrier, x86_64: "", aarch64: "dmb oshst"
}
barrier! {
    /// Earlier loads happen before later loads and stores.
    from_device_barrier, x86_64: "", aarch64: "dmb oshld"
}
barrier! {
    /// Earlier stores, write-combining ones too, leave the CPU before later ones.
    write_combining_barrier, x86_64: "sfence", aarch64: "dsb st"
}
