//! Copying to and from memory that the device may be using.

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

/// Copies a message's bytes. It makes no call, around which its caller would keep much on the stack.
///
/// # Safety
/// `to` must be writable for `bytes.len()` bytes, and no Rust reference may point there.
#[inline(always)]
pub(crate) unsafe fn copy_short(bytes: &[u8], to: *mut u8) {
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
                // Or the compiler would make a call of the loop.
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
