//! Copying to and from memory that the device may be using.

use std::arch::asm;
use std::sync::atomic::{Ordering, compiler_fence};

const WORD: usize = size_of::<u64>();

/// Copies out of memory that the device may be writing.
///
/// # Safety
/// `from` must be readable for `out.len()` bytes, and no Rust code may be writing there.
#[inline]
pub(crate) unsafe fn copy_out(from: *const u8, out: &mut [u8]) {
    let mut done = 0;
    while done < out.len() {
        // SAFETY: each access is aligned and inside the range.
        unsafe {
            let from = from.add(done);
            if let Some(word) =
                out[done..].first_chunk_mut().filter(|_| from.addr().is_multiple_of(WORD))
            {
                *word = from.cast::<u64>().read_volatile().to_ne_bytes();
                done += WORD;
            } else {
                out[done] = from.read_volatile();
                done += 1;
            }
        }
    }
}

/// Copies into memory that the device may be reading or writing.
///
/// # Safety
/// `to` must be writable for `bytes.len()` bytes, and no Rust reference may point there.
#[inline]
pub(crate) unsafe fn copy_in(mut bytes: &[u8], mut to: *mut u8) {
    while let Some((&byte, after_byte)) = bytes.split_first() {
        // SAFETY: each access is aligned and inside the range.
        unsafe {
            if let Some((&word, rest)) =
                bytes.split_first_chunk().filter(|_| to.addr().is_multiple_of(WORD))
            {
                to.cast::<u64>().write_volatile(u64::from_ne_bytes(word));
                (bytes, to) = (rest, to.add(WORD));
            } else {
                to.write_volatile(byte);
                (bytes, to) = (after_byte, to.add(1));
            }
        }
    }
}

/// Writes host memory that other threads may be copying from. These stores stand in for a DMA
/// write, so they are hidden from the compiler as DMA is, and cannot be a data race.
///
/// # Safety
/// `to` must be writable for `bytes.len()` bytes, and no Rust reference may point there.
pub(crate) unsafe fn write_as_device(bytes: &[u8], to: *mut u8) {
    for (offset, &byte) in bytes.iter().enumerate() {
        let (to, byte) = (to.wrapping_add(offset), u32::from(byte));
        // SAFETY: passed on to the caller.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("mov [{}], {:l}", in(reg) to, in(reg) byte, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("strb {1:w}, [{0}]", in(reg) to, in(reg) byte, options(nostack, preserves_flags));
        }
    }
}

/// Reads host memory that other threads may be copying to, as [`write_as_device`] writes it.
///
/// # Safety
/// `from` must be readable for `out.len()` bytes.
pub(crate) unsafe fn read_as_device(from: *const u8, out: &mut [u8]) {
    for (offset, out) in out.iter_mut().enumerate() {
        let from = from.wrapping_add(offset);
        let byte: u32;
        // SAFETY: passed on to the caller.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("movzx {:e}, byte ptr [{}]", out(reg) byte, in(reg) from, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("ldrb {:w}, [{}]", out(reg) byte, in(reg) from, options(nostack, preserves_flags));
        }
        *out = byte as u8;
    }
}

/// Copies a message's bytes without a call, around which the caller would spill its registers.
///
/// # Safety
/// `to` must be writable for `bytes.len()` bytes, and no Rust reference may point there.
#[inline(always)]
pub unsafe fn copy_short(bytes: &[u8], to: *mut u8) {
    const STEP: usize = 64;
    let (from, len) = (bytes.as_ptr(), bytes.len());
    // SAFETY: each branch copies parts of `0..len` that together cover it.
    unsafe {
        let copy = |offset: usize, count: usize| {
            to.add(offset).copy_from_nonoverlapping(from.add(offset), count)
        };
        let copy_ends = |count: usize| {
            copy(0, count);
            copy(len - count, count);
        };
        if len > 32 {
            if len <= STEP {
                return copy_ends(32);
            }
            let mut offset = 0;
            while offset < len - STEP {
                copy(offset, STEP);
                offset += STEP;
                // The fence keeps the compiler from turning the loop into a call of `memcpy`.
                compiler_fence(Ordering::SeqCst);
            }
            copy(len - STEP, STEP);
        } else if len >= 16 {
            copy_ends(16);
        } else if len >= 8 {
            copy_ends(8);
        } else if len >= 4 {
            copy_ends(4);
        } else if len != 0 {
            copy_ends(1);
            copy(len / 2, 1);
        }
    }
}
