//! Copying to and from memory that the device may be using.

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
