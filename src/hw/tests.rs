//! Copies of every length, which must touch no other byte.

use super::{Ring, copy_short};

const UNTOUCHED: u8 = 0xff;

fn source(len: usize) -> Vec<u8> {
    (1..UNTOUCHED).cycle().take(len).collect()
}

#[test]
fn a_short_copy_takes_any_length_and_alignment() {
    // So that a read past the end of the bytes shows too.
    let source = source(400);
    for len in 0..=330 {
        for offset in [32, 33, 36, 47] {
            let (mut memory, mut expected) = ([UNTOUCHED; 420], [UNTOUCHED; 420]);
            let bytes = &source[offset / 2..][..len];
            // SAFETY: the range is inside the memory.
            unsafe { copy_short(bytes, memory.as_mut_ptr().add(offset)) };
            expected[offset..][..len].copy_from_slice(bytes);
            assert_eq!(memory, expected, "{len} bytes at {offset}");
        }
    }
}

#[test]
fn a_staged_wqe_continues_at_the_start_of_its_ring() {
    const RING_BYTES: usize = 256;
    #[repr(align(64))]
    struct Blocks([u8; 2 * RING_BYTES]);

    for offset in (0..3 * RING_BYTES).step_by(64) {
        for len in (16..=RING_BYTES).step_by(16) {
            let (mut blocks, bytes) = (Blocks([UNTOUCHED; 2 * RING_BYTES]), source(len));
            // SAFETY: the ring is used only in the next two lines.
            let ring = unsafe { Ring::new(blocks.0.as_mut_ptr(), RING_BYTES) }.unwrap();
            ring.write(offset, &bytes);
            assert_eq!(ring.to_vec(offset, len), bytes);

            let mut expected = [UNTOUCHED; 2 * RING_BYTES];
            (offset..).zip(bytes).for_each(|(at, byte)| expected[at % RING_BYTES] = byte);
            assert_eq!(blocks.0, expected, "{len} bytes at {offset}");
        }
    }
}
